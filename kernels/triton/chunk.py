# mypy: allow-untyped-defs
"""The tiles of one chunk, as forward and backward both build them."""

import triton
import triton.language as tl

from trapezia.kernels.triton.hints import settled
from trapezia.kernels.triton.tables import (
    FIELDS,
    LATER,
    LEVEL,
    LEVEL_REST,
    LOG2_E,
    OWN,
    load_chunk_decay,
    load_per_token,
    load_turns,
)
from trapezia.kernels.triton.views import (
    group_of,
    load_rows,
    load_weights,
    origin,
    prefetch_rows,
    prefetch_scratch,
    scratch_tile,
    store_per_row,
)

SUM_ROWS = tl.constexpr(16)  # a product has at least this many rows, of which sums over tokens use R
LARGEST_COUNT = tl.constexpr(2**15 - 1)
SMALLEST_PEAK = tl.constexpr((127 - 100) << 23)  # the bits of 2⁻¹⁰⁰, whose unit is still a normal number
ROUNDING = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in an fp32's low bits


@triton.jit
def dot(a, b, total=None):
    """Add a·b to an fp32 total. fp32 operands take three TF32 products, as one would keep only 10 bits."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def side_by_side(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), left.shape[0], 2 * left.shape[1])


@triton.jit
def by_rank(tile, T: tl.constexpr):
    """(ROWS, columns) as (RANKS, TOKENS, columns)."""
    return tl.reshape(tile, T.RANKS, tile.shape[0] // T.RANKS, tile.shape[1])


@triton.jit
def as_rows(tile, T: tl.constexpr):
    return tl.reshape(tile, T.ROWS, tile.shape[2])


@triton.jit
def prefetch_chunk(inputs, tables, at, start, T: tl.constexpr):
    """What every walk reads of a chunk."""
    prefetch_rows(inputs.B, at, group_of(at, T), start, T.N, T)
    prefetch_rows(inputs.C, at, group_of(at, T), start, T.N, T)
    prefetch_rows(inputs.x, at, at.head, start, T.P, T)
    prefetch_scratch(tables.scalars, at, start, FIELDS, T)
    if T.M > 0:
        prefetch_scratch(tables.turns, at, start, 2 * T.PAIRS, T)


@triton.jit
def following(at, start, T: tl.constexpr):
    """The next chunk's start, or at the end this one's."""
    return tl.where(start + T.TOKENS < at.length, start + T.TOKENS, start)


@triton.jit
def load_biased(view, bias, at, start, HALF: tl.constexpr, pairs, T: tl.constexpr):
    """Some columns of half 0 or 1 of B or C, with their bias."""
    columns, limit = pairs + HALF * (T.N // 2), (HALF + 1) * (T.N // 2)
    shared = load_rows(view, at, group_of(at, T), start, columns, limit, T)
    return shared + load_weights(bias, at.head, T.N, columns, limit, T)


@triton.jit
def rotate(first, second, cos, sin):
    """Both coordinates of turned pairs, rounded as the products take them."""
    return (first * cos - second * sin).to(first.dtype), (first * sin + second * cos).to(first.dtype)


@triton.jit
def load_rotated(view, bias, tables, at, start, T: tl.constexpr):
    """k from B, or q from C: (ROWS, 2·HALF) in the inputs' dtype."""
    WIDTH: tl.constexpr = T.PAIRS if T.M > 0 else T.HALF
    pairs = tl.arange(0, WIDTH)
    first = load_biased(view, bias, at, start, 0, pairs, T)
    second = load_biased(view, bias, at, start, 1, pairs, T)
    if T.M > 0:
        cos, sin = load_turns(tables, at, start, pairs, T)
        first, second = rotate(first, second, cos, sin)
    if WIDTH < T.HALF:
        first = side_by_side(first, load_biased(view, bias, at, start, 0, pairs + WIDTH, T))
        second = side_by_side(second, load_biased(view, bias, at, start, 1, pairs + WIDTH, T))
    return settled(side_by_side(first, second))


@triton.jit
def load_values(inputs, at, start, T: tl.constexpr):
    """v, (ROWS, CHANNELS) in the inputs' dtype."""
    channels = tl.arange(0, T.CHANNELS)
    v = load_rows(inputs.x, at, at.head, start, channels, T.P, T)
    if inputs.mimo_x is not None:
        v = settled(v * load_weights(inputs.mimo_x, at.head, T.P, channels, T.P, T))
    return v


@triton.jit
def load_for_all_ranks(view, at, start, T: tl.constexpr):
    """x, z or y's gradient, (1, TOKENS, CHANNELS) in fp32."""
    token, channel = tl.arange(0, T.TOKENS)[:, None], tl.arange(0, T.CHANNELS)[None, :]
    pointers = origin(view, at, at.head, start) + (token * view.token + channel * view.column)
    tile = tl.load(pointers, (token < at.length - start) & (channel < T.P), other=0.0)
    return tl.reshape(tile, 1, T.TOKENS, T.CHANNELS).to(tl.float32)


@triton.jit
def store_rank_sum(output, tile, at, start, T: tl.constexpr):
    """Sum (RANKS, TOKENS, CHANNELS) over the ranks, into a contiguous (b, l, H, P) tensor."""
    token, channel = tl.arange(0, T.TOKENS)[:, None], tl.arange(0, T.CHANNELS)[None, :]
    output += ((at.batch * at.length + start) * T.H + at.head) * T.P
    exists = (token < at.length - start) & (channel < T.P)
    tl.store(output + (token * (T.H * T.P) + channel), tl.sum(tile, 0), exists)


@triton.jit
def scaled(tile, weights, at, T: tl.constexpr):
    """A tile by rank, times mimo_x, mimo_z or mimo_o."""
    if weights is not None:
        tile = tile * by_rank(load_weights(weights, at.head, T.P, tl.arange(0, T.CHANNELS), T.P, T), T)
    return tile


@triton.jit
def sigmoid(x):
    """In five instructions, where `tl.sigmoid` spends as many again on subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def _between_all_ranks(tile, T: tl.constexpr):
    if T.RANKS > 1:
        tile = tl.broadcast_to(tile[None, :, None, :], T.RANKS, T.TOKENS, T.RANKS, T.TOKENS)
        tile = tl.reshape(tile, T.ROWS, T.ROWS)
    return tile


@triton.jit
def mixing(tables, at, start, T: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """How each key reaches each query: (ROWS, ROWS) tiles with a row for each query, unless transposed.

    They are the whole weight, the decay to strictly later tokens, and where the two share a token.
    """
    QUERY: tl.constexpr = 0 if TRANSPOSED else 1  # the axis along which a query is constant
    KEY: tl.constexpr = 1 - QUERY
    token, level = tl.arange(0, T.TOKENS), load_per_token(tables, LEVEL, at, start, T)
    gap = tl.expand_dims(level, QUERY) - tl.expand_dims(level, KEY)
    if T.EXACT:
        rest = load_per_token(tables, LEVEL_REST, at, start, T)
        gap += tl.expand_dims(rest, QUERY) - tl.expand_dims(rest, KEY)
    decay = tl.where(tl.expand_dims(token, QUERY) > tl.expand_dims(token, KEY), tl.exp2(gap), 0.0)
    later = tl.expand_dims(load_per_token(tables, LATER, at, start, T), KEY)
    same_token = token[:, None] == token[None, :]
    weights = tl.where(same_token, load_per_token(tables, OWN, at, start, T)[:, None], decay * later)
    return _between_all_ranks(weights, T), _between_all_ranks(decay, T), _between_all_ranks(same_token, T)


@triton.jit
def advance(state, values, weights, keys, tables, at, start, T: tl.constexpr):
    """The state, or its gradient, on the other side of a chunk."""
    weighted = settled((values * weights[:, None]).to(keys.dtype))
    return dot(tl.trans(weighted), keys, state * load_chunk_decay(tables, at, start, T))


@triton.jit
def store_rotated_gradient(tiles, units, gradient, at, start, T: tl.constexpr):
    """The gradient of q or k. Given `units`, as 16-bit counts of a unit for each row.

    The frequencies' gradient is what remains when these nearly cancel. In the same bytes, counts are about
    60 times as precise as bf16.
    """
    if units is not None:
        # As integers, magnitudes keep their order and NaN is the largest, so it reaches the unit.
        peak = tl.max(gradient.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
        unit = tl.maximum(peak, SMALLEST_PEAK).to(tl.float32, bitcast=True) * (1 / LARGEST_COUNT)
        store_per_row(units, unit, at, start, T)
        counts = gradient * (1 / unit)[:, None] + ROUNDING
        gradient = counts.to(tl.int32, bitcast=True).to(tl.int16)
    tl.store(scratch_tile(tiles, at, start, tl.arange(0, 2 * T.HALF), 2 * T.HALF, T), gradient)


@triton.jit
def sum_over_tokens(tile, total, T: tl.constexpr):
    """Add each rank's rows to a (SUM_ROWS, columns) total. As a product, it needs no warp shuffles."""
    of_rank = tl.arange(0, SUM_ROWS)[:, None] == tl.arange(0, T.ROWS)[None, :] // T.TOKENS
    return dot(of_rank.to(tile.dtype), tile, total)


@triton.jit
def store_weight_gradient(parts, index, total, T: tl.constexpr):
    """One program's share of a mimo weight's gradient, into (..., R, P)."""
    rank, channel = tl.arange(0, SUM_ROWS)[:, None], tl.arange(0, T.CHANNELS)[None, :]
    tl.store(parts + (index * T.R + rank) * T.P + channel, total, (rank < T.R) & (channel < T.P))
