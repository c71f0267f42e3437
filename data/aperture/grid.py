"""Which cell of a regular grid each token's centre lies in."""

import math

import torch
from torch import Tensor

from trapezia.data.aperture.support import Support

SLICES = 8  # a stream keeps at least so many slices of time for each cell of its final grid
SLACK = 1e-9  # so that rounding cannot send centres on one boundary to different sides


def grid_groups(support: Support, budget: int) -> Tensor:
    """(n,) numbers of the occupied cells, of which there are at most `budget`."""
    shares = span_shares(support)
    return _numbered(_cells(shares, _shape(shares, budget)))


def slice_groups(support: Support, budget: int) -> Tensor:
    """Groups for a stream whose end is unknown: the final cells in space, and thin slices of time.

    A slice lasts a power of two, so that it lies whole within a slice of any later call.
    """
    shares = span_shares(support)
    shape = _shape(shares, budget)
    if _distinct(shares[:, 0]) <= 2 * SLICES * shape[0]:  # the grid may yet need all the detail in space
        return torch.arange(len(support), device=shares.device)
    start, end = support.lower[:, 0].min(), support.upper[:, 0].max()
    length = 2.0 ** math.floor(math.log2((end - start) / (SLICES * shape[0])))
    cells = _cells(shares, shape)
    cells[:, 0] = ((support.centre[:, 0] - start) / length + SLACK).long()
    return _numbered(cells)


def span_shares(support: Support) -> Tensor:
    """(n, A) centres, from 0 to 1 across all the supports."""
    start = support.lower.amin(0)
    span = support.upper.amax(0) - start
    return ((support.centre - start) / span).where(span > 0, 0)


def _shape(shares: Tensor, budget: int) -> list[int]:
    """Equally many cells along each axis. One with too few places passes on the rest, and time is last."""
    places = {axis: _distinct(along) for axis, along in enumerate(shares.T)}
    shape = [1] * len(places)
    while places:
        fair = int(budget ** (1 / len(places)) + SLACK)
        axis = next((axis for axis, count in places.items() if count <= fair), max(places))
        shape[axis] = min(places.pop(axis), fair)
        budget //= shape[axis]
    return shape


def _distinct(shares: Tensor) -> int:
    return 1 + int((shares.sort().values.diff() > SLACK).sum())


def _cells(shares: Tensor, shape: list[int]) -> Tensor:
    counts = torch.tensor(shape, device=shares.device)
    return (shares * counts + SLACK).long().minimum(counts - 1)


def _numbered(cells: Tensor) -> Tensor:
    flat = torch.zeros_like(cells[:, 0])
    for along in cells.T:
        flat = flat * (along.max() + 1) + along
    return flat.unique(return_inverse=True)[1]
