"""How far each step has come, and what a smoke test measured."""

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

from trapezia.console import duration
from trapezia.runs import RunFolder
from trapezia.study import logs
from trapezia.study.folder import StudyFolder
from trapezia.study.steps import Record, Step, divergences, due_steps, is_finished, read_record
from trapezia.tables import Table
from trapezia.train import provenance
from trapezia.train.config import load_config
from trapezia.train.schedule import saves_at, validates_at

ENDED = ("finished", "not needed", "diverged", "skipped")
EXPLAINED = ("failed", "diverged")  # Their details are sentences, which stand below the table.


@dataclass(frozen=True)
class Standing:
    name: str
    state: str
    detail: str = ""  # why it waits, failed or diverged
    job: str | None = None
    log: str | None = None
    done: int | None = None
    total: int | None = None
    loss: float | None = None
    seconds_left: float | None = None


@dataclass(frozen=True)
class Projection:
    run: str
    ranks: int
    device: str
    tokens_per_second: float
    memory_bytes: int
    device_hours: float  # of training, for all the seeds


def standings(
    steps: Sequence[Step], folder: StudyFolder, jobs: Mapping[str, tuple[str, str]] | None
) -> list[Standing]:
    """`jobs` has the state and the reason of each step that Slurm holds; None if it cannot be asked."""
    due = {step.name for step in due_steps(steps, folder)}
    diverged, found = divergences(steps), []
    for step in steps:
        record = read_record(folder.record(step.name))
        log = folder.logs / record.log if record.log else None
        if step.name in due:
            state, detail = (jobs or {}).get(step.name) or (
                _recorded_state(record, log, jobs is not None),
                "",
            )
        elif step.name in diverged and step.trains:
            state, detail = "diverged", diverged[step.name]
        elif step.name in diverged and not is_finished(step, folder):
            state, detail = "skipped", "its run has diverged"
        else:
            state, detail = "finished" if is_finished(step, folder) else "not needed", ""
        if state == "failed" and log:
            detail = logs.complaint(log)
        figures = _training(step) if step.trains else _reported(log) if log and step.name in due else {}
        if state != "running":
            figures.pop("seconds_left", None)
        found.append(Standing(step.name, state, detail, record.job, str(log) if log else None, **figures))
    return found


def status_table(found: Sequence[Standing], folder: StudyFolder) -> Table:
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
        for each in found
    ]
    causes = "\n".join(
        f"{each.name} {each.state}: {each.detail}" for each in found if each.state in EXPLAINED
    )
    columns = "step", "state", "progress", "loss", "time left", "job", "log"
    return Table(str(folder.path), columns, rows, causes)


def projections(steps: Sequence[Step]) -> list[Projection]:
    """From each smoke run that has finished."""
    return [_projection(step) for step in steps if step.projected_steps and Path(step.output).exists()]


def _projection(step: Step) -> Projection:
    """The whole wall clock: the mean steady step, and each pause as often as the real runs make it."""
    run = RunFolder(Path(step.output).parent)
    config, records = load_config(run.config), run.read_metrics()
    attempts = provenance.RUN.read(run.provenance)["attempts"]
    starts = {attempt["from_step"] for attempt in attempts}

    def follows_pause(step: int) -> bool:
        return step - 1 in starts or validates_at(config, step - 1) or saves_at(config, step - 1)

    steady = [record for record in records if not follows_pause(record["step"])] or records
    stepping = (step.projected_steps or 0) * mean(record["seconds"] for record in steady)
    counts = dict(step.projected_pauses)
    if (period := 60 * config.checkpoint.every_minutes) and counts.get("save"):
        counts["save"] *= math.ceil(stepping / counts["save"] / period)
    pauses = provenance.FINISHED.read(run.finished).get("pause_seconds", {})
    seconds = stepping + sum(pause * counts.get(cause, 0) for cause, pause in pauses.items())
    tokens = (step.projected_steps or 0) * mean(
        each["tokens_per_second"] * each["seconds"] for each in steady
    )
    ranks, device = attempts[-1]["ranks"], attempts[-1]["device"]
    memory = max(record["memory_bytes"] for record in records)
    return Projection(step.name, ranks, device, tokens / seconds, memory, seconds * ranks / 3600)


def projection_table(found: Sequence[Projection]) -> Table:
    rows = [
        [
            each.run,
            f"{each.ranks} × {each.device}",
            f"{each.tokens_per_second:,.0f}",
            f"{each.memory_bytes / 2**30:.1f} GiB",
            f"{each.device_hours:,.2f}",
        ]
        for each in found
    ]
    unit = "rank-hours" if found[0].device.lower().startswith("cpu") else "GPU-hours"
    total = sum(each.device_hours for each in found)
    note = f"At this speed the study trains for {total:,.2f} {unit}. Evaluation comes on top."
    return Table("Smoke test", ("run", "ranks", "tokens/s", "memory a rank", f"projected {unit}"), rows, note)


def _recorded_state(record: Record, log: Path | None, job_is_gone: bool) -> str:
    if record.state in ("finished", "diverged"):
        return "waiting"  # Its output or its command has changed since.
    if record.job and job_is_gone:
        # A job that wrote something, yet never reached its command, failed in the site's set-up lines.
        in_setup = record.state == "waiting" and log is not None and logs.last_attempt(log)
        return "failed" if record.state == "failed" or in_setup else "cancelled"
    if record.job:
        return record.state
    return "stopped" if record.state == "running" and not _is_alive(record.process) else record.state


def _is_alive(process: Mapping[str, Any] | None) -> bool:
    """A process of another machine is taken at its word."""
    if process is None or process["host"] != socket.gethostname():
        return process is not None
    with suppress(psutil.Error):
        return abs(psutil.Process(process["pid"]).create_time() - process["start"]) < 2
    return False


def _training(step: Step) -> dict[str, Any]:
    output = Path(step.output)
    run = RunFolder(output.parent.parent if step.stops else output.parent)
    records = []
    for line in logs.last_lines(run.metrics):
        with suppress(ValueError):
            records.append(json.loads(line))
    if step.stops or not records or step.steps is None:
        return {}
    steady = [record for record in records if record["step"] > 1] or records  # The first step compiles.
    last, pace = records[-1], mean(record["seconds"] for record in steady)
    left = pace * (step.steps - last["step"])
    return {"done": last["step"], "total": step.steps, "loss": last["loss"], "seconds_left": left}


def _reported(log: Path) -> dict[str, Any]:
    """What the step's last progress line says."""
    for line in reversed(logs.last_attempt(log)):
        if match := logs.PROGRESS_LINE.search(line):
            done, total, days, hours, minutes, seconds = (int(n.replace(",", "")) for n in match.groups("0"))
            left = ((24 * days + hours) * 60 + minutes) * 60 + seconds if match[4] else None
            return {"done": done, "total": total, "seconds_left": left}
    return {}
