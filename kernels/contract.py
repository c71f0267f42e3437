"""What the scan takes and returns, for every backend.

Shapes use b batch, l length, H heads, P head size, N state size, G groups of B and C, R rank and
M rotary pairs. For each token t and head h, in group h // (H / G):

    φ_t = φ_{t−1} + frequency_t·Δ_t
    k_r = Rot(φ_t)(B_r + B_bias_r)    q_r = Rot(φ_t)(C_r + C_bias_r)    v_r = x ⊙ mimo_x_r
    W_t = Σ_r v_r k_rᵀ
    S_t = α_t·(S_{t−1} + (1 − λ_t)·Δ_t·W_{t−1}) + λ_t·Δ_t·W_t
    y_r = S_t q_r + D·v_r
    y   = Σ_r mimo_o_r ⊙ y_r ⊙ silu(z ⊙ mimo_z_r)

Rot turns coordinates (i, i + N/2) by φ_i for each i < M. A reset at t zeroes S_{t−1}, W_{t−1}
and φ_{t−1}.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trapezia.errors import UserError


class ScanInputs(NamedTuple):
    """The inputs of one scan.

    With `z` the output is y, (b, l, H, P). Without it, the output is the ungated y_r, (b, l, R, H, P).

    Backends receive x, B, C and z in one dtype, which the output takes too, and the rest in fp32
    (float64 beside float64). Tensors may be strided.
    """

    x: Tensor  # (b, l, H, P)
    B: Tensor  # (b, l, R, G, N), normalised
    C: Tensor  # (b, l, R, G, N), normalised
    dt: Tensor  # (b, l, H), Δ > 0
    log_decay: Tensor  # (b, l, H), log α ≤ 0
    trapezoid: Tensor  # (b, l, H), λ in [0, 1]
    frequency: Tensor | None = None  # (b, l, 1 or H, M), radians per unit of Δ
    B_bias: Tensor | None = None  # (H, R, N), default 0
    C_bias: Tensor | None = None  # (H, R, N), default 0
    D: Tensor | None = None  # (H,), default 0
    z: Tensor | None = None  # (b, l, H, P)
    mimo_x: Tensor | None = None  # (H, R, P), default 1
    mimo_z: Tensor | None = None  # (H, R, P), default 1
    mimo_o: Tensor | None = None  # (H, R, P), default 1
    resets: Tensor | None = None  # (b, l) bool, true at a document's first token


class ScanState(NamedTuple):
    """What carries from one call to the next, in fp32 or better."""

    ssm: Tensor  # (b, H, P, N), S
    phase: Tensor  # (b, H, M), φ modulo 2π
    key: Tensor  # (b, H, R, N), the last token's k, rotated
    value: Tensor  # (b, H, R, P), the last token's v


class ScanShape(NamedTuple):
    batch: int
    length: int
    heads: int
    head_dim: int
    d_state: int
    groups: int = 1
    rank: int = 1
    pairs: int = 0


class Gradients(NamedTuple):
    """What the backward kernels of a fused backend return."""

    inputs: ScanInputs  # each in its input's shape and dtype; None for an absent input and for resets
    ssm: Tensor  # (b, H, P, N), of the initial S
    phase: Tensor  # (b, H, M), of the initial φ


# From the inputs, and a state or None for zero, to the output and the final state.
Scan = Callable[[ScanInputs, ScanState | None], tuple[Tensor, ScanState]]


def get_shape(inputs: ScanInputs) -> ScanShape:
    batch, length, heads, head_dim = inputs.x.shape
    rank, groups, d_state = inputs.B.shape[2:]
    pairs = 0 if inputs.frequency is None else inputs.frequency.shape[-1]
    return ScanShape(batch, length, heads, head_dim, d_state, groups, rank, pairs)


def state_shapes(shape: ScanShape) -> list[tuple[int, ...]]:
    b, _, H, P, N, _, R, M = shape
    return [(b, H, P, N), (b, H, M), (b, H, R, N), (b, H, R, P)]


def zero_state(inputs: ScanInputs) -> ScanState:
    return ScanState(*(inputs.dt.new_zeros(size) for size in state_shapes(get_shape(inputs))))


def check_shapes(inputs: ScanInputs, state: ScanState | None) -> None:
    """Refuse a tensor of the wrong shape or on the wrong device, because fused kernels index raw memory."""
    if inputs.x.ndim != 4 or inputs.B.ndim != 5:
        raise UserError("The scan takes x as (b, l, H, P) and B as (b, l, R, G, N).")
    b, length, H, P, N, G, R, M = shape = get_shape(inputs)
    if min(shape[:-1]) < 1 or H % G or N % 2 or 2 * M > N:
        raise UserError(
            f"The scan cannot take {shape}: sizes must be positive, groups must divide heads, "
            "and d_state must be even and at least twice the pairs."
        )
    shared_frequency = inputs.frequency is not None and inputs.frequency.shape[2:3] == (1,)
    expected = {
        **dict.fromkeys(("x", "z"), (b, length, H, P)),
        **dict.fromkeys(("B", "C"), (b, length, R, G, N)),
        **dict.fromkeys(("dt", "log_decay", "trapezoid"), (b, length, H)),
        **dict.fromkeys(("B_bias", "C_bias"), (H, R, N)),
        **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (H, R, P)),
        "frequency": (b, length, 1 if shared_frequency else H, M),
        "D": (H,),
        "resets": (b, length),
        **dict(zip(ScanState._fields, state_shapes(shape), strict=True)),
    }
    named = zip(ScanInputs._fields + ScanState._fields, (*inputs, *(state or ())), strict=False)
    for name, tensor in named:
        if tensor is not None and (tensor.shape != expected[name] or tensor.device != inputs.x.device):
            raise UserError(
                f"The scan's {name} is {tuple(tensor.shape)} on {tensor.device}, "
                f"and should be {expected[name]} on {inputs.x.device}."
            )


def with_uniform_dtypes(inputs: ScanInputs) -> ScanInputs:
    """Convert the mixture of dtypes that autocast leaves to the two that `ScanInputs` promises."""
    wide = torch.promote_types(inputs.x.dtype, torch.float32)
    dtypes = {**dict.fromkeys(("x", "B", "C", "z"), inputs.x.dtype), "resets": torch.bool}
    named = zip(ScanInputs._fields, inputs, strict=True)
    return ScanInputs._make(None if t is None else t.to(dtypes.get(name, wide)) for name, t in named)


def with_defaults(inputs: ScanInputs) -> ScanInputs:
    """Fill in the default of each bias, D and mimo weight that is None."""
    _, _, H, P, N, _, R, _ = get_shape(inputs)
    defaults = {
        **dict.fromkeys(("B_bias", "C_bias"), ((H, R, N), 0.0)),
        **dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), ((H, R, P), 1.0)),
        "D": ((H,), 0.0),
    }
    absent = [name for name in defaults if getattr(inputs, name) is None]
    return inputs._replace(**{name: inputs.dt.new_full(*defaults[name]) for name in absent})
