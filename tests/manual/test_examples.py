"""The examples of the manual. Its mixer and its fine-tuning are tested with the models."""

import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from support.manual import ROOT, code_blocks, example, shell_commands
from support.scan_cases import problem
from support.tiny_checkpoints import tiny_checkpoint, tiny_run, write_books
from support.tiny_data import tiny_dataset
from trapezia.kernels import backends
from trapezia.kernels.conformance import random_scan
from trapezia.kernels.scan import scan
from trapezia.models import mixer
from trapezia.train import optim


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name):
    """Write the example of this name to a file in the working directory."""
    Path(name).write_text(example(name))
    return name


@pytest.fixture
def built_in(monkeypatch):
    """Install an example as a module of trapezia, and add the manual's line to a table in another module."""

    def install(file, module_name, table_module, table):
        module = ModuleType(module_name)
        exec(example(file), vars(module))
        monkeypatch.setitem(sys.modules, module_name, module)
        line = eval(f"{{{example(f'in {table}')}}}", vars(module) | vars(table_module))
        monkeypatch.setitem(getattr(table_module, table), *line.popitem())

    return install


def test_the_intervention(cli, tmp_path):
    model, books = tiny_checkpoint(tmp_path / "model"), write_books(tmp_path / "books.jsonl", 150)
    words = "eval", "pg19", model.folder, "--data", books, "--lengths=128", "--limit=1", "--json"
    changed = cli(*words, "--intervention", f"{save('forget.py')}:faster,layers=0:2").json
    assert changed["perplexity"]["128"] != pytest.approx(cli(*words).json["perplexity"]["128"], rel=1e-4)


def test_the_evaluator(cli):
    texts = ["The end.", "And then the", "It was"]
    Path("lines.txt").write_text("\n".join(texts))
    for name, seed in ("plain", 1), ("rotary", 2):
        model = tiny_checkpoint(Path(name), seed=seed)
        found = cli("eval", f"{save('my_evals.py')}:endings", name, "--data", "lines.txt", "--json").json
        chances = [model.next_logits(model.tokenizer.encode(text)).softmax(-1) for text in texts]
        assert found["eos"] == pytest.approx(sum(chances)[model.tokenizer.eos_id].item() / 3, rel=1e-3)
    [row] = cli("compare", "evaluations/plain", "evaluations/rotary", "--json").json["differences"]
    assert row["measure"] == "eos" and row["low"] < row["change"] < row["high"]


def test_evaluating_in_python():
    for name in "plain", "rotary":
        tiny_run(Path("runs", name), [1])
        Path("runs", name, "config.yaml").write_text(f"{{seed: 1, steps: 1, arm: {name}}}")
    write_books(Path("books.jsonl"), 150)
    assert "perplexity/128" in [
        row["measure"] for row in runpy.run_path(save("score_books.py"))["report"].rows
    ]


def test_the_built_in_mixer(cli, built_in):
    built_in("my_mixers.py", "trapezia.models.gated", mixer, "MIXERS")
    model = tiny_checkpoint(Path("model"), mixer="gated", mixer_options={"expand": 3})
    assert type(model.model.backbone.layers[0].mixer).__name__ == "Gated"
    assert cli("generate", "model", "--prompt", "It", "--max_new_tokens", 2).status == 0
    assert cli("export", "model", "--format", "transformers", "--out", "exported").status == 0


def test_the_optimiser(cli, built_in):
    built_in("sgd.py", "trapezia.train.sgd", optim, "OPTIMIZERS")
    tiny_dataset("sets").rename("sets/books")
    [script] = code_blocks(ROOT / "docs" / "how-to" / "add-an-optimiser.md", "sh")
    [words] = shell_commands(script)
    assert cli(*words, "--steps", 4, "--json").json["step"] == 4


def test_the_backend(built_in):
    built_in("wide.py", "trapezia.kernels.wide", backends, "BACKENDS")
    inputs, _ = random_scan(problem(20, rank=2, resets=True))
    state = None
    for _ in range(2):
        expected = scan(inputs, state, backend="reference")
        found, state = scan(inputs, state, backend="wide"), expected[1]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_support_library():
    assert runpy.run_path(save("supports.py"))["multipliers"].shape == (3,)


def test_calling_a_model_and_its_export(cli):
    tiny_checkpoint(Path("runs/rotary"))
    assert runpy.run_path(save("call_model.py"))["out"].logits.shape[:2] == (1, 1)
    assert cli("export", "runs/rotary", "--out", "exported/hf", "--format", "transformers").status == 0
    runpy.run_path(save("load_export.py"))


def test_the_training_config(cli):
    assert cli("plan", "--config", save("mine.yaml"), "--gpus", 8).status == 0


@pytest.mark.parametrize("name", ["sweep.yaml", "tuned.yaml", "cooldowns.yaml", "muon.yaml"])
def test_the_studies(cli, name):
    save("sweep.yaml")
    assert cli("study", "--config", save(name), "--dry_run").status == 0
