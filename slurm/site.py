"""What differs from one cluster to the next."""

import math
import re
import shlex
import sys
from dataclasses import dataclass, fields
from pathlib import Path

from trapezia.config import read_yaml
from trapezia.errors import UserError
from trapezia.study.config import typed_settings

TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", re.IGNORECASE)
MEMORY = re.compile(r"(\d+) ?([KMGT])i?B?", re.IGNORECASE)
SECRET = re.compile(r"token|key|secret|passw|credential|auth|login|://[^/\s]*@", re.IGNORECASE)
# The executor relies on these, or sets them from other keys.
OWNED_OPTIONS = (
    *("--array", "--dependency", "--job-name", "--output", "--error", "--open-mode", "--chdir", "--wrap"),
    *("--nodes", "--ntasks", "--ntasks-per-node", "--gpus", "--gpus-per-task", "--hold", "--wait"),
    *("--clusters", "--kill-on-invalid-dep", "--test-only"),
    *("-a", "-d", "-J", "-o", "-e", "-D", "-N", "-n", "-G", "-H", "-W", "-M"),
)


@dataclass(frozen=True)
class Site:
    """A cluster. What is unset is left to Slurm's defaults.

    Args:
        partition: For the jobs that use GPUs.
        cpu_partition: For preparing data and writing reports. Unset, `partition`.
        account: To charge.
        qos: Quality of service.
        time: A job's limit, as sbatch takes it. Longer work continues in further jobs.
        gpu_type: As in --gpus-per-node=h100:8.
        gpus_per_node: Most GPUs to take of one node; 0 for one rank a node, on its CPUs.
        cpus_per_rank: Cores for each GPU.
        memory_per_rank: Host memory for each GPU.
        cpu_job_cpus: Cores of a job that needs no GPU.
        cpu_job_memory: Its memory.
        offline: The compute nodes cannot reach the network.
        setup: Shell lines that every job runs first.
        python: The interpreter on the nodes. Unset, the one that submits.
        options: More sbatch options for every job.
        gpu_options: More for the jobs that use GPUs.
        cpu_options: More for the others.
        save_minutes: How long before the time limit a job saves and stops.
        retries: Attempts in a row that may save nothing, after the first.
    """

    partition: str | None = None
    cpu_partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str = "24:00:00"
    gpu_type: str | None = None
    gpus_per_node: int = 8
    cpus_per_rank: int = 8
    memory_per_rank: str | None = "32G"
    cpu_job_cpus: int = 16
    cpu_job_memory: str | None = "32G"
    offline: bool = False
    setup: tuple[str, ...] = ()
    python: str | None = None
    options: tuple[str, ...] = ()
    gpu_options: tuple[str, ...] = ()
    cpu_options: tuple[str, ...] = ()
    save_minutes: float = 10.0
    retries: int = 3

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 1 if field.name in ("cpus_per_rank", "cpu_job_cpus") else 0
            if isinstance(value, int | float) and value < least:
                raise UserError(f"{field.name} is {value}, and must be at least {least}.")
        if not TIME.fullmatch(self.time):
            raise UserError(f"time is {self.time}, and must be minutes, H:MM:SS or DAYS-HH:MM:SS.")
        for name in ("memory_per_rank", "cpu_job_memory"):
            if (size := getattr(self, name)) is not None and not MEMORY.fullmatch(size):
                raise UserError(f"{name} is {size}, and must be a whole number with its unit, such as 32G.")
        for option in (*self.options, *self.gpu_options, *self.cpu_options):
            option_words(option)

    @property
    def minutes(self) -> float:
        """The time limit. Without days it is M, M:S or H:M:S, and after them H, H:M or H:M:S."""
        if self.time.isalpha():
            return math.inf
        days, _, clock = self.time.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        hours, minutes, seconds = [*([] if days or len(parts) == 3 else [0]), *parts, 0, 0][:3]
        return (24 * int(days or 0) + hours) * 60 + minutes + seconds / 60 or math.inf

    @property
    def has_secrets(self) -> bool:
        """Whether a set-up line seems to hold one, which the shell may echo into the log."""
        return any(map(SECRET.search, self.setup))

    @property
    def interpreter(self) -> str:
        return str(Path(self.python).expanduser()) if self.python else sys.executable


def load_site(path: str | None) -> Site:
    if path is None:
        return Site()
    tree = read_yaml(Path(path).expanduser())
    try:
        return Site(**typed_settings(Site, tree))
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def memory_of(size: str | None, count: int = 1) -> str | None:
    match = MEMORY.fullmatch(size or "")
    return f"{int(match[1]) * count}{match[2].upper()}" if match else None


def option_words(text: str) -> list[str]:
    """An entry of `options`, split as a shell would split it."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"The option {text} cannot be read: {error}.") from error
    if not words or not words[0].startswith("-"):
        raise UserError(f"The option {text!r} must begin with a dash, as in --constraint=ib.")
    for word in words:
        if (name := word.partition("=")[0] if word.startswith("--") else word[:2]) in OWNED_OPTIONS:
            raise UserError(f"The option {name} is the study's to set. Leave it out.")
    return words
