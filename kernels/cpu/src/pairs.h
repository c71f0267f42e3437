// The scan of 2×2 transitions: kernels/damped/pairs.py has the equations and shapes.
// A head's state G is 2·M rows of P floats: the pairs' first coordinates, then their second ones.
#pragma once

#include "arguments.h"
#include "threads.h"

constexpr Index PAIR_SEGMENT_TOKENS = 16;  // between snapshots; also in damped/pairs.py

#define EACH_VECTOR _Pragma("GCC unroll 4") for (int i = 0; i < W; i++)

struct PairTensors {
    Tensor transition, key, query, value, state;
};

// Forward updates `in.state`, adds to the reads and writes the snapshots. Backward finds the reads'
// gradient in `reads`, updates `grad.state` and adds to the other gradients.
struct PairForwardCall {
    Team team;
    Shape shape;
    PairTensors in;
    Tensor reads, snapshots;
};

struct PairBackwardCall : PairForwardCall {
    PairTensors grad;
};

struct TwoVectors {
    Vec a, b;
};

// One pair's two rows of G over W vectors of channels. It stays in registers through a segment.
template <int W>
struct Strip {
    Vec first[W], second[W];

    static ALWAYS_INLINE Strip from(const float* rows, Index gap) {
        Strip strip;
        EACH_VECTOR strip.first[i] = load(rows + i * LANES), strip.second[i] = load(rows + gap + i * LANES);
        return strip;
    }
    ALWAYS_INLINE void put(float* rows, Index gap) const {
        EACH_VECTOR store(rows + i * LANES, first[i]), store(rows + gap + i * LANES, second[i]);
    }
    ALWAYS_INLINE void turn(float f00, float f01, float f10, float f11) {
        EACH_VECTOR {
            const Vec a = first[i], b = second[i];
            first[i] = f00 * a + f01 * b, second[i] = f10 * a + f11 * b;
        }
    }
    // row += weightsᵀ·G, where a pair's two weights lie M apart.
    ALWAYS_INLINE void read(float* row, const float* weights, Index M) const {
        const float a = weights[0], b = weights[M];
        EACH_VECTOR store(row + i * LANES, load(row + i * LANES) + a * first[i] + b * second[i]);
    }
    // G += weights·rowᵀ
    ALWAYS_INLINE void write(const float* weights, Index M, const float* row) {
        const float a = weights[0], b = weights[M];
        EACH_VECTOR first[i] += a * load(row + i * LANES), second[i] += b * load(row + i * LANES);
    }
    // G·row, with the lanes not yet summed.
    ALWAYS_INLINE TwoVectors dots(const float* row) const {
        Vec a{}, b{};
        EACH_VECTOR a += first[i] * load(row + i * LANES), b += second[i] * load(row + i * LANES);
        return {a, b};
    }
};

// One column of a (b, l, H, R, ...) tensor, from a segment's first token on.
struct Column {
    float* start;
    Index token, rank;

    ALWAYS_INLINE float* operator()(Index t, Index r = 0) const { return start + t * token + r * rank; }
};

// Where one strip of a head meets one segment.
struct PairPlace {
    Index b, h, segment, tokens, pair, channel;

    Column of_pair(const Tensor& tensor) const { return column(tensor, pair); }
    Column of_channel(const Tensor& tensor) const { return column(tensor, channel); }
    Column column(const Tensor& tensor, Index offset) const {
        return {tensor.at(b, segment * PAIR_SEGMENT_TOKENS, h) + offset, tensor.stride[1], tensor.stride[3]};
    }
};

// Calls walker.walk<W, SISO>(place) for every strip of a task's head in one segment.
template <class Walker>
void walk_strips(const Walker& walker, const Shape& shape, Index task, Index segment) {
    constexpr int WIDE = LANES == 16 ? 4 : 2;  // as many vectors as the registers hold
    const Index tokens = smaller(PAIR_SEGMENT_TOKENS, shape.length - segment * PAIR_SEGMENT_TOKENS);
    for (Index pair = 0; pair < shape.pairs; pair++) {
        PairPlace at{task / shape.heads, task % shape.heads, segment, tokens, pair, 0};
        for (; at.channel + WIDE * LANES <= shape.head_dim; at.channel += WIDE * LANES) {
            if (shape.rank == 1) walker.template walk<WIDE, true>(at);
            else walker.template walk<WIDE, false>(at);
        }
        for (; at.channel < shape.head_dim; at.channel += LANES) walker.template walk<1, false>(at);
    }
}

struct PairForward {
    const PairForwardCall& call;

    PairForward(const PairForwardCall& call, Arena&) : call(call) {}

    void run(Index, Index task) const {
        for (Index segment = 0; segment * PAIR_SEGMENT_TOKENS < call.shape.length; segment++)
            walk_strips(*this, call.shape, task, segment);
    }

    template <int W, bool SISO>
    void walk(const PairPlace& at) const {
        const Index M = call.shape.pairs, P = call.shape.head_dim, R = SISO ? 1 : call.shape.rank;
        const Index offset = at.pair * P + at.channel, tokens = at.tokens;
        const Column F = at.of_pair(call.in.transition), key = at.of_pair(call.in.key);
        const Column query = at.of_pair(call.in.query), value = at.of_channel(call.in.value);
        const Column reads = at.of_channel(call.reads);
        float* state = call.in.state.at(at.b, at.h) + offset;
        Strip<W> G = Strip<W>::from(state, M * P);
        G.put(call.snapshots.at(at.segment, at.b, at.h) + offset, M * P);
        for (Index t = 0; t < tokens; t++) {
            G.turn(F(t)[0], F(t)[M], F(t)[2 * M], F(t)[3 * M]);
            for (Index r = 0; r < R; r++) G.read(reads(t, r), query(t, r), M);
            for (Index r = 0; r < R; r++) G.write(key(t, r), M, value(t, r));
        }
        G.put(state, M * P);
    }
};

struct PairBackward {
    const PairBackwardCall& call;

    PairBackward(const PairBackwardCall& call, Arena&) : call(call) {}

    void run(Index, Index task) const {
        for (Index segment = divide_up(call.shape.length, PAIR_SEGMENT_TOKENS) - 1; segment >= 0; segment--)
            walk_strips(*this, call.shape, task, segment);
    }

    // Replays the segment from its snapshot, and then carries G's gradient back through it.
    template <int W, bool SISO>
    void walk(const PairPlace& at) const {
        const Index M = call.shape.pairs, P = call.shape.head_dim, R = SISO ? 1 : call.shape.rank;
        const Index offset = at.pair * P + at.channel, tokens = at.tokens;
        const Column F = at.of_pair(call.in.transition), dF = at.of_pair(call.grad.transition);
        const Column key = at.of_pair(call.in.key), dkey = at.of_pair(call.grad.key);
        const Column query = at.of_pair(call.in.query), dquery = at.of_pair(call.grad.query);
        const Column value = at.of_channel(call.in.value), dvalue = at.of_channel(call.grad.value);
        const Column dreads = at.of_channel(call.reads);

        constexpr Index ROW = W * LANES;
        alignas(64) float before[PAIR_SEGMENT_TOKENS][2 * ROW];  // G before each turn
        alignas(64) float seen[PAIR_SEGMENT_TOKENS][2 * ROW];    // and as it is read
        Strip<W> G = Strip<W>::from(call.snapshots.at(at.segment, at.b, at.h) + offset, M * P);
        for (Index t = 0; t < tokens; t++) {
            G.put(before[t], ROW);
            G.turn(F(t)[0], F(t)[M], F(t)[2 * M], F(t)[3 * M]);
            G.put(seen[t], ROW);
            for (Index r = 0; r < R; r++) G.write(key(t, r), M, value(t, r));
        }

        float* dstate = call.grad.state.at(at.b, at.h) + offset;
        Strip<W> dG = Strip<W>::from(dstate, M * P);
        for (Index t = tokens - 1; t >= 0; t--) {
            for (Index r = 0; r < R; r++) {
                const auto [key0, key1] = dG.dots(value(t, r));
                const auto [query0, query1] = Strip<W>::from(seen[t], ROW).dots(dreads(t, r));
                const Quad sums = sum_four(key0, key1, query0, query1);
                dkey(t, r)[0] += sums[0], dkey(t, r)[M] += sums[1];
                dquery(t, r)[0] += sums[2], dquery(t, r)[M] += sums[3];
                dG.read(dvalue(t, r), key(t, r), M);
            }
            for (Index r = 0; r < R; r++) dG.write(query(t, r), M, dreads(t, r));
            const auto [f00, f10] = dG.dots(before[t]);
            const auto [f01, f11] = dG.dots(before[t] + ROW);
            const Quad sums = sum_four(f00, f01, f10, f11);
            dF(t)[0] += sums[0], dF(t)[M] += sums[1], dF(t)[2 * M] += sums[2], dF(t)[3 * M] += sums[3];
            dG.turn(F(t)[0], F(t)[2 * M], F(t)[M], F(t)[3 * M]);
        }
        dG.put(dstate, M * P);
    }
};

#undef EACH_VECTOR
