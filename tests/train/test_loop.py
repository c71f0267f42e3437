"""One rank, in this process, on the real DeepSpeed engine."""

import json
import math
import time
import traceback
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from support.scripted_ranks import before_steps, masked, poisoned
from support.training import PAPERS_RATE, STEADY, column, final_weights, train_words
from trapezia.data.dataset import open_dataset
from trapezia.data.sampler import Sampler
from trapezia.models.initialise import build_model
from trapezia.runs import RunFolder
from trapezia.train.config import load_config
from trapezia.train.engine_state import read_state

NOT_DECAYED = ("embedding", "norm", "dt_bias", ".D", "B_bias", "C_bias")


def plain_training(run, data, eps):
    """The recipe in plain torch, on whole batches and whole logits: losses, norms and the model."""
    config = load_config(RunFolder(run).config)
    model, sampler = build_model(config.model, 42), Sampler([open_dataset(data)], context=32, seed=42)
    groups = [
        {"params": [weight], "weight_decay": 0 if any(part in name for part in NOT_DECAYED) else 0.1}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), eps=eps)
    # One step warms up, and the cosine runs over the other seven.
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7, eta_min=1e-5)
    losses, norms = [], []
    for step in range(8):
        batch = sampler.batch(range(8 * step, 8 * step + 8))
        logits = model(torch.from_numpy(batch.inputs)).logits
        loss = cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten())
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        cosine.step()
        losses.append(loss.item())
    return losses, norms, model


@pytest.mark.parametrize(("masks", "settings"), [(nullcontext, PAPERS_RATE), (masked, STEADY)])
def test_accumulation_follows_plain_torch(cli, data, tmp_path, masks, settings):
    with masks():
        assert cli(*train_words(data, tmp_path, {"batch.micro": 3, **settings})).status == 0
        losses, norms, model = plain_training(tmp_path, data, settings.get("optimizer.eps", 1e-8))
    assert column(tmp_path, "loss") == pytest.approx(losses, abs=1e-5)
    assert column(tmp_path, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert max(norms) > 1, "clipping was never tried"
    for name, weight in load(final_weights(tmp_path)).items():
        # On average, because Adam magnifies the rounding of a gradient that is nearly zero.
        assert (weight - model.get_parameter(name)).abs().mean() < 1e-5, name


def test_validation_is_the_mean_loss_of_the_first_tokens(finished, data):
    import trapezia

    model, tokens = (
        trapezia.load(finished, "chunked"),
        torch.from_numpy(open_dataset(data).read("validation", 0, 301)),
    )
    total = sum(
        cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum").item()
        for inputs, targets in zip(tokens[:-1].split(32), tokens[1:].split(32), strict=True)
    )
    assert [value is not None for value in column(finished, "validation_loss")] == [
        False,
        False,
        False,
        True,
    ] * 2
    assert column(finished, "validation_perplexity")[-1] == pytest.approx(math.exp(total / 300), rel=1e-5)


def test_a_run_folder_holds_what_reports_read(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = RunFolder(finished)
    records, provenance = run.read_metrics(), json.loads(run.provenance.read_text())
    assert [(record["step"], record["tokens"]) for record in records] == [(n, 256 * n) for n in range(1, 9)]
    for name in ("tokens_per_second", "mfu", "memory_bytes", "data_wait_seconds", "seconds", "time"):
        assert all(record[name] > 0 for record in records), name
    assert torch.__version__.startswith(provenance["versions"]["torch"])
    assert provenance["backend"] == load_config(run.config).backend == "cpu"
    assert run.checkpoint_steps() == [4, 8]
    board = EventAccumulator(str(run.tensorboard)).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(column(finished, "loss"))
    assert [event.step for event in board.Scalars("validation/perplexity")] == [4, 8]


def test_the_arms_see_the_same_batches(cli, data, tmp_path, monkeypatch):
    from trapezia.train.engine import Engine

    seen, train_step = [], Engine.train_step
    monkeypatch.setattr(
        Engine,
        "train_step",
        lambda self, batch, *rest, **options: (
            seen.append(batch.inputs.tolist()) or train_step(self, batch, *rest, **options)
        ),
    )
    for fraction in (0, 0.5):
        settings = {"steps": 2, "model.rope_fraction": fraction}
        assert cli(*train_words(data, tmp_path / str(fraction), settings)).status == 0
    assert seen[:2] == seen[2:]
    assert seen[0] != seen[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpointing": True},
        {"deepspeed.settings": "{zero_optimization: {reduce_bucket_size: 1e4}, bf16: {enabled: auto}}"},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_switches_of_speed_and_memory_leave_the_losses(cli, data, tmp_path, settings):
    plain, switched, engines = tmp_path / "plain", tmp_path / "switched", []
    assert cli(*train_words(data, plain, STEADY)).status == 0
    with before_steps(lambda _, engine: engines.append(engine)):
        assert cli(*train_words(data, switched, STEADY | settings)).status == 0
    assert column(switched, "loss") == pytest.approx(column(plain, "loss"), abs=1e-5)
    model, bucket_size = engines[0].model, engines[0].inner.zero_reduce_bucket_size()
    assert model.activation_checkpointing == ("activation_checkpointing" in settings)
    assert ("forward" in vars(model.backbone.layers[0])) == ("compile" in settings)
    assert (bucket_size == 10_000) == ("deepspeed.settings" in settings)


@pytest.mark.parametrize("settings", [{"data.reset_documents": True}, {"model.mixer": "mamba2"}], ids=str)
def test_variants_learn_and_differ(cli, data, finished, tmp_path, settings):
    assert cli(*train_words(data, tmp_path, settings)).status == 0
    losses = column(tmp_path, "loss")
    assert losses[-1] < losses[0] - 0.3
    assert losses != column(finished, "loss")


def test_a_step_reads_the_device_once(cli, data, tmp_path):
    reads, step = Counter(), [0]
    reading = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__format__"}

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in reading:
                caller = next(
                    f.filename for f in traceback.extract_stack()[-2::-1] if "/torch/" not in f.filename
                )
                reads[step[0], "deepspeed" if "/deepspeed/" in caller else "trapezia"] += 1
            return function(*arguments, **(options or {}))

    with Counting(), before_steps(lambda now, _: step.__setitem__(0, now)):
        assert cli(*train_words(data, tmp_path, {"steps": 3, "batch.micro": 2})).status == 0
    assert (reads[2, "trapezia"], reads[2, "deepspeed"]) == (1, 0)


@pytest.mark.parametrize(
    ("stage", "only_the_value"), [(0, False), (0, True), (1, False), (1, True), (2, False), (3, False)]
)
def test_a_non_finite_step_is_logged_and_never_applied(cli, data, finished, tmp_path, stage, only_the_value):
    settings = {"checkpoint.every": 1, "stop_at": 5, "checkpoint.keep": 5, "deepspeed.zero_stage": stage}
    with poisoned([3], only_the_value):
        outcome = cli(*train_words(data, tmp_path, settings))
    assert "Step 3 has a non-finite loss or gradient" in outcome.err
    assert column(tmp_path, "skipped") == [None, None, True, None, None]
    assert (column(tmp_path, "loss")[2], column(tmp_path, "grad_norm")[2]) == (None, None)
    assert column(tmp_path, "lr") == column(finished, "lr")[:5]
    second, third, fourth = (
        (RunFolder(tmp_path).checkpoint(n) / "model.safetensors").read_bytes() for n in (2, 3, 4)
    )
    assert second == third != fourth
    if stage < 3:  # nor does it reach the optimiser
        before, after = (read_state(RunFolder(tmp_path).checkpoint(n) / "deepspeed") for n in (2, 3))
        assert before.pieces
        for name in before.pieces:
            old, new = before.read_optimizer_state(name), after.read_optimizer_state(name)
            assert old["step"] == new["step"] == 2
            assert all(torch.equal(old[key], new[key]) for key in ("exp_avg", "exp_avg_sq"))


def test_logged_time_is_the_whole_wall_clock(cli, data, tmp_path, monkeypatch):
    from trapezia.train import checkpoints, loop

    clock = [0.0]  # Only the work between steps moves it.

    def taking(seconds, work):
        return lambda *given, **named: (clock.__setitem__(0, clock[0] + seconds), work(*given, **named))[1]

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock[0], time=time.time))
    for owner, name, seconds in [
        (checkpoints.Checkpoints, "prune", 1),
        (checkpoints.Checkpoints, "begin_save", 10),
        (Sampler, "validation_batch", 100),
        (loop.Loop, "train_step", 1000),
    ]:
        monkeypatch.setattr(owner, name, taking(seconds, getattr(owner, name)))
    summary = cli(*train_words(data, tmp_path), "--json").json
    assert column(tmp_path, "seconds") == [1000, 1001, 1001, 1001, 1111, 1001, 1001, 1001]
    assert column(tmp_path, "tokens_per_second")[4] == 256 / 1111
    assert summary["pause_seconds"] == {"validation": 100, "save": 10}


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(cli, data, finished, tmp_path):
    words = train_words(
        data, tmp_path, {"checkpoint.every": 1, "checkpoint.keep": 1, "optimizer.max_skipped": 3}
    )
    with poisoned(range(5, 9)):
        assert "The 3 steps up to 7 were all non-finite" in cli(*words).error
        # The count survives a restart.
        assert "The 3 steps up to 7 were all non-finite" in cli(*words).error
    run = RunFolder(tmp_path)
    assert column(tmp_path, "skipped") == [None] * 4 + [True] * 3
    assert not run.finished.exists()
    assert run.divergence() == "The 3 steps up to 7 were all non-finite."
    # The weights of step 4 gave the first NaN, so those of step 3 are the last known to be good.
    assert run.checkpoint_steps()[0] == 3
    assert cli(*words, "--optimizer.max_skipped=4").status == 0
    assert run.divergence() is None


def test_a_run_whose_loss_blows_up_has_diverged_though_it_is_finite(cli, data, finished, tmp_path):
    assert cli(*train_words(data, tmp_path, {"optimizer.lr": 3.0})).status == 0
    assert None not in column(tmp_path, "loss")
    assert "Its loss began at" in RunFolder(tmp_path).divergence()
    assert RunFolder(finished).divergence() is None


@pytest.mark.parametrize(
    ("losses", "diverged"),
    [
        ([11] + [3] * 60 + [7.5] * 39, True),  # it fell back to the unigram's loss
        ([11] + [3] * 60 + [40] * 10 + [3] * 29, False),  # it recovered
        ([11] + [3] * 98 + [9], False),  # one hard batch
        ([0.7] * 50 + [0.01] * 25 + [0.7] * 25, False),  # a curriculum outgrew it
    ],
)
def test_divergence_is_judged_by_where_the_loss_ends(tmp_path, losses, diverged):
    run = RunFolder(tmp_path)
    run.metrics.write_text("".join(json.dumps({"loss": loss}) + "\n" for loss in losses))
    run.finished.touch()
    assert (run.divergence() is not None) == diverged


@pytest.mark.parametrize(("changed", "diverged"), [("data", False), ("optimizer.lr", True)])
def test_a_branch_onto_harder_data_has_not_diverged(tmp_path, changed, diverged):
    run, parent = RunFolder(tmp_path), {"step": 60, "changes": {changed: [1, 2]}, "parent": None}
    run.metrics.write_text("".join(json.dumps({"loss": loss}) + "\n" for loss in [3] * 60 + [7] * 40))
    run.provenance.write_text(json.dumps({"parent": parent}))
    run.finished.touch()
    assert (run.divergence() is not None) == diverged


def test_weights_that_overflow_are_not_saved(cli, data, tmp_path):
    settings = {"optimizer.lr": 1e39, "checkpoint.every": 1}
    assert "weights of step 1 are not finite" in cli(*train_words(data, tmp_path, settings)).error
    assert list((tmp_path / "checkpoints").iterdir()) == []
