"""A measure that was named beforehand leads the report, and is judged by its own 95% interval."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from support.simulated_runs import row_of, simulated_run
from trapezia.eval.report.verdicts import VALIDATION_LOG

VALIDATION = "--primary", VALIDATION_LOG, "perplexity"
JUST_CLEAR = -0.01 + 0.0044 * np.array([-2, -1, 0, 1, 2])  # The paired t test gives a p of 0.032.


def make_arm(folder, arm, differences=(0,) * 5):
    runs = [simulated_run(folder / f"{arm}{seed}", seed=seed, arm=arm) for seed in range(len(differences))]
    for run, difference in zip(runs, differences, strict=True):
        run.edit_step(run.steps, validation_loss=3 + difference)
    return runs


@pytest.mark.parametrize(("shift", "verdict"), [(0, "better"), (0.0015, "unclear"), (0.02, "worse")])
def test_the_verdict_is_that_of_the_interval_alone(cli, tmp_path, shift, verdict):
    runs = *make_arm(tmp_path, "a"), *make_arm(tmp_path, "b", JUST_CLEAR + shift)
    row = row_of(cli("compare", *runs, *VALIDATION, "--json").json, VALIDATION_LOG)
    expected = ttest_1samp(JUST_CLEAR + shift, 0)
    assert (row["family"], row["verdict"]) == ("primary", verdict)
    assert row["p_holm"] == pytest.approx(expected.pvalue)
    assert [row["low"], row["high"]] == pytest.approx(100 * np.expm1(expected.confidence_interval()))
    assert (row["low"] * row["high"] > 0) == (verdict != "unclear")
    assert row_of(cli("compare", *runs, "--json").json, VALIDATION_LOG)["verdict"] == "unclear"


def test_a_named_arm_is_tested_alone_and_otherwise_the_arms_share_the_level(cli, tmp_path):
    runs = (
        *make_arm(tmp_path, "a"),
        *make_arm(tmp_path, "b", JUST_CLEAR + 0.01),
        *make_arm(tmp_path, "c", JUST_CLEAR),
    )

    def judge(*arm):
        report = cli("compare", *runs, *VALIDATION, *arm, "--json").json
        rows = [row for row in report["differences"] if row["family"] == "primary"]
        return {row["arm"]: row["verdict"] for row in rows}, report["summary"]

    verdicts, summary = judge("c")
    assert verdicts == {"c": "better"} and summary.startswith("Primary measure: c is better than a.")
    verdicts, summary = judge()
    assert verdicts == {"b": "unclear", "c": "unclear"} and "corrected for the other arms" in summary


def test_every_format_leads_with_it_even_if_it_is_a_detail(cli, tmp_path):
    runs = []
    for arm, gain in (("a", 0), ("b", 0.1)):
        runs += [simulated_run(tmp_path / f"{arm}{seed}", gain, seed, arm=arm) for seed in (1, 2, 3)]
    for run in runs:
        run.corpus()
    out = [tmp_path / f"report.{suffix}" for suffix in ("html", "md")]
    words = *(f"--out={path}" for path in out), "--primary", "corpus", "perplexity/0-1024"
    summary = cli("compare", *runs, *words, "--json").json["summary"]
    for text in (summary, *(path.read_text() for path in out)):
        phrases = (
            "Primary measure: b is better",
            "Positions 0 to 1,024",
            "Secondary measures: b",
            "Validation: ",
        )
        places = [text.index(phrase) for phrase in phrases]
        assert places == sorted(places) and "1,024 (primary)" in text


def test_one_seed_still_ranks_nothing(cli, tmp_path):
    runs = [simulated_run(tmp_path / arm, gain, arm=arm) for arm, gain in (("a", 0), ("b", 0.1))]
    for run in runs:
        run.pg19()
    report = cli("compare", *runs, "--primary", "pg19", "perplexity/2000", "--json").json
    assert report["summary"].startswith("Primary measure: One seed cannot rank b against a.")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pg19", "takes EVALUATION MEASURE [ARM]"),
        ("pg-19 perplexity/2000", "evaluation is pg-19, and must be one of: metrics/loss,"),
        ("pg19 perplexity", "must be one of: perplexity/2000, perplexity/8000."),
        ("pg19 perplexity/2000 a", "arm is a, and must be one of: b."),
    ],
)
def test_a_name_that_matches_nothing_is_refused(cli, tmp_path, words, message):
    runs = [simulated_run(tmp_path / arm, arm=arm) for arm in "ab"]
    for run in runs:
        run.pg19()
    assert message in cli("compare", *runs, "--primary", *words.split()).error


def test_a_divergence_that_leaves_no_result_is_reported_and_not_refused(cli, tmp_path):
    runs = [simulated_run(tmp_path / arm, arm=arm) for arm in "ab"]
    for run in runs:
        run.give_up()
    summary = cli("compare", *runs, "--primary", "pg19", "perplexity/2000", "--json").json["summary"]
    assert summary.startswith("The primary measure, pg19 perplexity/2000, has no result.")
