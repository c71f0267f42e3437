"""The linear recurrence of 2×2 transitions, which do not commute and so have no running phase.

With shapes as in the scan's contract, for each token t, head and pair:

    G ← F_t·G        read_r = Σ_pairs query_rᵀ·G        G ← G + Σ_r key_r·value_rᵀ
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from trapezia.kernels.contract import ScanShape
from trapezia.kernels.cpu.library import call

CHUNK_TOKENS = 16
SPAN_ELEMENTS = 2**26  # in the largest tensor of a span, of which backward holds about ten
SEGMENT_TOKENS = 16  # between the C++ kernel's snapshots; also in pairs.h
VECTOR_FLOATS = 16


class PairInputs(NamedTuple):
    """All of one dtype. A recurrence over these returns the reads, (b, l, H, R, P), and the last G."""

    transition: Tensor  # (b, l, H, 2, 2, M), F
    key: Tensor  # (b, l, H, R, 2, M)
    query: Tensor  # (b, l, H, R, 2, M)
    value: Tensor  # (b, l, H, R, P)
    state: Tensor  # (b, H, 2, M, P), G


Recurrence = Callable[[PairInputs], tuple[Tensor, Tensor]]


def sequential(inputs: PairInputs) -> tuple[Tensor, Tensor]:
    """Run the recurrence a token at a time, as the equations read."""
    state, reads = inputs.state, []
    for transition, key, query, value in zip(*(tensor.unbind(1) for tensor in inputs[:4]), strict=True):
        state = _apply(transition, state)
        reads.append(query.flatten(-2) @ state.flatten(2, 3))
        state = state + (key.flatten(-2).mT @ value).view_as(state)
    return torch.stack(reads, 1), state


def parallel(inputs: PairInputs) -> tuple[Tensor, Tensor]:
    """Run the recurrence in torch, on any device. A large one goes in spans, which backward recomputes."""
    per_chunk = inputs.key[:, 0].numel() * CHUNK_TOKENS**2
    span = CHUNK_TOKENS * max(SPAN_ELEMENTS // per_chunk, 1)
    if inputs.key.shape[1] <= span:
        return _by_doubling(inputs)
    state, reads = inputs.state, []
    for transition, key, query, value in zip(*(tensor.split(span, 1) for tensor in inputs[:4]), strict=True):
        part = PairInputs(transition, key, query, value, state)
        read, state = checkpoint(_by_doubling, part, use_reentrant=False, preserve_rng_state=False)
        reads.append(read)
    return torch.cat(reads, 1), state


def _by_doubling(inputs: PairInputs) -> tuple[Tensor, Tensor]:
    """Scan by doubling within the chunks and then over them, so that the depth grows as log l."""
    batch, length, _, rank, _ = inputs.value.shape
    size = min(CHUNK_TOKENS, length)
    padding = -length % size
    eye = torch.eye(size + 2, dtype=inputs.state.dtype, device=inputs.state.device)

    def in_chunks(tensor: Tensor, filler: Tensor) -> Tensor:
        """(b, l, ...) as (size, chunks, b, ...)."""
        padded = torch.cat([tensor, filler.expand(batch, padding, *tensor.shape[2:])], 1)
        return padded.unflatten(1, (-1, size)).transpose(0, 2)

    transition = in_chunks(inputs.transition, eye[:2, :2, None])
    key, query, value = (in_chunks(tensor, eye[0, 1]) for tensor in inputs[1:4])
    value = value.movedim(0, 3).flatten(3, 4)  # (chunks, b, H, size·R, P)

    # Each of a chunk's keys gets a column of its own, and is carried to every later token.
    own_column = eye[:size, :size].view(size, *[1] * 5, size, 1)
    from_start, carried = _prefixes(transition, (key.movedim(4, -1).unsqueeze(-2) * own_column).flatten(-2))
    writes = (carried[-1].flatten(3, 4) @ value).unflatten(3, (2, -1))
    whole, written = _prefixes(from_start[-1], writes)
    states = torch.cat([inputs.state[None], _apply(whole, inputs.state) + written])

    earlier = torch.ones_like(eye[:size, :size]).tril(-1).repeat_interleave(rank, 1)
    weights = (query.flatten(-2) @ carried.flatten(4, 5)) * earlier.view(size, 1, 1, 1, 1, -1)
    at_start = (query.unsqueeze(-2) * from_start.unsqueeze(4)).sum(-3).flatten(-2)
    weights, at_start = (tensor.movedim(0, 3).flatten(3, 4) for tensor in (weights, at_start))
    reads = (weights @ value + at_start @ states[:-1].flatten(3, 4)).unflatten(3, (size, rank))
    return reads.permute(1, 0, 3, 2, 4, 5).flatten(1, 2)[:, :length], states[-1]


def _prefixes(transition: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
    """Compute, along the first axis, F_t…F_0 and G_t = F_t·G_{t−1} + added_t from zero."""
    distance = 1
    while distance < len(added):
        later = transition[distance:]
        added = torch.cat([added[:distance], added[distance:] + _apply(later, added[:-distance])])
        products = (later.unsqueeze(-2) * transition[:-distance].unsqueeze(-4)).sum(-3)
        transition = torch.cat([transition[:distance], products])
        distance *= 2
    return transition, added


def _apply(transition: Tensor, state: Tensor) -> Tensor:
    """Apply (..., 2, 2, M) transitions to a (..., 2, M, P) state."""
    first, second = transition.unsqueeze(-1).unbind(-3)
    return first * state[..., :1, :, :] + second * state[..., 1:, :, :]


def fused(inputs: PairInputs) -> tuple[Tensor, Tensor]:
    """Run the recurrence in C++, in fp32, with a hand-written backward pass."""
    width = inputs.value.shape[-1]
    if padding := -width % VECTOR_FLOATS:
        inputs = inputs._replace(value=pad(inputs.value, (0, padding)), state=pad(inputs.state, (0, padding)))
    reads, state = _PairScan.apply(*(tensor.contiguous() for tensor in inputs))
    return (reads[..., :width], state[..., :width]) if padding else (reads, state)


class _PairScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs = PairInputs(*tensors)
        shape, state, reads = _shape(inputs), inputs.state.clone(), torch.zeros_like(inputs.value)
        snapshots = state.new_empty(-(-shape.length // SEGMENT_TOKENS), *state.shape)
        call("pairs_forward", shape, (*inputs[:4], state, reads, snapshots))
        ctx.save_for_backward(*inputs, snapshots)
        return reads, state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_reads: Tensor, grad_state: Tensor) -> tuple[Tensor, ...]:
        *tensors, snapshots = ctx.saved_tensors
        inputs = PairInputs(*tensors)
        grad_state = grad_state.clone(memory_format=torch.contiguous_format)
        grads = (*map(torch.zeros_like, inputs[:4]), grad_state)
        call("pairs_backward", _shape(inputs), (*inputs, grad_reads.contiguous(), snapshots, *grads))
        return grads


def _shape(inputs: PairInputs) -> ScanShape:
    batch, length, heads, rank, width = inputs.value.shape
    pairs = inputs.key.shape[-1]
    return ScanShape(batch, length, heads, width, 2 * pairs, heads, rank, pairs)
