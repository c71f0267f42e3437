"""The process in which the Weights & Biases client runs, for `loggers.WandbLogger`.

The client takes over signals, streams and the interpreter's exit, and may wait for its server without end. In
a process of its own it can do none of that to training. It reads `[step, curves]` lines from standard input.

W&B cannot take a step back, and a kill loses what the client had not yet written. So each start first sends
the earlier steps that W&B lacks, from the run's own files. Online those are the steps after the server's
last. Offline they are all of them, in a folder that replaces those of earlier starts.
"""

import hashlib
import json
import os
import shutil
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from trapezia.config import read_yaml
from trapezia.errors import require
from trapezia.eval.report.runs import hide_secrets
from trapezia.eval.results import is_finished, read_result
from trapezia.files import read_json
from trapezia.runs import RunFolder
from trapezia.train.config import PROBE_NAME
from trapezia.train.loggers import Curves, diagnostics_curves, metrics_curves, probe_curves

FINISH_SECONDS = 600  # After training has gone, by a kill too, this process lasts no longer than this.


def main(run: RunFolder, first_step: int) -> None:
    session = open_session(run)
    row = first_missing = session.step
    for step, curves in chain(_read_past(run, first_step), _read_input()):
        is_probe = any(name.startswith("probe/") for name in curves)
        if is_probe:  # Its result may come some steps late, so it has an axis of its own.
            curves = {**curves, "probe/step": step}
        if step >= first_missing or (is_probe and row > first_missing):
            row = max(row, step)
            session.log(dict(curves), step=row)
    signal.alarm(FINISH_SECONDS)
    session.finish()


def open_session(run: RunFolder) -> Any:
    """Start or continue the run's one W&B run. The client reads its key, project and mode for itself."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    wandb = require("wandb", "wandb")
    config = hide_secrets(read_yaml(run.config, typed=True))
    first_start = json.dumps(read_json(run.provenance)["attempts"][0], sort_keys=True)
    identity = hashlib.sha256(first_start.encode()).hexdigest()[:16]
    for earlier in run.wandb.glob("offline-run-*"):
        shutil.rmtree(earlier, ignore_errors=True)
    # The client's record of the machine would include the command line, which may hold a secret.
    settings = wandb.Settings(
        console="off",
        disable_git=True,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_disable_stats=True,
    )
    session = wandb.init(
        dir=run.path,
        id=identity,
        resume="allow",
        project=os.environ.get("WANDB_PROJECT") or "trapezia",
        name=os.environ.get("WANDB_NAME") or "/".join(run.path.parts[-2:]),
        config=config,
        settings=settings,
    )
    session.define_metric("probe/*", step_metric="probe/step")
    return session


def _read_past(run: RunFolder, first_step: int) -> list[tuple[int, Curves]]:
    """Read the curves of the steps before `first_step`."""
    past: dict[int, dict[str, float]] = defaultdict(dict)
    for record in run.read_metrics():
        past[record["step"]] |= metrics_curves(record)
    for record in run.read_diagnostics():
        past[record["step"]] |= diagnostics_curves(record)
    for step in run.evaluated_steps():
        if is_finished(folder := run.evaluation(step) / PROBE_NAME):
            past[step] |= probe_curves(read_result(folder).summary["perplexity"])
    return [(step, past[step]) for step in sorted(past) if step < first_step]


def _read_input() -> Iterator[tuple[int, Curves]]:
    for line in sys.stdin:
        if line.endswith("\n"):  # A kill may cut the last one short.
            step, curves = json.loads(line)
            yield step, curves


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), int(sys.argv[2]))
