"""The figures that an evaluator's records add up to, each with the items behind it."""

from collections.abc import Callable, Sequence

import numpy as np

from trapezia.errors import UserError
from trapezia.eval.harness.suite import SEVEN_TASKS
from trapezia.eval.job import mean_label
from trapezia.eval.longbench.evaluator import LENGTH_BUCKETS
from trapezia.eval.longbench.scoring import TASKS as LONGBENCH_TASKS
from trapezia.eval.measures import (
    Measure,
    Measured,
    Role,
    Sample,
    column,
    group_records,
    hash_items,
    length_label,
)
from trapezia.eval.results import RECORDS_FILE, Evaluation, Record, fingerprint
from trapezia.eval.statistics import Vector

MOST_BLOCKS = 50
MEAN_METRICS = ("acc", "acc_norm", "exact_match")  # lm-eval's figures that are a mean of item scores


def measure(evaluation: Evaluation) -> dict[Measure, Sample]:
    """Nothing for an evaluator that brings its own tables."""
    readers: dict[str, Callable[[Evaluation], Measured]] = {
        "pg19": _pg19,
        "corpus": _corpus,
        "longbench": _longbench,
        "tasks": _tasks,
        "choice": _choice,
        "aperture": _aperture,
    }
    try:
        return dict(readers[evaluation.evaluator](evaluation)) if evaluation.evaluator in readers else {}
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{evaluation.folder / RECORDS_FILE} does not hold {evaluation.evaluator} records "
            f"({type(error).__name__}: {error}). Delete the folder and evaluate again."
        ) from error


def _pg19(evaluation: Evaluation) -> Measured:
    # The probe scores the same targets at every length and is meant for training curves.
    role: Role = "detail" if evaluation.protocol.get("name") == "probe" else "headline"
    is_strided = evaluation.protocol.get("name") == "strided"
    caption = "Each length scores different targets, so compare the arms at one length." if is_strided else ""
    for length, windows in sorted(group_records(evaluation.records, "length").items()):
        what = Measure(
            f"perplexity/{length}",
            f"Perplexity at {length_label(length)}",
            "perplexity",
            role,
            "books",
            position=length,
            length=length,
            axis="length",
            caption=caption,
        )
        books = [window["book"] for window in windows]
        items = hash_items(windows, "book", "start", "tokens")
        size = column(windows, "bytes").sum()
        yield what, Sample(items, [column(windows, "nll")], column(windows, "tokens"), books, size)


def _corpus(evaluation: Evaluation) -> Measured:
    # Neighbouring streams are often cut from one document, so the units are long runs of them.
    streams = evaluation.records
    blocks = [index * MOST_BLOCKS // len(streams) for index in range(len(streams))]
    if not streams:
        return
    items, width = hash_items(streams, "tokens"), evaluation.protocol.get("bin")
    nll, tokens, size = (column(streams, key) for key in ("nll", "tokens", "bytes"))  # (streams, bins)
    length = evaluation.protocol.get("length")
    whole = Measure("perplexity", "Perplexity", "perplexity", "headline", "text blocks", length=length)
    yield whole, Sample(items, [nll.sum(axis=1)], tokens.sum(axis=1), blocks, size.sum())
    if width is None:  # media documents have no bins
        return
    for index in map(int, np.flatnonzero(tokens.any(axis=0))):
        start, stop = index * width, min((index + 1) * width, evaluation.protocol["length"])
        what = Measure(
            f"perplexity/{start}-{stop}",
            f"Positions {start:,} to {stop:,}",
            "perplexity",
            "detail",
            "text blocks",
            position=stop,
            length=stop,
        )
        yield what, Sample(items, [nll[:, index]], tokens[:, index], blocks, size[:, index].sum())


def _longbench(evaluation: Evaluation) -> Measured:
    def scores(key: str, label: str, role: Role, tasks: Sequence[Sequence[Record]]) -> tuple[Measure, Sample]:
        examples = [example for task in tasks for example in task]
        longest = max(example.get("prompt_tokens", 0) for example in examples)
        what = Measure(key, label, "score", role, "examples", length=longest)
        return what, Sample(hash_items(examples), [column(task, "score") for task in tasks])

    tasks = dict(sorted(group_records(evaluation.records, "task").items()))
    if tasks:
        yield scores(*_mean_of(len(tasks), len(LONGBENCH_TASKS)), "headline", list(tasks.values()))
    for name, examples in tasks.items():
        yield scores(f"task/{name}", name, "detail", [examples])
    for bucket, (low, high) in LENGTH_BUCKETS.items():
        parts = {name: [e for e in examples if low <= e["length"] < high] for name, examples in tasks.items()}
        if parts := {name: examples for name, examples in parts.items() if examples}:
            key, label = _mean_of(len(parts), len(LONGBENCH_TASKS))
            yield scores(f"{key}/{bucket}", f"{label}, {bucket}", "detail", list(parts.values()))
        for name, examples in parts.items():
            yield scores(f"task/{name}/{bucket}", f"{name}, {bucket}", "breakdown", [examples])


def _tasks(evaluation: Evaluation) -> Measured:
    tasks = group_records(evaluation.records, "task")
    metrics = {name: evaluation.protocol["metrics"].get(name) for name in sorted(tasks)}

    def values(name: str, metric: str) -> Vector:
        return column([example["metrics"] for example in tasks[name]], metric)

    seven = [name for name in SEVEN_TASKS if metrics.get(name) in MEAN_METRICS]
    if seven:
        items = hash_items([example for name in seven for example in tasks[name]])
        mean = Measure(*_mean_of(len(seven), len(SEVEN_TASKS)), "score", "headline", "examples")
        yield mean, Sample(items, [values(name, metrics[name]) for name in seven])
    for name in [*seven, *(name for name in metrics if name not in seven)]:
        items, metric = hash_items(tasks[name]), metrics[name]
        if metric in MEAN_METRICS:
            role: Role = "detail" if seven else "headline"
            what = Measure(f"task/{name}/{metric}", f"{name} ({metric})", "score", role, "examples")
            yield what, Sample(items, [values(name, metric)])
        if "perplexity" in tasks[name][0]["metrics"]:
            label = "LAMBADA perplexity" if name == "lambada_openai" else f"{name} perplexity"
            what = Measure(f"task/{name}/perplexity", label, "perplexity", "headline", "examples")
            yield what, Sample(items, [-values(name, "perplexity")])  # lm-eval stores log-likelihoods


def _choice(evaluation: Evaluation) -> Measured:
    def accuracy(key: str, label: str, role: Role, questions: Sequence[Record]) -> tuple[Measure, Sample]:
        items, clips = hash_items(questions, "clip", "answer"), [question["clip"] for question in questions]
        sample = Sample(items, [column(questions, "acc")], np.ones(len(questions)), clips)
        return Measure(key, label, "score", role, "clips"), sample

    tasks = dict(sorted(group_records(evaluation.records, "task").items()))
    if tasks:
        yield accuracy("mean", "Accuracy", "headline", [each for own in tasks.values() for each in own])
    for name, questions in tasks.items():
        yield accuracy(f"task/{name}", name, "detail", questions)


def _aperture(evaluation: Evaluation) -> Measured:
    conditions = group_records(evaluation.records, "condition")
    for index, name in enumerate(evaluation.protocol["conditions"]):
        answers, predictions = (
            np.concatenate([block[key] for block in conditions[name]]) for key in ("answers", "predictions")
        )
        role: Role = "detail" if index else "headline"
        what = Measure(f"accuracy/{name}", f"Accuracy, {name}", "score", role, "streams")
        yield what, Sample(fingerprint([answers.tobytes()]), [(answers == predictions).astype(np.float64)])


def _mean_of(count: int, whole: int) -> tuple[str, str]:
    return "mean" if count == whole else f"mean-of-{count}", mean_label(count, whole)
