"""Finding the column that holds the text."""

from collections.abc import Iterable

from trapezia.data.decoding import BadRecord


def match_columns(columns: Iterable[str], wanted: str) -> list[str]:
    """Those spelt exactly so, or else those that differ only in case and surrounding space."""
    columns = list(columns)
    exact = [column for column in columns if column == wanted]
    return exact or [column for column in columns if column.strip().casefold() == wanted.strip().casefold()]


def find_column(columns: Iterable[str], wanted: str) -> str | BadRecord:
    columns = list(columns)
    matches = match_columns(columns, wanted)
    if len(matches) == 1:
        return matches[0]
    found = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
    count = "more than one" if matches else "no"
    return BadRecord(
        f"it has {count} column {wanted!r} (columns found: {found}; choose one with --text_field)"
    )
