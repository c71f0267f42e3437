"""The shortcut and its trainer, each against the real model and the ordinary loop."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy

import trapezia
from support.training import column
from trapezia.data.state_tracking import TaskBatches
from trapezia.errors import UserError
from trapezia.kernels.conformance import relative_error
from trapezia.kernels.cpu import library
from trapezia.models.initialise import build_model, start_with_long_memory
from trapezia.runs import RunFolder
from trapezia.stopping import Stopped
from trapezia.train.checkpoints import Checkpoints
from trapezia.train.config import load_config
from trapezia.train.launch import train
from trapezia.train.stack.limits import explain_unstackable
from trapezia.train.stack.trainer import split_batches, train_stack

MODELS = {
    "mamba2": {"model.mixer": "mamba2"},
    "no_rotation": {"model.rope_fraction": 0},
    **{
        name: {"model.dynamics": name}
        for name in ("static", "overdamped", "critical", "underdamped", "rotary")
    },
}
ODD = {"model": {"d_model": 24, "head_dim": 16, "d_state": 12, "tie_embeddings": True}}
DEEP = {"task.name": "arithmetic", "model.vocab_size": 7, "model.n_layers": 3, "model.overdamping": 0.95}
CASES = {
    **MODELS,
    "every-prefix": MODELS["underdamped"] | {"task.supervision": "every"},
    "odd-sizes": ODD | {"model.rope_fraction": 1, "model.decay_activation": "softplus"},
    "odd-mamba2": ODD | MODELS["mamba2"] | {"model.conv_width": 6, "task.supervision": "every"},
    **{f"deep-{name}": DEEP | settings for name, settings in MODELS.items() if name != "mamba2"},
    "deep-one-layer": DEEP | MODELS["underdamped"] | {"model.n_layers": 1, "model.rope_fraction": 1},
    "deep-odd-sizes": {
        "model": {"n_layers": 2, "d_model": 48, "head_dim": 32, "d_state": 96, "tie_embeddings": True},
        "model.rope_fraction": 1 / 3,
    },
}
SHORT = {
    "steps": 6,
    "batch.size": 8,
    "optimizer": {"cooldown_steps": 2, "clip": 15, "eps": 1e-5},
    "task": {
        "first_length": 8,
        "last_length": 30,
        "ramp_steps": 4,
        "test_length": 14,
        "validation_samples": 40,
    },
    "validation.every": 1,
    "checkpoint.keep": 1,
    "model.dynamics": "underdamped",
    "peak_tflops": 1,
    "device": "cpu",
}


@pytest.mark.parametrize(
    ("name", "is_portable"),
    [
        *itertools.product(CASES, [False]),
        *itertools.product(["underdamped", "mamba2", "deep-rotary"], [True]),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_the_real_model(monkeypatch, name, is_portable):
    if is_portable:
        monkeypatch.setattr(library, "instruction_set", lambda: "portable")
    config = load_config("mod3", {"model.vocab_size": 3, "task.ramp_steps": 1, **CASES[name]})
    models = [build_model(config.model, seed, "cpu") for seed in (1, 2)]
    start_with_long_memory(models[1], step=0.1, decay=0.1)
    generator = torch.Generator().manual_seed(0)
    for weight in itertools.chain(*(model.parameters() for model in models)):
        if weight.ndim != 2:  # Gains and biases start as constants, which would hide a confusion of them.
            weight.data *= 1 + torch.randn(weight.shape, generator=generator) / 4
    batches = [TaskBatches(config.task, 6, seed).draw_step(step) for seed, step in ((1, 0), (2, 1))]
    assert batches[1].sizes.max() > 90

    named = [dict(model.named_parameters()) for model in models]
    weights = {key: torch.stack([own[key].detach() for own in named]).requires_grad_() for key in named[0]}
    losses = []
    for part in split_batches(config, batches, every_prefix=config.task.supervision == "every"):
        logits = part.compute_logits({key: weight[part.runs] for key, weight in weights.items()})
        losses += [cross_entropy(own.T, answers) for own, answers in zip(logits, part.answers, strict=True)]
    losses = torch.stack(losses)
    losses.sum().backward()

    for run, (model, batch) in enumerate(zip(models, batches, strict=True)):
        model.double().backend = "reference"
        loss = cross_entropy(model(torch.from_numpy(batch.inputs)).logits.mT, torch.from_numpy(batch.targets))
        loss.backward()
        errors = {key: relative_error(weights[key].grad[run], real.grad) for key, real in named[run].items()}
        errors["loss"] = abs(losses[run].item() - loss.item())
        assert not {key: error for key, error in errors.items() if not error < 1e-5}


def configure(folder, seed=1, rate=1e-3, **more):
    return load_config("mod3", SHORT | {"run_dir": str(folder), "seed": seed, "optimizer.lr": rate, **more})


def assert_same_run(found, wanted):
    for name in ("step", "tokens", "lr", "validation_scaled_accuracy"):
        assert column(found, name) == column(wanted, name)
    for name in ("loss", "grad_norm"):
        assert column(found, name) == pytest.approx(column(wanted, name), rel=1e-5)
    assert RunFolder(found).checkpoint_steps() == RunFolder(wanted).checkpoint_steps()
    weights = [trapezia.load(run, device="cpu").state_dict() for run in (found, wanted)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    train(configure(folder / "a"))
    train(configure(folder / "b", seed=2, rate=3e-3))
    assert min(column(folder / "a", "grad_norm")) < 15 < max(column(folder / "a", "grad_norm"))
    return folder


def test_a_stack_gives_the_runs_of_the_ordinary_loop(ordinary, tmp_path):
    configs = [configure(tmp_path / "a"), configure(tmp_path / "b", seed=2, rate=3e-3)]
    train_stack(configs)
    for name in "ab":
        assert_same_run(tmp_path / name, ordinary / name)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    train_stack(configs)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_deep_stack_in_several_blocks_gives_the_runs_of_the_ordinary_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("trapezia.train.stack.deep.BLOCK_TOKENS", 40)
    train_stack([configure(tmp_path / f"stacked-{seed}", seed, **DEEP) for seed in (1, 2)])
    for seed in (1, 2):
        train(configure(tmp_path / f"plain-{seed}", seed, **DEEP))
        assert_same_run(tmp_path / f"stacked-{seed}", tmp_path / f"plain-{seed}")


def test_each_trainer_continues_the_other_from_any_step(ordinary, tmp_path):
    with pytest.raises(Stopped):
        train_stack([configure(tmp_path / "a", stop_at=2)])
    with pytest.raises(Stopped):
        train(configure(tmp_path / "a", stop_at=4))
    train_stack([configure(tmp_path / "a"), configure(tmp_path / "b", seed=2, rate=3e-3)])
    for name in "ab":
        assert_same_run(tmp_path / name, ordinary / name)


def test_a_stack_that_dies_between_a_best_record_and_its_save_loses_nothing(ordinary, tmp_path, monkeypatch):
    configs = [configure(tmp_path / "a"), configure(tmp_path / "b", seed=2, rate=3e-3)]
    best, save = RunFolder(ordinary / "b").checkpoint_steps()[0], Checkpoints.begin_save

    def die(self, trainer, metrics, step):
        if (self.config.seed, step) == (2, best):
            raise SystemExit
        save(self, trainer, metrics, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Checkpoints, "begin_save", die)
        train_stack(configs)
    train_stack(configs)
    for name in "ab":
        assert_same_run(tmp_path / name, ordinary / name)


def test_the_earliest_best_checkpoint_is_kept_beside_the_last(ordinary):
    for run in ordinary.iterdir():
        scores = column(run, "validation_scaled_accuracy")
        assert RunFolder(run).checkpoint_steps() == sorted({1 + scores.index(max(scores)), 6})


def test_a_run_that_diverges_leaves_the_others_alone(ordinary, tmp_path):
    limit = {"optimizer.max_skipped": 2}
    train_stack([configure(tmp_path / "a", **limit), configure(tmp_path / "wild", rate=1e30, **limit)])
    assert_same_run(tmp_path / "a", ordinary / "a")
    assert "finite" in RunFolder(tmp_path / "wild").divergence()


def test_what_a_stack_cannot_do_exactly_is_refused(ordinary, tmp_path):
    assert not any(explain_unstackable(load_config("parity", settings)) for settings in MODELS.values())
    for key, value in {
        "model.mimo_rank": 2,
        "model.media_pairs": 2,  # They may lack the biases of B and C.
        "loggers": ["wandb"],
    }.items():
        with pytest.raises(UserError, match=key):
            train_stack([configure(tmp_path / "a", **{key: value})])
    for key, value in {
        "task.supervision": "every",
        "model.head_dim": 8,
        "model.rope_fraction": 0.25,
    }.items():
        with pytest.raises(UserError, match=f"several layers, .*{key}"):
            train_stack([configure(tmp_path / "a", **{"model.n_layers": 2, key: value})])
    with pytest.raises(UserError, match="differ in steps"):
        train_stack([configure(tmp_path / "a"), configure(tmp_path / "b", steps=7)])
    with pytest.raises(UserError, match="same run_dir"):
        train_stack([configure(tmp_path / "a"), configure(tmp_path / "a", seed=2)])
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="holds a different run"):
        train_stack([configure(tmp_path / "a"), configure(ordinary / "a", seed=5)])
    assert not list(tmp_path.iterdir())


def test_without_a_compiler_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    with pytest.raises(UserError, match=r"absent\+\+.*stack=false"):
        train_stack([configure(tmp_path / "a")])
    assert not list(tmp_path.iterdir())
