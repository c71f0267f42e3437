import json
import math
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from support.mock_hub import connected, running_hub
from support.tiny_checkpoints import prose, tiny_checkpoint, tiny_run, write_books, write_rows
from support.tiny_models import tiny_model
from trapezia.eval.corpus import streams
from trapezia.eval.corpus.evaluator import CorpusOptions
from trapezia.eval.results import fingerprint, read_result
from trapezia.models.checkpoint import save_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def corpus(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return lambda *words: cli("eval", "corpus", checkpoint.folder, *words, "--json")


def joined(tokenizer, texts):
    return [token for text in texts for token in (*tokenizer.encode(text), tokenizer.eos_id)]


@pytest.mark.parametrize("cached", [False, True])
def test_groups_are_cut_into_streams_and_binned(corpus, checkpoint, tmp_path, monkeypatch, cached):
    monkeypatch.setattr(streams, "GROUP_DOCUMENTS", 2)
    monkeypatch.setattr(streams, "CACHED_CHARACTERS", 1 if cached else 10**9)
    texts = [prose(30, seed) for seed in range(5)]
    data = write_rows(tmp_path / "text.jsonl", ({"text": text} for text in [texts[0], " ", *texts[1:]]))
    found = corpus("--data", data, "--length", 32, "--bin", 16).json

    groups = [joined(checkpoint.tokenizer, texts[start : start + 2]) for start in (0, 2, 4)]
    rows = [group[32 * index :][:32] for group in groups for index in range(len(group) // 32)]
    nll = sum(checkpoint.nll(row).numpy() for row in rows) / len(rows)
    size = sum(sum(checkpoint.tokenizer.token_bytes(row[1:])) for row in rows) / len(rows)
    expected = {"0-16": nll[:16].mean(), "16-32": nll[16:].mean(), "all": nll.mean()}
    assert found["perplexity"] == pytest.approx({key: math.exp(expected[key]) for key in expected}, rel=1e-4)
    assert found["tokens"] == {"0-16": 16 * len(rows), "16-32": 15 * len(rows), "all": 31 * len(rows)}
    assert found["bits_per_byte"]["all"] == pytest.approx(nll.sum() / size / math.log(2), rel=1e-5)
    assert len(list(tmp_path.glob("cache/**/*.u32"))) == (3 if cached else 0)


def test_ranks_share_the_tokenising(corpus, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "GROUP_DOCUMENTS", 1)
    flags = "--data", write_books(tmp_path / "text.jsonl", 30, 31, 32), "--length", 32, "--batch_size", 2
    alone = corpus(*flags, "--out", "alone").json

    tokenised, encode_each = [], streams.encode_each
    monkeypatch.setattr(streams, "CACHED_CHARACTERS", 1)
    monkeypatch.setattr(
        streams,
        "encode_each",
        lambda texts, tokenizer: tokenised.extend(texts) or encode_each(texts, tokenizer),
    )
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2", "RANK": "1"})
    assert corpus(*flags, "--out", "shared").status == 0
    os.environ["RANK"] = "0"
    assert corpus(*flags, "--out", "shared").json["perplexity"] == alone["perplexity"]
    assert tokenised == [prose(31, 1), prose(30, 0), prose(32, 2)]  # its own share first, and each once


def test_validation_scores_every_token_once_from_text_or_a_prepared_set(
    cli, corpus, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(streams, "VALIDATION_TOKENS", 150)
    data = write_books(tmp_path / "text.jsonl", *[40] * 10)

    # The split runs on to the end of the document that reaches the count.
    leading = (
        joined(checkpoint.tokenizer, [prose(40, seed) for seed in range(count)]) for count in range(10)
    )
    tokens = next(tokens for tokens in leading if len(tokens) >= 150)
    for name, ids in ("a.bin", tokens), ("b.bin", joined(checkpoint.tokenizer, [prose(40, 99)])):
        torch.tensor(ids, dtype=torch.int16).numpy().tofile(name)
    flags = "--tokenizer", checkpoint.folder, "--out", "prepared", "--validation_tokens", len(tokens)
    assert cli("prepare", "a.bin", "b.bin", "--adopt", "uint16", *flags).status == 0
    nll = torch.cat([checkpoint.nll(tokens[start : start + 65]) for start in range(0, len(tokens) - 1, 64)])
    for words in (["--data", "prepared"], ["--corpus", "fineweb-edu", "--data", data]):
        found = corpus(*words, "--length", 64).json
        assert found["tokens"]["all"] == len(tokens) - 1
        assert found["perplexity"]["all"] == pytest.approx(math.exp(nll.mean()), rel=1e-4)
    first, second = map(read_result, sorted(tmp_path.glob("evaluations/*/corpus-*")))
    assert first.data["fingerprint"] == second.data["fingerprint"]


def test_a_prepared_set_of_another_tokenizer(cli, corpus, shared, tmp_path):
    flags = "--tokenizer", shared / "golden/protocol", "--out", "prepared", "--workers", 1
    assert cli("prepare", write_books(tmp_path / "text.jsonl", 200, 200), *flags).status == 0
    assert "another tokenizer" in corpus("--data", "prepared").error


@pytest.mark.parametrize(
    ("name", "row", "text"),
    [
        ("codeparrot", {"content": "x = 1", "text": "no"}, "x = 1"),
        ("math-hard", {"problem": "1+1", "solution": "2"}, "Problem: 1+1\nSolution:\n2"),
        (
            "triviaqa",
            {
                "search_results": {"search_context": ["web"]},
                "entity_pages": {"wiki_context": ["one", " ", "two"]},
            },
            "one\n\ntwo\n\nweb",
        ),
    ],
)
def test_the_presets_documents(tmp_path, name, row, text):
    data = write_rows(tmp_path / "copy.jsonl", [row])
    assert list(CorpusOptions(corpus=name, data=(str(data),)).get_corpus().texts()) == [text]


def test_real_math_problems(corpus, shared):
    found = corpus(
        "--corpus", "math-hard", "--data", shared / "data/corpora/math_level5.jsonl", "--limit", 1
    ).json
    assert found["tokens"] == {
        "0-1024": 1024,
        "1024-2048": 1024,
        "2048-3072": 1024,
        "3072-4096": 1023,
        "all": 4095,
    }
    assert found["folder"].endswith("corpus-math-hard-limit1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name the text with --data"),
        (["--data", "text.jsonl"], "no stream of 4,096 tokens"),
        (["--data", "text.jsonl", "--corpus", "math-hard"], "record 1, is not a math-hard record"),
        (["--data", "text.jsonl", "--bin", 0], "--bin is 0, and must be at least 1"),
    ],
)
def test_refusals(corpus, tmp_path, flags, message):
    write_books(tmp_path / "text.jsonl", 30)
    assert message in corpus(*flags).error


@pytest.mark.parametrize(
    ("splits", "scored"),
    [(("train", "validation", "test"), 2), (("train", "validation"), 1), (("train",), 0)],
)
def test_a_hub_data_set_is_scored_at_its_held_out_split(corpus, tmp_path, monkeypatch, splits, scored):
    files = {
        f"{name}.jsonl": json.dumps({"text": prose(40, seed)}).encode() for seed, name in enumerate(splits)
    }
    with running_hub() as hub, connected(hub, tmp_path / "home", monkeypatch):
        hub.publish("lab/stories", files)
        result = read_result(Path(corpus("--data=lab/stories", "--length=16").json["folder"]))
    assert result.data["fingerprint"] == fingerprint([fingerprint([prose(40, scored)])])


def test_a_run_on_a_copy_of_the_corpus_is_not_scored_on_its_first_documents(cli, checkpoint, tmp_path):
    text, run = write_books(tmp_path / "copy.jsonl", *[40] * 10), tiny_run(tmp_path / "run", [4])
    flags = (
        "--tokenizer",
        checkpoint.folder,
        "--out",
        tmp_path / "set",
        "--validation_tokens=99",
        "--workers=1",
    )
    assert cli("prepare", text, *flags).status == 0
    run.config.write_text(f"data: {{path: {tmp_path / 'set'}}}")
    assert (
        "are training text" in cli("eval", "corpus", run.path, "--corpus=fineweb-edu", "--data", text).error
    )
    assert cli("eval", "corpus", run.path, "--data", tmp_path / "set").status == 0
    # A set that holds out its first documents, but too few of them.
    manifest = json.loads((tmp_path / "set/manifest.json").read_text())
    del manifest["validation_duplicates"]
    (tmp_path / "set/manifest.json").write_text(json.dumps(manifest))
    refusal = cli("eval", "corpus", run.path, "--corpus=fineweb-edu", "--data", text).error
    assert "are training text" in refusal


# Bits per byte count the text's own bytes, whatever the tokenizer keeps of them.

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
