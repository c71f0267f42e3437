"""Ward's agglomeration of weighted points: each merge adds the least weighted squared error."""

import numpy as np
from torch import Tensor


def ward_merges(points: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All n − 1 merges of (n, F) points: which point leaves, which it joins, and the error added.

    No merge brings a third cluster closer, so every pair of mutual nearest neighbours can merge in the
    same round. Sorted by their errors, the merges are those that one at a time would give.
    """
    weight = weights.float().numpy().copy()
    cost = _costs(points, weight)
    everyone, nearest = np.arange(len(weight)), cost.argmin(1)
    barred = np.zeros_like(weight)  # infinite for a point that has left, which is its own neighbour
    left, rounds = len(weight), []
    while left > 1:
        stay = np.flatnonzero((nearest[nearest] == everyone) & (everyone < nearest))
        if not len(stay):  # rounding or a tie has left some out of date
            nearest = np.where(barred, everyone, (cost + barred).argmin(1))
            continue
        leave = nearest[stay]
        pairs = weight[stay, None], weight[leave, None], cost[stay, leave, None]
        rounds.append((leave, stay, pairs[2][:, 0]))

        rows = _merged_costs(cost[stay], cost[leave], *pairs, weight)
        weight[stay] += weight[leave]
        among = _merged_costs(rows[:, stay].T, rows[:, leave].T, *pairs, weight[stay])
        rows[:, stay] = np.minimum(among, among.T)  # without exact symmetry there may be no mutual pair
        cost[stay], cost[:, stay] = rows, rows.T

        changed = np.zeros(len(weight), bool)
        changed[stay] = changed[leave] = True
        stale = changed[nearest]
        stale[leave], nearest[leave], barred[leave] = False, leave, np.inf
        nearest[stale] = (cost[stale] + barred).argmin(1)
        left -= len(leave)
    leave, stay, errors = map(np.concatenate, zip(*rounds, strict=True))
    return leave, stay, errors


def _costs(points: Tensor, weight: np.ndarray) -> np.ndarray:
    """(n, n) errors of merging each pair, exactly symmetric, and infinite on the diagonal."""
    points, count = (points - points.mean(0)).float(), len(points)
    products = (points @ points.T).numpy()
    # Rows a power of two apart compete for the same cache sets, which makes columns several times slower.
    cost = np.empty((count, count + 16), np.float32)[:, :count]
    np.subtract(products.diagonal(), products, out=cost)
    np.divide(cost + cost.T, 1 / weight + 1 / weight[:, None], out=cost)
    np.fill_diagonal(cost, np.inf)
    return cost


def _merged_costs(
    to_a: np.ndarray, to_b: np.ndarray, a: np.ndarray, b: np.ndarray, between: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """The Lance-Williams update, for pairs of weights a and b against clusters of other weights."""
    return ((a + others) * to_a + (b + others) * to_b - others * between) / (a + b + others)
