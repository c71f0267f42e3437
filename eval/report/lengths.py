"""What a report makes of scores by context length: heat maps, and each arm's effective length.

Both follow from fields of `Measure`, so any evaluator can have them. The figures are those of the tables of
differences: means over an arm's seeds.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trapezia.eval.measures import EffectiveLength, Measure, length_label
from trapezia.eval.report.arms import ABSENT
from trapezia.eval.report.render import Gallery, Image
from trapezia.eval.report.verdicts import Benchmark, Comparison, Difference
from trapezia.tables import Table

PANEL_WIDTH = 4.1  # inches, as the other panels
MAX_PANEL_HEIGHT = 6.0
MAX_LABELLED = (20, 10)  # rows and columns. Larger maps have a colour bar, and no figures in their cells.


def _means_by_arm(baseline: str, rows: Sequence[Difference]) -> dict[str, dict[Measure, float]]:
    means: dict[str, dict[Measure, float]] = {}
    for row in rows:
        for arm, mean in ((baseline, row.baseline_mean), (row.arm, row.arm_mean)):
            if arm is not None and mean is not None:
                means.setdefault(arm, {}).setdefault(row.measure, mean)
    return means


# Effective lengths


class Curve(NamedTuple):
    """Names the measures that differ only in their length."""

    series: str
    row: str
    threshold: float


def _find_effective_lengths(baseline: str, benchmark: Benchmark) -> dict[Curve, dict[str, EffectiveLength]]:
    scores: dict[Curve, dict[str, dict[int, float]]] = {}
    for arm, means in _means_by_arm(baseline, benchmark.differences).items():
        for measure, mean in means.items():
            if measure.threshold is not None and measure.position:
                curve = Curve(measure.series, measure.row, measure.threshold)
                scores.setdefault(curve, {}).setdefault(arm, {})[measure.position] = mean
    return {
        curve: {arm: EffectiveLength.find(own, curve.threshold) for arm, own in arms.items()}
        for curve, arms in scores.items()
    }


def effective_length_table(comparison: Comparison, section: Benchmark | None = None) -> Table | None:
    """Tabulate the effective lengths of one benchmark, or for the summary those of every main curve."""
    arms = [arm.name for arm in comparison.group.arms]
    rows, notes = [], {}
    for benchmark in [section] if section else comparison.benchmarks:
        for curve, found in _find_effective_lengths(comparison.group.baseline.name, benchmark).items():
            if section or not curve.row:
                label = ": ".join(filter(None, ("" if section else benchmark.title, curve.series, curve.row)))
                rows.append([label, *(str(found.get(arm, ABSENT)) for arm in arms)])
                notes[curve.threshold] = EffectiveLength.explain(curve.threshold)
    note = " ".join([*notes.values(), "It has no interval, and is no verdict."])
    return Table("Effective context length", ("", *arms), rows, note) if rows else None


def effective_lengths_to_json(comparison: Comparison) -> list[dict[str, Any]]:
    return [
        {"evaluation": benchmark.name, **curve._asdict(), "arm": arm, **length._asdict()}
        for benchmark in comparison.benchmarks
        for curve, found in _find_effective_lengths(comparison.group.baseline.name, benchmark).items()
        for arm, length in found.items()
    ]


# Heat maps


def draw_heat_maps(baseline: str, benchmark: Benchmark) -> Iterator[Gallery]:
    """For each series of scores that have a row, draw every arm's map and its change from the baseline."""
    cells = [row for row in benchmark.differences if row.measure.row and row.measure.scale == "score"]
    for series in dict.fromkeys(row.measure.series for row in cells):
        rows = [row for row in cells if row.measure.series == series]
        measures, means = [row.measure for row in rows], _means_by_arm(baseline, rows)
        images = []
        for arm, own in means.items():
            levels = {measure: measure.display(mean) for measure, mean in own.items()}
            images.append(_draw_heat_map(f"{series}\n{arm} (%)", measures, levels, of_changes=False))
        for arm in means:
            if changes := {row.measure: row.change.estimate for row in rows if row.arm == arm and row.change}:
                title = f"{series}\n{arm} − {baseline} (points)"
                images.append(_draw_heat_map(title, measures, changes, of_changes=True))
        intervals = "The breakdown below has each change's interval." if len(images) > len(means) else ""
        yield Gallery(images, " ".join(filter(None, (measures[0].caption, intervals))))


def _draw_heat_map(
    title: str, measures: Sequence[Measure], values: Mapping[Measure, float], *, of_changes: bool
) -> Image:
    """Draw a cell for each of `measures`. One without a value stays blank."""
    from trapezia.eval.plotting import DIVERGING, INK, SEQUENTIAL, render, styled_figure  # slow to import

    labels = list(dict.fromkeys(measure.row for measure in measures))
    lengths = sorted({measure.position or 0 for measure in measures})
    grid = np.full((len(labels), len(lengths)), np.nan)
    for measure, value in values.items():
        grid[labels.index(measure.row), lengths.index(measure.position or 0)] = value

    with styled_figure(PANEL_WIDTH, min(1.2 + 0.3 * len(labels), MAX_PANEL_HEIGHT)) as figure:
        axes = figure.subplots()
        # A fixed scale, so that maps can be compared and noise does not look like a finding.
        colours, lowest = (DIVERGING, -100) if of_changes else (SEQUENTIAL, 0)
        image = axes.imshow(grid, cmap=colours, vmin=lowest, vmax=100, aspect="auto", interpolation="none")
        steps = [-(-size // most) for size, most in zip(grid.shape, MAX_LABELLED, strict=True)]
        if max(steps) > 1:
            figure.colorbar(image)
        else:
            for row, place in np.argwhere(~np.isnan(grid)):
                value = round(grid[row, place])
                is_dark = abs(value) > 60 if of_changes else value < 55
                text = f"{value:+}" if of_changes and value else str(value)
                axes.text(place, row, text, ha="center", va="center", color="white" if is_dark else INK)
        axes.set_yticks(range(0, len(labels), steps[0]), labels[:: steps[0]])
        axes.set_xticks(range(0, len(lengths), steps[1]), list(map(length_label, lengths[:: steps[1]])))
        axes.set_xlabel("Context length (tokens)")
        axes.grid(visible=False)
        figure.suptitle(title, x=0.01, horizontalalignment="left", fontsize=9.5, fontweight="bold")
        return Image(title.replace("\n", ": "), render(figure))
