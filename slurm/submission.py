"""The executor that submits a study's steps to Slurm."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from trapezia import console
from trapezia.errors import UserError
from trapezia.slurm import client
from trapezia.slurm.client import SlurmError, SlurmUnavailable
from trapezia.slurm.scripts import Job, jobs_of, options_of, write_script
from trapezia.slurm.site import Site
from trapezia.slurm.snapshot import Snapshot, take_snapshot
from trapezia.stopping import stop_requests
from trapezia.study.folder import StudyFolder
from trapezia.study.logs import begin_attempt
from trapezia.study.steps import Record, Step, due_steps, read_record, write_record

ENDING_SECONDS = 300
UNFINISHED = "unfinished"  # marks a submission until its jobs are released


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

    def state_of(job: Mapping[str, str]) -> tuple[str, str]:
        if _is_held_by_slurm(job):
            return "held", f"{job['Reason']}; submit the study again"
        return ("queued", job["Reason"]) if job["State"] == "PENDING" else (job["State"].lower(), "")

    return {name: state_of(job) for name, job in queued_jobs(steps, folder).items()}


def submit(steps: Sequence[Step], site: Site, folder: StudyFolder) -> dict[str, str]:
    """Submit what is neither finished nor queued, all of it or none, and release what Slurm has held.

    Returns the job of each such step. The caller holds the study's lock.
    """
    for marker in folder.submissions.glob(f"*/{UNFINISHED}"):  # of a command that was killed outright
        if any(job["Reason"] == "JobHeldUser" for job in _jobs_from(marker.parent)):
            _withdraw(marker.parent)
        marker.unlink(missing_ok=True)
    _wait_for_ending_jobs(steps, folder)
    with client.changing_jobs(folder.records):
        # The queue first: a job that ends between the two looks then counts as finished, not as lost.
        queued = queued_jobs(steps, folder)
        due = due_steps(steps, folder)
        waiting = {step.name: queued[step.name] for step in due if step.name in queued}
        new = _to_submit(due, waiting, folder)
        replaced = [waiting.pop(step.name)["id"] for step in new if step.name in waiting]
        ids = {name: job["id"] for name, job in waiting.items()}
        if new:
            _submit_all(jobs_of(steps, new, folder), ids, replaced, site, folder)
        held = [name for name, job in waiting.items() if _is_held_by_slurm(job)]
        for name in held:
            console.log(f"Releasing {name}, job {ids[name]}: {waiting[name]['Reason']}.")
            client.call("scontrol", "release", ids[name])
    return {name: ids[name] for name in [*held, *(step.name for step in new)]}


def _is_held_by_slurm(job: Mapping[str, str]) -> bool:
    return job["Reason"] == "JobHoldMaxRequeue" or bool(client.LAUNCH_FAILED.search(job["Reason"]))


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
    jobs: Sequence[Job], ids: dict[str, str], replaced: list[str], site: Site, folder: StudyFolder
) -> None:
    """Jobs are held until Slurm has accepted every one. Adds them to `ids`."""
    place, accepted = _next_submission(folder), []
    place.mkdir(mode=0o700, parents=True)  # The user's code may come from a folder that others cannot enter.
    (place / UNFINISHED).touch()
    with stop_requests() as stop, console.progress("submitting", len(jobs)) as progress:
        try:
            code = take_snapshot(place / "code", [step for job in jobs for step in job.steps.values()])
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
                _record(job, ids, site, folder)
            client.call("scontrol", "release", ",".join(accepted))
            (place / UNFINISHED).unlink()
        except BaseException:
            with suppress(SlurmError):  # The next submission withdraws them then.
                _withdraw(place)
            raise


def _withdraw(place: Path) -> None:
    if jobs := _jobs_from(place):
        client.call("scancel", "--quiet", *(job["id"] for job in jobs))
    shutil.rmtree(place, ignore_errors=True)


def _jobs_from(place: Path) -> list[dict[str, str]]:
    """A submission's jobs go by their scripts, since Slurm may accept one without answering."""
    return [
        job for job in client.queue(("Command", "Reason"), "--me") if Path(job["Command"]).parent == place
    ]


def _record(job: Job, ids: Mapping[str, str], site: Site, folder: StudyFolder) -> None:
    for index, step in job.steps.items():
        record = Record(key=step.key(folder), stamps=step.stamps, log=job.log_name(index))
        record = replace(record, job=ids[step.name], job_name=job.name)
        write_record(folder.record(step.name), record)
        is_private = site.has_secrets or bool(step.private)
        begin_attempt(folder.logs / job.log_name(index), f"submitted as job {record.job}", private=is_private)


def _submit_held(job: Job, options: Sequence[Sequence[str]], script: Path, ids: Mapping[str, str]) -> str:
    parents = [ids[name] for name in job.needs if name in ids]
    after = [f"--dependency=afterok:{':'.join(parents)}", "--kill-on-invalid-dep=yes"] if parents else []
    try:
        # The script's options again: SBATCH_PARTITION and its like would override them there, but not here.
        return client.submit("--hold", *chain.from_iterable(options), *after, str(script))
    except SlurmUnavailable as error:
        raise UserError(f"Slurm did not answer for {job.name}: {error}\nSubmit again later.") from error
    except SlurmError as error:
        raise UserError(
            f"Slurm refused {job.name}: {error}\nNothing was submitted. Mend the site file; --dry_run shows "
            "what each job asks for."
        ) from error


def _next_submission(folder: StudyFolder) -> Path:
    numbers = [int(entry.name) for entry in folder.submissions.glob("*") if entry.name.isdecimal()]
    return folder.submissions / str(max(numbers, default=0) + 1)
