"""The device that a rank trains on: choosing it, setting it up and measuring it."""

import os
import re
import resource
import socket
import sys
import time
from pathlib import Path
from typing import cast

import torch

from trapezia.console import warn
from trapezia.errors import MachineFault, UserError
from trapezia.kernels.backends import FUSED
from trapezia.kernels.backends import find_device_assembler as assembler_for
from trapezia.kernels.linear import matmul
from trapezia.models.backend import DTYPES, try_candidates
from trapezia.models.backend import check_named_backend as check_named
from trapezia.models.backend import pick_fastest as fastest
from trapezia.models.backend import try_named_backend as fault_of_named
from trapezia.models.loading import default_device
from trapezia.models.trial import LONG, SHORT, Workload
from trapezia.train.config import Backend, Precision, TrainConfig
from trapezia.train.gpus import find_gpu
from trapezia.train.schedule import split_batch
from trapezia.train.team import Team

SLURM_GPU_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")


def choose_device(requested: str) -> torch.device:
    """This rank's device. A job that was meant for GPUs never falls back to the CPU."""
    if requested == "cpu":
        return torch.device("cpu")
    device = default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif sign := "device is cuda" if requested == "cuda" else _sign_of_gpus():
        raise MachineFault(
            f"{sign}, and torch {torch.__version__} finds no CUDA on {socket.gethostname()}. "
            "Check the driver and torch's build with `trapezia doctor`, or pass --device cpu."
        )
    return device


def _sign_of_gpus() -> str | None:
    for name in SLURM_GPU_VARIABLES:
        if os.environ.get(name) and (name, os.environ[name]) != ("SLURM_GPUS_ON_NODE", "0"):
            return f"Slurm gave this job GPUs ({name}={os.environ[name]})"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or "SLURM_JOB_ID" in os.environ
    if torch.version.cuda and not hidden and any(Path("/dev").glob("nvidia[0-9]*")):
        return "This machine has an NVIDIA GPU"
    return None


def choose_precision(requested: Precision, device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32" if requested == "auto" else requested
    if requested != "fp32" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UserError(f"{device_name(device)} has no bf16 arithmetic. Pass --precision fp32.")
    return "bf16" if requested == "auto" else requested


def agree_on_backend(config: TrainConfig, team: Team, *, media: bool = False) -> Backend:
    """One back end for all ranks, which has passed a trial on each of their devices."""
    workload, host = training_workload(config, team, media=media), socket.gethostname()
    if config.backend in ("auto", *FUSED) and (assembler := assembler_for(team.device)) and assembler.problem:
        warn(assembler.problem)
    if config.backend != "auto":
        with team.together():
            check_named(config.backend, workload)
            if config.backend in FUSED and (fault := fault_of_named(config.backend, workload)):
                raise MachineFault(f"The {config.backend} back end is unsound on {host}: {fault}.")
        return config.backend
    with team.together():
        verdicts = try_candidates(workload)
    by_rank, hosts = team.gather(verdicts), team.gather(host)
    agreed = fastest(by_rank, "training")
    if team.device.type == "cuda" and agreed not in FUSED:
        faults = [sum(verdict.fault is not None for verdict in found.values()) for found in by_rank]
        worst = hosts[faults.index(max(faults))]
        raise MachineFault(
            f"No fused scan works on a GPU of {worst}, and training without one is many times slower. "
            "`trapezia doctor` there says why; --backend chunked trains all the same."
        )
    return cast(Backend, agreed)


def training_workload(config: TrainConfig, team: Team, *, media: bool = False) -> Workload:
    """What one pass of this run asks of the scan. Its precision must be settled."""
    micro, _ = split_batch(config.batch, team.ranks.world_size)
    return Workload(
        config.model,
        team.device,
        DTYPES[config.precision],
        batch=micro,
        length=config.context,
        resets=media or config.data.reset_documents or config.task.name is not None,
        checkpointing=config.activation_checkpointing,
        checked_length=LONG if config.context > SHORT else SHORT,
    )


def share_cores(team: Team) -> None:
    """Divide the cores among the ranks that may run on them. The launcher leaves each to take all."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    place = socket.gethostname(), cores
    sharers = team.gather(place).count(place)
    if sharers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // sharers))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def peak_flops(config: TrainConfig, device: torch.device) -> float:
    """One device's rate, against which MFU is given: as stated, as published, or as measured."""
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


def peak_memory(device: torch.device) -> int:
    """The most bytes so far: of torch's tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage would count the memory of the process that started this one.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
