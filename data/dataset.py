"""Reading a prepared data set."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.checksums import REPAIR, CheckedFile
from trapezia.data.digests import read_in_threads
from trapezia.data.manifest import MANIFEST, TOKEN_TYPES, Manifest, MediaManifest, MediaShard, read_manifest
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.errors import UserError

READ_TOKENS = 1 << 20
CHECKED_ON_OPENING_BYTES = 1 << 26  # Checksums of so little data cost less than an import.


class StoredSet:
    """What sets of text and of media share. Holds no file open, so any number of shards and threads fit."""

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
        self.size = sum(file.size for file in self.files)
        self._splits = {
            "validation": range(manifest.validation_tokens),
            "train": range(manifest.validation_tokens, manifest.tokens),
        }

    def tokens(self, split: str) -> int:
        return len(self._splits[split])

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.path)
        if (tokenizer.fingerprint, tokenizer.eos_id) != (self.manifest.tokenizer_fingerprint, self.eos_id):
            raise UserError(f"The tokenizer in {self.path} is not the one that made its tokens. {REPAIR}")
        return tokenizer


class Dataset(StoredSet):
    """One stream of token ids."""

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

    def read(self, split: str, start: int, count: int) -> np.ndarray:
        """`count` tokens of a split, as int64."""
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
            raise UserError(f"{file.path} has been altered: it holds the id {tokens.max():,}. {REPAIR}")
        return tokens


def open_dataset(path: str | Path) -> Dataset:
    """Open a folder that `prepare` wrote. Checks a small set whole, and a large one as it is read."""
    folder = Path(path).expanduser()
    dataset = Dataset(folder, read_manifest(folder))
    check_shards(dataset)
    return dataset


def check_shards(dataset: StoredSet) -> None:
    is_small = dataset.size <= CHECKED_ON_OPENING_BYTES
    for file in dataset.files:
        if fault := file.content_fault() if is_small else file.size_fault():
            raise UserError(f"{fault} {REPAIR}")
    if not is_small and dataset.files[-1].stored_table() is None:
        console.log(
            f"{dataset.path} has no block checksums, so each shard is read whole before its first use, once. "
            "`trapezia verify` does that ahead of a run."
        )


def verify_dataset(folder: Path) -> Dataset:
    dataset = Dataset(folder, read_manifest(folder))
    verify_shards(dataset)
    return dataset


def verify_shards(dataset: StoredSet) -> None:
    """Read every shard, and name all that are damaged."""
    is_large = dataset.size > CHECKED_ON_OPENING_BYTES
    found = read_in_threads(
        lambda file, on_read: file.content_fault(on_read, is_large),
        dataset.files,
        "bytes checked",
        dataset.size,
    )
    if faults := list(filter(None, found)):
        raise UserError(
            "\n".join([*faults, "Restore what is damaged, or prepare the data again in a new folder."])
        )
    dataset.tokenizer()


def is_prepared(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()
