"""What a reader must know before quoting a figure."""

import math
from collections.abc import Iterable, Iterator
from itertools import combinations

from trapezia.eval.report.arms import defining_differences, unlike_contents
from trapezia.eval.report.budget import budget_so_far
from trapezia.eval.report.comparison import Benchmark, Comparison
from trapezia.eval.report.outcomes import Outcome, mixes_tokenizers
from trapezia.eval.report.pairing import DIVERGED, IDENTICAL, ONE_SEED, UNPAIRED_SEEDS, have_one_source_each
from trapezia.eval.report.wording import BEYOND_CONTEXT

MOST_NAMED = 4
REPEATED = 1.005  # epochs; fewer would be shown as 1.00


def caveats(comparison: Comparison) -> list[str]:
    # A remark that holds for several benchmarks is made once.
    titles: dict[str, list[str]] = {}
    for benchmark in comparison.benchmarks:
        for remark in dict.fromkeys(_of_benchmark(benchmark)):
            titles.setdefault(remark, []).append(benchmark.title)
    remarks = [f"{', '.join(each)}: {remark}." for remark, each in titles.items()]
    return [*_of_seeds(comparison), *_of_runs(comparison), *_of_arms(comparison), *remarks]


def _of_seeds(comparison: Comparison) -> Iterator[str]:
    rows = [row for _, row in comparison.rows if row.interval]
    if single := [row for row in rows if row.leaves_out_seeds]:
        which = "The intervals" if len(single) == len(rows) else "Intervals that are not over seeds"
        yield f"One seed. {which} leave out seed variance: they compare models, not recipes."
    if any(row.withheld == ONE_SEED and have_one_source_each(*row.sides) for row in rows):
        yield "Each arm starts from one model of its own, so no interval covers the seed of that training."
    if any(row.over == UNPAIRED_SEEDS for row in rows):
        yield "Where the arms share fewer than two seeds, intervals are Welch's, over unpaired seeds."


def _of_runs(comparison: Comparison) -> Iterator[str]:
    if names := _listed(each.name for each in comparison.group.members if each.divergence):
        yield f"Diverged: {names}. The figures leave that out, and an arm with such a run gets no verdict."
    members = [each for each in comparison.group.members if not each.divergence]
    unfinished = (
        f"{each.name} (step {each.history.step:,} of {each.last_step:,})"
        for each in members
        if not each.finished
    )
    if names := _listed(unfinished):
        yield f"Training has not finished: {names}."
    skipping = (
        f"{each.name} ({len(each.history.skipped):,})" for each in members if each.history.skipped.size
    )
    if names := _listed(skipping):
        yield f"Steps were skipped as non-finite: {names}."


def _of_arms(comparison: Comparison) -> Iterator[str]:
    arms = comparison.group.arms
    for one, other in combinations(arms, 2):
        first, second = one.members[0], other.members[0]
        labels = {(each.label("group"), each.label("arm")) for each in (first, second)}
        factors = _listed([*unlike_contents(first, second), *defining_differences(first, second)])
        if factors and first.label("arm") and len(labels) == 1:
            yield f"{one.name} and {other.name} share a label but are not pooled: they differ in {factors}."
    for name, row in {row.arm: row for _, row in comparison.rows if row.withheld == IDENTICAL}.items():
        keys = _listed(defining_differences(*(side[0].member for side in row.sides)))
        yield f"{name} and {arms[0].name} are one model: {keys} had no effect on it, and was not tested."
    epochs = {arm.name: budget_so_far(arm.members).epochs or 0 for arm in arms}
    if names := _listed(f"{name} ({count:.2f} epochs)" for name, count in epochs.items() if count > REPEATED):
        yield f"Training data was repeated, so the training loss is of text seen before: {names}."
    beyond = [each for _, row in comparison.rows if row.beyond_context for each in row.used]
    if contexts := sorted({each.member.context for each in beyond if each.member.context}):
        tokens = " or ".join(f"{context:,}" for context in contexts)
        yield f"{BEYOND_CONTEXT} Inputs are longer than the trained context of {tokens} tokens."


def _of_benchmark(benchmark: Benchmark) -> Iterator[str]:
    outcomes = benchmark.all_outcomes
    if names := _listed(each.member.name for each in outcomes if each.absurd):
        yield f"{names} diverged, and the figures leave that out"
    if any(what.scale == "bits" for what in benchmark.measures):
        yield "the tokenizers differ, so bits per byte stand in place of perplexity"
    elif any(what.is_per_token for what in benchmark.measures) and mixes_tokenizers(outcomes):
        yield "perplexity is left out where the tokenizers may differ; `eval corpus` gives bits per byte"
    if not benchmark.differences and any(map(_probes_beyond_context, outcomes)):
        yield "inputs are longer than the trained context"
    for step in sorted({each.step for each in outcomes if not each.is_final}):
        yield f"measured at step {step:,}, before the end of training"
    if any(each.evaluation and each.evaluation.limit for each in outcomes):
        yield "run with --limit, so not the full protocol"
    baseline, *others = benchmark.outcomes
    arms = {arm.name: arm for arm in others}
    for row in benchmark.differences:
        if row.obstacle:
            yield f"{row.arm} and {baseline.name} are not paired, because {row.obstacle}"
        elif row.withheld == DIVERGED:
            continue
        elif row.interval and row.arm:
            accounted = [each.member for each in row.used]
            members = [*baseline.members, *arms[row.arm].members]
            if names := _listed(each.name for each in members if each not in accounted):
                yield f"{names} left out, for want of a matching result in both arms"
        elif row.arm:
            lacking = baseline.name if row.baseline_mean is None else row.arm
            yield f"{lacking} lacks results that another arm has"


def _probes_beyond_context(outcome: Outcome) -> bool:
    protocol = outcome.evaluation.protocol if outcome.evaluation else {}
    lengths, context = protocol.get("lengths"), outcome.member.context or math.inf
    lengths = lengths if isinstance(lengths, list) else [protocol.get("length")]
    return any(isinstance(length, int) and length > context for length in lengths)


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
