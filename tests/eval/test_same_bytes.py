"""Under `--unit bytes` two tokenizers score the same text, and reports pair them by document."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from support.pretrained import Direct, tiny_pretrained
from support.tiny_checkpoints import prose, tiny_checkpoint, write_rows
from support.tiny_data import tiny_dataset
from trapezia.data.dataset import open_dataset
from trapezia.eval.evaluate import evaluate
from trapezia.eval.passages import cut_document, cut_window
from trapezia.eval.report.compare import compare_runs

BOOKS = [prose(70 + 9 * seed, seed) for seed in range(4)]
WINDOWS = {"data": "books.jsonl", "unit": "bytes", "lengths": [60, 250], "scored": 20, "limit": 8}
texts = st.text(st.sampled_from("ab \né語🜁"), min_size=40, max_size=200)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "books.jsonl", ({"text": text} for text in BOOKS))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return tiny_pretrained(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("ours")).folder


@given(texts, st.integers(16, 50))
def test_passages_cover_any_text_once(text, length):
    cuts = list(cut_document(text, length))
    assert "".join(passage.target for _, passage in cuts) == text
    for start, passage in cuts:
        assert 0 < len(passage.target.encode()) <= length
        assert text.encode()[start:].startswith(passage.target.encode())


@given(texts, st.integers(0, 9), st.integers(17, 31))
def test_a_window_has_a_target_wherever_it_is_cut(text, start, length):
    window = text.encode()[start : start + length]
    passage = cut_window(window, 16)
    assert passage.target and (passage.context + passage.target).encode() in window


def test_windows_are_the_same_bytes_under_two_tokenizers(ours, theirs):
    first, second = (
        evaluate("pg19", model, **WINDOWS | {"lengths": [60]}).records for model in (ours, theirs)
    )
    assert [(each["item"], each["bytes"]) for each in first] == [
        (each["item"], each["bytes"]) for each in second
    ]
    assert [each["tokens"] for each in first] != [each["tokens"] for each in second]
    direct = Direct(theirs)
    for record in second:
        window = BOOKS[record["book"]].encode()[record["start"] :][:60]
        ids = direct.encode(window[: window.rindex(b" ")].decode(errors="ignore"))
        assert len(direct.tokenizer.decode(ids[-record["tokens"] :]).encode()) == record["bytes"] >= 20
        assert record["nll"] == pytest.approx(direct.nll(ids, record["tokens"]), abs=1e-4)


def test_a_corpus_counts_every_byte_of_every_document(theirs):
    result, direct = evaluate("corpus", theirs, data="books.jsonl", unit="bytes", length=80), Direct(theirs)
    nats = 0
    for record in result.records:
        ids = direct.encode(BOOKS[record["document"]].encode()[record["start"] :][: record["bytes"]].decode())
        nats += direct.nll([direct.tokenizer.eos_token_id, *ids], len(ids))
    assert result.summary["bytes"] == len("".join(BOOKS).encode())
    assert result.summary["bits_per_byte"]["all"] == pytest.approx(
        nats / math.log(2) / result.summary["bytes"]
    )


def test_another_tokenizer_s_validation_split_is_scored_as_text(cli, theirs, tmp_path):
    folder = tiny_dataset(tmp_path / "set")
    words = "eval", "corpus", theirs, "--data", folder, "--length=64", "--json"
    assert "--unit bytes" in cli(*words).error
    dataset = open_dataset(folder)
    tokens = dataset.read("validation", 0, dataset.tokens("validation"))
    found = cli(*words, "--unit=bytes").json
    assert found["documents"] == (tokens == dataset.eos_id).sum()
    assert found["bytes"] == pytest.approx(
        sum(dataset.tokenizer().token_bytes(tokens)), abs=found["documents"]
    )


def test_the_interval_across_tokenizers_is_the_paired_one_over_documents(ours, theirs):
    write_rows(Path("even.jsonl"), ({"text": text.replace("é", "e")[:150]} for text in BOOKS))
    bits = []
    for name, model in ("theirs", theirs), ("ours", ours):
        records = evaluate(
            "corpus", model, data="even.jsonl", unit="bytes", length=64, out=f"{name}/text"
        ).records
        nats = [sum(each["nll"] for each in records if each["document"] == number) for number in range(4)]
        bits.append([each / math.log(2) / 150 for each in nats])
    interval = stats.ttest_rel(bits[1], bits[0]).confidence_interval()
    [as_arm], [_, as_baseline] = (
        compare_runs(["theirs", "ours"]).rows,
        compare_runs(["ours"], baselines=["theirs"]).rows,
    )
    for row, verdict in (as_arm, "one seed"), (as_baseline, "not ranked"):
        assert (row["low"], row["high"]) == pytest.approx(tuple(interval))
        assert row["baseline_bits_per_byte"] == pytest.approx(sum(bits[0]) / 4)
        assert (row["over"], row["units"], row["verdict"], row["baseline_value"]) == (
            "documents",
            4,
            verdict,
            None,
        )


def test_a_report_shows_what_is_out_of_range_and_no_token_perplexity_of_a_baseline(cli, ours, theirs):
    write_rows(Path("lambada/lambada_openai_test.jsonl"), ({"text": f"{text[:30]} river"} for text in BOOKS))
    for name, model in ("theirs", theirs), ("ours", ours):
        evaluate("pg19", model, **WINDOWS, out=f"{name}/bytes")
        evaluate("pg19", model, **WINDOWS | {"unit": "tokens", "lengths": [40]}, out=f"{name}/tokens")
        evaluate("tasks", model, tasks=["lambada_openai"], data="lambada", out=f"{name}/tasks")
    shown = cli("compare", "ours", "--baselines", "theirs", "--out=report.json", "--out=report.md").out
    rows = json.loads(Path("report.json").read_text())["differences"]
    assert {row["measure"]: row["verdict"] for row in rows if row["baseline"] == "theirs"} == {
        "bits_per_byte/60": "not ranked",
        "bits_per_byte/250": "out of range",
        "mean-of-1": "not ranked",
        "task/lambada_openai/acc": "not ranked",
        "task/lambada_openai/perplexity": "not ranked",  # of a whole word
    }
    for text in shown, Path("report.md").read_text():
        assert "out of range" in text and "--unit bytes" in text and "96 positions" in text
    as_arms = {row["measure"]: row for row in compare_runs(["ours", "theirs"]).rows}
    assert as_arms["bits_per_byte/250"]["verdict"] == "out of range"
    assert (as_arms["perplexity/40"]["verdict"], as_arms["perplexity/40"]["arm_value"]) == (
        "not paired",
        None,
    )
