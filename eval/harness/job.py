"""lm-eval's tasks as a job: lm-eval makes the prompts and the scores, and the runner deals the examples."""

import copy
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.harness.model import TrapeziaLM
from trapezia.eval.harness.suite import SEVEN_TASKS, Suite, build_requests
from trapezia.eval.job import Job, Summary, in_batches, mean_label
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.subject import Subject
from trapezia.models.imported_code import code_digests
from trapezia.tables import Table

Figures = dict[str, float]  # by metric
Requests = Sequence[Any]  # lm-eval's instances for one example
SCORING_KEYS = ("filter_list", "metric_list", "process_results", "repeats")


def tasks_job(suite: Suite, max_length: int, batch_size: int, limit: int | None = None) -> Job[Requests]:
    examples = {name: build_requests(name, task, limit) for name, task in suite.tasks.items()}
    contents = (
        _as_json(
            [name, [request.args for request in requests], suite.tasks[name].doc_to_target(requests[0].doc)]
        )
        for name, found in examples.items()
        for requests in found.values()
    )
    return Job(
        evaluator="tasks",
        name="tasks",
        protocol={
            "tasks": [*suite.groups, *suite.tasks],
            "metrics": {
                name: SEVEN_TASKS.get(name) or next(iter(task.aggregation()), None)
                for name, task in suite.tasks.items()
            },
            "num_fewshot": suite.shots,
            "max_length": max_length,
            **({"scoring": _scoring_fingerprint(suite)} if suite.is_editable else {}),
        },
        data={"source": suite.sources, "lm_eval": version("lm_eval"), "fingerprint": fingerprint(contents)},
        batches=[
            batch
            for name, found in examples.items()
            for batch in in_batches(
                ((f"{name}/{number}", each) for number, each in found.items()), batch_size
            )
        ],
        measure=partial(_measure, suite, max_length, batch_size),
        summarise=partial(_summarise, suite),
        limit=limit,
    )


def _scoring_fingerprint(suite: Suite) -> str:
    """Fingerprint what turns responses into figures, which the prompts and targets do not show."""

    def stable(value: Any) -> Any:
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        module = inspect.getmodule(value) if inspect.isfunction(value) else None
        if module and not module.__name__.startswith("lm_eval."):
            return [value.__qualname__, code_digests(module)]
        with suppress(OSError, TypeError):
            return inspect.getsource(value)
        return vars(value) if is_dataclass(value) else getattr(value, "__name__", type(value).__name__)

    tasks = {name: [task.get_config(key) for key in SCORING_KEYS] for name, task in suite.tasks.items()}
    groups = {name: group.aggregate_metric_list for name, group in suite.groups.items()}
    return fingerprint([json.dumps([tasks, groups], default=stable)])


def _measure(
    suite: Suite, max_length: int, batch_size: int, subject: Subject, examples: Sequence[Requests]
) -> list[Record]:
    # Copies, because lm-eval keeps the responses in the requests, and the job serves many checkpoints.
    examples = [[replace(request, resps=[], filtered_resps={}) for request in each] for each in examples]
    requests = [request for example in examples for request in example]
    model = TrapeziaLM(subject, max_length=max_length, batch_size=batch_size)
    for kind in dict.fromkeys(request.request_type for request in requests):
        asked = [each for each in requests if each.request_type == kind for _ in range(each.repeats)]
        for request, response in zip(asked, getattr(model, kind)(asked, disable_tqdm=True), strict=True):
            request.resps.append(response)

    name = requests[0].task_name
    task = copy.copy(suite.tasks[name])
    task._instances = requests
    task.apply_filters()
    return [
        {
            "task": name,
            "metrics": json.loads(_as_json(_example_metrics(task, example))),
            "responses": json.loads(_as_json([request.resps for request in example])),
            "truncated": any(request.args in model.truncated for request in example),
        }
        for example in examples
    ]


def _example_metrics(task: Any, requests: Requests) -> dict[str, Any]:
    """Score one example. Metrics under any filter but the task's first are named "metric,filter"."""
    metrics: dict[str, Any] = {}
    for index, name in enumerate(requests[0].filtered_resps):
        found = task.process_results(requests[0].doc, [request.filtered_resps[name] for request in requests])
        metrics |= {f"{metric},{name}" if index else metric: value for metric, value in found.items()}
    return metrics


def _as_json(value: Any) -> str:
    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))


def _summarise(suite: Suite, records: Sequence[Record], _folder: Path) -> Summary:
    """Tabulate lm-eval's figures, with the mean of the paper's seven tasks."""
    by_task = {name: [record for record in records if record["task"] == name] for name in suite.tasks}
    figures = {name: _aggregate_task(name, suite.tasks[name], found) for name, found in by_task.items()}
    counts = {name: len(found) for name, found in by_task.items()}
    notes = [
        *suite.notes,
        *(f"{name} is {count}-shot." for name, count in suite.shots.items() if name in SEVEN_TASKS),
    ]
    for name, found in figures.items():
        for metric in [metric for metric, value in found.items() if not math.isfinite(value)]:
            notes.append(f"{name}: {metric} is undefined on these examples.")
            del found[metric]
    for name, group in suite.groups.items():
        sizes = {task.task_name: counts[task.task_name] for task in group.get_all_tasks()}
        figures[name], counts[name] = _aggregate_group(group, sizes, figures), sum(sizes.values())

    data: dict[str, Any] = {"tasks": figures, "examples": counts}
    rows = [
        [name, metric, format(value, ".4f" if abs(value) < 1e6 else ".4e"), f"{counts[name]:,}"]
        for name, found in figures.items()
        for metric, value in found.items()
    ]
    if seven := [name for name, metric in SEVEN_TASKS.items() if metric in figures.get(name, ())]:
        mean, label = (
            fmean(figures[name][SEVEN_TASKS[name]] for name in seven),
            mean_label(len(seven), len(SEVEN_TASKS)),
        )
        data |= {"mean": mean, "mean_label": label}
        rows.append([label, "", f"{mean:.4f}", f"{sum(counts[name] for name in seven):,}"])
        notes.insert(0, "The mean takes acc_norm for hellaswag and arc_challenge, and acc for the others.")
    if truncated := sum(record["truncated"] for record in records):
        notes.append(f"{truncated:,} examples were longer than --max_length, and lost their start.")
    return Summary(
        data, [Table("lm-eval tasks", ("task", "metric", "value", "examples"), rows, "\n".join(notes))]
    )


def _aggregate_task(name: str, task: Any, records: Sequence[Record]) -> Figures:
    values: dict[str, list[Any]] = {}
    for record in records:
        for metric, value in record["metrics"].items():
            values.setdefault(metric, []).append(value)
    functions = task.aggregation()
    try:
        return {
            key: float(functions.get(key.partition(",")[0], fmean)(found)) for key, found in values.items()
        }
    except OverflowError as error:
        raise UserError(
            f"The perplexity of {name} is too large for a number: the model has diverged."
        ) from error


def _aggregate_group(group: Any, sizes: Mapping[str, int], figures: Mapping[str, Figures]) -> Figures:
    found = {}
    for wanted in group.aggregate_metric_list or ():
        for name in wanted.filter_list or ["none"]:
            filtered = f"{wanted.metric},{name}"
            key = filtered if any(filtered in figures[task] for task in sizes) else wanted.metric
            if tasks := [task for task in sizes if key in figures[task]]:
                weights = [sizes[task] if wanted.weight_by_size else 1 for task in tasks]
                found[key] = fmean([figures[task][key] for task in tasks], weights)
    return found
