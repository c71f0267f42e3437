"""Documents of text and media, and how they lie in a row of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trapezia.data.aperture.readouts import log_width, read
from trapezia.data.aperture.support import Support, concatenate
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
            place = np.arange(start, start + len(part))
            clips.append(media_rows(np.zeros_like(place), place, *interleaved(part), readout))
        start += len(part)
    inputs, targets = np.where(ids == NO_LOSS, PLACEHOLDER, ids), np.append(ids[1:], NO_LOSS)
    return Batch(inputs[None], targets[None], media=MediaRows.concatenate(clips) if clips else None)


def interleaved(clip: Clip) -> tuple[Support, np.ndarray, list[np.ndarray]]:
    """A clip as the model meets it, by time: the supports, which are sound, and each stream's features."""
    support = concatenate([tokens.support for tokens in (clip.picture, clip.sound) if tokens])
    order, pictures = order_of(support), len(clip.picture or ())
    is_sound = order.numpy() >= pictures
    ranks = order.numpy()[~is_sound], order.numpy()[is_sound] - pictures
    features = [
        tokens.features.numpy()[rank] if tokens else np.empty((0, 0), np.float32)
        for tokens, rank in zip((clip.picture, clip.sound), ranks, strict=True)
    ]
    return support[order], is_sound, features


def media_rows(
    row: np.ndarray,
    place: np.ndarray,
    support: Support,
    is_sound: np.ndarray,
    features: Sequence[np.ndarray],
    readout: str,
) -> MediaRows:
    """`features` are those of the picture's tokens and of the sound's."""
    padded = np.zeros((len(place), max(stream.shape[1] for stream in features if len(stream))), np.float32)
    for rows, stream in zip((~is_sound, is_sound), features, strict=True):
        if len(stream):
            padded[rows, : stream.shape[1]] = stream
    return MediaRows(
        row=row,
        place=place,
        is_sound=is_sound,
        features=padded,
        multipliers=torch.view_as_real(read(support, readout)).float().numpy(),
        mass=support.mass.float().numpy(),
        log_width=log_width(support).float().numpy(),
    )
