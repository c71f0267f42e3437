# mypy: allow-untyped-defs
"""From each head's gradients of q and k to those of C, B, their biases and the phase.

Summing over the heads is bound by memory, so the rotation is undone here and not in the walks. One
program takes WIDTH pairs of one chunk through its group's heads in order, which needs no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trapezia.kernels.triton.chunk import SUM_ROWS, by_rank, rotate, side_by_side, sum_over_tokens
from trapezia.kernels.triton.hints import settled
from trapezia.kernels.triton.tables import load_turns
from trapezia.kernels.triton.views import load_rows, load_weights, place, scratch, scratch_tile, store_rows


class Route(NamedTuple):
    """The gradients on the way from k to B, or from q to C."""

    per_head: Tensor
    units: Tensor | None  # for each row, if `per_head` holds counts
    shared: Tensor
    bias: Tensor  # (b × chunks, H, R, N), to be summed


@triton.jit
def _load_halves(route, at, start, pairs, T: tl.constexpr):
    pointers = scratch_tile(route.per_head, at, start, pairs, 2 * T.HALF, T)
    first, second = tl.load(pointers).to(tl.float32), tl.load(pointers + T.HALF).to(tl.float32)
    if route.units is not None:
        units = tl.load(scratch(route.units, at, start, T.RANKS, T) + tl.arange(0, T.ROWS)[:, None])
        first, second = first * units, second * units
    return first, second


@triton.jit
def _load_shared(view, at, start, pairs, T: tl.constexpr):
    group = tl.program_id(1)
    first = load_rows(view, at, group, start, pairs, T.N // 2, T)
    return first, load_rows(view, at, group, start, pairs + T.N // 2, T.N, T)


@triton.jit
def _turn_back(gradient, shared, bias, cos, sin, at, pairs, T: tl.constexpr):
    """The gradient before the rotation, and that of the phase.

    The phase's is taken at q and k as the walks rounded them. Only then does what a pair of tokens adds
    through its query cancel what it adds through its key.
    """
    first = shared[0] + load_weights(bias, at.head, T.N, pairs, T.N // 2, T)
    second = shared[1] + load_weights(bias, at.head, T.N, pairs + T.N // 2, T.N, T)
    first, second = rotate(first, second, cos, sin)
    return rotate(gradient[0], gradient[1], cos, -sin), gradient[1] * first - gradient[0] * second


@triton.jit
def _store_bias(route, gradient, at, WIDTH: tl.constexpr, T: tl.constexpr):
    dtype: tl.constexpr = route.shared.dtype.element_ty
    total = sum_over_tokens(settled(side_by_side(gradient[0].to(dtype), gradient[1].to(dtype))), None, T)
    rank, column = tl.arange(0, SUM_ROWS)[:, None], tl.arange(0, 2 * WIDTH)[None, :]
    half, pair = column // WIDTH, tl.program_id(2) * WIDTH + column % WIDTH
    part = route.bias + (tl.program_id(0).to(tl.int64) * T.H + at.head) * (T.R * T.N)
    tl.store(part + (rank * T.N + half * (T.N // 2) + pair), total, (rank < T.R) & (pair < T.N // 2))


@triton.jit
def _store_shared(route, gradient, at, start, pairs, T: tl.constexpr):
    for half in tl.static_range(2):
        output = route.shared + half * (T.N // 2)
        store_rows(output, gradient[half], at, tl.program_id(1), start, pairs, T.N // 2, T.G, T.N, T)


@triton.jit
def _sum(
    inputs, tables, to_B, to_C, grad_phases, length, TURNS: tl.constexpr, WIDTH: tl.constexpr, T: tl.constexpr
):
    chunks, pairs = tl.cdiv(length, T.TOKENS), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    start = tl.program_id(0) % chunks * T.TOKENS
    first_head = tl.program_id(0) // chunks * T.H + tl.program_id(1) * (T.H // T.G)
    group = place(first_head, length, T)
    if TURNS:
        B, C = _load_shared(inputs.B, group, start, pairs, T), _load_shared(inputs.C, group, start, pairs, T)
    blank = tl.full([T.ROWS, WIDTH], 0, tl.float32)
    grad_B, grad_C = (blank, blank), (blank, blank)
    for head in tl.range(T.H // T.G, num_stages=2):
        at = place(first_head + head, length, T)
        of_k, of_q = _load_halves(to_B, at, start, pairs, T), _load_halves(to_C, at, start, pairs, T)
        if TURNS:
            cos, sin = load_turns(tables, at, start, pairs, T)
            of_k, by_key = _turn_back(of_k, B, inputs.B_bias, cos, sin, at, pairs, T)
            of_q, by_query = _turn_back(of_q, C, inputs.C_bias, cos, sin, at, pairs, T)
            offsets = tl.arange(0, T.TOKENS)[:, None] * T.PAIRS + pairs[None, :]
            tl.store(
                scratch(grad_phases, at, start, T.PAIRS, T) + offsets,
                tl.sum(by_rank(by_key + by_query, T), 0),
            )
        grad_B = grad_B[0] + of_k[0], grad_B[1] + of_k[1]
        grad_C = grad_C[0] + of_q[0], grad_C[1] + of_q[1]
        _store_bias(to_B, of_k, at, WIDTH, T)
        _store_bias(to_C, of_q, at, WIDTH, T)
    _store_shared(to_B, grad_B, group, start, pairs, T)
    _store_shared(to_C, grad_C, group, start, pairs, T)


@triton.jit(do_not_specialize=["length"])
def sum_heads(inputs, tables, to_B, to_C, grad_phases, length, WIDTH: tl.constexpr, T: tl.constexpr):
    """The grid is (b × chunks, G, HALF / WIDTH). `grad_phases` gets PAIRS values for each token."""
    if T.M > 0 and tl.program_id(2) * WIDTH < T.PAIRS:
        _sum(inputs, tables, to_B, to_C, grad_phases, length, T.M > 0, WIDTH, T)
    else:
        _sum(inputs, tables, to_B, to_C, grad_phases, length, False, WIDTH, T)
