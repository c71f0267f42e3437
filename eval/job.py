"""What an evaluator hands to the runner: its items, and how to measure and summarise them.

The functions below `Job` help to write one: they choose and batch items, and add records up.
"""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trapezia.errors import UserError
from trapezia.eval.results import Record
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

Item = TypeVar("Item")

MAX_EXPONENT = math.log(sys.float_info.max)


@dataclass(frozen=True)
class Summary:
    """What the records of a job add up to."""

    data: Mapping[str, Any]  # what --json prints
    tables: Sequence[Table]
    figures: Sequence[str] = ()  # the names of the images among the files that were written


@dataclass(frozen=True)
class Job(Generic[Item]):
    """An evaluation, apart from the model. One job serves every checkpoint of a run.

    Args:
        evaluator: The evaluator's name, such as "pg19" or "probe layers".
        name: The default name of the result's folder.
        protocol: Every setting that bears on the records or the summary, as JSON values.
        data: The data's `source`, and a `fingerprint` of its contents. A user's evaluator needs that only for
            data beyond the files that its `Evaluator` declares.
        batches: The items under their unique names, in the groups that are measured together.
        measure: Gives a record for each of some items of one batch, in order.
        summarise: Is given every record, in the order of the batches, and an empty folder. Files
            that it writes there become part of the result.
        limit: The user's cap on the items, if the job was cut down to one.
    """

    evaluator: str
    name: str
    protocol: Mapping[str, Any]
    data: Mapping[str, Any]
    batches: Sequence[Mapping[str, Item]]
    measure: Callable[[Subject, list[Item]], Sequence[Record]]
    summarise: Callable[[list[Record], Path], Summary]
    limit: int | None = None


def in_batches(items: Iterable[tuple[str, Item]], size: int) -> list[dict[str, Item]]:
    """Cut named items into batches of at most `size`."""
    pairs = list(items)
    return [dict(pairs[start : start + size]) for start in range(0, len(pairs), size)]


def spread(items: Sequence[Item], limit: int | None, seed: int = 0) -> list[Item]:
    """Choose at most `limit` items, in order: one from each of as many equal stretches, by the seed."""
    if limit is None or limit >= len(items):
        return list(items)
    # Drawn within each stretch, since a fixed stride would take one class of data that alternates.
    draw = random.Random(seed).random
    edges = pairwise(len(items) * part // max(limit, 1) for part in range(limit + 1))
    return [items[start + int(draw() * (stop - start))] for start, stop in edges]


def spread_over(groups: Sequence[Sequence[Item]], limit: int | None) -> list[Item]:
    """Choose as `spread` does, with the groups taking turns, so that each gives about as many items."""
    quotas, left = [0] * len(groups), sum(map(len, groups)) if limit is None else limit
    while left and (unspent := [index for index, group in enumerate(groups) if quotas[index] < len(group)]):
        for index in spread(unspent, left):
            quotas[index] += 1
            left -= 1
    return [item for index, group in enumerate(groups) for item in spread(group, quotas[index], index)]


def perplexity(nll: float, tokens: int) -> float:
    """Compute the perplexity of so many tokens from their summed negative log-likelihood."""
    if nll / tokens > MAX_EXPONENT:
        raise UserError(
            f"A loss of {nll / tokens:.4g} a token has no finite perplexity: the model has diverged."
        )
    return math.exp(nll / tokens)


def bits_per_byte(nll: float, size: int) -> float | None:
    """Convert nats to bits for each of `size` bytes. Return None if the size is zero, which means unknown."""
    return nll / size / math.log(2) if size else None


def format_cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def mean_key(tasks: int, in_protocol: int) -> str:
    """Give the key of a mean over tasks, so that a mean of some is never paired with the mean of all."""
    return "mean" if tasks == in_protocol else f"mean-of-{tasks}"


def mean_label(tasks: int, in_protocol: int) -> str:
    """Give the label of a mean over tasks, which says if some of the benchmark's are missing."""
    if tasks == in_protocol:
        return f"Mean of {in_protocol} tasks"
    return f"Mean of only {tasks} of the {in_protocol} tasks"
