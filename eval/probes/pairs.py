"""`probe pairs`: how far each pair of a state-tracking model's first layer turns on each input symbol.

In the first layer the turn depends on nothing but the symbol.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trapezia.data.state_tracking import Task, find_task
from trapezia.errors import UserError
from trapezia.eval import plotting
from trapezia.eval.evaluator import NoOptions
from trapezia.eval.job import Job, Summary
from trapezia.eval.probes.options import has_turning_pairs, require_scans
from trapezia.eval.results import Record
from trapezia.eval.subject import Subject
from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.models.intervention import Site
from trapezia.tables import Table

FIGURE = "pairs.svg"


def make_job(_options: NoOptions, subject: Subject) -> Job[None]:
    return pairs_job(find_task(subject.tokenizer, subject.provenance["source"]), subject)


def pairs_job(task: Task, subject: Subject) -> Job[None]:
    require_scans("pairs", subject.model.config)
    if not has_turning_pairs(subject.model.config):
        raise UserError(f"{subject.provenance['source']} has no phase: none of its pairs turns.")
    return Job(
        evaluator="probe pairs",
        name="probe-pairs",
        protocol={"task": task.name},
        data={"source": task.name, "fingerprint": task.name},
        batches=[{"layer 0": None}],
        measure=partial(_measure, task),
        summarise=partial(_summarise, task),
    )


def _measure(task: Task, subject: Subject, _items: list[None]) -> list[Record]:
    model, seen = subject.model, []

    def watch(
        scan: Scan, inputs: ScanInputs, state: ScanState | None, _site: Site
    ) -> tuple[Tensor, ScanState]:
        assert inputs.frequency is not None
        seen.append(inputs.frequency.double() * inputs.dt.double().unsqueeze(-1))
        return scan(inputs, state)

    symbols = torch.arange(len(task.symbols), device=model.device).unsqueeze(1)
    model.run_layers(model.embed(symbols), range(1), intervention=watch)
    # Whole turns do not show.
    degrees = (seen[0][:, 0].rad2deg() + 180) % 360 - 180
    return [{"degrees": degrees.tolist()}]  # by symbol, head and pair


def _summarise(task: Task, records: list[Record], folder: Path) -> Summary:
    degrees, target = np.array(records[0]["degrees"]), 360 / task.modulus
    misses = np.maximum(np.abs(degrees[0]), np.abs(np.abs(degrees[1]) - target))
    head, pair = map(int, np.unravel_index(misses.argmin(), misses.shape))
    shown = task.symbols if task.name == "arithmetic" else "01"
    angles = dict(zip(shown, degrees[:, head, pair].tolist(), strict=False))
    _draw(degrees, angles, target, folder / FIGURE)
    note = f"A selected pair: of {misses.size}, the nearest to 0° on a 0 and ±{target:g}° on a 1."
    rows = [[symbol, f"{angle:.2f}°"] for symbol, angle in angles.items()]
    table = Table(f"Head {head}, pair {pair} of the first layer", ("symbol", "turn"), rows, note)
    data = {"task": task.name, "head": head, "pair": pair, "degrees": angles, "miss": float(misses.min())}
    return Summary(data, [table], [FIGURE])


def _draw(degrees: np.ndarray, angles: dict[str, float], target: float, path: Path) -> None:
    with plotting.figure_file(path) as figure:
        dial = figure.add_subplot(1, 2, 1, projection="polar")
        for index, (symbol, angle) in enumerate(angles.items()):
            style = plotting.series_style(index)
            dial.plot(
                [np.radians(angle)] * 2, [0, 1], markevery=[1], label=f"{symbol}: {angle:.2f}°", **style
            )
        dial.set(yticks=[], ylim=(0, 1.1), xticks=np.radians(range(0, 360, 60)))
        dial.set_title("The selected pair's turn, by symbol")
        figure.legend(loc="outside lower left", ncols=4)

        cloud = figure.add_subplot(1, 2, 2)
        cloud.plot(degrees[0].ravel(), degrees[1].ravel(), ".", color=plotting.MUTED)
        cloud.plot([0, 0], [-target, target], "+", color=plotting.INK, markersize=12)
        cloud.plot(angles["0"], angles["1"], "o", color=plotting.COLOURS[1], fillstyle="none", markersize=9)
        ticks = range(-180, 181, 60)
        cloud.set(xlim=(-195, 195), ylim=(-195, 195), xticks=ticks, yticks=ticks)
        cloud.set(
            xlabel="Turn on a 0 (°)", ylabel="Turn on a 1 (°)", title="Every pair; + marks an exact counter"
        )
