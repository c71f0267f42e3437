"""The order of samples, computed directly for any index and with no state.

`shuffle` orders text and `permutation` orders media. They give different orders, and each defines the batches
of stored runs, so neither can replace the other.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from trapezia.errors import UserError

FEISTEL_ROUNDS = 8
MIXTURE_PERIOD = 100_000  # Weights are rounded to shares of this many samples.
SPLITS = ("train", "validation", "test")


def permute(positions: np.ndarray, size: int, key: str) -> np.ndarray:
    """Return where a pseudo-random permutation of range(size), chosen by `key`, sends each position.

    A Feistel network permutes the next power of four, and values that land outside go round again.
    """
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * FEISTEL_ROUNDS), "<u8")
    values = positions.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = np.divmod(values[outside], np.uint64(1 << half))
        for round_key in round_keys:
            left, right = right, left ^ (_scramble(right + round_key) >> (64 - half))
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)


def shuffle(draws: np.ndarray, size: int, key: str) -> np.ndarray:
    """Return the sample that each draw takes. Every epoch of `size` draws is a permutation of its own."""
    epochs, samples = np.divmod(draws, size)
    for epoch in set(epochs.tolist()):
        within = epochs == epoch
        samples[within] = permute(samples[within], size, f"{key}/{epoch}")
    return samples


def permutation(size: int, key: str) -> np.ndarray:
    """Return a whole permutation of range(size), for things that are listed in memory anyway."""
    start = np.frombuffer(hashlib.shake_128(key.encode()).digest(8), "<u8")
    return _scramble(np.arange(size, dtype=np.uint64) + start).argsort()  # no two values are equal


def make_generator(split: str, *key: int) -> np.random.Generator:
    """Make the random stream for synthetic samples of a split. Two splits never share a stream."""
    return np.random.default_rng(np.random.SeedSequence(list(key), spawn_key=(SPLITS.index(split),)))


def _scramble(values: np.ndarray) -> np.ndarray:
    """Mix the bits of uint64 values with SplitMix64's finaliser, which is a bijection."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


class Mixture:
    """Interleaves sets evenly, so that any run of samples holds each set in proportion to its weight."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.quotas = _compute_quotas(weights)
        sets = np.repeat(np.arange(len(weights)), self.quotas)
        draws = np.concatenate([np.arange(quota) for quota in self.quotas])
        turns = np.argsort((draws + 0.5) / self.quotas[sets], kind="stable")
        self._sets, self._draws = sets[turns], draws[turns]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the set of each global index, and its draw: how many samples that set gave before it."""
        periods, turns = np.divmod(indices, len(self._sets))
        sets = self._sets[turns]
        return sets, periods * self.quotas[sets] + self._draws[turns]

    def counts(self, total: int) -> np.ndarray:
        """Count how many of the first `total` samples each set gives."""
        periods, rest = divmod(total, len(self._sets))
        return periods * self.quotas + np.bincount(self._sets[:rest], minlength=len(self.quotas))


def _compute_quotas(weights: Sequence[float]) -> np.ndarray:
    """Return how many samples each set gives in one period of the mix."""
    total = sum(weights)
    if not math.isfinite(total) or min(weights) <= 0 or min(weights) / total * MIXTURE_PERIOD < 0.5:
        raise UserError(
            f"The weights of the mix are {list(weights)}. "
            f"Each must be at least 1/{MIXTURE_PERIOD:,} of their sum."
        )
    quotas = [round(weight / total * MIXTURE_PERIOD) for weight in weights]
    return np.array(quotas) // math.gcd(*quotas)
