"""Messages and progress. They go to standard error, and only the first rank writes them."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.ranks import current_ranks

PLAIN_INTERVAL_SECONDS = 10.0
PROGRESS_VARIABLE = "TRAPEZIA_PROGRESS"  # names a file in which a study's step publishes its progress


def log(message: str) -> None:
    """Print a message for the user. Standard output is kept for a command's result."""
    if current_ranks().is_first:
        with suppress(OSError):  # A launcher that has gone, or a failing disk, must not cost the next save.
            print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    log(f"warning: {message}")


def duration(seconds: float) -> str:
    """Format a length of time as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """Counts finished work, and estimates the time that is left."""

    def __init__(self, total: int | None, done: int, show: Callable[["Progress", str], None]) -> None:
        self.total, self.done = total, done
        self._show, self._done_at_start, self._started = show, done, time.monotonic()

    @property
    def seconds_left(self) -> float | None:
        if self.total is None or not self._done_at_start < self.done < self.total:
            return None
        pace = (time.monotonic() - self._started) / (self.done - self._done_at_start)
        return pace * (self.total - self.done)

    def advance(self, amount: int = 1, note: str = "") -> None:
        """Count more finished work. `note` is shown beside the count."""
        self.done += amount
        parts = [f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}", note]
        if (seconds := self.seconds_left) is not None:
            parts.append(f"{duration(seconds)} left")
        self._show(self, "  ".join(part for part in parts if part))


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Progress]:
    """Show a bar on a terminal, and a plain line now and then anywhere else."""
    display = _show_bar if sys.stderr.isatty() and current_ranks().is_first else _show_lines
    with display(title, total) as show:
        yield Progress(total, done, show)


def read_published_progress(path: Path) -> dict[str, Any]:
    """Read the `done`, `total` and `seconds_left` that a step has published, or nothing if there are none."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


@contextmanager
def _show_lines(title: str, total: int | None) -> Iterator[Callable[[Progress, str], None]]:
    last_shown = time.monotonic()
    published = os.environ.get(PROGRESS_VARIABLE) if total and current_ranks().is_first else None

    def show(state: Progress, text: str) -> None:
        nonlocal last_shown
        if state.done == total or time.monotonic() - last_shown >= PLAIN_INTERVAL_SECONDS:
            last_shown = time.monotonic()
            log(f"{title}: {text}")
            if published:
                figures = {"done": state.done, "total": total, "seconds_left": state.seconds_left}
                with suppress(OSError):  # It is only shown, so it need be neither atomic nor certain.
                    Path(published).write_text(json.dumps(figures), encoding="utf-8")

    yield show
    if published:  # Work that was stopped leaves the file, to show how far it came.
        with suppress(OSError):
            Path(published).unlink()


@contextmanager
def _show_bar(title: str, total: int | None) -> Iterator[Callable[[Progress, str], None]]:
    from rich import progress as bars
    from rich.console import Console

    column = partial(bars.TextColumn, markup=False)
    columns = column("{task.description}"), bars.BarColumn(20), column("{task.fields[text]}")
    with bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, text="")
        yield lambda state, text: bar.update(task, completed=state.done, text=text)
