"""Check the part of a shard that is read, so that no run has to start by reading a whole data set.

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

BLOCK_BYTES = 1 << 15  # A block is a few samples long, and the tables of 400 GB take 49 MB.
TABLES = "checksums"  # the folder of tables, within a data set's folder or else within the cache
CRC = np.dtype("<u4")
REPAIR = "Restore it, or prepare the data again in a new folder."


class Checksums:
    """Accumulates the SHA-256 and the CRC table of a file, from pieces of any size."""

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
        """Write the table into a data set's folder, or into the cache."""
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
    """Read the bytes of a file from `start` to `end`, a few megabytes at a time."""
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(min(READ_BYTES, end - file.tell())):
            yield block


class CheckedFile:
    """A shard whose every read is checked. It holds no file open, and serves any number of threads."""

    def __init__(self, folder: Path, name: str, size: int, sha256: str) -> None:
        self.path, self.size = folder.absolute() / name, size
        self._folder, self._sha256 = folder.absolute(), sha256
        self._table: np.ndarray | None = None
        self._lock = threading.Lock()

    def find_size_mismatch(self) -> str | None:
        """Return a sentence if the file is missing or has the wrong size, without reading it."""
        if not self.path.is_file():
            return f"{self.path} is missing."
        if (size := self.path.stat().st_size) != self.size:
            cause = "truncated" if size < self.size else "altered"
            return f"{self.path} has been {cause}: it has {size:,} bytes, and should have {self.size:,}."
        return None

    def find_damage(self, on_read: OnRead = lambda _: None, cache: bool = False) -> str | None:
        """Read the whole file, and return a sentence if it is not what the manifest describes.

        With `cache`, a table that is missing or wrong is made again in the cache, for later runs.
        """
        if damage := self.find_size_mismatch():
            return damage
        found = compute_checksums(self.path, on_read)
        if found.sha256 != self._sha256:
            return f"{self.path} has been altered: its checksum is not the manifest's."
        self._table = found.table
        if cache and ((stored := self.read_table()) is None or (stored != self._table).any()):
            with suppress(OSError):
                found.save(cache_folder())
        return None

    def read(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        """Read and check the bytes at each (start, size). A memory map would read far around each."""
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
                raise UserError(f"{self.path} has been truncated.", REPAIR)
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
                self._table = self.read_table()
            return self._rebuild_table() if self._table is None else self._table

    def _rebuild_table(self) -> np.ndarray:
        """Make the table again. The manifest's SHA-256 settles whether it or the shard was damaged."""
        if damage := self.find_damage(cache=True):
            raise UserError(damage, REPAIR)
        assert self._table is not None
        return self._table

    def read_table(self) -> np.ndarray | None:
        """Read the stored table. The cache comes first: it has one only if the set's own is unusable."""
        for folder in (cache_folder(), self._folder):
            with suppress(OSError):  # The shard itself is then read, and any fault of the disk reported.
                content = table_path(folder, self._sha256).read_bytes()
                if len(content) == CRC.itemsize * -(-self.size // BLOCK_BYTES):
                    return np.frombuffer(content, CRC)
        return None
