# mypy: allow-untyped-defs
"""The gradients that need the state: those of q, the gate and D.

One program replays one segment of one head from its snapshot, so no chunk's state ever reaches memory.
A read is S·q, the output before skip and gate.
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
    following,
    load_for_all_ranks,
    load_rotated,
    load_values,
    mixing,
    prefetch_chunk,
    scaled,
    sigmoid,
    store_rank_sum,
    store_rotated_gradient,
    store_weight_gradient,
    sum_over_tokens,
)
from trapezia.kernels.triton.hints import hidden, settled
from trapezia.kernels.triton.tables import FROM_START, WRITTEN, load_per_row
from trapezia.kernels.triton.views import (
    load_rows,
    load_state,
    place,
    prefetch_rows,
    scratch_tile,
    segment_end,
    store_per_row,
)


class QueryGradients(NamedTuple):
    q: Tensor  # a (ROWS, 2·HALF) tile for each chunk
    q_units: Tensor | None  # for each row, if the tiles hold counts
    read: Tensor  # a (ROWS, CHANNELS) tile for each chunk
    gain: Tensor  # for each row, of a factor on its whole read
    z: Tensor | None
    D: Tensor  # (b, H, segments), to be summed
    mimo_z: Tensor | None  # (b, H, segments, R, P), to be summed
    mimo_o: Tensor | None


@triton.jit
def _through_gate(ungated, grad_y, inputs, at, start, T: tl.constexpr):
    """The gradient of y_r, and the terms that sum to those of z, mimo_z and mimo_o."""
    dtype: tl.constexpr = inputs.z.data.dtype.element_ty
    z = load_for_all_ranks(inputs.z, at, start, T)
    gate = scaled(z, inputs.mimo_z, at, T)
    opening = sigmoid(gate)
    grad = load_for_all_ranks(grad_y, at, start, T) * opening
    of_mimo_o = as_rows(grad * gate * ungated, T).to(dtype)
    grad = scaled(grad, inputs.mimo_o, at, T)
    grad_gate = grad * (1 + gate * (1 - opening)) * ungated
    of_mimo_z = as_rows(grad_gate * z, T).to(dtype)
    return grad * gate, scaled(grad_gate, inputs.mimo_z, at, T), of_mimo_z, of_mimo_o


@triton.jit
def _through_output(read, totals, inputs, grad_y, out, at, start, T: tl.constexpr):
    """Store and return the read's gradient, and add to those of D, mimo_z and mimo_o."""
    grad_D, grad_mimo_z, grad_mimo_o = totals
    channels, v = tl.arange(0, T.CHANNELS), by_rank(load_values(inputs, at, start, T), T)
    if inputs.z is None:
        grad_read = by_rank(load_rows(grad_y, at, at.head, start, channels, T.P, T), T).to(tl.float32)
    else:
        ungated = tl.load(inputs.D + at.head) * v + read
        grad_read, of_z, of_mimo_z, of_mimo_o = _through_gate(ungated, grad_y, inputs, at, start, T)
    grad_D += tl.sum(tl.sum(grad_read * v, 0), 1)
    # Rounded first, so that the gain cancels exactly against the keys', which start from the stored value.
    grad_read = grad_read.to(v.dtype)
    grad_gain = tl.sum(grad_read * read, 2)

    # Each tile is rounded before any goes through shared memory, or the fp32 ones would all be held.
    grad_read = settled(as_rows(grad_read, T))
    if out.mimo_z is not None:
        of_mimo_z = settled(of_mimo_z)
    if out.mimo_o is not None:
        of_mimo_o = settled(of_mimo_o)
    if inputs.z is not None:
        store_rank_sum(out.z, of_z, at, start, T)
    store_per_row(out.gain, tl.reshape(grad_gain, T.ROWS), at, start, T)
    if out.mimo_z is not None:
        grad_mimo_z = sum_over_tokens(of_mimo_z, grad_mimo_z, T)
    if out.mimo_o is not None:
        grad_mimo_o = sum_over_tokens(of_mimo_o, grad_mimo_o, T)
    tl.store(scratch_tile(out.read, at, start, channels, T.CHANNELS, T), grad_read)
    return grad_read, (grad_D, grad_mimo_z, grad_mimo_o)


@triton.jit
def _chunk(state, totals, inputs, tables, grad_y, out, at, start, T: tl.constexpr):
    k = load_rotated(inputs.B, inputs.B_bias, tables, at, start, T)
    v = load_values(inputs, at, start, T)
    prefetch_chunk(inputs, tables, at, following(at, start, T), T)
    prefetch_rows(grad_y, at, at.head, start, T.P, T)
    if inputs.z is not None:
        prefetch_rows(inputs.z, at, at.head, start, T.P, T)
    entering = state.to(k.dtype)
    state = advance(state, v, load_per_row(tables, WRITTEN, at, start, T), k, tables, at, start, T)

    q = load_rotated(inputs.C, inputs.C_bias, tables, at, start, T)
    from_start = load_per_row(tables, FROM_START, at, start, T)[:, None]
    weights, _, _ = mixing(tables, at, start, T)
    mixed = (dot(q, tl.trans(k)) * weights).to(q.dtype)
    read = by_rank(dot(mixed, v, dot(q, tl.trans(entering)) * from_start), T)
    grad_read, totals = _through_output(read, totals, inputs, grad_y, out, at, start, T)

    weights, _, _ = mixing(tables, at, start, T)  # cheaper to make again than to hold
    grad_scores = (dot(grad_read, tl.trans(v)) * weights).to(q.dtype)
    grad_q = dot(grad_scores, k, dot(grad_read, entering) * from_start)
    store_rotated_gradient(out.q, out.q_units, grad_q, at, start, T)
    return state, totals


@triton.jit(do_not_specialize=["length"])
def query_gradients(inputs, tables, snapshots, grad_y, out, length, T: tl.constexpr):
    at, segment = place(tl.program_id(0), length, T), tl.program_id(1)
    state = load_state(snapshots, at.index * (at.segments + 1) + segment, T)
    blank = tl.full([SUM_ROWS, T.CHANNELS], 0, tl.float32)
    totals = tl.full([T.TOKENS], 0, tl.float32), blank, blank
    for start in range(segment * T.SEGMENT, segment_end(segment, at, T), T.TOKENS):
        state, totals = _chunk(state, totals, inputs, tables, grad_y, out, at, hidden(start, T.TOKENS), T)

    grad_D, grad_mimo_z, grad_mimo_o = totals
    part = at.index * at.segments + segment
    tl.store(out.D + part, tl.sum(grad_D))
    if out.mimo_z is not None:
        store_weight_gradient(out.mimo_z, part, grad_mimo_z, T)
    if out.mimo_o is not None:
        store_weight_gradient(out.mimo_o, part, grad_mimo_o, T)
