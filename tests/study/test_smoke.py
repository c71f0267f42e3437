"""The paper's study as a smoke test, with a tiny model and local copies of the evaluators' data."""

import json

import pytest

from trapezia.study.config import load_study

pytestmark = pytest.mark.slow


def test_the_smoke_test_saves_resumes_and_runs_every_evaluator_and_probe(cli, shared, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    data, books = shared / "data", shared / "data/books/test/174.txt"
    study = {
        "extends": "paper",
        "data": {"sources": str(data / "corpora/redpajama_commoncrawl.jsonl"), "books": str(books)},
        "data.tokenizer": None,
        "data.vocab_size": 512,
        "data.validation_tokens": 8192,
        "train": {"extends": "tiny", "steps": 1000, "probe.lengths": [128, 256]},
        "grid": {},
        "arms": {"rotary": {}},
        **{f"evaluations.{name}": None for name in ("math-hard", "triviaqa", "slimpajama")},
        "evaluations.pg19.lengths": [256],
        "evaluations.codeparrot": {"command": "eval corpus", "data": str(books)},
        "evaluations.tasks": {"command": "eval tasks", "data": str(data / "lm_eval"), "tasks": ["piqa"]},
        "evaluations.longbench": {
            "command": "eval longbench",
            "data": str(data / "longbench"),
            "tasks": ["trec"],
        },
        "evaluations.probe-perplexity": {"command": "probe perplexity", "lengths": [256]},
        "evaluations.probe-layers": {"command": "probe layers", "relations": str(data / "relations")},
        "evaluations.probe-state": {"command": "probe state", "lengths": [256], "skip": 64},
        "evaluations.probe-phase.length": 256,
    }
    config = tmp_path / "study.yaml"
    config.write_text(json.dumps(study))
    result = cli("study", "--config", config, "--out", tmp_path / "out", "--smoke", "--json").json

    [run] = tmp_path.glob("out/smoke/runs/rotary/seed-42-*")
    assert [start["from_step"] for start in json.loads((run / "run.json").read_text())["attempts"]] == [0, 25]
    evaluated = {path.parent.name for path in run.glob("eval/step-00000050/*/result.json")}
    assert evaluated == {*load_study(config).evaluations, "pg19-probe"}
    [smoke] = result["smoke"]
    assert smoke["device_hours"] == pytest.approx(1000 * 512 / smoke["tokens_per_second"] / 3600, rel=0.05)
    assert smoke["memory_bytes"] > 0 and result["report"].endswith("smoke/report.html")
    assert not (tmp_path / "out/runs").exists()
