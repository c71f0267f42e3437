"""Check all that can be checked before a step runs, and make a folder the study's.

A mistake should show in seconds, and not after a day in the queue or at the end of training.
"""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trapezia.config import flatten_config
from trapezia.console import warn
from trapezia.data.manifest import is_prepared, read_manifest
from trapezia.data.media.parts import resolve_media_path
from trapezia.data.sources import list_local_files
from trapezia.errors import UserError, is_transient
from trapezia.eval.downloads import is_on_hub
from trapezia.eval.results import fingerprint
from trapezia.eval.user_code import code_file
from trapezia.files import write_text
from trapezia.lock import lock_folder
from trapezia.models.backend import CANDIDATES
from trapezia.runs import RunFolder
from trapezia.study import held_out
from trapezia.study.config import Study, StudyData
from trapezia.study.fetch import require_staged
from trapezia.study.folder import DESCRIPTION, StudyFolder
from trapezia.study.inputs import check_fixed_inputs, mark_edited_evaluations
from trapezia.study.primary import record_primary
from trapezia.study.sample import sample_text
from trapezia.study.steps import (
    SECRET_KEY,
    Evaluate,
    MakeStreams,
    ReadText,
    Select,
    Step,
    Train,
    describe_steps,
    expand_steps,
    find_due_steps,
    read_steps,
    resolve_step,
)
from trapezia.study.trunks import find_trunk, require_branch_point
from trapezia.train.backend import list_workloads, store_choice
from trapezia.train.config import TrainConfig
from trapezia.train.feed import open_sampler
from trapezia.train.provenance import read_previous_run
from trapezia.train.resolve import RunMismatch, check_run

NOT_DEFINING = ("parts", "books")  # These keys of `data` leave the tokens as they are.


@contextmanager
def open_study(
    study: Study, steps: Sequence[Step], folder: StudyFolder, *, offline: bool = False
) -> Iterator[None]:
    """Check the planned steps, store them in the folder, and hold its lock during the block.

    With `offline`, all that the steps would download must be staged.
    """
    due = expand_steps(find_due_steps(steps, folder))
    for step in due:
        _require_local_files(step, folder)
        if isinstance(step.action, Train):
            require_branch_point(step.action)
    if offline:
        require_staged(study.data, due)
    trainings = {
        step.action.run: step.action for step in expand_steps(steps) if isinstance(step.action, Train)
    }
    checked = {run: _check_training(training, study, folder) for run, training in trainings.items()}
    _check_deleted_trunks(trainings, study, folder)
    _require_validation(steps)
    with lock_folder(folder.path):
        _store_study(study, steps, folder)
        if any(step.trains and step.ranks for step in due):  # A stack has no ranks, and runs no backend.
            actions = [step.action for step in expand_steps(steps) if step.ranks]
            _share_backend([checked[each.run] for each in actions if isinstance(each, Train)], folder)
        yield


def check_prepared_data(folder: StudyFolder) -> None:
    """Check the data that a step has just made against the study's inputs, runs and evaluations."""
    steps, inputs = read_steps(folder), DESCRIPTION.read(folder.description).get("inputs", {})
    check_fixed_inputs([step for step in steps if step.makes_data(folder)], inputs, folder)
    _require_validation(steps)
    for training in (step.action for step in expand_steps(steps) if isinstance(step.action, Train)):
        path = training.config.data.path
        if path and Path(path).is_relative_to(folder.data) and (previous := read_previous_run(training.run)):
            # The stored config has the run's final context, and the step has the data's present path.
            config = replace(previous.config, data=replace(previous.config.data, path=path))
            if open_sampler(config).fingerprint != previous.provenance["data_fingerprint"]:
                raise UserError(
                    f"{folder.data} was prepared again, and has other tokens than {training.run.path} was "
                    "trained on.",
                    f"Restore that data, choose another --out, or delete {folder.runs}.",
                )
    held_out.check_documents(expand_steps(steps), expand_steps(find_due_steps(steps, folder)), folder)


# Local files


def _require_local_files(step: Step, folder: StudyFolder) -> None:
    places: dict[str, Sequence[str | None]] = {}
    match step.action:
        case ReadText(source, tokenizer):
            places = {"sources": source.locations, "tokenizer": [tokenizer]}
        case Train(config=config):
            places = {"probe.data": [config.probe.data], "init_from": [config.init_from]}
        case Evaluate() as action:
            places = {**action.inputs}
            for name in action.user_code:
                if (path := code_file(name)) and not Path(path).expanduser().is_file():
                    raise UserError(f"The step {step.name} cannot use '{name}': there is no file {path}.")
        case MakeStreams(clips, held_out_clips):
            # Unlike text, a clip is never a folder, a glob or a name on the hub.
            for key, names in (("data.clips", clips), ("data.held_out_clips", held_out_clips)):
                if missing := [name for name in names if not resolve_media_path(name).is_file()]:
                    raise UserError(
                        f"{key} names {missing[0]}, which is no file. List each video by its path."
                    )
    for flag, given in places.items():
        for place in filter(None, given):
            is_made_by_study = Path(place).is_relative_to(folder.path)
            if not (is_made_by_study or is_on_hub(place) or Path(place).expanduser().exists()):
                try:
                    list_local_files(place)  # It may be a glob.
                except UserError as error:
                    raise UserError(f"The step {step.name} cannot read its {flag}: {error}") from error


# Runs


def _check_training(training: Train, study: Study, folder: StudyFolder) -> TrainConfig:
    """Refuse what training would refuse, and return the run's config with its final model."""
    path = Path(training.config.data.path or "")
    is_study_data = path.is_relative_to(folder.data) or path.is_relative_to(folder.smoke.data)
    try:
        return check_run(training.config, data_ready=not is_study_data or is_prepared(str(path)))
    except RunMismatch as error:  # Its own hint is for a single run.
        # Finished branches would be kept, and reported as those of the new trunk.
        branches = "" if training.config.arm in study.arms else " and those of its branches"
        hint = f"Undo the change, delete that folder{branches}, or choose another --out."
        if assignments := _list_earlier_settings(training, study, folder):
            hint += f" To go on with the settings that it was begun with, add --set {shlex.join(assignments)}"
        raise UserError(error.problem, hint) from error


def _check_deleted_trunks(trainings: Mapping[RunFolder, Train], study: Study, folder: StudyFolder) -> None:
    """Refuse new settings for a trunk that is gone while branches of its old settings remain."""
    for run, training in trainings.items():
        source = find_trunk(training)
        if source is None or source[0] not in trainings or source[0].exists() or not run.checkpoint_steps():
            continue
        if assignments := _list_earlier_settings(trainings[source[0]], study, folder):
            raise UserError(
                f"{run.path} branched from a trunk with other settings: {shlex.join(assignments)}.",
                "Undo the change, delete that trunk's branches, or choose another --out.",
            )


def _list_earlier_settings(training: Train, study: Study, folder: StudyFolder) -> list[str]:
    """List the `--set` words that give a run its stored step's settings, as after a change to a preset."""
    stored = (
        [step.action for step in expand_steps(read_steps(folder))] if folder.description.is_file() else []
    )
    earlier = next((each for each in stored if isinstance(each, Train) and each.run == training.run), None)
    if earlier is None:
        return []
    arm, before, now = (
        str(training.config.arm),
        flatten_config(earlier.config),
        flatten_config(training.config),
    )
    in_grid = {key for cells in study.grid.values() for settings in cells.values() for key in settings}
    tuned = {
        key for cells in study.tuned_axes(arm).values() for settings in cells.values() for key in settings
    }
    place, own = (f"arms.{arm}", study.arms[arm]) if arm in study.arms else ("trunk", study.trunk or {})
    assignments = []
    for key, value in before.items():
        if value != now[key] and key not in (SECRET_KEY, "branch_from", *tuned, *in_grid.difference(own)):
            section = place if key in own else "train"
            text = value if isinstance(value, str) else json.dumps(value, separators=(",", ": "))
            assignments.append(f"{section}.{key}={text}")
    return assignments


def _require_validation(steps: Sequence[Step]) -> None:
    """Refuse to train candidates on prepared data that cannot validate them."""
    trainings = {step.name: step.action for step in expand_steps(steps) if isinstance(step.action, Train)}
    for selection in (step for step in steps if isinstance(step.action, Select)):
        path = next(iter(trainings[selection.needs[0]].config.data.weights), None)
        if path and is_prepared(path) and not read_manifest(Path(path).expanduser()).validation_tokens:
            raise UserError(
                f"{path} has no validation tokens, and tuning chooses on validation.",
                "Prepare it with --validation_tokens above 0.",
            )


def _share_backend(configs: Sequence[TrainConfig], folder: StudyFolder) -> None:
    """List what the runs ask of the scan. A run that has begun has chosen the backend for the rest."""
    list_workloads(folder.path, configs)
    for config in configs:
        if config.backend == "auto" and (previous := read_previous_run(config.run_folder)):
            for device, names in CANDIDATES.items():
                if previous.config.backend in names:
                    store_choice(folder.path, device, previous.config.backend)
                    return


# The folder


def _store_study(study: Study, steps: Sequence[Step], folder: StudyFolder) -> None:
    """Check that what the folder holds belongs to this study, and write the sample and the list of steps."""
    is_begun = folder.description.is_file()
    stored, earlier = (DESCRIPTION.read(folder.description), read_steps(folder)) if is_begun else ({}, [])
    if not is_begun:
        _check_unused(folder)
    primary = record_primary(study, stored.get("primary"), folder)
    mark_edited_evaluations(steps, earlier, folder)
    due = find_due_steps(steps, folder)
    sample = _take_sample(study.data, folder, is_needed=bool(due)) if study.data.is_sampled else ()
    data = _describe_data(study.data, sample)
    _check_same_data(stored.get("data", {}), data, study.data, folder)
    # A step that is due may become any of its candidates. One that is not is the chosen one.
    names = {step.name for step in due}
    settled, due = [resolve_step(step) for step in steps if step.name not in names], expand_steps(due)
    inputs = check_fixed_inputs([*settled, *due], stored.get("inputs", {}), folder)
    held_out.check_files(expand_steps(steps), due, inputs, folder)
    if "inputs" not in stored and inputs and is_prepared(folder.data):
        warn(f"An earlier version began {folder.path}, and kept no digests. Edits show only from now on.")

    listed = list(steps)
    if steps[-1].is_smoke(folder):  # `status` goes on showing the real study after a smoke test alone.
        real = [step for step in earlier if not step.is_smoke(folder)]
        listed = list({step.name: step for step in [*steps, *real]}.values())
    description = {
        "folder": str(folder.path),
        "data": data,
        "inputs": inputs,
        "primary": primary,
        "steps": describe_steps(listed),
    }
    DESCRIPTION.write(folder.description, description)
    for path, text in zip((folder.sample, folder.held_out), sample, strict=False):
        if text and not (path.is_file() and path.read_text(encoding="utf-8") == text):
            write_text(path, text)
    for name, text in {name: text for step in due for name, text in step.private.items()}.items():
        write_text(Path(name), text, private=True)
    folder.logs.mkdir(exist_ok=True)
    held_out.check_documents(expand_steps(steps), due, folder)


def _check_unused(folder: StudyFolder) -> None:
    written = (
        *(folder.sample.parent, folder.tokenizer, folder.data, folder.runs, folder.smoke.path),
        *(folder.records, folder.submissions, folder.baselines, *folder.path.glob("report.*")),
    )
    if taken := [path for path in written if path.exists()]:
        raise UserError(
            f"{folder.path} is not a study, and one would write to {taken[0]}.", "Choose another --out."
        )


def _take_sample(data: StudyData, folder: StudyFolder, *, is_needed: bool) -> tuple[str, ...]:
    """A finished study keeps its sample, even if the sources can no longer be read."""
    try:
        return sample_text(data)
    except UserError as error:
        if is_needed or is_transient(error) or not folder.sample.is_file():
            raise
        warn(f"The study is finished, and its text could not be checked: {error}")
        paths = folder.sample, folder.held_out
        return tuple(path.read_text(encoding="utf-8") if path.is_file() else "" for path in paths)


def _describe_data(data: StudyData, sample: Sequence[str]) -> dict[str, Any]:
    """Give the settings that define the prepared data, as `study.json` gives them back."""
    described = {key: value for key, value in asdict(data).items() if key not in NOT_DEFINING}
    return described | {
        "sources": f"text {fingerprint(sample)}" if sample else " ".join(data.sources),
        "clips": list(data.clips),
        "held_out_clips": list(data.held_out_clips),
    }


def _check_same_data(
    before: dict[str, Any], now: dict[str, Any], data: StudyData, folder: StudyFolder
) -> None:
    """The settings of the data may change only until something has been made from them."""
    if not (changed := [key for key in now if before.get(key, now[key]) != now[key]]):
        return
    paths = folder.tokenizer, folder.data, folder.runs, folder.smoke.data
    if made := [path for path in paths if path.is_file() or (path.is_dir() and any(path.iterdir()))]:
        key = "hold_out" if "hold_out" in changed else changed[0]
        cause = f"data.{key} is {before[key]} there and {now[key]} here"
        if key == "sources" and data.is_sampled:
            cause = f"the text of data.sources, {' '.join(data.sources)}, is not what it was begun with"
        raise UserError(
            f"{folder.path} holds a study of other data: {cause}.",
            f"Choose another --out, or delete {', '.join(map(str, made))}.",
        )
