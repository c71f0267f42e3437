"""How media become tokens. It is to media what the tokenizer is to text, and is stored beside it."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from trapezia.errors import UserError
from trapezia.files import Format

RECIPE = "media.json"
RECIPE_FORMAT = Format("trapezia.media", 1)
Policy = Literal["similarity", "grid", "eviction"]


@dataclass(frozen=True)
class MediaRecipe:
    """How media become tokens.

    Args:
        time_pairs: Frequencies along time.
        time_periods: Their shortest and longest period, in seconds.
        space_pairs: Frequencies along each of y and x.
        space_periods: Their shortest and longest period, in frames.
        fps: Most frames taken from a second of video.
        picture_size: Each frame is scaled to a square of so many pixels.
        patch: The side of a patch, in pixels.
        picture_encoder: A frozen hub model in place of pixel patches.
        mels: Bands of a log-mel frame.
        sound_encoder: A frozen hub model in place of log-mel frames.
        policy: Chooses which tokens merge or stay.
        picture_tokens: Most tokens for the picture of one image or video.
        sound_tokens: Most tokens for the sound of one recording or video; 0 leaves the sound out.
    """

    time_pairs: int = 8
    time_periods: tuple[float, float] = (1.0, 1024.0)
    space_pairs: int = 4
    space_periods: tuple[float, float] = (0.25, 2.0)
    fps: float = 2.0
    picture_size: int = 128
    patch: int = 16
    picture_encoder: str | None = None
    mels: int = 80
    sound_encoder: str | None = None
    policy: Policy = "similarity"
    picture_tokens: int = 128
    sound_tokens: int = 64

    @property
    def pairs(self) -> int:
        return self.time_pairs + 2 * self.space_pairs

    def bank(self) -> list[tuple[float, float, float]]:
        """(M, 3) frequencies over (time, y, x). Each lies along one axis."""
        time = _frequencies(self.time_pairs, *self.time_periods)
        space = _frequencies(self.space_pairs, *self.space_periods)
        return [
            *((frequency, 0.0, 0.0) for frequency in time),
            *((0.0, frequency, 0.0) for frequency in space),
            *((0.0, 0.0, frequency) for frequency in space),
        ]

    def save(self, folder: Path) -> None:
        RECIPE_FORMAT.write(folder / RECIPE, asdict(self))


def read_recipe(folder: Path) -> MediaRecipe | None:
    """None if the data set or checkpoint is of text alone."""
    path = folder / RECIPE
    if not path.is_file():
        return None
    stored = RECIPE_FORMAT.read(path)
    try:
        return MediaRecipe(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()})
    except TypeError as error:
        raise UserError(f"{path} is damaged: {error}. Restore it.") from error


def _frequencies(count: int, shortest: float, longest: float) -> list[float]:
    """Spaced by a fixed factor, from the slowest."""
    return [math.tau / longest * (longest / shortest) ** (i / max(count - 1, 1)) for i in range(count)]
