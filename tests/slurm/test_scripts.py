import math
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import trapezia.slurm
from trapezia.errors import UserError
from trapezia.slurm.scripts import CODE_SUFFIXES, group_jobs, make_sbatch_options, spread_ranks
from trapezia.slurm.site import Site, load_site
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder, write_record
from trapezia.study.planning import plan_steps
from trapezia.study.steps import Record, Step

SHIPPED = Path(trapezia.slurm.__file__).parent


def site_in(tmp_path, text):
    (tmp_path / "site.yaml").write_text(text)
    return load_site(str(tmp_path / "site.yaml"))


def dry_run(cli, tmp_path, site, *words, config="tiny", out="out"):
    (tmp_path / "site.yaml").write_text(site)
    words = (
        "--out",
        tmp_path / out,
        "--site",
        tmp_path / "site.yaml",
        "--slurm",
        "--dry_run",
        "--json",
        *words,
    )
    return cli("study", "--config", config, *words)


def test_a_dry_run_of_the_paper_needs_no_site_data_or_slurm(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.chdir(tmp_path)
        result = cli("study", "--config", "paper", "--slurm", "--dry_run", "--json").json
    assert list(tmp_path.glob("*/*/*")) == [tmp_path / "runs/paper/dry-run"]
    scripts = {Path(path).stem: Path(path).read_text() for path in result["scripts"]}
    for line in ("--nodes=4", "--ntasks-per-node=8", "--gpus-per-node=8", "--mem=256G", "--time=24:00:00"):
        assert f"#SBATCH {line}\n" in scripts["train-444m-rotary-seed-42"]
    assert "#SBATCH --time=60\n" in scripts["smoke-train-444m-rotary-seed-42"]
    assert "--array=0,1,2," in scripts["prepare-parts"] and "gpus" not in scripts["prepare-parts"]
    assert not any("NCCL" in text for text in scripts.values())
    for path in [*result["scripts"], *SHIPPED.glob("*.sbatch")]:
        subprocess.run(["bash", "-n", path], check=True)


def test_the_shell_hands_a_user_s_values_on_unchanged(cli, tmp_path):
    echo = tmp_path / "my python"
    echo.write_text(f"#!{sys.executable} -S\nimport sys\nprint(*sys.argv[1:], sep='\\0', end='')")
    echo.chmod(0o755)
    odd = "a b'c\"$(touch injected);`id` *&é"
    words = "--set", f"data.books={odd}\nsecond line"
    result = dry_run(cli, tmp_path, f"python: {echo}", *words, out=odd).json
    script = next(path for path in result["scripts"] if path.endswith("pg19-rotary-seed-42.sbatch"))

    given = subprocess.run(["bash", script], cwd=tmp_path, capture_output=True, text=True).stdout.split("\0")
    assert f"{odd}\nsecond line" in given and str(tmp_path / odd / "runs/rotary/seed-42") in given
    assert not (tmp_path / "injected").exists()


def test_only_the_smoke_test_has_a_short_time_limit(tmp_path):
    folder, site = StudyFolder(tmp_path), site_in(tmp_path, "time: 600")
    study = load_study("tiny", {"smoke": True, "evaluations": {"smoke-trial": {"command": "eval pg19"}}})
    steps = plan_steps(study, folder)
    short = {
        job.name
        for job in group_jobs(steps, steps, folder)
        if ["--time=60"] in make_sbatch_options(job, site, folder)
    }
    assert "smoke-smoke-trial-rotary-seed-42" in short
    assert "smoke-trial-rotary-seed-42" in {step.name for step in steps} - short


def test_a_line_break_cannot_smuggle_a_command_into_the_directives(cli, tmp_path):
    assert "line break" in dry_run(cli, tmp_path, 'account: "lab\\ntouch injected"').error


def test_a_folder_that_pythonpath_cannot_name_is_refused(cli, tmp_path):
    assert "colon" in dry_run(cli, tmp_path, "qos: low", out="12:30").error


def test_the_site_s_options_displace_those_that_slurm_would_find_in_conflict(cli, tmp_path):
    site = "options: [--no-requeue]\ngpu_options: ['--gres=gpu:2', --mem-per-gpu 9G]"
    scripts = {
        Path(path).stem: Path(path).read_text() for path in dry_run(cli, tmp_path, site).json["scripts"]
    }
    train = scripts["train-rotary-seed-42"]
    assert not any(option in train for option in ("--requeue", "--mem=", "--gpus-per-node"))
    assert "#SBATCH --mem-per-gpu 9G\n" in train and "--mem=32G" in scripts["report"]


def test_values_that_yaml_would_misread_stay_as_written(tmp_path):
    site = site_in(tmp_path, "time: 12:00:00\naccount: 0123\nsetup: module load a, b\nmemory_per_rank: 64 GB")
    assert (site.time, site.account, site.setup) == ("12:00:00", "0123", ("module load a, b",))
    assert load_site(str(SHIPPED / "site.yaml")).offline


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("1:30", 1.5), ("2:00:00", 120), ("1-2", 1560), ("1-0:30", 1470), ("0", math.inf)],
)
def test_time_limits_read_as_in_sbatch(time, minutes):
    assert Site(time=time).minutes == minutes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partiton: a", "Did you mean partition"),
        ("time: 2 days", "time is 2 days"),
        ("gpus_per_node: -1", "at least 0"),
        ("memory_per_rank: 64", "with its unit"),
        ("options: [constraint=ib]", "must begin with a dash"),
        ("options: [--nodes=3]", "the study's to set"),
        ("options: ['--comment=\"open']", "cannot be read"),
    ],
)
def test_a_wrong_site_file_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"site\.yaml: .*{message}"):
        site_in(tmp_path, text)


@pytest.mark.parametrize(
    ("ranks", "gpus", "expected"), [(32, 8, (4, 8)), (16, 6, (4, 4)), (2, 8, (1, 2)), (2, 0, (2, 1))]
)
def test_ranks_fill_nodes_evenly(ranks, gpus, expected):
    assert spread_ranks(ranks, Site(gpus_per_node=gpus)) == expected


def test_a_step_keeps_its_array_index_and_long_arrays_are_split(tmp_path):
    steps = [Step(f"run-{index}", ["train"], "", array="train") for index in range(1002)]
    folder = StudyFolder(tmp_path)
    jobs = group_jobs(steps, [steps[7], steps[1001]], folder)
    assert [(job.name, list(job.steps)) for job in jobs] == [("train", [7]), ("train+1", [1])]

    # Two runs were submitted, and then each gained a seed.
    write_record(folder.record("run-0"), Record(log="train.0.log"))
    write_record(folder.record("run-2"), Record(log="train.1.log"))
    [job] = group_jobs(steps[:4], steps[1:4], folder)
    assert {step.name: index for index, step in job.steps.items()} == {"run-1": 2, "run-2": 1, "run-3": 3}


def test_a_snapshot_takes_every_kind_of_file_that_a_wheel_does():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    patterns = project["tool"]["setuptools"]["package-data"]["*"]
    assert {Path(pattern).suffix for pattern in patterns} <= set(CODE_SUFFIXES)


def test_slurm_s_absence_is_said_before_anything_is_written(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    refused = cli("study", "--config", "tiny", "--out", tmp_path / "out", "--slurm")
    assert "sbatch is not on the PATH" in refused.error and not (tmp_path / "out").exists()


def test_only_their_owner_can_read_scripts_which_may_hold_a_token(cli, tmp_path):
    scripts = dry_run(cli, tmp_path, "setup: export HF_TOKEN=hf_made_up").json["scripts"]
    assert {Path(path).stat().st_mode & 0o077 for path in scripts} == {0}
