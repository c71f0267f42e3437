"""The site file, which holds what differs from one cluster to the next."""

import math
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from trapezia.config import build_config, name_file_in_errors, parse_settings, read_yaml
from trapezia.errors import UserError
from trapezia.settings import check_bounds, setting

TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|unlimited|infinite", re.IGNORECASE)
MEMORY = re.compile(r"(\d+) ?([KMGT])i?B?", re.IGNORECASE)
SECRET = re.compile(r"token|key|secret|passw|credential|auth|login|://[^/\s]*@", re.IGNORECASE)
# A submission relies on these options, or sets them from other keys.
OWNED_OPTIONS = (
    *("--array", "--dependency", "--job-name", "--output", "--error", "--open-mode", "--chdir", "--wrap"),
    *("--nodes", "--ntasks", "--ntasks-per-node", "--gpus", "--gpus-per-task", "--hold", "--wait"),
    *("--clusters", "--kill-on-invalid-dep", "--test-only"),
    *("-a", "-d", "-J", "-o", "-e", "-D", "-N", "-n", "-G", "-H", "-W", "-M"),
)


@dataclass(frozen=True)
class Site:
    """A cluster. Whatever is unset is left to Slurm's defaults."""

    partition: str | None = setting(None, "The partition of the jobs that use GPUs.")
    cpu_partition: str | None = setting(
        None, "The partition for preparing data and writing reports. By default it is `partition`."
    )
    account: str | None = setting(None, "The account to charge.")
    qos: str | None = setting(None, "The quality of service.")
    time: str = setting(
        "24:00:00", "The time limit of a job, as sbatch takes it. Longer work continues in further jobs."
    )
    gpu_type: str | None = setting(None, "The type of GPU to ask for, such as h100.")
    gpus_per_node: int = setting(
        8, "The most GPUs to take of one node. 0 puts one rank on the CPUs of each node.", ge=0
    )
    cpus_per_rank: int = setting(8, "The cores for each GPU.", ge=1)
    memory_per_rank: str | None = setting("32G", "The host memory for each GPU. null asks for none.")
    cpu_job_cpus: int = setting(16, "The cores of a job that needs no GPU.", ge=1)
    cpu_job_memory: str | None = setting("32G", "The memory of a job that needs no GPU. null asks for none.")
    offline: bool = setting(
        False,
        "The nodes have no network. Submitting is refused until `trapezia fetch` has staged everything.",
    )
    setup: tuple[str, ...] = setting((), "Shell lines that every job runs first, under `set -e`.")
    python: str | None = setting(None, "The interpreter on the nodes. By default it is the one that submits.")
    options: tuple[str, ...] = setting((), "More sbatch options for every job.")
    gpu_options: tuple[str, ...] = setting((), "More sbatch options for the jobs that use GPUs.")
    cpu_options: tuple[str, ...] = setting((), "More sbatch options for the jobs that use no GPU.")
    save_minutes: float = setting(
        10.0, "A job saves and stops this long before its time limit, but at most a third of the limit.", ge=0
    )
    retries: int = setting(3, "A job fails when this many retries in a row have saved nothing.", ge=0)

    def __post_init__(self) -> None:
        check_bounds(self)
        if not TIME.fullmatch(self.time):
            raise UserError(f"time is {self.time}, and must be minutes, H:MM:SS or DAYS-HH:MM:SS.")
        for name in ("memory_per_rank", "cpu_job_memory"):
            if (size := getattr(self, name)) is not None and not MEMORY.fullmatch(size):
                raise UserError(f"{name} is {size}, and must be a whole number with its unit, such as 32G.")
        for option in (*self.options, *self.gpu_options, *self.cpu_options):
            split_option(option)

    @property
    def minutes(self) -> float:
        """The time limit in minutes. sbatch reads M, M:S or H:M:S, and after DAYS- H, H:M or H:M:S."""
        if self.time.isalpha():
            return math.inf
        days, _, clock = self.time.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        hours, minutes, seconds = [*([] if days or len(parts) == 3 else [0]), *parts, 0, 0][:3]
        return (24 * int(days or 0) + hours) * 60 + minutes + seconds / 60 or math.inf

    @property
    def has_secrets(self) -> bool:
        """Whether a set-up line seems to hold a secret, which the shell may echo into the log."""
        return any(map(SECRET.search, self.setup))

    @property
    def interpreter(self) -> str:
        return str(Path(self.python).expanduser()) if self.python else sys.executable


def load_site(path: str | Path | None) -> Site:
    """Read a site file. Without one, every key has its default."""
    if path is None:
        return Site()
    tree = read_yaml(Path(path).expanduser())
    with name_file_in_errors(Path(path)):
        return build_config(Site, parse_settings(Site, tree))


def scale_memory(size: str | None, count: int = 1) -> str | None:
    """Multiply a size such as "32 GB", and spell it as sbatch does."""
    match = MEMORY.fullmatch(size or "")
    return f"{int(match[1]) * count}{match[2].upper()}" if match else None


def split_option(text: str) -> list[str]:
    """Split an entry of `options` as a shell would, and refuse one that a site file may not set."""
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
