"""The settings of a study, from presets, YAML files and overrides. Imports no torch."""

import difflib
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trapezia.config import (
    Presets,
    list_settings,
    name_file_in_errors,
    parse_settings,
    parse_value,
    parse_yaml,
)
from trapezia.data.media.stream_tasks import TASKS, TEST_STREAMS, TRAIN_STREAMS, StreamRequest
from trapezia.errors import UserError
from trapezia.eval.results import slug
from trapezia.train import config as training

PRESETS = Path(__file__).parent / "presets"
EARLIER = PRESETS / "earlier"  # NAME@VERSION.yaml extends the preset NAME, and restores that version's recipe
_PRESETS = Presets(PRESETS, "study preset")
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.=+-]{0,59}")  # safe in a path, a job's name and a shell
OWNED_BY_STUDY = ("run_dir", "seed", "arm", "group", "stop_at")
STREAM_FLAGS = ("clips", "held_out_clips", "train_streams", "test_streams")
SECTIONS = ("data", "train", "arms", "grid", "evaluations")
SCALARS: dict[str, Any] = {"seeds": tuple[int, ...], "smoke": bool, "parallel": int}

# Dotted keys of a training config, with `extends` (what they are laid over) and `ranks`.
Overrides = dict[str, Any]
Place = tuple[str, ...]  # in a study's file, such as ("grid", axis, cell)
COMMAND_LINE = sys.maxsize  # as an origin, later than any file


@dataclass(frozen=True)
class StudyData:
    """The text or streams that a study prepares, for those runs that name no data of their own.

    Args:
        sources: As `trapezia prepare` takes them, or python-stdlib.
        text_field: The field that holds a record's text.
        subset: The subset of a hub data set.
        split: The split of a hub data set.
        revision: The revision of a hub data set.
        tokenizer: A tokenizer's file or hub id.
        vocab_size: Without a tokenizer, the size of the one to train on the sources.
        max_tokens: Most training tokens to prepare.
        validation_tokens: Tokens to set aside for validation.
        parts: Jobs that share the preparation.
        books: Long documents for the evaluators that would read PG-19.
        hold_out: Instead, take this many long documents out of a sample of the sources.
        streams: In place of text, the task of `trapezia aperture streams`.
        clips: Videos for its training streams.
        held_out_clips: Videos for its test streams.
        train_streams: Streams to train on.
        test_streams: Streams of each test, and for validation.
        encoding: That of the sources' files, if not UTF-8.
    """

    sources: tuple[str, ...] = ()
    text_field: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    vocab_size: int | None = None
    max_tokens: int | None = None
    validation_tokens: int | None = None
    parts: int = 1
    books: str | None = None
    hold_out: int = 0
    streams: Literal["onset", "rate"] | None = None
    clips: tuple[str, ...] = ()
    held_out_clips: tuple[str, ...] = ()
    train_streams: int = TRAIN_STREAMS
    test_streams: int = TEST_STREAMS
    encoding: str | None = None

    @property
    def stream_request(self) -> StreamRequest:
        task = TASKS[str(self.streams)]
        return StreamRequest(task, self.clips, self.held_out_clips, self.train_streams, self.test_streams)


@dataclass(frozen=True)
class Study:
    data: StudyData = field(default_factory=StudyData)
    train: Overrides = field(default_factory=dict)
    arms: Mapping[str, Overrides] = field(default_factory=dict)  # the baseline first
    grid: Mapping[str, Mapping[str, Overrides]] = field(default_factory=dict)  # axis -> value's name
    seeds: tuple[int, ...] = (42,)
    evaluations: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # command, ranks, flags
    smoke: bool = False
    parallel: int = 1
    # For each key at its place, the number of the last file to set it, with the one that is extended first.
    origins: Mapping[Place, int] = field(default_factory=dict, compare=False, repr=False)


def preset_names() -> list[str]:
    return _PRESETS.names()


def editions_of(source: str | Path) -> list[Path]:
    """The earlier recipes of a preset, or of those that a file extends."""
    presets = [path.stem for path, _ in _PRESETS.read_layers(source) if path.parent == PRESETS]
    return [edition for name in presets for edition in sorted(EARLIER.glob(f"{name}@*.yaml"))]


def load_study(
    source: str | Path, overrides: Mapping[str, Any] | None = None, edition: Path | None = None
) -> Study:
    """Read a preset or a YAML file, and lay overrides over it. An edition takes the place of its preset."""
    layers = _PRESETS.read_layers(source)
    if edition:
        *shared, own = _PRESETS.read_layers(edition)
        layers.insert(len(shared), own)
    values: dict[str, Any] = {section: {} for section in SECTIONS}
    origins: dict[Place, int] = {}
    for number, (path, tree) in enumerate(layers):
        with name_file_in_errors(path):
            for key, value in tree.items():
                _lay(values, str(key), value, path.parent)
                origins |= dict.fromkeys(_places_set_by(str(key), value), number)
    for key, value in (overrides or {}).items():
        _lay(values, key, value, Path())
        origins |= dict.fromkeys(_places_set_by(key, value), COMMAND_LINE)
    study = Study(data=StudyData(**values.pop("data")), origins=origins, **values)
    _check(study)
    return study


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE words as overrides. A value in brackets or braces is YAML, and any other is text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write KEY=VALUE, as in train.steps=100.")
        is_yaml = text.startswith(("[", "{")) or text in ("null", "true", "false")
        overrides[key] = parse_yaml(f"value: {text}", f"--set {key}")["value"] if is_yaml else text
    return overrides


def typed_settings(section: type, tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The keys of a flat dataclass. Where a list of text is due, one text is one item, spaces and all."""
    keys, typed = list_settings(section), {}
    for name, value in tree.items():
        _require_known(str(name), keys, prefix)
        if keys[name].type == tuple[str, ...] and not isinstance(value, list | tuple):
            value = [] if value is None else [value]
        typed[name] = parse_value(prefix + name, keys[name].type, value)
    return typed


def _lay(values: dict[str, Any], key: str, value: Any, folder: Path) -> None:
    """`data` and `train` merge. The other sections are replaced, unless a dotted key edits one entry."""
    section, _, rest = key.partition(".")
    _require_known(key if section in SCALARS else section, (*SECTIONS, *SCALARS))
    if section in SCALARS:
        values[section] = parse_value(section, SCALARS[section], value)
        return
    tree = {rest: value} if rest else _mapping(section, value)
    if section == "data":
        values[section] |= typed_settings(StudyData, tree, "data.")
    elif section == "train":
        values[section] |= _overrides(section, tree, folder)
    elif not rest:
        values[section] = {name: _entry(section, name, entry, folder) for name, entry in tree.items()}
    elif section != "grid" and "." in rest:
        name, _, inner = rest.partition(".")
        values[section][name] = values[section].get(name, {}) | _entry(section, name, {inner: value}, folder)
    elif value is None:
        _require_known(rest, values[section], f"{section}.")
        del values[section][rest]
    else:
        values[section][rest] = _entry(section, rest, value, folder)


def _places_set_by(key: str, value: Any) -> Iterator[Place]:
    """Of the keys of `data` and of training that one line sets. A null only removes."""
    alone: dict[str, Any] = {section: {} for section in SECTIONS}
    if value is not None:
        _lay(alone, key, value, Path())
    yield from ((section, name) for section in ("data", "train") for name in alone[section])
    yield from (("arms", arm, name) for arm, settings in alone["arms"].items() for name in settings)
    for axis, cells in alone["grid"].items():
        yield from (("grid", axis, cell, name) for cell, settings in cells.items() for name in settings)


def _entry(section: str, name: str, value: Any, folder: Path) -> dict[str, Any]:
    place = f"{section}.{_checked_name(name, section)}"
    if section == "evaluations":
        return {flag.lstrip("-"): item for flag, item in _mapping(place, value).items()}
    if section == "arms":
        return _overrides(place, value, folder)
    if isinstance(value, list):
        cells = {slug(f"{name.split('.')[-1]}={item}"): {name: item} for item in value}
    else:
        cells = dict(value) if isinstance(value, Mapping) else {}
    if not cells or len(cells) != len(value):
        raise UserError(f"{place} must list distinct values of that setting, or map names to settings.")
    return {
        _checked_name(str(cell), place): _overrides(f"{place}.{cell}", settings, folder)
        for cell, settings in cells.items()
    }


def _overrides(place: str, value: Any, folder: Path) -> Overrides:
    tree, own = _mapping(place, value), {}
    try:
        if "ranks" in tree:
            own["ranks"] = parse_value("ranks", int, tree.pop("ranks"))
        if "extends" in tree:
            base = str(tree.pop("extends"))
            is_preset = base.lower() in training.preset_names()
            own["extends"] = base.lower() if is_preset else str(folder / Path(base).expanduser())
        settings = parse_settings(training.TrainConfig, tree)
    except UserError as error:
        raise UserError(f"In {place}, {error}") from error
    if owned := [key for key in OWNED_BY_STUDY if key in settings]:
        raise UserError(f"{place} sets {owned[0]}, which the study gives each run. Leave it out.")
    return own | settings


def _mapping(place: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UserError(f"{place} is {value!r}, and must hold `key: value` lines.")
    return {str(key): item for key, item in (value or {}).items()}


def _checked_name(name: str, place: str) -> str:
    if name in ("True", "False"):
        raise UserError(f"A name in {place} reads as {name.lower()}: quote on, off, yes and no in YAML.")
    if not NAME.fullmatch(name):
        raise UserError(
            f"{name!r} in {place} cannot name a folder and a job. Use up to 60 letters, digits and _.=+-, "
            "with a letter or digit first."
        )
    return name


def _require_known(name: str, known: Collection[str], prefix: str = "") -> None:
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, n=1)
        advice = f"Did you mean {prefix}{close[0]}?" if close else f"Choose from: {', '.join(known)}."
        raise UserError(f"{prefix}{name} is not a setting. {advice}")


def _check(study: Study) -> None:
    data = study.data
    if not study.arms:
        raise UserError("The study has no arms. List them under `arms`, the baseline first.")
    if not study.seeds or len(set(study.seeds)) != len(study.seeds):
        raise UserError(f"seeds is {list(study.seeds)}, and must list one or more distinct numbers.")
    counts = {"parallel": study.parallel, "data.parts": data.parts, "data.max_tokens": data.max_tokens}
    for key, count in counts.items():
        if count is not None and count < 1:
            raise UserError(f"{key} is {count}, and must be at least 1.")
    if data.hold_out < 0:
        raise UserError(f"data.hold_out is {data.hold_out}, and must not be negative.")
    if data.sources and not (data.tokenizer or data.vocab_size):
        raise UserError("data.sources needs a data.tokenizer, or a data.vocab_size to train one of.")
    if data.hold_out and not data.sources:
        raise UserError("data.hold_out takes documents out of data.sources, which is empty.")
    if data.streams and data.sources:
        raise UserError("data.streams and data.sources are both set. Keep one.")
    _check_kind_of_data(data)


def _check_kind_of_data(data: StudyData) -> None:
    """A key of the other kind would be ignored."""
    given = [key for key, value in asdict(data).items() if value != getattr(StudyData, key)]
    if data.streams:
        data.stream_request.check("data.")
        if unread := [key for key in given if key not in ("streams", *STREAM_FLAGS, "books")]:
            raise UserError(f"data.{unread[0]} is for text, and this study has data.streams. Leave it out.")
    elif data.clips or data.held_out_clips:
        raise UserError("The study names clips, and only data.streams: onset reads them.")
    elif unread := [key for key in given if key in STREAM_FLAGS]:
        raise UserError(f"data.{unread[0]} is for a study with data.streams. Leave it out.")
