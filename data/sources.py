"""Say where text comes from, list its files and read it.

A `Source` names files, folders, globs and hub data sets. `list_groups` turns it into `SourceFile`s,
`read_documents` and `read_records` read it, and `stage` downloads it for nodes with no network.
"""

import glob
import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby, starmap
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data import hub
from trapezia.data.archives import describe_other_files, is_hidden, select_data_files
from trapezia.data.formats import MAX_RECORD_CHARACTERS, NOT_UNICODE, BadRecord, check_encoding, find_invalid
from trapezia.data.hub import HubSplit
from trapezia.data.manifest import MANIFEST, WORK
from trapezia.data.readers import DEFAULT_TEXT_FIELD, Piece, Reader
from trapezia.data.tokenizer import SPECIAL_TOKENS, Tokenizer
from trapezia.errors import UserError
from trapezia.files import glob_paths

PRESETS = {
    "fineweb-edu": HubSplit(
        "HuggingFaceFW/fineweb-edu", "sample-350BT", "train", "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9"
    ),
}
MAX_SINGLE_FILES = 64  # More than this are taken to be a pattern that a shell has expanded.

STAGING_MARGIN = 1.15
ESTIMATE_CHARACTERS, ESTIMATE_RECORDS = 1 << 24, 100_000  # how much of a file an estimate reads
EXCERPTS, EXCERPT_CHARACTERS = 100, 500  # how much of that it tokenises
CAUTIOUS_BYTES_PER_TOKEN = 5.0  # Large vocabularies give 4 to 5 on English.


@dataclass(frozen=True)
class Source:
    """Text in one or more locations, which are read in order."""

    locations: tuple[str, ...]  # each a file, a folder, a glob, a hub data set or a preset
    text_field: str | None = None  # "text" if unset
    subset: str | None = None  # This and the next two choose from a hub data set.
    split: str | None = None
    revision: str | None = None
    encoding: str | None = None  # UTF-8 if unset

    def __post_init__(self) -> None:
        object.__setattr__(self, "locations", tuple(map(str, self.locations)))
        if not self.locations or not all(self.locations):
            raise UserError("A source is empty.", "Name a file, a folder, a glob or a hub data set.")
        if self.encoding:
            check_encoding(self.encoding)


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, on disk or on the hub."""

    name: str  # an absolute path, or hf://datasets/OWNER/NAME@COMMIT/PATH
    size: int
    modified: int = 0  # of a local file, in nanoseconds

    @property
    def is_remote(self) -> bool:
        return self.name.startswith(hub.DATASET_PREFIX)

    def is_available(self) -> bool:
        """Whether it can be opened. A hub file cannot while the hub is offline, unless it is staged."""
        return not (self.is_remote and hub.is_offline() and hub.find_cached_file(self.name) is None)

    def open(self, check: Callable[[], None] = lambda: None) -> io.BufferedReader:
        """Open the file's bytes. `check` is called while waiting for the hub, and may raise to stop."""
        if self.is_remote:
            return hub.open_dataset_file(self.name, self.size, check)
        return Path(self.name).open("rb")


@dataclass(frozen=True)
class FileGroup:
    """The files of one of a source's locations."""

    name: str
    files: tuple[SourceFile, ...]


@dataclass(frozen=True)
class Document:
    text: str


def parse_hub_split(source: Source, location: str) -> HubSplit | None:
    """Return the hub split that one of a source's locations names, or None if it is local."""
    if (preset := PRESETS.get(location)) and not Path(location).exists():
        subset, split = source.subset or preset.subset, source.split or preset.split
        return HubSplit(preset.repository, subset, split, source.revision or preset.revision)
    # The prefix settles it where a local folder has the owner's name.
    if location.startswith(hub.DATASET_PREFIX) or hub.is_repository_name(location):
        repository = location.removeprefix(hub.DATASET_PREFIX)
        return HubSplit(repository, source.subset, source.split, source.revision)
    return None


def make_absolute(location: str) -> Path:
    """Make a path absolute. Links stay, since a link's name often has the extension that its target lacks."""
    return Path(os.path.normpath(Path(location).expanduser().absolute()))


def describe_source(source: Source) -> dict[str, Any]:
    """Return the source as it is stored: JSON that is the same from any folder. This needs no network."""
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


def is_local(source: Source) -> bool:
    """Whether none of a source's locations is on the hub."""
    return not any(parse_hub_split(source, location) for location in source.locations)


def is_papers_corpus(source: Source) -> bool:
    """Whether the source is the `fineweb-edu` preset alone, under either of its names."""
    return describe_source(source)["locations"] == [PRESETS["fineweb-edu"].repository]


# Listing files


def list_groups(source: Source, warn: bool = True) -> list[FileGroup]:
    """List each location's files, in reading order. A file that is named twice is listed once.

    `warn` reports the files of unknown formats that a folder holds.
    """
    if is_local(source) and (source.subset or source.split or source.revision):
        raise UserError(
            f"--subset, --split and --revision choose from a hub data set, and {source.locations[0]} is a "
            "local path.",
            "Name the files that you want.",
        )
    groups, seen = [], set()
    for location in source.locations:
        if split := parse_hub_split(source, location):
            found = list(starmap(SourceFile, hub.list_split(split).sizes.items()))
        else:
            found = list_local_files(location, warn)
        files = []
        for file in found:
            if (key := file.name if split else str(Path(file.name).resolve())) not in seen:
                seen.add(key)
                files.append(file)
        if files:
            groups.append(FileGroup(location, tuple(files)))
    return _merge_single_files(groups)


def flatten_groups(groups: Iterable[FileGroup]) -> list[SourceFile]:
    return [file for group in groups for file in group.files]


def list_files(source: Source) -> list[SourceFile]:
    """List a source's files, in reading order."""
    return flatten_groups(list_groups(source))


def list_quietly(source: Source) -> list[SourceFile]:
    """List a source's files with no warning about a folder's other files, which may be its media."""
    return flatten_groups(list_groups(source, warn=False))


def list_local_files(location: str, warn: bool = True) -> list[SourceFile]:
    """List the files that a path, a folder or a glob names."""
    if (path := make_absolute(location)).exists():
        matches = [path]
    else:
        pattern = os.path.expanduser(location)  # noqa: PTH111 - Path would drop a final slash.
        matches = sorted({make_absolute(str(match)) for match in glob_paths(pattern)})
        if "**" in location:  # The pattern has already gone through the folders.
            matches = [match for match in matches if not match.is_dir()]
    if not matches:
        cause = "matches no file" if glob.has_magic(location) else "does not exist"
        raise UserError(
            f"{location} {cause}.", "Name a file, a folder, a glob, or a hub data set as OWNER/NAME."
        )
    paths = (path for match in matches for path in (_list_folder(match, warn) if match.is_dir() else [match]))
    return [_stat_file(path) for path in paths]


def _merge_single_files(groups: list[FileGroup]) -> list[FileGroup]:
    """Join neighbouring groups of one file each, if there are more than `MAX_SINGLE_FILES` of them."""
    if sum(len(group.files) == 1 for group in groups) <= MAX_SINGLE_FILES:
        return groups
    merged = []
    for is_single, neighbours in groupby(groups, key=lambda group: len(group.files) == 1):
        run = list(neighbours)
        merged += [FileGroup(f"{run[0].name} and so on", tuple(flatten_groups(run)))] if is_single else run
    return merged


def _list_folder(folder: Path, warn: bool) -> list[Path]:
    names = [path.relative_to(folder).as_posix() for path in _walk(folder, set())]
    others, commonest = describe_other_files(names)
    hint = f"To take them, name them with a glob: '{folder}/**/*{commonest}'."
    if not (kept := select_data_files(names)):
        problem = f"{folder} holds no text, JSON, CSV, parquet or Arrow file"
        raise UserError(f"{problem}, only {others}.", hint) if others else UserError(f"{problem}.")
    if others and warn:
        console.warn(f"Files of other kinds in {folder} are left out ({others}). {hint}")
    return [folder / name for name in kept]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files below a folder, except what `prepare` wrote. Links are followed, but not in a loop."""
    is_prepared = (folder / WORK / "plan.json").is_file() or all(
        (folder / name).is_file() for name in (MANIFEST, SPECIAL_TOKENS)
    )
    if is_prepared or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if not is_hidden(path.name):
            yield from _walk(path, seen) if path.is_dir() else [path]


def _stat_file(path: Path) -> SourceFile:
    status = path.stat()
    if not path.is_file():
        raise UserError(
            f"{path} is not a regular file, so it cannot be read twice.", "Save it to a file first."
        )
    return SourceFile(str(path), status.st_size, status.st_mtime_ns)


# Reading


def read_pieces(source: Source) -> Iterator[Piece | BadRecord]:
    """Yield every record of a source, blank and bad ones too, with very long documents in pieces."""
    for file in list_files(source):
        with file.open() as stream:
            yield from Reader(source.encoding).pieces(file.name, stream, source.text_field)


def read_documents(source: Source) -> Iterator[Document]:
    """Yield whole documents, except the blank ones. A bad record raises `UserError`."""
    for file in list_files(source):
        with file.open() as stream:
            pieces = Reader(source.encoding).pieces(file.name, stream, source.text_field)
            yield from (Document(text) for text in _join_pieces(file, pieces) if text.strip())


def read_records(source: Source) -> Iterator[dict[str, Any]]:
    """Yield whole rows, with all their columns. A text file is one row with one column."""
    for file in list_files(source):
        with file.open() as stream:
            rows = starmap(_validate_row, Reader(source.encoding).rows(file.name, stream, None))
            for row in _join_pieces(file, rows):
                yield {source.text_field or DEFAULT_TEXT_FIELD: row} if isinstance(row, str) else row


def _join_pieces(file: SourceFile, rows: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows, with each document's pieces joined into one string, and raise at a bad record."""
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
                f"{file.name} is over {MAX_RECORD_CHARACTERS:,} characters, which is too long to read whole.",
                "Split it.",
            )
        if row.is_last:
            yield text
            text = ""


def _validate_row(place: str, row: Any) -> Any:
    """Return the row if it is an object or valid text, and otherwise a `BadRecord` that names its place."""
    values = row.values() if isinstance(row, dict) else [row]
    if any(find_invalid(value) is not None for value in values if isinstance(value, str)):
        row = NOT_UNICODE
    elif not isinstance(row, dict | str | Piece | BadRecord):
        row = BadRecord(f"it is of type {type(row).__name__}, not an object")
    return BadRecord(f"{place}: {row.cause}") if isinstance(row, BadRecord) else row


# Estimating and staging


def estimate_tokens_per_byte(
    file: SourceFile,
    text_field: str | None,
    encoding: str | None,
    tokenizer: Tokenizer | None,
    check: Callable[[], None] = lambda: None,
) -> float:
    """Estimate a file's tokens for each stored byte from its start, or return 0 if that holds no text.

    The estimate errs low, since the stream is read ahead of the text that is counted.
    """
    excerpts, characters, stored_bytes = [], 0, file.size
    with file.open(check) as stream:
        for number, piece in enumerate(Reader(encoding).pieces(file.name, stream, text_field)):
            if isinstance(piece, Piece) and not piece.is_blank:
                middle = max(0, len(piece.text) - EXCERPT_CHARACTERS) // 2
                excerpts.append(piece.text[middle : middle + EXCERPT_CHARACTERS])
                characters += len(piece.text)
            if characters >= ESTIMATE_CHARACTERS or number >= ESTIMATE_RECORDS:
                stored_bytes = stream.tell()
                break
    if not characters:
        return 0.0
    sample = "".join(excerpts[:: 1 + len(excerpts) // EXCERPTS])
    tokens = len(tokenizer.encode(sample)) if tokenizer else len(sample.encode()) / CAUTIOUS_BYTES_PER_TOKEN
    return tokens / len(sample) * characters / stored_bytes


def stage(source: Source, max_tokens: int | None = None, tokenizer: Tokenizer | None = None) -> None:
    """Download what the first `max_tokens` need, so that the source reads under HF_HUB_OFFLINE=1.

    With the tokenizer, the estimate is closer and fewer files are fetched. Local files are only looked for.
    """
    for location in source.locations:
        if split := parse_hub_split(source, location):
            hub.stage_split(split, max_tokens, partial(_estimate_for_staging, source, tokenizer))
        else:
            list_local_files(location)


def is_staged(source: Source, max_tokens: int | None = None) -> bool:
    """Whether the first `max_tokens` can be read with no network."""
    splits = (parse_hub_split(source, location) for location in source.locations)
    return all(hub.is_split_staged(split, max_tokens) for split in splits if split)


def _estimate_for_staging(source: Source, tokenizer: Tokenizer | None, url: str, size: int) -> float:
    """Return a hub file's tokens per byte, less a margin, or say why it gives none."""
    file = SourceFile(url, size)
    if rate := estimate_tokens_per_byte(file, source.text_field, source.encoding, tokenizer):
        return rate / STAGING_MARGIN
    with file.open() as stream:
        first = next(Reader(source.encoding).pieces(file.name, stream, source.text_field), None)
    raise UserError(f"{first.cause}." if isinstance(first, BadRecord) else f"{file.name} holds no text.")
