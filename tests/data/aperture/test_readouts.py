import math

import numpy as np
import pytest
import torch

from trapezia.data.aperture.readouts import log_width, read
from trapezia.data.aperture.support import boxes, intervals, points, total
from trapezia.errors import UserError
from trapezia.readouts import READOUTS

THETA = np.array([0.1, 0.4, 0.6, 1.0, 2.5])
TOKEN = total(intervals(THETA, [1, 5], [2, 7], [3, 1]))  # centre 2.625, width 6
INTEGRAL = sum(
    share * (np.exp(1j * THETA * end) - np.exp(1j * THETA * start)) / (1j * THETA * (end - start))
    for share, start, end in ((0.75, 1, 2), (0.25, 5, 7))
)
CENTRE, FULL_SINC = np.exp(2.625j * THETA), np.sin(6 * THETA) / (6 * THETA)
WANTED = {
    "exact": INTEGRAL,
    "rms": INTEGRAL / np.sqrt(np.mean(np.abs(INTEGRAL) ** 2)),
    "centre": CENTRE,
    "width_feature": CENTRE,
    "mn_sinc": CENTRE * FULL_SINC / np.sqrt(np.mean(FULL_SINC**2)),
    "cutoff": CENTRE * [1, 1, 0, 0, 0],
    "ppe": np.exp(1j * THETA * [1.5, 6, 1.5, 6, 1.5]),
    "index": np.ones(5),
}


@pytest.mark.parametrize("readout", READOUTS)
def test_a_disconnected_token_reads_as_defined(readout):
    np.testing.assert_allclose(read(TOKEN, readout), WANTED[readout], rtol=0, atol=1e-13)


@pytest.mark.parametrize("readout", [name for name in READOUTS if name != "index"])
def test_points_read_as_rope_in_any_shape(readout):
    random = np.random.default_rng(0)
    bank, centres = random.normal(size=(5, 3)), random.normal(size=(2, 4, 3))
    found = read(points(bank, centres, random.uniform(1, 9, (2, 4))), readout)
    np.testing.assert_allclose(found, np.exp(1j * centres @ bank.T), rtol=0, atol=1e-13)


def test_the_controls_use_the_width_along_each_frequency():
    box = boxes([(1, 0), (0, 1), (0.5, -2)], [-2, -0.5], [2, 0.5])
    assert read(box, "cutoff").tolist() == [0, 1, 0]
    gains = np.array([math.sin(4) / 4, math.sin(1), (math.sin(2) / 2) ** 2])
    np.testing.assert_allclose(read(box, "mn_sinc"), gains / np.sqrt(np.mean(gains**2)))


@pytest.mark.parametrize("readout", ["rms", "mn_sinc"])
def test_rounding_error_is_not_normalised_into_a_position(readout):
    whole_turns = intervals([math.tau, 2 * math.tau], 0, 3)
    assert read(whole_turns, readout).abs().max() < 1e-9


def test_a_point_has_a_finite_log_width():
    found = log_width(intervals([(1.0, 0.0)], 2, 2 + math.e))
    torch.testing.assert_close(found, torch.tensor([1, math.log(1e-3)], dtype=torch.float64))


def test_an_unknown_readout_is_refused():
    with pytest.raises(UserError, match="'center' is not a readout"):
        read(TOKEN, "center")
