"""The order of a report's answers: the primary measure first, if one was named, and then the others."""

from collections.abc import Iterator, Sequence

from trapezia.errors import UserError
from trapezia.eval.measures import Primary
from trapezia.eval.report.runs import printable
from trapezia.eval.report.sections import state_answer
from trapezia.eval.report.verdicts import Comparison, Difference, Row, split_by_arm
from trapezia.eval.statistics import ALPHA

WITHOUT_PRIMARY = "A study goes on without a primary measure under --set primary=null."
PRIMARY_METHOD = (
    "The primary measure is the exception. It is a family of its own, needs a p below "
    f"{ALPHA}, and leaves out any seed that tuned the arms. That is sound only if the measure and the number "
    "of seeds were fixed before any result was seen."
)


def list_answers(comparison: Comparison) -> Iterator[tuple[str, list[Row]]]:
    """Yield each table of the summary, with the sentence that sums it up. A lone arm has no sentence."""
    others = [(benchmark, row) for benchmark, row in comparison.headline if not row.is_primary]
    parts = {
        "Primary measure: ": comparison.primary_rows,
        "Secondary measures: " if comparison.primary else "": others,
    }
    baseline = comparison.group.baseline.name
    for heading, rows in parts.items():
        for arm, own in split_by_arm(rows).items():
            yield "" if arm is None else heading + state_answer(arm, baseline, [row for _, row in own]), own


def explain_primary(row: Difference) -> str:
    """Say how a primary row was judged."""
    if row.interval and row.adjusted_p not in (None, row.interval.p_value):
        return "This verdict is corrected for the other arms and groups, but not for the secondary measures."
    return "This measure is judged by its own 95% interval, with no correction for the secondary measures."


def state_absence(comparison: Comparison) -> str:
    """Say that the primary measure was dropped or has no result, so that no other passes for it."""
    if dropped := comparison.dropped_primary:
        return (
            f"The study was begun with the primary measure {printable(' '.join(dropped.words))}, and dropped "
            "it once there were results. No verdict here is of a test that was fixed beforehand."
        )
    if comparison.primary is None or comparison.primary_rows:
        return ""
    return f"The primary measure, {printable(' '.join(comparison.primary.words))}, has no result."


def check_primary(primary: Primary, comparisons: Sequence[Comparison]) -> None:
    """Refuse a primary measure that matches no row, unless a divergence may be the cause."""
    if any(each.primary_rows or any(run.divergence for run in each.group.runs) for each in comparisons):
        return
    rows = [(benchmark.name, row) for each in comparisons for benchmark, row in each.rows if row.arm]
    if not rows:
        raise UserError("A primary measure needs two arms, and these runs are one.", "Leave out --primary.")
    check_named("evaluation", primary.evaluation, [name for name, _ in rows])
    own = [row for name, row in rows if name == primary.evaluation]
    check_named("measure", primary.measure, [row.measure.key for row in own], WITHOUT_PRIMARY)
    check_named("arm", primary.arm, [str(row.arm) for row in own])


def check_named(key: str, value: str | None, known: Sequence[str], hint: str = "") -> None:
    """Refuse one key of a primary measure if it is set and is not among the `known` values."""
    if value is not None and value not in known:
        choices = ", ".join(dict.fromkeys(known))
        problem = f"The primary {key} is {value or 'not named'}, and must be one of: {choices}."
        raise UserError(printable(problem), hint)
