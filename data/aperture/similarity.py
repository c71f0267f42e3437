"""Which tokens are alike. Merging them loses the least content, and place decides where content cannot."""

import math

import numpy as np
import torch
from torch import Tensor

from trapezia.data.aperture.grid import span_shares
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.aperture.ward import ward_merges
from trapezia.errors import UserError

WINDOW = 512  # most tokens that are compared each with each
SKETCH = 192  # most features that they are compared by
SAMPLE = 32  # tokens whose nearest neighbours show how fine the content's differences are
LEAST_LOCALITY = 1e-3  # the span's weight in still or repeated content, as a share of the variance
GOLDEN = (5**0.5 - 1) / 2


def similar_groups(tokens: Tokens, budget: int) -> Tensor:
    """(n,) numbers below `budget`, which must be less than n. Every number is used."""
    points, mass = _points(tokens), tokens.support.mass.cpu()
    # Equal costs along a regular grid would allow one merge a round, so the weights differ a little.
    weights = (mass / mass.max()).clamp(min=1e-12).float() * (
        1 + 1e-3 * (torch.arange(len(mass)) * GOLDEN % 1)
    )
    groups = torch.arange(len(points))
    while len(points) > WINDOW and len(points) > 2 * budget:
        # Halving, then drawing new windows, lets tokens meet that the last windows kept apart.
        step = _cheapest_merges(points, weights, len(points) // 2)
        merged = weights.new_zeros(len(points) // 2).index_add_(0, step, weights)
        shares = (weights / merged[step])[:, None]
        points = points.new_zeros(len(merged), points.shape[1]).index_add_(0, step, points * shares)
        groups, weights = step[groups], merged
    return _cheapest_merges(points, weights, budget)[groups].to(tokens.features.device)


def _points(tokens: Tokens) -> Tensor:
    """Content and place in one space, where the whole span is as far as a typical nearest neighbour."""
    features = _sketched(tokens.features.detach().cpu().float())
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
    return torch.cat([content, span_shares(tokens.support).cpu().float() * locality**0.5], 1)


def _sketched(features: Tensor) -> Tensor:
    """A count sketch: features are added up with fixed random signs, which keeps distances to about 5%."""
    if features.shape[1] <= SKETCH:
        return features
    signs = torch.randint(2, features.shape[1:], generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    sketch = features.new_zeros(len(features), SKETCH)
    for part, part_signs in zip(features.split(SKETCH, 1), signs.split(SKETCH), strict=True):
        sketch[:, : len(part_signs)].addcmul_(part, part_signs)
    return sketch


def _cheapest_merges(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Groups that leave `count` points. The windows compete, so a varied one keeps more than a plain one."""
    found = []
    for window in _windows(points, torch.arange(len(points))):
        leave, stay, errors = ward_merges(points[window], weights[window])
        found.append((window.numpy()[leave], window.numpy()[stay], errors))
    leave, stay, errors = map(np.concatenate, zip(*found, strict=True))
    chosen = errors.argsort(kind="stable")[: len(points) - count]
    parent = np.arange(len(points))
    parent[leave[chosen]] = stay[chosen]
    while (parent != parent[parent]).any():
        parent = parent[parent]
    return torch.from_numpy(np.unique(parent, return_inverse=True)[1])


def _windows(points: Tensor, numbers: Tensor) -> list[Tensor]:
    """Halve across the direction of greatest spread until the parts fit. Alike points stay together."""
    if len(numbers) <= WINDOW:
        return [numbers]
    centred = points[numbers] - points[numbers].mean(0)
    along = centred @ centred[torch.linalg.vector_norm(centred, dim=1).argmax()]
    for _ in range(2):
        along = centred @ torch.nn.functional.normalize(along @ centred, dim=0, eps=1e-30)
    return [
        window for half in numbers[along.argsort(stable=True)].chunk(2) for window in _windows(points, half)
    ]
