// One vector type, as wide as the compiler's flags allow. All other code is written once, against it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#define ALWAYS_INLINE inline __attribute__((always_inline))
// A loop with no trace left at run time, so that the arrays it indexes can live in registers.
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Quad __attribute__((vector_size(16), aligned(4)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef double DoubleVec __attribute__((vector_size(8 * LANES)));

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

ALWAYS_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
ALWAYS_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
ALWAYS_INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }
ALWAYS_INLINE Vec splat(float value) { return value - Vec{}; }

// Lane i of the result is lane PICK[i] of a and b laid end to end.
template <std::size_t... PICK>
ALWAYS_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, PICK...);
#else
    return __builtin_shuffle(a, b, Bits{PICK...});
#endif
}

using EachLane = std::make_index_sequence<LANES>;

// a[FROM], b[FROM], a[FROM + 1], b[FROM + 1], ...
template <int FROM, std::size_t... LANE>
ALWAYS_INLINE Vec interleave(Vec a, Vec b, std::index_sequence<LANE...>) {
    return shuffle<(FROM + LANE / 2 + LANE % 2 * LANES)...>(a, b);
}

template <int DISTANCE, std::size_t... LANE>
ALWAYS_INLINE Vec swap_lanes(Vec a, std::index_sequence<LANE...>) {
    return shuffle<(LANE ^ DISTANCE)...>(a, a);
}

template <int DISTANCE = LANES / 2>
ALWAYS_INLINE float sum_lanes(Vec a) {
    if constexpr (DISTANCE == 0) return a[0];
    else return sum_lanes<DISTANCE / 2>(a + swap_lanes<DISTANCE>(a, EachLane{}));
}

// In each group of four lanes: a[0] + a[1], a[2] + a[3], and the same of b. Crossing groups would be slow.
template <std::size_t... LANE>
ALWAYS_INLINE Vec add_neighbours(Vec a, Vec b, std::index_sequence<LANE...>) {
    return shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + LANE / 2 % 2 * LANES)...>(a, b) +
           shuffle<(LANE / 4 * 4 + LANE % 2 * 2 + LANE / 2 % 2 * LANES + 1)...>(a, b);
}

// The sums of four vectors' lanes.
ALWAYS_INLINE Quad sum_four(Vec a, Vec b, Vec c, Vec d) {
    union {
        Vec whole;
        Quad groups[LANES / 4];
    } sums{add_neighbours(add_neighbours(a, b, EachLane{}), add_neighbours(c, d, EachLane{}), EachLane{})};
    Quad total = sums.groups[0];
    UNROLLED(n, LANES / 4 - 1) total += sums.groups[n + 1];
    return total;
}

// a·b over `count` floats, with the lanes not yet summed.
ALWAYS_INLINE Vec dot_lanes(const float* a, const float* b, Index count) {
    Vec sum{};
    for (Index i = 0; i < count; i += LANES) sum += load(a + i) * load(b + i);
    return sum;
}

ALWAYS_INLINE void copy_scaled(float* to, const float* from, Index count, float scale = 1) {
    for (Index i = 0; i < count; i += LANES) store(to + i, scale * load(from + i));
}

// Asks for floats that will soon be needed, a cache line at a time.
ALWAYS_INLINE void prefetch(const float* from, Index count) {
    for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// Decayed values pass through the denormal range, where many processors are a hundred times slower.
// While one of these lives, its thread takes them as zero.
class FlushDenormals {
public:
    FlushDenormals() : saved_(read()) { write(saved_ | FLUSH); }
    ~FlushDenormals() { write(saved_); }

private:
#if defined(__x86_64__)
    static constexpr std::uint64_t FLUSH = 1 << 15 | 1 << 6;  // results, and operands
    static std::uint64_t read() { return __builtin_ia32_stmxcsr(); }
    static void write(std::uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
    static constexpr std::uint64_t FLUSH = 1 << 24;
    static std::uint64_t read() {
        std::uint64_t mode;
        asm volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
    static constexpr std::uint64_t FLUSH = 0;
    static std::uint64_t read() { return 0; }
    static void write(std::uint64_t) {}
#endif
    std::uint64_t saved_;
};
