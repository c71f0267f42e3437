"""State tracking from training to report."""

import csv
import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from scipy.stats import binomtest

import trapezia
from support.training import column, final_weights, run_script
from trapezia.cli.main import main
from trapezia.data.state_tracking import TASKS, TaskBatches, draw_held_out
from trapezia.eval.report.tracking import departures
from trapezia.eval.results import read_result
from trapezia.models.initialise import build_model, start_with_long_memory
from trapezia.runs import DIVERGED, RunFolder
from trapezia.study.config import load_study
from trapezia.study.runs import list_runs
from trapezia.train.config import flatten_config, load_config
from trapezia.train.schedule import learning_rate

SHORT = {
    "steps": 4,
    "batch.size": 8,
    "optimizer.cooldown_steps": 1,
    "task.first_length": 8,
    "task.last_length": 12,
    "task.test_length": 14,
    "task.validation_samples": 40,
    "checkpoint.every": 2,
    "checkpoint.milestone_every": 2,
    "validation.every": 2,
    "model.dynamics": "underdamped",
    "peak_tflops": 1,
    "device": "cpu",
}


def words(run, preset="mod3", **more):
    return [
        "train",
        f"--config={preset}",
        f"--run_dir={run}",
        *(f"--{k}={v}" for k, v in (SHORT | more).items()),
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracking") / "run"
    assert main(words(folder)) == 0
    return folder


@pytest.mark.parametrize("preset", TASKS)
def test_a_packed_step_has_the_loss_of_its_samples_one_by_one(tmp_path, cli, preset):
    assert cli(*words(tmp_path, preset, steps=1, **{"batch.micro": 4})).status == 0
    config = load_config(tmp_path / "config.yaml")
    model, batch = (
        build_model(config.model, config.seed),
        TaskBatches(config.task, 8, config.seed).batch(range(8)),
    )
    losses = [
        -model(torch.from_numpy(inputs[None, :size])).logits[0, -1].log_softmax(-1)[targets[size - 1]].item()
        for inputs, targets, size in zip(batch.inputs, batch.targets, batch.sizes, strict=True)
    ]
    assert column(tmp_path, "loss") == pytest.approx([sum(losses) / 8], abs=1e-5)
    assert column(tmp_path, "tokens") == [batch.sizes.sum()]


def test_a_stopped_run_resumes_exactly_and_only_as_itself(run, tmp_path, cli):
    assert cli(*words(tmp_path, stop_at=3)).status == 75
    assert "task.last_length is 12" in cli(*words(tmp_path, **{"task.last_length": 13})).error
    assert cli(*words(tmp_path)).status == 0
    assert final_weights(tmp_path) == final_weights(run)


def test_validation_and_the_evaluator_count_the_models_right_answers(run, cli, tmp_path):
    model, right = trapezia.load(run, device="cpu"), []
    for block in (0, 1):
        inputs, _ = draw_held_out(TASKS["mod3"], "validation", 14, block, 32)
        right += [
            model(row[None]).logits[0, -1].argmax() == row.sum() % 3 for row in torch.from_numpy(inputs)
        ]
    expected = 100 * (sum(right[:40]).item() / 40 - 1 / 3) / (2 / 3)
    assert column(run, "validation_scaled_accuracy")[-1] == pytest.approx(expected)
    found = cli("eval", "tracking", run, "--lengths", 14, "--samples", 40, "--out", tmp_path, "--json").json
    assert found["scaled_accuracy"] == {"14": pytest.approx(expected)}


def copy_with(run, folder, validation, **settings):
    shutil.copytree(run, folder)
    text = (folder / "config.yaml").read_text()
    for old, new in settings.values():
        assert old in text
        text = text.replace(old, new)
    (folder / "config.yaml").write_text(text)
    records = RunFolder(folder).read_metrics()
    for step, value in validation.items():
        records[step - 1] |= {
            "validation_scaled_accuracy": value,
            "best": step == max(validation, key=validation.get),
        }
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def test_validation_selects_and_only_the_selected_meet_the_test_set(run, tmp_path, cli):
    faster, reseeded, label = (
        ("lr: 0.00072", "lr: 0.001"),
        ("seed: 42", "seed: 43"),
        ("arm: null", "arm: =<b>"),
    )
    # The best single run has the worse rate on average, and step 3 has no checkpoint.
    copy_with(run, tmp_path / "a", {2: 99, 4: 0}, arm=label)
    copy_with(run, tmp_path / "b", {2: 1, 4: 0}, arm=label, seed=reseeded)
    copy_with(run, tmp_path / "c", {2: 60, 3: 100, 4: 50}, arm=label, rate=faster)
    copy_with(run, tmp_path / "d", {2: 55, 4: 55}, arm=label, rate=faster, seed=reseeded)
    outputs = [f"--out={tmp_path}/report.{suffix}" for suffix in ("html", "csv")]
    found = cli("tracking", *(tmp_path / name for name in "abcd"), "--samples", 50, *outputs, "--json").json

    assert [(row["seed"], row["lr"], row["step"]) for row in found["selected"]] == [
        (42, 1e-3, 2),
        (43, 1e-3, 2),  # the earlier of two equal checkpoints
    ]
    tested = {str(path.relative_to(tmp_path).parent) for path in tmp_path.glob("*/eval/*/tracking-test")}
    assert tested == {f"{name}/eval/step-00000002" for name in "acd"}
    best = found["best_of_sweep"]["mod3"]["=<b>"]
    assert (best["run"], best["validation"]) == (str(tmp_path / "a"), 99)
    assert [path.parts[-4] for path in tmp_path.glob("*/eval/*/probe-pairs")] == ["a"]
    assert found["successes"] == {"mod3": {"=<b>": None}}  # Both seeds chose the rate.
    assert found["scaled_accuracy"] == {
        "mod3": {"=<b>": pytest.approx(sum(r["test"] for r in found["selected"]) / 2)}
    }
    page = (tmp_path / "report.html").read_text()
    assert "95.26" in page and "task.last_length" in page and "A selected pair" in page and "=<b>" not in page
    with (tmp_path / "report.csv").open() as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["'=<b>"] * 2

    assert "same seeds" in cli("tracking", *(tmp_path / name for name in "acd")).error
    (tmp_path / "a/finished.json").unlink()
    assert "--unfinished" in cli("tracking", tmp_path / "a").error
    assert "Not trained to the end" in cli("tracking", tmp_path / "a", "--unfinished", "--samples", 1).out
    copy_with(run, tmp_path / "e", {}, arm=label, batch=("size: 8", "size: 16"))
    assert "differ in batch.size" in cli("tracking", tmp_path / "b", tmp_path / "e").error
    copy_with(tmp_path / "b", tmp_path / "f", {})
    assert "same rate and seed" in cli("tracking", tmp_path / "b", tmp_path / "f").error


def test_a_rate_at_which_a_seed_diverged_is_not_chosen(run, tmp_path, cli):
    faster, reseeded = ("lr: 0.00072", "lr: 0.001"), ("seed: 42", "seed: 43")
    copy_with(run, tmp_path / "a", {2: 10, 4: 10})
    copy_with(run, tmp_path / "b", {2: 10, 4: 10}, seed=reseeded)
    copy_with(run, tmp_path / "c", {2: 99}, rate=faster)
    copy_with(run, tmp_path / "d", {}, rate=faster, seed=reseeded)
    (tmp_path / "d/finished.json").unlink()
    shutil.rmtree(tmp_path / "d/checkpoints")
    DIVERGED.write(RunFolder(tmp_path / "d").diverged, {"reason": "Its loss was not finite."})
    found = cli("tracking", *(tmp_path / name for name in "abcd"), "--samples", 1, "--json").json
    assert [row["lr"] for row in found["selected"]] == [7.2e-4, 7.2e-4]
    assert found["diverged"] == {str(tmp_path / "d"): "Its loss was not finite."}
    weights = trapezia.load(run, device="cpu").parameters()
    assert found["selected"][0]["parameters"] == sum(weight.numel() for weight in weights)

    outputs = [f"--out={tmp_path}/report.{suffix}" for suffix in ("html", "csv", "json")]
    assert "diverged" in cli("tracking", tmp_path / "d", *outputs).out
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["scaled_accuracy"] == {"mod3": {"underdamped": None}}
    assert "Its loss was not finite." in (tmp_path / "report.html").read_text()


def test_the_share_that_succeed_is_of_the_further_seeds_and_counts_a_diverged_one(run, tmp_path, cli):
    def report(*more):
        return cli("tracking", tmp_path / "runs", "--samples", 32, "--json", *more).json

    faster = "lr: 0.00072", "lr: 0.001"
    copy_with(run, tmp_path / "runs/slow/seed-1", {2: 5, 4: 5}, seed=("seed: 42", "seed: 1"))
    for seed in range(1, 6):
        folder = tmp_path / f"runs/fast/seed-{seed}"
        copy_with(run, folder, {2: 0, 4: 50}, rate=faster, seed=("seed: 42", f"seed: {seed}"))
    DIVERGED.write(RunFolder(folder).diverged, {"reason": "It blew up."})
    report()
    curves = [read_result(path) for path in tmp_path.glob("runs/*/*/eval/*/tracking-curve")]
    items = [record["item"] for curve in curves for record in curve.records]
    assert len(curves) == 3 and len(set(items)) == len(items)  # No two seeds share a sample of the curve.

    # Plant scores in the stored results, which a second report reads and does not measure again.
    for seed, score in enumerate([100, 90, 89.9, 95], 1):
        path = tmp_path / f"runs/fast/seed-{seed}/eval/step-00000004/tracking-test/result.json"
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(stored | {"summary": {"scaled_accuracy": {"14": score}}}))
    found = report(f"--out={tmp_path}/report.md")
    figures = {name: found[name]["mod3"]["underdamped"] for name in ("successes", "median", "best_of_sweep")}
    exact = binomtest(2, 4).proportion_ci(method="exact")
    assert figures["successes"] == pytest.approx(
        {"count": 2, "seeds": 4, "low": exact.low, "high": exact.high}
    )
    assert figures["median"] == pytest.approx(89.95)
    assert (figures["best_of_sweep"]["seed"], figures["best_of_sweep"]["test"]) == (1, 100)
    assert [row["test"] for row in found["selected"]] == [100, 90, 89.9, 95, None]
    assert [row["samples"] for row in found["selected"]] == [32, 8, 8, 8, None]
    page = (tmp_path / "report.md").read_text()
    assert all(text in page for text in ("2 of 4", "7%, 93%", "89.90", "It blew up."))


def test_a_run_of_an_earlier_version_keeps_its_checkpoint_and_is_tested_afresh(run, tmp_path, cli):
    copy_with(run, tmp_path / "run", {2: 50, 4: 50})
    metrics = tmp_path / "run/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"best"', '"unknown"'))
    words = "tracking", tmp_path / "run", "--samples", 8, "--json"
    assert cli(*words).json["selected"][0]["step"] == 4

    path = tmp_path / "run/eval/step-00000004/tracking-test/result.json"
    stored = json.loads(path.read_text())
    stored["data"]["fingerprint"], stored["summary"]["scaled_accuracy"] = "mod3/test", {"14": 1234}
    path.write_text(earlier := json.dumps(stored))
    assert cli(*words).json["selected"][0]["test"] <= 100 and path.read_text() == earlier


def test_runs_of_two_mixer_codes_are_not_one_sweep(run, tmp_path, cli):
    for name, settings in (("a", {}), ("b", {"seed": ("seed: 42", "seed: 43")})):
        copy_with(run, tmp_path / name, {}, **settings)
        stored = tmp_path / name / "run.json"
        stored.write_text(json.dumps(json.loads(stored.read_text()) | {"mixer_code": {"mine": name}}))
    assert "mixer code changed between" in cli("tracking", tmp_path / "a", tmp_path / "b").error


def test_a_later_rank_helps_to_test_and_leaves_the_report_to_the_first(run, tmp_path, cli, monkeypatch):
    copy_with(run, tmp_path / "run", {})
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert cli("tracking", tmp_path / "run", "--samples", 33, "--out", tmp_path / "report.csv").status == 0
    assert list(tmp_path.glob("run/eval/*/tracking-test/unfinished/*/rank-1-*"))
    assert not (tmp_path / "report.csv").exists()


def test_the_pairs_probe_reads_the_turns_that_the_weights_give(run, cli, tmp_path):
    model = trapezia.load(run, device="cpu").requires_grad_(False)
    block = model.backbone.layers[0]
    projected = block.mixer.in_proj(block.norm(model.backbone.embedding.weight[:2]))
    steps = torch.nn.functional.softplus(projected[:, -22:-20] + block.mixer.dt_bias)
    degrees = 180 * projected[:, None, -16:].tanh() * steps[..., None]
    misses = torch.maximum(degrees[0].abs(), (degrees[1].abs() - 120).abs())

    found = cli("probe", "pairs", run, "--out", tmp_path, "--json").json
    assert divmod(misses.argmin().item(), 16) == (found["head"], found["pair"])
    assert list(found["degrees"].values()) == pytest.approx(
        degrees[:, found["head"], found["pair"]], abs=1e-3
    )
    assert (tmp_path / "pairs.svg").read_text().count("<svg") == 1


def test_the_wrong_kind_of_run_is_refused(finished, data, tmp_path, cli):
    assert "not trained on a state-tracking task" in cli("eval", "tracking", finished).error
    assert "trapezia compare" in cli("tracking", finished).error
    assert "Keep one" in cli(*words(tmp_path, **{"data.path": data})).error
    assert cli(*words(tmp_path, steps=1, **{"model.dynamics": "critical"})).status == 0
    assert "cannot spell" in cli("generate", tmp_path, "--prompt", "1×1").error
    assert "has no phase" in cli("probe", "pairs", tmp_path).error


def test_the_papers_schedule():
    optimizer = load_config("mod3").optimizer
    rates = {step: learning_rate(optimizer, step, 10_000) for step in (250, 500, 8250, 9000, 9500, 10_000)}

    def main_cosine(step):
        return 7.2e-4 * math.cos(math.pi / 2 * (step - 500) / 15_500) ** 2

    expected = [3.6e-4, 7.2e-4, 3.6e-4, main_cosine(9000), main_cosine(9000) / 2, 1e-6]
    assert list(rates.values()) == pytest.approx(expected, abs=1e-6)
    assert rates[10_000] == pytest.approx(1e-6)


@pytest.mark.parametrize("settings", [{}, {"model.decay_activation": "softplus"}, {"model.mixer": "mamba2"}])
def test_a_long_memory_start_gives_the_asked_decay(settings):
    model, seen = build_model(load_config("mod3", {"model.vocab_size": 3, **settings}).model, 0), []
    start_with_long_memory(model, step=1.5, decay=0.01)
    model(torch.tensor([[0, 1, 2]]), intervention=lambda scan, *call: seen.append(call[0]) or scan(*call[:2]))
    torch.testing.assert_close(
        -seen[0].log_decay / seen[0].dt, torch.full((1, 3, 2), 0.01), rtol=1e-3, atol=0
    )
    assert 1 < seen[0].dt.mean() < 2


def test_the_study_presets_are_the_full_sweep_and_one_recipe_for_all():
    study = load_study("tracking-paper")
    assert (study.sweep_seeds, study.further_seeds) == ((42, 43), tuple(range(44, 54)))
    paper = [flatten_config(run.config) for run in list_runs(replace(study, seeds=(42,)))]
    assert len(paper) == 3 * 7 * 8 and not any(map(departures, paper))
    rates = sorted({config["optimizer.lr"] for config in paper})
    assert rates == pytest.approx(torch.logspace(-4, -2, 8).tolist(), rel=2e-3)

    quick = [flatten_config(run.config) for run in list_runs(load_study("tracking-quick", {"seeds": [1]}))]
    varying = {key for key in quick[0] if len({str(config[key]) for config in quick}) > 1}
    assert varying == {"arm", "group", "task.name", "model.mixer", "model.dynamics", "model.rope_fraction"}


@pytest.mark.slow
def test_two_ranks_give_the_losses_and_validation_of_one(run, tmp_path):
    scenes = {
        str(stage): (words(tmp_path / str(stage), **{"deepspeed.zero_stage": stage}), []) for stage in (1, 3)
    }
    # A step's longest sample has no padding and the others have, so one rank alone may need resets.
    mamba2 = {"model.mixer": "mamba2", "model.dynamics": "rotary", "batch.size": 2}
    assert main(words(tmp_path / "one", **mamba2)) == 0
    run_script(tmp_path / "script", scenes | {"mamba2": (words(tmp_path / "two", **mamba2), [])})
    for name in ("loss", "grad_norm"):
        assert column(tmp_path / "two", name) == pytest.approx(column(tmp_path / "one", name), rel=1e-4)
    for stage in scenes:
        for name in ("loss", "validation_scaled_accuracy"):
            assert column(tmp_path / stage, name) == pytest.approx(column(run, name), abs=1e-5)


@pytest.mark.slow
def test_a_short_study_learns_parity_with_rotation_and_not_without(tmp_path, cli):
    changes = [
        "arms={no_rotation: {model.rope_fraction: 0}, rotary: {}}",
        *("grid.task=parity", "seeds=[1,2,3,4,5]"),
        *(
            "train.steps=700",
            "train.task.ramp_steps=500",
            "train.task.last_length=32",
            "train.task.test_length=32",
        ),
    ]
    assert cli("study", "--config", "tracking-quick", "--out", tmp_path, "--set", *changes).status == 0
    # One seed's score would turn on the processor's rounding.
    scores = json.loads((tmp_path / "report.json").read_text())["median"]["parity"]
    assert scores["rotary"] > 80 and scores["no_rotation"] < 15
