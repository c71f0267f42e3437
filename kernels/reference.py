"""The scan as its equations read, a token at a time. Every other backend is tested against it."""

import math

import torch
from torch import Tensor

from trapezia.kernels.contract import ScanInputs, ScanState, zero_state
from trapezia.kernels.pieces import finish, per_head, rotate, values


def scan(inputs: ScanInputs, state: ScanState | None) -> tuple[Tensor, ScanState]:
    heads = inputs.x.shape[2]
    B, C = per_head(inputs.B, inputs.B_bias, heads), per_head(inputs.C, inputs.C_bias, heads)
    v = values(inputs)
    ssm, phase, key, value = state or zero_state(inputs)
    reads = []
    for t, (B_t, C_t, v_t) in enumerate(zip(B.unbind(1), C.unbind(1), v.unbind(1), strict=True)):
        if inputs.resets is not None:
            keep = ~inputs.resets[:, t, None, None]
            ssm, phase, value = ssm * keep[..., None], phase * keep, value * keep[..., None]
        dt, log_decay, trapezoid = (
            scalar[:, t, :, None, None] for scalar in (inputs.dt, inputs.log_decay, inputs.trapezoid)
        )
        if inputs.frequency is not None:
            step = inputs.frequency[:, t].double() * dt[..., 0].double()
            phase = (phase + step).remainder(2 * math.pi)
        angle = phase.to(dt.dtype)
        previous_write = value.mT @ key
        key, value = rotate(B_t, angle), v_t
        ssm = log_decay.exp() * (ssm + (1 - trapezoid) * dt * previous_write)
        ssm = ssm + trapezoid * dt * (value.mT @ key)
        reads.append(rotate(C_t, angle) @ ssm.mT)
    return finish(inputs, torch.stack(reads, 1), v), ScanState(ssm, phase.to(ssm.dtype), key, value.clone())
