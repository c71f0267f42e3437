"""Choose the scan backend of a model. `auto` takes the fastest that passes a trial on this device."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from trapezia.console import log, warn
from trapezia.errors import UserError
from trapezia.kernels import upstream
from trapezia.kernels.backends import BACKENDS, Backend, check_name, inaccuracy, unavailable, unsupported
from trapezia.kernels.contract import Scan, ScanShape
from trapezia.kernels.damped import scan as damped
from trapezia.kernels.fused import load_kernels
from trapezia.kernels.isolation import ChildFailure, run_isolated
from trapezia.kernels.scan import scan
from trapezia.models.config import ModelConfig
from trapezia.models.trial import SHORT, Verdict, Workload, judge, try_scan, with_few_heads

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}  # by the name of a precision
# What `auto` tries on each type of device, and what it takes if none of those passes.
CANDIDATES = {
    device: tuple(name for name, backend in BACKENDS.items() if backend.auto_on == device)
    for device in ("cuda", "cpu")
}
FALLBACK = "chunked"
TRIAL_SECONDS = 600.0  # for one backend, compiling included


def make_scan(config: ModelConfig, backend: str, *, final_state: bool = True) -> Scan:
    """Make the function that a model's mixers call as `scan`."""
    if config.is_damped:
        return partial(damped.scan, backend=backend, regime=config.dynamics, overdamping=config.overdamping)
    return partial(scan, backend=backend, final_state=final_state)


def scan_shape(config: ModelConfig, batch: int = 1, length: int = 1) -> ScanShape:
    """Return the shape of a model's scans."""
    if not config.mixer_spec.scans:
        # The backend still picks the loss's kernel, so any shape that all of them take will do.
        return ScanShape(batch, length, heads=2, head_dim=64, d_state=64)
    sizes = config.n_heads, config.head_dim, config.d_state, config.n_groups, config.rank, config.rotary_pairs
    return ScanShape(batch, length, *sizes)


def snapshot_bytes(config: ModelConfig, layer: int, batch: int, length: int, device: str) -> int:
    """Count the bytes of the states that a layer's fused scan keeps for its backward pass."""
    if not config.layer_spec(layer).scans:
        return 0
    backend = next(name for name in CANDIDATES[device] if BACKENDS[name].kernels)
    return torch.float32.itemsize * load_kernels(backend).snapshot_size(scan_shape(config, batch, length))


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
    """Resolve "auto" for scans of `dtype`. A backend that is named is used or refused, and never replaced."""
    workload = Workload(config, torch.device(device), dtype, resets=resets, checkpointing=checkpointing)
    workload = replace(workload, carried_state=not training, decoding=not training)
    if requested == "auto":
        return pick_fastest([try_candidates(workload)], "training" if training else "inference")
    check_named_backend(requested, workload)
    return requested


def check_named_backend(name: str, workload: Workload) -> None:
    """Refuse a backend that cannot run this workload here."""
    check_name(name)
    if reason := explain_unusable(name, workload):
        raise UserError(f"The {name} backend cannot run: {reason}.")


def try_named_backend(name: str, workload: Workload) -> str | None:
    """Run the trial of a backend that was asked for by name. Return what is wrong with it, if anything."""
    verdict = try_backend(name, _shrink(name, workload), isolated=workload.device.type == "cuda")
    if verdict.errors and (known := explain_inaccurate(name, workload)):
        # Runs that began on it must be able to go on.
        warn(f"The {name} backend is a poor choice for this model: {known}. `auto` would not take it.")
        others = {result: error for result, error in verdict.errors.items() if result != "grad frequency"}
        return judge(others, workload.dtype).fault
    return verdict.fault


def try_candidates(workload: Workload) -> dict[str, Verdict]:
    """Run the trial of each backend that `auto` may take on this device."""
    names, verdicts = CANDIDATES.get(workload.device.type, ()), {}
    # A child process takes seconds to start, which a CPU's only candidate is not worth.
    isolated = workload.device.type == "cuda" or len(names) > 1
    for name in names:
        if reason := explain_unfit(name, workload):
            verdicts[name] = Verdict(reason)
        else:
            tried = workload if isolated else _shrink(name, workload)
            verdicts[name] = try_backend(name, tried, isolated=isolated)
    return verdicts


def pick_fastest(by_rank: Sequence[Mapping[str, Verdict]], purpose: str) -> str:
    """Of the backends that passed on every rank, pick the one whose slowest rank is quickest, and log why."""
    seconds = {}
    for name in by_rank[0]:
        faults = {rank: found[name].fault for rank, found in enumerate(by_rank) if found[name].fault}
        if not faults:
            seconds[name] = max(found[name].seconds for found in by_rank)
            continue
        rank = min(faults)
        where = "" if len(faults) == len(by_rank) else f"on rank {rank}, "
        # Doing without an optional package is no cause for a warning.
        (log if BACKENDS[name].package else warn)(f"Not using the {name} backend: {where}{faults[rank]}.")
    chosen = min(seconds, key=seconds.__getitem__, default=FALLBACK)
    for name in (name for name in seconds if name != chosen):
        log(f"Not using the {name} backend: {_describe_time(seconds[name])}.")
    timed = seconds.get(chosen, math.inf) < math.inf
    log(f"Scan backend for {purpose}: {chosen}" + (f" ({_describe_time(seconds[chosen])})" if timed else ""))
    return chosen


@cache
def try_backend(name: str, workload: Workload, *, isolated: bool) -> Verdict:
    """Check a backend against the reference. If `isolated` in a child process, also time it for training."""
    backend = BACKENDS[name]
    # Even importing a package that was built for another torch may end the process.
    left_to_child = isolated and backend.package and importlib.util.find_spec(backend.package)
    if not left_to_child and (reason := unavailable(backend, _kernel_shape(workload.config))):
        return Verdict(reason)
    scans = make_scan(workload.config, name), make_scan(workload.config, "reference")
    work = partial(_run_trial, backend, *scans, workload, timed=isolated and not workload.decoding)
    if not isolated:
        return work()
    log(f"Trying the {name} backend. The first time, its kernels are compiled.")
    try:
        return run_isolated(work, workload.device, TRIAL_SECONDS)
    except ChildFailure as failure:
        return Verdict(f"its trial {failure}")


def _run_trial(backend: Backend, tried: Scan, exact: Scan, workload: Workload, *, timed: bool) -> Verdict:
    if reason := unavailable(backend, _kernel_shape(workload.config)):
        return Verdict(reason)
    # Only beside a GPU's scans does the loss have a kernel of its own.
    return try_scan(tried, exact, workload, loss=backend.auto_on == "cuda", timed=timed)


def explain_unfit(name: str, workload: Workload) -> str | None:
    """Say why `auto` would pass a backend over without a trial, on any machine."""
    return _explain_unsupported(name, workload) or explain_inaccurate(name, workload)


def explain_unusable(name: str, workload: Workload) -> str | None:
    """Say why a backend cannot run a workload on this machine at all."""
    return _explain_unsupported(name, workload) or unavailable(BACKENDS[name], _kernel_shape(workload.config))


def explain_inaccurate(name: str, workload: Workload) -> str | None:
    """Say how a backend is known to be inaccurate for this model, which a short trial would understate."""
    return inaccuracy(BACKENDS[name], scan_shape(workload.config))


def _explain_unsupported(name: str, workload: Workload) -> str | None:
    backend, config = BACKENDS[name], workload.config
    if reason := unsupported(backend, _kernel_shape(config), workload.dtype, workload.device):
        return reason
    beyond_plain_training = {
        upstream.CARRIED_STATE: workload.carried_state,
        upstream.RESETS: workload.resets,
        # mamba-ssm's backward pass unpacks its saved tensors twice, which checkpointing forbids.
        "activation checkpointing": workload.checkpointing,
        f"{config.dynamics} dynamics": config.dynamics != "rotary",
        f"the {config.mixer_spec.title} mixer": not config.mixer_spec.in_mamba_ssm,
    }
    need = next((need for need, used in beyond_plain_training.items() if used), None)
    return f"it does not work with {need}" if need and backend.package else None


def _kernel_shape(config: ModelConfig) -> ScanShape:
    """Return the shape that reaches the backend, which for a damped model leaves out the pairs."""
    shape = scan_shape(config)
    if config.is_damped:
        return shape._replace(d_state=config.d_state - 2 * config.pairs or config.d_state)
    return shape


def _shrink(name: str, workload: Workload) -> Workload:
    """Cut a workload to a few heads and tokens, if the backend runs the same code on those."""
    if not BACKENDS[name].runtime_sizes:
        return workload
    return replace(with_few_heads(workload), length=SHORT, checked_length=SHORT)


def _describe_time(seconds: float) -> str:
    if seconds == math.inf:
        return "a micro-batch does not fit in memory"
    return f"a layer's scan takes {1000 * seconds:,.2f} ms"
