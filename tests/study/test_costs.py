"""`trapezia plan --study` adds up the runs that will be trained, and judges the size of their data."""

import pytest

from support.studies import write_study
from support.tiny_data import tiny_dataset, tiny_documents, tiny_tokenizer, write_jsonl
from trapezia.data.dataset import open_dataset


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_paper_costs_what_its_runs_do(cli):
    runs = [
        cli("plan", "--config", size, "--gpus", ranks, "--model.rope_fraction", share, "--json").json
        for size, ranks in (("187m", 16), ("444m", 32))
        for share in (0, 0.5)
    ]
    plan = cli("plan", "--study", "paper", "--set", "seeds=[1,2]", "--json").json
    assert plan["runs"] == 8 and plan["warnings"] == []
    for figure in "gpu_hours", "run_bytes", "tokens":
        assert plan[figure] == pytest.approx(2 * sum(run[figure] for run in runs))
    assert plan["data_bytes"] == pytest.approx(runs[0]["data_bytes"], rel=1e-3)
    assert "GPU-hours" in cli("plan", "--study", "paper").out


def test_only_the_chosen_candidate_is_charged_for_more_seeds_and_a_trunk_once(cli, tmp_path):
    tune = {"optimizer.min_lr": [0, 1e-4, 1e-3]}
    config = write_study(tmp_path, trunk={"steps": 6}, arms={"a": {}, "b": {"steps": 10}}, tune=tune)
    arms = cli("plan", "--study", config, "--json").json["arms"]
    found = [(arm["name"], arm["runs"], arm["tokens"] // 256) for arm in arms]
    assert found == [("trunk", 2, 2 * 6), ("a", 4, 4 * 2), ("b", 4, 4 * 4)]
    assert arms[2]["gpu_hours"] == pytest.approx(2 * arms[1]["gpu_hours"])


@pytest.mark.parametrize(("epochs", "message"), [(0.1, "far more"), (0.6, None), (2, "will be repeated")])
@pytest.mark.parametrize("prepared", [True, False])
def test_too_much_and_too_little_data_are_named(cli, tmp_path, prepared, epochs, message):
    dataset = tiny_dataset(tmp_path, 40)
    text = write_jsonl(tmp_path / "text.jsonl", tiny_documents(40))
    own = f"data.sources=[{text}]", f"data.tokenizer={tiny_tokenizer(tmp_path)}", "data.hold_out=0"
    tokens = round(epochs * open_dataset(dataset).tokens("train"))
    changes = "--set", *([f"train.data.path={dataset}"] if prepared else own), f"train.tokens={tokens}"
    for words in ("plan", "--study", "tiny"), ("study", "--config", "tiny", "--dry_run"):
        warnings = cli(*words, *changes, "--json").json["warnings"]
        assert [message in warning for warning in warnings] == ([True] if message else [])


def test_a_corpus_on_the_hub_is_judged_without_a_download(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = "study", "--config", "paper", "--dry_run", "--set", "train.steps=2000"
    assert "far more than the 1,048,576,000" in cli(*words).out
    assert "A data.max_tokens of 1,100,000,000 would do" in cli(*words, "data.max_tokens=null").out


def test_one_run_is_told_that_it_needs_little_of_its_data(cli, tmp_path):
    words = "plan", "--config", "tiny", "--data.path", tiny_dataset(tmp_path, 40), "--steps"
    assert "far more than the run needs" in cli(*words, 2).out
    assert "warning" not in cli(*words, 20).out


def test_the_flags_of_one_run_and_of_a_study_do_not_mix(cli):
    assert "--steps is for one run" in cli("plan", "--study", "tiny", "--steps", 5).error
    assert "Name it with --study" in cli("plan", "--config", "tiny", "--set", "train.steps=5").error


def test_a_count_of_tokens_without_a_tokenizer_is_called_an_estimate(cli, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", tiny_documents(40))
    words = "plan", "--study", "tiny", "--json", "--set", f"data.sources=[{text}]", "data.hold_out=0"
    (guessed,) = cli(*words, "train.tokens=10000000").json["warnings"]
    assert "repeated" in guessed and "an estimate, at 4 bytes a token" in guessed
    (limited,) = cli(*words, "train.tokens=10000000", "data.max_tokens=1000").json["warnings"]
    assert "repeated" in limited and "estimate" not in limited
