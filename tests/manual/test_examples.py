"""The examples of the manual. Its mixer and its fine-tuning are tested with the models."""

import runpy
from pathlib import Path

import pytest
import torch

from support.manual import example
from support.scan_cases import problem
from support.tiny_checkpoints import tiny_checkpoint, write_books
from trapezia.eval.results import read_result
from trapezia.kernels.conformance import random_scan
from trapezia.kernels.scan import scan


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name):
        Path(name).write_text(example(name))
        return name

    return save


def test_the_intervention(cli, saved, tmp_path):
    model, books = tiny_checkpoint(tmp_path / "model"), write_books(tmp_path / "books.jsonl", 150)
    words = "eval", "pg19", model.folder, "--data", books, "--lengths=128", "--limit=1", "--json"
    changed = cli(*words, "--intervention", f"{saved('forget.py')}:faster,layers=0:2").json
    assert changed["perplexity"]["128"] != pytest.approx(cli(*words).json["perplexity"]["128"], rel=1e-4)


def test_the_evaluator(saved, tmp_path, monkeypatch):
    model = tiny_checkpoint(tmp_path / "model")
    monkeypatch.setattr("sys.argv", ["endings.py", "model", "result"])
    texts = runpy.run_path(saved("endings.py"))["TEXTS"]
    chances = (model.next_logits(model.tokenizer.encode(text)).softmax(-1) for text in texts)
    expected = [chance[model.tokenizer.eos_id].item() for chance in chances]
    assert [record["eos"] for record in read_result(Path("result")).records] == pytest.approx(
        expected, rel=1e-3
    )


def test_the_back_end(saved):
    wide, (inputs, _) = (
        runpy.run_path(saved("wide.py"))["scan"],
        random_scan(problem(20, rank=2, resets=True)),
    )
    state = None
    for _ in range(2):
        expected = scan(inputs, state, backend="reference")
        found, state = wide(inputs, state), expected[1]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_support_library(saved):
    assert runpy.run_path(saved("supports.py"))["multipliers"].shape == (3,)


def test_calling_a_model_and_its_export(cli, saved):
    tiny_checkpoint(Path("runs/rotary"))
    assert runpy.run_path(saved("call_model.py"))["out"].logits.shape[:2] == (1, 1)
    assert cli("export", "runs/rotary", "--out", "exported/hf", "--format", "transformers").status == 0
    runpy.run_path(saved("load_export.py"))


def test_the_training_config(cli, saved):
    assert cli("plan", "--config", saved("mine.yaml"), "--gpus", 8).status == 0


def test_the_study(cli, saved):
    assert cli("study", "--config", saved("sweep.yaml"), "--dry_run").status == 0
