"""A branch continues another run's checkpoint, and is then an ordinary run."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.torch import load

from support.tiny_data import tiny_dataset
from support.training import column, final_weights, media_words, train_words
from trapezia.cli.main import main
from trapezia.data.dataset import Dataset, open_dataset
from trapezia.models.checkpoint import write_manifest
from trapezia.runs import RunFolder
from trapezia.train.checkpoints import Checkpoints

QUICK = {"validation.tokens": 0, "model.n_layers": 1, "checkpoint.every": 2, "checkpoint.keep": 9}
WSD = QUICK | {"optimizer.schedule": "wsd", "optimizer.warmup_steps": 2, "optimizer.cooldown_steps": 2}
# Its warm-up is a fraction, of 2 steps.
TRUNK = WSD | {"optimizer.warmup_steps": None, "steps": 20, "stop_at": 4, "arm": "trunk"}
STEP_TOKENS = 8 * 32


@pytest.fixture(scope="module")
def trunk(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("trunk") / "run"
    assert main(train_words(data, run, TRUNK)) == 75
    return run


@pytest.fixture
def branch(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, name, settings):
        flags = (f"--{key}={value}" for key, value in settings.items())
        return cli("train", f"--branch_from={source}", f"--run_dir={name}", *flags)

    return run


def read_parent(run):
    return json.loads(Path(run, "run.json").read_text())["parent"]


def list_files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_cool_down_from_the_flat_part_is_the_run_from_scratch(cli, branch, data, optimizer):
    settings = WSD | {"optimizer.name": optimizer}
    assert cli(*train_words(data, "long", settings | {"steps": 8})).status == 0
    assert cli(*train_words(data, "scratch", settings | {"steps": 7})).status == 0
    before = list_files(Path("long"))
    outcome = branch("long/checkpoints/step-00000004", "short", {"steps": 7})
    assert outcome.status == 0 and "warning" not in outcome.err, outcome.err
    assert final_weights("short") == final_weights("scratch") != final_weights("long")
    for name in ("step", "tokens", "lr", "loss", "grad_norm"):
        assert column("short", name) == column("scratch", name)
    assert list_files(Path("long")) == before
    parent = read_parent("short")
    assert (parent["step"], parent["tokens"], parent["same_past"]) == (4, 4 * STEP_TOKENS, True)
    assert parent["changes"] == {"steps": [8, 7]}


def test_it_keeps_the_warm_up_survives_kills_and_outlives_its_source(cli, branch, data, trunk):
    assert cli(*train_words(data, "scratch", WSD | {"steps": 7})).status == 0
    shutil.copytree(trunk, "source")
    words = train_words(data, "new", TRUNK | {"steps": 7, "stop_at": 5, "branch_from": "source"})
    with patch.object(Checkpoints, "begin_save", side_effect=KeyboardInterrupt):
        assert cli(*words).status == 130
    assert not RunFolder(Path("new")).checkpoint_steps()
    with patch("trapezia.train.loop.Loop.run", side_effect=KeyboardInterrupt):
        assert cli("train", "--run_dir=new").status == 130
    shutil.move("source", "moved")
    assert "branch_from is" in branch("moved/checkpoints/step-00000002", "new", {}).error
    assert branch("moved", "new", {"stop_at": 5}).status == 75
    shutil.rmtree("moved")
    assert cli(*words, "--stop_at=6").status == 75
    assert cli("train", "--run_dir=new").status == 0
    assert final_weights("new") == final_weights("scratch")
    assert column("new", "loss") == column("scratch", "loss")
    assert read_parent("new")["same_past"]


def test_extending_a_finished_cosine_says_that_its_rate_jumps(branch, finished):
    outcome = branch(finished, "longer", {"tokens": 10 * STEP_TOKENS - 1})
    assert "from step 2 on. The learning rate goes from 1e-05 at step 8 to 0.000311" in outcome.err
    assert column("longer", "loss")[:8] == column(finished, "loss")
    assert column("longer", "step") == list(range(1, 11))
    assert not read_parent("longer")["same_past"]


@pytest.mark.parametrize(("name", "stage"), [("muon", 0), ("adamw", 3)])
def test_a_changed_weight_decay_is_not_overwritten_by_the_checkpoints(cli, branch, data, name, stage):
    settings = {"optimizer.name": name, "deepspeed.zero_stage": stage, "optimizer.schedule": "constant"}
    assert cli(*train_words(data, "source", QUICK | settings | {"steps": 3})).status == 0
    source = RunFolder(Path("source")).checkpoint(2)
    assert branch(source, "decayed", {"optimizer.weight_decay": 1.1}).status == 0
    start, plain, decayed = map(
        load, ((source / "model.safetensors").read_bytes(), final_weights("source"), final_weights("decayed"))
    )
    key = "backbone.layers.0.mixer.in_proj.weight"
    assert np.allclose(plain[key] - decayed[key], 1e-2 * start[key], atol=1e-7)


@pytest.fixture
def reads(monkeypatch):
    """How often each token of each set has been a target."""
    counts, read = {}, Dataset.read

    def recording(dataset, split, start, count):
        counts.setdefault(dataset.path, []).append(np.arange(start + 1, start + count))
        return read(dataset, split, start, count)

    monkeypatch.setattr(Dataset, "read", recording)
    return lambda path: np.bincount(np.concatenate(counts[path]))


def test_no_token_is_read_twice_through_changes_of_batch_mix_and_context(cli, branch, tmp_path, reads):
    web, code = (tiny_dataset(tmp_path / name, 12, seed, 0) for seed, name in enumerate(("web", "code")))
    assert cli(*train_words(web, "0", QUICK | {"steps": 2, "optimizer.schedule": "constant"})).status == 0
    changes = [
        {"batch.size": 6},
        {"data.mix": json.dumps({str(code): 2, str(web): 1})},
        {"data.context": 48},
        {"data.path": code, "data.context": 16, "data.carry_state": True, "data.carry_steps": 2},
        {"data.path": web, "data.context": 32, "data.carry_state": False},
    ]
    tokens = [STEP_TOKENS] * 2
    for number, (change, context) in enumerate(zip(changes, (32, 32, 48, 16, 32), strict=True)):
        tokens += [6 * context] * 2
        outcome = branch(number, number + 1, change | {"tokens": sum(tokens)})
        assert outcome.status == 0 and "repeat" not in outcome.err, outcome.err
        assert ("unread tokens of" in outcome.err) == (number >= 2)
    assert column("5", "tokens") == np.cumsum(tokens).tolist()
    assert reads(web).max() == reads(code).max() == 1
    assert reads(web).sum() + reads(code).sum() == sum(tokens)
    assert read_parent("5")["parent"]["step"] == 8


def test_a_branch_skips_nothing_and_resumes_exactly_on_changed_batches(cli, branch, tmp_path, reads):
    data = tiny_dataset(tmp_path, 3, validation_tokens=0)
    assert cli(*train_words(data, "old", QUICK | {"steps": 2, "optimizer.schedule": "constant"})).status == 0
    checkpoint = RunFolder(Path("old")).checkpoint(2)  # It is made as an earlier release wrote it.
    fields, manifest = (json.loads((checkpoint / f"{n}.json").read_text()) for n in ("config", "checkpoint"))
    del fields["data_order"]
    (checkpoint / "config.json").write_text(json.dumps(fields))
    write_manifest(checkpoint, manifest["files"], step=2, layout=manifest["layout"])
    tokens = (open_dataset(data).tokens("train") - 1) // 16 * 16
    changes = {"data.context": 16, "batch.size": (tokens - 2 * STEP_TOKENS) // 16, "steps": 4}
    assert "will repeat data" in branch("old", "parts", changes).err
    assert reads(data)[1:].min() == 1 and len(reads(data)) == tokens + 1
    assert branch("old", "stopped", changes | {"stop_at": 3}).status == 75
    assert cli("train", "--run_dir=stopped").status == 0
    assert final_weights("stopped") == final_weights("parts")
    assert column("stopped", "tokens") == column("parts", "tokens")
    shutil.move(data, "elsewhere")
    assert "no longer holds the data" in branch("old", "lost", changes | {"data.path": "elsewhere"}).error


@pytest.mark.parametrize(
    "settings",
    [
        {"data.carry_state": True, "data.carry_steps": 4},
        {"config": "parity", "data.path": None, "data.context": None, "optimizer.cooldown_steps": 0},
    ],
    ids=["carried state", "task"],
)
def test_an_unchanged_branch_is_its_source(cli, branch, data, settings):
    task = (
        {"task.test_length": 8, "task.validation_samples": 8, "batch.size": 8} if "config" in settings else {}
    )
    assert cli(*train_words(data, "source", QUICK | settings | task | {"steps": 3})).status == 0
    assert branch("source/checkpoints/step-00000002", "again", {}).status == 0
    assert final_weights("again") == final_weights("source")


def test_a_media_model_may_go_on_with_text_but_not_with_another_context(cli, branch, data, media):
    assert cli(*media_words({media: 1}, "source", QUICK | {"steps": 1})).status == 0
    assert "packs into other rows" in branch("source", "longer", {"steps": 2, "data.context": 64}).error
    assert branch("source", "text", {"steps": 2, "data.path": data}).status == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.rope_fraction": 0}, "model.rope_fraction is 0.5 in the source and 0.0 in the branch"),
        ({"seed": 1}, "seed is 42 in the source"),
        ({"optimizer.name": "muon"}, "optimizer.name is adamw in the source"),
        ({"steps": 4}, "include the shared past"),
        ({"tokens": 4 * STEP_TOKENS}, "include the shared past"),
        ({"steps": 5}, "would begin before the branch does"),
        ({"optimizer.warmup_steps": 3}, "The warm-up took 2 steps and is over"),
        ({"config": "tiny", "model.n_layers": 1}, "from a preset or a default"),
    ],
)
def test_changes_that_cannot_work_are_refused(branch, data, trunk, settings, message):
    assert message in branch(trunk, "new", settings | {"data.path": data}).error
    assert not RunFolder(Path("new")).exists()


def test_a_source_is_checked_and_left_alone(branch, trunk):
    source = RunFolder(shutil.copytree(trunk, Path("source")))
    shutil.copytree(source.checkpoint(4), "loose")
    shutil.rmtree(source.checkpoint(2) / "deepspeed")
    [state] = (source.checkpoint(4) / "deepspeed").iterdir()
    state.write_bytes(state.read_bytes()[:-1] + b"!")
    before = list_files(source.path)
    for path, folder, message in [
        ("source", "new", "is not as it was written"),
        (source.checkpoint(2), "new", "held the optimiser's state"),
        (source.checkpoint(3), "new", "The run has the steps 2, 4"),
        ("loose", "new", "neither a run nor a checkpoint inside one"),
        ("source", "source", "writes nothing into its source"),
        (source.checkpoint(4), "source/inner", "writes nothing into its source"),
    ]:
        assert message in branch(path, folder, {}).error
    assert list_files(source.path) == before


def test_a_plan_counts_only_the_new_steps(cli, trunk):
    whole, rest = (cli("plan", f"--{flag}={trunk}", "--json").json for flag in ("run_dir", "branch_from"))
    assert (rest["tokens"], rest["flops"]) == (whole["tokens"], whole["flops"] * 16 / 20)


@pytest.mark.parametrize(("before", "after", "epochs"), [(32, 2, 0.99), (2, 32, 1.01)])
def test_repeats_are_counted_for_a_length_in_tokens_and_another_batch(cli, tmp_path, before, after, epochs):
    data, source = tiny_dataset(tmp_path / "data", 12, validation_tokens=0), tmp_path / "source"
    settings = QUICK | {"steps": 1, "batch.size": before, "optimizer.schedule": "constant"}
    assert cli(*train_words(data, source, settings)).status == 0
    tokens = round(epochs * open_dataset(data).tokens("train"))
    flags = f"--tokens={tokens}", f"--batch.size={after}", "--stop_at=2"
    outcome = cli("train", f"--branch_from={source}", f"--run_dir={tmp_path / 'new'}", *flags)
    assert outcome.status == 75 and ("will repeat data" in outcome.err) == (epochs > 1), outcome.err


def test_a_branch_that_begins_to_carry_its_state_drops_a_backend_that_takes_none(branch, trunk):
    config = RunFolder(shutil.copytree(trunk, Path("source"))).config
    config.write_text(re.sub(r"(?m)^backend: .*", "backend: mamba_ssm", config.read_text()))
    settings = {"data.carry_state": True, "stop_at": 5}
    assert "--backend auto" in branch("source", "new", settings).error
    assert branch("source", "new", settings | {"backend": "auto"}).status == 75
