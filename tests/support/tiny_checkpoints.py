"""Checkpoints and text for the evaluators' tests, and plain one-pass oracles to hold them against."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from support.tiny_data import tiny_tokenizer
from support.tiny_models import tiny_model
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.models.checkpoint import save_model, write_manifest
from trapezia.models.language_model import LanguageModel
from trapezia.runs import RunFolder

WORDS = ["the", "river", "stone", "turns", "under", "an", "old", "bridge", "café", "7", ",", ".", "\n"]


@cache
def shared_tokenizer():
    with TemporaryDirectory() as folder:
        return load_tokenizer(tiny_tokenizer(Path(folder)))


@dataclass
class Checkpoint:
    folder: Path
    model: LanguageModel
    tokenizer: Tokenizer

    @torch.no_grad()
    def nll(self, tokens, intervention=None):
        """Of every token but the first."""
        ids = torch.tensor([list(map(int, tokens))])
        logits = self.model(ids[:, :-1], intervention=intervention).logits
        return torch.nn.functional.cross_entropy(logits[0].double(), ids[0, 1:], reduction="none")

    @torch.no_grad()
    def next_logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0, -1, : self.tokenizer.vocab_size]


def tiny_checkpoint(folder, seed=0, step=None, **overrides):
    tokenizer = shared_tokenizer()
    model = tiny_model(seed=seed, **{"vocab_size": tokenizer.vocab_size, **overrides})
    folder.mkdir(parents=True, exist_ok=True)
    save_model(folder, model.config, model.state_dict(), step=step)
    tokenizer.save(folder)
    if step is not None:  # as a run's checkpoint has
        write_manifest(folder, step=step)
    return Checkpoint(folder, model, tokenizer)


def tiny_run(folder, steps):
    run = RunFolder(folder)
    for step in steps:
        tiny_checkpoint(run.checkpoint(step), seed=step, step=step)
    run.config.write_text("seed: 0\n")
    return run


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_books(path, *lengths):
    return write_rows(path, ({"text": prose(words, seed)} for seed, words in enumerate(lengths)))
