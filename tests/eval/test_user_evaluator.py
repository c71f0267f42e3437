"""An evaluator in the user's own file, through `fetch`, a study and its report."""

import csv
from pathlib import Path

import pytest

from support.tiny_checkpoints import prose, write_books
from support.user_evaluator import ENDINGS

# The evaluator downloads its data, here by copying a file.
DOWNLOADING = """
import shutil
from dataclasses import replace

from trapezia.eval.downloads import Download


def list_downloads(options):
    staged = Path(options.data)
    return [Download("the lines", lambda: shutil.copy("remote.txt", staged), staged.is_file)]


endings = replace(endings, downloads=list_downloads)
"""
STUDY = """
data: {sources: [text.jsonl], vocab_size: 300, validation_tokens: 200}
train: {extends: tiny, steps: 2}
arms:
  non-rotary: {model.rope_fraction: 0}
  rotary: {model.rope_fraction: 0.5}
evaluations:
  endings: {command: "eval my_evals.py:endings", power: 0.5}
"""


def read_row(report):
    with Path(report).open(encoding="utf-8-sig") as file:
        [row] = [row for row in csv.DictReader(file) if row["evaluation"] == "endings"]
    return row


@pytest.mark.slow
def test_a_users_evaluator_is_fetched_run_paired_and_run_again_after_an_edit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_books(tmp_path / "text.jsonl", *[150] * 60)
    Path("remote.txt").write_text(
        "".join(" ".join(prose(9, 100 + seed).split()) + "\n" for seed in range(12))
    )
    Path("my_evals.py").write_text(ENDINGS + DOWNLOADING)
    Path("study.yaml").write_text(STUDY)

    def run_study():
        return cli("study", "--config", "study.yaml", "--out", "study", "--json").json["ran"]

    assert cli("fetch", "--config", "study.yaml", "--check").status == 1
    assert cli("fetch", "--config", "study.yaml", "--json").json["downloads"] == {"the lines": "fetched"}

    run_study()
    row = read_row("study/report.csv")
    assert (row["title"], row["label"], row["units"]) == ("Chance of ending", "EOS", "12")
    assert float(row["low"]) < float(row["change"]) < float(row["high"])
    assert run_study() == []

    Path("my_evals.py").write_text(ENDINGS.replace("-options.power", "-2 * options.power") + DOWNLOADING)
    assert [name.split("-")[0] for name in run_study()] == ["endings", "endings", "report"]
    edited = read_row("study/report.csv")
    assert float(edited["arm_value"]) < float(row["arm_value"])

    # The report needs none of the user's code.
    Path("my_evals.py").unlink()
    assert cli("compare", *sorted(Path("study/runs").glob("*/*")), "--out", "again.csv").status == 0
    assert read_row("again.csv")["change"] == edited["change"]
