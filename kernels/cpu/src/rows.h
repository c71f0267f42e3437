// Mamba-3 on short rows, as attention: kernels/rows.py has the equations and shapes.
#pragma once

#include <initializer_list>

#include "arguments.h"
#include "elementary.h"
#include "threads.h"

// Forward finds x in `rows`, and writes `normed` and `scales`. Backward finds the gradient of `normed` in
// `rows`, and writes that of x.
struct NormCall {
    Team team;
    Index count, width;
    Tensor epsilon, rows, normed, scales, grad;
};

inline void norm_rows(const NormCall& call) {
    for (Index n = 0; n < call.count; n++) {
        const float* x = call.rows.at(n);
        const float mean_square = sum_lanes(dot_lanes(x, x, call.width)) / call.width;
        *call.scales.at(n) = 1 / __builtin_sqrtf(mean_square + *call.epsilon.data);
        copy_scaled(call.normed.at(n), x, call.width, *call.scales.at(n));
    }
}

inline void differentiate_norm(const NormCall& call) {
    for (Index n = 0; n < call.count; n++) {
        const float *dy = call.rows.at(n), *y = call.normed.at(n), scale = *call.scales.at(n);
        const float along = sum_lanes(dot_lanes(dy, y, call.width)) / call.width;
        for (Index i = 0; i < call.width; i += LANES)
            store(call.grad.at(n) + i, (load(dy + i) - along * load(y + i)) * scale);
    }
}

struct RowTensors {
    Tensor x, gate, B, C, own, rest, log_decay, transition, gains, biases, D;
};

// Forward writes `reads`, and `out` if there is a gate. Backward finds the result's gradient in `out`, and
// adds to `grad`.
struct RowCall {
    Team team;
    Index rows, longest, heads, head_dim, d_state, pairs, last_only;
    View<Index> starts, entries;
    RowTensors in;
    Tensor reads, out;
    RowTensors grad;
};

// One task does every row, since rows may share entries and so their gradients.
// Tokens are numbered from a row's end. Query i then reads the keys k ≥ i, and `last_only` keeps query 0.
template <bool BACKWARD>
class MixRows {
public:
    MixRows(const RowCall& call, Arena& arena) : call(call), in(call.in), grad(call.grad) {
        const Index L = call.longest;
        for (Matrix* each : {&unweighted, &keys, &queries, &dkeys, &dqueries}) *each = arena.matrix(L, N);
        for (Matrix* each : {&values, &reads}) *each = arena.matrix(L, P);
        for (Matrix* each : {&decays, &plain, &scores, &dscores}) *each = arena.matrix(L, L);
        transposed = arena.matrix(larger(N, P), L);
        for (float** each : {&alphas, &running, &dself}) *each = arena.floats(L);
        steps = reinterpret_cast<Step*>(arena.floats(2 * L * sizeof(Step) / sizeof(float)));
        path = reinterpret_cast<Block*>(arena.floats(L * sizeof(Block) / sizeof(float)));
    }

    void run(Index, Index) {
        for (row = 0; row < call.rows; row++) {
            end = *call.starts.at(row + 1), length = end - *call.starts.at(row);
            asked = call.last_only ? 1 : length;
            for (head = 0; head < call.heads; head++) BACKWARD ? backward() : forward();
        }
    }

private:
    // One token, and four queries, over a vector of pairs.
    struct Step {
        Vec F[4], key[2];
    };
    struct Block {
        Vec a[4], b[4];
    };

    void forward() {
        gather();
        score_plain();
        score_pairs();
        score_own_tokens();
        multiply(reads, lower(scores).flipped(), values, {}, Band{0, INT32_MAX});
        for (Index i = 0; i < asked; i++) {
            copy_scaled(call.reads.at(slot(i), head), reads[i], P);
            if (!in.gate) continue;
            const float *gate = in.gate.at(asker(i), head), *read = reads[i];
            float* out = call.out.at(slot(i), head);
            for (Index p = 0; p < P; p += LANES) store(out + p, load(read + p) * load(gate + p));
        }
    }

    void backward() {
        gather();
        const Matrix dreads = reads.top(asked);
        for (Index i = 0; i < asked; i++) differentiate_gate(i, dreads[i]);
        multiply_lower(dscores, values.top(length), transpose(transposed, dreads), 0);
        for (Index k = 0; k < length; k++) {  // The diagonal has its own formula.
            dself[k] = k < asked ? dscores[k][k] : 0;
            for (Index i = smaller(k, asked) / LANES * LANES; i < width(k); i += LANES)
                store(dscores[k] + i, before(k, i, load(dscores[k] + i)));
        }
        score_plain();
        score_pairs();
        score_own_tokens();
        multiply(values, lower(scores), dreads, {}, Band{INT32_MAX, 0});
        for (Index k = 0; k < length; k++) {
            float* dx = grad.x.at(entry(k), head);
            for (Index p = 0; p < P; p += LANES) add_to(dx + p, load(values[k] + p));
        }
        differentiate_decays();
        multiply(unpaired(dkeys), lower(dscores), unpaired(queries), {}, Band{INT32_MAX, 0});
        multiply(unpaired(dqueries), lower(dscores).flipped(), unpaired(keys), {}, Band{0, INT32_MAX});
        differentiate_weights();
        for (Index k = 0; k < length; k++)
            differentiate_shift(0, in.B.at(entry(k)), dkeys[k], grad.B.at(entry(k)));
        for (Index i = 0; i < asked; i++)
            differentiate_shift(1, in.C.at(asker(i)), dqueries[i], grad.C.at(asker(i)));
    }

    void gather() {
        for (Index k = length - 1; k >= 0; k--) {
            copy_scaled(values[k], in.x.at(entry(k), head), P);
            shift(0, in.B.at(entry(k)), unweighted[k]);
            copy_scaled(keys[k], unweighted[k], N, later(k));
        }
        for (Index i = 0; i < asked; i++) shift(1, in.C.at(asker(i)), queries[i]);
    }

    // The scores of the coordinates that only decay.
    void score_plain() {
        multiply_lower(plain, unpaired(keys).top(length), transpose(transposed, unpaired(queries).top(asked)), 0);
        for (Index i = 0; i < width(length); i++) running[i] = 0;
        for (Index k = 0; k < length; k++) alphas[k] = *in.log_decay.at(entry(k), head);
        for (Index k = 0; k < length; k += LANES) store(alphas + k, exponential(load(alphas + k)));
        for (Index k = 0; k < length; k++) {
            const float alpha = alphas[k];
            running[k] = 1;
            for (Index i = 0; i < width(k); i += LANES) {
                const Vec decay = load(running + i), score = before(k, i, load(plain[k] + i) * decay);
                if (BACKWARD) store(decays[k] + i, decay), store(plain[k] + i, score);
                store(scores[k] + i, score), store(running + i, decay * alpha);
            }
        }
    }

    // Adds the pairs' scores, and in the backward pass takes their gradients too.
    void score_pairs() {
        Step* dsteps = steps + call.longest;
        for (Index pair = 0; pair < M; pair += LANES) {
            for (Index k = 0; k < length; k++) {
                UNROLLED(n, 4) steps[k].F[n] = load(in.transition.at(entry(k), head) + n * M + pair);
                UNROLLED(n, 2) steps[k].key[n] = load(keys[k] + n * M + pair);
                if (BACKWARD) dsteps[k] = {};
            }
            for (Index first = 0; first < asked; first += 4) {
                carry(first, pair);
                if (BACKWARD) differentiate_carry(first, pair, dsteps);
            }
            for (Index k = 0; BACKWARD && k < length; k++) {
                UNROLLED(n, 4) add_to(grad.transition.at(entry(k), head) + n * M + pair, dsteps[k].F[n]);
                UNROLLED(n, 2) store(dkeys[k] + n * M + pair, dsteps[k].key[n]);
            }
        }
    }

    // Carries four queries back to the row's start. Each is zero until its own token.
    void carry(Index first, Index pair) const {
        Vec a[4] = {}, b[4] = {};
        const Index last = smaller(first + 4, asked), tokens = length, stride = scores.stride;
        float* score = scores[first] + first;
        for (Index k = first; k < tokens; k++, score += stride) {
            if (k < last) UNROLLED(j, 4) if (k == first + j)
                a[j] = load(queries[k] + pair), b[j] = load(queries[k] + M + pair);
            const auto& [F, key] = steps[k];
            Vec dots[4];
            UNROLLED(j, 4) dots[j] = a[j] * key[0] + b[j] * key[1];
            const Quad sums = sum_four(dots[0], dots[1], dots[2], dots[3]);
            UNROLLED(j, 4) {
                if (BACKWARD) path[k].a[j] = a[j], path[k].b[j] = b[j];
                const Vec turned = F[0] * a[j] + F[2] * b[j];
                b[j] = F[1] * a[j] + F[3] * b[j], a[j] = turned;
            }
            *reinterpret_cast<Quad*>(score) += sums;
        }
    }

    void differentiate_carry(Index first, Index pair, Step* dsteps) const {
        Vec da[4] = {}, db[4] = {};
        const Index last = smaller(first + 4, asked);
        for (Index k = length - 1; k >= first; k--) {
            const auto& [F, key] = steps[k];
            const auto& [a, b] = path[k];
            auto add_products = [](Vec& sum, const Vec* x, const Vec* y) {
                sum += (x[0] * y[0] + x[1] * y[1]) + (x[2] * y[2] + x[3] * y[3]);
            };
            Step& dstep = dsteps[k];
            add_products(dstep.F[0], a, da), add_products(dstep.F[1], a, db);
            add_products(dstep.F[2], b, da), add_products(dstep.F[3], b, db);
            Vec dkey0 = dstep.key[0], dkey1 = dstep.key[1];
            const float* dscore = dscores[k] + first;
            UNROLLED(j, 4) {
                const Vec g = splat(dscore[j]), turned = g * key[0] + F[0] * da[j] + F[1] * db[j];
                db[j] = g * key[1] + F[2] * da[j] + F[3] * db[j], da[j] = turned;
                dkey0 += g * a[j], dkey1 += g * b[j];
            }
            dstep.key[0] = dkey0, dstep.key[1] = dkey1;
            if (k < last) UNROLLED(j, 4) if (k == first + j)
                store(dqueries[k] + pair, da[j]), store(dqueries[k] + M + pair, db[j]);
        }
    }

    void score_own_tokens() {
        for (Index i = 0; i < asked; i++) scores[i][i] = own(i) * dot(queries[i], unweighted[i]) + *in.D.at(head);
    }

    // A token's decay is in the scores of every query from it on with every key before it.
    void differentiate_decays() {
        for (Index i = 0; i < width(length); i++) running[i] = 0;
        for (Index k = length - 1; k >= 0; k--) {
            Vec sum{};
            for (Index i = 0; i < width(k); i += LANES) {
                const Vec dscore = load(dscores[k] + i);
                sum += before(k + 1, i, load(running + i));
                add_to(running + i, dscore * load(plain[k] + i));
                store(dscores[k] + i, dscore * load(decays[k] + i));
            }
            *grad.log_decay.at(entry(k), head) += sum_lanes(sum);
        }
    }

    // From the gradient of the weighted keys to that of the plain ones, with the tokens' own scores.
    void differentiate_weights() {
        for (Index k = 0; k < length; k++) {
            const float dlater = dot(dkeys[k], unweighted[k]), ddot = dself[k] * own(k);
            *grad.own.at(entry(k), head) += dlater;
            if (k) *grad.rest.at(entry(k - 1), head) += dlater;
            copy_scaled(dkeys[k], dkeys[k], N, later(k));
            if (k >= asked) continue;
            *grad.own.at(entry(k), head) += dself[k] * dot(queries[k], unweighted[k]);
            *grad.D.at(head) += dself[k];
            for (Index n = 0; n < N; n += LANES) {
                add_to(dkeys[k] + n, ddot * load(queries[k] + n));
                add_to(dqueries[k] + n, ddot * load(unweighted[k] + n));
            }
        }
    }

    void differentiate_gate(Index i, float* dread) const {
        const float *dout = call.out.at(slot(i), head), *read = call.reads.at(slot(i), head);
        if (!in.gate) return copy_scaled(dread, dout, P);
        const float* gate = in.gate.at(asker(i), head);
        float* dgate = grad.gate.at(asker(i), head);
        for (Index p = 0; p < P; p += LANES)
            store(dread + p, load(dout + p) * load(gate + p)), add_to(dgate + p, load(dout + p) * load(read + p));
    }

    // Applies the gain and the bias. `kind` is 0 for B and 1 for C.
    void shift(Index kind, const float* from, float* to) const {
        const float *gain = in.gains.at(kind), *bias = in.biases.at(kind, head);
        for (Index n = 0; n < N; n += LANES) store(to + n, load(from + n) * load(gain + n) + load(bias + n));
    }

    void differentiate_shift(Index kind, const float* from, const float* dto, float* dfrom) const {
        const float* gain = in.gains.at(kind);
        float *dgain = grad.gains.at(kind), *dbias = grad.biases.at(kind, head);
        for (Index n = 0; n < N; n += LANES) {
            const Vec d = load(dto + n);
            add_to(dgain + n, d * load(from + n)), add_to(dbias + n, d), add_to(dfrom + n, d * load(gain + n));
        }
    }

    float dot(const float* a, const float* b) const { return sum_lanes(dot_lanes(a, b, N)); }

    // A key's weight for its own token, and for all later ones.
    float own(Index k) const { return *in.own.at(entry(k), head); }
    float later(Index k) const { return k ? own(k) + *in.rest.at(entry(k - 1), head) : 0; }

    // Where a key's inputs, a query's inputs and a query's result lie.
    Index entry(Index k) const { return *call.entries.at(end - 1 - k); }
    Index asker(Index i) const { return call.last_only ? row : entry(i); }
    Index slot(Index i) const { return call.last_only ? row : end - 1 - i; }

    // Key k's scores are kept this far, so that every tile of a product finds zeros past the diagonal.
    Index width(Index k) const { return round_up(smaller(k + 1, asked), larger(LANES, 8)); }
    // Zeroes the lanes of queries i, i + 1, ... that are not before k.
    ALWAYS_INLINE Vec before(Index k, Index i, Vec x) const {
        static constexpr float COUNT[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return load(COUNT) < float(smaller(k, asked) - i) ? x : Vec{};
    }
    Matrix lower(const Matrix& square) const { return square.top(length).left(asked); }
    Matrix unpaired(const Matrix& all) const { return {all.data + 2 * M, all.rows, N - 2 * M, all.stride}; }

    const RowCall& call;
    const RowTensors &in, &grad;
    const Index P = call.head_dim, N = call.d_state, M = call.pairs;
    Index row, head, end, length, asked;
    Matrix unweighted, keys, queries, values, reads, dkeys, dqueries, transposed;
    Matrix decays, plain, scores, dscores;  // by key, and then by query
    float* alphas;                          // by key
    float *running, *dself;                 // by query; `dself` is the gradient of its own score
    Step* steps;
    Block* path;  // the queries as they meet each key
};
