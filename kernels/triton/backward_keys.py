# mypy: allow-untyped-defs
"""The gradients that need the state's gradient: those of k, x and the keys' weights.

One program walks one span of one head from its end, with the state's gradient in its registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trapezia.kernels.triton.chunk import (
    SUM_ROWS,
    advance,
    as_rows,
    by_rank,
    dot,
    load_for_all_ranks,
    load_rotated,
    load_values,
    mixing,
    prefetch_chunk,
    scaled,
    store_rank_sum,
    store_rotated_gradient,
    store_weight_gradient,
    sum_over_tokens,
)
from trapezia.kernels.triton.hints import hidden, settled
from trapezia.kernels.triton.spans import span_bounds, state_after
from trapezia.kernels.triton.tables import FROM_START, TO_END, WRITTEN, load_per_row
from trapezia.kernels.triton.views import (
    place,
    prefetch_scratch,
    scratch_tile,
    store_per_row,
    store_state,
)


class KeyGradients(NamedTuple):
    k: Tensor  # a (ROWS, 2·HALF) tile for each chunk
    k_units: Tensor | None  # for each row, if the tiles hold counts
    gain: Tensor  # for each row, of a factor on all that its key adds to reads and to the final state
    own: Tensor  # for each row, of the weight OWN
    later: Tensor  # for each row, of the weight LATER
    x: Tensor
    mimo_x: Tensor | None  # (b, H, spans, R, P), to be summed
    snapshots: Tensor  # (segments, b, H, P, N), of the state before each segment


@triton.jit
def _through_values(grad_v, grad_mimo_x, inputs, grad_reads, out, at, start, T: tl.constexpr):
    """Add the skip's part to v's gradient, store x's, and add to mimo_x's."""
    grad_read = tl.load(scratch_tile(grad_reads, at, start, tl.arange(0, T.CHANNELS), T.CHANNELS, T))
    grad_v = tl.load(inputs.D + at.head) * by_rank(grad_read, T) + by_rank(grad_v, T)
    store_rank_sum(out.x, scaled(grad_v, inputs.mimo_x, at, T), at, start, T)
    if out.mimo_x is not None:
        of_mimo_x = as_rows(load_for_all_ranks(inputs.x, at, start, T) * grad_v, T).to(grad_read.dtype)
        grad_mimo_x = sum_over_tokens(settled(of_mimo_x), grad_mimo_x, T)
    return grad_mimo_x


@triton.jit
def _chunk(grad_state, grad_mimo_x, inputs, tables, grad_reads, out, at, start, T: tl.constexpr):
    q = load_rotated(inputs.C, inputs.C_bias, tables, at, start, T)
    grad_read = tl.load(scratch_tile(grad_reads, at, start, tl.arange(0, T.CHANNELS), T.CHANNELS, T))
    preceding = tl.maximum(start - T.TOKENS, 0)
    prefetch_chunk(inputs, tables, at, preceding, T)
    prefetch_scratch(grad_reads, at, preceding, T.RANKS * T.CHANNELS, T)
    leaving = grad_state.to(q.dtype)
    from_start = load_per_row(tables, FROM_START, at, start, T)
    grad_state = advance(grad_state, grad_read, from_start, q, tables, at, start, T)

    k = load_rotated(inputs.B, inputs.B_bias, tables, at, start, T)
    v = load_values(inputs, at, start, T)
    scores, grad_mixed = dot(k, tl.trans(q)), dot(v, tl.trans(grad_read))
    weights, decay, same_token = mixing(tables, at, start, T, TRANSPOSED=True)
    grad_weights = scores * grad_mixed
    grad_own = tl.sum(tl.where(same_token, grad_weights, 0.0), 1)
    grad_later = tl.sum(grad_weights * decay, 1)
    mixed, grad_scores = (scores * weights).to(q.dtype), (grad_mixed * weights).to(q.dtype)

    written = load_per_row(tables, WRITTEN, at, start, T)[:, None]
    grad_v = dot(k, tl.trans(leaving))
    grad_later += load_per_row(tables, TO_END, at, start, T) * tl.sum(grad_v * v, 1)
    grad_v = dot(mixed, grad_read, grad_v * written)
    store_per_row(out.gain, tl.sum(grad_v * v, 1), at, start, T)
    store_per_row(out.own, grad_own, at, start, T)
    store_per_row(out.later, grad_later, at, start, T)
    grad_mimo_x = _through_values(grad_v, grad_mimo_x, inputs, grad_reads, out, at, start, T)

    grad_k = dot(grad_scores, q, dot(v, leaving) * written)
    store_rotated_gradient(out.k, out.k_units, grad_k, at, start, T)
    return grad_state, grad_mimo_x


@triton.jit(do_not_specialize=["length"])
def key_gradients(inputs, tables, grad_reads, grad_ssm, summaries, out, length, span_tokens, T: tl.constexpr):
    at, span, spans = place(tl.program_id(0), length, T), tl.program_id(1), tl.num_programs(1)
    begin, end = span_bounds(span, span_tokens, length)
    grad_state = state_after(grad_ssm, summaries, spans - 1 - span, at, T)
    grad_mimo_x = tl.full([SUM_ROWS, T.CHANNELS], 0, tl.float32)
    for segment in range((end - 1) // T.SEGMENT, begin // T.SEGMENT - 1, -1):
        chunks = tl.cdiv(tl.minimum(end - segment * T.SEGMENT, T.SEGMENT), T.TOKENS)
        for chunk in range(chunks):
            start = hidden(segment * T.SEGMENT + (chunks - 1 - chunk) * T.TOKENS, T.TOKENS)
            grad_state, grad_mimo_x = _chunk(
                grad_state, grad_mimo_x, inputs, tables, grad_reads, out, at, start, T
            )
        store_state(out.snapshots, at.index + tl.cast(segment, tl.int64) * tl.num_programs(0), grad_state, T)
    if out.mimo_x is not None:
        store_weight_gradient(out.mimo_x, at.index * spans + span, grad_mimo_x, T)
