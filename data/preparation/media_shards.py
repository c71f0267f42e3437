"""Shards of media documents while they are made. A ledger's row is that of the index, and a kind."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from trapezia.data.manifest import MediaShard
from trapezia.data.media.records import INDEX_ROW, Records
from trapezia.data.preparation.media_plan import MediaShardPlan
from trapezia.data.preparation.progress import Kind, read_ledger, read_progress
from trapezia.data.preparation.shard_files import ShardFiles
from trapezia.errors import UserError
from trapezia.lock import LOCK_NAME, lock_folder


def add_record(files: ShardFiles, record: Records | Kind) -> None:
    """Add a document, or the reason why there is none."""
    if isinstance(record, Kind):
        content, row = b"", (*[0] * len(INDEX_ROW.descr), record)
    else:
        content, row = record.to_bytes(), (*record.index_row(), Kind.END)
    files.add(np.frombuffer(content, np.uint8), np.array([row], MediaShardPlan.ledger_row))


def gather(plans: Sequence[MediaShardPlan]) -> tuple[list[MediaShard], np.ndarray, np.ndarray]:
    """The shards that hold documents, their index, and the kind of each record. Copies no shard."""
    shards, ledgers = [], [np.empty(0, MediaShardPlan.ledger_row)]
    for plan in plans:
        with ExitStack() as lock:
            if (plan.work / LOCK_NAME).exists():  # refuses while a part is still at work
                lock.enter_context(lock_folder(plan.work))
            progress = read_progress(plan)
            if not progress.is_complete or plan.path.stat().st_size != progress.size:
                raise UserError(f"{plan.path} was altered since it was saved. Delete it, and run this again.")
            ledgers.append(read_ledger(plan, progress.records))
        if documents := int(np.count_nonzero(ledgers[-1]["kind"] == Kind.END)):
            shards.append(
                MediaShard(plan.path.name, progress.tokens, progress.sha256, documents, progress.size)
            )
    rows = np.concatenate(ledgers)
    index = rows[rows["kind"] == Kind.END][list(INDEX_ROW.names or ())].astype(INDEX_ROW)
    return shards, index, rows["kind"]
