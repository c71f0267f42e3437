"""The similarity policy: merge the tokens that are most alike, by Ward's method.

Each merge adds the least mass-weighted squared error to the features. Where content cannot decide, as in a
still scene, position does.
"""

import math

import numpy as np
import torch
from torch import Tensor

from trapezia.data.aperture.tokens import Tokens, normalise_centres
from trapezia.errors import UserError

WINDOW = 512  # the most tokens that are compared pairwise
SKETCH = 192  # the most features that they are compared by
SAMPLE = 32  # tokens whose nearest neighbours show how fine the content's differences are
LEAST_LOCALITY = 1e-3  # the span's weight in still or repeated content, as a share of the variance
GOLDEN = (5**0.5 - 1) / 2


def group_by_similarity(tokens: Tokens, budget: int) -> Tensor:
    """Return the (n,) group of each token. There are exactly `budget` groups, which must be less than n."""
    points, mass = _embed(tokens), tokens.support.mass.cpu()
    # Equal costs along a regular grid would allow one merge a round, so the weights differ a little.
    weights = (mass / mass.max()).clamp(min=1e-12).float() * (
        1 + 1e-3 * (torch.arange(len(mass)) * GOLDEN % 1)
    )
    groups = torch.arange(len(points))
    while len(points) > WINDOW and len(points) > 2 * budget:
        # Halving, then drawing new windows, lets tokens meet that the last windows kept apart.
        step = _merge_cheapest(points, weights, len(points) // 2)
        merged = weights.new_zeros(len(points) // 2).index_add_(0, step, weights)
        shares = (weights / merged[step])[:, None]
        points = points.new_zeros(len(merged), points.shape[1]).index_add_(0, step, points * shares)
        groups, weights = step[groups], merged
    return _merge_cheapest(points, weights, budget)[groups].to(tokens.features.device)


def _embed(tokens: Tokens) -> Tensor:
    """Put content and position into one (n, F + A) space.

    The whole span of positions counts as much as the content's typical distance to a nearest neighbour.
    """
    features = _sketch(tokens.features.detach().cpu().float())
    low, high = map(float, features.aminmax())
    if not math.isfinite(high - low):
        raise UserError("A token's features are not finite, so it cannot be compared with others.")
    content = (features - features.mean(0)).div_(max(high, -low, 1e-30))
    sizes = torch.linalg.vector_norm(content, dim=1).square()
    sample = (torch.arange(SAMPLE) * GOLDEN % 1 * len(content)).long()
    distances = sizes[sample, None] + sizes - 2 * content[sample] @ content.T
    distances[torch.arange(SAMPLE), sample] = torch.inf
    # The last term is above the rounding error of pooled features that were all the same.
    locality = max(distances.amin(1).median(), LEAST_LOCALITY * sizes.mean(), 1e-8 * content.shape[1])
    return torch.cat([content, normalise_centres(tokens.support).cpu().float() * locality**0.5], 1)


def _sketch(features: Tensor) -> Tensor:
    """Reduce features to (n, SKETCH) by a count sketch with fixed signs. Distances keep to about 5%."""
    if features.shape[1] <= SKETCH:
        return features
    signs = torch.randint(2, features.shape[1:], generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    sketch = features.new_zeros(len(features), SKETCH)
    for part, part_signs in zip(features.split(SKETCH, 1), signs.split(SKETCH), strict=True):
        sketch[:, : len(part_signs)].addcmul_(part, part_signs)
    return sketch


def _merge_cheapest(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Group points into `count`. The windows compete, so a varied one keeps more than a plain one."""
    found = []
    for window in _split_into_windows(points, torch.arange(len(points))):
        leave, stay, errors = find_ward_merges(points[window], weights[window])
        found.append((window.numpy()[leave], window.numpy()[stay], errors))
    leave, stay, errors = map(np.concatenate, zip(*found, strict=True))
    chosen = errors.argsort(kind="stable")[: len(points) - count]
    parent = np.arange(len(points))
    parent[leave[chosen]] = stay[chosen]
    while (parent != parent[parent]).any():
        parent = parent[parent]
    return torch.from_numpy(np.unique(parent, return_inverse=True)[1])


def _split_into_windows(points: Tensor, numbers: Tensor) -> list[Tensor]:
    """Halve across the direction of greatest spread until the parts fit. Alike points stay together."""
    if len(numbers) <= WINDOW:
        return [numbers]
    centred = points[numbers] - points[numbers].mean(0)
    along = centred @ centred[torch.linalg.vector_norm(centred, dim=1).argmax()]
    for _ in range(2):
        along = centred @ torch.nn.functional.normalize(along @ centred, dim=0, eps=1e-30)
    return [
        window
        for half in numbers[along.argsort(stable=True)].chunk(2)
        for window in _split_into_windows(points, half)
    ]


# Ward's method


def find_ward_merges(points: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find all n − 1 merges of (n, F) points: which point leaves, which it joins, and the error added.

    No merge brings a third cluster closer, so every pair of mutual nearest neighbours can merge in the
    same round. Sorted by their errors, the merges are those that one at a time would give.
    """
    weight = weights.float().numpy().copy()
    cost = _compute_costs(points, weight)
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

        rows = _update_costs(cost[stay], cost[leave], *pairs, weight)
        weight[stay] += weight[leave]
        among = _update_costs(rows[:, stay].T, rows[:, leave].T, *pairs, weight[stay])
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


def _compute_costs(points: Tensor, weight: np.ndarray) -> np.ndarray:
    """Return the (n, n) error of merging each pair: exactly symmetric, and infinite on the diagonal."""
    points, count = (points - points.mean(0)).float(), len(points)
    products = (points @ points.T).numpy()
    # Rows a power of two apart compete for the same cache sets, which makes columns several times slower.
    cost = np.empty((count, count + 16), np.float32)[:, :count]
    np.subtract(products.diagonal(), products, out=cost)
    np.divide(cost + cost.T, 1 / weight + 1 / weight[:, None], out=cost)
    np.fill_diagonal(cost, np.inf)
    return cost


def _update_costs(
    to_a: np.ndarray, to_b: np.ndarray, a: np.ndarray, b: np.ndarray, between: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """Apply the Lance-Williams update, for merged pairs of weights a and b against the other clusters."""
    return ((a + others) * to_a + (b + others) * to_b - others * between) / (a + b + others)
