"""The media documents that files list, and whether a source lists any."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data.columns import match_columns
from trapezia.data.containers import FORMATS, get_suffix
from trapezia.data.decoding import BadRecord
from trapezia.data.media.content import Part, lacks_header, names_media, parse_content, parse_record
from trapezia.data.pieces import Piece
from trapezia.data.reading import DEFAULT_TEXT_FIELD, Reader, SourceFile
from trapezia.data.sources import Source, is_local, list_files
from trapezia.errors import UserError, is_transient

__all__ = ["Entry", "list_quietly", "lists_media", "parse_content", "read_media_documents"]

MOST_FIELD_CHARACTERS = 1024
PROBED_FILES, PROBED_CHARACTERS, PROBED_ROWS = 64, 1 << 22, 100
# A table's header may stand below titles, where one of these names finds it.
USUAL_COLUMNS = ("label", "caption", "path", "file", "file_name", "filename", "video", "audio", "image")


@dataclass(frozen=True)
class Entry:
    parts: tuple[Part, ...]  # none if the record is blank
    where: str  # the file and the line
    fields: dict[str, Any]  # the record's other values, less any long one


def read_media_documents(
    files: Iterable[SourceFile], text_field: str | None = None, reader: Reader | None = None
) -> Iterator[Entry | BadRecord]:
    """One item for each record. The cause of a bad one begins with its file and line."""
    for file in files:
        for where, row in _rows(file, text_field, reader or Reader()):
            if isinstance(row, Piece):
                row = (
                    row.text
                    if row.is_last and not row.before
                    else BadRecord("it is too long for one document")
                )
            if lacks_header(row):
                if FORMATS.get(get_suffix(file.name)) == "csv":
                    raise UserError(f"{file.name} has no header. Add a first line such as: path,label")
                raise UserError(f"{where} has file names for its keys. Give each a record of path and label.")
            try:
                if isinstance(row, BadRecord):
                    raise UserError(row.cause)
                entry = Entry(parse_record(row, Path(file.name).parent, text_field), where, _fields(row))
            except UserError as error:
                yield BadRecord(f"{where}: {str(error).rstrip('.')}")
            else:
                yield entry


def list_quietly(source: Source) -> list[SourceFile]:
    """Without the warning that a folder's other files, which are its media, are left out."""
    with redirect_stderr(io.StringIO()):
        return list_files(source)


def lists_media(source: Source) -> bool:
    """Whether the first record that names media has no text column, so that the source is not plain text."""
    try:
        with redirect_stderr(io.StringIO()):  # Whatever then reads the source gives its warnings,
            found = next(_media_rows(source), None) if is_local(source) else None
    except Exception as error:  # and reports its faults, if they are in columns that it needs.
        if is_transient(error):
            raise
        return False
    if found is None:
        return False
    folder, where, row = found
    texts = [row[key] for key in match_columns(row, source.text_field or DEFAULT_TEXT_FIELD)]
    if not texts or isinstance(texts[0], list | dict):
        return True
    if texts[0] is None and isinstance(row.get("content"), list):  # Other records gave it that column.
        return True
    with suppress(UserError, OSError):
        parts = parse_record(row, folder, source.text_field)
        if any(not isinstance(part, str) and part.path.is_file() for part in parts):
            console.warn(f"{where} names a media file, and only its text is taken. --with_media takes both.")
    return False


def _media_rows(source: Source) -> Iterator[tuple[Path, str, dict[str, Any]]]:
    """Among the first records of files from all over the source."""
    tables = [file for file in list_files(source) if FORMATS.get(get_suffix(file.name), "text") != "text"]
    probed = tables[:: 1 + len(tables) // PROBED_FILES]
    for file in probed:
        left = PROBED_CHARACTERS // len(probed)
        for where, row in _rows(file, source.text_field, Reader(source.encoding)):
            if names_media(row):
                yield Path(file.name).parent, where, row
            if (left := left - len(where) - len(repr(row))) < 0:
                break


def _rows(file: SourceFile, text_field: str | None, reader: Reader) -> Iterator[tuple[str, Any]]:
    kind, wanted = FORMATS.get(get_suffix(file.name)), None
    if kind == "csv":
        columns = (text_field or DEFAULT_TEXT_FIELD, *USUAL_COLUMNS)
        wanted = next((column for column in columns if _has_column(file, column, reader.encoding)), None)
    elif kind == "json":
        wanted = text_field or "content"  # so that {"data": [records]} is unwrapped
    with file.open() as stream:
        yield from reader.rows(file.name, stream, wanted)


def _has_column(file: SourceFile, column: str, encoding: str | None) -> bool:
    with file.open() as stream:
        rows = Reader(encoding).rows(file.name, stream, column)
        return any(isinstance(row, dict) for _, row in islice(rows, PROBED_ROWS))


def _fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        return {}
    others = {
        key: value for key, value in row.items() if key.strip().casefold() not in ("content", "messages")
    }
    return {
        key: value
        for key, value in others.items()
        if len(json.dumps(value, default=str)) <= MOST_FIELD_CHARACTERS
    }
