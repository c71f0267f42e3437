"""The first arm against every other, and every arm against itself under the controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trapezia.data.media.synthetic.tasks import TASKS, StreamTask
from trapezia.errors import UserError
from trapezia.eval.aperture.controls import CONTROLS, SHUFFLED
from trapezia.eval.report.budget import Budget
from trapezia.eval.report.caveats import caveats
from trapezia.eval.report.comparison import Benchmark, Comparison, compare, corrected
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.members import Member
from trapezia.eval.report.outcomes import Outcome
from trapezia.eval.report.pairing import Difference, difference, obstacle
from trapezia.eval.report.settings import settings_sentence
from trapezia.eval.report.wording import arm_budgets


@dataclass(frozen=True)
class Contrast:
    """On a test, the first arm minus `arm`. On a control, `arm` without it minus `arm` with it."""

    condition: str
    arm: str
    difference: Difference


@dataclass(frozen=True)
class Findings:
    """One group of runs on one evaluation."""

    name: str
    task: StreamTask
    split: str
    conditions: Sequence[str]
    accuracy: Mapping[str, Mapping[str, Mapping[str, float]]]  # arm -> condition -> seed -> percent
    readouts: Mapping[str, str]  # of each arm, also of one whose every run diverged
    contrasts: Sequence[Contrast]
    budgets: Mapping[str, Budget]
    settings: str  # those in which the arms differ, as a sentence
    caveats: Sequence[str]


def findings_of(members: Sequence[Member]) -> list[Findings]:
    found = [
        _findings(comparison, benchmark)
        for comparison in compare(members)
        for benchmark in comparison.benchmarks
        if benchmark.evaluator == "aperture"
    ]
    if not found and not any(member.divergence for member in members):
        raise UserError(
            f"{members[0].path} has no result of `trapezia eval aperture`, nor has any other run."
        )
    # As in `compare`, a family spans all groups.
    rows = iter(corrected([contrast.difference for each in found for contrast in each.contrasts]))
    return [
        replace(each, contrasts=[replace(contrast, difference=next(rows)) for contrast in each.contrasts])
        for each in found
    ]


def _findings(comparison: Comparison, benchmark: Benchmark) -> Findings:
    listed = {arm.name: outcomes for arm, outcomes in benchmark.outcomes.items() if outcomes}
    (first, firsts), *others = listed.items()
    sound = {arm: [each for each in own if each.evaluation] for arm, own in listed.items()}
    arms = {arm: own for arm, own in sound.items() if own}
    example, *rest = benchmark.all_outcomes
    for outcome in rest:
        if reason := obstacle(example, outcome, next(iter(example.samples))):
            raise UserError(
                f"{example.member.path} and {outcome.member.path} cannot be paired, because {reason}. "
                "Evaluate them alike, or report them apart."
            )
    assert example.evaluation is not None
    protocol = example.evaluation.protocol
    measures = dict(zip(protocol["conditions"], example.samples, strict=True))
    trained = protocol["conditions"][0]
    contrasts = []
    for name, what in measures.items():
        if name in CONTROLS:
            rows = {arm: _against_itself(arm, own, measures[trained], what) for arm, own in arms.items()}
        else:
            rows = {arm: difference(what, first, theirs, firsts) for arm, theirs in others}
        family = "headline" if name in (trained, SHUFFLED) else "detail"
        contrasts += [Contrast(name, arm, replace(row, family=family)) for arm, row in rows.items()]
    # The controls need no second arm, and their intervals can lack seeds too.
    tested = [*benchmark.differences, *(replace(each.difference, arm=None) for each in contrasts)]
    own_part = replace(comparison, benchmarks=[replace(benchmark, differences=tested)])
    return Findings(
        name=" ".join(filter(None, (comparison.group.name, benchmark.name))),
        task=TASKS[protocol["task"]],
        split=protocol["split"],
        conditions=list(measures),
        accuracy={arm: {name: _by_seed(own, m) for name, m in measures.items()} for arm, own in arms.items()},
        readouts={arm: own[0].member.label("model.readout") for arm, own in listed.items()},
        contrasts=contrasts,
        budgets=arm_budgets(comparison),
        settings=settings_sentence(own_part) if others else "",
        caveats=caveats(own_part),
    )


def _against_itself(arm: str, outcomes: Sequence[Outcome], intact: Measure, control: Measure) -> Difference:
    spoiled = [replace(each, samples={intact: each.samples[control]}) for each in outcomes]
    return difference(intact, arm, spoiled, outcomes)


def _by_seed(outcomes: Sequence[Outcome], what: Measure) -> dict[str, float]:
    return {each.member.label("seed"): what.display(each.samples[what].mean) for each in outcomes}
