"""The output head and its cross-entropy, a chunk of rows at a time.

The logits of the paper's micro-batch are 8 GB in fp32. Here one chunk's are made, turned into their
own gradient, multiplied back and dropped, so nothing is computed twice and nothing large is kept.
"""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trapezia.kernels.linear import matmul

IGNORED = -100
# Fewer rows leave the products bound by reading the weights.
CHUNK_ROWS = {"cpu": 1024, "cuda": 4096}
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, *, fused: bool = True, grad_in_place: bool = False
) -> Tensor:
    """Sum the cross-entropy of `hidden @ weight.T` over the targets that are not `IGNORED`.

    `hidden` is (..., d_model), `weight` is (vocabulary, d_model), and `targets` is (...).
    Products are in autocast's dtype. Every sum outside a product is in fp32. On CUDA, `fused`
    takes the softmax in a Triton kernel.

    With `grad_in_place`, the weight's gradient is added to `weight.grad` at once, and autograd carries
    only that of `hidden`. That spares three passes over the matrix, but the loss must not be scaled.
    """
    device = "cuda" if hidden.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    rows = hidden.flatten(0, -2)
    chunks = max(len(rows) // CHUNK_ROWS[device], 1)
    softmax = replace_by_gradient
    runs_triton = hidden.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    if fused and runs_triton and dtype != torch.float64 and _HAS_TRITON:
        from trapezia.kernels.triton.cross_entropy import replace_by_gradient as softmax
    weight, grad_weight = (weight.detach(), weight.grad) if grad_in_place else (weight, None)
    assert grad_weight is not None or not grad_in_place, "weight.grad must exist to be added to"
    with torch.autocast(device, enabled=False):
        return _LinearCrossEntropy.apply(
            rows, weight, targets.flatten(), softmax, dtype, chunks, differentiate, grad_weight
        )


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        softmax: Callable[[Tensor, Tensor], Tensor],
        dtype: torch.dtype,
        chunks: int,
        differentiate: bool,
        grad_weight: Tensor | None,
    ) -> Tensor:
        counted = (targets != IGNORED).unsqueeze(-1)
        targets = targets.masked_fill(targets == IGNORED, 0)
        # An ignored row is zero, so it adds nothing to the weight's gradient.
        rows, matrix = hidden.to(dtype).masked_fill(~counted, 0), weight.to(dtype)
        returns_grad_weight = differentiate and ctx.needs_input_grad[1]
        if returns_grad_weight:
            grad_weight = torch.zeros_like(weight, dtype=torch.promote_types(dtype, torch.float32))
        buffer, grad_rows = rows.new_empty(-(-len(rows) // chunks), len(matrix)), torch.empty_like(rows)
        losses = []
        parts = (tensor.tensor_split(chunks) for tensor in (rows, targets, grad_rows))
        for chunk, wanted, grad_chunk in zip(*parts, strict=True):
            logits = matmul(chunk, matrix.T, out=buffer[: len(chunk)])
            losses.append(softmax(logits, wanted))
            if differentiate:
                matmul(logits, matrix, out=grad_chunk)
            if differentiate and grad_weight is not None:
                _add_product(grad_weight, logits.T, chunk)
        if differentiate:
            ctx.save_for_backward(grad_rows, counted, grad_weight if returns_grad_weight else None)
        return (torch.cat(losses) * counted.squeeze(-1)).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_rows, counted, grad_weight = ctx.saved_tensors
        grad_weight = None if grad_weight is None else grad_weight * grad_loss
        return grad_rows * (counted * grad_loss), grad_weight, *[None] * 6


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a·b, where `total` may be wider than the factors."""
    if total.dtype == a.dtype:
        matmul(a, b, out=total, accumulate=True)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:  # a CPU has no product of mixed dtypes
        total += a @ b


def replace_by_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's cross-entropy, and overwrite its logits with softmax − one-hot."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    torch.log_softmax(wide, -1, out=wide)
    picked = wide.gather(-1, targets.unsqueeze(-1))
    wide.exp_().scatter_(-1, targets.unsqueeze(-1), picked.expm1())
    logits.copy_(wide)
    return -picked.squeeze(-1)
