"""The figures of a benchmark: which ones it gets, the points in them, and how they are drawn.

Each panel is an image of its own, so that a page can set two abreast or stack them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from trapezia.eval.measures import Measure
from trapezia.eval.plotting import MUTED, legend, length_axis, log_scale, render, series_style, styled_figure
from trapezia.eval.report.arms import Arm, Group, format_compact
from trapezia.eval.report.render import Gallery, Image
from trapezia.eval.report.runs import TRAINING, History, RunResult, tokenizers_differ
from trapezia.eval.report.verdicts import (
    TRAINING_LOG,
    VALIDATION_LOG,
    Benchmark,
    Difference,
    Trend,
    measure_difference,
    read_trend,
)

CHANGE_TITLES = {
    "perplexity": "Change in perplexity (%)",
    "bits": "Change in bits per byte",
    "score": "Change in score (points)",
}
LEVEL_TITLES = {"perplexity": "Perplexity", "bits": "Bits per byte", "score": "Score"}
CURVE_POINTS, INSET_POINTS, MIN_INSET_POINTS = 200, 30, 3
INSET_FROM = 0.6  # of the tokens
WIDTH, HEIGHT = 4.1, 2.9  # inches; the text stays legible at a phone's width
MAX_LABEL = 40  # characters
MAX_MARKERS = 12  # on one line
LOG_RANGE = 5  # values that span more than this factor get a logarithmic axis
BRANCH_NOTE = "A dotted line marks a branch. To its left, the curve is the trunk's."

Point = Sequence[float]  # (x, y) or (x, y, low, high)


@dataclass(frozen=True)
class Series:
    """One arm's points."""

    name: str
    style: int  # the arm's place in its group
    points: Sequence[Point]  # a NaN breaks the line
    ringed: Sequence[Point] = ()  # points to single out

    def columns(self) -> np.ndarray:
        """Return x, y, low and high as (4, points), with NaN for absent bounds."""
        padded = [[*point, np.nan, np.nan][:4] for point in self.points]
        return np.array(padded, dtype=np.float64).reshape(-1, 4).T


@dataclass(frozen=True)
class Axis:
    """An x axis other than tokens, length or position. Without `ticks` it counts in whole numbers."""

    title: str
    ticks: Mapping[float, str] | None = None
    is_log: bool = False


def draw_benchmark(group: Group, benchmark: Benchmark) -> list[Gallery]:
    """Draw every figure that a benchmark has the points for."""
    results = benchmark.results
    if not results or (tokenizers_differ(results) and any(each.is_per_token for each in benchmark.measures)):
        return []
    curves = dict.fromkeys(measure.series for measure in benchmark.measures)
    figures: list[Callable[[Group, Benchmark], Gallery]] = (
        [_draw_training]
        if benchmark.name == TRAINING_LOG
        else [*(partial(_draw_by_position, series=each) for each in curves), _draw_by_task, _draw_trend]
    )
    return [gallery for draw in figures if (gallery := draw(group, benchmark)).images]


def _draw_training(group: Group, benchmark: Benchmark) -> Gallery:
    # A run that blew up would flatten every other curve.
    histories = [[run.history for run in arm.runs if not run.divergence] for arm in group.arms]

    def losses(start: float, points: int) -> list[Series]:
        return _make_series(group, [_smooth_loss(own or [History()], start, points) for own in histories])

    end = max(history.tokens.max(initial=0) for own in histories for history in own)
    inset, branches = _keep_if_readable(losses(INSET_FROM * end, INSET_POINTS)), _branch_points(group)
    images = line_panel(
        "Training loss (nats a token)", losses(0, CURVE_POINTS), "tokens", inset=inset, branches=branches
    )
    changes = _changes_over_training(group, read_trend(group, benchmark), TRAINING)
    title = f"{CHANGE_TITLES['perplexity']}, same batches"
    images += line_panel(title, changes, "tokens", of_changes=True, branches=branches)
    caption = f"Losses are means over spans of steps and over seeds. {_caption(group, 'Bands', changes)}"
    return Gallery(images, f"{caption.strip()} {BRANCH_NOTE}" if branches else caption)


def _draw_by_position(group: Group, benchmark: Benchmark, series: str) -> Gallery:
    curve = [measure for measure in benchmark.measures if measure.series == series and not measure.row]
    places = {measure: measure.position for measure in curve if measure.position}
    if not places:
        return Gallery([])
    first = next(iter(places))
    levels, changes = _points_at(group, benchmark, places)
    place = "position" if first.axis == "position" else "length"
    images = line_panel(f"{series or LEVEL_TITLES[first.scale]} by {place}", levels, first.axis)
    images += line_panel(CHANGE_TITLES[first.scale], changes, first.axis, of_changes=True)
    notes = dict.fromkeys(each.caption for one in benchmark.results for each in one.samples if each in places)
    return Gallery(images, " ".join(filter(None, (_caption(group, "Bars", changes), *notes))))


def _draw_by_task(group: Group, benchmark: Benchmark) -> Gallery:
    tasks = [
        measure
        for measure in benchmark.measures
        if measure.scale == "score" and measure.role != "breakdown" and measure.key.startswith("task/")
    ]
    labels = [measure.key.split("/")[1] for measure in tasks]
    levels, changes = _points_at(group, benchmark, {measure: row for row, measure in enumerate(tasks)})
    images = dot_panel("Score by task", labels, levels)
    images += dot_panel(CHANGE_TITLES["score"], labels, changes, of_changes=True)
    return Gallery(images, _caption(group, "Bars", changes))


def _draw_trend(group: Group, benchmark: Benchmark) -> Gallery:
    measures = [measure for measure in benchmark.measures if measure.role == "headline"]
    measures = measures or [measure for measure in benchmark.measures if measure.position]
    if not measures or len(trend := read_trend(group, benchmark)) < 2:
        return Gallery([])
    images, branches = [], _branch_points(group)
    for measure in measures:
        levels = _make_series(group, [_levels_over_training(trend, arm, measure) for arm in group.arms])
        inset = _late_points(levels) if benchmark.name == VALIDATION_LOG else []
        images += line_panel(
            f"{measure.label} over training", levels, "tokens", inset=inset, branches=branches
        )
    # One panel of changes is enough to show a trend. By length, the longest is the one in question.
    last = measures[-1]
    title = CHANGE_TITLES[last.scale] + (f", {last.label.rpartition(' at ')[2]}" if len(measures) > 1 else "")
    changes = _changes_over_training(group, trend, last)
    images += line_panel(title, changes, "tokens", of_changes=True, branches=branches)
    return Gallery(images, _caption(group, "Bands", changes))


def _caption(group: Group, marks: str, changes: Sequence[Series]) -> str:
    if not (points := [point for each in changes for point in each.points]):
        return ""
    bounded = any(len(point) > 2 for point in points)
    intervals = f"{marks} are 95% intervals." if bounded else "There are too few units for an interval."
    return f"Changes are from {group.baseline.name}. {intervals}"


# The points


def _make_series(group: Group, points: Iterable[Sequence[Point]]) -> list[Series]:
    by_arm = zip(group.arms, points, strict=True)
    return [Series(arm.name, style, own) for style, (arm, own) in enumerate(by_arm)]


def _branch_points(group: Group) -> list[int]:
    """List the tokens at which any run, or any trunk of one, branched."""
    points = set()
    for run in group.runs:
        parent = run.parent
        while parent:
            points.add(parent["tokens"])
            parent = parent.get("parent")
    return sorted(points)


def _smooth_loss(histories: Sequence[History], start: float, points: int) -> list[Point]:
    """Average tokens and loss over equal spans from `start` on. Unlike every nth step, this calms noise."""
    tokens = np.concatenate([history.tokens for history in histories])
    loss = np.concatenate([history.loss for history in histories])
    inside = (tokens >= start) & np.isfinite(loss)
    tokens, loss = tokens[inside], loss[inside]
    span = np.searchsorted(np.linspace(start, tokens.max(initial=start), points + 1), tokens)
    counts = np.bincount(span)
    x, y = (np.bincount(span, values)[counts > 0] / counts[counts > 0] for values in (tokens, loss))
    return list(zip(x, y, strict=True))


def _points_at(
    group: Group, benchmark: Benchmark, places: Mapping[Measure, int]
) -> tuple[list[Series], list[Series]]:
    """Place each arm's levels and its changes, as the tables give them, at the x of their measures."""
    levels: dict[str | None, dict[int, float]] = {arm.name: {} for arm in group.arms}
    changes: dict[str | None, list[Point]] = {arm.name: [] for arm in group.arms}
    for row in benchmark.differences:
        if (place := places.get(row.measure)) is None:
            continue
        for name, mean in ((group.baseline.name, row.baseline_mean), (row.arm, row.arm_mean)):
            if mean is not None:
                levels[name].setdefault(place, row.measure.display(mean))
        if row.change:
            changes[row.arm].append(_change_point(place, row))
    level_points = [list(each.items()) for each in levels.values()]
    return _make_series(group, level_points), _make_series(group, changes.values())


def _levels_over_training(trend: Trend, arm: Arm, measure: Measure) -> list[Point]:
    """Follow an arm's mean. Only results on the same items as the latest one belong on its curve."""
    steps = [found for step in trend if (found := [each for each in step[arm] if measure in each.samples])]
    points: list[Point] = []
    for results in steps:
        latest = steps[-1][0]
        wanted = latest.identity, latest.samples[measure].items
        if alike := [each for each in results if (each.identity, each.samples[measure].items) == wanted]:
            mean = fmean(each.samples[measure].mean for each in alike)
            points.append((_tokens_trained(alike[0]), measure.display(mean)))
    return points


def _changes_over_training(group: Group, trend: Trend, measure: Measure) -> list[Series]:
    points: list[list[Point]] = [[]]  # The baseline has none.
    for arm in group.arms[1:]:
        rows = (measure_difference(measure, arm.name, step[group.baseline], step[arm]) for step in trend)
        points.append([_change_point(_tokens_trained(row.results[0]), row) for row in rows if row.change])
    return _make_series(group, points)


def _change_point(x: float, row: Difference) -> Point:
    change = row.change
    values = (change.estimate, change.low, change.high) if change else ()
    return [x, *(value for value in values if value is not None)]


def _tokens_trained(result: RunResult) -> int:
    return result.run.history.tokens_at(result.step)


def _late_points(levels: Sequence[Series]) -> list[Series]:
    start = INSET_FROM * max((point[0] for each in levels for point in each.points), default=0)
    late = [replace(each, points=[point for point in each.points if point[0] >= start]) for each in levels]
    return _keep_if_readable(late)


def _keep_if_readable(inset: list[Series]) -> list[Series]:
    return inset if max(len(each.points) for each in inset) >= MIN_INSET_POINTS else []


# The panels


def line_panel(
    title: str,
    series: Sequence[Series],
    x_axis: Literal["tokens", "length", "bytes", "position"] | Axis,
    *,
    of_changes: bool = False,
    inset: Sequence[Series] = (),
    branches: Iterable[float] = (),
) -> list[Image]:
    """Draw a line for each series. The list holds one image, or none if there are no points.

    `branches` are the places on the x axis at which runs left their trunk.
    """
    if not (series := [each for each in series if np.isfinite(each.columns()[1]).any()]):
        return []
    with styled_figure(WIDTH, HEIGHT) as figure:
        axes = figure.subplots()
        dense = max(len(each.points) for each in series) > MAX_MARKERS
        for each in series:
            _draw_line(axes, each, dense, as_band=x_axis == "tokens" or (dense and isinstance(x_axis, Axis)))
        for place in branches:
            axes.axvline(place, color=MUTED, linewidth=0.8, linestyle=":")
        x, y = np.concatenate([each.columns() for each in series], axis=1)[:2]
        if of_changes:
            axes.axhline(0, color=MUTED, linewidth=0.8)
            if x_axis == "tokens" and dense:
                _fit_late_changes(axes, series)
        elif np.nanmax(y) > LOG_RANGE * np.nanmin(y) > 0:
            log_scale(axes)
        if isinstance(x_axis, Axis):
            _label_axis(axes, x_axis)
        elif x_axis in ("length", "bytes"):
            length_axis(axes, sorted(set(map(int, x))), "bytes" if x_axis == "bytes" else "tokens")
        else:
            _count_axis(axes, 6)
            axes.set_xlabel("Tokens trained" if x_axis == "tokens" else "Position (end of the bin)")
        if inset:
            _draw_inset(axes, inset, dense)
        return [_finish_panel(figure, title, series, [_line_style(each, dense) for each in series])]


def dot_panel(
    title: str, labels: Sequence[str], series: Sequence[Series], *, of_changes: bool = False
) -> list[Image]:
    """Draw a row of dots for each label. A point's x is the number of its row."""
    if not (series := [each for each in series if each.points]):
        return []
    with styled_figure(WIDTH, 1.2 + 0.22 * len(labels)) as figure:
        axes = figure.subplots()
        for place, each in enumerate(series):
            row, value, low, high = each.columns()
            row += (place - (len(series) - 1) / 2) * 0.5 / len(series)
            style = series_style(each.style)
            axes.hlines(row, low, high, color=style["color"], linewidth=1.2)
            axes.plot(value, row, linestyle="none", **style)
        if of_changes:
            axes.axvline(0, color=MUTED, linewidth=0.8)
        axes.set_yticks(range(len(labels)), list(map(_clip, labels)))
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
        return [
            _finish_panel(
                figure, title, series, [_line_style(each) | {"linestyle": "none"} for each in series]
            )
        ]


def _draw_line(axes: Axes, series: Series, dense: bool, as_band: bool) -> None:
    x, y, low, high = series.columns()
    style = _line_style(series, dense)
    axes.plot(x, y, **style)
    for point in series.ringed:
        axes.plot(*point[:2], marker="o", markersize=11, markerfacecolor="none", color=style["color"])
    if np.isnan(low).all():
        return
    if as_band and len(x) > 1:
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    else:
        axes.vlines(x, low, high, color=style["color"], linewidth=1.2)


def _line_style(series: Series, dense: bool = False) -> dict[str, Any]:
    style = series_style(series.style)
    if dense:
        # Without markers, dashes tell the arms apart in grey, and let one show through another.
        style |= {
            "marker": "",
            "linewidth": 1.2,
            "linestyle": ("-", (0, (4, 1)), (0, (1, 1)))[series.style % 3],
        }
    return style


def _fit_late_changes(axes: Axes, series: Sequence[Series]) -> None:
    """Scale to the last two thirds, since an early loss spike can dwarf the difference that remains."""
    columns = np.concatenate([each.columns() for each in series], axis=1)
    late = columns[1:, columns[0] >= columns[0].max() / 3]
    low, high = min(np.nanmin(late), 0), max(np.nanmax(late), 0)
    if margin := 0.1 * (high - low):
        axes.set_ylim(low - margin, high + margin)


def _draw_inset(axes: Axes, series: Sequence[Series], dense: bool) -> None:
    inner = axes.inset_axes((0.5, 0.5, 0.48, 0.42))
    for each in series:
        _draw_line(inner, each, dense, as_band=True)
    inner.set_title("Late training", fontsize=8, fontweight="normal", color=MUTED, pad=3)
    inner.tick_params(labelsize=7.5, length=2)
    inner.yaxis.set_major_locator(MaxNLocator(3))
    _count_axis(inner, 3)


def _label_axis(axes: Axes, axis: Axis) -> None:
    axes.set_xlabel(_clip(axis.title))
    if axis.is_log:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if axis.ticks is None:
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        return
    axes.set_xticks(list(axis.ticks), list(map(_clip, axis.ticks.values())))
    if len(axis.ticks) * max(map(len, axis.ticks.values())) > MAX_LABEL:
        axes.tick_params(axis="x", labelrotation=30, labelsize=8)


def _count_axis(axes: Axes, ticks: int) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=(1, 2, 5, 10)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_compact(value)))


def _finish_panel(
    figure: Figure, title: str, series: Sequence[Series], styles: Sequence[dict[str, Any]]
) -> Image:
    figure.suptitle(title, x=0.01, horizontalalignment="left", fontsize=9.5, fontweight="bold")
    handles = [Line2D([], [], **style) for style in styles]
    legend(figure, [_clip(each.name) for each in series], handles)
    return Image(title, render(figure))


def _clip(label: str) -> str:
    return label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL - 1]}…"
