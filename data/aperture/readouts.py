"""Readouts turn a token's support into a complex multiplier for each pair that is reserved for media."""

import math

import torch
from torch import Tensor

from trapezia.data.aperture.support import Support, box_gain, rotation
from trapezia.errors import UserError
from trapezia.readouts import READOUTS

SMALLEST_WIDTH = 1e-3  # stands in for a point's, which has no logarithm
SMALLEST_NORM = 1e-6  # a wide support may leave nothing but rounding error in the whole bank


def read(support: Support, readout: str) -> Tensor:
    """Return the (..., M) complex multipliers of (...) supports, under one of `READOUTS`."""
    bank = support.bank
    match readout:
        case "exact":
            return support.z
        case "rms":
            return _normalise_rms(support.z)
        case "centre" | "width_feature":
            return rotation(bank, support.centre)
        case "mn_sinc":
            return _normalise_rms(rotation(bank, support.centre) * box_gain(bank, 2 * support.width))
        case "cutoff":
            return rotation(bank, support.centre) * (support.width @ bank.abs().T <= math.pi)
        case "ppe":
            return _read_members(support)
        case "index":
            return torch.ones_like(support.moments)
    raise UserError(f"'{readout}' is not a readout. Choose from: {', '.join(READOUTS)}.")


def log_width(support: Support) -> Tensor:
    """Return the (..., A) log widths, which a `width_feature` model projects into the token's content."""
    return support.width.clamp(min=SMALLEST_WIDTH).log()


def _normalise_rms(multipliers: Tensor) -> Tensor:
    return multipliers / multipliers.abs().square().mean(-1, keepdim=True).sqrt().clamp(min=SMALLEST_NORM)


def _read_members(support: Support) -> Tensor:
    """The pairs take the retained members in turn, earliest first, so that each axis sees them all."""
    retained = support.keys > -math.inf
    by_time = support.members[..., 0].masked_fill(~retained, math.inf).argsort(stable=True)
    turns = torch.arange(len(support.bank), device=by_time.device) % retained.sum(-1, keepdim=True)
    positions = support.members.take_along_dim(by_time.gather(-1, turns).unsqueeze(-1), -2)
    return torch.exp(1j * (positions * support.bank).sum(-1))
