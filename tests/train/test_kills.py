"""Real processes that are killed, frozen or orphaned."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support.processes import assert_ended
from support.training import column, launcher, train_words
from trapezia.runs import RunFolder

pytestmark = pytest.mark.slow
SOAK = Path(__file__).parents[2] / "benchmarks" / "kill_soak.py"


@pytest.mark.parametrize(("ranks", "kills"), [(1, 5), (2, 2)])
def test_sigkill_costs_at_most_the_save_under_way_and_changes_no_bit(data, tmp_path, ranks, kills):
    flags = [f"--data={data}", f"--out={tmp_path / 'soak'}", f"--kills={kills}", f"--ranks={ranks}"]
    soak = subprocess.run([sys.executable, SOAK, *flags], capture_output=True, text=True)
    assert soak.returncode == 0, soak.stderr
    assert json.loads(soak.stdout)["inside_a_save"] >= 1


@contextmanager
def endless_run(data, folder, settings):
    """Yield the launcher and its two ranks, once they are training."""
    words = train_words(data, folder / "run", {"steps": 100_000, "validation.every": 0, **settings})
    with (folder / "log").open("w") as log:
        process = psutil.Popen(
            [*launcher("--num_gpus=2", "--module", "trapezia"), *words], stdout=log, stderr=log
        )
    family = [process]
    try:
        while len(column(folder / "run", "step")) < 6:
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        family += process.children(recursive=True)
        yield process, process.children()[0].children()
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def test_a_frozen_rank_becomes_an_error(data, tmp_path):
    with endless_run(data, tmp_path, {"deepspeed.timeout_minutes": 0.1, "checkpoint.every": 0}) as (
        process,
        ranks,
    ):
        ranks[1].send_signal(signal.SIGSTOP)
        assert_ended(ranks[:1], seconds=300)
        ranks[1].kill()
        assert process.wait(timeout=300) != 0
    assert "error: Rank 0 has spent over 0:00:06 on step" in (tmp_path / "log").read_text()


def test_ranks_save_and_leave_when_their_launcher_is_killed(data, tmp_path):
    with endless_run(data, tmp_path, {}) as (process, ranks):
        process.terminate()
        assert_ended(ranks, seconds=300)
    assert "Stopped by the end of the launcher" in (tmp_path / "log").read_text()
    assert RunFolder(tmp_path / "run").checkpoint_steps()[-1] == column(tmp_path / "run", "step")[-1]
    assert not (tmp_path / "run" / ".lock").exists()
