"""What happens to a job that stops, crashes, is cancelled or is pre-empted, on real Slurm daemons."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from support.stand_in import SITE, attempts_of, release, scripted, study_folder, wait_for
from trapezia.slurm.site import Site
from trapezia.slurm.submit import query_job_states, submit_steps
from trapezia.study.status import read_statuses

pytestmark = pytest.mark.slow

CPUS = Site(gpus_per_node=0, cpus_per_rank=1, cpu_job_cpus=1, time="30", retries=1)
NO_REQUEUE = replace(CPUS, options=("--no-requeue",))


@pytest.fixture
def folder(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    return study_folder(tmp_path / "study")


def states(steps, folder):
    return {each.name: each.state for each in read_statuses(steps, folder, query_job_states(steps, folder))}


def started(step, attempts=1):
    return wait_for(lambda: attempts_of(step)[attempts - 1 :])[0]


def test_only_attempts_without_progress_use_up_the_retries(cluster, folder):
    steps = [
        scripted(folder, "advancing", "save,75", "1", "save,137", "save,0"),
        scripted(folder, "after-advancing", needs=["advancing"]),
        scripted(folder, "crashing", "1"),
        scripted(folder, "stopping", "0", "75"),  # Status 0 without the output is no success.
        scripted(folder, "after-stopping", needs=["stopping"]),
        scripted(folder, "mistaken", "save,2", ranks=2),
        scripted(folder, "taken-away", "1", "save,wait,75", "1", "save,0"),
    ]
    jobs = submit_steps(steps, CPUS, folder)
    started(steps[-1], attempts=2)
    cluster.call("scontrol", "requeue", jobs["taken-away"])
    cluster.drain()

    assert [len(attempts_of(step)) for step in steps] == [4, 1, 2, 2, 0, 1, 4]
    assert list(states(steps, folder).values()) == [
        *("finished", "finished", "failed", "failed", "cancelled", "failed", "finished")
    ]
    assert [note.get("SLURM_RESTART_COUNT") for note in attempts_of(steps[0])] == [None, "1", "2", "3"]
    assert attempts_of(steps[1])[0]["time"] > attempts_of(steps[0])[-1]["time"]
    assert "Giving up: 2 attempts in a row saved nothing" in (folder.logs / "crashing.log").read_text()

    again = submit_steps(steps, CPUS, folder)
    assert list(again) == ["crashing", "stopping", "after-stopping", "mistaken"]


def test_without_requeueing_the_tasks_of_an_array_hand_over_to_new_jobs(cluster, folder):
    parts = [
        scripted(folder, f"part-{index}", "hold,save,75", "save,75", "save,0", array="parts")
        for index in range(3)
    ]
    join = scripted(folder, "join", needs=[part.name for part in parts])
    submit_steps([*parts, join], NO_REQUEUE, folder)
    for part in parts:
        started(part)
    for part in parts:  # together, as at a time limit
        release(part)
    cluster.drain()

    assert set(states([*parts, join], folder).values()) == {"finished"}
    assert len({note["SLURM_JOB_ID"] for part in parts for note in attempts_of(part)}) == 9
    assert attempts_of(join)[0]["time"] > max(attempts_of(part)[2]["time"] for part in parts)
    assert (folder.logs / "parts.1.log").read_text().count("stand-in --out") == 3


def test_a_script_submitted_by_hand_keeps_its_arguments_resources_and_dependents(cluster, folder):
    step = scripted(folder, "it's $mine", "hold,save,75", "save,0")
    script = folder.path / "own.sbatch"
    script.write_text(f'#!/bin/bash\n#SBATCH --time=50\nexec {sys.executable} -m trapezia.slurm "$@"\n')
    request = "--no-requeue", "--array=3", "--time=20", "-c3", "--gpus-per-node=2", "--mem=1G"
    job = cluster.call("sbatch", "--parsable", *request, script, *step.command)
    after = f"--dependency=afterok:{job}", "--kill-on-invalid-dep=yes"
    cluster.call("sbatch", *after, "--wrap", "ls study/*mine > seen")
    release(step)
    cluster.drain()

    first, second = attempts_of(step)
    assert first["SLURM_JOB_ID"] != second["SLURM_JOB_ID"]
    for name in ("SLURM_ARRAY_TASK_ID", "SLURM_CPUS_PER_TASK", "SLURM_GPUS_ON_NODE", "SLURM_MEM_PER_NODE"):
        assert first[name] == second[name]
    assert cluster.field(second["SLURM_JOB_ID"], "TimeLimit") == "20:00"
    assert Path("seen").read_text().split() == ["saved-0", "saved-1"]
    assert not Path(".trapezia-jobs").exists()


@pytest.mark.parametrize("site", [CPUS, NO_REQUEUE], ids=["requeue", "no-requeue"])
def test_scancel_lets_the_step_save_and_does_not_bring_it_back(cluster, folder, site):
    steps = [scripted(folder, "long", "wait,save,75", "save,0"), scripted(folder, "next", needs=["long"])]
    jobs = submit_steps(steps, site, folder)
    started(steps[0])
    assert states(steps, folder) == {"long": "running", "next": "queued"}
    cluster.call("scancel", jobs["long"])
    cluster.drain()

    assert states(steps, folder) == {"long": "cancelled", "next": "cancelled"}
    assert [len(attempts_of(step)) for step in steps] == [1, 0]
    assert Path(steps[0].output, "saved-0").exists()


@pytest.mark.parametrize("site", [CPUS, NO_REQUEUE], ids=["requeue", "no-requeue"])
def test_a_job_comes_back_once_from_whatever_slurm_does_to_it(cluster, folder, site):
    names = ["timed-out", "signalled", *(["requeued"] if site is CPUS else [])]
    steps = [scripted(folder, name, "wait,save,75", "save,0") for name in names]
    last = scripted(folder, "last", needs=names)
    jobs = submit_steps([*steps, last], site, folder)
    for step in steps:
        started(step)
    cluster.call("scontrol", "update", f"JobId={jobs['timed-out']}", "EndTime=now+2")
    cluster.call("scancel", "--batch", "--signal=USR1", jobs["signalled"])
    if "requeued" in jobs:
        cluster.call("scontrol", "requeue", jobs["requeued"])
    cluster.drain()

    assert [len(attempts_of(step)) for step in [*steps, last]] == [2] * len(steps) + [1]
    assert "DUE TO TIME LIMIT" in (folder.logs / "timed-out.log").read_text()


def test_a_job_that_hangs_from_its_deadline_to_its_time_limit_comes_back(cluster, folder):
    steps = [scripted(folder, "hung", "hang", "save,0"), scripted(folder, "next", needs=["hung"])]
    jobs = submit_steps(steps, replace(NO_REQUEUE, setup=("export TRAPEZIA_DEADLINE=1",)), folder)
    started(steps[0])
    cluster.call("scontrol", "update", f"JobId={jobs['hung']}", "EndTime=now+2")
    cluster.drain()

    assert [len(attempts_of(step)) for step in steps] == [2, 1], (folder.logs / "hung.log").read_text()


def test_a_pre_empted_job_saves_and_returns_and_can_still_be_cancelled(cluster, folder):
    step = scripted(folder, "victim", "wait,save,75")
    jobs = submit_steps([step], CPUS, folder)
    started(step)
    cluster.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap", "touch urgent")
    assert started(step, attempts=2)["time"] > Path("urgent").stat().st_mtime
    assert Path(step.output, "saved-0").exists()

    cluster.call("scancel", jobs["victim"])
    cluster.drain(seconds=120)
    assert states([step], folder) == {"victim": "cancelled"} and len(attempts_of(step)) == 2


def test_tasks_get_a_deadline_a_port_of_their_own_and_the_site_s_text_unchanged(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    monkeypatch.setenv("MASTER_ADDR", "left-over")
    odd = tmp_path / 'it\'s "50%j" $(touch injected) #é'
    folder = study_folder(odd / "study")
    monkeypatch.chdir(odd)
    comment = 'a "b" #c \\d $HOME'
    site = replace(CPUS, offline=True, save_minutes=4, setup=("export FROM_SITE='x y'",), gpus_per_node=8)
    site = replace(site, options=(f"--comment='{comment}'",))
    steps = [scripted(folder, name, "wait,75", ranks=1) for name in ("one", "two")]
    jobs = submit_steps(steps, site, folder)
    one, two = map(started, steps)

    assert int(one["TRAPEZIA_DEADLINE"]) - int(cluster.field(jobs["one"], "StartTime")) == (30 - 4) * 60
    assert one["MASTER_ADDR"] == "127.0.0.1" and one["MASTER_PORT"] != two["MASTER_PORT"]
    assert (one["FROM_SITE"], one["HF_DATASETS_OFFLINE"], one["SLURM_GPUS_ON_NODE"]) == ("x y", "1", "1")
    assert one["cwd"] == str(odd) and not list(tmp_path.rglob("injected"))
    assert cluster.field(jobs["one"], "Comment") == comment
    assert "stand-in" in (folder.logs / "one.log").read_text()


def test_a_failing_set_up_line_is_reported_as_the_cause(cluster, folder):
    step = scripted(folder, "only")
    submit_steps([step], replace(CPUS, setup=("modul load cuda",)), folder)
    cluster.drain()

    [status] = read_statuses([step], folder, query_job_states([step], folder))
    assert status.state == "failed" and "modul: command not found" in status.detail
