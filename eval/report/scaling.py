"""Where a grid varies size or tokens: each arm's loss against compute, and its gap against scale.

Nothing is tested here. The gaps are the cells' own differences, with their intervals and verdicts.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from trapezia.eval.measures import Measure
from trapezia.eval.report.arms import ABSENT, Arm, differing_values, recipe
from trapezia.eval.report.render import Block, Fold, Gallery
from trapezia.eval.report.runs import RESOURCES, Budget, RunRecord, RunResult, mean_budget
from trapezia.eval.report.sections import format_cells, full_label
from trapezia.eval.report.verdicts import DIVERGED, TRAINING_LOG, Comparison, Difference, Row
from trapezia.eval.statistics import Interval, mean_interval
from trapezia.tables import Table

SHAPE_KEYS = ("model.d_model", "model.n_layers")
# Closer figures are one scale: another mixer or batch size moves parameters and tokens a little.
SCALE_RATIO = 1.2
LEVEL_UNITS = {"perplexity": "loss in nats", "bits": "bits per byte", "score": "score"}
MIN_TICKS = 3


@dataclass(frozen=True, eq=False)
class Cell:
    """One cell of a grid, with its arms by name and the baseline first."""

    name: str
    comparison: Comparison
    arms: Mapping[str, Arm]

    @property
    def first_run(self) -> RunRecord:
        return max(next(iter(self.arms.values())).runs, key=lambda run: run.history.step)


@dataclass(frozen=True)
class ScalePoint:
    """One arm in one cell, on one measure."""

    cell: str
    arm: str
    size: int  # equal for the cells that train one size of model
    budget: Budget
    level: Interval | None  # over seeds, in `LEVEL_UNITS`; None if it cannot stand beside the others
    gap: Difference | None  # from the cell's baseline


@dataclass(frozen=True)
class Curve:
    """One measure along cells that differ in scale, and not in the grid's other axes."""

    evaluation: str
    label: str
    measure: Measure
    points: Sequence[ScalePoint]  # by size, and then by tokens

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(point.arm for point in self.points))


Ladder = Sequence[Curve]  # the headline measures of one set of cells, with the validation loss first


def find_ladders(comparisons: Sequence[Comparison]) -> list[Ladder]:
    """Find the sets of cells that differ in size or tokens, and follow each headline measure along them."""
    cells = [cell for each in comparisons for cell in _list_cells(each) if _planned_tokens(cell.first_run)]
    tokens = _rank_scales([_planned_tokens(cell.first_run) for cell in cells])
    scales = dict(zip(cells, zip(_rank_sizes(cells), tokens, strict=True), strict=True))
    other_axes = _find_other_axes(scales)

    ladders: dict[tuple[str, int], list[Cell]] = {}
    seen: list[tuple[str, tuple[int, int]]] = []
    for cell in sorted(cells, key=scales.__getitem__):
        place = repr([next(iter(cell.arms)), *map(cell.first_run.config.get, other_axes)])
        # Cells that are still alike come in the same order at every scale, since a grid is a product.
        ladders.setdefault((place, seen.count((place, scales[cell]))), []).append(cell)
        seen.append((place, scales[cell]))
    found = (list(_follow_measures({cell: scales[cell][0] for cell in each})) for each in ladders.values())
    return [curves for curves in found if curves]


def _list_cells(comparison: Comparison) -> list[Cell]:
    group = comparison.group
    if group.name:
        return [Cell(group.name, comparison, {arm.name: arm for arm in group.arms})]
    # The cells of a grid with one arm were made the arms of one group.
    arms = [arm for arm in group.arms if arm.runs[0].label("group")]
    return [Cell(arm.name, comparison, {arm.runs[0].label("arm") or "runs": arm}) for arm in arms]


def _planned_tokens(run: RunRecord) -> float:
    step = run.history.step
    return run.history.tokens_at(step) * run.last_step / step if step else 0


def _rank_sizes(cells: Sequence[Cell]) -> list[int]:
    """Number the cells' sizes from the smallest: by width and depth, or else by parameters."""
    shapes = [repr([cell.first_run.config.get(key) for key in SHAPE_KEYS]) for cell in cells]
    parameters = [cell.first_run.budget_at(0).parameters or 0 for cell in cells]
    if len(set(shapes)) < 2:
        return _rank_scales(parameters)
    order = list(dict.fromkeys(shape for _, shape in sorted(zip(parameters, shapes, strict=True))))
    return list(map(order.index, shapes))


def _rank_scales(values: Sequence[float]) -> list[int]:
    ranks, rank, start = {}, 0, min(values, default=0)
    for value in sorted(values):
        if value > SCALE_RATIO * start:
            rank, start = rank + 1, value
        ranks[value] = rank
    return [ranks[value] for value in values]


def _find_other_axes(scales: Mapping[Cell, tuple[int, int]]) -> list[str]:
    """List the keys that vary at one scale, and whose values recur at another."""
    by_scale: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for cell, scale in scales.items():
        by_scale.setdefault(scale, []).append(recipe(cell.first_run))
    selections = (selection for cell in scales if (selection := cell.first_run.selection))
    tuned = {key for selection in selections for each in selection.candidates for key in each.settings}
    return [
        key
        for key, columns in differing_values(list(by_scale.values())).items()
        if key not in tuned and max(map(len, columns)) == len(set().union(*columns))
    ]


def _follow_measures(sizes: Mapping[Cell, int]) -> Iterator[Curve]:
    rows: dict[tuple[str, Measure], dict[Cell, list[Row]]] = {}
    for cell in sizes:
        for benchmark, row in cell.comparison.headline:
            rows.setdefault((benchmark.name, row.measure), {}).setdefault(cell, []).append((benchmark, row))
    # Training losses are of other batches wherever the lengths differ, so they are the last resort.
    for name, measure in [key for key in rows if key[0] != TRAINING_LOG] or rows:
        by_cell = rows[name, measure]
        points = list(_place_arms(measure, by_cell, sizes))
        if len({point.cell for point in points}) > 1:
            benchmark, _ = next(iter(by_cell.values()))[0]
            longest = max(
                (row for own in by_cell.values() for _, row in own), key=lambda row: row.beyond_context
            )
            yield Curve(name, full_label(benchmark, longest), measure, points)


def _place_arms(
    measure: Measure, by_cell: Mapping[Cell, Sequence[Row]], sizes: Mapping[Cell, int]
) -> Iterator[ScalePoint]:
    first_items = None
    for cell, rows in by_cell.items():
        gaps = {row.arm: row for _, row in rows} if len(cell.arms) > 1 else {}
        for name, arm in cell.arms.items():
            sides = (side for _, row in rows for side in row.sides if side and side[0].run in arm.runs)
            results: Sequence[RunResult] = max(sides, key=len, default=[])
            budget = mean_budget([each.budget for each in results])
            if not budget.flops:
                continue
            items = results[0].identity, results[0].samples[measure].items
            first_items = first_items or items
            # The seeds that are left after a divergence are the lucky ones.
            has_diverged = any(each.diverged_on(measure) for each in rows[0][0].by_arm[arm])
            level = mean_interval([each.samples[measure].mean for each in results])
            level = level.scaled(100) if measure.scale == "score" else level
            is_shown = items == first_items and not has_diverged
            yield ScalePoint(
                cell.name, name, sizes[cell], budget, level if is_shown else None, gaps.get(name)
            )


# Tables, figures and JSON


def scaling_table(curve: Curve) -> Table:
    keys = ("change", "interval", "over", "verdict") if any(point.gap for point in curve.points) else ()
    rows = []
    for point in curve.points:
        level, gap = point.level, format_cells(point.gap) if point.gap else {}
        row = [point.cell, point.arm, f"{point.budget.flops:.2e}"]
        row += [f"{level.estimate:.4f}" if level else ABSENT]
        row += [level.bounds(".4f") if level and level.low is not None else ABSENT]
        rows.append(row + [gap.get(key, ABSENT) for key in keys])
    columns = ["Cell", "Arm", "FLOPs", LEVEL_UNITS[curve.measure.scale].capitalize(), "95% interval"]
    columns += ["Change", "95% interval", "Over", "Verdict"] if keys else []
    is_whole = all(point.level for point in curve.points)
    note = "" if is_whole else "A figure is left out where a run diverged, or other items were scored."
    return Table(f"{curve.label}, against scale", columns, rows, note)


def scaling_blocks(ladder: Ladder) -> Iterator[Block]:
    def show(curves: Ladder) -> list[Block]:
        return [block for curve in curves for block in (scaling_table(curve), _draw_curve(curve))]

    yield from show(ladder[:1])
    if others := show(ladder[1:]):
        yield Fold("The other measures against scale", others)


def _draw_curve(curve: Curve) -> Gallery:
    from trapezia.eval.report import figures  # matplotlib is slow to import

    def make_series(values: Sequence[Interval | None]) -> list[figures.Series]:
        known = [(point, value) for point, value in zip(curve.points, values, strict=True) if value]
        return [
            figures.Series(arm, style, _join_points([each for each in known if each[0].arm == arm]))
            for style, arm in enumerate(curve.arms)
        ]

    axis = figures.Axis(
        "Training FLOPs", _choose_ticks([point.budget.flops or 1 for point in curve.points]), True
    )
    levels = make_series([point.level for point in curve.points])
    gaps = [point.gap if point.gap and point.gap.withheld != DIVERGED else None for point in curve.points]
    changes = make_series([gap.change if gap else None for gap in gaps])
    scale = curve.measure.scale
    images = figures.line_panel(f"{LEVEL_UNITS[scale].capitalize()} against compute", levels, axis)
    images += figures.line_panel(
        f"{figures.CHANGE_TITLES[scale]} against scale", changes, axis, of_changes=True
    )
    caption = "Bars are 95% intervals over seeds."
    if any(gap and gap.leaves_out_seeds for gap in gaps):
        caption = "Bars are 95% intervals. With one seed they cover the choice of items, and not the seed."
    if any(each.points for each in changes):
        caption += f" Changes are from {curve.arms[0]} in the same cell."
    if any(math.isnan(point[0]) for each in levels for point in each.points):
        caption += " A line joins the lengths of one size."
    return Gallery(images, caption)


def _join_points(values: Sequence[tuple[ScalePoint, Interval]]) -> list[list[float]]:
    """Make one line, or one for each size if a size was trained to several lengths."""
    lines = [
        [
            [each for each in (point.budget.flops, value.estimate, value.low, value.high) if each is not None]
            for point, value in own
        ]
        for _, own in groupby(values, key=lambda each: each[0].size)
    ]
    gap = [[math.nan, math.nan]] if any(len(line) > 1 for line in lines) else []
    return [point for line in lines for point in (*gap, *line)][len(gap) :]


def _choose_ticks(flops: Sequence[float]) -> dict[float, str]:
    """Choose the roundest figures of which several lie between the least compute and the most."""
    low, high = min(flops), max(flops)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for leads in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 4, 5, 6, 8)):
        ticks = {lead * 10.0**power: f"{lead}e{power}" for power in powers for lead in leads}
        inside = {tick: label for tick, label in ticks.items() if low / 1.1 <= tick <= high * 1.1}
        if len(inside) >= MIN_TICKS:
            break
    return inside


def curve_to_json(curve: Curve) -> dict[str, Any]:
    return {
        "evaluation": curve.evaluation,
        "measure": curve.measure.key,
        "level_unit": LEVEL_UNITS[curve.measure.scale],
        "points": list(map(_point_to_json, curve.points)),
    }


def _point_to_json(point: ScalePoint) -> dict[str, Any]:
    def spell_out(name: str, interval: Interval | None) -> dict[str, float | None]:
        values = (interval.estimate, interval.low, interval.high) if interval else (None, None, None)
        return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))

    return {
        "group": point.cell,
        "arm": point.arm,
        **{name: getattr(point.budget, name) for name in RESOURCES},
        **spell_out("level", point.level),
        **spell_out("change", point.gap.change if point.gap else None),
        "verdict": point.gap.verdict if point.gap else None,
    }
