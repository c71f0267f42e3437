"""`data.carry_state`: the order of the text, the state between steps, and what is refused."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import trapezia
from support.own_mixers import working_among_mixers
from support.scripted_ranks import poisoned
from support.simulated_runs import row_of
from support.tiny_data import tiny_dataset
from support.training import column, final_weights, media_words, train_words
from trapezia.data.sampler import Sampler, Stretches, open_set
from trapezia.kernels.cpu import backend as cpu
from trapezia.models.backend import try_backend
from trapezia.runs import RunFolder
from trapezia.train.config import load_run_config
from trapezia.train.feed import open_sampler

CARRIED = {"data.carry_state": True, "batch.size": 4, "batch.micro": 2, "loggers": "[]"}
FROZEN = {"optimizer.lr": 1e-30, "optimizer.min_lr": 0}  # No weight moves in fp32.


def read_steps(sampler, rows, steps):
    return [sampler.batch(range(step * rows, (step + 1) * rows)) for step in steps]


def long_pass_losses(run, steps):
    """Each step's mean loss, from one plain pass over the rows of those steps laid end to end."""
    config = load_run_config(run)
    batches = read_steps(open_sampler(config), config.batch.size, steps)
    inputs, targets = (
        torch.from_numpy(np.hstack([getattr(batch, name) for batch in batches]))
        for name in ("inputs", "targets")
    )
    assert torch.equal(inputs[:, 1:], targets[:, :-1])
    resets = None
    if config.data.reset_documents:
        resets = torch.zeros_like(inputs, dtype=torch.bool)
        resets[:, 1:] = inputs[:, :-1] == open_set(config.data.path).eos_id
    with torch.no_grad():
        logits = trapezia.load(run, backend="reference", device="cpu")(inputs, resets=resets).logits
    losses = cross_entropy(logits.mT, targets, reduction="none")
    return losses.unflatten(1, (len(batches), -1)).mean((0, 2)).tolist()


def test_rows_read_on_within_a_stretch_and_an_epoch_takes_each_sample_once(data):
    dataset = open_set(data)
    sampler = Sampler([dataset], context=512, seed=1, stretches=Stretches(rows=2, steps=5))
    stretches = (dataset.tokens("train") - 1) // 512 // 5
    batches = read_steps(sampler, 2, range(stretches // 2 * 5))
    for step, batch in enumerate(batches):
        assert batch.continues == (step % 5 > 0)
        assert not batch.continues or (batch.inputs[:, 0] == batches[step - 1].targets[:, -1]).all()
    samples = {dataset.read("train", 512 * sample, 512).tobytes() for sample in range(5 * stretches)}
    drawn = [row.tobytes() for batch in batches for row in batch.inputs]
    assert len(set(drawn)) == len(drawn) and set(drawn) <= samples
    assert sampler.epochs(len(drawn)) <= 1 < sampler.epochs(len(drawn) + 2)
    assert (sampler.batch([7, 3]).inputs == [batches[3].inputs[1], batches[1].inputs[1]]).all()


def test_a_row_of_a_mix_stays_in_one_set_for_a_stretch(data, tmp_path):
    sets = [open_set(data), open_set(tiny_dataset(tmp_path, documents=10, seed=1, validation_tokens=0))]
    sampler = Sampler(sets, [3, 1], context=32, seed=0, stretches=Stretches(rows=3, steps=4))
    texts = [each.read("train", 0, each.tokens("train")).tobytes() for each in sets]
    found = []
    for first in range(0, 16, 4):
        rows = np.hstack([batch.inputs for batch in read_steps(sampler, 3, range(first, first + 4))])
        found += [[row.tobytes() in text for text in texts] for row in rows]
    assert np.sum(found, axis=0).tolist() == [9, 3]


def test_a_document_that_ends_with_a_step_resets_the_next(data):
    dataset = open_set(data)
    sampler = Sampler([dataset], context=2, seed=0, reset_documents=True, stretches=Stretches(1, 2000))
    batch = sampler.batch(range(2000))
    assert batch.resets[:, 0].any()
    assert (batch.resets.ravel()[1:] == (batch.inputs.ravel()[:-1] == dataset.eos_id)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.mixer": "mamba2", "deepspeed.zero_stage": 3},
        {"data.reset_documents": True, "activation_checkpointing": True, "deepspeed.zero_stage": 2},
    ],
)
def test_at_a_rate_of_zero_the_losses_are_those_of_one_long_pass(cli, data, tmp_path, settings):
    settings = CARRIED | FROZEN | {"data.carry_steps": 6} | settings
    assert cli(*train_words(data, tmp_path, settings)).status == 0
    expected = long_pass_losses(tmp_path, range(6)) + long_pass_losses(tmp_path, range(6, 8))
    assert column(tmp_path, "loss") == pytest.approx(expected, abs=1e-5)
    assert long_pass_losses(tmp_path, [3]) != pytest.approx(expected[3:4], abs=1e-4)  # The state matters.


def test_a_non_finite_step_resets_the_state_and_validation_begins_from_zero(cli, data, tmp_path):
    run, plain = tmp_path / "run", tmp_path / "plain"
    with poisoned([4]):
        assert cli(*train_words(data, run, CARRIED | FROZEN | {"stop_at": 4})).status == 75
    assert cli("train", "--run_dir", run).status == 0
    assert column(run, "loss")[4:] == pytest.approx(long_pass_losses(run, range(4, 8)), abs=1e-5)
    assert cli(*train_words(data, plain, CARRIED | FROZEN | {"data.carry_state": False})).status == 0
    assert column(run, "validation_loss") == column(plain, "validation_loss")


@pytest.mark.parametrize(
    "settings", [{"precision": "bf16", "model.mixer": "mamba2"}, {"model.mixer": "lab.awkward:Summing"}]
)
def test_a_stopped_run_resumes_bit_for_bit(cli, data, tmp_path, settings):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    settings = CARRIED | {"steps": 4} | settings
    with working_among_mixers(tmp_path):
        assert cli(*train_words(data, whole, settings)).status == 0
        assert cli(*train_words(data, resumed, settings | {"stop_at": 2})).status == 75
        changed = cli(*train_words(data, resumed, settings | {"data.carry_state": False}))
        assert "data.carry_state is True there" in changed.error
        assert cli(*train_words(data, resumed, settings)).status == 0
    assert final_weights(resumed) == final_weights(whole)


def test_another_micro_batch_takes_over_the_rows(cli, data, tmp_path):
    assert cli(*train_words(data, tmp_path, CARRIED | FROZEN | {"stop_at": 3})).status == 75
    assert cli("train", "--run_dir", tmp_path, "--batch.micro", 1).status == 0
    assert column(tmp_path, "loss") == pytest.approx(long_pass_losses(tmp_path, range(8)), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.mixer": "attention"}, "cache would grow"),
        ({"model.attention_every": 2}, "cache would grow"),
        ({"backend": "mamba_ssm"}, "takes no state"),
        ({"config": "parity", "data.path": None}, "a task's samples"),
        ({"batch.size": 1000}, "two samples for each"),
        ({"model.mixer": "lab.awkward:Growing"}, "grows from step to step"),
        ({"model.mixer": "lab.awkward:Fickle"}, "holds no tensor"),
    ],
)
def test_what_cannot_carry_a_state_is_refused_before_a_step(cli, data, tmp_path, settings, cause):
    with working_among_mixers(tmp_path):
        assert cause in cli(*train_words(data, tmp_path / "run", CARRIED | settings)).error
    assert not RunFolder(tmp_path / "run").exists()


def test_media_are_refused(cli, media, tmp_path):
    assert "holds media" in cli(*media_words({media: 1}, tmp_path, CARRIED)).error


def test_the_trial_finds_a_kernel_that_ignores_the_state(cli, data, tmp_path, monkeypatch):
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda inputs, ssm, *rest: forward(inputs, 0 * ssm, *rest))
    try_backend.cache_clear()
    try:
        assert "failed its trial" in cli(*train_words(data, tmp_path, CARRIED | {"backend": "cpu"})).error
    finally:
        try_backend.cache_clear()


def test_a_report_names_the_carried_state_and_pairs_only_the_validation_losses(cli, data, tmp_path):
    runs = [tmp_path / "plain", tmp_path / "carried"]
    for run, carries in zip(runs, (False, True), strict=True):
        assert cli(*train_words(data, run, CARRIED | {"steps": 2, "data.carry_state": carries})).status == 0
    report = cli("compare", *runs, "--json").json
    assert row_of(report, "metrics/loss")["not_paired_because"] == "they differ in data.carry_state"
    assert row_of(report, "metrics/validation_loss")["verdict"] != "not paired"
