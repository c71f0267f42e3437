"""Causal softmax attention with Aperture-RoPE.

As in the scan, pair i of a head is the coordinates (i, i + P/2). The first pairs turn with the token's
place in its document, and the last `media_pairs` are multiplied by its placement. A logit is linear in
the query and in the key, so it is the mean of RoPE's over independent draws from the two supports.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trapezia.kernels.contract import Scan
from trapezia.kernels.linear import Linear
from trapezia.kernels.pieces import rotate
from trapezia.models.config import ModelConfig
from trapezia.models.media import Placement, multiplied
from trapezia.models.mixer_base import FP32_BYTES, Mixer, TrainingSetup

# Where a mask is needed, so many queries share one. It ends at the last key that they can see.
MASKED_QUERIES = 512


class AttentionState(NamedTuple):
    """The keys and values of the s tokens so far."""

    keys: Tensor  # (b, s, G, P), rotated
    values: Tensor  # (b, s, G, P)
    visible: Tensor | None  # (b,), how many of the last keys are of the row's document; None for all

    @property
    def document_lengths(self) -> Tensor:
        rows, length = self.keys.shape[:2]
        return self.keys.new_full((rows,), length, dtype=torch.long) if self.visible is None else self.visible

    @staticmethod
    def stack(states: Sequence["AttentionState"]) -> "AttentionState":
        """Join states into one batch. Shorter rows are padded on the left, where no query sees them."""
        longest = max(state.keys.shape[1] for state in states)

        def pad_and_join(tensors: list[Tensor]) -> Tensor:
            return torch.cat([pad(tensor, (0, 0, 0, 0, longest - tensor.shape[1], 0)) for tensor in tensors])

        whole = all(state.visible is None and state.keys.shape[1] == longest for state in states)
        return AttentionState(
            pad_and_join([state.keys for state in states]),
            pad_and_join([state.values for state in states]),
            None if whole else torch.cat([state.document_lengths for state in states]),
        )


class Attention(Mixer):
    """Attention with d_model / P query heads of P channels, which share G heads of keys and values."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        keys = config.kv_heads * config.head_dim or config.d_model
        self.config, self.sizes = config, [config.d_model, keys, keys]  # q, k and v
        self.in_proj = Linear(config.d_model, sum(self.sizes))
        self.out_proj = Linear(config.d_model, config.d_model)

    def forward(
        self,
        hidden: Tensor,
        state: AttentionState | None,
        resets: Tensor | None,
        scan: Scan,
        placement: Placement | None = None,
    ) -> tuple[Tensor, AttentionState]:
        """Mix (b, l, d_model) inputs after the keys in `state`. Return that shape, and the new state."""
        config = self.config
        q, k, v = (
            part.unflatten(-1, (-1, config.head_dim)) for part in self.in_proj(hidden).split(self.sizes, -1)
        )
        positions = _positions(hidden, state, resets)
        if config.attention_pairs:
            wide = torch.promote_types(q.dtype, torch.float32)
            angles = rope_angles(positions, config.attention_pairs, config.rope_base).to(wide)
            q, k = rotate(q, angles).to(v.dtype), rotate(k, angles).to(v.dtype)
        if placement is not None:
            q, k = multiplied(q, placement), multiplied(k, placement)
        if state is None:
            k, v = k.contiguous(), v.contiguous()  # a view would keep the whole projection alive
        else:
            k, v = torch.cat([state.keys.to(k.dtype), k], 1), torch.cat([state.values.to(v.dtype), v], 1)
        one_document = resets is None and (state is None or state.visible is None)
        y = attend(q, k, v, None if one_document else positions)
        visible = None if one_document else positions[:, -1] + 1
        return self.out_proj(y.flatten(-2)), AttentionState(k, v, visible)

    def count_flops(self, context: int) -> int:
        # The mean token sees half of the context, once for its logits and once for its values.
        return super().count_flops(context) + 2 * context * self.config.d_model

    def count_activation_bytes(self, setup: TrainingSetup) -> int:
        config, context, width = self.config, setup.context, setup.width
        kept = 4 * width * config.d_model  # q, k, v and the output
        if setup.resets:  # a row of the masks, the angles, and the output once more if it is made in parts
            kept += width * (context + min(context, MASKED_QUERIES)) // 2
            kept += 4 * FP32_BYTES * config.attention_pairs
            kept += width * config.d_model if context > MASKED_QUERIES else 0
        return kept


def rope_angles(positions: Tensor, pairs: int, base: float) -> Tensor:
    """Compute (..., pairs) angles, wrapped in float64: in fp32 one at position 65,536 is off by 4e-3."""
    frequencies = base ** -(torch.arange(pairs, dtype=torch.float64, device=positions.device) / pairs)
    return (positions.unsqueeze(-1) * frequencies).remainder(2 * math.pi)


def attend(q: Tensor, k: Tensor, v: Tensor, reach: Tensor | None) -> Tensor:
    """Attend with the (b, l, H, P) queries of the last l tokens over (b, s, G, P) keys and values.

    Each query sees its own token and `reach`, (b, l), tokens before it. With None it sees all before it.
    """
    length, past = q.shape[1], k.shape[1] - q.shape[1]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if length == 1:
        # The heads of a group go in as its queries, so decoding reads each key once.
        mask = None if reach is None else _mask(past, past + 1, reach, q.device)
        grouped = q.squeeze(2).unflatten(1, (k.shape[1], -1))
        return scaled_dot_product_attention(grouped, k, v, mask).flatten(1, 2).unsqueeze(1)
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        # With torch's enable_gqa, a mask or fp32 would send CUDA to the kernel that stores every logit.
        k, v = (tensor.unsqueeze(2).expand(-1, -1, sharing, -1, -1).flatten(1, 2) for tensor in (k, v))
    if reach is None and past == 0:
        return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
    parts = []
    for start in range(0, length, MASKED_QUERIES):
        span, end = slice(start, start + MASKED_QUERIES), past + min(start + MASKED_QUERIES, length)
        mask = _mask(past + start, end, None if reach is None else reach[:, span], q.device)
        y = scaled_dot_product_attention(q[:, :, span], k[:, :, :end], v[:, :, :end], mask)
        parts.append(y.transpose(1, 2))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _mask(start: int, end: int, reach: Tensor | None, device: torch.device) -> Tensor:
    """Mark the keys that each query from `start` to `end` sees: (b or 1, 1, queries, keys)."""
    keys = torch.arange(end, device=device)
    queries = keys[start:].view(1, 1, -1, 1)
    causal = keys <= queries
    return causal if reach is None else causal & (keys >= queries - reach[:, None, :, None])


def _positions(hidden: Tensor, state: AttentionState | None, resets: Tensor | None) -> Tensor:
    """Number each token within its document: (b, l), or (1, l) if all rows agree."""
    places = torch.arange(hidden.shape[1], device=hidden.device).unsqueeze(0)
    if state is not None:
        places = places + state.document_lengths.unsqueeze(1)
    return places if resets is None else places - (places * resets.bool()).cummax(1).values
