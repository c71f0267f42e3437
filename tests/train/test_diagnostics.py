"""The figures by layer against a plain loop, that they change nothing, and loss spikes."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import cross_entropy

import trapezia
from support.own_mixers import working_among_mixers
from support.scripted_ranks import poisoned
from support.stand_in import study_folder
from support.training import final_weights, train_words
from trapezia.models.language_model import LanguageModel
from trapezia.runs import QUANTILES, RunFolder, Spike, find_spikes
from trapezia.study.status import make_status_table, read_statuses
from trapezia.study.steps import Step, Train
from trapezia.train.config import load_run_config
from trapezia.train.feed import open_sampler

SHORT = {"steps": 3, "batch.micro": 4, "validation.tokens": 0, "loggers": "[]"}
EVERY_STEP, NEVER = {"diagnostics.every": 1}, {"diagnostics.every": 0}


def norm(tensors):
    return math.sqrt(sum(tensor.detach().double().square().sum() for tensor in tensors))


def quantiles(values):
    return np.quantile(values.detach().numpy(), QUANTILES, method="nearest").tolist()


def test_the_figures_are_those_of_a_plain_pass(cli, data, tmp_path):
    settings = SHORT | EVERY_STEP | {"checkpoint.every": 1, "optimizer.clip": 0.01}
    assert cli(*train_words(data, tmp_path, settings)).status == 0
    run, scans = RunFolder(tmp_path), []
    before, after = (trapezia.load(run.checkpoint(step), backend="chunked", device="cpu") for step in (1, 2))
    batch = open_sampler(load_run_config(tmp_path)).batch(range(8, 16))
    inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
    cross_entropy(before.requires_grad_()(inputs).logits.mT, targets).backward()

    def norms(prefixes):
        pairs = zip(before.named_parameters(), after.parameters(), strict=True)
        old, new = zip(*((a, b) for (name, a), b in pairs if name.startswith(prefixes)), strict=True)
        return {
            "grad_norm": norm(weight.grad for weight in old),
            "update_norm": norm(b - a for a, b in zip(old, new, strict=True)),
            "weight_norm": norm(new),
        }

    def watch(scan, given, state, site):
        scans.append(given)
        return scan(given, state)

    record, hidden = run.read_diagnostics()[1], before.embed(inputs[:4])
    assert record["step"] == 2 and len(record["layers"]) == 2
    assert record["other"] == pytest.approx(norms(("backbone.embedding", "backbone.norm_f")), rel=1e-4)
    for layer, found in enumerate(record["layers"]):
        hidden = before.run_layers(hidden, range(layer, layer + 1), intervention=watch)
        scan = scans[-1]
        expected = norms(f"backbone.layers.{layer}.") | {
            "activation_rms": norm([hidden]) / math.sqrt(hidden.numel()),
            "dt": quantiles(scan.dt),
            "half_life": quantiles(math.log(0.5) / scan.log_decay.mean((0, 1))),
            "phase_step": quantiles((scan.frequency * scan.dt[..., None]).abs()),
        }
        assert found == {name: pytest.approx(value, rel=1e-4) for name, value in expected.items()}


@pytest.mark.parametrize(
    ("settings", "figures"),
    [
        ({"precision": "bf16", "model.attention_every": 2}, [7, 4]),
        ({"deepspeed.zero_stage": 1, "model.rope_fraction": 0}, [6, 6]),
        ({"deepspeed.zero_stage": 2, "activation_checkpointing": True}, [7, 7]),
        ({"deepspeed.zero_stage": 3, "data.carry_state": True}, [7, 7]),
        ({"model.mixer": "lab.awkward:Summing", "model.mixer_options": "{dropout: 0.5}"}, [4, 4]),
    ],
)
def test_they_change_no_bit(cli, data, tmp_path, settings, figures):
    with working_among_mixers(tmp_path):
        for name, every in {"on": EVERY_STEP, "off": NEVER}.items():
            assert cli(*train_words(data, tmp_path / name, SHORT | settings | every)).status == 0
    assert final_weights(tmp_path / "on") == final_weights(tmp_path / "off")
    assert [len(layer) for layer in RunFolder(tmp_path / "on").read_diagnostics()[-1]["layers"]] == figures
    assert not RunFolder(tmp_path / "off").diagnostics.exists()


@pytest.mark.slow
@pytest.mark.parametrize(("carries", "graphs"), [(False, 1), (True, 2)])
def test_a_compiled_run_gains_no_graph_and_no_break(cli, data, tmp_path, monkeypatch, carries, graphs):
    counter, compile_blocks = CompileCounter(), LanguageModel.compile_blocks
    counted = partial(compile_blocks, backend=counter, fullgraph=True)  # a graph break raises
    monkeypatch.setattr(LanguageModel, "compile_blocks", lambda model, **options: counted(model, **options))
    torch._dynamo.reset()
    settings = SHORT | {"compile": True, "data.carry_state": carries}
    assert cli(*train_words(data, tmp_path / "off", settings | NEVER)).status == 0
    assert counter.frame_count == graphs
    assert cli(*train_words(data, tmp_path / "on", settings | EVERY_STEP | {"stop_at": 2})).status == 75
    assert cli("train", "--run_dir", tmp_path / "on").status == 0
    assert counter.frame_count == graphs
    assert final_weights(tmp_path / "on") == final_weights(tmp_path / "off")


@pytest.mark.parametrize("stage", [0, 2])
def test_a_non_finite_step_has_no_gradient_norm_and_no_update(cli, data, tmp_path, stage):
    with poisoned([1]):
        assert cli(*train_words(data, tmp_path, SHORT | {"deepspeed.zero_stage": stage})).status == 0
    [record] = RunFolder(tmp_path).read_diagnostics()
    assert {(layer["grad_norm"], layer["update_norm"]) for layer in record["layers"]} == {(None, 0)}


def as_records(losses):
    return [{"step": step, "loss": loss, "seconds": 1} for step, loss in enumerate(losses, start=1)]


@pytest.mark.parametrize("noise", [0.01, 0.3])
def test_planted_spikes_are_found_and_noise_is_none(noise):
    losses = (3 + 8 / np.sqrt(np.arange(1, 3001)) + np.random.default_rng(0).normal(0, noise, 3000)).tolist()
    assert find_spikes(as_records(losses)) == []
    losses[999:1004], losses[1999] = [7, 9, None, 8, 7], 8
    usual = pytest.approx(3.2, abs=0.2)
    assert find_spikes(as_records(losses)) == [Spike(1001, 9, usual), Spike(2000, 8, usual)]


def test_status_points_to_the_worst_spike(tmp_path):
    folder, run = study_folder(tmp_path / "study"), RunFolder(tmp_path)
    step = Step(
        "train-a", ["train"], str(run.finished), steps=999, action=Train("tiny", {"run_dir": tmp_path})
    )

    def note(losses):
        run.metrics.write_text("".join(json.dumps(record) + "\n" for record in as_records(losses)))
        return make_status_table(read_statuses([step], folder), folder).note

    assert note([3] * 100) == ""
    found = note([3] * 40 + [6] + [3] * 40 + [5] + [3] * 800)
    assert found == "train-a: loss spike at step 41, from 3.00 to 6.00, the worst of 2."
