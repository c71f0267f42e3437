"""Making one data set of the shards, in source order and cut at the budget. No token is copied."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trapezia.data.dataset import file_blocks
from trapezia.data.manifest import TOKEN_TYPES, Shard
from trapezia.data.preparation.plan import ShardPlan
from trapezia.data.preparation.progress import Kind, ShardProgress, read_ledger, read_progress
from trapezia.data.preparation.request import Contents
from trapezia.errors import UserError
from trapezia.files import sync


@dataclass(frozen=True)
class Stream:
    """The tokens that are ready: complete shards from the first on, and what the next one has."""

    parts: tuple[tuple[ShardPlan, ShardProgress], ...]

    @property
    def tokens(self) -> int:
        return sum(progress.tokens for _, progress in self.parts)

    @property
    def is_whole(self) -> bool:
        return self.parts[-1][1].is_complete

    def document_ends(self) -> Iterator[int]:
        position = 0
        for shard, progress in self.parts:
            for rows in read_ledger(shard, progress.records):
                ends = position + np.cumsum(rows["tokens"], dtype=np.int64)
                yield from ends[rows["kind"] == Kind.END].tolist()
                position = int(ends[-1])


def ready_stream(shards: Sequence[ShardPlan]) -> Stream:
    parts = []
    for shard in shards:
        parts.append((shard, read_progress(shard)))
        if not parts[-1][1].is_complete:
            break
    return Stream(tuple(parts))


def join(stream: Stream, dtype: str, validation_tokens: int, tokens: int, limit: float) -> Contents:
    """Keep the first `tokens`, and count the records that begin before `limit`.

    So the result does not depend on how far past the budget the work happened to go.
    """
    shards, start = [], 0
    kinds, last_kind = np.zeros(len(Kind), dtype=np.int64), Kind.END
    for shard, progress in stream.parts:
        if start >= limit:
            break
        position, records = start, 0
        for rows in read_ledger(shard, progress.records):
            ends = position + np.cumsum(rows["tokens"], dtype=np.int64)
            kept = rows["kind"][ends - rows["tokens"] < limit]
            kinds += np.bincount(kept, minlength=len(Kind))
            position, records = int(ends[-1]), records + len(kept)
            last_kind = kept[-1] if len(kept) else last_kind
        if count := min(progress.tokens, tokens - start):
            shards.append(
                Shard(shard.path.name, count, _cut(shard, progress, count * TOKEN_TYPES[dtype].itemsize))
            )
        start += progress.tokens
    return Contents(
        dtype=dtype,
        shards=tuple(shards),
        documents=int(kinds[Kind.END] + (last_kind == Kind.CONTINUED)),
        tokens=tokens,
        validation_tokens=validation_tokens,
        skipped_blank=int(kinds[Kind.BLANK]),
        skipped_bad=int(kinds[Kind.BAD]),
        guessed_encodings={},
    )


def _cut(shard: ShardPlan, progress: ShardProgress, size: int) -> str:
    """Shorten a shard to `size` bytes, and give its checksum."""
    checksum = progress.sha256
    if size < progress.size:
        digest = hashlib.sha256()
        for block in file_blocks(shard.path, size):
            digest.update(block)
        checksum = digest.hexdigest()
        for block in file_blocks(shard.path, progress.size, start=size):
            digest.update(block)
        if digest.hexdigest() != progress.sha256:
            raise UserError(f"{shard.path} was altered since it was saved. Delete it, and run this again.")
    if shard.path.stat().st_size > size:
        os.truncate(shard.path, size)
        sync(shard.path)
    return checksum
