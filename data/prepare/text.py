"""Prepare text: tokenise source files into shards, as far as the splits need, and join them."""

import hashlib
import math
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from trapezia import console
from trapezia.data.archives import COMPRESSED_SUFFIXES, FORMATS
from trapezia.data.checksums import Checksums
from trapezia.data.digests import READING_THREADS, compute_digests, describe_change, read_digests
from trapezia.data.formats import BadRecord
from trapezia.data.identity import identify_files, read_identity, write_identity
from trapezia.data.manifest import TOKEN_TYPES, WORK, Shard, token_type
from trapezia.data.prepare.pipeline import SourceEncoder, Task, Worker, fill_shards, schedule_tasks
from trapezia.data.prepare.request import allow_changes, are_changes_allowed, explain_change
from trapezia.data.prepare.shards import (
    Chunk,
    Join,
    RecordKind,
    ShardEdit,
    ShardPlan,
    ShardProgress,
    begin_join,
    choose_shard_size,
    explain_altered_shard,
    read_join,
    read_ledger,
    read_progress,
    rewrite_shards,
)
from trapezia.data.prepare.splits import Splits, TokenFile, choose_splits, divide_by_size, warn_of_unread
from trapezia.data.readers import Piece, Reader
from trapezia.data.sources import (
    FileGroup,
    SourceFile,
    estimate_tokens_per_byte,
    flatten_groups,
    is_papers_corpus,
)
from trapezia.errors import UserError
from trapezia.lock import LOCK_NAME, lock_folder

LEDGER_ROW = np.dtype([("tokens", "<u4"), ("kind", "u1")])
# In bytes of source. Small files share a shard, so that there are never millions. A file is never divided.
MIN_SHARD_BYTES, MAX_SHARD_BYTES = 1 << 20, 1 << 26
BATCH_CHARACTERS, BATCH_RECORDS = 1 << 17, 4096  # the most for one call of the tokenizer
TOKENS_WORTH_PROCESSES = 500_000  # Fewer are done before the processes have started.
USUAL_TOKENS_PER_BYTE = 0.25
PART_MARGIN = 1.05  # A part does a little more than its share of a budget, so that little is left to do.
BAD_RECORDS_SHOWN = 5

Record = Piece | BadRecord


class TextEncoder(SourceEncoder):
    """Tokenises text. Under a budget, each source is read only as far as its share needs."""

    unit = "tokens"
    progress_title = "tokens (the total is an estimate)"

    # Planning

    def plan(self) -> list[ShardPlan]:
        total = sum(file.size for file in flatten_groups(self._groups))
        limit, numbers = choose_shard_size(total, MIN_SHARD_BYTES, MAX_SHARD_BYTES), count()
        settings = ascii(self.get_key_settings())

        def plan_shard(files: list[SourceFile]) -> ShardPlan:
            # Unfinished shards on disk have keys of exactly this text.
            names = (f"SourceFile(name={f.name!a}, size={f.size}, modified={f.modified})" for f in files)
            key = hashlib.sha256(f"({settings}, [{', '.join(names)}])".encode()).hexdigest()[:16]
            index = next(numbers)
            return ShardPlan(self.out / f"tokens-{index:05d}.bin", index, key, LEDGER_ROW, tuple(files))

        self._sources = [
            TextSource(self, group, [plan_shard(files) for files in _batch_files(group.files, limit)])
            for group in self._groups
        ]
        self._tokens_per_byte: dict[str, float] = {}  # for each kind of file
        return [shard for source in self._sources for shard in source.shards]

    def encode_shards(self, shards: Sequence[ShardPlan], parts: int | None) -> None:
        self._check_sources_unchanged(shards)
        if (budget := self.request.budget) is None:
            self._check_disk([math.inf] * len(self._sources))
            fill_shards(self, shards)  # All sources at once keep every core busy.
            return
        margin = PART_MARGIN if parts else 1
        goals = [margin * share for share in divide_by_size(budget, self._sources)]
        self._check_disk(goals)
        if parts is None:
            return  # Choosing the splits asks each source for exactly what it needs.
        indices = {shard.index for shard in shards}
        for source, goal in zip(self._sources, goals, strict=True):
            own = (shard for shard in source.shards if shard.index in indices)
            # Staging stops where the budget does, and a part's turn may come after that.
            staged = list(takewhile(lambda shard: all(file.is_available() for file in shard.files), own))
            fill_shards(self, staged, math.ceil(goal / min(parts, len(source.shards))))

    def count_work(self, progress: ShardProgress) -> int:
        return progress.tokens

    def estimate_work(self, shard: ShardPlan) -> int:
        return round(sum(map(self._estimate_tokens, shard.files)))

    def needs_processes(self, tasks: Sequence[Task]) -> bool:
        tokens = sum(task.expected_work for task in tasks)
        return min(self.cores, len(tasks)) > 1 and tokens >= TOKENS_WORTH_PROCESSES

    def measure_tokens_per_byte(self, file: SourceFile) -> float:
        """Tokenise a sample of a file. Returns 0 if it has no text."""
        source = self.request.source
        return estimate_tokens_per_byte(
            file, source.text_field, source.encoding, self.tokenizer, self.stop.check
        )

    def _estimate_tokens(self, file: SourceFile) -> float:
        """Estimate a file's tokens from its size, and from a sample of the first file of its kind."""
        suffixes = PurePosixPath(file.name.lower()).suffixes[-2:]
        kind = "".join(suffix for suffix in suffixes if suffix in FORMATS or suffix in COMPRESSED_SUFFIXES)
        if kind not in self._tokens_per_byte and file.is_available():
            self._tokens_per_byte[kind] = self.measure_tokens_per_byte(file)
        return file.size * (self._tokens_per_byte.get(kind) or USUAL_TOKENS_PER_BYTE)

    def _check_sources_unchanged(self, shards: Sequence[ShardPlan]) -> None:
        """Refuse to continue from text that has changed. After bad input, its shards are made again."""
        begun = [shard for shard in shards if (saved := read_progress(shard)).records or saved.is_complete]
        names = (file.name for shard in begun for file in shard.files if not file.is_remote)
        digests = compute_digests(names, self.stop.check)
        for shard in begun:
            files = [file for file in shard.files if not file.is_remote]
            now = {file.name: digests[file.name] for file in files}
            if (before := read_identity(shard.work)) is None:  # Trapezia 0.2 recorded only the time.
                same = (file.name for file in files if Path(file.name).stat().st_mtime_ns == file.modified)
                before = dict.fromkeys(now, "") | {name: now[name] for name in same}
                write_identity(shard.work, before)
            if change := describe_change(before, now):
                if not are_changes_allowed(self.out):
                    raise explain_change(self.out, change)
                shard.progress_path.unlink(missing_ok=True)

    def _check_disk(self, goals: Sequence[float]) -> None:
        """Refuse to start unless the disk can hold each source's goal, which all the parts share."""
        sizes = sorted(
            task.expected_work
            for source, goal in zip(self._sources, goals, strict=True)
            for task in schedule_tasks(self, source.shards, goal)
        )
        tokens = sum(sizes) + sum(sizes[-READING_THREADS:])  # The join holds a few shards twice.
        needed = tokens * self.dtype.itemsize
        if needed and needed > (free := shutil.disk_usage(self.out).free):
            raise UserError(
                f"The tokens need about {needed / 1e6:,.0f} MB, and {self.out} has "
                f"{free / 1e6:,.0f} MB free.",
                "Make room, choose another --out, or set --max_tokens.",
            )

    # Encoding

    @property
    def dtype(self) -> np.dtype:
        return TOKEN_TYPES[token_type(self.tokenizer.vocab_size)]

    def encode(self, task: Task, start: int, worker: Worker) -> Generator[Chunk, None, None]:
        """Tokenise batches of records on the worker's threads, and yield them in order.

        An error is raised only after all the records before it, since those may already reach the goal.
        """
        if start == 0:
            paths = (Path(file.name) for file in task.shard.files if not file.is_remote)
            write_identity(task.shard.work, read_digests(paths, lambda _: worker.check()))
        pending: deque[Future[Chunk]] = deque()
        batch: list[Record] = []
        characters, failure = 0, None
        try:
            for record in self._read_records(task.shard, start, worker):
                batch.append(record)
                characters += len(record.text) if isinstance(record, Piece) else 0
                if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_RECORDS:
                    done = [pending.popleft().result() for _ in range(len(pending) - worker.threads() + 1)]
                    pending.append(worker.pool.submit(self.encode_batch, batch))
                    batch, characters = [], 0
                    yield from done  # The pool is busy again while these are written.
        except UserError as error:
            failure = error
        pending.append(worker.pool.submit(self.encode_batch, batch))
        for future in pending:
            yield future.result()
        if failure:
            raise failure

    def encode_batch(self, batch: Sequence[Record]) -> Chunk:
        """Tokenise records, with BOS before each document if it was asked for, and EOS after it."""
        tokenizer = self.tokenizer
        texts = [
            piece.before + piece.text for piece in batch if isinstance(piece, Piece) and not piece.is_blank
        ]
        encoded = iter(tokenizer.vocabulary.encode_arrays(texts) if texts else ())
        bos, eos = np.array([tokenizer.bos_id or 0]), np.array([tokenizer.eos_id or 0])
        parts, rows = [eos[:0]], []
        for record in batch:
            if isinstance(record, BadRecord) or record.is_blank:
                rows.append((0, RecordKind.BAD if isinstance(record, BadRecord) else RecordKind.BLANK))
                continue
            own = [bos] if self.request.bos and not record.before else []
            own.append(self._drop_context(record, next(encoded)) if record.before else next(encoded))
            own += [eos] if record.is_last else []
            parts += own
            rows.append((sum(map(len, own)), RecordKind.END if record.is_last else RecordKind.CONTINUED))
        return Chunk(np.concatenate(parts, dtype=self.dtype, casting="unsafe"), np.array(rows, LEDGER_ROW))

    def _read_records(self, shard: ShardPlan, start: int, worker: Worker) -> Iterator[Record]:
        source, number, bad = self.request.source, 0, 0
        reader = Reader(source.encoding)
        for file in shard.files:
            with file.open(worker.check) as stream:
                for record in reader.pieces(file.name, stream, source.text_field):
                    number += 1
                    if number <= start:
                        worker.check()
                        continue
                    if isinstance(record, BadRecord):
                        if not self.request.skip_bad:
                            allow_changes(self.out)
                            media = " For media, add --with_media." if "'content'" in record.cause else ""
                            raise UserError(f"{record.cause}.", f"Fix it, or add --skip_bad.{media}")
                        if (bad := bad + 1) <= BAD_RECORDS_SHOWN:
                            console.warn(f"Skipped {record.cause}.")
                    yield record

    def _drop_context(self, piece: Piece, ids: np.ndarray) -> np.ndarray:
        """Remove the ids of the previous piece's end, which kept this one from looking like a new text."""
        context = self.tokenizer.encode(piece.before)
        if ids[: len(context)].tolist() == context:
            return ids[len(context) :]
        return np.array(self.tokenizer.encode(piece.text))

    # Finishing

    def finish(self) -> None:
        join = read_join(self.out) or self._begin_join()
        shards = tuple(Shard(**shard) for shard in rewrite_shards(self.out, join, self.stop))
        self.write_text_manifest(shards=shards, **join.counts)

    def _begin_join(self) -> Join:
        request, tokenizer, out = self.request, self.tokenizer, self.out
        assert tokenizer.eos_id is not None
        from_start = is_papers_corpus(request.source)  # The paper validates on its first documents.
        splits = choose_splits(request, self._sources, out, self.dtype, self.stop, from_start=from_start)
        with ExitStack() as locks:
            for lock in (out / WORK).glob(f"*/{LOCK_NAME}"):  # refuses while a part is still at work
                locks.enter_context(lock_folder(lock.parent))
            write_identity(out, identify_files(flatten_groups(self._groups), self._collect_digests(splits)))
            counts = {
                "dtype": token_type(tokenizer.vocab_size),
                **splits.counts(),
                **self._count_skipped(splits),
            }
            join = Join(request.settings(tokenizer), self._plan_edits(splits), counts)
            return begin_join(out, join, splits.read_validation(tokenizer.eos_id))

    def _plan_edits(self, splits: Splits) -> list[ShardEdit]:
        edits: list[ShardEdit] = []
        width = self.dtype.itemsize
        for file, spans in splits.list_training_spans():
            tokens = sum(end - start for start, end in spans) + (0 if edits else splits.validation_tokens)
            kept = [(start * width, end * width) for start, end in spans]
            edits.append(
                ShardEdit(file.path.name, file.tokens * width, file.version, kept, {"tokens": tokens})
            )
        return edits

    def _collect_digests(self, splits: Splits) -> dict[str, str]:
        """Return the digests of the source files that the splits depend on, and warn of the others."""
        digests: dict[str, str] = {}
        for source, training, window in zip(self._sources, splits.training, splits.windows, strict=True):
            shards = [file.shard for file, _ in source.list_shards_before(max(training.cut, window))]
            for shard in shards:
                digests |= read_identity(shard.work) or {}
            warn_of_unread(source.name, sum(len(shard.files) for shard in shards), len(source.group.files))
        return digests

    def _count_skipped(self, splits: Splits) -> dict[str, int]:
        """Count the blank and the bad records that come before the end of each source's budget."""
        kinds = np.zeros(len(RecordKind), np.int64)
        for source, training in zip(self._sources, splits.training, strict=True):
            for file, offset in source.list_shards_before(training.cut):
                rows = file.read_ledger()
                starts = offset + rows["tokens"].cumsum(dtype=np.int64) - rows["tokens"]
                kinds += np.bincount(rows["kind"][starts < training.cut], minlength=len(RecordKind))
        return {"skipped_blank": int(kinds[RecordKind.BLANK]), "skipped_bad": int(kinds[RecordKind.BAD])}


class EncodedShard(TokenFile):
    """A shard as far as it is made. Its ledger says where the documents end."""

    def __init__(self, shard: ShardPlan) -> None:
        self.shard, self.progress = shard, read_progress(shard)
        self.path, self.tokens, self.version = shard.path, self.progress.tokens, self.progress.sha256
        if not self.progress.is_complete and self.progress.records:
            self.ends_mid_document = bool(self.read_ledger()["kind"][-1] == RecordKind.CONTINUED)

    def read_ledger(self) -> np.ndarray:
        return read_ledger(self.shard, self.progress.records)

    def make_end_finder(self) -> Callable[[int, np.ndarray], np.ndarray]:
        rows = self.read_ledger()
        ends = rows["tokens"].cumsum(dtype=np.int64)[rows["kind"] == RecordKind.END]
        return lambda at, ids: ends[slice(*ends.searchsorted([at, at + len(ids)], side="right"))]

    def accept(self, checksums: Checksums) -> None:
        if checksums.sha256 != self.progress.sha256:
            raise explain_altered_shard(self.path)


@dataclass(frozen=True, eq=False)
class TextSource:
    """The `TokenSource` for one of the source's locations. It is tokenised as far as it is asked for."""

    encoder: TextEncoder
    group: FileGroup
    shards: Sequence[ShardPlan]

    @property
    def name(self) -> str:
        return self.group.name

    @cached_property
    def estimated_tokens(self) -> float:
        # Judged by the first file alone, so that every part agrees.
        rate = self.encoder.measure_tokens_per_byte(self.group.files[0]) or USUAL_TOKENS_PER_BYTE
        return sum(file.size for file in self.group.files) * rate

    def obtain(self, tokens: float) -> list[EncodedShard]:
        fill_shards(self.encoder, self.shards, tokens)
        return [file for file, _ in self.list_shards_before(tokens) if file.tokens]

    def list_shards_before(self, tokens: float) -> Iterator[tuple[EncodedShard, int]]:
        """Yield the shards that begin within the first `tokens`, each with its offset."""
        offset = 0
        for shard in self.shards:
            if offset >= tokens:
                return
            file = EncodedShard(shard)
            yield file, offset
            offset += file.tokens


def _batch_files(files: Sequence[SourceFile], max_bytes: int) -> list[list[SourceFile]]:
    batches: list[list[SourceFile]] = []
    size = 0
    for file in files:
        if not batches or size + file.size > max_bytes:
            batches.append([])
            size = 0
        batches[-1].append(file)
        size += file.size
    return batches
