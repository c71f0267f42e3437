"""The instruments of the benchmarks: timing, counting memory, and the machine's own peak rates."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.kernels import linear
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.models.backend import DTYPES

Work = Callable[[], object]

# Quicker work is repeated within a timing, so that waiting for the device is a small part of it.
SHORTEST_TIMING_SECONDS = 0.05
MATRIX_SIZE = {"cpu": 2048, "cuda": 8192}
COPIED_BYTES = 2**29  # beyond any cache
RATE_SECONDS = 3.0


# Time


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one call, in the best round
    spread: float  # how much slower the median round was, as a fraction


def time_in_turn(
    works: Sequence[Work],
    device: torch.device,
    rounds: int,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    advance: Callable[[], None] = lambda: None,
) -> list[Timing]:
    """Time each piece of work `rounds` times, and more until `seconds` have passed. Warm them up first.

    They take turns, so that a change of clock speed or load falls on them all.
    """

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return clock()

    times: list[list[float]] = [[] for _ in works]
    deadline = now() + seconds
    while works and (len(times[0]) < rounds or now() < deadline):
        for work, earlier in zip(works, times, strict=True):
            calls = max(int(SHORTEST_TIMING_SECONDS / min(earlier)), 1) if earlier else 1
            started = now()
            for _ in range(calls):
                work()
            earlier.append((now() - started) / calls)
            advance()
    return [Timing(min(each), statistics.median(each) / min(each) - 1) for each in times]


# Memory


def saved_bytes(work: Work) -> int:
    """Run `work`, and return the bytes that autograd keeps alive for its backward pass, inputs included."""
    storages = {}

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in storages.values())


# The machine


@dataclass(frozen=True)
class Machine:
    """A device, with the measured rates against which everything on it is judged."""

    name: str
    device: torch.device
    threads: int
    precision: str
    torch_version: str
    memory_bytes: int
    products: Mapping[str, float]  # FLOP a second of each library's matrix product
    bandwidth: float  # bytes read plus bytes written in a second

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def matmul_flops(self) -> float:
        """The best FLOP/s of any library. On some processors torch's own product is far from the fastest."""
        return max(self.products.values())

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def explain_shortage(self, estimate: float) -> str | None:
        """Say why work of about so many bytes should not be tried, if so. A host would kill the process."""
        if estimate <= self.memory_bytes * (1 if self.device.type == "cuda" else 0.7):
            return None
        return f"it needs about {estimate / 1e9:,.0f} GB, and the device has {self.memory_bytes / 1e9:,.0f}"


def measure_machine(device: torch.device, precision: str) -> Machine:
    """Measure a device's matrix-multiply rate and memory bandwidth."""
    if device.type not in MATRIX_SIZE:
        raise UserError(f"The benchmarks run on cpu and cuda, not on {device}.")
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()  # as training and evaluation do
    if precision == "auto":
        precision = "bf16" if on_gpu else "fp32"
    size = MATRIX_SIZE[device.type]
    # The numbers are random, since a GPU multiplies zeros and ones faster.
    a, b, product = torch.randn(3, size, size, device=device).to(DTYPES[precision])
    source, target = torch.ones(2, COPIED_BYTES // 4, device=device)
    products: dict[str, Work] = {"torch": lambda: torch.mm(a, b, out=product)}
    if not on_gpu and precision == "fp32":
        if torch.backends.mkldnn.is_available():
            blocked = a.to_mkldnn()
            products["onednn"] = lambda: torch.nn.functional.linear(blocked, blocked)
        if linear.kernel_is_faster():
            products["trapezia"] = lambda: linear.matmul(a, b, out=product)
    works = [lambda: target.copy_(source), *products.values()]
    for work in works:
        work()
    copy, *timings = time_in_turn(works, device, rounds=3, seconds=RATE_SECONDS)
    return Machine(
        name=torch.cuda.get_device_name(device) if on_gpu else _name_processor(),
        device=device,
        threads=torch.get_num_threads(),
        precision=precision,
        torch_version=str(torch.__version__),
        memory_bytes=torch.cuda.get_device_properties(device).total_memory if on_gpu else _read_host_memory(),
        products={name: 2 * size**3 / each.seconds for name, each in zip(products, timings, strict=True)},
        bandwidth=2 * COPIED_BYTES / copy.seconds,
    )


def _name_processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _read_host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
