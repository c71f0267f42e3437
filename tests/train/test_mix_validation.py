"""A mix is not validated on what one of its sets trains on."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import trapezia
from support.tiny_data import tiny_documents, write_jsonl
from support.training import column, train_words
from trapezia.data import overlap
from trapezia.data.dataset import open_dataset
from trapezia.data.prepare import prepare
from trapezia.data.prepare.request import Request
from trapezia.data.sources import Source
from trapezia.ranks import Ranks


@pytest.fixture
def mix(data, tmp_path, monkeypatch):
    """A set, another that trains on every second of its validation documents, and a mask of their tokens."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))

    def make(name, texts, validation_tokens):
        source = Source((str(write_jsonl(tmp_path / f"{name}.jsonl", texts)),))
        prepare(Request(source, str(data), validation_tokens), tmp_path / name, workers=1)
        return open_dataset(tmp_path / name)

    first = make("first", tiny_documents(60, seed=1, sentences=(5, 70)), 8000)
    ids = first.read("validation", 0, first.tokens("validation"))
    documents = np.split(ids, np.flatnonzero(ids == first.eos_id)[:-1] + 1)
    copies = documents[::2]
    assert min(map(len, copies)) < 3 * overlap.PASSAGE < max(map(len, copies)) - 2 * overlap.EDGE
    texts = [first.tokenizer().decode(copy[:-1].tolist()) for copy in copies]
    is_copy = np.concatenate([[number % 2 == 0] * len(each) for number, each in enumerate(documents)])
    return first, make("other", [*tiny_documents(5, seed=2), *texts], 0), is_copy


def test_the_validation_loss_leaves_out_what_another_set_trains_on(cli, mix, tmp_path):
    first, other, is_copy = mix
    weights = json.dumps({str(first.path): 1, str(other.path): 1})
    settings = {"data.mix": weights, "steps": 1, "validation.tokens": 3200}
    said = cli(*train_words(None, tmp_path / "run", settings)).err
    assert f"leaves out {is_copy[:3201].sum():,} of 3,201 tokens" in said
    ids = torch.from_numpy(first.read("validation", 0, 3201))
    logits = trapezia.load(tmp_path / "run")(ids[:-1].view(-1, 32)).logits.flatten(0, 1)
    expected = cross_entropy(logits, ids[1:], reduction="none")[~is_copy[1:3201]].mean().item()
    assert column(tmp_path / "run", "validation_loss") == [pytest.approx(expected, rel=1e-5)]


def test_the_ranks_share_one_reading_which_no_later_start_repeats(mix, monkeypatch):
    first, other, is_copy = mix
    monkeypatch.setattr(overlap, "SECTION_TOKENS", 4 * overlap.WINDOW)

    def search(rank, world_size):
        monkeypatch.setattr(overlap, "current_ranks", lambda: Ranks(rank=rank, world_size=world_size))
        return overlap.ValidationCopies(first, 10**7, [other])

    ranks = [search(rank, 3) for rank in range(3)]
    assert (ranks[0].mark_tokens([each.found for each in ranks]) == is_copy).all()
    monkeypatch.setattr(other, "read", None)
    later = search(0, 1)
    assert (later.mark_tokens([later.found]) == is_copy).all()
