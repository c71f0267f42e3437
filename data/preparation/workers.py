"""Spreading shards over processes, none of which outlives the command."""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol, TypeVar

from trapezia.errors import MachineFault, UserError
from trapezia.stopping import Stopped, StopRequest, stop_requests

SECONDS_TO_SAVE = 20.0
# What became of a task: None if it was done.
Outcome = UserError | None
T = TypeVar("T")  # a task, which has a `shard`
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


@dataclass(frozen=True)
class Decoding:
    """The media file that a worker has open, if any, so that it can be named should the worker die."""

    where: str = ""
    path: Path | None = None


class Crash(UserError):
    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path


@dataclass(frozen=True)
class Worker:
    """What a process lends to the writer that works in it."""

    pool: ThreadPoolExecutor  # Both tokenizer libraries release the interpreter's lock.
    threads: Callable[[], int]  # how many batches to have under way just now
    report: Callable[[int | Decoding], None]  # takes an amount of finished work
    check: Callable[[], None]  # raises when the work should stop


class Writer(Protocol):
    def write(self, task: Any) -> None: ...


MakeWriter = Callable[[Worker], Writer]  # It is pickled.


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK") or cores))


def run_here(
    make_writer: MakeWriter, tasks: Iterable[T], cores: int, on_done: Callable[[int], None], stop: StopRequest
) -> Generator[tuple[T, UserError], None, None]:
    """Do the tasks on this process's threads, and yield those that fail."""

    def report(message: int | Decoding) -> None:
        if isinstance(message, int):
            on_done(message)

    with _thread_pool(cores) as pool:
        # Spare batches keep the other threads busy while one has a long document.
        writer = make_writer(Worker(pool, lambda: 2 * cores, report, stop.check))
        for task in tasks:
            if error := _attempt(writer, task):
                yield task, error
                return


def run_in_processes(
    make_writer: MakeWriter, tasks: Iterable[T], cores: int, on_done: Callable[[int], None], stop: StopRequest
) -> Generator[tuple[T, UserError], None, None]:
    """Like `run_here`. As processes run out of tasks, the others take up their cores as threads."""
    context = multiprocessing.get_context("spawn")  # A fork would inherit other threads' locks.
    waiting = iter(tasks)
    threads = context.RawValue(ctypes.c_int, 1)
    processes: dict[Connection, BaseProcess] = {}
    busy: dict[Connection, T] = {}
    decoding: dict[Connection, Decoding] = {}
    try:
        for task in islice(waiting, cores):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, threads, cores), daemon=True)
            _start(process)
            theirs.close()
            processes[ours], busy[ours] = process, task
        for pipe in busy:
            _send(pipe, make_writer)
        for pipe, task in busy.items():
            _send(pipe, task)
        while busy:
            threads.value = -(-cores // len(busy))
            ready = wait(list(busy), timeout=0.2)
            stop.check()
            for pipe in [pipe for pipe in busy if pipe in ready]:
                message = _receive(pipe, processes[pipe], decoding.get(pipe, Decoding()))
                if isinstance(message, int):
                    on_done(message)
                elif isinstance(message, Decoding):
                    decoding[pipe] = message
                elif message is not None:
                    waiting = iter(())
                    yield busy.pop(pipe), message
                elif (following := next(waiting, None)) is None:
                    del busy[pipe]
                else:
                    busy[pipe] = following
                    _send(pipe, following)
    finally:
        _end(processes)


def _start(process: BaseProcess) -> None:
    """The worker never sees Ctrl-C, even as it starts. The parent passes it on as a request to save."""
    resource_tracker.ensure_running()  # Starting this helper resets the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _send(pipe: Connection, message: Any) -> None:
    with suppress(OSError):  # `_receive` reports a worker that has died.
        pipe.send(message)


def _receive(pipe: Connection, process: BaseProcess, decoding: Decoding) -> int | Decoding | Outcome:
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        process.join()
        number = -(process.exitcode or 0)
        if decoding.path and number in CRASH_SIGNALS:
            cause = f"{decoding.path} crashed the decoder ({signal.Signals(number).name})"
            advice = "Re-encode it, or add --skip_bad."
            raise Crash(f"{decoding.where}: {cause}. {advice}", decoding.path) from None
        during = f" while it read {decoding.path} ({decoding.where})" if decoding.path else ""
        raise MachineFault(
            f"A worker ended with status {process.exitcode}{during}. If memory ran out, lower --workers. "
            "The same command continues the work."
        ) from None
    if isinstance(message, Stopped):
        raise message
    return message


def _end(processes: dict[Connection, BaseProcess]) -> None:
    """A closed pipe ends an idle worker, and TERM makes a busy one save."""
    for pipe, process in processes.items():
        process.terminate()
        pipe.close()
    for process in processes.values():
        process.join(SECONDS_TO_SAVE)
        process.kill()
        process.join()


def _serve(pipe: Connection, threads: ctypes.c_int, cores: int) -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    with stop_requests() as stop, _thread_pool(cores) as pool, suppress(EOFError, ConnectionError):
        try:
            writer = pipe.recv()(Worker(pool, lambda: threads.value, pipe.send, stop.check))
            while True:
                pipe.send(_attempt(writer, pipe.recv()))
        except (Stopped, UserError) as error:
            pipe.send(error)


def _follow_parent() -> None:
    """End at once if the parent is killed, so that a restart finds the shard free."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _attempt(writer: Writer, task: Any) -> Outcome:
    try:
        writer.write(task)
    except UserError as error:
        return error
    except OSError as error:  # If it is the pipe that broke, sending this ends the worker.
        place = error.filename or task.shard.path
        failure = UserError(f"{place}: {error.strerror or error}. The same command continues the work.")
        failure.__cause__ = error
        return failure
    return None


@contextmanager
def _thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Takes the place of the `tokenizers` library's pool, which would use every core in every process."""
    variable = "TOKENIZERS_PARALLELISM"
    previous = os.environ.get(variable)
    os.environ[variable] = "false"
    try:
        with ThreadPoolExecutor(threads) as pool:
            yield pool
    finally:
        del os.environ[variable]
        os.environ.update({} if previous is None else {variable: previous})
