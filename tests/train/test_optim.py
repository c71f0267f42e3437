"""An optimiser that is added with one function and one line trains, saves and resumes."""

import pytest
import torch
from safetensors.torch import load
from torch.nn.functional import cross_entropy

from support.scripted_ranks import poisoned
from support.training import column, final_weights, train_words
from trapezia.data.dataset import open_dataset
from trapezia.data.sampler import Sampler
from trapezia.models.initialise import build_model
from trapezia.runs import RunFolder
from trapezia.train.config import load_config, to_yaml
from trapezia.train.optim import OPTIMIZERS, OptimizerSpec, build_optimizer


class Momentum(torch.optim.Optimizer):
    """Keeps state of every kind: an array and a number for each weight, and a count for each group."""

    def __init__(self, groups, lr, beta):
        super().__init__(groups, {"lr": lr, "beta": beta, "updates": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            group["updates"] += bool(weights)
            for weight in weights:
                state = self.state[weight]
                velocity = state.setdefault("velocity", torch.zeros_like(weight))
                velocity.lerp_(weight.grad, 1 - group["beta"])
                state["bias"] = state.get("bias", 1.0) * group["beta"]
                weight.add_(
                    velocity, alpha=-100 * group["lr"] / (1 - state["bias"]) / group["updates"] ** 0.5
                )


def build_momentum(groups, config, beta=0.9):
    return Momentum(groups, config.lr, beta)


def build_adafactor(groups, config):
    """Its state for a matrix is one row and one column."""
    return torch.optim.Adafactor(groups, lr=config.lr)


@pytest.fixture(autouse=True)
def added_optimizers(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "momentum", OptimizerSpec(build_momentum, state_size=1, elementwise=True))
    monkeypatch.setitem(OPTIMIZERS, "adafactor", OptimizerSpec(build_adafactor, state_size=0))


MOMENTUM = {"optimizer.name": "momentum", "optimizer.options": "{beta: 0.8}", "steps": 4}


def test_an_added_optimiser_follows_plain_torch(cli, data, tmp_path):
    assert cli(*train_words(data, tmp_path, MOMENTUM | {"batch.micro": 4})).status == 0
    config = load_config(RunFolder(tmp_path).config)
    model, sampler = build_model(config.model, 42), Sampler([open_dataset(data)], context=32, seed=42)
    optimizer = build_optimizer(model, config.optimizer)
    assert optimizer.defaults["beta"] == 0.8
    for step, lr in enumerate(column(tmp_path, "lr")):
        batch = sampler.batch(range(8 * step, 8 * step + 8))
        logits = model(torch.from_numpy(batch.inputs)).logits
        cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    assert max(column(tmp_path, "grad_norm")) > 1, "clipping was never tried"
    for name, weight in load(final_weights(tmp_path)).items():
        assert torch.allclose(weight, model.get_parameter(name), atol=1e-5), name


@pytest.mark.parametrize(
    "settings",
    [*(MOMENTUM | {"deepspeed.zero_stage": stage} for stage in (0, 1, 3)), {"optimizer.name": "Adafactor"}],
    ids=["stage 0", "stage 1", "stage 3", "not elementwise"],
)
def test_an_added_optimiser_resumes_exactly(cli, data, tmp_path, settings):
    assert cli(*train_words(data, tmp_path / "whole", settings)).status == 0
    assert cli(*train_words(data, tmp_path / "parts", settings | {"stop_at": 2})).status == 75
    assert cli("train", "--run_dir", tmp_path / "parts").status == 0
    assert final_weights(tmp_path / "parts") == final_weights(tmp_path / "whole")


def test_its_state_moves_between_zero_stages(cli, data, tmp_path):
    assert cli(*train_words(data, tmp_path / "whole", MOMENTUM)).status == 0
    for stop_at, stage in [(1, 0), (2, 1), (None, 0)]:
        cli(
            *train_words(
                data, tmp_path / "moved", MOMENTUM | {"stop_at": stop_at, "deepspeed.zero_stage": stage}
            )
        )
    assert column(tmp_path / "moved", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), abs=1e-5)


def test_it_never_sees_a_non_finite_step(cli, data, tmp_path):
    with poisoned([2]):
        assert (
            cli(*train_words(data, tmp_path, MOMENTUM | {"checkpoint.every": 1, "stop_at": 3})).status == 75
        )
    first, second, third = (
        (RunFolder(tmp_path).checkpoint(step) / "model.safetensors").read_bytes() for step in (1, 2, 3)
    )
    assert first == second != third


def test_a_plan_counts_its_state(cli):
    adamw, momentum = (
        cli("plan", "--config=187m", f"--optimizer.name={name}", "--json").json
        for name in ("adamw", "momentum")
    )
    assert momentum["memory_parts"]["optimizer"] == adamw["memory_parts"]["optimizer"] / 2
    assert momentum["checkpoint_bytes"] == adamw["checkpoint_bytes"] * 3 / 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.name": "adam"}, "optimizer.name is adam, and must be one of: adamw"),
        ({"optimizer.options": "{beta: 0.8}"}, "optimizer.options does not suit adamw"),
        ({"optimizer.name": "adafactor", "deepspeed.zero_stage": 1}, "needs whole weights"),
    ],
)
def test_mistakes_are_named(cli, data, tmp_path, settings, message):
    assert message in cli(*train_words(data, tmp_path, settings)).error


def test_a_run_does_not_change_its_optimiser(cli, data, finished):
    error = cli(*train_words(data, finished, {"optimizer.name": "momentum"})).error
    assert "optimizer.name is adamw there and momentum here" in error


def test_the_default_optimiser_leaves_the_stored_config_as_it_was():
    assert "adamw" not in to_yaml(load_config("tiny"))
