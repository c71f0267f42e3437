"""Real preparation, training and evaluation over two nodes of a real Slurm cluster."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

import trapezia.slurm
from support.stand_in import wait_for
from support.tiny_checkpoints import tiny_run
from support.tiny_data import tiny_documents, tiny_tokenizer, write_jsonl
from support.training import column, final_weights
from trapezia.data.dataset import open_dataset

pytestmark = pytest.mark.slow

SCRIPTS = Path(trapezia.slurm.__file__).parent
STEPS = 300  # enough for a signal to pass through Slurm's daemons before the run ends
STUDY = f"""
extends: tiny
train: {{steps: {STEPS}, checkpoint.every: 0, validation.every: 0, batch.size: 2, data.context: 32}}
arms:
  undisturbed: {{}}
  signalled: {{checkpoint.keep: 2}}
"""
SITE = "gpus_per_node: 0\ncpus_per_rank: 1\ncpu_job_cpus: 1\noffline: true\n"


@pytest.fixture(autouse=True)
def active_environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def starts(run):
    return json.loads((run / "run.json").read_text())["attempts"]


def wait_for_first_step(run, explain):
    metrics = run / "metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, 600, explain, pause=0.02)


def test_interrupted_jobs_end_with_the_weights_of_an_undisturbed_one(cli, cluster, tmp_path):
    Path("study.yaml").write_text(STUDY)
    Path("site.yaml").write_text(SITE)
    submit = "study", "--config", "study.yaml", "--out", "out", "--slurm", "--site", "site.yaml", "--json"
    jobs = cli(*submit).json["submitted"]
    undisturbed, signalled = (tmp_path / "out/runs" / arm / "seed-42" for arm in ("undisturbed", "signalled"))

    def logs():
        return "".join(log.read_text() for log in [*tmp_path.glob("out/logs/*"), *tmp_path.glob("*.out")])

    wait_for_first_step(signalled, logs)
    cluster.call("scancel", "--signal=USR1", jobs["train-signalled-seed-42"])
    cluster.drain()

    assert cli("status", "out", "--json").json["finished"], logs()
    assert "signalled" in Path("out/report.html").read_text()
    assert cli(*submit).json["submitted"] == {}
    assert cluster.field(jobs["train-undisturbed-seed-42"], "NodeList") == "n[1-2]"
    assert cluster.field(jobs["train-signalled-seed-42"], "RestartCnt") == "1"
    assert [start["ranks"] for start in starts(undisturbed)] == [2]
    assert 0 < starts(signalled)[1]["from_step"] < STEPS
    assert final_weights(signalled) == final_weights(undisturbed)

    # The same run from the hand-written script, under a one-minute limit and with requeueing off.
    timed = tmp_path / "timed"
    request = "--time=1", "--no-requeue", "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"
    words = "--config", undisturbed / "config.yaml", "--run_dir", timed, "--device", "cpu"
    cluster.call("sbatch", *request, SCRIPTS / "pretrain.sbatch", *words)
    wait_for_first_step(timed, logs)
    job = starts(timed)[0]["slurm_job"]
    # Frozen, the run outlasts its limit without using the processor.
    cluster.call("scancel", "--signal=STOP", job)
    time.sleep(max(0, int(cluster.field(job, "StartTime")) + 41 - time.time()))
    cluster.call("scontrol", "update", "PartitionName=main", "State=DOWN")
    cluster.call("scancel", "--signal=CONT", job)
    cluster.drain(job)
    # On a busy machine, starting up could take the whole of each further minute.
    [successor] = cluster.queued()
    cluster.call("scontrol", "update", f"JobId={successor}", "TimeLimit=30")
    cluster.call("scontrol", "update", "PartitionName=main", "State=UP")
    cluster.drain()

    assert "the time limit" in logs() and "Crashed" not in logs()
    assert 0 < starts(timed)[1]["from_step"] < STEPS and starts(timed)[1]["slurm_job"] == successor
    assert column(timed, "step") == list(range(1, STEPS + 1))
    assert final_weights(timed) == final_weights(undisturbed)


def test_the_hand_written_scripts_prepare_as_an_array_and_evaluate(cli, cluster, tmp_path):
    texts = [write_jsonl(tmp_path / f"text/{seed}.jsonl", tiny_documents(20, seed)) for seed in range(3)]
    words = tmp_path / "text", "--tokenizer", tiny_tokenizer(tmp_path), "--workers", 1, "--out"
    parts = cluster.call("sbatch", "--parsable", "--array=0-1", SCRIPTS / "prepare.sbatch", *words, "parts")
    cluster.call("sbatch", f"--dependency=afterok:{parts}", SCRIPTS / "prepare.sbatch", *words, "parts")
    tiny_run(tmp_path / "run", [5])
    evaluation = "eval", "pg19", "run", "--data", texts[0], "--lengths", 128, "--limit", 4, "--device", "cpu"
    cluster.call("sbatch", "--cpus-per-task=1", SCRIPTS / "evaluate.sbatch", *evaluation)
    assert cli("prepare", *words, "whole").status == 0
    cluster.drain()

    logs = "".join(log.read_text() for log in tmp_path.glob("*.out"))
    assert "--part 1/2" in logs
    assert open_dataset("parts").fingerprint == open_dataset("whole").fingerprint
    assert list(tmp_path.glob("run/eval/*/*/result.json")), logs
