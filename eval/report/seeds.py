"""How many seeds: the smallest difference that a report could resolve, and the seeds that one needs.

Both are forecasts of the report's own test, at the level that Holm's correction leaves to the measure.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from trapezia.eval.report.sections import format_size
from trapezia.eval.report.verdicts import SEEDS, Difference
from trapezia.eval.statistics import POWER, SEED_COUNTS, Interval, count_seeds_needed, resolvable_effect
from trapezia.tables import Table

SEEDS_NOTE = (
    f"Could resolve: the true difference that this many seeds find {POWER:.0%} of the time. The counts are "
    "of seeds in all, for that chance of a verdict in the direction seen. They hold on average: a small "
    "difference that looked large needs more, and no count helps if the arms do not differ."
)


@dataclass(frozen=True)
class Forecast:
    """A count is that of the seeds so far if they gave a verdict, and None if it is beyond `SEED_COUNTS`."""

    resolvable: float  # in the unit of the change
    seeds_for_even_chance: int | None
    seeds_needed: int | None  # for the chance `POWER`


def forecast_seeds(row: Difference) -> Forecast | None:
    """Forecast the test of a difference. There is none unless a verdict rests on paired seeds that vary."""
    if row.over != SEEDS or row.level is None or row.interval is None:
        return None
    if row.interval.low == row.interval.high:
        return None
    seeds, spread, common = row.interval.units, float(row.seed_differences.std(ddof=1)), row.tuning_variance
    size = spread * resolvable_effect(seeds, row.level, common)
    resolvable = row.measure.display_change(Interval(size, None, None, None, seeds)).estimate
    if row.verdict != "unclear":
        return Forecast(resolvable, seeds, seeds)
    effect = row.interval.estimate / spread
    even, needed = (count_seeds_needed(effect, seeds, row.level, chance, common) for chance in (0.5, POWER))
    return Forecast(resolvable, even, needed)


def seeds_table(labels: Sequence[str], rows: Sequence[Difference]) -> Table | None:
    """Tabulate the forecasts for one arm's rows. There is no table if no row has one."""
    body = []
    for label, row in zip(labels, rows, strict=True):
        if forecast := forecast_seeds(row):
            counts = forecast.seeds_for_even_chance, forecast.seeds_needed
            cells = [_format_seeds(count) if row.verdict == "unclear" else "enough" for count in counts]
            body.append([label, format_size(row.measure, forecast.resolvable), *cells])
    columns = "Measure", "Could resolve", "Seeds for at least 50%", f"For {POWER:.0%}"
    return Table(f"How many seeds {rows[0].arm} needs", columns, body) if body else None


def _format_seeds(count: int | None) -> str:
    return f"over {SEED_COUNTS[-1]}" if count is None else f"about {count}"
