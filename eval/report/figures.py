"""Which figures a benchmark gets, and the points in them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal

from trapezia.eval.report.arms import Arm, Group
from trapezia.eval.report.comparison import TRAINING_LOG, VALIDATION_LOG, Benchmark
from trapezia.eval.report.curves import History, mean_loss
from trapezia.eval.report.document import Gallery, Picture
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.outcomes import TRAINING, Outcome, mixes_tokenizers
from trapezia.eval.report.pairing import Difference, difference
from trapezia.eval.report.panels import Series, dot_panel, line_panel
from trapezia.eval.report.trends import Trend, trend

CURVE_POINTS, INSET_POINTS = 200, 30
INSET_FROM = 0.6  # of the tokens
LEAST_INSET_POINTS = 3
CHANGES = {
    "perplexity": "Change in perplexity (%)",
    "bits": "Change in bits per byte",
    "score": "Change in score (points)",
}


def galleries(group: Group, benchmark: Benchmark) -> list[Gallery]:
    found: Iterable[tuple[list[Picture], str]]
    outcomes = benchmark.all_outcomes
    if not outcomes or (mixes_tokenizers(outcomes) and any(what.is_per_token for what in benchmark.measures)):
        return []
    if benchmark.name == TRAINING_LOG:
        found = _training(group, benchmark)
    else:
        found = [
            *_by_position(group, benchmark),
            *_by_task(group, benchmark),
            *_over_training(group, benchmark),
        ]
    return [Gallery(pictures, caption) for pictures, caption in found if pictures]


def _training(group: Group, benchmark: Benchmark) -> Iterator[tuple[list[Picture], str]]:
    def losses(start: float, points: int) -> list[Series]:
        curves = (mean_loss(own or [History()], start, points) for own in histories)
        return _of_arms(group, [list(zip(*curve, strict=True)) for curve in curves])

    # A run that blew up would flatten every other curve.
    histories = [[each.history for each in arm.members if not each.divergence] for arm in group.arms]
    end = max(history.tokens.max(initial=0) for own in histories for history in own)
    inset = _enough(losses(INSET_FROM * end, INSET_POINTS))
    pictures = line_panel("Training loss (nats a token)", losses(0, CURVE_POINTS), "tokens", inset=inset)
    changes = _changes_over(group, trend(group, benchmark), TRAINING)
    pictures += line_panel(f"{CHANGES['perplexity']}, same batches", changes, "tokens", of_changes=True)
    yield (
        pictures,
        f"Losses are means over spans of steps and over seeds. {_against(group, 'Bands', changes)}",
    )


def _by_position(group: Group, benchmark: Benchmark) -> Iterator[tuple[list[Picture], str]]:
    places = {what: what.position for what in benchmark.measures if what.position}
    axis: Literal["length", "position"] = "length" if benchmark.evaluator == "pg19" else "position"
    levels, changes = _at_places(group, benchmark, places)
    in_bits = any(what.scale == "bits" for what in places)
    pictures = line_panel(f"{'Bits per byte' if in_bits else 'Perplexity'} by {axis}", levels, axis)
    pictures += line_panel(CHANGES["bits" if in_bits else "perplexity"], changes, axis, of_changes=True)
    caption = _against(group, "Bars", changes)
    if any(each.identity.get("protocol.name") == "strided" for each in benchmark.all_outcomes):
        caption += " Each length scores different targets, so compare the arms at one length."
    yield pictures, caption.strip()


def _by_task(group: Group, benchmark: Benchmark) -> Iterator[tuple[list[Picture], str]]:
    tasks = [
        what
        for what in benchmark.measures
        if what.scale == "score" and what.role != "breakdown" and what.key.startswith("task/")
    ]
    labels = [what.key.split("/")[1] for what in tasks]
    levels, changes = _at_places(group, benchmark, {what: row for row, what in enumerate(tasks)})
    pictures = dot_panel("Score by task", labels, levels) + dot_panel(
        CHANGES["score"], labels, changes, of_changes=True
    )
    yield pictures, _against(group, "Bars", changes)


def _over_training(group: Group, benchmark: Benchmark) -> Iterator[tuple[list[Picture], str]]:
    shown = [what for what in benchmark.measures if what.role == "headline"]
    shown = shown or [what for what in benchmark.measures if what.position]
    if not shown or len(steps := trend(group, benchmark)) < 2:
        return
    pictures = []
    for what in shown:
        levels = _of_arms(group, [_levels_over(steps, arm, what) for arm in group.arms])
        inset = _late(levels) if benchmark.name == VALIDATION_LOG else []
        pictures += line_panel(f"{what.label} over training", levels, "tokens", inset=inset)
    # One panel of changes is enough to show a trend; by length, the longest is the one in question.
    last = shown[-1]
    title = CHANGES[last.scale]
    title += f", {last.label.rpartition(' at ')[2]}" if len(shown) > 1 else ""
    changes = _changes_over(group, steps, last)
    yield pictures + line_panel(title, changes, "tokens", of_changes=True), _against(group, "Bands", changes)


def _at_places(
    group: Group, benchmark: Benchmark, places: Mapping[Measure, int]
) -> tuple[list[Series], list[Series]]:
    """Each arm's values and changes, as the tables give them."""
    baseline = group.arms[0].name
    levels: dict[str | None, dict[int, float]] = {arm.name: {} for arm in group.arms}
    changes: dict[str | None, list[Sequence[float]]] = {arm.name: [] for arm in group.arms}
    for row in benchmark.differences:
        if (place := places.get(row.measure)) is None:
            continue
        for name, mean in ((baseline, row.baseline_mean), (row.arm, row.arm_mean)):
            if mean is not None:
                levels[name].setdefault(place, row.measure.display(mean))
        if row.change:
            changes[row.arm].append(_change(place, row))
    return _of_arms(group, [list(each.items()) for each in levels.values()]), _of_arms(
        group, changes.values()
    )


def _levels_over(steps: Trend, arm: Arm, what: Measure) -> list[Sequence[float]]:
    """Only results of the same items as the latest make one curve."""
    measured = [found for step in steps if (found := [each for each in step[arm] if what in each.samples])]
    points: list[Sequence[float]] = []
    for outcomes in measured:
        latest = measured[-1][0]
        key = latest.identity, latest.samples[what].items
        if alike := [each for each in outcomes if (each.identity, each.samples[what].items) == key]:
            points.append((_tokens(alike[0]), what.display(fmean(each.samples[what].mean for each in alike))))
    return points


def _changes_over(group: Group, steps: Trend, what: Measure) -> list[Series]:
    baseline, *others = group.arms
    points: list[list[Sequence[float]]] = [[]]
    for arm in others:
        rows = (difference(what, arm.name, step[baseline], step[arm]) for step in steps)
        points.append([_change(_tokens(row.used[0]), row) for row in rows if row.change])
    return _of_arms(group, points)


def _change(x: float, row: Difference) -> Sequence[float]:
    change = row.change
    values = (change.estimate, change.low, change.high) if change else ()
    return [x, *(value for value in values if value is not None)]


def _tokens(outcome: Outcome) -> int:
    return outcome.member.history.tokens_at(outcome.step)


def _late(levels: Sequence[Series]) -> list[Series]:
    start = INSET_FROM * max((point[0] for each in levels for point in each.points), default=0)
    return _enough(
        [Series(each.name, each.style, [p for p in each.points if p[0] >= start]) for each in levels]
    )


def _enough(inset: list[Series]) -> list[Series]:
    return inset if max(len(each.points) for each in inset) >= LEAST_INSET_POINTS else []


def _of_arms(group: Group, points: Iterable[Sequence[Sequence[float]]]) -> list[Series]:
    return [
        Series(arm.name, style, each)
        for style, (arm, each) in enumerate(zip(group.arms, points, strict=True))
    ]


def _against(group: Group, marks: str, changes: Sequence[Series]) -> str:
    if not (points := [point for each in changes for point in each.points]):
        return ""
    bounded = any(len(point) > 2 for point in points)
    intervals = f"{marks} are 95% intervals." if bounded else "There are too few units for an interval."
    return f"Changes are from {group.arms[0].name}. {intervals}"
