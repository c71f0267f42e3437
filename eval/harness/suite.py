"""Load lm-eval's tasks by name, from the hub or from local files, and build their requests."""

import difflib
import io
import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from trapezia import console
from trapezia.data import hub
from trapezia.data.sources import Source, read_records
from trapezia.errors import UserError, is_transient, require
from trapezia.eval.downloads import cache_folder
from trapezia.eval.job import spread
from trapezia.files import Format

# Each of lm-eval's tasks in the paper, with the metric that enters their mean.
SEVEN_TASKS = {
    "lambada_openai": "acc",
    "hellaswag": "acc_norm",
    "piqa": "acc",
    "arc_easy": "acc",
    "arc_challenge": "acc_norm",
    "winogrande": "acc",
    "openbookqa": "acc",
}
TASK_CONTEXT = 2_048
TASK_BATCH_SIZE = 32
SEVEN_FOLDERS = ("lambada", "hellaswag", "piqa", "arc", "winogrande", "openbookqa")
SEED = 1234  # lm-eval's, for numpy and for drawing few-shot examples
USUAL_SPLITS = ("train", "validation", "dev", "test")
SHORT_NAMES = {"val": "validation", "valid": "validation"}
DATA_FILE = re.compile(r"(.+?)\.(jsonl|ndjson|json|parquet)(\.(gz|zst|bz2|xz))?")
STAGED = Format("trapezia.staged-task", 1)


@dataclass
class Suite:
    """The loaded tasks of one evaluation."""

    tasks: dict[str, Any] = field(default_factory=dict)  # lm-eval's Task objects; groups are expanded
    groups: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Any] = field(default_factory=dict)  # where each task's examples came from
    notes: list[str] = field(default_factory=list)
    is_editable: bool = False  # The definitions may be the user's own.

    @property
    def shots(self) -> dict[str, int]:
        """The number of examples in the prompt, for each task that is not zero-shot."""
        return {name: count for name, task in self.tasks.items() if (count := task.get_config("num_fewshot"))}


def load_suite(
    names: Sequence[str], data: Path | None = None, include_path: Path | None = None, shots: int | None = None
) -> Suite:
    """Load tasks, groups or tags by name. Without `shots`, each task keeps its own, which is mostly 0."""
    for flag, folder in (("--data", data), ("--include_path", include_path)):
        if folder is not None and not folder.is_dir():
            raise UserError(f"{flag} is {folder}, which is not a folder.")
    manager = _index_tasks(names, include_path)
    for name in names:
        if name not in manager.task_index:
            close = difflib.get_close_matches(name, manager.all_tasks)
            raise UserError(
                f"lm-eval has no task '{name}'." + (f" Is it {' or '.join(close)}?" if close else "")
            )
    suite = Suite(is_editable=include_path is not None)
    for name in names:
        if data is None:
            _add_from_hub(suite, manager, name)
        else:
            _add_from_files(suite, manager, name, data, shots)
    for name, task in suite.tasks.items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} runs generated code or needs images, and eval tasks does neither.")
        task.set_config("num_fewshot", _count_shots(task.get_config("num_fewshot"), shots))
        task.set_fewshot_seed(SEED)
    return suite


def build_requests(name: str, task: Any, limit: int | None) -> dict[int, list[Any]]:
    """Have lm-eval make the requests of at most `limit` examples, and group them by example."""
    advice = "Check its records, and --num_fewshot."
    with _as_user_error(f"lm-eval could not make prompts for {name}", advice), redirect_stderr(io.StringIO()):
        chosen = spread(range(len(task.eval_docs)), limit)  # not the first: HellaSwag is sorted by source
        task.build_all_requests(samples=None if limit is None else chosen)
    examples: dict[int, list[Any]] = {}
    for request in task.instances:
        examples.setdefault(chosen[request.doc_id], []).append(request)
    return {number: sorted(found, key=lambda request: request.idx) for number, found in examples.items()}


def _index_tasks(names: Sequence[str], include_path: Path | None) -> Any:
    """Make lm-eval's task manager. Its thousands of files take seconds to index, so try the likely first."""
    tasks = require("lm_eval.tasks", "lm-eval")
    own = [include_path] if include_path else []
    if own or set(names) <= SEVEN_TASKS.keys():
        likely = [Path(tasks.__path__[0], folder) for folder in SEVEN_FOLDERS]
        manager = tasks.TaskManager(include_path=[*likely, *own], include_defaults=False)
        if all(_is_indexed(manager, name) for name in names):
            return manager
    console.log("Indexing lm-eval's tasks.")
    return tasks.TaskManager(include_path=own)


def _is_indexed(manager: Any, name: Any) -> bool:
    """Whether a partial index has all that the name stands for. A tag may have members anywhere."""
    if name in manager.all_groups:
        return all(_is_indexed(manager, member) for member in manager.task_index[name].cfg.get("task", ()))
    return name in manager.all_subtasks


def _add_from_hub(suite: Suite, manager: Any, name: str) -> None:
    advice = "Run trapezia fetch where there is a network, or give --data."

    def load() -> Any:
        _seed_globals()
        with redirect_stderr(io.StringIO()):  # progress bars
            return manager.load([name])

    with _as_user_error(f"lm-eval could not load {name}", advice):
        loaded = hub.with_retries(load, f"the data of {name}", first_contact=True)
    suite.tasks |= loaded["tasks"]
    suite.groups |= loaded["groups"]
    for leaf, task in loaded["tasks"].items():
        suite.sources[leaf] = {"dataset": task.DATASET_PATH, "subset": task.DATASET_NAME}


def _add_from_files(suite: Suite, manager: Any, name: str, folder: Path, shots: int | None) -> None:
    """Add the task as lm-eval defines it, except that its data is read from the folder."""
    from datasets import DatasetDict
    from lm_eval.tasks.manager import load_yaml

    if name not in manager.all_subtasks:
        raise UserError(f"{name} is a group of tasks. With --data, name each of them.")
    _seed_globals()
    advice = f"Its file in {folder} needs the hub's fields."
    with _as_user_error(f"lm-eval could not load {name}", advice), redirect_stderr(io.StringIO()):
        config = load_yaml(manager.task_index[name].yaml_path)
        local = _read_local_task(
            name, config, folder, few_shot=_count_shots(config.get("num_fewshot"), shots) > 0
        )
        config["custom_dataset"] = lambda **_: DatasetDict(local.splits)
        suite.tasks |= manager.load([config])["tasks"]
        _check_answers(suite.tasks[name], local.files[0])
    suite.sources[name] = {"files": [str(path.resolve()) for path in local.files]}
    suite.notes += [local.note] if local.note else []


def _seed_globals() -> None:
    """Seed the global generators, with which some tasks shuffle their choices."""
    random.seed(0)
    np.random.seed(SEED)


def _count_shots(own: int | None, requested: int | None) -> int:
    """Choose the number of shots. As in lm-eval, a task that says 0 stays zero-shot."""
    return (own or 0) if requested is None or own == 0 else requested


@contextmanager
def _as_user_error(what: str, advice: str) -> Iterator[None]:
    """Report any error as the user's: a task's templates and functions fail in any way on bad data."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(f"{what} ({type(error).__name__}: {cause:.300}). {advice}") from error
    finally:
        logger.setLevel(level)


# Local files in place of a data set on the hub


@dataclass(frozen=True)
class LocalTask:
    """The data of a task, read from the user's files."""

    splits: dict[str, Any]  # a `datasets.Dataset` each
    files: Sequence[Path]  # of the split that is scored
    note: str | None  # if they are named for another split


def find_task_files(folder: Path, task: str, splits: Sequence[str]) -> dict[str, list[Path]]:
    """Find a task's files, by the split in their names, which is "" where they name none.

    They are `TASK.EXT`, `TASK_SPLIT*.EXT` and `TASK/SPLIT*.EXT`. `splits` are the task's own names.
    """
    names = SHORT_NAMES | {split.lower(): split for split in (*USUAL_SPLITS, *splits)}
    any_split = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"{re.escape(task.lower())}(?:[/_.-]({any_split})(?:[_.-].*)?)?")
    found: dict[str, list[Path]] = {}
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        file = DATA_FILE.fullmatch(path.relative_to(folder).as_posix().lower())
        if file and (match := pattern.fullmatch(file[1])):
            found.setdefault(names.get(match[1], ""), []).append(path)
    return found


def _read_local_task(task: str, config: Mapping[str, Any], folder: Path, few_shot: bool) -> LocalTask:
    """Read the splits that a task with this lm-eval configuration needs."""
    wanted = config.get("test_split") or config["validation_split"]
    shots = config.get("fewshot_config") or {}
    # In the order in which lm-eval looks for few-shot examples.
    named = [
        shots.get("split"),
        *(config.get(f"{key}_split") for key in ("fewshot", "training", "validation", "test")),
    ]
    splits = [split for split in named if split]
    files = find_task_files(folder, task, splits)
    used = _choose_split(folder, task, files, wanted)
    rows = _read_rows(files[used], config)
    # lm-eval opens the other splits even when it takes nothing from them.
    dataset = dict.fromkeys(splits, rows.select([0])) | {wanted: rows}
    if few_shot and splits[0] != wanted and not shots.get("samples"):
        if splits[0] not in files:
            raise UserError(
                f"Few-shot {task} needs its {splits[0]} split. Add {task}_{splits[0]}.jsonl to {folder}."
            )
        dataset[splits[0]] = _read_rows(files[splits[0]], config)
    note = (
        f"{task}: {files[used][0].name} stands in for the {wanted} split."
        if used not in ("", wanted)
        else None
    )
    return LocalTask(dataset, files[used], note)


def _check_answers(task: Any, file: Path) -> None:
    """Refuse an example with no right answer. lm-eval would score an unlabelled split as 0."""
    if task.OUTPUT_TYPE != "multiple_choice" or task.multiple_target:
        return
    for number, doc in enumerate(task.eval_docs, start=1):
        choices = task.doc_to_choice(doc)
        answer = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
        allowed = range(len(choices)) if isinstance(answer, int) else choices
        if not isinstance(answer, list) and answer not in allowed:
            raise UserError(
                f"{file}, record {number}, has no right answer: {answer!r} names none of its {len(choices)} "
                "choices. Give a labelled split, with the hub's types."
            )


def _choose_split(folder: Path, task: str, found: dict[str, list[Path]], wanted: str) -> str:
    """Choose which of the files' splits to score: the wanted one, or else the only candidate."""
    if wanted in found:
        return wanted
    candidates = [split for split in found if split != "train"]
    if len(candidates) != 1:
        raise UserError(
            f"{folder} has no file for the {wanted} split of {task}. "
            f"Add {task}_{wanted}.jsonl, or leave the task out of --tasks."
        )
    return candidates[0]


def _read_rows(files: Sequence[Path], config: Mapping[str, Any]) -> Any:
    """Read the files as one `datasets.Dataset`."""
    import datasets

    rows = list(read_records(Source(tuple(map(str, files)))))
    if not rows:
        raise UserError(f"{files[0]} holds no record.")
    keys = dict.fromkeys(key for row in rows for key in row)
    # A template would write a missing value into the prompt as "None".
    templates = [config.get(f"doc_to_{part}") for part in ("text", "choice", "target")]
    words = {
        word
        for text in templates
        if isinstance(text, str) and "{%" not in text
        for word in re.findall(r"\w+", text)
    }
    for key in sorted(words & keys.keys()):
        if lacking := [number for number, row in enumerate(rows, start=1) if row.get(key) is None]:
            raise UserError(
                f"{files[0]}, record {lacking[0]}, has no '{key}'. Fill it in, or drop the record."
            )
    return datasets.Dataset.from_dict({key: [row.get(key) for row in rows] for key in keys})


# Staging, for nodes with no network


def stage_task(name: str, include_path: Path | None) -> None:
    """Load a task, which leaves its data in the cache of `datasets`, and record which files those are."""
    tasks = load_suite([name], include_path=include_path).tasks.values()
    splits = [split for task in tasks for split in task.dataset.values()]
    files = {file["filename"] for split in splits for file in getattr(split, "cache_files", ())}
    STAGED.write(_staging_record(name), {"files": sorted(files)})


def task_is_staged(name: str) -> bool:
    try:
        return all(Path(file).is_file() for file in STAGED.read(_staging_record(name))["files"])
    except UserError as error:
        if is_transient(error):
            raise
        return False


def _staging_record(name: str) -> Path:
    return cache_folder("tasks") / f"{quote(name, safe='')}.json"
