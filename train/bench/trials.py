"""A benchmark is a list of trials. They are run side by side, and become the measurements of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from trapezia.console import progress, warn
from trapezia.errors import UserError
from trapezia.files import Format
from trapezia.kernels.backends import FUSED, check_name
from trapezia.models.backend import choose_backend
from trapezia.models.config import ModelConfig
from trapezia.peak_memory import peak_bytes
from trapezia.tables import Table
from trapezia.train.bench.measure import Machine, Work, saved_bytes, time_in_turn
from trapezia.train.bench.options import Options

FORMAT = Format("trapezia.bench", 1)


@dataclass(frozen=True)
class Case:
    """What one row of a report measures."""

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
    """A case, with the work to time."""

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


def find_usable_backends(
    options: Options, config: ModelConfig, machine: Machine, *, training: bool, checkpointing: bool = False
) -> list[str]:
    """Return the named backends that run this model here, or else the fused ones, or else `chunked`."""
    usable = []
    ours = "triton" if machine.device.type == "cuda" else "cpu"
    for backend in dict.fromkeys(options.backends or FUSED):
        check_name(backend)
        try:
            choose_backend(
                config, backend, machine.device, machine.dtype, training=training, checkpointing=checkpointing
            )
        except UserError as error:
            if options.backends or backend == ours:
                warn(f"{error} It is left out.")
        else:
            usable.append(backend)
    return usable if usable or options.backends else ["chunked"]


def run_trials(title: str, trials: Sequence[Trial], machine: Machine, options: Options) -> list[Measurement]:
    """Warm each trial up, and then time those that work, in turn."""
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
    """Run a trial once, untimed, and measure its memory. A failure is noted, and the other trials go on."""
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


# The variants of a model


def list_arms(config: ModelConfig) -> list[ModelConfig]:
    """Return the model, and then its non-rotary arm if it rotates."""
    return [config, replace(config, rope_fraction=0, dynamics="rotary")] if config.rotary_pairs else [config]


def name_model(config: ModelConfig) -> str:
    """Name a model in a report, as in "MIMO", "SISO critical" or "Mamba-2 hybrid"."""
    mixer = config.mixer_spec
    has_rank = "mimo_rank" in mixer.keys and not mixer.is_own
    words = [("MIMO" if config.rank > 1 else "SISO") if has_rank else mixer.title]
    if config.is_damped:
        words.append(config.dynamics)
    if config.is_hybrid:
        words.append("hybrid")
    return " ".join(words)


def scan_bytes_per_token(config: ModelConfig, backend: str) -> int:
    """Estimate the bytes of one scan's inputs, outputs, gradients and temporaries in fp32."""
    N, P, R = config.d_state, config.head_dim, config.rank
    ends = 6 * config.d_inner + 4 * R * config.n_groups * N
    inside = {"chunked": 8 * R * (N + P), "reference": 4 * N * P}
    if config.is_damped and backend in FUSED:  # whose pairs' keys and values are formed in torch
        backend = "chunked"
    return 4 * (ends + (0 if backend in FUSED else config.n_heads * inside[backend]))


# The report


@dataclass(frozen=True)
class Report:
    machine: Machine
    parts: Mapping[str, Sequence[Measurement]]

    @property
    def failed(self) -> bool:
        """Whether a trial crashed, or a part had nothing to time."""
        return any(
            any(each.failed for each in part) or all(each.seconds is None for each in part)
            for part in self.parts.values()
        )

    def data(self) -> dict[str, Any]:
        machine = asdict(self.machine)
        machine |= {"device": str(self.machine.device), "matmul_flops": self.machine.matmul_flops}
        parts = {name: [_to_record(each, part) for each in part] for name, part in self.parts.items()}
        return {"machine": machine, **parts}

    def shown(self) -> list[Table | str]:
        return [
            _describe_machine(self.machine),
            *(_to_table(name, part) for name, part in self.parts.items()),
        ]


def relative_times(measurement: Measurement, others: Sequence[Measurement]) -> dict[str, float]:
    """Divide a measurement's time per token by that of each baseline, a case that differs in one respect."""
    case = measurement.case
    per_token = {each.case: each.seconds / each.case.tokens for each in others if each.seconds}
    if case not in per_token:
        return {}
    lengths = [other for other in per_token if replace(other, batch=case.batch, length=case.length) == case]
    afters = [other for other in per_token if replace(other, after=case.after) == case]
    baselines: dict[str, Case] = {
        "chunked": replace(case, backend="chunked"),
        "plain": replace(case, backend="plain"),
        "non_rotary": replace(case, rotary=False),
        "shortest": min(lengths, key=lambda other: other.length),
        "earliest": min(afters, key=lambda other: other.after or 0),
    }
    return {
        name: per_token[case] / per_token[baseline]
        for name, baseline in baselines.items()
        if baseline != case and baseline in per_token
    }


def _to_record(measurement: Measurement, part: Sequence[Measurement]) -> dict[str, Any]:
    fields = asdict(measurement)
    speed = measurement.seconds and measurement.case.tokens / measurement.seconds
    derived = {"tokens_per_second": speed, "relative_time": relative_times(measurement, part)}
    return fields.pop("case") | fields | derived


def _describe_machine(machine: Machine) -> str:
    threads = f", threads: {machine.threads}" if machine.device.type == "cpu" else ""
    rates = ", ".join(f"{name} {flops / 1e9:,.0f}" for name, flops in machine.products.items())
    return (
        f"{machine.name}{threads}, {machine.precision}, torch {machine.torch_version}\n"
        f"Matrix products: {machine.matmul_flops / 1e9:,.0f} GFLOP/s, the best of: {rates}. "
        f"Memory bandwidth: {machine.bandwidth / 1e9:,.1f} GB/s."
    )


def _to_table(title: str, part: Sequence[Measurement]) -> Table:
    rows = [_to_cells(_to_record(each, part)) for each in part]
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    return Table(title.capitalize(), columns, [[row[column] for column in columns] for row in rows])


def _to_cells(record: Mapping[str, Any]) -> dict[str, str]:
    def cell(name: str, style: str, scale: float = 1) -> str:
        return "" if record[name] is None else format(record[name] * scale, style)

    ratios = (f"{ratio:.2f} of {name.replace('_', '-')}" for name, ratio in record["relative_time"].items())
    return {
        "task": record["task"],
        "model": record["model"] or "",
        "rotary": {True: "yes", False: "no", None: ""}[record["rotary"]],
        "backend": record["backend"],
        "tokens": f"{record['batch']}×{record['length']}",
        "after": cell("after", ","),
        "ms": cell("seconds", ",.2f", 1e3),
        "spread": cell("spread", ".0%"),
        "tokens/s": cell("tokens_per_second", ",.0f"),
        "of matmul": cell("share_of_matmul", ".0%"),
        "peak MB": cell("peak_bytes", ",.0f", 1e-6),
        "saved B/token": cell("saved_bytes_per_token", ",.0f"),
        "time per token": ", ".join(ratios),
        "note": record["note"] or "",
    }
