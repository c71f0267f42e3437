"""What a GPU does by default: bf16, and the Triton kernels, here under their interpreter."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from support.probe_oracle import random_inputs, step_through
from support.tiny_models import random_tokens, tiny_model
from trapezia.eval.interventions import DecayPermutation, parse_intervention
from trapezia.eval.probes.perplexity import choose_conditions, window_losses
from trapezia.eval.probes.phase import phase_totals
from trapezia.eval.probes.state import state_statistics, time_means
from trapezia.kernels.pieces import slice_tokens
from trapezia.kernels.scan import scan
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Site

TF32_TOLERANCE = 1e-2


@pytest.mark.parametrize("backend", ["chunked", "cpu"])
def test_bf16_stays_near_fp32(backend):
    model, tokens = tiny_model(backend), random_tokens(1, 200)

    def figures():
        losses = window_losses(model, tokens, choose_conditions(None, model.config), 100)
        cosine, square_norm = time_means(model, tokens, [200], 10)[0]
        return list(losses.values()), 1 + cosine, square_norm.sqrt(), phase_totals(model, tokens).travel

    with torch.autocast("cpu", torch.bfloat16):
        lowered = figures()
    for found, expected in zip(lowered, figures(), strict=True):
        assert_allclose(found, expected, rtol=3e-2)


@pytest.fixture
def triton_scan():
    from support.triton_interpreter import interpreted

    with interpreted():
        yield partial(scan, backend="triton")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decay", "tail_b"])
def test_the_rebuilt_scans_on_triton(name, triton_scan):
    inputs = random_inputs(2, length=24, batch=1, dtype=torch.float32)
    intervention = parse_intervention(f"{name},tokens=10:", ModelConfig())
    y, _ = intervention(triton_scan, inputs, None, Site(1, (0,)))
    expected = step_through(inputs, name, lambda _, t: t >= 10, DecayPermutation().shift(1, 3)).y
    assert_allclose(y, expected, atol=TF32_TOLERANCE * np.abs(expected).max())


@pytest.mark.slow
def test_state_statistics_on_triton(triton_scan):
    inputs = random_inputs(2, length=40, batch=1, dtype=torch.float32)
    _, state = scan(slice_tokens(inputs, slice(10)), backend="chunked")
    found = state_statistics(triton_scan, slice_tokens(inputs, slice(10, None)), state)
    expected = step_through(inputs)
    assert_allclose(found.cosine, expected.cosine[:, 10:], atol=TF32_TOLERANCE)
    assert_allclose(found.square_norm, expected.square_norm[:, 10:], rtol=TF32_TOLERANCE)
