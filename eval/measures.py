"""The figures that an evaluator's records add up to, each with the items behind it.

An evaluator's `measures` function yields a `Measure` and a `Sample` for each figure. That is all that the
report needs to pair two models on the same items and give an interval:

    def measures(evaluation):
        yield mean_score(evaluation.records, "correct", label="Accuracy")
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import numpy as np

from trapezia.eval.results import Record, fingerprint
from trapezia.eval.statistics import Interval, Vector, ratio_interval, task_mean_interval
from trapezia.settings import setting

# In nats a token. Guessing among a million ids costs 14, and a model that fails on long inputs about as much.
ABSURD_LOSS = 30.0
MAX_TOKENS_PER_WORD = 10

Role = Literal["headline", "detail", "breakdown"]


@dataclass(frozen=True)
class Measure:
    """One row of a report. Two results are compared on the measures that are equal in both.

    Args:
        key: Its name in JSON and CSV. Scores under "task/NAME" are also drawn side by side.
        label: Its name in tables.
        scale: What the items hold: nats for "perplexity", bits per byte for "bits", or a "score" from 0 to 1.
            Only for a score is higher better.
        role: A "headline" is in the summary, a "detail" in the evaluation's section, and a "breakdown" in a
            fold of that section.
        unit: What is independent among the items, such as "books".
        position: Its place on `axis`. Measures that have one are drawn as a curve.
        length: Tokens in the longest input, where that is known.
        axis: Whether `position` is a context length, in tokens or in bytes, or the end of a bin of positions.
        caption: A sentence to print under that curve.
        series: The title of that curve, where a result has several.
        row: With it, a score by length is not on a curve, but in this row of its series' heat map.
        threshold: With it, the curve or row of a score by length has an `EffectiveLength`.
    """

    key: str
    label: str
    scale: Literal["perplexity", "bits", "score"]
    role: Role = field(compare=False)  # follows the protocol, which is checked when results are paired
    unit: str
    position: int | None = None
    length: int | None = field(default=None, compare=False)
    axis: Literal["length", "bytes", "position"] = field(default="position", compare=False)
    caption: str = field(default="", compare=False)
    series: str = field(default="", compare=False)
    row: str = field(default="", compare=False)
    threshold: float | None = field(default=None, compare=False)

    @property
    def is_per_token(self) -> bool:
        """Whether it depends on the tokenizer. LAMBADA's perplexity does not, since it is of a whole word."""
        return self.scale == "perplexity" and self.unit != "examples"

    def is_plausible(self, mean: float) -> bool:
        """Whether a model that has not diverged could have this mean."""
        if self.scale != "perplexity":
            return math.isfinite(mean)
        return abs(mean) < ABSURD_LOSS * (1 if self.is_per_token else MAX_TOKENS_PER_WORD)

    def display(self, mean: float) -> float:
        """Convert a mean of items to a perplexity, a percentage or bits per byte."""
        if self.scale == "perplexity":
            return math.exp(min(mean, 700.0))
        return 100 * mean if self.scale == "score" else mean

    def display_change(self, interval: Interval) -> Interval:
        """Convert a difference of means to percent of perplexity, points of score or bits per byte."""
        if self.scale == "perplexity":
            return interval.exp().scaled(100, -100)
        return interval.scaled(100) if self.scale == "score" else interval


@dataclass(frozen=True)
class Primary:
    """The measure that decides a comparison, named beforehand as in the columns of a report's CSV."""

    evaluation: str = setting("", "The name of an evaluation, or metrics/validation_loss or metrics/loss.")
    measure: str = setting("", "The key of one of its measures, such as perplexity/2000.")
    arm: str | None = setting(None, "The arm to set against the baseline. By default, every other arm.")

    @property
    def words(self) -> list[str]:
        """What `compare --primary` takes."""
        return [self.evaluation, self.measure, *filter(None, [self.arm])]


@dataclass(frozen=True)
class Sample:
    """One model's results on the items of a measure.

    Args:
        items: A fingerprint of the items. Two samples are paired only if theirs are equal.
        values: An array of item results for each task. The figure is the mean of the tasks' means.
        tokens: The size of each item. With it there is one array of totals, and the figure is Σ/Σ tokens.
        clusters: With `tokens`, a label for each item. Items with one label count as one unit.
        bytes: The length of the scored text, from which bits per byte follow.
    """

    items: str
    values: Sequence[Vector]
    tokens: Vector | None = None
    clusters: Sequence[Hashable] | None = None
    bytes: float = 0.0

    @cached_property
    def mean(self) -> float:
        if self.tokens is not None:
            return float(self.values[0].sum() / self.tokens.sum())
        return float(np.mean([task.mean() for task in self.values]))

    @property
    def bits_per_nat(self) -> float | None:
        """The factor that turns nats per token into bits per byte."""
        if self.tokens is None or not self.bytes:
            return None
        return float(self.tokens.sum()) / self.bytes / math.log(2)

    def interval(self, differences: Sequence[Vector]) -> Interval:
        """The interval of paired differences, which have the shapes of `values`."""
        if self.tokens is not None:
            return ratio_interval(differences[0], self.tokens, self.clusters)
        return task_mean_interval(differences)


Measured = Iterator[tuple[Measure, Sample]]


class EffectiveLength(NamedTuple):
    """The longest length up to which a score exceeds a threshold at every length that was tested."""

    tokens: int | None  # None if it fails at the shortest
    shortest: int
    longest: int

    @classmethod
    def find(cls, by_length: Mapping[int, float], threshold: float) -> "EffectiveLength":
        # Rounded, so that the order of a sum cannot decide a score that equals the threshold.
        passed = takewhile(lambda length: round(by_length[length], 9) > threshold, sorted(by_length))
        return cls(max(passed, default=None), min(by_length), max(by_length))

    @staticmethod
    def explain(threshold: float) -> str:
        return f"The effective length is the longest up to which every score is above {threshold:.1%}."

    def __str__(self) -> str:
        if self.tokens is None:
            return f"< {length_label(self.shortest)}"
        return "≥ " * (self.tokens == self.longest) + length_label(self.tokens)


def mean_score(
    records: Sequence[Record], key: str, label: str | None = None, role: Role = "headline"
) -> tuple[Measure, Sample]:
    """Measure the mean of a field of the records that holds a score from 0 to 1."""
    measure = Measure(key, label or key, "score", role, "examples")
    return measure, Sample(hash_items(records), [column(records, key)])


def mean_perplexity(
    records: Sequence[Record], label: str = "Perplexity", role: Role = "headline"
) -> tuple[Measure, Sample]:
    """Measure the perplexity of records that hold a summed `nll`, its `tokens` and optionally its `bytes`."""
    size = sum(record["bytes"] for record in records) if all("bytes" in each for each in records) else 0
    sample = Sample(hash_items(records), [column(records, "nll")], column(records, "tokens"), bytes=size)
    return Measure("perplexity", label, "perplexity", role, "documents"), sample


def to_bits_per_byte(measure: Measure, sample: Sample) -> tuple[Measure, Sample]:
    """Convert a perplexity to bits per byte, which do not depend on the tokenizer. Keep any other measure."""
    if measure.scale != "perplexity" or not (factor := sample.bits_per_nat):
        return measure, sample
    if measure.label.startswith("Perplexity"):
        label = measure.label.replace("Perplexity", "Bits per byte")
    else:
        label = f"{measure.label}, bits per byte"
    return replace(measure, scale="bits", label=label), replace(sample, values=[factor * sample.values[0]])


def group_records(records: Sequence[Record], key: str) -> dict[Any, list[Record]]:
    """Group records by a field, each group in the order of the items' names."""
    groups: dict[Any, list[Record]] = {}
    for record in sorted(records, key=lambda record: str(record["item"])):
        groups.setdefault(record[key], []).append(record)
    return groups


def column(records: Sequence[Record], key: str) -> Vector:
    """Gather one field of every record into an array."""
    return np.array([record[key] for record in records], dtype=np.float64)


def hash_items(records: Sequence[Record], *keys: str) -> str:
    """Fingerprint what was scored: the items' names, and any fields that `keys` name."""
    return fingerprint([repr([[record[key] for key in ("item", *keys)] for record in records])])


def length_label(tokens: int) -> str:
    """Write 64000 as 64K, as the paper does, and 4096 as 4,096."""
    return f"{tokens // 1000}K" if tokens >= 1000 and tokens % 1000 == 0 else f"{tokens:,}"


def measures_to_json(measures: Iterable[tuple[Measure, Sample]]) -> list[dict[str, Any]]:
    """Store measures with a result, so that a report can pair them without the evaluator's code."""
    return [
        {
            "measure": asdict(measure),
            "items": sample.items,
            "values": [np.asarray(task, np.float64).tolist() for task in sample.values],
            "tokens": None if sample.tokens is None else np.asarray(sample.tokens, np.float64).tolist(),
            "clusters": None if sample.clusters is None else list(map(str, sample.clusters)),
            "bytes": float(sample.bytes),
        }
        for measure, sample in measures
    ]


def measures_from_json(stored: Iterable[Mapping[str, Any]]) -> Measured:
    """Read what `measures_to_json` stored."""
    for each in stored:
        values = [np.array(task, np.float64) for task in each["values"]]
        tokens = None if each["tokens"] is None else np.array(each["tokens"], np.float64)
        sample = Sample(each["items"], values, tokens, each["clusters"], each["bytes"])
        yield Measure(**each["measure"]), sample
