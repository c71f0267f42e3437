"""Stop long work at a point from which the same command continues it.

Every signal handler of trapezia is installed here. A handler only notes a request, and the work polls that
request wherever everything so far can be saved.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trapezia.console import log

STOPPED_STATUS = 75  # EX_TEMPFAIL: not finished and not failed
DEADLINE_VARIABLE = "TRAPEZIA_DEADLINE"  # Unix time at which to save and stop
CTRL_C = "Ctrl-C"
LAUNCHER_NAMES = {"deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"}
LAUNCHER_POLL_SECONDS = 0.5


class Stopped(Exception):
    """Work was saved before its end. The command line exits with `STOPPED_STATUS`."""


@dataclass
class StopRequest:
    """Tells long work whether it has been asked to save and stop."""

    deadline: float | None = None
    received: str | None = None  # who asked, such as "SIGTERM"

    def reason(self) -> str | None:
        """Say why the work should stop now, or return None if it should go on."""
        if self.received is None and self.deadline is not None and time.time() >= self.deadline:
            return "the time limit"
        return self.received

    def check(self) -> None:
        """Raise `Stopped` if a stop is due. Call it where everything so far is on disk."""
        if reason := self.reason():
            raise Stopped(f"Stopped by {reason}.")


@contextmanager
def handle_signals(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with each of these signals during the block. Only the main thread can handle signals."""
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_handler in previous.items():
            signal.signal(number, earlier_handler)


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turn USR1, TERM and the deadline into a request that the block polls."""
    deadline = os.environ.get(DEADLINE_VARIABLE)
    request = StopRequest(float(deadline) if deadline else None)

    def note(number: int) -> None:
        request.received = signal.Signals(number).name

    with handle_signals((signal.SIGUSR1, signal.SIGTERM), note):
        yield request


@contextmanager
def save_on_ctrl_c(stop: StopRequest) -> Iterator[None]:
    """Make the first Ctrl-C stop after a save, and a second one at once. Both end in KeyboardInterrupt."""
    pressed = False

    def note(_number: int) -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed, stop.received = True, CTRL_C

    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        with handle_signals([signal.SIGINT] if is_default else [], note):
            yield
    except Stopped as stopped:
        if not pressed:
            raise
        log(str(stopped))
        raise KeyboardInterrupt from None


@contextmanager
def stop_with_terminal(stop: StopRequest) -> Iterator[None]:
    """Make Ctrl-C and a closed terminal ask for a stop. During any stop, Ctrl-C interrupts at once."""

    def note(number: int) -> None:
        if number == signal.SIGINT and stop.received:
            raise KeyboardInterrupt
        stop.received = CTRL_C

    # Under nohup, or in the background of a script, these signals are ignored and must stay so.
    numbers = [each for each in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    with handle_signals(numbers, note):
        yield


@contextmanager
def stop_with_launcher(stop: StopRequest) -> Iterator[None]:
    """Ask for a stop when `deepspeed` dies. It forwards no signal, so its ranks would train on unseen."""
    import psutil  # Only training needs it, and every command and worker imports this module.

    launchers, done = [], threading.Event()
    with suppress(psutil.Error):
        for parent in psutil.Process().parents()[:2]:  # the `deepspeed` command, and the child that it starts
            if LAUNCHER_NAMES.isdisjoint(Path(word).name for word in parent.cmdline()[:4]):
                break
            launchers.append(parent)

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    def watch() -> None:
        while launchers and not done.wait(LAUNCHER_POLL_SECONDS):
            if not all(map(is_alive, launchers)):
                stop.received = stop.received or "the end of the launcher"

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
