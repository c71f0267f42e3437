import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from support.training import column, train_words
from trapezia.models.costs import parameter_count
from trapezia.models.initialise import build_model
from trapezia.runs import RunFolder
from trapezia.train.config import load_config
from trapezia.train.memory import WIDTHS, block_bytes


def test_the_papers_run(cli):
    plan = cli("plan", "--config=187m", "--gpus=16", "--tokens_per_second=2e6", "--json").json
    assert (plan["parameters"], plan["steps"], plan["passes"]) == (187_291_968, 190_735, 2)
    assert plan["data_bytes"] == pytest.approx(400e9, rel=0.01)
    assert plan["gpu_hours"] == pytest.approx(16 * 100e9 / 2e6 / 3600, rel=1e-4)
    assert plan["checkpoints"] == 9 + 3 + 1  # milestones, the latest, and one being written


def test_a_plan_needs_no_docstrings():
    command = [sys.executable, "-OO", "-m", "trapezia", "plan", "--config", "187m"]
    assert "187,291,968" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_plan_states_its_assumptions_and_what_will_not_fit(cli):
    shown = cli("plan", "--config=1.5b-mimo", "--gpu=rtx_4090", "--mfu=0.25").out
    assert "assumes 25% of the RTX 4090's published 165 TFLOP/s" in shown
    assert "will not fit" in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=tiny", "The vocabulary is unknown"),
        ("--config=187m --gpus=24", "24 ranks cannot share"),
        ("--config=187m --gpus=0", "--gpus must be at least 1"),
        ("--config=187m --mfu=40", "--mfu above 0 and at most 1"),
        ("--config=187m --gpu=abacus", "Give its --peak_tflops"),
    ],
)
def test_mistakes_are_named(cli, flags, message):
    assert message in cli("plan", *flags.split()).error


def test_the_size_of_a_checkpoint(cli, data, finished):
    plan = cli("plan", *train_words(data, finished)[1:], "--json").json
    size = sum(path.stat().st_size for path in RunFolder(finished).checkpoint(8).rglob("*") if path.is_file())
    assert plan["checkpoint_bytes"] == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "model",
    [
        {},
        {"mimo_rank": 1, "d_mlp": 0},
        {"out_norm": True},
        {"mixer": "mamba2"},
        {"mixer": "attention", "kv_heads": 1},
    ],
    ids=str,
)
def test_a_blocks_activations_are_what_autograd_keeps(model, precision):
    def kept(layers):
        overrides = {"model": {"vocab_size": 64, "n_layers": layers, **model}, "precision": precision}
        config, sizes = load_config("tiny", {**overrides, "data.context": 512}), {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        tokens = torch.zeros(2, 512, dtype=torch.long)
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16")
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), autocast:
            build_model(config.model, 0, "cpu")(tokens, targets=tokens)
        # Less the weights, or their rounded copies.
        return sum(sizes.values()) - WIDTHS[precision] * parameter_count(config.model), config

    (one, config), (two, _) = kept(1), kept(2)
    assert block_bytes(config, 2, "cpu") == pytest.approx(two - one, rel=0.1)


def test_attentions_masks_are_counted():
    config = load_config("tiny", {"model.mixer": "attention", "model.vocab_size": 64, "precision": "fp32"})
    config = replace(config, data=replace(config.data, context=1536, reset_documents=True))
    block, sizes = build_model(config.model, 0).backbone.layers[0], {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(torch.zeros(1, 1536, 64, requires_grad=True), None, torch.zeros(1, 1536, dtype=bool), None)
    assert block_bytes(config, 1, "cpu") == pytest.approx(sum(sizes.values()), rel=0.1)


@pytest.mark.slow
def test_memory_is_within_a_fifth_of_a_measured_run(cli, data, tmp_path):
    # Large enough that tensors, and not the libraries, are most of the process.
    shape = {
        "model.n_layers": 4,
        "model.vocab_size": 32_000,
        "data.context": 1024,
        "batch.size": 2,
        "batch.micro": 1,
    }
    words = train_words(data, tmp_path, {"config": "187m", "steps": 2, "validation.tokens": 0, **shape})
    subprocess.run([sys.executable, "-m", "trapezia", *words], check=True)
    plan = cli("plan", *words[1:], "--json").json
    assert plan["memory_parts"]["runtime"] < 0.35 * plan["memory_bytes"]
    assert plan["memory_bytes"] == pytest.approx(column(tmp_path, "memory_bytes")[-1], rel=0.2)


@pytest.mark.parametrize(
    ("flags", "stage"),
    [("--config=444m --gpus=32", 0), ("--config=1.5b-mimo --gpus=32 --gpu=rtx_4090", 1)],
)
def test_the_optimiser_is_sharded_only_where_it_does_not_fit(cli, flags, stage):
    assert f"ZeRO {stage} " in " ".join(cli("plan", *flags.split(), "--json").json["assumptions"])


def test_recomputation_is_counted(cli):
    plain, again = (
        cli("plan", "--config=187m", f"--activation_checkpointing={on}", "--json").json
        for on in (False, True)
    )
    head = 6 * 128_256 * 768 * plain["tokens"]
    assert again["flops"] - head == pytest.approx((plain["flops"] - head) * 4 / 3)
    assert again["hours"] / plain["hours"] == pytest.approx(again["flops"] / plain["flops"])
