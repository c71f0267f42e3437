"""The executor that submits a study's steps to Slurm."""

import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from types import ModuleType

import trapezia
from trapezia import console
from trapezia.errors import UserError
from trapezia.slurm import client
from trapezia.slurm.client import SlurmError
from trapezia.slurm.scripts import Job, Snapshot, jobs_of, options_of, write_script
from trapezia.slurm.site import Site
from trapezia.stopping import stop_requests
from trapezia.train.provenance import commit
from trapezia.train.study.folder import StudyFolder
from trapezia.train.study.logs import begin_attempt
from trapezia.train.study.steps import Record, Step, due_steps, read_record, write_record

ENDING_SECONDS = 300
# What a wheel holds. In a checkout, data/ and eval/ are parts of the package, and may hold a user's data too.
CODE_SUFFIXES = (".py", ".yaml", ".sbatch", ".sh", ".cpp", ".h", ".html", ".jinja", ".css", ".typed")


def write_dry_run(steps: Sequence[Step], site: Site, folder: StudyFolder) -> list[Path]:
    for stale in folder.dry_run.glob("*.sbatch"):
        stale.unlink()
    code = Snapshot(_next_submission(folder) / "code")
    return [write_script(job, site, folder, folder.dry_run, code) for job in jobs_of(steps, steps, folder)]


def queued_jobs(steps: Sequence[Step], folder: StudyFolder) -> dict[str, dict[str, str]]:
    """The `id`, `State` and `Reason` of the job that Slurm holds for each step, by the step's name."""
    records = {step.name: read_record(folder.record(step.name)) for step in steps}
    owners = {(record.job, record.job_name): name for name, record in records.items() if record.job}
    if not owners:
        return {}
    names = ",".join(sorted({str(name) for _, name in owners}))
    jobs = client.queue(("Name", "State", "Reason"), f"--name={names}")
    return {owners[key]: job for job in jobs if (key := (job["id"], job["Name"])) in owners}


def job_states(steps: Sequence[Step], folder: StudyFolder) -> dict[str, tuple[str, str]]:
    """The state of each step that Slurm holds, in a study's words, and why it waits."""
    return {
        name: ("queued", job["Reason"]) if job["State"] == "PENDING" else (job["State"].lower(), "")
        for name, job in queued_jobs(steps, folder).items()
    }


def submit(steps: Sequence[Step], site: Site, folder: StudyFolder) -> dict[str, str]:
    """Submit what is neither finished nor queued, all of it or none. Returns each new step's job."""
    _wait_for_ending_jobs(steps, folder)
    with client.changing_jobs(folder.records):
        # The queue first: a job that ends between the two looks then counts as finished, not as lost.
        queued = queued_jobs(steps, folder)
        due = due_steps(steps, folder)
        waiting = {step.name: queued[step.name] for step in due if step.name in queued}
        new = _to_submit(due, waiting, folder)
        if not new:
            return {}
        replaced = [waiting.pop(step.name)["id"] for step in new if step.name in waiting]
        ids = {name: job["id"] for name, job in waiting.items()}
        _submit_all(jobs_of(steps, new, folder), ids, replaced, site, folder, _own_modules(steps))
    return {step.name: ids[step.name] for step in new}


def _wait_for_ending_jobs(steps: Sequence[Step], folder: StudyFolder) -> None:
    """Until it has ended, a job that was cancelled looks just like one that is being requeued."""
    patience, announced = time.monotonic() + ENDING_SECONDS, False
    while ending := [
        job["id"] for job in queued_jobs(steps, folder).values() if job["State"] == "COMPLETING"
    ]:
        if time.monotonic() > patience:
            raise UserError(f"Job {ending[0]} is still ending. Submit again once squeue no longer shows it.")
        if not announced:
            console.log(f"Waiting for job {ending[0]} to end.")
        announced = True
        time.sleep(1)


def _to_submit(
    due: Sequence[Step], waiting: Mapping[str, Mapping[str, str]], folder: StudyFolder
) -> list[Step]:
    """A pending job is replaced if its command or its files have changed, or if it waits for one that is."""
    new: dict[str, Step] = {}
    for step in due:
        job = waiting.get(step.name)
        changed = not read_record(folder.record(step.name)).is_for(step, folder)
        renewed = [name for name in step.needs if name in new]
        if job is None or (job["State"] == "PENDING" and (changed or renewed)):
            new[step.name] = step
        elif changed:
            raise UserError(
                f"{step.name} is running as job {job['id']} with other settings or files. "
                "Wait for it, or `scancel` it and submit again: it continues from its last save."
            )
        elif step.summary and renewed:
            raise UserError(
                f"{step.name} is running as job {job['id']}, and would miss the new {renewed[0]}. "
                "Wait for it, or `scancel` it, and submit again."
            )
    return list(new.values())


def _submit_all(
    jobs: Sequence[Job],
    ids: dict[str, str],
    replaced: list[str],
    site: Site,
    folder: StudyFolder,
    modules: Sequence[ModuleType],
) -> None:
    """Jobs are held until Slurm has accepted every one. Adds them to `ids`."""
    place, accepted = _next_submission(folder), []
    with stop_requests() as stop, console.progress("submitting", len(jobs)) as progress:
        try:
            code = _snapshot(place / "code", modules)
            for job in jobs:
                stop.check()
                script = write_script(job, site, folder, place, code)
                accepted.append(_submit_held(job, options_of(job, site, folder), script, ids))
                for index, step in job.steps.items():
                    ids[step.name] = accepted[-1] if index is None else f"{accepted[-1]}_{index}"
                progress.advance()
            if replaced:
                client.call("scancel", "--quiet", *replaced)
            for job in jobs:
                _record(job, ids, folder)
            client.call("scontrol", "release", ",".join(accepted))
        except BaseException:
            if accepted:
                client.call("scancel", "--quiet", *reversed(accepted))
            shutil.rmtree(place, ignore_errors=True)
            raise


def _record(job: Job, ids: Mapping[str, str], folder: StudyFolder) -> None:
    for index, step in job.steps.items():
        record = Record(key=step.key(folder), stamps=step.stamps, log=job.log_name(index))
        record = replace(record, job=ids[step.name], job_name=job.name)
        write_record(folder.record(step.name), record)
        begin_attempt(folder.logs / job.log_name(index), f"submitted as job {record.job}")


def _submit_held(job: Job, options: Sequence[Sequence[str]], script: Path, ids: Mapping[str, str]) -> str:
    parents = [ids[name] for name in job.needs if name in ids]
    after = [f"--dependency=afterok:{':'.join(parents)}", "--kill-on-invalid-dep=yes"] if parents else []
    try:
        # The script's options again: SBATCH_PARTITION and its like would override them there, but not here.
        return client.submit("--hold", *chain.from_iterable(options), *after, str(script))
    except SlurmError as error:
        if any(text in str(error) for text in client.CONTROLLER_BUSY):
            raise UserError(
                f"Slurm did not answer for {job.name}: {error}\nSubmit again later. If squeue shows a held "
                "job of that name, `scancel` it."
            ) from error
        raise UserError(
            f"Slurm refused {job.name}: {error}\nNothing was submitted. Mend the site file; --dry_run shows "
            "what each job asks for."
        ) from error


def _next_submission(folder: StudyFolder) -> Path:
    numbers = [int(entry.name) for entry in folder.submissions.glob("*") if entry.name.isdecimal()]
    return folder.submissions / str(max(numbers, default=0) + 1)


def _own_modules(steps: Sequence[Step]) -> list[ModuleType]:
    """The modules of the mixers that the user wrote, with the packages around them."""
    named = {value for step in steps for flag, value in pairwise(step.command) if flag == "--model.mixer"}
    found = []
    for name in sorted(name for name in named if ":" in name):
        from trapezia.models.own_mixers import mixer_module

        parts = mixer_module(name).__name__.split(".")
        found += [sys.modules[".".join(parts[: end + 1])] for end in range(len(parts))]
    return found


def _snapshot(destination: Path, modules: Sequence[ModuleType] = ()) -> Snapshot:
    """The links to the top-level folders become real folders."""
    shutil.copytree(Path(trapezia.__file__).parent, destination / "trapezia", ignore=_not_code)
    for module in modules:
        _copy_module(module, destination)
    return Snapshot(destination, commit())


def _copy_module(module: ModuleType, destination: Path) -> None:
    """So that jobs find a user's mixer, and as it was. An installed library stays where it is."""
    file, parts = Path(getattr(module, "__file__", None) or ""), module.__name__.split(".")
    if file.suffix != ".py" or parts[0] == "trapezia" or {"site-packages", "dist-packages"} & {*file.parts}:
        return
    copy = destination.joinpath(*parts)
    if file.stem == "__init__":
        shutil.copytree(file.parent, copy, ignore=_not_code, dirs_exist_ok=True)
    else:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy.with_suffix(".py"))


def _not_code(parent: str, names: list[str]) -> list[str]:
    def is_code(path: Path) -> bool:
        if path.name.startswith(".") or path.name == "__pycache__":
            return False
        return not StudyFolder(path).description.exists() if path.is_dir() else path.suffix in CODE_SUFFIXES

    return [name for name in names if not is_code(Path(parent, name))]
