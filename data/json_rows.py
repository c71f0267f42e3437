"""Rows of JSON lines and of JSON arrays, with their line numbers, one at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from trapezia.data.columns import match_columns
from trapezia.data.decoding import MAX_RECORD_CHARACTERS, TOO_LONG, BadRecord, split_lines

DECODER = json.JSONDecoder(strict=False)  # allows a raw tab in a string
PADDING = " \t\n\ufeff\x1a"  # Joined files keep their byte-order marks, and DOS ends one with Ctrl-Z.
BETWEEN_VALUES = re.compile(f"[{PADDING},]*")
MOST_DEPTH = 100
TOO_DEEP = BadRecord(f"it is nested beyond the limit of {MOST_DEPTH} levels")


def json_rows(blocks: Iterator[str], named_as_lines: bool, wanted: str | None) -> Iterator[tuple[int, Any]]:
    """Each layout is often saved under the other's extension, so the first line has a say."""
    start = next(blocks, "")
    first, _, rest = start.strip(PADDING).partition("\n")
    if named_as_lines:
        is_lines = not first.startswith("[") and first.strip() != "{"
    else:
        is_lines = bool(rest) and isinstance(_parse_line(first), dict)
    return _lines(chain([start], blocks)) if is_lines else _values(chain([start], blocks), wanted)


def _lines(blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(split_lines(blocks), 1):
        if isinstance(line, BadRecord):
            yield number, line
        elif line := line.strip(PADDING):
            yield number, _parse_line(line)


def _parse_line(line: str) -> Any:
    try:
        return _within_depth(DECODER.decode(line.removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return _not_json(error)


def _within_depth(value: Any) -> Any:
    """Python's own limit depends on its version and its stack, and later steps recurse too."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return value
    return TOO_DEEP


def _not_json(error: Exception) -> BadRecord:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    cause = (
        error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "a number is too long"
    )
    return BadRecord(f"it is not valid JSON ({cause.removesuffix(' starting')})")


def _values(blocks: Iterator[str], wanted: str | None) -> Iterator[tuple[int, Any]]:
    """The elements of top-level arrays, and any other top-level values. Nothing is read past a fault."""
    window, in_array = _Window(blocks), False
    while character := window.next_character():
        if character == ("]" if in_array else "["):
            window.advance(window.position + 1)
            in_array = not in_array
            continue
        line, value = window.next_value()
        for row in [value] if in_array else _unwrapped(value, wanted):
            yield line, row
        if isinstance(value, BadRecord):
            return
    if in_array:
        yield window.line, BadRecord("the file ends before its array does")


def _unwrapped(value: Any, wanted: str | None) -> list[Any]:
    """The rows of {"data": [rows]}."""
    if wanted is None or not isinstance(value, dict) or match_columns(value, wanted):
        return [value]
    tables = [
        rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    ]
    return tables[0] if len(tables) == 1 else [value]


class _Window:
    """The part of a JSON text that is being parsed."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.position, self.line = blocks, "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        """The first character of the next value or bracket; empty at the end."""
        while True:
            gap = BETWEEN_VALUES.match(self.text, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._grow():
                return self.text[self.position : self.position + 1]

    def next_value(self) -> tuple[int, Any]:
        line = self.line
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_be_cut and len(self.text) - self.position > MAX_RECORD_CHARACTERS:
                    return line, TOO_LONG
                if not (may_be_cut and self._grow()):
                    return line + self.text.count("\n", self.position, error.pos), _not_json(error)
            except (ValueError, RecursionError) as error:
                return line, _not_json(error)
            else:
                self.advance(end)
                return line, _within_depth(value)

    def _grow(self) -> bool:
        """Double what is unread, so that a long value is parsed only a few times."""
        parts, added = [self.text[self.position :]], 0
        for block in self.blocks:
            parts.append(block)
            added += len(block)
            if added > min(len(parts[0]), MAX_RECORD_CHARACTERS - len(parts[0])) and added:
                break
        if added:
            self.text, self.position = "".join(parts), 0
        return added > 0
