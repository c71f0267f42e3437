"""Try a scan backend on what a model's own mixer hands it: is it right, and how fast is it?

A GPU kernel is compiled for its inputs' dtypes and strides, for the number of heads and for the presence
of resets. So only the real mixer's inputs put to the test the binaries that the model will run.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trapezia.kernels.conformance import TOLERANCE, errors_by_head, loss_errors, state_errors
from trapezia.kernels.contract import Scan, ScanInputs, ScanState, with_uniform_dtypes
from trapezia.models.config import ModelConfig
from trapezia.models.mamba3 import Mamba3
from trapezia.models.media import make_placement
from trapezia.models.mixer_base import ScanMixer, build_mixer

# Neither is a multiple of a chunk. The longer passes a snapshot, and a single row of it is cut into spans.
SHORT, LONG = 83, 275
MOST_ROWS = 8  # enough to fill a GPU, so that one program walks through a whole row
STEPS = (0.01, 4.0)  # the first and the last head's Δ. Rounding is at its worst where Δ is large
TIMED_ROUNDS, ROUND_SECONDS = 3, 0.3


@dataclass(frozen=True)
class Workload:
    """The model, device and kind of calls for which a backend is tried."""

    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    batch: int = 1  # the micro-batch, on which it is timed
    length: int = LONG
    resets: bool = False
    carried_state: bool = False  # Calls begin from a state, and return one.
    decoding: bool = False  # Some also take a single token, as in inference.
    checkpointing: bool = False
    checked_length: int = LONG


@dataclass(frozen=True)
class Verdict:
    """The outcome of a trial."""

    fault: str | None = None  # why the backend must not be used
    errors: dict[str, float] = field(default_factory=dict)  # by result; empty if it did not run
    seconds: float = math.inf  # of a forward and backward pass, if it was timed

    @property
    def worst(self) -> tuple[str, float]:
        return max(self.errors.items(), key=lambda named: named[1])


def try_scan(scan: Scan, exact: Scan, workload: Workload, *, loss: bool, timed: bool) -> Verdict:
    """Check `scan` against `exact`, and the loss's kernel if asked. A wrong scan is not timed."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            errors: dict[str, float] = {}
            for name in workload.config.scan_mixers:
                own = replace(workload, config=workload.config.with_one_mixer(name))
                errors |= {n: max(e, errors.get(n, 0)) for n, e in scan_errors(scan, exact, own).items()}
            if loss and workload.config.vocab_size:
                errors |= loss_errors(workload.config.padded_vocab_size, workload.dtype, workload.device)
            verdict = judge(errors, workload.dtype)
            if timed and verdict.fault is None and workload.config.mixer_spec.scans:
                return replace(verdict, seconds=time_scan(scan, workload))
            return verdict
    except Exception as error:  # compilers and drivers fail in many ways, and all mean the same here
        return Verdict(f"it failed a trial run ({type(error).__name__}: {' '.join(str(error).split())})")


def judge(errors: dict[str, float], dtype: torch.dtype) -> Verdict:
    """Fail a backend whose largest error is beyond the tolerance of `dtype`."""
    verdict = Verdict(None, errors)
    if errors and verdict.worst[1] > TOLERANCE[dtype]:
        name, error = verdict.worst
        return Verdict(f"its {name} differs from the reference by {error:.1e} of its size", errors)
    return verdict


def scan_errors(scan: Scan, exact: Scan, workload: Workload) -> dict[str, float]:
    """Measure the worst head's error in each result, over one row and several, without resets and with."""
    worst: dict[str, float] = {}
    for resets in {False, workload.resets}:
        for rows in {1, min(workload.batch, MOST_ROWS)}:
            inputs = mixer_inputs(workload, rows, workload.checked_length, resets=resets)
            state, errors = None, {}
            if workload.carried_state:
                with torch.no_grad():
                    state = ScanState._make(part.float() for part in exact(inputs, None)[1])
                errors = state_errors(scan, exact, inputs, state)
                if workload.decoding:
                    token = mixer_inputs(workload, rows, 1, resets=resets)
                    errors |= {f"decoded {n}": e for n, e in state_errors(scan, exact, token, state).items()}
            errors |= errors_by_head(scan, exact, inputs, state, apart=rows == 1)
            worst |= {name: max(error, worst.get(name, 0)) for name, error in errors.items()}
    return worst


def time_scan(scan: Scan, workload: Workload) -> float:
    """Time a forward and backward pass in seconds of the wall clock, as a backend may be slow on the host."""
    try:
        work = training_pass(scan, workload)
        for _ in range(2):  # compiling and tuning
            work()
        return statistics.median(_time_calls(work, workload.device) for _ in range(TIMED_ROUNDS))
    except torch.OutOfMemoryError:  # which says more of the micro-batch than of the backend
        return math.inf


def training_pass(scan: Scan, workload: Workload) -> Callable[[], tuple[Tensor, ...]]:
    """Make a function that scans one micro-batch, and returns the output and the gradients."""
    inputs = mixer_inputs(workload, workload.batch, workload.length, resets=workload.resets)
    leaves = [t.requires_grad_() for t in inputs if t is not None and t.is_floating_point()]
    grad_y = torch.randn_like(_output_like(inputs), memory_format=torch.contiguous_format)

    def work() -> tuple[Tensor, ...]:
        y, _ = scan(inputs, None)
        return y.detach(), *torch.autograd.grad(y, leaves, grad_y, materialize_grads=True)

    return work


def mixer_inputs(workload: Workload, rows: int, length: int, *, resets: bool = False) -> ScanInputs:
    """Record what the mixer passes to the scan, strides and all, with weights that differ between heads.

    Mamba-3 at the config's shapes stands in for a user's mixer.
    """
    # A high floor would leave no memory to check.
    config, device = replace(workload.config, decay_floor=ModelConfig.decay_floor), workload.device
    seen = []

    def record(inputs: ScanInputs, state: None) -> tuple[Tensor, None]:
        seen.append(with_uniform_dtypes(inputs))
        return _output_like(inputs), state

    with _private_rng():
        mixer = _build_varied_mixer(config).to(device)
        hidden = torch.randn(rows, length, config.d_model).to(device)
        starts = (torch.rand(rows, length) < 0.02).to(device)
    starts[-1, ::64] = True  # the first token, and where chunks and segments meet
    starts[0, 0] = False  # so that some row reads the state that it is given
    with torch.autocast(device.type, workload.dtype, enabled=workload.dtype != torch.float32):
        mixer(hidden, None, starts if resets else None, record, make_placement(config, None, hidden))
    return ScanInputs._make(None if tensor is None else tensor.detach() for tensor in seen[0])


def with_few_heads(workload: Workload, heads: int = 4) -> Workload:
    """Make a workload cheaper, for backends that are not compiled for the number of heads."""
    config = workload.config
    if config.mixer_spec.scans:
        width = config.n_groups * min(config.n_heads // config.n_groups, heads) * config.head_dim
        pattern = config.scan_mixers if config.layer_pattern else ()
        layers: Any = {"attention_every": 0, "layer_pattern": pattern, "n_layers": len(config.scan_mixers)}
        config = replace(config, d_model=width, expand=1, vocab_size=0, **layers)
    return replace(workload, config=config, batch=1)


def _build_varied_mixer(config: ModelConfig) -> ScanMixer:
    main = next((n for n in config.scan_layers if config.layer_spec(n).path == config.mixer_spec.path), 0)
    mixer = None if config.has_own_mixer else build_mixer(config, main)
    if not isinstance(mixer, ScanMixer):
        mixer = Mamba3(config)
    mixer.vary_heads(torch.linspace(math.log(STEPS[0]), math.log(STEPS[1]), config.n_heads).exp())
    return mixer


def _output_like(inputs: ScanInputs) -> Tensor:
    x, rank = inputs.x, inputs.B.shape[2]
    return x.unsqueeze(2).expand(-1, -1, rank, -1, -1) if inputs.z is None else x


def _time_calls(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started, calls = now(), 0
    while time.perf_counter() - started < ROUND_SECONDS:
        work()
        calls += 1
    return (now() - started) / calls


@contextmanager
def _private_rng() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        yield
