"""The parts of one record: a `content` list, chat messages, or a media path beside its label."""

import os
import unicodedata
from pathlib import Path
from typing import Any

from trapezia.data.decoding import find_invalid
from trapezia.data.media.parts import MEDIA_TYPES, MediaPart, MediaType, guess_media_type, resolve_media_path
from trapezia.data.media.record_keys import (
    LABEL_KEYS,
    PATH_KEY,
    Values,
    by_letters,
    each,
    file_keys,
    is_blank,
    is_media,
    label_of,
    letters,
    listed,
    span_of,
)
from trapezia.data.reading import NOT_UNICODE
from trapezia.errors import UserError

Part = str | MediaPart

EXAMPLE = '{"type": "video", "path": "clip.mp4"}'


def parse_record(record: Any, folder: Path, text_field: str | None = None) -> tuple[Part, ...]:
    """Empty if the record is blank."""
    if not isinstance(record, dict):
        if not isinstance(record, str | None):
            raise UserError(f"it is of type {type(record).__name__}, not an object.")
        return parse_content(record or "", folder)
    values = by_letters(record)
    content, key = values.get(letters(text_field or "content")), "content"
    if isinstance(content, list | dict):
        parts = parse_content(content, folder)
    elif isinstance(messages := values.get("messages"), list):
        parts = _conversation(messages, folder)
    elif is_blank(record):
        return ()
    else:
        key, label = label_of(record, text_field)
        if is_blank(label):
            return ()
        parts = (_text(label),)
    if any(isinstance(part, MediaPart) for part in parts):
        return _with_label(parts, values, text_field)
    others = {name: value for name, value in values.items() if name != key}
    media = [
        _media_part(kind, name, others, folder)
        for kind, column in file_keys(others).items()
        for name in each(others[column])
    ]
    if not media and key not in ("text", "content", letters(text_field or "text")):
        raise UserError(f"it has a label and names no media file (its fields: {listed(record)}).")
    return (*media, *parts)


def parse_content(content: Any, folder: Path) -> tuple[Part, ...]:
    """A list of parts, with media paths counted from `folder`. Neighbouring texts become one."""
    return _joined([_part(part, folder) for part in each(content)])


def names_media(record: Any) -> bool:
    """Whether a record looks like a media document, well formed or not."""
    if not isinstance(record, dict):
        return False
    values = by_letters(record)
    if isinstance(messages := values.get("messages"), list) and any(map(names_media, messages)):
        return True
    content = values.get("content")
    if isinstance(content, list) and any(
        isinstance(part, dict) and by_letters(part).keys() & {"type", *MEDIA_TYPES} for part in content
    ):
        return True
    return any(map(is_media, [*values.values(), *record]))


def lacks_header(record: Any) -> bool:
    """Its keys are file names, as when the first row of a table with no header is taken for one."""
    return isinstance(record, dict) and any(map(is_media, record))


def _with_label(parts: tuple[Part, ...], values: Values, text_field: str | None) -> tuple[Part, ...]:
    """Content of media alone has its text beside it, if anywhere."""
    if any(isinstance(part, str) for part in parts):
        return parts
    labels = (values.get(key) for key in ([letters(text_field)] if text_field else LABEL_KEYS))
    label = next((label for label in labels if isinstance(label, str | int | float)), None)
    return parts if is_blank(label) else (*parts, _text(label))


def _part(part: Any, folder: Path) -> Part:
    if isinstance(part, str):
        return _text(part)
    if not isinstance(part, dict):
        raise UserError(f"a part of its content is {repr(part)[:60]}, and should be text or like {EXAMPLE}.")
    values = {key: value for key, value in by_letters(part).items() if value is not None}
    stated = letters(str(values.get("type", ""))).removeprefix("input").removesuffix("url")
    if stated == "text" or (not stated and "text" in values):
        if "text" not in values:
            raise UserError(f"a text part has no `text` (its fields: {listed(part)}).")
        return _text(values["text"])
    if stated and stated not in MEDIA_TYPES:
        raise UserError(
            f"a part's type is {repr(values['type'])[:60]}, and must be text, image, audio or video."
        )
    for key, value in values.items():
        if (match := PATH_KEY.fullmatch(key)) and key != "name":
            return _media_part(stated or match[1], value, values, folder)
    raise UserError(f"a part names no file (its fields: {listed(part)}). Write it like {EXAMPLE}.")


def _conversation(messages: list[Any], folder: Path) -> tuple[Part, ...]:
    """The contents, a line each, without the roles."""
    if not all(isinstance(message, dict) and "content" in message for message in messages):
        raise UserError("each of its messages must be an object with a `content`.")
    turns = [parse_content(message["content"], folder) for message in messages]
    return _joined([part for turn in turns for part in (*turn, "\n")][:-1])


def _media_part(stated: str, name: Any, values: Values, folder: Path) -> MediaPart:
    if isinstance(name, dict):  # as `datasets` writes its media columns, and chat interfaces their addresses
        name = name.get("path") or name.get("url")
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"a media path is {repr(name)[:60]}, and must be the name of one file.")
    path = _located(_text(name), folder)
    kind: MediaType = next((kind for kind in MEDIA_TYPES if kind == stated), guess_media_type(path))
    return MediaPart(kind, path, *span_of(values))


def _located(name: str, folder: Path) -> Path:
    """A list from Windows has backslashes, and macOS may store a letter and its accent apart."""
    tidied = name.strip().replace("\\", "/")
    spellings = dict.fromkeys(
        [name, tidied, *(unicodedata.normalize(form, tidied) for form in ("NFC", "NFD"))]
    )
    if len(spellings) > 1:
        for path in (resolve_media_path(spelling, folder) for spelling in spellings):
            if os.path.exists(path):  # noqa: PTH110
                return path
    return resolve_media_path(tidied, folder)


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"its text is of type {type(value).__name__}, and must be a string.")
    if find_invalid(str(value)) is not None:
        raise UserError(f"{NOT_UNICODE.cause}.")
    return str(value)


def _joined(parts: list[Part]) -> tuple[Part, ...]:
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return () if all(map(is_blank, joined)) else tuple(joined)
