"""A benchmark over the course of training."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from trapezia.eval.report.arms import Arm, Group
from trapezia.eval.report.comparison import TRAINING_LOG, VALIDATION_LOG, Benchmark, by_arm
from trapezia.eval.report.outcomes import Outcome, evaluated, trained, validated

MOST_SPANS = 50
LEAST_SPAN = 8  # steps; fewer batches give a band too ragged to read

Trend = list[dict[Arm, list[Outcome]]]  # an entry a step, in order


def trend(group: Group, benchmark: Benchmark) -> Trend:
    by_step: dict[int, list[Outcome]] = {}
    in_bits = any(what.scale == "bits" for what in benchmark.measures)
    for outcome in _outcomes(group, benchmark):
        by_step.setdefault(outcome.step, []).append(outcome.in_bits() if in_bits else outcome)
    return [by_arm(group, by_step[step]) for step in sorted(by_step)]


def _outcomes(group: Group, benchmark: Benchmark) -> Iterator[Outcome]:
    members = [member for member in group.members if not member.divergence]
    if benchmark.name == TRAINING_LOG:
        last = max((member.history.step for member in members), default=0)
        edges = np.linspace(0, last, min(MOST_SPANS, max(1, last // LEAST_SPAN)) + 1).round().astype(int)
        for span in pairwise(edges.tolist()):
            yield from trained({member: span for member in members if member.history.step >= span[1]})
    elif benchmark.name == VALIDATION_LOG:
        yield from (validated(member, step) for member in members for step in member.history.validation)
    else:
        read = {(each.member, each.step): each for each in benchmark.all_outcomes}
        for member in members:
            for step, folder in member.results.get(benchmark.name, {}).items():
                yield read.get((member, step)) or evaluated(member, step, folder)
