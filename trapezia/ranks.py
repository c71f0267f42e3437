"""The processes of a job: which rank this one is, a port at which ranks can meet, and each rank's caches."""

import os
import secrets
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trapezia.errors import MachineFault

# These lie below the ports that the kernel hands out, which any program could get while the ranks start.
PORTS = range(20000, 30000)
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that a launcher started."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @property
    def is_first(self) -> bool:
        return self.rank == 0


def current_ranks() -> Ranks:
    """Read the ranks that `deepspeed`, `torchrun` or `srun` set. Without a launcher there is one rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Ranks(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)))
    # A batch script sees SLURM_NTASKS too, yet is one process. Only srun sets the step's count.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env:
        return Ranks(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"]))
    return Ranks()


def free_port(preference: int | None = None) -> int:
    """Find a free port on this machine. Different preferences, such as job ids, give different ports."""
    first = secrets.randbelow(len(PORTS)) if preference is None else preference
    for offset in range(len(PORTS)):
        port = PORTS[(first + offset * 101) % len(PORTS)]
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise MachineFault(f"No port from {PORTS[0]} to {PORTS[-1]} is free on {socket.gethostname()}.")


def local_caches() -> dict[str, str]:
    """Return variables that give this rank its own compiler caches on this node, unless the user set them."""
    root = Path(tempfile.gettempdir(), f"trapezia-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():  # Compiled code is loaded from there, so it must be ours.
        root = Path(tempfile.mkdtemp(prefix="trapezia-"))
    # The host is part of the name, since some sites put TMPDIR on a shared disk.
    own = root / f"{socket.gethostname()}-{current_ranks().local_rank}"
    return {name: os.environ.get(name, str(own / name.split("_")[0].lower())) for name in CACHE_VARIABLES}
