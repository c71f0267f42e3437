"""An evaluation on other data or settings gets its own result, and displaces none."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from support.tiny_checkpoints import prose, tiny_run, write_books
from trapezia.eval import pg19 as evaluator
from trapezia.eval.results import fingerprint, match_names, read_result
from trapezia.study.folder import StudyFolder


@pytest.fixture
def pg19(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_books(tmp_path / "test.jsonl", 60)
    write_books(tmp_path / "other.jsonl", 70)

    def run(model, *words, data="test.jsonl"):
        return cli("eval", "pg19", model, "--data", data, "--lengths=40", "--scored=9", "--json", *words)

    return run


@pytest.mark.parametrize("change", ["--data=other.jsonl", "--lengths=30", "--scored=8", "--precision=bf16"])
def test_other_data_or_settings_go_beside_the_first_result(pg19, tmp_path, change):
    tiny_run(tmp_path / "run", [4])
    first, second = pg19("run").json, pg19("run", change).json
    assert Path(first["folder"]).name == "pg19" and second["folder"].startswith(first["folder"] + "-")
    for words, found in (((), first), ((change,), second)):
        again = pg19("run", *words)
        assert again.json == found and "already finished" in again.err
        assert read_result(Path(found["folder"])).summary["perplexity"] == found["perplexity"]


def test_data_is_known_by_its_content_and_not_by_its_path(pg19, tmp_path):
    tiny_run(tmp_path / "run", [4])
    first = pg19("run").json
    Path("test.jsonl").rename("moved.jsonl")
    Path("other.jsonl").rename("test.jsonl")
    assert pg19("run", data="moved.jsonl").json == first
    assert pg19("run").json["folder"] != first["folder"]


def test_an_evaluation_that_finishes_meanwhile_is_not_displaced(pg19, tmp_path, monkeypatch):
    run, measure, overtaking = tiny_run(tmp_path / "run", [4]), evaluator.measure_windows, []

    def overtaken(*arguments, **keywords):
        monkeypatch.setattr(evaluator, "measure_windows", measure)
        if not overtaking:
            overtaking.append(pg19("run", data="other.jsonl").status)
        return measure(*arguments, **keywords)

    monkeypatch.setattr(evaluator, "measure_windows", overtaken)
    pg19("run")
    assert len(list(run.evaluation(4).glob("*/result.json"))) == 2
    assert read_result(run.evaluation(4) / "pg19").data["fingerprint"] == fingerprint([prose(70)])


def test_equal_variants_are_matched_in_whatever_order_they_were_made(pg19, tmp_path):
    made = {}
    for name, order in {"a": ("test", "other"), "b": ("other", "test"), "c": ("other",)}.items():
        tiny_run(tmp_path / name, [4])
        made |= {Path(pg19(name, data=f"{books}.jsonl").json["folder"]): books for books in order}
    names = match_names(list(made))
    assert len(set(names.values())) == len({(names[folder], books) for folder, books in made.items()}) == 2


def test_only_a_studys_own_step_writes_its_result(pg19, tmp_path, monkeypatch):
    study = StudyFolder(tmp_path / "study")
    run = tiny_run(study.runs / "a" / "seed-42", [4])
    own = run.evaluation(4) / "pg19"
    step = {"name": "pg19-a", "command": ["eval", "pg19"], "output": str(own / "result.json")}
    described = {"format": "trapezia.study", "version": 1, "folder": str(study.path), "steps": [step]}
    study.description.write_text(json.dumps(described))

    def as_step(data):
        with monkeypatch.context() as patch:
            for name, value in study.variables.items():
                patch.setenv(name, value)
            return pg19(run.path, "--name=pg19", data=data).json

    assert pg19(run.path, data="other.jsonl").json["folder"] != str(own) and not own.exists()
    result = as_step("test.jsonl")
    assert pg19(run.path).json == result
    assert pg19(run.path, "--backend=reference").json["folder"] != str(own)
    for named in ("--name=pg19", f"--out={own}"):
        assert "holds a study's result" in pg19(run.path, named, data="other.jsonl").error
    assert read_result(own).summary["perplexity"] == result["perplexity"]
    assert as_step("other.jsonl")["folder"] == str(own)


def test_another_version_of_lm_eval_is_measured_anew(pg19, tmp_path):
    result = read_result(Path(pg19(tiny_run(tmp_path / "run", [4]).path).json["folder"]))
    before, after = (replace(result, data={**result.data, "lm_eval": each}) for each in ("0.4.1", "0.4.2"))
    assert before.key != after.key and before.variant == after.variant
