"""Small layers that the mixers and the blocks share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from trapezia.kernels.linear import Linear

NORM_EPSILON = 1e-5


def upcast(tensor: Tensor) -> Tensor:
    """Convert to fp32, unless the tensor is in float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))


class RMSNorm(nn.Module):
    """Normalises each `group` of channels (all by default) in fp32, and keeps the input's dtype."""

    def __init__(self, width: int, group: int | None = None) -> None:
        super().__init__()
        self.group = group or width
        self.weight = nn.Parameter(torch.ones(width))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        wide = upcast(x)
        if self.group == x.shape[-1]:
            return functional.rms_norm(wide, [self.group], upcast(self.weight), NORM_EPSILON).to(x.dtype)
        groups = functional.rms_norm(wide.unflatten(-1, (-1, self.group)), [self.group], eps=NORM_EPSILON)
        return (groups.flatten(-2) * self.weight).to(x.dtype)


class GatedMLP(nn.Module):
    """The SwiGLU feed-forward layer, from (..., d_model) to the same shape."""

    def __init__(self, d_model: int, width: int) -> None:
        super().__init__()
        self.fc1 = Linear(d_model, 2 * width)
        self.fc2 = Linear(width, d_model)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(value * functional.silu(gate))

    def list_fused_projections(self) -> dict[nn.Linear, list[int]]:
        """Give the rows of the value and of the gate in `fc1`, as a `Mixer` does for its projections."""
        return {self.fc1: [self.fc2.in_features] * 2}
