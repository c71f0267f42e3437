"""Shards while they are being made, and the join that turns them into a data set.

Each shard has a folder under `unfinished/`, with its lock, its progress and its ledger, which has one row for
each source record read. Progress is saved after the bytes that it describes, so a shard can always be cut
back to its last saved state and continued.

The join rewrites the shards with validation first, and then training without it. What to keep is stored
before any shard is touched. Each is then replaced in turn, so the disk holds only a few twice, and an
interrupted join continues.
"""

import hashlib
import os
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from enum import IntEnum
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from trapezia import console
from trapezia.data.checksums import TABLES, Checksums, read_blocks, table_path
from trapezia.data.digests import OnRead, read_in_threads
from trapezia.data.manifest import WORK
from trapezia.data.sources import SourceFile
from trapezia.errors import UserError
from trapezia.files import Format, atomic_file, sync
from trapezia.lock import Lock, lock_folder
from trapezia.stopping import StopRequest

PROGRESS_FORMAT = Format("trapezia.shard-progress", 1)
JOIN_FORMAT = Format("trapezia.join", 1)
JOINED_SHARD_FORMAT = Format("trapezia.joined-shard", 1)
SHARDS_WANTED = 256  # enough to spread over workers and parts
SAVE_SECONDS = 10.0

Span = tuple[int, int]  # start and end


class RecordKind(IntEnum):
    """What a source record turned out to be. It is the `kind` in the record's row of the ledger."""

    END = 0  # a document, or the last piece of a long one
    CONTINUED = 1  # any earlier piece of a long document
    BLANK = 2
    BAD = 3


@dataclass(frozen=True)
class ShardPlan:
    """One shard to make. It holds either whole source files or a range of records."""

    path: Path
    index: int
    key: str  # a digest of all that decides its bytes; progress under another key counts for nothing
    ledger_row: np.dtype  # has at least the fields `tokens` and `kind`
    files: tuple[SourceFile, ...] = ()
    records: range = range(0)

    @property
    def work(self) -> Path:
        return self.path.parent / WORK / f"{self.index:05d}"

    @property
    def progress_path(self) -> Path:
        return self.work / "progress.json"

    @property
    def ledger_path(self) -> Path:
        return self.work / "ledger"


@dataclass
class ShardProgress:
    """How much of a shard is safely on disk."""

    key: str
    records: int = 0
    tokens: int = 0
    size: int = 0  # in bytes
    sha256: str = ""
    is_complete: bool = False


class Chunk(NamedTuple):
    """Some consecutive records, encoded."""

    content: np.ndarray  # what to append to the shard
    rows: np.ndarray  # (records,) to append to its ledger


def choose_shard_size(total: int, smallest: int, largest: int) -> int:
    """Choose how much of `total` goes into each shard.

    It is a power of two, so that fixing one source file usually leaves the other shards as they were.
    """
    return min(max(1 << (total // SHARDS_WANTED).bit_length(), smallest), largest)


def read_progress(shard: ShardPlan) -> ShardProgress:
    """Read a shard's progress. There is none unless it was made for this plan and its files are intact."""
    if shard.progress_path.is_file():
        stored = PROGRESS_FORMAT.read(shard.progress_path)
        if stored.pop("guesses", None):  # Trapezia 0.2 guessed an encoding, so the tokens may be wrong.
            return ShardProgress(shard.key)
        progress = ShardProgress(**stored)
        sizes = {shard.path: progress.size, shard.ledger_path: progress.records * shard.ledger_row.itemsize}
        if progress.key == shard.key and all(
            file.is_file() and file.stat().st_size >= size for file, size in sizes.items()
        ):
            return progress
    return ShardProgress(shard.key)


def is_stale(shard: ShardPlan) -> bool:
    """Say whether the shard has saved progress that was made from other input."""
    return shard.progress_path.is_file() and PROGRESS_FORMAT.read(shard.progress_path)["key"] != shard.key


def read_ledger(shard: ShardPlan, records: int) -> np.ndarray:
    """Read the first (records,) rows of a shard's ledger."""
    if not records:
        return np.empty(0, shard.ledger_row)
    with shard.ledger_path.open("rb") as file:  # On a failing disk, `np.fromfile` gives fewer rows silently.
        return np.frombuffer(file.read(records * shard.ledger_row.itemsize), shard.ledger_row)


def explain_altered_shard(path: Path) -> UserError:
    return UserError(f"{path} was altered since it was saved.", "Delete it, and run this again.")


# Writing


class ShardWriter:
    """Appends to a shard and its ledger, and saves its progress every few seconds."""

    def __init__(self, shard: ShardPlan, lock: Lock, content: BinaryIO, ledger: BinaryIO) -> None:
        """Check what was saved before, and drop whatever was written after it."""
        self._shard, self._lock, self._content, self._ledger = shard, lock, content, ledger
        self.progress, self._digest = read_progress(shard), hashlib.sha256()
        for block in read_blocks(shard.path, self.progress.size):
            self._digest.update(block)
        if self.progress.records and self._digest.hexdigest() != self.progress.sha256:
            console.warn(f"{shard.path} was altered since it was saved, and is made again.")
            self.progress, self._digest = ShardProgress(shard.key), hashlib.sha256()
        content.truncate(self.progress.size)
        ledger.truncate(self.progress.records * shard.ledger_row.itemsize)
        self._saved_at = time.monotonic()
        if not self.progress.records and shard.progress_path.exists():
            self.save()  # The old progress must not come to describe new tokens.

    def add(self, chunk: Chunk) -> None:
        _append(self._content, chunk.content)
        _append(self._ledger, chunk.rows)
        self._digest.update(chunk.content.data)
        self.progress.records += len(chunk.rows)
        self.progress.tokens += int(chunk.rows["tokens"].sum())
        self.progress.size += chunk.content.nbytes
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._lock.check()
        for file in (self._content, self._ledger):
            os.fsync(file.fileno())
        self.progress.sha256 = self._digest.hexdigest()
        PROGRESS_FORMAT.write(self._shard.progress_path, asdict(self.progress))
        self._saved_at = time.monotonic()


@contextmanager
def open_shard(shard: ShardPlan) -> Iterator[ShardWriter]:
    """Lock a shard and continue it. Short of a kill or a failing disk, all that the block adds is saved."""
    with (
        lock_folder(shard.work) as lock,
        shard.path.open("ab") as content,
        shard.ledger_path.open("ab") as ledger,
    ):
        writer = ShardWriter(shard, lock, content, ledger)
        try:
            yield writer
        finally:
            writer.save()


def _append(file: BinaryIO, values: np.ndarray) -> None:
    file.write(values.tobytes())
    file.flush()


# Joining


@dataclass(frozen=True)
class ShardEdit:
    """What the join keeps of one shard. The first shard also gets the validation split at its start."""

    path: str
    size: int  # in bytes, before the join
    sha256: str  # before the join
    kept: list[Span]  # in bytes
    counts: dict[str, int]  # for its entry in the manifest


@dataclass(frozen=True)
class Join:
    """All that is needed to finish a set once its shards are being rewritten."""

    settings: dict[str, Any]
    edits: list[ShardEdit]
    counts: dict[str, Any]  # for the manifest


def begin_join(out: Path, join: Join, validation: Iterable[bytes]) -> Join:
    """Store the bytes of the validation split, and then the join. From here on nothing is encoded."""
    with atomic_file(out / WORK / "validation") as draft, draft.open("wb") as file:
        file.writelines(validation)
    JOIN_FORMAT.write(out / WORK / "join.json", asdict(join))
    return join


def read_join(out: Path) -> Join | None:
    """Return the join that was begun in a folder, if there is one."""
    if not (path := out / WORK / "join.json").is_file():
        return None
    stored = JOIN_FORMAT.read(path)
    return Join(stored["settings"], [ShardEdit(**edit) for edit in stored["edits"]], stored["counts"])


def rewrite_shards(out: Path, join: Join, stop: StopRequest) -> list[dict[str, Any]]:
    """Carry out a join, delete the shards that it does not use, and return the manifest's entries."""
    names = {edit.path for edit in join.edits}
    for path in (*out.glob("tokens-?????.bin"), *out.glob("documents-?????.bin")):
        if path.name not in names:
            path.unlink()

    def rewrite(edit: ShardEdit, on_read: OnRead) -> dict[str, Any]:
        sha256 = _rewrite_shard(out, edit, edit is join.edits[0], on_read)
        return {"path": edit.path, "sha256": sha256, **edit.counts}

    size = sum(edit.size for edit in join.edits)
    shards = read_in_threads(rewrite, join.edits, "bytes joined", size, stop.check)
    remove_other_tables(out, (shard["sha256"] for shard in shards))
    return shards


def remove_other_tables(out: Path, sha256s: Iterable[str]) -> None:
    """Delete the checksum tables of all but the given shards."""
    for path in set((out / TABLES).glob("*.crc32")) - {table_path(out, sha256) for sha256 in sha256s}:
        path.unlink()


def merge_spans(starts: np.ndarray, ends: np.ndarray) -> list[Span]:
    """Turn sorted (n,) starts and ends into spans, making one of those that touch."""
    is_gap = starts[1:] != ends[:-1]
    firsts, lasts = np.append(starts[:1], starts[1:][is_gap]), np.append(ends[:-1][is_gap], ends[-1:])
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _rewrite_shard(out: Path, edit: ShardEdit, is_first: bool, on_read: OnRead) -> str:
    """Replace one shard, unless that is done already, and return its new SHA-256.

    A receipt is written after the new file and before its renaming. So after an interruption, no receipt
    means that the shard is still the old one, and a receipt means that any draft is complete.
    """
    path, validation = out / edit.path, out / WORK / "validation"
    draft, receipt = out / WORK / edit.path, out / WORK / f"{edit.path}.json"
    if receipt.is_file():
        on_read(edit.size)
    else:
        checksums, blocks = Checksums(), _read_kept_blocks(path, edit, on_read)
        is_whole = sum(end - start for start, end in edit.kept) == edit.size == path.stat().st_size
        if is_whole and not (is_first and validation.stat().st_size):
            for block in blocks:
                checksums.update(block)
        else:
            with draft.open("wb") as file:
                for block in chain(read_blocks(validation) if is_first else (), blocks):
                    checksums.update(block)
                    file.write(block)
            sync(draft)
        checksums.save(out)
        JOINED_SHARD_FORMAT.write(receipt, {"sha256": checksums.sha256})
    if draft.exists():
        draft.replace(path)
        sync(out)
    return JOINED_SHARD_FORMAT.read(receipt)["sha256"]


def _read_kept_blocks(path: Path, edit: ShardEdit, on_read: OnRead) -> Iterator[bytes | memoryview]:
    """Yield the kept spans. The whole shard is checked, so new checksums never vouch for damaged tokens."""
    digest, position, ends = hashlib.sha256(), 0, [end for _, end in edit.kept]
    for block in read_blocks(path, edit.size):
        digest.update(block)
        first, last = (bisect_right(ends, edge) for edge in (position, position + len(block)))
        for start, end in edit.kept[first : last + 1]:
            yield memoryview(block)[max(0, start - position) : end - position]
        position += len(block)
        on_read(len(block))
    if digest.hexdigest() != edit.sha256:
        raise UserError(
            f"{path} was altered since it was saved.", f"Delete {path.parent}, and prepare it again."
        )
