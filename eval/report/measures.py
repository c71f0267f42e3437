"""The figures that an evaluator's records add up to, each with the items behind it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from trapezia.errors import UserError
from trapezia.eval.job import mean_label
from trapezia.eval.longbench.summary import LENGTH_BUCKETS
from trapezia.eval.longbench.tasks import TASKS as LONGBENCH_TASKS
from trapezia.eval.options import SEVEN_TASKS
from trapezia.eval.plotting import length_label
from trapezia.eval.results import RECORDS_FILE, Evaluation, Record, fingerprint
from trapezia.eval.statistics import Interval, Vector, ratio_interval, task_mean_interval

MOST_BLOCKS = 50
# In nats a token. Guessing among a million ids costs 14, and a model that fails on long inputs about as much.
ABSURD_LOSS = 30.0
MOST_TOKENS_A_WORD = 10
MEAN_METRICS = ("acc", "acc_norm", "exact_match")  # lm-eval's figures that are a mean of item scores

Role = Literal["headline", "detail", "breakdown"]


@dataclass(frozen=True)
class Measure:
    key: str
    label: str
    scale: Literal["perplexity", "bits", "score"]  # items hold nats, bits a byte, or scores from 0 to 1
    role: Role = field(compare=False)  # follows the protocol, which is checked when results are paired
    unit: str  # what is independent among the items
    position: int | None = None  # context length, or the end of a position bin
    length: int | None = field(default=None, compare=False)  # tokens in the longest input, where known

    @property
    def is_per_token(self) -> bool:
        """LAMBADA's perplexity is of a word, whatever its tokens."""
        return self.scale == "perplexity" and self.unit != "examples"

    def is_plausible(self, mean: float) -> bool:
        if self.scale != "perplexity":
            return math.isfinite(mean)
        return abs(mean) < ABSURD_LOSS * (1 if self.is_per_token else MOST_TOKENS_A_WORD)

    def shown(self, mean: float) -> float:
        if self.scale == "perplexity":
            return math.exp(min(mean, 700.0))
        return 100 * mean if self.scale == "score" else mean

    def shown_difference(self, interval: Interval) -> Interval:
        """A change of perplexity in percent, of a score in points, or of bits per byte as it is."""
        if self.scale == "perplexity":
            return interval.exp().scaled(100, -100)
        return interval.scaled(100) if self.scale == "score" else interval


@dataclass(frozen=True)
class Sample:
    """One model's results on the items of a measure: a mean over tasks, or a total over tokens."""

    items: str  # equal when the same things were scored
    values: Sequence[Vector]  # an array a task
    tokens: Vector | None = None
    clusters: Sequence[Hashable] | None = None
    bytes: float = 0.0

    @property
    def mean(self) -> float:
        if self.tokens is not None:
            return float(self.values[0].sum() / self.tokens.sum())
        return float(np.mean([task.mean() for task in self.values]))

    @property
    def bits_per_nat(self) -> float | None:
        """Turns nats per token into bits per byte."""
        if self.tokens is None or not self.bytes:
            return None
        return float(self.tokens.sum()) / self.bytes / math.log(2)

    def interval(self, differences: Sequence[Vector]) -> Interval:
        if self.tokens is not None:
            return ratio_interval(differences[0], self.tokens, self.clusters)
        return task_mean_interval(differences)


Measured = Iterator[tuple[Measure, Sample]]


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


def in_bits(what: Measure, sample: Sample) -> tuple[Measure, Sample]:
    """A perplexity as bits per byte, which do not depend on how the text was cut. Others stay as they are."""
    if what.scale != "perplexity" or not (factor := sample.bits_per_nat):
        return what, sample
    is_named = what.label.startswith("Perplexity")
    label = what.label.replace("Perplexity", "Bits per byte") if is_named else f"{what.label}, bits per byte"
    return replace(what, scale="bits", label=label), replace(sample, values=[factor * sample.values[0]])


def _pg19(evaluation: Evaluation) -> Measured:
    # The probe scores the same targets at every length and is meant for training curves.
    role: Role = "detail" if evaluation.protocol.get("name") == "probe" else "headline"
    for length, windows in sorted(_split(evaluation.records, "length").items()):
        what = Measure(
            f"perplexity/{length}",
            f"Perplexity at {length_label(length)}",
            "perplexity",
            role,
            "books",
            position=length,
            length=length,
        )
        books = [window["book"] for window in windows]
        items = _identify(windows, "book", "start", "tokens")
        size = _column(windows, "bytes").sum()
        yield what, Sample(items, [_column(windows, "nll")], _column(windows, "tokens"), books, size)


def _corpus(evaluation: Evaluation) -> Measured:
    # Neighbouring streams are often cut from one document, so the units are long runs of them.
    streams = evaluation.records
    blocks = [index * MOST_BLOCKS // len(streams) for index in range(len(streams))]
    if not streams:
        return
    items, width = _identify(streams, "tokens"), evaluation.protocol.get("bin")
    nll, tokens, size = (_column(streams, key) for key in ("nll", "tokens", "bytes"))  # (streams, bins)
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
        return what, Sample(_identify(examples), [_column(task, "score") for task in tasks])

    tasks = dict(sorted(_split(evaluation.records, "task").items()))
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
    tasks = _split(evaluation.records, "task")
    metrics = {name: evaluation.protocol["metrics"].get(name) for name in sorted(tasks)}

    def values(name: str, metric: str) -> Vector:
        return _column([example["metrics"] for example in tasks[name]], metric)

    seven = [name for name in SEVEN_TASKS if metrics.get(name) in MEAN_METRICS]
    if seven:
        items = _identify([example for name in seven for example in tasks[name]])
        mean = Measure(*_mean_of(len(seven), len(SEVEN_TASKS)), "score", "headline", "examples")
        yield mean, Sample(items, [values(name, metrics[name]) for name in seven])
    for name in [*seven, *(name for name in metrics if name not in seven)]:
        items, metric = _identify(tasks[name]), metrics[name]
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
        items, clips = _identify(questions, "clip", "answer"), [question["clip"] for question in questions]
        sample = Sample(items, [_column(questions, "acc")], np.ones(len(questions)), clips)
        return Measure(key, label, "score", role, "clips"), sample

    tasks = dict(sorted(_split(evaluation.records, "task").items()))
    if tasks:
        yield accuracy("mean", "Accuracy", "headline", [each for own in tasks.values() for each in own])
    for name, questions in tasks.items():
        yield accuracy(f"task/{name}", name, "detail", questions)


def _aperture(evaluation: Evaluation) -> Measured:
    conditions = _split(evaluation.records, "condition")
    for index, name in enumerate(evaluation.protocol["conditions"]):
        answers, predictions = (
            np.concatenate([block[key] for block in conditions[name]]) for key in ("answers", "predictions")
        )
        role: Role = "detail" if index else "headline"
        what = Measure(f"accuracy/{name}", f"Accuracy, {name}", "score", role, "streams")
        yield what, Sample(fingerprint([answers.tobytes()]), [(answers == predictions).astype(np.float64)])


def _mean_of(count: int, whole: int) -> tuple[str, str]:
    return "mean" if count == whole else f"mean-of-{count}", mean_label(count, whole)


def _split(records: Sequence[Record], key: str) -> dict[Any, list[Record]]:
    parts: dict[Any, list[Record]] = {}
    for record in sorted(records, key=lambda record: str(record["item"])):
        parts.setdefault(record[key], []).append(record)
    return parts


def _column(records: Sequence[Record], key: str) -> Vector:
    return np.array([record[key] for record in records], dtype=np.float64)


def _identify(records: Sequence[Record], *keys: str) -> str:
    return fingerprint([repr([[record[key] for key in ("item", *keys)] for record in records])])
