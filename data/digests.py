"""Compute the SHA-256 of files, with a cache, so that a large corpus is read only once.

A cached digest is used while the file has the same inode, size, modification time and change time. No
program can set the change time, so an edit that keeps the size and restores the date is still noticed.
"""

import hashlib
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from trapezia import console

READ_BYTES = 1 << 22
READING_THREADS = 8
FILES_AT_ONCE = 4096
BYTES_WORTH_CACHING = 1 << 24
# File systems round times, so a file this fresh could be edited again with no change of its stamp.
SETTLING_SECONDS = 2.0
NAMES_SHOWN = 3

T = TypeVar("T")
R = TypeVar("R")
OnRead = Callable[[int], None]  # It is told each read's size, and may raise to stop the work.


def compute_digests(paths: Iterable[str | Path], check: Callable[[], None] = lambda: None) -> dict[str, str]:
    """Return each file's SHA-256, by absolute path and in order. `check` may raise to stop the work."""
    statuses = {path: path.stat() for path in (Path(path).absolute() for path in paths)}
    if sum(status.st_size for status in statuses.values()) < BYTES_WORTH_CACHING:
        return read_digests(statuses, lambda _: check())
    cached = dict(entry for folder in {path.parent for path in statuses} for entry in _read_cache(folder))
    digests = {path: cached.get(make_stamp(path, status), "") for path, status in statuses.items()}
    if missing := [path for path, digest in digests.items() if not digest]:
        size = sum(statuses[path].st_size for path in missing)
        with _open_hasher(use_cache=True) as read:
            digests |= zip(missing, read_in_threads(read, missing, "bytes checked", size, check), strict=True)
    return {str(path): digest for path, digest in digests.items()}


def read_digests(paths: Iterable[Path], on_read: OnRead) -> dict[str, str]:
    """Compute the digests in this thread, for a worker that reads the files anyway. This fills the cache."""
    paths = list(paths)
    with _open_hasher(sum(path.stat().st_size for path in paths) >= BYTES_WORTH_CACHING) as read:
        return {str(path): read(path, on_read) for path in paths}


def describe_change(before: Mapping[str, str], after: Mapping[str, str]) -> str | None:
    """Say how two lists of digests differ, or return None. A file that was only renamed is no change."""
    if list(before.values()) == list(after.values()):
        return None
    old, new = set(before.values()), set(after.values())
    changed = [name for name in after if name in before and before[name] != after[name]]
    added = [name for name in after if name not in before]
    gone = [name for name in before if name not in after]
    causes = [
        *(f"{name} has changed" for name in changed),
        *(f"{name} is new" for name in added if after[name] not in old or not gone),
        *(f"{name} has gone" for name in gone if before[name] not in new or not added),
    ]
    more = f" and {len(causes) - NAMES_SHOWN:,} more differ" if len(causes) > NAMES_SHOWN else ""
    return ", ".join(causes[:NAMES_SHOWN]) + more or "the files differ in their order or number"


def read_in_threads(
    read: Callable[[T, OnRead], R],
    items: Sequence[T],
    title: str,
    total_bytes: int,
    check: Callable[[], None] = lambda: None,
) -> list[R]:
    """Call `read` on each item in a pool of threads, with a progress bar. An error or Ctrl-C ends all."""
    lock, ended, readers = threading.Lock(), threading.Event(), ThreadPoolExecutor(READING_THREADS)
    with console.progress(title, total_bytes) as progress:

        def on_read(size: int) -> None:
            if ended.is_set():
                raise CancelledError
            with lock:
                check()
                progress.advance(size)

        try:
            return [
                result
                for start in range(0, len(items), FILES_AT_ONCE)  # Millions of futures would fill the memory.
                for result in readers.map(
                    lambda item: read(item, on_read), items[start : start + FILES_AT_ONCE]
                )
            ]
        finally:
            ended.set()
            readers.shutdown(cancel_futures=True)


def cache_folder() -> Path:
    """Return our folder beside the Hugging Face cache, which a cluster's login and compute nodes share."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "trapezia")


@contextmanager
def _open_hasher(use_cache: bool) -> Iterator[Callable[[Path, OnRead], str]]:
    """Yield a function that hashes a file. Its results go to the cache on any exit, if that is writable."""
    lines: defaultdict[Path, list[str]] = defaultdict(list)

    def read(path: Path, on_read: OnRead) -> str:
        status, digest = path.stat(), hashlib.sha256()
        is_settled = time.time() - status.st_ctime >= SETTLING_SECONDS
        with path.open("rb") as file:
            while block := file.read(READ_BYTES):
                digest.update(block)
                on_read(len(block))
        if use_cache and is_settled:
            lines[path.parent].append(json.dumps([make_stamp(path, status), digest.hexdigest()]))
        return digest.hexdigest()

    try:
        yield read
    finally:
        for folder, added in lines.items():
            with suppress(OSError):
                _locate_cache(folder).parent.mkdir(parents=True, exist_ok=True)
                with _locate_cache(folder).open("a", encoding="ascii") as cache:
                    cache.write("\n" + "\n".join(added))


def _read_cache(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield a folder's (stamp, digest) pairs. Many processes append to the cache, so skip a torn line."""
    with suppress(OSError), _locate_cache(folder).open("rb") as cache:
        for line in cache:
            with suppress(ValueError):
                match json.loads(line):
                    case [str(stamp), str(digest)] if len(digest) == 64:
                        yield stamp, digest


def _locate_cache(folder: Path) -> Path:
    return cache_folder() / "digests" / f"{hashlib.sha256(bytes(folder)).hexdigest()[:32]}.jsonl"


def make_stamp(path: Path, status: os.stat_result) -> str:
    """Return a key that changes with any edit. It omits the device, whose number differs between nodes."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
