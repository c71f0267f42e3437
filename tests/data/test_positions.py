"""A branch's samples against a plain record of which tokens were read."""

import numpy as np
import pytest

from trapezia.data import positions
from trapezia.data.positions import Reading, WindowOrder

TOKENS = 5003


@pytest.mark.parametrize("windows", [(16, 64), (64, 16), (24, 56, 10), (7, 50, 7)])
def test_a_first_epoch_takes_every_untouched_window_once_and_no_other(windows, monkeypatch):
    monkeypatch.setattr(positions, "BLOCK", 13)
    was_read, earlier = np.zeros(TOKENS, bool), []
    for number, window in enumerate(windows):
        order = WindowOrder(TOKENS, window, f"key{number}", earlier)
        cut = was_read[: TOKENS // window * window].reshape(-1, window)
        untouched = np.flatnonzero(~cut.any(1))
        epoch = order.locate(np.arange(order.first, order.count))
        assert sorted(epoch) == untouched.tolist() != epoch.tolist()
        assert abs(order.passed_over - (~cut[cut.any(1)]).sum()) < window
        assert sorted(order.locate(np.arange(order.count, 2 * order.count))) == list(range(order.count))
        cut[epoch[: len(epoch) // 5]] = True
        earlier.append(Reading(window, f"key{number}", len(epoch) // 5))


def test_epochs_go_on_counting_once_the_text_has_repeated():
    order = WindowOrder(6400, 64, "new", [Reading(16, "old", 1000)])
    assert (order.first / order.count, order.passed_over) == (2.5, 0)
    assert len(set(order.locate(np.arange(250, 300)))) == 50
