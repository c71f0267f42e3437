"""Gated DeltaNet, sliding attention and patterns of mixers, as whole models."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import trapezia
from support.tiny_checkpoints import tiny_checkpoint
from support.tiny_data import tiny_dataset
from support.tiny_models import random_tokens, tiny_config, tiny_model
from support.training import column, final_weights, train_words
from trapezia.errors import UserError
from trapezia.eval.interventions import parse_intervention
from trapezia.export import export
from trapezia.kernels.conformance import relative_error
from trapezia.models.backend import choose_backend
from trapezia.models.costs import parameter_count, state_size
from trapezia.models.generation import generate
from trapezia.models.initialise import build_model
from trapezia.train.config import load_config

EVERY = ["gated_deltanet", "mamba2", "sliding_attention", "mamba3", "attention"]
MIXED = {"layer_pattern": EVERY, "n_layers": 5, "window": 6}
each_model = pytest.mark.parametrize(
    "settings",
    [{"mixer": "gated_deltanet"}, {"mixer": "sliding_attention", "window": 6}, MIXED],
    ids=["deltanet", "sliding", "mixed"],
)


@each_model
@torch.no_grad()
def test_pieces_equal_one_pass_and_a_reset_equals_a_new_start(settings):
    model, ids = tiny_model(**settings).double(), random_tokens(2, 90)
    resets = torch.zeros(2, 90, dtype=torch.bool)
    resets[0, [3, 72]] = True
    whole, state, parts = model(ids, resets=resets).logits, None, []
    for piece, cleared in zip(*(each.split([2, 1, 1, 70, 16], 1) for each in (ids, resets)), strict=True):
        logits, state, _ = model(piece, state, resets=cleared if cleared.any() else None)
        parts.append(logits)
    assert relative_error(torch.cat(parts, 1), whole) < 1e-10
    assert relative_error(whole[:1, 72:], model(ids[:1, 72:]).logits) < 1e-10


@each_model
@torch.no_grad()
def test_prompts_of_any_lengths_decode_together_as_whole_passes_would(settings):
    model = tiny_model(**settings).double()
    prompts = [random_tokens(1, length, seed=length)[0].tolist() for length in (1, 4, 11)]
    for prompt, new in zip(prompts, generate(model, prompts, max_new_tokens=8), strict=True):
        assert model(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == new


@pytest.mark.parametrize("mixer", EVERY)
@pytest.mark.parametrize("length", [3, 20])
def test_a_mixer_states_its_parameters_and_the_state_that_it_needs(mixer, length):
    model = tiny_model(mixer=mixer, window=6)
    assert parameter_count(model.config) == sum(weight.numel() for weight in model.parameters())
    layers = model(random_tokens(1, length)).state.layers
    if mixer == "mamba2":  # It never reads the scan's last key and value.
        layers = [(each.history, each.scan.ssm) for each in layers]
    held = [leaf for leaf in tree_leaves(layers) if leaf is not None and leaf.is_floating_point()]
    assert state_size(model.config, length) == sum(leaf.numel() for leaf in held)


def test_a_layer_starts_as_in_a_model_of_its_mixer_alone():
    mixed = build_model(tiny_config(**MIXED), 1)
    for layer, mixer in enumerate(EVERY):
        alone = build_model(tiny_config(mixer=mixer, n_layers=5), 1)
        weights = (model.backbone.layers[layer].state_dict() for model in (mixed, alone))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_pattern_repeats_and_can_spell_out_attention_every():
    pattern = tiny_model(n_layers=4, layer_pattern=["mamba3", "attention"])
    every, ids = tiny_model(n_layers=4, attention_every=2), random_tokens(1, 9)
    assert torch.equal(pattern(ids).logits, every(ids).logits)


def test_a_pattern_passes_the_backends_trial():
    assert choose_backend(tiny_config(**MIXED), "auto", "cpu", torch.float32, training=False) == "cpu"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer_pattern": ["mamba3", "deltanet"]}, "may name only"),
        ({"layer_pattern": ["mamba3", "theirs:Mixer"]}, "that model.mixer names too"),
        ({"layer_pattern": ["mamba3"], "mixer": "mine:Mixer"}, "leaves out model.mixer"),
        ({"layer_pattern": ["mamba3"] * 3}, "must divide the 2 layers"),
        ({"layer_pattern": ["mamba3"], "attention_every": 2}, "Keep one"),
        ({"layer_pattern": ["mamba3", "mamba2"], "dynamics": "critical"}, "critical dynamics"),
        ({"layer_pattern": [1]}, "names of mixers"),
        ({"mixer": "gated_deltanet", "head_dim": 24}, "must divide expand"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        tiny_config(**settings)


def test_a_study_learns_which_keys_a_pattern_ignores():
    ignored = tiny_config(layer_pattern=["gated_deltanet", "attention"]).ignored(media=False)
    assert {"mixer", "window", "mimo_rank", "n_groups"} <= ignored.keys()
    assert not {"conv_width", "d_state", "kv_heads", "rope_fraction"} & ignored.keys()


def test_an_intervention_needs_one_kind_of_scan():
    config = tiny_config(layer_pattern=["gated_deltanet", "mamba3"])
    model, ids = tiny_model(layer_pattern=config.layer_pattern), random_tokens(1, 9)
    changed = model(ids, intervention=parse_intervention("reversal", config))
    assert not torch.allclose(changed.logits, model(ids).logits)
    with pytest.raises(UserError, match="mamba2 and mamba3"):
        parse_intervention("reversal", tiny_config(**MIXED))


@pytest.mark.parametrize("name", ["gated-deltanet", "mamba2", "sliding-attention", "hybrid"])
def test_a_preset_has_the_parameters_of_187m(name):
    ours, theirs = (parameter_count(load_config(each).model) for each in (f"187m-{name}", "187m"))
    print(name, ours)
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.slow
def test_the_transformers_export_generates_alike_from_padded_rows(tmp_path):
    from transformers import AutoModelForCausalLM

    from trapezia.models import huggingface  # noqa: F401

    folder = tiny_checkpoint(tmp_path / "model", **MIXED).folder
    exported = AutoModelForCausalLM.from_pretrained(export(folder, tmp_path / "hf", "transformers"))
    ids, mask = random_tokens(2, 10) + 3, torch.arange(10) >= torch.tensor([[0], [7]])
    found = exported.generate(ids, attention_mask=mask, max_new_tokens=8, do_sample=False, eos_token_id=None)
    prompts = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
    assert found[:, 10:].tolist() == generate(trapezia.load(folder, device="cpu"), prompts, max_new_tokens=8)
    with pytest.raises(UserError, match="layer_pattern"):
        export(folder, tmp_path / "official", "official")


@pytest.mark.slow
def test_a_pattern_trains_with_a_carried_state_and_resumes_exactly(cli, tmp_path):
    data, whole, resumed = tiny_dataset(tmp_path / "sets"), tmp_path / "whole", tmp_path / "resumed"
    settings = {
        "model.window": 6,
        "model.n_layers": 3,
        "data.carry_state": True,
        "data.reset_documents": True,
    }
    pattern = "--model.layer_pattern", "gated_deltanet", "sliding_attention", "mamba3"
    assert cli(*train_words(data, whole, settings), *pattern).status == 0
    assert cli(*train_words(data, resumed, settings | {"stop_at": 3}), *pattern).status == 75
    assert cli("train", "--run_dir", resumed).status == 0
    assert final_weights(whole) == final_weights(resumed)
    assert column(whole, "loss")[-1] < column(whole, "loss")[0]
