"""The figures of "Aperture: Merge-Consistent Rotary States for Compressed Tokens", beside ours."""

from statistics import mean

from trapezia.eval.aperture.contrasts import Findings
from trapezia.eval.report.wording import NOTHING, cells
from trapezia.tables import Table

ONSET_GAIN_OF_EXACT = {"width_feature": "+3.25 pt [+1.55, +4.94]", "centre": "-0.20 pt, unresolved"}
ACCURACY_AT_32_FPS = {"rms": "99.7", "width_feature": "84.5"}
NOTE = "The paper's reader is attention, and its data are other than these, so only the directions compare."


def published_table(findings: Findings) -> Table:
    arms = {readout: arm for arm, readout in reversed(list(findings.readouts.items()))}
    if findings.task.name == "onset":
        rows = [
            [f"exact minus {readout}", _gain_of_exact(findings, arms.get(readout)), figure]
            for readout, figure in ONSET_GAIN_OF_EXACT.items()
        ]
    else:
        rows = [
            [f"{readout} at 32 fps", _accuracy(findings, arms.get(readout, ""), "32fps"), figure]
            for readout, figure in ACCURACY_AT_32_FPS.items()
        ]
    return Table("Published figures", ("", "here", "published"), rows, NOTE)


def _gain_of_exact(findings: Findings, arm: str | None) -> str:
    if next(iter(findings.readouts.values())) == "exact":
        for each in findings.contrasts:
            if (each.condition, each.arm) == (findings.conditions[0], arm):
                return "{change} {interval}".format(**cells(each.difference))
    return NOTHING


def _accuracy(findings: Findings, arm: str, condition: str) -> str:
    by_seed = findings.accuracy.get(arm, {}).get(condition)
    return f"{mean(by_seed.values()):.1f}" if by_seed else NOTHING
