"""Holding a study to the content of the inputs that it was begun with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trapezia.config import flatten_config as to_flat
from trapezia.data.digests import compute_digests, describe_change
from trapezia.data.identity import identify_source
from trapezia.data.manifest import MANIFEST
from trapezia.data.media.parts import resolve_media_path
from trapezia.data.media.stream_tasks import StreamFolder
from trapezia.data.sources import Source
from trapezia.data.tokenizer import load_tokenizer
from trapezia.errors import UserError
from trapezia.files import glob_paths
from trapezia.models.loading import locate
from trapezia.models.own_mixers import mixer_code, mixer_files
from trapezia.runs import RunFolder
from trapezia.study.folder import StudyFolder
from trapezia.study.inputs import on_hub
from trapezia.study.stamps import Digests, Stamps, unless_unreadable
from trapezia.study.steps import (
    ALLOW_EDITED,
    CONTENT,
    Step,
    flag_value,
    flag_values,
    operands,
    read_record,
    run_of_command,
    update_record,
)
from trapezia.train.config import absolute_path as absolute
from trapezia.train.config import load_config

EDITED = f"{CONTENT}edited"  # a stamp that no content has
MIXER_ADVICE = "If the edit leaves what the mixer computes as it was, set train.allow_edited_mixer=true. "


@dataclass(frozen=True)
class Input:
    """Something of the user's that results depend on, and that no step can bring up to date."""

    key: str  # the study's setting
    place: str
    read: Callable[[], Digests]

    @property
    def name(self) -> str:
        return f"{self.key} {self.place}".strip()


def check_inputs(
    steps: Sequence[Step], stored: Mapping[str, Digests], folder: StudyFolder
) -> dict[str, Digests]:
    """Refuse an input that has changed since something was made from it. Returns the digests to store.

    Data on the hub is left out: a prepared set stays at its commit, and one that is prepared again is held
    to the runs' tokens.
    """
    inputs: dict[str, Input] = {}
    readers: dict[str, list[Step]] = {}
    for step in steps:
        for each in () if step.is_smoke(folder) else _inputs_of(step, folder):
            inputs[each.name] = each
            readers.setdefault(each.name, []).append(step)
    digests = dict(stored)
    for name, each in inputs.items():
        now = None
        with unless_unreadable():
            now = each.read()
        if not now:
            continue
        change = describe_change(stored[name], now) if name in stored else None
        if not change or not (made := _made_from(each, folder)):
            digests[name] = now
        elif _is_bound(each, readers[name]):
            advice = MIXER_ADVICE if each.key == "model.mixer" else ""
            raise UserError(
                f"{name} is not what {folder.path} was begun with: {change}. {advice}"
                f"Undo the change, choose another --out, or delete {_listed(made)}."
            )
    return digests


def check_mixer_files(step: Step) -> None:
    """Refuse to train on a mixer that was edited while this process has been running the study."""
    for mixer in step.stamps:
        for file in mixer_files(mixer).values():
            if not file.path.is_file() or file.path.read_bytes() != file.content:
                raise UserError(f"{file.path} was edited while the study ran. Undo that, and run it again.")


def mark_edited_evaluations(steps: Sequence[Step], stored: Sequence[Step], folder: StudyFolder) -> None:
    """Make an evaluation due if it reads something edited of which its record has no digest.

    Such records are an earlier version's, and stay as they are until there is a change. The digests
    that `study.json` held, which are `stored`, tell of it; or else the record's sizes and times.
    """
    stamps, earlier = Stamps(folder), {step.name: step.stamps for step in stored}
    for step in steps:
        record = read_record(path := folder.record(step.name))
        edited = {}
        for place, stamp in step.stamps.items() if record.key and not step.trains else ():
            recorded, listed_as = record.stamps.get(place, ""), earlier.get(step.name, {}).get(place, "")
            if recorded.startswith(CONTENT):
                continue
            if listed_as.startswith(CONTENT):
                is_same = listed_as == stamp
            else:
                is_same = not recorded or recorded == stamps.sizes_and_times(place)
            if not is_same:
                edited[place] = EDITED
        if edited:
            update_record(path, stamps={**record.stamps, **edited})


def _listed(paths: Sequence[Path], most: int = 4) -> str:
    more = f" and {len(paths) - most:,} more" if len(paths) > most else ""
    return ", ".join(map(str, paths[:most])) + more


def _inputs_of(step: Step, folder: StudyFolder) -> Iterator[Input]:
    command, stamps = step.command, Stamps(folder)

    def own(flag: str) -> str | None:
        place = flag_value(command, flag)
        return place if place and _is_users(place, folder) else None

    def text(place: str, *options: str | None) -> Digests:
        return stamps.outside(identify_source(Source((place,), options[0], encoding=options[1])))

    if command[0] in ("tokenizer", "prepare"):
        options = flag_value(command, "--text_field"), flag_value(command, "--encoding")
        for place in operands(command[1:]):
            if _is_users(place, folder):
                yield Input("data.sources", place, partial(text, place, *options))
        if tokenizer := own("--tokenizer"):
            yield Input("data.tokenizer", tokenizer, partial(_tokenizer_digests, tokenizer))
    elif step.trains:
        if ":" in (mixer := flag_value(command, "--model.mixer") or ""):
            yield Input("model.mixer", mixer, partial(mixer_code, mixer))
        if source := own("--init_from"):
            yield Input("init_from", source, partial(_weight_digests, source))
        if books := own("--probe.data"):
            yield Input("probe.data", books, partial(text, books, None, None))
    elif list(command[:2]) == ["aperture", "streams"]:
        for flag in ("clips", "held_out_clips"):
            clips = [resolve_media_path(clip) for clip in flag_values(command, f"--{flag}")]
            yield Input(f"data.{flag}", "", partial(compute_digests, clips))


def _is_users(place: str, folder: StudyFolder) -> bool:
    return not (on_hub(place) or Path(place).is_relative_to(folder.path))


def _tokenizer_digests(place: str) -> Digests:
    tokenizer = load_tokenizer(place)
    return {place: f"{tokenizer.fingerprint} {tokenizer.eos_id}"}


def _weight_digests(source: str) -> Digests:
    """Of the checkpoint that a run would start from now, less its optimiser's state."""
    files = sorted(locate(source).iterdir())
    return compute_digests(path for path in files if path.is_file() and not path.name.startswith("."))


def _made_from(changed: Input, folder: StudyFolder) -> list[Path]:
    """All that is on disk of it, also the runs of seeds that the command leaves out this time."""
    runs = [
        RunFolder(path) for pattern in ("*/seed-*", "*/*/seed-*") for path in glob_paths(pattern, folder.runs)
    ]
    runs = [run for run in runs if run.exists()]
    if not changed.key.startswith("data."):
        names = changed.place, absolute(changed.place)
        return sorted(run.path for run in runs if to_flat(load_config(run.config))[changed.key] in names)
    # An unfinished preparation guards itself, and lets the user fix a file that it has refused.
    is_prepared = (folder.data / MANIFEST).exists() or StreamFolder(folder.data).index.exists()
    if not (runs or is_prepared or folder.tokenizer.exists()):
        return []
    return [path for path in (folder.tokenizer, folder.data, folder.runs) if path.exists()]


def _is_bound(changed: Input, readers: Sequence[Step]) -> bool:
    """Whether going on would mix the old and the new, or report on the old as if it were the new."""
    if changed.key == "model.mixer":
        return any(flag_value(step.command, ALLOW_EDITED) != "true" for step in readers)
    if changed.key in ("init_from", "probe.data"):  # The source may train on, and the books be re-scored.
        return any(run and not run.exists() for run in (run_of_command(step.command) for step in readers))
    return True
