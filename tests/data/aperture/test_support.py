import cmath
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import nquad

from support.token_streams import assert_same, noise, sound
from trapezia.data.aperture.support import (
    boxes,
    concatenate,
    dilate,
    intervals,
    merge,
    points,
    total,
    translate,
)
from trapezia.data.aperture.tokens import Tokens, pool
from trapezia.data.aperture.widths import widths_from_centres
from trapezia.data.media.clips import Clip, lay_out
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
seeds, axes = st.integers(0, 2**32), st.integers(1, 3)


def mixture(random, axes, *shape):
    """Points, intervals and boxes, with masses over six orders of magnitude."""
    bank, lower = random.uniform(-3, 3, (6, axes)), random.uniform(-5, 5, (*shape, axes))
    upper = lower + random.uniform(0, 4, lower.shape) * (random.random(lower.shape) < 0.7)
    return bank, lower, upper, 10 ** random.uniform(-3, 3, shape)


def direct_z(bank, lower, upper, mass):
    """In plain Python, with sums that round once."""

    def mean_wave(frequency, start, end):
        half = frequency * (end - start) / 2
        return cmath.exp(1j * frequency * (start + end) / 2) * (math.sin(half) / half if half else 1)

    def at(theta):
        pieces = zip(lower, upper, mass, strict=True)
        terms = [weight * math.prod(map(mean_wave, theta, a, b)) for a, b, weight in pieces]
        return complex(math.fsum(t.real for t in terms), math.fsum(t.imag for t in terms)) / math.fsum(mass)

    return np.array([at(theta) for theta in bank])


@seeded
@given(seeds, axes, st.integers(1, 40))
def test_every_merge_tree_gives_the_direct_sum(seed, axes, count):
    random = np.random.default_rng(seed)
    bank, lower, upper, mass = mixture(random, axes, count)
    pieces = boxes(bank, lower, upper, mass)
    forest = [pieces[i] for i in range(count)]
    while len(forest) > 1:
        forest.append(forest.pop(random.integers(len(forest))) + forest.pop(random.integers(len(forest))))
    grouped = pieces
    while len(grouped) > 1:
        size = random.integers(1, len(grouped))
        grouped = merge(grouped, random.permutation(len(grouped)) % size, size)

    for root in (forest[0], grouped[0], total(pieces)):
        assert np.abs(root.z.numpy() - direct_z(bank, lower, upper, mass)).max() <= 1e-13
        assert root.mass.item() == pytest.approx(math.fsum(mass), rel=1e-13)
        assert np.abs(root.centre.numpy() - np.average((lower + upper) / 2, 0, mass)).max() <= 1e-13
        assert (root.lower.tolist(), root.upper.tolist()) == (lower.min(0).tolist(), upper.max(0).tolist())
        retained = root.keys > -math.inf
        assert retained.sum() == min(count, 4)
        assert torch.equal(root.members[retained], forest[0].members[retained])


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_the_signed_sinc_is_the_integral(axes):
    theta, lower, upper = np.array([2.9, -1.1, 0.4][:axes]), [0.3, -1, 2][:axes], [3.4, 0.5, 2.25][:axes]
    ranges = list(zip(lower, upper, strict=True))
    real, imaginary = (nquad(lambda *p, f=f: f(theta @ p), ranges)[0] for f in (math.cos, math.sin))
    box = boxes([theta.tolist()], lower, upper, mass=7)
    assert box.z.item() == pytest.approx(complex(real, imaginary) / box.width.prod().item(), abs=1e-13)
    assert (box.z / points([theta.tolist()], box.centre).z).real < 0


@seeded
@given(seeds, axes)
def test_translation_is_building_the_support_elsewhere(seed, axes):
    random = np.random.default_rng(seed)
    bank, lower, upper, mass = mixture(random, axes, 3, 4)
    shift = random.uniform(-5, 5, (3, axes))
    moved = translate(total(boxes(bank, lower, upper, mass)), shift)
    built = total(boxes(bank, lower + shift[:, None], upper + shift[:, None], mass))
    for name in ("z", "centre", "lower", "upper"):
        assert (getattr(moved, name) - getattr(built, name)).abs().max() <= 1e-13
    assert (moved.members.sort(1).values - built.members.sort(1).values).abs().max() <= 1e-13


def test_dilating_points_gives_boxes():
    bank, centres, _, mass = mixture(np.random.default_rng(0), 2, 3)
    widths = np.array([0.5, 3])
    wide = dilate(total(points(bank, centres, mass)), widths)
    assert (
        np.abs(wide.z.numpy() - direct_z(bank, centres - widths / 2, centres + widths / 2, mass)).max()
        < 1e-13
    )
    np.testing.assert_allclose(wide.width, np.ptp(centres, axis=0) + widths)


def test_indexing_reaches_only_the_tokens_axes():
    support = boxes(*mixture(np.random.default_rng(0), 3, 2, 5))
    assert_same(support[..., 1], support[:, 1])
    assert_same(support[support.mass > 0], concatenate([support[0], support[1]]))


def test_members_are_retained_in_proportion_to_mass():
    centres = np.random.default_rng(0).uniform(0, 1, (4000, 2, 1))
    first_kept = total(points([1.0], centres, [3, 1])).members[:, 0].numpy() == centres[:, 0]
    assert first_kept.mean() == pytest.approx(0.75, abs=0.03)


def test_content_is_pooled_by_mass():
    tokens = sound(noise(5, 3), mass=[1, 2, 3, 4, 5])
    pooled = pool(tokens, torch.tensor([1, 0, 1, 0, 1]), 2)
    wanted = [np.average(tokens.features[rows], 0, np.add(rows, 1)) for rows in ([1, 3], [0, 2, 4])]
    np.testing.assert_allclose(pooled.features, wanted, atol=1e-6)


@pytest.mark.parametrize("readout", ["exact", "rms", "centre"])
def test_a_batchs_phases_are_accurate_three_hours_in(readout):
    bank = MediaRecipe(time_pairs=9, time_periods=(1 / 8, 8192)).bank()
    start, frame = 3 * 3600 + Fraction(1, 7), Fraction(1, 30)
    edges = [float(start + i * frame) for i in range(4)]
    token = pool(Tokens(torch.zeros(3, 1), intervals(bank, edges[:-1], edges[1:])), torch.zeros(3), 1)
    multipliers = lay_out([Clip(sound=token)], readout).media.multipliers[0, :9]
    turns = [(start + 3 * frame / 2) / (Fraction(8192) / 4**i) % 1 for i in range(9)]
    assert multipliers.dtype == np.float32
    assert (
        np.abs(np.angle(multipliers @ [1, 1j] / np.exp(1j * math.tau * np.array(turns, float)))).max() < 1e-6
    )


@seeded
@given(seeds, st.integers(1, 15))
def test_widths_are_recovered_from_centres(seed, count):
    random = np.random.default_rng(seed)
    widths, start = random.uniform(0, 1, (3, count)), random.uniform(-1, 1, 3)
    centres = start[:, None] + widths.cumsum(1) - widths / 2
    assert np.abs(widths_from_centres(centres, start=start).numpy() - widths).max() <= 1e-13
    if count % 2:
        assert np.abs(widths_from_centres(centres, span=widths.sum(1)).numpy() - widths).max() <= 1e-13
    else:
        with pytest.raises(UserError, match="even number"):
            widths_from_centres(centres, span=widths.sum(1))


@pytest.mark.parametrize("mass", [0, -1, math.nan, math.inf])
def test_bad_mass_is_refused(mass):
    with pytest.raises(UserError, match=f"mass is {float(mass)}"):
        intervals([1.0], [0, 1], [1, 2], [1, mass])


PAIR = intervals([1.0, 2.0], [0, 1], [1, 2])
REFUSALS = {
    "different frequency banks": lambda: PAIR + intervals([1.0, 2.5], [0, 1], [1, 2]),
    "different frequency": lambda: concatenate([PAIR, intervals([1.0], [0], [1])]),
    "cannot be added": lambda: PAIR + PAIR[0],
    "end before it starts": lambda: intervals([1.0], 2, 1),
    "must be finite": lambda: points([1.0], [math.inf]),
    "The bank has 1 axes": lambda: points([1.0], [0, 0]),
    "finite frequencies": lambda: points([math.nan], [0]),
    "masses are": lambda: intervals([1.0], [0, 1], [1, 2], [1, 2, 3]),
    "mass is 0": lambda: merge(PAIR, [0, 2], 3),
    "above 0": lambda: total(PAIR[:0]),
    "a group from 0 to 0": lambda: merge(PAIR, [0, -1], 1),
    "finite shift": lambda: translate(PAIR, math.nan),
    "shifts are": lambda: translate(PAIR, [1, 2, 3]),
    "not negative": lambda: dilate(PAIR, -1),
    "real features": lambda: Tokens(torch.zeros(3, 1), PAIR),
    "No chain": lambda: widths_from_centres([1, 1.1], start=0),
    "start or its span": lambda: widths_from_centres([1, 2]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_misuse_is_refused(message):
    with pytest.raises(UserError, match=message):
        REFUSALS[message]()
