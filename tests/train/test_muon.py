"""Muon for the blocks' matrices. test_ranks.py runs it on two ranks."""

import pytest
import torch

from support.plain_muon import MUON, ROWS, check_against_torch
from support.scripted_ranks import poisoned
from support.training import final_weights, train_words
from trapezia.models.initialise import build_model
from trapezia.runs import RunFolder
from trapezia.train.config import load_config
from trapezia.train.optim import build_optimizer


def test_one_rank_follows_torch_and_resumes_exactly(cli, data, tmp_path):
    assert cli(*train_words(data, tmp_path / "whole", MUON)).status == 0
    check_against_torch(tmp_path / "whole", data)
    assert cli(*train_words(data, tmp_path / "parts", MUON | {"stop_at": 2})).status == 75
    assert cli("train", "--run_dir", tmp_path / "parts").status == 0
    assert final_weights(tmp_path / "parts") == final_weights(tmp_path / "whole")


def test_a_non_finite_step_changes_neither_the_weights_nor_the_state(cli, data, tmp_path):
    with poisoned([2]):
        assert cli(*train_words(data, tmp_path, MUON | {"checkpoint.every": 1, "stop_at": 3})).status == 75
    first, second, third = (
        (RunFolder(tmp_path).checkpoint(step) / "model.safetensors").read_bytes() for step in (1, 2, 3)
    )
    assert first == second != third  # A NaN in the state would have kept the third from being saved.


def build(**model):
    settings = {f"model.{key}": value for key, value in {"vocab_size": 384, **model}.items()}
    config = load_config("tiny", {"optimizer.name": "muon", **settings})
    built = build_model(config.model, 42)
    return built, build_optimizer(built, config.optimizer)


def test_equal_gradients_move_the_shared_weights_of_both_arms_alike():
    (rotary, first), (plain, second) = build(rope_fraction=0.5), build(rope_fraction=0)
    for ours, theirs in zip(rotary.parameters(), plain.parameters(), strict=True):
        ours.grad = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
        theirs.grad = ours.grad[: len(theirs)].clone()
    first.step()
    second.step()
    assert sum(map(torch.numel, rotary.parameters())) > sum(map(torch.numel, plain.parameters()))
    for ours, theirs in zip(rotary.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours[: len(theirs)], theirs)


@pytest.mark.parametrize(
    ("mixer", "rows"),
    [("mamba3", ROWS["in_proj"]), ("mamba2", [128, 128, 32, 32, 4]), ("attention", [64, 64, 64])],
)
def test_each_projection_moves_at_the_common_rate_whatever_its_gradient(mixer, rows):
    model, optimizer = build(mixer=mixer)
    weight = model.backbone.layers[0].mixer.in_proj.weight
    weight.detach().zero_()
    draw = torch.Generator().manual_seed(0)
    weight.grad = torch.cat([torch.randn(count, 64, generator=draw) * 10**n for n, count in enumerate(rows)])
    optimizer.step()
    for part in weight.detach().split(rows):
        assert 0.13 < part.square().mean().sqrt() / optimizer.defaults["lr"] < 0.23


def test_a_plan_counts_the_state_that_it_holds(cli):
    _, optimizer = build()
    held = sum(each.nbytes for state in optimizer.state.values() for each in state.values() if each.ndim)
    plan = cli("plan", "--config=tiny", "--model.vocab_size=384", "--optimizer.name=muon", "--json").json
    assert plan["memory_parts"]["optimizer"] == held
    assert plan["checkpoint_bytes"] == held + 8 * plan["parameters"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--deepspeed.zero_stage=1", "needs whole weights"),
        ("--optimizer.options={momentum: 1.5}", "optimizer.options.momentum is 1.5, and must be"),
        ("--optimizer.options={nesterof: false}", "Did you mean optimizer.options.nesterov?"),
    ],
)
def test_mistakes_are_refused_before_a_run(cli, flag, message):
    assert message in cli("plan", "--config=187m", "--optimizer.name=muon", flag).error
