"""The report's first screen, for a terminal."""

import textwrap
from collections.abc import Iterator, Sequence

from trapezia.eval.report.caveats import caveats
from trapezia.eval.report.comparison import Comparison
from trapezia.eval.report.published import published_table
from trapezia.eval.report.settings import settings_sentence
from trapezia.eval.report.wording import (
    answer,
    arm_budgets,
    budget_table,
    by_contrast,
    cells,
    divergence_table,
    full_label,
)
from trapezia.tables import Table

WIDTH = 100
KEY = "Lower perplexity and higher scores are better. Verdicts use Holm's correction; intervals do not."


def screen(comparisons: Sequence[Comparison]) -> list[Table | str]:
    return [block for comparison in comparisons for block in _blocks(comparison)]


def _blocks(comparison: Comparison) -> Iterator[Table | str]:
    group = comparison.group
    prefix, baseline = f"{group.name}: " if group.name else "", group.arms[0].name
    for arm, rows in by_contrast(comparison.headline).items():
        columns = {"baseline": baseline}
        if arm is not None:
            columns |= {"arm": arm, "change": "change", "interval": "95% interval"}
            columns |= {"over": "over", "verdict": "verdict"}
        body = [[full_label(each, row), *(cells(row)[key] for key in columns)] for each, row in rows]
        title = baseline if arm is None else answer(comparison, arm, rows)
        title = textwrap.fill(prefix + title, WIDTH, break_on_hyphens=False)
        yield Table(title, ["", *columns.values()], body)
    yield from filter(None, (budget_table(arm_budgets(comparison)), divergence_table(group.members)))
    if published := published_table(comparison):
        yield Table(published.title, published.columns, published.rows, textwrap.fill(published.note, WIDTH))

    notes = [KEY, settings_sentence(comparison)] if len(group.arms) > 1 else []
    if others := [benchmark.title for benchmark in comparison.benchmarks if not benchmark.differences]:
        notes.append(f"Shown only in the HTML and Markdown reports: {', '.join(others)}.")
    if notes := [*notes, *caveats(comparison)]:
        yield "\n".join(
            textwrap.fill(note, WIDTH, subsequent_indent="  ", break_on_hyphens=False) for note in notes
        )
