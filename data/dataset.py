"""Reading a prepared data set."""

import hashlib
import os
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.manifest import (
    MANIFEST,
    TOKEN_TYPES,
    Manifest,
    MediaManifest,
    MediaShard,
    Shard,
    read_manifest,
)
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.errors import UserError

BLOCK_BYTES = 1 << 22
CHECKED_ON_OPENING_BYTES = 1 << 26  # Checksums of so little data cost less than an import.
VERIFYING_THREADS = 8
REPAIR = "Restore it, or prepare the data again in a new folder."


class StoredSet:
    """What sets of text and of media share. Holds no file open, so any number of shards and threads fit."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest
        self.vocab_size, self.eos_id = manifest.vocab_size, manifest.eos_id
        self.fingerprint = manifest.fingerprint
        self.dtype = TOKEN_TYPES[manifest.dtype]
        self.size = sum(map(self.size_of, manifest.shards))
        self._files = [str(path.absolute() / shard.path) for shard in manifest.shards]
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

    def size_of(self, shard: Shard) -> int:
        return shard.size if isinstance(shard, MediaShard) else shard.tokens * self.dtype.itemsize

    def size_fault(self, shard: Shard) -> str | None:
        path, expected = self.path / shard.path, self.size_of(shard)
        if not path.is_file():
            return f"{path} is missing."
        if (size := path.stat().st_size) != expected:
            cause = "truncated" if size < expected else "altered"
            return f"{path} has been {cause}: it has {size:,} bytes, and should have {expected:,}."
        return None

    def content_fault(self, shard: Shard, on_read: Callable[[int], None] | None = None) -> str | None:
        path = self.path / shard.path
        if fault := self.size_fault(shard):
            return fault
        digest = hashlib.sha256()
        for block in file_blocks(path):
            digest.update(block)
            if on_read:
                on_read(len(block))
        if digest.hexdigest() != shard.sha256:
            return f"{path} has been altered: its checksum is not the manifest's."
        return None


class Dataset(StoredSet):
    """One stream of token ids."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        if isinstance(manifest, MediaManifest):
            raise UserError(f"{path} is a set of media documents, and this needs one of text alone.")
        super().__init__(path, manifest)
        self._starts = [0, *accumulate(shard.tokens for shard in manifest.shards)]

    def read(self, split: str, start: int, count: int) -> np.ndarray:
        """`count` tokens of a split, as int64."""
        if not 0 <= start <= start + count <= self.tokens(split):
            raise IndexError(f"{count} tokens at {start} lie outside the {self.tokens(split)} of {split}")
        tokens = np.empty(count, dtype=np.int64)
        done = 0
        while done < count:
            position = self._splits[split].start + start + done
            shard = bisect_right(self._starts, position) - 1
            wanted = min(count - done, self._starts[shard + 1] - position, BLOCK_BYTES)
            tokens[done : done + wanted] = self._read_shard(shard, position - self._starts[shard], wanted)
            done += wanted
        return tokens

    def _read_shard(self, shard: int, start: int, count: int) -> np.ndarray:
        path, width = self._files[shard], self.dtype.itemsize
        (data,) = read_spans(path, [(start * width, count * width)])
        tokens = np.frombuffer(data, self.dtype)
        if tokens.max() >= self.vocab_size:
            raise UserError(f"{path} has been altered: it holds the id {tokens.max():,}. {REPAIR}")
        return tokens


def open_dataset(path: str | Path) -> Dataset:
    """Open a folder that `prepare` wrote. Checks every shard's size, and a small set's checksums."""
    folder = Path(path).expanduser()
    dataset = Dataset(folder, read_manifest(folder))
    check_shards(dataset)
    return dataset


def check_shards(dataset: StoredSet) -> None:
    is_small = dataset.size <= CHECKED_ON_OPENING_BYTES
    for shard in dataset.manifest.shards:
        if fault := dataset.content_fault(shard) if is_small else dataset.size_fault(shard):
            raise UserError(f"{fault} {REPAIR}")


def verify_dataset(folder: Path) -> Dataset:
    dataset = Dataset(folder, read_manifest(folder))
    verify_shards(dataset)
    return dataset


def verify_shards(dataset: StoredSet) -> None:
    """Read every shard, and name all that are damaged."""
    shards, lock, ended = dataset.manifest.shards, threading.Lock(), threading.Event()
    total = dataset.size
    readers = ThreadPoolExecutor(VERIFYING_THREADS)
    with console.progress("bytes checked", total) as progress:

        def on_read(size: int) -> None:
            if ended.is_set():  # by Ctrl-C, which reaches only the main thread
                raise CancelledError
            with lock:
                progress.advance(size)

        try:
            faults = list(
                filter(None, readers.map(lambda shard: dataset.content_fault(shard, on_read), shards))
            )
        finally:
            ended.set()
            readers.shutdown(cancel_futures=True)
    if faults:
        raise UserError(
            "\n".join([*faults, "Restore what is damaged, or prepare the data again in a new folder."])
        )
    dataset.tokenizer()


def is_prepared(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


def read_spans(path: str, spans: Iterable[tuple[int, int]]) -> list[bytes]:
    """The bytes at each (start, size) of a shard. A memory map would read far around each."""
    descriptor, found = os.open(path, os.O_RDONLY), []
    try:
        for start, size in spans:
            data = b""
            while len(data) < size:
                if not (more := os.pread(descriptor, size - len(data), start + len(data))):
                    raise UserError(f"{path} has been truncated. {REPAIR}")
                data += more
            found.append(data)
    finally:
        os.close(descriptor)
    return found


def file_blocks(path: Path, end: int = sys.maxsize, start: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(BLOCK_BYTES, end - file.tell())):
            yield block
