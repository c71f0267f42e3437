"""The options that evaluators share: how to run the model, where text comes from, where the result goes.

Each field is a flag of the same name. This module imports no torch, so that `--help` stays quick.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from trapezia.data.hub import HELD_OUT
from trapezia.data.sources import Source, is_local, parse_hub_split
from trapezia.errors import UserError
from trapezia.settings import setting

Precision = Literal["auto", "fp32", "bf16"]

DEFAULT_BATCH_SIZE = 8
INTERVENTION_HELP = "Perturb the model, as in removal or reversal,layers=0:4."


@dataclass(frozen=True)
class SubjectOptions:
    """How to load and run a checkpoint."""

    tokenizer: str | None = setting(
        None, "For a checkpoint that holds none. By default Llama-3.1's, if the vocabulary is its size."
    )
    backend: str = setting("auto", "The backend of the scan.")
    device: str | None = setting(None, "cpu, cuda or cuda:N. By default this rank's GPU, if there is one.")
    precision: Precision = setting("auto", "auto is bf16 on CUDA, and fp32 elsewhere.")
    intervention: str | None = setting(None, INTERVENTION_HELP)
    trust_code: bool = setting(
        False, "Run the code that a checkpoint names: a mixer, or a transformers model's own."
    )
    allow_edited_mixer: bool = setting(
        False, "Accept that mixer although its code was edited since training, because it computes the same."
    )


@dataclass(frozen=True)
class ResultOptions:
    """Which checkpoints to evaluate, and where to put each result."""

    all_checkpoints: bool = setting(False, "Evaluate every checkpoint of the run.")
    name: str | None = setting(
        None, "The name of the result's folder, in RUN/eval/step-N or else in evaluations/MODEL."
    )
    out: str | None = setting(None, "The result's folder, in place of the default one.")

    def __post_init__(self) -> None:
        if self.name and self.out:
            raise UserError("--name and --out both name the result's folder. Give one of them.")
        if self.name and (Path(self.name).name != self.name or self.name.startswith(".")):
            raise UserError(f"--name {self.name} is not a plain folder name. For a path, use --out.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """The base of the options of an evaluator that reads text."""

    data: tuple[str, ...] = setting((), "Files, folders, globs or a hub data set.")
    text_field: str | None = setting(None, "The field that holds a record's text.")
    subset: str | None = setting(None, "The subset of a hub data set.")
    split: str | None = setting(None, "The split of a hub data set. By default a held-out one.")
    revision: str | None = setting(None, "The revision of a hub data set.")
    encoding: str | None = setting(None, "The encoding of the files, if not UTF-8.")

    def resolve_source(self, default: Source) -> Source:
        """Return `default`, or the copy of it that `data` names, with the other options applied."""
        if self.data:
            # A copy on the hub keeps the split, or its training text would be scored.
            copy = replace(default, locations=self.data)
            default = Source(copy.locations, default.text_field) if is_local(copy) else copy
        names = "text_field", "subset", "split", "revision", "encoding"
        return replace(default, **{name: value for name in names if (value := getattr(self, name))})


def data_setting(default_data: str) -> Any:
    """Declare the `data` of a `SourceOptions` again, to say what is read without it."""
    return setting((), f"Files, folders, globs or a hub data set. By default {default_data}.")


def limit_setting(items: str) -> Any:
    """Declare `limit: int | None`. `items` says what it counts, such as "windows of each length"."""
    return setting(
        None, f"At most this many {items}, spread over the data. The result is marked as cut short.", ge=1
    )


def batch_size_setting(default: int = DEFAULT_BATCH_SIZE) -> Any:
    """Declare `batch_size: int`."""
    return setting(default, "Items that a rank runs together.", ge=1)


def shuffle_media_setting() -> Any:
    """Declare `shuffle_media: bool`."""
    return setting(
        False, "As a control, also score each item with another's media, and give the paired difference."
    )


def default_to_held_out(source: Source) -> Source:
    """Read a hub data set's held-out split unless one is named: a model may have trained on the others."""
    splits = filter(None, (parse_hub_split(source, location) for location in source.locations))
    return replace(source, split=HELD_OUT) if any(each.split is None for each in splits) else source


def expand_path(text: str | None) -> Path | None:
    return Path(text).expanduser() if text else None
