"""Messages and progress, on standard error and from the first rank only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial

from trapezia.ranks import current_ranks

PLAIN_INTERVAL_SECONDS = 10.0


def log(message: str) -> None:
    if current_ranks().is_first:
        with suppress(OSError):  # a launcher that has gone, or a failing disk, must not cost the next save
            print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    log(f"warning: {message}")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """Counts finished work and describes it, with the time left."""

    def __init__(self, total: int | None, done: int, show: Callable[[int, str], None]) -> None:
        self.total, self.done = total, done
        self._show, self._done_at_start, self._started = show, done, time.monotonic()

    def advance(self, amount: int = 1, note: str = "") -> None:
        self.done += amount
        parts = [f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}", note]
        if self.total is not None and self._done_at_start < self.done < self.total:
            pace = (time.monotonic() - self._started) / (self.done - self._done_at_start)
            parts.append(f"{duration(pace * (self.total - self.done))} left")
        self._show(self.done, "  ".join(part for part in parts if part))


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Progress]:
    """Show a bar on a terminal, and a plain line now and then anywhere else."""
    display = _bar if sys.stderr.isatty() and current_ranks().is_first else _lines
    with display(title, total) as show:
        yield Progress(total, done, show)


@contextmanager
def _lines(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    last_shown = time.monotonic()

    def show(done: int, text: str) -> None:
        nonlocal last_shown
        if done == total or time.monotonic() - last_shown >= PLAIN_INTERVAL_SECONDS:
            last_shown = time.monotonic()
            log(f"{title}: {text}")

    yield show


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    from rich import progress as bars
    from rich.console import Console

    column = partial(bars.TextColumn, markup=False)
    columns = column("{task.description}"), bars.BarColumn(20), column("{task.fields[text]}")
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, text="")
        yield lambda done, text: bar.update(task, completed=done, text=text)
