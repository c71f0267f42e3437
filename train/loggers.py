"""Where a run's figures go: records to its own files, and curves to the `loggers` that it names.

metrics.jsonl and diagnostics.jsonl are what reports and resumed runs read, so failing to write them stops the
run. A logger only shows their figures. It works in a thread, and training goes on if it fails or hangs.

To plot somewhere else, write a class with the two methods of `Logger`, and give it a line in `LOGGERS`.
"""

import json
import math
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, Protocol, Self

from trapezia.console import warn
from trapezia.errors import UserError, require
from trapezia.files import write_text
from trapezia.runs import QUANTILES, RunFolder

Record = dict[str, Any]
Curves = Mapping[str, float]  # the values of one step, by the name of their curve

# The name of the curve for each field of a record. A field validation_x is plotted as validation/x.
TAGS = {
    **{name: f"train/{name}" for name in ("loss", "lr", "grad_norm", "skipped")},
    **{name: f"speed/{name}" for name in ("tokens_per_second", "mfu", "memory_bytes", "data_wait_seconds")},
}
# How long the loggers get to catch up after the last step, and after a stop, when a job has little time left.
FINISH_SECONDS, STOP_SECONDS = 180.0, 15.0


class Logger(Protocol):
    """A place to plot curves. It exists on rank 0 only, and one thread makes all calls to it."""

    def log(self, step: int, scalars: Curves) -> None:
        """Plot some curves at a step. A step may come in several calls, and a probe's comes late."""

    def close(self) -> None: ...


class TensorBoardLogger:
    def __init__(self, run: RunFolder, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._excepthook, threading.excepthook = threading.excepthook, self._hide_writer_error
        try:
            # `purge_step` hides what an earlier attempt logged from that step on.
            self._writer = SummaryWriter(str(run.tensorboard), purge_step=first_step, max_queue=1000)
        except Exception:
            threading.excepthook = self._excepthook
            raise

    def log(self, step: int, scalars: Curves) -> None:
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


class WandbLogger:
    """Sends the curves to a process that runs `wandb_client.py`."""

    def __init__(self, run: RunFolder, first_step: int) -> None:
        run.wandb.mkdir(exist_ok=True)
        self._log = run.wandb / "client.log"
        # -P keeps the working folder off the path, where a folder named wandb would pass for the package.
        command = [sys.executable, "-P", "-m", "trapezia.train.wandb_client", str(run.path), str(first_step)]
        with self._log.open("wb") as log:
            # In a session of its own, it is spared the Ctrl-C that asks training to save and stop.
            self._client = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        weakref.finalize(self, self._client.kill)  # If it hangs, it ends with this process.

    def log(self, step: int, scalars: Curves) -> None:
        assert self._client.stdin is not None
        line = json.dumps([step, scalars]).encode() + b"\n"
        try:
            while line:
                line = line[self._client.stdin.write(line) :]
        except BrokenPipeError:
            self.close()
            raise

    def close(self) -> None:
        assert self._client.stdin is not None
        self._client.stdin.close()
        if status := self._client.wait():
            lines = self._log.read_text(errors="replace").strip().splitlines() or [f"status {status}"]
            raise RuntimeError(f"its client ended with {lines[-1]} (see {self._log})")


class LoggerSpec(NamedTuple):
    build: Callable[[RunFolder, int], Logger]  # is given the run, and the first step that this start will log
    package: str | None = None  # an optional package that it needs, which the extra of that name installs


LOGGERS = {
    "tensorboard": LoggerSpec(TensorBoardLogger),
    "wandb": LoggerSpec(WandbLogger, package="wandb"),
}


def check_loggers(names: Sequence[str], *, is_resumed: bool) -> None:
    """Refuse an unknown logger, and for a new run one whose package is missing."""
    for name in names:
        if name not in LOGGERS:
            raise UserError(f"loggers names {name}, and may name only: {', '.join(LOGGERS)}.")
        if (package := LOGGERS[name].package) and not is_resumed and find_spec(package) is None:
            require(package, package)


class _LoggerThread:
    """Runs one logger. Its first error is a warning, after which it gets nothing more."""

    def __init__(self, name: str, run: RunFolder, first_step: int) -> None:
        self._name, self._has_failed = name, False
        self._queue: SimpleQueue[tuple[int, Curves] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(run, first_step), name=name, daemon=True)
        self._thread.start()

    def send(self, message: tuple[int, Curves] | None) -> None:
        """Queue a step's curves, or None to close the logger."""
        if not self._has_failed:
            self._queue.put(message)

    def wait(self, seconds: float) -> None:
        self._thread.join(max(seconds, 0))
        if self._thread.is_alive() and not self._has_failed:
            warn(f"The {self._name} logger has not caught up, and may lack steps that metrics.jsonl has.")

    def _work(self, run: RunFolder, first_step: int) -> None:
        logger = None
        try:
            logger = LOGGERS[self._name].build(run, first_step)
            while (message := self._queue.get()) is not None:
                logger.log(*message)
        except Exception as error:
            self._give_up(error)
        try:
            if logger is not None:
                logger.close()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            warn(f"The {self._name} logger failed, and is off until the run next starts: {error}")


class MetricsLog:
    """Writes a run's records and feeds its loggers, on the rank that `writes`. Use it as a context manager.

    A failed write is kept in `error` until `sync` raises it during a save, where all ranks hear of it.
    """

    def __init__(self, run: RunFolder, first_step: int, loggers: Sequence[str], *, writes: bool) -> None:
        self.error: OSError | None = None
        self._run, self._writes = run, writes
        self._files: dict[Path, IO[bytes]] = {run.metrics: run.metrics.open("ab")} if writes else {}
        self._loggers = [_LoggerThread(name, run, first_step) for name in dict.fromkeys(loggers) if writes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for file in self._files.values():
            with self._defer_errors():
                file.close()
        deadline = time.monotonic() + (STOP_SECONDS if error_type else FINISH_SECONDS)
        for logger in self._loggers:
            logger.send(None)
        for logger in self._loggers:
            logger.wait(deadline - time.monotonic())

    def append(self, record: Record) -> None:
        """Write one step's record, and plot its figures."""
        self._write(self._run.metrics, record)
        if self._loggers:
            self.plot(record["step"], metrics_curves(record))

    def append_diagnostics(self, record: Record) -> None:
        self._write(self._run.diagnostics, record)
        self.plot(record["step"], diagnostics_curves(record))

    def plot(self, step: int, curves: Curves) -> None:
        """Send values to the loggers only."""
        for logger in self._loggers if curves else ():
            logger.send((step, curves))

    def sync(self) -> None:
        """Put every record on disk. A checkpoint must not appear before the records of its steps."""
        if self.error is not None:
            raise self.error
        for file in list(self._files.values()):  # The saving thread calls this while training goes on.
            os.fsync(file.fileno())

    def _write(self, path: Path, record: Record) -> None:
        if self._writes:
            with self._defer_errors():
                if path not in self._files:
                    self._files[path] = path.open("ab")
                self._files[path].write(json.dumps(record, allow_nan=False).encode() + b"\n")
                self._files[path].flush()

    @contextmanager
    def _defer_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error


def metrics_curves(record: Record) -> Curves:
    tags = TAGS | {name: name.replace("_", "/", 1) for name in record if name.startswith("validation_")}
    return _keep_finite({tag: record.get(name) for name, tag in tags.items()})


def diagnostics_curves(record: Record) -> Curves:
    """Name each figure as in grad_norm/layer_03. A distribution is plotted by its median."""
    parts = {f"layer_{layer:02d}": figures for layer, figures in enumerate(record["layers"])}
    return _keep_finite(
        {
            f"{name}/{part}": value[QUANTILES.index(0.5)] if isinstance(value, list) else value
            for part, figures in (parts | {"other": record["other"]}).items()
            for name, value in figures.items()
        }
    )


def probe_curves(perplexities: Mapping[str, float | None]) -> Curves:
    return _keep_finite({f"probe/perplexity_{length}": value for length, value in perplexities.items()})


def _keep_finite(values: Mapping[str, float | None]) -> Curves:
    return {tag: float(value) for tag, value in values.items() if value is not None and math.isfinite(value)}


def truncate_metrics(run: RunFolder, step: int) -> int:
    """Drop the metrics and diagnostics after `step`. Return how many steps in a row were skipped up to it."""
    if run.diagnostics.is_file():
        _truncate(run.diagnostics, step)
    skipped = 0
    for record in _truncate(run.metrics, step):
        skipped = skipped + 1 if record.get("skipped") else 0
    return skipped


def _truncate(path: Path, step: int) -> list[Record]:
    records = [record for record in read_intact_records(path) if record["step"] <= step]
    # This makes a new file, so a job that lost the lock while it was frozen appends to one that is gone.
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))
    return records


def read_intact_records(path: Path) -> Iterator[Record]:
    """Read a log that is about to be resumed. A node that lost power may have left anything at its end."""
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def finite_or_none(value: float) -> float | None:
    """Return None in place of NaN or infinity, which JSON lacks."""
    return value if math.isfinite(value) else None
