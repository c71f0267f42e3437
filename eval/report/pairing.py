"""The difference between an arm and the baseline on one measure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trapezia.eval.report.arms import defining_differences, edited_between, unlike_contents
from trapezia.eval.report.budget import Budget, mean_budget
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.members import Member
from trapezia.eval.report.outcomes import TRAINING, Outcome, counts_other_tokens
from trapezia.eval.statistics import VERDICT_LEVEL, Interval, mean_interval, task_mean_interval

SEEDS, UNPAIRED_SEEDS = "seeds", "unpaired seeds"
# Verdicts that say why the evidence cannot rank two arms.
ONE_SEED, DIVERGED, IDENTICAL = "one seed", "diverged", "identical runs"


@dataclass(frozen=True)
class Difference:
    """Means and the interval are in the items' own units: nats, bits a byte, or scores from 0 to 1."""

    measure: Measure
    arm: str | None  # None where the baseline is the only arm
    sides: tuple[Sequence[Outcome], Sequence[Outcome]]  # the baseline's results and the arm's
    baseline_mean: float | None
    arm_mean: float | None
    interval: Interval | None = None
    over: str = ""  # what the interval's units are
    obstacle: str = ""  # why two results were not paired
    withheld: str = ""  # the verdict, where no test may give one
    family: str = ""  # the tests, across all arms and groups, within which Holm's correction is made
    adjusted_p: float | None = None

    @property
    def used(self) -> list[Outcome]:
        return [*self.sides[0], *self.sides[1]]

    @property
    def tested_p(self) -> float | None:
        """The p-value, where a verdict rests on it."""
        return self.interval.p_value if self.interval and not self.withheld else None

    @property
    def verdict(self) -> str:
        if self.arm is None:
            return ""
        if self.withheld:
            return self.withheld
        if self.interval is None:
            return "not paired" if self.obstacle else "missing"
        if self.adjusted_p is None:
            return "no interval"
        if self.interval.low == self.interval.high == 0:
            return "equal"
        if self.adjusted_p >= VERDICT_LEVEL:
            return "unclear"
        return "better" if (self.interval.estimate > 0) == (self.measure.scale == "score") else "worse"

    @property
    def change(self) -> Interval | None:
        """The interval as it is reported: in percent of perplexity, in bits a byte, or in points of score."""
        return self.interval and self.measure.display_change(self.interval)

    @property
    def leaves_out_seeds(self) -> bool:
        return self.interval is not None and self.over not in (SEEDS, UNPAIRED_SEEDS)

    @property
    def budgets(self) -> tuple[Budget, Budget]:
        """The baseline's and the arm's, up to the checkpoints that were measured."""
        baseline, arm = (mean_budget([each.budget for each in side]) for side in self.sides)
        return baseline, arm

    @property
    def unequal(self) -> list[str]:
        """How the arm's budget differs from the baseline's."""
        baseline, arm = self.budgets
        return arm.against(baseline)

    @property
    def beyond_context(self) -> bool:
        """Whether some model met longer inputs than it was trained on."""
        contexts = [each.member.context for each in self.used if each.member.context]
        return bool(contexts) and (self.measure.length or 0) > min(contexts)


def difference(
    what: Measure, name: str | None, baseline: Sequence[Outcome], arm: Sequence[Outcome]
) -> Difference:
    row = _measured(
        what, name, *([each for each in side if what in each.samples] for side in (baseline, arm))
    )
    if any(each.diverged_on(what) for each in (*baseline, *arm)):
        # The seeds that are left are the lucky ones.
        return replace(row, withheld=DIVERGED)
    if row.interval is None:
        return row
    if _are_identical(row):
        return replace(row, withheld=IDENTICAL)
    is_ranked = row.interval.p_value is not None and not row.interval.low == row.interval.high == 0
    separate = len({each.weights for each in row.used}) > 1
    if is_ranked and separate and (row.leaves_out_seeds or have_one_source_each(*row.sides)):
        return replace(row, withheld=ONE_SEED)
    return row


def have_one_source_each(baseline: Sequence[Outcome], arm: Sequence[Outcome]) -> bool:
    """Whether each arm continues one model of its own. Its seeds then all share that model's luck."""
    first, second = ({each.member.config.get("init_from") for each in side} for side in (baseline, arm))
    return len(first) == len(second) == 1 and first != second and None not in first | second


def _are_identical(row: Difference) -> bool:
    """Whether the arms' settings differ, and changed nothing. They are then no test of those settings."""
    first, second = (side[0].member for side in row.sides)
    keys = defining_differences(first, second)
    if not keys or unlike_contents(first, second) or first.label("init_from") != second.label("init_from"):
        return False
    if all(key in first.ignored and key in second.ignored for key in keys):
        return True
    # What a user's mixer ignores shows only in its losses.
    return row.baseline_mean == row.arm_mean and _have_equal_losses(first, second)


def _have_equal_losses(first: Member, second: Member) -> bool:
    losses = first.history.loss, second.history.loss
    return first.finished and second.finished and losses[0].size > 1 and np.array_equal(*losses)


def _measured(
    what: Measure, name: str | None, baseline: Sequence[Outcome], arm: Sequence[Outcome]
) -> Difference:
    options = [(_like(each, baseline, what), _like(each, arm, what)) for each in baseline]
    if paired := [option for option in options if option[1]]:
        return _paired(what, name, *max(paired, key=lambda option: min(map(len, option))))
    baseline, arm = (
        max((_like(each, side, what) for each in side), key=len, default=[]) for side in (baseline, arm)
    )
    if not (baseline and arm):
        return _unpaired(what, name, baseline, arm)
    row = _unpaired(what, name, baseline, arm, obstacle(baseline[0], arm[0], what))
    if what.is_per_token and counts_other_tokens(baseline[0], arm[0]):
        return replace(row, baseline_mean=None, arm_mean=None)  # Smaller tokens are easier to predict.
    return row


def _unpaired(
    what: Measure, name: str | None, baseline: Sequence[Outcome], arm: Sequence[Outcome], obstacle: str = ""
) -> Difference:
    return Difference(what, name, (baseline, arm), _mean(baseline, what), _mean(arm, what), obstacle=obstacle)


def _paired(
    what: Measure, name: str | None, baseline: Sequence[Outcome], arm: Sequence[Outcome]
) -> Difference:
    by_seed = {outcome.member.seed: outcome for outcome in arm}
    pairs = [(each, by_seed[each.member.seed]) for each in baseline if each.member.seed in by_seed]
    if len(pairs) >= 2:
        baseline, arm = zip(*pairs, strict=True)
        over, interval = SEEDS, mean_interval(_means(arm, what) - _means(baseline, what))
    elif min(len(baseline), len(arm)) >= 2:
        # Welch's interval: the difference of two means is the mean of these two.
        over, interval = (
            UNPAIRED_SEEDS,
            task_mean_interval([2 * _means(arm, what), -2 * _means(baseline, what)]),
        )
    elif not pairs and what == TRAINING:
        return _unpaired(what, name, baseline, arm, "their seeds gave them different batches")
    elif what == TRAINING and len({each.member.data_order for each in pairs[0]}) > 1:
        return _unpaired(what, name, baseline, arm, "init_from gave them different batches")
    else:
        if pairs:
            baseline, arm = zip(*pairs, strict=True)
        changes = [a - b for a, b in zip(_item_means(arm, what), _item_means(baseline, what), strict=True)]
        over, interval = what.unit, baseline[0].samples[what].interval(changes)
    return replace(_unpaired(what, name, baseline, arm), interval=interval, over=over)


def _like(model: Outcome, outcomes: Sequence[Outcome], what: Measure) -> list[Outcome]:
    return [outcome for outcome in outcomes if not obstacle(model, outcome, what)]


def obstacle(first: Outcome, second: Outcome, what: Measure) -> str:
    """Why two results cannot be paired; empty if they can."""
    if first.identity != second.identity:
        return _mismatch(first.identity, second.identity)
    if first.samples[what].items != second.samples[what].items:
        return "they scored different items"
    if edited := edited_between(first.member, second.member):
        return f"the {edited} changed between their runs"
    both_runs = first.member.config and second.member.config
    if both_runs and not (first.is_final and second.is_final) and first.step != second.step:
        return f"they were evaluated at different steps, {first.step:,} and {second.step:,}"
    return ""


def _mismatch(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    key = next(key for key in {**first, **second} if first.get(key, ...) != second.get(key, ...))
    phrases = {
        "evaluator": "come from different evaluators",
        "tokenizer": "used different tokenizers",
        "data": "used different data",
    }
    return f"they {phrases[key]}" if key in phrases else f"they differ in {key}"


def _means(outcomes: Sequence[Outcome], what: Measure) -> np.ndarray:
    return np.array([outcome.samples[what].mean for outcome in outcomes])


def _mean(outcomes: Sequence[Outcome], what: Measure) -> float | None:
    return float(_means(outcomes, what).mean()) if outcomes else None


def _item_means(outcomes: Sequence[Outcome], what: Measure) -> list[np.ndarray]:
    """Each item's result, averaged over the runs."""
    return [
        np.mean(task, axis=0) for task in zip(*(each.samples[what].values for each in outcomes), strict=True)
    ]
