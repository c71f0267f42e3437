import json

import pytest
import torch

from trapezia.data.aperture import support
from trapezia.models import attention, media


@pytest.fixture(autouse=True)
def few_timings(monkeypatch):
    monkeypatch.setattr("trapezia.eval.aperture.audit.TIMINGS", 1)


def test_the_claims_hold_and_the_simpler_summaries_fail(cli):
    checks = cli("aperture", "audit", "--seed", 3, "--json").json["checks"]
    measured = {key: check["measured"] for key, check in checks.items()}
    exact = "trees quadrature summary_equal width_recovery exact_reader attention mamba3 translation"
    assert all(measured[key] <= 1e-13 for key in exact.split())
    assert min(measured["normalised"], measured["summary_unequal"]) > 0.05
    assert [measured[f"rank_{key}"] for key in ("centres", "boundary", "span_odd", "span_even")] == [
        1,
        0,
        0,
        1,
    ]
    assert measured["centre_bound"] == pytest.approx(4)
    assert measured["three_hours"] < 1e-4
    assert checks["trees"]["published"] == "5.33e-15"


def test_an_unsigned_sinc_is_caught(cli, monkeypatch):
    signed = support.box_gain
    monkeypatch.setattr(support, "box_gain", lambda *arguments: signed(*arguments).abs())
    outcome = cli("aperture", "audit")
    assert outcome.status == 1
    assert "NO" in next(line for line in outcome.out.splitlines() if "quadrature" in line)


def test_mixers_that_drop_the_gain_are_caught(cli, monkeypatch):
    multiplied = media.multiplied

    def by_phase_alone(vectors, placement):
        size = torch.hypot(placement.real, placement.imaginary)
        return multiplied(
            vectors, placement._replace(real=placement.real / size, imaginary=placement.imaginary / size)
        )

    for module in (media, attention):
        monkeypatch.setattr(module, "multiplied", by_phase_alone)
    checks = json.loads(cli("aperture", "audit", "--json").out)["checks"]
    assert [key for key, check in checks.items() if not check["holds"]] == ["attention", "mamba3"]
