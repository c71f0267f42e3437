"""A step is one command. Its record says how far it has come, whichever executor ran it."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Literal

from trapezia.eval.results import fingerprint
from trapezia.files import Format
from trapezia.runs import RunFolder
from trapezia.study.folder import StudyFolder

RECORD = Format("trapezia.step", 1)
CONTENT = "content:"  # begins a stamp. Those of version 0.2.0, of sizes and times, are 16 hex digits.
ALLOW_EDITED = "--allow_edited_mixer"
# These make no step due: one changes no result, and the other repeats what a report's `needs` say.
OUTSIDE_KEY = (ALLOW_EDITED, "--evaluations")

State = Literal["waiting", "running", "stopped", "failed", "diverged", "finished"]


@dataclass(frozen=True)
class Step:
    """Every command continues where it stopped, and does nothing once it is finished.

    Args:
        name: Unique in the study.
        command: The words after `trapezia`.
        output: A path that exists when the step is finished.
        needs: The steps that must finish first.
        ranks: Processes, one a GPU. None for one process that needs no GPU.
        array: Steps that share this are one Slurm array. They have equal ranks, and start together.
        stops: The command ends by stopping at `output`, which counts as success.
        summary: It is done again whenever a step that it needs is.
        steps: Optimiser steps, if it trains.
        projected_steps: In a smoke test, the optimiser steps of the runs that it stands for.
        projected_pauses: How many times as long those runs validate, save and probe as it does once.
        stamps: A digest of each of the user's files and folders that it evaluates, or of the mixer's code.
        held_out: What it scores must not be among its run's training text.
        private: The text of each file that the command names in place of settings that may be secret.
    """

    name: str
    command: Sequence[str]
    output: str
    needs: Sequence[str] = ()
    ranks: int | None = None
    array: str | None = None
    stops: bool = False
    summary: bool = False
    steps: int | None = None
    projected_steps: int | None = None
    projected_pauses: Mapping[str, float] = field(default_factory=dict)
    stamps: Mapping[str, str] = field(default_factory=dict)
    held_out: bool = True
    private: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def trains(self) -> bool:
        return self.command[0] == "train"

    @property
    def command_line(self) -> str:
        return shlex.join(["trapezia", *self.command])

    def is_smoke(self, folder: StudyFolder) -> bool:
        return Path(self.output).is_relative_to(folder.smoke.path)

    def makes_data(self, folder: StudyFolder) -> bool:
        return folder.is_data_mark(Path(self.output))

    def key(self, folder: StudyFolder) -> str:
        """Changes with the command and the ranks, but not when the study's folder moves."""
        words = [word.replace(str(folder.path), "") for word in self.command]
        for flag in set(OUTSIDE_KEY).intersection(words):
            start = words.index(flag)
            del words[start : start + 1 + len(flag_values(words, flag))]
        return fingerprint([json.dumps([words, self.ranks, self.summary and self.needs])])


@dataclass(frozen=True)
class Record:
    state: State = "waiting"
    key: str = ""  # of the step as it was started or submitted
    log: str | None = None  # its name, among the study's logs
    job: str | None = None  # on Slurm
    job_name: str | None = None  # tells the job from a later one with its id
    process: dict[str, Any] | None = None  # host, pid and start, when it runs here
    fruitless: int = 0  # attempts in a row that saved nothing
    stamps: Mapping[str, str] = field(default_factory=dict)  # the step's, beside `key`

    def is_for(self, step: Step, folder: StudyFolder) -> bool:
        """Neither the step's command nor what it reads has changed since."""
        own = {
            place: stamp for place, stamp in self.stamps.items() if not re.fullmatch("[0-9a-f]{16}", stamp)
        }
        edited = any(own.get(place, stamp) != stamp for place, stamp in step.stamps.items())
        return self.key == step.key(folder) and not edited


def read_record(path: Path) -> Record:
    stored = RECORD.read(path) if path.is_file() else {}
    return Record(**{each.name: stored[each.name] for each in fields(Record) if each.name in stored})


def write_record(path: Path, record: Record) -> None:
    RECORD.write(path, asdict(record))


def update_record(path: Path, **changes: Any) -> None:
    write_record(path, replace(read_record(path), **changes))


def flag_value(command: Sequence[str], flag: str) -> str | None:
    """The last value of `--flag VALUE` or `--flag=VALUE`."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return dict(pairwise(words)).get(flag)


def flag_values(command: Sequence[str], flag: str) -> list[str]:
    """The words after `--flag`, up to the next flag."""
    if flag in command:
        return operands(command[command.index(flag) + 1 :])
    return list(filter(None, [flag_value(command, flag)]))


def operands(words: Sequence[str]) -> list[str]:
    """The words before the first flag."""
    return list(takewhile(lambda word: not word.startswith("--"), words))


def run_of_command(command: Sequence[str]) -> RunFolder | None:
    """The run that a step's command trains or evaluates."""
    path = command[2] if command[0] in ("eval", "probe") else flag_value(command, "--run_dir")
    return RunFolder(Path(path)) if path else None


def divergence_of(command: Sequence[str]) -> str | None:
    """How the command's run has diverged, if it has. The command then has nothing left to do."""
    run = run_of_command(command)
    return run.divergence() if run else None


def divergences(steps: Sequence[Step]) -> dict[str, str]:
    """`divergence_of` the steps that have one, by name. Each run's metrics are read once."""
    judge = cache(RunFolder.divergence)
    runs = {step.name: run_of_command(step.command) for step in steps}
    return {name: reason for name, run in runs.items() if run and (reason := judge(run))}


def is_finished(step: Step, folder: StudyFolder) -> bool:
    if not Path(step.output).exists():
        return False
    # A run is held against its own config, so that changing batch.micro does not queue it again.
    if step.trains:
        return True
    record = read_record(folder.record(step.name))
    return record.state == "finished" and record.is_for(step, folder)


def due_steps(steps: Sequence[Step], folder: StudyFolder) -> list[Step]:
    """What is left to do, in order. Data that was deleted is made again only if a step still needs it."""
    left = [step for step in steps if not is_finished(step, folder)]
    unfinished = {step.name for step in left} - divergences(left).keys()
    for step in steps:
        if step.summary and unfinished.intersection(step.needs):
            unfinished.add(step.name)
    wanted = {step.name for step in steps} - {name for step in steps for name in step.needs}
    for step in reversed(steps):
        if step.name in wanted and step.name in unfinished:
            wanted.update(step.needs)
    return [step for step in steps if step.name in wanted and step.name in unfinished]
