"""Documents of text and media, and how they lie in a row of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trapezia.data.aperture.readouts import log_width, read
from trapezia.data.aperture.support import concatenate
from trapezia.data.aperture.tokens import Tokens, order_of
from trapezia.data.batch import NO_LOSS, Batch, MediaRows

PLACEHOLDER = 0  # the id at a media token's place, whose embedding the model replaces


@dataclass(frozen=True)
class Clip:
    """One image, recording or video. Its picture and sound share a clock, which starts at 0."""

    picture: Tokens | None = None
    sound: Tokens | None = None

    def __len__(self) -> int:
        return len(self.picture or ()) + len(self.sound or ())


Document = Sequence[np.ndarray | Clip]  # an array holds token ids


def lay_out(document: Document, readout: str) -> Batch:
    """One row of all the document's tokens. A position's target is the next token, if that is text."""
    ids = np.concatenate(
        [np.full(len(part), NO_LOSS) if isinstance(part, Clip) else part for part in document], dtype=np.int64
    )
    clips, start = [], 0
    for part in document:
        if isinstance(part, Clip) and len(part):
            clips.append(_rows_of(part, start, readout))
        start += len(part)
    inputs, targets = np.where(ids == NO_LOSS, PLACEHOLDER, ids), np.append(ids[1:], NO_LOSS)
    return Batch(inputs[None], targets[None], media=MediaRows.joined(clips) if clips else None)


def _rows_of(clip: Clip, start: int, readout: str) -> MediaRows:
    """Picture and sound are interleaved by time."""
    streams = [tokens for tokens in (clip.picture, clip.sound) if tokens]
    support = concatenate([tokens.support for tokens in streams])
    place = start + order_of(support).argsort().numpy()
    pictures = len(clip.picture or ())
    features = np.zeros((len(clip), max(tokens.features.shape[1] for tokens in streams)), np.float32)
    for rows, tokens in ((features[:pictures], clip.picture), (features[pictures:], clip.sound)):
        if tokens:
            rows[:, : tokens.features.shape[1]] = tokens.features.numpy()
    return MediaRows(
        row=np.zeros_like(place),
        place=place,
        is_sound=np.arange(len(clip)) >= pictures,
        features=features,
        multipliers=torch.view_as_real(read(support, readout)).float().numpy(),
        mass=support.mass.float().numpy(),
        log_width=log_width(support).float().numpy(),
    )
