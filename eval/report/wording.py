"""Differences as text: the cells of a table, and the answer in a sentence."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from trapezia.eval.report.budget import Budget, budget_so_far
from trapezia.eval.report.comparison import Benchmark, Comparison, Row
from trapezia.eval.report.measures import Measure
from trapezia.eval.report.members import Member, printable
from trapezia.eval.report.pairing import DIVERGED, IDENTICAL, ONE_SEED, Difference
from trapezia.tables import Table

NOTHING = "–"
BEYOND_CONTEXT = "†"
CHANGE_UNITS = {"perplexity": "%", "bits": " bits", "score": " pt"}


def label(row: Difference) -> str:
    return f"{row.measure.label} {BEYOND_CONTEXT}" if row.beyond_context else row.measure.label


def full_label(benchmark: Benchmark, row: Difference) -> str:
    """A measure's name away from its benchmark: "PG-19: perplexity at 2K"."""
    name = re.sub(r"^(Perplexity|Bits|Mean)\b", lambda word: word[0].lower(), label(row))
    return f"{benchmark.title}: {name}"


def by_contrast(rows: Sequence[Row]) -> dict[str | None, list[Row]]:
    """The rows of each arm that is set against the baseline."""
    found: dict[str | None, list[Row]] = {}
    for benchmark, row in rows:
        found.setdefault(row.arm, []).append((benchmark, row))
    return found


def cells(row: Difference) -> dict[str, str]:
    change = row.change
    bounded = change is not None and change.low is not None
    signed = partial(_signed, digits=_digits(row.measure))
    unequal = row.unequal if row.arm_mean is not None else []
    return {
        "baseline": _level(row.measure, row.baseline_mean),
        "arm": _level(row.measure, row.arm_mean),
        "change": signed(change.estimate) + CHANGE_UNITS[row.measure.scale] if change else NOTHING,
        "interval": f"[{signed(change.low)}, {signed(change.high)}]" if change and bounded else NOTHING,
        "over": f"{change.units:,} {row.over}" if change and bounded else NOTHING,
        "p": NOTHING if row.adjusted_p is None else _p_value(row.adjusted_p),
        "verdict": f"{row.verdict} ({unequal[0]})" if unequal else row.verdict,
    }


def answer(comparison: Comparison, arm: str, rows: Sequence[Row]) -> str:
    """What the headline measures say of one arm, and whether it had the baseline's means."""
    sentence = _tally(arm, comparison.group.arms[0].name, Counter(row.verdict for _, row in rows))
    unequal = max((row.unequal for _, row in rows), key=len)
    return f"{sentence} {arm} had {joined(unequal)}." if unequal else sentence


def budget_table(budgets: Mapping[str, Budget], first_column: str = "Arm") -> Table | None:
    """None if nothing is known. FLOPs are those of training, forward and backward."""
    styles: dict[str, tuple[str, Callable[[float], str]]] = {
        "parameters": ("Parameters", "{:,}".format),
        "tokens": ("Tokens", compact),
        "flops": ("Training FLOPs", "{:.2e}".format),
        "epochs": ("Epochs", "{:.2f}".format),
    }
    columns = {
        title: [
            NOTHING if (value := getattr(each, name)) is None else style(value) for each in budgets.values()
        ]
        for name, (title, style) in styles.items()
    }
    known = {title: column for title, column in columns.items() if set(column) - {NOTHING}}
    rows = [list(row) for row in zip(budgets, *known.values(), strict=True)]
    return Table("", (first_column, *known), rows) if known else None


def arm_budgets(comparison: Comparison) -> dict[str, Budget]:
    return {arm.name: budget_so_far(arm.members) for arm in comparison.group.arms}


def divergence_table(members: Sequence[Member]) -> Table | None:
    rows = [[each.name, printable(each.divergence)] for each in members if each.divergence]
    return Table("Runs that diverged", ("Run", "Why"), rows) if rows else None


def joined(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))


def _tally(arm: str, baseline: str, verdicts: Counter[str]) -> str:
    ranked = sum(verdicts[verdict] for verdict in ("better", "worse", "unclear"))
    tested = ranked + verdicts["equal"]
    of_tested = f"of {counted(tested, 'measure')} tested"
    if not ranked and verdicts[IDENTICAL]:
        return f"{arm} and {baseline} are one model, so nothing was tested."
    if not ranked and verdicts[ONE_SEED]:
        return f"One seed cannot rank {arm} against {baseline}. Train each with more seeds."
    if not ranked and verdicts[DIVERGED]:
        return f"There is no verdict on {arm} against {baseline}, because a run diverged."
    if not tested:
        return f"No difference between {arm} and {baseline} could be tested."
    if verdicts["equal"] == tested:
        return f"{arm} and {baseline} are equal on every measure tested."
    if verdicts["better"]:
        return (
            f"{arm} is better than {baseline} on {verdicts['better']} {of_tested}, "
            f"and worse on {verdicts['worse'] or 'none'}."
        )
    if verdicts["worse"]:
        return f"{arm} is worse than {baseline} on {verdicts['worse']} {of_tested}, and better on none."
    return f"{arm} does not differ clearly from {baseline} on the {counted(tested, 'measure')} tested."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def compact(number: float) -> str:
    """1.5e9 is 1.5B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if abs(number) >= 0.9995 * size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _level(what: Measure, mean: float | None) -> str:
    if mean is None:
        return NOTHING
    value = what.display(mean)
    return f"{value:,.{_digits(what)}f}" if value < 1e6 else f"{value:.2e}"


def _digits(what: Measure) -> int:
    return 4 if what.scale == "bits" else 2


def _signed(value: float | None, digits: int) -> str:
    if not value:
        return f"{0:.{digits}f}"
    # A bound just off zero must not read as zero.
    return f"{value:+.{digits}f}" if 0.5 * 10**-digits <= abs(value) < 1e5 else f"{value:+.1g}"


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"
