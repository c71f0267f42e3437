"""A preset's recipe may improve between releases, and a folder keeps the one that it was begun with."""

from collections.abc import Mapping, Sequence
from typing import Any

from trapezia.console import log
from trapezia.study.commands import steps_of
from trapezia.study.config import Study, editions_of, load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.opening import read_steps
from trapezia.study.steps import Step


def study_as_begun(source: str, overrides: Mapping[str, Any], folder: StudyFolder) -> Study:
    """The edition that shares the most settings with the folder's runs; the present one in a tie.

    No run need match whole, since the overrides may name other seeds or arms, or another batch.micro.
    """
    editions = editions_of(source) if folder.description.is_file() else []
    if not editions:
        return load_study(source, overrides)
    begun = _training_flags(read_steps(folder))
    studies = {edition: load_study(source, overrides, edition) for edition in (None, *editions)}
    kept = max(studies, key=lambda edition: len(begun & _training_flags(steps_of(studies[edition], folder))))
    if kept:
        log(f"{folder.path} was begun as {kept.stem}, and keeps that recipe.")
    return studies[kept]


def _training_flags(steps: Sequence[Step]) -> set[str]:
    """Each flag together with its values."""
    return {flag for step in steps if step.trains for flag in " ".join(step.command).split(" --")}
