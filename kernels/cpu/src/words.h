// Scans over two symbols: kernels/words.py has the equations and shapes.
#pragma once

#include "arguments.h"
#include "threads.h"

constexpr int WORD_SYMBOLS = 6;  // also in words.py
constexpr int WORDS = 2 << WORD_SYMBOLS;

// Forward adds to `out`. Backward finds its gradient there, and adds to the `grad_` tensors.
struct WordCall {
    Team team;
    Index runs, heads, rows, length, reads;  // `reads` of each row
    Index pairs;                             // less their padding
    View<std::uint8_t> words;
    View<Index> ends;
    Tensor table, queries, out, grad_table, grad_queries;

    // Calls visit(number, the words of its row, its end) for each read of a run.
    template <class Visit>
    ALWAYS_INLINE void each_read(Index run, Visit visit) const {
        for (Index row = 0; row < rows; row++)
            for (Index n = 0; n < reads; n++) visit(row * reads + n, words.at(run, row), ends.at(run, row)[n]);
    }
};

ALWAYS_INLINE int latest_symbol(unsigned word) { return word >> (30 - __builtin_clz(word)) & 1; }

// A query's two coordinates, and then what it has read of each symbol so far.
struct Carried {
    Vec entry[4];
};

// What carrying a query back through some symbols does. It is linear, so two queries tell it all.
struct Word {
    Carried column[2];

    ALWAYS_INLINE Carried carry(const Carried& x) const {
        Carried y{{Vec{}, Vec{}, x.entry[2], x.entry[3]}};
        UNROLLED(i, 4) UNROLLED(j, 2) y.entry[i] += column[j].entry[i] * x.entry[j];
        return y;
    }
    // From the gradient of carry(x) to that of x. This word's own is added to `grad`.
    ALWAYS_INLINE Carried differentiate(const Vec* x, const Carried& dy, Word& grad) const {
        Carried dx{{Vec{}, Vec{}, dy.entry[2], dy.entry[3]}};
        UNROLLED(i, 4) UNROLLED(j, 2) {
            dx.entry[j] += column[j].entry[i] * dy.entry[i];
            grad.column[j].entry[i] += x[j] * dy.entry[i];
        }
        return dx;
    }
};

// A task is one head of one run. It takes a vector of pairs at a time, and tabulates every word for them.
template <bool BACKWARD>
class CarryQueries {
public:
    CarryQueries(const WordCall& call, Arena& arena)
        : call(call),
          words(reinterpret_cast<Word*>(arena.floats(WORDS * 8 * LANES))),
          grads(reinterpret_cast<Word*>(arena.floats(WORDS * 8 * LANES))),
          path(reinterpret_cast<Vec*>(arena.floats(2 * LANES * call.length))) {}

    void run(Index, Index task) {
        const Index run = task / call.heads, head = task % call.heads;
        for (Index pair = 0; pair < call.pairs; pair += LANES) {
            Word edges[4], grad_edges[4] = {};
            for (int edge = 0; edge < 4; edge++) UNROLLED(n, 8)
                edges[edge].column[n / 4].entry[n % 4] = load(call.table.at(run, edge, head, n) + pair);
            // A word is the one without its earliest symbol, and then the edge to that symbol.
            Word identity = {};
            UNROLLED(j, 2) identity.column[j].entry[j] = splat(1);
            words[2] = words[3] = identity;
            for (int id = 4; id < WORDS; id++)
                UNROLLED(j, 2) words[id].column[j] = edges[id & 3].carry(words[id >> 1].column[j]);
            if (BACKWARD) __builtin_memset(grads, 0, WORDS * sizeof(Word));

            call.each_read(run, [&](Index number, const std::uint8_t* row, Index end) {
                read(run, head, pair, number, row, end);
            });
            if (!BACKWARD) continue;

            for (int id = WORDS - 1; id >= 4; id--) UNROLLED(j, 2) {
                const Vec* x = words[id >> 1].column[j].entry;
                const Carried dx = edges[id & 3].differentiate(x, grads[id].column[j], grad_edges[id & 3]);
                UNROLLED(i, 4) grads[id >> 1].column[j].entry[i] += dx.entry[i];
            }
            for (int edge = 0; edge < 4; edge++) UNROLLED(n, 8)
                add_to(call.grad_table.at(run, edge, head, n) + pair, grad_edges[edge].column[n / 4].entry[n % 4]);
        }
    }

private:
    ALWAYS_INLINE void read(Index run, Index head, Index pair, Index number, const std::uint8_t* row, Index end) {
        const int last = latest_symbol(row[end]);
        float* out[2] = {call.out.at(run, last, head, 0) + number, call.out.at(run, last, head, 1) + number};
        Carried x = {};
        UNROLLED(j, 2) x.entry[j] = load(call.queries.at(run, last, head, j) + pair);
        Vec* saved = path;
        Index t = end;
        // Neighbouring words share a symbol.
        for (; t > 0; t -= WORD_SYMBOLS - 1) {
            if (BACKWARD) *saved++ = x.entry[0], *saved++ = x.entry[1];
            x = words[row[t]].carry(x);
        }
        if (!BACKWARD) {
            UNROLLED(symbol, 2) *out[symbol] += sum_lanes(x.entry[2 + symbol]);
            return;
        }
        Carried dx{{Vec{}, Vec{}, splat(*out[0]), splat(*out[1])}};
        while ((t += WORD_SYMBOLS - 1) <= end) dx = words[row[t]].differentiate(saved -= 2, dx, grads[row[t]]);
        UNROLLED(j, 2) add_to(call.grad_queries.at(run, last, head, j) + pair, dx.entry[j]);
    }

    const WordCall& call;
    Word *words, *grads;
    Vec* path;  // the query as it meets each word
};

// A task is one head of one run. The table holds each symbol's α, and gets the gradient of log α.
template <bool BACKWARD>
struct SumDecays {
    const WordCall& call;

    SumDecays(const WordCall& call, Arena&) : call(call) {}

    void run(Index, Index task) const {
        const Index run = task / call.heads, head = task % call.heads;
        const float* alpha = call.table.at(run, head);
        double grad[2] = {};
        call.each_read(run, [&](Index number, const std::uint8_t* row, Index end) {
            float *out = call.out.at(run, head, number), decay = 1, passed[2] = {}, sum[2] = {};
            for (Index t = end; t >= 0 && decay != 0; t--) {
                const int symbol = latest_symbol(row[t]);
                if (BACKWARD) UNROLLED(s, 2) sum[s] += out[row[t]] * decay * passed[s], passed[s] += symbol == s;
                else out[row[t]] += decay;
                decay *= alpha[symbol];
            }
            UNROLLED(s, 2) grad[s] += sum[s];
        });
        if (BACKWARD) UNROLLED(s, 2) call.grad_table.at(run, head)[s] += grad[s];
    }
};
