"""Tokens: content beside a support. Both are pooled with the same weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trapezia.data.aperture.support import Support, concatenate, merge


@dataclass(frozen=True, eq=False)
class Tokens:
    features: Tensor  # (n, F) float32, the mean over the support
    support: Support  # (n,)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Any) -> "Tokens":
        return Tokens(self.features[index], self.support[index])


def pool(tokens: Tokens, groups: Tensor, count: int) -> Tokens:
    """Merge into `count` tokens: each joins the one that `groups` names."""
    support = merge(tokens.support, groups, count)
    shares = (tokens.support.mass / support.mass[groups]).to(tokens.features.dtype)
    features = tokens.features.new_zeros(count, tokens.features.shape[1])
    return Tokens(features.index_add_(0, groups, tokens.features * shares[:, None]), support)


def join(*parts: Tokens) -> Tokens:
    return Tokens(torch.cat([part.features for part in parts]), concatenate([part.support for part in parts]))


def in_order(tokens: Tokens) -> Tokens:
    return tokens[order_of(tokens.support)]


def order_of(support: Support) -> Tensor:
    """By the centres' first axis, then by the next."""
    order = torch.arange(len(support), device=support.mass.device)
    # Rounding keeps the patches of one frame together, whatever order their sums were taken in.
    for coordinate in reversed(support.centre.round(decimals=6).unbind(-1)):
        order = order[coordinate[order].argsort(stable=True)]
    return order
