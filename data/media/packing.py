"""Rows of whole documents, so that an answer is never cut from its clip.

A document of n tokens takes n − 1 places, since its last token is only a target.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.media.dataset import MediaDataset
from trapezia.data.order import permutation
from trapezia.errors import UserError


@dataclass(frozen=True)
class Rows:
    numbers: np.ndarray  # of documents, row after row
    starts: np.ndarray  # (rows + 1,) where each row begins among them

    def __len__(self) -> int:
        return len(self.starts) - 1

    def documents(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The documents of some rows, and how many each has. A row past the last has none."""
        first, end = (self.starts[np.minimum(edge, len(self))] for edge in (rows, rows + 1))
        return self.numbers[np.repeat(first, end - first) + _places(end - first)], end - first


def pack(numbers: np.ndarray, lengths: np.ndarray, context: int) -> Rows:
    """Fill rows with the documents in the order given, each row until the next one does not fit."""
    edges = np.append(0, lengths.cumsum())
    following = edges.searchsorted(edges + context, side="right") - 1
    starts = [0]
    while starts[-1] < len(numbers):
        starts.append(following.item(starts[-1]))
    return Rows(numbers, np.array(starts))


class PackedSet:
    """The training documents are shuffled and packed once. Each epoch takes the rows in its own order."""

    def __init__(
        self, dataset: MediaDataset, context: int, key: str, readout: str, readers: Executor
    ) -> None:
        _check_lengths(dataset, context)
        self.dataset, self._context, self._readout, self._readers = dataset, context, readout, readers
        train = dataset.numbers("train")
        numbers = train.start + permutation(len(train), key)
        self._rows = pack(numbers, self._lengths(numbers), context)
        self.samples = len(self._rows)
        self.fill = (dataset.tokens("train") - len(train)) / (self.samples * context)
        self._epoch = lru_cache(2)(lambda epoch: permutation(self.samples, f"{key}/{epoch}"))
        self._validation_rows = lru_cache(1)(self._pack_validation)

    def batch(self, draws: np.ndarray) -> Batch:
        return self._batch(*self._drawn(draws))

    def target_count(self, draws: np.ndarray) -> int:
        return int(self.dataset.index["targets"][self._drawn(draws)[0]].sum())

    def validation_samples(self, max_tokens: int) -> int:
        return len(self._validation_rows(max_tokens))

    def validation_batch(self, indices: Sequence[int], max_tokens: int) -> Batch:
        return self._batch(*self._validation_rows(max_tokens).documents(np.asarray(indices, np.int64)))

    def _pack_validation(self, max_tokens: int) -> Rows:
        """The documents that begin within `max_tokens`."""
        numbers = np.arange(self.dataset.documents("validation"))
        lengths = self._lengths(numbers)
        kept = lengths.cumsum() - lengths < max_tokens
        return pack(numbers[kept], lengths[kept], self._context)

    def _lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self.dataset.index["tokens"][numbers].astype(np.int64) - 1

    def _drawn(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, rows = np.divmod(draws, self.samples)
        for epoch in sorted(set(epochs.tolist())):
            rows[epochs == epoch] = self._epoch(epoch)[rows[epochs == epoch]]
        return self._rows.documents(rows)

    def _batch(self, numbers: np.ndarray, counts: np.ndarray) -> Batch:
        records, lengths = self.dataset.records(numbers, self._readers), self._lengths(numbers)
        edges = np.append(0, lengths.cumsum())  # of the documents' places, with the rows end to end
        filled = np.arange(self._context) < np.diff(edges[np.append(0, counts.cumsum())])[:, None]
        source = np.arange(edges[-1]) + np.repeat(np.arange(len(numbers)), lengths)  # passes over last tokens
        ids, following = records.ids[source], records.ids[source + 1]

        inputs, targets = np.zeros(filled.shape, np.int64), np.full(filled.shape, NO_LOSS, np.int64)
        inputs[filled], targets[filled] = np.maximum(ids, 0), np.where(following < 0, NO_LOSS, following)
        resets = np.zeros(filled.shape, bool)
        resets[filled] = _places(lengths) == 0
        if not len(records.states):
            return Batch(inputs, targets, resets)
        row, place = (axis[ids < 0] for axis in filled.nonzero())
        return Batch(
            inputs, targets, resets, media=self.dataset.codec.rows(records, row, place, self._readout)
        )


def _places(lengths: np.ndarray) -> np.ndarray:
    """range(length) for each, end to end."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _check_lengths(dataset: MediaDataset, context: int) -> None:
    tokens = dataset.index["tokens"]
    if too_long := np.count_nonzero(tokens > context + 1):
        longest = int(tokens.argmax())
        row = dataset.index[longest]
        media = int(row["pictures"] + row["sounds"])
        other_fix = (
            "or lower the budgets with `trapezia aperture compress`"
            if row["tokens"] - media <= context
            else "or prepare long text as a set of its own and mix the two"
        )
        raise UserError(
            f"{dataset.path} has {too_long:,} document(s) too long for a data.context of {context:,}, and "
            f"they are never cut. The longest ({dataset.note(longest)['where']}) has {row['tokens']:,} "
            f"tokens, {media:,} of them media.\n"
            f"Set data.context to at least {row['tokens'] - 1:,}, {other_fix}."
        )
