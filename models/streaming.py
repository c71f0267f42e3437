"""Run sequences of any length a piece at a time, and score chosen positions.

Memory does not grow with the length, apart from full attention's keys and values.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from trapezia.models.intervention import Intervention
from trapezia.models.language_model import LanguageModel
from trapezia.models.layers import upcast
from trapezia.models.media import Media, check_media
from trapezia.models.state import ModelState

# Tokens of a row in one call. It does not depend on the batch, so neither do a row's results.
PIECE_TOKENS = 2048
LOGITS_AT_ONCE = 2**25


def stream(
    model: LanguageModel,
    input_ids: Tensor,
    state: ModelState | None = None,
    *,
    resets: Tensor | None = None,
    intervention: Intervention | None = None,
    media: Media | None = None,
) -> Iterator[tuple[int, Tensor, ModelState]]:
    """Read (b, l) ids, and yield each piece's start, its (b, piece, d_model) stream and the next state."""
    if media is not None:
        check_media(model.config, media, input_ids.shape)
    # No tokens still make one call, which the model refuses.
    for start in range(0, max(input_ids.shape[-1], 1), PIECE_TOKENS):
        span = slice(start, start + PIECE_TOKENS)
        piece = input_ids[..., span].to(model.device)
        cleared = None if resets is None else resets[..., span].to(model.device)
        inside = Media.from_rows(media and media.within(span), model.device)
        with torch.no_grad():
            hidden, state = model.features(
                piece, state, resets=cleared, intervention=intervention, media=inside
            )
        yield start, hidden, state


def prefill(
    model: LanguageModel,
    input_ids: Tensor,
    state: ModelState | None = None,
    *,
    intervention: Intervention | None = None,
    media: Media | None = None,
) -> tuple[Tensor, ModelState]:
    """Read (b, l) ids. Return the residual stream at the last position, (b, d_model), and the state."""
    for _, hidden, following in stream(model, input_ids, state, intervention=intervention, media=media):
        last = hidden[:, -1].clone(), following
    return last


@torch.no_grad()
def score(model: LanguageModel, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's negative log-likelihood, and whether it is the likeliest token.

    `hidden` is (..., d_model), and `targets` and both results are (...).
    """
    rows = max(LOGITS_AT_ONCE // model.config.padded_vocab_size, 1)
    all_targets = targets.to(hidden.device).flatten()
    losses, hits = [], []
    for part, wanted in zip(
        hidden.reshape(-1, hidden.shape[-1]).split(rows), all_targets.split(rows), strict=True
    ):
        logits = upcast(model.logits(part))
        losses.append(-logits.log_softmax(-1).gather(-1, wanted.unsqueeze(-1)))
        hits.append(logits.argmax(-1) == wanted)
    return torch.cat(losses).view(targets.shape), torch.cat(hits).view(targets.shape)
