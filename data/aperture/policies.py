"""The policies that reduce tokens to a budget, by merging some or dropping some.

A policy assigns each token to a group, and `regroup` merges each group into one token, whose support says
where its content came from. The policies are deterministic, and return tokens in order of time, y and x.
"""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from trapezia.data.aperture.similarity import group_by_similarity
from trapezia.data.aperture.support import Support, dilate
from trapezia.data.aperture.tokens import Tokens, in_order, normalise_centres, pool
from trapezia.errors import UserError

POLICIES = ("similarity", "grid", "eviction")
EVICTED = -1  # the group of a token that is dropped
SLICES = 8  # A stream keeps at least this many slices of time for each token of its final budget.
SLACK = 1e-9  # keeps rounding from sending centres on one boundary to different sides


def compress(tokens: Tokens, policy: str, budget: int) -> Tokens:
    """Reduce tokens to at most `budget`, by one of `POLICIES`. Tokens that already fit are only sorted."""
    check_policy(policy, budget)
    tokens = in_order(tokens)
    if len(tokens) <= budget:
        return tokens
    return in_order(regroup(tokens, choose_groups(tokens, policy, int(budget))))


def merge_similar(tokens: Tokens, budget: int) -> Tokens:
    """Join the most similar tokens, wherever they are, until exactly `budget` are left."""
    return compress(tokens, "similarity", budget)


def pool_grid(tokens: Tokens, budget: int) -> Tokens:
    """Join the tokens in each cell of the most even grid that the budget allows."""
    return compress(tokens, "grid", budget)


def evict(tokens: Tokens, budget: int) -> Tokens:
    """Keep exactly `budget` tokens, spread evenly and whatever their content. The others' mass is lost."""
    return compress(tokens, "eviction", budget)


def mask(tokens: Tokens, share: float, generator: torch.Generator | None = None) -> Tokens:
    """Blank the content of a random share of the tokens, and keep their supports."""
    if not 0 <= share <= 1:
        raise UserError(f"The share of tokens to mask is {share}, and must be from 0 to 1.")
    features = tokens.features.clone()
    features[torch.randperm(len(tokens), generator=generator)[: round(share * len(tokens))]] = 0
    return Tokens(features, tokens.support)


def widen(tokens: Tokens, widths: Any) -> Tokens:
    """Dilate the supports by (A,) or (n, A) widths, and keep their content, mass and centres."""
    return Tokens(tokens.features, dilate(tokens.support, widths))


def check_policy(policy: str, budget: int) -> None:
    if policy not in POLICIES:
        raise UserError(f"'{policy}' is not a policy. Choose from: {', '.join(POLICIES)}.")
    if not isinstance(budget, Integral) or budget < 1:
        raise UserError(f"The budget is {budget} tokens, and must be a whole number of at least 1.")


def choose_groups(tokens: Tokens, policy: str, budget: int) -> Tensor:
    """Return the (n,) group that each token joins, or EVICTED. There must be more than `budget` tokens."""
    if policy == "similarity":
        return group_by_similarity(tokens, budget)
    if policy == "grid":
        return group_by_grid(tokens.support, budget)
    return choose_survivors(tokens.support, torch.arange(len(tokens)), len(tokens), budget)


def regroup(tokens: Tokens, groups: Tensor) -> Tokens:
    """Drop the evicted tokens, and merge each of the (n,) groups into one token."""
    if not (kept := groups != EVICTED).all():
        tokens, groups = tokens[kept], groups[kept]
    return pool(tokens, groups, int(groups.max()) + 1)


# The grid policy


def group_by_grid(support: Support, budget: int) -> Tensor:
    """Group tokens by the cell of a regular grid that holds their centre. At most `budget` cells are used."""
    shares = normalise_centres(support)
    return _number_cells(_assign_cells(shares, _choose_grid(shares, budget)))


def group_by_time_slice(support: Support, budget: int) -> Tensor:
    """Group the tokens of a stream whose end is unknown: by final cell in space, and thin slice of time.

    A slice lasts a power of two, so that it lies whole within a slice of any later call.
    """
    shares = normalise_centres(support)
    shape = _choose_grid(shares, budget)
    if (
        _count_distinct(shares[:, 0]) <= 2 * SLICES * shape[0]
    ):  # the grid may yet need all the detail in space
        return torch.arange(len(support), device=shares.device)
    start, end = support.lower[:, 0].min(), support.upper[:, 0].max()
    length = 2.0 ** math.floor(math.log2((end - start) / (SLICES * shape[0])))
    cells = _assign_cells(shares, shape)
    cells[:, 0] = ((support.centre[:, 0] - start) / length + SLACK).long()
    return _number_cells(cells)


def _choose_grid(shares: Tensor, budget: int) -> list[int]:
    """Choose the number of cells along each axis, equal as far as possible.

    An axis with too few distinct positions passes the rest of its share on, and time takes what is left.
    """
    places = {axis: _count_distinct(along) for axis, along in enumerate(shares.T)}
    shape = [1] * len(places)
    while places:
        fair = int(budget ** (1 / len(places)) + SLACK)
        axis = next((axis for axis, count in places.items() if count <= fair), max(places))
        shape[axis] = min(places.pop(axis), fair)
        budget //= shape[axis]
    return shape


def _count_distinct(shares: Tensor) -> int:
    return 1 + int((shares.sort().values.diff() > SLACK).sum())


def _assign_cells(shares: Tensor, shape: list[int]) -> Tensor:
    counts = torch.tensor(shape, device=shares.device)
    return (shares * counts + SLACK).long().minimum(counts - 1)


def _number_cells(cells: Tensor) -> Tensor:
    flat = torch.zeros_like(cells[:, 0])
    for along in cells.T:
        flat = flat * (along.max() + 1) + along
    return flat.unique(return_inverse=True)[1]


# The eviction policy
#
# One token survives from each equal part of the stream, whatever its content. It is the token with the
# highest key, which is a draw in proportion to mass. A fixed stride would fall in step with the frames, and
# lose the same patches of every one.


def choose_survivors(support: Support, numbers: Tensor, seen: int, budget: int) -> Tensor:
    """Return groups that keep `budget` tokens. The (n,) `numbers` place them among the `seen` so far."""
    length = _choose_slice_length(seen, budget)
    return _choose_winners(support, numbers // length * budget // -(-seen // length))


def choose_candidates(support: Support, numbers: Tensor, seen: int, budget: int) -> Tensor:
    """Return groups that keep every token that may yet survive, however the stream goes on."""
    return _choose_winners(support, numbers // _choose_slice_length(seen, budget))


def _choose_slice_length(seen: int, budget: int) -> int:
    """Choose a power of two, so that a slice lies whole within a slice of any longer stream."""
    return 2 ** max(0, (seen // (SLICES * budget)).bit_length() - 1)


def _choose_winners(support: Support, parts: Tensor) -> Tensor:
    parts = parts.to(support.keys.device)
    order = support.keys[:, 0].argsort(descending=True, stable=True)
    order = order[parts[order].argsort(stable=True)]
    sizes = parts.bincount()
    groups = torch.full_like(parts, EVICTED)
    groups[order[sizes.cumsum(0) - sizes]] = torch.arange(len(sizes), device=parts.device)
    return groups
