"""Multiple-choice questions about clips, in MVBench's layout or with a `content` list."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.data.columns import match_columns
from trapezia.data.decoding import BadRecord, find_invalid
from trapezia.data.local_files import list_local_files
from trapezia.data.media.documents import parse_content
from trapezia.data.media.parts import MEDIA_TYPES, MediaPart, resolve_media_path
from trapezia.data.reading import NOT_UNICODE, Reader
from trapezia.errors import UserError, is_transient
from trapezia.eval.job import spread
from trapezia.eval.options import CHOICE_TEMPLATE

MOST_CANDIDATES = 1_000

# MVBench's records give a clip's name, and each task has its own folder under `video/`.
MVBENCH_TASKS = {
    "star/Charades_v1_480": "action_sequence action_prediction object_interaction",
    "ssv2_video": "action_antonym",
    "Moments_in_Time_Raw/videos": "fine_grained_action",
    "FunQA_test/test": "unexpected_action",
    "clevrer/video_validation": (
        "object_existence moving_direction moving_count moving_attribute counterfactual_inference"
    ),
    "perception/videos": "object_shuffle action_count state_change character_order",
    "sta/sta_video": "action_localization",
    "scene_qa/video": "scene_transition",
    "nturgbd": "fine_grained_pose",
    "vlnqa": "egocentric_navigation",
    "tvqa/frames_fps3_hq": "episodic_reasoning",
}
MVBENCH_FOLDERS = {task: folder for folder, tasks in MVBENCH_TASKS.items() for task in tasks.split()}


@dataclass(frozen=True)
class Question:
    name: str
    task: str
    where: str  # the file and the line
    opening: Sequence[str | MediaPart]  # up to the end of the last clip
    text: str  # what follows that, before a candidate
    candidates: Sequence[str]
    answer: int


def read_questions(
    locations: Sequence[str],
    clips: Sequence[Path] = (),
    template: str = CHOICE_TEMPLATE,
    limit: int | None = None,
    encoding: str | None = None,
) -> list[Question]:
    """At most `limit` of each task. Clips are looked for in the `clips` folders, or beside their file."""
    records, places = [], defaultdict[str, list[int]](list)
    for path, where, record in _records(locations, encoding):
        with _blaming(where):
            if not isinstance(record, dict):
                cause = record.cause if isinstance(record, BadRecord) else "it is not a JSON object"
                raise UserError(f"{cause}.")
            task = _text(_field(record, "task") or path.name.split(".")[0], "task")
        records.append((f"{task}/{len(places[task])}", task, path, where, record))
        places[task].append(len(records) - 1)
    questions = []
    for place in sorted(place for own in places.values() for place in spread(own, limit)):
        name, task, path, where, record = records[place]
        with _blaming(where):
            opening, text = _prompt(record, task, template, clips or [path.parent])
            questions.append(Question(name, task, where, opening, text, *_choices(record)))
    if not questions:
        raise UserError(f"{' '.join(locations)} holds no questions.")
    return questions


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _records(locations: Sequence[str], encoding: str | None) -> Iterator[tuple[Path, str, Any]]:
    files = {Path(file.name).resolve(): file for location in locations for file in list_local_files(location)}
    for file in files.values():
        with file.open() as stream:
            for where, record in Reader(encoding).rows(file.name, stream, None):
                yield Path(file.name), where, record


def _prompt(
    record: Mapping[str, Any], task: str, template: str, folders: Sequence[Path]
) -> tuple[list[str | MediaPart], str]:
    question, content = _field(record, "question"), _field(record, "content")
    parts: list[str | MediaPart] = []
    for kind in MEDIA_TYPES:
        if (name := _field(record, kind)) is not None:
            span = {} if kind == "image" else {edge: _field(record, edge) for edge in ("start", "end")}
            parts += parse_content({kind: str(_find(_text(name, kind), task, folders)), **span}, Path())
    if content is not None:
        parts += parse_content(content, folders[0])
    if not parts:
        raise UserError(f"it has no video, image, audio or content (its fields: {_listed(record)}).")
    text = ""
    while parts and isinstance(last := parts[-1], str):
        parts, text = parts[:-1], last + text
    if question is None and content is not None:
        return parts, text
    if question is None and "{question}" in template:
        raise UserError(f"it has no question (its fields: {_listed(record)}). Add one, or change --template.")
    asked = template.replace("{question}", "" if question is None else _text(question, "question"))
    return parts, text + ("\n" if text[-1:].strip() else "") + asked


def _choices(record: Mapping[str, Any]) -> tuple[list[str], int]:
    """A candidate that is listed twice counts once."""
    listed, answer = _field(record, "candidates"), _field(record, "answer")
    if not isinstance(listed, list) or answer is None:
        raise UserError(f"it needs a list of candidates and an answer (its fields: {_listed(record)}).")
    candidates = list(dict.fromkeys(_text(each, "candidate") for each in listed))
    if not 2 <= len(candidates) <= MOST_CANDIDATES:
        raise UserError(
            f"it has {len(candidates):,} different candidates, and needs 2 to {MOST_CANDIDATES:,}."
        )
    answer = _text(answer, "answer")
    if len(matches := match_columns(candidates, answer)) != 1:
        raise UserError(
            f"its answer, {answer[:60]!r}, is not a candidate. Give its text, not a letter or an index."
        )
    return candidates, candidates.index(matches[0])


def _find(name: str, task: str, folders: Sequence[Path]) -> Path:
    places = [*(folder / MVBENCH_FOLDERS[task] for folder in folders if task in MVBENCH_FOLDERS), *folders]
    spellings = dict.fromkeys([name, name.replace("\\", "/"), f"{name}.mp4"])
    paths = [resolve_media_path(spelling, place) for place in places for spelling in spellings]
    try:
        if found := next(filter(Path.is_file, paths), None):
            return found
        if frames := next(filter(Path.is_dir, paths), None):
            raise UserError(
                f"{frames} is a folder. Join its frames into a video, {frames.name}.mp4, beside it."
            )
    except OSError as error:  # A name may be too long to be a file's.
        if is_transient(error):
            raise
    raise UserError(f"{name[:200]} is not in {' or '.join(map(str, places))}. Name its folder with --clips.")


def _field(record: Mapping[str, Any], name: str) -> Any:
    """None if it is absent or blank. pandas writes a null as NaN."""
    value = next((record[key] for key in match_columns(record, name)), None)
    is_blank = (isinstance(value, str) and not value.strip()) or (
        isinstance(value, float) and math.isnan(value)
    )
    return None if is_blank else value


def _text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise UserError(f"its {what} is {repr(value)[:60]}, and must be text.")
    if find_invalid(str(value)) is not None:
        raise UserError(f"{NOT_UNICODE.cause}.")
    return str(value).strip()


def _listed(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:20]) or "none"
