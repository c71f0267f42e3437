"""The report on readouts: the first arm against every other, and every arm against itself under controls."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from trapezia.data.media.stream_tasks import TASKS, StreamTask
from trapezia.errors import UserError
from trapezia.eval.aperture.accuracy import APERTURE, CONTROLS, SHUFFLED
from trapezia.eval.measures import Measure
from trapezia.eval.published import read_published
from trapezia.eval.report.arms import ABSENT
from trapezia.eval.report.render import Block, Caveats, Differences, Document, Gallery, Image, Report, Section
from trapezia.eval.report.runs import Budget, RunRecord, RunResult, read_runs
from trapezia.eval.report.sections import (
    budget_table,
    describe_settings,
    differences_table,
    divergence_table,
    format_cells,
    list_caveats,
)
from trapezia.eval.report.tuning import RunsByArm, selections_to_json, sweep_blocks, sweep_table
from trapezia.eval.report.verdicts import (
    Benchmark,
    Comparison,
    Difference,
    apply_holm,
    compare_arms,
    measure_difference,
    mismatch_reason,
)
from trapezia.eval.statistics import VERDICT_LEVEL
from trapezia.tables import Table

COLUMNS = (
    *("evaluation", "condition", "arm", "against", "value", "against_value", "change", "low", "high"),
    *("over", "units", "p_value", "p_holm", "family", "verdict", "unequal"),
)
METHOD = (
    "A model's answer is the likeliest of the bins, and every model meets the same streams. Under shuffled, "
    "each question follows another stream. Under permuted-widths, the tokens of a stream keep their content "
    "and centres, and trade the shapes of their supports.",
    "With two or more seeds, an interval is a paired t interval over them: it covers the variance of "
    "training, and holds the streams and the clips fixed. Intervals are 95% each. The p-values are corrected "
    "by Holm's method: the contrasts of the first condition and of shuffled are one family, and the rest are "
    f"another. A verdict of better or worse needs a corrected p below {VERDICT_LEVEL}, and between arms it "
    "needs two or more seeds.",
)


@dataclass(frozen=True)
class Contrast:
    """On a test, the first arm minus `arm`. On a control, `arm` without the control minus `arm` with it."""

    condition: str
    arm: str
    difference: Difference


@dataclass(frozen=True)
class Findings:
    """What one group of runs shows on one evaluation."""

    name: str
    task: StreamTask
    split: str
    conditions: Sequence[str]  # the one that was trained on comes first
    by_seed: Mapping[str, Mapping[str, Mapping[str, float]]]  # arm -> condition -> seed -> percent correct
    readouts: Mapping[str, str]  # of each arm, also of one whose every run diverged
    contrasts: Sequence[Contrast]
    budgets: Mapping[str, Budget]
    settings: str  # a sentence on those in which the arms differ
    caveats: Sequence[str]
    runs: RunsByArm

    @property
    def accuracy(self) -> dict[str, dict[str, float]]:
        """The mean over seeds, by arm and condition."""
        return {
            arm: {condition: mean(seeds.values()) for condition, seeds in own.items()}
            for arm, own in self.by_seed.items()
        }


def report_aperture(runs: Sequence[str | Path], evaluations: Collection[str] | None = None) -> Report:
    """Report each readout's accuracy, from the stored results of `trapezia eval aperture`.

    Args:
        runs: Run folders. The first one's arm is set against every other.
        evaluations: The names of the only results to read. By default all are read.
    """
    records = read_runs(runs, evaluations)
    found = _collect_findings(records)
    rows = [_contrast_to_json(each, contrast) for each in found for contrast in each.contrasts]
    return Report(
        kind="aperture",
        findings={
            "evaluations": {each.name: _findings_to_json(each) for each in found},
            "contrasts": rows,
            "diverged": {run.name: run.divergence for run in records if run.divergence},
        },
        columns=COLUMNS,
        rows=rows,
        screen=list(_screen_blocks(found, records)),
        draw=partial(_draw_page, found, records),
    )


# The contrasts


def _collect_findings(runs: Sequence[RunRecord]) -> list[Findings]:
    found = [
        _contrast_arms(comparison, benchmark)
        for comparison in compare_arms(runs)
        for benchmark in comparison.benchmarks
        if benchmark.evaluator == APERTURE.name
    ]
    if not found and not any(run.divergence for run in runs):
        raise UserError(f"{runs[0].path} has no result of `trapezia eval aperture`, nor has any other run.")
    # As in `compare`, a family of tests spans all groups.
    rows = iter(apply_holm([contrast.difference for each in found for contrast in each.contrasts]))
    return [
        replace(each, contrasts=[replace(contrast, difference=next(rows)) for contrast in each.contrasts])
        for each in found
    ]


def _contrast_arms(comparison: Comparison, benchmark: Benchmark) -> Findings:
    example, *rest = benchmark.results
    for result in rest:
        if reason := mismatch_reason(example, result, next(iter(example.samples))):
            problem = f"{example.run.path} and {result.run.path} cannot be paired, because {reason}."
            raise UserError(problem, "Evaluate them alike, or report them apart.")
    assert example.evaluation is not None
    protocol = example.evaluation.protocol
    measures = dict(zip(protocol["conditions"], example.samples, strict=True))
    trained = protocol["conditions"][0]

    arms = {arm.name: results for arm, results in benchmark.by_arm.items() if results}
    (first, first_results), *others = arms.items()
    # A run that diverged has a result with no evaluation in it.
    scored = {arm: own for arm, results in arms.items() if (own := [r for r in results if r.evaluation])}
    contrasts = []
    for name, measure in measures.items():
        if name in CONTROLS:
            rows = {arm: _against_itself(arm, own, measures[trained], measure) for arm, own in scored.items()}
        else:
            rows = {arm: measure_difference(measure, first, own, first_results) for arm, own in others}
        family = "headline" if name in (trained, SHUFFLED) else "detail"
        contrasts += [Contrast(name, arm, replace(row, family=family)) for arm, row in rows.items()]

    # The caveats also cover the controls, which need no second arm and whose intervals can lack seeds too.
    tested = [*benchmark.differences, *(replace(each.difference, arm=None) for each in contrasts)]
    this_part = replace(comparison, benchmarks=[replace(benchmark, differences=tested)])
    return Findings(
        name=" ".join(filter(None, (comparison.group.name, benchmark.name))),
        task=TASKS[protocol["task"]],
        split=protocol["split"],
        conditions=list(measures),
        by_seed={
            arm: {name: _percent_by_seed(own, measure) for name, measure in measures.items()}
            for arm, own in scored.items()
        },
        readouts={arm: own[0].run.label("model.readout") for arm, own in arms.items()},
        contrasts=contrasts,
        budgets=comparison.group.budgets,
        settings=describe_settings(this_part) if others else "",
        caveats=list_caveats(this_part),
        runs=comparison.group.runs_by_arm,
    )


def _against_itself(arm: str, results: Sequence[RunResult], intact: Measure, control: Measure) -> Difference:
    controlled = [replace(result, samples={intact: result.samples[control]}) for result in results]
    return measure_difference(intact, arm, controlled, results)


def _percent_by_seed(results: Sequence[RunResult], measure: Measure) -> dict[str, float]:
    return {result.run.label("seed"): measure.display(result.samples[measure].mean) for result in results}


# The terminal and the page


def _screen_blocks(found: Sequence[Findings], runs: Sequence[RunRecord]) -> Iterator[Table | str]:
    for each in found:
        yield _accuracy_table(each)
        yield from (block.table for block in _contrast_tables(each, "headline"))
        yield from filter(None, (budget_table(each.budgets), each.settings, sweep_table(each.runs)))
        yield _published_table(each)
        yield from each.caveats
    if diverged := divergence_table(runs):
        yield diverged


def _draw_page(found: Sequence[Findings], runs: Sequence[RunRecord]) -> Document:
    summary, details = [], []
    for each in found:
        name = each.name if len(found) > 1 else ""
        blocks: list[Block] = [
            _accuracy_table(each),
            _draw_accuracy(each),
            *_contrast_tables(each, "headline"),
        ]
        blocks += filter(None, (budget_table(each.budgets), each.settings))
        blocks += [_published_table(each), *([Caveats(each.caveats)] if each.caveats else [])]
        summary.append(Section(name, [*blocks, *sweep_blocks(each.runs)]))
        if tables := list(_contrast_tables(each, "detail")):
            details.append(Section("Other conditions", tables, name))
    if diverged := divergence_table(runs):
        summary.append(Section("", [diverged]))
    title = " and ".join(dict.fromkeys(each.task.title for each in found)) or "Every run diverged"
    subtitle = "Which readout of a token's support lets a model say when something happened"
    return Document(title, subtitle, summary, [*details, Section("Method", METHOD)])


def _accuracy_table(findings: Findings) -> Table:
    trained = findings.conditions[0]
    rows = [
        [arm, *(f"{value:.2f}" for value in own.values()), str(len(findings.by_seed[arm][trained]))]
        for arm, own in findings.accuracy.items()
    ]
    title = f"{findings.task.title}: accuracy on the {findings.split} streams ({findings.name})"
    note = f"Percent, as the mean over the seeds. Chance is {100 / findings.task.bins:.2f}."
    return Table(title, ("arm", *findings.conditions, "seeds"), rows, note)


def _contrast_tables(findings: Findings, family: str) -> Iterator[Differences]:
    first, trained = next(iter(findings.readouts)), findings.conditions[0]
    in_family = [each for each in findings.contrasts if each.difference.family == family]
    for condition in findings.conditions:
        if rows := {each.arm: each.difference for each in in_family if each.condition == condition}:
            if condition in CONTROLS:
                title, sides = f"Each arm against itself under {condition}", (condition, trained)
            else:
                title, sides = f"{first} against each other arm, on {condition}", ("That arm", first)
            yield differences_table(("Arm", *sides), list(rows), list(rows.values()), title)


def _published_table(findings: Findings) -> Table:
    paper = read_published("aperture")
    arms = {readout: arm for arm, readout in reversed(list(findings.readouts.items()))}  # the first of each
    rows = []
    if findings.task.name == "onset":
        exact_is_first = next(iter(findings.readouts.values())) == "exact"
        gains = {
            each.arm: each.difference
            for each in findings.contrasts
            if each.condition == findings.conditions[0]
        }
        for readout, figure in paper["onset_gain_of_exact"].items():
            gain = gains.get(arms.get(readout, "")) if exact_is_first else None
            ours = "{change} {interval}".format(**format_cells(gain)) if gain else ABSENT
            rows.append([f"exact minus {readout}", ours, figure])
    else:
        for readout, figure in paper["accuracy_at_32_fps"].items():
            accuracy = findings.accuracy.get(arms.get(readout, ""), {}).get("32fps")
            rows.append([f"{readout} at 32 fps", ABSENT if accuracy is None else f"{accuracy:.1f}", figure])
    note = (
        "The paper's reader is attention, and its data are other than these, so only the directions compare."
    )
    return Table("Published figures", ("", "here", "published"), rows, note)


def _draw_accuracy(findings: Findings) -> Gallery:
    from trapezia.eval import plotting  # matplotlib is slow to import

    arms, conditions = list(findings.by_seed), findings.conditions
    offsets = (np.arange(len(arms)) - (len(arms) - 1) / 2) * 0.8 / len(arms)
    with plotting.styled_figure(height=3.6) as figure:
        axes = figure.subplots()
        axes.axhline(100 / findings.task.bins, color=plotting.MUTED, linewidth=0.8, linestyle="--")
        for index, arm in enumerate(arms):
            for place, condition in enumerate(conditions):
                values, x = list(findings.by_seed[arm][condition].values()), place + offsets[index]
                style = plotting.series_style(index)
                axes.vlines(x, min(values), max(values), color=style["color"], linewidth=1)
                axes.plot(x, mean(values), **style, markersize=5)
        axes.set_xticks(range(len(conditions)), conditions)
        axes.set(ylabel="Accuracy (%)", ylim=(0, 102))
        axes.xaxis.grid(visible=False)
        plotting.legend(figure, arms)
        image = Image("Accuracy of each arm by condition", plotting.render(figure))
    return Gallery([image], "Means, with the range over seeds. The dashed line is chance.", wide=True)


# JSON and CSV


def _findings_to_json(findings: Findings) -> dict[str, Any]:
    return {
        "task": findings.task.name,
        "split": findings.split,
        "accuracy": findings.accuracy,
        "by_seed": findings.by_seed,
        "budgets": {arm: asdict(budget) for arm, budget in findings.budgets.items()},
        "settings": findings.settings,
        "caveats": findings.caveats,
        "tuning": selections_to_json(findings.runs),
    }


def _contrast_to_json(findings: Findings, contrast: Contrast) -> dict[str, Any]:
    row = contrast.difference
    fields: dict[str, Any] = {
        "evaluation": findings.name,
        "condition": contrast.condition,
        "arm": row.arm,
        "against": contrast.arm,
        "value": None if row.arm_mean is None else row.measure.display(row.arm_mean),
        "against_value": None if row.baseline_mean is None else row.measure.display(row.baseline_mean),
        "p_holm": row.adjusted_p,
        "family": row.family,
        "verdict": row.verdict,
        "unequal": ", ".join(row.unequal) or None,
    }
    if change := row.change:
        fields |= {"change": change.estimate, "low": change.low, "high": change.high}
        fields |= {"over": row.over, "units": change.units, "p_value": change.p_value}
    return {column: fields.get(column) for column in COLUMNS}
