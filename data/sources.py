"""Where text comes from: files, folders, globs and hub data sets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, starmap
from pathlib import Path
from typing import Any

from trapezia.data import hub
from trapezia.data.decoding import MAX_RECORD_CHARACTERS, BadRecord, check_encoding, find_invalid
from trapezia.data.hub_datasets import HubSplit, is_split_staged, list_split, stage_split
from trapezia.data.local_files import list_local_files, make_absolute
from trapezia.data.pieces import Piece
from trapezia.data.reading import DEFAULT_TEXT_FIELD, NOT_UNICODE, Reader, SourceFile
from trapezia.data.token_estimates import estimate_tokens_per_byte
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError

PRESETS = {
    "fineweb-edu": HubSplit(
        "HuggingFaceFW/fineweb-edu", "sample-350BT", "train", "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9"
    ),
}
STAGING_MARGIN = 1.15
MOST_SINGLE_FILES = 64


@dataclass(frozen=True)
class Source:
    locations: tuple[str, ...]
    text_field: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    encoding: str | None = None  # UTF-8 if unset

    def __post_init__(self) -> None:
        object.__setattr__(self, "locations", tuple(map(str, self.locations)))
        if not self.locations or not all(self.locations):
            raise UserError("A source is empty. Name a file, a folder, a glob or a hub data set.")
        if self.encoding:
            check_encoding(self.encoding)


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class FileGroup:
    """The files of one of a source's locations."""

    name: str
    files: tuple[SourceFile, ...]


def list_groups(source: Source) -> list[FileGroup]:
    """In reading order. A file that is named twice is read once.

    A great many files, as a shell makes of a pattern, count as one group.
    """
    if is_local(source) and (source.subset or source.split or source.revision):
        raise UserError(
            f"--subset, --split and --revision choose from a hub data set, and {source.locations[0]} is a "
            "local path. Name the files that you want."
        )
    groups, seen = [], set()
    for location in source.locations:
        split, files = parse_hub_split(source, location), []
        for file in list_split(split).files if split else list_local_files(location):
            if (key := file.name if split else str(Path(file.name).resolve())) not in seen:
                seen.add(key)
                files.append(file)
        if files:
            groups.append(FileGroup(location, tuple(files)))
    if sum(len(group.files) == 1 for group in groups) <= MOST_SINGLE_FILES:
        return groups
    merged = []
    for is_single, neighbours in groupby(groups, key=lambda group: len(group.files) == 1):
        run = list(neighbours)
        merged += [FileGroup(f"{run[0].name} and so on", tuple(flatten_groups(run)))] if is_single else run
    return merged


def flatten_groups(groups: Iterable[FileGroup]) -> list[SourceFile]:
    return [file for group in groups for file in group.files]


def list_files(source: Source) -> list[SourceFile]:
    return flatten_groups(list_groups(source))


def read_pieces(source: Source) -> Iterator[Piece | BadRecord]:
    for file in list_files(source):
        with file.open() as stream:
            yield from Reader(source.encoding).pieces(file.name, stream, source.text_field)


def read_documents(source: Source) -> Iterator[Document]:
    """Whole documents, less the blank ones."""
    for file in list_files(source):
        with file.open() as stream:
            texts = _whole(file, Reader(source.encoding).pieces(file.name, stream, source.text_field))
            yield from (Document(text) for text in texts if text.strip())


def read_records(source: Source) -> Iterator[dict[str, Any]]:
    """Whole rows. A text file is one row with one field."""
    for file in list_files(source):
        with file.open() as stream:
            for row in _whole(file, starmap(_checked, Reader(source.encoding).rows(file.name, stream, None))):
                yield {source.text_field or DEFAULT_TEXT_FIELD: row} if isinstance(row, str) else row


def describe_source(source: Source) -> dict[str, Any]:
    """The source as JSON, the same from any working directory. Touches no network."""
    splits = [parse_hub_split(source, location) for location in source.locations]
    chosen = next(filter(None, splits), source)
    return {
        "locations": [
            split.repository if split else str(make_absolute(location))
            for split, location in zip(splits, source.locations, strict=True)
        ],
        "text_field": source.text_field,
        "subset": chosen.subset,
        "split": chosen.split,
        "revision": chosen.revision,
        "encoding": source.encoding,
    }


def stage(source: Source, max_tokens: int | None = None, tokenizer: Tokenizer | None = None) -> None:
    """Download what the first `max_tokens` need, so that the source reads under HF_HUB_OFFLINE=1.

    With the tokenizer, the estimate is closer and fewer files are fetched.
    """
    for location in source.locations:
        if split := parse_hub_split(source, location):
            stage_split(split, max_tokens, partial(_least_tokens_per_byte, source, tokenizer))
        else:
            list_local_files(location)


def is_staged(source: Source, max_tokens: int | None = None) -> bool:
    """Local files need no staging."""
    return all(is_split_staged(split, max_tokens) for split in _hub_splits(source))


def is_local(source: Source) -> bool:
    return not _hub_splits(source)


def is_papers_corpus(source: Source) -> bool:
    """The `fineweb-edu` preset alone, under either name."""
    return describe_source(source)["locations"] == [PRESETS["fineweb-edu"].repository]


def parse_hub_split(source: Source, location: str) -> HubSplit | None:
    if (preset := PRESETS.get(location)) and not Path(location).exists():
        subset, split = source.subset or preset.subset, source.split or preset.split
        return HubSplit(preset.repository, subset, split, source.revision or preset.revision)
    # The prefix settles it where a local folder has the owner's name.
    if location.startswith(hub.DATASET_PREFIX) or hub.is_repository_name(location):
        return HubSplit(
            location.removeprefix(hub.DATASET_PREFIX), source.subset, source.split, source.revision
        )
    return None


def _hub_splits(source: Source) -> list[HubSplit]:
    return [split for location in source.locations if (split := parse_hub_split(source, location))]


def _whole(file: SourceFile, rows: Iterable[Any]) -> Iterator[Any]:
    """The rows, with each document's pieces put together as text. Stops at a bad one."""
    text = ""
    for row in rows:
        if isinstance(row, BadRecord):
            raise UserError(f"{row.cause}.")
        if not isinstance(row, Piece):
            yield row
            continue
        text += row.text
        if len(text) > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{file.name} is over {MAX_RECORD_CHARACTERS:,} characters, too long to read whole. Split it."
            )
        if row.is_last:
            yield text
            text = ""


def _checked(place: str, row: Any) -> Any:
    values = row.values() if isinstance(row, dict) else [row]
    if any(find_invalid(value) is not None for value in values if isinstance(value, str)):
        row = NOT_UNICODE
    elif not isinstance(row, dict | str | Piece | BadRecord):
        row = BadRecord(f"it is of type {type(row).__name__}, not an object")
    return BadRecord(f"{place}: {row.cause}") if isinstance(row, BadRecord) else row


def _least_tokens_per_byte(source: Source, tokenizer: Tokenizer | None, file: SourceFile) -> float:
    if rate := estimate_tokens_per_byte(file, source.text_field, source.encoding, tokenizer):
        return rate / STAGING_MARGIN
    with file.open() as stream:
        first = next(Reader(source.encoding).pieces(file.name, stream, source.text_field), None)
    raise UserError(f"{first.cause}." if isinstance(first, BadRecord) else f"{file.name} holds no text.")
