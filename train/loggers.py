"""Where a run's figures go: one record a step to metrics.jsonl, and curves to each of `LOGGERS`.

metrics.jsonl is the record that reports and resumed runs read. To plot somewhere else as well, write a class
with the two methods of `Logger`, and add it to `LOGGERS`.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from trapezia.files import write_text
from trapezia.runs import RunFolder

Record = dict[str, Any]

# The name of the curve for each field of a record. A field validation_x is plotted as validation/x.
TAGS = {
    **{name: f"train/{name}" for name in ("loss", "lr", "grad_norm", "skipped")},
    **{name: f"speed/{name}" for name in ("tokens_per_second", "mfu", "memory_bytes", "data_wait_seconds")},
}


class Logger(Protocol):
    """A place to plot curves. It exists on rank 0 only."""

    def log(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoardLogger:
    def __init__(self, run: RunFolder, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides what an earlier attempt logged from that step on.
        self._writer = SummaryWriter(str(run.tensorboard), purge_step=first_step, max_queue=1000)
        self._excepthook, threading.excepthook = threading.excepthook, self._hide_writer_error

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        try:
            self._writer.close()
        finally:
            threading.excepthook = self._excepthook

    def _hide_writer_error(self, failure: threading.ExceptHookArgs) -> None:
        """On a full disk the writer's thread would print a traceback. The next `log` raises its error."""
        is_writer = type(failure.thread).__module__.startswith("tensorboard.")
        if not (is_writer and isinstance(failure.exc_value, OSError)):
            self._excepthook(failure)


# Each is called with the run and the first step that this attempt will log.
LOGGERS: list[Callable[[RunFolder, int], Logger]] = [TensorBoardLogger]


class MetricsLog:
    """Writes metrics.jsonl and feeds the loggers, on the rank that `writes`.

    A failed write is kept in `error` until `sync` raises it during a save, where all ranks hear of it.
    """

    def __init__(self, run: RunFolder, first_step: int, *, writes: bool) -> None:
        self.error: OSError | None = None
        self._file = run.metrics.open("ab") if writes else None
        self._loggers = [make_logger(run, first_step) for make_logger in LOGGERS] if writes else []

    def append(self, record: Record) -> None:
        """Write one step's record, and plot its figures."""
        if self._file is not None:
            with self._defer_errors():
                self._file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
                self._file.flush()
        tags = TAGS | {name: name.replace("_", "/", 1) for name in record if name.startswith("validation_")}
        self.plot(record["step"], {tag: record.get(name) for name, tag in tags.items()})

    def plot(self, step: int, values: Mapping[str, float | None]) -> None:
        """Send values to the loggers only."""
        scalars = {tag: float(value) for tag, value in values.items() if value is not None}
        for logger in self._loggers:
            with self._defer_errors():
                logger.log(step, scalars)

    def sync(self) -> None:
        """Put every record on disk. A checkpoint must not appear before the records of its steps."""
        if self.error is not None:
            raise self.error
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        for output in filter(None, (self._file, *self._loggers)):
            with self._defer_errors():
                output.close()

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


def truncate_metrics(run: RunFolder, step: int) -> int:
    """Drop the records after `step`. Return how many steps in a row were skipped up to that one."""
    kept, skipped = [], 0
    for line in run.metrics.read_bytes().splitlines() if run.metrics.is_file() else []:
        # A node that lost power may have left anything after the lines to keep.
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if record["step"] <= step:
                kept.append(line.decode() + "\n")
                skipped = skipped + 1 if record.get("skipped") else 0
    # This makes a new file, so a job that lost the lock while it was frozen appends to one that is gone.
    write_text(run.metrics, "".join(kept))
    return skipped


def finite_or_none(value: float) -> float | None:
    """Return None in place of NaN or infinity, which JSON lacks."""
    return value if math.isfinite(value) else None
