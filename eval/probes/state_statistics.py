"""The state's size, and its alignment with each update, at every token without forming the states.

With β = α(1 − λ)Δ and γ = λΔ, the state is S_t = P_t + U_t: the past P_t = αS_{t−1} and the update
U_t = βW_{t−1} + γW_t. Every Frobenius product follows from three scalars a token:

    ‖W_t‖²    ⟨W_{t−1}, W_t⟩    ⟨P_t + βW_{t−1}, W_t⟩

The first two come from R × R Gram matrices of keys and values. The third is one more scan on the
model's back end, with the keys as queries and without each token's own term. That term is left
out, and never subtracted, so strong decay costs no accuracy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.kernels import pieces
from trapezia.kernels.contract import ScanInputs, ScanState, zero_state
from trapezia.kernels.contract import get_shape as shape_of
from trapezia.models.intervention import Scan

COSINE_EPSILON = 1e-12
SMALLEST_STEP = 1e-20
KEY_VALUES_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  # on a CPU, what stays in the cache


@dataclass(frozen=True)
class StateStatistics:
    cosine: Tensor  # (b, l, H), between P_t and U_t
    square_norm: Tensor  # (b, l, H), ‖S_t‖²


def state_statistics(scan: Scan, inputs: ScanInputs, state: ScanState | None) -> StateStatistics:
    """The statistics, in float64, of the states that `scan(inputs, state)` passes through."""
    state = state or zero_state(inputs)
    with torch.autocast(inputs.x.device.type, enabled=False):
        write_square, write_overlap = _write_products(inputs, state)
        earlier_overlap = _earlier_overlap(scan, inputs, state)
    dt, trapezoid, alpha = inputs.dt.double(), inputs.trapezoid.double(), inputs.log_decay.double().exp()
    if inputs.resets is not None:
        alpha = alpha * ~inputs.resets.unsqueeze(-1)
    beta, gamma = alpha * (1 - trapezoid) * dt, trapezoid * dt

    ssm, last_write = state.ssm.double(), state.value.double().mT @ state.key.double()
    last_square = _delayed(write_square, _inner(last_write, last_write))
    last_overlap = _delayed(earlier_overlap + gamma * write_square, _inner(ssm, last_write))  # of S and W
    alignment = alpha * beta * last_overlap + gamma * (earlier_overlap - beta * write_overlap)  # ⟨P_t, U_t⟩
    update_square = beta**2 * last_square + 2 * beta * gamma * write_overlap + gamma**2 * write_square

    square_norm = _recurrence(alpha**2, 2 * alignment + update_square, _inner(ssm, ssm)).clamp(min=0)
    past_square = alpha**2 * _delayed(square_norm, _inner(ssm, ssm))
    cosine = alignment / ((past_square * update_square.clamp(min=0)).sqrt() + COSINE_EPSILON)
    return StateStatistics(cosine.clamp(-1, 1), square_norm)


def _write_products(inputs: ScanInputs, state: ScanState) -> tuple[Tensor, Tensor]:
    """‖W_t‖² and ⟨W_{t−1}, W_t⟩. Only the turn between two tokens matters, so no phase is summed."""
    batch, length, heads, _, size, _, rank, _ = shape_of(inputs)
    budget = KEY_VALUES_AT_ONCE.get(inputs.x.device.type, KEY_VALUES_AT_ONCE["cuda"])
    block = max(budget // (batch * heads * rank * size), 1)
    last_k, last_v = pieces.rotate(state.key, -state.phase), state.value
    squares, overlaps = [], []
    for start in range(0, length, block):
        part = pieces.slice_tokens(inputs, slice(start, start + block))
        k, v = pieces.per_head(part.B, part.B_bias, heads), pieces.values(part)
        turned = k if part.frequency is None else pieces.rotate(k, part.frequency * part.dt.unsqueeze(-1))
        squares.append(_inner(k @ k.mT, v @ v.mT))
        overlaps.append(_inner(_delayed(k, last_k) @ turned.mT, _delayed(v, last_v) @ v.mT))
        last_k, last_v = k[:, -1], v[:, -1]
    return torch.cat(squares, 1).double(), torch.cat(overlaps, 1).double()


def _earlier_overlap(scan: Scan, inputs: ScanInputs, state: ScanState) -> Tensor:
    """⟨S_t − γ_t·W_t, W_t⟩.

    With λ = 0 a token is absent from its own state, and reaches later ones with the weight Δ_{t+1}.
    Scaling x restores its true weight, γ_t + (1 − λ_{t+1})·Δ_{t+1}.
    """
    x, dt = inputs.x.to(inputs.dt.dtype), inputs.dt.clamp(min=SMALLEST_STEP)
    weight = pad((inputs.trapezoid * dt)[:, :-1] / dt[:, 1:] + (1 - inputs.trapezoid[:, 1:]), (0, 0, 0, 1))
    bare = inputs._replace(D=None, z=None, mimo_z=None, mimo_o=None, C=inputs.B, C_bias=inputs.B_bias)
    bare = bare._replace(x=x * weight.unsqueeze(-1), dt=dt, trapezoid=torch.zeros_like(dt))
    entering = state._replace(ssm=pieces.entering_state(inputs, state), value=torch.zeros_like(state.value))
    reads, _ = scan(bare, entering)
    if inputs.mimo_x is not None:
        reads = reads * inputs.mimo_x.transpose(0, 1)
    return (reads.sum(2) * x).sum(-1).double()


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-2, -1))


def _delayed(series: Tensor, carried: Tensor) -> Tensor:
    """Each token's previous value, given the one before the first."""
    return torch.cat([carried[:, None], series[:, :-1]], 1)


def _recurrence(retained: Tensor, added: Tensor, carried: Tensor) -> Tensor:
    """n_t = retained_t·n_{t−1} + added_t along the tokens, by doubling the span that each entry covers."""
    span = 1
    while span < added.shape[1]:
        added = added + retained * pad(added[:, :-span], (0, 0, span, 0))
        retained = retained * pad(retained[:, :-span], (0, 0, span, 0), value=1.0)
        span *= 2
    return added + retained * carried[:, None]
