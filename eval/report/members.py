"""The things compared: training runs, and folders of results that have no run."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.config import read_yaml
from trapezia.errors import UserError
from trapezia.eval.report.curves import History, read_history
from trapezia.eval.results import RESULT_FILE, is_finished, matched_names
from trapezia.files import glob_paths, read_json
from trapezia.models.config import ModelConfig, added_defaults
from trapezia.runs import RunFolder, step_of

HIDDEN = "(hidden)"
SECRET_NAME = re.compile(
    r"secret|passw|credential|authorization|(api|access|private)_?key|(^|[._-]|api|auth|access)token$", re.I
)
# A URL's user and password, its query, which may be a signature, and a Hugging Face token.
SECRET_TEXT = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)[\w.%-]+=\S+|\bhf_[A-Za-z0-9]{30,}")


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    path: Path
    results: Mapping[str, Mapping[int, Path]]  # evaluation's name -> step -> folder; step 0 without a run
    config: Mapping[str, Any] = field(default_factory=dict)  # by dotted key; empty without a run
    provenance: Mapping[str, Any] = field(default_factory=dict)
    history: History = field(default_factory=History)
    finished: bool = True
    divergence: str | None = None  # why the run counts as diverged

    @property
    def seed(self) -> int | None:
        return self.config.get("seed")

    @property
    def last_step(self) -> int:
        """The step at which training ends or will end; 0 without a run."""
        return self.config.get("steps", 0)

    @property
    def context(self) -> int | None:
        """Tokens in the longest training sample."""
        return self.config.get("task.last_length" if self.config.get("task.name") else "data.context")

    @property
    def data_weights(self) -> dict[str, float]:
        """Of each prepared folder that it was trained on."""
        path = self.config.get("data.path")
        return {path: 1.0} if path else _section(self.config, "data.mix.")

    @property
    def data_fingerprint(self) -> str | None:
        return self.provenance.get("data_fingerprint")

    @property
    def data_order(self) -> tuple[int, int]:
        """With the seed, this decides its batches. A run goes on from where its `init_from` stopped."""
        order = self.provenance.get("data_order") or {}
        return order.get("shuffle", 0), order.get("start", 0)

    @cached_property
    def mixer_codes(self) -> set[str]:
        """The digests of a user's mixer at each start: several if its user called an edit harmless."""
        found = [self.provenance, *self.attempts]
        return {json.dumps(each["mixer_code"], sort_keys=True) for each in found if each.get("mixer_code")}

    @property
    def attempts(self) -> list[Mapping[str, Any]]:
        """What run.json says of each start."""
        found = self.provenance.get("attempts")
        return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []

    @cached_property
    def tokenizer(self) -> str | None:
        """Its fingerprint. Where run.json lacks it, any of the run's results has it."""
        folders = (folder for by_step in self.results.values() for folder in by_step.values())
        stored = (read_json(folder / RESULT_FILE).get("tokenizer") for folder in folders)
        return self.provenance.get("tokenizer") or next(stored, None)

    @cached_property
    def model(self) -> ModelConfig | None:
        """Less any mixer's options. None without a run, or for settings that this version does not know."""
        settings = _section(self.config, "model.")
        known = {name: value for name, value in settings.items() if not name.startswith("mixer_options")}
        try:
            return ModelConfig(**known) if known else None
        except (TypeError, UserError):
            return None

    @cached_property
    def ignored(self) -> dict[str, str]:
        """The keys that could not change its model, each with the reason."""
        if self.model is None:
            return {}
        # The data settles the vocabulary and the media features together.
        found = self.model.ignored(media=self.model.takes_media or not self.model.vocab_size)
        return {f"model.{name}": reason for name, reason in found.items()}

    def label(self, key: str) -> str:
        value = self.config.get(key)
        return "" if value is None else printable(str(value))


def read_members(paths: Sequence[Path], evaluations: Collection[str] | None = None) -> list[Member]:
    """`evaluations` names the only result folders to read."""
    resolved = [path.resolve() for path in paths]
    for position, path in enumerate(paths):
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give run folders, or folders of evaluation results.")
        if resolved[position] in resolved[:position]:
            raise UserError(f"{path} is given twice. Give each run once.")
    found = [_result_folders(path) for path in paths]
    wanted = [each for own in found for each in own if evaluations is None or each.name in evaluations]
    names, members = matched_names(wanted), []
    with console.progress("reading runs", len(paths)) as progress:
        for path, name, steps in zip(paths, _short_names(resolved), found, strict=True):
            results: dict[str, dict[int, Path]] = {}
            for folder in filter(names.__contains__, steps):
                results.setdefault(names[folder], {})[steps[folder]] = folder
            members.append(_read_member(path, name, results))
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


def without_secrets(value: Any, key: str = "") -> Any:
    """Settings as a report, which is made to be sent on, may show them.

    DeepSpeed's loggers take keys under names of their own, so no text of its settings is shown.
    """
    if isinstance(value, Mapping):
        return {name: without_secrets(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, key) for item in value]
    if not isinstance(value, str):
        return value
    is_secret = key.startswith("deepspeed.settings") or SECRET_NAME.search(key)
    return HIDDEN if is_secret else SECRET_TEXT.sub(HIDDEN, value)


def printable(text: str) -> str:
    """Spell out what would break a line, steer a terminal or fail to encode."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _read_member(path: Path, name: str, results: Mapping[str, Mapping[int, Path]]) -> Member:
    run = RunFolder(path)
    if not run.exists():
        return Member(name, path, results)
    provenance = read_json(run.provenance) if run.provenance.is_file() else {}
    config, history, divergence = _read_config(run.config), read_history(run), run.divergence()
    return Member(name, path, results, config, provenance, history, run.finished.is_file(), divergence)


def _result_folders(path: Path) -> dict[Path, int]:
    """Each with its step, which is 0 without a run."""
    run = RunFolder(path)
    if run.exists():
        return {
            folder: step for step in run.evaluated_steps() for folder in _results_in(run.evaluation(step))
        }
    if folders := [path] if is_finished(path) else _results_in(path):
        return dict.fromkeys(folders, 0)
    inside = next(
        (file.parent for depth in range(1, 5) for file in path.glob("*/" * depth + "run.json")), None
    )
    fix = f"Give the runs inside it, baseline first, such as {inside}." if inside else "Give a run's folder."
    if step_of(path) is not None and path.parent.name == "checkpoints":
        fix = f"Give its run, {path.parent.parent}."
    raise UserError(f"{path} holds neither a run (config.yaml) nor finished results ({RESULT_FILE}). {fix}")


def _section(config: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)}


def _results_in(folder: Path) -> list[Path]:
    return [file.parent for file in glob_paths(f"*/{RESULT_FILE}", folder)]


def _default_name(folder: Path) -> str:
    return str(read_json(folder / RESULT_FILE).get("evaluator")).replace(" ", "-")


def _read_config(path: Path) -> dict[str, Any]:
    config = read_yaml(path, typed=True)
    if not all(isinstance(config.get(key), int) for key in ("seed", "steps")):
        raise UserError(f"{path} is not a run's configuration: it needs a whole `seed` and `steps`.")
    # A run from before a setting existed is the same arm as one that leaves it at its default.
    return flatten(added_defaults() if "model" in config else {}, "model.") | flatten(without_secrets(config))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The paths, less the leading and trailing folders that they all share."""
    parts = [list(path.parts) for path in paths]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            for each in parts:
                del each[end]
    return [printable(str(Path(*each))) for each in parts]
