"""LongBench-E's examples, from the hub's zip, a copy of it, or a folder."""

import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from trapezia.data import hub
from trapezia.data.sources import Source, read_records
from trapezia.errors import UserError
from trapezia.eval.longbench.files import File, task_file
from trapezia.eval.longbench.tasks import Reference, reference_of, text_of

# The repository's loading script is refused by current `datasets`, so its archive is read directly.
REPOSITORY, ARCHIVE = "zai-org/LongBench", "data.zip"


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
    if data is not None and not data.exists():
        raise UserError(
            f"{data} does not exist. Give LongBench's {ARCHIVE}, or a folder of TASK_e.jsonl files."
        )
    source = REPOSITORY if data is None else str(data.resolve())
    if data is None or not data.is_dir():
        return _read_archive(tasks, data or stage_archive(), source)
    entries = [*data.glob("*"), *data.glob("data/*")]
    if (data / ARCHIVE).is_file() and not any(task_file(task, entries) for task in tasks):
        return _read_archive(tasks, data / ARCHIVE, source)
    files = _files(tasks, entries, data)
    examples = {
        task: _examples(task, read_records(Source((str(file),))), str(file)) for task, file in files.items()
    }
    return Benchmark(examples, source, {task: file.name for task, file in files.items()})


def stage_archive() -> Path:
    """A staged copy is used without asking the hub, which a compute node may not reach."""
    from huggingface_hub import hf_hub_download

    if cached := _cached_archive():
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
    return _cached_archive() is not None


def _cached_archive() -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, ARCHIVE, repo_type="dataset")
    return Path(cached) if isinstance(cached, str) else None


def _read_archive(tasks: Sequence[str], path: Path, source: str) -> Benchmark:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(name): name for name in archive.namelist()}
            files = _files(tasks, list(members), path)
            examples = {}
            for task, file in files.items():
                where = f"{file} in {path}"
                examples[task] = _examples(task, _rows(archive.read(members[file]), where), where)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path} is not a whole zip archive ({error}). Give LongBench's {ARCHIVE}, or a folder."
        ) from error
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise UserError(f"{path} cannot be unpacked ({error}). Unzip it, and give the folder.") from error
    return Benchmark(examples, source, {task: file.name for task, file in files.items()})


def _rows(content: bytes, where: str) -> Iterator[Mapping[str, Any]]:
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            if line.strip():
                yield dict(json.loads(line))
        except (ValueError, TypeError) as error:
            raise UserError(f"{where}, line {number}, is not a JSON object ({error}).") from error


def _files(tasks: Sequence[str], entries: Sequence[File], place: Path) -> dict[str, File]:
    files = {task: file for task in tasks if (file := task_file(task, entries))}
    if missing := [f"{task}_e.jsonl" for task in tasks if task not in files]:
        raise UserError(
            f"{place} has no {', '.join(missing)}. Add what is missing, or name the rest with --tasks."
        )
    return files


def _examples(task: str, rows: Iterable[Mapping[str, Any]], file: str) -> list[Example]:
    examples = []
    for index, row in enumerate(rows):
        where = f"{file}, record {index + 1},"
        context, question = text_of(row, "context", where), text_of(row, "input", where)
        examples.append(Example(task, index, context, question, reference_of(task, row, where)))
    if not examples:
        raise UserError(f"{file} holds no example. Restore it, or leave {task} out of --tasks.")
    return examples
