"""Ward's agglomeration of weighted points: each merge adds the least weighted squared error."""

import numpy as np
import torch
from torch import Tensor


def ward_merges(points: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All n − 1 merges of (n, F) points: which point leaves, which it joins, and the error added.

    No merge brings a third cluster closer, so every pair of mutual nearest neighbours can merge in the
    same round. Sorted by their errors, the merges are those that one at a time would give.
    """
    weight = weights.float().numpy().copy()
    cost = _squared_distances(points) / (1 / weight + 1 / weight[:, None])
    np.fill_diagonal(cost, np.inf)
    everyone, nearest = np.arange(len(weight)), cost.argmin(1)
    left, rounds = len(weight), []
    while left > 1:
        stay = np.flatnonzero((nearest[nearest] == everyone) & (everyone < nearest))
        if not len(stay):  # rounding or a tie has left some out of date
            nearest = np.where(nearest == everyone, everyone, cost.argmin(1))
            continue
        leave = nearest[stay]
        pairs = weight[stay, None], weight[leave, None], cost[stay, leave, None]
        rounds.append((leave, stay, pairs[2][:, 0]))

        rows = _merged_costs(cost[stay], cost[leave], *pairs, weight)
        weight[stay] += weight[leave]
        among = _merged_costs(rows[:, stay].T, rows[:, leave].T, *pairs, weight[stay])
        rows[:, stay] = np.minimum(among, among.T)  # without exact symmetry there may be no mutual pair
        cost[stay], cost[:, stay] = rows, rows.T
        cost[:, leave] = np.inf

        changed = np.zeros(len(weight), bool)
        changed[stay] = changed[leave] = True
        stale = changed[nearest]
        stale[leave], nearest[leave] = False, leave  # a point that has left is its own neighbour
        nearest[stale] = cost[stale].argmin(1)
        left -= len(leave)
    leave, stay, errors = map(np.concatenate, zip(*rounds, strict=True))
    return leave, stay, errors


def _squared_distances(points: Tensor) -> np.ndarray:
    points = (points - points.mean(0)).float()
    products = points @ points.T
    halves = (products.diagonal() - products).numpy()
    return halves + halves.T


def _merged_costs(
    to_a: np.ndarray, to_b: np.ndarray, a: np.ndarray, b: np.ndarray, between: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """The Lance-Williams update, for pairs of weights a and b against clusters of other weights."""
    return ((a + others) * to_a + (b + others) * to_b - others * between) / (a + b + others)
