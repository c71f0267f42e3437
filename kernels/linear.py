"""The model's matrix products: torch's own, except on a CPU where the cpu backend's are faster.

torch multiplies fp32 with MKL, which reaches only the speed of AVX2 on AMD's AVX-512 processors.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trapezia.kernels.cpu import library

# Below these, the call and the copying of the factors cost more than they gain.
SHORTEST_SIDE = 16
FEWEST_MULTIPLICATIONS = 2**22


class Linear(nn.Linear):
    """A linear layer with no bias, whose products go through `linear`."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply (..., in) by an (out, in) weight."""
    return _Linear.apply(x, weight) if _suits_kernel(x, weight.T) else functional.linear(x, weight)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, *, accumulate: bool = False) -> Tensor:
    """Multiply two matrices. The product is written to `out` if that is given, or with `accumulate` added."""
    differentiated = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if differentiated or not _suits_kernel(a, b) or not (out is None or _can_receive(out, a, b)):
        return out.addmm_(a, b) if accumulate and out is not None else torch.mm(a, b, out=out)
    if out is None:
        out, accumulate = a.new_empty(len(a), b.shape[1]), False
    factors = (factor if 1 in factor.stride() else factor.contiguous() for factor in (a, b))
    library.call("product", (*a.shape, b.shape[1], accumulate), (*factors, out))
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = x.new_empty(*x.shape[:-1], len(weight))  # no view, which autograd would not let callers change
        matmul(x.flatten(0, -2), weight.T, y.flatten(0, -2))
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad_y = ctx.saved_tensors, grad_y.flatten(0, -2)
        grad_x = matmul(grad_y, weight).view(x.shape) if ctx.needs_input_grad[0] else None
        return grad_x, matmul(grad_y.T, x.flatten(0, -2)) if ctx.needs_input_grad[1] else None


def _suits_kernel(a: Tensor, b: Tensor) -> bool:
    """Whether (..., depth) times (depth, columns) is a large fp32 product of tensors with real memory."""
    if torch.compiler.is_compiling() or not all(map(_is_plain, (a, b))) or torch.is_autocast_enabled("cpu"):
        return False
    if a.ndim < 2 or b.ndim != 2 or a.shape[-1] != len(b):
        return False
    rows = a.shape[:-1].numel()
    large = min(rows, *b.shape) >= SHORTEST_SIDE and rows * b.numel() >= FEWEST_MULTIPLICATIONS
    # Tracers, counters and vmap must see torch's own operation.
    watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return large and not watched and kernel_is_faster()


def _can_receive(out: Tensor, a: Tensor, b: Tensor) -> bool:
    return _is_plain(out) and out.is_contiguous() and out.shape == (len(a), b.shape[1])


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32


@cache
def kernel_is_faster() -> bool:
    """Whether the C++ product beats torch's. No timing decides, so that a resumed run rounds as before."""
    is_amd = False
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    slow_mkl = is_amd and torch.backends.mkl.is_available() and library.instruction_set() == "avx512"
    return slow_mkl and library.find_build_error() is None
