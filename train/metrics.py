"""One record a step, in metrics.jsonl and in TensorBoard."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from trapezia.files import write_text
from trapezia.runs import RunFolder

Record = dict[str, Any]

TAGS = {
    **{name: f"train/{name}" for name in ("loss", "lr", "grad_norm", "skipped")},
    **{name: f"speed/{name}" for name in ("tokens_per_second", "mfu", "memory_bytes", "data_wait_seconds")},
    "validation_loss": "validation/loss",
    "validation_perplexity": "validation/perplexity",
    "validation_media_loss": "validation/media_loss",
}


def rewind(run: RunFolder, step: int) -> int:
    """Drop the records after `step`, and return how many of the last that remain were skipped."""
    # Only the lines to keep are parsed: a node that lost power may have left anything after them.
    kept, skipped = [], 0
    for line in run.metrics.read_bytes().splitlines() if run.metrics.is_file() else []:
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if record["step"] <= step:
                kept.append(line.decode() + "\n")
                skipped = skipped + 1 if record.get("skipped") else 0
    # A new file, so that a job which lost the lock while frozen appends to one that is gone.
    write_text(run.metrics, "".join(kept))
    return skipped


class MetricsLog:
    """Writes on the first rank only. A failed write waits for `sync`, where all ranks can hear of it.

    TensorBoard's own writer is a thread, which on a full disk dies with a traceback. So its events are
    written here.
    """

    def __init__(self, run: RunFolder, first_step: int, *, writes: bool) -> None:
        self.fault: OSError | None = None
        self._writes = writes
        if writes:
            run.tensorboard.mkdir(exist_ok=True)
            self._records = run.metrics.open("ab")
            self._events = (run.tensorboard / f"events.out.tfevents.{time.time():.6f}").open("ab")
            self._add_event(file_version="brain.Event:2")
            # Makes TensorBoard drop what an earlier start of the run logged from this step on.
            self._add_event(step=first_step, session_log={"status": "START"})

    def append(self, record: Record) -> None:
        if self._writes:
            with self._noting_faults():
                self._records.write(json.dumps(record, allow_nan=False).encode() + b"\n")
                self._records.flush()
        self.plot(record["step"], {tag: record.get(name) for name, tag in TAGS.items()})

    def plot(self, step: int, values: Mapping[str, float | None]) -> None:
        if self._writes:
            known = [{"tag": tag, "simple_value": float(at)} for tag, at in values.items() if at is not None]
            self._add_event(step=step, summary={"value": known})

    def sync(self) -> None:
        """Put every record on disk, as a checkpoint of their last step requires."""
        if self.fault is not None:
            raise self.fault
        if self._writes:
            os.fsync(self._records.fileno())

    def close(self) -> None:
        for file in (self._records, self._events) if self._writes else ():
            with self._noting_faults():
                file.close()

    def _add_event(self, **fields: Any) -> None:
        with self._noting_faults():
            RecordWriter(self._events).write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._events.flush()

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.fault = self.fault or error


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
