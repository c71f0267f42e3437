"""A verdict needs seeds, sound runs, one corpus and one code, and has its budget beside it."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from support.prepared import dataset_of
from support.simulated_runs import row_of, simulated_run
from trapezia.data.sampler import Sampler, open_set
from trapezia.eval.report.runs import History, RunRecord
from trapezia.eval.report.verdicts import compare_arms
from trapezia.models.config import ModelConfig
from trapezia.models.initialise import build_model

FORMATS = ("html", "md", "csv", "json")
MODEL = {"vocab_size": 64, "d_model": 32, "n_layers": 1, "d_mlp": 0, "d_state": 16, "head_dim": 16}


def arm(folder, name, gain=0.0, seeds=(1, 2, 3), **config):
    return [simulated_run(folder / f"{name}{seed}", gain, seed, arm=name, **config) for seed in seeds]


def verdicts(report, of=None):
    return {row["verdict"] for row in report["differences"] if of in (None, row["arm"])}


def caveats(report):
    return "\n".join(report["groups"][0]["caveats"])


def written(cli, runs, folder, formats=FORMATS):
    """The terminal's text and every file's."""
    shown = cli("compare", *runs, *(f"--out={folder}/report.{suffix}" for suffix in formats)).out
    return {"terminal": shown} | {each: (folder / f"report.{each}").read_text() for each in formats}


def lucky_run(random, name, seed, gain=0.0):
    """A seed shifts a run's losses by far more than its batches vary, and each measure by its own amount."""
    steps, (training, validation) = np.arange(1.0, 41), 3 - gain + random.normal(0, 0.03, 2)
    history = History(steps, 1000 * steps, training + random.normal(0, 0.002, 40), {40: validation})
    return RunRecord(f"{name}{seed}", Path(), {}, {"arm": name, "seed": seed, "steps": 40}, {}, history)


def share_with_a_verdict(reports, seeds, gain=0.0):
    """Of reports on three arms. The measures are independent, which is the worst case for Holm's method."""
    random, found = np.random.default_rng([len(each) for each in seeds]), 0
    for _ in range(reports):
        gains = zip("abc", (0, gain, gain), seeds, strict=True)
        (comparison,) = compare_arms(
            [lucky_run(random, name, seed, by) for name, by, own in gains for seed in own]
        )
        found += any(row.verdict in ("better", "worse") for _, row in comparison.headline)
    return found / reports


@pytest.mark.parametrize(
    "seeds",
    [*([range(count)] * 3 for count in (1, 2, 3, 5)), [range(5), range(5, 8), range(8, 11)]],
    ids=["1", "2", "3", "5", "unpaired"],
)
def test_at_most_one_report_in_twenty_ranks_identical_arms(seeds):
    share = share_with_a_verdict(1000, seeds)
    print(f"{share:.1%} of the reports hold a verdict")
    assert share <= (0.05 if len(seeds[0]) > 1 else 0)


def test_a_real_difference_is_still_found():
    assert share_with_a_verdict(50, [range(5)] * 3, gain=0.12) > 0.9


def test_one_checkpoint_is_judged_over_items_and_two_are_not(cli, tmp_path):
    run = simulated_run(tmp_path / "run")
    run.pg19(model={"fingerprint": "one"})
    run.gain -= 0.1
    run.pg19(name="removed", intervention="removal", model={"fingerprint": "one"})
    run.pg19(name="other", model={"fingerprint": "another", "tokens": 5000})
    plain, removed, other = (run.folder.evaluation(40) / name for name in ("pg19", "removed", "other"))
    report = cli("compare", plain, removed, other, "--json").json
    assert (verdicts(report, "removed"), verdicts(report, "other")) == ({"worse"}, {"one seed"})
    assert report["differences"][1]["arm_tokens"] == 5000


@pytest.mark.parametrize(("source", "verdict"), [("/first", "better"), ("/second", "one seed")])
def test_seeds_of_fine_tuning_do_not_rank_the_models_that_they_start_from(cli, tmp_path, source, verdict):
    runs = arm(tmp_path, "a", init_from="/first") + arm(tmp_path, "b", 0.2, init_from=source)
    assert verdicts(cli("compare", *runs, "--json").json) == {verdict}


@pytest.mark.parametrize("ending", ["finite", "not finite"])
def test_a_diverged_run_gets_no_verdict_and_the_rest_is_reported(cli, tmp_path, ending):
    runs = arm(tmp_path, "a") + arm(tmp_path, "b", 0.2) + arm(tmp_path, "wild", 0.2, seeds=(1, 2))
    runs.append(
        simulated_run(tmp_path / "wild3", -700, 3, reached=40 if ending == "finite" else 3, arm="wild")
    )
    for run in runs if ending == "finite" else runs[:-1]:
        run.pg19()
    if ending == "finite":
        runs[-1].edit_step(1, loss=8.0)
    else:
        runs[-1].give_up()
    texts = written(cli, runs, tmp_path, ("md", "json"))
    report = json.loads(texts["json"])
    assert (verdicts(report, "b"), verdicts(report, "wild")) == ({"better"}, {"diverged"})
    assert all(row["arm_value"] < 100 for row in report["differences"])
    assert {row["units"] for row in report["differences"] if row["arm"] == "wild"} == {2}
    reason = report["groups"][0]["arms"][2]["runs"][2]["diverged"]
    assert reason in texts["terminal"] and "Runs that diverged" in texts["md"]
    assert "before the end of training" not in caveats(report)


def test_a_report_is_written_when_every_run_diverged(cli, tmp_path):
    runs = [
        simulated_run(tmp_path / name, reached=reached, arm=name) for name, reached in (("a", 0), ("b", 3))
    ]
    for run in runs:
        run.give_up()
    assert verdicts(json.loads(written(cli, runs, tmp_path)["json"])) == {"diverged"}


def test_a_run_that_is_still_under_way_can_have_blown_up(cli, tmp_path):
    runs = arm(tmp_path, "a", reached=30) + arm(tmp_path, "b", reached=30)
    for run in runs[3:]:
        run.blow_up()
    report = cli("compare", *runs, "--json").json
    assert {(row["verdict"], row["arm_value"]) for row in report["differences"]} == {("diverged", None)}


@pytest.mark.parametrize(("loss", "verdict"), [(12, "worse"), (700, "diverged"), (math.nan, "diverged")])
def test_an_absurd_result_is_no_evidence_and_a_bad_one_is(cli, tmp_path, loss, verdict):
    plain, failing = arm(tmp_path, "a"), arm(tmp_path, "b", 0.2)
    for run in plain + failing:
        records = run.pg19()
        if run in failing:
            records = [each | {"nll": 100 * loss} if each["length"] == 8000 else each for each in records]
            run.result("pg19", records, protocol={"name": "strided"})
    report = cli("compare", *plain, *failing, "--json").json
    assert [row_of(report, "pg19", f"perplexity/{n}")["verdict"] for n in (2000, 8000)] == ["better", verdict]


def test_the_verdict_says_that_an_arm_saw_four_times_the_tokens(cli, tmp_path):
    common = {"model": MODEL, "data": {"context": 2048}}
    runs = arm(tmp_path, "a", step_tokens=1000, **common)
    runs += arm(tmp_path, "b", 0.2, step_tokens=4000, batch={"size": 32}, **common)
    texts = written(cli, runs, tmp_path, ("md", "json"))
    row = row_of(json.loads(texts["json"]), "metrics/validation_loss")
    parameters = sum(each.numel() for each in build_model(ModelConfig(**MODEL), 0).parameters())
    assert (row["verdict"], row["unequal"]) == ("better", "4× the tokens, 4× the FLOPs")
    assert (row["baseline_tokens"], row["arm_tokens"], row["arm_parameters"]) == (40_000, 160_000, parameters)
    assert (
        1 < row["arm_flops"] / (6 * parameters * 160_000) < 10
    )  # the scan is much of so small a model's work
    for text in (texts["terminal"], texts["md"]):
        for phrase in (
            "better (4× the tokens)",
            "b had 4× the tokens",
            f"{parameters:,}",
            "batch.size (8 vs 32)",
        ):
            assert phrase in " ".join(text.split())


def test_a_users_mixer_is_costed_from_what_its_run_stored(cli, tmp_path):
    runs = arm(tmp_path, "a", seeds=[1], model=MODEL | {"mixer": "absent:Mixer"})
    runs += arm(tmp_path, "b", 0.1, seeds=[1], model=MODEL | {"mixer": "absent:Other"})
    assert row_of(cli("compare", *runs, "--json").json, "metrics/loss")["arm_parameters"] is None
    for run, size in zip(runs, (1000, 1500), strict=True):
        run.store(parameters=size, flops_per_token=6000, epochs=2.5)
    report = cli("compare", *runs, "--json").json
    assert row_of(report, "metrics/loss")["unequal"] == "1.5× the parameters"
    assert "a (2.50 epochs), b (2.50 epochs)" in caveats(report)


def test_epochs_that_a_run_did_not_store_come_from_its_data(cli, tmp_path):
    folder = tmp_path / "set"
    dataset_of(folder, range(5000), 5000, validation_tokens=1000)
    sampler = Sampler([open_set(folder)], context=16, seed=1)
    data = {"path": str(folder), "context": 16}
    run = simulated_run(tmp_path / "run", fingerprint=sampler.fingerprint, data=data, batch={"size": 4096})

    def epochs():
        return cli("compare", run, "--json").json["groups"][0]["arms"][0]["epochs"]

    assert epochs() == pytest.approx(40 * 4096 * 16 / 4000, rel=0.02)
    run.store(data_fingerprint="what the folder held before")
    assert epochs() is None
    shutil.rmtree(folder)
    assert epochs() is None


def test_lengths_beyond_the_trained_context_are_marked(cli, tmp_path):
    runs = [simulated_run(tmp_path / name, data={"context": 2048}) for name in "ab"]
    for run in runs:
        run.pg19()
        run.corpus()
        run.result("probe state", [], protocol={"lengths": [4096]})
    report = cli("compare", *runs, "--json").json
    assert {
        (row["evaluation"], row["measure"]) for row in report["differences"] if row["beyond_context"]
    } == {
        ("pg19", "perplexity/8000"),
        *(("corpus", f"perplexity{bin}") for bin in ("", "/2048-3072", "/3072-4096")),
    }
    shown = cli("compare", *runs).out
    assert "at 8K †" in shown and "at 2K †" not in shown and "trained context of 2,048" in shown
    assert "Probe state: inputs are longer than the trained context." in shown


def test_across_tokenizers_bits_per_byte_stand_in_place_of_perplexity(cli, tmp_path):
    """The small tokens are easier to predict, and cost more for each byte."""
    runs = []
    for name, nll, size in (("large", 3.0, 4), ("small", 2.0, 2)):
        runs.append(simulated_run(tmp_path / name, fingerprint=name, data={"path": name}))
        window = {"length": 2000, "start": 0, "nll": 100 * nll, "tokens": 100, "bytes": 100 * size}
        for step in (20, 40):
            records = [window | {"item": str(book), "book": book} for book in range(3)]
            runs[-1].result("pg19", records, step=step, tokenizer=name)
    texts = written(cli, runs, tmp_path, ("html", "json"))
    report = json.loads(texts["json"])
    row = row_of(report, "pg19", "perplexity/2000")
    expected = [0.75 / math.log(2), 1 / math.log(2)]
    assert [row["baseline_bits_per_byte"], row["arm_bits_per_byte"]] == pytest.approx(expected)
    assert {(row["baseline_value"], row["arm_value"]) for row in report["differences"]} == {(None, None)}
    assert "bits per byte at 2K" in texts["terminal"] and f"{expected[1]:.4f}" in texts["terminal"]
    assert 'alt="Bits per byte by length"' in texts["html"] and 'alt="Perplexity' not in texts["html"]


@pytest.mark.parametrize(
    ("facts", "factor"),
    [({"data_fingerprint": "edited"}, "training data"), ({"mixer_code": {"mine": "edited"}}, "mixer code")],
)
def test_runs_of_two_corpora_or_two_codes_are_neither_pooled_nor_ranked(cli, tmp_path, facts, factor):
    common = {"data": {"path": "/set"}, "model": {"mixer": "mine:Mixer"}}
    runs = arm(tmp_path, "a", **common) + arm(tmp_path, "b", 0.2, **common)
    for run in runs:
        run.store(mixer_code={"mine": "first"})
        run.pg19()
    runs[2].store(**facts)
    report = cli("compare", *runs[:3], "--json").json
    assert [len(each["runs"]) for each in report["groups"][0]["arms"]] == [2, 1]
    assert f"are not pooled: they differ in {factor}" in caveats(report)
    for run in runs[3:]:
        run.store(**facts)
    report = cli("compare", *runs[:2], *runs[3:], "--json").json
    assert verdicts(report) == {"not paired"} and f"the {factor} changed between" in caveats(report)


def test_an_arm_on_other_data_by_design_is_ranked(cli, tmp_path):
    runs = arm(tmp_path, "a", data={"path": "/web"})
    runs += arm(tmp_path, "b", 0.2, fingerprint="other", data={"path": "/books"})
    for run in runs:
        run.pg19()
    report = cli("compare", *runs, "--json").json
    assert row_of(report, "pg19", "perplexity/2000")["verdict"] == "better"
    assert row_of(report, "metrics/validation_loss")["arm_value"] is not None


@pytest.mark.parametrize(
    ("other", "arms"),
    [
        ({"optimizer": {"lr": 2}}, 2),
        ({"batch": {"size": 8, "micro": 2}, "backend": "triton"}, 1),
        ({"optimizer": {"lr": 1, "added_since": 0}}, 1),
    ],
)
def test_a_label_pools_only_runs_of_one_recipe(cli, tmp_path, other, arms):
    recipe = {"optimizer": {"lr": 1}}
    runs = arm(tmp_path, "a", seeds=[1], **recipe) + arm(tmp_path, "a", seeds=[2], **recipe | other)
    assert len(cli("compare", *runs, "--json").json["groups"][0]["arms"]) == arms


@pytest.mark.parametrize(("mixer", "rounding"), [("mamba2", 1e-4), ("mine:Mixer", 0)])
def test_arms_whose_settings_had_no_effect_are_not_called_equal(cli, tmp_path, mixer, rounding):
    runs = arm(tmp_path, "a", model={"mixer": mixer, "rope_fraction": 0})
    runs += arm(tmp_path, "b", rounding, model={"mixer": mixer, "rope_fraction": 0.5})
    report = cli("compare", *runs, "--json").json
    assert verdicts(report) == {"identical runs"}
    assert "model.rope_fraction had no effect" in caveats(report)


def test_another_optimiser_is_another_arm_although_the_default_one_is_not_stored(cli, tmp_path):
    runs = arm(tmp_path, "a", seeds=[1], optimizer={"lr": 1})
    runs += arm(tmp_path, "a", seeds=[2], optimizer={"lr": 1, "name": "mine:Lion"})
    (group,) = cli("compare", *runs, "--json").json["groups"]
    assert len(group["arms"]) == 2
    assert list(group["differing_settings"]["optimizer.name"].values()) == [["adamw"], ["mine:Lion"]]


def test_no_secret_from_settings_reaches_a_report(cli, tmp_path):
    runs = []
    for name in "ab":
        secret = f"FAKE{name}"
        settings = {
            "deepspeed": {
                "settings": {"comet": {"api_key": secret, "workspace": [secret]}, "dump_state": True}
            },
            "model": {"mixer": "mine:Mixer", "mixer_options": {"hf_token": secret, "key": f"kind-{name}"}},
            "probe": {"data": f"https://me:{secret}@example.org/books?signature={secret}"},
            "init_from": f"hf_{secret * 7}",
        }
        runs.append(simulated_run(tmp_path / name, **settings))
        runs[-1].pg19(data={"source": settings["probe"]["data"], "fingerprint": "d"})
    assert "FAKE" in yaml.safe_load(runs[0].folder.config.read_text())["init_from"]
    texts = written(cli, runs, tmp_path)
    assert not [name for name, text in texts.items() if "FAKE" in text]
    assert "kind-a vs kind-b" in " ".join(texts["terminal"].split()) and "example.org" in texts["html"]
