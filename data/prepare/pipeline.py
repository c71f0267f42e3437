"""The one pipeline that makes every kind of data set, and the workers on which it runs.

An encoder plans the shards, encodes the records of each, and finishes the set. The pipeline does the rest:
it locks the folder, spreads the shards over cores, saves their progress, and continues after a stop.
"""

import ctypes
import math
import multiprocessing
import os
import shutil
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, ClassVar

from trapezia import console
from trapezia.data.hub import split_dataset_url
from trapezia.data.manifest import WORK, Manifest, is_prepared, write_manifest
from trapezia.data.prepare.request import Request, fingerprint_files, plan_sources
from trapezia.data.prepare.shards import Chunk, ShardPlan, ShardProgress, open_shard, read_join, read_progress
from trapezia.data.sources import flatten_groups
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import MachineFault, UserError
from trapezia.lock import lock_folder
from trapezia.stopping import Stopped, StopRequest, stop_requests

SECONDS_TO_SAVE = 20.0  # that a worker is given before it is killed
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


@dataclass(frozen=True)
class Task:
    """The work that is left on one shard. Amounts of work are in the encoder's `unit`."""

    shard: ShardPlan
    expected_work: int
    goal: float  # The shard may stop once it holds this much. Infinite for the whole shard.
    inputs: Sequence[Any] = ()  # the shard's records, if the encoder reads them in the parent process


@dataclass(frozen=True)
class Decoding:
    """The media file that a worker has open, if any, so that it can be named should the worker die."""

    where: str = ""
    path: Path | None = None


class DecoderCrash(UserError):
    """A worker died of a signal such as SIGSEGV while it decoded the file at `path`."""

    def __init__(self, problem: str, hint: str, path: Path) -> None:
        super().__init__(problem, hint)
        self.path = path


@dataclass(frozen=True)
class Worker:
    """What the process that runs `encode` offers it."""

    pool: ThreadPoolExecutor  # Both tokenizer libraries release the interpreter's lock.
    threads: Callable[[], int]  # how many batches to have under way just now
    report: Callable[[int | Decoding], None]  # takes an amount of finished work, or the file being decoded
    check: Callable[[], None]  # raises when the work should stop


@dataclass(eq=False)
class DatasetEncoder(ABC):
    """Makes one kind of data set in the folder `out`.

    `encode` may run in a worker process. That gets a copy of the encoder's public attributes only, since
    what the plan found, which may be large, is kept in private ones.
    """

    out: Path
    cores: int
    stop: StopRequest

    unit: ClassVar[str] = "documents"  # in which work is counted
    progress_title: ClassVar[str] = "documents"

    @abstractmethod
    def claim_folder(self) -> None:
        """Refuse a folder that holds something else. This comes first, as the lock would add files to it."""

    @abstractmethod
    def plan(self) -> Sequence[ShardPlan]:
        """Divide the input into shards, in the same way for every part and every restart."""

    @abstractmethod
    def encode(self, task: Task, start: int, worker: Worker) -> Generator[Chunk, None, None]:
        """Encode a shard's records in order, from record number `start` on."""

    @abstractmethod
    def finish(self) -> None:
        """Choose the splits, join the shards, and write the manifest last."""

    # The methods below have defaults that suit a set which takes every record.

    def encode_shards(self, shards: Sequence[ShardPlan], parts: int | None) -> None:
        """Encode all the shards if `parts` is None, or else the share of one of that many parts."""
        fill_shards(self, shards)

    def count_work(self, progress: ShardProgress) -> int:
        """Return the work that a shard holds so far."""
        return progress.records

    def estimate_work(self, shard: ShardPlan) -> int:
        """Return the work that a shard will hold once it is complete."""
        return len(shard.records)

    def load_inputs(self, tasks: Sequence[Task]) -> Iterable[Task]:
        """Add the `inputs` of each task, just before it is handed to a worker."""
        return tasks

    def needs_processes(self, tasks: Sequence[Task]) -> bool:
        """Say whether to run the tasks in worker processes, and not on this process's threads."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


@dataclass(eq=False)
class SourceEncoder(DatasetEncoder):
    """An encoder of the files that a `Request` names."""

    request: Request
    tokenizer: Tokenizer

    def claim_folder(self) -> None:
        if self.out.exists() and not self.out.is_dir():
            raise UserError(f"--out is {self.out}, which is a file.", "Name a folder.")
        path = self.out / self.tokenizer.vocabulary.file_name
        if path.exists() and path.read_bytes() != self.tokenizer.content:
            raise UserError(f"{path} is another tokenizer, and would be overwritten.", "Use another --out.")
        self._groups = plan_sources(self.request, self.tokenizer, self.out)

    def get_key_settings(self) -> dict[str, Any]:
        """Return the settings that go into a shard's key. Its own files stand in for the locations."""
        settings = self.request.token_settings(self.tokenizer)
        return {name: value for name, value in settings.items() if name != "locations"}

    def write_text_manifest(self, **contents: Any) -> None:
        """Finish a set of text. `contents` are the fields of `Manifest` from `dtype` on."""
        request, tokenizer, files = self.request, self.tokenizer, flatten_groups(self._groups)
        assert tokenizer.eos_id is not None
        tokenizer.save(self.out)
        manifest = Manifest(
            settings=request.settings(tokenizer),
            revisions=dict(split_dataset_url(file.name)[:2] for file in files if file.is_remote),
            files_fingerprint=fingerprint_files(files),
            tokenizer=request.tokenizer,
            tokenizer_fingerprint=tokenizer.fingerprint,
            vocab_size=tokenizer.vocab_size,
            bos_id=tokenizer.bos_id if request.bos else None,
            eos_id=tokenizer.eos_id,
            **contents,
        )
        write_manifest(self.out, manifest)


# The pipeline


def run_pipeline(encoder: DatasetEncoder) -> None:
    """Make a whole data set, keeping whatever parts or earlier attempts have done."""
    encoder.claim_folder()
    with lock_folder(encoder.out / WORK):
        if is_prepared(encoder.out):
            raise UserError(
                f"Another process has just finished {encoder.out}.", "Run this again to check it."
            )
        shards = encoder.plan()
        if read_join(encoder.out) is None:
            encoder.encode_shards(shards, None)
        encoder.finish()


def run_part(encoder: DatasetEncoder, index: int, count: int) -> int:
    """Encode every `count`-th shard from `index` on, and return their tokens. Only the shards are locked."""
    encoder.claim_folder()
    shards = encoder.plan()[index::count]
    encoder.encode_shards(shards, count)
    return sum(read_progress(shard).tokens for shard in shards)


def remove_leftovers(out: Path) -> None:
    """Delete the progress from a finished folder, and any drafts that a kill left there."""
    for leftover in (out / WORK, *out.glob(".*.????????.tmp")):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


def fill_shards(encoder: DatasetEncoder, shards: Sequence[ShardPlan], goal: float = math.inf) -> None:
    """Encode until the shards, taken in order, hold `goal` units of work or are all complete.

    Which shards a goal needs is an estimate, so each round makes up what the last one left short. An error
    in a shard that the goal turns out not to need is ignored.
    """
    errors: dict[int, UserError] = {}
    while tasks := schedule_tasks(encoder, shards, goal):
        needed = tasks[0].shard.index
        if needed in errors:
            raise errors[needed]
        tasks = [task for task in tasks if task.shard.index < min(errors, default=math.inf)]
        with closing(_run_with_progress(encoder, tasks)) as failures:
            for task, error in failures:
                if goal == math.inf or task.shard.index == needed:
                    raise error
                errors[task.shard.index] = error


def schedule_tasks(encoder: DatasetEncoder, shards: Sequence[ShardPlan], goal: float) -> list[Task]:
    """List the tasks that are expected to reach the goal. The first of them is certainly needed."""
    tasks = []
    for shard in shards:
        progress = read_progress(shard)
        done = expected = encoder.count_work(progress)
        if done >= goal:
            break
        if not progress.is_complete:
            expected = max(done + 1, encoder.estimate_work(shard))
            tasks.append(Task(shard, int(min(goal, expected)) - done, goal))
        goal -= expected
    return tasks


def _run_task(encoder: DatasetEncoder, task: Task, worker: Worker) -> UserError | None:
    """Continue one shard until it is complete or has reached its goal. Returns the error if it fails."""
    try:
        with open_shard(task.shard) as writer:
            worker.check()
            with closing(encoder.encode(task, writer.progress.records, worker)) as chunks:
                for chunk in chunks:
                    before = encoder.count_work(writer.progress)
                    writer.add(chunk)
                    done = encoder.count_work(writer.progress)
                    worker.report(done - before)
                    if done >= task.goal:
                        return None
                    worker.check()
            writer.progress.is_complete = True
    except UserError as error:
        return error
    except OSError as error:  # If it is the pipe that broke, sending this ends the worker.
        place = error.filename or task.shard.path
        failure = UserError(f"{place}: {error.strerror or error}.", "The same command continues the work.")
        failure.__cause__ = error
        return failure
    return None


# Workers. None of them outlives the command.

Failures = Generator[tuple[Task, UserError], None, None]


def count_usable_cores() -> int:
    """Count the cores that this process may use, within its Slurm allocation if it has one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK") or cores))


def _run_with_progress(encoder: DatasetEncoder, tasks: Sequence[Task]) -> Failures:
    """Run tasks, and yield those that fail. No task is started after a failure."""
    run = _run_in_processes if encoder.needs_processes(tasks) else _run_in_threads
    started, unit = time.monotonic(), encoder.unit
    with console.progress(encoder.progress_title, sum(task.expected_work for task in tasks)) as progress:

        def on_work(amount: int) -> None:
            rate = (progress.done + amount) / (time.monotonic() - started)
            progress.advance(amount, _format_rate(rate, unit))

        yield from run(encoder, encoder.load_inputs(tasks), on_work)
    rate = progress.done / (time.monotonic() - started)
    console.log(f"Made {progress.done:,} {unit}, at {_format_rate(rate, unit)}.")


def _format_rate(rate: float, unit: str) -> str:
    return f"{rate:,.0f} {unit}/s" if rate >= 10 else f"{rate:.2g} {unit}/s"


def _run_in_threads(
    encoder: DatasetEncoder, tasks: Iterable[Task], on_work: Callable[[int], None]
) -> Failures:
    def report(message: int | Decoding) -> None:
        if isinstance(message, int):
            on_work(message)

    with _open_thread_pool(encoder.cores) as pool:
        # Spare batches keep the other threads busy while one has a long document.
        worker = Worker(pool, lambda: 2 * encoder.cores, report, encoder.stop.check)
        for task in tasks:
            if error := _run_task(encoder, task, worker):
                yield task, error
                return


def _run_in_processes(
    encoder: DatasetEncoder, tasks: Iterable[Task], on_work: Callable[[int], None]
) -> Failures:
    """Run one process for each core. As some run out of tasks, the others take up their cores as threads."""
    context = multiprocessing.get_context("spawn")  # A fork would inherit other threads' locks.
    waiting, cores = iter(tasks), encoder.cores
    threads = context.RawValue(ctypes.c_int, 1)
    processes: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, Task] = {}
    decoding: dict[Connection, Decoding] = {}
    try:
        for task in islice(waiting, cores):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, threads, cores), daemon=True)
            _start_without_ctrl_c(process)
            theirs.close()
            processes[ours], busy[ours] = process, task
        for pipe in busy:
            _send(pipe, encoder)
        for pipe, task in busy.items():
            _send(pipe, task)
        while busy:
            threads.value = -(-cores // len(busy))
            ready = wait(list(busy), timeout=0.2)
            encoder.stop.check()
            for pipe in [pipe for pipe in busy if pipe in ready]:
                message = _receive(pipe, processes[pipe], decoding.get(pipe, Decoding()))
                if isinstance(message, int):
                    on_work(message)
                elif isinstance(message, Decoding):
                    decoding[pipe] = message
                elif isinstance(message, UserError):
                    waiting = iter(())
                    yield busy.pop(pipe), message
                elif (following := next(waiting, None)) is None:
                    del busy[pipe]
                else:
                    busy[pipe] = following
                    _send(pipe, following)
    finally:
        _end_processes(processes)


def _start_without_ctrl_c(process: BaseProcess) -> None:
    """Start a worker that never sees Ctrl-C. The parent passes that on as a request to save."""
    resource_tracker.ensure_running()  # Starting this helper resets the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _send(pipe: Connection, message: Any) -> None:
    with suppress(OSError):  # `_receive` reports a worker that has died.
        pipe.send(message)


def _receive(pipe: Connection, process: BaseProcess, decoding: Decoding) -> int | Decoding | UserError | None:
    """Return a worker's next message: a report, the error of a failed task, or None for a finished one."""
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        process.join()
        number = -(process.exitcode or 0)
        if decoding.path and number in CRASH_SIGNALS:
            problem = (
                f"{decoding.where}: {decoding.path} crashed the decoder ({signal.Signals(number).name})."
            )
            raise DecoderCrash(problem, "Re-encode it, or add --skip_bad.", decoding.path) from None
        during = f" while it read {decoding.path} ({decoding.where})" if decoding.path else ""
        raise MachineFault(
            f"A worker ended with status {process.exitcode}{during}.",
            "If memory ran out, lower --workers. The same command continues the work.",
        ) from None
    if isinstance(message, Stopped):
        raise message
    return message


def _end_processes(processes: dict[Connection, BaseProcess]) -> None:
    """End every worker. A closed pipe ends an idle one, and TERM makes a busy one save first."""
    for pipe, process in processes.items():
        process.terminate()
        pipe.close()
    for process in processes.values():
        process.join(SECONDS_TO_SAVE)
        process.kill()
        process.join()


def _serve(pipe: Connection, threads: ctypes.c_int, cores: int) -> None:
    """Run a worker process: receive the encoder, and then one task after another."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with stop_requests() as stop, _open_thread_pool(cores) as pool, suppress(EOFError, ConnectionError):
        worker = Worker(pool, lambda: threads.value, pipe.send, stop.check)
        try:
            encoder = pipe.recv()
            while True:
                pipe.send(_run_task(encoder, pipe.recv(), worker))
        except (Stopped, UserError) as error:
            pipe.send(error)


def _exit_with_parent() -> None:
    """End at once if the parent is killed, so that a restart finds the shard free."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@contextmanager
def _open_thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Open a pool in place of the `tokenizers` library's own, which would use every core in every process."""
    variable = "TOKENIZERS_PARALLELISM"
    previous = os.environ.get(variable)
    os.environ[variable] = "false"
    try:
        with ThreadPoolExecutor(threads) as pool:
            yield pool
    finally:
        del os.environ[variable]
        os.environ.update({} if previous is None else {variable: previous})
