"""The device that a rank trains on: choosing it, setting it up, and its memory and peak rate."""

import os
import re
import resource
import socket
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from trapezia.errors import MachineFault, UserError
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.kernels.linear import matmul
from trapezia.models.backend import DTYPES
from trapezia.models.loading import default_device
from trapezia.train.config import TrainConfig
from trapezia.train.distributed import DistContext

SLURM_GPU_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")


@dataclass(frozen=True)
class Gpu:
    """The published figures of a GPU, for MFU and for plans."""

    name: str
    tflops: float  # dense bf16, from NVIDIA's data sheets
    gibibytes: int  # of the largest variant, unless the name says otherwise


# The first match wins, so a variant stands before the plain name.
GPUS = (
    Gpu("H100 PCIe", 756, 80),
    Gpu("H100 NVL", 835, 94),
    Gpu("H100", 989, 80),
    Gpu("H200 NVL", 835, 141),
    Gpu("H200", 989, 141),
    Gpu("GH200", 989, 144),
    Gpu("B200", 2250, 180),
    Gpu("A100", 312, 80),
    Gpu("L40S", 362, 45),
    Gpu("A40", 150, 45),
    Gpu("RTX 4090", 165, 24),
)


def find_gpu(name: str) -> Gpu | None:
    """Look up the GPU that a name such as "NVIDIA A100-SXM4-80GB" or "h100_pcie" stands for."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z0-9]+", text.lower()))

    gpu = next((gpu for gpu in GPUS if words(gpu.name) <= words(name)), None)
    size = re.search(r"(\d+) ?gb", name.lower())
    return replace(gpu, gibibytes=min(gpu.gibibytes, int(size[1]))) if gpu and size else gpu


def choose_device(requested: str) -> torch.device:
    """Choose and set up this rank's device. A job that was meant for GPUs never falls back to the CPU."""
    device = torch.device("cpu") if requested == "cpu" else default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif reason := _find_reason_to_expect_gpus(requested):
        raise MachineFault(
            f"{reason}, and torch {torch.__version__} finds no CUDA on {socket.gethostname()}.",
            "Check the driver and torch's build with `trapezia doctor`, or pass --device cpu.",
        )
    else:
        keep_freed_memory()
    return device


def _find_reason_to_expect_gpus(requested: str) -> str | None:
    if requested != "auto":
        return "device is cuda" if requested == "cuda" else None
    for name in SLURM_GPU_VARIABLES:
        if os.environ.get(name) and (name, os.environ[name]) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"Slurm gave this job GPUs ({name}={os.environ[name]})"
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or "SLURM_JOB_ID" in os.environ
    if torch.version.cuda and not are_hidden and any(Path("/dev").glob("nvidia[0-9]*")):
        return "This machine has an NVIDIA GPU"
    return None


def check_precision(precision: str, device: torch.device) -> None:
    is_gpu_bf16 = precision == "bf16" and device.type == "cuda"
    if is_gpu_bf16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(f"{device_name(device)} has no bf16 arithmetic.", "Pass --precision fp32.")


def share_cores(dist: DistContext) -> None:
    """Divide the cores among the ranks that may run on them. The launcher lets each take them all."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    place = socket.gethostname(), cores
    sharers = dist.all_gather(place).count(place)
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))


def check_ranks_round_alike(dist: DistContext, optimizer: str) -> None:
    """Refuse unlike ranks. Each updates its own copy of the weights, and their products would drift apart."""
    kind = device_name(dist.device)
    if dist.device.type == "cpu":
        kind = f"{torch.get_num_threads()} {torch.backends.cpu.get_cpu_capability()} threads"
    if len(kinds := sorted(set(dist.all_gather(kind)))) > 1:
        raise UserError(
            f"The {optimizer} optimiser needs ranks that round alike, and they have {' and '.join(kinds)}.",
            "Launch on one kind of device, and on CPUs set OMP_NUM_THREADS.",
        )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def find_rank_memory(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes that one rank may use: its GPU's memory, or its share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks_on_host


def find_least_memory(dist: DistContext) -> int:
    """Return the bytes of the rank that has the fewest."""
    host = socket.gethostname()
    return min(dist.all_gather(find_rank_memory(dist.device, dist.all_gather(host).count(host))))


def read_peak_memory(device: torch.device) -> int:
    """Return the most bytes used so far: by torch's tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage would count the memory of the process that started this one.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def find_peak_flops(config: TrainConfig, device: torch.device) -> float:
    """Return one device's peak FLOP/s, for MFU: as the config states it, as published, or as measured."""
    if config.peak_tflops:
        return config.peak_tflops * 1e12
    if config.precision == "bf16" and (gpu := find_gpu(device_name(device))):
        return gpu.tflops * 1e12
    # A CPU reaches its best rate only on large products, which a tiny run need not wait for.
    size = 8192 if device.type == "cuda" else 2048 if config.model.d_model >= 512 else 1024
    matrix = torch.ones(size, size, dtype=DTYPES[config.precision], device=device)
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        matmul(matrix, matrix)[0, 0].item()  # the product that the model uses
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
