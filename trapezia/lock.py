"""Allow one writer for a folder, across the nodes of a shared file system.

`flock` is missing on Lustre and local to a node on GPFS, so the lock is a folder that appears
atomically. It holds one file, whose name says who the owner is and whose content is the owner's
heartbeat. Taking over from a dead owner renames that file, which only one contender can do.

`filelock.SoftFileLease` is not used, because it knows nothing of Slurm: a requeued job would wait out its own
earlier lease on the GPUs' time. It also cannot take over the `.lock` folder of a killed earlier release.
"""

import errno
import hashlib
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from urllib.parse import quote, unquote

from trapezia.console import log
from trapezia.errors import UserError

LOCK_NAME = ".lock"
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 60.0  # An owner on another node is dead once its heartbeat has stood still so long.


@dataclass(frozen=True)
class Owner:
    """A process that holds a lock. The name of its file in the lock's folder spells out these fields."""

    host: str = "an unknown host"
    pid: str = ""
    started: str = ""  # tells the process from a later one with its pid
    pid_space: str = ""  # equal where pids mean the same: one boot of one machine, one container
    job: str = ""
    restarts: str = ""
    nonce: str = ""

    @property
    def file_name(self) -> str:
        return "+".join(quote(part, safe="") for part in astuple(self))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" + (f" (Slurm job {self.job})" if self.job else "")


@dataclass(frozen=True)
class Lock:
    """A lock that this process holds."""

    file: Path

    def check(self) -> None:
        """Raise if the lock was lost. Call this before writing: a long freeze looks like death to others."""
        if not self.file.exists():
            raise UserError(f"{self.file.parent.parent} was taken over by another job, so this one stops.")


@contextmanager
def lock_folder(
    folder: Path, silence_seconds: float = SILENCE_SECONDS, *, wait: Callable[[], None] | None = None
) -> Iterator[Lock]:
    """Hold `folder`, which is made if missing, or raise a UserError that names its live owner.

    Given `wait`, a live owner is no error: `wait` is called, and then the lock is tried again.
    """
    me = _this_process()
    file = folder / LOCK_NAME / me.file_name
    while not (_create(file) or _take_over(file, me, silence_seconds, wait)):
        time.sleep(0.05)
    released = threading.Event()
    heart = threading.Thread(target=_beat, args=(file, released), daemon=True)
    heart.start()
    try:
        yield Lock(file)
    finally:
        released.set()
        heart.join()
        # A lock that cannot be dropped must end this process, which others would take for a live owner.
        with suppress(FileNotFoundError):
            file.unlink()
            with suppress(OSError):
                file.parent.rmdir()


def _create(file: Path) -> bool:
    """Take a lock that nobody holds. Return False if somebody does."""
    draft = file.parent.with_name(f"{LOCK_NAME}.{secrets.token_hex(4)}.tmp")
    draft.mkdir(parents=True)
    try:
        (draft / file.name).touch()
        draft.rename(file.parent)  # fails on a folder that is not empty
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _take_over(file: Path, me: Owner, silence_seconds: float, wait: Callable[[], None] | None) -> bool:
    """Take the lock of a dead owner. Return False if it has changed hands meanwhile."""
    try:
        # The owner's file comes before any that a file manager or NFS has left beside it.
        for held in sorted(file.parent.iterdir(), key=lambda path: path.name.startswith(".")):
            owner = Owner(*map(unquote, held.name.split("+")[: len(fields(Owner))]))
            if _is_alive(owner, me, held, silence_seconds):
                if wait:
                    wait()
                    return False
                raise UserError(
                    f"{file.parent.parent} is in use by {owner}. Stop that, or use another folder."
                )
            held.rename(file)
            return True
    except FileNotFoundError:
        pass
    return False


def _is_alive(owner: Owner, me: Owner, heartbeat: Path, silence_seconds: float) -> bool:
    if me.started and owner.pid_space == me.pid_space:
        return _start_time(owner.pid) == owner.started
    if me.job and owner.job == me.job and owner.restarts != me.restarts:
        return False  # Slurm ends a job's earlier attempt before it starts the next.
    # Watching for a change needs no agreement between two nodes' clocks.
    log(f"{heartbeat.parent.parent} is locked by {owner}. Watching it for {silence_seconds:g} s.")
    first, deadline = heartbeat.read_bytes(), time.monotonic() + silence_seconds
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if heartbeat.read_bytes() != first:
            return True
    return False


def _beat(file: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_SECONDS):
        # Never creates the file: a lock that was taken over stays lost.
        with suppress(OSError), file.open("r+b", buffering=0) as heartbeat:
            heartbeat.write(secrets.token_hex(8).encode())
            os.fsync(heartbeat.fileno())


def _this_process() -> Owner:
    host, pid = socket.gethostname(), str(os.getpid())
    space = host
    with suppress(OSError):
        space += Path("/proc/sys/kernel/random/boot_id").read_text()
        space += str(Path("/proc/self/ns/pid").readlink())
    return Owner(
        host=host[:64],
        pid=pid,
        started=_start_time(pid) or "",
        pid_space=hashlib.sha256(space.encode()).hexdigest()[:16],
        job=os.environ.get("SLURM_JOB_ID", ""),
        restarts=os.environ.get("SLURM_RESTART_COUNT", "0"),
        nonce=secrets.token_hex(4),
    )


def _start_time(pid: str) -> str | None:
    """Read when a process of this machine began, in clock ticks since boot. None means that it has ended."""
    try:
        state, *rest = Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state in "ZX" else rest[18]
