"""The scan back end for a model. `auto` takes the fastest that passes a trial on this device."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from trapezia.console import log, warn
from trapezia.errors import UserError
from trapezia.kernels import upstream
from trapezia.kernels.backends import check_name, unavailable, unsupported
from trapezia.kernels.contract import ScanShape
from trapezia.kernels.damped import scan as damped
from trapezia.kernels.isolation import ChildFailure, run_isolated
from trapezia.kernels.scan import scan
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Scan
from trapezia.models.trial import SHORT, Verdict, Workload, judge, try_scan, with_few_heads

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}  # by the name of a precision
CANDIDATES = {"cuda": ("triton", "mamba_ssm"), "cpu": ("cpu",)}  # what `auto` tries
FALLBACK = "chunked"
TRIAL_SECONDS = 600.0  # for one back end, compiling included


def make_scan(config: ModelConfig, backend: str, *, final_state: bool = True) -> Scan:
    if config.is_damped:
        return partial(damped.scan, backend=backend, regime=config.dynamics, overdamping=config.overdamping)
    return partial(scan, backend=backend, final_state=final_state)


def scan_shape(config: ModelConfig, batch: int = 1, length: int = 1) -> ScanShape:
    if not config.mixer_spec.scans:
        # It has no scan. The back end still picks the loss's kernel, and a trial shows that Triton works.
        return ScanShape(batch, length, heads=2, head_dim=64, d_state=64)
    return ScanShape(
        batch,
        length,
        config.n_heads,
        config.head_dim,
        config.d_state,
        config.n_groups,
        config.rank,
        config.rotary_pairs,
    )


def snapshot_bytes(config: ModelConfig, layer: int, batch: int, length: int, device: str) -> int:
    """Count the bytes of the states that a layer's fused scan keeps for its backward pass."""
    if not config.layer_spec(layer).scans:
        return 0
    kernels = importlib.import_module(f"trapezia.kernels.{'triton' if device == 'cuda' else 'cpu'}.backend")
    return 4 * kernels.snapshot_size(scan_shape(config, batch, length))


@cache
def choose_backend(
    config: ModelConfig,
    requested: str,
    device: torch.device | str,
    dtype: torch.dtype,
    *,
    training: bool,
    resets: bool = False,
    checkpointing: bool = False,
) -> str:
    """Resolve "auto" for scans of `dtype`. A back end that is named never falls back: it may be refused."""
    workload = Workload(config, torch.device(device), dtype, resets=resets, checkpointing=checkpointing)
    workload = replace(workload, carried_state=not training)
    if requested == "auto":
        return pick_fastest([try_candidates(workload)], "training" if training else "inference")
    check_named_backend(requested, workload)
    return requested


def check_named_backend(backend: str, workload: Workload) -> None:
    """Refuse a back end that cannot run this workload here."""
    check_name(backend)
    if reason := explain_unusable(backend, workload):
        raise UserError(f"The {backend} back end cannot run: {reason}.")


def try_named_backend(backend: str, workload: Workload) -> str | None:
    """What a trial finds wrong with a back end that was asked for by name."""
    verdict = try_backend(backend, _cheapened(backend, workload), isolated=workload.device.type == "cuda")
    if verdict.errors and (known := _inaccuracy(backend, workload)):
        # Runs that began on it must be able to go on.
        warn(f"The {backend} back end is a poor choice for this model: {known}. `auto` would not take it.")
        others = {name: error for name, error in verdict.errors.items() if name != "grad frequency"}
        return judge(others, workload.dtype).fault
    return verdict.fault


def try_candidates(workload: Workload) -> dict[str, Verdict]:
    """A verdict on each back end that `auto` may take on this device."""
    names, verdicts = CANDIDATES.get(workload.device.type, ()), {}
    # A child takes seconds to start, which a CPU's only candidate is not worth.
    isolated = workload.device.type == "cuda" or len(names) > 1
    for name in names:
        if reason := explain_unfit(name, workload):
            verdicts[name] = Verdict(reason)
        else:
            tried = workload if isolated else _cheapened(name, workload)
            verdicts[name] = try_backend(name, tried, isolated=isolated)
    return verdicts


def pick_fastest(by_rank: Sequence[Mapping[str, Verdict]], purpose: str) -> str:
    """Of those that are sound on every rank, the one whose slowest rank is quickest. Says why."""
    seconds = {}
    for name in by_rank[0]:
        faults = {rank: found[name].fault for rank, found in enumerate(by_rank) if found[name].fault}
        if not faults:
            seconds[name] = max(found[name].seconds for found in by_rank)
            continue
        rank = min(faults)
        where = "" if len(faults) == len(by_rank) else f"on rank {rank}, "
        # Upstream's kernels are optional, and ours are as good an answer.
        (log if name == "mamba_ssm" else warn)(f"Not using the {name} back end: {where}{faults[rank]}.")
    chosen = min(seconds, key=seconds.__getitem__, default=FALLBACK)
    for name in (name for name in seconds if name != chosen):
        log(f"Not using the {name} back end: {_pace(seconds[name])}.")
    timed = seconds.get(chosen, math.inf) < math.inf
    log(f"Scan back end for {purpose}: {chosen}" + (f" ({_pace(seconds[chosen])})" if timed else ""))
    return chosen


@cache
def try_backend(backend: str, workload: Workload, *, isolated: bool) -> Verdict:
    """Check a back end against the reference. In a child process, it is also timed for training."""
    # Even importing a mamba-ssm that was built for another torch may end the process.
    left_to_child = isolated and backend == "mamba_ssm" and importlib.util.find_spec("mamba_ssm")
    if not left_to_child and (reason := unavailable(backend, _kernel_shape(workload.config))):
        return Verdict(reason)
    scans = make_scan(workload.config, backend), make_scan(workload.config, "reference")
    work = partial(_trial, backend, *scans, workload, timed=isolated and not workload.carried_state)
    if not isolated:
        return work()
    log(f"Trying the {backend} back end. The first time, its kernels are compiled.")
    try:
        return run_isolated(work, workload.device, TRIAL_SECONDS)
    except ChildFailure as failure:
        return Verdict(f"its trial {failure}")


def explain_unfit(backend: str, workload: Workload) -> str | None:
    """Why `auto` would pass a back end over without trying it."""
    return _unsuited(backend, workload) or _inaccuracy(backend, workload)


def explain_unusable(backend: str, workload: Workload) -> str | None:
    """Why a back end cannot be tried at all."""
    return _unsuited(backend, workload) or unavailable(backend, _kernel_shape(workload.config))


def _trial(backend: str, tried: Scan, exact: Scan, workload: Workload, *, timed: bool) -> Verdict:
    if reason := unavailable(backend, _kernel_shape(workload.config)):
        return Verdict(reason)
    # Only beside the GPU's scans does the loss have a kernel of its own.
    return try_scan(tried, exact, workload, loss=backend in CANDIDATES["cuda"], timed=timed)


def _unsuited(backend: str, workload: Workload) -> str | None:
    config = workload.config
    if reason := unsupported(backend, _kernel_shape(config), workload.dtype, workload.device):
        return reason
    beyond_upstream = {
        upstream.CARRIED_STATE: workload.carried_state,
        upstream.RESETS: workload.resets,
        # Upstream's backward unpacks its saved tensors twice, which checkpointing forbids.
        "activation checkpointing": workload.checkpointing,
        f"{config.dynamics} dynamics": config.dynamics != "rotary",
        f"the {config.mixer} mixer": not config.mixer_spec.in_mamba_ssm,
    }
    need = next((need for need, used in beyond_upstream.items() if used), None)
    return f"it does not work with {need}" if need and backend == "mamba_ssm" else None


def _inaccuracy(backend: str, workload: Workload) -> str | None:
    return upstream.inaccuracy(scan_shape(workload.config)) if backend == "mamba_ssm" else None


def _kernel_shape(config: ModelConfig) -> ScanShape:
    shape = scan_shape(config)
    if config.is_damped:  # the back end's own scan takes the coordinates outside the pairs
        return shape._replace(d_state=config.d_state - 2 * config.pairs or config.d_state)
    return shape


def _cheapened(backend: str, workload: Workload) -> Workload:
    """The C++ kernels take their sizes as they run, so a few heads and tokens try the same code."""
    if backend != "cpu":
        return workload
    return replace(with_few_heads(workload), length=SHORT, checked_length=SHORT)


def _pace(seconds: float) -> str:
    if seconds == math.inf:
        return "a micro-batch does not fit in memory"
    return f"a layer's scan takes {1000 * seconds:,.2f} ms"
