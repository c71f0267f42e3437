"""A preset's recipe may improve between releases, and a folder keeps the one that it was begun with."""

from collections.abc import Mapping
from typing import Any

from trapezia.console import log
from trapezia.train.study.commands import steps_of
from trapezia.train.study.config import PRESETS, Study, load_study, preset_names
from trapezia.train.study.folder import StudyFolder
from trapezia.train.study.opening import read_steps

EARLIER = PRESETS / "earlier"  # NAME@VERSION.yaml


def study_as_begun(source: str, overrides: Mapping[str, Any], folder: StudyFolder) -> Study:
    study = load_study(source, overrides)
    editions = sorted(EARLIER.glob(f"{source.lower()}@*.yaml")) if source.lower() in preset_names() else []
    if not editions or not folder.description.is_file() or _holds_a_run_of(folder, study):
        return study
    for edition in editions:
        if _holds_a_run_of(folder, earlier := load_study(edition, overrides)):
            log(f"{folder.path} was begun as {edition.stem}, and keeps that recipe.")
            return earlier
    return study


def _holds_a_run_of(folder: StudyFolder, study: Study) -> bool:
    begun = [list(step.command) for step in read_steps(folder) if step.command[0] == "train"]
    return any(list(step.command) in begun for step in steps_of(study, folder))
