"""Making a folder a study's, after checking that what it holds belongs to that study."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from trapezia.console import warn
from trapezia.data.manifest import is_prepared
from trapezia.errors import UserError, is_transient
from trapezia.eval.results import fingerprint
from trapezia.files import Format, write_text
from trapezia.models.backend import CANDIDATES
from trapezia.runs import RunFolder
from trapezia.study import held_out
from trapezia.study.changes import check_inputs, mark_edited_evaluations
from trapezia.study.config import Study, StudyData
from trapezia.study.folder import StudyFolder
from trapezia.study.sample import is_sampled, sample_text
from trapezia.study.stamps import Digests
from trapezia.study.steps import Step, due_steps, flag_value, operands, run_of_command
from trapezia.train import backend, provenance, resolve
from trapezia.train.config import TrainConfig
from trapezia.train.feed import open_sampler

DESCRIPTION = Format("trapezia.study", 1)
NOT_DEFINING = ("parts", "books")  # These leave the tokens as they are.


def open_study(study: Study, steps: Sequence[Step], folder: StudyFolder) -> None:
    """Check the inputs, and write the sample and the list of steps. The caller holds the folder's lock."""
    is_begun = folder.description.is_file()
    stored, earlier = (DESCRIPTION.read(folder.description), read_steps(folder)) if is_begun else ({}, [])
    if not is_begun:
        _check_unused(folder)
    mark_edited_evaluations(steps, earlier, folder)
    due = due_steps(steps, folder)
    texts = _sample(study.data, folder, is_needed=bool(due)) if is_sampled(study.data) else ()
    data = {key: value for key, value in asdict(study.data).items() if key not in NOT_DEFINING}
    data["sources"] = f"text {fingerprint(texts)}" if texts else " ".join(study.data.sources)
    data |= {key: list(data[key]) for key in ("clips", "held_out_clips")}  # as JSON gives them back
    _check_same_data(folder, stored.get("data", {}), data, study.data)
    inputs = check_inputs(steps, stored.get("inputs", {}), folder)
    _check_held_out_files(steps, due, inputs, folder)
    if "inputs" not in stored and inputs and is_prepared(folder.data):
        warn(f"An earlier version began {folder.path}, and kept no digests. Edits show only from now on.")

    listed = list(steps)
    if steps[-1].is_smoke(folder):
        rest = [step for step in earlier if not step.is_smoke(folder)]
        listed = list({step.name: step for step in [*steps, *rest]}.values())
    described = _described(listed)
    DESCRIPTION.write(
        folder.description, {"folder": str(folder.path), "data": data, "inputs": inputs, "steps": described}
    )
    for path, text in zip((folder.sample, folder.held_out), texts, strict=False):
        if text and not (path.is_file() and path.read_text(encoding="utf-8") == text):
            write_text(path, text)
    for place, text in {place: text for step in due for place, text in step.private.items()}.items():
        write_text(Path(place), text, private=True)
    folder.logs.mkdir(exist_ok=True)
    held_out.check_documents(steps, due, folder)


def relist_steps(steps: Sequence[Step], folder: StudyFolder) -> None:
    """Put the earlier steps back after a refused submission, so that `status` does not wait for new ones."""
    DESCRIPTION.write(folder.description, DESCRIPTION.read(folder.description) | {"steps": _described(steps)})


def check_prepared(folder: StudyFolder) -> None:
    """Hold the data that a step has just made to the study's runs and evaluations, before any is trained."""
    steps, stored = read_steps(folder), DESCRIPTION.read(folder.description)
    check_inputs([step for step in steps if step.makes_data(folder)], stored.get("inputs", {}), folder)
    for step in steps:
        path, run = flag_value(step.command, "--data.path"), run_of_command(step.command)
        is_own = step.trains and Path(path or "").is_relative_to(folder.data)
        if is_own and run and (earlier := provenance.read_previous_run(run)):
            config = replace(earlier.config, data=replace(earlier.config.data, path=path))
            if open_sampler(config).fingerprint != earlier.provenance["data_fingerprint"]:
                raise UserError(
                    f"{folder.data} was prepared again, and has other tokens than {run.path} was trained on. "
                    f"Restore that data, choose another --out, or delete {folder.runs}."
                )
    held_out.check_documents(steps, due_steps(steps, folder), folder)


def read_steps(folder: StudyFolder) -> list[Step]:
    if not folder.description.is_file():
        raise UserError(f"{folder.path} holds no study. Name a folder that `trapezia study --out` wrote.")
    names = {field.name for field in fields(Step)}
    stored = DESCRIPTION.read(folder.description)
    steps = [Step(**{name: step[name] for name in names & step.keys()}) for step in stored["steps"]]

    def here(text: str) -> str:
        return text.replace(stored["folder"], str(folder.path))

    return [replace(step, command=[*map(here, step.command)], output=here(step.output)) for step in steps]


def share_backend(configs: Mapping[RunFolder, TrainConfig], folder: StudyFolder) -> None:
    """List what the runs ask of the scan. Those that have begun have already chosen for the rest."""
    backend.list_workloads(folder.path, configs.values())
    for run, config in configs.items():
        if config.backend == "auto" and (earlier := provenance.read_previous_run(run)):
            for device, names in CANDIDATES.items():
                if earlier.config.backend in names:
                    backend.store_choice(folder.path, device, earlier.config.backend)
                    return


def check_run(config: TrainConfig, run: RunFolder, folder: StudyFolder) -> TrainConfig:
    """Refuse now what training would refuse after its wait in the queue, and settle the run's model."""
    path = Path(config.data.path or "")
    is_own = path.is_relative_to(folder.data) or path.is_relative_to(folder.smoke.data)
    try:
        return resolve.check_run(config, data_ready=not is_own or is_prepared(str(config.data.path)))
    except resolve.RunMismatch as error:
        raise UserError(
            error.problem, "Undo the change, delete that folder, or choose another --out."
        ) from error


def _described(steps: Sequence[Step]) -> list[dict[str, Any]]:
    return [{key: value for key, value in asdict(step).items() if key != "private"} for step in steps]


def _sample(data: StudyData, folder: StudyFolder, *, is_needed: bool) -> tuple[str, ...]:
    """A finished study keeps its sample, even if the sources can no longer be read."""
    try:
        return sample_text(data)
    except UserError as error:
        if is_needed or is_transient(error) or not folder.sample.is_file():
            raise
        warn(f"The study is finished, and its text could not be checked: {error}")
        paths = folder.sample, folder.held_out
        return tuple(path.read_text(encoding="utf-8") if path.is_file() else "" for path in paths)


def _check_same_data(
    folder: StudyFolder, before: dict[str, Any], now: dict[str, Any], data: StudyData
) -> None:
    changed = [key for key in now if before.get(key, now[key]) != now[key]]
    made = [path for path in (folder.tokenizer, folder.data, folder.runs, folder.smoke.data) if path.exists()]
    if changed and (made := [path for path in made if path.is_file() or any(path.iterdir())]):
        key = "hold_out" if "hold_out" in changed else changed[0]
        cause = f"data.{key} is {before[key]} there and {now[key]} here"
        if key == "sources" and is_sampled(data):
            cause = f"the text of data.sources, {' '.join(data.sources)}, is not what it was begun with"
        raise UserError(
            f"{folder.path} holds a study of other data: {cause}. "
            f"Choose another --out, or delete {', '.join(map(str, made))}."
        )


def _check_held_out_files(
    steps: Sequence[Step], due: Sequence[Step], inputs: Mapping[str, Digests], folder: StudyFolder
) -> None:
    """Of the runs that train on the study's sources. A result that is already there gets a warning."""
    places = [place for step in steps if step.makes_data(folder) for place in operands(step.command[1:])]
    sources = {
        path: digest for place in places for path, digest in inputs.get(f"data.sources {place}", {}).items()
    }
    training = [step for step in steps if step.trains and str(folder.data) in held_out.training_sets(step)]
    runs = {run_of_command(step.command) for step in training}

    def copied_file(among: Sequence[Step]) -> str | None:
        scoring = [step for step in among if sources and run_of_command(step.command) in runs]
        return held_out.find_copied_file(scoring, sources, folder)

    if message := copied_file(due):
        raise UserError(message)
    if message := copied_file(steps):
        warn(message)


def _check_unused(folder: StudyFolder) -> None:
    written = (
        *(folder.sample.parent, folder.tokenizer, folder.data, folder.runs, folder.smoke.path),
        *(folder.records, folder.submissions, *folder.path.glob("report.*")),
    )
    if taken := [path for path in written if path.exists()]:
        raise UserError(
            f"{folder.path} is not a study, and one would write to {taken[0]}. Choose another --out."
        )
