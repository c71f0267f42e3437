"""The report of the readouts: accuracy by condition, the contrasts, and the published figures."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from trapezia.eval import plotting
from trapezia.eval.aperture.contrasts import Contrast, Findings
from trapezia.eval.aperture.controls import CONTROLS
from trapezia.eval.aperture.published import published_table
from trapezia.eval.report.data import FORMAT, csv_text
from trapezia.eval.report.document import Block, Caveats, Differences, Document, Gallery, Picture, Section
from trapezia.eval.report.members import Member
from trapezia.eval.report.outline import bars
from trapezia.eval.report.output import write_formats
from trapezia.eval.report.wording import budget_table, cells, divergence_table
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


def write(found: Sequence[Findings], members: Sequence[Member], paths: Sequence[Path]) -> None:
    data = as_data(found, members)
    write_formats(paths, partial(_outline, found, members), csv_text(COLUMNS, data["contrasts"]), data)


def as_data(found: Sequence[Findings], members: Sequence[Member]) -> dict[str, Any]:
    evaluations = {
        each.name: {
            "task": each.task.name,
            "split": each.split,
            "accuracy": _means(each),
            "by_seed": each.accuracy,
            "budgets": {arm: asdict(budget) for arm, budget in each.budgets.items()},
            "settings": each.settings,
            "caveats": each.caveats,
        }
        for each in found
    }
    rows = [_row(each, contrast) for each in found for contrast in each.contrasts]
    diverged = {each.name: each.divergence for each in members if each.divergence}
    stored_as = {"format": FORMAT.name, "version": FORMAT.version}
    return stored_as | {"evaluations": evaluations, "contrasts": rows, "diverged": diverged}


def screen(found: Sequence[Findings], members: Sequence[Member]) -> Iterator[Table | str]:
    for each in found:
        yield _accuracy_table(each)
        yield from (block.table for block in _contrast_tables(each, "headline"))
        yield from filter(None, (budget_table(each.budgets), each.settings))
        yield published_table(each)
        yield from each.caveats
    if diverged := divergence_table(members):
        yield diverged


def _outline(found: Sequence[Findings], members: Sequence[Member]) -> Document:
    summary, details = [], []
    for each in found:
        name = each.name if len(found) > 1 else ""
        blocks: list[Block] = [_accuracy_table(each), _figure(each), *_contrast_tables(each, "headline")]
        blocks += filter(None, (budget_table(each.budgets), each.settings))
        blocks += [published_table(each), *([Caveats(each.caveats)] if each.caveats else [])]
        summary.append(Section(name, blocks))
        if tables := list(_contrast_tables(each, "detail")):
            details.append(Section("Other conditions", tables, name))
    if diverged := divergence_table(members):
        summary.append(Section("", [diverged]))
    title = " and ".join(dict.fromkeys(each.task.title for each in found)) or "Every run diverged"
    subtitle = "Which readout of a token's support lets a model say when something happened"
    return Document(title, subtitle, summary, [*details, Section("Method", METHOD)])


def _means(findings: Findings) -> dict[str, dict[str, float]]:
    return {
        arm: {condition: mean(by_seed.values()) for condition, by_seed in own.items()}
        for arm, own in findings.accuracy.items()
    }


def _row(findings: Findings, contrast: Contrast) -> dict[str, Any]:
    row, change = contrast.difference, contrast.difference.change
    figures = (
        (change.estimate, change.low, change.high, row.over, change.units, change.p_value) if change else ()
    )
    values = (
        *(findings.name, contrast.condition, row.arm, contrast.arm),
        *(
            None if value is None else row.measure.display(value)
            for value in (row.arm_mean, row.baseline_mean)
        ),
        *(figures or [None] * 6),
        *(row.adjusted_p, row.family, row.verdict, ", ".join(row.unequal) or None),
    )
    return dict(zip(COLUMNS, values, strict=True))


def _accuracy_table(findings: Findings) -> Table:
    rows = [
        [arm, *(f"{value:.2f}" for value in own.values()), str(len(findings.accuracy[arm][next(iter(own))]))]
        for arm, own in _means(findings).items()
    ]
    title = f"{findings.task.title}: accuracy on the {findings.split} streams ({findings.name})"
    note = f"Percent, as the mean over the seeds. Chance is {100 / findings.task.bins:.2f}."
    return Table(title, ("arm", *findings.conditions, "seeds"), rows, note)


def _contrast_tables(findings: Findings, family: str) -> Iterator[Differences]:
    first, trained = next(iter(findings.readouts)), findings.conditions[0]
    for condition in findings.conditions:
        if own := [
            each
            for each in findings.contrasts
            if (each.condition, each.difference.family) == (condition, family)
        ]:
            if condition in CONTROLS:
                title, sides = f"Each arm against itself under {condition}", (condition, trained)
            else:
                title, sides = f"{first} against each other arm, on {condition}", ("That arm", first)
            columns = "Arm", *sides, "Change", "95% interval", "Over", "Holm p", "Verdict"
            rows = [[each.arm, *cells(each.difference).values()] for each in own]
            yield Differences(Table(title, columns, rows), bars([each.difference for each in own]))


def _figure(findings: Findings) -> Gallery:
    arms, conditions = list(findings.accuracy), findings.conditions
    offsets = (np.arange(len(arms)) - (len(arms) - 1) / 2) * 0.8 / len(arms)
    with plotting.styled_figure(height=3.6) as figure:
        axes = figure.subplots()
        axes.axhline(100 / findings.task.bins, color=plotting.MUTED, linewidth=0.8, linestyle="--")
        for index, arm in enumerate(arms):
            for place, condition in enumerate(conditions):
                values, x = list(findings.accuracy[arm][condition].values()), place + offsets[index]
                style = plotting.series_style(index)
                axes.vlines(x, min(values), max(values), color=style["color"], linewidth=1)
                axes.plot(x, mean(values), **style, markersize=5)
        axes.set_xticks(range(len(conditions)), conditions)
        axes.set(ylabel="Accuracy (%)", ylim=(0, 102))
        axes.xaxis.grid(visible=False)
        plotting.legend(figure, arms)
        picture = Picture("Accuracy of each arm by condition", plotting.render(figure))
    return Gallery([picture], "Means, with the range over seeds. The dashed line is chance.", wide=True)
