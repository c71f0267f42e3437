"""`aperture report`, on results whose accuracies are chosen."""

import csv
import json
import shutil

import numpy as np
import pytest
from scipy.stats import ttest_rel

from support.simulated_runs import row_of, simulated_run

CONDITIONS = ("similarity", "grid", "shuffled", "permuted-widths")
# Of 100 streams, how many each of three seeds gets right under each condition.
RIGHT = {
    "exact": [(90, 93, 91), (70, 75, 66), (8, 9, 7), (80, 85, 79)],
    "centre": [(91, 90, 89), (80, 86, 75), (9, 8, 8), (91, 90, 89)],
    "index": [(40, 42, 38), (60, 50, 55), (7, 9, 10), (40, 42, 38)],
}


def scored_run(path, arm, seed, right, conditions=CONDITIONS, task="onset", label=None, **fields):
    run = simulated_run(path, seed=seed, arm=label or arm, model={"readout": arm})
    records = [
        {"item": name, "condition": name, "answers": [1] * 100, "predictions": [1] * n + [0] * (100 - n)}
        for name, n in zip(conditions, right, strict=True)
    ]
    run.result(
        "aperture", records, protocol={"task": task, "split": "test", "conditions": conditions}, **fields
    )
    return run


@pytest.fixture
def runs(tmp_path):
    return [
        scored_run(tmp_path / arm / str(seed), arm, seed, right)
        for arm, by_condition in RIGHT.items()
        for seed, right in enumerate(zip(*by_condition, strict=True))
    ]


def test_contrasts_are_paired_t_tests_with_holm_s_correction_in_two_families(cli, runs):
    report = cli("aperture", "report", *runs, "--json").json
    assert report["kind"] == "aperture"
    rows = {(row["condition"], row["against"]): row for row in report["contrasts"]}
    sides = {(CONDITIONS[i], arm): (RIGHT["exact"][i], RIGHT[arm][i]) for i in (0, 1) for arm in RIGHT}
    sides = {key: value for key, value in sides.items() if key[1] != "exact"}
    sides |= {(CONDITIONS[i], arm): (own[0], own[i]) for i in (2, 3) for arm, own in RIGHT.items()}
    assert rows.keys() == sides.keys()
    for key, (first, second) in sides.items():
        row = rows[key]
        assert (row["value"], row["against_value"]) == pytest.approx((np.mean(first), np.mean(second)))
        if first == second:
            assert row["verdict"] == "equal"
            continue
        test = ttest_rel(first, second)
        assert (row["low"], row["high"], row["p_value"]) == pytest.approx(
            (*test.confidence_interval(), test.pvalue)
        )
    for family in (("similarity", "shuffled"), ("grid", "permuted-widths")):
        own = sorted((row for key, row in rows.items() if key[0] in family), key=lambda row: row["p_value"])
        stepped = np.maximum.accumulate([(5 - rank) * row["p_value"] for rank, row in enumerate(own)])
        assert [row["p_holm"] for row in own] == pytest.approx(stepped.clip(max=1))
    verdicts = [
        rows[key]["verdict"]
        for key in (("similarity", "index"), ("similarity", "centre"), ("grid", "centre"))
    ]
    assert verdicts == ["better", "unclear", "worse"]
    assert report["evaluations"]["aperture"]["by_seed"]["index"]["grid"] == pytest.approx(
        {"0": 60, "1": 50, "2": 55}
    )


def test_every_format_is_written_and_published_figures_are_labelled(cli, runs, tmp_path):
    paths = [tmp_path / f"report.{suffix}" for suffix in ("html", "md", "csv", "json")]
    shown = cli("aperture", "report", *runs, *(word for path in paths for word in ("--out", path))).out
    page, markdown, table, data = (path.read_text() for path in paths)
    assert "data:image/svg+xml" in page and (tmp_path / "report-figures/001.svg").is_file()
    assert "| here | published |" in markdown
    (line,) = (line for line in shown.splitlines() if line.startswith("exact minus centre"))
    assert "+1.33 pt" in line and line.endswith("-0.20 pt, unresolved")
    changes = [float(row["change"]) for row in csv.DictReader(table.splitlines())]
    assert changes == [row["change"] for row in json.loads(data)["contrasts"]]


def test_one_seed_gives_intervals_over_streams_and_says_so(cli, tmp_path):
    rates = {"conditions": ("8fps", "32fps", "shuffled"), "task": "rate"}
    run = scored_run(tmp_path / "a", "rms", 1, (95, 61, 12), label="<b>mine", **rates)
    outcome = cli("aperture", "report", run, "--out", tmp_path / "report.html")
    assert "100 streams" in outcome.out and "One seed" in outcome.out
    assert ["rms", "at", "32", "fps", "61.0", "99.7"] in [line.split() for line in outcome.out.splitlines()]
    assert "<b>mine" not in (tmp_path / "report.html").read_text()


def test_a_run_without_a_result_is_named_and_other_streams_are_refused(cli, runs, tmp_path):
    lacking = simulated_run(tmp_path / "index/3", seed=3, arm="index", model={"readout": "index"})
    assert "index/3 left out" in cli("aperture", "report", *runs, lacking).out
    assert "no result of" in cli("aperture", "report", lacking).error
    other = scored_run(tmp_path / "other", "ppe", 0, (1, 1, 1, 1), data={"fingerprint": "other"})
    assert "used different data" in cli("aperture", "report", *runs, other).error


def test_one_seed_ranks_no_arms_and_still_tests_a_model_against_itself(cli, runs):
    report = cli("aperture", "report", runs[0], runs[6], "--json").json
    verdicts = {(row["condition"], row["against"]): row["verdict"] for row in report["contrasts"]}
    assert (verdicts["similarity", "index"], verdicts["shuffled", "index"]) == ("one seed", "better")
    assert "model.readout (exact vs index)" in report["evaluations"]["aperture"]["settings"]


@pytest.mark.parametrize(
    ("diverged", "expected"),
    [([8], ["unclear", "diverged"]), ([0, 1, 2], ["diverged", "diverged"]), (range(9), [])],
    ids=["one seed", "the first arm", "all"],
)
def test_diverged_runs_are_listed_and_the_rest_is_reported(cli, runs, tmp_path, diverged, expected):
    for index in diverged:
        runs[index].give_up()
        shutil.rmtree(runs[index].folder.path / "eval")
    paths = [tmp_path / f"report.{suffix}" for suffix in ("html", "csv", "json")]
    assert "not finite" in cli("aperture", "report", *runs, *(f"--out={path}" for path in paths)).out
    report = json.loads(paths[2].read_text())
    assert [row["verdict"] for row in report["contrasts"] if row["condition"] == "similarity"] == expected
    assert len(report["diverged"]) == paths[0].read_text().count("were not finite") == len(diverged)


def test_compare_reads_the_same_records(cli, runs):
    row = row_of(cli("compare", *runs[:6], "--json").json, "aperture", "accuracy/grid")
    assert row["change"] == pytest.approx(10)
