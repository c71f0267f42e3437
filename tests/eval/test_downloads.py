"""The evaluators' default data, from a hub on loopback and then with no network."""

import io
import json
import shutil
import zipfile

import pytest
from huggingface_hub import HfFileSystem

from support.mock_hub import connected, running_hub
from support.tiny_checkpoints import prose, tiny_checkpoint
from trapezia.cli.main import parse
from trapezia.errors import UserError
from trapezia.eval.harness.suite import load_suite
from trapezia.eval.longbench import data as longbench
from trapezia.eval.registry import find_evaluator


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def archive():
    example = {"context": prose(20), "input": "why", "answers": ["river"], "length": 20}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as zipped:
        zipped.writestr("data/qasper_e.jsonl", lines(example))
    return content.getvalue()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_checkpoint(tmp_path / "model")
    question = {"goal": "Cross the river", "sol1": "a bridge", "sol2": "a stone", "label": 0}
    with running_hub() as hub, connected(hub, tmp_path / "home", monkeypatch):
        monkeypatch.setattr(longbench, "PROMPTS_URL", f"{hub.url}/THUDM/LongBench/resolve/main")
        books = {f"{split}.jsonl": lines({"text": prose(99)}) for split in ("train", "test")}
        hub.publish("fla-hub/pg19", books)
        hub.publish("codeparrot/codeparrot-clean-valid", {"file-0.json": lines({"content": prose(99)})})
        hub.publish("baber/piqa", dict.fromkeys(("train.jsonl", "validation.jsonl"), lines(question)))
        hub.publish("zai-org/LongBench", {"data.zip": archive()})
        config = {longbench.TEMPLATES: lines({"qasper": "{context}"}), longbench.LIMITS: lines({"qasper": 2})}
        hub.publish("THUDM/LongBench", config)
        yield hub


def needs(command):
    words = command.split()
    evaluator = find_evaluator(" ".join(words[:2]))
    args = parse(words)[1]
    options, _ = evaluator.parse_flags({flag: args[flag] for flag in evaluator.list_flags()})
    return evaluator.downloads(options)


@pytest.mark.parametrize(
    "command",
    [
        "eval pg19 model --lengths 120",
        "eval corpus model --corpus codeparrot --length 64",
        "eval longbench model --tasks qasper",
        "eval tasks model --tasks piqa",
    ],
)
def test_staged_data_needs_no_network(cli, hub, tmp_path, monkeypatch, command):
    def be_offline(offline):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", offline)

    assert {download.is_staged() for download in needs(command)} == {False}
    be_offline(True)
    assert "trapezia fetch" in cli(*command.split()).error
    assert hub.log == []

    be_offline(False)
    for download in needs(command):
        download.stage()
    hub.log.clear()
    assert all(download.is_staged() for download in needs(command))
    be_offline(True)
    offline = cli(*command.split(), "--json").json
    assert hub.log == []

    be_offline(False)
    shutil.rmtree(tmp_path / "home")
    shutil.rmtree(tmp_path / "evaluations")
    assert not any(download.is_staged() for download in needs(command))
    assert cli(*command.split(), "--json").json == offline


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("eval pg19 run --data .", []),
        ("probe state run", ["fla-hub/pg19 validation"]),
        ("eval corpus run --corpus triviaqa", ["mandarjoshi/trivia_qa rc validation"]),
        ("eval pg19 run --data lab/pg19", ["lab/pg19 test"]),
        ("eval pg19 run --data lab/pg19 --split train", ["lab/pg19 train"]),
        ("eval pg19 run --data lab/novels", ["lab/novels held-out"]),
        ("eval corpus run --corpus triviaqa --data lab/copy", ["lab/copy rc validation"]),
        ("eval corpus run --data fineweb-edu", ["fineweb-edu (its first tokens)"]),
        ("eval longbench run --data .", ["LongBench's prompts"]),
        ("eval longbench run --prompts .", ["zai-org/LongBench"]),
        ("eval tasks run --data .", []),
        ("probe layers run", ["EleutherAI/lambada_openai default test", "Relations"]),
        ("probe layers run --lambada .", []),
    ],
)
def test_only_what_is_not_local_is_staged(tmp_path, monkeypatch, command, names):
    monkeypatch.chdir(tmp_path)
    assert [download.name for download in needs(command)] == names


def test_a_page_in_place_of_the_prompts_is_not_kept(hub):
    hub.publish("THUDM/LongBench", dict.fromkeys(longbench.PROMPT_FILES, b"<html>Log in</html>"))
    with pytest.raises(UserError, match="give --prompts"):
        longbench.stage_prompts()
    assert not longbench.prompts_are_staged()


def test_a_model_on_the_hub(cli, hub, tmp_path):
    hub.publish("lab/tiny", {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()})
    remote, local = (
        cli("eval", "pg19", name, "--lengths", 120, "--json").json for name in ("lab/tiny", "model")
    )
    assert remote["perplexity"] == local["perplexity"]
    assert remote["folder"] == "evaluations/lab-tiny/pg19"


@pytest.mark.parametrize("trouble", ["429", "503"])
def test_a_task_outlasts_a_refusal_of_any_one_request(hub, tmp_path, monkeypatch, trouble):
    monkeypatch.setattr("trapezia.data.hub.FIRST_WAIT_SECONDS", 0.001)

    def load():
        hub.log.clear()
        shutil.rmtree(tmp_path / "home", ignore_errors=True)
        HfFileSystem.clear_instance_cache()
        return list(load_suite(["piqa"]).tasks["piqa"].eval_docs)

    undisturbed = load()
    for number in range(len(hub.log)):
        hub.trouble = lambda method, path, number=number: trouble if len(hub.log) == number else None
        assert load() == undisturbed
        assert hub.log[number][2] == trouble


def test_a_hub_that_stays_down_has_a_slurm_job_tried_again(cli, hub, monkeypatch):
    monkeypatch.setattr("trapezia.data.hub.ATTEMPTS", 1)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert cli("eval", "tasks", "model", "--tasks", "hellaswag").status == 2  # This hub does not have it.
    hub.trouble = lambda method, path: "503"
    assert cli("eval", "tasks", "model", "--tasks", "piqa").status == 69
