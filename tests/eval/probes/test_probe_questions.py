import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from trapezia.data.sources import Source
from trapezia.data.tokenizer import load_tokenizer
from trapezia.errors import UserError
from trapezia.eval.probes.questions import (
    RELATIONS,
    Fact,
    Question,
    lambada_questions,
    read_relations,
    relation_questions,
    relations_staged,
    stage_relations,
)

CAPITALS = {
    "prompt_templates": ["{} is ruled from", "{}"],
    "samples": [{"subject": "Perú {}", "object": "Lima"}],
}


@pytest.mark.parametrize(
    ("guess", "right"),
    [
        (" Fin", True),
        ("ﬁN", True),
        (" FINLAND ", True),
        ("Finlands", False),
        ("in", False),
        (" ", False),
        ("", False),
    ],
)
def test_a_relation_is_answered_by_a_prefix_of_its_object(guess, right):
    tokenizer = SimpleNamespace(vocab_size=2, decode=lambda ids: "".join([guess, "other"][i] for i in ids))
    question = Question("", "relations", [1], [1, 1], "Finland")
    assert question.is_answered_by([0, 1], tokenizer) == right
    assert not question.is_answered_by([2, 0], tokenizer)


def test_a_last_word_needs_every_token():
    question = Question("", "lambada", [1], [4, 5])
    assert [question.is_answered_by(guess, None) for guess in ([4, 5], [4, 6], [3, 5])] == [
        True,
        False,
        False,
    ]


def test_the_studys_data(shared):
    tokenizer = load_tokenizer(shared / "golden" / "protocol")
    folder = [str(shared / "data" / "relations")]
    facts = read_relations(folder)
    assert len(facts) == 2359
    assert Fact("country_capital_city", 1, "The capital city of Canada is", "Ottawa") in facts
    few = relation_questions(folder, tokenizer, limit=5).items
    assert sorted(question.name.split("/")[1] for question in few) == list(RELATIONS)
    assert {question.prompt[0] for question in few} == {tokenizer.bos_id}

    source = Source((str(shared / "data" / "lm_eval" / "lambada_openai_test.jsonl"),))
    first, second = lambada_questions(source, tokenizer).items[:2]
    assert [tokenizer.decode(question.answer).strip() for question in (first, second)] == ["signs", "Shane"]
    assert tokenizer.decode(first.prompt).endswith("I don't care about")
    assert first.prompt[0] != tokenizer.bos_id


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("locations", [["."], ["*.JSON"], ["capital.JSON", "."]])
def test_relations_are_read_however_they_are_saved_and_named(locations, encoding):
    Path("capital.JSON").write_text(
        json.dumps(CAPITALS, ensure_ascii=False, indent=1), encoding, newline="\r\n"
    )
    Path("._capital.JSON").write_bytes(b"\0")
    assert read_relations(locations) == [Fact("capital", 0, "Perú {} is ruled from", "Lima")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt_templates": ["no subject"]}, "needs prompt_templates"),
        ({"prompt_templates": "{} is"}, "needs prompt_templates"),
        ({"samples": []}, "needs samples"),
        ({"samples": [{"subject": "Peru", "object": " "}]}, "Sample 1 of bad.json"),
        ({"samples": [["Peru", "Lima"]]}, "Sample 1 of bad.json"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, cause):
    Path("bad.json").write_text(json.dumps(CAPITALS | change))
    with pytest.raises(UserError, match=cause):
        read_relations(["bad.json"])


def test_missing_and_like_named_files_are_refused():
    for folder in ("a", "b"):
        Path(folder).mkdir()
        with pytest.raises(UserError, match="names no JSON file"):
            read_relations([folder])
        Path(folder, "capital.json").write_text(json.dumps(CAPITALS))
    with pytest.raises(UserError, match="the same relation"):
        read_relations(["a", "b"])


def test_the_default_relations_are_staged_once_and_then_read_offline(tmp_path, monkeypatch):
    asked = []

    def answer(url, timeout):
        asked.append(url)
        return io.BytesIO(json.dumps(CAPITALS).encode())

    monkeypatch.setattr("urllib.request.urlopen", answer)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="--relations"):
        read_relations(None)
    assert not relations_staged()
    with monkeypatch.context() as online:
        online.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        stage_relations()
    assert relations_staged()
    assert len(read_relations(None)) == len(set(asked)) == len(asked) == 5
