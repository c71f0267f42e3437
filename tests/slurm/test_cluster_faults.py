"""Passing faults of the cluster, and what the submitting shell leaves behind, on real Slurm daemons."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from support.stand_in import SITE, attempts_of, posing_as, release, scripted, study_folder, wait_for
from trapezia.runs import DIVERGED, RunFolder
from trapezia.slurm import client
from trapezia.slurm.site import Site
from trapezia.slurm.submit import query_job_states, submit_steps
from trapezia.study.status import read_statuses

pytestmark = pytest.mark.slow

CPUS = Site(gpus_per_node=0, cpus_per_rank=1, cpu_job_cpus=1, time="30", retries=0)
NO_REQUEUE = replace(CPUS, options=("--no-requeue",))
CLOSED = replace(CPUS, partition="closed")


@pytest.fixture
def folder(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SITE), prepend=os.pathsep)
    return study_folder(tmp_path / "study")


@pytest.fixture
def intercept(tmp_path, monkeypatch):
    """Run shell lines before one of Slurm's commands, here and in jobs."""
    (tmp_path / "bin").mkdir()
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{path}")

    def install(program, lines):
        script = tmp_path / "bin" / program
        script.write_text(f'#!/bin/bash\nreal={shutil.which(program, path=path)}\n{lines}\nexec $real "$@"\n')
        script.chmod(0o755)

    return install


def states(steps, folder):
    return [each.state for each in read_statuses(steps, folder, query_job_states(steps, folder))]


def nodes_of(step):
    return [note["SLURMD_NODENAME"] for note in attempts_of(step)]


def logs(folder):
    return "".join(log.read_text() for log in folder.logs.iterdir())


def test_a_job_whose_disk_or_node_fails_comes_back_on_another_node(cluster, folder):
    def steps_of(kind):
        """An evicted job comes back whatever its tasks made of the fault."""
        evicted = [scripted(folder, f"{kind}-{end}", f"evict,{end}", "save,0") for end in (69, 2, 0)]
        return [*evicted, scripted(folder, f"{kind}-faulty-node", "save,69", "save,0")]

    requeued, succeeded = steps_of("requeued"), steps_of("succeeded")[::3]
    wide = scripted(folder, "on-every-node", "save,69", "2", ranks=2)
    lasting, mute = scripted(folder, "lasting", "hold,evict,69"), scripted(folder, "without-a-log")
    comers = [*requeued, *succeeded]
    last = scripted(folder, "last", needs=[step.name for step in [*comers, mute]])
    submit_steps(succeeded, NO_REQUEUE, folder)
    submit_steps([mute], replace(CPUS, setup=("exec >/dev/full 2>&1",)), folder)
    jobs = submit_steps([*comers, mute, last, wide, lasting], CPUS, folder)
    cluster.call("scontrol", "update", f"JobId={jobs['lasting']}", "Comment=mine trapezia-disk-faults=30")
    release(lasting)
    cluster.drain(seconds=180)

    assert set(states([*comers, mute, last], folder)) == {"finished"}, logs(folder)
    assert [sorted(nodes_of(step)) for step in [*requeued, *succeeded]] == [["n1", "n2"]] * 6
    assert len(attempts_of(wide)) == 2
    assert len(attempts_of(lasting)) == 1 and "Giving up" in (folder.logs / "lasting.log").read_text()
    assert cluster.field(jobs["lasting"], "Comment") == "mine trapezia-disk-faults=31"


def test_a_job_held_after_a_failed_prolog_is_released_by_a_submission_or_by_another_job(cluster, folder):
    steps = [scripted(folder, "one", "hold,save,0"), scripted(folder, "two")]
    jobs = submit_steps(steps, CLOSED, folder)
    for job in jobs.values():
        cluster.fail_next_prolog(job)
        cluster.call("scontrol", "update", f"JobId={job}", "Partition=main")
    wait_for(lambda: states(steps, folder) == ["held", "held"], 90, lambda: cluster.call("squeue"), 1)
    cluster.resume_nodes()

    assert submit_steps(steps[:1], CPUS, folder) == {"one": jobs["one"]}
    wait_for(lambda: attempts_of(steps[1]), 120, lambda: logs(folder))
    release(steps[0])
    cluster.drain(seconds=180)
    assert states(steps, folder) == ["finished", "finished"]
    assert f"Released job {jobs['two']}" in (folder.logs / "one.log").read_text()


def test_the_site_file_outranks_the_submitting_shell(cluster, folder, monkeypatch):
    shell = {"SRUN_CPUS_PER_TASK": "1", "OMP_NUM_THREADS": "1", "SBATCH_EXPORT": "NONE", "SBATCH_WAIT": "1"}
    for name, value in {**shell, "HF_HOME": "/shared/hf"}.items():
        monkeypatch.setenv(name, value)
    site = replace(NO_REQUEUE, cpu_job_cpus=3)
    plain, own = scripted(folder, "plain", "save,75", "save,0"), scripted(folder, "own")
    submit_steps([plain], site, folder)
    submit_steps([own], replace(site, setup=("export OMP_NUM_THREADS=2",)), folder)

    by_hand = scripted(folder, "by-hand", "save,75", "save,0")
    monkeypatch.delenv("SBATCH_WAIT")
    script = folder.path / "own.sbatch"
    needed = " ".join(f"{name}='{os.environ[name]}'" for name in ("PATH", "PYTHONPATH", "SLURM_CONF"))
    lines = f"export {needed} SBATCH_EXPORT=NONE"  # as a site's profile would
    script.write_text(f'#!/bin/bash\n{lines}\nexec {sys.executable} -m trapezia.slurm "$@"\n')
    cluster.call("sbatch", "--no-requeue", script, *by_hand.command)
    cluster.drain(seconds=180)

    names = "OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK", "HF_HOME"
    seen = [[note[name] for name in names] for note in [*attempts_of(plain), *attempts_of(own)]]
    assert seen == [["3", "3", "/shared/hf"], ["3", "3", "/shared/hf"], ["2", "3", "/shared/hf"]]
    assert len(attempts_of(by_hand)) == 2, "".join(map(Path.read_text, Path().glob("*.out")))


def test_a_controller_in_standby_is_waited_for(cluster, folder, intercept, monkeypatch):
    # Each distinct call is turned away once, here and in the job, and sbatch many times.
    refusal = 'echo "error: Slurm backup controller in standby mode" >&2; exit 1'
    seen = f'{folder.path}/call-$(echo "$0 $*" | md5sum | cut -c-8)'
    for program in ("squeue", "scontrol"):
        intercept(program, f"[[ -e {seen} ]] || {{ touch {seen}; {refusal}; }}")
    intercept("sbatch", f"echo >> tries; (( $(wc -l < tries) > {client.SILENT_TRIES} )) || {{ {refusal}; }}")
    monkeypatch.setattr(client, "LONGEST_PAUSE_SECONDS", 0)
    step = scripted(folder, "only", "save,75", "save,0")
    submit_steps([step], NO_REQUEUE, folder)
    wait_for(lambda: attempts_of(step)[1:], 120, lambda: logs(folder))
    shutil.rmtree("bin")
    cluster.drain(seconds=180)
    assert states([step], folder) == ["finished"]


def test_the_jobs_of_a_submission_that_was_killed_do_not_stay_held(cluster, folder, intercept):
    words = "study", "--config", "tiny", "--out", "out", "--slurm", "--site", "site.yaml"
    Path("site.yaml").write_text("partition: closed\n")
    command = [sys.executable, "-m", "trapezia", *words]
    intercept("scontrol", "[ $1 != release ] || { kill -KILL $PPID; exit; }")
    assert subprocess.run(command).returncode == -signal.SIGKILL
    held = cluster.queued()
    Path("bin/scontrol").unlink()

    subprocess.run(command, check=True)
    assert len(cluster.queued()) == len(held) > 0 and not set(held) & set(cluster.queued())
    assert "JobHeldUser" not in cluster.call("squeue", "--format=%r")


def test_a_diverged_run_does_not_cancel_the_report(cluster, folder):
    run = RunFolder(folder.runs / "hot")
    train, score = scripted(folder, "train", "hold,2"), scripted(folder, "score", needs=["train"])
    train = posing_as(train, "train", "--config", "tiny", "--run_dir", str(run.path))
    score = posing_as(score, "eval", "pg19", str(run.path))
    steps = [train, score, scripted(folder, "report", needs=["train", "score"], summary=True)]
    submit_steps(steps, CPUS, folder)
    wait_for(lambda: attempts_of(train))
    DIVERGED.write(run.diverged, {"step": 7, "reason": "It blew up."})
    release(train)
    cluster.drain(seconds=180)

    assert states(steps, folder) == ["diverged", "skipped", "finished"], logs(folder)
    assert [len(attempts_of(step)) for step in steps] == [1, 0, 1]


def test_a_token_in_the_site_file_reaches_no_file_that_others_can_read(cluster, folder):
    step = scripted(folder, "only")
    submit_steps([step], replace(CPUS, setup=("set -x", "export HF_TOKEN=hf_made_up")), folder)
    cluster.drain(seconds=180)

    Path(step.output).with_suffix(".attempts").unlink()  # the stand-in's note of its environment
    files = [path for path in folder.path.rglob("*") if path.is_file() and b"hf_made_up" in path.read_bytes()]
    assert {path.name: path.stat().st_mode & 0o077 for path in files} == {"only.sbatch": 0, "only.log": 0}
