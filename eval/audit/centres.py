"""What the centres of adjacent intervals cannot tell."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from trapezia.data.aperture.readouts import read
from trapezia.data.aperture.support import Support, intervals
from trapezia.data.aperture.widths import widths_from_centres
from trapezia.eval.audit.checks import EXACT, Check
from trapezia.eval.audit.merging import MIXTURES, largest_gap

BANK = (0.1, 0.3, 0.9)
CHAINS = range(2, 18)  # intervals in a chain


def centre_checks(random: np.random.Generator) -> Iterator[Check]:
    widths, start = random.uniform(0.1, 1, (MIXTURES, 16)), random.uniform(-1, 1, MIXTURES)
    recovered = widths_from_centres(_chain(start, widths).centre[..., 0], start=start)
    title = "Widths from the centres and the left boundary"
    yield Check("width_recovery", title, largest_gap(recovered, widths), most=EXACT, published="1.03e-14")

    odd, even = CHAINS[1::2], CHAINS[::2]
    for key, title, known, sizes, missing in (
        ("rank_centres", "centres", None, CHAINS, 1),
        ("rank_boundary", "centres and the left boundary", "start", CHAINS, 0),
        ("rank_span_odd", "centres and the span, N odd", "span", odd, 0),
        ("rank_span_even", "centres and the span, N even", "span", even, 1),
    ):
        worst = max((size - _rank(size, known) for size in sizes), key=lambda found: abs(found - missing))
        yield Check(key, f"N less the rank of {title}", worst, missing, missing, published=str(missing))

    # The two chains have the same centres. The question is the first token's width.
    twins, answers = _chain(np.array([0.0, -2.0]), np.array([[1.0, 5, 1, 5], [5, 1, 5, 1]])), np.array([1, 5])
    bound = float(np.diff(answers)[0] ** 2 / 4)
    title = "Least squared error on widths (1,5,1,5) and (5,1,5,1), reading {}"
    centre, exact = (_least_error(read(twins, readout), answers) for readout in ("centre", "exact"))
    yield Check(
        "centre_bound", title.format("centre"), centre, least=bound - EXACT, published=f">= {bound:g}"
    )
    yield Check("exact_reader", title.format("exact"), exact, most=EXACT)


def _chain(start: np.ndarray, widths: np.ndarray) -> Support:
    ends = start[:, None] + widths.cumsum(-1)
    return intervals(BANK, ends - widths, ends)


def _rank(size: int, known: str | None) -> int:
    """Of what is observed, as a function of the widths. Where the chain starts is unknown unless `known`."""
    chains = _chain(np.zeros(size + 1), 1 + np.eye(size + 1, size))  # each width raised by 1, and then none
    centres = chains.centre[..., 0]
    observed = [centres.diff()]
    if known:
        observed.append((centres[:, :1] if known == "start" else chains.upper[:, -1]) - chains.lower[:, 0])
    values = torch.cat(observed, 1)
    return int(torch.linalg.matrix_rank(values[:-1] - values[-1]))


def _least_error(multipliers: Tensor, answers: np.ndarray) -> float:
    """The mean squared error of the best linear reader of all the tokens' multipliers."""
    inputs = torch.view_as_real(multipliers).flatten(1).numpy()
    return float(np.mean((inputs @ np.linalg.lstsq(inputs, answers)[0] - answers) ** 2))
