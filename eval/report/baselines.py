"""Set every arm beside pretrained models, on the items that both scored.

Such a model was trained once, on other text, with another budget. So a difference has an interval over
documents or examples, and no verdict: it says where a recipe stands, and not that the recipe is better.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trapezia.eval.report.runs import RunRecord, evaluation_result, printable, read_runs
from trapezia.eval.report.sections import BEYOND_CONTEXT, BYTES_ADVICE, format_cells
from trapezia.eval.report.verdicts import DIVERGED, Comparison, Difference, Row, measure_difference
from trapezia.tables import Table

NOT_RANKED = "not ranked"


@dataclass(frozen=True)
class BaselineComparison:
    """The arms of one group beside one pretrained model."""

    name: str
    group: str
    model: Mapping[str, Any]  # as its results describe it
    rows: Sequence[Row]
    notes: Sequence[str]  # on what could not be compared

    def tabulate(self, role: str) -> Table:
        """Tabulate the measures that have this role. The headline's table also has the notes."""
        body = [
            [f"{benchmark.title}: {_label(row)}", str(row.arm), *_format_figures(row)]
            for benchmark, row in self.rows
            if row.measure.role == role
        ]
        columns = "Measure", "Arm", self.name, "Value", "Change", "95% interval", "Over"
        title = f"{self.group}: beside {self.name}" if self.group else f"Beside {self.name}"
        notes = [self._describe(), *self.notes] if role == "headline" else []
        return Table(title, columns, body, "\n".join(notes))

    def _describe(self) -> str:
        counts = [f"{self.model[key]:,} {key}" for key in ("parameters", "positions") if self.model.get(key)]
        facts = printable(", ".join([str(self.model.get("source", "no result")), *counts]))
        return (
            f"{self.name} ({facts}) was trained elsewhere, perhaps on this text, so nothing is ranked.\n"
            "An arm's value is its mean over seeds, and the interval leaves seed variance out."
        )


def read_baselines(folders: Sequence[str | Path], evaluations: Collection[str] | None) -> list[RunRecord]:
    """Read each pretrained model's folder of results."""
    return read_runs(folders, evaluations) if folders else []


def compare_baseline(comparison: Comparison, baseline: RunRecord) -> BaselineComparison:
    """Pair each arm with a pretrained model, on every evaluation that has one name in both."""
    rows, notes = [], []
    model: Mapping[str, Any] = {}
    for benchmark in comparison.benchmarks:
        if not (folders := baseline.results.get(benchmark.name)):
            continue
        result = evaluation_result(baseline, max(folders), folders[max(folders)])
        model = result.evaluation.model if result.evaluation else model
        for measure in benchmark.measures:
            for arm, results in benchmark.by_arm.items():
                row = measure_difference(measure, arm.name, [result], results)
                if row.is_out_of_range or row.withheld == DIVERGED:
                    rows.append((benchmark, row))
                elif row.interval:
                    rows.append((benchmark, replace(row, withheld=NOT_RANKED)))
                else:
                    notes.append(f"{benchmark.title}: {_explain_gap(row)}.")
    if not (rows or notes):
        notes.append("It has no result under a name that the runs have.")
    return BaselineComparison(baseline.name, comparison.group.name, model, rows, list(dict.fromkeys(notes)))


def _explain_gap(row: Difference) -> str:
    if row.needs_byte_windows:
        return f"left out, because {BYTES_ADVICE}"
    if row.mismatch_reason:
        return f"left out, because {row.mismatch_reason}"
    return "measures that one side lacks are left out"


def _label(row: Difference) -> str:
    return f"{row.measure.label} {BEYOND_CONTEXT}" if row.beyond_context else row.measure.label


def _format_figures(row: Difference) -> Iterator[str]:
    cells = format_cells(row)
    yield row.verdict if row.is_out_of_range and row.baseline_mean is None else cells["baseline"]
    yield DIVERGED if row.withheld == DIVERGED else cells["arm"]
    yield from (cells["change"], cells["interval"], cells["over"])
