"""The schedules of the learning rate, and a run's length in tokens."""

import pytest

from support.training import column, train_words
from trapezia.errors import UserError
from trapezia.train.config import load_config, to_yaml
from trapezia.train.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "cooldown", "rates"),
    [
        ("linear", 0, [2.5, 5, 4, 3, 2, 1]),
        ("constant", 0, [2.5, 5, 5, 5, 5, 5]),
        ("wsd", 2, [2.5, 5, 5, 5, 3, 1]),
        ("cosine", 0, [2.5, 5, 3 + 2**0.5, 3, 3 - 2**0.5, 1]),
        ("cosine", 2, [2.5, 5, 3 + 2**0.5, 3, 2 - 2**-0.5, 1]),
    ],
)
def test_each_schedule(schedule, cooldown, rates):
    settings = {"lr": 5, "min_lr": 1, "warmup_steps": 2, "schedule": schedule, "cooldown_steps": cooldown}
    optimizer = load_config("tiny", {"optimizer": settings}).optimizer
    assert [learning_rate(optimizer, step, 6) for step in range(1, 7)] == pytest.approx(rates)


def test_tokens_keep_batches_and_contexts_matched():
    assert load_config("187m", {"tokens": "1e11"}).steps == load_config("187m").steps
    for settings, steps in [({}, 100), ({"batch.size": 16}, 50), ({"data.context": 16}, 400)]:
        assert load_config("tiny", {"tokens": 51200, **settings}).steps == steps


def test_the_last_layer_decides_how_a_length_is_given(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("extends: tiny\ntokens: 51200\noptimizer.warmup_steps: 7\n")
    assert (load_config(file).steps, load_config(file).warmup_steps) == (100, 7)
    later = load_config(file, {"steps": 20, "optimizer.warmup_fraction": 0.5})
    assert (later.steps, later.warmup_steps) == (20, 10)


def test_a_run_in_tokens_resumes_by_either_command(cli, data, tmp_path):
    words = train_words(data, tmp_path, {"steps": None, "tokens": 600, "validation.tokens": 0})
    assert (
        cli(*words, "--stop_at=1").status == cli("train", f"--run_dir={tmp_path}", "--stop_at=2").status == 75
    )
    assert cli(*words).status == 0
    assert column(tmp_path, "tokens") == [256, 512, 768]


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("tiny", {"steps": 5, "tokens": 1000}, "tokens is set too"),
        ("parity", {"tokens": 1000}, "Give its length in steps"),
        ("tiny", {"optimizer.schedule": "wsd"}, "cooldown_steps is 0"),
        ("tiny", {"optimizer": {"schedule": "wsd", "cooldown_steps": 38}}, "overlap"),
        ("tiny", {"optimizer": {"schedule": "constant", "cooldown_steps": 4}}, "has no cool-down"),
        ("tiny", {"optimizer": {"schedule": "linear", "cosine_steps": 50}}, "cosine_steps to null"),
        ("tiny", {"optimizer.warmup_steps": 41}, "exceeds steps"),
    ],
)
def test_settings_that_conflict_are_refused(preset, settings, message):
    with pytest.raises(UserError, match=message):
        load_config(preset, settings)


def test_the_defaults_leave_the_stored_config_as_it_was():
    stored = to_yaml(load_config("tiny"))
    assert not any(key in stored for key in ("\ntokens", "branch_from", "schedule", "warmup_steps"))
