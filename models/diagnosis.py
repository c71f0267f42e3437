"""What `trapezia doctor` does: try every backend against float64, through the paper's layers."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

import torch

from trapezia import console
from trapezia.errors import UserError
from trapezia.kernels.backends import BACKENDS, FUSED
from trapezia.kernels.conformance import loss_errors
from trapezia.kernels.triton.limits import find_device_assembler
from trapezia.models.backend import explain_inaccurate, explain_unusable, try_backend
from trapezia.models.config import ModelConfig
from trapezia.models.loading import resolve_device
from trapezia.models.trial import LONG, MOST_ROWS, Verdict, Workload, judge, with_few_heads

if TYPE_CHECKING:
    from trapezia.kernels.triton.assembler import Assembler

# Package: what needs it, and how to get it from trapezia's checkout.
PACKAGES = {
    "torch": ("everything", "pip install ."),
    "deepspeed": ("training", "pip install ."),
    "triton": ("the triton backend", "install a CUDA build of torch"),
    "mamba-ssm": ("the mamba_ssm backend", "pip install --no-build-isolation '.[cuda]'"),
    "causal-conv1d": ("Mamba-2's fused convolution", "pip install --no-build-isolation '.[cuda]'"),
    "lm-eval": ("eval tasks", "pip install '.[lm-eval]'"),
    "transformers": ("loading an exported model", "pip install '.[hf]'"),
}
_MIMO = ModelConfig(vocab_size=128_256)
PAPER_MODELS = {
    "MIMO rotary": _MIMO,
    "MIMO non-rotary": replace(_MIMO, rope_fraction=0),
    "SISO rotary": replace(_MIMO, mimo_rank=1),
    "SISO non-rotary": replace(_MIMO, mimo_rank=1, rope_fraction=0),
}
SHORTEST = 16  # over fewer tokens a head's gradient may all but vanish, and its relative error mean nothing
GPU_TRIALS_AT_ONCE = 4  # most of a trial is compiling, and each takes about 3 GB


@dataclass(frozen=True)
class Finding:
    """How one kernel did in one case."""

    kernel: str
    case: str
    verdict: str  # ok, wrong, failed or unavailable
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    device: torch.device
    machine: str  # the device's name
    versions: dict[str, str | None]  # of `PACKAGES`; None for one that is missing
    assembler: "Assembler | None"
    findings: list[Finding]
    healthy: bool  # No kernel is wrong or fails, and a fused backend works.
    advice: str


def check_machine(device: str | torch.device | None = None, length: int = LONG) -> Diagnosis:
    """Try every kernel on `length` tokens, in each precision that training may use on this device."""
    if length < 1:
        raise UserError(f"--length is {length}, and must be at least 1.")
    device, findings = resolve_device(device), []
    on_gpu = device.type == "cuda"
    with console.progress("trials", None) as progress:
        for dtype in (torch.bfloat16, torch.float32) if on_gpu else (torch.float32,):
            for finding in diagnose(device, dtype, length):
                findings.append(finding)
                progress.advance(note=finding.kernel)

    if any(finding.verdict in ("wrong", "failed") for finding in findings):
        healthy, advice = False, "A kernel is wrong or fails here. Do not train with it."
    elif not any(finding.kernel in FUSED and finding.verdict == "ok" for finding in findings):
        healthy, advice = False, "No fused backend works here; the table says what each lacks."
    else:
        healthy, advice = True, "Every kernel that runs here agrees with the reference."
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "is a CPU build"
        advice += f"\nThis machine has NVIDIA's driver, yet torch sees no GPU. This torch {cause}."
    if assembler := find_device_assembler(device):
        advice += f"\nTriton assembles with ptxas {assembler.version}, {assembler.path}."
        advice += f"\nwarning: {assembler.problem}" if assembler.problem else ""
    machine = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    versions = {name: _find_version(name) for name in PACKAGES}
    return Diagnosis(device, machine, versions, assembler, findings, healthy, advice)


def diagnose(device: torch.device, dtype: torch.dtype, length: int) -> Iterator[Finding]:
    """Try each backend's forward, backward and decoding, with and without resets, and then the loss."""
    length = max(length, SHORTEST)
    precision = str(dtype).removeprefix("torch.")
    trials = [
        partial(
            _try, backend, f"{model}, {precision}", Workload(config, device, dtype, checked_length=length)
        )
        for backend in BACKENDS
        if backend != "reference"
        for model, config in PAPER_MODELS.items()
    ]
    # A GPU's trials are child processes, and the others must not share the process's random numbers.
    children = [trial for trial in trials if _is_isolated(trial.args[0], device)]
    yield from (trial() for trial in trials if trial not in children)
    with ThreadPoolExecutor(GPU_TRIALS_AT_ONCE) as pool:
        yield from pool.map(lambda trial: trial(), children)
    if device.type != "cuda":  # there the loss is a part of each fused trial
        verdict = judge(loss_errors(_MIMO.vocab_size, dtype, device), dtype)
        yield _make_finding("loss", f"{_MIMO.vocab_size:,} ids, {precision}", verdict)


def _is_isolated(backend: str, device: torch.device) -> bool:
    return device.type == "cuda" and backend in FUSED


def _try(backend: str, case: str, workload: Workload) -> Finding:
    isolated, does_all = _is_isolated(backend, workload.device), not BACKENDS[backend].package
    workload = replace(workload, batch=MOST_ROWS, resets=does_all, carried_state=does_all, decoding=does_all)
    if reason := explain_unusable(backend, workload) or explain_inaccurate(backend, workload):
        return Finding(backend, case, "unavailable", reason)
    verdict = try_backend(backend, workload if isolated else with_few_heads(workload), isolated=isolated)
    return _make_finding(backend, case, verdict)


def _make_finding(kernel: str, case: str, verdict: Verdict) -> Finding:
    if not verdict.errors:
        return Finding(kernel, case, "failed", str(verdict.fault))
    name, error = verdict.worst
    return Finding(kernel, case, "wrong" if verdict.fault else "ok", f"largest error {error:.1e}, in {name}")


def _find_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
