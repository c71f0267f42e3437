"""Multi-query associative recall (MQAR), as defined in Zoology (Arora et al., arXiv 2312.04927).

A sample lists pairs of a key and a value, and later shows each key once more. The target there is its value:

    inputs   2 8 4 7 0 0 4 0 0 0 2 0
    targets  . . . . . . 7 . . . 8 .

Keys come from the lower half of the vocabulary and values from the upper, and neither repeats in a sample.
The queries take even places, near ones more often than far ones, and id 0 fills the rest.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.order import make_generator
from trapezia.data.tokenizer import Tokenizer, tokenizer_from_bytes
from trapezia.errors import UserError

BLOCK_SAMPLES = 32  # drawn together, from a random stream of their own
QUERY_POWER = 0.01  # The n-th place for a query has the weight n^(power − 1).


@dataclass(frozen=True)
class Mqar:
    """The shape of the samples."""

    vocab_size: int
    length: int
    pairs: int

    def check(self, length_name: str, pairs_name: str) -> None:
        """Refuse a shape that has no samples. The names are those under which the user set the two."""
        if self.length % 2 or self.length < 4 * self.pairs:
            raise UserError(
                f"{length_name} is {self.length}, and MQAR needs an even length of at least 4 tokens a pair.",
                f"Make it even and at least {4 * self.pairs}, or lower {pairs_name}.",
            )
        if self.pairs >= self.vocab_size // 2:
            raise UserError(
                f"{pairs_name} is {self.pairs}, and a vocabulary of {self.vocab_size} has only "
                f"{self.vocab_size // 2 - 1} keys. Lower it, or train with a larger task.vocab_size."
            )

    def draw_block(self, split: str, *key: int) -> Batch:
        """Draw `BLOCK_SAMPLES` samples. They depend on nothing but the shape, the split and the key."""
        random, half, listed = make_generator(split, *key), self.vocab_size // 2, 2 * self.pairs
        keys = 1 + _choose(random, np.ones(half - 1), self.pairs)
        values = half + _choose(random, np.ones(self.vocab_size - half), self.pairs)
        weights = np.arange(1, (self.length - listed) // 2 + 1) ** (QUERY_POWER - 1)
        places = listed + 2 * _choose(random, weights, self.pairs)

        inputs = np.zeros((BLOCK_SAMPLES, self.length), np.int64)
        targets = np.full_like(inputs, NO_LOSS)
        inputs[:, 0:listed:2], inputs[:, 1:listed:2] = keys, values
        np.put_along_axis(inputs, places, keys, 1)
        np.put_along_axis(targets, places, values, 1)
        return Batch(inputs, targets)


def _choose(random: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Draw (BLOCK_SAMPLES, count) indices by weight, without replacement, in the order of drawing."""
    # Each index waits an exponential time at the rate of its weight, and the first to arrive are taken.
    times = random.standard_exponential((BLOCK_SAMPLES, len(weights))) / weights
    first = times.argpartition(count - 1, 1)[:, :count]
    return np.take_along_axis(first, np.take_along_axis(times, first, 1).argsort(1), 1)


def number_tokenizer(vocab_size: int) -> Tokenizer:
    """Make the tokenizer that writes each id as its number. It marks a checkpoint as trained on MQAR."""
    vocabulary = {str(token): token for token in range(vocab_size)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}
    fields = {"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    return tokenizer_from_bytes("mqar", json.dumps(fields).encode())


@dataclass(frozen=True)
class MqarBatches:
    """The `BatchSource` of MQAR. A sample depends on its index and the seed, and not on the batch's size."""

    task: Mqar
    batch_size: int
    seed: int
    shuffle: int = 0  # gives other samples, for a run that starts from another's weights

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.task).encode()).hexdigest()[:16]

    def tokenizer(self) -> Tokenizer:
        return number_tokenizer(self.task.vocab_size)

    def batch(self, indices: Sequence[int]) -> Batch:
        parts = [
            self.task.draw_block("train", self.seed, block, self.shuffle)[[i % BLOCK_SAMPLES for i in own]]
            for block, own in groupby(indices, lambda index: index // BLOCK_SAMPLES)
        ]
        return Batch(np.concatenate([p.inputs for p in parts]), np.concatenate([p.targets for p in parts]))

    def target_count(self, indices: Sequence[int]) -> int:
        return len(indices) * self.task.pairs

    def tokens_through(self, step: int) -> int:
        """Count the input tokens of the first `step` steps."""
        return step * self.batch_size * self.task.length
