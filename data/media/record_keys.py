"""Which of a record's keys hold its files, its label and its span, however people spell them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from trapezia.data.columns import find_column
from trapezia.data.decoding import BadRecord
from trapezia.data.media.parts import MEDIA_TYPES, SUFFIXES
from trapezia.errors import UserError

# Keys are compared by their letters alone, so that `File Name` is `file_name`.
PATH_KEY = re.compile(r"(image|audio|video|clip|media|)s?(file)?(path|name|url)?")
SURE_KEYS = (*MEDIA_TYPES, "path", "file", "filename")  # These name a file whatever its extension.
LABEL_KEYS = ("text", "content", "caption", "label", "transcript", "transcription", "sentence", "class")
TIME_KEY = re.compile(
    r"(?:video|audio|time|)(start|end|stop|duration|offset)(?:time(?:stamp)?|seconds?|sec|s)?"
)

Values = Mapping[str, Any]  # a record, under the letters of its keys


def by_letters(record: Mapping[str, Any]) -> Values:
    return {letters(key) or f"#{key}": value for key, value in record.items()}


def letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def file_keys(values: Values) -> dict[str, str]:
    """By kind, which may be empty: one key for each kind that a key is named after, or else the likeliest."""
    keys = [
        key for key in values if is_media(values[key]) or (key in SURE_KEYS and not is_blank(values[key]))
    ]
    kinds = {key: match[1] for key in keys if (match := PATH_KEY.fullmatch(key))} or dict.fromkeys(keys, "")

    def doubts(key: str) -> tuple[bool, ...]:
        """It may hold an id, the address that the file came from, or a name with no folder."""
        return not is_media(values[key]), "://" in str(values[key]), key.endswith("name")

    chosen: dict[str, str] = {}
    for key in sorted(kinds, key=doubts):
        if not chosen or ({*chosen, kinds[key]} <= set(MEDIA_TYPES) and is_media(values[key])):
            chosen.setdefault(kinds[key], key)
    return chosen


def label_of(record: Mapping[str, Any], text_field: str | None) -> tuple[str, Any]:
    """The letters of the key that holds the text, and its value."""
    if text_field is not None:
        if isinstance(column := find_column(record, text_field), BadRecord):
            raise UserError(f"{column.cause}.")
        return letters(column), record[column]
    values = by_letters(record)
    if known := [key for key in LABEL_KEYS if key in values]:
        # A null is a column that only other records have. A blank is this record's label.
        key = next((key for key in known if values[key] is not None), known[0])
        return key, values[key]
    others = [
        (key, value)
        for key, value in values.items()
        if not (is_media(value) or PATH_KEY.fullmatch(key) or TIME_KEY.fullmatch(key))
    ]
    if len(others) != 1:
        raise UserError(
            f"it has no label (its fields: {listed(record)}). "
            "Add one, or name it with --with_media --text_field NAME."
        )
    return others[0]


def span_of(values: Values) -> tuple[Any, Any]:
    """The start and the end, or None. `MediaPart` refuses what is not a number of seconds."""
    times: dict[str, Any] = {}
    for key, value in values.items():
        if (match := TIME_KEY.fullmatch(key)) and not is_blank(value):
            times.setdefault(match[1], _seconds(value))
    start, end = times.get("start"), times.get("end", times.get("stop"))
    # A duration alone is the whole file's, and an offset alone may be an onset's end.
    if end is None and "duration" in times and (start := times.get("start", times.get("offset"))) is not None:
        end = times["duration"]
        if isinstance(start, int | float) and isinstance(end, int | float):
            end += start
    return start, end


def is_media(value: Any) -> bool:
    """By its extension. The first of a list speaks for the rest."""
    first = next(iter(each(value)), None)
    name = first.get("path") if isinstance(first, dict) else first
    return isinstance(name, str) and len(name) < 4096 and name.strip().lower().endswith(SUFFIXES)


def is_blank(value: Any) -> bool:
    """pandas writes a null as NaN."""
    if isinstance(value, dict):
        return bool(value) and all(map(is_blank, value.values()))
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def listed(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:20]) or "none"


def _seconds(value: Any) -> Any:
    """A table's cells are text, with a decimal comma in some countries."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?)", value.strip()):
        return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3].replace(",", "."))
    return value
