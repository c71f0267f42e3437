import json

import pytest

from support.mock_hub import connected, running_hub
from support.tiny_data import tiny_documents, tiny_tokenizer
from trapezia.study.config import load_study
from trapezia.study.fetch import list_downloads
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps

STUDY = """
extends: tiny
data: {sources: lab/web, tokenizer: lab/tokenizer, hold_out: 0, books: lab/books, max_tokens: 5000, parts: 1}
"""


def rows(seed):
    return "".join(json.dumps({"text": text}) + "\n" for text in tiny_documents(40, seed)).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.yaml").write_text(STUDY)
    with running_hub() as server, connected(server, tmp_path / "home", monkeypatch):
        server.publish("lab/web", {"train.jsonl": rows(0)})
        server.publish("lab/books", {"train.jsonl": rows(1)})
        server.publish("lab/tokenizer", {"tokenizer.model": tiny_tokenizer(tmp_path / "made").read_bytes()})
        yield server


def test_fetch_goes_past_a_gated_set_and_then_the_study_reads_offline(cli, hub, monkeypatch):
    fetch = "fetch", "--config", "study.yaml", "--json"
    missing = cli(*fetch, "--check")
    assert missing.status == 1 and set(json.loads(missing.out)["downloads"].values()) == {"missing"}
    assert hub.log == []

    hub.gated.add("lab/books")
    assert "1 of 3 could not be staged" in cli(*fetch).error
    hub.gated.clear()
    assert sorted(cli(*fetch).json["downloads"].values()) == ["fetched", "staged", "staged"]

    hub.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert cli(*fetch, "--check").status == 0
    prepare = plan_steps(load_study("study.yaml"), StudyFolder.at("out"))[0]
    assert cli(*prepare.command, "--workers", 1, "--json").json["tokens"] > 5000
    assert hub.log == []


def test_fetch_says_at_once_that_the_hub_is_switched_off(cli, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "cannot be fetched. Unset it" in cli("fetch", "--config", "study.yaml").error
    assert hub.log == []


def test_the_paper_s_downloads_cover_every_evaluator_and_end_with_the_corpus():
    study = load_study("paper")
    names = [each.name for each in list_downloads(study.data, plan_steps(study, StudyFolder.at("out")))]
    wanted = "Llama-3.1", "pg19 test", "pg19 validation", "codeparrot", "MATH-Hard", "trivia_qa", "slimpajama"
    for part in (*wanted, "LongBench's prompts", "zai-org/LongBench", "hellaswag", "lambada", "Relations"):
        assert any(part in name for name in names), part
    assert len(set(names)) == len(names) and names[-1] == "the corpus fineweb-edu"
