import math

import pytest
import torch
from torch.nn.functional import softplus

from support.tiny_models import random_tokens, tiny_config
from trapezia.errors import UserError
from trapezia.models.costs import parameter_count
from trapezia.models.initialise import build_model, list_decayed_weights
from trapezia.models.language_model import LanguageModel
from trapezia.models.mixer_base import scan_flops_per_token
from trapezia.train.config import load_config


def counted(config):
    with torch.device("meta"):
        return sum(weight.numel() for weight in LanguageModel(config).parameters())


@pytest.mark.parametrize(
    ("preset", "fraction", "published"),
    [
        ("187m", 0.5, 187_291_968),
        ("187m", 0, 186_997_056),
        ("444m", 0.5, 444_195_328),
        ("444m", 0, 443_408_896),
        ("187m-siso", 0.5, 186_849_600),
        ("443m-siso", 0.5, 443_015_680),
        ("1.5b-siso", 0.5, 1_494_723_584),
        ("1.5b-mimo", 0.5, 1_497_082_880),
    ],
)
def test_presets_have_the_published_parameter_counts(preset, fraction, published):
    config = load_config(preset, {"model.rope_fraction": fraction}).model
    assert counted(config) == parameter_count(config) == published


@pytest.mark.parametrize(
    "settings",
    [
        {"mixer": "mamba2", "n_groups": 2},
        {"out_norm": True, "d_mlp": 0, "tie_embeddings": False, "vocab_size": 99},
    ],
)
def test_the_count_from_a_config_is_the_models(settings):
    assert parameter_count(tiny_config(**settings)) == counted(tiny_config(**settings))


def test_the_187m_scan_is_33_8_gflop():
    assert 3 * 2048 * scan_flops_per_token(load_config("187m").model) == pytest.approx(33.8e9, rel=1e-3)


@pytest.mark.parametrize("rank", [1, 4])
def test_arms_share_every_common_weight(rank):
    rotary = build_model(tiny_config(mimo_rank=rank), seed=3).state_dict()
    plain = build_model(tiny_config(mimo_rank=rank, rope_fraction=0), seed=3).state_dict()
    assert rotary.keys() == plain.keys()
    for name, weight in plain.items():
        assert torch.equal(rotary[name][: len(weight)], weight), name
        assert len(rotary[name]) - len(weight) == (8 if name.endswith("in_proj.weight") else 0)


@torch.no_grad()
def test_the_rotary_arm_with_no_angles_is_the_other_arm():
    rotary, plain = (build_model(tiny_config(rope_fraction=fraction), 0) for fraction in (0.5, 0))
    for block in rotary.backbone.layers:
        block.mixer.in_proj.weight[-8:] = 0
    torch.testing.assert_close(rotary(random_tokens(1, 30)).logits, plain(random_tokens(1, 30)).logits)


def test_seeds_and_layers_differ_and_the_global_stream_is_untouched():
    before = torch.get_rng_state()
    first, second = (build_model(tiny_config(), seed).backbone.layers for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(first[0].mixer.in_proj.weight, second[0].mixer.in_proj.weight)
    assert not torch.equal(first[0].mixer.in_proj.weight, first[1].mixer.in_proj.weight)


@torch.no_grad()
def test_initial_scales_follow_the_recipe():
    model = build_model(tiny_config(d_model=128, n_layers=4, vocab_size=512, head_dim=4), seed=0)
    block = model.backbone.layers[2]
    assert model.lm_head.weight is model.backbone.embedding.weight
    assert model.lm_head.weight.std() == pytest.approx(0.02, rel=0.02)
    for linear, shrink in [
        (block.mixer.in_proj, 1),
        (block.mlp.fc1, 1),
        (block.mixer.out_proj, 2),
        (block.mlp.fc2, 2),
    ]:
        assert linear.weight.abs().max() == pytest.approx(
            1 / math.sqrt(linear.in_features) / shrink, rel=0.01
        )
    steps = softplus(block.mixer.dt_bias)
    assert 0.001 <= steps.min() < 0.002 and 0.05 < steps.max() <= 0.1
    assert (block.mixer.B_bias == 1).all() and (block.mixer.mimo_x == 0.5).all()


def test_decay_is_on_projections_and_mimo_weights_only():
    names = list_decayed_weights(build_model(tiny_config(n_layers=1), 0))
    decayed = {name.removesuffix(".weight").rpartition(".")[2] for name in names}
    assert decayed == {"in_proj", "out_proj", "fc1", "fc2", "mimo_x", "mimo_z", "mimo_o"}


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_fraction": 1.5},
        {"rope_fraction": 0.01},
        {"d_model": 32.0},
        {"tie_embeddings": "false"},
        {"dynamics": "critical", "rope_fraction": 0},
        {"d_state": 33},
        {"head_dim": 48},
        {"n_groups": 3},
        {"n_layers": 0},
        {"mixer": "x"},
    ],
)
def test_an_impossible_model_is_refused_by_key(settings):
    with pytest.raises(UserError, match=f"model.{next(iter(settings))} is"):
        tiny_config(**settings)
