"""Batches of text and media as a pure function of the data sets, the seed and the global sample indices."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from trapezia.data.batch import NO_LOSS, Batch, MediaRows
from trapezia.data.dataset import Dataset, open_dataset
from trapezia.data.media.dataset import MediaDataset, check_alike, is_media_dataset, open_media_dataset
from trapezia.data.media.packing import PackedSet
from trapezia.data.order import Mixture, shuffle
from trapezia.errors import UserError

CONCURRENT_READS = 32  # hides the latency of a network file system
LEAST_FILL = 0.7


def open_set(path: str | Path) -> Dataset | MediaDataset:
    """A prepared set of either kind."""
    return open_media_dataset(path) if is_media_dataset(path) else open_dataset(path)


class Sampler:
    """A sample of text is `context + 1` consecutive tokens, and samples begin `context` apart.

    A sample of a media set is a row of whole documents.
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
    ) -> None:
        _check(datasets, context)
        self.datasets = tuple(datasets)
        self.context, self.seed, self.reset_documents = context, seed, reset_documents
        self.vocab_size = datasets[0].vocab_size
        self._mixture = Mixture([1.0] * len(datasets) if weights is None else weights)
        self._readers = ThreadPoolExecutor(CONCURRENT_READS, thread_name_prefix="sampler")
        self._text = {number: each for number, each in enumerate(datasets) if isinstance(each, Dataset)}
        self._packed = {
            number: PackedSet(each, context, f"{seed}/{number}", readout, self._readers)
            for number, each in enumerate(datasets)
            if isinstance(each, MediaDataset)
        }
        media = [packed.dataset for packed in self._packed.values()]
        self.recipe = media[0].recipe if media else None
        self.picture_features = max((each.picture_features for each in media), default=0)
        self.sound_features = max((each.sound_features for each in media), default=0)
        self._sizes = [
            self._packed[number].samples if number in self._packed else (each.tokens("train") - 1) // context
            for number, each in enumerate(datasets)
        ]
        shares = zip(datasets, self._mixture.quotas, strict=True)
        identity = " ".join(f"{dataset.fingerprint}*{quota}" for dataset, quota in shares)
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def batch(self, indices: Sequence[int]) -> Batch:
        sets, draws = self._mixture.locate(np.asarray(indices, dtype=np.int64))
        if not self._packed:
            return self._text_batch(sets, draws)
        is_text = np.isin(sets, list(self._text))
        parts = [(is_text, self._text_batch(sets[is_text], draws[is_text]))] if is_text.any() else []
        for number, packed in self._packed.items():
            if (own := sets == number).any():
                parts.append((own, packed.batch(draws[own])))
        return _woven(parts, (len(sets), self.context))

    def target_count(self, indices: Sequence[int]) -> int:
        if not self._packed:
            return len(indices) * self.context
        sets, draws = self._mixture.locate(np.asarray(indices, dtype=np.int64))
        in_media = sum(packed.target_count(draws[sets == number]) for number, packed in self._packed.items())
        return in_media + int(np.isin(sets, list(self._text)).sum()) * self.context

    def validation_samples(self, max_tokens: int) -> int:
        if first := self._packed.get(0):
            return first.validation_samples(max_tokens)
        return -(-self._validation_targets(max_tokens) // self.context)

    def validation_batch(self, indices: Sequence[int], max_tokens: int) -> Batch:
        """Samples of the first set's validation split, in order. Nothing past its end is scored."""
        if first := self._packed.get(0):
            return first.validation_batch(indices, max_tokens)
        targets = self._validation_targets(max_tokens)
        rows = np.full((len(indices), self.context + 1), NO_LOSS, dtype=np.int64)

        def read(row: int) -> None:
            start = indices[row] * self.context
            if (count := min(self.context, targets - start)) > 0:
                rows[row, : count + 1] = self._text[0].read("validation", start, count + 1)

        list(self._readers.map(read, range(len(rows))))
        return self._shifted(rows)

    def epochs(self, total_samples: int) -> float:
        """The most passes that a run of so many samples makes over any one set."""
        return float((self._mixture.counts(total_samples) / self._sizes).max())

    def repeat_warnings(self, total_samples: int) -> list[str]:
        """A line for each set that a run of so many samples would go through more than once."""
        counts = self._mixture.counts(total_samples).tolist()
        return [
            f"The run will repeat data: it draws {count:,} samples from {dataset.path}, which has {size:,} "
            f"({count / size:.2f} epochs)."
            for dataset, size, count in zip(self.datasets, self._sizes, counts, strict=True)
            if count > size
        ]

    def padding_warnings(self) -> list[str]:
        """A line for each media set whose documents leave much of a row empty."""
        return [
            f"Whole documents of {packed.dataset.path} fill only {packed.fill:.0%} of a row, and the rest is "
            "padding. A longer data.context, or one that is a multiple of their length, wastes less."
            for packed in self._packed.values()
            if packed.fill < LEAST_FILL
        ]

    def _text_batch(self, sets: np.ndarray, samples: np.ndarray) -> Batch:
        for number in self._text:
            own = sets == number
            samples[own] = shuffle(samples[own], self._sizes[number], f"{self.seed}/{number}")
        rows = np.empty((len(samples), self.context + 1), dtype=np.int64)

        def read(row: int) -> None:
            start = int(samples[row]) * self.context
            rows[row] = self._text[sets[row]].read("train", start, self.context + 1)

        list(self._readers.map(read, range(len(rows))))
        return self._shifted(rows)

    def _validation_targets(self, max_tokens: int) -> int:
        return max(0, min(max_tokens, self.datasets[0].tokens("validation") - 1))

    def _shifted(self, rows: np.ndarray) -> Batch:
        inputs, resets = np.maximum(rows[:, :-1], 0), None
        if self.reset_documents:
            resets = np.zeros(inputs.shape, dtype=bool)
            resets[:, 1:] = rows[:, :-2] == self.datasets[0].eos_id
        return Batch(inputs, np.ascontiguousarray(rows[:, 1:]), resets)


def _woven(parts: Sequence[tuple[np.ndarray, Batch]], shape: tuple[int, int]) -> Batch:
    """One batch of several, each with a mask of the rows that it takes."""
    inputs, targets, resets = np.empty(shape, np.int64), np.empty(shape, np.int64), np.zeros(shape, bool)
    media = []
    for own, part in parts:
        inputs[own], targets[own] = part.inputs, part.targets
        if part.resets is not None:
            resets[own] = part.resets
        if part.media is not None:
            media.append(part.media._replace(row=np.flatnonzero(own)[part.media.row]))
    return Batch(inputs, targets, resets, media=MediaRows.concatenate(media) if media else None)


def _check(datasets: Sequence[Dataset | MediaDataset], context: int) -> None:
    check_alike([dataset for dataset in datasets if isinstance(dataset, MediaDataset)])
    first = datasets[0]
    for dataset in datasets:
        if (dataset.manifest.tokenizer_fingerprint, dataset.eos_id) != (
            first.manifest.tokenizer_fingerprint,
            first.eos_id,
        ):
            raise UserError(
                f"{first.path} and {dataset.path} have different tokenizers or EOS tokens, so they cannot be "
                "mixed. Prepare both with the same one."
            )
        if isinstance(dataset, Dataset) and dataset.tokens("train") <= context:
            raise UserError(
                f"{dataset.path} has {dataset.tokens('train'):,} training tokens, and one sample needs "
                f"{context + 1:,}. Prepare more text, or lower data.context."
            )
