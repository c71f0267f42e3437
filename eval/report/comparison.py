"""Every difference between the arms of every group, corrected for their number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trapezia.eval.books import PG19_NAME
from trapezia.eval.report.arms import Arm, Group, group_members
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.members import Member, printable
from trapezia.eval.report.outcomes import (
    LATE_SHARE,
    TRAINING,
    Outcome,
    choose_steps,
    diverged,
    evaluated,
    mixes_tokenizers,
    trained,
    validated,
)
from trapezia.eval.report.pairing import Difference, difference
from trapezia.eval.results import Evaluation
from trapezia.eval.statistics import holm

# No evaluation can have these names, since its name is a folder's.
TRAINING_LOG, VALIDATION_LOG = "metrics/loss", "metrics/validation_loss"
EVALUATOR_ORDER = ("train", "pg19", "corpus", "longbench", "tasks", "choice")
TITLES = {
    TRAINING_LOG: "Training",
    VALIDATION_LOG: "Validation",
    "longbench": "LongBench-E",
    "tasks": "Standard tasks",
    "choice": "Multiple choice",
    "custom": "Corpus",
    "media": "Text with media",
    "validation": "Validation split",
    "codeparrot": "CodeParrot",
    "fineweb-edu": "FineWeb-Edu",
    "math-hard": "MATH-Hard",
    "slimpajama": "SlimPajama",
    "triviaqa": "TriviaQA",
}


@dataclass(frozen=True)
class Benchmark:
    """One evaluation across the arms of a group."""

    name: str
    evaluator: str
    title: str
    outcomes: Mapping[Arm, Sequence[Outcome]]
    differences: Sequence[Difference]  # none for an evaluator that only brings its own tables

    @property
    def all_outcomes(self) -> list[Outcome]:
        """Of the runs that did not diverge."""
        return [
            each for outcomes in self.outcomes.values() for each in outcomes if not each.member.divergence
        ]

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys(row.measure for row in self.differences))


Row = tuple[Benchmark, Difference]


@dataclass(frozen=True)
class Comparison:
    group: Group
    benchmarks: Sequence[Benchmark]

    @property
    def rows(self) -> list[Row]:
        return [(benchmark, row) for benchmark in self.benchmarks for row in benchmark.differences]

    @property
    def headline(self) -> list[Row]:
        """The headline measures, or every measure if there are none."""
        return [(each, row) for each, row in self.rows if row.measure.role == "headline"] or self.rows


def compare(members: Sequence[Member]) -> list[Comparison]:
    return _corrected([Comparison(group, _benchmarks(group)) for group in group_members(members)])


def corrected(rows: Sequence[Difference]) -> list[Difference]:
    """The rows, in their order, with Holm's p-values within each family."""
    adjusted = {
        family: iter(holm([row.tested_p for row in rows if row.family == family]))
        for family in {row.family for row in rows}
    }
    return [replace(row, adjusted_p=next(adjusted[row.family])) for row in rows]


def by_arm(group: Group, outcomes: Sequence[Outcome]) -> dict[Arm, list[Outcome]]:
    return {arm: [outcome for outcome in outcomes if outcome.member in arm.members] for arm in group.arms}


def is_e_split(evaluation: Evaluation) -> bool:
    """False if a task was read from TASK.jsonl, which in LongBench holds other examples than TASK_e.jsonl."""
    return all("_e." in name.lower() for name in evaluation.data.get("files", {}).values())


def _benchmarks(group: Group) -> list[Benchmark]:
    members = [member for member in group.members if not member.divergence]
    last = choose_steps(group, {member: range(1, member.history.step + 1) for member in members})
    checked = choose_steps(group, {member: member.history.validation for member in members})
    outcomes = {
        TRAINING_LOG: trained({member: (step * (1 - LATE_SHARE), step) for member, step in last.items()}),
        VALIDATION_LOG: [validated(member, step) for member, step in checked.items()],
    }
    for name in sorted({name for member in members for name in member.results}):
        folders = {member: member.results.get(name, {}) for member in members}
        steps = choose_steps(group, folders)
        outcomes[name] = [evaluated(member, step, folders[member][step]) for member, step in steps.items()]

    any_diverged = len(members) < len(group.members)
    found = [
        _benchmark(name, group, each)
        for name, each in outcomes.items()
        if each or (name == TRAINING_LOG and any_diverged)
    ]
    titles, order = [each.title for each in found], {name: i for i, name in enumerate(EVALUATOR_ORDER)}
    found = [
        each
        if titles.count(each.title) == 1
        else replace(each, title=f"{each.title} ({printable(each.name)})")
        for each in found
    ]
    return sorted(found, key=lambda benchmark: order.get(benchmark.evaluator, len(order)))


def _benchmark(name: str, group: Group, outcomes: Sequence[Outcome]) -> Benchmark:
    has_bytes = all(sample.bytes for outcome in outcomes for sample in outcome.samples.values())
    if has_bytes and mixes_tokenizers(outcomes):
        outcomes = [outcome.in_bits() for outcome in outcomes]
    of_arm = by_arm(group, [*outcomes, *(diverged(member) for member in group.members if member.divergence)])
    baseline, *others = group.arms
    found = [what for outcome in outcomes for what in outcome.samples]
    keys = {what.key for what in found}
    found += [what for outcome in outcomes for what in outcome.absurd if what.key not in keys]
    measures = sorted(
        dict.fromkeys([TRAINING] if name == TRAINING_LOG else found),
        key=lambda what: (what.role != "headline", what.position or 0, not what.key.startswith("mean")),
    )
    contrasts: list[tuple[str | None, list[Outcome]]] = [(arm.name, of_arm[arm]) for arm in others]
    rows = [
        difference(what, arm, of_arm[baseline], results)
        for what in measures
        for arm, results in contrasts or [(None, [])]
    ]
    if evaluations := [outcome.evaluation for outcome in outcomes if outcome.evaluation]:
        return Benchmark(name, evaluations[0].evaluator, printable(_title(evaluations)), of_arm, rows)
    return Benchmark(name, "train", TITLES[name], of_arm, rows)


def _title(evaluations: Sequence[Evaluation]) -> str:
    first = evaluations[0]
    title = TITLES.get(first.evaluator, first.evaluator.capitalize())
    if first.evaluator == "pg19":
        # The protocol runs on any long documents, and only PG-19 should go by that name.
        title = "PG-19" if PG19_NAME.search(str(first.data.get("source"))) else "Long documents"
        title += " probe" if first.protocol.get("name") == "probe" else ""
    elif first.evaluator == "corpus":
        corpus = str(first.protocol.get("corpus") or "custom")
        title = TITLES.get(corpus, corpus)
    elif first.evaluator == "longbench" and not is_e_split(first):
        title = "LongBench"
    if any(each.protocol.get("num_fewshot") for each in evaluations):
        title += " (few-shot)"
    if first.intervention and all(each.intervention == first.intervention for each in evaluations):
        title += f" under {first.intervention}"
    if any(each.limit is not None for each in evaluations):
        title += " (cut short)"
    return title


def _corrected(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Whatever the summary shows, in any group, is one family."""
    rows = []
    for comparison in comparisons:
        shown = {id(row) for _, row in comparison.headline}
        rows += [
            replace(row, family="headline" if id(row) in shown else f"{benchmark.name} {row.measure.role}")
            for benchmark, row in comparison.rows
        ]
    remaining = iter(corrected(rows))

    def correct(benchmark: Benchmark) -> Benchmark:
        return replace(benchmark, differences=[next(remaining) for _ in benchmark.differences])

    return [replace(each, benchmarks=list(map(correct, each.benchmarks))) for each in comparisons]
