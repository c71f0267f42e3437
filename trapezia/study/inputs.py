"""Identify what a study reads from the user's disk by its content, so that an edit under one name shows.

There are two kinds of input. An evaluation's inputs are *stamped* on its step, and an edit makes that step
due again. The inputs of preparation and training cannot be brought up to date, so `study.json` holds their
digests, and an edit is refused once something was made from them.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trapezia.config import flatten_config
from trapezia.data.digests import compute_digests, describe_change
from trapezia.data.identity import identify_source
from trapezia.data.manifest import MANIFEST
from trapezia.data.media.parts import resolve_media_path
from trapezia.data.media.stream_tasks import StreamFolder
from trapezia.data.sources import Source
from trapezia.data.tokenizer import SPECIAL_TOKENS, load_tokenizer
from trapezia.errors import UserError, is_transient
from trapezia.eval.downloads import is_on_hub
from trapezia.eval.results import fingerprint
from trapezia.eval.user_code import code_fingerprint
from trapezia.files import glob_paths
from trapezia.models.config import ModelConfig
from trapezia.models.loading import locate
from trapezia.models.own_mixers import mixer_code, mixer_digest, mixer_files
from trapezia.runs import RunFolder
from trapezia.study.folder import StudyFolder, read_record, update_record
from trapezia.study.steps import CONTENT, Action, Evaluate, MakeStreams, ReadText, Step, Train
from trapezia.train.config import absolute_path, load_config

EDITED = f"{CONTENT}edited"  # a stamp that no content has
MIXER_HINT = "If the edit leaves what the mixer computes as it was, set train.allow_edited_mixer=true. "

Digests = Mapping[str, str]  # of files, by path


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """An input may be deleted once it has served. If a step still needs it, that step says what is wrong."""
    try:
        yield
    except (UserError, OSError) as error:
        if is_transient(error):
            raise


# The inputs of evaluations


class InputReader:
    """Digests files outside a study's folder. Every run reads the same places, so each is read once."""

    def __init__(self, folder: StudyFolder) -> None:
        self._folder = folder.path.resolve()
        self._places: dict[str, Digests] = {}
        self._linked: dict[tuple[str, str], Digests] = {}

    def stamp_evaluation(self, action: Evaluate) -> dict[str, str]:
        """Give one digest for each input of an evaluation that is on this disk, and for the user's code."""
        inputs = {place: self.digest_place(place) for places in action.inputs.values() for place in places}
        inputs["files that it names"] = self.digest_linked_files(action)
        stamps = {
            place: CONTENT + fingerprint(f"{Path(path).name} {digest}" for path, digest in files.items())
            for place, files in inputs.items()
            if files
        }
        for name in action.user_code:
            with _unless_unreadable():
                stamps[name.split(",")[0].strip().rpartition(":")[0]] = f"{CONTENT}{code_fingerprint(name)}"
        return stamps

    def digest_place(self, place: str) -> Digests:
        """Digest the files of a path, a folder or a glob."""
        if place not in self._places:
            self._places[place] = compute_digests(self._list_files(place, whole_sets=False))
        return self._places[place]

    def digest_linked_files(self, action: Evaluate) -> Digests:
        """Digest what an evaluation reaches only through another file, such as clips or prompts."""
        key = action.command, repr(action.options)
        if key not in self._linked:
            digests: dict[str, str] = {}
            with _unless_unreadable():
                places = map(str, action.evaluator.linked_files(action.options))
                files = [path for place in places for path in self._list_files(place, whole_sets=False)]
                digests |= compute_digests(files)
            self._linked[key] = digests
        return self._linked[key]

    def stamp_sizes_and_times(self, place: str) -> str:
        """Give the stamp that version 0.2.0 stored for a place."""
        statuses = ((path, path.stat()) for path in self._list_files(place, whole_sets=True))
        lines = [f"{path} {status.st_size} {status.st_mtime_ns}" for path, status in statuses]
        return fingerprint(lines) if lines else ""

    def _list_files(self, place: str, *, whole_sets: bool) -> list[Path]:
        """A prepared set's manifest holds its checksums, and stands for the set unless `whole_sets`."""
        seen = set()

        def walk(path: Path) -> Iterator[Path]:
            if not path.exists() or (real := path.resolve()) in seen or real.is_relative_to(self._folder):
                return
            seen.add(real)
            if path.is_file():
                yield path
            elif not whole_sets and all((path / name).is_file() for name in (MANIFEST, SPECIAL_TOKENS)):
                yield path / MANIFEST
            elif path.is_dir():
                for entry in sorted(path.iterdir()):
                    if not entry.name.startswith(".") and entry.name != "__pycache__":
                        with _unless_unreadable():
                            yield from walk(entry)

        place = os.path.expanduser(place)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        matches = [Path(place)] if Path(place).exists() else glob_paths(place)
        return [path for match in sorted(matches, key=str) for path in walk(match)]


def mark_edited_evaluations(steps: Sequence[Step], stored: Sequence[Step], folder: StudyFolder) -> None:
    """Make an evaluation due if it reads something edited, of which its record has no digest.

    Such a record was written by an earlier version, and stays as it is until there is a change. The `stored`
    steps of `study.json` show the change, or else the sizes and times in the record do.
    """
    reader, earlier = InputReader(folder), {step.name: step.stamps for step in stored}
    for step in steps:
        record = read_record(folder.record(step.name))
        if step.trains or step.candidates or not record.key:
            continue
        edited = {}
        for place, stamp in step.stamps.items():
            recorded, listed = record.stamps.get(place, ""), earlier.get(step.name, {}).get(place, "")
            if recorded.startswith(CONTENT):
                continue
            if listed.startswith(CONTENT):
                is_same = listed == stamp
            else:
                is_same = not recorded or recorded == reader.stamp_sizes_and_times(place)
            if not is_same:
                edited[place] = EDITED
        if edited:
            update_record(folder.record(step.name), stamps={**record.stamps, **edited})


# The user's own mixer


def stamp_mixer(model: ModelConfig) -> dict[str, str]:
    """Stamp the code of a user's mixer. A queued job has a copy, and is replaced once that is out of date."""
    if model.has_own_mixer:
        with _unless_unreadable():
            return {model.mixer: CONTENT + mixer_digest(model.mixer)}
    return {}


def check_mixer_files(step: Step) -> None:
    """Refuse to start training on a mixer that was edited while this process has been running the study."""
    for mixer in step.stamps:
        for file in mixer_files(mixer).values():
            if not file.path.is_file() or file.path.read_bytes() != file.content:
                raise UserError(f"{file.path} was edited while the study ran. Undo that, and run it again.")


# The inputs of preparation and training


@dataclass(frozen=True)
class FixedInput:
    """Something of the user's that results depend on, and that no step can bring up to date."""

    key: str  # the study's setting
    place: str
    read_digests: Callable[[], Digests]

    @property
    def name(self) -> str:
        """What `study.json` and messages call it."""
        return f"{self.key} {self.place}".strip()


def check_fixed_inputs(
    steps: Sequence[Step], stored: Mapping[str, Digests], folder: StudyFolder
) -> dict[str, Digests]:
    """Refuse an input that has changed since something was made from it, and return the digests to store.

    Data on the hub is left out. A prepared set stays at its commit, and one that is prepared again is
    compared with the tokens that the runs were trained on.
    """
    inputs: dict[str, FixedInput] = {}
    readers: dict[str, list[Step]] = {}
    for step in steps:
        for each in () if step.is_smoke(folder) else _list_fixed_inputs(step.action, folder):
            inputs[each.name] = each
            readers.setdefault(each.name, []).append(step)
    digests = dict(stored)
    for name, each in inputs.items():
        now = None
        with _unless_unreadable():
            now = each.read_digests()
        if not now:
            continue
        change = describe_change(stored[name], now) if name in stored else None
        if not change or not (products := _list_products(each, folder)):
            digests[name] = now
        elif _would_mix_versions(each, readers[name]):
            hint = MIXER_HINT if each.key == "model.mixer" else ""
            raise UserError(
                f"{name} is not what {folder.path} was begun with: {change}.",
                f"{hint}Undo the change, choose another --out, or delete {_format_paths(products)}.",
            )
    return digests


def _list_fixed_inputs(action: Action | None, folder: StudyFolder) -> Iterator[FixedInput]:
    def is_users(place: str) -> bool:
        return not (is_on_hub(place) or Path(place).is_relative_to(folder.path))

    match action:
        case ReadText(source, tokenizer):
            for place in filter(is_users, source.locations):
                part = Source((place,), source.text_field, encoding=source.encoding)
                yield FixedInput("data.sources", place, partial(_digest_text, part, folder))
            if tokenizer and is_users(tokenizer):
                yield FixedInput("data.tokenizer", tokenizer, partial(_digest_tokenizer, tokenizer))
        case MakeStreams(clips, held_out_clips):
            for key, names in (("data.clips", clips), ("data.held_out_clips", held_out_clips)):
                yield FixedInput(key, "", partial(compute_digests, [*map(resolve_media_path, names)]))
        case Train(config=config):
            if config.model.has_own_mixer:
                yield FixedInput("model.mixer", config.model.mixer, partial(mixer_code, config.model.mixer))
            if config.init_from and is_users(config.init_from):
                yield FixedInput("init_from", config.init_from, partial(_digest_weights, config.init_from))
            if (books := config.probe.data) and is_users(books):
                yield FixedInput("probe.data", books, partial(_digest_text, Source((books,)), folder))


def _digest_text(source: Source, folder: StudyFolder) -> Digests:
    """The study's folder may lie among the sources, and what the study itself writes is no edit."""
    own, digests = folder.path.resolve(), identify_source(source)
    return {path: digest for path, digest in digests.items() if not Path(path).resolve().is_relative_to(own)}


def _digest_tokenizer(place: str) -> Digests:
    tokenizer = load_tokenizer(place)
    return {place: f"{tokenizer.fingerprint} {tokenizer.eos_id}"}


def _digest_weights(source: str) -> Digests:
    """Digest the checkpoint that a run would start from now, without its optimiser's state."""
    files = sorted(locate(source).iterdir())
    return compute_digests(path for path in files if path.is_file() and not path.name.startswith("."))


def _list_products(changed: FixedInput, folder: StudyFolder) -> list[Path]:
    """List all that was made from an input, also the runs of seeds that the command leaves out this time."""
    paths = (
        path
        for pattern in ("*/seed-*", "*/*/seed-*", "*/*/*/seed-*")
        for path in glob_paths(pattern, folder.runs)
    )
    runs = [run for run in map(RunFolder, paths) if run.exists()]
    if not changed.key.startswith("data."):
        names = changed.place, absolute_path(changed.place)
        return sorted(
            run.path for run in runs if flatten_config(load_config(run.config))[changed.key] in names
        )
    # An unfinished preparation guards itself, and lets the user fix a file that it has refused.
    is_prepared = (folder.data / MANIFEST).exists() or StreamFolder(folder.data).index.exists()
    if not (runs or is_prepared or folder.tokenizer.exists()):
        return []
    return [path for path in (folder.tokenizer, folder.data, folder.runs) if path.exists()]


def _would_mix_versions(changed: FixedInput, readers: Sequence[Step]) -> bool:
    """Whether going on would mix the old and the new input, or report on the old as if it were the new."""
    trainings = [step.action for step in readers if isinstance(step.action, Train)]
    if changed.key == "model.mixer":
        return not all(training.config.allow_edited_mixer for training in trainings)
    if changed.key in ("init_from", "probe.data"):  # The source may train on, and the books be scored again.
        return not all(training.run.exists() for training in trainings)
    return True


def _format_paths(paths: Sequence[Path], most: int = 4) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + more
