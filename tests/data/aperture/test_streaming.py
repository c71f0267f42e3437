import numpy as np
import pytest
import torch

from support.token_streams import assert_same, noise, sound, video
from trapezia.data.aperture.policies import POLICIES, evict, pool_grid
from trapezia.data.aperture.streaming import Compressor
from trapezia.data.aperture.tokens import pool
from trapezia.errors import UserError


def streamed(tokens, policy, budget, block=1000):
    compressor = Compressor(policy, budget, trace=True)
    for start in range(0, len(tokens), block):
        compressor.add(tokens[start : start + block])
    return compressor


@pytest.mark.parametrize(("frames", "budget"), [(1, 30), (32, 30), (170, 30), (210, 200)])
@pytest.mark.parametrize("policy", POLICIES)
def test_each_token_is_the_direct_merge_of_its_members(policy, frames, budget):
    tokens = video(noise(frames, 4, 4, 5))
    compressor = streamed(tokens, policy, budget)
    result, owners = compressor.finish(), compressor.membership()
    assert len(result) <= budget if policy == "grid" else len(result) == min(budget, len(tokens))
    kept = owners >= 0
    assert kept.sum() == (len(result) if policy == "eviction" else len(tokens))
    direct = pool(tokens[kept], owners[kept], len(result))
    assert torch.equal(result.support.mass, direct.support.mass)
    assert (result.support.z - direct.support.z).abs().max() <= 1e-13
    torch.testing.assert_close(result.features, direct.features)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_sizes_of_the_blocks_do_not_matter(policy):
    tokens = video(noise(140, 4, 4, 5))
    whole, pieces = (streamed(tokens, policy, 20, block).finish() for block in (len(tokens), 37))
    assert_same(whole.support, pieces.support)
    assert torch.equal(whole.features, pieces.features)


def test_the_caller_may_reuse_its_arrays():
    compressor, tokens = Compressor("grid", 8), sound(torch.ones(4, 1))
    compressor.add(tokens)
    tokens.features.zero_()
    assert compressor.finish().features.all()


def test_streamed_eviction_and_grids_are_those_of_the_whole():
    tokens = video(noise(1001, 7, 7, 1), fps=3)
    assert_same(streamed(tokens, "eviction", 50).finish().support, evict(tokens, 50).support)
    found, wanted = streamed(tokens, "grid", 50).finish().support, pool_grid(tokens, 50).support
    assert len(found) == len(wanted) == 48
    torch.testing.assert_close(found.lower[:, 1:], wanted.lower[:, 1:])
    assert ((found.lower - wanted.lower)[:, 0].abs() <= wanted.width[:, 0] / 8).all()


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("spread", [0, 0.01])
def test_a_long_still_recording_is_covered_evenly_in_little_memory(policy, spread):
    length = 21 * 512 + 100  # something is left at every level
    tokens, compressor, held = sound(0.3 + spread * noise(length, 32)), Compressor(policy, 16), []
    for start in range(0, length, 512):
        compressor.add(tokens[start : start + 512])
        held.append(compressor.held)
    assert max(held) <= (2048 + 16 * 16 if policy == "grid" else 512 + 6 * 128)
    centres = compressor.finish().support.centre[:, 0]
    assert np.histogram(centres, 4, (0, length))[0].min() >= 2
    assert compressor.finish().support.mass.max() < length / 6


@pytest.mark.parametrize("frame", [0, 511, 1199])
def test_half_a_second_in_ten_minutes_keeps_its_own_token(frame):
    features = noise(1, 3, 3, 16) + 0.02 * noise(1200, 3, 3, 16, seed=1)
    features[frame, 1, 2] += 2
    support = streamed(video(features), "similarity", 16).finish().support
    (event,) = (support.mass == 1).nonzero()[0]
    assert support.lower[event].tolist() == pytest.approx([frame / 2, 1 / 3, 2 / 3])


def test_misuse_is_refused():
    with pytest.raises(UserError, match="budget is 0"):
        Compressor("grid", 0)
    with pytest.raises(UserError, match="no tokens"):
        Compressor("grid", 1).finish()
    with pytest.raises(UserError, match="trace=True"):
        Compressor("grid", 1).membership()
