"""Try every backend on this machine against float64, through the paper's layers."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch

from trapezia.kernels.backends import BACKENDS, FUSED
from trapezia.kernels.conformance import loss_errors
from trapezia.models.backend import explain_inaccurate, explain_unusable, try_backend
from trapezia.models.config import ModelConfig
from trapezia.models.trial import MOST_ROWS, Verdict, Workload, judge, with_few_heads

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
    kernel: str
    case: str
    verdict: str  # ok, wrong, failed or unavailable
    detail: str


def diagnose(device: torch.device, dtype: torch.dtype, length: int) -> Iterator[Finding]:
    """Each backend's forward, backward and decoding, with and without resets, and then the loss."""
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
        yield _finding("loss", f"{_MIMO.vocab_size:,} ids, {precision}", verdict)


def _is_isolated(backend: str, device: torch.device) -> bool:
    return device.type == "cuda" and backend in FUSED


def _try(backend: str, case: str, workload: Workload) -> Finding:
    isolated, does_all = _is_isolated(backend, workload.device), not BACKENDS[backend].package
    workload = replace(workload, batch=MOST_ROWS, resets=does_all, carried_state=does_all)
    if reason := explain_unusable(backend, workload) or explain_inaccurate(backend, workload):
        return Finding(backend, case, "unavailable", reason)
    verdict = try_backend(backend, workload if isolated else with_few_heads(workload), isolated=isolated)
    return _finding(backend, case, verdict)


def _finding(kernel: str, case: str, verdict: Verdict) -> Finding:
    if not verdict.errors:
        return Finding(kernel, case, "failed", str(verdict.fault))
    name, error = verdict.worst
    return Finding(kernel, case, "wrong" if verdict.fault else "ok", f"largest error {error:.1e}, in {name}")
