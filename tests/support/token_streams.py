"""Uncompressed tokens of made-up recordings, and a way to compare supports."""

import torch

from trapezia.data.aperture.support import FIELDS, boxes, intervals
from trapezia.data.aperture.tokens import Tokens

BANK = [(0.01, 0, 0), (0.7, 0, 0), (0, 3, 0), (0, 0, 5), (0.2, -2, 1)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def video(features, fps=2):
    """From (frames, side, side, F)."""
    frames, side = features.shape[:2]
    corners = torch.cartesian_prod(*(torch.arange(n).double() for n in (frames, side, side)))
    size = torch.tensor([1 / fps, 1 / side, 1 / side], dtype=torch.float64)
    return Tokens(features.flatten(0, 2), boxes(BANK, corners * size, (corners + 1) * size))


def sound(features, mass=1.0):
    """From (n, F), a token a second."""
    starts = torch.arange(len(features))
    return Tokens(features, intervals(BANK, starts, starts + 1, mass))


def assert_same(found, wanted, tolerance=0.0):
    for name in FIELDS:
        torch.testing.assert_close(
            getattr(found, name), getattr(wanted, name), rtol=tolerance, atol=tolerance, msg=name
        )
