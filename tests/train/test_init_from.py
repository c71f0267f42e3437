"""A run that starts from another's weights: its batches, its source's files and its mixer's code."""

import json
import shutil
from pathlib import Path

import pytest

from support.own_mixers import forget_mixers, working_among_mixers
from support.training import column, final_weights, train_words
from trapezia.data.dataset import open_dataset
from trapezia.data.sampler import Sampler
from trapezia.data.state_tracking import TaskBatches
from trapezia.models.checkpoint import write_manifest
from trapezia.runs import RunFolder

STEPS, BATCH = 8, 8  # of `finished`
SHORT = {"steps": 3, "validation.tokens": 0}


@pytest.fixture
def train(cli, data, tmp_path, monkeypatch):
    """Trains a few steps, and returns the rows that the run drew."""
    monkeypatch.chdir(tmp_path)
    drawn = {}  # by index, since threads read several steps ahead at once

    def record(batch):
        def recording(source, indices):
            found = batch(source, indices)
            drawn.update(zip(indices, map(tuple, found.inputs.tolist()), strict=True))
            return found

        return recording

    for kind in (Sampler, TaskBatches):
        monkeypatch.setattr(kind, "batch", record(kind.batch))

    def run(name, settings, status=0):
        drawn.clear()
        outcome = cli(*train_words(data, name, SHORT | settings))
        assert outcome.status == status, outcome.err
        return [drawn[index] for index in sorted(drawn)]

    return run


def rows(data, start, count):
    """Those of one long run."""
    batch = Sampler([open_dataset(data)], context=32, seed=42).batch(range(start, start + count))
    return list(map(tuple, batch.inputs.tolist()))


def forget_order(checkpoint):
    """Make it as a release that stored no order wrote it."""
    config, manifest = (
        json.loads((checkpoint / name).read_text()) for name in ("config.json", "checkpoint.json")
    )
    del config["data_order"]
    (checkpoint / "config.json").write_text(json.dumps(config))
    write_manifest(checkpoint, manifest["files"], step=manifest["step"], layout=manifest["layout"])


def test_a_chain_of_runs_reads_on_as_one_long_run_would(train, data, finished):
    second = train("second", {"init_from": finished, "batch.size": 4, "batch.micro": 4})
    third = train("third", {"init_from": "second"})
    assert second + third == rows(data, STEPS * BATCH, 3 * 4 + 3 * BATCH)
    whole = (open_dataset(data).tokens("train") - 1) // 32
    assert json.loads(Path("third/run.json").read_text())["epochs"] == pytest.approx(100 / whole)
    from_midway = train("branch", {"init_from": RunFolder(finished).checkpoint(4)})
    assert from_midway == rows(data, 4 * BATCH, 3 * BATCH)


def test_a_source_that_does_not_say_is_followed_in_a_new_order_by_each_generation(cli, train, data, finished):
    assert cli("export", finished, "--out=official").status == 0
    second = train("second", {"init_from": "official"})
    third = train("third", {"init_from": "second", "init_order": "reshuffle"})
    for one, other in [(rows(data, 0, 24), second), (rows(data, 0, 24), third), (second, third)]:
        assert sum(a == b for a, b in zip(one, other, strict=True)) < 3
    assert train("again", {"init_from": "official", "init_order": "repeat"}) == rows(data, 0, 24)


def test_arms_of_sibling_sources_stay_paired(train, finished):
    train("sibling", {"steps": STEPS, "model.rope_fraction": 0})
    for seed in (42, 43):
        first, second = (
            train(f"{seed}-{number}", {"init_from": source, "seed": seed})
            for number, source in enumerate((finished, "sibling"))
        )
        assert first == second


def test_a_task_draws_other_samples_of_the_same_lengths(train):
    task = {"data.path": None, "task.name": "parity", "task.validation_samples": 8}
    first, second = train("first", task), train("second", task | {"init_from": "first"})
    assert first != second and column(Path("first"), "tokens") == column(Path("second"), "tokens")


def test_a_run_resumes_on_its_own_batches_once_its_source_is_gone(train, finished):
    settings = {"init_from": shutil.copytree(finished, Path("source").absolute())}
    train("whole", settings)
    train("resumed", settings | {"stop_at": 1}, status=75)
    shutil.rmtree("source")
    train("resumed", settings)
    assert final_weights(Path("resumed")) == final_weights(Path("whole"))


def test_a_stored_run_with_no_order_resumes_on_the_batches_that_it_began_with(train, data, finished):
    train("run", {"init_from": finished, "stop_at": 1}, status=75)
    forget_order(RunFolder(Path("run")).checkpoint(1))
    assert train("run", {"init_from": finished}) == rows(data, BATCH, 2 * BATCH)


def test_a_damaged_source_is_refused(cli, data, finished, tmp_path):
    weights = (
        RunFolder(shutil.copytree(finished, tmp_path / "source")).checkpoint(STEPS) / "model.safetensors"
    )
    content = weights.read_bytes()
    weights.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    words = train_words(data, tmp_path / "run", {"init_from": tmp_path / "source"})
    assert "model.safetensors is not as it was written" in cli(*words).error


def test_an_edited_mixer_is_neither_resumed_nor_used_unless_the_edit_is_called_harmless(
    cli, data, books, tmp_path
):
    own = SHORT | {"model.mixer": "my_mixers:Gated"}
    resume = train_words(data, "run", own)
    uses = [
        [*train_words(data, "next", own), "--init_from=run"],
        ["eval", "pg19", "run", "--data", books, "--lengths=128", "--limit=1", "--trust_code"],
        ["generate", "run", "--prompt=the", "--max_new_tokens=1", "--trust_code"],
        resume,
    ]
    with working_among_mixers(tmp_path):
        assert cli(*resume, "--stop_at=1").status == 75
        Path("my_mixers.py").write_text(Path("my_mixers.py").read_text() + "# a comment\n")
        forget_mixers()
        for words in uses:
            assert "my_mixers changed since" in cli(*words).error
            assert cli(*words, "--allow_edited_mixer").status == 0
        assert cli(*uses[2]).status == 0  # The later checkpoint was trained with the new code.
        Path("my_mixers.py").write_text(Path("my_mixers.py").read_text() + "# another\n")
        forget_mixers()
        assert "my_mixers changed since" in cli("train", "--run_dir=run", "--trust_code").error
