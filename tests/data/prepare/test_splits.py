"""What `prepare` holds out, and what a budget takes."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers

from support.mock_hub import connected, running_hub
from support.prepared import plain_ids, snapshot, stored_documents, stored_ids
from support.tiny_data import tiny_documents, tiny_tokenizer, write_jsonl
from trapezia.data import checksums, readers
from trapezia.data.prepare import splits
from trapezia.data.prepare import text as text_sets

WORDS = 1000  # of each topic. A word is one token, and its id tells its topic.


def documents(topic, count, words=(20, 80)):
    draw = random.Random(topic)
    ids = range(topic * WORDS, (topic + 1) * WORDS)
    return [(*draw.choices(ids, k=draw.randint(*words)), 2) for _ in range(count)]


def topics(found):
    return Counter(token // WORDS for document in found for token in document if token != 2)


@pytest.fixture
def prepare(tmp_path, cli, monkeypatch):
    """Each source is a folder, with a file for each of its lists of documents."""
    monkeypatch.setattr(text_sets, "MIN_SHARD_BYTES", 1)
    monkeypatch.setattr(text_sets, "BATCH_CHARACTERS", 2000)
    monkeypatch.setattr(checksums, "READ_BYTES", 1000)
    monkeypatch.setattr(readers, "WHOLE_CHARACTERS", 3000)
    monkeypatch.setattr(readers, "PIECE_CHARACTERS", 1000)
    words = {"</s>" if number == 2 else f"w{number}": number for number in range(5 * WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(model := tmp_path / "tokenizer.json"))

    def run(sources, *flags, out="out"):
        for name, files in sources.items():
            for number, own in enumerate(files):
                texts = [" ".join(f"w{token}" for token in document[:-1]) for document in own]
                write_jsonl(tmp_path / f"{name}/{number:02}.jsonl", texts)
        folders = [tmp_path / name for name in sources]
        outcome = cli("prepare", *folders, "--tokenizer", model, "--out", tmp_path / out, "--json", *flags)
        if (tmp_path / out / "manifest.json").exists():
            outcome.validation = stored_documents(tmp_path / out, "validation")
            outcome.train = stored_documents(tmp_path / out, "train")
        return outcome

    return run


def test_no_copy_of_a_validation_document_stays_in_training(prepare):
    own = documents(1, 200)
    made = prepare({"a": [own, own[::-1]], "backup": [own]}, "--validation_tokens", 1500)
    assert len(set(made.validation)) == len(made.validation) > 20
    assert made.train == [each for each in (*own, *own[::-1], *own) if each not in made.validation]
    assert made.json["validation_duplicates"] == 2 * len(made.validation)
    assert made.json["documents"] == len(made.validation) + len(made.train)


@pytest.mark.parametrize("words", [(20, 80), (15_000, 20_000)], ids=["short", "long"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_validation_has_the_size_asked_for_and_each_source_in_proportion(prepare, words, as_folder):
    count = 20_000 // words[1]
    files = [documents(1, 2 * count, words), documents(2, count, words), documents(3, count, words)]
    sources = {"all": files} if as_folder else {str(number): [own] for number, own in enumerate(files)}
    made = prepare(sources, "--validation_tokens", 9000)
    held, whole = topics(made.validation), topics(document for own in files for document in own)
    assert 0.85 < made.json["validation_tokens"] / 9000 < 1.15 and held + topics(made.train) == whole
    longest = max(map(len, made.validation))
    for topic in whole:
        assert held[topic] == pytest.approx(9000 * whole[topic] / whole.total(), abs=longest) and held[topic]


def test_the_start_of_validation_has_every_source_too(prepare):
    made = prepare({name: [documents(int(name), 100)] for name in "123"}, "--validation_tokens", 5000)
    assert set(topics(made.validation[:20])) == {1, 2, 3}


def test_a_small_source_is_in_both_splits_beside_a_large_one(prepare):
    made = prepare({"large": [documents(1, 600)], "small": [documents(2, 2)]})
    assert set(topics(made.validation)) == set(topics(made.train)) == {1, 2}


def test_a_source_of_one_short_document_is_left_for_training(prepare):
    made = prepare({"large": [documents(1, 600)], "small": [documents(2, 1)]})
    assert made.train[-1] == documents(2, 1)[0] and "small has too little text" in made.err


@pytest.mark.parametrize("flags", [(), ("--max_tokens", 15_000)])
def test_a_passage_of_a_long_document_leaves_its_copies_too(prepare, tmp_path, flags):
    book = documents(1, 1, (20_000, 20_000))
    made = prepare({"a": [book], "backup": [book]}, "--validation_tokens", 600, *flags)
    train = np.array(stored_ids(tmp_path / "out")[made.json["validation_tokens"] :], ">u2").tobytes()
    assert made.json["validation_duplicates"] == len(made.validation) == 2
    for passage in made.validation:
        content = np.array(passage[:-1], ">u2").tobytes()
        assert content in np.array(book[0], ">u2").tobytes() and content[:20] not in train


def test_a_budget_is_shared_by_size_and_names_the_files_that_it_leaves(prepare):
    large = documents(1, 600)
    made = prepare({"a": [large[:300], large[300:]], "b": [documents(2, 200)]}, "--max_tokens", 8000)
    assert made.json["train_tokens"] == 8000 and set(topics(made.validation)) == {1, 2}
    assert topics(made.train)[2] == pytest.approx(2000, rel=0.1)
    assert "leaves the last 1 of the 2 files of" in made.err


def test_the_others_make_up_for_a_source_that_is_smaller_than_it_looks(prepare, tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b/padding.jsonl").write_text(json.dumps({"text": "w2000", "padding": "x" * 200_000}))
    made = prepare({"a": [documents(1, 300)], "b": [documents(2, 10)]}, "--max_tokens", 8000)
    assert made.json["train_tokens"] == 8000
    assert (topics(made.train) + topics(made.validation))[2] == topics(documents(2, 10))[2] + 1


@pytest.mark.parametrize("validation", [0, 900])
def test_parts_that_went_further_change_no_byte(prepare, tmp_path, validation):
    short, book = documents(1, 100), documents(2, 1, (9000, 9000))
    sources = {"a": [short[:30], short, short], "b": [book, short], "c": [book]}
    flags = "--validation_tokens", validation, "--max_tokens", 9000
    assert prepare(sources, *flags, out="whole").json["train_tokens"] == 9000
    for name, parts in {
        "all": [("--part", "0/1")],
        "some": [(*flags, "--part", f"{n}/3") for n in (2, 0)],
    }.items():
        assert not any(prepare(sources, *part, out=name).status for part in parts)
        prepare(sources, *flags, out=name)
        assert snapshot(tmp_path / name) == snapshot(tmp_path / "whole")


def test_a_budget_bounds_the_work_within_one_document(prepare):
    made = prepare({"a": [documents(1, 1, (60_000, 60_000))]}, "--max_tokens", 1000, "--workers", 1)
    counts = [
        int(line.split()[1].replace(",", "")) for line in made.err.splitlines() if line.startswith("Made")
    ]
    assert made.json["train_tokens"] == 1000 < sum(counts) < 3000


@pytest.mark.parametrize("flags", [(), ("--max_tokens", 100)])
def test_a_source_of_nothing_but_copies_is_refused(prepare, monkeypatch, flags):
    monkeypatch.setattr(splits, "FREE_OVERWORK_TOKENS", 0)
    sources = {"a": [documents(1, 1) * 300]}
    assert "little but copies" in prepare(sources, "--validation_tokens", 100, *flags).error
    assert prepare(sources, "--validation_tokens", 0, *flags).status == 0


def test_the_many_files_of_a_shells_pattern_are_one_source(prepare, monkeypatch):
    monkeypatch.setattr(text_sets, "MIN_SHARD_BYTES", 1 << 20)
    own = documents(1, 70)
    made = prepare({f"{number:02}": [[each]] for number, each in enumerate(own)}, "--validation_tokens", 200)
    assert set(made.validation) < set(own) and len(made.validation) < 8 and made.json["documents"] == 70


def test_the_papers_validation_set_is_its_first_whole_documents(tmp_path, cli, monkeypatch):
    texts, model = tiny_documents(30), tiny_tokenizer(tmp_path)
    files = {
        "README.md": b"---\nconfigs:\n- {config_name: sample-350BT, data_files: '*.jsonl'}\n---\n",
        "0.jsonl": write_jsonl(tmp_path / "0.jsonl", [*texts[:20], texts[1], *texts[20:]]).read_bytes(),
    }
    ids = plain_ids(model, texts)
    flags = "--validation_tokens", 1500, "--max_tokens", len(ids) - 3000, "--out", tmp_path / "out", "--json"
    with running_hub() as hub, connected(hub, tmp_path / "home", monkeypatch):
        hub.publish("HuggingFaceFW/fineweb-edu", files, "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9")
        result = cli("prepare", "fineweb-edu", "--tokenizer", model, *flags).json
    assert (result["validation_tokens"], result["validation_duplicates"]) == (ids.index(2, 1499) + 1, 1)
    assert stored_ids(tmp_path / "out") == ids[: result["validation_tokens"] + len(ids) - 3000]
