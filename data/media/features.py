"""What a token holds, by default: a patch of pixels, or a few log-mel frames."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trapezia.data.media.sound import EXCERPT, MARGIN, RATE, AudioChunk

HOP = RATE // 100
WINDOW = HOP + 2 * MARGIN
QUIETEST_POWER = 1e-8


@dataclass(frozen=True)
class PictureFeatures:
    size: int  # pixels along the square's side
    side: int  # tokens along it
    count: int
    of: Callable[[np.ndarray], Tensor]  # (frames, size, size, 3) uint8 -> (frames, side², count), by rows


@dataclass(frozen=True)
class SoundFeatures:
    stride: int  # samples in a token
    count: int
    of: Callable[[AudioChunk], Tensor]  # -> (tokens, count); the last token may be short

    @property
    def excerpt(self) -> int:
        """Samples to take at a time."""
        return EXCERPT - EXCERPT % self.stride


def pixel_patches(size: int, patch: int) -> PictureFeatures:
    """RGB from −1 to 1, in the order (y, x, colour)."""
    side = size // patch

    def of(pixels: np.ndarray) -> Tensor:
        patches = pixels.reshape(-1, side, patch, side, patch * 3).swapaxes(2, 3)
        return torch.from_numpy(patches.reshape(len(pixels), side * side, -1)).float().div_(127.5).sub_(1)

    return PictureFeatures(size, side, 3 * patch * patch, of)


def log_mels(mels: int, frames: int) -> SoundFeatures:
    """Whisper's bands and scale, with a fixed floor: silence is −1, and loud sound a little over 1."""
    filters, window = _mel_filters(mels), torch.hann_window(WINDOW)

    def of(excerpt: AudioChunk) -> Tensor:
        padded = torch.from_numpy(np.pad(excerpt.padded, (0, -len(excerpt.samples) % HOP)))
        spectrum = torch.fft.rfft(padded.unfold(0, WINDOW, HOP) * window)
        power = (spectrum.real.square() + spectrum.imag.square()) @ filters
        levels = power.clamp_(min=QUIETEST_POWER).log10_().add_(4).div_(4)
        # A short last token repeats its last frame: padding with silence would make it look like an event.
        return torch.cat([levels, levels[-1].expand(-len(levels) % frames, -1)]).reshape(-1, frames * mels)

    return SoundFeatures(frames * HOP, frames * mels, of)


def _mel_filters(mels: int) -> Tensor:
    """(bins, mels) triangles of equal area on Slaney's scale: linear to 1 kHz (mel 15), logarithmic above."""
    step = math.log(6.4) / 27
    scale = np.linspace(0, 15 + math.log(RATE / 2 / 1000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp(step * (scale - 15)))
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(bins, three, (0, 2 / (three[2] - three[0]), 0)) for three in corners]
    return torch.from_numpy(np.stack(triangles, 1)).float()
