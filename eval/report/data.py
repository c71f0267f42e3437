"""The report as JSON and as CSV."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from trapezia.eval.report.budget import RESOURCES, budget_so_far
from trapezia.eval.report.caveats import caveats
from trapezia.eval.report.comparison import Benchmark, Comparison
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.members import Member
from trapezia.eval.report.outcomes import Outcome
from trapezia.eval.report.pairing import Difference
from trapezia.eval.report.published import published_figures
from trapezia.eval.report.settings import differing_settings
from trapezia.files import Format

FORMAT = Format("trapezia.report", 1)
SIDES = ("baseline", "arm")
COLUMNS = (
    *("group", "evaluation", "title", "measure", "label", "baseline", "arm", "baseline_value", "arm_value"),
    *("change", "low", "high", "change_unit", "over", "units", "covers_seeds", "p_value", "p_holm", "family"),
    *("verdict", "not_paired_because", "baseline_bits_per_byte", "arm_bits_per_byte"),
    *(f"{side}_{name}" for name in RESOURCES for side in SIDES),
    *("unequal", "beyond_context"),
)
CHANGE_UNITS = {"perplexity": "percent", "bits": "bits per byte", "score": "points"}
FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    return {
        "format": FORMAT.name,
        "version": FORMAT.version,
        "groups": [_group(comparison) for comparison in comparisons],
        "differences": _differences(comparisons),
    }


def as_csv(comparisons: Sequence[Comparison]) -> str:
    return csv_text(COLUMNS, _differences(comparisons))


def csv_text(columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS) else value


def _group(comparison: Comparison) -> dict[str, Any]:
    arms = comparison.group.arms
    names = [arm.name for arm in arms]
    settings = differing_settings(comparison)
    return {
        "name": comparison.group.name,
        "arms": [
            {"name": arm.name, **asdict(budget_so_far(arm.members)), "runs": list(map(_run, arm.members))}
            for arm in arms
        ],
        "differing_settings": {
            key: dict(zip(names, values, strict=True)) for key, values in settings.items()
        },
        "caveats": caveats(comparison),
        "published": published_figures(comparison),
        "evaluations": [
            {
                "name": benchmark.name,
                "run": each.member.name,
                "step": each.step,
                "summary": each.evaluation.summary,
            }
            for benchmark in comparison.benchmarks
            for each in benchmark.all_outcomes
            if each.evaluation
        ],
    }


def _run(member: Member) -> dict[str, Any]:
    return {
        "name": member.name,
        "path": str(member.path),
        "seed": member.seed,
        "step": member.history.step,
        "finished": member.finished,
        "diverged": member.divergence,
    }


def _differences(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    return [_difference(each, benchmark, row) for each in comparisons for benchmark, row in each.rows]


def _difference(comparison: Comparison, benchmark: Benchmark, row: Difference) -> dict[str, Any]:
    what, change = row.measure, row.change
    fields: dict[str, Any] = {
        "group": comparison.group.name,
        "evaluation": benchmark.name,
        "title": benchmark.title,
        "measure": what.key,
        "label": what.label,
        "baseline": comparison.group.arms[0].name,
        "arm": row.arm,
        "change_unit": CHANGE_UNITS[what.scale],
        "p_holm": row.adjusted_p,
        "family": row.family,
        "verdict": row.verdict or None,
        "not_paired_because": row.obstacle or None,
        "unequal": ", ".join(row.unequal) or None,
        "beyond_context": row.beyond_context,
    }
    means = row.baseline_mean, row.arm_mean
    for side, mean, outcomes, budget in zip(SIDES, means, row.sides, row.budgets, strict=True):
        fields |= {f"{side}_{name}": getattr(budget, name) for name in RESOURCES}
        if mean is not None and what.scale == "bits":
            fields[f"{side}_bits_per_byte"] = mean
        elif mean is not None:
            fields |= {f"{side}_value": what.display(mean), f"{side}_bits_per_byte": _bits(what, outcomes)}
    if change:
        fields |= {
            "change": change.estimate,
            "low": change.low,
            "high": change.high,
            "p_value": change.p_value,
        }
        fields |= {"over": row.over, "units": change.units, "covers_seeds": not row.leaves_out_seeds}
    return {column: fields.get(column) for column in COLUMNS}


def _bits(what: Measure, outcomes: Sequence[Outcome]) -> float | None:
    samples = [each.samples[what] for each in outcomes]
    factor = samples[0].bits_per_nat
    return factor and factor * fmean(sample.mean for sample in samples)
