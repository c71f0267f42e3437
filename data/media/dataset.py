"""Read a prepared set of media documents, and pack whole documents into rows.

Torch is imported only once tensors are asked for.
"""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.checksums import REPAIR
from trapezia.data.dataset import SampleOptions, Samples, StoredSet
from trapezia.data.manifest import MediaManifest, read_manifest
from trapezia.data.media.recipe import RECIPE, MediaRecipe, read_recipe
from trapezia.data.media.records import INDEX, INDEX_ROW, Layout, Records
from trapezia.data.order import permutation
from trapezia.errors import UserError

if TYPE_CHECKING:
    from trapezia.data.media.clips import Codec, Document

BYTES_WORTH_A_THREAD = 1 << 16


class MediaDataset(StoredSet):
    """A set of whole documents of text and clips. Only its index is held in memory.

    A document's `number` counts through both splits, validation first. Its `index` counts within its split.
    """

    manifest: MediaManifest
    recipe: MediaRecipe

    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        if not isinstance(manifest, MediaManifest):
            raise UserError(f"{path} is a set of text alone, and this needs one of media documents.")
        super().__init__(path, manifest)
        self.index = np.frombuffer(_read_checked(path / INDEX, manifest.index_sha256), INDEX_ROW)
        _read_checked(path / RECIPE, manifest.recipe_sha256)
        recipe = read_recipe(path)
        assert recipe is not None
        self.recipe = recipe
        self.picture_features, self.sound_features = manifest.picture_features, manifest.sound_features
        self.layout = Layout(recipe.pairs, self.picture_features, self.sound_features)
        # The byte at which each document begins, and each shard, with the shards end to end.
        self._offsets = np.append(0, self.layout.record_sizes(self.index).cumsum())
        self._shard_offsets = np.cumsum([0, *(shard.size for shard in manifest.shards)])
        if self._offsets[-1] != self.size or not 0 <= manifest.validation_documents < len(self.index):
            raise UserError(f"The manifest of {path} does not describe its {INDEX}.", REPAIR)

    @cached_property
    def codec(self) -> "Codec":
        from trapezia.data.media.clips import Codec

        return Codec(self.recipe, self.layout, self.vocab_size)

    def samples(self, options: SampleOptions) -> "PackedSamples":
        if options.earlier:
            raise UserError(
                f"{self.path} holds media, which another data.context packs into other rows, so a branch "
                "could not tell which were trained on.",
                "Keep the context, or start a new run from the weights with --init_from.",
            )
        return PackedSamples(self, options)

    def check(self) -> None:
        super().check()
        if self.is_small:
            self.records(np.arange(len(self.index)))

    def numbers(self, split: str) -> range:
        """Return the numbers of the documents in a split."""
        boundary = self.manifest.validation_documents
        return {"validation": range(boundary), "train": range(boundary, len(self.index))}[split]

    def documents(self, split: str) -> int:
        """Count the documents in a split."""
        return len(self.numbers(split))

    def read(self, split: str, index: int) -> "Document":
        """Read a document as arrays of token ids and clips."""
        return self.codec.decode(self.records(np.array([self.numbers(split)[index]])))

    def fields(self, split: str, index: int) -> dict[str, Any]:
        """Read the values that a document's source record held beside its content, such as a label."""
        return self.note(self.numbers(split)[index])["fields"]

    def note(self, number: int) -> dict[str, Any]:
        """Read the JSON that is stored with a document: its `fields`, and `where` it was listed."""
        (record,) = self._read_bytes(np.array([number]))
        try:
            return json.loads(record[-int(self.index["note_bytes"][number]) :])
        except ValueError as error:
            raise self._damage_error(number, "a document's note is not JSON") from error

    def records(self, numbers: np.ndarray, readers: Executor | None = None) -> Records:
        """Read and check the records of some documents, end to end."""
        size = int((self._offsets[numbers + 1] - self._offsets[numbers]).sum())
        threads = min(len(numbers), size // BYTES_WORTH_A_THREAD)
        if readers and threads > 1:
            parts = readers.map(self._read_bytes, np.array_split(numbers, threads))
            stored = [record for part in parts for record in part]
        else:
            stored = self._read_bytes(numbers)
        records = self.layout.parse(stored, self.index[numbers])
        if records.find_problem(self.vocab_size):  # Look at each in turn, to name its shard.
            for number, record in zip(numbers, stored, strict=True):
                if problem := self.layout.parse([record], self.index[[number]]).find_problem(self.vocab_size):
                    raise self._damage_error(number, problem)
        return records

    def _read_bytes(self, numbers: np.ndarray) -> list[bytes]:
        starts, shards = self._offsets[numbers], self._find_shards(numbers)
        spans = np.stack(
            [shards, starts - self._shard_offsets[shards], self._offsets[numbers + 1] - starts], 1
        )
        return [
            record
            for shard, run in groupby(spans.tolist(), key=lambda span: span[0])
            for record in self.files[shard].read(span[1:] for span in run)
        ]

    def _find_shards(self, numbers: Any) -> Any:
        return self._shard_offsets.searchsorted(self._offsets[numbers], side="right") - 1

    def _damage_error(self, number: int, problem: str) -> UserError:
        return UserError(f"{self.files[self._find_shards(number)].path} has been altered: {problem}.", REPAIR)


def open_media_dataset(path: str | Path) -> MediaDataset:
    """Open a set of media documents. A small set is checked whole, and a large one when read."""
    dataset = MediaDataset(Path(path).expanduser())
    dataset.check()
    return dataset


def _read_checked(path: Path, sha256: str) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing.", REPAIR)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} has been altered: its checksum is not the manifest's.", REPAIR)
    return content


# Packing


@dataclass(frozen=True)
class Packing:
    """Which documents share each row."""

    numbers: np.ndarray  # (documents,) row after row
    starts: np.ndarray  # (rows + 1,) where each row begins among them

    def __len__(self) -> int:
        return len(self.starts) - 1

    def select(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the documents of some rows, and (rows,) how many each has. A row past the last has none."""
        first, end = (self.starts[np.minimum(edge, len(self))] for edge in (rows, rows + 1))
        return self.numbers[np.repeat(first, end - first) + _concatenate_ranges(end - first)], end - first


def pack(numbers: np.ndarray, lengths: np.ndarray, context: int) -> Packing:
    """Fill rows with the documents in the order given, each row until the next document does not fit."""
    edges = np.append(0, lengths.cumsum())
    following = edges.searchsorted(edges + context, side="right") - 1
    starts = [0]
    while starts[-1] < len(numbers):
        starts.append(following.item(starts[-1]))
    return Packing(numbers, np.array(starts))


class PackedSamples(Samples):
    """A sample is a row of whole documents, so that an answer is never cut from its clip.

    A document of n tokens takes n − 1 positions, since its last token is only a target. The training
    documents are shuffled and packed once, and each epoch takes the rows in an order of its own.
    """

    has_resets = True

    def __init__(self, dataset: MediaDataset, options: SampleOptions) -> None:
        _check_lengths(dataset, options.context)
        self._dataset, self._options = dataset, options
        train, key = dataset.numbers("train"), options.shuffle_key
        numbers = train.start + permutation(len(train), key)
        self._packing = pack(numbers, self._get_lengths(numbers), options.context)
        self.count = len(self._packing)
        self.fill = (dataset.tokens("train") - len(train)) / (self.count * options.context)
        self._epoch_order = lru_cache(2)(lambda epoch: permutation(self.count, f"{key}/{epoch}"))
        self._validation_packing = lru_cache(1)(self._pack_validation)

    def batch(self, draws: np.ndarray) -> Batch:
        return self._read_rows(*self._select(draws))

    def target_count(self, draws: np.ndarray) -> int:
        numbers, _ = self._select(draws)
        return int(self._dataset.index["targets"][numbers].sum())

    def validation_samples(self, max_tokens: int) -> int:
        return len(self._validation_packing(max_tokens))

    def validation_batch(self, indices: Sequence[int], max_tokens: int) -> Batch:
        return self._read_rows(*self._validation_packing(max_tokens).select(np.asarray(indices, np.int64)))

    def _pack_validation(self, max_tokens: int) -> Packing:
        """Pack the validation documents that begin within `max_tokens`."""
        numbers = np.arange(self._dataset.documents("validation"))
        lengths = self._get_lengths(numbers)
        kept = lengths.cumsum() - lengths < max_tokens
        return pack(numbers[kept], lengths[kept], self._options.context)

    def _get_lengths(self, numbers: np.ndarray) -> np.ndarray:
        return self._dataset.index["tokens"][numbers].astype(np.int64) - 1

    def _select(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, rows = np.divmod(draws, self.count)
        for epoch in sorted(set(epochs.tolist())):
            rows[epochs == epoch] = self._epoch_order(epoch)[rows[epochs == epoch]]
        return self._packing.select(rows)

    def _read_rows(self, numbers: np.ndarray, counts: np.ndarray) -> Batch:
        """Read documents, and lay `counts[i]` of them into row i."""
        records, lengths = self._dataset.records(numbers, self._options.readers), self._get_lengths(numbers)
        edges = np.append(0, lengths.cumsum())  # of the documents' positions, with the rows end to end
        filled = np.arange(self._options.context) < np.diff(edges[np.append(0, counts.cumsum())])[:, None]
        source = np.arange(edges[-1]) + np.repeat(np.arange(len(numbers)), lengths)  # skips the last tokens
        ids, following = records.ids[source], records.ids[source + 1]

        # A negative id stands for a media token, which is never a target.
        inputs, targets = np.zeros(filled.shape, np.int64), np.full(filled.shape, NO_LOSS, np.int64)
        inputs[filled], targets[filled] = np.maximum(ids, 0), np.where(following < 0, NO_LOSS, following)
        resets = np.zeros(filled.shape, bool)
        resets[filled] = _concatenate_ranges(lengths) == 0
        if not len(records.states):
            return Batch(inputs, targets, resets)
        row, place = (axis[ids < 0] for axis in filled.nonzero())
        media = self._dataset.codec.decode_media(records, row, place, self._options.readout)
        return Batch(inputs, targets, resets, media=media)


def _concatenate_ranges(lengths: np.ndarray) -> np.ndarray:
    """Return range(length) for each length, end to end."""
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
