"""The scan in plain torch: matrix products within a chunk, and a recurrence over chunks.

Key s reaches a later output t with weight α_{s+1}…α_t·(λ_s Δ_s + (1 − λ_{s+1}) Δ_{s+1}), and its
own output with λ_s Δ_s. A chunk of c tokens is a block of c·R rows.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.kernels import pieces
from trapezia.kernels.contract import ScanInputs, ScanState, get_shape, zero_state

CHUNK_ROWS = 64


def scan(inputs: ScanInputs, state: ScanState | None) -> tuple[Tensor, ScanState]:
    _, length, heads, _, _, _, rank, _ = get_shape(inputs)
    state = state or zero_state(inputs)
    phase = pieces.phases(inputs, state.phase)
    k = pieces.rotate(pieces.per_head(inputs.B, inputs.B_bias, heads), phase)
    q = pieces.rotate(pieces.per_head(inputs.C, inputs.C_bias, heads), phase)
    v = pieces.values(inputs)
    size = min(length, max(CHUNK_ROWS // rank, 1))

    def in_chunks(tensor: Tensor) -> Tensor:
        """Reshape (b, l, H, ...) to (b, H, chunks, size, ...). The padding neither decays nor writes."""
        padded = pad(tensor, [0, 0] * (tensor.ndim - 2) + [0, -length % size])
        return padded.unflatten(1, (-1, size)).movedim(3, 1)

    own_weight = inputs.trapezoid * inputs.dt
    later_weight = own_weight + pad((inputs.dt - own_weight)[:, 1:], (0, 0, 0, 1))
    own_weight, later_weight = in_chunks(own_weight), in_chunks(later_weight)
    resets = None if inputs.resets is None else in_chunks(inputs.resets.unsqueeze(-1))
    from_start, between = _decays(in_chunks(inputs.log_decay), resets)
    weights = (between * later_weight.unsqueeze(-2)).tril(-1) + own_weight.diag_embed()

    q_rows, k_rows, v_rows = (in_chunks(tensor).flatten(3, 4) for tensor in (q, k, v))
    weights = weights.repeat_interleave(rank, -1).repeat_interleave(rank, -2)
    to_end = (between[..., -1, :] * later_weight).repeat_interleave(rank, -1)
    writes = (v_rows * to_end.unsqueeze(-1)).mT @ k_rows

    ssm, starts = pieces.entering_state(inputs, state), []
    for write, decay in zip(writes.unbind(2), from_start[..., -1].unbind(2), strict=True):
        starts.append(ssm)
        ssm = decay[..., None, None] * ssm + write

    read = from_start.repeat_interleave(rank, -1).unsqueeze(-1) * (q_rows @ torch.stack(starts, 2).mT)
    read = read + (weights * (q_rows @ k_rows.mT)) @ v_rows
    read = read.flatten(2, 3).unflatten(2, (-1, rank))[:, :, :length].transpose(1, 2)
    return pieces.finish(inputs, read, v), pieces.leaving_state(inputs, ssm, phase[:, -1].clone())


def _decays(log_decay: Tensor, resets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute the decay from a chunk's start through t, (..., t), and from after s through t, (..., t, s)."""
    # Each segment is summed by itself: a difference of fp32 running sums fails under strong decay.
    segments = log_decay.unsqueeze(-1).expand(*log_decay.shape, log_decay.shape[-1]).tril(-1).cumsum(-2)
    from_start, between = log_decay.cumsum(-1).exp(), segments.exp().tril()
    if resets is None:
        return from_start, between
    document = resets.cumsum(-1)
    return from_start * (document == 0), between * (document.unsqueeze(-1) == document.unsqueeze(-2))
