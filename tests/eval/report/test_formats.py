"""The page, the Markdown, the CSV and the figures in them."""

import base64
import csv
import json
from html.parser import HTMLParser
from urllib.parse import unquote

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy.stats import ttest_rel

from support.simulated_runs import row_of, simulated_run
from trapezia.eval.measures import mean_score, measures_to_json
from trapezia.eval.report import figures
from trapezia.eval.report.compare import compare_runs
from trapezia.tables import Table

MARKUP = '=<script>alert("a")</script> | $x^$ *b* _c_ [d](e) `f` &amp; <img src=g> 模型'
SVG = b'<svg xmlns="http://www.w3.org/2000/svg"/>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def read_page(path):
    text = path.read_text(encoding="utf-8")
    return Page(MarkdownIt().enable("table").render(text) if path.suffix == ".md" else text)


@pytest.fixture
def drawn(monkeypatch):
    """The series of each panel by its title, in place of the drawing."""
    panels = {}

    def record(title, series, *_, **options):
        panels.setdefault(title, {each.name: np.array(each.points) for each in series if each.points})
        panels[f"{title} inset"] = options.get("inset")
        return []

    monkeypatch.setattr(figures, "line_panel", record)
    return panels


def test_a_whole_report_stands_alone_and_keeps_text_as_text(cli, tmp_path):
    runs = simulated_run(tmp_path / "a", arm="_plain"), simulated_run(tmp_path / "b", 0.05, arm=MARKUP)
    for run in runs:
        run.pg19()
        run.pg19(protocol="probe", lengths=[2000], step=20)
        run.pg19(protocol="probe", lengths=[2000])
        run.corpus()
        run.longbench(prediction=f"generated {MARKUP}")
        run.tasks()
    out = [tmp_path / "new folder" / f"the (1) report.{suffix}" for suffix in ("html", "md", "csv", "json")]
    report = cli("compare", *(f"--out={path}" for path in out), *runs, "--json").json
    assert report.pop("files") == list(map(str, out))
    assert json.loads(out[3].read_text()) == report

    page, markdown = map(read_page, out[:2])
    change = row_of(report, "pg19", "perplexity/2000")["change"]
    for each in (page, markdown):
        assert {MARKUP, f"generated {MARKUP}", "_plain", f"{change:+.2f}%"} <= set(each.texts)
        assert not {"script", "link", "em", "code"} & {tag for tag, _ in each.tags}
        assert "leave out seed variance" in "".join(each.texts)
    assert page.values("alt") == [
        *("Training loss (nats a token)", "Change in perplexity (%), same batches"),
        *("Perplexity over training", "Change in perplexity (%)"),
        *("Perplexity by length", "Change in perplexity (%)") * 2,
        *("Perplexity at 2K over training", "Change in perplexity (%)"),
        *("Perplexity by position", "Change in perplexity (%)"),
        *("Score by task", "Change in score (points)") * 2,
    ]
    embedded = [
        base64.b64decode(each.removeprefix("data:image/svg+xml;base64,")) for each in page.values("src")
    ]
    assert embedded == [(out[1].parent / unquote(each)).read_bytes() for each in markdown.values("src")]
    assert page.values("href") == [f"#{each}" for each in page.values("id")]

    with out[2].open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["arm"] for row in rows} == {f"'{MARKUP}"}
    assert [float(row["change"]) for row in rows] == [row["change"] for row in report["differences"]]


def test_curves_hold_the_recorded_values(cli, tmp_path, drawn):
    runs = [
        simulated_run(tmp_path / f"{arm}{seed}", gain, seed, steps=80, arm=arm)
        for arm, gain in (("a", 0), ("b", 0.05))
        for seed in (1, 2)
    ]
    for run in runs:
        run.pg19(protocol="probe", books=3, step=10)  # other books, which belong on no curve with the rest
        for step in (20, 40, 80):
            run.pg19(protocol="probe", step=step)
    report = cli("compare", *runs, "--out", tmp_path / "r.html", "--json").json

    losses = np.array([[record["loss"] for record in run.folder.read_metrics()] for run in runs])
    tokens = 524_288 * np.arange(1, 81)
    assert drawn["Training loss (nats a token)"]["b"] == pytest.approx(np.c_[tokens, losses[2:].mean(axis=0)])
    assert all(point[0] >= tokens[47] for point in drawn["Training loss (nats a token) inset"][0].points)
    x, change, low, high = drawn["Change in perplexity (%), same batches"]["b"].T
    spans = (losses[2:] - losses[:2]).reshape(2, 10, 8).mean(axis=(0, 2))
    assert (x, change) == (pytest.approx(tokens[7::8]), pytest.approx(100 * np.expm1(spans)))
    assert all(low < change) and all(change < high)

    row = row_of(report, "pg19-probe", "perplexity/8000")
    curve = drawn["Perplexity at 8K over training"]["b"]
    assert curve[:, 0] == pytest.approx(tokens[[19, 39, 79]])
    assert curve[-1, 1] == drawn["Perplexity by length"]["b"][-1, 1] == pytest.approx(row["arm_value"])
    assert list(drawn["Change in perplexity (%), 8K"]["b"][-1, 1:]) == [
        row["change"],
        row["low"],
        row["high"],
    ]


@pytest.mark.parametrize("suffix", ["html", "md"])
def test_an_unknown_evaluator_brings_its_tables_and_figures(cli, tmp_path, drawn, suffix):
    runs = simulated_run(tmp_path / "a"), simulated_run(tmp_path / "b")
    table = Table("Recall by distance", ["distance", "recall"], [["far", "0.731"]], "A note.")
    names = ["recall.svg", "absent.svg", str(tmp_path / "private.svg")]
    folder = runs[1].result("needle", [], tables=[table], figures=names, summary={"recall": 0.731})
    (folder / "recall.svg").write_bytes(SVG)
    (tmp_path / "private.svg").write_bytes(SVG)
    report = cli("compare", *runs, "--out", tmp_path / f"r.{suffix}", "--json").json

    page = read_page(tmp_path / f"r.{suffix}")
    assert {"Needle", "Recall by distance", "0.731", "A note."} <= set(page.texts)
    assert page.values("alt") == ["needle: recall"]
    assert "".join(page.texts).count("is not shown") == 2
    assert report["groups"][0]["evaluations"] == [
        {"name": "needle", "run": "b", "step": 40, "summary": {"recall": 0.731}}
    ]


def test_stored_measures_are_paired_without_their_evaluator(cli, tmp_path):
    right = {"a": (50, 52, 49), "b": (70, 73, 68)}
    runs = []
    for arm, counts in right.items():
        for seed, count in enumerate(counts):
            records = [{"item": str(index), "found": index < count} for index in range(100)]
            measures = measures_to_json([mean_score(records, "found", "Needles found")])
            runs.append(simulated_run(tmp_path / f"{arm}{seed}", seed=seed, arm=arm))
            runs[-1].result("needle", records, title="Haystack", measures=measures)
    row = row_of(cli("compare", *runs, "--json").json, "needle", "found")
    assert (row["title"], row["label"], row["verdict"]) == ("Haystack", "Needles found", "better")
    assert [row["low"], row["high"]] == pytest.approx(ttest_rel(right["b"], right["a"]).confidence_interval())


def test_the_library_gives_the_report_that_the_command_prints(cli, tmp_path):
    runs = [str(simulated_run(tmp_path / name, gain, arm=name)) for name, gain in (("a", 0), ("b", 0.05))]
    report = compare_runs(runs)
    report.write(tmp_path / "report.json")
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored == report.to_json()
    assert (stored["kind"], stored["differences"]) == ("compare", report.rows)
    assert stored["summary"] == str(report) == cli("compare", *runs).out.rstrip("\n")


def test_runs_with_little_or_nothing_to_draw(cli, tmp_path):
    runs = [
        simulated_run(tmp_path / str(index), steps=2, reached=reached, arm=arm)
        for index, (arm, reached) in enumerate([("one\x1b[2J\nline", 2), ("diverged", 2), ("queued", 0)])
    ]
    for step in (1, 2):
        runs[1].edit_step(step, loss=None, skipped=True, validation_loss=None)
    shown = cli("compare", *runs, "--out", tmp_path / "r.html", "--title", "Early days").out
    assert "No difference between queued and one\\x1b[2J\\nline could be tested." in shown
    assert "diverged" in shown
    assert "nan" not in shown.lower()
    assert shown.endswith(f"Report: {tmp_path / 'r.html'}\n")
    assert "Early days" in read_page(tmp_path / "r.html").texts


def test_the_terminal_table_of_a_small_study_fits_a_screen(cli, tmp_path):
    runs = simulated_run(tmp_path / "a", arm="non-rotary"), simulated_run(tmp_path / "b", 0.05, arm="rotary")
    for run in runs:
        run.pg19(lengths=[256, 1000, 4000])
    lines = cli("compare", *runs).out.splitlines()
    assert lines[0].startswith("One seed cannot rank rotary against non-rotary")
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 110


def test_a_bad_destination_is_refused_and_nothing_is_overwritten(cli, tmp_path):
    run = simulated_run(tmp_path / "run")
    before = run.folder.provenance.read_text()
    assert "ends in one of .html, .md" in cli("compare", run, "--out", tmp_path / "r.pdf").error
    assert "is not a report" in cli("compare", run, "--out", run.folder.provenance).error
    assert "cannot be written" in cli("compare", run, "--out", run.folder.config / "r.csv").error
    assert run.folder.provenance.read_text() == before
    for _ in range(2):
        assert cli("compare", run, "--out", tmp_path / "R.JSON").status == 0
