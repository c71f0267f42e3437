"""A score against the size of the model's state, across all the arms and groups of a report.

It is shown for each evaluation whose summary has a `state_size`, as that of `eval mqar` does.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from trapezia.eval.report.arms import ABSENT
from trapezia.eval.report.render import Block, Gallery, Image
from trapezia.eval.report.runs import RunResult
from trapezia.eval.report.verdicts import Benchmark, Comparison
from trapezia.tables import Table

NOTE = "The state is the numbers that all layers carry after one sample. For attention that is its cache."


@dataclass(frozen=True)
class StatePoint:
    """One arm in one group."""

    arm: str
    group: str
    state_size: int | None  # None if a mixer does not state its own
    parameters: int | None
    scores: Sequence[float]  # in percent, one for each seed that did not diverge
    diverged: int  # seeds


@dataclass(frozen=True)
class StateCurves:
    """The points of the results that share their items and protocol."""

    title: str
    label: str  # of the score
    points: list[StatePoint]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def find_state_curves(comparisons: Sequence[Comparison]) -> list[StateCurves]:
    """Gather the first headline score of each evaluation that gives a state size."""
    found: dict[str, StateCurves] = {}
    for comparison in comparisons:
        for benchmark in comparison.benchmarks:
            for first, label, point in _list_points(comparison.group.name, benchmark):
                # A grid may vary the task too, and scores on different tasks lie on no one curve.
                key = json.dumps([benchmark.name, first.identity], sort_keys=True, default=str)
                assert first.evaluation
                title = first.evaluation.tables[0].title if first.evaluation.tables else benchmark.title
                found.setdefault(key, StateCurves(title, label, [])).points.append(point)
    return list(found.values())


def _list_points(group: str, benchmark: Benchmark) -> Iterator[tuple[RunResult, str, StatePoint]]:
    headline = [each for each in benchmark.measures if each.role == "headline" and each.scale == "score"]
    for measure in headline[:1]:
        for arm, results in benchmark.by_arm.items():
            scored = [each for each in results if measure in each.samples and not each.diverged_on(measure)]
            if not (scored and (evaluation := scored[0].evaluation) and "state_size" in evaluation.summary):
                continue
            first = scored[0]
            alike = (each for each in scored if (each.identity, each.step) == (first.identity, first.step))
            scores = [measure.display(each.samples[measure].mean) for each in alike]
            size, diverged = evaluation.summary["state_size"], sum(bool(run.divergence) for run in arm.runs)
            yield (
                first,
                measure.label,
                StatePoint(arm.name, group, size, first.budget.parameters, scores, diverged),
            )


def state_table(curves: StateCurves) -> Table:
    rows = [
        [
            ", ".join(filter(None, (point.arm, point.group))),
            *(ABSENT if count is None else f"{count:,}" for count in (point.state_size, point.parameters)),
            f"{fmean(point.scores):.1f}",
            ", ".join([*(f"{score:.1f}" for score in point.scores), *["diverged"] * point.diverged]),
        ]
        for point in curves.points
    ]
    return Table(
        curves.title, ("Arm", "State size", "Parameters", f"{curves.label} (%)", "By seed"), rows, NOTE
    )


def state_blocks(curves: StateCurves) -> Iterator[Block]:
    from trapezia.eval import plotting  # matplotlib is slow to import

    by_arm: dict[str, list[StatePoint]] = {}
    for point in sorted(curves.points, key=lambda point: point.state_size or 0):
        if point.state_size:
            by_arm.setdefault(point.arm, []).append(point)
    arms = [arm for arm in dict.fromkeys(point.arm for point in curves.points) if arm in by_arm]
    if arms:
        with plotting.styled_figure() as figure:
            axes = figure.subplots()
            for index, points in enumerate(map(by_arm.__getitem__, arms)):
                sizes, style = [point.state_size or 0 for point in points], plotting.series_style(index)
                lowest, highest = ([pick(point.scores) for point in points] for pick in (min, max))
                axes.plot(sizes, [fmean(point.scores) for point in points], **style)
                axes.vlines(sizes, lowest, highest, color=style["color"], linewidth=1)
            plotting.log_scale(axes, "x")
            axes.set(title=curves.title, ylim=(-3, 103))
            axes.set(xlabel="State size (numbers)", ylabel=f"{curves.label} (%)")
            plotting.legend(figure, arms)
            image = Image(f"{curves.label} against state size", plotting.render(figure))
        yield Gallery([image], "Points are means over seeds, and bars span the seeds.", wide=True)
    yield state_table(curves)
