"""Tuned arms are compared at their own best cells, with the sweep in view and no more false verdicts."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest, ttest_rel

from support.simulated_runs import IS_THOROUGH, TRIALS, row_of, run_in_memory, simulated_run
from trapezia.eval.measures import Primary
from trapezia.eval.report import figures, verdicts
from trapezia.eval.report.verdicts import VALIDATION_LOG, compare_arms
from trapezia.selection import Candidate, Selection, read_selection, write_selection

RATES = (0.001, 0.003, 0.01)


def final_loss(run):
    return run.folder.read_metrics()[-1]["validation_loss"]


def tuned_arm(folder, arm, gains, seeds=(1, 2, 3), values=RATES, key="lr"):
    """Lay out a tuned arm as a study does. A gain of None diverges. Give its selection and chosen runs."""

    def train(value, gain, seed):
        path = folder / arm / f"cell-{values.index(value)}" / f"seed-{seed}"
        return simulated_run(path, gain or 0, seed, arm=arm, optimizer={key: value})

    tried, candidates = [train(*each, seeds[0]) for each in zip(values, gains, strict=True)], []
    for value, gain, run in zip(values, gains, tried, strict=True):
        if gain is None:
            run.give_up()
        outcome = (None, "It blew up.") if gain is None else (final_loss(run), None)
        candidates.append(Candidate(f"{key}={value}", {f"optimizer.{key}": value}, run.folder.path, *outcome))
    best = int(np.argmin([each.validation or math.inf for each in candidates]))
    chosen = None if gains[best] is None else candidates[best].name
    runs = [tried[best], *(train(values[best], gains[best], seed) for seed in seeds[1:] if chosen)]
    edge = chosen and {0: "lowest", len(values) - 1: "highest"}.get(best)
    edges, paths = {f"optimizer.{key}": edge} if edge else {}, [run.folder.path for run in runs]
    selection = Selection("", arm, seeds[0], "validation_loss", False, candidates, chosen, edges, paths)
    write_selection(folder / arm / "selection.json", selection)
    return folder / arm / "selection.json", runs


def test_each_arm_is_compared_at_its_best_and_an_edge_is_named(cli, tmp_path, monkeypatch):
    panels = {}
    monkeypatch.setattr(
        figures, "line_panel", lambda title, series, *_, **__: panels.update({title: series}) or []
    )
    first, a = tuned_arm(tmp_path, "a", (0.1, 0.3, None))
    second, b = tuned_arm(tmp_path, "b", (0, 0.2, 0.4))
    out = [tmp_path / f"report.{suffix}" for suffix in ("html", "md")]
    report = cli("compare", first, second, *(f"--out={path}" for path in out), "--json").json

    row, expected = row_of(report, VALIDATION_LOG), ttest_rel([*map(final_loss, b)], [*map(final_loss, a)])
    assert [row["low"], row["high"]] == pytest.approx(100 * np.expm1(expected.confidence_interval()))
    assert (row["verdict"], row["baseline_tuned_cell"], row["arm_tuned_cell"]) == (
        "better",
        "lr=0.003",
        "lr=0.01",
    )
    assert (row["baseline_edge"], row["arm_edge"], row["widened_for_tuning"]) == (None, "optimizer.lr", False)
    for text in (report["summary"], *(path.read_text() for path in out)):
        for phrase in ("optimizer.lr of b, 0.01, is at the edge", f"{final_loss(a[0]):.4f}", "diverged"):
            assert phrase in text
        assert "optimizer.lr of a" not in text
    stored = report["groups"][0]["tuning"]
    for series, arm, run in zip(panels["Validation loss in the sweep"], stored, (a[0], b[0]), strict=True):
        tried = [(each["settings"]["optimizer.lr"], each["validation"]) for each in arm["candidates"]]
        assert series.points == [each for each in tried if each[1]]
        assert series.ringed[0][1] == final_loss(run)
    assert cli("compare", *a, *b, "--json").json["differences"] == report["differences"]


def test_a_close_call_widens_the_interval_and_is_named(cli, tmp_path):
    first, a = tuned_arm(tmp_path, "a", (0, 0.2, 0.2001))
    b = [simulated_run(tmp_path / f"b{seed}", 0.3, seed, arm="b") for seed in (1, 2, 3)]
    report = cli("compare", first, *b, "--json").json
    row, plain = row_of(report, VALIDATION_LOG), ttest_rel([*map(final_loss, b)], [*map(final_loss, a)])
    width = np.diff(np.log1p([row["low"] / 100, row["high"] / 100])) / np.diff(plain.confidence_interval())
    assert row["widened_for_tuning"] and width == pytest.approx(math.sqrt(1 + 3 / 3))
    caveats = " ".join(report["groups"][0]["caveats"])
    assert "close call for a:" in caveats and "not tuned equally. Cells tried: a 3, b 1" in caveats


@pytest.mark.parametrize(("gains", "added"), [((0, 0.2, 0.1), 0), ((0, 0.2, 0.2001), 1 / 2)])
def test_a_primary_measure_leaves_out_the_seed_that_tuned(cli, tmp_path, gains, added):
    seeds = 1, 2, 3, 4
    first, a = tuned_arm(tmp_path, "a", gains, seeds)
    b = [simulated_run(tmp_path / f"b{seed}", 0.3, seed, arm="b", optimizer={}) for seed in seeds]
    words = "compare", first, *b, "--json", "--primary", VALIDATION_LOG, "perplexity"
    report = cli(*words).json
    row, plain = row_of(report, VALIDATION_LOG), ttest_rel(*([*map(final_loss, arm[1:])] for arm in (b, a)))
    bounds = np.log1p([row["low"] / 100, row["high"] / 100])
    assert bounds.mean() == pytest.approx(np.mean(plain.confidence_interval()))
    assert np.diff(bounds) / np.diff(plain.confidence_interval()) == pytest.approx(math.sqrt(1 + 3 * added))
    assert (row["units"], row_of(report, verdicts.TRAINING_LOG)["units"]) == (3, 4)
    caveats = " ".join(report["groups"][0]["caveats"])
    assert "primary measure leaves out seed 1" in caveats and "for want of" not in caveats

    b[0].blow_up()  # That seed still counts against an arm.
    assert row_of(cli(*words).json, VALIDATION_LOG)["verdict"] == "diverged"


@pytest.mark.parametrize("more_seeds", [[2], [2, 3, 4]])
def test_a_primary_measure_leaves_out_every_seed_that_tuned(cli, tmp_path, more_seeds):
    seeds, gains = (1, 2, 3, 4), (("a", 0.2), ("b", 0.4))
    (first, a), (second, b) = (tuned_arm(tmp_path, arm, (0, gain, 0), seeds) for arm, gain in gains)
    for path in first, second:
        write_selection(path, replace(read_selection(path), more_seeds=more_seeds))
    report = cli("compare", first, second, "--json", "--primary", VALIDATION_LOG, "perplexity").json
    row = row_of(report, VALIDATION_LOG)
    if len(more_seeds) == 3:
        assert row["verdict"] not in ("better", "worse", "not paired") and row["arm_value"]
    else:
        difference = np.mean([*map(final_loss, b[2:])]) - np.mean([*map(final_loss, a[2:])])
        assert (row["units"], row["change"]) == (2, pytest.approx(100 * np.expm1(difference)))


def test_the_rates_of_all_arms_are_listed_in_rising_order(cli, tmp_path):
    first, _ = tuned_arm(tmp_path, "a", (0, 0.1, 0), seeds=(1,), values=(0.01, 0.02, 0.04))
    second, _ = tuned_arm(tmp_path, "b", (0, 0.1, 0), seeds=(1,), values=(0.005, 0.01, 0.02))
    rows = [
        line.split()[0] for line in cli("compare", first, second).out.splitlines() if line.startswith("lr=")
    ]
    assert rows == ["lr=0.005", "lr=0.01", "lr=0.02", "lr=0.04"]


def test_a_sweep_of_text_values_stays_text_and_one_that_all_diverged_is_reported(cli, tmp_path):
    values = ("<script>$x^$", "*plain*", "https://me:FAKE@example.org")
    first, _ = tuned_arm(tmp_path, "a", (0.2, 0.1, 0), values=values, key="name")
    stored = json.loads(first.read_text())
    stored["candidates"][2]["name"] = "remote"  # A study allows no URL in a name.
    first.write_text(json.dumps(stored))
    second, _ = tuned_arm(tmp_path, "b", (None, None, None))
    report = cli("compare", first, second, "--out", tmp_path / "r.html", "--json").json
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;$x^$" in page and "<script>" not in page and 'alt="Validation loss in the' in page
    assert "FAKE" not in page + json.dumps(report)
    assert {row["verdict"] for row in report["differences"]} == {"diverged"}
    assert "Every cell that was tried for b diverged." in report["summary"]


# Arms that are equal at their best

BOWL = np.array([4.0, 1, 0, 1, 4])
# Each cell's true loss above the best, in standard deviations of a run. Wrong choices cost most in a bowl
# about as deep as the noise, and the tuning seed flatters a flat sweep more than a steep one.
SWEEPS = {"shallow": (2 * BOWL,) * 2, "deeper": (3 * BOWL,) * 2, "flat against steep": (0 * BOWL, 20 * BOWL)}
CASES = [("shallow", 3), ("shallow", 5), ("flat against steep", 3)]
if IS_THOROUGH:
    CASES = [(sweep, seeds) for sweep in ("shallow", "flat against steep") for seeds in (2, 3, 5, 10)]
    CASES += [("deeper", 20)]


def tune_in_memory(random, arm, losses, seeds):
    """The tuning seed's run is the luckiest of the sweep, and counts among the seeds as in a study."""
    tried = 3 + 0.01 * (losses[:, None] + random.normal(size=(len(losses), 2)))
    best = int(tried[:, 1].argmin())
    candidates = [Candidate(str(cell), {}, Path(), loss) for cell, loss in enumerate(tried[:, 1])]
    selection = Selection("", arm, 0, "validation_loss", False, candidates, str(best), {}, [])
    results = [tried[best], *(3 + 0.01 * (losses[best] + random.normal(size=(seeds - 1, 2))))]
    return [run_in_memory(arm, seed, *each, selection) for seed, each in enumerate(results)]


def share_with_a_verdict(sweeps, seeds, trials, primary=None):
    random, found = np.random.default_rng(seeds), 0
    for _ in range(trials):
        arms = zip("ab", sweeps, strict=True)
        runs = [run for each in arms for run in tune_in_memory(random, *each, seeds)]
        (comparison,) = compare_arms(runs, primary)
        rows = comparison.primary_rows if primary else comparison.headline
        found += any(row.verdict in ("better", "worse") for _, row in rows)
    print(f"{seeds} seeds: {found / trials:.1%} of {trials} reports hold a verdict")
    return found / trials


@pytest.mark.slow
@pytest.mark.parametrize(("sweep", "seeds"), CASES)
def test_at_most_one_report_in_twenty_ranks_arms_that_are_equal_at_their_best(sweep, seeds):
    assert share_with_a_verdict(SWEEPS[sweep], seeds, 2 * TRIALS) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [3, 5, 10, 20] if IS_THOROUGH else [5])
@pytest.mark.parametrize("steepness", [2, 20])
def test_a_primary_measure_ranks_them_about_one_time_in_twenty_at_most(steepness, seeds):
    trials, primary = 2 * TRIALS, Primary(VALIDATION_LOG, "perplexity")
    share = share_with_a_verdict((2 * BOWL, steepness * BOWL), seeds, trials, primary)
    assert binomtest(round(share * trials), trials, 0.05, "greater").pvalue > 0.01


@pytest.mark.parametrize("seeds", [5, 10] if IS_THOROUGH else [5])
def test_a_plain_paired_test_would_rank_them_by_the_luck_of_the_tuning(monkeypatch, seeds):
    monkeypatch.setattr(verdicts, "CLOSE_CALL_VARIANCE", 0.0)
    assert share_with_a_verdict(SWEEPS["shallow"], seeds, TRIALS) > 0.06


def test_a_real_difference_between_tuned_arms_is_still_found():
    assert share_with_a_verdict((2 * BOWL, 2 * BOWL + 10), 5, 50) > 0.9
