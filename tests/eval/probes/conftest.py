import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from support.tiny_data import tiny_tokenizer
from support.tiny_models import tiny_model
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.models.checkpoint import save_model
from trapezia.models.language_model import LanguageModel

WORDS = [
    "the",
    "sea",
    "was",
    "grey",
    "and",
    "a",
    "ship",
    "came",
    "in",
    "slowly",
    "at",
    "night",
    "with",
    "rain",
]


@dataclass
class Probed:
    """A saved model and three books, the last of them short."""

    model: LanguageModel
    tokenizer: Tokenizer
    checkpoint: Path
    data: Path
    books: list[torch.Tensor]


@pytest.fixture(autouse=True)
def plain_surroundings(tmp_path, monkeypatch):
    """Results land in the test's folder, and a short text already spans several pieces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("trapezia.models.streaming.PIECE_TOKENS", 96)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def probed(tmp_path_factory):
    """Makes a `Probed` from settings of the model."""
    folder = tmp_path_factory.mktemp("probed")
    tokenizer, random = load_tokenizer(tiny_tokenizer(folder)), np.random.default_rng(0)
    words = [" ".join(random.choice(WORDS, 300)) for _ in range(3)]
    texts = [
        tokenizer.decode(tokenizer.encode(text)[:size])
        for text, size in zip(words, (260, 230, 60), strict=True)
    ]
    data = folder / "books.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    books = [torch.tensor(tokenizer.encode(text)) for text in texts]

    def make(**settings):
        checkpoint = tmp_path_factory.mktemp("checkpoint")
        model = tiny_model(vocab_size=tokenizer.vocab_size, **settings)
        save_model(checkpoint, model.config, model.state_dict())
        tokenizer.save(checkpoint)
        return Probed(model, tokenizer, checkpoint, data, books)

    return make


@pytest.fixture
def probe(cli):
    """Run a probe on a `Probed`, on the chunked backend, into the folder `out`."""

    def run(name, subject, *flags, out="out"):
        data = () if name == "layers" else ("--data", subject.data)
        return cli("probe", name, subject.checkpoint, *data, "--backend", "chunked", "--out", out, *flags)

    return run
