"""The things compared: training runs, and folders of results that have no run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from trapezia import console
from trapezia.errors import UserError
from trapezia.eval.report.curves import History, read_history
from trapezia.eval.results import RESULT_FILE, is_finished
from trapezia.files import read_json
from trapezia.models.config import added_defaults
from trapezia.runs import RunFolder, step_of


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    path: Path
    results: Mapping[str, Mapping[int, Path]]  # evaluation's name -> step -> folder; step 0 without a run
    config: Mapping[str, Any] = field(default_factory=dict)  # by dotted key; empty without a run
    provenance: Mapping[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    finished: bool = True

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @property
    def last_step(self) -> int:
        """The step at which training ends or will end; 0 without a run."""
        return self.config.get("steps", 0)

    def label(self, key: str) -> str:
        value = self.config.get(key)
        return "" if value is None else printable(str(value))


def read_members(paths: Sequence[Path]) -> list[Member]:
    resolved = [path.resolve() for path in paths]
    for position, path in enumerate(paths):
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give run folders, or folders of evaluation results.")
        if resolved[position] in resolved[:position]:
            raise UserError(f"{path} is given twice. Give each run once.")
    members = []
    with console.progress("reading runs", len(paths)) as progress:
        for path, name in zip(paths, _short_names(resolved), strict=True):
            members.append(_read_member(path, name))
            progress.advance()
    if all(is_finished(path) for path in paths):
        # Single results were picked to be compared, whatever their folders are called.
        return [Member(each.name, each.path, {_default_name(each.path): {0: each.path}}) for each in members]
    return members


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_branch = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def printable(text: str) -> str:
    """Spell out what would break a line, steer a terminal or fail to encode."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _read_member(path: Path, name: str) -> Member:
    run = RunFolder(path)
    if run.exists():
        results: dict[str, dict[int, Path]] = {}
        for step in run.evaluated_steps():
            for folder in _results_in(run.evaluation(step)):
                results.setdefault(folder.name, {})[step] = folder
        provenance = read_json(run.provenance) if run.provenance.is_file() else {}
        config = _read_config(run.config)
        return Member(name, path, results, config, provenance, read_history(run), run.finished.is_file())
    if folders := [path] if is_finished(path) else _results_in(path):
        return Member(name, path, {folder.name: {0: folder} for folder in folders})
    inside = next(
        (file.parent for depth in range(1, 5) for file in path.glob("*/" * depth + "run.json")), None
    )
    fix = f"Give the runs inside it, baseline first, such as {inside}." if inside else "Give a run's folder."
    if step_of(path) is not None and path.parent.name == "checkpoints":
        fix = f"Give its run, {path.parent.parent}."
    raise UserError(f"{path} holds neither a run (config.yaml) nor finished results ({RESULT_FILE}). {fix}")


def _results_in(folder: Path) -> list[Path]:
    return sorted(file.parent for file in folder.glob(f"*/{RESULT_FILE}") if file.parent.name[0] != ".")


def _default_name(folder: Path) -> str:
    return str(read_json(folder / RESULT_FILE).get("evaluator")).replace(" ", "-")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if not isinstance(config, dict) or not all(isinstance(config.get(key), int) for key in ("seed", "steps")):
        raise UserError(f"{path} is not a run's configuration: it needs a whole `seed` and `steps`.")
    # A run from before a setting existed is the same arm as one that leaves it at its default.
    return flatten(added_defaults() if "model" in config else {}, "model.") | flatten(config)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The paths, less the leading and trailing folders that they all share."""
    parts = [list(path.parts) for path in paths]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            for each in parts:
                del each[end]
    return [printable(str(Path(*each))) for each in parts]
