"""Checking that nothing is left running."""

import psutil

from support.stand_in import wait_for


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_ended(processes, seconds=60):
    def running():
        return [process for process in processes if not is_gone(process.pid)]

    wait_for(lambda: not running(), seconds, lambda: f"left running: {running()}", pause=0.01)
