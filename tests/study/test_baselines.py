"""A study's baselines: their steps, their download, and their place in the report."""

import json
from pathlib import Path

import pytest

from support.mock_hub import connected, running_hub
from support.pretrained import tiny_pretrained
from support.studies import parse_flags
from support.tiny_checkpoints import write_books
from support.tiny_data import tiny_dataset
from trapezia.errors import UserError
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.preflight import open_study
from trapezia.study.steps import parse_action

FOLDER = StudyFolder.at("/study")
STUDY = """
seeds: [1]
train:
  extends: tiny
  steps: 2
  model: {d_model: 16, n_layers: 1, d_mlp: 16, d_state: 8, head_dim: 8}
  data: {path: PREPARED, context: 32}
  batch: {size: 2, micro: 2}
arms: {rotary: {}}
evaluations:
  books: {command: eval pg19, data: books.jsonl, lengths: [64, 256], scored: 16, limit: 4}
baselines: {rival: lab/rival}
"""


def plan(preset, overrides):
    return {step.name: step for step in plan_steps(load_study(preset, overrides), FOLDER)}


def test_a_baseline_takes_what_it_can_in_bytes_and_changes_no_step_but_the_reports():
    before, after = plan("paper", {}), plan("paper", {"baselines.rival": "lab/rival"})
    assert {name for name in before if before[name] != after[name]} == {"smoke-report", "report"}
    taken = {name.removesuffix("-baseline-rival") for name in after["report"].needs if "baseline" in name}
    assert {"pg19-bytes", "fineweb-edu-bytes", "tasks", "longbench"} <= taken
    assert not taken & {"pg19", "probe-state"}
    assert after["fineweb-edu-bytes-baseline-rival"].needs == ["prepare"]
    assert parse_flags(after["smoke-tasks-baseline-rival"]).limit == "2"
    assert parse_flags(after["report"]).baselines == ["/study/baselines/rival"]
    for place, step in enumerate(after.values()):
        assert set(step.needs) <= set(list(after)[:place])
        if "baseline" in step.name:
            assert parse_flags(step).checkpoint == parse_action(step.command).baseline == "lab/rival"


def test_a_baseline_does_not_wait_for_tuning():
    steps = plan("small", {"baselines.rival": "lab/rival", "seeds": [1, 2], "tune.optimizer.clip": [1, 2]})
    assert steps["books-bytes-baseline-rival"].needs == []
    assert "books-bytes-baseline-rival" in steps["report"].needs


def test_only_the_baseline_s_own_entry_trusts_its_code():
    baselines = {"plain": "lab/a", "own": {"model": "lab/b", "trust_code": True}}
    steps = plan("demo", {"baselines": baselines, "evaluations.held-out.trust_code": True})
    assert [parse_flags(steps[f"held-out-bytes-baseline-{name}"]).trust_code for name in baselines] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"baselines.rival.evaluations": ["probe-state"]}, "has probe-state, which it cannot take"),
        ({"evaluations.books": None}, "baselines.rival has no effect"),
        ({"baselines.other": {"trust_code": True}}, "baselines.other has no model"),
        ({"baselines.rival.modle": "x"}, "baselines.rival.model"),
    ],
)
def test_a_baseline_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        plain = {"primary": None, "seeds": [1], "evaluations.probe-state": {"command": "probe state"}}
        plan("small", {"baselines.rival": "lab/rival", **plain, **overrides})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub with a sharded model, and in the working directory a study that names it."""
    monkeypatch.chdir(tmp_path)
    write_books(tmp_path / "books.jsonl", 90, 120)
    (tmp_path / "study.yaml").write_text(STUDY.replace("PREPARED", str(tiny_dataset(tmp_path / "set"))))
    model = tiny_pretrained(tmp_path / "model", max_shard_size="20KB")
    files = {path.name: path.read_bytes() for path in model.iterdir()}
    with running_hub() as server, connected(server, tmp_path / "home", monkeypatch):
        server.publish("lab/rival", files | {"pytorch_model.bin": b"unused", "onnx/other.json": b"{}"})
        yield server


def test_fetch_stages_one_copy_of_the_weights_which_then_load_offline(cli, hub, monkeypatch):
    fetch = "fetch", "--config", "study.yaml", "--json"
    assert cli(*fetch, "--check").status == 1
    assert cli(*fetch).json["downloads"] == {"the model lab/rival": "fetched"}
    assert not hub.downloaded() & {"pytorch_model.bin", "other.json"}

    hub.log.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert cli(*fetch, "--check").status == 0
    words = "--data=books.jsonl", "--lengths=24", "--scored=8", "--limit=2", "--json"
    found, expected = (cli("eval", "pg19", name, *words).json for name in ("lab/rival", "model"))
    assert found["perplexity"] == expected["perplexity"] and hub.log == []
    assert "HF_HUB_OFFLINE is set" in cli("eval", "pg19", "lab/other", *words).error


@pytest.mark.slow
def test_a_study_reports_its_arms_beside_a_baseline(cli, hub, tmp_path):
    study = load_study("study.yaml", {"evaluations.books.unit": "bytes"})
    steps = plan_steps(study, StudyFolder.at("out"))
    assert steps[0].name == "books-baseline-rival"
    with open_study(study, steps, StudyFolder.at("out")):
        for step in steps:
            assert cli(*step.command).status == 0 and Path(step.output).exists()
    rows = json.loads((tmp_path / "out/report.json").read_text())["differences"]
    found = [(row["measure"], row["over"], row["verdict"]) for row in rows if row["baseline"] == "rival"]
    assert found == [("bits_per_byte/64", "books", "not ranked"), ("bits_per_byte/256", None, "out of range")]
    assert "Beside rival" in (tmp_path / "out/report.html").read_text()
    assert cli("compare", "out", "--json").json["differences"] == rows
