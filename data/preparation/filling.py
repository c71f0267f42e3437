"""Tokenising as much of a list of shards as a number of tokens needs."""

import math
import shutil
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from trapezia import console
from trapezia.data.containers import COMPRESSED_SUFFIXES, FORMATS
from trapezia.data.digests import READING_THREADS, compute_digests, describe_change
from trapezia.data.identity import read_identity, write_identity
from trapezia.data.manifest import TOKEN_TYPES, token_type
from trapezia.data.preparation.plan import ShardPlan, changes_are_allowed, refusal_of_change
from trapezia.data.preparation.progress import read_progress
from trapezia.data.preparation.request import Request
from trapezia.data.preparation.shard_writer import ShardWriter, Task
from trapezia.data.preparation.workers import run_here, run_in_processes
from trapezia.data.reading import SourceFile
from trapezia.data.token_estimates import estimate_tokens_per_byte
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.stopping import StopRequest

TOKENS_WORTH_PROCESSES = 500_000  # Less is done before they have started.
USUAL_TOKENS_PER_BYTE = 0.25


@dataclass
class Filler:
    request: Request
    tokenizer: Tokenizer
    cores: int
    stop: StopRequest
    _rates: dict[str, float] = field(default_factory=dict)

    def check_sources(self, shards: Sequence[ShardPlan]) -> None:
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
                if not changes_are_allowed(shard.out):
                    raise refusal_of_change(shard.out, change)
                (shard.work / "progress.json").unlink(missing_ok=True)

    def weigh(self, files: Sequence[SourceFile]) -> float:
        """About how many tokens the files hold, judged by the first alone, so that every part agrees."""
        return sum(file.size for file in files) * (self._measure(files[0]) or USUAL_TOKENS_PER_BYTE)

    def check_disk(self, goals: Sequence[tuple[Sequence[ShardPlan], float]]) -> None:
        """For some lists of shards, each with its tokens. The join holds a few shards twice."""
        sizes = sorted(tokens for shards, goal in goals for _, tokens in self._schedule(shards, goal))
        tokens, out = sum(sizes) + sum(sizes[-READING_THREADS:]), goals[0][0][0].out
        needed = tokens * TOKEN_TYPES[token_type(self.tokenizer.vocab_size)].itemsize
        if needed and needed > (free := shutil.disk_usage(out).free):
            raise UserError(
                f"The tokens need about {needed / 1e6:,.0f} MB, and {out} has "
                f"{free / 1e6:,.0f} MB free. Make room, choose another --out, or set --max_tokens."
            )

    def fill(self, shards: Sequence[ShardPlan], goal: float) -> None:
        """Work until the shards, taken in order, hold `goal` tokens or are all complete.

        Which shards that takes is an estimate, so each round makes up what the last one left short.
        A failure in a shard that the goal turns out not to need is no failure.
        """
        failures: dict[int, UserError] = {}
        while work := self._schedule(shards, goal):
            if error := failures.get(work[0][0].shard.index):
                raise error
            work = [
                (task, tokens) for task, tokens in work if task.shard.index < min(failures, default=math.inf)
            ]
            with closing(self._run([task for task, _ in work], sum(tokens for _, tokens in work))) as failed:
                for task, error in failed:
                    if goal == math.inf or task is work[0][0]:
                        raise error
                    failures[task.shard.index] = error

    def _schedule(self, shards: Sequence[ShardPlan], goal: float) -> list[tuple[Task, int]]:
        """Tasks, each with the tokens that it is expected to add. The first is certainly needed."""
        work = []
        for shard in shards:
            progress = read_progress(shard)
            if progress.tokens >= goal:
                break
            expected = progress.tokens
            if not progress.is_complete:
                expected = max(expected + 1, round(sum(map(self._expected_tokens, shard.files))))
                work.append((Task(shard, goal), int(min(goal, expected)) - progress.tokens))
            goal -= expected
        return work

    def _expected_tokens(self, file: SourceFile) -> float:
        """The first file of each kind speaks for the rest."""
        suffixes = PurePosixPath(file.name.lower()).suffixes[-2:]
        kind = "".join(suffix for suffix in suffixes if suffix in FORMATS or suffix in COMPRESSED_SUFFIXES)
        if kind not in self._rates and file.is_available():
            self._rates[kind] = self._measure(file)
        return file.size * (self._rates.get(kind) or USUAL_TOKENS_PER_BYTE)

    def _measure(self, file: SourceFile) -> float:
        source = self.request.source
        return estimate_tokens_per_byte(
            file, source.text_field, source.encoding, self.tokenizer, self.stop.check
        )

    def _run(self, tasks: Sequence[Task], expected: int) -> Generator[tuple[Task, UserError], None, None]:
        is_large = min(self.cores, len(tasks)) > 1 and expected >= TOKENS_WORTH_PROCESSES
        run = run_in_processes if is_large else run_here
        started = time.monotonic()
        with console.progress("tokens (the total is an estimate)", expected) as progress:

            def on_tokens(tokens: int) -> None:
                rate = (progress.done + tokens) / (time.monotonic() - started)
                progress.advance(tokens, f"{rate:,.0f} tokens/s")

            yield from run(
                partial(ShardWriter, self.request, self.tokenizer), tasks, self.cores, on_tokens, self.stop
            )
        seconds = time.monotonic() - started
        console.log(f"Made {progress.done:,} tokens, at {progress.done / seconds:,.0f} tokens/s.")
