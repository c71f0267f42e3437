"""lm-eval's tasks as a job: lm-eval makes the prompts and the scores, and the runner deals the examples."""

import copy
import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

from trapezia.eval.harness.model import TrapeziaLM
from trapezia.eval.harness.suite import Suite, requests_by_example
from trapezia.eval.harness.summary import summarise_tasks
from trapezia.eval.job import Job, in_batches
from trapezia.eval.options import SEVEN_TASKS
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.subject import Subject
from trapezia.models.imported_code import code_digests

Requests = Sequence[Any]  # lm-eval's instances for one example
SCORING_KEYS = ("filter_list", "metric_list", "process_results", "repeats")


def tasks_job(suite: Suite, max_length: int, batch_size: int, limit: int | None = None) -> Job[Requests]:
    examples = {name: requests_by_example(name, task, limit) for name, task in suite.tasks.items()}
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
        summarise=lambda records, _folder: summarise_tasks(suite, records),
        limit=limit,
    )


def _scoring_fingerprint(suite: Suite) -> str:
    """Of what turns responses into figures, which the prompts and targets do not show."""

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
    """Metrics under the task's first filter keep their names, and the others become "metric,filter"."""
    metrics: dict[str, Any] = {}
    for index, name in enumerate(requests[0].filtered_resps):
        found = task.process_results(requests[0].doc, [request.filtered_resps[name] for request in requests])
        metrics |= {f"{metric},{name}" if index else metric: value for metric, value in found.items()}
    return metrics


def _as_json(value: Any) -> str:
    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
