"""The report on a video model's readouts: the first against each other, and each against no compression.

Every condition is one model on the same questions, so each interval is paired, and taken over clips.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.choice.benchmarks import MVBENCH, find_benchmark, label_overall
from trapezia.eval.choice.scores import UNCOMPRESSED, Condition, measure_accuracy, split_conditions
from trapezia.eval.measures import column
from trapezia.eval.published import read_published
from trapezia.eval.report.render import Block, Differences, Document, Fold, Report, Section
from trapezia.eval.report.runs import RunResult, evaluation_result, printable, read_runs
from trapezia.eval.report.sections import differences_table, format_cells
from trapezia.eval.report.verdicts import Difference, apply_holm, measure_difference
from trapezia.eval.results import Evaluation
from trapezia.eval.statistics import VERDICT_LEVEL
from trapezia.tables import Table

# The families of tests.
READOUTS, COMPRESSION, TASKS = "readouts", "compression", "tasks"
COLUMNS = (
    *("model", "evaluation", "measure", "keep", "readout", "against", "value", "against_value", "change"),
    *("low", "high", "over", "units", "p_value", "p_holm", "family", "verdict"),
)
METHOD = (
    "Every readout of a model meets the same questions, the same frames and the same merged tokens. Only the "
    "positions of those tokens differ, and nothing is trained. Accuracy is the share of all questions that "
    "are answered rightly, which is how MVBench and Video-MME compute their headline figures.",
    "An interval is paired and taken over clips, so that the questions about one clip count as one unit. It "
    "holds the model fixed. Intervals are 95% each. The p-values are corrected by Holm's method, across all "
    "models and benchmarks, in three families: between readouts, against the uncompressed model, and by "
    f"task. A verdict of better or worse needs a corrected p below {VERDICT_LEVEL}.",
)


@dataclass(frozen=True)
class Contrast:
    """The accuracy under `condition`, less that under `against`."""

    condition: Condition
    against: Condition
    difference: Difference


@dataclass(frozen=True)
class Findings:
    """What one model shows on one evaluation. Only `eval choice` has contrasts."""

    model: str
    name: str
    evaluation: Evaluation
    contrasts: Sequence[Contrast]

    @property
    def title(self) -> str:
        return f"{self.model} on {self.name}"

    def select(self, family: str) -> list[Contrast]:
        return [each for each in self.contrasts if each.difference.family == family]


def report_readouts(folders: Sequence[str | Path], evaluations: Collection[str] | None = None) -> Report:
    """Report each readout's accuracy, from the stored results of `trapezia eval choice` on video models.

    Args:
        folders: Each is one result, or holds one model's results. Other evaluators' show their tables.
        evaluations: The names of the only results to read. By default all are read.
    """
    found = [
        _contrast_conditions(printable(name), evaluation_result(run, step, folder))
        for run in read_runs(folders, evaluations)
        for name, by_step in run.results.items()
        for step, folder in by_step.items()
    ]
    if not any("keep" in each.evaluation.protocol for each in found):
        raise UserError(
            f"{folders[0]} has no result on a pretrained video model, nor has any other folder.",
            "For runs, use `trapezia compare` or `trapezia aperture report`.",
        )
    corrected = iter(apply_holm([contrast.difference for each in found for contrast in each.contrasts]))
    found = [
        replace(
            each, contrasts=[replace(contrast, difference=next(corrected)) for contrast in each.contrasts]
        )
        for each in found
    ]
    rows = [_contrast_to_json(each, contrast) for each in found for contrast in each.contrasts]
    results: dict[str, dict[str, Any]] = {}
    for each in found:
        results.setdefault(each.model, {})[each.name] = each.evaluation.summary
    screen = [block.table if isinstance(block, Differences) else block for block in _summarise(found)]
    return Report(
        "readouts", {"results": results, "contrasts": rows}, COLUMNS, rows, screen, partial(_draw, found)
    )


def _contrast_conditions(name: str, result: RunResult) -> Findings:
    assert result.evaluation is not None
    sides = {
        condition: replace(result, samples=dict(measure_accuracy(records)))
        for condition, records in split_conditions(result.evaluation.records).items()
    }

    def contrast(condition: Condition, against: Condition, family: str) -> Iterator[Contrast]:
        overall, *tasks = sides[condition].samples
        for measure in [overall, *(tasks if family == READOUTS and len(tasks) > 1 else ())]:
            row = measure_difference(measure, condition.label, [sides[against]], [sides[condition]])
            yield Contrast(condition, against, replace(row, family=family if measure is overall else TASKS))

    contrasts: list[Contrast] = []
    compressed = [condition for condition in sides if condition != UNCOMPRESSED]
    for keep in dict.fromkeys(condition.keep for condition in compressed):
        first, *others = (condition for condition in compressed if condition.keep == keep)
        contrasts += [each for other in others for each in contrast(first, other, READOUTS)]
    for condition in compressed if UNCOMPRESSED in sides else ():
        contrasts += contrast(condition, UNCOMPRESSED, COMPRESSION)
    return Findings(result.run.name, name, result.evaluation, contrasts)


# The terminal and the page


def _summarise(found: Sequence[Findings]) -> Iterator[Table | Differences]:
    for each in found:
        yield from (
            replace(table, title=f"{each.title}. {table.title}") for table in each.evaluation.tables[:1]
        )
        yield from _tabulate_readouts(each, each.select(READOUTS))
    if published := _tabulate_published(found):
        yield published


def _draw(found: Sequence[Findings]) -> Document:
    sections = []
    for each in found:
        blocks: list[Block] = [_describe_settings(each.evaluation), *each.evaluation.tables[1:]]
        if losses := each.select(COMPRESSION):
            labels, rows = [loss.condition.label for loss in losses], [loss.difference for loss in losses]
            headings = "Visual tokens", "Uncompressed", "Compressed"
            blocks.append(differences_table(headings, labels, rows, "What compression costs"))
        if by_task := each.select(TASKS):
            blocks.append(Fold("The readouts by task", list(_tabulate_readouts(each, by_task))))
        sections.append(Section(each.title, blocks))
    return Document(
        "Readouts in pretrained video models",
        "Whether the positions of merged visual tokens change a model's answers",
        [Section("", list(_summarise(found)))],
        [*sections, Section("Method", METHOD)],
    )


def _describe_settings(evaluation: Evaluation) -> str:
    settings = {
        "model": evaluation.model.get("source"),
        "precision": evaluation.precision,
        **evaluation.protocol,
    }
    shown = {key: value for key, value in settings.items() if value and not isinstance(value, list | Mapping)}
    return printable("; ".join(f"{key}: {value}" for key, value in shown.items()) + ".")


def _tabulate_readouts(findings: Findings, contrasts: Sequence[Contrast]) -> Iterator[Differences]:
    for first in dict.fromkeys(each.condition for each in contrasts):
        own = [each for each in contrasts if each.condition == first]
        labels = [
            str(each.against.readout)
            + f" on {each.difference.measure.label}" * (each.difference.family == TASKS)
            for each in own
        ]
        title = f"{findings.title}. {first.label} against each other readout"
        headings = "Readout", "That readout", str(first.readout)
        yield differences_table(headings, labels, [each.difference for each in own], title)


def _tabulate_published(found: Sequence[Findings]) -> Table | None:
    rows = [[each.model, *row, _describe_scope(each)] for each in found for row in _set_beside_paper(each)]
    note = (
        "The paper's may be of another model, other frames, another share and another policy, so only the "
        "directions compare. That its models are Qwen2.5-Omni is inferred, and its “stored support” is taken "
        "to be exact."
    )
    return (
        Table("Published figures", ("model", "MVBench", "here", "published", "here covers"), rows, note)
        if rows
        else None
    )


def _describe_scope(findings: Findings) -> str:
    records = findings.evaluation.records
    return f"{len(records):,} questions, of {label_overall({record['task'] for record in records})}"


def _set_beside_paper(findings: Findings) -> Iterator[tuple[str, str, str]]:
    paper, split = read_published("aperture")["video_qa"], split_conditions(findings.evaluation.records)
    if not split or find_benchmark({record["task"] for record in findings.evaluation.records}) is not MVBENCH:
        return
    for condition, records in split.items():
        if figure := paper["mvbench"].get(condition.readout):
            yield condition.label, f"{100 * column(records, 'acc').mean():.2f}", figure
    for contrast in findings.select(READOUTS):
        figure = paper["mvbench_gain_of_exact"].get(contrast.against.readout)
        if figure and contrast.condition.readout == "exact":
            ours = "{change} {interval}".format(**format_cells(contrast.difference))
            yield f"exact minus {contrast.against.label}", ours, figure
    if "same_answer" in (records := split.get(UNCOMPRESSED, [{}]))[0]:
        ours = f"{100 * column(records, 'same_answer').mean():.1f}"
        yield "same answer on the reversed clip, uncompressed", ours, paper["same_answer_reversed"]


def _contrast_to_json(findings: Findings, contrast: Contrast) -> dict[str, Any]:
    row = contrast.difference
    assert row.change is not None and row.arm_mean is not None and row.baseline_mean is not None
    values = (
        *(
            findings.model,
            findings.name,
            row.measure.key,
            contrast.condition.keep,
            contrast.condition.readout,
        ),
        contrast.against.readout or UNCOMPRESSED.label,
        *(row.measure.display(row.arm_mean), row.measure.display(row.baseline_mean)),
        *(
            row.change.estimate,
            row.change.low,
            row.change.high,
            row.over,
            row.change.units,
            row.change.p_value,
        ),
        *(row.adjusted_p, row.family, row.verdict),
    )
    return dict(zip(COLUMNS, values, strict=True))
