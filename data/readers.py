"""Read the rows or the documents of one open file, whatever its format and compression.

`archives` unpacks the file and `formats` parses it. Here each row gets its place, for messages, and its text
is taken. A very long document comes in pieces, since a tokenizer needs about 100 bytes for each character.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trapezia.data.archives import (
    DAMAGE_ERRORS,
    ExpansionLimit,
    UnreadableFile,
    decompress,
    detect_format,
    open_zip_members,
)
from trapezia.data.formats import (
    MARK_INVALID,
    MAX_RECORD_CHARACTERS,
    NOT_UNICODE,
    TOO_LONG,
    BadRecord,
    NumberedRows,
    decode_blocks,
    find_column,
    find_invalid,
    read_arrow_rows,
    read_csv_rows,
    read_json_rows,
)
from trapezia.errors import UserError, error_chain

DEFAULT_TEXT_FIELD = "text"
WHOLE_CHARACTERS = 1 << 22  # A document up to this length is one piece.
PIECE_CHARACTERS = 1 << 17
CONTEXT_CHARACTERS = 64
# Places that no token crosses, best first: before a word's space, before a line end, before punctuation.
CUTS = [re.compile(cut) for cut in (r"(?<=[^\W\d]) (?=[^\W\d])", r"(?<=\w)\n", r"(?<=\w)\W")]


@dataclass(frozen=True, slots=True)
class Piece:
    """The text of a document, or one stretch of a very long document."""

    text: str
    before: str = ""  # the end of the document's previous piece; empty in its first
    is_last: bool = True

    @property
    def is_blank(self) -> bool:
        """Whether this is a whole document of nothing but white space."""
        return self.is_last and not self.before and (not self.text or self.text.isspace())


@dataclass(frozen=True)
class Reader:
    """Reads files whose text is in `encoding`, which is UTF-8 if unset.

    Bad input never raises: it becomes a `BadRecord`, which the caller skips or reports. A failing disk or
    network always raises, so that it is never skipped.
    """

    encoding: str | None = None

    def pieces(
        self, name: str, stream: io.BufferedReader, text_field: str | None
    ) -> Iterator[Piece | BadRecord]:
        """Yield a file's documents, blank ones included. The cause of a bad record begins with its place."""
        wanted = text_field or DEFAULT_TEXT_FIELD
        in_document = False
        for place, row in self.rows(name, stream, wanted):
            text = row if isinstance(row, Piece | BadRecord) else _get_text(row, wanted)
            if isinstance(text, BadRecord):
                if in_document:  # A long document that breaks off ends here.
                    yield Piece("", before=" ")
                in_document = False
                yield BadRecord(f"{place}: {text.cause}")
            elif isinstance(text, Piece):
                in_document = not text.is_last
                yield text
            else:
                yield from cut_into_pieces([text])

    def rows(self, name: str, stream: io.BufferedReader, wanted: str | None) -> Iterator[tuple[str, Any]]:
        """Yield each row's place, such as "a.csv, line 7", and the row.

        A row is a parsed value, a `Piece` of a text file or a `BadRecord`. If a column is `wanted`, a row
        may lack the others.
        """
        return self._read_file(name, stream, wanted, ExpansionLimit(stream))

    def _read_file(
        self, name: str, stream: io.BufferedReader, wanted: str | None, limit: ExpansionLimit
    ) -> Iterator[tuple[str, Any]]:
        unit, number = "line", 0
        try:
            stream = decompress(stream, limit)
            kind = detect_format(name, stream)
            if kind == "zip":
                for member, content in open_zip_members(name, stream, limit):
                    yield from self._read_file(f"{name}/{member}", content, wanted, limit)
                return
            if kind in ("parquet", "arrow"):
                unit, rows = "row", read_arrow_rows(stream, kind, wanted, limit)
            elif kind in ("json", "jsonl"):
                rows = read_json_rows(decode_blocks(stream, self.encoding), kind == "jsonl", wanted)
            elif kind == "csv":
                rows = read_csv_rows(decode_blocks(stream, self.encoding), wanted)
            else:
                rows = _read_text_rows(decode_blocks(stream, self.encoding))
            for number, row in rows:
                yield f"{name}, {unit} {number}", row
            return
        except UnreadableFile as error:
            cause = str(error)
        except DAMAGE_ERRORS as error:
            # Only the system sets an errno. zipfile hides such an error behind "not a zip file".
            for earlier in error_chain(error):
                if isinstance(earlier, OSError) and earlier.errno is not None:
                    raise UserError(f"{name} cannot be read: {earlier.strerror}.") from error
            cause = f"it is truncated or damaged ({error})"
        yield f"{name}, after {unit} {number}" if number else name, BadRecord(cause)


def cut_into_pieces(blocks: Iterable[str]) -> Iterator[Piece]:
    """Yield the pieces of one document. They depend on its text alone, not on the blocks that it comes in."""
    text, before = "", ""
    for block in blocks:
        text += block
        if not before and len(text) <= WHOLE_CHARACTERS:
            continue
        start = 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            earliest = start + PIECE_CHARACTERS
            found = (cut.search(text, earliest, earliest + PIECE_CHARACTERS) for cut in CUTS)
            end = next((match.start() for match in found if match), earliest)
            yield Piece(text[start:end], before, is_last=False)
            start, before = end, text[end - CONTEXT_CHARACTERS : end]
        text = text[start:]
    yield Piece(text, before)


def _read_text_rows(blocks: Iterator[str]) -> NumberedRows:
    """Yield the pieces of a text file, which is one document."""
    line = 1
    for piece in cut_into_pieces(blocks):
        if (invalid := find_invalid(piece.text)) is not None:
            yield line + piece.text.count("\n", 0, invalid), NOT_UNICODE
            return
        yield line, piece
        line += piece.text.count("\n")


def _get_text(row: Any, wanted: str) -> str | BadRecord:
    """Return the `wanted` column of a row, or the row itself if it is a bare string. A null is blank."""
    text = row
    if isinstance(row, dict):
        column = wanted if wanted in row else find_column(row, wanted)
        if isinstance(column, BadRecord):
            return column
        text = row[column]
    if isinstance(text, bytes):
        text = text.decode(errors=MARK_INVALID)
    if text is None or (isinstance(text, float) and math.isnan(text)):  # pandas writes a null as NaN.
        return ""
    if not isinstance(text, str):
        what = f"its {wanted!r}" if isinstance(row, dict) else "it"
        return BadRecord(f"{what} is of type {type(text).__name__}, not text")
    if len(text) > MAX_RECORD_CHARACTERS:
        return TOO_LONG
    return text if find_invalid(text) is None else NOT_UNICODE
