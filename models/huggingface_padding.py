"""Padded and packed batches, as transformers describes them, turned into resets.

A recurrent layer cannot mask a token, so padding is moved out of its way.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.errors import UserError
from trapezia.models.state import ModelState, select_rows, stack_states

# From the residual stream, a mixer's state and resets to the new stream and state.
Layer = Callable[[Tensor, Any, Tensor | None], tuple[Tensor, Any]]


@dataclass(frozen=True)
class Layout:
    """Where a batch's padding lies, and where its documents start."""

    real: Tensor | None  # (b, l), false at padding; None if there is none to avoid
    starts: Tensor | None  # (b, l), true at the tokens that must see nothing before them
    seen: tuple[int, ...]  # for each row, the real tokens that came before

    def seen_after(self, length: int) -> tuple[int, ...]:
        counts = [length] * len(self.seen) if self.real is None else self.real.sum(1).tolist()
        return tuple(before + count for before, count in zip(self.seen, counts, strict=True))

    def run(self, layer: Layer, hidden: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Pass (b, l, d_model) through a layer, whose state and outputs are then as without the padding.

        Padding takes the output of the last real token before it, so it predicts what that token does.
        """
        if self.real is None:
            return layer(hidden, state, self.starts)
        if any(self.seen):
            return self._run_rows(layer, hidden, state)
        # With nothing to continue, the padding can go first, where a reset forgets it.
        order = self.real.byte().argsort(dim=1, stable=True)
        starts = None if self.starts is None else self.starts.gather(1, order)
        output, state = layer(hidden.take_along_dim(order.unsqueeze(-1), dim=1), state, starts)
        places = (~self.real).sum(1, keepdim=True) + self.real.cumsum(1) - 1
        return output.take_along_dim(places.clamp(min=0).unsqueeze(-1), dim=1), state

    def _run_rows(self, layer: Layer, hidden: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Continue each row alone, on its real tokens."""
        assert self.real is not None
        outputs, states = [], []
        for row, real in enumerate(self.real):
            output, [own] = hidden[[row]], select_rows(ModelState((state,), self.seen), [row]).layers
            if real.any():
                starts = None if self.starts is None else self.starts[[row]][:, real]
                output, own = layer(output[:, real], own, starts)
                output = output[:, (real.cumsum(0) - 1).clamp(min=0)]
            outputs.append(output)
            states.append(ModelState((own,), (self.seen[row],)))
        return torch.cat(outputs), stack_states(states).layers[0]


def read_layout(
    inputs: Tensor,
    seen: tuple[int, ...] | None,
    past: int,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    keep_trailing_padding: bool = False,
) -> Layout:
    """Find the layout of (b, l) ids or (b, l, d_model) embeddings that follow `past` cached columns.

    `seen` counts the real tokens in each row of that cache, and is None without one.
    `keep_trailing_padding` is for a caller that wants neither the final state nor the padding's outputs.
    """
    (batch, length), device = inputs.shape[:2], inputs.device
    if seen is not None and len(seen) != batch:
        raise UserError(f"The cache has {len(seen)} rows, and the input has {batch}.")
    seen = seen or (0,) * batch
    if (not past or all(seen)) and all(
        marks is None for marks in (attention_mask, position_ids, seq_idx, cu_seq_lens_q)
    ):
        return Layout(None, None, seen)

    real = torch.ones(batch, length, dtype=torch.bool, device=device)
    if attention_mask is not None:
        real = _real_tokens(attention_mask.to(device), seen, past, length)
    is_padded = not real.all()
    if keep_trailing_padding and not (real[:, 1:] & ~real[:, :-1]).any():
        is_padded = False
    columns = torch.arange(length, device=device).expand(batch, -1)
    # For each token, the column of the last real token before it, or −1.
    previous = pad(columns.where(real, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    first, later = real & (previous < 0), real & (previous >= 0)

    def change(name: str, values: Tensor) -> Tensor:
        if values.shape not in ((batch, length), (1, length)):
            raise UserError(f"{name} is {tuple(values.shape)}, and the input is {(batch, length)}.")
        values = values.to(device).expand(batch, -1)
        return values - values.gather(1, previous.clamp(min=0))

    starts = torch.zeros_like(real)
    if is_padded or past:  # a row's first token may follow padding
        starts |= first & (torch.tensor(seen, device=device) == 0).unsqueeze(1)
    if position_ids is not None:
        steps = change("position_ids", position_ids)
        if (later & (steps > columns - previous)).any():
            raise UserError("position_ids skips ahead, which a recurrent model cannot. Count on, or restart.")
        starts |= later & (steps <= 0)
        if past:
            starts |= first & (position_ids.to(device) == 0)
    if seq_idx is not None:
        starts |= later & (change("seq_idx", seq_idx) != 0)
    if cu_seq_lens_q is not None:
        if is_padded or cu_seq_lens_q[-1] != batch * length:
            raise UserError(
                f"cu_seq_lens_q must end at the input's {batch * length} tokens, with no padding."
            )
        flat = torch.arange(batch * length, device=device).view(batch, length)
        starts |= later & torch.isin(flat, cu_seq_lens_q.to(device))
    return Layout(real if is_padded else None, starts if starts.any() else None, seen)


def _real_tokens(attention_mask: Tensor, seen: tuple[int, ...], past: int, length: int) -> Tensor:
    """Mark the real tokens, (b, l), from a mask of the new tokens or of the cached and the new ones."""
    shapes = sorted({(len(seen), length), (len(seen), past + length)})
    if attention_mask.shape not in shapes:
        hint = f" The cache holds {past} tokens; pass the one that the last call returned." if past else ""
        wanted = " or ".join(map(str, shapes))
        raise UserError(f"attention_mask is {tuple(attention_mask.shape)}, and should be {wanted}.{hint}")
    real = attention_mask == 1
    if not (real | (attention_mask == 0)).all():
        raise UserError("attention_mask must hold only 0 and 1. Mark packed documents by position_ids.")
    if real.shape[1] > length and tuple(real[:, :past].sum(1).tolist()) != seen:
        raise UserError("attention_mask masks other tokens than it did when they entered the cache.")
    return real[:, -length:]
