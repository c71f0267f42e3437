"""The ranks of a run: starting their process group, keeping them in step, and ending a job that hangs."""

import atexit
import faulthandler
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch import Tensor

from trapezia.console import duration
from trapezia.errors import MachineFault, UserError
from trapezia.ranks import Ranks, current_ranks
from trapezia.stopping import Stopped
from trapezia.train.config import DeepSpeedConfig

Value = TypeVar("Value")

HUNG_STATUS = 124  # the exit status of timeout(1)
TICK_SECONDS = 0.5


@dataclass(frozen=True)
class DistContext:
    """This rank and its device. Every method is a collective, which all ranks call in the same order."""

    ranks: Ranks
    device: torch.device

    def all_gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in the order of the ranks. The value is pickled."""
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def all_gather_scalars(self, **values: Tensor | float) -> dict[str, list[float]]:
        """Return every rank's numbers by name, with one collective and one read from the device."""
        table = torch.zeros(len(values), self.ranks.world_size, dtype=torch.float64, device=self.device)
        for row, value in zip(table, values.values(), strict=True):
            row[self.ranks.rank].add_(value)
        torch.distributed.all_reduce(table)
        return dict(zip(values, table.tolist(), strict=True))

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raise one rank's `UserError` or `OSError` on all ranks, so that none is left waiting."""
        own_error = None
        try:
            yield
        except (UserError, OSError) as error:
            own_error = error
        for found in (own_error, *self.all_gather(own_error)):
            if found is not None:
                raise found

    def on_rank0(self, function: Callable[[], Value]) -> Value:
        """Call a function on rank 0 only, and give its result or its error to all ranks."""
        with self.sync_errors():
            value = function() if self.ranks.is_first else None
        return cast(Value, self.all_gather(value)[0])


@contextmanager
def init_distributed(device: torch.device, timeout: timedelta) -> Iterator[DistContext]:
    """Join the other ranks. The process group outlives the block, because DeepSpeed holds on to it."""
    ranks = current_ranks()
    # DeepSpeed takes LOCAL_RANK for the device's index, and quietly trains on the CPU if left to choose.
    local_rank = ranks.local_rank if device.index is None else device.index
    with set_environment({"LOCAL_RANK": str(local_rank), "DS_ACCELERATOR": device.type}):
        if not torch.distributed.is_initialized():
            _init_process_group(ranks, device, timeout)
        try:
            yield DistContext(ranks, device)
        except BaseException as error:
            if device.type == "cuda" and not isinstance(error, Stopped):
                # NCCL would wait for ranks that may know nothing of this error.
                atexit.unregister(_destroy_process_group)
            if isinstance(error, RuntimeError) and " by peer" in str(error):
                raise SystemExit(f"error: Rank {ranks.rank} ends because another rank has.") from error
            raise


@contextmanager
def set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _init_process_group(ranks: Ranks, device: torch.device, timeout: timedelta) -> None:
    is_alone = ranks.world_size == 1
    if not is_alone and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(
            f"{ranks.world_size} ranks were launched without MASTER_ADDR and MASTER_PORT.",
            "Export the first node's address and a free port before srun, as slurm/pretrain.sbatch does.",
        )
    try:
        torch.distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=torch.distributed.HashStore() if is_alone else None,  # a single rank needs no port
            rank=ranks.rank,
            world_size=ranks.world_size,
            timeout=timeout,
            # Binding a single rank to its device makes NCCL fail at start-up on some machines.
            device_id=device if device.type == "cuda" and not is_alone else None,
        )
    except torch.distributed.DistBackendError as error:
        if "Duplicate GPU" not in str(error):
            raise
        raise UserError(
            f"Two ranks share a GPU of {socket.gethostname()}, which NCCL does not allow.",
            "Start one rank for each GPU: under Slurm, make --ntasks-per-node equal to --gpus-per-node.",
        ) from error
    except torch.distributed.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise MachineFault(
            f"Port {os.environ['MASTER_PORT']} is in use on {socket.gethostname()}, perhaps by another run.",
            "Give the launcher another --master_port, or set MASTER_PORT.",
        ) from error
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@dataclass
class _Phase:
    name: str
    limit_key: str
    allowed_seconds: float
    spent_seconds: float = 0.0


class Watchdog:
    """Ends the process when a phase of the run takes too long. Use it as a context manager.

    A rank that waits in a collective cannot be interrupted, so no exception is raised.
    """

    def __init__(self, limits: DeepSpeedConfig) -> None:
        self._limits, self._done = limits, threading.Event()
        self.expect("start-up", slow=True)

    def __enter__(self) -> "Watchdog":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def expect(self, phase: str, *, slow: bool = False) -> None:
        """Start the clock for the next phase. Anything but an ordinary step is `slow`."""
        if slow:
            self._phase = _Phase(phase, "long_timeout_minutes", self._limits.longest_wait_seconds)
        else:
            self._phase = _Phase(phase, "timeout_minutes", 60 * self._limits.timeout_minutes)

    def _watch(self) -> None:
        # Counting ticks leaves out the time for which the whole job was suspended.
        while not self._done.wait(TICK_SECONDS):
            phase = self._phase
            if phase.spent_seconds >= phase.allowed_seconds:
                _abort(phase)
            phase.spent_seconds += TICK_SECONDS


def _abort(phase: _Phase) -> None:
    message = (
        f"error: Rank {current_ranks().rank} has spent over {duration(phase.allowed_seconds)} on "
        f"{phase.name}, so it or another rank has hung. Run the same command to resume; if the work is only "
        f"slow, raise deepspeed.{phase.limit_key}. This rank's threads stood here:\n"
    )
    # Bypass Python's streams, whose lock the hung thread may hold.
    with suppress(OSError):
        os.write(2, message.encode())
        faulthandler.dump_traceback(2)
    os._exit(HUNG_STATUS)
