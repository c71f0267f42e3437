"""The figures that `compare` gives, against direct calculations from the records."""

import math

import numpy as np
import pytest
from scipy import stats

from support.simulated_runs import SEVEN, THIRTEEN, row_of, simulated_run


@pytest.fixture
def pair(tmp_path):
    return simulated_run(tmp_path / "plain", arm="plain"), simulated_run(tmp_path / "new", 0.05, arm="new")


def percent(nats):
    return 100 * (np.exp(nats) - 1)


def bounds(row):
    return [row["low"], row["high"]]


def at(records, length):
    return [record for record in records if record["length"] == length]


def loss_of(windows):
    return sum(each["nll"] for each in windows) / sum(each["tokens"] for each in windows)


def test_several_seeds_are_paired_by_seed(cli, tmp_path):
    plain = [simulated_run(tmp_path / f"a{seed}", 0, seed, arm="plain") for seed in (1, 2, 3)]
    new = [simulated_run(tmp_path / f"b{seed}", 0.05, seed, arm="new") for seed in (1, 2, 3)]
    before, after = ([loss_of(at(run.pg19(), 8000)) for run in runs] for runs in (plain, new))
    report = cli("compare", *plain, *reversed(new), "--json").json

    row, test = row_of(report, "pg19", "perplexity/8000"), stats.ttest_rel(after, before)
    assert bounds(row) == pytest.approx(percent(test.confidence_interval()))
    assert row["p_value"] == pytest.approx(test.pvalue)
    assert row["arm_value"] == pytest.approx(stats.gmean(np.exp(after)))
    assert row["arm_bits_per_byte"] == pytest.approx(np.mean(after) / 4 / math.log(2))
    assert (row["over"], row["units"], row["covers_seeds"], row["verdict"]) == ("seeds", 3, True, "better")
    assert report["groups"][0]["caveats"] == []


def test_one_seed_is_paired_by_book_and_says_what_that_leaves_out(cli, pair):
    before, after = (loss_of(at(run.pg19(), 2000)) for run in pair)
    row = row_of(cli("compare", *pair, "--json").json, "pg19", "perplexity/2000")
    assert row["change"] == pytest.approx(percent(after - before))
    assert row["low"] < percent(pair[0].gain - pair[1].gain) < row["high"]
    assert (row["over"], row["units"], row["covers_seeds"]) == ("books", 6, False)
    assert "leave out seed variance" in cli("compare", *pair).out
    assert row["p_value"] < 1e-3 and (row["p_holm"], row["verdict"]) == (None, "one seed")


def test_seeds_that_do_not_match_get_welchs_interval(cli, tmp_path):
    runs = [
        simulated_run(tmp_path / str(seed), seed // 3 / 20, seed, arm="ab"[seed // 3]) for seed in range(5)
    ]
    losses = [run.folder.read_metrics()[-1]["validation_loss"] for run in runs]
    row = row_of(cli("compare", *runs, "--json").json, "metrics/validation_loss")
    test = stats.ttest_ind(losses[3:], losses[:3], equal_var=False)
    assert bounds(row) == pytest.approx(percent(test.confidence_interval()))
    assert row["over"] == "unpaired seeds"


def test_training_losses_are_paired_by_batch_without_the_skipped_ones(cli, pair):
    pair[1].edit_step(38, loss=None, skipped=True)
    before, after = ([run.folder.read_metrics()[step - 1]["loss"] for step in (37, 39, 40)] for run in pair)
    report = cli("compare", *pair, "--json").json
    expected = stats.ttest_rel(after, before).confidence_interval()
    assert bounds(row_of(report, "metrics/loss")) == pytest.approx(percent(expected))
    assert "Steps were skipped as non-finite: new (1)." in report["groups"][0]["caveats"]
    assert row_of(report, "metrics/validation_loss")["verdict"] == "no interval"


def test_position_bins_pool_neighbouring_streams(cli, pair):
    before, after = (np.array([each["nll"] for each in run.corpus(streams=100)]) for run in pair)
    report = cli("compare", *pair, "--json").json
    blocks = (after - before)[:, 3].reshape(50, 2).sum(axis=1) / 2046
    row = row_of(report, "corpus", "perplexity/3072-4096")
    assert bounds(row) == pytest.approx(percent(stats.ttest_1samp(blocks, 0).confidence_interval()))
    assert row_of(report, "corpus")["baseline_value"] == pytest.approx(math.exp(before.sum() / 409_500))


def test_longbench_weighs_tasks_equally_and_splits_them_by_length(cli, pair):
    _, records = (run.longbench() for run in pair)
    report = cli("compare", *pair, "--json").json
    means = [np.mean([each["score"] for each in records if each["task"] == task]) for task in THIRTEEN]
    assert row_of(report, "longbench", "mean")["arm_value"] == pytest.approx(100 * np.mean(means))
    long = [each["score"] for each in records if each["task"] == "trec" and each["length"] >= 8000]
    assert row_of(report, "longbench", "task/trec/8k+")["arm_value"] == pytest.approx(100 * np.mean(long))


def test_each_standard_task_counts_by_its_own_metric(cli, pair):
    before, after = (run.tasks() for run in pair)
    report = cli("compare", *pair, "--json").json
    scores = [each["metrics"][SEVEN[each["task"]]] for each in after]
    assert row_of(report, "tasks", "mean")["arm_value"] == pytest.approx(100 * np.mean(scores))
    losses = [[-each["metrics"]["perplexity"] for each in records[:20]] for records in (after, before)]
    row = row_of(report, "tasks", "task/lambada_openai/perplexity")
    assert bounds(row) == pytest.approx(percent(stats.ttest_rel(*losses).confidence_interval()))


def test_a_mean_over_fewer_tasks_is_labelled_so(cli, pair):
    for run in pair:
        run.longbench(THIRTEEN[:12])
        run.tasks(["piqa", "hellaswag"])
    shown = cli("compare", *pair).out
    assert "mean of only 12 of the 13 tasks" in shown
    assert "mean of only 2 of the 7 tasks" in shown
    assert all(row["measure"] != "mean" for row in cli("compare", *pair, "--json").json["differences"])


def test_holm_corrects_the_headline_across_groups(cli, tmp_path):
    runs = [
        simulated_run(tmp_path / f"{group}{arm}{seed}", gain, seed, arm=arm, group=group)
        for group, effect in (("small", 0.004), ("large", 0.008))
        for arm, gain in (("a", 0), ("b", effect))
        for seed in (1, 2, 3)
    ]
    for run in runs:
        run.pg19()
    rows = [row for row in cli("compare", *runs, "--json").json["differences"] if row["p_value"]]
    rows.sort(key=lambda row: row["p_value"])
    assert len(rows) == 8
    expected = np.maximum.accumulate([min(1, (8 - rank) * row["p_value"]) for rank, row in enumerate(rows)])
    assert [row["p_holm"] for row in rows] == pytest.approx(expected)
    assert [row["verdict"] == "unclear" for row in rows] == list(expected >= 0.03)
    assert {row["verdict"] for row in rows} == {"better", "unclear"}


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"books": 5}, "they scored different items"),
        ({"tokenizer": "other"}, "they used different tokenizers"),
        ({"data": {"source": "books", "fingerprint": "other"}}, "they used different data"),
        ({"protocol": "probe", "name": "pg19"}, "they differ in protocol.name"),
        ({"step": 20}, "they were evaluated at different steps, 40 and 20"),
    ],
)
def test_unlike_results_are_not_paired(cli, pair, other, reason):
    pair[0].pg19()
    pair[1].pg19(**other)
    report = cli("compare", *pair, "--json").json
    rows = [row for row in report["differences"] if row["evaluation"] == "pg19"]
    assert {(row["change"], row["verdict"], row["not_paired_because"]) for row in rows} == {
        (None, "not paired", reason)
    }
    assert sum(reason in caveat for caveat in report["groups"][0]["caveats"]) == 1


@pytest.mark.parametrize(("other", "unpaired"), [({"fingerprint": "other"}, 2), ({"seed": 2}, 1)])
def test_logged_losses_of_other_batches_are_not_paired(cli, tmp_path, other, unpaired):
    runs = simulated_run(tmp_path / "a", arm="a"), simulated_run(tmp_path / "b", arm="b", **other)
    verdicts = [row["verdict"] for row in cli("compare", *runs, "--json").json["differences"]]
    assert verdicts.count("not paired") == unpaired


def test_the_lengths_that_both_have_are_paired(cli, pair):
    pair[0].pg19(lengths=[2000, 8000])
    pair[1].pg19(lengths=[2000])
    report = cli("compare", *pair, "--json").json
    assert row_of(report, "pg19", "perplexity/2000")["over"] == "books"
    assert row_of(report, "pg19", "perplexity/8000")["verdict"] == "missing"


def test_an_unfinished_run_is_compared_at_a_step_that_both_reached(cli, tmp_path):
    runs = simulated_run(tmp_path / "a", arm="a"), simulated_run(tmp_path / "b", reached=25, arm="b")
    report = cli("compare", *runs, "--json").json
    expected = math.exp(runs[0].folder.read_metrics()[19]["validation_loss"])
    assert row_of(report, "metrics/validation_loss")["baseline_value"] == pytest.approx(expected)
    caveats = report["groups"][0]["caveats"]
    assert "Training has not finished: b (step 25 of 40)." in caveats
    assert "Validation: measured at step 20, before the end of training." in caveats


def test_a_seed_that_lacks_a_result_is_named(cli, tmp_path):
    runs = [simulated_run(tmp_path / f"{arm}{seed}", 0, seed, arm=arm) for arm in "ab" for seed in (1, 2, 3)]
    for run in runs[1:]:
        run.pg19()
    report = cli("compare", *runs, "--json").json
    assert row_of(report, "pg19", "perplexity/2000")["units"] == 2
    assert "Long documents: a1, b1 left out" in "\n".join(report["groups"][0]["caveats"])


def test_a_shortened_or_perturbed_result_does_not_pass_for_the_plain_one(cli, pair):
    for run in pair:
        run.pg19(name="pg19-limit2", limit=2)
        run.pg19(name="pg19-removal", intervention="removal", data={"source": "fla-hub/pg19"})
    titles = {row["title"] for row in cli("compare", *pair, "--json").json["differences"]}
    assert titles == {"Training", "Validation", "Long documents (cut short)", "PG-19 under removal"}
