"""A copy of the code that a study's jobs run, so that an edit does not reach those that still wait."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import trapezia
from trapezia.errors import UserError, is_transient
from trapezia.study.folder import StudyFolder
from trapezia.study.stamps import INTERVENTION_FLAGS, values_of
from trapezia.study.steps import Step, flag_value
from trapezia.train.provenance import read_commit as commit

# What a wheel holds. In a checkout, data/ and eval/ are parts of the package, and may hold a user's data too.
CODE_SUFFIXES = (".py", ".yaml", ".sbatch", ".sh", ".cpp", ".h", ".html", ".jinja", ".css", ".typed")


@dataclass(frozen=True)
class Snapshot:
    """Jobs put `path` first on Python's path."""

    path: Path
    commit: str | None = None


def take_snapshot(destination: Path, steps: Sequence[Step]) -> Snapshot:
    """Copy trapezia, and the user's own mixers and interventions. Links to folders become real folders."""
    _copy_code(Path(trapezia.__file__).parent, destination / "trapezia")
    for mixer in sorted({name for step in steps if ":" in (name := _mixer_of(step))}):
        from trapezia.models.own_mixers import mixer_files

        for module, file in mixer_files(mixer).items():
            _copy_module(module, file.path, destination)
    interventions = {text for step in steps for text in values_of(step.command, INTERVENTION_FLAGS)}
    for text in sorted(text for text in interventions if ":" in text):
        _copy_intervention(text, destination)
    return Snapshot(destination, commit())


def _mixer_of(step: Step) -> str:
    """The mixer that the step names, or that it trusts the model of `init_from` to name."""
    named, source = flag_value(step.command, "--model.mixer") or "", flag_value(step.command, "--init_from")
    is_trusting = flag_value(step.command, "--trust_code") == "true"
    if ":" in named or not (is_trusting and source and Path(source).expanduser().exists()):
        return named
    from trapezia.models.checkpoint import read_config
    from trapezia.models.loading import locate

    try:
        return read_config(locate(source), trust_code=True).mixer
    except UserError as error:  # a run that has yet to save
        if is_transient(error):
            raise
        return named


def _copy_intervention(text: str, destination: Path) -> None:
    from trapezia.eval.user_code import code_file as intervention_file
    from trapezia.eval.user_code import copy_in_snapshot
    from trapezia.eval.user_code import user_modules as own_modules

    if place := intervention_file(text):
        copy = copy_in_snapshot(place, destination)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(place).expanduser(), copy)
    with suppress(UserError):  # It may import what only the site's set-up lines provide.
        for module, file in own_modules(text).items():
            _copy_module(module, file.path, destination)


def _copy_module(module: str, file: Path, destination: Path) -> None:
    """A package is copied whole. An installed library stays where it is."""
    parts = module.split(".")
    if parts[0] == "trapezia" or {"site-packages", "dist-packages"} & {*file.parts}:
        return
    copy = destination.joinpath(*parts)
    if file.stem == "__init__":
        _copy_code(file.parent, copy)
    else:
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy.with_name(file.name))


def _copy_code(folder: Path, copy: Path) -> None:
    copy.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir() and not StudyFolder(path).description.exists():
            _copy_code(path, copy / path.name)
        elif path.suffix in CODE_SUFFIXES and path.is_file():
            shutil.copy(path, copy / path.name)
