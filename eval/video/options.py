"""The flags that the evaluators of video models share: which frames to show, and how to compress them."""

from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any, get_args

from trapezia.data.media.recipe import Policy
from trapezia.errors import UserError
from trapezia.readouts import READOUTS, Readout
from trapezia.settings import check_bounds, setting

MAX_FRAMES = 768
TRAINED_READOUTS = ("width_feature",)  # These need weights that a pretrained model does not have.
VIDEO_READOUTS = tuple(name for name in READOUTS if name not in TRAINED_READOUTS)


@dataclass(frozen=True)
class Compression:
    """The share of each clip's visual tokens to keep, the policy that chooses them, and their readout."""

    keep: float
    policy: str = "similarity"
    readout: str = "exact"

    def __post_init__(self) -> None:
        if isinstance(self.keep, bool) or not isinstance(self.keep, Real) or not 0 < self.keep <= 1:
            raise UserError(f"keep is {self.keep!r}, and must be a share above 0 and at most 1.")
        if self.policy not in get_args(Policy):
            raise UserError(f"'{self.policy}' is not a policy. Choose from: {', '.join(get_args(Policy))}.")
        if self.readout not in VIDEO_READOUTS:
            raise UserError(
                f"The readout {self.readout} needs trained weights, which a pretrained model does not have."
                if self.readout in TRAINED_READOUTS
                else f"'{self.readout}' is not a readout.",
                f"Choose from: {', '.join(VIDEO_READOUTS)}.",
            )


def keep_setting(*default: str) -> Any:
    """Declare `keep: tuple[str, ...]`. The shares stay text, so that results spell them as the user did."""
    return setting(default, "The shares of a video model's visual tokens to keep, such as 1 0.25 or 1/8.")


def readouts_setting(*default: Readout) -> Any:
    """Declare `readouts: tuple[Readout, ...]`."""
    return setting(default, "The positions that merged tokens are given. width_feature would need training.")


@dataclass(frozen=True, kw_only=True)
class VideoOptions:
    """The base of the options of an evaluator that shows clips to a pretrained video model."""

    frames: int = setting(
        16, "The most frames of a clip. The model's processor chooses which.", ge=1, le=MAX_FRAMES
    )
    fps: float | None = setting(
        None, "Frames for each second of a clip, but at most --frames in all. SmolVLM2's default is 1.", gt=0
    )
    max_pixels: int | None = setting(
        None, "Scale a Qwen model's frames down to this area. By default its processor's limit.", ge=28 * 28
    )
    keep: tuple[str, ...] = keep_setting("1")
    readouts: tuple[Readout, ...] = readouts_setting("exact")
    policy: Policy = setting("similarity", "The rule that chooses which visual tokens merge or stay.")
    cache_gb: float = setting(20.0, "The most disk for cached visual features. 0 turns the cache off.", ge=0)

    def __post_init__(self) -> None:
        check_bounds(self)
        for name, values in ("keep", [*map(_read_share, self.keep)]), ("readouts", self.readouts):
            if not values or len(set(values)) < len(values):
                raise UserError(f"--{name} must list one value or more, and each only once.")
        self.compressions  # noqa: B018 - It checks the readouts.

    @property
    def compressions(self) -> dict[tuple[str, str], Compression]:
        """Every readout at every share, by the readout and the share as it was spelt."""
        return {
            (readout, keep): Compression(_read_share(keep), self.policy, readout)
            for keep in self.keep
            for readout in self.readouts
        }

    @property
    def sampling(self) -> dict[str, Any]:
        """The options on which a clip's frames depend."""
        return {"frames": self.frames, "fps": self.fps, "max_pixels": self.max_pixels}

    @property
    def video_protocol(self) -> dict[str, Any]:
        """The options that bear on a result, for a job's protocol."""
        return self.sampling | {"keep": [*self.keep], "readouts": [*self.readouts], "policy": self.policy}


def _read_share(text: str) -> float:
    try:
        if 0 < (share := float(Fraction(text))) <= 1:
            return share
    except (ValueError, ZeroDivisionError, OverflowError):
        pass
    raise UserError(f"--keep has {text}, and each share must be above 0 and at most 1, such as 0.25 or 1/8.")
