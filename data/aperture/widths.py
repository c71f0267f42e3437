"""Recover the widths of adjacent intervals from their centres.

Neighbours' centres are half the sum of their widths apart, so adding +ε, −ε, … to the widths moves none.
One more number settles them all.
"""

from typing import Any

import torch
from torch import Tensor

from trapezia.errors import UserError


def widths_from_centres(centres: Any, *, start: Any = None, span: Any = None) -> Tensor:
    """Return (..., N) widths from (..., N) centres and each chain's `start`, or its `span` if N is odd."""
    centres = torch.as_tensor(centres, dtype=torch.float64)
    if (start is None) == (span is None) or centres.ndim == 0 or centres.shape[-1] == 0:
        raise UserError("Widths need one or more centres, and either the chain's start or its span.")
    known = torch.as_tensor(span if start is None else start, dtype=torch.float64, device=centres.device)
    sums = 2 * centres.diff()  # of neighbours' widths
    if start is not None:
        first = 2 * (centres[..., 0] - known)
    elif centres.shape[-1] % 2:
        first = known - sums[..., 1::2].sum(-1)
    else:
        raise UserError("A span does not settle the widths of an even number of intervals. Give the start.")
    signs = 1 - 2 * (torch.arange(centres.shape[-1], device=centres.device) % 2)
    widths = signs * (signs * torch.cat([first.unsqueeze(-1), sums], -1)).cumsum(-1)
    if not (widths.isfinite() & (widths >= -1e-9 * centres.abs().amax(-1, keepdim=True))).all():
        raise UserError("No chain of adjacent intervals has these centres with this start or span.")
    return widths.clamp(min=0)
