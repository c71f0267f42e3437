"""More than ten ranks, whose files no longer sort by name as they do by number."""

import subprocess
import sys

import pytest

from support.training import column, train_words
from trapezia.ranks import free_port

pytestmark = pytest.mark.slow

# Forks after the imports, which are most of a rank's cost. The variables are those that srun sets.
RANKS = """
import os, sys
import trapezia.train.engine, trapezia.train.launch
from trapezia.cli.main import main

count, port, *words = sys.argv[1:]
os.environ.update(SLURM_STEP_NUM_TASKS=count, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
for rank in range(int(count)):
    if os.fork() == 0:
        os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        os._exit(main(words))
sys.exit(max(os.waitstatus_to_exitcode(os.wait()[1]) % 256 for _ in range(int(count))))
"""


def test_a_run_moves_to_twelve_ranks_and_back(cli, data, tmp_path, monkeypatch):
    def words(run, stop_at=None):
        return train_words(data, tmp_path / run, {"batch.size": 12, "stop_at": stop_at})

    assert [cli(*words("whole")).status, cli(*words("moved", 2)).status] == [0, 75]
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    ranks = subprocess.run([sys.executable, "-c", RANKS, "12", str(free_port()), *words("moved", 5)])
    assert [ranks.returncode, cli(*words("moved")).status] == [75, 0]
    for name in ("loss", "validation_loss"):
        assert column(tmp_path / "moved", name) == pytest.approx(column(tmp_path / "whole", name), abs=1e-5)
