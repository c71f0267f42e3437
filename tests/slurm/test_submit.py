"""What is submitted, to a real controller whose `closed` partition starts nothing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trapezia
from support.manual import example
from support.own_mixers import AWKWARD, working_among_mixers
from support.tiny_checkpoints import tiny_checkpoint
from support.tiny_data import tiny_dataset

pytestmark = pytest.mark.slow

CLOSED = "partition: closed\ngpus_per_node: 8\n"


@pytest.fixture
def submit(cli, cluster, tmp_path):
    def run(*words, site=CLOSED, config="tiny"):
        (tmp_path / "site.yaml").write_text(site)
        return cli(
            "study", "--config", config, "--out", "out", "--slurm", "--site", "site.yaml", "--json", *words
        )

    return run


def parents(cluster, job):
    listed = cluster.call("squeue", "--noheader", f"--jobs={job}", "--format=%E")
    return {entry.removeprefix("afterok:").removesuffix("(unfulfilled)") for entry in listed.split(",")}


def test_slurm_accepts_the_paper_s_study(cli, cluster, submit):
    # Two nodes of eight GPUs cannot hold 32 ranks.
    jobs = submit("--set", "grid.size={187m: {extends: 187m, ranks: 16}}", config="paper").json["submitted"]

    assert sorted(jobs.values()) == sorted(cluster.queued())
    train = jobs["train-187m-rotary-seed-42"]
    assert [cluster.field(train, name) for name in ("NumNodes", "NumTasks", "MinMemory")] == [
        "2",
        "16",
        "256G",
    ]
    assert cluster.field(train, "tres-per-node").endswith("gpu:8")
    assert parents(cluster, train) == {jobs["prepare"], jobs["smoke-report"]}
    assert parents(cluster, jobs["prepare"]) == {jobs[f"prepare-{part}"] for part in range(32)}
    assert {step["state"] for step in cli("status", "out", "--json").json["steps"]} == {"queued"}


def test_submitting_again_adds_only_what_is_missing(cli, cluster, submit, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "nowhere")  # The site file has the last word.
    first = submit().json["submitted"]
    assert submit().json["submitted"] == {}
    assert "Slurm holds 9 jobs" in cli("study", "--config", "tiny", "--out", "out").error

    more = submit("--seeds", 42, 43).json["submitted"]
    assert set(more) == {"report"} | {
        f"{step}-{arm}-seed-43" for step in ("train", "pg19") for arm in ("rotary", "non-rotary")
    }
    assert parents(cluster, more["train-rotary-seed-43"]) == {first["prepare"]}
    assert sorted(cluster.queued()) == sorted((first | more).values())

    cluster.call("scancel", first["train-rotary-seed-42"])
    restored = submit("--seeds", 42, 43).json["submitted"]
    assert set(restored) == {"train-rotary-seed-42", "pg19-rotary-seed-42", "report"}
    assert sorted(cluster.queued()) == sorted((first | more | restored).values())


def test_a_rejected_job_shows_slurm_s_reason_and_leaves_no_orphans(cluster, submit):
    # The tokenizer and the data are accepted first, and would start at once.
    refused = submit(site="partition: nowhere\ncpu_partition: main\n")
    assert "train-non-rotary-seed-42" in refused.error and "invalid partition specified" in refused.error
    assert cluster.queued() == [] and not Path("out/tokenizer.model").exists()
    assert len(submit().json["submitted"]) == 9


def test_a_rejection_leaves_an_earlier_submission_as_it_was(cli, cluster, submit):
    first = submit().json["submitted"]
    refused = submit("--seeds", 42, 43, site="partition: closed\ncpu_partition: nowhere\n")
    assert "Slurm refused report" in refused.error
    assert sorted(cluster.queued()) == sorted(first.values())
    steps = cli("status", "out", "--json").json["steps"]
    assert {step["name"]: step["job"] for step in steps if step["state"] == "queued"} == first
    assert len(steps) == len(first)


def test_an_offline_site_refuses_what_is_not_staged(cluster, submit):
    refused = submit("--set", "data.books=nobody/books", site=CLOSED + "offline: true\n")
    assert "nobody/books" in refused.error and "trapezia fetch" in refused.error
    assert cluster.queued() == []


def test_a_queued_job_runs_the_code_as_it_was_submitted(cluster, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(Path(trapezia.__file__).parent, checkout / "trapezia")
    (tmp_path / "site.yaml").write_text("partition: closed\ncpu_job_cpus: 1\n")
    tokenizer = tiny_dataset(tmp_path / "set") / "tokenizer.model"
    words = ["study", "--config=tiny", f"--out={tmp_path}/out", "--slurm", f"--site={tmp_path}/site.yaml"]
    words += ["--set", f"data.tokenizer={tokenizer}", "data.parts=1"]
    (checkout / "trapezia/data/tokens.bin").touch()
    subprocess.run([sys.executable, "-m", "trapezia", *words], cwd=checkout, check=True, capture_output=True)
    assert not list(tmp_path.glob("out/slurm/**/tokens.bin"))

    (checkout / "trapezia" / "__init__.py").write_text("raise SystemExit('edited')")
    job = cluster.call("squeue", "--noheader", "--name=prepare", "--format=%i")
    cluster.call("scontrol", "update", f"JobId={job}", "Partition=main")
    cluster.drain(job)
    assert (tmp_path / "out/data/manifest.json").exists(), (tmp_path / "out/logs/prepare.log").read_text()


def test_jobs_get_a_copy_of_a_mixer_that_only_init_from_names(submit, tmp_path):
    with working_among_mixers(tmp_path):
        tiny_checkpoint(tmp_path / "source", mixer="my_mixers:Gated")
        arms = "arms={tuned: {init_from: source, trust_code: true}}"
        assert submit("--set", arms).json["submitted"]
    assert (tmp_path / "out/slurm/1/code/my_mixers.py").read_text() == example("my_mixers.py")


def test_jobs_get_a_copy_of_the_users_mixers(submit, tmp_path):
    arms = "arms={one: {model.mixer: 'my_mixers:Gated'}, two: {model.mixer: 'lab.awkward:Summing'}}"
    with working_among_mixers(tmp_path):
        assert submit("--set", arms).status == 0
    (tmp_path / "my_mixers.py").write_text("edited while the jobs wait")
    shutil.rmtree(tmp_path / "lab")
    code = tmp_path / "out/slurm/1/code"
    assert (code / "my_mixers.py").read_text() == example("my_mixers.py")
    assert (code / "lab/awkward.py").read_text() == AWKWARD
    assert (code / "lab/__init__.py").is_file()
