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
from pathlib import Path

from trapezia.console import log, warn
from trapezia.errors import UserError, is_transient
from trapezia.eval.results import OUTSIDE_RUNS
from trapezia.runs import RunFolder, run_of
from trapezia.slurm import allocation, client
from trapezia.slurm.client import SlurmError
from trapezia.slurm.site import Site
from trapezia.stopping import DEADLINE_VARIABLE, STOPPED_STATUS
from trapezia.study.folder import StudyFolder
from trapezia.study.logs import heading
from trapezia.study.steps import State, divergence_of, flag_value, read_record, update_record
from trapezia.train.config import load_config

# A successor runs the same script, whose own arguments Slurm does not give back.
SUCCESSOR_VARIABLE = "TRAPEZIA_JOB_ARGUMENTS"
OWN_RECORDS = Path(".trapezia-jobs")  # for jobs outside a study
USER_ERROR_STATUS = 2
LAST_CHANCE_SECONDS = 10  # well within the 30 that Slurm leaves between TERM and KILL by default
TASK_EXIT = re.compile(rb"srun: error: ([^:\s]+): .*: Exited with exit code (\d+)")
MOST_DISK_FAULTS = 30  # an hour at Slurm's default two minutes between attempts
MOST_RELEASES = 3  # Each failed launch drains a node, and the job itself may be the cause.
RELEASE_SECONDS = 600

Saved = set[tuple[str, int]]


def main() -> int:
    inherited = os.environ.pop(SUCCESSOR_VARIABLE, None)
    words = json.loads(inherited) if inherited else sys.argv[1:]
    args = _parser().parse_args(words)
    try:
        if "SLURM_JOB_ID" not in os.environ or not args.command:
            raise UserError("Give a trapezia command, in a script that sbatch runs. See --help.")
        if args.record is None:
            args.record = OWN_RECORDS.absolute() / f"{allocation.job_id()}.json"
            words = ["--record", str(args.record), *words]
        return _supervise(args, words)
    except (UserError, OSError) as error:
        log(f"error: {error}")
        return os.EX_UNAVAILABLE if is_transient(error) else USER_ERROR_STATUS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m trapezia.slurm", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--retries", type=int, default=Site.retries, help="Further attempts in a row that may save nothing.")
    add("--save_minutes", type=float, default=Site.save_minutes, help="Stop so long before the time limit.")
    add("--record", type=Path, help="A study's record of the step.")
    add("--output", type=Path, help="Success counts only if this path exists.")
    add("--until", type=Path, help="A stop counts as success if this path exists.")
    add("command", nargs=argparse.REMAINDER, help="The words after `trapezia`.")
    return parser


def _supervise(args: argparse.Namespace, words: list[str]) -> int:
    """The job's exit status. It is never 0 for unfinished work, which would start the jobs that wait."""
    log(heading(f"job {allocation.job_id()}: trapezia {shlex.join(args.command)}"))
    earlier, before = 0, set()
    with _despite_passing_faults():
        if _has_diverged(args):
            return 0
        record, before = read_record(args.record), _saved(args.command)
        earlier = record.fruitless
        # An attempt that Slurm takes away, as when a node fails, may have saved much and cannot say so.
        # A predecessor whose disk failed has not recorded this job's id.
        update_record(args.record, state="running", fruitless=0, job=record.job and allocation.job_id())
    threading.Thread(target=_keep_releasing, args=(args.record.parent,), daemon=True).start()
    status, nodes = _run_tasks(args.command, args.save_minutes)
    with _despite_passing_faults():
        return _follow_up(args, words, status, nodes, earlier, before)

    # Whatever the tasks said, it may be the doing of the same fault.
    if allocation.fate() == "ours":
        if client.count_event(allocation.job_id(), "disk-faults") > MOST_DISK_FAULTS:
            log(f"error: Giving up: the disk has failed in {MOST_DISK_FAULTS} attempts before this one.")
        else:
            log("The disk is failing. Asking Slurm to continue.")
            _continue(args.record, words, [os.environ["SLURMD_NODENAME"]])
    return os.EX_UNAVAILABLE


def _follow_up(
    args: argparse.Namespace, words: list[str], status: int, nodes: list[str], earlier: int, before: Saved
) -> int:
    """Record how the attempt ended, and have the job come back if another may do better."""
    if status == 0 and args.output and not args.output.exists():
        log(f"error: The tasks ended without writing {args.output}.")
        status = 1
    if status == 0 and args.output:
        status = _check_data(args.output, StudyFolder(args.record.parent.parent))
    stopped = status == STOPPED_STATUS
    if status == 0 or (args.until and args.until.exists()):
        _conclude(args.record, "finished")
        return 0
    if _has_diverged(args):
        return 0
    if stopped and not args.until and flag_value(args.command, "--stop_at"):
        _conclude(args.record, "stopped")
        return status

    fruitless = 0 if _saved(args.command) - before else earlier + 1
    if (fate := allocation.fate()) != "ours":
        log(f"The job was {fate}.")
        if fate == "cancelled":
            _conclude(args.record, "stopped")
    elif status == USER_ERROR_STATUS:
        _conclude(args.record, "failed")
    elif fruitless > args.retries:
        _conclude(args.record, "failed")
        log(f"Giving up: {fruitless} attempts in a row saved nothing. The last ended with status {status}.")
    else:
        update_record(args.record, state="stopped", fruitless=fruitless)
        log(f"{'Stopped' if stopped else f'Crashed with status {status}'}. Asking Slurm to continue.")
        _continue(args.record, words, nodes if status == os.EX_UNAVAILABLE else [])
    return status


def _check_data(output: Path, folder: StudyFolder) -> int:
    """Data that does not suit the study fails the job that made it, before any GPU job starts."""
    if not folder.is_data_mark(output):
        return 0
    from trapezia.study.opening import check_prepared  # It imports torch.

    try:
        check_prepared(folder)
    except UserError as error:
        if is_transient(error):
            raise
        log(f"error: {error}")
        return USER_ERROR_STATUS
    return 0


@contextmanager
def _despite_passing_faults() -> Iterator[None]:
    """Leave the block at such a fault, and go on after it."""
    try:
        yield
    except Exception as error:
        if not is_transient(error) or isinstance(error, SlurmError):
            raise
        warn(str(error))


def _has_diverged(args: argparse.Namespace) -> bool:
    """An ordinary outcome of a study's step: the report that waits for this job must start."""
    reason = divergence_of(args.command) if args.output or args.until else None
    if reason:
        log(f"The run has diverged, and the study goes on without it. {reason}")
        _conclude(args.record, "diverged")
    return bool(reason)


def _run_tasks(command: Sequence[str], save_minutes: float) -> tuple[int, list[str]]:
    """Their status, and the nodes on which one reported a fault of the machine."""
    tasks: subprocess.Popen[bytes] | None = None
    environment = dict(os.environ)

    def forward(number: int, _frame: object) -> None:
        if tasks is None:
            return
        if number == signal.SIGALRM:
            tasks.kill()
            return
        # srun passes USR1 on, whereas TERM makes it kill the tasks.
        tasks.send_signal(signal.SIGUSR1)
        # Tasks that ignored their deadline have hung. Waiting for them would leave no time to requeue.
        if number == signal.SIGTERM and time.time() > float(environment.get(DEADLINE_VARIABLE) or "inf"):
            signal.alarm(LAST_CHANCE_SECONDS)

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, forward)
    environment |= allocation.task_variables(save_minutes)
    python = [sys.executable, *(["-P"] if sys.flags.safe_path else [])]
    tasks = subprocess.Popen(
        # --wait=0: an evaluator's ranks end one by one, and a site's WaitTime would kill the last.
        ["srun", "--kill-on-bad-exit=1", "--wait=0", "--export=ALL", *python, "-m", "trapezia", *command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    exits: list[tuple[str, int]] = []
    for line in tasks.stdout or ():
        with suppress(OSError):  # The log may be on a failing disk.
            sys.stderr.buffer.write(line)
            sys.stderr.flush()
        exits += [(node.decode(), int(code)) for node, code in TASK_EXIT.findall(line)]
    status, codes = tasks.wait(), [code for _, code in exits]
    # After one task's exit srun ends the rest, and may then give their signal as its own status.
    if status != 0 and codes:
        status = next((code for code in (os.EX_UNAVAILABLE, USER_ERROR_STATUS) if code in codes), codes[0])
    faulty = sorted({node for node, code in exits if code == os.EX_UNAVAILABLE})
    return status if status >= 0 else 128 - status, faulty


def _continue(record: Path, words: list[str], faulty_nodes: Sequence[str]) -> None:
    """Needs Slurm alone, and no disk."""
    avoided = allocation.excluded_nodes(*faulty_nodes)
    if avoided:
        log(f"The next attempt keeps off {avoided}.")
    if allocation.requeue(avoided if faulty_nodes else None):
        return
    try:
        with _despite_passing_faults(), ExitStack() as stack:
            with _despite_passing_faults():
                stack.enter_context(client.changing_jobs(record.parent))
            successor = allocation.submit_successor({SUCCESSOR_VARIABLE: json.dumps(words)}, avoided)
            with _despite_passing_faults():
                update_record(record, job=successor)
            client.call("scontrol", "release", successor)
            log(f"This job cannot be requeued, so job {successor} takes over.")
    except UserError:
        with _despite_passing_faults():
            update_record(record, state="failed")
        raise


def _keep_releasing(records: Path) -> None:
    while True:
        _release_failed_launches(records)
        time.sleep(RELEASE_SECONDS)


def _release_failed_launches(records: Path) -> None:
    """Slurm holds a job whose node failed to start it, and the study would wait for it for ever."""
    with suppress(UserError, OSError):  # Another job's trouble must not end this one.
        jobs = client.queue(("Name", "Reason"), "--me", "--states=PENDING")
        if held := {(job["id"], job["Name"]) for job in jobs if client.LAUNCH_FAILED.search(job["Reason"])}:
            ours = {(record.job, record.job_name) for record in map(read_record, records.glob("*.json"))}
            for job, name in sorted(held & ours):
                if client.count_event(job, "releases") <= MOST_RELEASES:
                    client.call("scontrol", "release", job)
                    log(f"Released job {job}, {name}, which Slurm had held after a failed launch.")


def _conclude(record: Path, state: State) -> None:
    if record.parent.name != OWN_RECORDS.name:
        update_record(record, state=state)
        return
    with suppress(OSError):
        record.unlink()
        record.parent.rmdir()


def _saves_folder(command: Sequence[str]) -> Path | None:
    """Where the command keeps what a later attempt builds on."""
    if command[0] == "train":
        run_dir = flag_value(command, "--run_dir")
        with suppress(UserError):
            run_dir = run_dir or load_config(flag_value(command, "--config") or "").run_dir
        return RunFolder(Path(run_dir).expanduser()).checkpoint(0).parent if run_dir else None
    if out := flag_value(command, "--out"):
        return Path(out).expanduser()
    paths = [Path(word).expanduser() for word in command[2:3]]
    runs = (run for path in paths for run in (RunFolder(path), run_of(path)) if run and run.exists())
    return next((run.evaluation(0).parent for run in runs), OUTSIDE_RUNS)


def _saved(command: Sequence[str]) -> Saved:
    """Each file with its size. Drafts and locks are hidden, and do not count."""
    folder, found = _saves_folder(command), set()
    for place, folders, files in os.walk(folder) if folder else ():
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(place, name) for name in files if not name.startswith(".")):
            with suppress(OSError):
                found.add((str(path), path.stat().st_size))
    return found
