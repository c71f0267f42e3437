"""One measured claim, and the table of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trapezia.tables import Table

PAPER = "Aperture: Merge-Consistent Rotary States for Compressed Tokens"
EXACT = 1e-13  # float64's rounding, with room for sums of a few hundred terms


@dataclass(frozen=True)
class Check:
    key: str
    title: str
    measured: float
    least: float = -math.inf
    most: float = math.inf
    published: str | None = None
    form: str = ".3g"

    @property
    def holds(self) -> bool:
        return self.least <= self.measured <= self.most

    @property
    def expected(self) -> str | None:
        if self.least == self.most:
            return f"{self.least:g}"
        if math.isfinite(self.least):
            return f">= {self.least:g}"
        return f"<= {self.most:g}" if math.isfinite(self.most) else None

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("title", "measured", "expected", "holds", "published")}


def table_of(checks: Sequence[Check]) -> Table:
    rows = [
        (
            check.title,
            format(check.measured, check.form),
            check.expected or "",
            "" if check.expected is None else "yes" if check.holds else "NO",
            check.published or "",
        )
        for check in checks
    ]
    note = (
        f'Errors are the largest absolute ones, in float64. Published: "{PAPER}".\n'
        "The failures of other summaries depend on the mixtures drawn, and the costs on the machine."
    )
    return Table("Aperture audit", ("Check", "Measured", "Expected", "Holds", "Published"), rows, note)
