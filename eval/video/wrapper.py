"""Compress the visual tokens of a transformers video or image model, and give them Aperture's positions.

    with apply_aperture(model, keep=0.25, readout="exact"):
        output = model.generate(**inputs)

The model encodes the frames and numbers the prompt as it always does. Hooks then shorten the sequence on its
way into the text decoder, and put each merged token's readout in place of its cosines and sines. Outside the
decoder every tensor keeps the prompt's own length, so logits, labels and masks line up with the input ids.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from trapezia.data.aperture.policies import EVICTED, choose_groups, regroup
from trapezia.data.aperture.readouts import read
from trapezia.data.aperture.support import Support, boxes, points
from trapezia.data.aperture.tokens import Tokens
from trapezia.errors import UserError
from trapezia.eval.video.families import Family, VisualSpan, find_family
from trapezia.eval.video.options import Compression

VISUAL_INPUTS = ("pixel_values", "pixel_values_videos", "mm_encoder_outputs")

_wrapped: WeakSet[nn.Module] = WeakSet()


@contextmanager
def apply_aperture(
    model: Any, keep: float, *, policy: str = "similarity", readout: str = "exact"
) -> Iterator["Aperture"]:
    """Within the block, the model's `forward` and `generate` compress each clip or image of a prompt.

    Args:
        model: A transformers model of one of `families.FAMILIES`. It is as it was once the block ends.
        keep: The share of each clip's visual tokens that the decoder reads.
        policy: "similarity", "grid" or "eviction".
        readout: Any readout but "width_feature", which needs trained weights.

    Yields:
        The `Aperture`, which counts the tokens of the last prompt.
    """
    compression = Compression(keep, policy, readout)
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    family = find_family(model_type, type(model).__name__)(model.config)
    if family.config is not model.config:  # The talker would read the thinker's shortened hidden states.
        raise UserError(f"Of a {type(model).__name__}, only the thinker is supported. Pass model.thinker.")
    backbone = next(each for each in model.modules() if family.decoder in dict(each.named_children()))
    decoder = getattr(backbone, family.decoder)
    if decoder in _wrapped:
        raise UserError("Aperture is already applied to this model. End that block first.")
    aperture = Aperture(family, decoder, compression)
    with ExitStack() as stack:
        _wrapped.add(decoder)
        stack.callback(_wrapped.discard, decoder)
        stack.enter_context(backbone.register_forward_pre_hook(aperture.inspect_call, with_kwargs=True))
        stack.enter_context(decoder.register_forward_pre_hook(aperture.enter_decoder, with_kwargs=True))
        stack.enter_context(decoder.rotary_emb.register_forward_hook(aperture.replace_rotation))
        stack.enter_context(decoder.register_forward_hook(aperture.leave_decoder))
        yield aperture


@dataclass(frozen=True)
class CachedPrompt:
    """How a prompt was shortened. It is stored on the cache, so that a copy of the cache has it too."""

    length: int  # of the prompt as it was given
    mask: Tensor  # (b, s), which of the cache's first s slots hold a token
    next_position: Tensor  # (b, 1), the model's own id for the token after the prompt
    shift: Tensor  # (b, 1), what the `index` readout adds to every later id


class Aperture:
    """The hooks of `apply_aperture`, in the order in which one pass calls them.

    `visual_tokens` and `kept_tokens` count, for each row of the last prompt, before and after compression.
    `choose_groups` is the policies' function, which a caller may replace by one that remembers.
    """

    def __init__(self, family: Family, decoder: Any, compression: Compression) -> None:
        self._rotary = decoder.rotary_emb
        self.visual_tokens: list[int] = []
        self.kept_tokens: list[int] = []
        self.choose_groups: Callable[[Tokens, str, int], Tensor] = choose_groups
        self._family, self._compression = family, compression
        self._clear()

    def _clear(self) -> None:
        """Forget what one hook of a pass leaves for the next."""
        self._ids: Tensor | None = None  # of a prompt to compress
        self._prompt: CachedPrompt | None = None
        self._rotation: tuple[Tensor, Tensor] | None = None
        self._slots: Tensor | None = None  # (b, l), the slot that answers for each column of the prompt

    def inspect_call(self, _backbone: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        """Tell a prompt with media from the continuation of one. Anything else passes untouched."""
        self._clear()
        if len(args) > 1:
            raise UserError("Under Aperture, give the model its inputs by keyword.")
        ids = args[0] if args else kwargs.get("input_ids")
        cache, mask = kwargs.get("cache"), kwargs.get("attention_mask")
        has_media = any(kwargs.get(name) is not None and len(kwargs[name]) for name in VISUAL_INPUTS)
        if cache is not None and cache.is_compileable:
            raise UserError("Aperture does not work with a static cache. Use the default, dynamic one.")
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise UserError("Under Aperture the attention mask must be (batch, length).")
        if cache is None or cache.get_seq_length() == 0:
            if ids is None:
                raise UserError(
                    "Aperture finds visual tokens by their ids. Give input_ids, not inputs_embeds."
                )
            self._ids = ids if has_media else None
            if cache is not None:
                cache.aperture_prompt = None  # It may have been emptied for another prompt.
        elif has_media:
            raise UserError(
                "Aperture compresses a prompt's media in its first pass, and this cache is not empty.",
                "Give the whole prompt at once, with no cache and no prefill_chunk_size.",
            )
        elif prompt := getattr(cache, "aperture_prompt", None):
            self._prompt, tokens = prompt, kwargs["inputs_embeds"] if ids is None else ids
            kwargs = kwargs | _continue_prompt(prompt, tokens, kwargs)
        return args, kwargs

    def enter_decoder(self, _decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        """Shorten a prompt, or rotate the tokens that continue one."""
        if self._ids is None and self._prompt is None:
            return args, kwargs
        embeddings, given = kwargs["inputs_embeds"], kwargs.get("position_ids")
        positions = self._expand_positions(given, embeddings)
        # transformers would take each gap in the ids for the start of another sequence, packed into the row.
        # So the decoder numbers its slots itself, and `replace_rotation` puts the true rotation in.
        kwargs = kwargs | {"position_ids": None}
        if self._prompt is not None:
            self._rotation = self._rotate(embeddings, positions + self._prompt.shift.to(positions.device))
            return args, kwargs
        mask = kwargs.get("attention_mask")
        mask = torch.ones_like(positions[0]).bool() if mask is None else mask.to(positions.device).bool()
        _refuse_packing(given, mask)
        return args, kwargs | self._shorten(embeddings, positions, mask)

    def replace_rotation(
        self, _rotary: nn.Module, _args: tuple, _output: Any
    ) -> tuple[Tensor, Tensor] | None:
        return self._rotation

    def leave_decoder(self, _decoder: nn.Module, _args: tuple, output: Any) -> Any:
        """Give each column of the prompt the hidden state of the last slot at or before it."""
        if self._slots is not None:
            hidden = output.last_hidden_state
            output.last_hidden_state = _take_columns(hidden, self._slots.to(hidden.device))
            if output.cache is not None:
                output.cache.aperture_prompt = self._prompt
        self._clear()
        return output

    def _shorten(self, embeddings: Tensor, positions: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Compress (b, l, d) embeddings at (axes, b, l) positions, and return the decoder's new inputs."""
        assert self._ids is not None
        ids, stays, embeddings = self._ids.to(mask.device), mask.clone(), embeddings.clone()
        cos, sin = self._rotate(embeddings, positions)
        self.visual_tokens = [0] * len(ids)
        for row in range(len(ids)):
            for span in self._family.find_spans(ids[row], positions[:, row]):
                self.visual_tokens[row] += len(span.columns)
                self._compress(span, positions[:, row], stays[row], embeddings[row], cos[row], sin[row])
        lengths = stays.sum(1, keepdim=True)
        dropped = mask.sum(1, keepdim=True) - lengths
        self.kept_tokens = (torch.tensor(self.visual_tokens) - dropped[:, 0].cpu()).tolist()

        # Rows may shrink unequally, so all are padded on the left, as generation needs.
        width = int(lengths.max())
        columns = stays.byte().argsort(stable=True)[:, -width:]
        short_mask, embeddings = stays.gather(1, columns), _take_columns(embeddings, columns)
        next_position = (positions.amax(0) * mask).amax(1, keepdim=True) + 1
        if self._compression.readout == "index":
            in_order = (short_mask.cumsum(1) - 1).clamp(min=0)
            kept_positions = positions.take_along_dim(columns[None], 2)
            self._rotation = self._rotate(embeddings, in_order.where(dropped > 0, kept_positions))
            shift = (lengths - next_position) * (dropped > 0)
        else:
            self._rotation = _take_columns(cos, columns), _take_columns(sin, columns)
            shift = torch.zeros_like(lengths)
        self._slots = (stays.cumsum(1) - 1 + width - lengths).clamp(min=0)
        self._prompt = CachedPrompt(mask.shape[1], short_mask, next_position, shift)
        return {"inputs_embeds": embeddings, "attention_mask": short_mask.long()}

    def _compress(
        self, span: VisualSpan, positions: Tensor, stays: Tensor, embeddings: Tensor, cos: Tensor, sin: Tensor
    ) -> None:
        """Compress one clip of a row, in place in the last four tensors, which all begin with (l,)."""
        columns, compression, rotary = span.columns, self._compression, self._rotary
        if (budget := max(round(compression.keep * len(columns)), 1)) >= len(columns):
            return
        # The policy sees frames, rows and columns, even where the model's ids run along one axis.
        features = embeddings[columns]
        groups = self.choose_groups(Tokens(features, _make_cells(span)), compression.policy, budget)
        support = points(self._family.make_bank(rotary), positions[:, columns].T)
        tokens = regroup(Tokens(features, support), groups)
        # A token stands where its last member stood, so the causal mask shows no content early.
        members = groups != EVICTED
        homes = columns.new_zeros(len(tokens)).scatter_reduce_(0, groups[members], columns[members], "amax")
        stays[columns], stays[homes], embeddings[homes] = False, True, tokens.features
        # Every readout of a single point is plain RoPE, so such a token keeps the model's own rounding.
        merged = tokens.support.mass > 1
        if merged.any():
            multipliers = read(tokens.support[merged], compression.readout).repeat(1, 2)  # for both halves
            multipliers = multipliers * rotary.attention_scaling
            cos[homes[merged]], sin[homes[merged]] = multipliers.real.to(cos), multipliers.imag.to(sin)

    def _expand_positions(self, given: Tensor | None, embeddings: Tensor) -> Tensor:
        """Bring any form of position ids to (axes, b, l). M-RoPE's may begin with a row for the mask."""
        axes, (batch, length, _) = self._family.axes, embeddings.shape
        if given is None:
            given = torch.arange(length)
        return (given[-axes:] if given.ndim == 3 else given).to(embeddings.device).expand(axes, batch, length)

    def _rotate(self, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the model's own (b, l, head size) cosines and sines. `forward` passes the hook by."""
        return self._rotary.forward(embeddings, positions if len(positions) > 1 else positions[0])


def _continue_prompt(prompt: CachedPrompt, tokens: Tensor, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """Return the mask and position ids of (b, n, ...) tokens, which a shorter cache would mislead about."""
    (batch, count), device = tokens.shape[:2], tokens.device
    since = kwargs["cache"].get_seq_length() - prompt.mask.shape[1] + count  # tokens after the prompt
    mask, given = kwargs.get("attention_mask"), kwargs.get("position_ids")
    later = torch.ones(batch, max(since, 0), device=device) if mask is None else mask[:, prompt.length :]
    later = later.long()
    positions = (prompt.next_position.to(device) + later.cumsum(1) - 1)[:, -count:]
    # `generate` takes the cache's length for the number of ids already read, and would read some again.
    asked = positions if given is None else given[-1] if given.ndim == 3 else given
    if not later.shape[1] == since >= count or ((asked < positions) & later[:, -count:].bool()).any():
        raise UserError(
            "These tokens do not follow those in the cache, which Aperture has made shorter than its prompt.",
            "Give only the new tokens, with an attention mask over the whole uncompressed sequence.",
        )
    return {
        "attention_mask": torch.cat([prompt.mask.to(later).expand(batch, -1), later], 1),
        "position_ids": positions if given is None else given,
    }


def _refuse_packing(positions: Tensor | None, mask: Tensor) -> None:
    """Refuse position ids that start again within a row. Three rows of M-RoPE ids cannot say so."""
    if positions is None or (positions.ndim == 3 and len(positions) != 4):
        return
    steps = (positions[0] if positions.ndim == 3 else positions).to(mask.device).diff()
    if ((steps < 0) & mask[:, 1:] & mask[:, :-1]).any():
        raise UserError("Aperture does not take several sequences packed into one row. Pad them as a batch.")


def _make_cells(span: VisualSpan) -> Support:
    """Make each token's support for a policy: a unit box at its frame, row and column."""
    number = torch.arange(len(span.columns), device=span.columns.device)
    corner = torch.stack(torch.unravel_index(number, (len(number), span.height, span.width)), 1)
    return boxes(torch.zeros(1, 3), corner, corner + 1)


def _take_columns(values: Tensor, columns: Tensor) -> Tensor:
    """Gather (b, n) columns of (b, l, d) values."""
    return values[torch.arange(len(values), device=columns.device)[:, None], columns]
