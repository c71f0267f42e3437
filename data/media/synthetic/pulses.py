"""Sampling-rate transfer: a pulse in a noisy signal of three channels, sampled at any rate."""

from functools import cache

import numpy as np
import torch

from trapezia.data.aperture.support import Support
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.synthetic.tasks import RATE

PULSE_SECONDS = 0.1  # its standard deviation
SWELL, FASTEST_SWELL_HERTZ = 0.2, 1.0
NOISE = 0.05


def draw(test: str, random: np.random.Generator) -> tuple[Tokens, int]:
    """A stream and the bin of its pulse's peak. Equal generators give the same signal for every test."""
    peak, height = random.uniform(0, RATE.seconds), random.uniform(0.5, 1.0)
    hertz, phase = random.uniform(0, FASTEST_SWELL_HERTZ, 3), random.uniform(0, 2 * np.pi, 3)
    support = _frames(test)
    times = support.centre[:, :1].numpy()
    signal = height * np.exp(-0.5 * ((times - peak) / PULSE_SECONDS) ** 2)
    signal = signal + SWELL * np.sin(2 * np.pi * hertz * times + phase)
    signal += random.normal(0, NOISE, signal.shape)
    return Tokens(torch.from_numpy(signal).float(), support), int(peak / RATE.seconds * RATE.bins)


@cache
def _frames(test: str) -> Support:
    """A frame has mass 1, unless it is weighted by how long it lasts against a training frame."""
    fps, _, weighted = test.partition("fps")
    return RATE.support(int(fps), RATE.recipe.fps / int(fps) if weighted else 1.0)
