"""The report on what the evaluators and probes really write, against their own summaries."""

import html

import pytest

from support.simulated_runs import row_of, simulated_run
from support.tiny_checkpoints import tiny_checkpoint, write_books
from trapezia.eval.results import read_result


@pytest.fixture
def books(tmp_path):
    return write_books(tmp_path / "books.jsonl", 90, 110, 130)


@pytest.fixture
def evaluate(cli):
    return lambda run, command, *flags: cli(*command.split(), run, "--json", *flags).json


def run_with_checkpoint(folder, rope_fraction):
    run = simulated_run(folder, reached=0, arm=folder.name)
    tiny_checkpoint(run.folder.checkpoint(40), step=40, rope_fraction=rope_fraction)
    return run


@pytest.mark.slow
def test_the_report_agrees_with_every_evaluator(cli, evaluate, books, shared, tmp_path):
    runs = run_with_checkpoint(tmp_path / "non-rotary", 0), run_with_checkpoint(tmp_path / "rotary", 0.5)
    data = shared / "data"
    for run in runs:
        pg19 = evaluate(run, "eval pg19", "--data", books, "--lengths", 32, 64, "--scored", 8)
        corpus = evaluate(run, "eval corpus", "--data", books, "--length", 40, "--bin", 16)
        few = "--limit", 3, "--name", "few"
        longbench = evaluate(
            *(run, "eval longbench", "--data", data / "longbench", "--tasks", "lcc"),
            *("--max_prompt_tokens", 64, *few),
        )
        tasks = evaluate(
            run,
            "eval tasks",
            "--data",
            data / "lm_eval",
            "--tasks",
            "lambada_openai",
            "hellaswag",
            "--limit",
            3,
        )
    report = cli("compare", *runs, "--json").json

    expected = {
        ("pg19", "perplexity/64"): pg19["perplexity"]["64"],
        ("corpus", "perplexity"): corpus["perplexity"]["all"],
        ("corpus", "perplexity/32-40"): corpus["perplexity"]["32-40"],
        ("few", "task/lcc"): longbench["tasks"]["lcc"]["all"],
        ("tasks-limit3", "task/lambada_openai/perplexity"): tasks["tasks"]["lambada_openai"]["perplexity"],
        ("tasks-limit3", "task/hellaswag/acc_norm"): 100 * tasks["tasks"]["hellaswag"]["acc_norm"],
    }
    found = {key: row_of(report, *key)["arm_value"] for key in expected}
    found["few", "task/lcc"] = round(found["few", "task/lcc"], 2)  # as LongBench's own scores are
    assert found == pytest.approx(expected)
    assert expected["few", "task/lcc"] > 0
    bits = row_of(report, "pg19", "perplexity/64")["arm_bits_per_byte"]
    assert bits == pytest.approx(pg19["bits_per_byte"]["64"])
    assert not {"not paired", "missing"} & {row["verdict"] for row in report["differences"]}


def test_every_probe_appears_in_the_page(cli, evaluate, books, shared, tmp_path):
    run, data = run_with_checkpoint(tmp_path / "rotary", 0.5), shared / "data"
    probes = [
        evaluate(run, "probe perplexity", "--data", books, "--lengths", 32, "--scored", 8, "--limit", 2),
        evaluate(run, "probe layers", "--lambada", data / "lm_eval/lambada_openai_test.jsonl", "--limit", 2),
        evaluate(run, "probe state", "--data", books, "--lengths", 64, "--skip", 8, "--limit", 1),
        evaluate(run, "probe phase", "--data", books, "--length", 64),
    ]
    assert cli("compare", run, "--out", tmp_path / "report.html").status == 0
    page = html.unescape((tmp_path / "report.html").read_text(encoding="utf-8"))
    for probe in probes:
        result = read_result(tmp_path / probe["folder"])
        assert all(table.title in page for table in result.tables)
        assert page.count(f'alt="{result.evaluator}: ') == len(result.figures) > 0
