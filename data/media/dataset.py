"""Reading a prepared set of media documents. Torch is imported only once tensors are asked for."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property
from itertools import combinations, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trapezia.data import dataset as text
from trapezia.data.checksums import REPAIR
from trapezia.data.dataset import StoredSet, check_shards, verify_shards
from trapezia.data.manifest import MediaManifest, is_media_dataset, read_manifest
from trapezia.data.media.recipe import RECIPE, read_recipe
from trapezia.data.media.records import INDEX, INDEX_ROW, Layout, Records
from trapezia.errors import UserError

if TYPE_CHECKING:
    from trapezia.data.media.clips import Document
    from trapezia.data.media.storing import Codec

__all__ = ["MediaDataset", "check_alike", "is_media_dataset", "open_media_dataset", "verify_media_dataset"]

BYTES_WORTH_A_THREAD = 1 << 16


class MediaDataset(StoredSet):
    """Holds the index in memory, and nothing else. Documents are numbered through both splits."""

    manifest: MediaManifest

    def __init__(self, path: Path) -> None:
        manifest = read_manifest(path)
        if not isinstance(manifest, MediaManifest):
            raise UserError(f"{path} is a set of text alone, and this needs one of media documents.")
        super().__init__(path, manifest)
        self.index = np.frombuffer(_checked(path / INDEX, manifest.index_sha256), INDEX_ROW)
        _checked(path / RECIPE, manifest.recipe_sha256)
        recipe = read_recipe(path)
        assert recipe is not None
        self.recipe = recipe
        self.picture_features, self.sound_features = manifest.picture_features, manifest.sound_features
        self.layout = Layout(recipe.pairs, self.picture_features, self.sound_features)
        # Where each document begins, and each shard, with the shards end to end.
        self._offsets = np.append(0, self.layout.record_sizes(self.index).cumsum())
        self._shard_offsets = np.cumsum([0, *(shard.size for shard in manifest.shards)])
        if self._offsets[-1] != self.size or not 0 <= manifest.validation_documents < len(self.index):
            raise UserError(f"The manifest of {path} does not describe its {INDEX}. {REPAIR}")

    @cached_property
    def codec(self) -> "Codec":
        from trapezia.data.media.storing import Codec

        return Codec(self.recipe, self.layout, self.vocab_size)

    def numbers(self, split: str) -> range:
        boundary = self.manifest.validation_documents
        return {"validation": range(boundary), "train": range(boundary, len(self.index))}[split]

    def documents(self, split: str) -> int:
        return len(self.numbers(split))

    def read(self, split: str, index: int) -> "Document":
        return self.codec.document(self.records(np.array([self.numbers(split)[index]])))

    def fields(self, split: str, index: int) -> dict[str, Any]:
        """What the document's record held beside its content."""
        return self.note(self.numbers(split)[index])["fields"]

    def note(self, number: int) -> dict[str, Any]:
        """A document's `fields`, and `where` it was listed."""
        (record,) = self._read(np.array([number]))
        try:
            return json.loads(record[-int(self.index["note_bytes"][number]) :])
        except ValueError as error:
            raise self._altered(number, "a document's note is not JSON") from error

    def records(self, numbers: np.ndarray, readers: Executor | None = None) -> Records:
        """Some documents, end to end and checked."""
        size = int((self._offsets[numbers + 1] - self._offsets[numbers]).sum())
        threads = min(len(numbers), size // BYTES_WORTH_A_THREAD)
        if readers and threads > 1:
            stored = [
                each for some in readers.map(self._read, np.array_split(numbers, threads)) for each in some
            ]
        else:
            stored = self._read(numbers)
        records = self.layout.parse(stored, self.index[numbers])
        if records.fault(self.vocab_size):
            for number, record in zip(numbers, stored, strict=True):
                if fault := self.layout.parse([record], self.index[[number]]).fault(self.vocab_size):
                    raise self._altered(number, fault)
        return records

    def _read(self, numbers: np.ndarray) -> list[bytes]:
        starts, shards = self._offsets[numbers], self._shard_of(numbers)
        spans = np.stack(
            [shards, starts - self._shard_offsets[shards], self._offsets[numbers + 1] - starts], 1
        )
        return [
            record
            for shard, run in groupby(spans.tolist(), key=lambda span: span[0])
            for record in self.files[shard].read(span[1:] for span in run)
        ]

    def _shard_of(self, numbers: Any) -> Any:
        return self._shard_offsets.searchsorted(self._offsets[numbers], side="right") - 1

    def _altered(self, number: int, fault: str) -> UserError:
        return UserError(f"{self.files[self._shard_of(number)].path} has been altered: {fault}. {REPAIR}")


def open_media_dataset(path: str | Path) -> MediaDataset:
    """Checks the index and every shard's size, and all of a small set."""
    dataset = MediaDataset(Path(path).expanduser())
    check_shards(dataset)
    if dataset.size <= text.CHECKED_ON_OPENING_BYTES:
        dataset.records(np.arange(len(dataset.index)))
    return dataset


def verify_media_dataset(folder: Path) -> MediaDataset:
    dataset = MediaDataset(folder)
    verify_shards(dataset)
    return dataset


def check_alike(datasets: Sequence[MediaDataset]) -> None:
    """One model must be able to read them all."""
    for first, second in combinations(datasets, 2):
        conflict = first.recipe.find_conflict(second.recipe)
        for name in ("picture_features", "sound_features"):
            ours, theirs = getattr(first, name), getattr(second, name)
            if ours and theirs and ours != theirs:
                conflict = conflict or f"{name} is {ours} in one and {theirs} in the other"
        if conflict:
            raise UserError(
                f"{first.path} and {second.path} differ in their frequency banks or features, so they cannot "
                f"be mixed: {conflict}. Prepare both with the same --media flags."
            )


def _checked(path: Path, sha256: str) -> bytes:
    if not path.is_file():
        raise UserError(f"{path} is missing. {REPAIR}")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} has been altered: its checksum is not the manifest's. {REPAIR}")
    return content
