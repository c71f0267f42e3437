"""`trapezia stack`, and studies whose runs are trained in stacks."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from support.studies import STACKED, list_under_runs, parse_flags, run_steps_in_process, write_stacked_study
from support.training import column
from trapezia.cli.train import parse_stack
from trapezia.errors import UserError
from trapezia.runs import DIVERGED, RunFolder
from trapezia.selection import read_selection
from trapezia.slurm.scripts import group_jobs, make_sbatch_options
from trapezia.slurm.site import Site
from trapezia.study.config import load_study, parse_assignments
from trapezia.study.costs import plan_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import open_study
from trapezia.study.steps import Train, expand_steps, find_due_steps, parse_action

OUT = StudyFolder(Path("/out"))
FLAGS = [f"--{key}={value}" for key, value in STACKED.items()]


def small_study(words=""):
    """One model of the paper's sweep on mod 3, with two rates and four seeds, and then `words` of --set."""
    base = "arms=rotary grid.task=mod3 tune.optimizer.lr=[1e-3,1e-2] seeds=[1,2,3,4]"
    assignments = [word.replace(":", ": ") for word in shlex.split(f"{base} {words}")]
    return load_study("tracking-paper", parse_assignments(assignments))


def list_configs(steps):
    actions = [step.action for step in expand_steps(steps)]
    return {action.run: action.config for action in actions if isinstance(action, Train)}


# The plan


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("", "stack-mod3-rotary select-mod3-rotary stack-mod3-rotary-chosen"),
        ("seeds=[1]", "stack-mod3-rotary select-mod3-rotary"),
        ("tune.optimizer.lr=null", "stack-mod3-rotary"),
        (
            "tune={pace:{slow:{optimizer.lr:1e-3},usual:{}}}",
            "stack-mod3-rotary select-mod3-rotary stack-mod3-rotary-chosen",
        ),
        (
            "tune.optimizer.clip=[1,2]",
            "stack-mod3-rotary-lr=0.001-clip=1.0 stack-mod3-rotary-lr=0.001-clip=2.0 select-mod3-rotary "
            "stack-mod3-rotary-chosen",
        ),
        (
            "tune={model.mimo_rank:[1,2]} seeds=[1,2] tuning_seeds=1",
            "stack-mod3-rotary train-mod3-rotary-mimo_rank=2-seed-1 select-mod3-rotary "
            "train-mod3-rotary-seed-2",
        ),
        ("tune.optimizer.lr=null seeds=[1] train.ranks=2", "train-mod3-rotary-seed-1"),
        (
            "tune.optimizer.lr=null seeds=[1] grid.task=arithmetic arms=mamba2",
            "train-arithmetic-mamba2-seed-1",
        ),
        (
            "seeds=[1,2,3] tuning_seeds=1 grid.task=arithmetic",
            "stack-arithmetic-rotary-lr=0.001-seed-1 stack-arithmetic-rotary-lr=0.01-seed-1 "
            "select-arithmetic-rotary stack-arithmetic-rotary-seed-2 stack-arithmetic-rotary-seed-3",
        ),
        (
            "tune.optimizer.lr=null smoke=true",
            "smoke-stack-mod3-rotary-seed-1 smoke-report stack-mod3-rotary",
        ),
    ],
)
def test_stacks_hold_the_runs_that_ordinary_steps_would_train(words, names):
    steps = plan_steps(small_study(words), OUT)
    assert [step.name for step in steps] == [*names.split(), "report"]
    assert list_configs(steps) == list_configs(plan_steps(small_study(f"{words} stack=false"), OUT))
    for position, step in enumerate(steps):
        assert set(step.needs) <= {earlier.name for earlier in steps[:position]}
        for each in (step.candidates.values() or [step]) if step.is_stack else ():
            stored = [training.config for training in parse_action(each.command).trainings]
            assert parse_stack(parse_flags(each)) == stored == list(list_configs([each]).values())


def test_a_stack_takes_one_core_and_no_gpu():
    study = small_study("train.steps=1000 train.task.lengths=longest")
    steps = plan_steps(study, OUT)
    for job in group_jobs(steps, [step for step in steps if step.is_stack], OUT):
        options = " ".join(words[0] for words in make_sbatch_options(job, Site(cpu_partition="cpu"), OUT))
        assert "--cpus-per-task=1 " in options and "--partition=cpu" in options and "gpu" not in options
    plan = plan_study(study, OUT.path)
    assert (plan.runs, plan.gpu_hours) == (2 * 2 + 2, 0)


def test_deep_runs_go_to_slurm_as_arrays():
    steps = plan_steps(small_study("grid.task=arithmetic"), OUT)
    assert [len(job.steps) for job in group_jobs(steps, [step for step in steps if step.is_stack], OUT)] == [
        4,
        2,
    ]


def test_arms_and_cells_are_picked_by_name():
    study = load_study("tracking-paper", parse_assignments(["grid.task=mod3,parity", "arms=[rotary,static]"]))
    assert (list(study.grid["task"]), list(study.arms)) == (["parity", "mod3"], ["static", "rotary"])
    with pytest.raises(UserError, match=r"has no mod4\. Choose from: parity, mod3, arithmetic"):
        small_study("grid.task=mod4")


# The command


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seeds 1 1", "--seeds has 1 twice"),
        ("--seeds one", "--seeds is one"),
        ("--seeds 1 --rates 1e-3 0.001", "--rates has 0.001 twice"),
        ("--seeds 1 --rates 1e-3 --optimizer.lr 1e-2", "a stack has --rates"),
        ("--seeds 1 --run_dir here", "a stack has --out"),
        ("--seeds 1 2 --names a", "--names has 1 for 2 runs"),
        ("--seeds 1 --model.n_layers 2 --model.mixer mamba2", "several layers"),
    ],
)
def test_a_stack_that_cannot_be_trained_is_refused(cli, tmp_path, words, message):
    assert message in cli("stack", "--config", "mod3", "--out", tmp_path / "out", *words.split()).error
    assert not (tmp_path / "out").exists()


def test_the_report_reads_a_stacks_folder(cli, tmp_path):
    words = "stack", "--config", "mod3", *FLAGS, "--out", tmp_path, "--json"
    runs = cli(*words, "--seeds", 1, "--rates", "1e-3", "1e-2").json["runs"]
    assert [Path(run["run_dir"]) for run in runs] == [tmp_path / f"lr={r}/seed-1" for r in (0.001, 0.01)]
    best = max(runs, key=lambda run: run["validation"])
    assert cli(*words, "--seeds", 2, "--rates", best["lr"], "--names", "more").status == 0
    found = cli("tracking", tmp_path, "--samples", 8, "--json").json["selected"]
    assert sorted((row["lr"], row["seed"], row["tuning"]) for row in found) == [
        (best["lr"], 1, True),
        (best["lr"], 2, False),
    ]
    assert "holds a different run" in cli(*words, "--seeds", 1, "--rates", "1e-3", "--batch.size=4").error


# A whole study


def begin_study(cli, folder, changes, count):
    """Store a stacked study, and run its first `count` steps."""
    study, out = load_study(write_stacked_study(folder), changes), StudyFolder(folder / "out")
    with open_study(study, steps := plan_steps(study, out), out):
        assert not any(cli(*step.command).status for step in steps[:count])
    return "tracking", out.path, "--samples", 8


def test_a_grid_of_rates_is_not_tested_while_one_has_not_begun(cli, tmp_path):
    words = begin_study(cli, tmp_path, {"tune": None, "grid.optimizer.lr": [1e-3, 1e-2], "seeds": [1]}, 1)
    assert "has not begun" in cli(*words).error and not list(tmp_path.rglob("tracking-test"))
    assert cli(*words, "--unfinished").status == 0


def test_the_report_says_that_further_seeds_are_still_to_come(cli, tmp_path):
    assert "Only 2 of the 3 planned seeds of a on parity" in cli(*begin_study(cli, tmp_path, {}, 2)).out


@pytest.mark.slow
def test_a_stacked_study_grows_and_mends_itself(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    monkeypatch.setattr("trapezia.cli.report.TEST_SAMPLES", 8)
    out, config = tmp_path / "out", write_stacked_study(tmp_path)
    words, arm = ("study", "--config", config, "--out", out, "--json"), out / "runs/a"

    def list_due(*changes):
        steps = plan_steps(load_study(config, parse_assignments(changes)), StudyFolder(out))
        return [step.name for step in find_due_steps(steps, StudyFolder(out))]

    everything = ["stack-a", "select-a", "stack-a-chosen", "report"]
    assert cli(*words).json["ran"] == everything and list_due() == []
    selection = read_selection(arm / "selection.json")
    for each in selection.candidates:
        scores = [column(arm / each.name / f"seed-{seed}", selection.metric)[-1] for seed in (1, 2)]
        assert each.validation == pytest.approx(sum(scores) / 2)
    sweep = [f"a/lr={rate}/seed-{seed}" for rate in (0.001, 0.01) for seed in (1, 2)]
    assert list_under_runs(out, "finished.json") == sorted([*sweep, f"a/{selection.chosen}/seed-3"])
    assert json.loads((out / "report.json").read_text())["successes"]["parity"]["a"]["seeds"] == 1
    progress = [(each["done"], each["total"]) for each in cli("status", out, "--json").json["steps"]]
    assert progress[::2] == [(16, 16), (4, 4)]

    assert "batch.size is 8 there and 4 here" in cli(*words, "--set", "train.batch.size=4").error
    assert list_due("seeds=[1,2,3,4]") == everything[1:]
    assert list_due("tune.optimizer.lr=[1e-3,1e-2,1e-1]") == everything
    assert list_due("tuning_seeds=3") == ["stack-a", "select-a", "report"]
    shutil.rmtree(arm / selection.chosen / "seed-3")
    assert list_due() == everything[2:]

    # One seed of the winner turns out to have diverged, and the other is lost.
    (arm / selection.chosen / "seed-2/finished.json").unlink()
    DIVERGED.write(RunFolder(arm / selection.chosen / "seed-2").diverged, {"reason": "It blew up."})
    shutil.rmtree(arm / selection.chosen / "seed-1")
    assert cli(*words).json["ran"] == everything
    other = read_selection(arm / "selection.json").chosen
    assert other != selection.chosen
    assert [run for run in list_under_runs(out, "finished.json") if run.endswith("3")] == [
        f"a/{other}/seed-3"
    ]
    assert list(json.loads((out / "report.json").read_text())["diverged"].values()) == ["It blew up."]
    status = cli("status", shutil.move(out, tmp_path / "moved"), "--json").json
    assert status["finished"] and status["steps"][0]["detail"] == "1 of 4 runs diverged"
