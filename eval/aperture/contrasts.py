"""The first arm against every other, and every arm against itself under the controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trapezia.data.media.synthetic.tasks import TASKS, StreamTask
from trapezia.errors import UserError
from trapezia.eval.aperture.controls import CONTROLS, SHUFFLED
from trapezia.eval.report.caveats import caveats
from trapezia.eval.report.comparison import Benchmark, Comparison, compare
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.members import Member
from trapezia.eval.report.outcomes import Outcome
from trapezia.eval.report.pairing import Difference, difference, obstacle
from trapezia.eval.statistics import holm


@dataclass(frozen=True)
class Contrast:
    """On a test, the first arm minus `arm`. On a control, `arm` without it minus `arm` with it."""

    condition: str
    arm: str
    family: str  # within which Holm's correction is made
    difference: Difference


@dataclass(frozen=True)
class Findings:
    """One group of runs on one evaluation."""

    name: str
    task: StreamTask
    split: str
    conditions: Sequence[str]
    accuracy: Mapping[str, Mapping[str, Mapping[str, float]]]  # arm -> condition -> seed -> percent
    readouts: Mapping[str, str]  # of each arm
    contrasts: Sequence[Contrast]
    caveats: Sequence[str]


def findings_of(members: Sequence[Member]) -> list[Findings]:
    found = [
        _findings(comparison, benchmark)
        for comparison in compare(members)
        for benchmark in comparison.benchmarks
        if benchmark.evaluator == "aperture"
    ]
    if not found:
        raise UserError(
            f"{members[0].path} has no result of `trapezia eval aperture`, nor has any other run."
        )
    # As in `compare`, a family spans all groups.
    contrasts = [contrast for each in found for contrast in each.contrasts]
    adjusted = {
        family: iter(holm([_p_value(each) for each in contrasts if each.family == family]))
        for family in {each.family for each in contrasts}
    }

    def corrected(each: Contrast) -> Contrast:
        return replace(each, difference=replace(each.difference, adjusted_p=next(adjusted[each.family])))

    return [replace(each, contrasts=list(map(corrected, each.contrasts))) for each in found]


def _p_value(contrast: Contrast) -> float | None:
    interval = contrast.difference.interval
    return interval.p_value if interval else None


def _findings(comparison: Comparison, benchmark: Benchmark) -> Findings:
    arms = {arm.name: outcomes for arm, outcomes in benchmark.outcomes.items() if outcomes}
    (first, firsts), *others = arms.items()
    for outcome in benchmark.all_outcomes:
        if reason := obstacle(firsts[0], outcome, next(iter(firsts[0].samples))):
            raise UserError(
                f"{firsts[0].member.path} and {outcome.member.path} cannot be paired, because {reason}. "
                "Evaluate them alike, or report them apart."
            )
    assert firsts[0].evaluation is not None
    protocol = firsts[0].evaluation.protocol
    measures = dict(zip(protocol["conditions"], firsts[0].samples, strict=True))
    trained = protocol["conditions"][0]
    contrasts = []
    for name, what in measures.items():
        if name in CONTROLS:
            rows = {arm: _against_itself(arm, own, measures[trained], what) for arm, own in arms.items()}
        else:
            rows = {arm: difference(what, first, theirs, firsts) for arm, theirs in others}
        family = "headline" if name in (trained, SHUFFLED) else "detail"
        contrasts += [Contrast(name, arm, family, row) for arm, row in rows.items()]
    # The controls need no second arm, and their intervals can lack seeds too.
    tested = [*benchmark.differences, *(replace(each.difference, arm=None) for each in contrasts)]
    return Findings(
        name=" ".join(filter(None, (comparison.group.name, benchmark.name))),
        task=TASKS[protocol["task"]],
        split=protocol["split"],
        conditions=list(measures),
        accuracy={arm: {name: _by_seed(own, m) for name, m in measures.items()} for arm, own in arms.items()},
        readouts={arm: own[0].member.label("model.readout") for arm, own in arms.items()},
        contrasts=contrasts,
        caveats=caveats(replace(comparison, benchmarks=[replace(benchmark, differences=tested)])),
    )


def _against_itself(arm: str, outcomes: Sequence[Outcome], intact: Measure, control: Measure) -> Difference:
    spoiled = [replace(each, samples={intact: each.samples[control]}) for each in outcomes]
    return difference(intact, arm, spoiled, outcomes)


def _by_seed(outcomes: Sequence[Outcome], what: Measure) -> dict[str, float]:
    return {each.member.label("seed"): what.shown(each.samples[what].mean) for each in outcomes}
