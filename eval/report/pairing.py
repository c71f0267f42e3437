"""The difference between an arm and the baseline on one measure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trapezia.eval.report.measures import Measure
from trapezia.eval.report.outcomes import TRAINING, Outcome
from trapezia.eval.statistics import ALPHA, Interval, mean_interval, task_mean_interval

SEEDS, UNPAIRED_SEEDS = "seeds", "unpaired seeds"


@dataclass(frozen=True)
class Difference:
    """Means and the interval are in the items' own units: nats, or scores from 0 to 1."""

    measure: Measure
    arm: str | None  # None where the baseline is the only arm
    baseline_mean: float | None
    arm_mean: float | None
    used: Sequence[Outcome]  # the results behind the means
    interval: Interval | None = None
    over: str = ""  # what the interval's units are
    obstacle: str = ""  # why two results were not paired
    adjusted_p: float | None = None

    @property
    def verdict(self) -> str:
        if self.arm is None:
            return ""
        if self.interval is None:
            return "not paired" if self.obstacle else "missing"
        if self.adjusted_p is None:
            return "no interval"
        if self.interval.low == self.interval.high == 0:
            return "equal"
        if self.adjusted_p >= ALPHA:
            return "unclear"
        return "better" if (self.interval.estimate < 0) == (self.measure.scale == "perplexity") else "worse"

    @property
    def change(self) -> Interval | None:
        """The interval as it is reported: in percent of perplexity, or in points of score."""
        return self.interval and self.measure.shown_difference(self.interval)

    @property
    def leaves_out_seeds(self) -> bool:
        return self.interval is not None and self.over not in (SEEDS, UNPAIRED_SEEDS)

    @property
    def bits_per_nat(self) -> float | None:
        return self.used[0].samples[self.measure].bits_per_nat if self.used and not self.obstacle else None


def difference(
    what: Measure, name: str | None, baseline: Sequence[Outcome], arm: Sequence[Outcome]
) -> Difference:
    baseline, arm = ([outcome for outcome in side if what in outcome.samples] for side in (baseline, arm))
    options = [(_like(each, baseline, what), _like(each, arm, what)) for each in baseline]
    if paired := [option for option in options if option[1]]:
        return _paired(what, name, *max(paired, key=lambda option: min(map(len, option))))
    baseline, arm = (
        max((_like(each, side, what) for each in side), key=len, default=[]) for side in (baseline, arm)
    )
    reason = obstacle(baseline[0], arm[0], what) if baseline and arm else ""
    return _unpaired(what, name, baseline, arm, reason)


def _unpaired(
    what: Measure, name: str | None, baseline: Sequence[Outcome], arm: Sequence[Outcome], obstacle: str = ""
) -> Difference:
    return Difference(
        what, name, _mean(baseline, what), _mean(arm, what), [*baseline, *arm], obstacle=obstacle
    )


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
