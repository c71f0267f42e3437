"""Tokens, which are features with a support. Merging pools both with the same weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trapezia.data.aperture.support import Support, concatenate, merge
from trapezia.errors import UserError


@dataclass(frozen=True, eq=False)
class Tokens:
    """A row of n tokens. Indexing it selects tokens."""

    features: Tensor  # (n, F) float32, the mean over the support
    support: Support  # (n,)

    def __post_init__(self) -> None:
        features, supports = tuple(self.features.shape), tuple(self.support.mass.shape)
        if len(features) != 2 or features[:1] != supports or not self.features.is_floating_point():
            raise UserError(
                f"Tokens are (n, F) real features and (n,) supports. These are {features} of "
                f"{self.features.dtype} and {supports}."
            )

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Any) -> "Tokens":
        return Tokens(self.features[index], self.support[index])


def pool(tokens: Tokens, groups: Tensor, count: int) -> Tokens:
    """Merge n tokens into `count`. The (n,) `groups` say which one each token joins."""
    support = merge(tokens.support, groups, count)
    groups = torch.as_tensor(groups, device=tokens.features.device).long()
    wide = torch.promote_types(tokens.features.dtype, torch.float32)  # a sum in half precision stalls
    shares = (tokens.support.mass / support.mass[groups]).to(wide)
    features = shares.new_zeros(count, tokens.features.shape[1])
    features.index_add_(0, groups, tokens.features * shares[:, None])
    return Tokens(features.to(tokens.features.dtype), support)


def join(*parts: Tokens) -> Tokens:
    """Put rows of tokens end to end, without merging them."""
    return Tokens(torch.cat([part.features for part in parts]), concatenate([part.support for part in parts]))


def in_order(tokens: Tokens) -> Tokens:
    """Sort tokens by their centres: by time, then by each later axis."""
    return tokens[argsort_by_centre(tokens.support)]


def argsort_by_centre(support: Support) -> Tensor:
    """Return the (n,) order that sorts supports by their centres, first axis first."""
    order = torch.arange(len(support), device=support.mass.device)
    # Rounding keeps the patches of one frame together, whatever order their sums were taken in.
    for coordinate in reversed(support.centre.round(decimals=6).unbind(-1)):
        order = order[coordinate[order].argsort(stable=True)]
    return order


def normalise_centres(support: Support) -> Tensor:
    """Return the (n, A) centres, scaled so that all the supports together span 0 to 1 on each axis."""
    start = support.lower.amin(0)
    span = support.upper.amax(0) - start
    return ((support.centre - start) / span).where(span > 0, 0)
