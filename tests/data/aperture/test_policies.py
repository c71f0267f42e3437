import itertools
import math

import numpy as np
import pytest
import torch

from support.token_streams import BANK, assert_same, noise, sound, video
from trapezia.data.aperture.policies import POLICIES, compress, evict, mask, merge_similar, pool_grid, widen
from trapezia.data.aperture.similarity import find_ward_merges
from trapezia.data.aperture.support import points, total
from trapezia.data.aperture.tokens import Tokens
from trapezia.errors import UserError


def greedy_errors(points, weights):
    """Ward's method from its definition: try every pair, and take the least rise in squared error."""

    def error(rows):
        return weights[rows] @ np.square(points[rows] - np.average(points[rows], 0, weights[rows])).sum(1)

    clusters, rises = [[i] for i in range(len(points))], []
    while len(clusters) > 1:
        rise, a, b = min(
            (error(a + b) - error(a) - error(b), a, b) for a, b in itertools.combinations(clusters, 2)
        )
        clusters = [c for c in clusters if c not in (a, b)] + [a + b]
        rises.append(rise)
    return rises


@pytest.mark.parametrize("seed", range(4))
def test_rounds_of_merges_are_the_greedy_merges(seed):
    places, weights = noise(16, 1 + seed, seed=seed), noise(16, seed=seed + 9).exp()
    errors = np.sort(find_ward_merges(places, weights)[2])
    np.testing.assert_allclose(
        errors, greedy_errors(places.double().numpy(), weights.double().numpy()), atol=1e-5
    )


@pytest.mark.parametrize(("frames", "budget"), [(1, 1), (1, 15), (9, 12), (40, 500), (70, 37)])
@pytest.mark.parametrize("policy", ["similarity", "grid"])
def test_merging_conserves_mass_moments_and_content(policy, frames, budget):
    tokens = video(noise(frames, 4, 4, 6))
    merged = compress(tokens, policy, budget)
    assert len(merged) == budget if policy == "similarity" else budget / 2 < len(merged) <= budget
    before, after = total(tokens.support), total(merged.support)
    assert after.mass == before.mass
    assert (after.z - before.z).abs().max() <= 1e-13
    assert (merged.support.mass.float() @ merged.features - tokens.features.sum(0)).abs().max() < 1e-3
    centres = merged.support.centre.round(decimals=6).tolist()
    assert centres == sorted(centres)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_result_depends_on_the_tokens_alone(policy):
    tokens = video(noise(12, 3, 3, 4))
    shuffled = tokens[noise(len(tokens)).argsort()]
    assert_same(compress(shuffled, policy, 10).support, compress(tokens, policy, 10).support)
    assert_same(compress(shuffled, policy, 999).support, tokens.support)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_alike_tokens_merge_across_a_gap(scale):
    levels = torch.tensor([0.0] * 5 + [1] * 3 + [0] * 7 + [-1] * 5)[:, None]
    merged = merge_similar(sound(scale * levels), 3)
    assert (merged.features[:, 0] / scale).tolist() == pytest.approx([1, 0, -1])
    assert merged.support.mass.tolist() == [3, 12, 5]
    assert merged.support.width[:, 0].tolist() == [3, 15, 5]


def test_twins_meet_though_a_frame_is_larger_than_a_window():
    scene = noise(1, 24, 24, 16)
    merged = merge_similar(video(scene.expand(2, -1, -1, -1)), 24 * 24)
    torch.testing.assert_close(merged.features, scene.flatten(0, 2))


@pytest.mark.parametrize("differing", [slice(None), slice(480, None)])
def test_wide_features_are_told_apart_wherever_they_differ(differing):
    kinds = torch.ones(6, 500)
    kinds[:, differing] = noise(6, 500)[:, differing]
    merged = merge_similar(sound(kinds.repeat(10, 1) + 0.01 * noise(60, 500, seed=1)), 6)
    torch.testing.assert_close(merged.features, kinds, atol=0.02, rtol=0)


@pytest.mark.parametrize("level", [0.0, -1.0, 0.3])
def test_a_blank_recording_is_cut_into_even_spans(level):
    support = merge_similar(sound(torch.full((400, 5), level)), 10).support
    assert torch.equal(support.width[:, 0], support.mass)  # no span has a gap
    assert 20 <= support.mass.min() <= support.mass.max() <= 80


def test_tokens_that_are_alike_in_every_way_still_meet_the_budget():
    assert len(merge_similar(Tokens(torch.ones(40, 2), points(BANK, torch.zeros(40, 3))), 7)) == 7


@pytest.mark.parametrize(
    ("frames", "side", "budget", "cells"),
    [(12, 4, 12, (3, 2, 2)), (1, 8, 19, (1, 4, 4)), (2, 8, 32, (2, 4, 4)), (100, 2, 40, (10, 2, 2))],
)
def test_the_grid_is_average_pooling(frames, side, budget, cells):
    features = noise(frames, side, side, 3)
    pooled = pool_grid(video(features), budget)
    wanted = torch.nn.functional.adaptive_avg_pool3d(features.permute(3, 0, 1, 2), cells)
    torch.testing.assert_close(pooled.features, wanted.flatten(1).T)


def test_eviction_keeps_whole_tokens_evenly_spread():
    tokens = video(noise(200, 4, 4, 3))
    kept = evict(tokens, 200)  # one token in 16, which a stride would take from one patch
    numbers = (kept.features[:, None] == tokens.features).all(-1).nonzero()[:, 1]
    assert len(numbers) == 200
    assert_same(kept.support, tokens.support[numbers])
    assert np.diff([0, *numbers, len(tokens)]).max() < 2 * len(tokens) / 200
    assert len((numbers % 16).unique()) == 16


def test_masking_blanks_content_and_widening_keeps_it():
    tokens = sound(noise(20, 3))
    masked, again = (mask(tokens, 0.25, torch.Generator().manual_seed(1)) for _ in range(2))
    blank = (masked.features == 0).all(1)
    assert blank.sum() == 5
    assert torch.equal(masked.features, again.features)
    assert torch.equal(masked.features[~blank], tokens.features[~blank])
    assert tokens.features.all()
    assert_same(masked.support, tokens.support)

    wide = widen(tokens, [2, 0, 0])
    assert torch.equal(wide.features, tokens.features)
    assert torch.equal(wide.support.centre, tokens.support.centre)
    assert (wide.support.width[:, 0] == 3).all()


def test_misuse_is_refused():
    tokens = sound(noise(5, 2))
    with pytest.raises(UserError, match="'random' is not a policy"):
        compress(tokens, "random", 2)
    for budget in (0, -1, 2.5):
        with pytest.raises(UserError, match=f"budget is {budget}"):
            merge_similar(tokens, budget)
    with pytest.raises(UserError, match="from 0 to 1"):
        mask(tokens, 25)
    for value in (math.nan, math.inf):
        tokens.features[3, 1] = value
        with pytest.raises(UserError, match="not finite"):
            merge_similar(tokens, 2)


@pytest.mark.filterwarnings("error::RuntimeWarning")  # Costs that are not numbers would never be merged.
@pytest.mark.parametrize("policy", ["similarity", "grid"])
def test_an_axis_on_which_all_tokens_agree_has_no_say(policy):
    """With unequal masses, rounding puts some centres just outside their bounds."""
    random = torch.Generator().manual_seed(0)
    features, along = torch.randn(40, 4, generator=random), torch.rand(40, generator=random).double()

    def masses(level):
        centres = torch.stack([along, torch.full_like(along, level)], 1)
        return compress(
            Tokens(features, points(np.eye(2), centres, torch.arange(1, 41))), policy, 4
        ).support.mass

    assert torch.equal(masses(0.1), masses(0.0))
