"""Mix prepared data sets into batches, as a pure function of the sets, the seed and the sample indices."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trapezia.data.batch import Batch, MediaRows
from trapezia.data.dataset import Dataset, SampleOptions, StoredSet
from trapezia.data.manifest import is_media_dataset, read_manifest
from trapezia.data.media.dataset import MediaDataset
from trapezia.data.order import Mixture
from trapezia.data.positions import Position, place_sets
from trapezia.errors import UserError

CONCURRENT_READS = 32  # hides the latency of a network file system
MIN_FILL = 0.7  # Emptier rows get a warning.


def open_set(path: str | Path) -> Dataset | MediaDataset:
    """Open a prepared set of text or media. A small set is checked whole, and a large one when read."""
    dataset = _read_set(path)
    dataset.check()
    return dataset


def verify_set(path: str | Path) -> Dataset | MediaDataset:
    """Open a prepared set of text or media, and check every byte of it against its manifest."""
    dataset = _read_set(path)
    dataset.verify()
    return dataset


def _read_set(path: str | Path) -> Dataset | MediaDataset:
    folder = Path(path).expanduser()
    return MediaDataset(folder) if is_media_dataset(folder) else Dataset(folder, read_manifest(folder))


class Stretches(NamedTuple):
    """The order for a carried state: each row reads on in one text for some steps, and then all move on."""

    rows: int  # in a step, over all ranks
    steps: int


def fingerprint_mix(fingerprints: Sequence[str], mixture: Mixture) -> str:
    identity = " ".join(f"{each}*{quota}" for each, quota in zip(fingerprints, mixture.quotas, strict=True))
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def count_windows(mixture: Mixture, total_samples: int, stretches: Stretches) -> np.ndarray:
    """Count the stretches that each set has begun among the first samples. Plain samples are (1, 1)."""
    rounds = -(-total_samples // (stretches.rows * stretches.steps))
    return mixture.counts(rounds * stretches.rows)


class Sampler:
    """Gives the batch for any global sample indices, with no state.

    `weights` are the sets' shares of the rows, equal by default. Each set decides what its own samples are:
    windows of a token stream for text, and rows of whole documents for media. `reset_documents` resets the
    model's state after each EOS in text, and `readout` says how media tokens' positions reach the model.

    With `stretches`, whole stretches of text are mixed and shuffled in place of samples. They are shortened
    if a set is too small to give each of its rows one. With `positions`, each set goes on from where other
    runs left it.
    """

    def __init__(
        self,
        datasets: Sequence[Dataset | MediaDataset],
        weights: Sequence[float] | None = None,
        *,
        context: int,
        seed: int,
        reset_documents: bool = False,
        readout: str = "exact",
        stretches: Stretches | None = None,
        positions: Sequence[Position] = (),
    ) -> None:
        for first, second in combinations(datasets, 2):
            _check_mixable(first, second)
        self.datasets = tuple(datasets)
        self.context, self.seed, self.reset_documents = context, seed, reset_documents
        self.vocab_size = datasets[0].vocab_size
        self.recipe = next((dataset.recipe for dataset in datasets if dataset.recipe), None)
        self.picture_features = max(dataset.picture_features for dataset in datasets)
        self.sound_features = max(dataset.sound_features for dataset in datasets)

        self._mixture = Mixture([1.0] * len(datasets) if weights is None else weights)
        self.stretches = stretches and self._fit_stretches(stretches)
        self._rows, self._stretch = self.stretches or (1, 1)
        readers = ThreadPoolExecutor(CONCURRENT_READS, thread_name_prefix="sampler")
        options = SampleOptions(context, "", reset_documents, readout, readers, self._stretch)
        fingerprints = [dataset.fingerprint for dataset in datasets]
        self.positions = place_sets(fingerprints, context * self._stretch, seed, positions)
        self._samples, first_draws = [], []
        for dataset, position in zip(datasets, self.positions, strict=False):
            last, earlier = position.readings[-1], position.readings[:-1]
            self._samples.append(dataset.samples(replace(options, shuffle_key=last.key, earlier=earlier)))
            first_draws.append(self._samples[-1].first_draw + last.drawn * self._stretch)
        self._first_draws = np.array(first_draws)
        # The sets of a mix are read side by side. They wait for `readers`, so they cannot share its threads.
        self._set_threads = ThreadPoolExecutor(CONCURRENT_READS, thread_name_prefix="sampler-set")

        self.fingerprint = fingerprint_mix(fingerprints, self._mixture)

    def batch(self, indices: Sequence[int]) -> Batch:
        """Read one training row for each global sample index."""
        sets, draws = self._locate(indices)
        batch = self._read(sets, draws)
        return replace(batch, continues=bool((draws % self._stretch).all())) if self.stretches else batch

    def _read(self, sets: np.ndarray, draws: np.ndarray) -> Batch:
        if len(self._samples) == 1:
            return self._samples[0].batch(draws)

        def read(number: int) -> tuple[np.ndarray, Batch]:
            rows = np.flatnonzero(sets == number)
            return rows, self._samples[number].batch(draws[rows])

        shape = len(sets), self.context
        inputs, targets = np.empty(shape, np.int64), np.empty(shape, np.int64)
        resets = np.zeros(shape, bool) if any(samples.has_resets for samples in self._samples) else None
        media = []
        for rows, part in self._set_threads.map(read, sorted(set(sets.tolist()))):
            inputs[rows], targets[rows] = part.inputs, part.targets
            if resets is not None and part.resets is not None:
                resets[rows] = part.resets
            if part.media is not None:
                media.append(part.media._replace(row=rows[part.media.row]))
        return Batch(inputs, targets, resets, media=MediaRows.concatenate(media) if media else None)

    def target_count(self, indices: Sequence[int]) -> int:
        """Count the targets that `batch(indices)` scores, without reading it."""
        sets, draws = self._locate(indices)
        return sum(each.target_count(draws[sets == number]) for number, each in enumerate(self._samples))

    def validation_samples(self, max_tokens: int) -> int:
        """Count the rows that the first `max_tokens` of the first set's validation split take."""
        return self._samples[0].validation_samples(max_tokens)

    def validation_batch(self, indices: Sequence[int], max_tokens: int) -> Batch:
        """Read some of those rows, which are not shuffled. Nothing past their end is scored."""
        return self._samples[0].validation_batch(indices, max_tokens)

    def epochs(self, total_samples: int) -> float:
        """Return the most epochs that a run of `total_samples` makes over any one set."""
        return float((self._count_draws(total_samples) / [each.count for each in self._samples]).max())

    def repeat_warnings(self, total_samples: int) -> list[str]:
        """Return a warning for each set that a run of `total_samples` would go through more than once."""
        draws = self._count_draws(total_samples).tolist()
        return [
            f"The run will repeat data: it draws {drawn:,} samples from {dataset.path}, which has "
            f"{samples.count:,} ({drawn / samples.count:.2f} epochs)."
            for dataset, samples, drawn in zip(self.datasets, self._samples, draws, strict=True)
            if drawn > samples.count
        ]

    def skip_warnings(self) -> list[str]:
        """Return a warning for each set of which a changed context puts off some unread text."""
        return [
            f"{samples.passed_over:,} unread tokens of {dataset.path} share their new samples with text that "
            "was trained on at another context, so they wait until the rest is used up."
            for dataset, samples in zip(self.datasets, self._samples, strict=True)
            if samples.passed_over
        ]

    def padding_warnings(self) -> list[str]:
        """Return a warning for each set whose documents leave much of a row empty."""
        return [
            f"Whole documents of {dataset.path} fill only {samples.fill:.0%} of a row, and the rest is "
            "padding. A longer data.context, or one that is a multiple of their length, wastes less."
            for dataset, samples in zip(self.datasets, self._samples, strict=True)
            if samples.fill < MIN_FILL
        ]

    def _locate(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the set and the draw of each global index. Plain samples are stretches of one step."""
        steps, rows = np.divmod(np.asarray(indices, dtype=np.int64), self._rows)
        rounds, places = np.divmod(steps, self._stretch)
        sets, stretches = self._mixture.locate(rounds * self._rows + rows)
        return sets, self._first_draws[sets] + stretches * self._stretch + places

    def _count_draws(self, total_samples: int) -> np.ndarray:
        """Count each set's draws among the first samples. A stretch that was begun counts whole."""
        windows = count_windows(self._mixture, total_samples, Stretches(self._rows, self._stretch))
        return self._first_draws + windows * self._stretch

    def _fit_stretches(self, wanted: Stretches) -> Stretches:
        steps, quotas = wanted.steps, self._mixture.quotas.tolist()
        for dataset, quota in zip(self.datasets, quotas, strict=True):
            if not isinstance(dataset, Dataset):
                raise UserError(
                    f"data.carry_state needs text that runs on from row to row, and {dataset.path} holds "
                    "media, whose documents each begin afresh.",
                    "Leave one of the two out.",
                )
            rows, samples = -(-wanted.rows * quota // sum(quotas)), dataset.count_samples(self.context)
            if samples < 2 * rows:
                raise UserError(
                    f"data.carry_state needs two samples for each of the {rows:,} rows that {dataset.path} "
                    f"fills in a step, and it has {max(samples, 0):,}.",
                    "Prepare more text, or lower batch.size or data.context.",
                )
            steps = min(steps, samples // rows)
        return wanted._replace(steps=steps)


def _check_mixable(first: StoredSet, second: StoredSet) -> None:
    """Refuse two sets that one model could not read."""
    if len({(each.manifest.tokenizer_fingerprint, each.eos_id) for each in (first, second)}) > 1:
        raise UserError(
            f"{first.path} and {second.path} have different tokenizers or EOS tokens, so they cannot be "
            "mixed. Prepare both with the same one."
        )
    conflict = first.recipe.find_conflict(second.recipe) if first.recipe and second.recipe else None
    for name in ("picture_features", "sound_features"):
        ours, theirs = getattr(first, name), getattr(second, name)
        if ours and theirs and ours != theirs:
            conflict = conflict or f"{name} is {ours} in one and {theirs} in the other"
    if conflict:
        raise UserError(
            f"{first.path} and {second.path} differ in their frequency banks or features, so they cannot "
            f"be mixed: {conflict}. Prepare both with the same --media flags."
        )
