import json
import math

import numpy as np
import pytest

from support.tiny_checkpoints import prose, tiny_checkpoint, write_books
from trapezia.eval.books import Books, WindowProtocol, select_windows
from trapezia.eval.results import read_result
from trapezia.models import streaming
from trapezia.models.language_model import LanguageModel


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


def counting_books(*lengths):
    tokens = [np.arange(length) + 10**6 * book for book, length in enumerate(lengths)]
    return Books(tokens, [np.ones_like(each) for each in tokens], {}, "books")


@pytest.mark.parametrize("condition", ["native", "removal", "tail_b"])
def test_golden_perplexities(cli, shared, tmp_path, condition):
    golden = shared / "golden/protocol"
    expected = json.loads((golden / "expected.json").read_text())
    flags = [] if condition == "native" else ["--intervention", condition]
    flags += ["--data", golden / "books.jsonl", "--lengths", 256, 1000, "--out", tmp_path]
    found = cli("eval", "pg19", golden, *flags, "--json").json
    assert found["windows"] == expected["windows"]
    assert found["perplexity"] == pytest.approx(expected["perplexity"][condition], rel=1e-4)


def test_strided_windows():
    windows = select_windows(counting_books(200, 201, 225, 1205), WindowProtocol(lengths=(200,)))[200]
    expected = [(1, 0), (2, 0), (2, 10), (2, 20), *((3, start) for start in range(0, 1001, 100))]
    assert [(window.book, window.start) for window in windows] == expected
    for window in windows:
        assert window.tokens.tolist() == [10**6 * window.book + window.start + i for i in range(200)]


def test_the_probe_scores_the_same_targets_at_every_length():
    books = counting_books(999, 1000, 3000, 2000, 500, 1500)
    windows = select_windows(books, WindowProtocol("probe", (200, 1000), books=3))
    drawn = sorted(np.random.default_rng(42).choice([1, 2, 3, 5], 3, replace=False))
    assert [window.book for window in windows[1000]] == drawn
    for short, long in zip(windows[200], windows[1000], strict=True):
        assert (short.length, long.length) == (200, 1000)
        assert short.tokens.tolist() == long.tokens[-200:].tolist()
        assert short.tokens[0] == 10**6 * short.book + short.start


@pytest.mark.parametrize("protocol", ["strided", "probe"])
def test_streamed_windows_match_one_pass(cli, checkpoint, tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(streaming, "PIECE_TOKENS", 48)  # The scored tokens span two pieces.
    flags = "--lengths", 110, "--scored", 30, "--limit", 3, "--protocol", protocol, "--out", tmp_path / "out"
    found = cli(
        "eval", "pg19", checkpoint.folder, "--data", write_books(tmp_path / "b.jsonl", 200), *flags, "--json"
    )

    book = checkpoint.tokenizer.encode(prose(200))
    records = read_result(tmp_path / "out").records
    windows = [book[record["start"] :][:110] for record in records]
    nll = [checkpoint.nll(window)[-30:].sum().item() for window in windows]
    size = sum(sum(checkpoint.tokenizer.token_bytes(window[-30:])) for window in windows)
    assert [record["nll"] for record in records] == pytest.approx(nll, rel=1e-5)
    assert found.json["perplexity"]["110"] == pytest.approx(math.exp(sum(nll) / 30 / len(nll)), rel=1e-4)
    assert found.json["bits_per_byte"]["110"] == pytest.approx(sum(nll) / math.log(2) / size, rel=1e-5)


def test_only_scored_positions_get_logits(cli, checkpoint, tmp_path, monkeypatch):
    positions, logits = [], LanguageModel.logits

    def counting(model, hidden):
        positions.append(hidden[..., 0].numel())
        return logits(model, hidden)

    monkeypatch.setattr(LanguageModel, "logits", counting)
    flags = "--data", write_books(tmp_path / "b.jsonl", 3000), "--lengths", 2100, "--limit", 2
    assert cli("eval", "pg19", checkpoint.folder, *flags, "--out", tmp_path / "out").status == 0
    assert sum(positions) == 2 * 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", 200, 9000], "none has more than 9,000 tokens"),
        (["--lengths", 9000, "--protocol", "probe"], "none has at least 9,000 tokens"),
        (["--lengths", 100], "must exceed the 100 scored tokens"),
    ],
)
def test_refusals(cli, checkpoint, tmp_path, flags, message):
    flags = [*flags, "--data", write_books(tmp_path / "b.jsonl", 300), "--out", tmp_path / "out"]
    assert message in cli("eval", "pg19", checkpoint.folder, *flags).error
    assert not (tmp_path / "out").exists()
