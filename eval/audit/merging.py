"""What merging keeps, and what simpler summaries lose."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trapezia.data.aperture.readouts import read
from trapezia.data.aperture.support import Support, boxes, intervals, total
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.clips import Clip, lay_out
from trapezia.eval.audit.checks import EXACT, Check

MIXTURES, PIECES, PAIRS = 64, 32, 16
State = TypeVar("State")
Split = Callable[[int], int]  # how many of so many pieces go to the left branch


def merging_checks(random: np.random.Generator) -> Iterator[Check]:
    splits: list[Split] = [lambda n: n // 2, lambda n: n - 1, lambda n: int(random.integers(1, n))]
    trees, normalised, quadrature = [], [], []
    for axes in (1, 2, 3):
        bank, lower = random.uniform(-2, 2, (PAIRS, axes)), random.uniform(0, 8, (MIXTURES, PIECES, axes))
        upper, mass = lower + random.uniform(0, 4, lower.shape), random.uniform(0.1, 3, (MIXTURES, PIECES))
        pieces = boxes(bank, lower, upper, mass)
        leaves = [pieces[:, i] for i in range(PIECES)]
        direct = (pieces.z * pieces.mass.unsqueeze(-1)).sum(1) / pieces.mass.sum(1, keepdim=True)
        trees += [largest_gap(_tree(leaves, split, Support.__add__).z, direct) for split in splits]
        units = [(leaf.mass.unsqueeze(-1), _unit(leaf.z)) for leaf in leaves]
        balanced, chain = (_tree(units, split, _normalised_sum)[1] for split in splits[:2])
        normalised.append(largest_gap(balanced, chain))
        quadrature.append(largest_gap(leaves[0].z, _by_quadrature(bank, lower[:, 0], upper[:, 0])))
    title = "Balanced, chained and random trees against the direct sum"
    yield Check("trees", title, max(trees), most=EXACT, published="5.33e-15")
    yield Check("quadrature", "Sinc forms against quadrature", max(quadrature), most=EXACT)
    title = "Two trees that normalise at every merge, against each other"
    yield Check("normalised", title, max(normalised), least=0.01, published="0.2684")
    title = "One (centre, width) for two intervals of {} widths"
    unequal, equal = (_summary_error(random, ratio) for ratio in (3, 1))
    yield Check("summary_unequal", title.format("unequal"), unequal, least=0.01, published="0.220")
    yield Check("summary_equal", title.format("equal"), equal, most=EXACT, published="6.5e-17")
    yield Check("three_hours", "A batch's fp32 phase three hours in, in radians", _late_error(), most=1e-4)


def largest_gap(found: Tensor, wanted: Tensor | np.ndarray) -> float:
    return float((found - torch.as_tensor(wanted)).abs().nan_to_num(math.inf).max())


def _tree(leaves: list[State], split: Split, add: Callable[[State, State], State]) -> State:
    if len(leaves) == 1:
        return leaves[0]
    cut = split(len(leaves))
    return add(_tree(leaves[:cut], split, add), _tree(leaves[cut:], split, add))


def _unit(z: Tensor) -> Tensor:
    return z / torch.linalg.vector_norm(z, dim=-1, keepdim=True)


def _normalised_sum(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Keeps the mass and the direction, and forgets the norm."""
    return a[0] + b[0], _unit(a[0] * a[1] + b[0] * b[1])


def _by_quadrature(bank: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    nodes, weights = np.polynomial.legendre.leggauss(24)
    places = lower[..., None] + (upper - lower)[..., None] * (nodes + 1) / 2  # (n, A, nodes)
    return (np.exp(1j * bank[..., None] * places[:, None]) @ (weights / 2)).prod(-1)


def _summary_error(random: np.random.Generator, ratio: float) -> float:
    """Two adjacent intervals of equal mass, against the one that has their centre and their extent."""
    width, fastest = random.uniform(0.5, 2, 2)
    bank = torch.linspace(0, fastest, PAIRS + 1)[1:]
    mixture = total(intervals(bank, [0, width], [width, width + ratio * width]))
    summary = boxes(bank, mixture.centre - mixture.width / 2, mixture.centre + mixture.width / 2)
    return largest_gap(read(summary, "exact"), mixture.z)


def _late_error() -> float:
    """Three frames merge into one token. The expected phase is reduced exactly, before it is scaled."""
    periods, start, frame = 2.0 ** np.arange(-2, 11), 3 * 3600 + 0.123, 1 / 30
    edges = start + frame * np.arange(4)
    bank = np.pad(math.tau / periods[:, None], [(0, 0), (0, 2)])
    token = Tokens(torch.zeros(1, 1), total(intervals(bank, edges[None, :-1], edges[None, 1:])))
    media = lay_out([Clip(sound=token)], "exact").media
    assert media is not None
    wanted = math.tau * ((start + 1.5 * frame) % periods) / periods
    return float(np.abs(np.angle(media.multipliers[0] @ np.array([1, 1j]) / np.exp(1j * wanted))).max())
