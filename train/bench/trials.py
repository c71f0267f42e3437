"""A benchmark is a list of trials, which are run side by side and become measurements."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from trapezia.console import progress, warn
from trapezia.errors import UserError
from trapezia.kernels.backends import FUSED, check_name
from trapezia.models.backend import choose_backend as backend_for
from trapezia.models.config import ModelConfig
from trapezia.train.bench.machine import Machine
from trapezia.train.bench.memory import Work, peak_bytes, saved_bytes
from trapezia.train.bench.options import Options
from trapezia.train.bench.timing import time_in_turn


@dataclass(frozen=True)
class Case:
    task: str
    backend: str
    batch: int
    length: int
    model: str | None = None  # MIMO, SISO or Mamba-2
    rotary: bool | None = None
    after: int | None = None  # tokens that the state has read before

    @property
    def tokens(self) -> int:
        return self.batch * self.length


@dataclass(frozen=True)
class Trial:
    case: Case
    work: Work
    flops: int  # as models/costs.py counts them, whatever is really done
    forward: Work | None = None  # to count what it saves for backward


@dataclass(frozen=True)
class Measurement:
    case: Case
    seconds: float | None = None
    spread: float | None = None
    share_of_matmul: float | None = None
    peak_bytes: int | None = None
    saved_bytes_per_token: float | None = None
    note: str | None = None  # why there is no timing
    failed: bool = False


def usable_backends(
    options: Options, config: ModelConfig, machine: Machine, *, training: bool, checkpointing: bool = False
) -> list[str]:
    """Those named, or else every fused one that runs this model here; `chunked` if none does."""
    usable = []
    ours = "triton" if machine.device.type == "cuda" else "cpu"
    for backend in dict.fromkeys(options.backends or FUSED):
        check_name(backend)
        try:
            backend_for(
                config, backend, machine.device, machine.dtype, training=training, checkpointing=checkpointing
            )
        except UserError as error:
            if options.backends or backend == ours:
                warn(f"{error} It is left out.")
        else:
            usable.append(backend)
    return usable if usable or options.backends else ["chunked"]


def run_trials(title: str, trials: Sequence[Trial], machine: Machine, options: Options) -> list[Measurement]:
    with progress(f"{title}, warming up", len(trials)) as bar:
        found = {}
        for trial in trials:
            found[trial.case] = _warm_up(trial, machine.device)
            bar.advance()
    working = [trial for trial in trials if found[trial.case].note is None]
    with progress(f"{title}, timings", None) as bar:
        works = [trial.work for trial in working]
        timings = time_in_turn(works, machine.device, options.rounds, options.seconds, advance=bar.advance)
    for trial, timing in zip(working, timings, strict=True):
        share = trial.flops / timing.seconds / machine.matmul_flops
        found[trial.case] = replace(
            found[trial.case], seconds=timing.seconds, spread=timing.spread, share_of_matmul=share
        )
    return list(found.values())


def _warm_up(trial: Trial, device: torch.device) -> Measurement:
    """The untimed first run, which measures memory. One trial's failure leaves the others standing."""
    try:
        if device.type == "cuda":
            trial.work()  # compiling and tuning take memory of their own
        peak = peak_bytes(trial.work, device)
        saved = None if trial.forward is None else saved_bytes(trial.forward) / trial.case.tokens
    except torch.OutOfMemoryError:
        return Measurement(trial.case, note="out of memory")
    except Exception as error:  # compilers and drivers fail in many ways
        cause = str(error).strip().split("\n")[0]
        return Measurement(trial.case, note=f"failed ({type(error).__name__}: {cause})", failed=True)
    return Measurement(trial.case, peak_bytes=peak, saved_bytes_per_token=saved)
