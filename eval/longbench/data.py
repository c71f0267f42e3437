"""LongBench-E's examples and prompts, from the user's files or downloaded.

The official prompts and generation limits are the benchmark's data too, so they are not bundled.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from string import Formatter
from typing import Any, TypeVar

from trapezia.data import hub
from trapezia.data.sources import Source, read_records
from trapezia.errors import UserError
from trapezia.eval.downloads import cache_folder, download_json
from trapezia.eval.longbench.scoring import Reference, read_reference, read_text_field
from trapezia.files import read_json

# The repository's loading script is refused by current `datasets`, so its archive is read directly.
REPOSITORY, ARCHIVE = "zai-org/LongBench", "data.zip"
PROMPTS_COMMIT = "2e00731f8d0bff23dc4325161044d0ed8af94c1e"
PROMPTS_URL = f"https://raw.githubusercontent.com/THUDM/LongBench/{PROMPTS_COMMIT}/LongBench/config"
TEMPLATES, LIMITS = PROMPT_FILES = ("dataset2prompt.json", "dataset2maxlen.json")

File = TypeVar("File", bound=PurePath)


# Examples


@dataclass(frozen=True)
class Example:
    task: str
    index: int
    context: str
    input: str
    reference: Reference

    @property
    def name(self) -> str:
        return f"{self.task}/{self.index}"


@dataclass(frozen=True)
class Benchmark:
    examples: Mapping[str, Sequence[Example]]
    source: str
    files: Mapping[str, str]  # the name of each task's file


def read_benchmark(tasks: Sequence[str], data: Path | None) -> Benchmark:
    """Read the examples of some tasks from `data`, a zip or a folder, or else from the hub."""
    if data is not None and not data.exists():
        raise UserError(
            f"{data} does not exist. Give LongBench's {ARCHIVE}, or a folder of TASK_e.jsonl files."
        )
    source = REPOSITORY if data is None else str(data.resolve())
    if data is None or not data.is_dir():
        return _read_archive(tasks, data or stage_archive(), source)
    entries = [*data.glob("*"), *data.glob("data/*")]
    if (data / ARCHIVE).is_file() and not any(find_task_file(task, entries) for task in tasks):
        return _read_archive(tasks, data / ARCHIVE, source)
    files = _find_task_files(tasks, entries, data)
    examples = {
        task: _parse_examples(task, read_records(Source((str(file),))), str(file))
        for task, file in files.items()
    }
    return Benchmark(examples, source, {task: file.name for task, file in files.items()})


def stage_archive() -> Path:
    """Download the archive. A staged copy is used without asking the hub, which a node may not reach."""
    from huggingface_hub import hf_hub_download

    if cached := _find_cached_archive():
        return cached
    if hub.is_offline():
        raise UserError(
            f"{REPOSITORY} is not staged, and HF_HUB_OFFLINE is set. Run trapezia fetch, or give --data."
        )
    download = partial(hf_hub_download, REPOSITORY, ARCHIVE, repo_type="dataset")
    try:
        return Path(hub.with_retries(download, REPOSITORY, first_contact=True))
    except OSError as error:
        raise hub.explain_error(error, f"The data set {REPOSITORY}", f"datasets/{REPOSITORY}") from error


def archive_is_staged() -> bool:
    return _find_cached_archive() is not None


def _find_cached_archive() -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, ARCHIVE, repo_type="dataset")
    return Path(cached) if isinstance(cached, str) else None


def _read_archive(tasks: Sequence[str], path: Path, source: str) -> Benchmark:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(name): name for name in archive.namelist()}
            files = _find_task_files(tasks, list(members), path)
            examples = {}
            for task, file in files.items():
                where = f"{file} in {path}"
                examples[task] = _parse_examples(
                    task, _parse_lines(archive.read(members[file]), where), where
                )
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path} is not a whole zip archive ({error}). Give LongBench's {ARCHIVE}, or a folder."
        ) from error
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise UserError(f"{path} cannot be unpacked ({error}). Unzip it, and give the folder.") from error
    return Benchmark(examples, source, {task: file.name for task, file in files.items()})


def _parse_lines(content: bytes, where: str) -> Iterator[Mapping[str, Any]]:
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            if line.strip():
                yield dict(json.loads(line))
        except (ValueError, TypeError) as error:
            raise UserError(f"{where}, line {number}, is not a JSON object ({error}).") from error


def find_task_file(task: str, files: Iterable[File]) -> File | None:
    """Find `TASK_e.jsonl`, or else `TASK.jsonl`, in any letter case, format or compression."""
    files = sorted(files)
    for stem in (f"{task}_e", task):
        pattern = re.compile(rf"{re.escape(stem)}\.(jsonl|ndjson|json|parquet)(\.(gz|zst|bz2|xz))?", re.I)
        found = [file for file in files if pattern.fullmatch(file.name)]
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} both hold {task}. Move one of them away.")
        if found:
            return found[0]
    return None


def _find_task_files(tasks: Sequence[str], entries: Sequence[File], place: Path) -> dict[str, File]:
    files = {task: file for task in tasks if (file := find_task_file(task, entries))}
    if missing := [f"{task}_e.jsonl" for task in tasks if task not in files]:
        raise UserError(
            f"{place} has no {', '.join(missing)}. Add what is missing, or name the rest with --tasks."
        )
    return files


def _parse_examples(task: str, rows: Iterable[Mapping[str, Any]], file: str) -> list[Example]:
    examples = []
    for index, row in enumerate(rows):
        where = f"{file}, record {index + 1},"
        context, question = read_text_field(row, "context", where), read_text_field(row, "input", where)
        examples.append(Example(task, index, context, question, read_reference(task, row, where)))
    if not examples:
        raise UserError(f"{file} holds no example. Restore it, or leave {task} out of --tasks.")
    return examples


# Prompts


@dataclass(frozen=True)
class Prompt:
    template: str  # with {context} and perhaps {input}
    max_new_tokens: int


def read_prompts(tasks: Sequence[str], folder: Path | None, data: Path | None) -> dict[str, Prompt]:
    """Read the prompts from `folder`, or else from beside the `data`, or else download them."""
    found = _find_prompts(folder) if folder else find_prompts_beside(data) or stage_prompts()
    if found is None:
        raise UserError(f"{folder} does not hold {TEMPLATES} and {LIMITS}. They are in LongBench's config.")
    templates, limits = read_json(found / TEMPLATES), read_json(found / LIMITS)
    for task in tasks:
        if not _is_template(templates.get(task)):
            raise UserError(
                f"{found / TEMPLATES} needs a text for {task} with {{context}}, and perhaps {{input}}."
            )
        if type(limits.get(task)) is not int or limits[task] < 1:
            raise UserError(f"{found / LIMITS} needs a whole number of tokens for {task}, of 1 or more.")
    return {task: Prompt(templates[task], limits[task]) for task in tasks}


def find_prompts_beside(data: Path | None) -> Path | None:
    """Return the folder of the prompts, if they lie with the data."""
    return None if data is None else _find_prompts(data if data.is_dir() else data.parent)


def prompts_are_staged() -> bool:
    return _find_prompts(_prompts_cache()) is not None


def stage_prompts() -> Path:
    for name in PROMPT_FILES:
        download_json(
            f"{PROMPTS_URL}/{name}",
            _prompts_cache() / name,
            "give --prompts a folder with LongBench's config",
        )
    return _prompts_cache()


def _prompts_cache() -> Path:
    return cache_folder("longbench-prompts") / PROMPTS_COMMIT


def _find_prompts(folder: Path) -> Path | None:
    """Find the prompts in the folder itself, or where a checkout of LongBench has them."""
    places = folder, folder / "config", folder / "LongBench" / "config"
    return next((place for place in places if all((place / name).is_file() for name in PROMPT_FILES)), None)


def _is_template(text: object) -> bool:
    try:
        fields = {part[1:] for part in Formatter().parse(text)} if isinstance(text, str) else set()
    except ValueError:
        return False
    return fields - {(None, None, None), ("input", "", None)} == {("context", "", None)}
