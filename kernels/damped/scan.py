"""The damped scan's entry point. It takes and returns what the rotary scan does.

Coordinates (i, i + N/2) of the first M pairs are not rotated. They follow

    h_t = F_t·(h_{t−1} + (1 − λ_t)·Δ_t·u_{t−1}) + λ_t·Δ_t·u_t

The other coordinates decay by α, in an ordinary scan.

F is exp(Δ·A) for A = [[0, 1], [−(a² − κ), −2a]], where a is the decay rate. In closed form that is
e^(−aΔ)·[[p + a·q, q], [−(a² − κ)·q, p − a·q]], with p = cosh(√κ·Δ) and q = sinh(√κ·Δ)/√κ.
The sign of κ is the regime: below zero p and q oscillate, and at zero p = 1 and q = Δ.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.kernels import pieces
from trapezia.kernels import scan as rotary
from trapezia.kernels.contract import (
    ScanInputs,
    ScanState,
    check_shapes,
    get_shape,
    with_uniform_dtypes,
    zero_state,
)
from trapezia.kernels.damped import pairs

SERIES_BELOW = 0.1  # of |√κ·Δ|, where the closed forms and their gradients lose digits


def scan(
    inputs: ScanInputs, state: ScanState | None = None, *, backend: str, regime: str, overdamping: float = 1.0
) -> tuple[Tensor, ScanState]:
    """Run the damped scan. `frequency` is ν, and by the regime κ is −ν², 0 or (overdamping·a·tanh ν)²."""
    check_shapes(inputs, state)
    inputs = with_uniform_dtypes(inputs)
    if state is not None:
        state = ScanState(*(tensor.to(inputs.dt.dtype) for tensor in state))
    shape, before = get_shape(inputs), state or zero_state(inputs)
    M = shape.pairs
    with torch.autocast("cuda" if inputs.x.is_cuda else "cpu", enabled=False):
        transition = _transition(inputs, regime, overdamping)
        y, ssm = _scan_pairs(_part(inputs, M, paired=True), _state_part(before, M, True), transition, backend)
        if shape.d_state > 2 * M:
            others = _part(inputs, M, paired=False)._replace(D=None, z=None)
            plain, rest = rotary.scan(others, state and _state_part(state, M, False), backend=backend)
            y, ssm = (
                y + plain,
                torch.cat([part.unflatten(-1, (2, -1)) for part in (ssm, rest.ssm)], -1).flatten(-2),
            )
        if inputs.z is not None:
            y = pieces.gate(y, inputs.z, inputs.mimo_z, inputs.mimo_o)
        unrotated = pieces.leaving_state(inputs, ssm, before.phase[..., :0])
        return y.to(inputs.x.dtype), unrotated._replace(phase=before.phase)


def _transition(inputs: ScanInputs, regime: str, overdamping: float) -> Tensor:
    assert inputs.frequency is not None
    dt = inputs.dt.clamp(min=1e-12).unsqueeze(-1)
    decay = -inputs.log_decay.unsqueeze(-1) / dt
    transition = compute_transitions(decay, dt, inputs.frequency, regime, overdamping)
    return transition if inputs.resets is None else transition * ~inputs.resets[..., None, None, None, None]


def _scan_pairs(
    inputs: ScanInputs, state: ScanState, transition: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the pairs' ungated output with the skip, (b, l, R, H, P), and their final S."""
    heads = inputs.x.shape[2]
    key, query = (
        pieces.per_head(inputs.B, inputs.B_bias, heads),
        pieces.per_head(inputs.C, inputs.C_bias, heads),
    )
    value = pieces.values(inputs)
    # As in the chunked scan, a key has one weight for its own token and another for all later ones.
    own = inputs.trapezoid * inputs.dt
    later = own + pad((inputs.dt - own)[:, 1:], (0, 0, 0, 1))
    scaled_key, entering = key * later[..., None, None], pieces.entering_state(inputs, state).mT
    halves = (scaled_key.unflatten(-1, (2, -1)), query.unflatten(-1, (2, -1)))
    reads, final = _recurrence(backend, value)(
        pairs.PairInputs(transition, *halves, value, entering.unflatten(2, (2, -1)))
    )
    same_token = (query.unsqueeze(-2) * key.unsqueeze(-3)).sum(-1) * own[..., None, None]
    if inputs.D is not None:
        same_token = same_token + inputs.D[:, None, None] * torch.eye(key.shape[3], device=key.device)
    for weight, row in zip(same_token.split(1, -1), value.split(1, -2), strict=True):
        reads = reads.addcmul(weight, row)
    return reads.transpose(2, 3), final.flatten(2, 3).mT


def _recurrence(backend: str, like: Tensor) -> pairs.Recurrence:
    if backend == "reference":
        return pairs.sequential
    native = backend == "cpu" and like.is_cpu and not torch.compiler.is_compiling()
    return pairs.fused if native else pairs.parallel


def _coordinates(tensor: Tensor, count: int, paired: bool) -> Tensor:
    """Select, from the last axis, the coordinates of the first `count` pairs, or all the others."""
    halves = tensor.unflatten(-1, (2, -1))
    return (halves[..., :count] if paired else halves[..., count:]).flatten(-2)


def _part(inputs: ScanInputs, count: int, paired: bool) -> ScanInputs:
    named = ((name, getattr(inputs, name)) for name in ("B", "C", "B_bias", "C_bias"))
    parts = {name: _coordinates(tensor, count, paired) for name, tensor in named if tensor is not None}
    return inputs._replace(frequency=None, **parts)


def _state_part(state: ScanState, count: int, paired: bool) -> ScanState:
    ssm, key = (_coordinates(tensor, count, paired) for tensor in (state.ssm, state.key))
    return ScanState(ssm, state.phase[..., :0], key, state.value)


# The transitions F. Each regime takes tensors that broadcast to (..., M), and gives (..., 2, 2, M).


def compute_transitions(
    decay: Tensor, dt: Tensor, frequency: Tensor, regime: str, overdamping: float
) -> Tensor:
    """Compute F in the named regime, as `scan` does."""
    if regime == "underdamped":
        return underdamped(decay, dt, frequency)
    if regime == "overdamped":
        return overdamped(decay, dt, overdamping * decay * frequency.tanh())
    transition = critical(decay, dt)
    return transition.expand(*transition.shape[:-1], frequency.shape[-1])


def underdamped(decay: Tensor, dt: Tensor, frequency: Tensor) -> Tensor:
    """Compute F for κ = −frequency²."""
    angle, retained = frequency * dt, (-decay * dt).exp()
    small, safe = _split(angle)
    sinc = torch.where(small, _odd_series(-angle.square()), safe.sin() / safe)
    return _companion(decay, -frequency.square(), retained * angle.cos(), retained * dt * sinc)


def critical(decay: Tensor, dt: Tensor) -> Tensor:
    """Compute F for κ = 0."""
    retained = (-decay * dt).exp()
    return _companion(decay, 0, retained, retained * dt)


def overdamped(decay: Tensor, dt: Tensor, rate: Tensor) -> Tensor:
    """Compute F for κ = rate², with |rate| ≤ decay. The exponentials are kept whole, so neither overflows."""
    spread, exponent = rate * dt, -decay * dt
    slow, fast = (exponent + spread).exp(), (exponent - spread).exp()
    small, safe = _split(spread)
    sinhc = torch.where(small, exponent.exp() * _odd_series(spread.square()), (slow - fast) / (2 * safe))
    return _companion(decay, rate.square(), (slow + fast) / 2, dt * sinhc)


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """Mark where the series applies, and set x to 1 there: an unused branch needs a finite gradient too."""
    small = x.abs() < SERIES_BELOW
    return small, x.masked_fill(small, 1)


def _odd_series(square: Tensor) -> Tensor:
    """Compute sinh(x)/x from x², which is sin(x)/x from −x²."""
    return 1 + square * (1 / 6 + square * (1 / 120 + square * (1 / 5040)))


def _companion(decay: Tensor, kappa: Tensor | int, p: Tensor, q: Tensor) -> Tensor:
    damping = decay * q
    return torch.stack([p + damping, q, (kappa - decay.square()) * q, p - damping], -2).unflatten(-2, (2, 2))
