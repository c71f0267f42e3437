"""Bits per byte count the text's own bytes, whatever the tokenizer keeps of them."""

import json

import pytest

from support.tiny_checkpoints import write_rows
from support.tiny_models import tiny_model
from trapezia.eval.corpus import streams
from trapezia.eval.results import read_result
from trapezia.models.checkpoint import save_model

# Each is one token, and 11 bytes with the spaces before it. The tokenizer keeps 3 or fewer.
WORDS = ["        THE", "     ｏｆ", "  語語語"]
LOSSY = {
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]},
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "</s>": 1, "the": 2, "of": 3}, "unk_token": "?"},
}


@pytest.fixture
def evaluate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    model = tiny_model(vocab_size=4)
    save_model(tmp_path / "model", model.config, model.state_dict())
    (tmp_path / "model" / "tokenizer.json").write_text(json.dumps(LOSSY))
    write_rows(tmp_path / "text.jsonl", [{"text": "".join(WORDS * 30)}, {"text": "".join(WORDS[::-1] * 30)}])
    return lambda evaluator, *flags: cli("eval", evaluator, "model", *flags, "--out=out", "--json")


def test_a_window_counts_the_bytes_of_the_book(evaluate, tmp_path):
    assert evaluate("pg19", "--data=text.jsonl", "--lengths=40", "--scored=9").status == 0
    assert {record["bytes"] for record in read_result(tmp_path / "out").records} == {9 * 11}


@pytest.mark.parametrize("cached", [False, True])
def test_a_stream_counts_the_bytes_of_its_documents(evaluate, tmp_path, monkeypatch, cached):
    monkeypatch.setattr(streams, "CACHED_CHARACTERS", 1 if cached else 10**9)
    assert evaluate("corpus", "--data=text.jsonl", "--length=91").status == 0
    # Neither a stream's first token nor EOS stands for scored text.
    assert [record["bytes"] for record in read_result(tmp_path / "out").records] == [[89 * 11]] * 2


def test_a_prepared_set_whose_tokens_have_lost_text_gives_no_figure(cli, evaluate):
    flags = "--tokenizer=model", "--out=set", "--workers=1", "--validation_tokens=50"
    assert cli("prepare", "text.jsonl", *flags).status == 0
    found = evaluate("corpus", "--data=set", "--length=32")
    assert found.json["bits_per_byte"]["all"] is None and "give --data the text itself" in found.err
