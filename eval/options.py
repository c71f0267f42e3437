"""The evaluators' settings and default data. Imports no torch, so help and staging are quick."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from trapezia.data.hub_datasets import HELD_OUT
from trapezia.data.sources import Source, is_local, parse_hub_split
from trapezia.errors import UserError

# The official checkpoints hold no tokenizer.
OFFICIAL_TOKENIZER = "meta-llama/Llama-3.1-8B"
OFFICIAL_VOCAB_SIZE = 128_256

DEFAULT_BATCH_SIZE = 8
TRACKING_TEST_SAMPLES = 8192
TRACKING_PRECISION = "fp32"  # a symbol's angle is rounded alike every time, so in bf16 the errors add up
SOURCE_FLAGS = ("text_field", "subset", "split", "revision", "encoding")

PG19 = "fla-hub/pg19"
PG19_NAME = re.compile(r"(?<![a-z])pg[-_]?19", re.IGNORECASE)  # tells its copies from other books
PG19_LENGTHS = (2_000, 8_000, 16_000, 32_000, 64_000)

# Each of lm-eval's tasks in the study, with the metric that enters their mean.
SEVEN_TASKS = {
    "lambada_openai": "acc",
    "hellaswag": "acc_norm",
    "piqa": "acc",
    "arc_easy": "acc",
    "arc_challenge": "acc_norm",
    "winogrande": "acc",
    "openbookqa": "acc",
}
CHOICE_TEMPLATE = "Question: {question}\nAnswer:"
TASK_CONTEXT = 2_048
TASK_BATCH_SIZE = 32


@dataclass(frozen=True)
class SubjectOptions:
    tokenizer: str | None = None
    backend: str = "auto"
    device: str | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    intervention: str | None = None
    trust_code: bool = False
    allow_edited_mixer: bool = False


@dataclass(frozen=True)
class WindowProtocol:
    """Which windows of a set of books are scored.

    Args:
        name: `strided` spreads about ten windows of each length over every book that is long enough.
            `probe` draws one span from each of `books` books, and every length is a suffix of it.
        lengths: Tokens in a window.
        scored: Tokens at the end of a window that are scored.
        books: Books that the probe draws.
        seed: Seed of the probe's draw.
    """

    name: Literal["strided", "probe"] = "strided"
    lengths: tuple[int, ...] = PG19_LENGTHS
    scored: int = 100
    books: int = 32
    seed: int = 42

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", tuple(sorted(set(self.lengths))))
        if self.scored < 1 or self.books < 1 or self.seed < 0:
            raise UserError("scored and books must be at least 1, and seed must not be negative.")
        if not self.lengths or self.lengths[0] <= self.scored:
            raise UserError(
                f"lengths is {list(self.lengths)}, and each must exceed the {self.scored} scored tokens."
            )


def book_source(data: Sequence[str] | None) -> Source:
    """The user's books, or else the test split of PG-19."""
    return books_of({"data": data})


def books_of(flags: Mapping[str, Any], default_split: str = "test") -> Source:
    """The books that the flags name, or else a split of PG-19."""
    is_pg19 = all(map(PG19_NAME.search, flags.get("data") or ()))
    return held_out(source_of(flags, Source((PG19,), split=default_split if is_pg19 else None)))


def held_out(source: Source) -> Source:
    """A hub data set at its held-out split, unless one is named: a model may have trained on the others."""
    splits = filter(None, (parse_hub_split(source, location) for location in source.locations))
    return replace(source, split=HELD_OUT) if any(each.split is None for each in splits) else source


def source_of(flags: Mapping[str, Any], default: Source) -> Source:
    """`default` or the copy of it that --data names, under the flags that pick text out of it."""
    if flags.get("data"):
        # A copy on the hub keeps the split, or its training text would be scored.
        copy = replace(default, locations=tuple(flags["data"]))
        default = Source(copy.locations, default.text_field) if is_local(copy) else copy
    return replace(default, **{key: flags[key] for key in SOURCE_FLAGS if flags.get(key)})


def given_path(text: str | None) -> Path | None:
    return Path(text).expanduser() if text else None


def intervention_file(text: str) -> str | None:
    """The FILE.py of `FILE.py:function,option=value`."""
    place = text.split(",")[0].strip().rpartition(":")[0]
    return place if place.endswith(".py") else None


def task_names(given: Sequence[str] | None) -> list[str]:
    """The named tasks, or else the seven, in an order that does not depend on how they were typed."""
    names = {name for text in given or () for name in text.split(",") if name} or set(SEVEN_TASKS)
    return [name for name in SEVEN_TASKS if name in names] + sorted(names - SEVEN_TASKS.keys())


def tracking_samples(test_length: int, samples: int) -> dict[int, int]:
    """The samples of a test at its length, and fewer at the other lengths of its curve."""
    curve = {
        max(3, test_length * sevenths // 7): -(-samples // 16) for sevenths in (1, 2, 3, 4, 5, 6, 10, 14)
    }
    return curve | {test_length: samples}
