"""Call sbatch, squeue, scontrol and scancel, and wait out a controller that is busy or failing over."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trapezia.console import warn
from trapezia.errors import MachineFault, UserError
from trapezia.lock import lock_folder
from trapezia.stopping import DEADLINE_VARIABLE

# These would leak from this shell or job into a new job, undo its options, or filter what Slurm shows.
WITHHELD = re.compile(
    r"(SLURM|SQUEUE|SCANCEL|SCONTROL)_.*|SBATCH_(EXPORT|GET_USER_ENV|WAIT|ARRAY_INX|ERROR|CLUSTERS|GPUS.*)"
    rf"|MASTER_ADDR|MASTER_PORT|WORLD_SIZE|{DEADLINE_VARIABLE}"
)
CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
# The controller has answered, and done nothing.
NOT_READY = re.compile("standby mode|Unable to create job record|not be altered now|not available right now")
NO_ANSWER = re.compile(
    "Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted|Munge encode failed"
    "|Communication (connection|shutdown) failure|Resource temporarily unavailable"
)
LONGEST_PAUSE_SECONDS = 15
SILENT_TRIES = 5
FAILOVER_TRIES = 30  # five minutes; by default a backup controller takes over after two
TRIES_IN_JOB = 6000  # a day: a job that cannot requeue itself takes the study's later jobs with it
# The reason that squeue gives for a job that Slurm holds after a failed prolog.
LAUNCH_FAILED = re.compile("failed.requeued.held")
SEPARATOR = "\x1f"
LOCK_SECONDS = 300


class SlurmError(UserError):
    """One of Slurm's commands refused. The message is Slurm's own."""


class SlurmUnavailable(SlurmError, MachineFault):
    """The controller does not answer, or is not ready."""


def require_program(program: str) -> None:
    if shutil.which(program) is None:
        raise SlurmError(f"{program} is not on the PATH. Run this on a Slurm login node.")


def call(*words: str, script: str = "", variables: Mapping[str, str] | None = None) -> str:
    """Run one of Slurm's commands, with `script` as its input, and return what it printed."""
    require_program(words[0])
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in CONNECTION_VARIABLES or not WITHHELD.fullmatch(name)
    }
    environment |= variables or {}
    attempt = 0
    while True:
        done = subprocess.run(words, input=script, capture_output=True, text=True, env=environment)
        if done.returncode == 0:
            return done.stdout
        message = " ".join((done.stderr or done.stdout).split()) or f"{words[0]} failed."
        # When a job ends, Slurm's TERM also reaches the commands that its script has under way.
        if not (NOT_READY.search(message) or NO_ANSWER.search(message) or done.returncode == -signal.SIGTERM):
            raise SlurmError(message)
        attempt += 1
        if attempt >= _count_tries(words[0], message):
            raise SlurmUnavailable(message)
        if attempt == SILENT_TRIES:
            warn(f"Waiting for Slurm's controller. {message}")
        time.sleep(min(attempt, LONGEST_PAUSE_SECONDS))


def _count_tries(program: str, message: str) -> int:
    is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if is_batch_script:
        return TRIES_IN_JOB
    if NOT_READY.search(message):
        return FAILOVER_TRIES
    may_have_gone_through = program == "sbatch" and "connect failure" not in message
    return 1 if may_have_gone_through else SILENT_TRIES


def sbatch(*arguments: str, script: str = "", variables: Mapping[str, str] | None = None) -> str:
    """Submit a job and return its id. Some sites print a banner before it."""
    printed = call("sbatch", "--parsable", *arguments, script=script, variables=variables)
    return printed.strip().splitlines()[-1].partition(";")[0]


def squeue(fields: Sequence[str], *filters: str) -> list[dict[str, str]]:
    """Return the `id` and these `--Format` fields of each job or array task. Times are Unix times."""
    columns = ",".join(f"{field}:{SEPARATOR}" for field in ("JobArrayID", *fields))
    arguments = "--noheader", "--all", "--array", f"--Format={columns}", *filters
    lines = call("squeue", *arguments, variables={"SLURM_TIME_FORMAT": "%s"}).split("\n")
    return [dict(zip(("id", *fields), line.split(SEPARATOR), strict=False)) for line in lines if line]


def count_event(job: str, event: str) -> int:
    """Count one more such event and return the total. The job's comment keeps it, which needs no disk."""
    comment = squeue(("Comment",), "--states=all", f"--jobs={job}")[0]["Comment"].replace("(null)", "")
    earlier = re.search(rf" ?trapezia-{event}=(\d+)", comment)
    count, rest = (int(earlier[1]) + 1, comment.replace(earlier[0], "")) if earlier else (1, comment)
    with suppress(SlurmError):  # A site may forbid it.
        call("scontrol", "update", f"JobId={job}", "Comment=" + f"{rest} trapezia-{event}={count}".strip())
    return count


@contextmanager
def lock_dependencies(folder: Path) -> Iterator[None]:
    """Wait for the turn to edit dependencies, since an array's tasks reach their time limit together."""
    deadline = time.monotonic() + LOCK_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(lock_folder(folder))
                break
            except UserError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        yield
