"""The flags and the flow that `study`, `demo`, `fetch` and `status` share."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import dropwhile
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.main import _command_name, parse
from trapezia.cli.train import parse_config
from trapezia.errors import UserError
from trapezia.files import read_json
from trapezia.lock import lock_folder
from trapezia.runs import RunFolder
from trapezia.study import logs, status
from trapezia.study.config import Study, load_study, parse_assignments, preset_names
from trapezia.study.folder import StudyFolder
from trapezia.study.local import run_here
from trapezia.study.steps import Step, due_steps, read_record
from trapezia.tables import Table
from trapezia.train.config import absolute_path as absolute


def add_study_flags(parser: ArgumentParser) -> None:
    presets = ", ".join(preset_names())
    parser.add_argument("--config", required=True, help=f"A study's YAML file, or a preset: {presets}.")
    add_set_flag(parser)


def add_set_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
        help="Change the study, as in train.steps=100.",
    )


def study_of(args: Namespace) -> Study:
    return load_study(args.config, overrides_of(args))


def overrides_of(args: Namespace) -> dict[str, Any]:
    return parse_assignments(args.set or []) | ({"seeds": args.seeds} if args.get("seeds") else {})


def folder_of(path: str) -> StudyFolder:
    return StudyFolder(Path(absolute(path)))


def parsed(steps: Sequence[Step]) -> list[tuple[str, Any]]:
    """Each step's command and flags, by the command's own parser, so that a wrong flag shows at once."""
    found = []
    for step in steps:
        try:
            _, flags = parse([step.private.get(word, word) for word in step.command])
        except (UserError, argparse.ArgumentError) as error:
            raise UserError(f"The step {step.name} cannot run: {error}") from error
        found.append((_command_name(step.command) or "", flags))
    return found


@contextmanager
def opened(
    study: Study, steps: Sequence[Step], folder: StudyFolder, *, offline: bool = False
) -> Iterator[None]:
    """Hold the study's folder, after every check that needs nothing to run."""
    from trapezia.study import inputs, opening

    commands = dict(zip((step.name for step in steps), parsed(steps), strict=True))
    due = [commands[step.name] for step in due_steps(steps, folder)]
    inputs.require_local_files(due, folder)
    if offline:
        inputs.require_staged(inputs.downloads(study.data, due))
    runs = {
        RunFolder(Path(flags.run_dir)): flags for command, flags in commands.values() if command == "train"
    }
    configs = {run: opening.check_run(parse_config(flags), run, folder) for run, flags in runs.items()}
    with lock_folder(folder.path):
        opening.open_study(study, steps, folder)
        if any(command == "train" for command, _ in due):
            opening.share_backend(configs, folder)
        yield


def run_locally(study: Study, steps: Sequence[Step], folder: StudyFolder) -> Result:
    _require_no_jobs(steps, folder)
    with opened(study, steps, folder):
        ran = run_here(steps, folder, study.parallel)
    report = steps[-1]
    printed = logs.last_attempt(folder.logs / str(read_record(folder.record(report.name)).log))
    comparison = dropwhile(logs.PROGRESS_LINE.search, printed)
    smoke = smoke_result(steps)
    data = {
        "out": str(folder.path),
        "ran": [step.name for step in ran],
        "report": report.output,
        **smoke.data,
    }
    if report.command[0] == "tracking":  # Its log also has the testing.
        stored = read_json(Path(report.output).with_suffix(".json"))
        data["scaled_accuracy"] = stored["scaled_accuracy"]
        return Result(data, [*smoke.shown, stored["summary"], f"Report: {report.output}"])
    return Result(data, [*smoke.shown, "\n".join(comparison) or f"Report: {report.output}"])


def smoke_result(steps: Sequence[Step]) -> Result:
    found = status.projections(steps)
    shown: list[Table | str] = [status.projection_table(found)] if found else []
    return Result({"smoke": [asdict(each) for each in found]}, shown)


def _require_no_jobs(steps: Sequence[Step], folder: StudyFolder) -> None:
    from trapezia.slurm.client import SlurmError
    from trapezia.slurm.submission import queued_jobs

    jobs = {}
    with suppress(SlurmError):  # The folder may have been copied from a cluster.
        jobs = queued_jobs(steps, folder)
    if jobs:
        raise UserError(f"Slurm holds {len(jobs)} jobs of {folder.path}. Add --slurm, or `scancel` them.")
