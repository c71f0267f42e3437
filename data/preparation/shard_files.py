"""Adding to a shard and its ledger, so that any interruption leaves a state to continue from."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from trapezia import console
from trapezia.data.checksums import read_blocks
from trapezia.data.preparation.plan import ShardPlan
from trapezia.data.preparation.progress import (
    ShardProgress,
    ledger_path,
    read_progress,
    write_progress,
)
from trapezia.lock import Lock, lock_folder

SAVE_SECONDS = 10.0


class ShardFiles:
    def __init__(self, shard: ShardPlan, lock: Lock, tokens: BinaryIO, ledger: BinaryIO) -> None:
        """Check what was saved, and drop what was written after it."""
        self._shard, self._lock, self._tokens, self._ledger = shard, lock, tokens, ledger
        self.progress, self._digest = read_progress(shard), hashlib.sha256()
        for block in read_blocks(shard.path, self.progress.size):
            self._digest.update(block)
        if self.progress.records and self._digest.hexdigest() != self.progress.sha256:
            console.warn(f"{shard.path} was altered since it was saved, and is made again.")
            self.progress, self._digest = ShardProgress(shard.key), hashlib.sha256()
        tokens.truncate(self.progress.size)
        ledger.truncate(self.progress.records * shard.ledger_row.itemsize)
        self._saved_at = time.monotonic()
        if not self.progress.records and (shard.work / "progress.json").exists():
            self.save()  # The old progress must not come to describe new tokens.

    def add(self, ids: np.ndarray, rows: np.ndarray) -> None:
        _append(self._tokens, ids)
        _append(self._ledger, rows)
        self._digest.update(ids.data)
        self.progress.records += len(rows)
        self.progress.tokens += int(rows["tokens"].sum())
        self.progress.size += ids.nbytes
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self._lock.check()
        for file in (self._tokens, self._ledger):
            os.fsync(file.fileno())
        self.progress.sha256 = self._digest.hexdigest()
        write_progress(self._shard, self.progress)
        self._saved_at = time.monotonic()


@contextmanager
def open_shard(shard: ShardPlan) -> Iterator[ShardFiles]:
    """However the block ends, short of a kill or a failing disk, all that it added is saved."""
    with (
        lock_folder(shard.work) as lock,
        shard.path.open("ab") as tokens,
        ledger_path(shard).open("ab") as ledger,
    ):
        files = ShardFiles(shard, lock, tokens, ledger)
        try:
            yield files
        finally:
            files.save()


def _append(file: BinaryIO, values: np.ndarray) -> None:
    file.write(values.tobytes())
    file.flush()
