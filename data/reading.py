"""The rows and the documents of one source file, in any format."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.data import containers, hub
from trapezia.data.columns import find_column
from trapezia.data.csv_rows import csv_rows
from trapezia.data.decoding import (
    DAMAGE,
    MARK_INVALID,
    MAX_RECORD_CHARACTERS,
    TOO_LONG,
    BadRecord,
    UnreadableFile,
    decode,
    find_invalid,
)
from trapezia.data.json_rows import json_rows
from trapezia.data.pieces import Piece, cut_into_pieces
from trapezia.errors import UserError

DEFAULT_TEXT_FIELD = "text"
NOT_UNICODE = BadRecord(
    "it is not valid Unicode (save the file as UTF-8, or name its encoding with --encoding)"
)


@dataclass(frozen=True)
class SourceFile:
    name: str  # an absolute path, or hf://datasets/OWNER/NAME@COMMIT/PATH
    size: int
    modified: int = 0  # of a local file, in nanoseconds

    @property
    def is_remote(self) -> bool:
        return self.name.startswith(hub.DATASET_PREFIX)

    def is_available(self) -> bool:
        """False for a hub file that is neither staged nor allowed to be fetched."""
        return not (self.is_remote and hub.is_offline() and hub.cached_dataset_file(self.name) is None)

    def open(self, check: Callable[[], None] = lambda: None) -> io.BufferedReader:
        """`check` is called while waiting for the hub, and may raise."""
        return (
            hub.open_dataset_file(self.name, self.size, check)
            if self.is_remote
            else Path(self.name).open("rb")
        )


@dataclass(frozen=True)
class Reader:
    encoding: str | None = None

    def pieces(
        self, name: str, stream: io.BufferedReader, text_field: str | None
    ) -> Iterator[Piece | BadRecord]:
        """A file's documents, blank ones included. A long document that breaks off ends where it does."""
        wanted = text_field or DEFAULT_TEXT_FIELD
        is_open = False
        for place, row in self.rows(name, stream, wanted):
            text = row if isinstance(row, Piece | BadRecord) else _text_of(row, wanted)
            if isinstance(text, BadRecord):
                if is_open:
                    yield Piece("", before=" ")
                is_open = False
                yield BadRecord(f"{place}: {text.cause}")
            elif isinstance(text, Piece):
                is_open = not text.is_last
                yield text
            else:
                yield from cut_into_pieces([text])

    def rows(self, name: str, stream: io.BufferedReader, wanted: str | None) -> Iterator[tuple[str, Any]]:
        """Each row with its place: a parsed value, a `Piece` of plain text, or `Bad`.

        Given the `wanted` column, a row may lack the others.
        """
        return self._rows(name, stream, wanted, containers.ExpansionLimit(stream))

    def _rows(
        self, name: str, stream: io.BufferedReader, wanted: str | None, limit: containers.ExpansionLimit
    ) -> Iterator[tuple[str, Any]]:
        line = 0
        try:
            stream = containers.decompressed(stream, limit)
            kind = containers.format_of(name, stream)
            if kind == "zip":
                if not stream.seekable():
                    raise UnreadableFile(containers.NESTED)
                for member, content in containers.zip_members(name, stream, limit):
                    yield from self._rows(f"{name}/{member}", content, wanted, limit)
                return
            unit = "row" if kind in ("parquet", "arrow") else "line"
            for line, row in self._numbered_rows(stream, kind, wanted, limit):
                yield f"{name}, {unit} {line}", row
        except UnreadableFile as fault:
            yield f"{name}, after {unit} {line}" if line else name, BadRecord(str(fault))
        except DAMAGE as error:
            # A failing disk is not a bad record, and must never be skipped.
            if isinstance(error, OSError) and error.errno is not None:
                raise UserError(f"{name} cannot be read: {error.strerror}.") from error
            yield (
                f"{name}, after {unit} {line}" if line else name,
                BadRecord(f"it is truncated or damaged ({error})"),
            )

    def _numbered_rows(
        self, stream: io.BufferedReader, kind: str, wanted: str | None, limit: containers.ExpansionLimit
    ) -> Iterator[tuple[int, Any]]:
        if kind in ("parquet", "arrow"):
            from trapezia.data.arrow_rows import arrow_rows

            return arrow_rows(stream, kind, wanted, limit)
        blocks = decode(stream, self.encoding)
        if kind == "csv":
            return csv_rows(blocks, wanted)
        return _text_rows(blocks) if kind == "text" else json_rows(blocks, kind == "jsonl", wanted)


def _text_rows(blocks: Iterator[str]) -> Iterator[tuple[int, Piece | BadRecord]]:
    """A text file is one document."""
    line = 1
    for piece in cut_into_pieces(blocks):
        if (invalid := find_invalid(piece.text)) is not None:
            yield line + piece.text.count("\n", 0, invalid), NOT_UNICODE
            return
        yield line, piece
        line += piece.text.count("\n")


def _text_of(row: Any, wanted: str) -> str | BadRecord:
    text = row
    if isinstance(row, dict):
        column = wanted if wanted in row else find_column(row, wanted)
        if isinstance(column, BadRecord):
            return column
        text = row[column]
    if isinstance(text, bytes):
        text = text.decode(errors=MARK_INVALID)
    if text is None or (isinstance(text, float) and text != text):  # pandas writes a null as NaN
        return ""
    if not isinstance(text, str):
        what = f"its {wanted!r}" if isinstance(row, dict) else "it"
        return BadRecord(f"{what} is of type {type(text).__name__}, not text")
    if len(text) > MAX_RECORD_CHARACTERS:
        return TOO_LONG
    return text if find_invalid(text) is None else NOT_UNICODE
