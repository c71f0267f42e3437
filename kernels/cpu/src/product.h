// Large matrix products, for processors on which torch's own are slow. kernels/linear.py says when.
//
// A task is one block of the result. For each slice of the depth it packs b into panels that stay in the
// second-level cache, and takes each strip of a's rows across them, a tile of registers at a time. Every
// element is summed in the same order whatever its block, so the bits do not depend on the threads.
#pragma once

#include "arguments.h"
#include "threads.h"

// out = a·b, or out += a·b. Each factor is contiguous along its rows or its columns, and `out` its rows.
struct ProductCall {
    Team team;
    Index rows, depth, columns, accumulate;
    Tensor a, b, out;
};

// A tile's sums take 24 of AVX-512's 32 registers, or 12 of 16.
constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;
constexpr Index PANEL = TILE_VECTORS * LANES, STRIP = 48, SLICE = 192, LINE = 16;

// Equal blocks, about as many for each thread. Tall ones pack b least often.
struct Blocks {
    Index rows, columns, across, count;

    explicit Blocks(const ProductCall& call) {
        Index down = divide_up(call.rows, 2064);
        across = divide_up(call.columns, LANES == 16 ? 768 : 384);
        const Index threads = call.team.threads;
        while (down * across < 8 * threads && down * across % threads) {
            if (call.columns / across > 384) across++;
            else if (call.rows / down > 2 * STRIP) down++;
            else if (call.columns / across > 2 * PANEL) across++;
            else break;
        }
        rows = round_up(divide_up(call.rows, down), TILE_ROWS);
        columns = round_up(divide_up(call.columns, across), PANEL);
        across = divide_up(call.columns, columns);
        count = divide_up(call.rows, rows) * across;
    }
};

// Touches no more than `from` covers, since a tensor has no margin. Returns that part of `to`.
inline Matrix copy_block(const Matrix& to, const Matrix& from) {
    const Index whole = from.columns / LANES * LANES;
    for (Index i = 0; i < from.rows; i++) {
        copy_scaled(to[i], from[i], whole);
        for (Index j = whole; j < from.columns; j++) to[i][j] = from[i][j];
    }
    return to.top(from.rows).left(from.columns);
}

// Asks for a matrix that will soon be needed, a few cache lines at a time.
struct Prefetcher {
    Matrix matrix;
    Index row = 0, column = 0;

    ALWAYS_INLINE void next_line() {
        if (row >= matrix.rows) return;
        __builtin_prefetch(matrix[row] + column, 0, 2);
        if ((column += LINE) >= matrix.columns) row++, column = 0;
    }
};

class Product {
public:
    Product(const ProductCall& call, Arena& arena)
        : call(call), blocks(call), panels(arena.floats(SLICE * blocks.columns)),
          strip(is_flipped(call.a) ? arena.matrix(SLICE, STRIP) : arena.matrix(STRIP, SLICE + MARGIN)),
          staged(arena.matrix(PANEL, SLICE)), edge(arena.matrix(TILE_ROWS, PANEL)) {}

    void run(Index, Index task) {
        const Index top = task / blocks.across * blocks.rows, j = task % blocks.across * blocks.columns;
        const Index bottom = smaller(top + blocks.rows, call.rows);
        const Index columns = smaller(blocks.columns, call.columns - j);
        auto of_a = [&](Index i, Index d) {
            return block(call.a, i, d, smaller(STRIP, bottom - i), smaller(SLICE, call.depth - d));
        };
        auto of_b = [&](Index d) { return block(call.b, d, j, smaller(SLICE, call.depth - d), columns); };
        for (Index d = 0; d < call.depth; d += SLICE) {
            pack_panels(of_b(d));
            for (Index i = top; i < bottom; i += STRIP) {
                const Matrix a = pack_strip(of_a(i, d));
                coming = {as_stored(i + STRIP < bottom ? of_a(i + STRIP, d) : of_a(top, d + SLICE))};
                multiply_strip(block(call.out, i, j, a.rows, columns), a, d > 0 || call.accumulate);
            }
        }
    }

private:
    static bool is_flipped(const Tensor& tensor) { return tensor.stride[1] != 1; }
    static Matrix as_stored(const Matrix& part) { return part.step == 1 ? part : part.flipped(); }

    static Matrix block(const Tensor& tensor, Index i, Index j, Index rows, Index columns) {
        return {tensor.at(i, j), rows, columns, tensor.stride[0], tensor.stride[1]};
    }

    Matrix pack_strip(const Matrix& a) const {
        return is_flipped(call.a) ? copy_block(strip, a.flipped()).flipped() : copy_block(strip, a);
    }

    // Panel n holds PANEL columns of b, row after row. Beyond b's last column it is arbitrary.
    void pack_panels(const Matrix& b) const {
        constexpr Index AT_ONCE = 16;  // of b's rows, which are far apart
        if (!is_flipped(call.b)) {
            for (Index d = 0; d < b.rows; d += AT_ONCE)
                for (Index j = 0; j < b.columns; j += PANEL)
                    copy_block(panel(j).slice(d, AT_ONCE),
                               {b[d] + j, smaller(AT_ONCE, b.rows - d), smaller(PANEL, b.columns - j), b.stride});
            return;
        }
        for (Index j = 0; j < b.columns; j += PANEL) {
            const Matrix part = b.flipped().slice(j, smaller(PANEL, b.columns - j));
            const bool is_ragged = part.rows % LANES || part.columns % LANES;
            transpose(panel(j), is_ragged ? copy_block(staged, part) : part);
        }
    }

    Matrix panel(Index j) const { return {panels + j * SLICE, SLICE, PANEL, PANEL}; }

    void multiply_strip(const Matrix& out, const Matrix& a, bool adds) {
        for (Index i = 0; i < out.rows; i += TILE_ROWS)
            for (Index j = 0; j < out.columns; j += PANEL) {
                const Index rows = smaller(TILE_ROWS, out.rows - i), columns = smaller(PANEL, out.columns - j);
                const Matrix tile{out[i] + j, rows, columns, out.stride};
                const bool is_whole = rows == TILE_ROWS && columns == PANEL;
                if (!is_whole && adds) copy_block(edge, tile);
                const Matrix& sum = is_whole ? tile : edge;
                if (is_flipped(call.a)) multiply_tile<1, STRIP>(sum, a[i], panel(j).data, a.columns, adds);
                else multiply_tile<SLICE + MARGIN, 1>(sum, a[i], panel(j).data, a.columns, adds);
                if (!is_whole) copy_block(tile, edge.top(rows).left(columns));
            }
    }

    template <Index STRIDE, Index STEP>
    __attribute__((noinline)) void multiply_tile(const Matrix& out, const float* a, const float* b, Index depth,
                                                 bool adds) {
        Vec sum[TILE_ROWS][TILE_VECTORS] = {};
        UNROLLED(m, TILE_ROWS) for (Index j = 0; j < PANEL; j += LINE) __builtin_prefetch(out[m] + j, 1, 2);
        for (int line = 0; line < PANEL / 4; line++) coming.next_line();
#pragma GCC unroll 4
        for (Index d = 0; d < depth; d++, a += STEP, b += PANEL)
            UNROLLED(m, TILE_ROWS) UNROLLED(n, TILE_VECTORS) sum[m][n] += a[m * STRIDE] * load(b + n * LANES);
        UNROLLED(m, TILE_ROWS) UNROLLED(n, TILE_VECTORS) {
            float* to = out[m] + n * LANES;
            store(to, adds ? load(to) + sum[m][n] : sum[m][n]);
        }
    }

    const ProductCall& call;
    const Blocks blocks;
    float* panels;
    Matrix strip;
    Matrix staged;  // a ragged part of b, which `transpose` would read beyond
    Matrix edge;    // a tile that overhangs the result
    Prefetcher coming;  // the next strip of a
};
