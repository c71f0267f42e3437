"""The ranks of a run, and how they come to agree."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from trapezia.errors import MachineFault, UserError
from trapezia.ranks import Ranks, current_ranks
from trapezia.stopping import Stopped

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    """Every method is a collective: all ranks call it, in the same order."""

    ranks: Ranks
    device: torch.device

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, in the order of the ranks."""
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise one rank's refusal or file error on all of them, so that none is left waiting."""
        fault = None
        try:
            yield
        except (UserError, OSError) as error:
            fault = error
        for found in (fault, *self.gather(fault)):
            if found is not None:
                raise found

    def first(self, work: Callable[[], Value]) -> Value:
        """Do the work on the first rank, and give its result or its refusal to all."""
        with self.together():
            value = work() if self.ranks.is_first else None
        return cast(Value, self.gather(value)[0])

    def pool(self, **values: Tensor | float) -> dict[str, list[float]]:
        """Each rank's numbers by name, for one collective and one read from the device."""
        table = torch.zeros(len(values), self.ranks.world_size, dtype=torch.float64, device=self.device)
        for row, value in zip(table, values.values(), strict=True):
            row[self.ranks.rank].add_(value)
        dist.all_reduce(table)
        return dict(zip(values, table.tolist(), strict=True))


@contextmanager
def joined(device: torch.device, timeout: timedelta) -> Iterator[Team]:
    """Meet the other ranks. Their group lasts as long as the process, because DeepSpeed holds on to it."""
    ranks = current_ranks()
    # DeepSpeed takes LOCAL_RANK for the device's index, and quietly trains on the CPU if left to choose.
    local_rank = ranks.local_rank if device.index is None else device.index
    with environment({"LOCAL_RANK": str(local_rank), "DS_ACCELERATOR": device.type}):
        if not dist.is_initialized():
            _meet(ranks, device, timeout)
        try:
            yield Team(ranks, device)
        except BaseException as error:
            if device.type == "cuda" and not isinstance(error, Stopped):
                atexit.unregister(_part)  # NCCL would wait for ranks that may know nothing of this error
            if isinstance(error, RuntimeError) and " by peer" in str(error):
                raise SystemExit(f"error: Rank {ranks.rank} ends because another rank has.") from error
            raise


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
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


def _meet(ranks: Ranks, device: torch.device, timeout: timedelta) -> None:
    alone = ranks.world_size == 1
    if not alone and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError(
            f"{ranks.world_size} ranks were launched without MASTER_ADDR and MASTER_PORT. Export the first "
            "node's address and a free port before srun, as slurm/pretrain.sbatch does."
        )
    try:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=dist.HashStore() if alone else None,  # a lone rank needs no port
            rank=ranks.rank,
            world_size=ranks.world_size,
            timeout=timeout,
            # As DeepSpeed does: binding a lone rank makes NCCL fail at start-up on some machines.
            device_id=device if device.type == "cuda" and not alone else None,
        )
    except dist.DistBackendError as error:
        if "Duplicate GPU" not in str(error):
            raise
        raise UserError(
            f"Two ranks share a GPU of {socket.gethostname()}, which NCCL does not allow. Start one rank "
            "for each GPU: under Slurm, make --ntasks-per-node equal to --gpus-per-node."
        ) from error
    except dist.DistNetworkError as error:
        if "EADDRINUSE" not in str(error):
            raise
        raise MachineFault(
            f"Port {os.environ['MASTER_PORT']} is in use on {socket.gethostname()}, perhaps by another run. "
            "Give the launcher another --master_port, or set MASTER_PORT."
        ) from error
    atexit.register(_part)


def _part() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
