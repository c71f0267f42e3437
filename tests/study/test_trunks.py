"""A study's arms branch from a trunk, which trains once for each seed."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from support.studies import run_steps_in_process, write_study
from support.training import column, final_weights
from trapezia.errors import UserError
from trapezia.slurm.scripts import group_jobs
from trapezia.study.config import load_study, parse_assignments
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps

WSD = {"optimizer": {"schedule": "wsd", "warmup_steps": 2, "cooldown_steps": 2}}
TRUNK = {"steps": 6, "optimizer": {"schedule": "constant", "cooldown_steps": 0}}
FOLDER = StudyFolder(Path("/out"))


def planned(words):
    assignments = [
        "arms={a: {}, b: {optimizer.min_lr: 0}}",
        *(w.replace(":", ": ") for w in shlex.split(words)),
    ]
    return plan_steps(load_study("tiny", parse_assignments(assignments)), FOLDER)


@pytest.mark.slow
def test_branches_end_as_runs_from_scratch_do_and_the_trunk_trains_once(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    arms = {"long": {}, "short": {"steps": 5, "branch_at": 3}, "whole": {"branch_at": 0}}
    trunk = TRUNK | {"checkpoint.milestone_every": 3}
    config, out = write_study(tmp_path, train=WSD, trunk=trunk, arms=arms, evaluations={}), tmp_path / "out"
    words = "study", "--config", config, "--out", out, "--json"
    ran = cli(*words).json["ran"]
    assert [name for name in ran if "trunk" in name] == ["train-trunk-seed-1", "train-trunk-seed-2"]
    for seed in "seed-1", "seed-2":
        assert final_weights(out / "runs/long" / seed) == final_weights(out / "runs/whole" / seed)
        for arm, step in ("long", 6), ("short", 3):
            attempts = json.loads((out / "runs" / arm / seed / "run.json").read_text())["attempts"]
            assert [attempt["from_step"] for attempt in attempts] == [step]
    assert column(out / "runs/short/seed-1", "step") == [1, 2, 3, 4, 5]

    added = "--set", "arms.floor={optimizer.min_lr: 0.005}"
    assert cli(*words, *added).json["ran"] == ["train-floor-seed-1", "train-floor-seed-2", "report"]
    late = "--set", "trunk.checkpoint.milestone_every=1", "arms.early={branch_at: 2}"
    assert "has no checkpoint of step 2" in cli(*words, *late).error
    assert "and those of its branches" in cli(*words, "--set", "trunk.optimizer.lr=0.02").error
    shutil.rmtree(out / "runs/trunk")
    assert "a trunk with other settings" in cli(*words, "--set", "trunk.optimizer.lr=0.02").error


@pytest.mark.slow
def test_the_smoke_test_branches_and_selects(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    tune = {"optimizer.min_lr": [0, 1e-3]}
    config = write_study(tmp_path, train=WSD | {"steps": 10}, trunk=TRUNK, arms={"a": {}}, tune=tune)
    result = cli("study", "--config", config, "--out", tmp_path / "out", "--smoke", "--json").json
    # Two trunks of 6 steps, and three branches of 4.
    tokens = [each["device_hours"] * 3600 * each["tokens_per_second"] for each in result["smoke"]]
    assert tokens == pytest.approx([2 * 6 * 256, 3 * 4 * 256])
    [branch] = tmp_path.glob("out/smoke/runs/a/*/seed-1-*")
    assert [each["from_step"] for each in json.loads((branch / "run.json").read_text())["attempts"]] == [6, 8]
    assert any(branch.glob("eval/*/books/result.json"))


@pytest.mark.slow
def test_the_branches_of_a_diverged_trunk_count_as_diverged(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    grid = {"optimizer.lr": [1e-2, 1e30]}
    config = write_study(tmp_path, train=WSD, trunk=TRUNK, arms={"a": {}}, grid=grid, seeds=[1])
    words = "study", "--config", config, "--out", tmp_path / "out", "--json"
    assert cli(*words).status == 0 and cli(*words).json["ran"] == []
    status = cli("status", tmp_path / "out")
    assert "a-seed-1 diverged: Its trunk has diverged" in status.out and "Report:" in status.out


def test_cells_share_a_trunk_unless_they_change_it():
    steps = planned("trunk.steps=20 grid={model.d_model:[64,128],steps:[30,40]} train.ranks=1 seeds=[1,2]")
    trunks = [f"train-d_model={size}-trunk-seed-{seed}" for size in (64, 128) for seed in (1, 2)]
    assert [step.name for step in steps if "trunk" in step.name] == trunks
    branch = next(step for step in steps if step.name == "train-d_model=128-steps=30-b-seed-2")
    assert branch.action.config.branch_from == "/out/runs/d_model=128/trunk/seed-2/checkpoints/step-00000020"
    assert trunks[-1] in branch.needs


def test_no_job_is_submitted_before_one_that_it_needs():
    steps = planned("trunk.steps=20 tune.optimizer.lr=[0.1,0.2] train.ranks=1 seeds=[1,2,3] smoke=true")
    submitted = set()
    for job in group_jobs(steps, steps, FOLDER):
        assert set(job.needs) <= submitted
        submitted |= {step.name for step in job.steps.values()}


def test_a_length_in_tokens_counts_the_trunks_own_batch():
    steps = planned("trunk={steps:20,tokens:null} train.tokens=20480 arms.b.batch.size=16")
    lengths = {step.name: step.steps for step in steps}
    assert (lengths["train-a-seed-42"], lengths["train-b-seed-42"]) == (20 + 20, 20 + 10)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("arms.b.branch_at=5", "the study has no trunk"),
        ("trunk.steps=20 arms.b.branch_at=30", "the trunk ends at step 20"),
        ("trunk.steps=20 arms.b.branch_at=5", "trunk.checkpoint.milestone_every"),
        ("trunk.steps=20 arms.b.model.d_state=16", "In the arm b: .*model.d_state"),
        ("trunk.steps=40", "In the arm a: .*steps"),
        ("trunk.steps=20 train.branch_at=0", "trunk has no effect"),
        ("trunk={steps:20,model.kv_heads:1} train.model.kv_heads=1", "has no effect"),
        ("trunk.steps=20 arms.trunk={steps:50}", "no arm may be called trunk"),
        ("train.branch_from=/run", "Give the study a `trunk` instead"),
    ],
)
def test_a_branch_that_cannot_work_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        planned(words)
