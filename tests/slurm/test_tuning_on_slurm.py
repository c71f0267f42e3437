"""Jobs that follow a selection, on a real cluster."""

import os
from dataclasses import replace

import pytest

from support.stand_in import SITE, attempts_of, scripted, study_folder
from support.studies import PLANTED, list_under_runs, write_planted_study
from trapezia.runs import RunFolder
from trapezia.selection import Selection, read_selection, write_selection
from trapezia.slurm.site import Site
from trapezia.slurm.submit import submit_steps
from trapezia.study.folder import read_record
from trapezia.study.steps import Select, find_due_steps, follow_selection, parse_action

pytestmark = pytest.mark.slow


def test_one_submission_finds_the_planted_rates_and_tests_no_other(cli, cluster, tmp_path):
    (tmp_path / "site.yaml").write_text("{gpus_per_node: 0, cpus_per_rank: 128, cpu_job_cpus: 128}")
    config, out = write_planted_study(tmp_path, [1e-2, 1.0]), tmp_path / "out"
    words = "study", "--config", config, "--out", out, "--slurm", "--site", "site.yaml", "--json"
    assert cli(*words).json["submitted"]
    cluster.drain(seconds=1200)
    assert cli("status", out, "--json").json["finished"], cli("status", out).out

    assert {arm: read_selection(out / "runs" / arm / "selection.json").chosen for arm in PLANTED} == PLANTED
    chosen = sorted(f"{arm}/{best}/seed-{seed}" for arm, best in PLANTED.items() for seed in (1, 2))
    assert list_under_runs(out, "eval") == chosen
    assert list_under_runs(out, "run.json") == sorted(
        [*chosen, "plain/lr=1.0/seed-1", "damped/lr=0.01/seed-1"]
    )
    assert cli(*words).json["submitted"] == {}


def test_the_chosen_command_survives_a_crash_and_is_not_run_again_for_a_wider_grid(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    folder, site = study_folder(tmp_path / "study"), Site(gpus_per_node=0, cpu_job_cpus=1)
    path = folder.path / "selection.json"
    write_selection(path, Selection("", "arm", 1, "validation_loss", False, [], "b", {}, []))
    select = replace(scripted(folder, "select"), output=str(path), action=Select(path))
    steps = {name: scripted(folder, name, "1", "save,0") for name in "abc"}

    for names in "ab", "abc":
        select = replace(select, command=[*select.command, "0"])
        follower = follow_selection("follower", select, {name: steps[name] for name in names})
        job = submit_steps([select, follower], site, folder)["follower"]
        cluster.drain()
        assert read_record(folder.record("follower")).job == job
        assert find_due_steps([select, follower], folder) == []
        assert [len(attempts_of(step)) for step in steps.values()] == [0, 2, 0]


def test_a_chosen_stack_is_requeued_only_while_it_saves_and_runs_again_for_a_lost_run(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    folder, site = study_folder(tmp_path / "study"), Site(gpus_per_node=0, cpu_job_cpus=1, retries=0)
    path, run = folder.path / "selection.json", RunFolder(folder.path / "arm/seed-1")
    run.path.mkdir(parents=True)
    write_selection(path, Selection("", "arm", 1, "validation_loss", False, [], "a", {}, []))
    select = replace(scripted(folder, "select"), output=str(path), action=Select(path))
    played = scripted(folder, "arm/seed-1/checkpoints", "save,1", "0", "1")
    # The stand-in's own --out comes first, so that the stack's is the one that the supervisor reads.
    flags = "--config", "mod3", "--seeds", "1", "--out", str(run.path.parent)
    command = ["stack", "--play", *played.command, *flags]
    stack = replace(played, command=command, action=parse_action(["stack", *flags]))
    steps = [select, follow_selection("stack", select, {"a": stack})]

    # The stand-in never finishes its run, so the second submission finds it missing.
    for attempts, state in (2, "finished"), (3, "failed"):
        submit_steps(steps, site, folder)
        cluster.drain()
        assert (len(attempts_of(played)), read_record(folder.record("stack")).state) == (attempts, state)
