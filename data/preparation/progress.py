"""How far a shard has come. Beside its tokens it keeps a ledger, with a row for each record read."""

from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from trapezia.data.preparation.plan import ShardPlan
from trapezia.files import Format

PROGRESS_FORMAT = Format("trapezia.shard-progress", 1)


class Kind(IntEnum):
    END = 0  # a document, or the last piece of a long one
    CONTINUED = 1
    BLANK = 2
    BAD = 3


@dataclass
class ShardProgress:
    key: str
    records: int = 0
    tokens: int = 0
    size: int = 0  # of the tokens, in bytes
    sha256: str = ""
    is_complete: bool = False


def ledger_path(shard: ShardPlan) -> Path:
    return shard.work / "ledger"


def read_progress(shard: ShardPlan) -> ShardProgress:
    """None at all, unless it was made for this plan and its files are still there."""
    if (path := shard.work / "progress.json").is_file():
        stored = PROGRESS_FORMAT.read(path)
        if stored.pop("guesses", None):  # Trapezia 0.2 guessed an encoding, so the tokens may be wrong.
            return ShardProgress(shard.key)
        progress = ShardProgress(**stored)
        sizes = {shard.path: progress.size, ledger_path(shard): progress.records * shard.ledger_row.itemsize}
        if progress.key == shard.key and all(_holds(file, size) for file, size in sizes.items()):
            return progress
    return ShardProgress(shard.key)


def saved_key(shard: ShardPlan) -> str | None:
    path = shard.work / "progress.json"
    return PROGRESS_FORMAT.read(path)["key"] if path.is_file() else None


def write_progress(shard: ShardPlan, progress: ShardProgress) -> None:
    PROGRESS_FORMAT.write(shard.work / "progress.json", asdict(progress))


def read_ledger(shard: ShardPlan, records: int) -> np.ndarray:
    """`np.fromfile` would give fewer rows, and no error, on a failing disk."""
    if not records:
        return np.empty(0, shard.ledger_row)
    with ledger_path(shard).open("rb") as file:
        return np.frombuffer(file.read(records * shard.ledger_row.itemsize), shard.ledger_row)


def _holds(file: Path, size: int) -> bool:
    return file.is_file() and file.stat().st_size >= size
