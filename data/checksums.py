"""Checking the part of a shard that is read, so that no start has to read a whole data set.

A shard has a table with the CRC-32 of each of its blocks. The table is named after the shard's SHA-256, so it
cannot vouch for other tokens, and it can always be made again from a shard that has that SHA-256.
"""

import hashlib
import os
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from trapezia.data.digests import READ_BYTES, OnRead, cache_folder
from trapezia.errors import UserError
from trapezia.files import atomic_file

# A few samples long, and the tables of 400 GB take 49 MB.
BLOCK_BYTES = 1 << 15
TABLES = "checksums"  # in a data set's folder, or else in the cache
CRC = np.dtype("<u4")
REPAIR = "Restore it, or prepare the data again in a new folder."


class Checksums:
    """The SHA-256 and the table of the bytes that it is given, in pieces of any size."""

    def __init__(self) -> None:
        self._digest, self.size = hashlib.sha256(), 0
        self._crcs: list[int] = []

    def update(self, content: bytes | memoryview) -> None:
        self._digest.update(content)
        rest = memoryview(content)
        while rest:
            filled = self.size % BLOCK_BYTES
            part, rest = rest[: BLOCK_BYTES - filled], rest[BLOCK_BYTES - filled :]
            self._crcs.append(zlib.crc32(part, self._crcs.pop() if filled else 0))
            self.size += len(part)

    @property
    def sha256(self) -> str:
        return self._digest.hexdigest()

    @property
    def table(self) -> np.ndarray:
        return np.array(self._crcs, CRC)

    def save(self, folder: Path) -> None:
        with atomic_file(table_path(folder, self.sha256)) as draft:
            draft.write_bytes(self.table.tobytes())


def compute_checksums(path: Path, on_read: OnRead = lambda _: None) -> Checksums:
    checksums = Checksums()
    for block in read_blocks(path):
        checksums.update(block)
        on_read(len(block))
    return checksums


def table_path(folder: Path, sha256: str) -> Path:
    return folder / TABLES / f"{sha256[:32]}.crc32"


def read_blocks(path: Path, end: int = sys.maxsize, start: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(READ_BYTES, end - file.tell())):
            yield block


class CheckedFile:
    """A shard of the data set in `folder`. Holds no file open, and serves any number of threads."""

    def __init__(self, folder: Path, name: str, size: int, sha256: str) -> None:
        self.path, self.size = folder.absolute() / name, size
        self._folder, self._sha256 = folder.absolute(), sha256
        self._table: np.ndarray | None = None
        self._lock = threading.Lock()

    def size_fault(self) -> str | None:
        if not self.path.is_file():
            return f"{self.path} is missing."
        if (size := self.path.stat().st_size) != self.size:
            cause = "truncated" if size < self.size else "altered"
            return f"{self.path} has been {cause}: it has {size:,} bytes, and should have {self.size:,}."
        return None

    def content_fault(self, on_read: OnRead = lambda _: None, cache: bool = False) -> str | None:
        """Reads the whole file. With `cache`, a table that is missing or wrong is saved for later reads."""
        if fault := self.size_fault():
            return fault
        found = compute_checksums(self.path, on_read)
        if found.sha256 != self._sha256:
            return f"{self.path} has been altered: its checksum is not the manifest's."
        self._table = found.table
        if cache and ((stored := self.stored_table()) is None or (stored != self._table).any()):
            with suppress(OSError):
                found.save(cache_folder())
        return None

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes at each (start, size), checked. A memory map would read far around each."""
        descriptor, found = os.open(self.path, os.O_RDONLY), []
        first, blocks = 0, b""
        try:
            for start, size in spans:
                if not first <= start <= start + size <= first + len(blocks):
                    first = start - start % BLOCK_BYTES
                    end = min(self.size, start + size + -(start + size) % BLOCK_BYTES)
                    blocks = self._read_blocks(descriptor, first, end)
                found.append(blocks[start - first : start - first + size])
        finally:
            os.close(descriptor)
        return found

    def _read_blocks(self, descriptor: int, start: int, end: int) -> bytes:
        blocks = b""
        while len(blocks) < end - start:
            if not (more := os.pread(descriptor, end - start - len(blocks), start + len(blocks))):
                raise UserError(f"{self.path} has been truncated. {REPAIR}")
            blocks += more
        view = memoryview(blocks)
        crcs = [zlib.crc32(view[at : at + BLOCK_BYTES]) for at in range(0, len(view), BLOCK_BYTES)]
        own = slice(start // BLOCK_BYTES, start // BLOCK_BYTES + len(crcs))
        if self._load_table()[own].tolist() != crcs and self._rebuild_table()[own].tolist() != crcs:
            raise UserError(f"{self.path} gave other bytes on a second reading. Check its disk.")
        return blocks

    def _load_table(self) -> np.ndarray:
        with self._lock:
            if self._table is None:
                self._table = self.stored_table()
            return self._rebuild_table() if self._table is None else self._table

    def _rebuild_table(self) -> np.ndarray:
        """The manifest's SHA-256 settles whether it is the shard or its table that is damaged."""
        if fault := self.content_fault(cache=True):
            raise UserError(f"{fault} {REPAIR}")
        assert self._table is not None
        return self._table

    def stored_table(self) -> np.ndarray | None:
        """The cache comes first, since it holds a table only where the set's own is missing or wrong."""
        for folder in (cache_folder(), self._folder):
            with suppress(OSError):  # The shard itself is then read, and any fault of the disk reported.
                content = table_path(folder, self._sha256).read_bytes()
                if len(content) == CRC.itemsize * -(-self.size // BLOCK_BYTES):
                    return np.frombuffer(content, CRC)
        return None
