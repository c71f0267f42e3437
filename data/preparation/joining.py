"""Rewriting the shards as a data set: validation first, then training without it.

What to keep is decided and stored before any shard is touched. Each is then replaced in turn, so the disk
holds only a few twice, and an interrupted join continues.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from trapezia.data.checksums import TABLES, Checksums, read_blocks, table_path
from trapezia.data.digests import OnRead, read_in_threads
from trapezia.data.manifest import WORK
from trapezia.errors import UserError
from trapezia.files import Format, atomic_file, sync
from trapezia.stopping import StopRequest

JOIN_FORMAT = Format("trapezia.join", 1)
JOINED_SHARD_FORMAT = Format("trapezia.joined-shard", 1)
Span = tuple[int, int]  # start and end


@dataclass(frozen=True)
class Edit:
    """What becomes of one shard. The first one also gets the validation split at its start."""

    path: str
    size: int  # in bytes, and its checksum, as it was made
    sha256: str
    kept: list[Span]  # in bytes
    counts: dict[str, int]  # for its entry in the manifest


@dataclass(frozen=True)
class Join:
    settings: dict[str, Any]
    edits: list[Edit]
    counts: dict[str, Any]  # for the manifest


def begin_join(out: Path, join: Join, validation: Iterable[bytes]) -> Join:
    with atomic_file(out / WORK / "validation") as draft, draft.open("wb") as file:
        file.writelines(validation)
    JOIN_FORMAT.write(out / WORK / "join.json", asdict(join))
    return join


def read_join(out: Path) -> Join | None:
    if not (path := out / WORK / "join.json").is_file():
        return None
    stored = JOIN_FORMAT.read(path)
    return Join(stored["settings"], [Edit(**edit) for edit in stored["edits"]], stored["counts"])


def rewrite_shards(out: Path, join: Join, stop: StopRequest) -> list[dict[str, Any]]:
    """Gives the manifest's entry for each."""
    names = {edit.path for edit in join.edits}
    for path in (*out.glob("tokens-?????.bin"), *out.glob("documents-?????.bin")):
        if path.name not in names:
            path.unlink()

    def rewrite(edit: Edit, on_read: OnRead) -> dict[str, Any]:
        return {
            "path": edit.path,
            "sha256": _rewrite(out, edit, edit is join.edits[0], on_read),
            **edit.counts,
        }

    size = sum(edit.size for edit in join.edits)
    shards = read_in_threads(rewrite, join.edits, "bytes joined", size, stop.check)
    remove_other_tables(out, (shard["sha256"] for shard in shards))
    return shards


def remove_other_tables(out: Path, sha256s: Iterable[str]) -> None:
    for path in set((out / TABLES).glob("*.crc32")) - {table_path(out, sha256) for sha256 in sha256s}:
        path.unlink()


def merge_spans(starts: np.ndarray, ends: np.ndarray) -> list[Span]:
    """Spans in order, with those that touch made one."""
    is_gap = starts[1:] != ends[:-1]
    firsts, lasts = np.append(starts[:1], starts[1:][is_gap]), np.append(ends[:-1][is_gap], ends[-1:])
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


def _rewrite(out: Path, edit: Edit, is_first: bool, on_read: OnRead) -> str:
    """The record is written between the new file and its renaming, so it tells which file is the new one."""
    path, validation = out / edit.path, out / WORK / "validation"
    draft, record = out / WORK / edit.path, out / WORK / f"{edit.path}.json"
    if record.is_file():
        on_read(edit.size)
    else:
        checksums, blocks = Checksums(), _kept_blocks(path, edit, on_read)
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
        JOINED_SHARD_FORMAT.write(record, {"sha256": checksums.sha256})
    if draft.exists():
        draft.replace(path)
        sync(out)
    return JOINED_SHARD_FORMAT.read(record)["sha256"]


def _kept_blocks(path: Path, edit: Edit, on_read: OnRead) -> Iterator[bytes | memoryview]:
    """Reads the whole shard, so that new checksums never come to vouch for damaged tokens."""
    digest, position, ends = hashlib.sha256(), 0, [end for _, end in edit.kept]
    for block in read_blocks(path, edit.size):
        digest.update(block)
        first, last = (bisect_right(ends, edge) for edge in (position, position + len(block)))
        for start, end in edit.kept[first : last + 1]:
            yield memoryview(block)[max(0, start - position) : end - position]
        position += len(block)
        on_read(len(block))
    if digest.hexdigest() != edit.sha256:
        raise UserError(f"{path} was altered since it was saved. Delete {path.parent}, and prepare it again.")
