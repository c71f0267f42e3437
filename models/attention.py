"""Causal softmax attention with Aperture-RoPE.

As in the scan, pair i of a head is the coordinates (i, i + P/2). The first pairs turn with the token's
place in its document, and the last `media_pairs` are multiplied by its placement. A logit is linear in
the query and in the key, so it is the mean of RoPE's over independent draws from the two supports.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trapezia.kernels.contract import Scan
from trapezia.kernels.linear import Linear
from trapezia.kernels.packed import HALF_DTYPES, document_bounds, passes_trial, trial_resets
from trapezia.kernels.pieces import rotate
from trapezia.models.config import ModelConfig
from trapezia.models.media import Placement, multiplied
from trapezia.models.mixer_base import FP32_BYTES, Mixer, TrainingSetup

# Where a mask is needed, so many queries share one. It spans only the keys that they can see.
MASKED_QUERIES = 512
FLASH_LARGEST_HEAD = 256


class AttentionState(NamedTuple):
    """The keys and values of the last s tokens, which without a window are all so far."""

    keys: Tensor  # (b, s, G, P), rotated
    values: Tensor  # (b, s, G, P)
    visible: Tensor | None  # (b,), the tokens of the row's document so far; None if those are the s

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

    window: int | None = None  # the most tokens that a query sees, with its own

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
        window = self.window if self.window and self.window < k.shape[1] else None
        reach = None if one_document and window is None else positions
        if reach is not None and state is None and q.is_cuda and q.dtype in HALF_DTYPES:
            y = torch.compiler.disable(_attend_on_cuda)(q, k, v, reach, window)
        else:
            y = attend(q, k, v, reach, window)
        if self.window and k.shape[1] >= self.window:
            # Copies, since a view would keep the keys that have left the window alive.
            k, v, one_document = k[:, 1 - self.window :].clone(), v[:, 1 - self.window :].clone(), False
        visible = None if one_document else (positions[:, -1] + 1).expand(len(hidden))
        return self.out_proj(y.flatten(-2)), AttentionState(k, v, visible)

    def count_flops(self, context: int) -> int:
        # The mean token sees half of the context, once for its logits and once for its values.
        return super().count_flops(context) + 2 * context * self.config.d_model

    def count_activation_bytes(self, setup: TrainingSetup) -> int:
        config, context, width = self.config, setup.context, setup.width
        kept = 4 * width * config.d_model  # q, k, v and the output
        window = min(self.window or context, context)
        # A row of the masks, the angles, and the output once more if it is made in parts. The variable-length
        # kernel needs no masks, but is not counted on, since it may fail its trial.
        if setup.resets or window < context:
            kept += width * min((context + min(context, MASKED_QUERIES)) // 2, window + MASKED_QUERIES)
            kept += 4 * FP32_BYTES * config.attention_pairs
            kept += width * config.d_model if context > MASKED_QUERIES else 0
        return kept

    def count_state(self, context: int) -> int:
        return context * sum(self.sizes[1:])


def rope_angles(positions: Tensor, pairs: int, base: float) -> Tensor:
    """Compute (..., pairs) angles, wrapped in float64: in fp32 one at position 65,536 is off by 4e-3."""
    frequencies = base ** -(torch.arange(pairs, dtype=torch.float64, device=positions.device) / pairs)
    return (positions.unsqueeze(-1) * frequencies).remainder(2 * math.pi)


def attend(q: Tensor, k: Tensor, v: Tensor, reach: Tensor | None, window: int | None = None) -> Tensor:
    """Attend with the (b, l, H, P) queries of the last l tokens over (b, s, G, P) keys and values.

    Each query sees its own token and `reach`, (b, l), tokens before it. With None it sees all before it.
    A `window`, which needs a `reach`, is the most tokens that it sees.
    """
    if window is not None and reach is not None:
        reach = reach.clamp(max=window - 1)
    length, past = q.shape[1], k.shape[1] - q.shape[1]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if length == 1:
        # The heads of a group go in as its queries, so decoding reads each key once.
        mask = None if reach is None else _mask(0, past, past + 1, reach, q.device)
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
        first = 0 if window is None else max(past + start - window + 1, 0)
        mask = _mask(first, past + start, end, None if reach is None else reach[:, span], q.device)
        y = scaled_dot_product_attention(q[:, :, span], k[:, :, first:end], v[:, :, first:end], mask)
        parts.append(y.transpose(1, 2))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def attend_packed(q: Tensor, k: Tensor, v: Tensor, reach: Tensor, window: int | None) -> Tensor:
    """Compute `attend` with no mask, on torch's variable-length kernel, which needs CUDA and half precision.

    There must be no earlier keys, and `reach` must be each token's place in its document.
    """
    bounds = document_bounds((reach == 0).expand(q.shape[:2]))
    return attend_documents(q, k, v, bounds, window)


def attend_documents(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, window: int | None) -> Tensor:
    """Attend within each of the documents that `bounds` marks in the joined rows."""
    from torch.nn.attention.varlen import varlen_attn

    length, bounds = q.shape[1], bounds.int()
    if (sharing := q.shape[2] // k.shape[2]) > 1:  # Not every torch that we support has enable_gqa here.
        k, v = (tensor.repeat_interleave(sharing, 2) for tensor in (k, v))
    joined = [tensor.flatten(0, 1).contiguous() for tensor in (q, k, v)]
    sides = (-1 if window is None else window - 1, 0)
    y = varlen_attn(joined[0], joined[1], joined[2], bounds, bounds, length, length, window_size=sides)
    assert isinstance(y, Tensor)
    return y.view(q.shape)


def _attend_on_cuda(q: Tensor, k: Tensor, v: Tensor, reach: Tensor, window: int | None) -> Tensor:
    trusted = trusts_packed(q.shape[2], k.shape[2], q.shape[3], q.dtype, q.device)
    return (attend_packed if trusted else attend)(q, k, v, reach, window)


@cache
def trusts_packed(heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the variable-length kernel takes heads of this size, and agrees with the masks."""
    if head_dim % 8 or head_dim > FLASH_LARGEST_HEAD:
        return False
    cases = partial(draw_trial_cases, heads, kv_heads, head_dim, dtype, device)
    return passes_trial("torch's variable-length attention", attend_packed, attend, cases, dtype, device)


def draw_trial_cases(
    heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor, Tensor, Tensor, int | None]]:
    """Draw arguments with resets. One window is so short that an error of one token in it would show."""
    resets, generator = trial_resets(device), torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(*resets.shape, count, head_dim, generator=generator).to(device, dtype)
        for count in (heads, kv_heads, kv_heads)
    )
    return [(q, k, v, _positions(q, None, resets), window) for window in (None, 5, 150)]


def _mask(first: int, start: int, end: int, reach: Tensor | None, device: torch.device) -> Tensor:
    """Mark the keys from `first` that each query from `start` to `end` sees: (b or 1, 1, queries, keys)."""
    keys = torch.arange(first, end, device=device)
    queries = keys[start - first :].view(1, 1, -1, 1)
    causal = keys <= queries
    return causal if reach is None else causal & (keys >= queries - reach[:, None, :, None])


def _positions(hidden: Tensor, state: AttentionState | None, resets: Tensor | None) -> Tensor:
    """Number each token within its document: (b, l), or (1, l) if all rows agree."""
    places = torch.arange(hidden.shape[1], device=hidden.device).unsqueeze(0)
    if state is not None:
        places = places + state.document_lengths.unsqueeze(1)
    return places if resets is None else places - (places * resets.bool()).cummax(1).values
