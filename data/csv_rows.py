"""Rows of CSV files, with their line numbers, whatever the separator and whatever stands above the header."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from trapezia.data.columns import find_column, match_columns
from trapezia.data.decoding import MAX_RECORD_CHARACTERS, BadRecord, UnreadableFile, split_lines

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # In a file of one column, a comma is text.
HEADER_WITHIN_LINES = 30


def csv_rows(blocks: Iterator[str], wanted: str | None) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = map(_within_limit, split_lines(blocks))
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if (found := _find_header(top, wanted)) is None:
        return
    above, separator = found
    header = _cells(top[above], separator)
    column = header[0] if wanted is None else find_column(header, wanted)
    if isinstance(column, BadRecord):
        yield above + 1, column
        return
    least_cells = header.index(column) + 1  # Spreadsheets drop empty cells from the end of a row.
    # With "id, text" for a header, the space after each separator is layout.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    body = chain(top[above + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    while True:
        number = above + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, BadRecord(f"it is not valid CSV ({error})")
            continue
        if not "".join(cells).strip("\x1a \t"):
            if len(cells) > 1 or cells == [""]:  # an empty row, as against an empty line
                yield number, dict.fromkeys(header, "")
        elif len(cells) < least_cells or "".join(cells[len(header) :]).strip():
            columns = ", ".join(header[:20])
            yield (
                number,
                BadRecord(f"it has {len(cells)} cells, and the header has {len(header)} ({columns})"),
            )
        elif not _repeats(header, cells):
            yield number, dict(zip(header, cells, strict=False))


def _within_limit(line: str | BadRecord) -> str:
    if isinstance(line, BadRecord):
        raise UnreadableFile(line.cause)
    return line


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Joined files have a header each."""
    return len(header) > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator), [])
    return [cell.replace('"', "") if cell.startswith(' "') else cell for cell in cells]


def _find_header(top: list[str], wanted: str | None) -> tuple[int, str] | None:
    """The header's index and the separator. Titles, comments and Excel's `sep=` may come first."""
    filled = [index for index, line in enumerate(top) if line.strip(SEPARATORS + ' "\n')]
    filled = [
        index for index in filled if not top[index].lower().startswith(("sep=", '"sep=', "# "))
    ] or filled
    for index in filled if wanted else []:
        for separator in _likeliest_separators(top[index]):
            if match_columns(_cells(top[index], separator), wanted or ""):
                titles = (top[above] for above in filled if above < index)
                if all(_may_be_title(title, top[index], separator) for title in titles):
                    return index, separator
    return (filled[0], _likeliest_separators(top[filled[0]])[0]) if filled else None


def _may_be_title(line: str, header: str, separator: str) -> bool:
    """Otherwise `line` is the header, and `header` a line of some document that looks like one."""
    if (width := _width(header, separator)) > 1:
        return _width(line, separator) < width
    return _width(line, _likeliest_separators(line)[0]) < 2


def _likeliest_separators(line: str) -> list[str]:
    return sorted(NO_SEPARATOR + SEPARATORS, key=lambda separator: -len(_cells(line, separator)))


def _width(line: str, separator: str) -> int:
    return sum(bool(cell.strip()) for cell in _cells(line, separator))
