"""Starting one step on this machine, and ending it with all its processes."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trapezia.ranks import free_port
from trapezia.study.logs import begin_attempt
from trapezia.study.steps import Step

# The shell becomes the step, and leaves a guard in its process group. The guard waits for the end of a pipe
# that only the executor holds, which comes however the executor dies, and then kills the group.
GUARDED = ["/bin/sh", "-c", 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-', "step"]


@dataclass(frozen=True)
class Lane:
    """The share of the machine that one step gets."""

    gpus: Sequence[str]
    cores: int


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        return []  # Spares the import.
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def lanes(count: int, gpus: Sequence[str]) -> list[Lane]:
    """Equal shares. With fewer GPUs than lanes, the lanes take them in turn."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = max(1, len(gpus) // count)
    starts = [index * share % max(1, len(gpus)) for index in range(count)]
    return [Lane(gpus[start : start + share], max(1, cores // count)) for start in starts]


def ranks_in(lane: Lane, step: Step) -> int:
    """The most that fit and that divide the step's own number, and so divide its batch."""
    wanted, room = step.ranks or 1, len(lane.gpus) or max(2, lane.cores)
    return max(count for count in range(1, room + 1) if wanted % count == 0)


def command_in(lane: Lane, step: Step) -> tuple[list[str], dict[str, str]]:
    """The words to run, and the variables to add to the environment."""
    ranks = ranks_in(lane, step)
    gpus = lane.gpus[:ranks] if step.ranks else []
    # PYTHONSAFEPATH: a folder called trapezia in the working directory must not shadow the package.
    variables = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
    if "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(max(1, lane.cores // ranks))
    if gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # The launcher cannot address a GPU by its UUID, as a MIG slice must be and some schedulers do.
    by_index = bool(gpus) and gpus[0].isdecimal()
    direct = [sys.executable, "-m", "trapezia", *step.command]
    if ranks == 1 and not (step.trains and by_index):
        return direct, variables
    script = shutil.which("deepspeed", path=sysconfig.get_path("scripts"))
    launcher = [sys.executable, script] if script else [sys.executable, "-m", "deepspeed.launcher.runner"]
    # Given a count, the launcher ignores CUDA_VISIBLE_DEVICES. Left alone, it reads /job/hostfile.
    options = ["--hostfile", os.devnull, "--master_port", str(free_port()), "--log_level", "error"]
    count = [] if by_index else ["--num_gpus", str(ranks)]
    program = ["--module", "trapezia", *step.command]
    if gpus and not by_index:  # It then writes indices into the variable, so each rank gets it back.
        program = ["--no_python", "--no_local_rank", "env", f"CUDA_VISIBLE_DEVICES={','.join(gpus)}", *direct]
    return [*launcher, *options, *count, *program], variables


def start(step: Step, lane: Lane, log: Path, shared: Mapping[str, str] | None = None) -> psutil.Popen:
    """In a session of its own: Ctrl-C reaches the executor alone, and the group can be ended whole.

    `shared` holds the study's environment variables.
    """
    words, variables = command_in(lane, step)
    begin_attempt(log, step.command_line, private=bool(step.private))
    with log.open("ab") as file:
        return psutil.Popen(
            [*GUARDED, *words],
            env={**os.environ, **(shared or {}), **variables},
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )


def ask_to_stop(process: psutil.Popen) -> None:
    """Signal the ranks themselves: the launcher forwards nothing, and would not wait for their save."""
    with suppress(psutil.Error):
        if "--master_port" not in process.cmdline():
            process.terminate()
            return
        ranks = [rank for child in process.children() for rank in child.children() if _is_rank(rank)]
        if not ranks:
            kill(process)
        for rank in ranks:
            rank.terminate()


def kill(process: psutil.Popen) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    process.stdin.close()


def _is_rank(process: psutil.Process) -> bool:
    return "LOCAL_RANK" in process.environ()
