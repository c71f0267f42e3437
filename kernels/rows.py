"""A SISO Mamba-3 layer between its projections, on short rows of unequal lengths, on one CPU core.

The rows lie end to end, without padding. No state is formed: for a head, token t reads token s < t with

    score = (own_s + rest_{s+1}) · query_tᵀ·F_t…F_{s+1}·key_s

and itself with own_t·query_tᵀ·key_t + D. That takes time in the square of a row's length.
`train/stack/deep.py` uses it.

Each token takes its inputs from one of U entries, so that a first layer needs only an entry for each symbol.
Shapes use T tokens, H heads, P head size, N state size and M pairs. P, N and M are multiples of 16.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trapezia.kernels.cpu.library import call


class Rows(NamedTuple):
    starts: Tensor  # (rows + 1,) int64, each row's first token and then T
    entries: Tensor  # (T,) int64, each token's entry


class RowInputs(NamedTuple):
    """In fp32, each with a contiguous last axis.

    Along N come the pairs' first coordinates, their second ones, and then those that only decay.
    """

    x: Tensor  # (U, 1 or H, P)
    gate: Tensor | None  # (U, H, P), which multiplies the output
    B: Tensor  # (U, N), normalised without a gain
    C: Tensor  # (U, N), normalised without a gain
    own: Tensor  # (U, H), λ·Δ
    rest: Tensor  # (U, H), (1 − λ)·Δ
    log_decay: Tensor  # (U, H), of the coordinates that only decay
    transition: Tensor | None  # (U, H, 2, 2, M), F
    gains: Tensor  # (2, N), of the norms of B and C
    biases: Tensor  # (2, H, N), of B and C
    D: Tensor  # (H,)


def mix_rows(inputs: RowInputs, rows: Rows, *, last_only: bool = False) -> Tensor:
    """Give each token's output, (T, H, P).

    With `last_only`, only a row's last token reads. C, the gate and the output then have one entry a row.
    """
    return _MixRows.apply(rows, last_only, *inputs)


def normalise(x: Tensor, epsilon: float) -> Tensor:
    """Scale each row of (count, width) to a mean square of one."""
    return _Normalise.apply(x.contiguous(), torch.tensor([epsilon]))


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: Tensor) -> Tensor:
        normed, scales = torch.empty_like(x), x.new_empty(len(x))
        call("norm_forward", x.shape, (epsilon, x, normed, scales, None))
        ctx.save_for_backward(normed, scales)
        return normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_normed: Tensor) -> tuple[Tensor, None]:
        normed, scales = ctx.saved_tensors
        grad = torch.empty_like(normed)
        call("norm_backward", grad.shape, (None, grad_normed.contiguous(), normed, scales, grad))
        return grad, None


class _MixRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Rows, last_only: bool, *tensors: Any) -> Tensor:
        inputs, count = RowInputs(*tensors), len(rows.starts) - 1
        inputs = inputs._replace(
            transition=None if inputs.transition is None else inputs.transition.contiguous()
        )
        (_, H, N), P = inputs.biases.shape, inputs.x.shape[-1]
        M = 0 if inputs.transition is None else inputs.transition.shape[-1]
        reads = inputs.x.new_empty(count if last_only else len(rows.entries), H, P)
        out = reads if inputs.gate is None else torch.empty_like(reads)
        ctx.rows, ctx.sizes = rows, (count, int(rows.starts.diff().max()), H, P, N, M, last_only)
        call("rows_forward", ctx.sizes, (*rows, *inputs, reads, out, *[None] * len(inputs)))
        ctx.save_for_backward(*inputs, reads)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, reads = ctx.saved_tensors
        grads = [None if tensor is None else tensor.new_zeros(tensor.shape) for tensor in inputs]
        call("rows_backward", ctx.sizes, (*ctx.rows, *inputs, reads, grad_out.contiguous(), *grads))
        return None, None, *grads
