import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from trapezia import lock
from trapezia.errors import UserError
from trapezia.lock import lock_folder

HOLD = """
import sys, pathlib, trapezia.lock
with trapezia.lock.lock_folder(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def left_by(folder, **owner):
    """A lock whose owner, on another node, has gone silent."""
    file = folder / ".lock" / lock.Owner(host="node7", pid="1", pid_space="elsewhere", **owner).file_name
    file.parent.mkdir()
    file.touch()


def test_a_live_owner_is_named_and_a_killed_one_is_succeeded_at_once(tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        with pytest.raises(UserError, match=f"in use by process {owner.pid} on"), lock_folder(tmp_path):
            pass
        owner.kill()
    with lock_folder(tmp_path, silence_seconds=10_000) as held:
        held.check()
    assert list(tmp_path.iterdir()) == []


def test_an_owner_on_another_node_lives_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.05)
    with lock_folder(tmp_path):
        elsewhere = replace(lock._this_process(), pid_space="elsewhere")
        monkeypatch.setattr(lock, "_this_process", lambda: elsewhere)
        with pytest.raises(UserError, match="in use by"), lock_folder(tmp_path):
            pass


def test_a_frozen_owner_learns_that_it_lost_the_lock_and_leaves_the_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 10_000)
    with ExitStack() as frozen:
        old = frozen.enter_context(lock_folder(tmp_path))
        elsewhere = replace(lock._this_process(), pid_space="elsewhere")
        monkeypatch.setattr(lock, "_this_process", lambda: elsewhere)
        with lock_folder(tmp_path, silence_seconds=0.2) as new:
            with pytest.raises(UserError, match="taken over"):
                old.check()
            frozen.close()
            new.check()


def test_a_requeued_job_does_not_wait_for_its_earlier_self(tmp_path, monkeypatch):
    left_by(tmp_path, job="77", restarts="0")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with lock_folder(tmp_path, silence_seconds=10_000) as held:
        held.check()


@pytest.mark.parametrize("stale", [False, True])
def test_one_of_many_contenders_wins(tmp_path, stale):
    if stale:
        left_by(tmp_path)
    start, end = threading.Barrier(8), threading.Barrier(8)

    def contend(_):
        start.wait()
        try:
            with lock_folder(tmp_path, silence_seconds=0.2):
                end.wait()
                return True
        except UserError:
            end.wait()
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(contend, range(8))) == 1
