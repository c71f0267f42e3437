"""Real studies from text to report: a short demo, the paper's smoke test, and a sweep that diverges."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from support.stand_in import wait_for
from support.tiny_data import tiny_dataset, tiny_documents, write_jsonl
from support.training import column
from trapezia.study.config import load_study

pytestmark = pytest.mark.slow

STEPS = 150
SHORTER = (
    *(f"train.steps={STEPS}", "train.data.context=64", "train.validation.tokens=8192"),
    *("data.validation_tokens=8192", "data.hold_out=3", "evaluations.held-out.lengths=[256]"),
)


def test_the_demo_survives_ctrl_c_and_both_arms_learn(cli, tmp_path):
    words = "demo", "--out", str(tmp_path), "--set", *SHORTER
    first = tmp_path / "runs/non-rotary/seed-42"
    demo = subprocess.Popen(
        [sys.executable, "-m", "trapezia", *words],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored in a background job
    )
    try:
        wait_for(lambda: demo.poll() is not None or column(first, "step"), 600, pause=0.05)
        descendants = psutil.Process(demo.pid).children(recursive=True)
        assert any("deepspeed.launcher.launch" in process.cmdline() for process in descendants)
    finally:
        demo.send_signal(signal.SIGINT)
        demo.wait()
    assert demo.returncode == 130 and psutil.wait_procs(descendants, timeout=10)[1] == []

    result = cli(*words, "--json").json
    assert result["ran"][0] == "train-non-rotary-seed-42"
    starts = json.loads((first / "run.json").read_text())["attempts"]
    assert [start["ranks"] for start in starts] == [2, 2] and 0 < starts[1]["from_step"] < STEPS
    assert column(first, "step") == list(range(1, STEPS + 1))
    assert len(result["validation_perplexity"]) == 2
    assert max(result["validation_perplexity"].values()) < result["unigram_perplexity"] / 2

    again = cli(*words)
    assert "7 of 7 steps are already finished" in again.err
    assert all(text in again.out for text in ("unigram", "perplexity at 256", result["report"]))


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
        "evaluations.recall": {"command": "eval recall", "tasks": ["single"], "lengths": [256]},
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


def test_the_rest_of_a_sweep_is_reported_and_nothing_is_trained_twice(cli, tmp_path):
    books = write_jsonl(tmp_path / "books.jsonl", tiny_documents(4, seed=1))
    train = {"extends": "tiny", "steps": 20, "data.path": str(tiny_dataset(tmp_path))}
    study = {
        "train": train | {"deepspeed.settings": {"comet": {"enabled": False, "api_key": "made-up-key"}}},
        "arms": {"healthy": {}, "hot": {"optimizer.lr": 3.0}, "overflow": {"optimizer.lr": 1e30}},
        "evaluations": {"books": {"command": "eval pg19", "data": str(books), "lengths": [128]}},
    }
    config, out = tmp_path / "study.yaml", tmp_path / "out"
    config.write_text(json.dumps(study))
    assert "report" in cli("study", "--config", config, "--out", out, "--json").json["ran"]

    status = cli("status", out, "--json").json
    states = [step["state"] for step in status["steps"]]
    assert states == ["finished", "diverged", "diverged", "finished", "skipped", "skipped", "finished"]
    assert status["finished"] and "diverged" in (out / "report.md").read_text()
    assert not (out / "runs/overflow/seed-42/finished.json").exists()
    assert cli("study", "--config", config, "--out", out, "--json").json["ran"] == []

    readable = [path for path in out.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]
    assert [path for path in readable if b"made-up-key" in path.read_bytes()] == []
