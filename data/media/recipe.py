"""How media become tokens. It is to media what the tokenizer is to text, and is stored beside it."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, get_args

from trapezia.errors import UserError
from trapezia.files import Format

RECIPE = "media.json"
RECIPE_FORMAT = Format("trapezia.media", 1)
Policy = Literal["similarity", "grid", "eviction"]
RANGES = {  # of the whole numbers
    "time_pairs": (1, 256),
    "space_pairs": (0, 256),
    "picture_size": (1, 1024),
    "patch": (1, 64),
    "mels": (1, 128),
    "sound_frames": (1, 100),
    "picture_tokens": (1, 1 << 14),
    "sound_tokens": (0, 1 << 14),
}
MOST_PATCHES = 64  # along a frame's side


@dataclass(frozen=True)
class MediaRecipe:
    """How media become tokens.

    Args:
        time_pairs: Frequencies along time.
        time_periods: Their shortest and longest period, in seconds.
        space_pairs: Frequencies along each of y and x.
        space_periods: Their shortest and longest period, in heights or widths of the picture.
        fps: Most frames taken from a second of video.
        picture_size: Each frame is scaled to a square of so many pixels.
        patch: The side of a patch, in pixels.
        picture_encoder: A frozen DINOv2, from the hub or a folder, in place of pixel patches.
        mels: Bands of a log-mel frame.
        sound_frames: Log-mel frames of 10 ms in one token.
        sound_encoder: A frozen Whisper, from the hub or a folder, in place of log-mel frames.
        policy: Chooses which tokens merge or stay.
        picture_tokens: Most tokens for the picture of one image or video.
        sound_tokens: Most tokens for the sound of one recording or video; 0 leaves the sound out.
    """

    time_pairs: int = 4
    time_periods: tuple[float, float] = (1.0, 512.0)
    space_pairs: int = 2
    space_periods: tuple[float, float] = (0.5, 2.0)
    fps: float = 2.0
    picture_size: int = 128
    patch: int = 16
    picture_encoder: str | None = None
    mels: int = 80
    sound_frames: int = 4
    sound_encoder: str | None = None
    policy: Policy = "similarity"
    picture_tokens: int = 128
    sound_tokens: int = 64

    def __post_init__(self) -> None:
        for name, (least, most) in RANGES.items():
            value = getattr(self, name)
            self._check(name, type(value) is int and least <= value <= most, f"from {least} to {most}")
        for name in ("time_periods", "space_periods"):
            periods = getattr(self, name)
            is_valid = len(periods) == 2 and 1e-6 <= periods[0] <= periods[1] <= 1e9
            self._check(name, is_valid, "two periods from 1e-6 to 1e9, the shorter first")
        for name in ("picture_encoder", "sound_encoder"):
            value = getattr(self, name)
            self._check(name, value is None or (isinstance(value, str) and value != ""), "a model's name")
        self._check("fps", 0.001 <= self.fps <= 240, "from 0.001 to 240")
        self._check("policy", self.policy in get_args(Policy), f"one of {', '.join(get_args(Policy))}")
        if self.picture_encoder is None:
            side, rest = divmod(self.picture_size, self.patch)
            wanted = f"a multiple of media.patch ({self.patch}), and at most {MOST_PATCHES} times it"
            self._check("picture_size", rest == 0 and side <= MOST_PATCHES, wanted)

    def _check(self, name: str, is_valid: bool, wanted: str) -> None:
        if not is_valid:
            raise UserError(f"media.{name} is {getattr(self, name)!r}, and must be {wanted}.")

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

    def find_conflict(self, other: "MediaRecipe") -> str | None:
        """Why one model cannot read the tokens of both. Rates, sizes, policies and budgets may differ."""
        names = ["time_pairs", "time_periods", "space_pairs"]
        names += ["space_periods"] if self.space_pairs else []
        names += ["picture_encoder"] if self.picture_encoder else ["picture_encoder", "patch"]
        names += ["sound_encoder"] if self.sound_encoder else ["sound_encoder", "mels", "sound_frames"]
        for name in names:
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                return f"media.{name} is {ours} in one and {theirs} in the other"
        return None

    def save(self, folder: Path) -> None:
        RECIPE_FORMAT.write(folder / RECIPE, asdict(self))


def read_recipe(folder: Path) -> MediaRecipe | None:
    """None if the data set or checkpoint is of text alone."""
    path = folder / RECIPE
    if not path.is_file():
        return None
    stored = RECIPE_FORMAT.read(path)
    stored |= {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
    try:
        return MediaRecipe(**stored)
    except (TypeError, UserError) as error:
        raise UserError(f"{path} is damaged: {str(error).rstrip('.')}. Restore it.") from error


def _frequencies(count: int, shortest: float, longest: float) -> list[float]:
    """Spaced by a fixed factor, from the slowest."""
    return [math.tau / longest * (longest / shortest) ** (i / max(count - 1, 1)) for i in range(count)]
