"""Read lists of media: JSON or CSV files whose records each describe a document of text and media.

A record is a `content` list of parts, a chat of `messages`, or a row with a file beside its label. Keys are
compared by their letters alone, so `File Name` is `file_name`. docs/reference/media.md lists the spellings.
"""

import io
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data.archives import FORMATS, get_suffix
from trapezia.data.formats import NOT_UNICODE, BadRecord, find_column, find_invalid, match_columns
from trapezia.data.media.parts import (
    MEDIA_TYPES,
    SUFFIXES,
    MediaPart,
    MediaType,
    guess_media_type,
    resolve_media_path,
)
from trapezia.data.readers import DEFAULT_TEXT_FIELD, Piece, Reader
from trapezia.data.sources import Source, SourceFile, is_local, list_files
from trapezia.errors import UserError, is_transient

PATH_KEY = re.compile(r"(image|audio|video|clip|media|)s?(file)?(path|name|url)?")
FILE_KEYS = (*MEDIA_TYPES, "path", "file", "filename")  # These name a file whatever its extension.
LABEL_KEYS = ("text", "content", "caption", "label", "transcript", "transcription", "sentence", "class")
TIME_KEY = re.compile(
    r"(?:video|audio|time|)(start|end|stop|duration|offset)(?:time(?:stamp)?|seconds?|sec|s)?"
)
FRAME_KEY = re.compile(r"(start|end|stop)frame|frame(start|end|stop)")
TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?)")  # 4.5, 4,5 or 1:02:03.5
# One of these names finds a table's header below its titles.
HEADER_COLUMNS = ("label", "caption", "path", "file", "file_name", "filename", "video", "audio", "image")
EXAMPLE = '{"type": "video", "path": "clip.mp4"}'

MAX_FIELD_CHARACTERS = 1024
PROBED_FILES, PROBED_CHARACTERS, PROBED_ROWS = 64, 1 << 22, 100

Part = str | MediaPart
Values = Mapping[str, Any]  # a record whose keys have been normalised


@dataclass(frozen=True)
class Entry:
    """The document that one record of a list describes."""

    parts: tuple[Part, ...]  # none if the record is blank
    where: str  # the file and the line
    fields: dict[str, Any]  # the record's other values, except long ones


def read_media_documents(
    files: Iterable[SourceFile], text_field: str | None = None, reader: Reader | None = None
) -> Iterator[Entry | BadRecord]:
    """Yield one item for each record. The cause of a bad one begins with its file and line."""
    for file in files:
        for where, row in _read_rows(file, text_field, reader or Reader()):
            if isinstance(row, Piece):
                is_whole = row.is_last and not row.before
                row = row.text if is_whole else BadRecord("it is too long for one document")
            if isinstance(row, BadRecord):
                yield BadRecord(f"{where}: {row.cause}")
                continue
            if isinstance(row, dict) and any(map(_has_media_suffix, row)):  # A first row became the header.
                if FORMATS.get(get_suffix(file.name)) == "csv":
                    raise UserError(f"{file.name} has no header.", "Add a first line such as: path,label")
                raise UserError(
                    f"{where} has file names for its keys.", "Give each a record of path and label."
                )
            try:
                parts = parse_record(row, Path(file.name).parent, text_field)
            except UserError as error:
                yield BadRecord(f"{where}: {str(error).rstrip('.')}")
            else:
                yield Entry(parts, where, _collect_fields(row))


def lists_media(source: Source) -> bool:
    """Whether a source is a list of media: the first record that names a media file has no text column."""
    try:
        # Whatever then reads the source gives its warnings, and reports the faults that matter to it.
        with redirect_stderr(io.StringIO()):
            found = _find_media_record(source) if is_local(source) else None
    except Exception as error:
        if is_transient(error):
            raise
        return False
    if found is None:
        return False
    folder, where, record = found
    texts = [record[key] for key in match_columns(record, source.text_field or DEFAULT_TEXT_FIELD)]
    if not texts or isinstance(texts[0], list | dict):
        return True
    if texts[0] is None and isinstance(record.get("content"), list):  # Other records gave it that column.
        return True
    with suppress(UserError, OSError):
        parts = parse_record(record, folder, source.text_field)
        if any(isinstance(part, MediaPart) and part.path.is_file() for part in parts):
            console.warn(f"{where} names a media file, and only its text is taken. --with_media takes both.")
    return False


def _find_media_record(source: Source) -> tuple[Path, str, dict[str, Any]] | None:
    """Search the first records of files from all over a source. Return one's folder, place and values."""
    tables = [file for file in list_files(source) if FORMATS.get(get_suffix(file.name), "text") != "text"]
    probed = tables[:: 1 + len(tables) // PROBED_FILES]
    for file in probed:
        left = PROBED_CHARACTERS // len(probed)
        for where, row in _read_rows(file, source.text_field, Reader(source.encoding)):
            if _names_media(row):
                return Path(file.name).parent, where, row
            if (left := left - len(where) - len(repr(row))) < 0:
                break
    return None


def _names_media(record: Any) -> bool:
    """Whether a record looks like a media document, well formed or not."""
    if not isinstance(record, dict):
        return False
    values = _normalise_keys(record)
    if isinstance(messages := values.get("messages"), list) and any(map(_names_media, messages)):
        return True
    if isinstance(content := values.get("content"), list) and any(
        isinstance(part, dict) and _normalise_keys(part).keys() & {"type", *MEDIA_TYPES} for part in content
    ):
        return True
    return any(map(_has_media_suffix, [*values.values(), *record]))


def _read_rows(file: SourceFile, text_field: str | None, reader: Reader) -> Iterator[tuple[str, Any]]:
    kind, wanted = FORMATS.get(get_suffix(file.name)), None
    if kind == "csv":
        columns = (text_field or DEFAULT_TEXT_FIELD, *HEADER_COLUMNS)
        wanted = next((column for column in columns if _has_column(file, column, reader)), None)
    elif kind == "json":
        wanted = text_field or "content"  # With a wanted key, {"data": [records]} is unwrapped.
    with file.open() as stream:
        yield from reader.rows(file.name, stream, wanted)


def _has_column(file: SourceFile, column: str, reader: Reader) -> bool:
    with file.open() as stream:
        rows = islice(reader.rows(file.name, stream, column), PROBED_ROWS)
        return any(isinstance(row, dict) for _, row in rows)


def _collect_fields(row: Any) -> dict[str, Any]:
    """Return the short values that a record has beside its content, to be stored with its document."""
    return {
        key: value
        for key, value in (row.items() if isinstance(row, dict) else ())
        if key.strip().casefold() not in ("content", "messages")
        and len(json.dumps(value, default=str)) <= MAX_FIELD_CHARACTERS
    }


# One record. The errors read on from the record's place, which the caller puts before them.


def parse_record(record: Any, folder: Path, text_field: str | None = None) -> tuple[Part, ...]:
    """Return a record's parts, or none if it is blank. Media paths count from `folder`."""
    if not isinstance(record, dict):
        if not isinstance(record, str | None):
            raise UserError(f"it is of type {type(record).__name__}, not an object.")
        return parse_content(record or "", folder)
    values, text_key = _normalise_keys(record), "content"
    if isinstance(content := values.get(_normalise(text_field or "content")), list | dict):
        parts = parse_content(content, folder)
    elif isinstance(messages := values.get("messages"), list):
        parts = _parse_chat(messages, folder)
    elif _is_blank(record):
        return ()
    else:
        text_key, label = _find_label(record, text_field)
        if _is_blank(label):
            return ()
        parts = (_parse_text(label),)
    if any(isinstance(part, MediaPart) for part in parts):
        return _append_label(parts, values, text_field)
    # So far there is only text. Any files are in columns of their own, and come before it.
    others = {key: value for key, value in values.items() if key != text_key}
    media = [
        _parse_media(kind, name, others, folder)
        for kind, key in _find_file_keys(others).items()
        for name in _as_list(others[key])
    ]
    if not media and text_key not in ("text", "content", _normalise(text_field or "text")):
        raise UserError(f"it has a label and names no media file (its fields: {_describe_keys(record)}).")
    return (*media, *parts)


def parse_content(content: Any, folder: Path) -> tuple[Part, ...]:
    """Parse a `content` list, or one part alone. Neighbouring texts become one."""
    return _merge_texts([_parse_part(part, folder) for part in _as_list(content)])


def _parse_chat(messages: list[Any], folder: Path) -> tuple[Part, ...]:
    """Join the messages' contents with newlines, and leave out their roles."""
    if not all(isinstance(message, dict) and "content" in message for message in messages):
        raise UserError("each of its messages must be an object with a `content`.")
    turns = [parse_content(message["content"], folder) for message in messages]
    return _merge_texts([part for turn in turns for part in (*turn, "\n")][:-1])


def _parse_part(part: Any, folder: Path) -> Part:
    if isinstance(part, str):
        return _parse_text(part)
    if not isinstance(part, dict):
        raise UserError(f"a part of its content is {repr(part)[:60]}, and should be text or like {EXAMPLE}.")
    values = {key: value for key, value in _normalise_keys(part).items() if value is not None}
    # Chat interfaces write `input_text` and `image_url`.
    kind = _normalise(str(values.get("type", ""))).removeprefix("input").removesuffix("url")
    if kind == "text" or (not kind and "text" in values):
        if "text" not in values:
            raise UserError(f"a text part has no `text` (its fields: {_describe_keys(part)}).")
        return _parse_text(values["text"])
    if kind and kind not in MEDIA_TYPES:
        raise UserError(
            f"a part's type is {repr(values['type'])[:60]}, and must be text, image, audio or video."
        )
    for key, value in values.items():
        if (match := PATH_KEY.fullmatch(key)) and key != "name":
            return _parse_media(kind or match[1], value, values, folder)
    raise UserError(
        f"a part names no file (its fields: {_describe_keys(part)}).", f"Write it like {EXAMPLE}."
    )


def _parse_text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"its text is of type {type(value).__name__}, and must be a string.")
    if find_invalid(str(value)) is not None:
        raise UserError(f"{NOT_UNICODE.cause}.")
    return str(value)


def _parse_media(stated_type: str, name: Any, values: Values, folder: Path) -> MediaPart:
    """Make a part of the file `name`, with the span in `values`. With no stated type, its extension tells."""
    if isinstance(name, dict):  # `datasets` writes {"path": ...}, and chat interfaces {"url": ...}.
        name = name.get("path") or name.get("url")
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"a media path is {repr(name)[:60]}, and must be the name of one file.")
    path = _locate_file(_parse_text(name), folder)
    kind: MediaType = next((kind for kind in MEDIA_TYPES if kind == stated_type), guess_media_type(path))
    return MediaPart(kind, path, *_parse_span(values))


def _locate_file(name: str, folder: Path) -> Path:
    """Find a listed file. Windows writes backslashes, and macOS may store a letter and its accent apart."""
    tidy = name.strip().replace("\\", "/")
    spellings = dict.fromkeys([name, tidy, *(unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))])
    if len(spellings) > 1:
        for path in (resolve_media_path(spelling, folder) for spelling in spellings):
            if os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
                return path
    return resolve_media_path(tidy, folder)


def _parse_span(values: Values) -> tuple[Any, Any]:
    """Return the start and the end, each None if not given. `MediaPart` refuses what is not in seconds."""
    times: dict[str, Any] = {}
    for key, value in values.items():
        if (match := TIME_KEY.fullmatch(key)) and not _is_blank(value):
            times.setdefault(match[1], _parse_seconds(value))
    start, end = times.get("start"), times.get("end", times.get("stop"))
    # A duration alone is the whole file's, and an offset alone may be the end that goes with an onset.
    if end is None and "duration" in times and (start := times.get("start", times.get("offset"))) is not None:
        end = times["duration"]
        if isinstance(start, int | float) and isinstance(end, int | float):
            end += start
    by_frames = any(FRAME_KEY.fullmatch(key) and not _is_blank(value) for key, value in values.items())
    if by_frames and start is None and end is None:  # The whole clip would stand in for the span.
        raise UserError("its span is given in frame numbers.", "Give `start` and `end` in seconds.")
    return start, end


def _parse_seconds(value: Any) -> Any:
    """Read a time that is written as text. Anything else is returned unchanged."""
    if isinstance(value, str) and (match := TIME.fullmatch(value.strip())):
        return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))
    return value


def _find_label(record: Mapping[str, Any], text_field: str | None) -> tuple[str, Any]:
    """Return the normalised key that holds a row's text, and its value."""
    if text_field is not None:
        if isinstance(column := find_column(record, text_field), BadRecord):
            raise UserError(f"{column.cause}.")
        return _normalise(column), record[column]
    values = _normalise_keys(record)
    if known := [key for key in LABEL_KEYS if key in values]:
        # A null is a column that only other records have. A blank is this record's label.
        key = next((key for key in known if values[key] is not None), known[0])
        return key, values[key]
    others = [
        (key, value)
        for key, value in values.items()
        if not (_has_media_suffix(value) or PATH_KEY.fullmatch(key) or TIME_KEY.fullmatch(key))
    ]
    if len(others) != 1:
        raise UserError(
            f"it has no label (its fields: {_describe_keys(record)}).",
            "Add one, or name it with --with_media --text_field NAME.",
        )
    return others[0]


def _append_label(parts: tuple[Part, ...], values: Values, text_field: str | None) -> tuple[Part, ...]:
    """Follow a content of media alone with the record's label, if it has one."""
    if any(isinstance(part, str) for part in parts):
        return parts
    labels = (values.get(key) for key in ([_normalise(text_field)] if text_field else LABEL_KEYS))
    label = next((label for label in labels if isinstance(label, str | int | float)), None)
    return parts if _is_blank(label) else (*parts, _parse_text(label))


def _find_file_keys(values: Values) -> dict[str, str]:
    """Return the keys that hold a row's files, by the type that each is named after ("" if none).

    Columns named after different types, such as `video` and `audio`, all count. Of any others the likeliest
    is taken, since the rest may hold an id, the address that the file came from, or a name with no folder.
    """
    keys = [
        key
        for key, value in values.items()
        if _has_media_suffix(value) or (key in FILE_KEYS and not _is_blank(value))
    ]
    kinds = {key: match[1] for key in keys if (match := PATH_KEY.fullmatch(key))} or dict.fromkeys(keys, "")

    def rank(key: str) -> tuple[bool, ...]:
        return not _has_media_suffix(values[key]), "://" in str(values[key]), key.endswith("name")

    chosen: dict[str, str] = {}
    for key in sorted(kinds, key=rank):
        if not chosen or ({*chosen, kinds[key]} <= set(MEDIA_TYPES) and _has_media_suffix(values[key])):
            chosen.setdefault(kinds[key], key)
    return chosen


def _merge_texts(parts: list[Part]) -> tuple[Part, ...]:
    merged: list[Part] = []
    for part in parts:
        if isinstance(part, str) and merged and isinstance(merged[-1], str):
            merged[-1] += part
        elif part != "":
            merged.append(part)
    return () if all(map(_is_blank, merged)) else tuple(merged)


def _normalise(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _normalise_keys(record: Mapping[str, Any]) -> Values:
    """Reduce each key to its letters. A key with none gets a name that matches no known one."""
    return {_normalise(key) or f"#{key}": value for key, value in record.items()}


def _describe_keys(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:20]) or "none"


def _has_media_suffix(value: Any) -> bool:
    """Whether a value names a media file, by its extension. The first of a list speaks for the rest."""
    first = next(iter(_as_list(value)), None)
    name = first.get("path") if isinstance(first, dict) else first
    return isinstance(name, str) and len(name) < 4096 and name.strip().lower().endswith(SUFFIXES)


def _is_blank(value: Any) -> bool:
    """Whether a value is null, white space or NaN, as pandas writes a null, or is an object of such."""
    if isinstance(value, dict):
        return bool(value) and all(map(_is_blank, value.values()))
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
