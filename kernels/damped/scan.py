"""The damped scan's entry point. It takes and returns what the rotary scan does.

Coordinates (i, i + N/2) of the first M pairs are not rotated. They follow

    h_t = F_t·(h_{t−1} + (1 − λ_t)·Δ_t·u_{t−1}) + λ_t·Δ_t·u_t

with F from `transitions`. The other coordinates decay by α, in an ordinary scan.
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
from trapezia.kernels.damped import pairs, transitions
from trapezia.kernels.damped.fused import fused


def scan(
    inputs: ScanInputs, state: ScanState | None = None, *, backend: str, regime: str, overdamping: float = 1.0
) -> tuple[Tensor, ScanState]:
    """`frequency` is ν, which sets κ to −ν², 0 or (overdamping·a·tanh ν)² by the regime."""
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
    if regime == "underdamped":
        transition = transitions.underdamped(decay, dt, inputs.frequency)
    elif regime == "overdamped":
        transition = transitions.overdamped(decay, dt, overdamping * decay * inputs.frequency.tanh())
    else:
        transition = transitions.critical(decay, dt).expand(*[-1] * 5, inputs.frequency.shape[-1])
    return transition if inputs.resets is None else transition * ~inputs.resets[..., None, None, None, None]


def _scan_pairs(
    inputs: ScanInputs, state: ScanState, transition: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    """The pairs' ungated output with the skip, (b, l, R, H, P), and their final S."""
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
    return fused if native else pairs.parallel


def _coordinates(tensor: Tensor, count: int, paired: bool) -> Tensor:
    """Of the last axis, the coordinates of the first `count` pairs, or all the others."""
    halves = tensor.unflatten(-1, (2, -1))
    return (halves[..., :count] if paired else halves[..., count:]).flatten(-2)


def _part(inputs: ScanInputs, count: int, paired: bool) -> ScanInputs:
    named = ((name, getattr(inputs, name)) for name in ("B", "C", "B_bias", "C_bias"))
    parts = {name: _coordinates(tensor, count, paired) for name, tensor in named if tensor is not None}
    return inputs._replace(frequency=None, **parts)


def _state_part(state: ScanState, count: int, paired: bool) -> ScanState:
    ssm, key = (_coordinates(tensor, count, paired) for tensor in (state.ssm, state.key))
    return ScanState(ssm, state.phase[..., :0], key, state.value)
