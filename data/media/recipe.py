"""The settings that turn media into tokens, and the exact versions of the frozen encoders that they name.

A recipe is to media what the tokenizer is to text, and is stored beside it as media.json.
"""

import hashlib
import math
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from trapezia.data import hub
from trapezia.errors import UserError
from trapezia.files import Format
from trapezia.settings import check_bounds, setting

RECIPE = "media.json"
RECIPE_FORMAT = Format("trapezia.media", 1)
MAX_PATCHES = 64  # along a frame's side
ENCODER_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")

Policy = Literal["similarity", "grid", "eviction"]


@dataclass(frozen=True)
class MediaRecipe:
    """How video, audio and images become tokens. "Picture" is the visual stream, and "sound" the audio."""

    time_pairs: int = setting(4, "Number of frequencies along time.", ge=1, le=256)
    time_periods: tuple[float, float] = setting(
        (1.0, 512.0),
        "Shortest and longest period along time, in seconds. The rest are spaced by a fixed factor.",
        ge=1e-6,
        le=10**9,
    )
    space_pairs: int = setting(2, "Number of frequencies along each of y and x.", ge=0, le=256)
    space_periods: tuple[float, float] = setting(
        (0.5, 2.0),
        "Shortest and longest period along y and x, in heights or widths of the frame.",
        ge=1e-6,
        le=10**9,
    )
    fps: float = setting(2.0, "Maximum number of frames taken from a second of video.", ge=0.001, le=240)
    picture_size: int = setting(
        128,
        "Side of the square to which each frame is scaled, in pixels. With pixel patches it must be a "
        f"multiple of patch, and at most {MAX_PATCHES} times it.",
        ge=1,
        le=1024,
    )
    patch: int = setting(16, "Side of a patch, in pixels.", ge=1, le=64)
    picture_encoder: str | None = setting(
        None, "A frozen DINOv2, from the hub or a folder, whose features replace the pixel patches."
    )
    mels: int = setting(80, "Number of bands in a log-mel frame.", ge=1, le=128)
    sound_frames: int = setting(4, "Number of log-mel frames of 10 ms in one audio token.", ge=1, le=100)
    sound_encoder: str | None = setting(
        None, "A frozen Whisper, from the hub or a folder, whose features replace the log-mel frames."
    )
    policy: Policy = setting("similarity", "The rule that chooses which tokens merge or stay.")
    picture_tokens: int = setting(
        128, "Maximum number of tokens for one image, or for the frames of one video.", ge=1, le=1 << 14
    )
    sound_tokens: int = setting(
        64,
        "Maximum number of tokens for the audio of one recording or video. 0 leaves the audio out.",
        ge=0,
        le=1 << 14,
    )

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is int):
            self._require(name, type(getattr(self, name)) is int, "a whole number")
        self._require("fps", isinstance(self.fps, int | float), "a number")
        check_bounds(self, "media.")
        for name in ("time_periods", "space_periods"):
            periods = getattr(self, name)
            is_valid = len(periods) == 2 and periods[0] <= periods[1]
            self._require(name, is_valid, "two periods, the shorter first")
        for name in ("picture_encoder", "sound_encoder"):
            value = getattr(self, name)
            self._require(name, value is None or (isinstance(value, str) and value != ""), "a model's name")
        self._require("policy", self.policy in get_args(Policy), f"one of {', '.join(get_args(Policy))}")
        if self.picture_encoder is None:
            side, rest = divmod(self.picture_size, self.patch)
            wanted = f"a multiple of media.patch ({self.patch}), and at most {MAX_PATCHES} times it"
            self._require("picture_size", rest == 0 and side <= MAX_PATCHES, wanted)

    def _require(self, name: str, is_valid: bool, wanted: str) -> None:
        if not is_valid:
            raise UserError(f"media.{name} is {getattr(self, name)!r}, and must be {wanted}.")

    @property
    def pairs(self) -> int:
        """The number of frequencies in the bank, M."""
        return self.time_pairs + 2 * self.space_pairs

    def bank(self) -> list[tuple[float, float, float]]:
        """Return the (M, 3) angular frequencies over (time, y, x). Each lies along one axis."""
        time = _spread_frequencies(self.time_pairs, *self.time_periods)
        space = _spread_frequencies(self.space_pairs, *self.space_periods)
        return [
            *((frequency, 0.0, 0.0) for frequency in time),
            *((0.0, frequency, 0.0) for frequency in space),
            *((0.0, 0.0, frequency) for frequency in space),
        ]

    def find_conflict(self, other: "MediaRecipe") -> str | None:
        """Say why one model cannot read the tokens of both recipes, or return None if it can.

        The bank and the features must agree. Rates, sizes, policies and budgets may differ.
        """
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
    """Read the recipe of a data set or a checkpoint. One of text alone has none."""
    path = folder / RECIPE
    if not path.is_file():
        return None
    stored = RECIPE_FORMAT.read(path)
    stored |= {name: tuple(value) for name, value in stored.items() if isinstance(value, list)}
    try:
        return MediaRecipe(**stored)
    except (TypeError, UserError) as error:
        raise UserError(f"{path} is damaged: {str(error).rstrip('.')}.", "Restore it.") from error


def _spread_frequencies(count: int, shortest: float, longest: float) -> list[float]:
    """Return angular frequencies between two periods, spaced by a fixed factor, from the slowest."""
    return [math.tau / longest * (longest / shortest) ** (i / max(count - 1, 1)) for i in range(count)]


# An encoder is written SOURCE or SOURCE@VERSION. A hub model's version is a revision, and a folder's is a
# digest of its files. Features from another version would be wrong without any sign of it.


def pin_encoders(recipe: MediaRecipe) -> MediaRecipe:
    """Download a recipe's encoders, and return the recipe to store, which names their exact versions."""
    names = recipe.picture_encoder, recipe.sound_encoder
    picture, sound = (name and locate_encoder(name)[1] for name in names)
    return replace(recipe, picture_encoder=picture, sound_encoder=sound)


def locate_encoder(encoder: str) -> tuple[Path, str]:
    """Return the folder that holds an encoder's files, and its name with its exact version."""
    source, version = encoder, None
    if "@" in encoder and not Path(encoder).is_dir():
        source, version = encoder.rsplit("@", 1)
    if source.startswith("~/"):
        source = str(Path(source).expanduser())
    if Path(source).is_dir():
        folder = Path(source).absolute()
        digest = _digest_encoder(folder)
        if version not in (None, digest):
            raise UserError(
                f"The encoder in {folder} is no longer the one that made the features.", "Restore it."
            )
        return folder, f"{folder}@{digest}"
    if not hub.REPOSITORY_NAME.fullmatch(source):
        raise UserError(f"The encoder {source} is neither a folder nor a hub model's OWNER/NAME.")
    for name in ENCODER_FILES:
        folder = _download_encoder_file(source, name, version).parent
        version = folder.name  # The cache names a folder after its commit, which the other files must share.
    return folder, f"{source}@{version}"


def _digest_encoder(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in (folder / name for name in ENCODER_FILES):
        if not path.is_file():
            raise UserError(f"The encoder {folder} has no {path.name}. It needs {', '.join(ENCODER_FILES)}.")
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _download_encoder_file(repository: str, name: str, revision: str | None) -> Path:
    """Return a file from the hub's cache, and ask the hub only if it is not there."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
        return Path(cached)
    if hub.is_offline():
        raise UserError(
            f"The encoder {repository} is not in the cache, and HF_HUB_OFFLINE is set.",
            f"Run `hf download {repository} {' '.join(ENCODER_FILES)}` on a machine with a network.",
        )
    download = partial(hf_hub_download, repository, name, revision=revision)
    with hub.explain_errors(f"{name} of the encoder {repository}", repository):
        try:
            return Path(hub.with_retries(download, repository, first_contact=True))
        except errors.RevisionNotFoundError as error:
            raise UserError(f"The encoder {repository} has no revision {revision}.") from error
