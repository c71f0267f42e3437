"""Sliding-window attention, in which a token sees itself and the `window` − 1 tokens before it."""

from trapezia.models.attention import Attention
from trapezia.models.config import ModelConfig


class SlidingAttention(Attention):
    """`Attention` with the same weights, whose cache keeps only the keys that a later token can see."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.window = config.window

    def count_flops(self, context: int) -> int:
        # Full attention's mean token sees half of the context. Here the first w tokens see w / 2, and the
        # others w, so it costs as much as full attention over twice that mean.
        window = min(self.config.window, context)
        return super().count_flops(2 * window - window * window // max(context, 1))

    def count_state(self, context: int) -> int:
        return super().count_state(min(context, self.config.window - 1))
