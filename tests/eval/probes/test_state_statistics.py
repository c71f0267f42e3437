from functools import partial
from itertools import pairwise

import pytest
import torch
from numpy.testing import assert_allclose

from support.probe_oracle import random_inputs, step_through
from trapezia.eval.probes.state import state_statistics
from trapezia.kernels.pieces import slice_tokens
from trapezia.kernels.scan import scan


def assert_matches_stepping(inputs, cuts=(), backend="chunked", tolerance=1e-9):
    run, state, found = partial(scan, backend=backend), None, []
    for begin, end in pairwise([0, *cuts, inputs.x.shape[1]]):
        piece = slice_tokens(inputs, slice(begin, end))
        found.append(state_statistics(run, piece, state))
        _, state = run(piece, state)
    expected = step_through(inputs)
    assert_allclose(torch.cat([part.cosine for part in found], 1), expected.cosine, rtol=0, atol=tolerance)
    assert_allclose(torch.cat([part.square_norm for part in found], 1), expected.square_norm, rtol=tolerance)


@pytest.mark.parametrize("rank", [1, 3], ids=["siso", "mimo"])
@pytest.mark.parametrize("cuts", [(), (1, 33, 34), range(1, 70)], ids=["whole", "pieces", "tokens"])
def test_every_token_agrees_with_explicit_states(cuts, rank):
    assert_matches_stepping(random_inputs(rank, length=70), cuts)


@pytest.mark.parametrize("rank", [1, 3], ids=["siso", "mimo"])
@pytest.mark.parametrize("backend", ["reference", "chunked", "cpu"])
@pytest.mark.parametrize("rate", [1e-3, 1, 100], ids=["slow-decay", "usual", "strong-decay"])
def test_fp32_holds_at_any_decay(rate, backend, rank):
    inputs = random_inputs(rank, length=150, batch=1, rate=rate, dtype=torch.float32)
    assert_matches_stepping(inputs, (100,), backend, tolerance=5e-5)


def test_groups_resets_and_no_phase():
    assert_matches_stepping(random_inputs(2, heads=4, groups=2, pairs=0), (9,))
    resets = torch.arange(80).view(2, 40) % 17 == 9
    assert_matches_stepping(random_inputs(2)._replace(resets=resets), (9,))


def test_autocast_does_not_lower_the_statistics():
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches_stepping(random_inputs(2, dtype=torch.float32), (9,), tolerance=5e-5)
