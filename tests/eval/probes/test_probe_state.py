from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from support.probe_oracle import step_through
from support.tiny_models import random_tokens, tiny_model
from trapezia.eval.interventions import parse_intervention
from trapezia.eval.probes.options import suits
from trapezia.eval.probes.state import time_means
from trapezia.eval.results import read_result


def stepped(model, tokens, name, affected=lambda row, position: True):
    """The cosine and ‖S‖² of one row, (2, l, layers, H), from explicit states."""
    layers = []

    def watch(scan, inputs, state, site):
        found = step_through(inputs, name, affected)
        layers.append([found.cosine[0], found.square_norm[0]])
        return torch.from_numpy(found.y).float(), scan(inputs, state)[1]

    model(tokens.view(1, -1), intervention=watch)
    return np.transpose(layers, (1, 2, 0, 3))


@pytest.mark.parametrize("rank", [1, 2], ids=["siso", "mimo"])
def test_the_command_pools_as_the_study_does(rank, probed, probe):
    subject = probed(mimo_rank=rank)
    found = probe("state", subject, "--lengths", 150, 120, "--skip", 100, "--batch_size", rank, "--json").json
    assert found["books"] == 2
    for name in ("native", "removal"):
        books = np.array([stepped(subject.model, book[:150], name) for book in subject.books[:2]])
        for length in (120, 150):
            cosine, square_norm = np.median(books[:, :, 100:length].mean(2), (2, 3)).T
            assert found["cosine"][name][str(length)] == pytest.approx(cosine.mean(), rel=1e-4)
            assert found["rms"][name][str(length)] == pytest.approx(np.sqrt(square_norm).mean(), rel=1e-4)
    change = found["rms"]["removal"]["150"] - found["rms"]["native"]["150"]
    assert found["change"]["rms"]["150"]["estimate"] == pytest.approx(change)
    assert "<svg" in Path("out", *read_result(Path("out")).figures).read_text()


@pytest.mark.parametrize("name", ["reversal", "tail_b"])
def test_statistics_follow_an_intervention_on_some_tokens(name):
    model, tokens = tiny_model(), random_tokens(1, 110)
    found = time_means(model, tokens, [110], 5, parse_intervention(f"{name},tokens=40:-7", model.config))
    expected = stepped(model, tokens, name, lambda _, t: 40 <= t < 103)[:, 5:].mean(1)
    assert_allclose(found[0, :, 0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("settings", [{"rope_fraction": 0}, {"mixer": "mamba2"}])
def test_a_non_rotary_model_gets_its_native_statistics(settings, probed, probe):
    shown = probe("state", probed(**settings), "--lengths", 50, "--skip", 10, "--limit", 1)
    assert "no phase" in shown.out
    assert list(read_result(Path("out")).summary["rms"]) == ["native"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--lengths", 100), "--skip is 2000"),
        (("--lengths", 100, "--skip", -1), "--skip is -1"),
        (("--lengths", 5000), "has 5,000 tokens"),
        (("--lengths", 50, "--skip", 0, "--intervention", "decay"), "scans each token once"),
    ],
)
def test_refusals(flags, cause, probed, probe):
    assert cause in probe("state", probed(), *flags).error


@pytest.mark.parametrize(
    ("name", "flags"), [("state", ("--lengths", 50, "--skip", 0)), ("phase", ("--length", 50))]
)
def test_damped_pairs_are_refused_and_left_out_of_studies(name, flags, probed, probe):
    subject = probed(dynamics="underdamped")
    assert "pairs are underdamped" in probe(name, subject, *flags).error
    assert not suits(name, subject.model.config)
