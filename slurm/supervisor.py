"""Run a trapezia command as the tasks of a Slurm job, and see that it continues until it is finished.

Example, as the last line of a job script:
  exec python -m trapezia.slurm train --config 187m --data.path sets/web --run_dir runs/rotary
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from trapezia.console import PROGRESS_VARIABLE, log, warn
from trapezia.errors import UserError, is_transient
from trapezia.eval.results import OUTSIDE_RUNS
from trapezia.runs import find_run
from trapezia.selection import read_selection
from trapezia.slurm import allocation, client
from trapezia.slurm.client import SlurmError
from trapezia.slurm.site import Site
from trapezia.stopping import DEADLINE_VARIABLE, STOPPED_STATUS, handle_signals
from trapezia.study.folder import (
    State,
    StudyFolder,
    format_heading,
    progress_path,
    read_record,
    update_record,
)
from trapezia.study.steps import (
    NONE_CHOSEN,
    Evaluate,
    Stack,
    Train,
    find_divergence,
    parse_action,
    split_command,
)
from trapezia.study.trunks import inherit_divergence

# A successor runs the same script, whose own arguments Slurm does not give back.
SUCCESSOR_VARIABLE = "TRAPEZIA_JOB_ARGUMENTS"
OWN_RECORDS = Path(".trapezia-jobs")  # for jobs outside a study
USER_ERROR_STATUS = 2
LAST_CHANCE_SECONDS = 10  # well within the 30 that Slurm leaves between TERM and KILL by default
TASK_EXIT = re.compile(rb"srun: error: ([^:\s]+): .*: Exited with exit code (\d+)")
MOST_DISK_FAULTS = 30  # an hour at Slurm's default two minutes between attempts
MOST_RELEASES = 3  # Each failed launch drains a node, and the job itself may be the cause.
RELEASE_SECONDS = 600


def main() -> int:
    """Supervise the command that the arguments give, and return the job's exit status."""
    inherited = os.environ.pop(SUCCESSOR_VARIABLE, None)
    arguments = json.loads(inherited) if inherited else sys.argv[1:]
    args = _make_parser().parse_args(arguments)
    try:
        if "SLURM_JOB_ID" not in os.environ or not (args.command or args.selection):
            raise UserError("Give a trapezia command, in a script that sbatch runs. See --help.")
        if args.record is None:
            args.record = OWN_RECORDS.absolute() / f"{allocation.current_job_id()}.json"
            arguments = ["--record", str(args.record), *arguments]
        attempt = Attempt(arguments, **vars(args))
        return attempt.run_chosen(args.selection) if args.selection else attempt.run()
    except (UserError, OSError) as error:
        log(f"error: {error}")
        return os.EX_UNAVAILABLE if is_transient(error) else USER_ERROR_STATUS


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m trapezia.slurm", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--retries", type=int, default=Site.retries, help="Further attempts in a row that may save nothing.")
    add("--save_minutes", type=float, default=Site.save_minutes, help="Stop so long before the time limit.")
    add("--record", type=Path, help="A study's record of the step.")
    add("--output", type=Path, help="Success counts only if this path exists.")
    add("--until", type=Path, help="A stop counts as success if this path exists.")
    add("--selection", type=Path, help="In place of a command, run the --candidate that this file chooses.")
    add(
        "--candidate",
        dest="candidates",
        nargs=4,
        action="append",
        default=[],
        metavar=("NAME", "KEY", "OUTPUT", "COMMAND"),
        help="A candidate's name, and the key, output and quoted command of its step. Repeatable.",
    )
    add("command", nargs=argparse.REMAINDER, help="The words after `trapezia`.")
    return parser


class Tasks:
    """The `srun` that runs the command, one task a rank."""

    def __init__(self) -> None:
        self._srun: subprocess.Popen[bytes] | None = None
        self._environment = dict(os.environ)
        self.faulty_nodes: list[str] = []  # those on which a task reported a fault of the machine

    def run(self, command: Sequence[str], variables: dict[str, str]) -> int:
        """Run the tasks to their end, copy their output to the log, and return their exit status."""
        self._environment |= variables
        python = [sys.executable, *(["-P"] if sys.flags.safe_path else [])]
        self._srun = subprocess.Popen(
            # --wait=0: an evaluator's ranks end one by one, and a site's WaitTime would kill the last.
            ["srun", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", *python, "-m", "trapezia", *command],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        exits: list[tuple[str, int]] = []
        for line in self._srun.stdout or ():
            with suppress(OSError):  # The log may be on a failing disk.
                sys.stderr.buffer.write(line)
                sys.stderr.flush()
            exits += [(node.decode(), int(code)) for node, code in TASK_EXIT.findall(line)]
        status, codes = self._srun.wait(), [code for _, code in exits]
        # After one task's exit srun ends the rest, and may then give their signal as its own status.
        if status != 0 and codes:
            telling = (code for code in (os.EX_UNAVAILABLE, USER_ERROR_STATUS) if code in codes)
            status = next(telling, codes[0])
        self.faulty_nodes = sorted({node for node, code in exits if code == os.EX_UNAVAILABLE})
        return status if status >= 0 else 128 - status

    def forward_signal(self, number: int) -> None:
        """Ask the tasks to save and stop, or kill them once their last chance has passed."""
        if self._srun is None:
            return
        if number == signal.SIGALRM:
            self._srun.kill()
            return
        # srun passes USR1 on, whereas TERM makes it kill the tasks.
        self._srun.send_signal(signal.SIGUSR1)
        # Tasks that ignored their deadline have hung. Waiting for them would leave no time to requeue.
        if number == signal.SIGTERM and time.time() > float(
            self._environment.get(DEADLINE_VARIABLE) or "inf"
        ):
            signal.alarm(LAST_CHANCE_SECONDS)


@dataclass(frozen=True)
class Attempt:
    """One start of the job. The fields after `arguments` are the supervisor's flags."""

    arguments: list[str]  # all of them, for a successor
    command: list[str]
    record: Path
    output: Path | None
    until: Path | None
    retries: int
    save_minutes: float
    selection: Path | None = None
    candidates: Sequence[Sequence[str]] = ()
    chosen_key: str = ""  # the key of the candidate's step, once `run_chosen` has read the selection

    def run_chosen(self, selection: Path) -> int:
        """Run the command of the candidate that a selection has chosen, unless that is done already."""
        attempt = None
        with _skip_on_passing_fault():
            if (chosen := read_selection(selection).chosen) is None:
                log(f"{NONE_CHOSEN} The study goes on without this step.")
                self._record_end("diverged")
                return 0
            if not (found := [words for name, *words in self.candidates if name == chosen]):
                raise UserError(
                    f"{selection} chooses {chosen}, which this job lacks.", "Submit the study again."
                )
            key, output, command = found[0]
            action = parse_action(shlex.split(command))
            is_there = action.has_ended if isinstance(action, Stack) else Path(output).exists()
            if read_record(self.record).finished_as == key and is_there:
                log(f"The step is already finished for {chosen}.")
                update_record(self.record, state="finished")
                return 0
            update_record(self.record, finished_as="")
            attempt = replace(self, command=shlex.split(command), output=Path(output), chosen_key=key)
        return attempt.run() if attempt else self._leave_failing_disk()

    def run(self) -> int:
        """Return the job's exit status. Unfinished work never gives 0, which would start the dependents."""
        job = allocation.current_job_id()
        log(format_heading(f"job {job}: trapezia {shlex.join(self.command)}"))
        fruitless, saved = 0, set()
        with _skip_on_passing_fault():
            if self._settle_if_diverged():
                return 0
            record, saved = read_record(self.record), self._list_saved_files()
            fruitless = record.fruitless
            # An attempt that Slurm takes away, as when a node fails, may have saved much and cannot say so.
            # A predecessor whose disk failed has not recorded this job's id.
            update_record(self.record, state="running", fruitless=0, job=record.job and job)
        threading.Thread(target=_keep_releasing, args=(self.record.parent,), daemon=True).start()

        tasks = Tasks()
        # The handlers outlast the tasks, so that Slurm's TERM does not end this process before it requeues.
        with handle_signals((signal.SIGUSR1, signal.SIGTERM, signal.SIGALRM), tasks.forward_signal):
            variables = allocation.make_task_variables(self.save_minutes)
            if self._is_study_step:
                variables[PROGRESS_VARIABLE] = str(progress_path(self.record))
            status = tasks.run(self.command, variables)
            with _skip_on_passing_fault():
                return self._follow_up(status, tasks.faulty_nodes, fruitless, saved)
            return self._leave_failing_disk()

    @property
    def _is_study_step(self) -> bool:
        return bool(self.output or self.until)

    def _follow_up(
        self, status: int, faulty_nodes: list[str], fruitless: int, saved: set[tuple[str, int]]
    ) -> int:
        """Record how the tasks ended, and have the job come back if another attempt may do better.

        `fruitless` and `saved` are the count of attempts that saved nothing, and the files, before this one.
        """
        if status == 0 and self.output:
            status = self._check_output(self.output)
        stopped = status == STOPPED_STATUS
        if status == 0 or (self.until and self.until.exists()):
            self._record_end("finished")
            return 0
        if self._settle_if_diverged():
            return 0
        if stopped and not self.until and "stop_at" in split_command(self.command)[1]:
            self._record_end("stopped")
            return status

        fruitless = 0 if self._list_saved_files() - saved else fruitless + 1
        if reason := allocation.job_end_reason():
            log(f"The job was {reason}.")
            if reason == "cancelled":
                self._record_end("stopped")
        elif status == USER_ERROR_STATUS:
            self._record_end("failed")
        elif fruitless > self.retries:
            self._record_end("failed")
            log(f"Giving up: {fruitless} attempts in a row saved nothing. The last had status {status}.")
        else:
            update_record(self.record, state="stopped", fruitless=fruitless)
            log(f"{'Stopped' if stopped else f'Crashed with status {status}'}. Asking Slurm to continue.")
            self._come_back(faulty_nodes if status == os.EX_UNAVAILABLE else [])
        return status

    def _leave_failing_disk(self) -> int:
        """Come back on another node. Whatever the tasks said, it may be the doing of the same fault."""
        if allocation.job_end_reason() is None:
            if client.count_event(allocation.current_job_id(), "disk-faults") > MOST_DISK_FAULTS:
                log(f"error: Giving up: the disk has failed in {MOST_DISK_FAULTS} attempts before this one.")
            else:
                log("The disk is failing. Asking Slurm to continue.")
                self._come_back([os.environ["SLURMD_NODENAME"]])
        return os.EX_UNAVAILABLE

    def _check_output(self, output: Path) -> int:
        """Return the status of tasks that exited with 0. Unfit data fails here, before a GPU job starts."""
        if not output.exists():
            log(f"error: The tasks ended without writing {output}.")
            return 1
        folder = StudyFolder(self.record.parent.parent)
        if folder.is_data_marker(output):
            from trapezia.study.preflight import check_prepared_data  # It imports torch.

            try:
                check_prepared_data(folder)
            except UserError as error:
                if is_transient(error):
                    raise
                log(f"error: {error}")
                return USER_ERROR_STATUS
        return 0

    def _settle_if_diverged(self) -> bool:
        """Divergence is an ordinary outcome in a study, and the report that waits for this job must start."""
        action = parse_action(self.command) if self._is_study_step else None
        inherit_divergence(action)
        if reason := find_divergence(action):
            log(f"The run has diverged, and the study goes on without it. {reason}")
            self._record_end("diverged")
        return bool(reason)

    def _record_end(self, state: State) -> None:
        if self.record.parent.name != OWN_RECORDS.name:
            update_record(
                self.record, state=state, finished_as=self.chosen_key if state == "finished" else ""
            )
            return
        with suppress(OSError):
            self.record.unlink()
            self.record.parent.rmdir()

    def _come_back(self, faulty_nodes: Sequence[str]) -> None:
        """Requeue the job, or else submit a successor. This needs Slurm alone, and no disk."""
        excluded = allocation.list_excluded_nodes(*faulty_nodes)
        if excluded:
            log(f"The next attempt keeps off {excluded}.")
        if allocation.requeue(excluded if faulty_nodes else None):
            return
        try:
            with _skip_on_passing_fault(), ExitStack() as stack:
                with _skip_on_passing_fault():
                    stack.enter_context(client.lock_dependencies(self.record.parent))
                successor = allocation.submit_successor(
                    {SUCCESSOR_VARIABLE: json.dumps(self.arguments)}, excluded
                )
                with _skip_on_passing_fault():
                    update_record(self.record, job=successor)
                client.call("scontrol", "release", successor)
                log(f"This job cannot be requeued, so job {successor} takes over.")
        except UserError:
            with _skip_on_passing_fault():
                update_record(self.record, state="failed")
            raise

    def _list_saved_files(self) -> set[tuple[str, int]]:
        """List what the command has saved, with sizes. Drafts and locks are hidden, and do not count."""
        found = set()
        for parent, folders, files in chain.from_iterable(map(os.walk, _find_save_folders(self.command))):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(parent, name) for name in files if not name.startswith(".")):
                with suppress(OSError):
                    found.add((str(path), path.stat().st_size))
        return found


def _find_save_folders(command: Sequence[str]) -> list[Path]:
    """Find the folders in which a command keeps what a later attempt builds on."""
    action = parse_action(command)
    if isinstance(action, Train | Stack):
        with suppress(UserError):  # The command itself will say what is wrong with its config.
            runs = action.runs if isinstance(action, Stack) else [action.run]
            return [run.checkpoint(0).parent for run in runs]
        return []
    if out := split_command(command)[1].get("out"):
        return [Path(out[0]).expanduser()]
    if isinstance(action, Evaluate) and (
        run := action.run if action.run.exists() else find_run(action.run.path)
    ):
        return [run.evaluation(0).parent]
    return [OUTSIDE_RUNS]


@contextmanager
def _skip_on_passing_fault() -> Iterator[None]:
    """Leave the block at a passing fault of the disk, and go on after it."""
    try:
        yield
    except Exception as error:
        if not is_transient(error) or isinstance(error, SlurmError):
            raise
        warn(str(error))


def _keep_releasing(records: Path) -> None:
    while True:
        _release_failed_launches(records)
        time.sleep(RELEASE_SECONDS)


def _release_failed_launches(records: Path) -> None:
    """Release the study's jobs that Slurm held after a failed launch, or it would wait for them for ever."""
    with suppress(UserError, OSError):  # Another job's trouble must not end this one.
        jobs = client.squeue(("Name", "Reason"), "--me", "--states=PENDING")
        if held := {(job["id"], job["Name"]) for job in jobs if client.LAUNCH_FAILED.search(job["Reason"])}:
            ours = {(record.job, record.job_name) for record in map(read_record, records.glob("*.json"))}
            for job, name in sorted(held & ours):
                if client.count_event(job, "releases") <= MOST_RELEASES:
                    client.call("scontrol", "release", job)
                    log(f"Released job {job}, {name}, which Slurm had held after a failed launch.")
