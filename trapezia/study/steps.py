"""The steps of a study, and which of them are left to do.

A step is one `trapezia` command. Its words are what `study.json` stores and what an executor runs. All other
code looks at its typed `action`. `parse_action` recovers that from the words, for a step that was stored.

A step that follows a selection has a command for each of its `candidates`, all fixed beforehand.
`resolve_step` gives that of the chosen one.
"""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from trapezia.config import parse_settings
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.registry import find_evaluator
from trapezia.eval.results import fingerprint
from trapezia.eval.user_code import is_user_code
from trapezia.runs import RunFolder
from trapezia.selection import read_selection
from trapezia.study.config import SOURCE_KEYS
from trapezia.study.folder import DESCRIPTION, Record, StudyFolder, read_record
from trapezia.train.config import TrainConfig, load_config, preset_names
from trapezia.train.stack.sweep import has_ended, list_sweep

CONTENT = "content:"  # begins a stamp. Those of version 0.2.0, of sizes and times, are 16 hex digits.
SECRET_KEY = "deepspeed.settings"  # It may hold the key of a logging service.
INTERVENTION_FLAGS = ("intervention", "conditions")
# These flags make no step due: one changes no result, and the other repeats what a report's `needs` say.
FLAGS_OUTSIDE_KEY = ("--allow_edited_mixer", "--evaluations")
NONE_CHOSEN = "Every candidate has diverged."
PRESET_NAMES = frozenset(preset_names())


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
        if self.preset not in PRESET_NAMES:  # A user's file may be edited.
            return load_config(self.preset, self.settings)
        # A study may have thousands of runs, whose seeds and folders are not worth a load each.
        own = {key: self.settings[key] for key in ("seed", "run_dir") if key in self.settings}
        shared = {key: value for key, value in self.settings.items() if key not in own}
        config = _load_preset(self.preset, json.dumps(shared, default=str))
        return replace(config, **parse_settings(TrainConfig, own), stated=config.stated.union(own))

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.settings.get("run_dir") or self.config.run_dir or "").expanduser())


@lru_cache(maxsize=1024)
def _load_preset(preset: str, settings_json: str) -> TrainConfig:
    return load_config(preset, json.loads(settings_json))


@dataclass(frozen=True)
class Stack:
    """Train every rate with every seed in one process. The fields from `out` on are those of `list_sweep`."""

    preset: str
    settings: Mapping[str, Any] = field(repr=False)  # those that its runs share
    out: Path
    seeds: Sequence[int | str]
    rates: Sequence[float | str] = ()
    names: Sequence[str] = ()

    @cached_property
    def trainings(self) -> list[Train]:
        own = list_sweep(self.out, self.seeds, self.rates, self.names)
        return [Train(self.preset, {**self.settings, **each}) for each in own]

    @property
    def runs(self) -> list[RunFolder]:
        return [training.run for training in self.trainings]

    @property
    def has_ended(self) -> bool:
        return all(map(has_ended, self.runs))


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
    def baseline(self) -> str | None:
        """The folder or hub id of the pretrained model, if it evaluates one. A run's step has no `out`."""
        return str(self.run.path) if "out" in self.flags else None

    @property
    def inputs(self) -> dict[str, list[str]]:
        """The files, folders, globs and hub names that it reads, by flag."""
        tokenizer = {"tokenizer": [str(self.flags["tokenizer"])]} if self.flags.get("tokenizer") else {}
        model = {"model": [self.baseline]} if self.baseline else {}
        return model | tokenizer | self.evaluator.inputs(self.options)

    @property
    def user_code(self) -> list[str]:
        """The user's own evaluator and interventions, as FILE.py:name or module:name."""
        names = [self.command.partition(" ")[2]]
        for value in filter(None, map(self.flags.get, INTERVENTION_FLAGS)):
            names += map(str, value) if isinstance(value, list | tuple) else [str(value)]
        return list(filter(is_user_code, names))


@dataclass(frozen=True)
class Select:
    """Choose among the candidates of a tuned arm, and write the selection to `path`."""

    path: Path


Action = ReadText | MakeStreams | Train | Stack | Evaluate | Select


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
        case ["stack"]:
            sweep = [flags.get(name, []) for name in ("seeds", "rates", "names")]
            shared = {
                key: values[key] for key in values.keys() - {"config", "out", "seeds", "rates", "names"}
            }
            return Stack(values.get("config", ""), shared, Path(str(values.get("out", ""))), *sweep)
        case ["select", *_]:
            return Select(Path(values.get("out", "")).expanduser())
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


def format_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Ready training settings for `format_flags`. One may have to be put back to false or to nothing."""
    return {
        key: json.dumps(value) if isinstance(value, bool | dict | None) or value == () else value
        for key, value in settings.items()
    }


# Steps


@dataclass(frozen=True)
class Step:
    """One command of a study. It continues where it stopped, and does nothing once it is finished.

    Args:
        name: Unique in the study.
        command: The words after `trapezia`. Their order is part of `key`, so it must never change.
        output: A path that exists when the step is finished. A stack's is the folder of its runs.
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
        candidates: If the step follows a selection, what it is for each candidate that may be chosen. It
            then has no command or action of its own, and `output` is the selection's file.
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
    candidates: Mapping[str, "Step"] = field(default_factory=dict, repr=False)

    @property
    def trains(self) -> bool:
        return isinstance(self.action, Train)

    @property
    def is_stack(self) -> bool:
        return any(isinstance(each.action, Stack) for each in (self, *self.candidates.values()))

    @property
    def command_line(self) -> str:
        if self.candidates:
            name, first = next(iter(self.candidates.items()))
            return f"{first.command_line}  # if {name} is chosen"
        return shlex.join(["trapezia", *self.command])

    def is_smoke(self, folder: StudyFolder) -> bool:
        return Path(self.output).is_relative_to(folder.smoke.path)

    def makes_data(self, folder: StudyFolder) -> bool:
        return folder.is_data_marker(Path(self.output))

    def key(self, folder: StudyFolder) -> str:
        """Digest the command and the ranks, in a way that stays the same when the study's folder moves."""
        if self.candidates:
            return fingerprint(f"{name} {step.key(folder)}" for name, step in self.candidates.items())
        words = [word.replace(str(folder.path), "") for word in self.command]
        for flag in set(FLAGS_OUTSIDE_KEY).intersection(words):
            start = words.index(flag)
            values = list(takewhile(lambda word: not word.startswith("--"), words[start + 1 :]))
            del words[start : start + 1 + len(values)]
        return fingerprint([json.dumps([words, self.ranks, self.summary and self.needs])])


STORED_FIELDS = [each.name for each in fields(Step) if each.name not in ("action", "private", "candidates")]


def follow_selection(name: str, selection: Step, candidates: Mapping[str, Step], **fields: Any) -> Step:
    """Make the step that will be whichever of `candidates` the step `selection` chooses."""
    steps = candidates.values()
    return Step(
        name,
        command=(),
        output=selection.output,
        needs=list(dict.fromkeys([selection.name, *(need for step in steps for need in step.needs)])),
        ranks=next(iter(steps)).ranks,
        private={path: text for step in steps for path, text in step.private.items()},
        candidates=candidates,
        **fields,
    )


def resolve_step(step: Step) -> Step:
    """Give the chosen candidate's step under this one's name, or this step while it has none to give."""
    if not (step.candidates and Path(step.output).is_file()):
        return step
    chosen = step.candidates.get(read_selection(Path(step.output)).chosen or "")
    return replace(chosen, name=step.name) if chosen else step


def expand_steps(steps: Sequence[Step]) -> list[Step]:
    """List all that the steps may do, whichever candidates are chosen. A stack gives a step a run."""

    def unstack(step: Step) -> list[Step]:
        if not isinstance(step.action, Stack):
            return [step]
        return [replace(step, action=each, output=str(each.run.finished)) for each in step.action.trainings]

    return [one for step in steps for each in step.candidates.values() or [step] for one in unstack(each)]


def describe_steps(steps: Sequence[Step]) -> list[dict[str, Any]]:
    """Turn steps into the form that `study.json` stores."""
    return list(map(_describe_step, steps))


def _describe_step(step: Step) -> dict[str, Any]:
    stored = {name: getattr(step, name) for name in STORED_FIELDS}
    if step.candidates:
        stored["candidates"] = {name: _describe_step(each) for name, each in step.candidates.items()}
    return stored


def read_steps(folder: StudyFolder) -> list[Step]:
    """Read a study's steps, with paths that follow the folder if it was moved or copied."""
    if not folder.description.is_file():
        raise UserError(f"{folder.path} holds no study.", "Name a folder that `trapezia study --out` wrote.")
    description = DESCRIPTION.read(folder.description)

    def relocate(text: str) -> str:
        return text.replace(description["folder"], str(folder.path))

    def read_step(stored: Mapping[str, Any]) -> Step:
        values = {name: stored[name] for name in STORED_FIELDS if name in stored}
        values |= {"command": [*map(relocate, stored["command"])], "output": relocate(stored["output"])}
        candidates = {name: read_step(each) for name, each in stored.get("candidates", {}).items()}
        return Step(**values, action=parse_action(values["command"]), candidates=candidates)

    return list(map(read_step, description["steps"]))


def replace_steps(steps: Sequence[Step], folder: StudyFolder) -> None:
    """Replace the list of steps in `study.json`."""
    description = DESCRIPTION.read(folder.description)
    DESCRIPTION.write(folder.description, description | {"steps": describe_steps(steps)})


# What is left to do


def find_due_steps(steps: Sequence[Step], folder: StudyFolder) -> list[Step]:
    """List the steps that must run, in order. Deleted data is made again only if a step still needs it."""
    left = [step for step in steps if not is_finished(step, folder)]
    unfinished = {step.name for step in left} - find_divergences(left).keys()
    open_choices = set()
    for step in steps:
        waits = bool(unfinished.intersection(step.needs))
        if (step.summary and waits) or (step.candidates and step.output in open_choices):
            unfinished.add(step.name)
        if isinstance(step.action, Select) and step.name in unfinished and (waits or _may_choose_anew(step)):
            open_choices.add(step.output)
    wanted = {step.name for step in steps} - {name for step in steps for name in step.needs}
    for step in reversed(steps):
        if step.name in wanted and step.name in unfinished:
            wanted.update(step.needs)
    return [step for step in steps if step.name in wanted and step.name in unfinished]


def _may_choose_anew(step: Step) -> bool:
    """Whether a selection that is due may come out otherwise. It cannot if only the other seeds are new."""
    if not Path(step.output).is_file():
        return True
    selection, runs = read_selection(Path(step.output)), split_command(step.command)[0][1:]
    figures = {path: figure for each in selection.candidates for path, figure in each.figures.items()}
    if [path.resolve() for path in figures] != [Path(run).resolve() for run in runs]:
        return True
    for path, figure in figures.items():  # A run may have been trained again.
        records = (run := RunFolder(path)).read_metrics()
        found = [None] if run.divergence(records) else [each.get(selection.metric, "") for each in records]
        if figure not in found:
            return True
    return not selection.candidates


def is_finished(step: Step, folder: StudyFolder) -> bool:
    chosen = resolve_step(step)
    if chosen.candidates or not Path(chosen.output).exists():
        return False
    # A run is compared with its own config instead, so that changing batch.micro does not queue it again.
    if chosen.trains:
        return True
    if isinstance(chosen.action, Stack):
        return chosen.action.has_ended
    record = read_record(folder.record(step.name))
    if step.candidates:  # New candidates change its own key, and may leave the choice as it was.
        return record.finished_as == chosen.key(folder) and not _is_edited(record, step)
    return record.state == "finished" and is_up_to_date(record, step, folder)


def is_up_to_date(record: Record, step: Step, folder: StudyFolder) -> bool:
    """Whether the step's command, and what it reads, are as they were when the record was made."""
    return record.key == step.key(folder) and not _is_edited(record, step)


def _is_edited(record: Record, step: Step) -> bool:
    recorded = {place: stamp for place, stamp in record.stamps.items() if stamp.startswith(CONTENT)}
    return any(recorded.get(place, stamp) != stamp for place, stamp in step.stamps.items())


def make_waiting_record(step: Step, folder: StudyFolder, **fields: Any) -> Record:
    """Make the record of a step that is about to be run or submitted."""
    if step.candidates and not _is_edited(earlier := read_record(folder.record(step.name)), step):
        fields["finished_as"] = earlier.finished_as
    return Record(key=step.key(folder), stamps=step.stamps, **fields)


def find_divergence(action: Action | None) -> str | None:
    """Say how the run that an action trains or evaluates has diverged. Nothing is left to do then."""
    return action.run.divergence() if isinstance(action, Train | Evaluate) else None


def find_divergences(steps: Sequence[Step]) -> dict[str, str]:
    """Apply `find_divergence` to many steps, by name, and read each run's metrics only once."""
    judge: Callable[[RunFolder], str | None] = cache(RunFolder.divergence)
    found = {}
    for step in map(resolve_step, steps):
        if isinstance(step.action, Train | Evaluate) and (reason := judge(step.action.run)):
            found[step.name] = reason
        elif step.candidates and Path(step.output).is_file() and not read_selection(Path(step.output)).chosen:
            found[step.name] = NONE_CHOSEN
    return found
