"""MQAR: its samples, training on it, its evaluator and its report."""

import numpy as np
import pytest
import torch

import trapezia
from support.tiny_checkpoints import tiny_checkpoint
from support.training import column, final_weights
from trapezia.data.batch import NO_LOSS
from trapezia.data.mqar import Mqar, MqarBatches
from trapezia.errors import UserError
from trapezia.train.config import load_config

TASK = Mqar(vocab_size=32, length=24, pairs=3)
SETTINGS = {
    **{"task.vocab_size": 32, "task.last_length": 24, "task.pairs": 3, "task.validation_samples": 40},
    **{"steps": 6, "batch.size": 8, "batch.micro": 8, "model.d_model": 32, "peak_tflops": 1, "device": "cpu"},
}


def train_words(run, settings):
    values = SETTINGS | settings
    return [
        "train",
        "--config=mqar",
        f"--run_dir={run}",
        *(f"--{key}={value}" for key, value in values.items()),
    ]


def test_each_listed_key_is_asked_once_and_its_target_is_its_value():
    batch = MqarBatches(TASK, 8, seed=1).batch(range(200))
    for inputs, targets in zip(batch.inputs.tolist(), batch.targets.tolist(), strict=True):
        listed = dict(zip(inputs[0:6:2], inputs[1:6:2], strict=True))
        assert len(set(listed.values())) == 3
        assert all(1 <= key < 16 <= value < 32 for key, value in listed.items())
        assert sorted(filter(None, inputs[6:])) == sorted(listed) and not any(inputs[7::2])
        assert targets == [NO_LOSS] * 6 + [listed.get(token, NO_LOSS) for token in inputs[6:]]


def test_the_queries_lie_where_a_weighted_draw_without_replacement_puts_them():
    inputs, random = MqarBatches(TASK, 8, seed=1).batch(range(4000)).inputs, np.random.default_rng(0)
    found = (inputs[:, 0:6:2, None] == inputs[:, None, 6::2]).mean(0)  # by pair and place
    weights = np.arange(1, 10) ** -0.99
    drawn = np.array([random.choice(9, 3, replace=False, p=weights / weights.sum()) for _ in range(4000)])
    assert np.abs(found - (drawn[..., None] == np.arange(9)).mean(0)).max() < 0.04


def test_a_sample_depends_only_on_its_index_its_seed_and_its_split():
    whole, some = MqarBatches(TASK, 8, seed=0).batch(range(96)), [70, 31, 32, 5]
    assert np.array_equal(MqarBatches(TASK, 64, seed=0).batch(some).inputs, whole.inputs[some])
    others = [MqarBatches(TASK, 8, seed=1), MqarBatches(TASK, 8, seed=0, shuffle=1)]
    batches = [whole, *(each.batch(range(32)) for each in others)]
    batches += [TASK.draw_block(split, 0) for split in ("validation", "test")]
    rows = np.concatenate([batch.inputs for batch in batches])
    assert len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.parametrize(
    ("key", "value"), [("task.last_length", 25), ("task.pairs", 7), ("task.vocab_size", 6)]
)
def test_a_shape_without_samples_is_refused(key, value):
    with pytest.raises(UserError, match=key):
        load_config("mqar", SETTINGS | {key: value})


def test_another_model_is_not_scored(cli, tmp_path):
    assert "was not trained on MQAR" in cli("eval", "mqar", tiny_checkpoint(tmp_path / "text").folder).err


def test_a_study_refuses_a_key_that_mqar_ignores(cli, tmp_path):
    words = "study", "--config=mqar-quick", "--out", tmp_path / "study", "--dry_run"
    assert "mqar ignores it" in cli(*words, "--set", "train.task.supervision=every").err


@pytest.mark.slow
def test_it_trains_resumes_is_scored_and_is_reported_against_state_size(cli, tmp_path):
    runs = {mixer: tmp_path / mixer for mixer in ("attention", "gated_deltanet")}
    accuracies = []
    for mixer, run in runs.items():
        assert cli(*train_words(run, {"model.mixer": mixer, "arm": mixer})).status == 0
        blocks = [TASK.draw_block("validation", block) for block in range(2)]
        inputs, targets = (
            torch.from_numpy(np.concatenate([getattr(block, name) for block in blocks])[:40])
            for name in ("inputs", "targets")
        )
        logits = trapezia.load(run, device="cpu")(inputs).logits.detach()
        accuracies.append(accuracy := (logits.argmax(-1) == targets).sum().item() / 120)
        loss = torch.nn.functional.cross_entropy(logits.mT, targets).item()
        assert column(run, "validation_loss")[-1] == pytest.approx(loss, rel=1e-5)
        assert column(run, "validation_accuracy")[-1] == pytest.approx(accuracy)
        assert column(run, "tokens")[-1] == 6 * 8 * 24
        found = cli("eval", "mqar", run, "--split=validation", "--samples=40", "--json").json
        assert found["accuracy"] == pytest.approx(accuracy)

    [curves] = cli("compare", *runs.values(), "--out", tmp_path / "report.html", "--json").json["state_size"]
    # Two layers: keys and values of 24 tokens; two 32 × 32 memories, and three inputs of the convolution.
    assert [point["state_size"] for point in curves["points"]] == [2 * 2 * 24 * 32, 2 * (2048 + 3 * 192)]
    assert [point["scores"][0] / 100 for point in curves["points"]] == pytest.approx(accuracies)
    assert "Accuracy against state size" in (tmp_path / "report.html").read_text()

    again = tmp_path / "again"
    assert cli(*train_words(again, {"model.mixer": "gated_deltanet", "stop_at": 3})).status == 75
    assert cli("train", "--run_dir", again).status == 0
    assert final_weights(again) == final_weights(runs["gated_deltanet"])


def test_tuning_cannot_choose_an_easier_task(cli, tmp_path):
    words = "study", "--config=mqar-quick", "--out", tmp_path / "study", "--dry_run"
    assert "differ in task.last_length" in cli(*words, "--set", "tune={task.last_length: [64, 128]}").err
