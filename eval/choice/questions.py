"""Read multiple-choice questions about clips: MVBench's, Video-MME's, or those with a `content` list."""

import math
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.data.formats import NOT_UNICODE, BadRecord, find_invalid, match_columns
from trapezia.data.media.documents import parse_content
from trapezia.data.media.parts import MEDIA_TYPES, MediaPart, resolve_media_path
from trapezia.data.readers import Reader
from trapezia.data.sources import list_local_files, make_absolute
from trapezia.errors import UserError, is_transient
from trapezia.eval.choice import benchmarks, staging
from trapezia.eval.choice.benchmarks import MVBENCH, VIDEO_MME, Benchmark
from trapezia.eval.job import spread
from trapezia.files import glob_paths

CHOICE_TEMPLATE = "Question: {question}\nAnswer:"
MAX_CANDIDATES = 1_000
LETTERS = string.ascii_uppercase
LETTER_PREFIX = re.compile(r"\(?([A-Z])[.)]\s*(?=\S)")
CLIP_SUFFIXES = (".mp4", ".MP4", ".mkv")  # for a name that has none


@dataclass(frozen=True)
class Question:
    """A prompt with media, its candidates, and the index of the right one."""

    name: str
    task: str
    where: str  # the file and the line
    opening: Sequence[str | MediaPart]  # up to the end of the last clip
    text: str  # what follows that, before a candidate
    stem: str  # the same without the template
    options: Sequence[str]  # as they are listed, without their letters
    option: int  # the index of the right one
    benchmark: Benchmark | None

    @property
    def candidates(self) -> list[str]:
        """The options, of which one that is listed twice counts once."""
        return list(dict.fromkeys(self.options))

    @property
    def answer(self) -> int:
        """The index of the right candidate."""
        return self.candidates.index(self.options[self.option])

    @property
    def clips(self) -> list[MediaPart]:
        return [part for part in self.opening if isinstance(part, MediaPart)]


@dataclass(frozen=True)
class _Entry:
    """A record whose clips have not yet been looked for."""

    name: str
    task: str
    where: str
    file: Path
    record: Mapping[str, Any]
    benchmark: Benchmark | None


class _MissingClip(UserError):
    pass


def read_questions(
    locations: Sequence[str],
    clips: Sequence[Path] = (),
    template: str = CHOICE_TEMPLATE,
    limit: int | None = None,
    encoding: str | None = None,
) -> list[Question]:
    """Read at most `limit` questions of each task. Clips lie in the `clips` folders, or near their file.

    A location is a file, a folder or a glob, the top folder of a benchmark, or its name on the hub.
    """
    entries, places = [], defaultdict[str, list[int]](list)
    for path, where, record in _read_records(locations, encoding):
        with name_record_in_errors(where):
            task, benchmark = _find_task(record, path)
        entries.append(_Entry(f"{task}/{len(places[task])}", task, where, path, record, benchmark))
        places[task].append(len(entries) - 1)
    ntu = [entries[place] for place in places.get(benchmarks.NTU_TASK, ())]
    if ntu and len(places) > 1 and all(_lacks_clip(entry, clips) for entry in ntu):
        console.warn(benchmarks.NTU_ADVICE)
        del places[benchmarks.NTU_TASK]
    questions = []
    for place in sorted(place for own in places.values() for place in spread(own, limit)):
        with name_record_in_errors(entries[place].where):
            questions.append(_read_question(entries[place], clips, template))
    if not questions:
        raise UserError(f"{' '.join(locations)} holds no questions.")
    return questions


@contextmanager
def name_record_in_errors(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{where}: {error}") from error


# Records


def _read_records(locations: Sequence[str], encoding: str | None) -> Iterator[tuple[Path, str, Any]]:
    """Yield each question's file, place and record. A video's `questions` inherit its fields."""
    listed = (file for location in locations for own in _expand(location) for file in list_local_files(own))
    for file in {Path(file.name).resolve(): file for file in listed}.values():
        with file.open() as stream:
            for where, record in Reader(encoding).rows(file.name, stream, None):
                if not isinstance(record, dict) or not isinstance(
                    nested := _get_field(record, "questions"), list
                ):
                    yield Path(file.name), where, record
                    continue
                for number, each in enumerate(nested, start=1):
                    merged = record | each if isinstance(each, dict) else each
                    yield Path(file.name), f"{where}, question {number}", merged


def _expand(location: str) -> list[str]:
    """Put a benchmark's files of questions in the place of its top folder or its name on the hub."""
    folder = staging.stage(*found) if (found := staging.find_on_hub(location)) else make_absolute(location)
    return list(map(str, benchmarks.list_question_files(folder))) or [str(folder) if found else location]


def _find_task(record: Any, path: Path) -> tuple[str, Benchmark | None]:
    """Video-MME is reported by duration, so its durations are its tasks."""
    if not isinstance(record, dict):
        raise UserError(f"{record.cause if isinstance(record, BadRecord) else 'it is not a JSON object'}.")
    task = _get_field(record, "task")
    duration = str(_get_field(record, "duration", "duration_category")).strip().lower()
    if duration in VIDEO_MME.tasks and _get_field(record, "candidates") is None:
        return _require_text(task or duration, "task"), VIDEO_MME
    task = _require_text(task or path.name.split(".")[0], "task")
    return task, MVBENCH if task in MVBENCH.tasks else None


def _read_question(entry: _Entry, clips: Sequence[Path], template: str) -> Question:
    record = entry.record
    question, content = _get_field(record, "question"), _get_field(record, "content")
    parts: list[str | MediaPart] = [*_read_clips(entry, clips)]
    if content is not None:
        parts += parse_content(content, (clips or [entry.file.parent])[0])
    if not parts:
        raise UserError(f"it has no video, image, audio or content (its fields: {_list_fields(record)}).")
    text = ""
    while parts and isinstance(last := parts[-1], str):
        parts, text = parts[:-1], last + text
    stem = text
    if question is not None or content is None:
        if question is None and "{question}" in template:
            raise UserError(
                f"it has no question (its fields: {_list_fields(record)}). Add one, or change --template."
            )
        asked = "" if question is None else _require_text(question, "question")
        text += "\n" if text[-1:].strip() else ""
        text, stem = text + template.replace("{question}", asked), text + asked
    options, option = _read_options(record)
    return Question(entry.name, entry.task, entry.where, parts, text, stem, options, option, entry.benchmark)


# Options


def _read_options(record: Mapping[str, Any]) -> tuple[list[str], int]:
    """Return the options without their letters, and the index of the right one."""
    listed, answer = _get_field(record, "candidates", "options", "choices"), _get_field(record, "answer")
    if not isinstance(listed, list) or answer is None:
        raise UserError(f"it needs a list of candidates and an answer (its fields: {_list_fields(record)}).")
    options, answer = [_require_text(each, "candidate") for each in listed], _require_text(answer, "answer")
    index = None
    if _get_field(record, "candidates") is None and any(map(LETTER_PREFIX.match, options)):
        options, index = _read_lettered(options, answer)
    if not 2 <= (count := len(set(options))) <= MAX_CANDIDATES:
        raise UserError(f"it has {count:,} different candidates, and needs 2 to {MAX_CANDIDATES:,}.")
    if index is not None:
        return options, index
    if len(matches := match_columns(dict.fromkeys(options), answer)) != 1:
        raise UserError(
            f"its answer, {answer[:60]!r}, is not a candidate. Give its text, not a letter or an index."
        )
    # Of two equal options, MVBench's notebook takes the later.
    return options, len(options) - 1 - options[::-1].index(matches[0])


def _read_lettered(options: Sequence[str], answer: str) -> tuple[list[str], int | None]:
    """Take the letters off options such as "A. Apples.", and find the answer unless it is a bare text."""
    letters = LETTERS[: len(options)]
    found = [match[1] if (match := LETTER_PREFIX.match(option)) else "" for option in options]
    if sorted(found) == list(letters):  # They may be listed in another order.
        options, found = [options[found.index(letter)] for letter in letters], list(letters)
    bare = [
        LETTER_PREFIX.sub("", option, count=1) if letter == LETTERS[place : place + 1] != "" else option
        for place, (option, letter) in enumerate(zip(options, found, strict=True))
    ]
    if answer in options:
        return bare, options.index(answer)
    if len(letter := answer.strip("().").upper()) == 1 and letter in letters:
        return bare, letters.index(letter)
    if not match_columns(bare, answer):
        raise UserError(f"its answer, {answer[:60]!r}, is not one of its letters, A to {letters[-1]}.")
    return bare, None


# Clips


def _read_clips(entry: _Entry, clips: Sequence[Path]) -> Iterator[MediaPart]:
    record = entry.record
    names = {kind: [name] for kind in MEDIA_TYPES if (name := _get_field(record, kind)) is not None}
    if entry.benchmark is VIDEO_MME and "video" not in names:
        address = benchmarks.YOUTUBE_ID.search(str(_get_field(record, "url")))
        known = _get_field(record, "videoID"), address and address[1], _get_field(record, "video_id")
        names |= {"video": given} if (given := [name for name in known if name is not None]) else {}
    for kind, own in names.items():
        path = _find_clip([_require_text(name, kind) for name in own], entry, clips)
        span = {} if kind == "image" else {edge: _get_field(record, edge) for edge in ("start", "end")}
        if entry.benchmark is MVBENCH and isinstance(start := span.get("start"), int | float):
            span["start"] = max(start, 0)  # as its notebook does
        [part] = parse_content({kind: str(path), **span}, Path())
        assert isinstance(part, MediaPart)
        yield _read_frame_rate(part, entry) if path.is_dir() else part


def _read_frame_rate(folder: MediaPart, entry: _Entry) -> MediaPart:
    fps = benchmarks.MVBENCH_FPS if entry.benchmark is MVBENCH else _get_field(entry.record, "fps")
    if fps is None or folder.type != "video":
        raise UserError(f"{folder.path} is a folder. If it holds a video's frames, give their rate as `fps`.")
    return replace(folder, fps=fps)


def _find_clip(names: Sequence[str], entry: _Entry, clips: Sequence[Path]) -> Path:
    """Find a file under any of its names, or else a folder of frames."""
    places = benchmarks.list_clip_folders(entry.benchmark, entry.task, entry.file, clips)
    spellings = dict.fromkeys(
        spelling
        for name in names
        for spelling in (name, name.replace("\\", "/"), *(name + suffix for suffix in CLIP_SUFFIXES))
    )
    paths = [resolve_media_path(spelling, place) for place in places for spelling in spellings]
    try:
        if found := next(filter(Path.is_file, paths), None) or next(filter(Path.is_dir, paths), None):
            return found
    except OSError as error:  # A name may be too long to be a file's.
        if is_transient(error):
            raise
    searched = " or ".join(map(str, [place for place in places if place.is_dir()] or places[:1]))
    hint = "Name its folder with --clips."
    if entry.benchmark and (archives := glob_paths(entry.benchmark.archives, entry.file.parent.parent)):
        hint = f"Unzip each archive in {archives[0].parent} there, or name the clips' folder with --clips."
    raise _MissingClip(f"{names[0][:200]} is not in {searched}.", hint)


def _lacks_clip(entry: _Entry, clips: Sequence[Path]) -> bool:
    with name_record_in_errors(entry.where):
        try:
            list(_read_clips(entry, clips))
        except _MissingClip:
            return True
    return False


# Fields


def _get_field(record: Mapping[str, Any], name: str, *other_names: str) -> Any:
    """Return a field, or None if it is absent, blank or NaN, which is how pandas writes a null."""
    value = next((record[key] for key in match_columns(record, name)), None)
    is_blank = (isinstance(value, str) and not value.strip()) or (
        isinstance(value, float) and math.isnan(value)
    )
    if value is None or is_blank:
        return _get_field(record, *other_names) if other_names else None
    return value


def _require_text(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise UserError(f"its {what} is {repr(value)[:60]}, and must be text.")
    if find_invalid(str(value)) is not None:
        raise UserError(f"{NOT_UNICODE.cause}.")
    return str(value).strip()


def _list_fields(record: Mapping[str, Any]) -> str:
    return ", ".join(repr(key[:40]) for key in list(record)[:20]) or "none"
