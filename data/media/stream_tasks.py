"""The two synthetic media tasks, and the layout of a folder of their streams.

A stream has a planted event, and is followed by text that says when it happened. The module `streams` makes
them. This one needs no torch, so that commands and studies can name the tasks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_lowercase

from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.tokenizer import Tokenizer, symbol_tokenizer
from trapezia.errors import UserError
from trapezia.files import Format

INDEX = Format("trapezia.streams", 1)
QUESTION, END = "?", "."
TRAIN_STREAMS, TEST_STREAMS, MAX_STREAMS = 16_384, 1024, 10_000_000


@dataclass(frozen=True)
class StreamTask:
    name: str
    title: str
    seconds: float
    bins: int  # equal spans of the stream, one of which is the answer
    recipe: MediaRecipe
    tests: tuple[str, ...]  # the first is made as the training streams are

    @property
    def frames(self) -> int:
        return round(self.seconds * self.recipe.fps)

    def tokenizer(self) -> Tokenizer:
        """Make the task's tokenizer. Bin i is the i-th letter, with the id i, so a text is such as `?c.`"""
        symbols = ascii_lowercase[: self.bins] + QUESTION + END
        return replace(symbol_tokenizer(self.name, symbols), eos_id=symbols.index(END))


def _make_recipe(seconds: float, fps: float, picture_size: int, tokens: int) -> MediaRecipe:
    """Make a recipe in which a frame is one patch, and the slowest pair makes half a turn over the stream."""
    return MediaRecipe(
        time_pairs=8,
        time_periods=(seconds / 8, 2 * seconds),
        space_pairs=0,
        fps=fps,
        picture_size=picture_size,
        patch=picture_size,
        picture_tokens=tokens,
        sound_tokens=0,
    )


ONSET = StreamTask(
    "onset", "Onset localisation", 3.2, 12, _make_recipe(3.2, 30.0, 4, 12), ("similarity", "grid", "eviction")
)
RATE = StreamTask(
    "rate",
    "Sampling-rate transfer",
    2.0,
    8,
    _make_recipe(2.0, 8.0, 1, 64),
    ("8fps", "16fps", "32fps", "16fps-weighted", "32fps-weighted"),
)
TASKS = {task.name: task for task in (ONSET, RATE)}


@dataclass(frozen=True)
class StreamRequest:
    """Which streams to make. The fields are the flags of `trapezia aperture streams`."""

    task: StreamTask
    clips: Sequence[str] = ()
    held_out_clips: Sequence[str] = ()
    train_streams: int = TRAIN_STREAMS
    test_streams: int = TEST_STREAMS  # of each test, and for validation

    def check(self, prefix: str) -> None:
        """Refuse an impossible request. In messages, `prefix` turns a field's name into a flag or key."""
        for name in ("train_streams", "test_streams"):
            if not 2 <= (count := getattr(self, name)) <= MAX_STREAMS:
                raise UserError(f"{prefix}{name} is {count}, and must be from 2 to {MAX_STREAMS:,}.")
        if self.task is not ONSET and (self.clips or self.held_out_clips):
            raise UserError(f"The {self.task.name} task reads no video. Leave out {prefix}clips.")
        if self.task is ONSET and not (self.clips and self.held_out_clips):
            raise UserError(
                f"The onset task needs videos of {ONSET.seconds} s or more. Name some to train on in "
                f"{prefix}clips, and other footage to test on in {prefix}held_out_clips."
            )


@dataclass(frozen=True)
class StreamFolder:
    """A folder with one prepared set to train and validate on, and one for each of the task's tests."""

    path: Path

    @property
    def index(self) -> Path:
        """The file that names the task. It is written last, so it also marks the folder as finished."""
        return self.path / "streams.json"

    @property
    def train(self) -> Path:
        return self.path / "train"

    def test(self, name: str) -> Path:
        return self.path / "test" / name

    def task(self) -> StreamTask:
        if not self.index.is_file():
            raise UserError(f"{self.path} is not a folder that `trapezia aperture streams` has finished.")
        name = str(INDEX.read(self.index).get("task"))
        if name not in TASKS:
            raise UserError(f"{self.index} names the unknown task {name}. Make the streams again.")
        return TASKS[name]
