"""Turn a hang into an error. A rank that waits in a collective cannot be interrupted, only ended."""

import faulthandler
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from trapezia.console import duration
from trapezia.ranks import current_ranks
from trapezia.train.config import DeepSpeedConfig

HUNG_STATUS = 124  # as from timeout(1)
TICK_SECONDS = 0.5


@dataclass
class _Work:
    name: str
    limit_key: str
    allowed: float
    spent: float = 0.0


class Watchdog:
    def __init__(self, limits: DeepSpeedConfig) -> None:
        self._limits = limits
        self.expect("start-up", slow=True)

    def expect(self, work: str, *, slow: bool = False) -> None:
        """Start the clock for the next piece of work. Slow work is anything but an ordinary step."""
        if slow:
            self._work = _Work(work, "long_timeout_minutes", self._limits.longest_wait_seconds)
        else:
            self._work = _Work(work, "timeout_minutes", 60 * self._limits.timeout_minutes)

    def watch(self, done: threading.Event) -> None:
        # Counting ticks leaves out the time for which the whole job was suspended.
        while not done.wait(TICK_SECONDS):
            work = self._work
            if work.spent >= work.allowed:
                _abort(work)
            work.spent += TICK_SECONDS


@contextmanager
def watching(limits: DeepSpeedConfig) -> Iterator[Watchdog]:
    watchdog, done = Watchdog(limits), threading.Event()
    threading.Thread(target=watchdog.watch, args=(done,), daemon=True).start()
    try:
        yield watchdog
    finally:
        done.set()


def _abort(work: _Work) -> None:
    message = (
        f"error: Rank {current_ranks().rank} has spent over {duration(work.allowed)} on {work.name}, so it "
        "or another rank has hung. Run the same command to resume; if the work is only slow, raise "
        f"deepspeed.{work.limit_key}. This rank's threads stood here:\n"
    )
    # Past Python's streams, whose lock the hung thread may hold.
    with suppress(OSError):
        os.write(2, message.encode())
        faulthandler.dump_traceback(2)
    os._exit(HUNG_STATUS)
