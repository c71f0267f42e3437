"""--limit samples the whole of the data."""

import json
from collections import Counter

import pytest

from support.tiny_checkpoints import prose, tiny_checkpoint, write_books, write_rows
from trapezia.eval.choice.questions import read_questions
from trapezia.eval.corpus import streams
from trapezia.eval.job import spread, spread_over
from trapezia.eval.results import read_result


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def records(cli, checkpoint, tmp_path):
    def run(command, *flags):
        assert cli(*command.split(), checkpoint.folder, *flags, "--out", tmp_path / "out").json is not None
        return read_result(tmp_path / "out").records

    return lambda command, *flags: run(command, *flags, "--json")


def test_each_stretch_gives_one_item_and_data_that_alternates_gives_both_kinds():
    chosen = spread(range(1000), 100)
    assert [item // 10 for item in chosen] == list(range(100))
    assert 35 < sum(item % 2 for item in chosen) < 65
    assert spread("abc", 3) == spread("abc", 9) == spread("abc", None) == ["a", "b", "c"]


@pytest.mark.parametrize("limit", [1, 3, 4, 9, 20, 36, 50])
def test_groups_take_turns_until_they_run_out(limit):
    groups = [[(group, place) for place in range(size)] for group, size in enumerate((20, 0, 1, 5, 10))]
    chosen = spread_over(groups, limit)
    assert chosen == sorted(set(chosen)) and len(chosen) == min(limit, 36)
    counts = Counter(group for group, _ in chosen)
    assert all(counts[group] >= min(len(own), max(counts.values()) - 1) for group, own in enumerate(groups))


@pytest.mark.parametrize(
    "words",
    ["eval pg19|--scored=9", "probe perplexity|--scored=9|--conditions=removal", "probe state|--skip=9"],
)
def test_a_limit_samples_across_the_books(records, tmp_path, words):
    books = write_books(tmp_path / "books.jsonl", *[200] * 6)
    found = records(*words.split("|"), "--data", books, "--lengths=40", "--limit=3")
    assert sorted({record["book"] // 2 for record in found}) == [0, 1, 2]


def test_a_limit_samples_across_a_corpus_and_tokenises_only_what_it_needs(
    records, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(streams, "GROUP_DOCUMENTS", 1)
    tokenised, encode_each = [], streams.encode_each
    monkeypatch.setattr(
        streams,
        "encode_each",
        lambda texts, tokenizer: tokenised.extend(texts) or encode_each(texts, tokenizer),
    )
    found = records(
        "eval corpus", "--data", write_books(tmp_path / "b.jsonl", *[90] * 9), "--length=16", "--limit=3"
    )
    places = [tuple(map(int, record["item"].split("/"))) for record in found]
    assert [group // 3 for group, _ in places] == [0, 1, 2] and len(tokenised) == 3
    for record, (group, place) in zip(found, places, strict=True):
        row = checkpoint.tokenizer.encode(prose(90, group))[16 * place :][:16]
        assert record["nll"] == pytest.approx([checkpoint.nll(row).sum().item()], rel=1e-4)


def test_a_limit_is_filled_where_most_groups_are_too_short(records, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "GROUP_DOCUMENTS", 1)
    books = write_books(tmp_path / "b.jsonl", 200, *[1] * 20)
    assert len(records("eval corpus", "--data", books, "--length=16", "--limit=2")) == 2


def test_a_limit_samples_across_each_tasks_questions(tmp_path):
    rows = [
        {"task": task, "content": [{"text": f"{number}"}], "candidates": ["a", "b"], "answer": "a"}
        for task in ("one", "two")
        for number in range(30)
    ]
    questions = read_questions([str(write_rows(tmp_path / "questions.jsonl", rows))], limit=3)
    assert [int(each.text) // 10 for each in questions] == [0, 1, 2] * 2
    assert all(each.name == f"{each.task}/{json.loads(each.text)}" for each in questions)
