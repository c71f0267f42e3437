"""Each arm gets its best cell on validation, and only that cell gets the other seeds and the tests."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from support.studies import (
    PLANTED,
    list_under_runs,
    parse_flags,
    run_steps_in_process,
    write_planted_study,
    write_study,
)
from support.training import column
from trapezia.errors import UserError
from trapezia.files import write_text
from trapezia.runs import DIVERGED, RunFolder
from trapezia.selection import read_selection
from trapezia.study import local
from trapezia.study.config import load_study, parse_assignments
from trapezia.study.fetch import list_downloads
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.steps import expand_steps, find_due_steps
from trapezia.train.config import load_config, to_yaml

RESULTS = "eval/*/books/result.json"
RATES = "tune.optimizer.lr=[1e-3,1e-2]"


def planned(words):
    """`words` are those of --set. YAML needs a space after each colon, which is put in here."""
    assignments = [word.replace(":", ": ") for word in shlex.split(words)]
    return plan_steps(load_study("tiny", parse_assignments(assignments)), StudyFolder(Path("/out")))


def times(out):
    """When each run's weights and results were written."""
    paths = [*out.rglob("model.safetensors"), *out.rglob("result.json")]
    return {path: path.stat().st_mtime_ns for path in paths}


# Whole studies


@pytest.mark.slow
def test_planted_rates_are_found_also_after_a_failure_and_a_widening(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    out = tmp_path / "out"
    words = "study", "--config", write_planted_study(tmp_path, [1e-5, 1e-2]), "--out", out, "--json"
    assert cli(*words).status == 0
    first = read_selection(out / "runs/damped/selection.json")
    assert (first.chosen, first.edges) == ("lr=0.01", {"optimizer.lr": "highest"})
    assert "finished (lr=0.01, the highest optimizer.lr tried)" in cli("status", out).out
    assert cli(*words).json["ran"] == []

    # The grid widens, and the executor dies just after the selection has changed.
    before, start, started = times(out), local.start_process, []

    def die_once(step, *rest):
        started.append(step.name)
        if step.name == "train-damped-seed-2" and started.count(step.name) == 1:
            raise KeyboardInterrupt
        return start(step, *rest)

    monkeypatch.setattr(local, "start_process", die_once)
    wider = *words, "--set", "tune.optimizer.lr=[0.00001,0.01,1,1e30]"
    assert cli(*wider).status == 130 and not cli("status", out, "--json").json["finished"]
    assert cli(*wider).status == 0 and cli("status", out, "--json").json["finished"]
    new = [f"train-{arm}-lr={rate}-seed-1" for arm in PLANTED for rate in ("1.0", "1e+30")]
    again = ["train-damped-seed-2", "train-damped-seed-2", "books-damped-seed-1", "books-damped-seed-2"]
    assert started == [*new, "select-plain", "select-damped", *again, "report"]
    assert before.items() <= times(out).items()

    for arm, best in PLANTED.items():
        found = read_selection(out / "runs" / arm / "selection.json")
        assert (found.chosen, found.edges) == (best, {}) and found.candidates[-1].diverged
        assert found.best.validation == column(out / "runs" / arm / best / "seed-1", "validation_loss")[-1]
    chosen = [f"{arm}/{best}/seed-{seed}" for arm, best in PLANTED.items() for seed in (1, 2)]
    former = ["damped/lr=0.01/seed-1", "damped/lr=0.01/seed-2"]
    assert list_under_runs(out, RESULTS) == sorted(chosen + former)
    [group] = json.loads((out / "report.json").read_text())["groups"]
    reported = json.dumps([arm["runs"] for arm in group["arms"]])
    assert all(run in reported for run in chosen) and not any(run in reported for run in former)

    grown = load_study(words[2], parse_assignments([wider[-1], "seeds=[1,2,3]"]))
    due = find_due_steps(plan_steps(grown, StudyFolder(out)), StudyFolder(out))
    assert [step.name for step in due if not step.name.endswith("seed-3")] == [
        "select-plain",
        "select-damped",
        "report",
    ]

    moved = shutil.move(out, tmp_path / "moved")
    assert cli("status", moved, "--json").json["finished"]


@pytest.mark.slow
def test_an_arm_whose_candidates_all_diverge_holds_up_nothing(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    arms = {"fixed": {}, "hot": {"tune": {"optimizer.lr": [1e29, 1e30]}}}
    words = "study", "--config", write_study(tmp_path, arms=arms), "--out", tmp_path / "out", "--json"
    assert cli(*words).status == 0 and cli(*words).json["ran"] == []
    status = cli("status", tmp_path / "out", "--json").json
    states = {step["name"]: step["state"] for step in status["steps"]}
    assert status["finished"] and states["train-hot-seed-2"] == states["books-hot-seed-1"] == "skipped"
    assert list_under_runs(tmp_path / "out", RESULTS) == ["fixed/seed-1", "fixed/seed-2"]
    assert "diverged" in (tmp_path / "out/report.md").read_text()


@pytest.mark.slow
def test_a_task_is_tuned_on_its_accuracy_and_only_the_best_is_tested(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    task = {"first_length": 4, "last_length": 4, "test_length": 8, "validation_samples": 32}
    optimizer = {"cosine_steps": None, "cooldown_steps": 0}
    train = {"extends": "parity", "steps": 4, "batch.size": 8, "task": task, "optimizer": optimizer}
    study = {
        "train": train
        | {"backend": "chunked", "model.d_state": 16, "model.d_model": 32, "model.head_dim": 16},
        "arms": {"a": {}},
        "tune": {"optimizer.lr": [1e-3, 1e-2]},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    assert cli("study", "--config", tmp_path / "study.yaml", "--out", tmp_path / "out").status == 0
    found = read_selection(tmp_path / "out/runs/a/selection.json")
    assert found.best.validation == max(column(c.run, found.metric)[-1] for c in found.candidates)
    assert list_under_runs(tmp_path / "out", "eval/*/*/result.json") == [f"a/{found.chosen}/seed-42"]


def test_a_candidate_that_scores_training_text_is_refused_before_any_is_trained(cli, tmp_path):
    config = write_planted_study(tmp_path, [1e-3, 1e-2])
    change = f"evaluations.books.data={tmp_path / 'tiny.jsonl'}"
    assert (
        "is not held out" in cli("study", "--config", config, "--out", tmp_path / "o", "--set", change).error
    )
    assert not (tmp_path / "o/runs").exists()


# The choice


def fake_sweep(folder, curves, key="optimizer.lr", seed=1):
    """A finished run for each value of `key`, with these validation losses. None is one that diverged."""
    runs = []
    for value, curve in curves.items():
        run = RunFolder(folder / f"at={value}" / f"seed-{seed}")
        write_text(run.config, to_yaml(load_config("tiny", {key: value, "seed": seed})))
        records = [
            {"step": n, "loss": 1.0, "validation_loss": loss} for n, loss in enumerate(curve or [0.1], 1)
        ]
        write_text(run.metrics, "".join(json.dumps(record) + "\n" for record in records))
        run.finished.touch()
        if curve is None:
            DIVERGED.write(run.diverged, {"reason": "It blew up."})
        runs.append(run.path)
    return runs


@pytest.mark.parametrize(
    ("key", "curves", "best", "edge"),
    [
        ("optimizer.lr", {0.1: [1, 3], 0.2: [9, 2], 0.4: [5, 4]}, 0.2, None),  # The last validation counts.
        ("optimizer.lr", {0.1: [3], 0.2: [2], 0.4: None}, 0.2, None),
        ("optimizer.lr", {0.1: [1], 0.2: [2], 0.4: [3]}, 0.1, "lowest"),
        ("optimizer.lr", {0.1: [5, 2], 0.2: [4, 2], 0.4: [3, 2]}, 0.4, None),
        ("optimizer.lr", {0.1: [2], 0.2: [2]}, 0.1, None),
        ("optimizer.lr", {0.1: [2]}, 0.1, None),
        ("optimizer.weight_decay", {0: [1], 0.1: [2]}, 0, None),  # Nothing lies below 0.
        ("optimizer.decayed", {"projections": [1], "matrices": [2]}, "projections", None),
    ],
)
def test_the_choice_and_its_edge_do_not_depend_on_the_order(cli, tmp_path, key, curves, best, edge):
    runs = fake_sweep(tmp_path, curves, key)
    for order in runs, runs[::-1]:
        found = cli("select", *order, "--tuned", key, "--other_seeds", 2, "--json").json
        assert (found["chosen"], found["edges"].get(key)) == (f"at={best}", edge)
        assert found["runs"] == [str(tmp_path / f"at={best}/seed-{seed}") for seed in (1, 2)]


def test_the_mean_over_seeds_decides_and_one_diverged_seed_rules_a_candidate_out(cli, tmp_path):
    first = fake_sweep(tmp_path, {0.1: [1], 0.2: [3], 0.4: [0.5]})
    second = fake_sweep(tmp_path, {0.1: [9], 0.2: [4], 0.4: None}, seed=2)
    found = cli("select", *first, *second, "--other_seeds", 3, "--json").json
    assert [each["validation"] for each in found["candidates"]] == [5, 3.5, None]
    assert found["runs"] == [str(tmp_path / f"at=0.2/seed-{seed}") for seed in (1, 2, 3)]
    assert "differ in seed" in cli("select", *first, second[0]).error
    # The run that stands for an arm without a choice must itself have diverged.
    assert cli("select", first[2], second[2], "--json").json["runs"] == [str(second[2])]


def test_nothing_is_chosen_while_a_candidate_is_unfinished(cli, tmp_path):
    runs = fake_sweep(tmp_path, {0.1: [2], 0.2: [1]})
    RunFolder(runs[1]).finished.unlink()
    assert "at=0.2/seed-1 is not a finished run" in cli("select", *runs).error


# The plan


def test_each_cell_and_arm_is_tuned_apart_on_its_own_values():
    own = "arms.rotary.tune.optimizer.lr=[0.1,0.2,0.4] arms.flat={model.mimo_rank:1,tune:{optimizer.lr:null}}"
    steps = {step.name: step for step in planned(f"{RATES} {own} grid.model.d_model=[64,128] seeds=[7,8]")}
    for size in "d_model=64", "d_model=128":
        for arm, rates in ("non-rotary", [0.001, 0.01]), ("rotary", [0.1, 0.2, 0.4]):
            assert steps[f"select-{size}-{arm}"].needs == [f"train-{size}-{arm}-lr={r}-seed-7" for r in rates]
            assert list(steps[f"train-{size}-{arm}-seed-8"].candidates) == [f"lr={rate}" for rate in rates]
            assert f"train-{size}-{arm}-seed-7" not in steps
        assert not steps[f"train-{size}-flat-seed-7"].candidates
    for step in expand_steps(list(steps.values())):
        parse_flags(step)


def test_what_the_chosen_runs_need_is_fetched():
    def downloads(words):
        steps = planned(f"evaluations.code={{command:'eval corpus',corpus:codeparrot}} {words}")
        return [each.name for each in list_downloads(load_study("tiny").data, steps)]

    assert downloads(RATES) == downloads("") != []


def test_the_smoke_test_runs_one_candidate_of_each_shape_and_projects_them_all():
    words = "smoke=true seeds=[1,2,3] arms={a:} tune={optimizer.lr:[0.1,0.2,0.4],model.d_state:[16,32]}"
    projected = {step.name: step.projected_steps for step in planned(words) if step.projected_steps}
    assert list(projected) == [f"smoke-train-a-lr=0.2-d_state={size}-seed-1" for size in (16, 32)]
    assert sum(projected.values()) == (6 + 2) * 40


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune.optimizer.lr=[1e-3,0.001]", "must list distinct values"),
        (f"{RATES} train.optimizer.lr=0.1", "train.optimizer.lr has no effect.*tune.optimizer.lr"),
        (f"{RATES} arms.rotary.optimizer.lr=0.1", "optimizer.lr in arms.rotary has no effect"),
        (f"{RATES} grid.optimizer.lr=[0.1,0.2]", "in grid.optimizer.lr has no effect"),
        (f"{RATES} arms={{a:{{tune:{{optimizer.lr:[0.1]}}}}}}", "every arm replaces it"),
        ("tune.model.overdamping=[0.5,1]", "only overdamped dynamics read it"),
        ("arms={a:,b:{model.mixer:mamba2}} tune.model.mimo_rank=[1,2]", "of b would be the same run"),
        ("tune.data.context=[32,64]", "differ in data.context, so they cannot be ranked"),
        ("tune.data.path=[/one/set,/two/set]", "differ in their validation set"),
        ("tune.batch.size=[8,16]", "favours the longest. Give the length as `tokens`"),
        ("tune.ranks=[1,2]", "cannot be tuned"),
        (f"{RATES} train.probe.data=books", "would score test books in every candidate's run"),
        (f"{RATES} train.validation.tokens=0", "tuning chooses on validation"),
        (f"{RATES} data.validation_tokens=0", "tuning chooses on validation"),
    ],
)
def test_tuning_that_would_mislead_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        planned(words)


def test_a_batch_size_can_be_tuned_at_a_length_in_tokens():
    assert planned("tune.batch.size=[8,16] train.tokens=10000")


@pytest.mark.slow
def test_the_smoke_test_ranks_candidates_of_different_batches(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    train = {"batch": {"micro": 2}, "validation.tokens": 4096}
    tune = {"batch.size": [2, 4]}
    config = write_study(tmp_path, train=train, arms={"a": {}}, tune=tune, evaluations={})
    result = cli("study", "--config", config, "--out", tmp_path / "out", "--smoke", "--set=train.tokens=512")
    assert result.status == 0, result.err
    assert len(read_selection(tmp_path / "out/smoke/runs/a/selection.json").candidates) == 2
