"""The parts of one record: a `content` list, chat messages, or a media path beside its label."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trapezia.data.columns import find_column
from trapezia.data.decoding import Bad, first_invalid
from trapezia.data.media.parts import (
    AUDIO_SUFFIXES,
    IMAGE_SUFFIXES,
    MEDIA_TYPES,
    MediaPart,
    MediaType,
    local_path,
    type_of,
)
from trapezia.data.reading import NOT_UNICODE
from trapezia.errors import UserError

Part = str | MediaPart

VIDEO_SUFFIXES = ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .webm .wmv"
SUFFIXES = tuple(f"{IMAGE_SUFFIXES} {AUDIO_SUFFIXES} {VIDEO_SUFFIXES}".split())
# Keys are compared by their letters alone, so that `File Name` is `file_name`.
PATH_KEY = re.compile(r"(image|audio|video|clip|media|)s?(file)?(path|name|url)?")
SURE_KEYS = (*MEDIA_TYPES, "path", "file", "filename")  # These name a file whatever its extension.
LABEL_KEYS = ("text", "content", "caption", "label", "transcript", "transcription", "sentence", "class")
SPAN_KEYS = {
    edge: re.compile(rf"(video|audio|time|){edge}(time|seconds?|sec|s)?") for edge in ("start", "end")
}
EXAMPLE = '{"type": "video", "path": "clip.mp4"}'


def parse_record(record: Any, folder: Path, text_field: str | None = None) -> tuple[Part, ...]:
    """Empty if the record is blank."""
    if not isinstance(record, dict):
        if not isinstance(record, str | None):
            raise UserError(f"it is of type {type(record).__name__}, not an object.")
        return parse_content(record or "", folder)
    values = _by_letters(record)
    content, key = values.get(_letters(text_field or "content")), "content"
    if isinstance(content, list | dict):
        parts = parse_content(content, folder)
    elif isinstance(messages := values.get("messages"), list):
        parts = _conversation(messages, folder)
    elif _is_blank(record):
        return ()
    else:
        key, label = _label(record, text_field)
        if _is_blank(label):
            return ()
        parts = (_text(label),)
    if any(isinstance(part, MediaPart) for part in parts):
        return parts
    media = _media_in_columns({name: value for name, value in values.items() if name != key}, folder)
    if not media and key not in ("text", "content", _letters(text_field or "text")):
        raise UserError(f"it has a label and names no media file (its fields: {_listed(record)}).")
    return (*media, *parts)


def parse_content(content: Any, folder: Path) -> tuple[Part, ...]:
    """A list of parts, with media paths counted from `folder`. Neighbouring texts become one."""
    return _joined([_part(part, folder) for part in _each(content)])


def names_media(record: Any) -> bool:
    """Whether a record looks like a media document, well formed or not."""
    if not isinstance(record, dict):
        return False
    values = _by_letters(record)
    if isinstance(messages := values.get("messages"), list) and any(map(names_media, messages)):
        return True
    content = values.get("content")
    if isinstance(content, list) and any(
        isinstance(part, dict) and _by_letters(part).keys() & {"type", *MEDIA_TYPES} for part in content
    ):
        return True
    return any(map(_is_media, [*values.values(), *record]))


def lacks_header(record: Any) -> bool:
    """In a table with no header, the first row's cells were taken for the columns' names."""
    return isinstance(record, dict) and any(map(_is_media, record))


def _part(part: Any, folder: Path) -> Part:
    if isinstance(part, str):
        return _text(part)
    if not isinstance(part, dict):
        raise UserError(f"a part of its content is {repr(part)[:60]}, and should be text or like {EXAMPLE}.")
    values = {key: value for key, value in _by_letters(part).items() if value is not None}
    stated = _letters(str(values.get("type", ""))).removeprefix("input").removesuffix("url")
    if stated == "text" or (not stated and "text" in values):
        if "text" not in values:
            raise UserError(f"a text part has no `text` (its fields: {_listed(part)}).")
        return _text(values["text"])
    if stated and stated not in MEDIA_TYPES:
        raise UserError(
            f"a part's type is {repr(values['type'])[:60]}, and must be text, image, audio or video."
        )
    for key, value in values.items():
        if (match := PATH_KEY.fullmatch(key)) and key != "name":
            return _media_part(stated or match[1], value, values, folder)
    raise UserError(f"a part names no file (its fields: {_listed(part)}). Write it like {EXAMPLE}.")


def _conversation(messages: list[Any], folder: Path) -> tuple[Part, ...]:
    """The contents, a line each, without the roles."""
    if not all(isinstance(message, dict) and "content" in message for message in messages):
        raise UserError("each of its messages must be an object with a `content`.")
    turns = [parse_content(message["content"], folder) for message in messages]
    return _joined([part for turn in turns for part in (*turn, "\n")][:-1])


def _media_in_columns(values: Mapping[str, Any], folder: Path) -> list[MediaPart]:
    """Those of one column for each kind that a column is named after, or else those of the likeliest."""
    keys = [
        key for key in values if _is_media(values[key]) or (key in SURE_KEYS and not _is_blank(values[key]))
    ]
    kinds = {key: match[1] for key in keys if (match := PATH_KEY.fullmatch(key))} or dict.fromkeys(keys, "")

    def doubts(key: str) -> tuple[bool, ...]:
        """It may hold an id, the address that the file came from, or a name with no folder."""
        return not _is_media(values[key]), "://" in str(values[key]), key.endswith("name")

    chosen: dict[str, str] = {}
    for key in sorted(kinds, key=doubts):
        if not chosen or ({*chosen, kinds[key]} <= set(MEDIA_TYPES) and _is_media(values[key])):
            chosen.setdefault(kinds[key], key)
    return [
        _media_part(kind, name, values, folder) for kind, key in chosen.items() for name in _each(values[key])
    ]


def _media_part(stated: str, name: Any, values: Mapping[str, Any], folder: Path) -> MediaPart:
    if isinstance(name, dict):  # as `datasets` writes its media columns, and chat interfaces their addresses
        name = name.get("path") or name.get("url")
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"a media path is {repr(name)[:60]}, and must be the name of one file.")
    path = local_path(_text(name), folder)
    if (tidied := name.strip().replace("\\", "/")) != name and not os.path.exists(path):  # noqa: PTH110
        path = local_path(tidied, folder)
    kind: MediaType = next((kind for kind in MEDIA_TYPES if kind == stated), type_of(path))
    span = [
        next((_seconds(value) for key, value in values.items() if pattern.fullmatch(key)), None)
        for pattern in SPAN_KEYS.values()
    ]
    return MediaPart(kind, path, *span)


def _label(record: Mapping[str, Any], text_field: str | None) -> tuple[str, Any]:
    """The letters of the column that holds the text, and its value."""
    values = _by_letters(record)
    if text_field is None:
        others = [key for key, value in values.items() if not (_is_media(value) or PATH_KEY.fullmatch(key))]
        others = [key for key in others if not any(pattern.fullmatch(key) for pattern in SPAN_KEYS.values())]
        known = [key for key in LABEL_KEYS if key in values]
        if keys := [key for key in known if not _is_blank(values[key])] or known:
            return keys[0], values[keys[0]]
        if len(others) == 1:
            return others[0], values[others[0]]
    column = find_column(record, text_field or "label")
    if isinstance(column, Bad):
        raise UserError(f"{column.cause}.")
    return _letters(column), record[column]


def _seconds(value: Any) -> Any:
    """A table's cells are text, with a decimal comma in some countries. `MediaPart` refuses anything else."""
    if _is_blank(value):
        return None
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?)", value.strip()):
        return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"its text is of type {type(value).__name__}, and must be a string.")
    if first_invalid(str(value)) is not None:
        raise UserError(f"{NOT_UNICODE.cause}.")
    return str(value)


def _joined(parts: list[Part]) -> tuple[Part, ...]:
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return () if all(map(_is_blank, joined)) else tuple(joined)


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_media(value: Any) -> bool:
    """By its extension. The first of a list speaks for the rest."""
    first = next(iter(_each(value)), None)
    name = first.get("path") if isinstance(first, dict) else first
    return isinstance(name, str) and len(name) < 4096 and name.strip().lower().endswith(SUFFIXES)


def _is_blank(value: Any) -> bool:
    """pandas writes a null as NaN."""
    if isinstance(value, dict):
        return bool(value) and all(map(_is_blank, value.values()))
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def _by_letters(record: Mapping[str, Any]) -> dict[str, Any]:
    return {_letters(key) or f"#{key}": value for key, value in record.items()}


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _listed(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:20]) or "none"
