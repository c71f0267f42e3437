"""Which tokens survive: one from each equal part of the stream, whatever their content.

A part's survivor is its token with the highest key, which is a draw in proportion to mass. A fixed stride
would fall in step with the frames, and lose some patches of every one.
"""

import torch
from torch import Tensor

from trapezia.data.aperture.grid import SLICES
from trapezia.data.aperture.support import Support

EVICTED = -1  # in place of a group


def surviving_groups(support: Support, numbers: Tensor, seen: int, budget: int) -> Tensor:
    """Groups that keep `budget` tokens. `numbers` are their places among the `seen` tokens of the stream."""
    length = _slice_length(seen, budget)
    return _winners(support, numbers // length * budget // -(-seen // length))


def candidate_groups(support: Support, numbers: Tensor, seen: int, budget: int) -> Tensor:
    """Groups that keep every token that may yet survive, however the stream goes on."""
    return _winners(support, numbers // _slice_length(seen, budget))


def _slice_length(seen: int, budget: int) -> int:
    """Parts are made of whole slices, and a slice lies whole within one of any longer stream."""
    return 2 ** max(0, (seen // (SLICES * budget)).bit_length() - 1)


def _winners(support: Support, parts: Tensor) -> Tensor:
    parts = parts.to(support.keys.device)
    order = support.keys[:, 0].argsort(descending=True, stable=True)
    order = order[parts[order].argsort(stable=True)]
    sizes = parts.bincount()
    groups = torch.full_like(parts, EVICTED)
    groups[order[sizes.cumsum(0) - sizes]] = torch.arange(len(sizes), device=parts.device)
    return groups
