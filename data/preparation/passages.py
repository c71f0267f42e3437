"""Token files as passages, each with a digest, so that copies can be found without holding any tokens.

A passage is a whole document. A document over a given length is several, cut at multiples of that length
from its start, so a copy of it is cut in the same places.
"""

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trapezia.data.checksums import Checksums, read_blocks
from trapezia.data.digests import OnRead, read_in_threads
from trapezia.data.manifest import WORK
from trapezia.files import atomic_file
from trapezia.stopping import StopRequest

DIGEST = np.dtype("<u8")


class TokenFile(ABC):
    """A shard as far as it is made, or an adopted file."""

    path: Path
    tokens: int
    version: str  # changes when its tokens do
    is_mid_document: bool = False

    @abstractmethod
    def document_ends(self) -> Callable[[int, np.ndarray], np.ndarray]:
        """A function of a block's position and ids, which gives the ends of the documents in that block."""

    @abstractmethod
    def accept(self, checksums: Checksums) -> None:
        """Called once the file is read. May refuse it."""


class Passages(NamedTuple):
    edges: np.ndarray  # (passages + 1,) in tokens
    digests: np.ndarray  # (passages,)
    is_last: np.ndarray  # (passages,) of its document
    sha256: np.ndarray  # () of the file

    @property
    def is_first(self) -> np.ndarray:
        return np.append(True, self.is_last[:-1])


@dataclass(frozen=True)
class Scanner:
    """Keeps what it finds on disk, so neither a restart nor a second look reads a file again."""

    out: Path
    dtype: np.dtype
    longest: int  # the tokens of a passage
    stop: StopRequest

    def scan(self, files: Sequence[TokenFile]) -> None:
        if due := [file for file in files if not self._record(file).is_file()]:
            size = sum(file.tokens for file in due) * self.dtype.itemsize
            read_in_threads(self._scan, due, "bytes searched for copies", size, self.stop.check)

    def passages(self, file: TokenFile) -> Passages:
        with np.load(self._record(file)) as stored:
            return Passages(**stored)

    def _record(self, file: TokenFile) -> Path:
        key = ascii((file.path, file.version, self.dtype.name, self.longest))
        return self.out / WORK / "passages" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"

    def _scan(self, file: TokenFile, on_read: OnRead) -> None:
        width, ends_in, checksums = self.dtype.itemsize, file.document_ends(), Checksums()
        edges, digests, is_last = array("q", [0]), bytearray(), bytearray()
        digest, position = hashlib.sha256(), 0
        for block in read_blocks(file.path, file.tokens * width):
            checksums.update(block)
            ids = np.frombuffer(block, self.dtype)
            limit = position + len(ids)
            for end in (*ends_in(position, ids).tolist(), file.tokens):
                while (edge := min(end, edges[-1] + self.longest)) <= limit and edge > edges[-1]:
                    digest.update(ids[max(0, edges[-1] - position) : edge - position].data)
                    digests += digest.digest()[: DIGEST.itemsize]
                    is_last.append(edge == end)
                    edges.append(edge)
                    digest = hashlib.sha256()
            digest.update(ids[max(0, edges[-1] - position) :].data)
            position = limit
            on_read(len(block))
        file.accept(checksums)
        is_last[-1] = not file.is_mid_document
        found = Passages(
            np.array(edges),
            np.frombuffer(digests, DIGEST),
            np.frombuffer(is_last, bool),
            np.array(checksums.sha256),
        )
        with atomic_file(self._record(file)) as draft, draft.open("wb") as stream:
            np.savez(stream, **found._asdict())
