"""Run a function on a device in a child process, where a crash, a hang or an illegal access stays.

After an illegal access CUDA refuses all further work of the process, the fallback's included.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

Value = TypeVar("Value")
# A job's request to save and stop may reach all its processes, and must not pass for the child's crash.
STOP_SIGNALS = {signal.SIGUSR1, signal.SIGTERM, signal.SIGINT}
# Not multiprocessing, which would run the main script of whoever loads a model a second time.
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class ChildFailure(Exception):
    """The child ended without a result. The message says how."""


def run_isolated(work: Callable[[], Value], device: torch.device, seconds: float) -> Value:
    """Return `work()`. It and its result must pickle."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    with tempfile.TemporaryDirectory(prefix="trapezia-trial-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps((work, device)))
        status = _run_child(folder, seconds)
        if (folder / "result").exists():
            return pickle.loads((folder / "result").read_bytes())
        if not (folder / "shut-out").exists():
            said = (folder / "output").read_text(errors="replace").strip().splitlines()[-1:]
            raise ChildFailure(": ".join([_describe_exit(status, seconds), *said]))
    return work()  # a GPU in exclusive mode admits only this process


def _run_child(folder: Path, seconds: float) -> int | None:
    """Run the child. Return its exit status, or None if it ran out of time."""
    command = [sys.executable, "-c", _CHILD, str(folder), *map(str, sys.path)]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # which the child inherits
    try:
        with (folder / "output").open("wb") as output:
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        return child.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # and the compilers that it started
        child.communicate()


def _describe_exit(status: int | None, seconds: float) -> str:
    if status is None:
        return f"did not finish in {seconds:g} s"
    return f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


def serve(name: str) -> None:
    """Do the work that lies in the folder `name`. The child process runs this."""
    folder = Path(name)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    work, device = pickle.loads((folder / "work").read_bytes())
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    except RuntimeError:
        (folder / "shut-out").touch()
    else:
        (folder / "partial").write_bytes(pickle.dumps(work()))
        (folder / "partial").rename(folder / "result")
    os._exit(0)  # a broken driver may hang while it shuts down


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is ever written, so this returns when the parent has gone
    os.killpg(0, signal.SIGKILL)
