"""Read a prepared data set, and cut it into samples.

`StoredSet` and `Samples` are what the sampler knows of any set. `Dataset` and `TextSamples` implement them
for text, and `trapezia.data.media.dataset` does so for media.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trapezia import console
from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.checksums import REPAIR, CheckedFile
from trapezia.data.digests import read_in_threads
from trapezia.data.manifest import TOKEN_TYPES, Manifest, MediaManifest, MediaShard, read_manifest
from trapezia.data.positions import Reading, WindowOrder
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.errors import UserError

if TYPE_CHECKING:
    from trapezia.data.media.recipe import MediaRecipe

READ_TOKENS = 1 << 20  # the most that one read takes from a shard
CHECKED_ON_OPENING_BYTES = 1 << 26  # Checksums of so little data cost less than an import.


@dataclass(frozen=True)
class SampleOptions:
    """How the sampler wants one data set cut into samples."""

    context: int
    shuffle_key: str  # differs from seed to seed, and between the sets of a mix
    reset_documents: bool  # for text; media documents always reset the state
    readout: str  # for media
    readers: Executor  # threads for reading from disk
    stretch: int = 1  # Text is shuffled in stretches of this many consecutive samples.
    earlier: tuple[Reading, ...] = ()  # what a branch's ancestors read of the set at other contexts


class Samples(ABC):
    """One data set as rows of `context` positions.

    Draw d is the d-th training sample that a run takes from this set. Each epoch of `count` draws takes every
    sample once, in an order of its own.
    """

    count: int  # training samples in an epoch
    has_resets: bool  # whether its batches have `resets`
    fill: float = 1.0  # the share of a row that is not padding
    first_draw = (
        0  # After `earlier` readings, the draws before this one stand for the text that they touched.
    )
    passed_over = 0  # the tokens among those that were never read

    @abstractmethod
    def batch(self, draws: np.ndarray) -> Batch:
        """Read one training row for each of the (rows,) draws."""

    @abstractmethod
    def target_count(self, draws: np.ndarray) -> int:
        """Count the targets that `batch(draws)` scores, without reading it."""

    @abstractmethod
    def validation_samples(self, max_tokens: int) -> int:
        """Count the rows that the first `max_tokens` of the validation split take."""

    @abstractmethod
    def validation_batch(self, indices: Sequence[int], max_tokens: int) -> Batch:
        """Read some of those rows. An index past the last gives a row in which nothing is scored."""


class StoredSet(ABC):
    """A finished set of text or media. It holds no file open, so any number of shards and threads fit."""

    # How its media became tokens, and how wide their features are. A set of text has none.
    recipe: "MediaRecipe | None" = None
    picture_features = 0
    sound_features = 0

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.vocab_size, self.eos_id = manifest.vocab_size, manifest.eos_id
        self.fingerprint = manifest.fingerprint
        self.dtype = TOKEN_TYPES[manifest.dtype]
        self.files = [
            CheckedFile(
                path,
                shard.path,
                shard.size if isinstance(shard, MediaShard) else shard.tokens * self.dtype.itemsize,
                shard.sha256,
            )
            for shard in manifest.shards
        ]
        self.size = sum(file.size for file in self.files)  # in bytes
        self.is_small = self.size <= CHECKED_ON_OPENING_BYTES
        self._splits = {
            "validation": range(manifest.validation_tokens),
            "train": range(manifest.validation_tokens, manifest.tokens),
        }

    @abstractmethod
    def samples(self, options: SampleOptions) -> Samples:
        """Cut the set into samples, or refuse a context that it cannot serve."""

    def tokens(self, split: str) -> int:
        """Count the tokens of the `train` or the `validation` split."""
        return len(self._splits[split])

    def tokenizer(self) -> Tokenizer:
        """Load the tokenizer that is stored with the set, and check that it made the set's tokens."""
        tokenizer = load_tokenizer(self.path)
        if (tokenizer.fingerprint, tokenizer.eos_id) != (self.manifest.tokenizer_fingerprint, self.eos_id):
            raise UserError(f"The tokenizer in {self.path} is not the one that made its tokens.", REPAIR)
        return tokenizer

    def check(self) -> None:
        """Check all of a small set, and the shard sizes of a large one. Every later read is checked too."""
        for file in self.files:
            if damage := file.find_damage() if self.is_small else file.find_size_mismatch():
                raise UserError(damage, REPAIR)
        if not self.is_small and self.files[-1].read_table() is None:
            console.log(
                f"{self.path} has no block checksums, so each shard is read whole before its first use, "
                "once. `trapezia verify` does that ahead of a run."
            )

    def verify(self) -> None:
        """Read every shard and the tokenizer, and name all that are damaged."""
        found = read_in_threads(
            lambda file, on_read: file.find_damage(on_read, cache=not self.is_small),
            self.files,
            "bytes checked",
            self.size,
        )
        if damage := list(filter(None, found)):
            raise UserError(
                "\n".join([*damage, "Restore what is damaged, or prepare the data again in a new folder."])
            )
        self.tokenizer()


class Dataset(StoredSet):
    """A set of text: each split is one stream of token ids, with EOS after every document."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        if isinstance(manifest, MediaManifest):
            raise UserError(f"{path} is a set of media documents, and this needs one of text alone.")
        super().__init__(path, manifest)
        self._runs = [
            (file, run)
            for file, shard in zip(self.files, manifest.shards, strict=True)
            for run in shard.runs()
        ]
        self._starts = [0, *accumulate(len(run) for _, run in self._runs)]

    def samples(self, options: SampleOptions) -> "TextSamples":
        return TextSamples(self, options)

    def count_samples(self, context: int) -> int:
        return (self.tokens("train") - 1) // context

    def read(self, split: str, start: int, count: int) -> np.ndarray:
        """Read (count,) int64 tokens of a split, from position `start` on."""
        if not 0 <= start <= start + count <= self.tokens(split):
            raise IndexError(f"{count} tokens at {start} lie outside the {self.tokens(split)} of {split}")
        tokens = np.empty(count, dtype=np.int64)
        done = 0
        while done < count:
            position = self._splits[split].start + start + done
            number = bisect_right(self._starts, position) - 1
            file, run = self._runs[number]
            wanted = run[position - self._starts[number] :][: min(count - done, READ_TOKENS)]
            tokens[done : done + len(wanted)] = self._read_file(file, wanted)
            done += len(wanted)
        return tokens

    def _read_file(self, file: CheckedFile, wanted: range) -> np.ndarray:
        width = self.dtype.itemsize
        (data,) = file.read([(wanted.start * width, len(wanted) * width)])
        tokens = np.frombuffer(data, self.dtype)
        if tokens.max() >= self.vocab_size:
            raise UserError(f"{file.path} has been altered: it holds the id {tokens.max():,}.", REPAIR)
        return tokens


class TextSamples(Samples):
    """A sample is `context + 1` consecutive tokens, and samples begin `context` apart.

    The draws of one stretch take consecutive samples. Samples after the last whole stretch are left out.
    """

    def __init__(self, dataset: Dataset, options: SampleOptions) -> None:
        if dataset.tokens("train") <= options.context:
            raise UserError(
                f"{dataset.path} has {dataset.tokens('train'):,} training tokens, and one sample needs "
                f"{options.context + 1:,}. Prepare more text, or lower data.context."
            )
        self._dataset, self._options, self._context = dataset, options, options.context
        window = options.context * options.stretch
        self._order = WindowOrder(dataset.tokens("train") - 1, window, options.shuffle_key, options.earlier)
        self.count, self.first_draw = self._order.count * options.stretch, self._order.first * options.stretch
        self.passed_over = self._order.passed_over
        self.has_resets = options.reset_documents

    def batch(self, draws: np.ndarray) -> Batch:
        length = self._options.stretch
        stretches, places = np.divmod(draws, length)
        samples = self._order.locate(stretches) * length + places
        batch = self._read_rows("train", samples.tolist(), self.count * self._context)
        if batch.resets is not None:
            for row in np.flatnonzero(places):  # A document may have ended with the sample before.
                [before] = self._dataset.read("train", int(samples[row]) * self._context - 1, 1)
                batch.resets[row, 0] = before == self._dataset.eos_id
        return batch

    def target_count(self, draws: np.ndarray) -> int:
        return len(draws) * self._context

    def validation_samples(self, max_tokens: int) -> int:
        return -(-self._count_validation_targets(max_tokens) // self._context)

    def validation_batch(self, indices: Sequence[int], max_tokens: int) -> Batch:
        return self._read_rows("validation", indices, self._count_validation_targets(max_tokens))

    def _count_validation_targets(self, max_tokens: int) -> int:
        return max(0, min(max_tokens, self._dataset.tokens("validation") - 1))

    def _read_rows(self, split: str, samples: Sequence[int], targets: int) -> Batch:
        """Read samples of a split, all at once. Only the split's first `targets` targets are scored."""
        rows = np.empty((len(samples), self._context + 1), dtype=np.int64)

        def read(row: int) -> None:
            start = samples[row] * self._context
            count = min(self._context, targets - start) + 1 if start < targets else 0
            if count:
                rows[row, :count] = self._dataset.read(split, start, count)
            rows[row, count:] = NO_LOSS

        list(self._options.readers.map(read, range(len(rows))))
        inputs, resets = np.maximum(rows[:, :-1], 0), None
        if self.has_resets:
            resets = np.zeros(inputs.shape, dtype=bool)
            resets[:, 1:] = rows[:, :-2] == self._dataset.eos_id
        return Batch(inputs, np.ascontiguousarray(rows[:, 1:]), resets)


def open_dataset(path: str | Path) -> Dataset:
    """Open a set of text that `prepare` wrote. A small set is checked whole, and a large one when read."""
    folder = Path(path).expanduser()
    dataset = Dataset(folder, read_manifest(folder))
    dataset.check()
    return dataset
