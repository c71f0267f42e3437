"""What evaluators, probes and export do with attention."""

import pytest

from support.tiny_checkpoints import tiny_checkpoint, write_books
from support.tiny_models import tiny_config
from trapezia.errors import UserError
from trapezia.eval.interventions import parse_intervention

ATTENTION, HYBRID = {"mixer": "attention"}, {"attention_every": 2}


@pytest.fixture
def books(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_books(tmp_path / "books.jsonl", 150)


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        (ATTENTION, "probe perplexity --data=books.jsonl", "has attention instead"),
        (ATTENTION, "probe layers", "has attention instead"),
        (ATTENTION, "probe phase --data=books.jsonl", "has attention instead"),
        (ATTENTION, "eval pg19 --data=books.jsonl --intervention=removal", "has attention instead"),
        (HYBRID, "probe state --data=books.jsonl", "is a hybrid"),
        (HYBRID, "probe phase --data=books.jsonl", "is a hybrid"),
        (HYBRID, "export --out=out", "--format transformers"),
    ],
)
def test_what_needs_a_scan_says_so(cli, tmp_path, books, settings, words, message):
    assert message in cli(*words.split(), tiny_checkpoint(tmp_path / "model", **settings).folder).error


def test_an_intervention_acts_on_a_hybrids_mamba_layers(tmp_path):
    hybrid, tokens = tiny_checkpoint(tmp_path, **HYBRID), range(3, 40)
    everywhere, first = (
        hybrid.nll(tokens, parse_intervention(text, hybrid.model.config))
        for text in ("removal", "removal,layers=0")
    )
    assert everywhere.equal(first)
    assert (everywhere - hybrid.nll(tokens)).abs().max() > 1e-2
    with pytest.raises(UserError, match="these layers have attention"):
        parse_intervention("removal,layers=1", tiny_config(**HYBRID))
