"""Tokenising one shard, from wherever it was left."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.decoding import BadRecord
from trapezia.data.digests import read_digests
from trapezia.data.identity import write_identity
from trapezia.data.manifest import TOKEN_TYPES, token_type
from trapezia.data.pieces import Piece
from trapezia.data.preparation.plan import LEDGER_ROW, ShardPlan, allow_changes
from trapezia.data.preparation.progress import Kind, ShardProgress
from trapezia.data.preparation.request import Request
from trapezia.data.preparation.shard_files import open_shard
from trapezia.data.preparation.workers import Worker
from trapezia.data.reading import Reader
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError

BATCH_CHARACTERS = 1 << 17
BATCH_RECORDS = 4096
BAD_RECORDS_SHOWN = 5


@dataclass(frozen=True)
class Task:
    shard: ShardPlan
    enough: float  # tokens after which to stop; infinite for the whole shard


@dataclass(frozen=True)
class ShardWriter:
    request: Request
    tokenizer: Tokenizer
    worker: Worker

    def write(self, task: Task) -> None:
        with open_shard(task.shard) as files:
            progress = files.progress
            self.worker.check()
            if not progress.records:
                paths = (Path(file.name) for file in task.shard.files if not file.is_remote)
                write_identity(task.shard.work, read_digests(paths, lambda _: self.worker.check()))
            for ids, rows in self._encoded(self._records(task.shard, progress)):
                files.add(ids, rows)
                self.worker.report(len(ids))
                if progress.tokens >= task.enough:
                    return
                self.worker.check()
            progress.is_complete = True

    def _records(self, shard: ShardPlan, progress: ShardProgress) -> Iterator[Piece | BadRecord]:
        """The records that `progress` lacks."""
        done, number, bad = progress.records, 0, 0
        reader = Reader(self.request.source.encoding)
        for file in shard.files:
            with file.open(self.worker.check) as stream:
                for record in reader.pieces(file.name, stream, self.request.source.text_field):
                    number += 1
                    if number <= done:
                        self.worker.check()
                        continue
                    if isinstance(record, BadRecord):
                        if not self.request.skip_bad:
                            allow_changes(shard.out)
                            hint = " For media, add --with_media." if "'content'" in record.cause else ""
                            raise UserError(f"{record.cause}. Fix it, or add --skip_bad.{hint}")
                        if (bad := bad + 1) <= BAD_RECORDS_SHOWN:
                            console.warn(f"Skipped {record.cause}.")
                    yield record

    def _encoded(self, records: Iterator[Piece | BadRecord]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In batches. An error is raised after all the records before it, since those may be enough."""
        pending: deque[Future[tuple[np.ndarray, np.ndarray]]] = deque()
        batch: list[Piece | BadRecord] = []
        characters, failure = 0, None
        try:
            for record in records:
                batch.append(record)
                characters += len(record.text) if isinstance(record, Piece) else 0
                if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_RECORDS:
                    done = [
                        pending.popleft().result() for _ in range(len(pending) - self.worker.threads() + 1)
                    ]
                    pending.append(self.worker.pool.submit(self._encode, batch))
                    batch, characters = [], 0
                    yield from done  # The pool is busy again while these are written.
        except UserError as error:
            failure = error
        pending.append(self.worker.pool.submit(self._encode, batch))
        for future in pending:
            yield future.result()
        if failure:
            raise failure

    def _encode(self, batch: list[Piece | BadRecord]) -> tuple[np.ndarray, np.ndarray]:
        """A batch's ids, and its rows of the ledger."""
        tokenizer = self.tokenizer
        texts = [
            piece.before + piece.text for piece in batch if isinstance(piece, Piece) and not piece.is_blank
        ]
        encoded = iter(tokenizer.vocabulary.encode_arrays(texts) if texts else ())
        bos, eos = np.array([tokenizer.bos_id or 0]), np.array([tokenizer.eos_id or 0])
        parts, rows = [eos[:0]], []
        for record in batch:
            if isinstance(record, BadRecord) or record.is_blank:
                rows.append((0, Kind.BAD if isinstance(record, BadRecord) else Kind.BLANK))
                continue
            own = [bos] if self.request.bos and not record.before else []
            own.append(self._without_context(record, next(encoded)) if record.before else next(encoded))
            own += [eos] if record.is_last else []
            parts += own
            rows.append((sum(map(len, own)), Kind.END if record.is_last else Kind.CONTINUED))
        dtype = TOKEN_TYPES[token_type(tokenizer.vocab_size)]
        return np.concatenate(parts, dtype=dtype, casting="unsafe"), np.array(rows, LEDGER_ROW)

    def _without_context(self, piece: Piece, ids: np.ndarray) -> np.ndarray:
        """A piece is encoded after the end of the one before, lest it be taken for a text's start."""
        context = self.tokenizer.encode(piece.before)
        if ids[: len(context)].tolist() == context:
            return ids[len(context) :]
        return np.array(self.tokenizer.encode(piece.text))
