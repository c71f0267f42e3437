"""What every evaluator shares, through `eval pg19`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from support.tiny_checkpoints import shared_tokenizer, tiny_checkpoint, tiny_run, write_books
from support.training import launcher
from trapezia.eval.results import read_result
from trapezia.eval.subject import choose_tokenizer
from trapezia.models.checkpoint import save_model


@pytest.fixture
def pg19(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    books = write_books(tmp_path / "books.jsonl", 60)
    return lambda *words: cli(
        "eval", "pg19", *words, "--data", books, "--lengths", 40, "--scored", 9, "--json"
    )


def test_a_runs_latest_checkpoint_is_evaluated_with_its_settings_recorded(pg19, tmp_path):
    run = tiny_run(tmp_path / "run", [5, 10])
    assert pg19(run.path, "--backend", "chunked").json["folder"] == str(run.evaluation(10) / "pg19")
    result = read_result(run.evaluation(10) / "pg19")
    assert result.protocol == {"name": "strided", "lengths": [40], "scored": 9}
    assert (result.precision, result.backend) == ("fp32", "chunked")
    assert result.tokenizer == shared_tokenizer().fingerprint
    assert (result.model["source"], result.model["step"]) == (str(run.checkpoint(10)), 10)
    assert "books.jsonl" in json.dumps(result.data["source"])


def test_limited_and_perturbed_results_do_not_pass_for_plain_ones(pg19, tmp_path):
    tiny_checkpoint(tmp_path / "model")
    plain, limited = pg19("model").json, pg19("model/model.safetensors", "--limit", 1).json
    perturbed = pg19("model", "--intervention", "reversal").json
    folders = [found["folder"] for found in (plain, limited, perturbed)]
    assert folders == [f"evaluations/model/{name}" for name in ("pg19", "pg19-limit1", "pg19-reversal")]
    assert (limited["limit"], limited["windows"]) == (1, {"40": 1})
    assert perturbed["perplexity"] != plain["perplexity"]


def test_changed_weights_data_or_code_are_measured_anew(pg19, tmp_path):
    def measured():
        return pg19("model", "--intervention", "edit.py:edit").json["perplexity"]["40"]

    code = "def edit(scan, inputs, state, site):\n    return scan(inputs._replace(x=inputs.x * {}), state)\n"
    (tmp_path / "edit.py").write_text(code.format(2))
    tiny_checkpoint(tmp_path / "model")
    figures = {measured()}
    (tmp_path / "edit.py").write_text(code.format(3))
    figures.add(measured())
    tiny_checkpoint(tmp_path / "model", seed=1)
    figures.add(measured())
    write_books(tmp_path / "books.jsonl", 60, 70)
    figures.add(measured())
    assert len(figures) == 4


def test_bf16_is_used_and_recorded(pg19, tmp_path):
    tiny_checkpoint(tmp_path / "model")
    full, half = (
        pg19("model", "--precision", name, "--out", name).json["perplexity"] for name in ("fp32", "bf16")
    )
    assert half != full
    assert half == pytest.approx(full, rel=0.05)
    assert read_result(tmp_path / "bf16").precision == "bf16"


def test_every_checkpoint_is_evaluated_past_a_damaged_one(pg19, tmp_path):
    run = tiny_run(tmp_path / "run", [1, 2, 3])
    (run.checkpoint(2) / "model.safetensors").write_bytes(b"cut short")
    error = pg19(run.path, "--all_checkpoints").error
    assert "step-00000002" in error
    assert "Steps not evaluated: 2." in error
    assert run.evaluated_steps() == [1, 3]
    shutil.rmtree(run.checkpoint(2))
    steps = pg19(run.path, "--all_checkpoints").json["steps"]
    assert steps["1"] == pg19(run.checkpoint(1)).json
    assert steps["1"]["perplexity"] != steps["3"]["perplexity"]


def test_the_deadline_exits_75_and_the_same_command_finishes(pg19, tmp_path, monkeypatch):
    tiny_checkpoint(tmp_path / "model")
    monkeypatch.setenv("TRAPEZIA_DEADLINE", "1")
    assert pg19("model").status == 75
    monkeypatch.delenv("TRAPEZIA_DEADLINE")
    assert pg19("model").status == 0


DYING = """
import itertools, os, signal
calls = itertools.count()
def edit(scan, inputs, state, site):
    if next(calls) == 7 and "DIE" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return scan(inputs, state)
"""


@pytest.mark.slow
def test_launched_ranks_continue_after_a_kill(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_checkpoint(tmp_path / "model")
    write_books(tmp_path / "books.jsonl", 400, 500)
    (tmp_path / "dying.py").write_text(DYING)
    flags = "--data books.jsonl --lengths 200 --batch_size 1 --intervention dying.py:edit --json"
    words = f"eval pg19 model {flags} --out".split()
    killed = subprocess.run([sys.executable, "-m", "trapezia", *words, "out"], env=os.environ | {"DIE": "1"})
    assert killed.returncode == -signal.SIGKILL

    command = [*launcher("--num_gpus=2"), "--module", "trapezia", *words, "out"]
    launched = subprocess.run(command, capture_output=True, text=True)
    assert launched.returncode == 0, launched.stderr
    assert "Continuing from" in launched.stderr
    assert launched.stdout.count('"perplexity"') == 1
    assert cli(*words, "alone").status == 0
    assert read_result(tmp_path / "out").records == read_result(tmp_path / "alone").records


@pytest.mark.parametrize(("value", "message"), [(torch.nan, "holds NaN"), (1e30, "diverged")])
def test_ruined_weights_give_no_figure(pg19, tmp_path, value, message):
    model = tiny_checkpoint(tmp_path / "model").model
    model.backbone.norm_f.weight.data.fill_(value)
    save_model(tmp_path / "model", model.config, model.state_dict())
    assert message in pg19("model").error
    assert not list(tmp_path.rglob("result.json"))


def test_an_unsupported_checkpoint(pg19, tmp_path):
    tiny_checkpoint(tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"d_model": 32, "ssm_cfg": {"layer": "Mamba1"}}')
    assert "only Mamba3 and Mamba2" in pg19("model").error


@pytest.mark.parametrize("vocab_size", [64, 4096])
def test_a_tokenizer_that_is_missing_or_does_not_fit(pg19, tmp_path, vocab_size):
    tiny_checkpoint(tmp_path / "model", vocab_size=vocab_size)
    (tmp_path / "model/tokenizer.model").rename(tmp_path / "words.model")
    assert "holds no tokenizer" in pg19("model").error
    assert "does not fit" in pg19("model", "--tokenizer", "words.model").error


def test_a_copy_of_the_vocabulary_does_not_change_the_eos(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "model")
    own = checkpoint.tokenizer
    replace(own, eos_id=own.eos_id + 1).save(tmp_path / "copy")
    found = choose_tokenizer(checkpoint.folder, checkpoint.model.config, str(tmp_path / "copy"), "model")
    assert found.eos_id == own.eos_id


def test_another_tokenizer_than_the_checkpoints_own(pg19, tmp_path, shared):
    tiny_checkpoint(tmp_path / "model", vocab_size=4096)
    other = shared / "golden/protocol/tokenizer.model"
    assert "was trained with. Leave --tokenizer out" in pg19("model", "--tokenizer", other).error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", 0], "--limit is 0"),
        (["--batch_size", -1], "--batch_size is -1"),
        (["--name", "../up"], "not a plain folder name"),
        (["--name", "a", "--out", "b"], "Give one of them"),
        (["--out", "books.jsonl"], "cannot be written"),
        (["--all_checkpoints"], "needs a run folder"),
        (["--intervention", "nothing"], "cannot be used"),
        (["--device", "gpu"], "not a device"),
    ],
)
def test_bad_flags(pg19, tmp_path, flags, message):
    tiny_checkpoint(tmp_path / "model")
    assert message in pg19("model", *flags).error
