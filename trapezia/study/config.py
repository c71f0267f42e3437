"""The settings of a study, read from presets, YAML files and overrides. This module imports no torch."""

import difflib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trapezia import console
from trapezia.config import (
    Presets,
    build_config,
    check_known,
    list_settings,
    name_file_in_errors,
    parse_settings,
    parse_value,
    parse_yaml,
)
from trapezia.data.media.stream_tasks import TASKS, TEST_STREAMS, TRAIN_STREAMS, StreamRequest
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.eval.measures import Primary
from trapezia.eval.results import slug
from trapezia.settings import setting
from trapezia.train import config as training

PRESETS = Presets(Path(__file__).parent / "presets", "study preset")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.=+-]{0,59}")  # safe in a path, a job's name and a shell
STANDARD_LIBRARY = "python-stdlib"  # a source that needs no download
# Training keys that a file may not set.
OWNED_BY_STUDY = ("run_dir", "seed", "arm", "group", "stop_at", "branch_from")
TRUNK = "trunk"  # the arm that a trunk's runs are labelled with
SOURCE_KEYS = ("text_field", "subset", "split", "revision", "encoding")
STREAM_KEYS = ("clips", "held_out_clips", "train_streams", "test_streams")
SECTIONS = ("data", "train", "arms", "grid", "tune", "trunk", "evaluations", "baselines", "primary")
AXES = ("grid", "tune")  # The name of an axis may itself be a dotted key.
PLACING_KEYS = ("extends", "ranks", "branch_at")  # They stand among training keys, and are the study's own.
OWN_AXIS = "tune."  # begins the name of an arm's own axis, until `load_study` takes it out of the arm
SCALARS = ("seeds", "tuning_seeds", "stack", "smoke", "parallel")

Overrides = dict[str, Any]  # dotted keys of a training config, and PLACING_KEYS
Axis = dict[str, Overrides]  # by the name of each cell
Location = tuple[str, ...]  # in a study's file, such as ("grid", axis, cell)
COMMAND_LINE = sys.maxsize  # as an origin, it is later than any file


@dataclass(frozen=True)
class StudyData:
    """The text or streams that a study prepares, for those runs that name no data of their own."""

    sources: tuple[str, ...] = setting((), "The text, as `trapezia prepare` takes it, or python-stdlib.")
    text_field: str | None = setting(None, "The field that holds a record's text.")
    subset: str | None = setting(None, "The subset of a hub data set.")
    split: str | None = setting(None, "The split of a hub data set.")
    revision: str | None = setting(None, "The revision of a hub data set.")
    tokenizer: str | None = setting(None, "A tokenizer's file or hub id.")
    vocab_size: int | None = setting(None, "Without a tokenizer, train one of this size on the sources.")
    max_tokens: int | None = setting(None, "The most training tokens to prepare.", ge=1)
    validation_tokens: int | None = setting(None, "The number of tokens to set aside for validation.")
    parts: int = setting(1, "The number of jobs that share the preparation.", ge=1)
    books: str | None = setting(
        None, "Long documents to use in place of PG-19, in train.probe.data and evaluations without `data`."
    )
    hold_out: int = setting(
        0,
        "Take this many long documents out of the sources' first 20M characters, and use them as the books. "
        "The runs then train on the rest of those characters alone.",
        ge=0,
    )
    streams: Literal["onset", "rate"] | None = setting(
        None, "In place of text, make the streams of this task with `trapezia aperture streams`."
    )
    clips: tuple[str, ...] = setting((), "The videos for the training streams.")
    held_out_clips: tuple[str, ...] = setting((), "The videos for the test streams.")
    train_streams: int = setting(TRAIN_STREAMS, "The number of streams to train on.")
    test_streams: int = setting(TEST_STREAMS, "The number of streams in each test, and for validation.")
    encoding: str | None = setting(None, "The encoding of the sources' files, if it is not UTF-8.")

    @property
    def source(self) -> Source:
        """The sources as `trapezia.data` reads them, without the standard library."""
        locations = tuple(location for location in self.sources if location != STANDARD_LIBRARY)
        return Source(locations, **{key: getattr(self, key) for key in SOURCE_KEYS})

    @property
    def is_sampled(self) -> bool:
        """Whether the study copies a sample of the sources into its folder, and prepares that."""
        return self.hold_out > 0 or STANDARD_LIBRARY in self.sources


@dataclass(frozen=True)
class Baseline:
    """A pretrained model that a study evaluates beside its runs."""

    model: str = setting("", "Its hub id or folder.")
    evaluations: tuple[str, ...] = setting((), "The evaluations that it takes. By default all that it can.")
    trust_code: bool = setting(False, "Run the model's own code.")


@dataclass(frozen=True)
class Study:
    """A study, as `load_study` returns it.

    A run's settings are `train`, then its cell of the grid, then its arm, then its tuned values.
    """

    data: StudyData = field(default_factory=StudyData)
    train: Overrides = setting(
        {}, "Training keys for every run, with `extends` (a preset or a file) and `ranks` (one a GPU)."
    )
    arms: dict[str, Overrides] = setting(
        {},
        "Named overrides of `train`. The first is the baseline. With none, only `baselines` are evaluated.",
    )
    grid: dict[str, Axis] = setting(
        {}, "Axes. Each is a training key with a list of values, or any name with named overrides."
    )
    tune: dict[str, Axis] = setting(
        {}, "Axes, as in `grid`, on which each arm gets its best cell by validation. An arm may have its own."
    )
    trunk: Overrides | None = setting(
        None,
        "Overrides of `train` for a run that the arms branch from: at its end, or at their step `branch_at`.",
    )
    seeds: tuple[int, ...] = setting((42,), "Every arm is trained with each of these.")
    tuning_seeds: int = setting(
        1, "Tuning trains every candidate with so many of the first seeds, and their mean decides.", ge=1
    )
    evaluations: dict[str, dict[str, Any]] = setting(
        {}, "Named evaluations of every run. Each has a `command`, its flags, `ranks` and `held_out`."
    )
    baselines: dict[str, Baseline] = setting(
        {},
        "Named pretrained models: a hub id or folder each, or its `model`, `evaluations` and `trust_code`.",
    )
    primary: Primary | None = setting(
        None,
        "The `evaluation` and the `measure` that decide the study, and perhaps the one `arm` in question.",
    )
    stack: bool = setting(
        False, "Train an arm's runs together on one core with `trapezia stack`, wherever that is exact."
    )
    smoke: bool = setting(False, "Begin with the smoke test.")
    parallel: int = setting(1, "The number of steps that run side by side on this machine.", ge=1)
    # By arm, the axes that replace or add to those of `tune`. One with no cells is not tuned in that arm.
    own_axes: Mapping[str, dict[str, Axis]] = field(default_factory=dict)
    # For each key at its location, the number of the last file that sets it. The base file is number 0.
    origins: Mapping[Location, int] = field(default_factory=dict, compare=False, repr=False)

    @property
    def sweep_seeds(self) -> tuple[int, ...]:
        """The seeds that every candidate of a tuned arm is trained with."""
        return self.seeds[: self.tuning_seeds]

    @property
    def further_seeds(self) -> tuple[int, ...]:
        """The seeds that only the chosen candidate is trained with."""
        return self.seeds[self.tuning_seeds :]

    def tuned_axes(self, arm: str) -> dict[Location, Axis]:
        """Give the axes on which an arm is tuned, by their locations."""
        own = self.own_axes.get(arm, {})
        return {
            ("arms", arm, "tune", axis) if axis in own else ("tune", axis): cells
            for axis, cells in (self.tune | own).items()
            if cells
        }


def load_study(source: str | Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """Read a preset or a YAML file, and apply overrides, whose keys are those that `--set` takes."""
    values = _make_empty_study()
    origins: dict[Location, int] = {}
    for number, (path, tree) in enumerate(PRESETS.read_layers(source)):
        with name_file_in_errors(path):
            for key, value in tree.items():
                _apply(values, str(key), value, path.parent)
                origins |= dict.fromkeys(_list_locations(str(key), value), number)
    for key, value in (overrides or {}).items():
        if _keep_only(values, key, value):
            continue
        _announce_new_arm(key, value, values["arms"])
        _apply(values, key, value, Path())
        origins |= dict.fromkeys(_list_locations(key, value), COMMAND_LINE)
    values["own_axes"] = {arm: _pop_own_axes(settings) for arm, settings in values["arms"].items()}
    values["baselines"] = {name: build_config(Baseline, each) for name, each in values["baselines"].items()}
    values["primary"] = build_config(Primary, values["primary"]) if values["primary"] else None
    study = Study(data=build_config(StudyData, values.pop("data")), origins=origins, **values)
    _check_study(study)
    return study


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn KEY=VALUE words into overrides. A value in brackets or braces is YAML, and any other is text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write KEY=VALUE, as in train.steps=100.")
        is_yaml = text.startswith(("[", "{")) or text in ("null", "true", "false")
        overrides[key] = parse_yaml(f"value: {text}", f"--set {key}")["value"] if is_yaml else text
    return overrides


# Merging files and overrides


def _make_empty_study() -> dict[str, Any]:
    return {section: {} for section in SECTIONS} | {"trunk": None}


def _apply(values: dict[str, Any], key: str, value: Any, folder: Path) -> None:
    """Apply one line of a file, or one override. `folder` is what a path in `extends` is relative to.

    `data`, `train` and `trunk` are merged. The others are replaced, unless a dotted key edits one entry.
    """
    section, _, rest = key.partition(".")
    _check_section_is_named(key)
    check_known(key if section in SCALARS else section, (*SECTIONS, *SCALARS))
    if section in SCALARS:
        declared = list_settings(Study)[key]
        values[key] = parse_value(key, declared.type, value, **declared.bounds)
        return
    tree = {rest: value} if rest else _as_mapping(section, value)
    entries = values[section]
    if section == "data":
        entries |= parse_settings(StudyData, tree, "data.")
    elif section == "train":
        entries |= _parse_overrides(section, tree, folder)
    elif section == "primary":
        values[section] = (entries if rest else {}) | parse_settings(Primary, tree, "primary.")
    elif section == "trunk":
        is_removed = value is None and not rest
        values[section] = None if is_removed else (entries or {}) | _parse_overrides(section, tree, folder)
    elif not rest:
        values[section] = {name: _parse_entry(section, name, entry, folder) for name, entry in tree.items()}
    elif section not in AXES and "." in rest:
        name, _, inner = rest.partition(".")
        entries[name] = entries.get(name, {}) | _parse_entry(section, name, {inner: value}, folder)
    elif value is None:
        check_known(rest, entries, f"{section}.")
        del entries[rest]
    else:
        entries[rest] = _parse_entry(section, rest, value, folder)


def _keep_only(values: dict[str, Any], key: str, value: Any) -> bool:
    """Apply an override that picks arms, or cells of a named axis, as in grid.task=mod3. Say if it is one."""
    section, _, axis = key.partition(".")
    is_named_axis = section in AXES and axis in values[section] and axis not in _list_training_keys()
    if not (key == "arms" or is_named_axis) or not (value and isinstance(value, str | list)):
        return False
    entries = values[section][axis] if is_named_axis else values[section]
    names = [str(name).strip() for name in (value.split(",") if isinstance(value, str) else value)]
    if unknown := [name for name in names if name not in entries]:
        raise UserError(f"{key} has no {unknown[0]}.", f"Choose from: {', '.join(entries)}.")
    for name in entries.keys() - names:
        del entries[name]
    return True


def _list_training_keys() -> list[str]:
    return [*list_settings(training.TrainConfig), *PLACING_KEYS]


def _list_locations(key: str, value: Any) -> Iterator[Location]:
    """List the data keys and training keys that one line sets. A null only removes, and sets none."""
    alone = _make_empty_study()
    if value is not None:
        _apply(alone, key, value, Path())
    axes: dict[Location, Axis] = {
        (section, name): alone[section][name] for section in AXES for name in alone[section]
    }
    yield from ((section, name) for section in ("data", "train", "trunk") for name in alone[section] or ())
    for arm, settings in alone["arms"].items():
        axes |= {("arms", arm, "tune", name): cells for name, cells in _pop_own_axes(settings).items()}
        yield from (("arms", arm, name) for name in settings)
    for axis, cells in axes.items():
        yield from ((*axis, cell, name) for cell, settings in cells.items() for name in settings)


def _parse_entry(section: str, name: str, value: Any, folder: Path) -> dict[str, Any]:
    """Parse one evaluation, baseline, arm or axis."""
    _check_name(name, section)
    key = f"{section}.{name}"
    if section == "evaluations":
        return {flag.lstrip("-"): item for flag, item in _as_mapping(key, value).items()}
    if section == "baselines":
        return parse_settings(
            Baseline, {"model": value} if isinstance(value, str) else _as_mapping(key, value), f"{key}."
        )
    if section == "arms":
        return _parse_arm(key, value, folder)
    return (_parse_axis if section == "grid" else _parse_tuned_axis)(key, name, value, folder)


def _parse_arm(key: str, value: Any, folder: Path) -> Overrides:
    tree = _as_mapping(key, value)
    if "tune" in tree and not tree["tune"]:
        raise UserError(f"{key}.tune is empty.", f"To leave an axis untuned, set {key}.tune.AXIS to null.")
    axes = _as_mapping(f"{key}.tune", tree.pop("tune", None)) | _pop_own_axes(tree)
    return _parse_overrides(key, tree, folder) | {
        OWN_AXIS + name: {} if cells is None else _parse_tuned_axis(f"{key}.tune.{name}", name, cells, folder)
        for name, cells in axes.items()
    }


def _pop_own_axes(arm: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(OWN_AXIS): arm.pop(key) for key in list(arm) if key.startswith(OWN_AXIS)}


def _parse_tuned_axis(key: str, name: str, value: Any, folder: Path) -> Axis:
    """A listed value names its folder as it was parsed, so that 1e-3 and 0.001 are one run."""
    axis = _parse_axis(key, name, value, folder)
    if not isinstance(value, list) or any(name not in settings for settings in axis.values()):
        return axis
    return _parse_axis(key, name, [settings[name] for settings in axis.values()], folder)


def _parse_axis(key: str, name: str, value: Any, folder: Path) -> Axis:
    if isinstance(value, list):
        cells = {slug(f"{name.split('.')[-1]}={item}"): {name: item} for item in value}
    else:
        cells = _as_mapping(key, value) if isinstance(value, Mapping) else {}
    if not cells or len(cells) != len(value):
        raise UserError(f"{key} must list distinct values of that setting, or map names to settings.")
    for cell in cells:
        _check_name(cell, key)
    return {cell: _parse_overrides(f"{key}.{cell}", settings, folder) for cell, settings in cells.items()}


def _parse_overrides(key: str, value: Any, folder: Path) -> Overrides:
    """Parse the training keys of `train`, the trunk, an arm or a cell."""
    tree, own = _as_mapping(key, value), {}
    try:
        if "ranks" in tree:
            own["ranks"] = parse_value("ranks", int, tree.pop("ranks"), ge=1)
        if "branch_at" in tree:
            own["branch_at"] = parse_value("branch_at", int, tree.pop("branch_at"), ge=0)
        if "extends" in tree:
            base = str(tree.pop("extends"))
            is_preset = base.lower() in training.preset_names()
            own["extends"] = base.lower() if is_preset else str(folder / Path(base).expanduser())
        settings = parse_settings(training.TrainConfig, tree)
    except UserError as error:
        raise UserError(f"In {key}, {error}") from error
    if owned := [name for name in OWNED_BY_STUDY if name in settings]:
        hint = "Give the study a `trunk` instead." if owned[0] == "branch_from" else "Leave it out."
        raise UserError(f"{key} sets {owned[0]}, which the study gives each run.", hint)
    return own | settings


def _as_mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UserError(f"{key} is {value!r}, and must hold `key: value` lines.")
    return {str(name): item for name, item in (value or {}).items()}


# Checks


def _check_section_is_named(key: str) -> None:
    """Refuse a training key or a data key that lacks its section, as in `--set steps=7`."""
    training_keys = _list_training_keys()
    own_keys = [*SECTIONS, *list_settings(Study), *OWNED_BY_STUDY]
    if key not in own_keys and any(f"{known}.".startswith(f"{key}.") for known in training_keys):
        raise UserError(f"{key} is not a setting of a study. Did you mean train.{key}?")
    if key in list_settings(StudyData):
        raise UserError(f"{key} is not a setting of a study. Did you mean data.{key}?")


def _announce_new_arm(key: str, value: Any, arms: Mapping[str, Any]) -> None:
    """Say so when an override adds an arm, and refuse what looks like an edit under a misspelt name."""
    section, name, inner = [*key.split(".", 2), "", ""][:3]
    if section != "arms" or not name or name in arms or (value is None and not inner):
        return
    if inner and (close := difflib.get_close_matches(name, arms, n=1, cutoff=0.75)):
        raise UserError(
            f"{key} would add the arm {name}. Did you mean {close[0]}?",
            f"To add it, write 'arms.{name}={{{inner}: VALUE}}'.",
        )
    console.log(f"Adding the arm {name} to {', '.join(arms) or 'the study'}.")


def _check_name(name: str, section: str) -> None:
    if name in ("True", "False"):
        raise UserError(f"A name in {section} reads as {name.lower()}: quote on, off, yes and no in YAML.")
    if not NAME.fullmatch(name):
        raise UserError(
            f"{name!r} in {section} cannot name a folder and a job. Use up to 60 letters, digits and _.=+-, "
            "with a letter or digit first."
        )


def _check_without_arms(study: Study) -> None:
    """A study without arms only evaluates its baselines."""
    if not (study.baselines and study.evaluations):
        raise UserError(
            "The study has no arms. List them under `arms`, the baseline first.",
            "To train nothing, give it `baselines` and `evaluations`.",
        )
    for key in ("data", "train", "grid", "tune", "trunk", "seeds", "tuning_seeds", "stack", "primary"):
        if getattr(study, key) != getattr(Study(), key):
            raise UserError(f"{key} has no effect, because the study has no arms to train. Leave it out.")


def _check_study(study: Study) -> None:
    data = study.data
    if not study.arms:
        _check_without_arms(study)
    if not study.seeds or len(set(study.seeds)) != len(study.seeds):
        raise UserError(f"seeds is {list(study.seeds)}, and must list one or more distinct numbers.")
    if study.trunk is not None and (TRUNK in study.arms or "branch_at" in study.trunk):
        raise UserError(
            f"In a study with a trunk, no arm may be called {TRUNK}, and only arms take branch_at."
        )
    if data.validation_tokens == 0 and any(map(study.tuned_axes, study.arms)):
        raise UserError("data.validation_tokens is 0, and tuning chooses on validation. Raise it.")
    used = {location for arm in study.arms for location in study.tuned_axes(arm)}
    if unused := [axis for axis in study.tune if ("tune", axis) not in used]:
        raise UserError(f"tune.{unused[0]} has no effect, because every arm replaces it. Leave it out.")
    if unnamed := [name for name, baseline in study.baselines.items() if not baseline.model]:
        raise UserError(f"baselines.{unnamed[0]} has no model. Give a hub id or a folder.")
    if data.sources and not (data.tokenizer or data.vocab_size):
        raise UserError("data.sources needs a data.tokenizer, or a data.vocab_size to train one.")
    if data.hold_out and not data.sources:
        raise UserError("data.hold_out takes documents out of data.sources, which is empty.")
    if data.streams and data.sources:
        raise UserError("data.streams and data.sources are both set. Keep one.")

    # A key for text would be ignored in a study of streams, and the other way round.
    given = [key for key, value in asdict(data).items() if value != getattr(StudyData, key)]
    if data.streams:
        request = StreamRequest(TASKS[data.streams], *(getattr(data, key) for key in STREAM_KEYS))
        request.check("data.")
        if unread := [key for key in given if key not in ("streams", *STREAM_KEYS, "books")]:
            raise UserError(f"data.{unread[0]} is for text, and this study has data.streams. Leave it out.")
    elif data.clips or data.held_out_clips:
        raise UserError("The study names clips, and only data.streams: onset reads them.")
    elif unread := [key for key in given if key in STREAM_KEYS]:
        raise UserError(f"data.{unread[0]} is for a study with data.streams. Leave it out.")
