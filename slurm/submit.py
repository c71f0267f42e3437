"""Submit a study's steps to Slurm, all of them or none, and ask Slurm how they stand."""

import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from trapezia import console
from trapezia.errors import UserError
from trapezia.slurm import client
from trapezia.slurm.client import SlurmError, SlurmUnavailable
from trapezia.slurm.scripts import Job, Snapshot, group_jobs, make_sbatch_options, take_snapshot, write_script
from trapezia.slurm.site import Site
from trapezia.stopping import stop_requests
from trapezia.study.config import Study
from trapezia.study.folder import StudyFolder, begin_attempt, read_record, write_record
from trapezia.study.preflight import open_study
from trapezia.study.steps import (
    Step,
    find_due_steps,
    is_up_to_date,
    make_waiting_record,
    read_steps,
    replace_steps,
)

ENDING_SECONDS = 300
UNFINISHED = "unfinished"  # marks a submission until its jobs are released

QueuedJob = Mapping[str, str]  # squeue's `id`, `Name`, `State` and `Reason`


def submit_study(study: Study, steps: Sequence[Step], folder: StudyFolder, site: Site) -> dict[str, str]:
    """Check a study and submit what is left of it. Return the job of each step that was submitted."""
    client.require_program("sbatch")
    earlier = read_steps(folder) if folder.description.is_file() else []
    with open_study(study, steps, folder, offline=site.offline):
        try:
            return submit_steps(steps, site, folder)
        except BaseException:
            replace_steps(earlier, folder)  # `status` must not wait for steps that were refused.
            raise


def write_dry_run(steps: Sequence[Step], site: Site, folder: StudyFolder) -> list[Path]:
    """Write the script of every job, and submit nothing."""
    for stale in folder.dry_run.glob("*.sbatch"):
        stale.unlink()
    code = Snapshot(_next_submission(folder) / "code")
    return [write_script(job, site, folder, folder.dry_run, code) for job in group_jobs(steps, steps, folder)]


# Asking Slurm


def query_job_states(steps: Sequence[Step], folder: StudyFolder) -> dict[str, tuple[str, str]] | None:
    """Give the state of each step that Slurm holds, and why it waits. None if Slurm cannot be asked."""

    def describe(job: QueuedJob) -> tuple[str, str]:
        if _is_held_by_slurm(job):
            return "held", f"{job['Reason']}; submit the study again"
        return ("queued", job["Reason"]) if job["State"] == "PENDING" else (job["State"].lower(), "")

    try:
        return {name: describe(job) for name, job in _query_jobs(steps, folder).items()}
    except SlurmError as error:
        console.warn(f"Slurm cannot be asked, so these are the states that the jobs last wrote. {error}")
        return None


def require_no_jobs(steps: Sequence[Step], folder: StudyFolder) -> None:
    """Refuse to run steps on this machine while Slurm holds jobs for them."""
    jobs = {}
    with suppress(SlurmError):  # The folder may have been copied from a cluster.
        jobs = _query_jobs(steps, folder)
    if jobs:
        raise UserError(f"Slurm holds {len(jobs)} jobs of {folder.path}.", "Add --slurm, or `scancel` them.")


def _query_jobs(steps: Sequence[Step], folder: StudyFolder) -> dict[str, QueuedJob]:
    """Find the job that Slurm holds for each step, by the step's name."""
    records = {step.name: read_record(folder.record(step.name)) for step in steps}
    owners = {(record.job, record.job_name): name for name, record in records.items() if record.job}
    if not owners:
        return {}
    names = ",".join(sorted({str(name) for _, name in owners}))
    jobs = client.squeue(("Name", "State", "Reason"), f"--name={names}")
    return {owners[key]: job for job in jobs if (key := (job["id"], job["Name"])) in owners}


def _is_held_by_slurm(job: QueuedJob) -> bool:
    return job["Reason"] == "JobHoldMaxRequeue" or bool(client.LAUNCH_FAILED.search(job["Reason"]))


# Submitting


def submit_steps(steps: Sequence[Step], site: Site, folder: StudyFolder) -> dict[str, str]:
    """Submit what is neither finished nor queued, all of it or none, and release what Slurm has held.

    Returns the job of each such step. The caller holds the study's lock.
    """
    for marker in folder.submissions.glob(f"*/{UNFINISHED}"):  # of a command that was killed outright
        if any(job["Reason"] == "JobHeldUser" for job in _query_submission(marker.parent)):
            _withdraw(marker.parent)
        marker.unlink(missing_ok=True)
    _wait_for_ending_jobs(steps, folder)
    with client.lock_dependencies(folder.records):
        # The queue first: a job that ends between the two looks then counts as finished, not as lost.
        queued = _query_jobs(steps, folder)
        due = find_due_steps(steps, folder)
        waiting = {step.name: queued[step.name] for step in due if step.name in queued}
        new = _choose_new_steps(due, waiting, folder)
        replaced = [waiting.pop(step.name)["id"] for step in new if step.name in waiting]
        ids = {name: job["id"] for name, job in waiting.items()}
        if new:
            _submit_all(group_jobs(steps, new, folder), ids, replaced, site, folder)
        held = [name for name, job in waiting.items() if _is_held_by_slurm(job)]
        for name in held:
            console.log(f"Releasing {name}, job {ids[name]}: {waiting[name]['Reason']}.")
            client.call("scontrol", "release", ids[name])
    return {name: ids[name] for name in [*held, *(step.name for step in new)]}


def _wait_for_ending_jobs(steps: Sequence[Step], folder: StudyFolder) -> None:
    """Until it has ended, a job that was cancelled looks just like one that is being requeued."""
    deadline, announced = time.monotonic() + ENDING_SECONDS, False
    while ending := [
        job["id"] for job in _query_jobs(steps, folder).values() if job["State"] == "COMPLETING"
    ]:
        if time.monotonic() > deadline:
            raise UserError(f"Job {ending[0]} is still ending. Submit again once squeue no longer shows it.")
        if not announced:
            console.log(f"Waiting for job {ending[0]} to end.")
        announced = True
        time.sleep(1)


def _choose_new_steps(
    due: Sequence[Step], waiting: Mapping[str, QueuedJob], folder: StudyFolder
) -> list[Step]:
    """A pending job is replaced if its command or its files have changed, or if it waits for one that is."""
    new: dict[str, Step] = {}
    for step in due:
        job = waiting.get(step.name)
        changed = not is_up_to_date(read_record(folder.record(step.name)), step, folder)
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
    """Submit the jobs held, add them to `ids`, and release them once Slurm has accepted every one."""
    submission, accepted = _next_submission(folder), []
    # The user's code may come from a folder that others cannot enter.
    submission.mkdir(mode=0o700, parents=True)
    (submission / UNFINISHED).touch()
    with stop_requests() as stop, console.progress("submitting", len(jobs)) as progress:
        try:
            code = take_snapshot(submission / "code", [step for job in jobs for step in job.steps.values()])
            for job in jobs:
                stop.check()
                script = write_script(job, site, folder, submission, code)
                accepted.append(_submit_held(job, make_sbatch_options(job, site, folder), script, ids))
                for index, step in job.steps.items():
                    ids[step.name] = accepted[-1] if index is None else f"{accepted[-1]}_{index}"
                progress.advance()
            if replaced:
                client.call("scancel", "--quiet", *replaced)
            for job in jobs:
                _record_job(job, ids, site, folder)
            client.call("scontrol", "release", ",".join(accepted))
            (submission / UNFINISHED).unlink()
        except BaseException:
            with suppress(SlurmError):  # The next submission withdraws them then.
                _withdraw(submission)
            raise


def _withdraw(submission: Path) -> None:
    """Cancel the jobs of a submission, and delete its folder."""
    if jobs := _query_submission(submission):
        client.call("scancel", "--quiet", *(job["id"] for job in jobs))
    shutil.rmtree(submission, ignore_errors=True)


def _query_submission(submission: Path) -> list[dict[str, str]]:
    """Find a submission's jobs by their scripts, since Slurm may accept one without answering."""
    return [
        job
        for job in client.squeue(("Command", "Reason"), "--me")
        if Path(job["Command"]).parent == submission
    ]


def _record_job(job: Job, ids: Mapping[str, str], site: Site, folder: StudyFolder) -> None:
    for index, step in job.steps.items():
        log, job_id = job.log_name(index), ids[step.name]
        record = make_waiting_record(step, folder, log=log, job=job_id, job_name=job.name)
        write_record(folder.record(step.name), record)
        is_private = site.has_secrets or bool(step.private)
        begin_attempt(folder.logs / log, f"submitted as job {job_id}", private=is_private)


def _submit_held(job: Job, options: Sequence[Sequence[str]], script: Path, ids: Mapping[str, str]) -> str:
    parents = [ids[name] for name in job.needs if name in ids]
    after = [f"--dependency=afterok:{':'.join(parents)}", "--kill-on-invalid-dep=yes"] if parents else []
    try:
        # The script's options again: SBATCH_PARTITION and its like would override them there, but not here.
        return client.sbatch("--hold", *chain.from_iterable(options), *after, str(script))
    except SlurmUnavailable as error:
        raise UserError(f"Slurm did not answer for {job.name}: {error}\nSubmit again later.") from error
    except SlurmError as error:
        raise UserError(
            f"Slurm refused {job.name}: {error}\nNothing was submitted. Fix the site file; --dry_run shows "
            "what each job asks for."
        ) from error


def _next_submission(folder: StudyFolder) -> Path:
    numbers = [int(entry.name) for entry in folder.submissions.glob("*") if entry.name.isdecimal()]
    return folder.submissions / str(max(numbers, default=0) + 1)
