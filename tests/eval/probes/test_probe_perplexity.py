import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from torch.nn.functional import cross_entropy

from support.probe_oracle import stepping
from support.tiny_models import random_tokens, tiny_model
from trapezia.eval.interventions import NAMES
from trapezia.eval.probes.perplexity import choose_conditions, published_perplexity, window_losses
from trapezia.eval.results import read_result
from trapezia.models.config import ModelConfig
from trapezia.stopping import Stopped

SHORT = ("--lengths", 30, "--scored", 10, "--limit", 2, "--json")


@pytest.mark.parametrize("rank", [1, 2], ids=["siso", "mimo"])
@pytest.mark.parametrize("length", [130, 101], ids=["shared-start", "all-tail"])
def test_conditions_that_share_a_pass_score_what_they_would_alone(length, rank):
    model, tokens = tiny_model(mimo_rank=rank), random_tokens(1, length)
    starts = {"native": 0, "tail_b": -100, "tail_c": -100, "tail_both": -100, "removal,tokens=-7:": -7}
    found = window_losses(model, tokens, choose_conditions(list(starts), model.config), scored=20)
    for text, start in starts.items():
        oracle = stepping(text.split(",")[0], affected=lambda _, t, start=start: t >= length - 1 + start)
        logits = model(tokens[:, :-1], intervention=oracle).logits
        expected = cross_entropy(logits[0, -20:], tokens[0, -20:], reduction="sum").item()
        assert found[text] == pytest.approx([expected], rel=1e-5)


def test_the_tails_read_each_windows_start_once(probed, probe, monkeypatch):
    read, embed = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda *call: read.append(call[1].numel()) or embed(*call)
    )
    flags = ("--lengths", 221, "--limit", 1, "--conditions", "tail_b", "tail_c", "tail_both")
    assert probe("perplexity", probed(), *flags).status == 0
    assert sum(read) == 120 + 4 * 100


def test_ratios_are_paired_over_books_on_the_windows_of_eval_pg19(probed, probe, cli):
    subject, flags = probed(), ("--lengths", 40, "--scored", 10, "--json")
    found = probe("perplexity", subject, *flags).json
    assert list(found["perplexity"]) == ["native", *NAMES]
    result = read_result(Path("out"))
    assert "<svg" in (result.folder / result.figures[0]).read_text()

    for name in ("native", "shuffle", "tail_c"):
        changed = () if name == "native" else ("--intervention", name)
        plain = cli("eval", "pg19", subject.checkpoint, "--data", subject.data, *flags, *changed).json
        assert found["perplexity"][name] == pytest.approx(plain["perplexity"], rel=1e-5)
    ratio = found["ratio"]["reversal"]["40"]
    assert ratio["estimate"] == pytest.approx(
        found["perplexity"]["reversal"]["40"] / found["perplexity"]["native"]["40"]
    )
    assert ratio["low"] < ratio["estimate"] < ratio["high"]
    assert ratio["units"] == 3


def test_equal_books_give_the_paired_t_interval(probed, probe):
    subject = probed()
    subject.data = Path("equal.jsonl")
    texts = [
        subject.tokenizer.decode(subject.books[0][start : start + 45].tolist()) for start in (0, 60, 120)
    ]
    subject.data.write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    found = probe("perplexity", subject, "--lengths", 40, "--scored", 10, "--conditions", "removal", "--json")
    records = read_result(Path("out")).records
    native, removed = np.array([record["nll"] / 10 for record in records]).reshape(2, 3)
    ratio = found.json["ratio"]["removal"]["40"]
    assert [ratio["low"], ratio["high"]] == pytest.approx(
        np.exp(ttest_rel(removed, native).confidence_interval())
    )


def test_shuffle_repeats_with_its_seed(probed, probe):
    subject = probed()
    runs = [(1, 1), (1, 2), (2, 2)]
    first, again, other = (
        probe(
            "perplexity",
            subject,
            *SHORT,
            "--conditions",
            "shuffle",
            "--seed",
            seed,
            "--batch_size",
            size,
            out=f"{seed}{size}",
        ).json["perplexity"]["shuffle"]["30"]
        for seed, size in runs
    )
    assert math.isclose(first, again, rel_tol=1e-5)
    assert not math.isclose(first, other, rel_tol=1e-3)


def test_a_stopped_probe_continues_with_another_batch_size(probed, probe, monkeypatch):
    subject, flags = probed(), (*SHORT, "--conditions", "removal", "tail_b")
    expected = probe("perplexity", subject, *flags, out="whole").json["perplexity"]
    allowed = [None]

    def check(self):
        if not allowed:
            raise Stopped("Stopped.")
        allowed.pop()

    with monkeypatch.context() as patch:
        patch.setattr("trapezia.stopping.StopRequest.check", check)
        assert probe("perplexity", subject, *flags, "--batch_size", 1).status == 75
    resumed = probe("perplexity", subject, *flags)
    assert "Continuing from 3 of 6" in resumed.err
    assert resumed.json["perplexity"] == {
        name: pytest.approx(found, rel=1e-5) for name, found in expected.items()
    }


def test_an_edit_to_ones_own_intervention_is_measured_anew(probed, probe):
    subject = probed()
    for factor, same in (("+0", "removal"), ("-1", "reversal")):
        Path("edits.py").write_text(
            "def scale(scan, inputs, state, site):\n"
            f"    return scan(inputs._replace(frequency={factor} * inputs.frequency), state)\n"
        )
        found = probe("perplexity", subject, *SHORT, "--conditions", "edits.py:scale", same).json[
            "perplexity"
        ]
        assert found["edits.py:scale"] == found[same]


def test_a_non_rotary_model_has_no_phase(probed, probe):
    subject = probed(rope_fraction=0)
    assert "no phase" in probe("perplexity", subject).error
    assert "no phase" in probe("perplexity", subject, "--conditions", "removal").error
    assert list(probe("perplexity", subject, *SHORT, "--conditions", "native").json["perplexity"]) == [
        "native"
    ]


def test_a_condition_that_means_nothing_is_left_out_aloud(capfd):
    assert "decay" not in choose_conditions(None, ModelConfig(d_model=32))
    assert "one head" in capfd.readouterr().err


def test_published_figures_are_labelled_and_only_shown_at_their_lengths():
    [table] = published_perplexity(ModelConfig(mimo_rank=1), ["native", "tail_b"], [2000, 64000])
    assert table.title.startswith("Published, official 1.5B SISO")
    assert table.rows == [["native", "21.09", "20.60"], ["tail_b", "-", "9.04"]]
    assert published_perplexity(ModelConfig(), ["native"], [256]) == []
