"""The runs of a sweep over rates and seeds, and their folders. This module imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trapezia.config import parse_value
from trapezia.errors import UserError
from trapezia.runs import RunFolder

RATE = "optimizer.lr"


def list_sweep(
    out: str | Path, seeds: Sequence[int | str], rates: Sequence[float | str] = (), names: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Give the settings that are each run's own, rate by rate and within a rate seed by seed.

    Args:
        out: The folder that holds the runs.
        seeds: Every rate is trained with each of these.
        rates: The peak learning rates. Without any, the runs keep their config's.
        names: Each run's folder within `out`. By default lr=RATE/seed-N, or seed-N without rates.
    """
    seeds = [parse_value("--seeds", int, seed, ge=0) for seed in seeds]
    rates = [parse_value("--rates", float, rate, gt=0) for rate in rates]
    for flag, values in (("--seeds", seeds), ("--rates", rates), ("--names", list(map(Path, names)))):
        if repeated := [value for value in values if values.count(value) > 1]:
            raise UserError(f"{flag} has {repeated[0]} twice.", "Give each once.")
    cells = [{RATE: rate} for rate in rates] or [{}]
    runs = [{**cell, "seed": seed} for cell in cells for seed in seeds]
    if names and len(names) != len(runs):
        raise UserError(f"--names has {len(names)} for {len(runs)} runs.", "Give one for each rate and seed.")
    names = names or [f"{f'lr={run[RATE]}/' if rates else ''}seed-{run['seed']}" for run in runs]
    return [{**run, "run_dir": str(Path(out, name))} for run, name in zip(runs, names, strict=True)]


def has_ended(run: RunFolder) -> bool:
    """Whether a stack has nothing left to do for a run. One that has diverged is not trained again."""
    return run.finished.is_file() or run.diverged.is_file()
