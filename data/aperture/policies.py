"""Policies choose the tokens; their supports then say where each came from.

Those with a budget are deterministic, and give their tokens in order of time, then y, then x.
"""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from trapezia.data.aperture.eviction import EVICTED, surviving_groups
from trapezia.data.aperture.grid import grid_groups
from trapezia.data.aperture.similarity import similar_groups
from trapezia.data.aperture.support import dilate
from trapezia.data.aperture.tokens import Tokens, in_order, pool
from trapezia.errors import UserError

POLICIES = ("similarity", "grid", "eviction")


def compress(tokens: Tokens, policy: str, budget: int) -> Tokens:
    """At most `budget` tokens. So few are only put in order."""
    check_policy(policy, budget)
    tokens = in_order(tokens)
    if len(tokens) <= budget:
        return tokens
    return in_order(regroup(tokens, groups_of(tokens, policy, int(budget))))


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


def groups_of(tokens: Tokens, policy: str, budget: int) -> Tensor:
    """The group that each of more than `budget` tokens joins, or EVICTED."""
    if policy == "similarity":
        return similar_groups(tokens, budget)
    if policy == "grid":
        return grid_groups(tokens.support, budget)
    return surviving_groups(tokens.support, torch.arange(len(tokens)), len(tokens), budget)


def regroup(tokens: Tokens, groups: Tensor) -> Tokens:
    if not (kept := groups != EVICTED).all():
        tokens, groups = tokens[kept], groups[kept]
    return pool(tokens, groups, int(groups.max()) + 1)
