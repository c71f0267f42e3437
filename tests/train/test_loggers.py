import errno
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from trapezia.runs import RunFolder
from trapezia.train import loggers
from trapezia.train.loggers import MetricsLog, truncate_metrics


def log_steps(run, steps, **figures):
    metrics = MetricsLog(run, steps[0], writes=True)
    for step in steps:
        metrics.append({"step": step, **figures})
    metrics.close()


def test_an_added_logger_gets_every_curve(tmp_path, monkeypatch):
    seen = []

    class ListLogger:
        def __init__(self, run, first_step):
            seen.append(first_step)

        def log(self, step, scalars):
            seen.append((step, scalars))

        def close(self):
            seen.append("closed")

    monkeypatch.setattr(loggers, "LOGGERS", [ListLogger])
    log_steps(RunFolder(tmp_path), [3], loss=2.0, grad_norm=None, validation_scaled_accuracy=0.5)
    assert seen == [3, (3, {"train/loss": 2.0, "validation/scaled_accuracy": 0.5}), "closed"]


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    run = RunFolder(tmp_path)
    log_steps(run, [1, 2, 3, 4], loss=1.0)
    truncate_metrics(run, 2)
    log_steps(run, [3], loss=2.0)
    plotted = EventAccumulator(str(run.tensorboard)).Reload().Scalars("train/loss")
    written = [(record["step"], record["loss"]) for record in run.read_metrics()]
    assert [(event.step, event.value) for event in plotted] == written == [(1, 1), (2, 1), (3, 2)]


def test_a_full_disk_under_tensorboard_is_raised_at_the_save_with_no_traceback(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    printed, before = [], set(threading.enumerate())
    monkeypatch.setattr(threading, "excepthook", printed.append)
    metrics = MetricsLog(RunFolder(tmp_path), 1, writes=True)
    [writer] = set(threading.enumerate()) - before
    monkeypatch.setattr(RecordWriter, "write", fail)
    metrics.append({"step": 1, "loss": 1.0})
    writer.join(60)
    metrics.append({"step": 2, "loss": 1.0})
    with pytest.raises(OSError, match="No space"):
        metrics.sync()
    metrics.close()
    assert printed == [] and threading.excepthook == printed.append
