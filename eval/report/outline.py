"""The report's sections, with the answer first."""

from collections.abc import Iterator, Sequence

from trapezia import console
from trapezia.eval.report.caveats import caveats
from trapezia.eval.report.comparison import Benchmark, Comparison, Row
from trapezia.eval.report.document import Answer, Bar, Block, Caveats, Differences, Document, Fold, Section
from trapezia.eval.report.exhibits import exhibits
from trapezia.eval.report.figures import galleries
from trapezia.eval.report.members import Member, printable
from trapezia.eval.report.pairing import Difference
from trapezia.eval.report.published import published_table
from trapezia.eval.report.settings import differing_settings, settings_sentence
from trapezia.eval.report.wording import (
    NOTHING,
    answer,
    arm_budgets,
    budget_table,
    by_contrast,
    cells,
    compact,
    counted,
    divergence_table,
    full_label,
    label,
)
from trapezia.eval.statistics import VERDICT_LEVEL
from trapezia.tables import Table

KEY = (
    "Changes are in percent of perplexity (lower is better) or points of score (higher is better). "
    "Verdicts follow Holm's corrected p-value, so an interval can exclude zero and still be unclear."
)
METHOD = (
    "Each arm is set against the baseline on the same items, and results from different items are never "
    "paired. Perplexities pool all targets, and are geometric means over seeds.",
    "With two or more shared seeds, an interval is a paired t interval over seeds: it covers the variance "
    "of training, with the test items held fixed. With one seed it is over books, text blocks, batches or "
    "examples, and covers only the choice of those, so it ranks no two models that were trained "
    "separately. The windows of one book count as one unit.",
    "Intervals are 95% each, with no correction. The p-values are corrected by Holm's method: the measures "
    "of the summary are one family, across all arms and groups, and each benchmark's details are another. "
    f"A verdict of better or worse needs a corrected p below {VERDICT_LEVEL}. Unclear does not mean that "
    "there is no difference; the interval says how large one could be.",
)


def outline(comparisons: Sequence[Comparison], title: str | None = None) -> Document:
    sections = []
    with console.progress("drawing", sum(len(each.benchmarks) for each in comparisons)) as progress:
        for comparison in comparisons:
            group = comparison.group.name
            for benchmark in comparison.benchmarks:
                sections.append(Section(benchmark.title, list(_benchmark(comparison, benchmark)), group))
                progress.advance()
            sections.append(Section("Runs and settings", list(_runs(comparison)), group))
    summary = [Section(each.group.name, list(_summary(each))) for each in comparisons]
    sections.append(Section("Method", METHOD))
    return Document(
        printable(title) if title else _title(comparisons), _subtitle(comparisons), summary, sections
    )


def _title(comparisons: Sequence[Comparison]) -> str:
    baseline, *others = dict.fromkeys(arm.name for each in comparisons for arm in each.group.arms)
    if not others:
        return baseline
    return f"{' and '.join(others) if len(others) < 3 else counted(len(others), 'arm')} against {baseline}"


def _subtitle(comparisons: Sequence[Comparison]) -> str:
    runs = [member for each in comparisons for member in each.group.members if member.config]
    if not runs:
        return "Evaluation results"
    tokens = {compact(run.history.tokens_at(run.history.step)) for run in runs if not run.divergence}
    parts = [counted(len(runs), "run"), counted(len({run.seed for run in runs}), "seed")]
    return " · ".join(parts + ([f"{tokens.pop()} tokens a run"] if len(tokens) == 1 else []))


def _summary(comparison: Comparison) -> Iterator[Block]:
    for arm, rows in by_contrast(comparison.headline).items():
        if arm is not None:
            yield Answer(answer(comparison, arm, rows))
        yield _table(comparison, rows, [full_label(each, row) for each, row in rows], KEY)
    yield from filter(
        None, (budget_table(arm_budgets(comparison)), divergence_table(comparison.group.members))
    )
    if len(comparison.group.arms) > 1:
        yield settings_sentence(comparison)
    if found := caveats(comparison):
        yield Caveats(found)
    if published := published_table(comparison):
        yield published


def _benchmark(comparison: Comparison, benchmark: Benchmark) -> Iterator[Block]:
    def tables(breakdown: bool) -> Iterator[Block]:
        rows = [
            (benchmark, row)
            for row in benchmark.differences
            if (row.measure.role == "breakdown") == breakdown
        ]
        for each in by_contrast(rows).values():
            yield _table(comparison, each, [label(row) for _, row in each])

    yield from galleries(comparison.group, benchmark)
    yield from tables(breakdown=False)
    if breakdowns := list(tables(breakdown=True)):
        yield Fold("Each task by length", breakdowns)
    yield from exhibits(benchmark)


def _table(comparison: Comparison, rows: Sequence[Row], labels: Sequence[str], note: str = "") -> Block:
    baseline, arm = comparison.group.arms[0].name, rows[0][1].arm
    body = [[name, *cells(row).values()] for name, (_, row) in zip(labels, rows, strict=True)]
    if arm is None:
        return Table("", ("Measure", baseline), [line[:2] for line in body])
    columns = "Measure", baseline, arm, "Change", "95% interval", "Over", "Holm p", "Verdict"
    return Differences(Table("", columns, body, note), bars([row for _, row in rows]))


def bars(rows: Sequence[Difference]) -> list[Bar | None]:
    """Rows of one unit share a scale."""
    spans = [
        (change.estimate, change.low, change.high)
        if (change := row.change) and change.low is not None and change.high is not None
        else None
        for row in rows
    ]
    reach: dict[str, float] = {}
    for row, span in zip(rows, spans, strict=True):
        reach[row.measure.scale] = max([reach.get(row.measure.scale, 0), *map(abs, span or ())])
    return [
        span and Bar(*(value / (reach[row.measure.scale] or 1) for value in span))
        for row, span in zip(rows, spans, strict=True)
    ]


def _runs(comparison: Comparison) -> Iterator[Block]:
    arms = comparison.group.arms
    if settings := differing_settings(comparison):
        rows = [[key, *(" / ".join(each) or NOTHING for each in values)] for key, values in settings.items()]
        yield Table("Every setting in which the runs differ", ("Setting", *(arm.name for arm in arms)), rows)
    if runs := [
        [each.name, arm.name, *_progress(each)] for arm in arms for each in arm.members if each.config
    ]:
        yield Table("Runs", ("Run", "Arm", "Seed", "Steps", "Tokens", "Tokens/s"), runs)
        first = next(member for member in comparison.group.members if member.config)
        recipe = [[key, first.label(key) or NOTHING] for key in first.config]
        yield Fold(f"The whole configuration of {first.name}", [Table("", ("Setting", "Value"), recipe)])


def _progress(member: Member) -> list[str]:
    history = member.history
    steps = f"{history.step:,}" + ("" if member.finished else f" of {member.last_step:,}")
    steps += ", diverged" if member.divergence else ""
    speed = compact(history.tokens_per_second) if history.tokens_per_second else NOTHING
    return [str(member.seed), steps, compact(history.tokens_at(history.step)), speed]
