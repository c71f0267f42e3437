"""Check a study's primary measure before it trains, and hold the study to it once there are results."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trapezia.console import warn
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.measures import Primary
from trapezia.eval.registry import find_evaluator
from trapezia.eval.report.primary import WITHOUT_PRIMARY, check_named
from trapezia.eval.report.runs import VALIDATION
from trapezia.eval.report.verdicts import LOG_TITLES
from trapezia.runs import RunFolder
from trapezia.study.config import Study
from trapezia.study.folder import DESCRIPTION, StudyFolder
from trapezia.study.steps import Evaluate, Step, expand_steps

FREE_FLAGS = ("ranks", "batch_size", "device", "backend", "lengths")  # They leave a measure as it is.


def check_primary(primary: Primary, study: Study, report: str, evaluations: Sequence[Step]) -> None:
    """Refuse what is known to match no row of the report, given its command and the planned evaluations."""
    if report != Evaluator.report[0]:
        raise UserError(f"The report of `trapezia {report}` has no primary measure. Leave it out.")
    if len(study.arms) == 1 and (primary.arm or not study.grid):  # In a grid, one arm's cells are compared.
        raise UserError("The study has one arm, so its primary measure has none to compare.", WITHOUT_PRIMARY)
    check_named("arm", primary.arm, list(study.arms)[1:], WITHOUT_PRIMARY)

    actions = (step.action for step in expand_steps(evaluations) if isinstance(step.action, Evaluate))
    planned = {action.flags["name"]: action for action in actions}
    measured = [
        name for name, action in planned.items() if action.evaluator.measures is not Evaluator.measures
    ]
    check_named("evaluation", primary.evaluation, [*measured, *LOG_TITLES], WITHOUT_PRIMARY)
    action = planned.get(primary.evaluation)
    keys = action.evaluator.measure_keys(action.options) if action else [VALIDATION.key]
    if keys is not None:
        check_named("measure", primary.measure, keys, WITHOUT_PRIMARY)
    elif not primary.measure:
        raise UserError("The primary measure is not named. Set primary.measure to its key in a report's CSV.")


def record_primary(study: Study, stored: dict[str, Any] | None, folder: StudyFolder) -> dict[str, Any] | None:
    """Give what `study.json` is to hold of the primary test. It cannot change once a run has logged a loss.

    A study may go on without its primary measure, since every verdict is then corrected. The record stays, so
    that no other measure can take its place.
    """
    planned = _describe_test(study.primary, study) if study.primary else None
    if planned == stored or not _has_results(folder):
        return planned
    if planned is None:
        warn(f"{folder.path} was begun with a primary measure, and its report will say that it was dropped.")
        return stored
    hint = f"Undo the change, or choose another --out and fresh seeds. {WITHOUT_PRIMARY}"
    if stored is None:
        raise UserError(
            f"{folder.path} has results already, so it is too late to name a primary measure.", hint
        )
    key = next(key for key in planned | stored if planned.get(key) != stored.get(key))
    before, now = (json.dumps(each.get(key)) for each in (stored, planned))
    cause = f"{key} is {before} there and {now} here"
    raise UserError(f"{folder.path} has results already, so its primary test is fixed: {cause}.", hint)


def read_fixed_primary(folder: StudyFolder) -> Primary | None:
    """Read the primary measure that a study had when its first results came."""
    stored = DESCRIPTION.read(folder.description).get("primary") if folder.description.is_file() else None
    if not (stored and _has_results(folder)):
        return None
    return Primary(stored["evaluation"], stored["measure"], stored["arm"])


def _has_results(folder: StudyFolder) -> bool:
    return any(folder.runs.rglob(RunFolder(folder.runs).metrics.name))


def _describe_test(primary: Primary, study: Study) -> dict[str, Any]:
    """List the choices that could be used to get a verdict after the fact, as JSON gives them back."""
    flags = dict(study.evaluations.get(primary.evaluation, {}))
    if flags and find_evaluator(" ".join(flags["command"].split(maxsplit=1))).study_data == "books":
        flags["data"] = flags.get("data") or study.data.books
    test = {
        **asdict(primary),
        "baseline": next(iter(study.arms)),
        # These share the level, so dropping one would ease the verdict of the others.
        **({} if primary.arm else {"arms": sorted(study.arms)}),
        "grid": {axis: list(cells) for axis, cells in study.grid.items()},
        "seeds": study.seeds,
        **({"tuning_seeds": study.tuning_seeds} if study.tuning_seeds > 1 else {}),  # They are left out.
        **{
            f"evaluations.{primary.evaluation}.{name}": value
            for name, value in flags.items()
            if name not in FREE_FLAGS
        },
    }
    return dict(json.loads(json.dumps(test, default=str)))
