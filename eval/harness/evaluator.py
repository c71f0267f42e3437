"""`eval tasks`: its options and measures. `suite.py` loads lm-eval's tasks, and `job.py` runs them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia.eval.downloads import Download
from trapezia.eval.evaluator import Evaluator, list_files
from trapezia.eval.harness.suite import (
    SEVEN_TASKS,
    TASK_BATCH_SIZE,
    TASK_CONTEXT,
    load_suite,
    stage_task,
    task_is_staged,
)
from trapezia.eval.job import Job, mean_key, mean_label
from trapezia.eval.measures import Measure, Measured, Role, Sample, column, group_records, hash_items
from trapezia.eval.options import INTERVENTION_HELP, batch_size_setting, expand_path, limit_setting
from trapezia.eval.results import Evaluation
from trapezia.settings import setting

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

MEAN_METRICS = ("acc", "acc_norm", "exact_match")  # lm-eval's figures that are a mean of item scores
DATA_FILES_ENTRY = re.compile(r"^( *)data_files:(.*(?:\n\1[ -].*)*)", re.MULTILINE)  # in a task's YAML file


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    tasks: tuple[str, ...] = setting((), "lm-eval's tasks, groups or tags. By default the paper's seven.")
    data: str | None = setting(
        None, "A folder of TASK_SPLIT.jsonl or .parquet files, to stand in for the hub."
    )
    include_path: str | None = setting(None, "A folder with lm-eval task definitions of your own.")
    num_fewshot: int | None = setting(
        None, "Examples in each prompt. By default the task's own number.", ge=0
    )
    max_length: int = setting(TASK_CONTEXT, "A longer request loses its start.", ge=1)
    limit: int | None = limit_setting("examples of each task")
    batch_size: int = batch_size_setting(TASK_BATCH_SIZE)

    @property
    def task_names(self) -> list[str]:
        """The named tasks, or else the seven, in an order that does not depend on how they were typed."""
        names = {name for text in self.tasks for name in text.split(",") if name} or set(SEVEN_TASKS)
        return [name for name in SEVEN_TASKS if name in names] + sorted(names - SEVEN_TASKS.keys())


def _make_job(options: TaskOptions, _subject: Subject) -> Job[Any]:
    data, include_path = expand_path(options.data), expand_path(options.include_path)
    suite = load_suite(options.task_names, data, include_path, options.num_fewshot)

    # Imported after the suite is loaded, which reports a missing lm-eval with the extra that installs it.
    from trapezia.eval.harness.job import tasks_job

    return tasks_job(suite, options.max_length, options.batch_size, options.limit)


def _measures(evaluation: Evaluation) -> Measured:
    tasks = group_records(evaluation.records, "task")
    metrics = {name: evaluation.protocol["metrics"].get(name) for name in sorted(tasks)}

    def values(name: str, metric: str) -> np.ndarray:
        return column([example["metrics"] for example in tasks[name]], metric)

    seven = [name for name in SEVEN_TASKS if metrics.get(name) in MEAN_METRICS]
    if seven:
        items = hash_items([example for name in seven for example in tasks[name]])
        counts = len(seven), len(SEVEN_TASKS)
        mean = Measure(mean_key(*counts), mean_label(*counts), "score", "headline", "examples")
        yield mean, Sample(items, [values(name, metrics[name]) for name in seven])
    for name in [*seven, *(name for name in metrics if name not in seven)]:
        items, metric = hash_items(tasks[name]), metrics[name]
        if metric in MEAN_METRICS:
            role: Role = "detail" if seven else "headline"
            measure = Measure(f"task/{name}/{metric}", f"{name} ({metric})", "score", role, "examples")
            yield measure, Sample(items, [values(name, metric)])
        if "perplexity" in tasks[name][0]["metrics"]:
            label = "LAMBADA perplexity" if name == "lambada_openai" else f"{name} perplexity"
            measure = Measure(f"task/{name}/perplexity", label, "perplexity", "headline", "examples")
            yield measure, Sample(items, [-values(name, "perplexity")])  # lm-eval stores log-likelihoods


def _list_downloads(options: TaskOptions) -> list[Download]:
    stage = partial(stage_task, include_path=expand_path(options.include_path))
    names = [] if options.data else options.task_names
    return [
        Download(f"lm-eval's {name}", partial(stage, name), partial(task_is_staged, name)) for name in names
    ]


def _list_data_files(options: TaskOptions) -> Iterator[str]:
    """Yield the words under `data_files` in the user's task definitions, some of which are files or globs."""
    for path in list_files(options.include_path, "*.yaml") if options.include_path else ():
        for entry in DATA_FILES_ENTRY.finditer(os.fsdecode(path.read_bytes())):
            yield from re.findall(r"[^\s,'\"\[\]{}]+", entry[2])


LM_EVAL = Evaluator(
    name="tasks",
    description="""Tasks of lm-eval: by default the paper's seven, zero-shot. Needs the lm-eval extra.

Example:
  trapezia eval tasks runs/rotary --tasks piqa hellaswag --data task-files/""",
    options=TaskOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    takes_transformers=True,
    title="Standard tasks",
    measures=_measures,
    pairs_across_tokenizers=lambda _evaluation: True,
    downloads=_list_downloads,
    file_options=("include_path",),
    linked_files=_list_data_files,
    is_scored=lambda path: "train" not in path.name,  # A task's folder may also hold its training split.
)
