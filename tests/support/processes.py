"""Checking that nothing is left running."""

import time
from contextlib import suppress

import psutil


def assert_ended(processes, seconds=60):
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} was left running"
                time.sleep(0.01)
