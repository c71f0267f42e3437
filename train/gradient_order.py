"""Whether the ranks sum like with like.

ZeRO lays gradients into its buckets as they arrive, and adds the ranks' buckets without the weights' names.
Arrival follows the graph. So ranks whose graphs differ may add one weight's gradient to another's, and
nothing fails as long as the sizes agree.
"""

import zlib
from collections.abc import Sequence
from itertools import zip_longest

from torch import nn

from trapezia.errors import UserError


class Arrivals:
    """The weights whose gradients have arrived on this rank. Noting them waits for no device."""

    def __init__(self, model: nn.Module, *, in_order: bool) -> None:
        """Without `in_order`, it counts only which weights have a gradient."""
        self._names: list[str] = []
        self._in_order = in_order
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda _, name=name: self._names.append(name))

    def take(self) -> tuple[str, ...]:
        """Those since the last call."""
        names, self._names = self._names, []
        return tuple(names if self._in_order else sorted(set(names)))


def digest(arrivals: Sequence[str]) -> int:
    """Small enough for a float64 to hold."""
    return zlib.crc32(" ".join(arrivals).encode())


def mixed_up(step: int, by_rank: Sequence[Sequence[str]]) -> UserError:
    """The refusal for ranks whose arrivals differ."""
    rank = next(rank for rank, own in enumerate(by_rank) if own != by_rank[0])
    pairs = zip_longest(by_rank[0], by_rank[rank], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    advice = (
        "ZeRO 1 with --deepspeed.settings '{zero_optimization: {overlap_comm: false}}' takes any order"
        if sorted(by_rank[0]) == sorted(by_rank[rank])
        else "Multiply a branch that is not needed by 0, and do not skip it"
    )
    return UserError(
        f"In step {step:,}, rank 0 had the gradient of {first} where rank {rank} had {other}, and ZeRO adds "
        "them up by place. The step is not saved.\n"
        f"A mixer must use its weights alike whatever the batch holds. {advice}."
    )
