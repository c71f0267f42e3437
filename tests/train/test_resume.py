"""Stopping, resuming, and what a run folder refuses."""

import json
import os
import resource
import shutil
import threading
import time
import zlib

import pytest
import torch

from support.scripted_ranks import before_steps, signalled, written_at_once
from support.training import column, final_weights, train_words
from trapezia.errors import MachineFault, UserError
from trapezia.lock import lock_folder
from trapezia.runs import RunFolder
from trapezia.train import checkpoints
from trapezia.train.config import load_config, should_compile


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def assert_same_run(run, finished):
    assert column(run, "step") == list(range(1, 9))
    assert column(run, "loss") == column(finished, "loss")
    assert column(run, "validation_loss") == column(finished, "validation_loss")
    assert final_weights(run) == final_weights(finished)


def test_every_kind_of_stop_saves_and_resumes_exactly(cli, data, finished, tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "lr[0.1] é")
    words = train_words(data, run.path, {"stop_at": 6})

    def stops(step, reason, status=75):
        outcome = cli(*words)
        assert (outcome.status, outcome.out) == (status, "")
        assert f"Stopped by {reason} at step {step} of 8" in outcome.err
        assert run.checkpoint_steps()[-1] == step
        assert not run.finished.exists()

    with signalled(1, "SIGUSR1"):
        stops(1, "SIGUSR1")
    with signalled(2, "SIGTERM"):
        stops(2, "SIGTERM")
    with signalled(3, "SIGINT"):
        stops(3, "Ctrl-C", 130)
    with monkeypatch.context() as patch:
        patch.setenv("TRAPEZIA_DEADLINE", str(time.time() - 1))
        stops(4, "the time limit")
    stops(6, "stop_at")
    assert cli(*words, "--json").json["step"] == 8
    assert_same_run(run.path, finished)
    attempts = json.loads(run.provenance.read_text())["attempts"]
    assert [attempt["from_step"] for attempt in attempts] == [0, 1, 2, 3, 4, 6]


def test_a_finished_run_is_left_alone(cli, data, copied):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in copied.rglob("*") if path.is_file()}

    before = stamps()
    outcome = cli("train", "--run_dir", copied, "--json")
    assert outcome.json["validation_loss"] == column(copied, "validation_loss")[-1]
    assert "already finished" in outcome.err
    assert stamps() == before


def test_a_finished_run_that_was_cleared_for_room_is_not_trained_again(cli, data, copied):
    shutil.rmtree(RunFolder(copied).checkpoint(8) / "deepspeed")
    assert "already finished" in cli(*train_words(data, copied)).err
    shutil.rmtree(copied / "checkpoints")
    assert "is finished, and its checkpoints are gone" in cli(*train_words(data, copied)).error
    assert len(column(copied, "step")) == 8


def test_a_run_killed_just_after_its_last_save_only_finishes(cli, data, finished, copied):
    RunFolder(copied).finished.unlink()
    assert cli(*train_words(data, copied), "--json").json["step"] == 8
    assert RunFolder(copied).read_metrics() == RunFolder(finished).read_metrics()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("deepspeed/*_states.pt", flip_a_bit),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("tokenizer.model", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_text("{")),
    ],
)
def test_a_damaged_checkpoint_is_skipped_with_a_warning(cli, data, finished, copied, pattern, damage):
    [path] = RunFolder(copied).checkpoint(8).glob(pattern)
    damage(path)
    with RunFolder(copied).metrics.open("ab") as metrics:
        metrics.write(b'\0\0\0\n{"step": 9, "lo')
    outcome = cli(*train_words(data, copied))
    assert (
        f"step-00000008, which is damaged: {path.relative_to(RunFolder(copied).checkpoint(8))}" in outcome.err
    )
    assert "Resuming from step 4" in outcome.err
    assert_same_run(copied, finished)
    assert len(list(copied.glob("checkpoints/damaged-step-00000008-*"))) == 1


def test_a_run_with_no_valid_checkpoint_is_not_started_over(cli, data, copied):
    for path in copied.glob("checkpoints/*/model.safetensors"):
        flip_a_bit(path)
    assert "Every checkpoint" in cli(*train_words(data, copied)).error
    assert (RunFolder(copied).checkpoint_steps(), len(column(copied, "step"))) == ([4, 8], 8)


def test_a_checkpoint_from_a_later_version_is_refused_and_kept(cli, data, copied):
    manifest = RunFolder(copied).checkpoint(8) / "checkpoint.json"
    manifest.write_text(json.dumps({"format": "trapezia.checkpoint", "version": 99}))
    assert "Upgrade trapezia" in cli(*train_words(data, copied)).error
    assert manifest.exists()


def test_the_clock_saves_and_only_the_latest_and_milestones_stay(cli, data, tmp_path):
    settings = {
        "checkpoint.every": 0,
        "checkpoint.every_minutes": 1e-9,
        "checkpoint.keep": 2,
        "checkpoint.milestone_every": 3,
    }
    assert cli(*train_words(data, tmp_path, settings)).status == 0
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        f"step-0000000{n}" for n in (3, 6, 7, 8)
    ]


KEEP_BEST = {"checkpoint.keep": 1, "checkpoint.keep_best": True, "validation.every": 1}


def script_validation(monkeypatch, losses):
    left = iter(losses)
    monkeypatch.setattr(
        "trapezia.train.feed._measure_validation_loss", lambda sets, *_: next(left) if sets else None
    )


def test_the_checkpoint_with_the_lowest_validation_loss_outlives_a_resume(cli, data, tmp_path, monkeypatch):
    script_validation(monkeypatch, [5, 3, 4, 3, 6, 3.5, 7, 8])
    assert cli(*train_words(data, tmp_path, KEEP_BEST | {"stop_at": 5})).status == 75
    assert cli(*train_words(data, tmp_path, KEEP_BEST)).status == 0
    assert RunFolder(tmp_path).checkpoint_steps() == [2, 8]
    assert column(tmp_path, "best") == [True, True, *[None] * 6]


@pytest.mark.parametrize(("file", "kept"), [("model.safetensors", 6), ("deepspeed/*", 2)])
def test_a_best_checkpoint_with_damaged_weights_gives_way(cli, data, tmp_path, monkeypatch, file, kept):
    script_validation(monkeypatch, [5, 3, 4, 4, 6, 3.5, 7, 8])
    assert cli(*train_words(data, tmp_path, KEEP_BEST | {"stop_at": 5})).status == 75
    flip_a_bit(next(RunFolder(tmp_path).checkpoint(2).glob(file)))
    assert ("was the best" in cli(*train_words(data, tmp_path, KEEP_BEST)).err) == (kept != 2)
    assert RunFolder(tmp_path).checkpoint_steps() == [kept, 8]


def test_a_resumed_branch_keeps_the_best_of_its_own_steps(cli, data, tmp_path, monkeypatch):
    script_validation(monkeypatch, [2, 1, 5, 6, 4, 7, 8, 9])
    source, branch = tmp_path / "source", ("train", "--run_dir", tmp_path / "branch")
    assert cli(*train_words(data, source, KEEP_BEST | {"stop_at": 2})).status == 75
    assert cli(*branch, "--branch_from", source, "--stop_at", 3).status == 75
    assert cli(*branch).status == 0
    assert RunFolder(tmp_path / "branch").checkpoint_steps() == [5, 8]


@pytest.mark.parametrize("largest_file", [200, 100_000], ids=["metrics", "checkpoint"])
def test_a_refused_write_leaves_the_earlier_checkpoint(
    cli, data, finished, tmp_path, largest_file, monkeypatch
):
    limits, messages = resource.getrlimit(resource.RLIMIT_FSIZE), []
    # The limit would cut short the file in which pytest captures the messages.
    monkeypatch.setattr(
        "trapezia.cli.main._fail", lambda message, status: (messages.append(message), status)[1]
    )
    monkeypatch.setattr("trapezia.train.loop.log", messages.append)

    def limit(step, _):
        if step == 6:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))

    try:
        with before_steps(limit), written_at_once():
            status = cli(*train_words(data, tmp_path)).status
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "File too large. The checkpoint of step 4 is intact." in messages[-1]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    assert cli(*train_words(data, tmp_path)).status == 0
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("steps", 9),
        ("seed", 1),
        ("model.rope_fraction", 0.0),
        ("batch.size", 4),
        ("optimizer.lr", 0.02),
        ("precision", "bf16"),
    ],
)
def test_a_folder_that_holds_another_run_is_refused(cli, data, finished, key, value):
    before = (finished / "config.yaml").read_text()
    message = cli(*train_words(data, finished, {key: value})).error
    assert f"holds a different run: {key} is " in message
    assert f"there and {value} here" in message
    assert (finished / "config.yaml").read_text() == before


def test_a_resumed_run_keeps_its_backend_and_may_move_and_change_its_layout(cli, data, finished, tmp_path):
    first, moved = tmp_path / "first", tmp_path / "moved"
    assert cli(*train_words(data, first, {"backend": "chunked", "stop_at": 3, "arm": "rotary"})).status == 75
    first.rename(moved)
    changes = {"batch.micro": 4, "deepspeed.zero_stage": 2, "checkpoint.keep": 1}
    result = cli(*train_words(shutil.copytree(data, tmp_path / "data"), moved, changes), "--json").json
    assert result["backend"] == "chunked"
    assert "arm: rotary" in (moved / "config.yaml").read_text()
    assert column(moved, "loss") == pytest.approx(column(finished, "loss"), abs=1e-5)


def test_a_locked_folder_is_refused(cli, data, tmp_path):
    with lock_folder(tmp_path):
        assert "is in use by process" in cli(*train_words(data, tmp_path)).error


def test_a_folder_of_other_files_is_not_overwritten(cli, data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "not a run to resume" in cli(*train_words(data, tmp_path)).error
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_training_goes_on_while_a_checkpoint_is_written(cli, data, finished, tmp_path, monkeypatch):
    trained_on, save, seen = threading.Event(), checkpoints.save_pickled, []

    def step_7(step, _):
        if step == 7:
            seen.extend([RunFolder(tmp_path).checkpoint_steps(), trained_on.is_set()])
            trained_on.set()

    monkeypatch.setattr(checkpoints, "save_pickled", lambda *given: (trained_on.wait(300), save(*given)))
    with before_steps(step_7):
        assert cli(*train_words(data, tmp_path)).status == 0
    assert seen == [[], False]
    # It holds step 4 all the same.
    shutil.rmtree(RunFolder(tmp_path).checkpoint(8))
    assert "Resuming from step 4" in cli(*train_words(data, tmp_path)).err
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize(
    ("stage", "pattern"), [(0, "*model_states.pt"), (1, "*optim_states.pt"), (3, "*.pt")]
)
def test_resuming_runs_no_code_from_the_folder(cli, data, tmp_path, stage, pattern):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    run = RunFolder(tmp_path / "run")
    assert cli(*train_words(data, run.path, {"stop_at": 1, "deepspeed.zero_stage": stage})).status == 75
    manifest = json.loads((run.checkpoint(1) / "checkpoint.json").read_text())
    for path in run.checkpoint(1).glob(f"deepspeed/{pattern}"):
        torch.save(torch.load(path, weights_only=False) | {"note": Marker()}, path)
        entry = {"bytes": path.stat().st_size, "crc32": zlib.crc32(path.read_bytes())}
        manifest["files"][f"deepspeed/{path.name}"] = entry
    (run.checkpoint(1) / "checkpoint.json").write_text(json.dumps(manifest))
    assert "could run code" in cli("train", "--run_dir", run.path).error
    assert not (tmp_path / "marker").exists()


def test_a_stage_as_python_3_11_2_pickles_it_is_read_and_no_other_attribute(tmp_path):
    from deepspeed.runtime.zero.config import ZeroStageEnum

    from trapezia.train.engine_state import load_file

    def load(owner, name):
        class Member:
            def __reduce__(self):
                return getattr, (owner, name)

        torch.save(Member(), tmp_path / "state.pt")
        return load_file(tmp_path / "state.pt")

    assert load(ZeroStageEnum, "gradients") is ZeroStageEnum.gradients
    for owner, name in ((ZeroStageEnum, "__class__"), (torch.Tensor, "numpy")):
        with pytest.raises(UserError, match="could run code"):
            load(owner, name)


def test_a_secret_in_the_settings_is_stored_nowhere(cli, data, tmp_path):
    # The second stands for a monitor that is switched on: DeepSpeed would pickle it with its settings.
    settings = "{comet: {enabled: false, api_key: s3cr3t}, comms_logger: {prof_ops: [s3cr3t]}}"
    assert cli(*train_words(data, tmp_path, {"steps": 1, "deepspeed.settings": settings})).status == 0
    holders = [path.name for path in tmp_path.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]
    assert holders == ["config.yaml"]
    assert load_config(tmp_path / "config.yaml").deepspeed.settings["comet"] == {"enabled": False}


def test_a_checkpoint_is_kept_until_the_probe_has_scored_it(cli, data, books, tmp_path):
    run, own = RunFolder(tmp_path / "run"), shutil.copytree(books, tmp_path / "books")
    probe = {"probe.data": own, "probe.lengths": 128, "probe.books": 1, "validation.every": 2}
    words = train_words(data, run.path, probe | {"stop_at": 3, "checkpoint.keep": 1})
    assert cli(*words).status == 75
    own.rename(tmp_path / "away")
    assert "Resuming without the probe" in cli(*words).err
    assert set(run.checkpoint_steps()) | set(run.evaluated_steps()) == {2, 4, 6, 8}
    (tmp_path / "away").rename(own)
    assert "already finished" in cli(*words).err
    assert run.evaluated_steps() == [2, 4, 6, 8]


def test_wrong_kernels_are_a_fault_of_the_node_on_resuming_too(cli, data, tmp_path, monkeypatch):
    def failing(*_, **__):
        raise MachineFault("The cpu backend failed its trial on this node.")

    words = train_words(data, tmp_path, {"stop_at": 1})
    assert cli(*words).status == 75
    monkeypatch.setattr("trapezia.train.backend.agree_on_backend", failing)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert cli(*words, "--device=cpu").status == 69


def test_a_run_keeps_the_speed_settings_that_it_began_with(cli, data, tmp_path, monkeypatch):
    assert cli(*train_words(data, tmp_path, {"stop_at": 1, "deepspeed.zero_stage": 1})).status == 75
    monkeypatch.setattr(
        "trapezia.train.resolve.should_compile", lambda config, _: should_compile(config, "cuda")
    )
    assert cli(*train_words(data, tmp_path, {"stop_at": 2})).status == 75
    stored = load_config(tmp_path / "config.yaml")
    assert (stored.compile, stored.deepspeed.zero_stage) == (False, 1)


@pytest.mark.parametrize(
    ("preset", "settings", "device", "expected"),
    [
        ("187m", {}, "cuda", True),
        ("187m", {}, "cpu", False),
        ("187m", {"compile": "false"}, "cuda", False),
        ("187m", {"deepspeed.zero_stage": 3}, "cuda", False),
        ("parity", {}, "cuda", False),  # its length grows
    ],
)
def test_what_compile_auto_means(preset, settings, device, expected):
    assert should_compile(load_config(preset, settings), device) is expected
