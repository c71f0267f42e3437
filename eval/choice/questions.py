"""Read multiple-choice questions about clips, in MVBench's layout or with a `content` list."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.data.formats import NOT_UNICODE, BadRecord, find_invalid, match_columns
from trapezia.data.media.documents import parse_content
from trapezia.data.media.parts import MEDIA_TYPES, MediaPart, resolve_media_path
from trapezia.data.readers import Reader
from trapezia.data.sources import list_local_files
from trapezia.errors import UserError, is_transient
from trapezia.eval.job import spread

CHOICE_TEMPLATE = "Question: {question}\nAnswer:"
MAX_CANDIDATES = 1_000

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
    """A prompt with media, its candidates, and the index of the right one."""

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
    """Read at most `limit` questions of each task. Clips lie in the `clips` folders, or beside their file."""
    records, places = [], defaultdict[str, list[int]](list)
    for path, where, record in _read_records(locations, encoding):
        with _name_record_in_errors(where):
            if not isinstance(record, dict):
                cause = record.cause if isinstance(record, BadRecord) else "it is not a JSON object"
                raise UserError(f"{cause}.")
            task = _require_text(_get_field(record, "task") or path.name.split(".")[0], "task")
        records.append((f"{task}/{len(places[task])}", task, path, where, record))
        places[task].append(len(records) - 1)
    questions = []
    for place in sorted(place for own in places.values() for place in spread(own, limit)):
        name, task, path, where, record = records[place]
        with _name_record_in_errors(where):
            opening, text = _read_prompt(record, task, template, clips or [path.parent])
            questions.append(Question(name, task, where, opening, text, *_read_choices(record)))
    if not questions:
        raise UserError(f"{' '.join(locations)} holds no questions.")
    return questions


@contextmanager
def _name_record_in_errors(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _read_records(locations: Sequence[str], encoding: str | None) -> Iterator[tuple[Path, str, Any]]:
    files = {Path(file.name).resolve(): file for location in locations for file in list_local_files(location)}
    for file in files.values():
        with file.open() as stream:
            for where, record in Reader(encoding).rows(file.name, stream, None):
                yield Path(file.name), where, record


def _read_prompt(
    record: Mapping[str, Any], task: str, template: str, folders: Sequence[Path]
) -> tuple[list[str | MediaPart], str]:
    question, content = _get_field(record, "question"), _get_field(record, "content")
    parts: list[str | MediaPart] = []
    for kind in MEDIA_TYPES:
        if (name := _get_field(record, kind)) is not None:
            span = {} if kind == "image" else {edge: _get_field(record, edge) for edge in ("start", "end")}
            parts += parse_content(
                {kind: str(_find_clip(_require_text(name, kind), task, folders)), **span}, Path()
            )
    if content is not None:
        parts += parse_content(content, folders[0])
    if not parts:
        raise UserError(f"it has no video, image, audio or content (its fields: {_list_fields(record)}).")
    text = ""
    while parts and isinstance(last := parts[-1], str):
        parts, text = parts[:-1], last + text
    if question is None and content is not None:
        return parts, text
    if question is None and "{question}" in template:
        raise UserError(
            f"it has no question (its fields: {_list_fields(record)}). Add one, or change --template."
        )
    asked = template.replace("{question}", "" if question is None else _require_text(question, "question"))
    return parts, text + ("\n" if text[-1:].strip() else "") + asked


def _read_choices(record: Mapping[str, Any]) -> tuple[list[str], int]:
    """Return the candidates and the index of the answer. A candidate that is listed twice counts once."""
    listed, answer = _get_field(record, "candidates"), _get_field(record, "answer")
    if not isinstance(listed, list) or answer is None:
        raise UserError(f"it needs a list of candidates and an answer (its fields: {_list_fields(record)}).")
    candidates = list(dict.fromkeys(_require_text(each, "candidate") for each in listed))
    if not 2 <= len(candidates) <= MAX_CANDIDATES:
        raise UserError(
            f"it has {len(candidates):,} different candidates, and needs 2 to {MAX_CANDIDATES:,}."
        )
    answer = _require_text(answer, "answer")
    if len(matches := match_columns(candidates, answer)) != 1:
        raise UserError(
            f"its answer, {answer[:60]!r}, is not a candidate. Give its text, not a letter or an index."
        )
    return candidates, candidates.index(matches[0])


def _find_clip(name: str, task: str, folders: Sequence[Path]) -> Path:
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


def _get_field(record: Mapping[str, Any], name: str) -> Any:
    """Return a field, or None if it is absent, blank or NaN, which is how pandas writes a null."""
    value = next((record[key] for key in match_columns(record, name)), None)
    is_blank = (isinstance(value, str) and not value.strip()) or (
        isinstance(value, float) and math.isnan(value)
    )
    return None if is_blank else value


def _require_text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise UserError(f"its {what} is {repr(value)[:60]}, and must be text.")
    if find_invalid(str(value)) is not None:
        raise UserError(f"{NOT_UNICODE.cause}.")
    return str(value).strip()


def _list_fields(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:20]) or "none"
