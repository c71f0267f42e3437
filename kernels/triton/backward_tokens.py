# mypy: allow-untyped-defs
"""The gradients of Δ, log α, λ and the frequencies. One program takes one segment of one head.

A token's decay and turn act on every pair of an earlier key and a later query. From one token to the
next, that set gains one key and loses one query, so their gradients are running sums. Rounding errors
would pile up along the sequence, so each segment starts again from an anchor: the sum itself, from
the state and its gradient at the snapshot. The turn's sum, whose terms cancel more, is also steered to
end at the next anchor, which takes another factor of √3 off its error.

As the last kernel, it also adds up the walks' shares of the small weights' gradients.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trapezia.kernels.triton.tables import BLOCK, load_frequencies, load_last_reset
from trapezia.kernels.triton.views import load_halves, load_tokens, place, scratch, segment_end

CHANNELS = tl.constexpr(32)  # rows of a state in registers at once
SHARED_VALUES = tl.constexpr(2048)  # of a weight's shares, in registers at once


class TokenGradients(NamedTuple):
    dt: Tensor
    log_decay: Tensor
    trapezoid: Tensor
    frequency: Tensor  # (b, l, H, M)
    phase: Tensor  # (b, H, M), of the entering phase


class WeightGradients(NamedTuple):
    """Either the programs' shares, (b, H, programs, ...), or their totals, (H, ...)."""

    D: Tensor
    mimo_x: Tensor | None
    mimo_z: Tensor | None
    mimo_o: Tensor | None


@triton.jit
def _sum_shares(shares, totals, programs, at, SIZE: tl.constexpr, WIDTH: tl.constexpr, T: tl.constexpr):
    """A head's SIZE values, summed in a fixed order. A weight that nothing used has no shares."""
    if totals is not None:
        HEIGHT: tl.constexpr = SHARED_VALUES // WIDTH
        columns, count = tl.arange(0, WIDTH), tl.num_programs(0) // T.H * programs
        total = tl.full([HEIGHT, WIDTH], 0, tl.float32)
        if shares is not None:
            for first in range(0, count, HEIGHT):
                share = first + tl.arange(0, HEIGHT)[:, None]
                index = (share // programs * T.H + at.head) * programs + share % programs
                exists = (share < count) & (columns[None, :] < SIZE)
                total += tl.load(shares + index * SIZE + columns[None, :], exists, other=0.0)
        tl.store(totals + at.head * SIZE + columns, tl.sum(total, 0), columns < SIZE)


@triton.jit
def _sum_weights(shares, totals, spans, at, T: tl.constexpr):
    WIDTH: tl.constexpr = T.RANKS * T.CHANNELS
    _sum_shares(shares.D, totals.D, at.segments, at, 1, 32, T)
    _sum_shares(shares.mimo_x, totals.mimo_x, spans, at, T.R * T.P, WIDTH, T)
    _sum_shares(shares.mimo_z, totals.mimo_z, at.segments, at, T.R * T.P, WIDTH, T)
    _sum_shares(shares.mimo_o, totals.mimo_o, at.segments, at, T.R * T.P, WIDTH, T)


@triton.jit
def _sum_ranks(buffer, at, position, T: tl.constexpr):
    """Each token's total of what `store_per_row` stored."""
    token = position % T.TOKENS
    pointers = scratch(buffer, at, position - token, T.RANKS, T) + token
    pointers = pointers[:, None] + tl.arange(0, T.RANKS)[None, :] * T.TOKENS
    exists = (position >= 0) & (position < at.length)
    return tl.sum(tl.load(pointers, exists[:, None], other=0.0), 1)


@triton.jit
def _anchors(states, grad_states, WIDTH: tl.constexpr, T: tl.constexpr):
    """The gradients of scaling a (P, N) state's first WIDTH pairs, and of turning each."""
    channels, pairs = tl.arange(0, CHANNELS)[:, None], tl.arange(0, WIDTH)[None, :]
    of_scale, of_turn = tl.full([CHANNELS, WIDTH], 0, tl.float32), tl.full([CHANNELS, WIDTH], 0, tl.float32)
    for block in range(0, T.P, CHANNELS):
        offsets, exists = (block + channels) * T.N + pairs, (block + channels < T.P) & (pairs < T.N // 2)
        first, second = load_halves(states + offsets, exists, T)
        grad_first, grad_second = load_halves(grad_states + offsets, exists, T)
        of_scale += first * grad_first + second * grad_second
        of_turn += first * grad_second - second * grad_first
    return tl.sum(tl.sum(of_scale, 1)), tl.sum(of_turn, 0)


@triton.jit
def _load_grad_phases(grad_phases, at, position, T: tl.constexpr):
    pointers = scratch(grad_phases, at, position[:, None], T.PAIRS, T) + tl.arange(0, T.PAIRS)[None, :]
    return tl.load(pointers, position[:, None] < at.length, other=0.0)


@triton.jit
def _drift(first, last, grad_phases, segment, at, T: tl.constexpr):
    """For each token, how far the turn's running sum strays between the anchors at a segment's two ends."""
    begin, end = segment * T.SEGMENT, segment_end(segment, at, T)
    total = tl.full([BLOCK, T.PAIRS], 0, tl.float32)
    for start in range(begin, end, BLOCK):
        total += _load_grad_phases(grad_phases, at, start + tl.arange(0, BLOCK), T)
    return (first - tl.sum(total, 0) - last) / (end - begin)


@triton.jit(do_not_specialize=["length", "spans"])
def token_gradients(
    inputs,
    last_resets,
    snapshots,
    query_gains,
    keys,
    grad_phases,
    grad_final,
    shares,
    out,
    totals,
    length,
    spans,
    T: tl.constexpr,
):
    """`grad_final` has the gradients of the final S and φ."""
    at, segment = place(tl.program_id(0), length, T), tl.program_id(1)
    if (at.batch == 0) & (segment == 0):
        _sum_weights(shares, totals, spans, at, T)
    tokens, size = tl.arange(0, BLOCK), T.P * T.N
    snapshots += at.index * (at.segments + 1) * size
    here, grad_here = (
        snapshots + segment.to(tl.int64) * size,
        keys.snapshots + (segment.to(tl.int64) * tl.num_programs(0) + at.index) * size,
    )
    decay_sum, _ = _anchors(here, grad_here, T.HALF, T)
    if T.M > 0:
        pairs, last_reset = tl.arange(0, T.PAIRS), load_last_reset(last_resets, at)
        # Turning all that follows a token is turning the state back, and turning the final state.
        turn_sum = -_anchors(here, grad_here, T.PAIRS, T)[1]
        final = snapshots + at.segments.to(tl.int64) * size
        of_final = _anchors(final, grad_final[0] + at.index * size, T.PAIRS, T)[1]
        next_sum = -of_final
        if segment < at.segments - 1:
            next_sum = -_anchors(here + size, grad_here + tl.num_programs(0).to(tl.int64) * size, T.PAIRS, T)[
                1
            ]
        drift = _drift(turn_sum, next_sum, grad_phases, segment, at, T)
        of_final += tl.load(grad_final[1] + at.index * T.M + pairs, pairs < T.M, other=0.0)
        entering = turn_sum + tl.where(last_reset < 0, of_final, 0.0)
        tl.store(out.phase + at.index * T.M + pairs, entering, (pairs < T.M) & (segment == 0))

    for start in range(segment * T.SEGMENT, segment_end(segment, at, T), BLOCK):
        position = start + tokens
        exists, offsets = position < length, (at.batch * length + position) * T.H + at.head
        dt = load_tokens(inputs.dt, at, start, tokens)
        trapezoid = load_tokens(inputs.trapezoid, at, start, tokens)
        grad_later = _sum_ranks(keys.later, at, position, T)
        grad_own = _sum_ranks(keys.own, at, position, T) + grad_later
        grad_pending = _sum_ranks(keys.later, at, position - 1, T)
        tl.store(out.trapezoid + offsets, (grad_own - grad_pending) * dt, exists)
        grad_dt = grad_own * trapezoid + grad_pending * (1 - trapezoid)

        change = _sum_ranks(keys.gain, at, position, T) - _sum_ranks(query_gains, at, position, T)
        grad_log_decay = decay_sum + (tl.cumsum(change, 0) - change)
        decay_sum += tl.sum(change)
        if inputs.resets is not None:
            grad_log_decay = tl.where(load_tokens(inputs.resets, at, start, tokens), 0.0, grad_log_decay)
        tl.store(out.log_decay + offsets, grad_log_decay, exists)

        if T.M > 0:
            grad_phase = _load_grad_phases(grad_phases, at, position, T) + drift[None, :]
            grad_turn = turn_sum[None, :] - (tl.cumsum(grad_phase, 0) - grad_phase)
            turn_sum -= tl.sum(grad_phase, 0)
            grad_turn += tl.where(position[:, None] >= last_reset, of_final[None, :], 0.0)
            grad_dt += tl.sum(grad_turn * load_frequencies(inputs, at, start, tokens, T), 1)
            pointers = out.frequency + offsets[:, None] * T.M + pairs[None, :]
            tl.store(pointers, grad_turn * dt[:, None], exists[:, None] & (pairs[None, :] < T.M))
        tl.store(out.dt + offsets, grad_dt, exists)
