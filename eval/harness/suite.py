"""Load lm-eval's tasks by name, from the hub or from local files, and build their requests."""

import difflib
import io
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trapezia import console
from trapezia.data import hub
from trapezia.errors import UserError, require
from trapezia.eval.harness.local_data import check_answers, stand_in
from trapezia.eval.job import spread
from trapezia.eval.options import SEVEN_TASKS

SEVEN_FOLDERS = ("lambada", "hellaswag", "piqa", "arc", "winogrande", "openbookqa")
SEED = 1234  # lm-eval's, for numpy and for drawing few-shot examples


@dataclass
class Suite:
    tasks: dict[str, Any] = field(default_factory=dict)  # lm-eval's Task objects; groups are expanded
    groups: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Any] = field(default_factory=dict)  # where each task's examples came from
    notes: list[str] = field(default_factory=list)
    is_editable: bool = False  # The definitions may be the user's own.

    @property
    def shots(self) -> dict[str, int]:
        """Of the tasks that are not zero-shot."""
        return {name: count for name, task in self.tasks.items() if (count := task.get_config("num_fewshot"))}


def load_suite(
    names: Sequence[str], data: Path | None = None, include_path: Path | None = None, shots: int | None = None
) -> Suite:
    """`shots` of None leaves each task its own number of examples in the prompt, which is mostly 0."""
    for flag, folder in (("--data", data), ("--include_path", include_path)):
        if folder is not None and not folder.is_dir():
            raise UserError(f"{flag} is {folder}, which is not a folder.")
    manager = _manager(names, include_path)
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
        task.set_config("num_fewshot", _shots(task.get_config("num_fewshot"), shots))
        task.set_fewshot_seed(SEED)
    return suite


def requests_by_example(name: str, task: Any, limit: int | None) -> dict[int, list[Any]]:
    advice = "Check its records, and --num_fewshot."
    with _as_user_error(f"lm-eval could not make prompts for {name}", advice), redirect_stderr(io.StringIO()):
        chosen = spread(range(len(task.eval_docs)), limit)  # not the first: HellaSwag is sorted by source
        task.build_all_requests(samples=None if limit is None else chosen)
    examples: dict[int, list[Any]] = {}
    for request in task.instances:
        examples.setdefault(chosen[request.doc_id], []).append(request)
    return {number: sorted(found, key=lambda request: request.idx) for number, found in examples.items()}


def _manager(names: Sequence[str], include_path: Path | None) -> Any:
    """Indexing all of lm-eval's thousands of files takes many seconds, so the likely folders go first."""
    tasks = require("lm_eval.tasks", "lm-eval")
    own = [include_path] if include_path else []
    if own or set(names) <= SEVEN_TASKS.keys():
        likely = [Path(tasks.__path__[0], folder) for folder in SEVEN_FOLDERS]
        manager = tasks.TaskManager(include_path=[*likely, *own], include_defaults=False)
        if all(_is_whole(manager, name) for name in names):
            return manager
    console.log("Indexing lm-eval's tasks.")
    return tasks.TaskManager(include_path=own)


def _is_whole(manager: Any, name: Any) -> bool:
    """Whether a partial index has all that the name stands for. A tag may have members anywhere."""
    if name in manager.all_groups:
        return all(_is_whole(manager, member) for member in manager.task_index[name].cfg.get("task", ()))
    return name in manager.all_subtasks


def _add_from_hub(suite: Suite, manager: Any, name: str) -> None:
    advice = "Run trapezia fetch where there is a network, or give --data."

    def load() -> Any:
        _seed()
        with redirect_stderr(io.StringIO()):  # progress bars
            return manager.load([name])

    with _as_user_error(f"lm-eval could not load {name}", advice):
        loaded = hub.with_retries(load, f"the data of {name}", first_contact=True)
    suite.tasks |= loaded["tasks"]
    suite.groups |= loaded["groups"]
    for leaf, task in loaded["tasks"].items():
        suite.sources[leaf] = {"dataset": task.DATASET_PATH, "subset": task.DATASET_NAME}


def _add_from_files(suite: Suite, manager: Any, name: str, folder: Path, shots: int | None) -> None:
    """The task as lm-eval defines it, but for where its data comes from."""
    from datasets import DatasetDict
    from lm_eval.tasks.manager import load_yaml

    if name not in manager.all_subtasks:
        raise UserError(f"{name} is a group of tasks. With --data, name each of them.")
    _seed()
    advice = f"Its file in {folder} needs the hub's fields."
    with _as_user_error(f"lm-eval could not load {name}", advice), redirect_stderr(io.StringIO()):
        config = load_yaml(manager.task_index[name].yaml_path)
        local = stand_in(name, config, folder, few_shot=_shots(config.get("num_fewshot"), shots) > 0)
        config["custom_dataset"] = lambda **_: DatasetDict(local.splits)
        suite.tasks |= manager.load([config])["tasks"]
        check_answers(suite.tasks[name], local.files[0])
    suite.sources[name] = {"files": [str(path.resolve()) for path in local.files]}
    suite.notes += [local.note] if local.note else []


def _seed() -> None:
    """Some tasks shuffle their choices with the global generators."""
    random.seed(0)
    np.random.seed(SEED)


def _shots(own: int | None, requested: int | None) -> int:
    """As in lm-eval, a task that says 0 stays zero-shot."""
    return (own or 0) if requested is None or own == 0 else requested


@contextmanager
def _as_user_error(what: str, advice: str) -> Iterator[None]:
    """A task's templates and functions fail in any way on bad data."""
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
