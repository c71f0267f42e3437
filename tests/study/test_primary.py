"""A study's primary measure is checked before training, and is fixed once there are results."""

import json
import re
from itertools import product

import pytest

from support.simulated_runs import simulated_run
from support.studies import run_steps_in_process, write_study
from trapezia.errors import UserError
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import open_study

PRIMARY = {"evaluation": "books", "measure": "perplexity/128", "arm": "rotary"}
ARMS = {"plain": {"model.rope_fraction": 0}, "rotary": {"model.rope_fraction": 0.5}}
CORPUS = {"command": "eval corpus", "data": "validation", "length": 96, "bin": 64}


@pytest.fixture
def begin(tmp_path):
    """Do all that the study does before its first step, in the folder `out`."""
    file, folder = write_study(tmp_path, arms=ARMS, primary=PRIMARY), StudyFolder(tmp_path / "out")

    def begin(changes=None):
        study = load_study(file, changes)
        with open_study(study, steps := plan_steps(study, folder), folder):
            return steps[-1].command

    return begin


def log_losses(tmp_path):
    """Leave the metrics of a seed that has since been taken out of the study."""
    simulated_run(tmp_path / "out/runs/plain/seed-9")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"primary.mesure": "x"}, "Did you mean primary.measure?"),
        ({"primary.evaluation": "book"}, "evaluation is book, and must be one of: books, metrics/loss,"),
        ({"primary.measure": "perplexity/256"}, "must be one of: perplexity/128."),
        ({"primary": {"evaluation": "books"}}, "measure is not named"),
        ({"primary.evaluation": "metrics/loss"}, "must be one of: perplexity."),
        ({"primary.arm": "plain"}, "arm is plain, and must be one of: rotary."),
        ({"arms.rotary": None}, "has one arm"),
        ({"evaluations.books": {"command": "probe phase"}}, "must be one of: metrics/loss,"),
        ({"evaluations.books": CORPUS}, "one of: perplexity, perplexity/0-64, perplexity/64-96."),
        ({"evaluations.books.unit": "bytes"}, "one of: bits_per_byte/128."),
    ],
)
def test_a_misspelt_name_is_refused_before_anything_is_written(begin, tmp_path, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        begin(changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"primary.measure": "perplexity/200", "evaluations.books.lengths": [128, 200]}, "measure is"),
        ({"primary.arm": None}, 'arm is "rotary" there and null here'),
        ({"seeds": [1, 2, 3]}, "seeds is [1, 2] there and [1, 2, 3] here"),
        ({"tuning_seeds": 2}, "tuning_seeds is null there and 2 here"),
        ({"arms": {"full": {"model.rope_fraction": 1}} | ARMS}, "baseline is"),
        ({"evaluations.books.scored": 50}, "evaluations.books.scored is null there and 50 here"),
    ],
)
def test_the_test_may_change_only_until_there_are_results(begin, tmp_path, changes, message):
    begin(changes)
    begin()
    log_losses(tmp_path)
    with pytest.raises(UserError, match=re.escape(message)):
        begin(changes)


@pytest.mark.parametrize(
    ("family", "fewer", "message"),
    [
        ({"primary.arm": None, "arms.full": {"model.rope_fraction": 1}}, {"primary.arm": None}, "arms is"),
        ({"grid.optimizer.lr": [1e-3, 1e-2]}, {"grid.optimizer.lr": [1e-3]}, "grid is"),
    ],
)
def test_the_comparisons_that_share_the_level_cannot_be_thinned(begin, tmp_path, family, fewer, message):
    begin(family)
    log_losses(tmp_path)
    with pytest.raises(UserError, match=message):
        begin(fewer)


def test_what_leaves_the_test_as_it_is_may_change(begin, tmp_path):
    before = begin()
    log_losses(tmp_path)
    more = {"evaluations.books.lengths": [128, 200], "evaluations.books.batch_size": 1}
    after = begin(more | {"arms.full": {"model.rope_fraction": 1}})
    assert before[-4:] == after[-4:] == ["--primary", *PRIMARY.values()]


def test_it_can_be_given_up_but_not_replaced_or_named_late(begin, tmp_path):
    begin()
    log_losses(tmp_path)
    assert "--primary" not in begin({"primary": None, "seeds": [1, 2, 3]})
    with pytest.raises(UserError, match="is fixed"):
        begin({"seeds": [1, 2, 3]})
    assert "--primary" in begin()

    description = tmp_path / "out/study.json"  # as a study without one, or an earlier version, leaves it
    stored = json.loads(description.read_text())
    del stored["primary"]
    description.write_text(json.dumps(stored))
    with pytest.raises(UserError, match="too late"):
        begin()


def test_compare_takes_a_studys_own_primary_measure_and_no_other(cli, begin, tmp_path):
    begin()
    out = tmp_path / "out"
    runs = [simulated_run(out / "runs" / arm / "seed-1", arm=arm) for arm in ARMS]
    assert cli("compare", out).out.startswith(
        "The primary measure, books perplexity/128 rotary, has no result"
    )
    for run in runs:
        run.pg19(lengths=(128,), name="books")
    assert cli("compare", out).out.startswith("Primary measure: ")
    assert "only its own file" in cli("compare", out, "--primary", "metrics/loss", "perplexity").error


def test_the_report_names_a_primary_measure_that_was_dropped_after_results(cli, begin, tmp_path):
    begin()
    assert "--dropped_primary" not in begin({"primary": None})
    begin()
    log_losses(tmp_path)
    out, command = tmp_path / "out", begin({"primary": None})
    for arm, seed in product(ARMS, (1, 2)):
        run = simulated_run(out / "runs" / arm / f"seed-{seed}", seed=seed, arm=arm)
        run.pg19(lengths=(128,), name="books")
    own = cli(*command)
    said = "The study was begun with the primary measure books perplexity/128 rotary, and dropped"
    for text in (own.out, (out / "report.html").read_text(), cli("compare", out).out):
        assert said in text and "Primary measure: " not in text


@pytest.mark.slow
def test_a_whole_study_leads_with_it(cli, tmp_path, monkeypatch):
    run_steps_in_process(monkeypatch)
    primary = PRIMARY | {"measure": "perplexity/64-96"}
    file = write_study(
        tmp_path, arms=ARMS, primary=primary, evaluations={"books": CORPUS}, train={"steps": 4}
    )
    assert cli("study", "--config", file, "--out", tmp_path / "out").status == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    (row,) = (row for row in report["differences"] if row["family"] == "primary")
    assert {key: row[key] for key in primary} == primary and (row["over"], row["units"]) == ("seeds", 2)
    assert report["summary"].startswith("Primary measure: rotary")
