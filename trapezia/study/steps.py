"""The steps of a study, and which of them are left to do.

A step is one `trapezia` command. Its words are what `study.json` stores and what an executor runs. All other
code looks at its typed `action`. `parse_action` recovers that from the words, for a step that was stored.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.registry import find_evaluator
from trapezia.eval.results import fingerprint
from trapezia.eval.user_code import is_user_code
from trapezia.runs import RunFolder
from trapezia.study.config import SOURCE_KEYS
from trapezia.study.folder import DESCRIPTION, Record, StudyFolder, read_record
from trapezia.train.config import TrainConfig, load_config

CONTENT = "content:"  # begins a stamp. Those of version 0.2.0, of sizes and times, are 16 hex digits.
SECRET_KEY = "deepspeed.settings"  # It may hold the key of a logging service.
INTERVENTION_FLAGS = ("intervention", "conditions")
# These flags make no step due: one changes no result, and the other repeats what a report's `needs` say.
FLAGS_OUTSIDE_KEY = ("--allow_edited_mixer", "--evaluations")


# Actions


@dataclass(frozen=True)
class ReadText:
    """Train a tokenizer on some text, or prepare that text with one."""

    source: Source
    tokenizer: str | None = None


@dataclass(frozen=True)
class MakeStreams:
    """Make the media streams of an Aperture task."""

    clips: Sequence[str]
    held_out_clips: Sequence[str]


@dataclass(frozen=True)
class Train:
    """Train one run, with `settings` by dotted key over a preset."""

    preset: str
    settings: Mapping[str, Any] = field(repr=False)

    @cached_property
    def config(self) -> TrainConfig:
        return load_config(self.preset, self.settings)

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.settings.get("run_dir") or self.config.run_dir or "").expanduser())


@dataclass(frozen=True)
class Evaluate:
    """Evaluate one run. Only `evaluator` and `options` import the evaluator, which may be the user's code."""

    command: str  # such as "eval pg19"
    run: RunFolder
    flags: Mapping[str, Any]

    @cached_property
    def evaluator(self) -> Evaluator[Any]:
        return find_evaluator(self.command)

    @cached_property
    def options(self) -> Any:
        return self.evaluator.parse_flags(self.flags)[0]

    @property
    def inputs(self) -> dict[str, list[str]]:
        """The files, folders, globs and hub names that it reads, by flag."""
        tokenizer = {"tokenizer": [str(self.flags["tokenizer"])]} if self.flags.get("tokenizer") else {}
        return tokenizer | self.evaluator.inputs(self.options)

    @property
    def user_code(self) -> list[str]:
        """The user's own evaluator and interventions, as FILE.py:name or module:name."""
        names = [self.command.partition(" ")[2]]
        for value in filter(None, map(self.flags.get, INTERVENTION_FLAGS)):
            names += map(str, value) if isinstance(value, list | tuple) else [str(value)]
        return list(filter(is_user_code, names))


Action = ReadText | MakeStreams | Train | Evaluate


def parse_action(command: Sequence[str]) -> Action | None:
    """Recover the action of a stored command, or of one that a job script names. This validates nothing."""
    words, flags = split_command(command)
    values: dict[str, Any] = {
        name: given[0] if len(given) == 1 else given or True for name, given in flags.items()
    }
    match words:
        case ["tokenizer" | "prepare", *locations]:
            source = Source(tuple(locations), **{key: values.get(key) for key in SOURCE_KEYS})
            return ReadText(source, values.get("tokenizer"))
        case ["aperture", "streams", *_]:
            return MakeStreams(flags.get("clips", ()), flags.get("held_out_clips", ()))
        case ["train"]:
            values.pop(SECRET_KEY, None)  # It names a private file, which nothing that reads steps needs.
            return Train(values.pop("config", ""), values)
        case ["eval" | "probe" as group, name, run, *_]:
            return Evaluate(f"{group} {name}", RunFolder(Path(run).expanduser()), values)
    return None


def split_command(command: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Split a command into the words before its first flag, and the values of each flag."""
    words: list[str] = []
    flags: dict[str, list[str]] = {}
    values = words
    for word in command:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = flags[name] = [value] if equals else []
        else:
            values.append(word)
    return words, flags


def format_flags(values: Mapping[str, Any]) -> list[str]:
    """Spell out flags in the given order. True is a bare flag, and None and False are left out."""
    words = []
    for name, value in values.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *map(str, value)]
        elif value is not None and value is not False:
            words += [f"--{name}={value}"] if str(value).startswith("-") else [f"--{name}", str(value)]
    return words


# Steps


@dataclass(frozen=True)
class Step:
    """One command of a study. It continues where it stopped, and does nothing once it is finished.

    Args:
        name: Unique in the study.
        command: The words after `trapezia`. Their order is part of `key`, so it must never change.
        output: A path that exists when the step is finished.
        needs: The names of the steps that must finish first.
        ranks: The number of processes, one a GPU. None means one process that needs no GPU.
        array: Steps that share this name are one Slurm array. They have equal ranks, and start together.
        stops: The command ends by stopping at `output`, which counts as success.
        summary: The step is done again whenever a step that it needs is.
        steps: The number of optimiser steps, if it trains.
        projected_steps: In a smoke test, the optimiser steps of the real runs that it stands for.
        projected_pauses: The time that those runs take to validate, save and probe, in units of one of
            this run's validations, saves and probes.
        stamps: A digest of each of the user's files and folders that it evaluates, or of the mixer's code.
        held_out: What it scores must not be among its run's training text.
        action: What the command does. None for a report, which reads only what other steps wrote.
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
    action: Action | None = field(default=None, compare=False, repr=False)
    private: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def trains(self) -> bool:
        return isinstance(self.action, Train)

    @property
    def command_line(self) -> str:
        return shlex.join(["trapezia", *self.command])

    def is_smoke(self, folder: StudyFolder) -> bool:
        return Path(self.output).is_relative_to(folder.smoke.path)

    def makes_data(self, folder: StudyFolder) -> bool:
        return folder.is_data_marker(Path(self.output))

    def key(self, folder: StudyFolder) -> str:
        """Digest the command and the ranks, in a way that stays the same when the study's folder moves."""
        words = [word.replace(str(folder.path), "") for word in self.command]
        for flag in set(FLAGS_OUTSIDE_KEY).intersection(words):
            start = words.index(flag)
            values = list(takewhile(lambda word: not word.startswith("--"), words[start + 1 :]))
            del words[start : start + 1 + len(values)]
        return fingerprint([json.dumps([words, self.ranks, self.summary and self.needs])])


STORED_FIELDS = [each.name for each in fields(Step) if each.name not in ("action", "private")]


def describe_steps(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """Turn steps into the form that `study.json` stores."""
    return [{name: getattr(step, name) for name in STORED_FIELDS} for step in steps]


def read_steps(folder: StudyFolder) -> list[Step]:
    """Read a study's steps, with paths that follow the folder if it was moved or copied."""
    if not folder.description.is_file():
        raise UserError(f"{folder.path} holds no study.", "Name a folder that `trapezia study --out` wrote.")
    description, steps = DESCRIPTION.read(folder.description), []

    def relocate(text: str) -> str:
        return text.replace(description["folder"], str(folder.path))

    for stored in description["steps"]:
        values = {name: stored[name] for name in STORED_FIELDS if name in stored}
        values |= {"command": [*map(relocate, stored["command"])], "output": relocate(stored["output"])}
        steps.append(Step(**values, action=parse_action(values["command"])))
    return steps


def replace_steps(steps: Sequence[Step], folder: StudyFolder) -> None:
    """Replace the list of steps in `study.json`."""
    description = DESCRIPTION.read(folder.description)
    DESCRIPTION.write(folder.description, description | {"steps": describe_steps(steps)})


# What is left to do


def find_due_steps(steps: Sequence[Step], folder: StudyFolder) -> list[Step]:
    """List the steps that must run, in order. Deleted data is made again only if a step still needs it."""
    left = [step for step in steps if not is_finished(step, folder)]
    unfinished = {step.name for step in left} - find_divergences(left).keys()
    for step in steps:
        if step.summary and unfinished.intersection(step.needs):
            unfinished.add(step.name)
    wanted = {step.name for step in steps} - {name for step in steps for name in step.needs}
    for step in reversed(steps):
        if step.name in wanted and step.name in unfinished:
            wanted.update(step.needs)
    return [step for step in steps if step.name in wanted and step.name in unfinished]


def is_finished(step: Step, folder: StudyFolder) -> bool:
    if not Path(step.output).exists():
        return False
    # A run is compared with its own config instead, so that changing batch.micro does not queue it again.
    if step.trains:
        return True
    record = read_record(folder.record(step.name))
    return record.state == "finished" and is_up_to_date(record, step, folder)


def is_up_to_date(record: Record, step: Step, folder: StudyFolder) -> bool:
    """Whether the step's command, and what it reads, are as they were when the record was made."""
    recorded = {place: stamp for place, stamp in record.stamps.items() if stamp.startswith(CONTENT)}
    is_edited = any(recorded.get(place, stamp) != stamp for place, stamp in step.stamps.items())
    return record.key == step.key(folder) and not is_edited


def find_divergence(action: Action | None) -> str | None:
    """Say how the run that an action trains or evaluates has diverged. Nothing is left to do then."""
    return action.run.divergence() if isinstance(action, Train | Evaluate) else None


def find_divergences(steps: Sequence[Step]) -> dict[str, str]:
    """Apply `find_divergence` to many steps, by name, and read each run's metrics only once."""
    judge = cache(RunFolder.divergence)
    runs = {step.name: step.action.run for step in steps if isinstance(step.action, Train | Evaluate)}
    return {name: reason for name, run in runs.items() if (reason := judge(run))}
