"""The media documents that files list, and whether a source lists any."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data.columns import matching_columns
from trapezia.data.containers import FORMATS, suffix_of
from trapezia.data.decoding import Bad
from trapezia.data.media.content import Part, lacks_header, names_media, parse_content, parse_record
from trapezia.data.pieces import Piece
from trapezia.data.reading import DEFAULT_TEXT_FIELD, Reader, SourceFile
from trapezia.data.sources import Source, is_local, list_files
from trapezia.errors import UserError

__all__ = ["Entry", "lists_media", "parse_content", "read_media_documents"]

MOST_FIELD_CHARACTERS = 1024
PROBED_FILES, PROBED_BYTES = 64, 1 << 23
# A table's header may stand below titles, where one of these names finds it.
USUAL_COLUMNS = (
    "label",
    "text",
    "caption",
    "path",
    "file",
    "file_name",
    "filename",
    "video",
    "audio",
    "image",
)


@dataclass(frozen=True)
class Entry:
    parts: tuple[Part, ...]  # none if the record is blank
    where: str  # the file and the line
    fields: dict[str, Any]  # the record's other values, less any long one


def read_media_documents(
    files: Iterable[SourceFile], text_field: str | None = None, reader: Reader | None = None
) -> Iterator[Entry | Bad]:
    """One item for each record. The cause of a bad one begins with its file and line."""
    for file in files:
        for where, row in _rows(file, reader or Reader()):
            if isinstance(row, Piece):
                row = row.text if row.is_last and not row.before else Bad("it is too long for one document")
            if lacks_header(row):
                raise UserError(f"{file.name} has no header. Add a first line such as: path,label")
            try:
                if isinstance(row, Bad):
                    raise UserError(row.cause)
                entry = Entry(parse_record(row, Path(file.name).parent, text_field), where, _fields(row))
            except UserError as error:
                yield Bad(f"{where}: {str(error).rstrip('.')}")
            else:
                yield entry


def lists_media(source: Source) -> bool:
    """Whether one of the first records names media and has no text column, so that it is not plain text."""
    if not is_local(source):
        return False
    try:
        with redirect_stderr(io.StringIO()):  # Whatever then reads the source gives these warnings.
            tables = [
                file for file in list_files(source) if FORMATS.get(suffix_of(file.name), "text") != "text"
            ]
            probed = tables[:: -(-len(tables) // PROBED_FILES) or 1]
            found = [row for file in probed for row in _media_rows(file, source, PROBED_BYTES // len(probed))]
    except (UserError, OSError):
        return False
    if not all(has_text for _, has_text in found):
        return True
    if found:
        console.warn(
            f"{found[0][0]} names a media file, and only its text is taken. --with_media takes both."
        )
    return False


def _media_rows(file: SourceFile, source: Source, size: int) -> Iterator[tuple[str, bool]]:
    """Where the first records that name media are, and whether each has a text column."""
    for where, row in _rows(file, Reader(source.encoding)):
        if names_media(row):
            texts = [row[key] for key in matching_columns(row, source.text_field or DEFAULT_TEXT_FIELD)]
            yield where, bool(texts) and not isinstance(texts[0], list | dict)
        if (size := size - 64 - len(repr(row))) < 0:
            return


def _rows(file: SourceFile, reader: Reader) -> Iterator[tuple[str, Any]]:
    kind = FORMATS.get(suffix_of(file.name))
    wanted = _header_column(file, reader.encoding) if kind == "csv" else "content" if kind == "json" else None
    with file.open() as stream:
        yield from reader.rows(file.name, stream, wanted)


def _header_column(file: SourceFile, encoding: str | None) -> str | None:
    for column in USUAL_COLUMNS:
        with file.open() as stream:
            _, first = next(Reader(encoding, lambda *_: None).rows(file.name, stream, column), (None, None))
        if not isinstance(first, Bad):
            return column
    return None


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
