"""Larger jobs: `deepspeed --hostfile` over two nodes, and twelve ranks under srun's variables."""

import json
import subprocess
import sys

import pytest

from support.training import column, final_weights, launcher, run_script, train_words
from trapezia.cli.main import main
from trapezia.eval.results import read_result
from trapezia.ranks import free_port
from trapezia.runs import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(data, books, tmp_path_factory):
    """Runs that begin on one node's two ranks, go on with one rank, and end on two nodes."""
    folder = tmp_path_factory.mktemp("nodes")

    def words(run, **settings):
        return train_words(data, folder / run, settings)

    def leg(stage, stop_at):
        return words(f"zero{stage}", stop_at=stop_at, **{"deepspeed.zero_stage": stage})

    run_script(
        folder / "first",
        {"one node": (words("one node"), []), **{f"zero{n}": (leg(n, 2), []) for n in (1, 2)}},
    )
    assert [main(leg(stage, 5)) for stage in (1, 2)] == [75, 75]
    assert main(words("patient", stop_at=4)) == 75

    hostfile, port = folder / "hostfile", free_port()
    hostfile.write_text("n1 slots=1\nn2 slots=1\n")
    nodes = [
        launcher(f"--hostfile={hostfile}", "--no_ssh", f"--node_rank={rank}", port=port) for rank in range(2)
    ]
    probed = {"deepspeed.zero_stage": 3, "probe.data": books, "probe.lengths": "120,200", "probe.books": 3}
    scenes = {
        "two nodes": (words("two nodes"), []),
        **{f"zero{stage}": (leg(stage, None), []) for stage in (1, 2)},
        "probed": (words("probed", **probed), []),
        # If these delays tripped the time-out of six seconds, the ranks would not live to report.
        "patient": (words("patient", **{"deepspeed.timeout_minutes": 0.1}), [[0, "slowed", 8]]),
    }
    outcomes = run_script(folder / "last", scenes, nodes)
    assert all(rank["status"] == 0 for outcome in outcomes.values() for rank in outcome), outcomes
    return folder


def test_two_nodes_give_the_losses_and_weights_of_one(runs):
    assert column(runs / "two nodes", "loss") == column(runs / "one node", "loss")
    assert final_weights(runs / "two nodes") == final_weights(runs / "one node")


@pytest.mark.parametrize("stage", [1, 2])
def test_two_ranks_then_one_then_two_follow_the_uninterrupted_losses(runs, stage):
    attempts = json.loads((runs / f"zero{stage}" / "run.json").read_text())["attempts"]
    assert [(attempt["ranks"], attempt["from_step"]) for attempt in attempts] == [(2, 0), (1, 2), (2, 5)]
    assert column(runs / f"zero{stage}", "loss") == pytest.approx(column(runs / "one node", "loss"), abs=1e-5)


def test_slow_validation_and_conversion_are_not_hangs(runs):
    assert RunFolder(runs / "patient").finished.exists()


def test_the_probe_runs_over_the_ranks_under_zero_3(runs):
    for step in (4, 8):
        assert len(read_result(RunFolder(runs / "probed").evaluation(step) / "pg19-probe").records) == 6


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
    """With more than ten ranks, the files no longer sort by name as they do by number."""

    def words(run, stop_at=None):
        return train_words(data, tmp_path / run, {"batch.size": 12, "stop_at": stop_at})

    assert [cli(*words("whole")).status, cli(*words("moved", 2)).status] == [0, 75]
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    ranks = subprocess.run([sys.executable, "-c", RANKS, "12", str(free_port()), *words("moved", 5)])
    assert [ranks.returncode, cli(*words("moved")).status] == [75, 0]
    for name in ("loss", "validation_loss"):
        assert column(tmp_path / "moved", name) == pytest.approx(column(tmp_path / "whole", name), abs=1e-5)
