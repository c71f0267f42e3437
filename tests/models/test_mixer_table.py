"""A built-in mixer is one new file and one line in the table, and nothing else knows its name."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trapezia
from support.tiny_models import tiny_config
from trapezia.models.costs import training_flops_per_token
from trapezia.models.mixer import MIXERS

PACKAGE = Path(trapezia.__file__).parent
LINE = '    "gated": MixerSpec("trapezia.models.gated:Gated", "Gated", ("expand",)),\n'
FILE = """
import torch
from torch import nn

from trapezia.models.mixer_base import Mixer


class Gated(Mixer):
    decayed_weights = ("gain",)

    def __init__(self, config):
        super().__init__()
        self.up = nn.Linear(config.d_model, 2 * config.d_inner)
        self.down = nn.Linear(config.d_inner, config.d_model)
        self.gain = nn.Parameter(torch.ones(config.d_inner))
        self.register_buffer("ramp", torch.linspace(1, 2, config.d_inner), persistent=False)
        self.dropout = nn.Dropout(0.1)

    def forward(self, hidden, state, resets, scan):
        value, gate = self.up(hidden).chunk(2, dim=-1)
        before = torch.cat([torch.zeros_like(gate[:, :1]) if state is None else state, gate[:, :-1]], dim=1)
        if resets is not None:
            before = before.masked_fill(resets.unsqueeze(-1), 0)
        return self.down(self.dropout(value * before.sigmoid() * self.gain * self.ramp)), gate[:, -1:]

    def count_flops(self, context):
        return 10**9

    def count_activation_bytes(self, setup):
        return 10**7
"""
USE = """
import contextlib, io, json
from pathlib import Path

import torch
import trapezia
from transformers import AutoModelForCausalLM
from trapezia.cli.main import main
from trapezia.export import export
from trapezia.models import huggingface
from trapezia.models.initialise import list_decayed_weights

assert Path(trapezia.__file__).is_relative_to(Path.cwd())
flags = ["--config", "tiny", "--model.mixer", "gated", "--task.name", "parity", "--steps", "2"]
with contextlib.redirect_stdout(io.StringIO()) as plan:
    assert main(["plan", *flags, "--json"]) == 0
assert main(["train", *flags, "--run_dir", "run"]) == 0
model, ids = trapezia.load("run", device="cpu"), torch.tensor([[0, 1, 1, 0]])
exported = AutoModelForCausalLM.from_pretrained(export("run", "hf", "transformers"))
torch.testing.assert_close(exported(ids).logits, model(ids).logits)
found = {
    "plan": json.loads(plan.getvalue()),
    "layers": model.config.n_layers,
    "parameters": sum(weight.numel() for weight in model.parameters()),
    "decayed": sorted({name.split("mixer.")[1] for name in list_decayed_weights(model) if "mixer." in name}),
    "ignored": sorted(model.config.ignored(media=False)),
}
Path("found.json").write_text(json.dumps(found))
"""


@pytest.mark.slow
def test_a_new_mixer_is_planned_trained_loaded_and_exported(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "trapezia")
    (copy / "models" / "gated.py").write_text(FILE)
    table = copy / "models" / "mixer.py"
    table.write_text(table.read_text().replace("\nMIXERS = {\n", "\nMIXERS = {\n" + LINE))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", USE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    found = json.loads((tmp_path / "found.json").read_text())
    plan = found["plan"]
    assert plan["parameters"] == found["parameters"]
    assert plan["flops"] / plan["tokens"] == pytest.approx(3 * 10**9 * found["layers"], rel=1e-3)
    in_a_pass = plan["tokens_per_step"] // plan["passes"]
    assert plan["memory_parts"]["activations"] == pytest.approx(10**7 * in_a_pass * found["layers"], rel=1e-3)
    assert found["decayed"] == ["down.weight", "gain", "up.weight"]
    assert {"d_state", "head_dim", "mimo_rank"} <= set(found["ignored"]) and "expand" not in found["ignored"]


def test_only_attention_costs_more_in_a_longer_context():
    for name, spec in MIXERS.items():
        short, long = (training_flops_per_token(tiny_config(mixer=name), context) for context in (8, 64))
        assert (long > short) == spec.attends, name


def test_only_the_official_format_compares_a_mixers_name():
    found = set()
    for folder, _, files in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in files if name.endswith(".py")):
            comparisons = (
                node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare)
            )
            parts = (part for comparison in comparisons for part in ast.walk(comparison))
            if any(isinstance(part, ast.Constant) and part.value in MIXERS for part in parts):
                found.add(path.relative_to(PACKAGE).as_posix())
    assert found == {"models/official.py"}
