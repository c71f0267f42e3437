"""The scan's token-wise steps in plain torch. Results are fp32 or better."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from trapezia.kernels.contract import ScanInputs, ScanState


def rotate(vectors: Tensor, phase: Tensor) -> Tensor:
    """Turn coordinates (i, i + N/2) of (..., R, N) vectors by (..., M) angles."""
    pairs, half = phase.shape[-1], vectors.shape[-1] // 2
    if pairs == 0:
        return vectors
    cos, sin = phase.cos().unsqueeze(-2), phase.sin().unsqueeze(-2)
    first, still_first, second, still_second = vectors.split([pairs, half - pairs] * 2, dim=-1)
    return torch.cat([first * cos - second * sin, still_first, first * sin + second * cos, still_second], -1)


def per_head(vectors: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """Spread B or C, (..., R, G, N), over the heads and add their biases: (..., H, R, N)."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32)).transpose(-3, -2)
    vectors = vectors.repeat_interleave(heads // vectors.shape[-3], dim=-3)
    return vectors if bias is None else vectors + bias


def values(inputs: ScanInputs) -> Tensor:
    """Compute v, (b, l, H, R, P)."""
    x = inputs.x.to(inputs.dt.dtype).unsqueeze(-2).expand(-1, -1, -1, inputs.B.shape[2], -1)
    return x if inputs.mimo_x is None else x * inputs.mimo_x


def phases(inputs: ScanInputs, start: Tensor) -> Tensor:
    """Compute φ at every token, (b, l, H, M), summed in float64 and then wrapped."""
    if inputs.frequency is None:
        return inputs.dt.new_zeros(*inputs.dt.shape, 0)
    steps = inputs.frequency.double() * inputs.dt.double().unsqueeze(-1)
    phase = start.double().unsqueeze(1) + steps.cumsum(1)
    if inputs.resets is not None:
        position = torch.arange(steps.shape[1], device=steps.device)
        last_reset = torch.where(inputs.resets, position, -1).cummax(1).values[..., None, None]
        before_reset = (phase - steps).gather(1, last_reset.clamp(min=0).expand_as(phase))
        phase = torch.where(last_reset >= 0, phase - before_reset, phase)
    return phase.remainder(2 * math.pi).to(inputs.dt.dtype)


def entering_state(inputs: ScanInputs, state: ScanState) -> Tensor:
    """Add to S the last token's pending trapezoid term, whose weight comes from this call's first token."""
    weight = (1 - inputs.trapezoid[:, 0]) * inputs.dt[:, 0]
    return state.ssm + (weight[..., None, None] * state.value).mT @ state.key


def leaving_state(inputs: ScanInputs, ssm: Tensor, phase: Tensor) -> ScanState:
    """Assemble the state after the last token from the final S and φ."""
    last = slice_tokens(inputs, slice(-1, None))
    key = rotate(per_head(last.B[:, 0], last.B_bias, ssm.shape[1]), phase)
    return ScanState(ssm, phase, key, values(last)[:, 0].clone())


def gate(y: Tensor, z: Tensor, mimo_z: Tensor | None, mimo_o: Tensor | None) -> Tensor:
    """Gate y_r, (b, l, R, H, P), by z and sum over the ranks."""
    z = z.to(torch.promote_types(z.dtype, torch.float32)).unsqueeze(2)
    gated = y * silu(z if mimo_z is None else z * mimo_z.transpose(0, 1))
    return (gated if mimo_o is None else gated * mimo_o.transpose(0, 1)).sum(2)


def finish(inputs: ScanInputs, read: Tensor, v: Tensor) -> Tensor:
    """Make the scan's output from S·q and v, both (b, l, H, R, P), by adding the skip and gating."""
    y = (read if inputs.D is None else read + inputs.D[:, None, None] * v).transpose(2, 3)
    return (y if inputs.z is None else gate(y, inputs.z, inputs.mimo_z, inputs.mimo_o)).to(inputs.x.dtype)


def slice_tokens(inputs: ScanInputs, tokens: slice) -> ScanInputs:
    """Select the inputs of a range of tokens."""
    names = ("x", "B", "C", "dt", "log_decay", "trapezoid", "frequency", "z", "resets")
    present = ((name, getattr(inputs, name)) for name in names)
    return inputs._replace(**{name: tensor[:, tokens] for name, tensor in present if tensor is not None})
