"""Say how far each step of a study has come, and what its smoke test projects."""

import json
import math
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import psutil

from trapezia.console import duration, read_published_progress
from trapezia.errors import UserError
from trapezia.runs import RunFolder
from trapezia.selection import read_selection
from trapezia.study.folder import (
    Record,
    StudyFolder,
    last_error,
    progress_path,
    read_last_attempt,
    read_last_lines,
    read_record,
)
from trapezia.study.steps import (
    Select,
    Stack,
    Step,
    Train,
    find_divergences,
    find_due_steps,
    is_finished,
    resolve_step,
)
from trapezia.tables import Table
from trapezia.train.config import load_config
from trapezia.train.provenance import FINISHED, RUN
from trapezia.train.schedule import saves_at, validates_at
from trapezia.train.stack.sweep import has_ended

ENDED = ("finished", "not needed", "diverged", "skipped")
EXPLAINED = ("failed", "diverged")  # Their details are sentences, which stand below the table.


@dataclass(frozen=True)
class StepStatus:
    """One row of `trapezia status`."""

    name: str
    state: str
    detail: str = ""  # why it waits, failed or diverged, or what it has chosen
    job: str | None = None
    log: str | None = None
    done: int | None = None
    total: int | None = None
    loss: float | None = None
    seconds_left: float | None = None
    spike: str | None = None  # points to the run's worst loss spike


def read_statuses(
    steps: Sequence[Step], folder: StudyFolder, jobs: Mapping[str, tuple[str, str]] | None = None
) -> list[StepStatus]:
    """Read the status of each step.

    `jobs` has the state and the reason of each step that Slurm holds. Without it, a step that was submitted
    has the state that its job last wrote.
    """
    due = {step.name for step in find_due_steps(steps, folder)}
    divergences, statuses = find_divergences(steps), []
    open_selections = {step.output for step in steps if isinstance(step.action, Select) and step.name in due}
    for planned in steps:
        step = planned if planned.name in due and planned.output in open_selections else resolve_step(planned)
        record, detail = read_record(folder.record(step.name)), ""
        log = folder.logs / record.log if record.log else None
        if step.name in due and jobs and step.name in jobs:
            state, detail = jobs[step.name]
        elif step.name in due:
            state = _infer_state(record, log, job_is_gone=jobs is not None)
        elif step.name in divergences and step.trains:
            state, detail = "diverged", divergences[step.name]
        elif is_finished(planned, folder):
            state = "finished"
            if isinstance(step.action, Select):
                detail = read_selection(step.action.path).outcome
            elif isinstance(step.action, Stack):
                detail = _describe_stack(step.action)
        elif step.name in divergences:
            state, detail = (
                "skipped",
                "every candidate has diverged" if step.candidates else "its run has diverged",
            )
        else:
            state = "not needed"
        if state == "failed" and log:
            detail = last_error(log)

        progress = {}
        if isinstance(step.action, Train):
            progress = _read_training_progress(step, step.action.run)
        elif isinstance(step.action, Stack):
            published = read_published_progress(progress_path(folder.record(step.name)))
            progress = _count_stacked_steps(step, step.action) | {
                "seconds_left": published.get("seconds_left")
            }
        elif step.name in due:
            progress = read_published_progress(progress_path(folder.record(step.name)))
        if state != "running":
            progress.pop("seconds_left", None)
        statuses.append(
            StepStatus(step.name, state, detail, record.job, str(log) if log else None, **progress)
        )
    return statuses


def make_status_table(statuses: Sequence[StepStatus], folder: StudyFolder) -> Table:
    rows = [
        [
            each.name,
            each.state + (f" ({each.detail})" if each.detail and each.state not in EXPLAINED else ""),
            f"{each.done:,}/{each.total:,}" if each.total else "",
            "" if each.loss is None else f"{each.loss:.4f}",
            "" if each.seconds_left is None else duration(each.seconds_left),
            each.job or "",
            str(Path(each.log).relative_to(folder.path)) if each.log else "",
        ]
        for each in statuses
    ]
    causes = [f"{each.name} {each.state}: {each.detail}" for each in statuses if each.state in EXPLAINED]
    causes += [f"{each.name}: {each.spike}" for each in statuses if each.spike]
    columns = "step", "state", "progress", "loss", "time left", "job", "log"
    return Table(str(folder.path), columns, rows, "\n".join(causes))


def _infer_state(record: Record, log: Path | None, *, job_is_gone: bool) -> str:
    """Work out the state of a step that is due, whose record may have outlived its process or its job."""
    if record.state in ("finished", "diverged"):
        return "waiting"  # Its output or its command has changed since.
    if record.job and job_is_gone:
        # A job that wrote something, yet never reached its command, failed in the site's set-up lines.
        failed_in_setup = record.state == "waiting" and log is not None and read_last_attempt(log)
        return "failed" if record.state == "failed" or failed_in_setup else "cancelled"
    if not record.job and record.state == "running" and not _is_alive(record.process):
        return "stopped"
    return record.state


def _is_alive(process: Mapping[str, Any] | None) -> bool:
    """A process on another machine cannot be checked, and counts as alive."""
    if process is None or process["host"] != socket.gethostname():
        return process is not None
    with suppress(psutil.Error):
        return abs(psutil.Process(process["pid"]).create_time() - process["start"]) < 2
    return False


def _describe_stack(stack: Stack) -> str:
    diverged = sum(bool(run.divergence()) for run in stack.runs)
    return f"{diverged} of {len(stack.runs)} runs diverged" if diverged else ""


def _count_stacked_steps(step: Step, stack: Stack) -> dict[str, Any]:
    """Add up the steps of a stack's runs. One that has ended counts in full."""
    length = step.steps or 0
    done = sum(
        length if has_ended(run) else max((each["step"] for each in _read_last_records(run)), default=0)
        for run in stack.runs
    )
    return {"done": done, "total": length * len(stack.runs)} if done else {}


def _read_last_records(run: RunFolder) -> list[dict[str, Any]]:
    records = []
    for line in read_last_lines(run.metrics):
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def _read_training_progress(step: Step, run: RunFolder) -> dict[str, Any]:
    records = _read_last_records(run)
    if step.stops or not records or step.steps is None:
        return {}
    steady = [record for record in records if record["step"] > 1] or records  # The first step compiles.
    last, pace = records[-1], mean(record["seconds"] for record in steady)
    seconds_left = pace * (step.steps - last["step"])
    progress = {"done": last["step"], "total": step.steps, "loss": last["loss"], "seconds_left": seconds_left}
    return progress | {"spike": _describe_spikes(run)}


def _describe_spikes(run: RunFolder) -> str | None:
    try:
        spikes = run.loss_spikes()
    except UserError:  # A power cut may leave a damaged line, which the next start drops.
        return None
    if not spikes:
        return None
    worst = max(spikes, key=lambda spike: spike.loss - spike.usual)
    count = f", the worst of {len(spikes)}" if len(spikes) > 1 else ""
    hint = f" {run.diagnostics} has the figures by layer." if run.diagnostics.is_file() else ""
    return f"loss spike at step {worst.step:,}, from {worst.usual:.2f} to {worst.loss:.2f}{count}.{hint}"


# The smoke test's projection


@dataclass(frozen=True)
class Projection:
    """What the real runs of one arm will cost, at the pace of its smoke run."""

    run: str
    ranks: int
    device: str
    tokens_per_second: float  # over the whole wall clock
    memory_bytes: int
    device_hours: float  # of training, for all the seeds


def project_smoke_runs(steps: Sequence[Step]) -> list[Projection]:
    """Make the projection of each smoke run that has finished."""
    return [
        _project(step, step.action.run, step.projected_steps)
        for step in steps
        if isinstance(step.action, Train) and step.projected_steps and Path(step.output).exists()
    ]


def _project(step: Step, run: RunFolder, real_steps: int) -> Projection:
    """Count the mean steady step, and each kind of pause as often as the real runs make it."""
    config, records = load_config(run.config), run.read_metrics()
    attempts = RUN.read(run.provenance)["attempts"]
    starts = {attempt["from_step"] for attempt in attempts}

    records = [record for record in records if record["step"] > min(starts)]  # without those of a trunk

    def follows_pause(number: int) -> bool:
        return number - 1 in starts or validates_at(config, number - 1) or saves_at(config, number - 1)

    steady = [record for record in records if not follows_pause(record["step"])] or records
    stepping = real_steps * mean(record["seconds"] for record in steady)
    counts = dict(step.projected_pauses)
    if (period := 60 * config.checkpoint.every_minutes) and counts.get("save"):
        counts["save"] *= math.ceil(stepping / counts["save"] / period)
    pauses = FINISHED.read(run.finished).get("pause_seconds", {})
    seconds = stepping + sum(pause * counts.get(cause, 0) for cause, pause in pauses.items())
    tokens = real_steps * mean(record["tokens_per_second"] * record["seconds"] for record in steady)
    ranks, device = attempts[-1]["ranks"], attempts[-1]["device"]
    memory = max(record["memory_bytes"] for record in records)
    return Projection(step.name, ranks, device, tokens / seconds, memory, seconds * ranks / 3600)


def make_projection_table(projections: Sequence[Projection]) -> Table:
    rows = [
        [
            each.run,
            f"{each.ranks} × {each.device}",
            f"{each.tokens_per_second:,.0f}",
            f"{each.memory_bytes / 2**30:.1f} GiB",
            f"{each.device_hours:,.2f}",
        ]
        for each in projections
    ]
    unit = "rank-hours" if projections[0].device.lower().startswith("cpu") else "GPU-hours"
    total = sum(each.device_hours for each in projections)
    note = f"At this speed the study trains for {total:,.2f} {unit}. Evaluation and any stacks come on top."
    return Table("Smoke test", ("run", "ranks", "tokens/s", "memory a rank", f"projected {unit}"), rows, note)
