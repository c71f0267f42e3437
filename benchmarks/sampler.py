"""The sampler on a sparse 100B-token data set, from the page cache, and behind a slow file system.

python benchmarks/sampler.py
"""

import os
import resource
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from trapezia.data.batch import read_ahead, step_indices
from trapezia.data.checksums import BLOCK_BYTES, compute_checksums
from trapezia.data.dataset import open_dataset
from trapezia.data.manifest import Manifest, Shard, write_manifest
from trapezia.data.sampler import Sampler

CONTEXT, VOCAB_SIZE = 2048, 128_256
LATENCY_SECONDS = 0.02
STEP_SECONDS, STEPS = 0.1, 100  # A sleep stands for the device's work.


def make_dataset(folder: Path, shard_count: int, shard_tokens: int, is_sparse: bool) -> Path:
    """Sparse shards are all zeros, and share their checksums."""
    folder.mkdir()
    shards, checksums = [], None
    for index in range(shard_count):
        path = folder / f"{index}.bin"
        if is_sparse:
            path.touch()
            os.truncate(path, 4 * shard_tokens)
        else:
            np.random.default_rng(index).integers(VOCAB_SIZE, size=shard_tokens, dtype=np.uint32).tofile(path)
        if checksums is None or not is_sparse:
            checksums = compute_checksums(path)
            checksums.save(folder)
        shards.append(Shard(path.name, shard_tokens, checksums.sha256))
    values: dict = dict.fromkeys((field.name for field in fields(Manifest)), 0)
    values |= {
        "vocab_size": VOCAB_SIZE,
        "dtype": "uint32",
        "tokens": shard_count * shard_tokens,
        "shards": tuple(shards),
    }
    write_manifest(folder, Manifest(**values))
    return folder


def seek(folder: Path) -> None:
    make_dataset(folder, 2000, 50_000_000, is_sparse=True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    Sampler([open_dataset(folder)], context=CONTEXT, seed=42).batch(step_indices(190_000, 256))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"100B tokens, open and fetch step 190,000: {seconds:.2f} s, {(peak - before) / 1e6:.0f} MB")


def throughput(sampler: Sampler, rows: int) -> None:
    steps = 20_000 // rows
    started, cpu_started = time.perf_counter(), time.process_time()
    with read_ahead(sampler.batch, (step_indices(step, rows) for step in range(steps))) as batches:
        tokens = sum(batch.targets.size for batch, _ in batches)
    by_clock, by_cpu = tokens / (time.perf_counter() - started), tokens / (time.process_time() - cpu_started)
    print(f"page cache, batch {rows}: {by_clock / 1e6:.1f}M tokens/s ({by_cpu / 1e6:.1f}M a CPU second)")


def checking(sampler: Sampler, rows: int, steps: int = 200) -> None:
    """The CPU time of a batch, which is spent on other threads while the device works."""
    started = time.process_time()
    for step in range(steps):
        sampler.batch(step_indices(step, rows))
    whole, block, started = (
        (time.process_time() - started) / steps,
        os.urandom(BLOCK_BYTES),
        time.process_time(),
    )
    for _ in range(steps * rows):
        zlib.crc32(block)
    blocks = 1 + 4 * CONTEXT / BLOCK_BYTES  # that a sample touches, on average
    crc = blocks * (time.process_time() - started) / steps
    print(f"batch {rows}: {whole * 1e3:.2f} CPU ms, of which about {crc * 1e3:.2f} are checksums")


@contextmanager
def slow_reads() -> Iterator[None]:
    pread = os.pread

    def late(descriptor: int, count: int, offset: int) -> bytes:
        time.sleep(LATENCY_SECONDS)
        return pread(descriptor, count, offset)

    with mock.patch.object(os, "pread", late):
        yield


def run_seconds(sampler: Sampler, rows: int) -> float:
    started = time.perf_counter()
    with read_ahead(sampler.batch, (step_indices(step, rows) for step in range(STEPS))) as batches:
        for _ in batches:
            time.sleep(STEP_SECONDS)
    return time.perf_counter() - started


def latency(sampler: Sampler, rows: int) -> None:
    quick = run_seconds(sampler, rows)
    with slow_reads():
        slow = run_seconds(sampler, rows)
    print(f"{LATENCY_SECONDS:g} s a read, batch {rows}, step {STEP_SECONDS:g} s: {slow / quick - 1:+.1%}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        seek(Path(scratch, "sparse"))
        folder = make_dataset(Path(scratch, "dense"), 10, 5_000_000, is_sparse=False)
        sampler = Sampler([open_dataset(folder)], context=CONTEXT, seed=42)
        for rows in 8, 16, 256:
            throughput(sampler, rows)
        checking(sampler, 16)
        for rows in 16, 64:
            latency(sampler, rows)


if __name__ == "__main__":
    main()
