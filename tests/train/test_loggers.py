"""The table of loggers, loggers that fail, and the real Weights & Biases client in offline mode."""

import errno
import json
import os
import signal
import struct
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from support.training import SCRIPTED, column, final_weights, train_words
from trapezia.runs import RunFolder
from trapezia.train import loggers
from trapezia.train.loggers import LOGGERS, LoggerSpec, MetricsLog, truncate_metrics

FAKE_KEY = "0123456789abcdef" * 2 + "01234567"


def log_steps(run, steps, names=("tensorboard",), **figures):
    with MetricsLog(run, steps[0], names, writes=True) as metrics:
        for step in steps:
            metrics.append({"step": step, **figures})
        metrics.sync()


def test_an_added_logger_gets_every_curve(tmp_path, monkeypatch):
    seen = []

    class ListLogger:
        def __init__(self, run, first_step):
            seen.append(first_step)

        def log(self, step, scalars):
            seen.append((step, scalars))

        def close(self):
            seen.append("closed")

    monkeypatch.setitem(LOGGERS, "list", LoggerSpec(ListLogger))
    log_steps(RunFolder(tmp_path), [3], ["list"], loss=2.0, grad_norm=None, validation_scaled_accuracy=0.5)
    assert seen == [3, (3, {"train/loss": 2.0, "validation/scaled_accuracy": 0.5}), "closed"]


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path):
    run = RunFolder(tmp_path)
    log_steps(run, [1, 2, 3, 4], loss=1.0)
    truncate_metrics(run, 2)
    log_steps(run, [3], loss=2.0)
    plotted = EventAccumulator(str(run.tensorboard)).Reload().Scalars("train/loss")
    written = [(record["step"], record["loss"]) for record in run.read_metrics()]
    assert [(event.step, event.value) for event in plotted] == written == [(1, 1), (2, 1), (3, 2)]


def test_a_full_disk_under_tensorboard_is_one_warning(tmp_path, monkeypatch, capfd):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    printed = []
    monkeypatch.setattr(threading, "excepthook", printed.append)
    with MetricsLog(RunFolder(tmp_path), 1, ["tensorboard"], writes=True) as metrics:
        while not any(path.stat().st_size for path in tmp_path.glob("tensorboard/*")):
            time.sleep(0.01)
        monkeypatch.setattr(RecordWriter, "write", fail)
        metrics.append({"step": 1, "loss": 1.0})
        metrics.sync()
    assert capfd.readouterr().err.count("The tensorboard logger failed") == 1
    assert printed == [] and threading.excepthook == printed.append


@pytest.mark.parametrize("place", ["start", "log", "close"])
def test_loggers_that_fail_and_hang_leave_training_alone(cli, data, tmp_path, monkeypatch, place):
    released = threading.Event()

    def add_logger(name, misbehave):
        class Faulty:
            def __init__(self, *_):
                place == "start" and misbehave()

            def log(self, *_):
                place == "log" and misbehave()

            def close(self):
                place == "close" and misbehave()

        monkeypatch.setitem(LOGGERS, name, LoggerSpec(Faulty))

    add_logger("failing", lambda: 1 / 0)
    add_logger("hanging", released.wait)
    monkeypatch.setattr(loggers, "FINISH_SECONDS", 0.2)
    outcome = cli(
        *train_words(data, tmp_path, {"steps": 2, "validation.tokens": 0}), "--loggers", "failing", "hanging"
    )
    released.set()
    assert outcome.status == 0 and column(tmp_path, "step") == [1, 2]
    assert outcome.err.count("The failing logger failed") == 1
    assert "The hanging logger has not caught up" in outcome.err


def test_an_unknown_logger_and_a_missing_package_are_refused(cli, data, tmp_path, monkeypatch):
    assert "tensorboard, wandb" in cli(*train_words(data, tmp_path, {"loggers": "wanbd"})).error
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install '.[wandb]'" in cli(*train_words(data, tmp_path, {"loggers": "wandb"})).error


@pytest.fixture
def offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    folders = {name: str(tmp_path / "home") for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "API_KEY": FAKE_KEY,
        **folders,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def read_wandb_rows(path):
    """Read the history in a .wandb file: after a header, records that are cut to fit blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, pending, rows = path.read_bytes(), 7, b"", []
    while position < len(content):
        if (room := -position % 32768) < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            items, pending = Record.FromString(pending).history.item, b""
            rows.append(
                {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            )
    return list(filter(None, rows))


@pytest.mark.slow
def test_after_a_kill_the_weights_are_the_same_and_wandb_holds_each_step_once(
    cli, data, books, tmp_path, offline
):
    run, whole = RunFolder(tmp_path / "run"), tmp_path / "whole"
    settings = {"data.carry_state": True, "diagnostics.every": 3, "probe.data": books, "probe.lengths": 128}
    words = train_words(data, run.path, settings | {"loggers": "wandb", "probe.books": 1})
    scenes = {"frozen": (words, [[None, "written_at_once"], [None, "signalled", 8, "SIGSTOP"]])}
    (tmp_path / "script.json").write_text(json.dumps(scenes))
    job = psutil.Popen([sys.executable, SCRIPTED, tmp_path])
    try:
        while job.status() != psutil.STATUS_STOPPED or not list(run.wandb.glob("offline-run-*/*.wandb")):
            assert job.poll() is None, (tmp_path / "rank0.json").read_text()
            time.sleep(0.05)
    finally:  # The client dies too, as when a node fails.
        for process in [*job.children(recursive=True), job] if job.is_running() else []:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert job.wait() == -signal.SIGKILL and column(run.path, "step")[-1] == 7
    [first] = run.wandb.glob("offline-run-*/*.wandb")

    resumed = cli(*words)
    assert resumed.status == 0 and "Resuming from step 4" in resumed.err and "logger" not in resumed.err
    assert cli(*train_words(data, whole, {"data.carry_state": True, "diagnostics.every": 3})).status == 0
    assert final_weights(run.path) == final_weights(whole)
    assert run.read_diagnostics() == RunFolder(whole).read_diagnostics()

    [second] = run.wandb.glob("offline-run-*/*.wandb")
    rows = read_wandb_rows(second)
    assert second.name == first.name  # the run's id
    assert [(row["_step"], row["train/loss"]) for row in rows] == list(enumerate(column(whole, "loss"), 1))
    assert [row["_step"] for row in rows if "half_life/layer_01" in row] == [1, 3, 6]
    assert [row["probe/step"] for row in rows if "probe/perplexity_128" in row] == [4, 8]
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and FAKE_KEY.encode() in path.read_bytes()
    ]


def test_a_wandb_client_that_cannot_start_is_a_warning_with_its_cause(tmp_path, offline, capfd):
    log_steps(RunFolder(tmp_path), [1, 2], ["wandb"], loss=1.0)  # The folder lacks the run's config.
    warning = capfd.readouterr().err
    assert "The wandb logger failed" in warning and "config.yaml" in warning
