"""A real sweep, one of whose learning rates overflows and one of which blows up finitely."""

import json

import pytest

from support.tiny_data import tiny_dataset, tiny_documents, write_jsonl

pytestmark = pytest.mark.slow


def test_the_rest_of_a_sweep_is_reported_and_nothing_is_trained_twice(cli, tmp_path):
    books = write_jsonl(tmp_path / "books.jsonl", tiny_documents(4, seed=1))
    train = {"extends": "tiny", "steps": 20, "data.path": str(tiny_dataset(tmp_path))}
    study = {
        "train": train | {"deepspeed.settings": {"comet": {"enabled": False, "api_key": "made-up-key"}}},
        "arms": {"sound": {}, "hot": {"optimizer.lr": 3.0}, "overflow": {"optimizer.lr": 1e30}},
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
