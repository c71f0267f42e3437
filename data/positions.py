"""How far a run and its ancestors have read each set, so that a branch goes on with text that is new to it.

A set is shuffled in windows of tokens: samples, or stretches of them under a carried state. A branch that
keeps the window's size continues the set's order. One that changes it shuffles anew, and its first epoch
holds only the windows that overlap none that was read before.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trapezia.data.order import permute, shuffle

BLOCK = 1 << 16  # Windows are handled this many at a time, which keeps the arrays in the cache.


@dataclass(frozen=True)
class Reading:
    """The first `drawn` windows of one shuffled order of a set."""

    window: int  # tokens
    key: str
    drawn: int = 0


@dataclass(frozen=True)
class Position:
    """All that was read of one set. The last reading is the one to continue."""

    fingerprint: str
    readings: tuple[Reading, ...]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Position":
        return cls(fields["fingerprint"], tuple(Reading(**each) for each in fields["readings"]))

    def advance(self, windows: int) -> "Position":
        *earlier, last = self.readings
        return replace(self, readings=(*earlier, replace(last, drawn=last.drawn + windows)))


def place_sets(
    fingerprints: Sequence[str], window: int, seed: int, known: Sequence[Position] = ()
) -> tuple[Position, ...]:
    """Return where each set of a mix goes on, and after them the `known` positions of the sets outside it."""
    placed, others = [], list(known)
    for number, fingerprint in enumerate(fingerprints):
        key = f"{seed}/{number}"
        readings: tuple[Reading, ...] = ()
        if found := next((each for each in others if each.fingerprint == fingerprint), None):
            others.remove(found)
            key, readings = f"{found.readings[-1].key}/again", found.readings
        if not readings or readings[-1].window != window:
            readings = (*readings, Reading(window, key))
        placed.append(Position(fingerprint, readings))
    return (*placed, *others)


class WindowOrder:
    """The order of a text's windows after some `earlier` readings with windows of other sizes.

    Draws are numbered as if the windows that those touched had been drawn first. So the first draw to take is
    `first`, and the text repeats from draw `count` on, as in any run.
    """

    def __init__(self, tokens: int, window: int, key: str, earlier: Sequence[Reading] = ()) -> None:
        self.count, self._key = tokens // window, key
        self._unread = _list_unread(tokens, window, earlier) if earlier else None
        read = sum(each.window * each.drawn for each in earlier)
        self.first = 0 if self._unread is None else max(self.count - len(self._unread), read // window)
        # The tokens that were never read, and that the first epoch leaves out all the same.
        self.passed_over = max(self.first * window - read, 0)

    def locate(self, draws: np.ndarray) -> np.ndarray:
        """Return the window that each draw takes."""
        windows = shuffle(draws, self.count, self._key)
        if self._unread is not None and (is_first := draws < self.count).any():
            places = permute(draws[is_first] - self.first, len(self._unread), f"{self._key}/0")
            windows[is_first] = self._unread[places]
        return windows


def _list_unread(tokens: int, window: int, earlier: Sequence[Reading]) -> np.ndarray:
    """List the windows of this size that overlap none that the earlier readings drew."""
    taken: list[tuple[int, np.ndarray]] = []
    for reading in earlier:
        free = _list_untouched(tokens, reading.window, taken)
        if reading.drawn > len(free):  # The text has begun to repeat.
            return free[:0]
        is_drawn = np.zeros(tokens // reading.window, bool)
        for draws in _split_range(reading.drawn, BLOCK):
            is_drawn[free[permute(draws, len(free), f"{reading.key}/0")]] = True
        taken.append((reading.window, is_drawn))
    return _list_untouched(tokens, window, taken)


def _list_untouched(tokens: int, window: int, taken: Sequence[tuple[int, np.ndarray]]) -> np.ndarray:
    """`taken` holds, for each earlier size of window, which of those windows were drawn."""
    count, found = tokens // window, []
    for windows in _split_range(count, BLOCK):
        is_free = np.ones(len(windows), bool)
        for size, is_drawn in taken:
            starts = np.minimum(windows * window // size, len(is_drawn))
            ends = np.minimum(-(-(windows + 1) * window // size), len(is_drawn))
            totals = np.concatenate([[0], is_drawn[starts[0] : ends[-1]].cumsum()])
            is_free &= totals[ends - starts[0]] == totals[starts - starts[0]]
        found.append(windows[is_free].astype(np.min_scalar_type(count)))
    return np.concatenate(found)


def _split_range(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))
