"""Pair each arm with the baseline on every measure, and decide what the evidence allows us to say.

These are the rules of evidence:

- Results are paired only if they scored the same items in the same way (`mismatch_reason`).
- Separately trained models are ranked only over seeds. One checkpoint may be judged over items.
- An arm with a diverged run gets no verdict, and neither do arms whose settings had no effect.
- Where tuning may have chosen the wrong cell, the interval covers that too (`is_close_call`).
- A verdict rests on a p-value that is corrected for all the tests of its family (`apply_holm`).
- A primary measure is a family of its own, and is judged on seeds that took no part in tuning.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from trapezia.eval.measures import Measure, Primary
from trapezia.eval.registry import EVALUATORS, read_title
from trapezia.eval.report.arms import (
    Arm,
    Group,
    content_differences,
    defining_differences,
    edited_between,
    group_runs,
)
from trapezia.eval.report.runs import (
    TRAINING,
    Budget,
    RunRecord,
    RunResult,
    diverged_result,
    evaluation_result,
    mean_budget,
    printable,
    tokenizers_differ,
    training_results,
    validation_result,
)
from trapezia.eval.results import OUT_OF_RANGE, Evaluation
from trapezia.eval.statistics import ALPHA, VERDICT_LEVEL, Interval, holm, mean_interval, task_mean_interval

SEEDS, UNPAIRED_SEEDS = "seeds", "unpaired seeds"
# Verdicts that say why the evidence cannot rank two arms.
ONE_SEED, DIVERGED, IDENTICAL = "one seed", "diverged", "identical runs"
PRIMARY = "primary"  # the family of the measure that was named beforehand

# The benchmarks of logged losses. No evaluation can have these names, since its name is a folder's.
TRAINING_LOG, VALIDATION_LOG = "metrics/loss", "metrics/validation_loss"
LOG_TITLES = {TRAINING_LOG: "Training", VALIDATION_LOG: "Validation"}
LATE_SHARE = 0.1  # of the steps, over which training losses are compared
MAX_SPANS = 50  # along a curve of training losses
MIN_SPAN_STEPS = 8  # fewer batches give a band too ragged to read

# Tuning with one seed can choose a cell that is worse than the best by about the noise between two runs. All
# the arm's seeds then share that handicap, and enough of them would "prove" it. So an arm whose choice was
# close adds this share of the variance between paired runs, which more seeds do not shrink. The share is
# set by simulation, to keep false verdicts under 5% where a wrong choice costs most.
CLOSE_CALL_VARIANCE = 1 / 3
PRIMARY_CLOSE_CALL_VARIANCE = 1 / 2  # A test at the full 5% has no room to spare.


# One measure of one arm


@dataclass(frozen=True)
class Difference:
    """An arm against the baseline on one measure.

    The means and the interval are in the items' own units: nats, bits per byte, or scores from 0 to 1.
    """

    measure: Measure
    arm: str | None  # None where the baseline is the only arm
    sides: tuple[Sequence[RunResult], Sequence[RunResult]]  # the baseline's results and the arm's
    baseline_mean: float | None
    arm_mean: float | None
    interval: Interval | None = None
    over: str = ""  # what the interval's units are, such as "seeds" or "books"
    mismatch_reason: str = ""  # why the two sides were not paired
    withheld: str = ""  # the verdict, where no test may give one
    family: str = ""  # the tests, across all arms and groups, within which Holm's correction is made
    adjusted_p: float | None = None
    level: float | None = (
        None  # the p-value that gives a verdict, while the rest of the family stays as it is
    )
    tuning_variance: float = 0.0  # what close calls in tuning add, as `mean_interval` takes it
    is_out_of_range: bool = False  # A model on one side lacks the positions for this length.

    @property
    def is_primary(self) -> bool:
        return self.family == PRIMARY

    @property
    def family_level(self) -> float:
        """The corrected p below which there is a verdict. A primary one agrees with its 95% interval."""
        return ALPHA if self.is_primary else VERDICT_LEVEL

    @property
    def verdict(self) -> str:
        if self.arm is None:
            return ""
        if self.withheld:
            return self.withheld
        if self.is_out_of_range:
            return "out of range"
        if self.interval is None:
            return "not paired" if self.mismatch_reason else "missing"
        if self.adjusted_p is None:
            return "no interval"
        if self.interval.low == self.interval.high == 0:
            return "equal"
        if self.adjusted_p >= self.family_level:
            return "unclear"
        return "better" if (self.interval.estimate > 0) == (self.measure.scale == "score") else "worse"

    @property
    def results(self) -> list[RunResult]:
        return [*self.sides[0], *self.sides[1]]

    @property
    def seed_differences(self) -> np.ndarray:
        """The arm's mean less the baseline's for each seed, if the interval is over paired seeds."""
        return _run_means(self.sides[1], self.measure) - _run_means(self.sides[0], self.measure)

    @property
    def tested_p(self) -> float | None:
        """The p-value, if a verdict rests on it."""
        return self.interval.p_value if self.interval and not self.withheld else None

    @property
    def change(self) -> Interval | None:
        """The interval as it is reported: in percent of perplexity, bits per byte, or points of score."""
        return self.interval and self.measure.display_change(self.interval)

    @property
    def needs_byte_windows(self) -> bool:
        """Whether the sides scored other bytes of a text, each having cut it in its own tokens."""
        is_text = self.measure.is_per_token or self.measure.scale == "bits"
        tokenizers = {each.identity["tokenizer"] for each in self.results if each.evaluation}
        return is_text and len(tokenizers) > 1

    @property
    def leaves_out_seeds(self) -> bool:
        return self.interval is not None and self.over not in (SEEDS, UNPAIRED_SEEDS)

    @property
    def has_one_source_each(self) -> bool:
        """Whether each side continues one model of its own, so that all its seeds share that model's luck."""
        first, second = ({each.run.config.get("init_from") for each in side} for side in self.sides)
        return len(first) == len(second) == 1 and first != second and None not in first | second

    @property
    def budgets(self) -> tuple[Budget, Budget]:
        """The baseline's budget and the arm's, up to the checkpoints that were measured."""
        baseline, arm = (mean_budget([each.budget for each in side]) for side in self.sides)
        return baseline, arm

    @property
    def unequal(self) -> list[str]:
        """How the arm's budget differs from the baseline's, as in "4× the tokens"."""
        baseline, arm = self.budgets
        return arm.differences_from(baseline)

    @property
    def beyond_context(self) -> bool:
        """Whether some model met longer inputs than it was trained on."""
        contexts = [each.run.context for each in self.results if each.run.context]
        return bool(contexts) and (self.measure.length or 0) > min(contexts)


def measure_difference(
    measure: Measure,
    name: str | None,
    baseline: Sequence[RunResult],
    arm: Sequence[RunResult],
    is_primary: bool = False,
) -> Difference:
    """Pair the results of the arm called `name` with the baseline's, and withhold a verdict if need be."""
    sides = [[each for each in side if measure in each.samples] for side in (baseline, arm)]
    if is_primary:
        # The runs that won a sweep are lucky. If there is no other, one stays: it ranks nothing anyway.
        tuned = list_tuning_seeds(each.run for each in (*baseline, *arm))
        sides = [[each for each in side if each.run.seed not in tuned] or side[:1] for side in sides]
    close_call = PRIMARY_CLOSE_CALL_VARIANCE if is_primary else CLOSE_CALL_VARIANCE
    row = replace(_pair_matching(measure, name, sides[0], sides[1], close_call), family=PRIMARY * is_primary)
    if any(each.diverged_on(measure) for each in (*baseline, *arm)):
        return replace(row, withheld=DIVERGED)  # The seeds that are left are the lucky ones.
    if row.interval is None:
        summaries = (each.evaluation.summary for each in (*baseline, *arm) if each.evaluation)
        skipped = {length for summary in summaries for length in summary.get(OUT_OF_RANGE, ())}
        is_skipped = not all(row.sides) and bool(skipped & {measure.position, measure.length})
        return replace(row, is_out_of_range=is_skipped)
    if _settings_had_no_effect(row):
        return replace(row, withheld=IDENTICAL)
    is_ranked = row.interval.p_value is not None and not row.interval.low == row.interval.high == 0
    trained_separately = len({each.checkpoint_id for each in row.results}) > 1
    if is_ranked and trained_separately and (row.leaves_out_seeds or row.has_one_source_each):
        return replace(row, withheld=ONE_SEED)
    return row


def mismatch_reason(first: RunResult, second: RunResult, measure: Measure) -> str:
    """Say why two results cannot be paired on a measure. The text is empty if they can."""
    if first.identity != second.identity:
        return _describe_mismatch(first.identity, second.identity)
    if first.samples[measure].items != second.samples[measure].items:
        return "they scored different items"
    if edited := edited_between(first.run, second.run):
        return f"the {edited} changed between their runs"
    both_are_runs = first.run.config and second.run.config
    if both_are_runs and not (first.is_final and second.is_final) and first.step != second.step:
        return f"they were evaluated at different steps, {first.step:,} and {second.step:,}"
    return ""


def apply_holm(rows: Sequence[Difference]) -> list[Difference]:
    """Give the rows, in their order, Holm's adjusted p-values within each family."""
    adjusted = {
        family: iter(holm([row.tested_p for row in rows if row.family == family]))
        for family in {row.family for row in rows}
    }
    rows = [replace(row, adjusted_p=next(adjusted[row.family])) for row in rows]

    def is_open(row: Difference) -> bool:
        return row.adjusted_p is not None and row.adjusted_p >= row.family_level

    # Holm's method shares the level among this test and the others that are still open.
    still_open = Counter(row.family for row in rows if is_open(row))
    return [
        row
        if row.adjusted_p is None
        else replace(row, level=row.family_level / (still_open[row.family] + (not is_open(row))))
        for row in rows
    ]


def list_tuning_seeds(runs: Iterable[RunRecord]) -> list[int]:
    """List the seeds with which the cells of these runs were chosen from among several."""
    selections = (run.selection for run in runs if run.selection)
    return sorted({seed for each in selections if len(each.candidates) > 1 for seed in each.tuning_seeds})


def is_close_call(runs: Sequence[RunRecord]) -> bool:
    """Whether an arm was tuned, and another cell came as near the chosen one as two of its seeds may come."""
    selection = runs[0].selection
    if selection is None or (best := selection.best) is None or best.validation is None:
        return False
    others = [each.validation for each in selection.candidates if each is not best]
    if not (margins := [abs(other - best.validation) for other in others if other is not None]):
        return False
    losses = [run.history.validation.get(run.last_step, math.nan) for run in runs]
    losses = list(filter(math.isfinite, losses))
    if selection.metric != "validation_loss" or len(losses) < 2:
        return True  # The noise is unknown.
    interval = mean_interval(losses)
    noise = 0.0 if interval.high is None else (interval.high - interval.estimate) * math.sqrt(2 * len(losses))
    return min(margins) <= noise


def _pair_matching(
    measure: Measure,
    name: str | None,
    baseline: Sequence[RunResult],
    arm: Sequence[RunResult],
    close_call: float,
) -> Difference:
    """Pair the largest sets of results that match. If none do, give each side's mean and the reason."""

    def matching(example: RunResult, results: Sequence[RunResult]) -> list[RunResult]:
        return [result for result in results if not mismatch_reason(example, result, measure)]

    if baseline and arm and len(matching(baseline[0], [*baseline, *arm])) == len(baseline) + len(arm):
        # This is the usual case, and the search below is quadratic.
        return _pair(measure, name, baseline, arm, close_call)
    candidates = [(matching(each, baseline), matching(each, arm)) for each in baseline]
    if candidates := [sides for sides in candidates if sides[1]]:
        return _pair(measure, name, *max(candidates, key=lambda sides: min(map(len, sides))), close_call)
    baseline, arm = (
        max((matching(each, side) for each in side), key=len, default=[]) for side in (baseline, arm)
    )
    if not (baseline and arm):
        return _means_only(measure, name, baseline, arm)
    row = _means_only(measure, name, baseline, arm, mismatch_reason(baseline[0], arm[0], measure))
    if measure.is_per_token and tokenizers_differ([baseline[0], arm[0]]):
        return replace(row, baseline_mean=None, arm_mean=None)  # Smaller tokens are easier to predict.
    return row


def _pair(
    measure: Measure,
    name: str | None,
    baseline: Sequence[RunResult],
    arm: Sequence[RunResult],
    close_call: float,
) -> Difference:
    """Take the interval over shared seeds, or else over unpaired seeds, or else over the items.

    `close_call` is the share of the variance that a side adds if its tuning was a close call.
    """
    by_seed = {result.run.seed: result for result in arm}
    pairs = [(each, by_seed[each.run.seed]) for each in baseline if each.run.seed in by_seed]
    runs = [[each.run for each in side] for side in (arm, baseline)]
    # An arm that is set against itself has the same cell on both sides.
    tuning = [close_call * (runs[0] != runs[1] and is_close_call(own)) for own in runs]
    if len(pairs) >= 2:
        baseline, arm = zip(*pairs, strict=True)
        differences = _run_means(arm, measure) - _run_means(baseline, measure)
        over, interval = SEEDS, mean_interval(differences, sum(tuning))
    elif min(len(baseline), len(arm)) >= 2:
        # This is Welch's interval: the difference of two means is the mean of these two.
        halves = [2 * _run_means(arm, measure), -2 * _run_means(baseline, measure)]
        over, interval = (
            UNPAIRED_SEEDS,
            task_mean_interval(halves, 2 * np.array(tuning)),
        )  # A run has half a pair's.
    elif measure == TRAINING and not pairs:
        return _means_only(measure, name, baseline, arm, "their seeds gave them different batches")
    elif measure == TRAINING and len({each.run.data_order for each in pairs[0]}) > 1:
        return _means_only(measure, name, baseline, arm, "init_from gave them different batches")
    else:
        if pairs:
            baseline, arm = zip(*pairs, strict=True)
        tasks = zip(_item_means(arm, measure), _item_means(baseline, measure), strict=True)
        changes = [after - before for after, before in tasks]
        over, interval, tuning = measure.unit, baseline[0].samples[measure].interval(changes), []
    row = _means_only(measure, name, baseline, arm)
    return replace(row, interval=interval, over=over, tuning_variance=sum(tuning))


def _means_only(
    measure: Measure,
    name: str | None,
    baseline: Sequence[RunResult],
    arm: Sequence[RunResult],
    reason: str = "",
) -> Difference:
    before, after = (float(_run_means(side, measure).mean()) if side else None for side in (baseline, arm))
    return Difference(measure, name, (baseline, arm), before, after, mismatch_reason=reason)


def _run_means(results: Sequence[RunResult], measure: Measure) -> np.ndarray:
    return np.array([result.samples[measure].mean for result in results])


def _item_means(results: Sequence[RunResult], measure: Measure) -> list[np.ndarray]:
    """Average each item's result over the runs. There is an array for each task."""
    tasks = zip(*(result.samples[measure].values for result in results), strict=True)
    return [np.mean(task, axis=0) for task in tasks]


def _settings_had_no_effect(row: Difference) -> bool:
    """Whether the arms' settings differ and changed nothing. The arms are then no test of those settings."""
    first, second = (side[0].run for side in row.sides)
    keys = defining_differences(first, second)
    if (
        not keys
        or content_differences(first, second)
        or first.label("init_from") != second.label("init_from")
    ):
        return False
    if all(key in first.ignored_keys and key in second.ignored_keys for key in keys):
        return True
    # What a user's mixer ignores shows only in its losses.
    losses = first.history.loss, second.history.loss
    have_equal_losses = first.finished and second.finished and losses[0].size > 1 and np.array_equal(*losses)
    return row.baseline_mean == row.arm_mean and have_equal_losses


def _describe_mismatch(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    key = next(key for key in {**first, **second} if first.get(key, ...) != second.get(key, ...))
    phrases = {
        "evaluator": "they come from different evaluators",
        "tokenizer": "they used different tokenizers",
        "data": "they used different data",
    }
    return phrases.get(key, f"they differ in {key}")


# Every measure of every arm


@dataclass(frozen=True)
class Benchmark:
    """One evaluation, or one logged loss, across the arms of a group."""

    name: str
    evaluator: str | None  # None for a logged loss
    title: str
    by_arm: Mapping[Arm, Sequence[RunResult]]
    differences: Sequence[Difference]  # none for an evaluator that has no measures

    @property
    def results(self) -> list[RunResult]:
        """The results of the runs that did not diverge."""
        return [each for results in self.by_arm.values() for each in results if not each.run.divergence]

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys(row.measure for row in self.differences))


Row = tuple[Benchmark, Difference]
Trend = list[dict[Arm, list[RunResult]]]  # a benchmark's results at each step, in order


@dataclass(frozen=True)
class Comparison:
    """Everything that is known about one group of arms."""

    group: Group
    benchmarks: Sequence[Benchmark]
    primary: Primary | None = None  # as it was named, whether or not it has a result yet
    dropped_primary: Primary | None = None  # one that was named, and given up once there were results

    @property
    def rows(self) -> list[Row]:
        return [(benchmark, row) for benchmark in self.benchmarks for row in benchmark.differences]

    @property
    def headline(self) -> list[Row]:
        """The rows of the primary and the headline measures, or every row if there are none."""
        rows = self.rows
        return [(each, row) for each, row in rows if row.is_primary or row.measure.role == "headline"] or rows

    @property
    def primary_rows(self) -> list[Row]:
        return [(benchmark, row) for benchmark, row in self.rows if row.is_primary]


def split_by_arm(rows: Sequence[Row]) -> dict[str | None, list[Row]]:
    """Gather the rows of each arm that is set against the baseline."""
    found: dict[str | None, list[Row]] = {}
    for benchmark, row in rows:
        found.setdefault(row.arm, []).append((benchmark, row))
    return found


def compare_arms(runs: Sequence[RunRecord], primary: Primary | None = None) -> list[Comparison]:
    """Sort the runs into groups, and set every arm against its baseline on everything that was measured."""
    comparisons = [
        Comparison(group, _collect_benchmarks(group, primary), primary) for group in group_runs(runs)
    ]
    # Whatever else the summary shows, in any group, is one family of tests.
    headline = {id(row) for comparison in comparisons for _, row in comparison.headline}
    rows = [
        row
        if row.is_primary
        else replace(
            row, family="headline" if id(row) in headline else f"{benchmark.name} {row.measure.role}"
        )
        for comparison in comparisons
        for benchmark, row in comparison.rows
    ]
    corrected = iter(apply_holm(rows))

    def correct(benchmark: Benchmark) -> Benchmark:
        return replace(benchmark, differences=[next(corrected) for _ in benchmark.differences])

    return [replace(each, benchmarks=list(map(correct, each.benchmarks))) for each in comparisons]


def _collect_benchmarks(group: Group, primary: Primary | None) -> list[Benchmark]:
    runs = [run for run in group.runs if not run.divergence]
    trained = group.choose_steps({run: range(1, run.history.step + 1) for run in runs})
    validated = group.choose_steps({run: run.history.validation for run in runs})
    results = {
        TRAINING_LOG: training_results(
            {run: (step * (1 - LATE_SHARE), step) for run, step in trained.items()}
        ),
        VALIDATION_LOG: [validation_result(run, step) for run, step in validated.items()],
    }
    for name in sorted({name for run in runs for name in run.results}):
        folders = {run: run.results.get(name, {}) for run in runs}
        steps = group.choose_steps(folders)
        results[name] = [evaluation_result(run, step, folders[run][step]) for run, step in steps.items()]

    any_diverged = len(runs) < len(group.runs)
    benchmarks = [
        _make_benchmark(name, group, found, primary)
        for name, found in results.items()
        if found or (name == TRAINING_LOG and any_diverged)
    ]
    titles = [each.title for each in benchmarks]
    benchmarks = [
        replace(each, title=f"{each.title} ({printable(each.name)})")
        if titles.count(each.title) > 1
        else each
        for each in benchmarks
    ]
    return sorted(benchmarks, key=_section_order)


def _section_order(benchmark: Benchmark) -> int:
    """Put the logged losses first, then the built-in evaluators that have measures, and then the rest."""
    if benchmark.evaluator is None:
        return -1
    names = [command.removeprefix("eval ") for command in EVALUATORS]
    return (
        names.index(benchmark.evaluator)
        if benchmark.differences and benchmark.evaluator in names
        else len(names)
    )


def _make_benchmark(
    name: str, group: Group, results: Sequence[RunResult], primary: Primary | None
) -> Benchmark:
    has_bytes = all(sample.bytes for result in results for sample in result.samples.values())
    if has_bytes and tokenizers_differ(results):
        results = [result.in_bits_per_byte() for result in results]
    by_arm = group.split_by_arm([*results, *(diverged_result(run) for run in group.runs if run.divergence)])

    found = [measure for result in results for measure in result.samples]
    keys = {measure.key for measure in found}
    found += [measure for result in results for measure in result.absurd if measure.key not in keys]
    measures = sorted(
        dict.fromkeys([TRAINING] if name == TRAINING_LOG else found),
        key=lambda each: (each.role != "headline", each.position or 0, not each.key.startswith("mean")),
    )
    others: list[tuple[str | None, list[RunResult]]] = [(arm.name, by_arm[arm]) for arm in group.arms[1:]]

    def is_primary(measure: Measure, arm: str | None) -> bool:
        return arm is not None and primary in (Primary(name, measure.key), Primary(name, measure.key, arm))

    rows = [
        measure_difference(measure, arm, by_arm[group.baseline], own, is_primary(measure, arm))
        for measure in measures
        for arm, own in others or [(None, [])]
    ]
    if evaluations := [result.evaluation for result in results if result.evaluation]:
        return Benchmark(name, evaluations[0].evaluator, _make_title(evaluations), by_arm, rows)
    return Benchmark(name, None, LOG_TITLES[name], by_arm, rows)


def _make_title(evaluations: Sequence[Evaluation]) -> str:
    """Take the evaluator's title, and add whatever sets these results apart from the plain protocol."""
    first = evaluations[0]
    title = read_title(first)
    if any(each.protocol.get("num_fewshot") for each in evaluations):
        title += " (few-shot)"
    if first.intervention and all(each.intervention == first.intervention for each in evaluations):
        title += f" under {first.intervention}"
    if any(each.limit is not None for each in evaluations):
        title += " (cut short)"
    return printable(title)


def read_trend(group: Group, benchmark: Benchmark) -> Trend:
    """Read a benchmark's results at every step of training, and not only at the one that is compared."""
    by_step: dict[int, list[RunResult]] = {}
    has_bits = any(measure.scale == "bits" for measure in benchmark.measures)
    in_bits = has_bits and tokenizers_differ(benchmark.results)
    for result in _results_at_all_steps(group, benchmark):
        by_step.setdefault(result.step, []).append(result.in_bits_per_byte() if in_bits else result)
    return [group.split_by_arm(by_step[step]) for step in sorted(by_step)]


def _results_at_all_steps(group: Group, benchmark: Benchmark) -> Iterator[RunResult]:
    runs = [run for run in group.runs if not run.divergence]
    if benchmark.name == TRAINING_LOG:
        last = max((run.history.step for run in runs), default=0)
        spans = min(MAX_SPANS, max(1, last // MIN_SPAN_STEPS))
        for span in pairwise(np.linspace(0, last, spans + 1).round().astype(int).tolist()):
            yield from training_results({run: span for run in runs if run.history.step >= span[1]})
    elif benchmark.name == VALIDATION_LOG:
        yield from (validation_result(run, step) for run in runs for step in run.history.validation)
    else:
        already_read = {(result.run, result.step): result for result in benchmark.results}
        for run in runs:
            for step, folder in run.results.get(benchmark.name, {}).items():
                yield already_read.get((run, step)) or evaluation_result(run, step, folder)
