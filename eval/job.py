"""What an evaluator hands to the runner: its items, and how to measure and summarise them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trapezia.eval.results import Record
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject

Item = TypeVar("Item")


@dataclass(frozen=True)
class Summary:
    data: Mapping[str, Any]  # what --json prints
    tables: Sequence[Table]
    figures: Sequence[str] = ()  # the names of the images among the files that were written


@dataclass(frozen=True)
class Job(Generic[Item]):
    """An evaluation, apart from the model. One job serves every checkpoint of a run.

    Args:
        evaluator: The command's name, such as "pg19" or "probe layers".
        name: The default name of the result's folder.
        protocol: Every setting that bears on the records or the summary, as JSON values.
        data: The data's `source`, and a `fingerprint` of its contents.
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
    """At most `limit` items, in order: one from each of as many equal stretches, alike for every model."""
    if limit is None or limit >= len(items):
        return list(items)
    # Drawn within each stretch, since a fixed stride would take one class of data that alternates.
    draw = random.Random(seed).random
    edges = pairwise(len(items) * part // max(limit, 1) for part in range(limit + 1))
    return [items[start + int(draw() * (stop - start))] for start, stop in edges]


def spread_over(groups: Sequence[Sequence[Item]], limit: int | None) -> list[Item]:
    """As `spread`, with the groups taking turns: none gives a second item before each has given one."""
    quotas, left = [0] * len(groups), sum(map(len, groups)) if limit is None else limit
    while left and (unspent := [index for index, group in enumerate(groups) if quotas[index] < len(group)]):
        for index in spread(unspent, left):
            quotas[index] += 1
            left -= 1
    return [item for index, group in enumerate(groups) for item in spread(group, quotas[index], index)]


def mean_label(tasks: int, in_protocol: int) -> str:
    if tasks == in_protocol:
        return f"Mean of {in_protocol} tasks"
    return f"Mean of only {tasks} of the {in_protocol} tasks"
