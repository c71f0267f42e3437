"""Onset localisation: a window of a real video, in which a magenta square appears and stays."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch

from trapezia.data.aperture.policies import compress
from trapezia.data.aperture.support import Support
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.synthetic.tasks import ONSET
from trapezia.errors import UserError

SIDE = ONSET.recipe.picture_size
SQUARE = SIDE // 2
MAGENTA = np.array([1, -1, 1], np.float32)
FAINTEST = 0.5


def read_frames(path: Path, check: Callable[[], None]) -> np.ndarray:
    """A video's (frames, y, x, colour) features. Streams replay them at the task's own rate."""
    blocks = []
    for _, tokens in Encoder(ONSET.recipe).blocks(MediaPart("video", path)):
        check()
        blocks.append(tokens.features.numpy())
    frames = np.concatenate(blocks).reshape(-1, SIDE, SIDE, 3)
    if len(frames) < ONSET.frames:
        raise UserError(
            f"{path} gives {len(frames)} frames at up to {ONSET.recipe.fps:g} a second, and a stream takes "
            f"{ONSET.frames}. Name a longer video."
        )
    return frames


def draw(videos: Sequence[np.ndarray], policy: str, random: np.random.Generator) -> tuple[Tokens, int]:
    """A stream and the bin of its onset. Equal generators give the same frames to every policy."""
    video = videos[int(random.integers(len(videos)))]
    start, onset = random.integers(len(video) - ONSET.frames + 1), int(random.integers(ONSET.frames))
    frames = video[start : start + ONSET.frames].copy()
    y, x = random.integers(SIDE - SQUARE + 1, size=2)
    covered = frames[onset:, y : y + SQUARE, x : x + SQUARE]
    covered += random.uniform(FAINTEST, 1) * (MAGENTA - covered)
    tokens = Tokens(torch.from_numpy(frames).flatten(1), _support())
    return compress(tokens, policy, ONSET.recipe.picture_tokens), onset * ONSET.bins // ONSET.frames


@cache
def _support() -> Support:
    return ONSET.support(ONSET.recipe.fps)
