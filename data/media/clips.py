"""Documents of text and clips as tensors, and their conversion to stored records and to rows of a batch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trapezia.data.aperture.readouts import log_width, read
from trapezia.data.aperture.support import FIELDS, Support, concatenate
from trapezia.data.aperture.tokens import Tokens, argsort_by_centre
from trapezia.data.batch import NO_LOSS, Batch, MediaRows
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.records import AUDIO_ID, CLIP_START, IMAGE_ID, Layout, Records
from trapezia.errors import UserError

PLACEHOLDER = 0  # the id at a media token's position, whose embedding the model replaces


@dataclass(frozen=True)
class Clip:
    """The tokens of one image, recording or video. Its two streams share a clock, which starts at 0."""

    picture: Tokens | None = None  # of the image, or of the video's frames
    sound: Tokens | None = None  # of the audio

    def __len__(self) -> int:
        return len(self.picture or ()) + len(self.sound or ())


Document = Sequence[np.ndarray | Clip]  # An array holds token ids.


def lay_out(document: Document, readout: str) -> Batch:
    """Make a batch of one row from a document. A position's target is the next token, if that is text."""
    ids = np.concatenate(
        [np.full(len(part), NO_LOSS) if isinstance(part, Clip) else part for part in document], dtype=np.int64
    )
    clips, start = [], 0
    for part in document:
        if isinstance(part, Clip) and len(part):
            place = np.arange(start, start + len(part))
            clips.append(_make_media_rows(np.zeros_like(place), place, *_interleave(part), readout))
        start += len(part)
    inputs, targets = np.where(ids == NO_LOSS, PLACEHOLDER, ids), np.append(ids[1:], NO_LOSS)
    return Batch(inputs[None], targets[None], media=MediaRows.concatenate(clips) if clips else None)


@dataclass(frozen=True)
class Codec:
    """Converts between the documents of one data set and their stored `Records`."""

    recipe: MediaRecipe
    layout: Layout
    vocab_size: int

    @cached_property
    def bank(self) -> torch.Tensor:
        """The recipe's (M, 3) frequencies."""
        return torch.tensor(self.recipe.bank(), dtype=torch.float64)

    def encode(self, document: Document, where: str, fields: Mapping[str, Any]) -> Records:
        """Make the record of a document, or refuse one that could not be trained on.

        `where` names the document in messages. It is stored in the record's note, with the `fields`.
        """
        layout = self.layout
        ids, states = [np.empty(0, "<i4")], [np.empty(0, layout.state)]
        streams = [
            [np.empty((0, width), "<f4")] for width in (layout.picture_features, layout.sound_features)
        ]
        for part in filter(len, document):
            if not isinstance(part, Clip):
                if np.min(part) < 0:
                    raise UserError(f"{where}: it holds the id {np.min(part):,}, which the tokenizer lacks.")
                ids.append(part)
                continue
            self._check_clip(part, where)
            support, is_sound, features = _interleave(part)
            ids.append(np.where(is_sound, AUDIO_ID, IMAGE_ID))
            ids[-1][0] += CLIP_START
            states.append(np.empty(len(part), layout.state))
            for name in FIELDS:
                states[-1][name] = getattr(support, name).numpy()
            for stream, added in zip(streams, features, strict=True):
                stream += [added] if len(added) else []
        # `np.concatenate` is slow to compare structured types.
        all_states = np.frombuffer(b"".join(part.tobytes() for part in states), states[0].dtype)
        pictures, sounds = (np.concatenate(stream, dtype="<f4") for stream in streams)
        note = json.dumps({"where": where, "fields": fields}, separators=(",", ":"), default=str).encode()
        record = Records(all_states, pictures, sounds, np.concatenate(ids, dtype="<i4"), note)
        if len(record.ids) < 2 or record.ids[-1] < 0:
            raise UserError(f"{where}: a document needs two tokens or more, and must end with text or EOS.")
        if problem := record.find_problem(self.vocab_size):
            raise UserError(f"{where}: {problem}.")
        return record

    def decode(self, record: Records) -> Document:
        """Return the document that a record holds. Neighbouring parts of text come back as one."""
        ids, is_sound = record.ids, record.is_sound
        support, is_media = self._decode_support(record), ids < 0
        begins_part = (ids[1:] < AUDIO_ID) | (is_media[1:] != is_media[:-1])
        parts: list[np.ndarray | Clip] = []
        start = 0  # among the media tokens
        for run in np.split(ids, np.flatnonzero(begins_part) + 1):
            if run[0] >= 0:
                parts.append(run.astype(np.int64))
                continue
            streams = []
            for in_stream, features in ((~is_sound, record.pictures), (is_sound, record.sounds)):
                own = start + np.flatnonzero(in_stream[start : start + len(run)])
                first = in_stream[:start].sum()
                own_features = torch.from_numpy(features[first : first + len(own)])
                streams.append(Tokens(own_features, support[torch.tensor(own)]) or None)
            parts.append(Clip(*streams))
            start += len(run)
        return tuple(parts)

    def decode_media(self, records: Records, row: np.ndarray, place: np.ndarray, readout: str) -> MediaRows:
        """Return the n media tokens of many records for a batch, at the (n,) rows and positions given."""
        features = records.pictures, records.sounds
        support = self._decode_support(records)
        return _make_media_rows(row, place, support, records.is_sound, features, readout)

    def _decode_support(self, records: Records) -> Support:
        return Support(self.bank, *(torch.from_numpy(records.states[name].copy()) for name in FIELDS))

    def _check_clip(self, clip: Clip, where: str) -> None:
        widths = self.layout.picture_features, self.layout.sound_features
        for name, tokens, width in zip(("image", "audio"), (clip.picture, clip.sound), widths, strict=True):
            if tokens and not torch.equal(tokens.support.bank, self.bank):
                raise UserError(f"{where}: its {name} has another frequency bank than the set's recipe.")
            if tokens and tokens.features.shape[1] != width:
                raise UserError(
                    f"{where}: its {name} has {tokens.features.shape[1]} features, and the set has {width}."
                )


def _interleave(clip: Clip) -> tuple[Support, np.ndarray, list[np.ndarray]]:
    """Put the n image and audio tokens of a clip in order of time, as the model meets them.

    Returns the (n,) supports, an (n,) mask of the audio tokens, and the features of each of the two streams.
    """
    support = concatenate([tokens.support for tokens in (clip.picture, clip.sound) if tokens])
    order, pictures = argsort_by_centre(support), len(clip.picture or ())
    is_sound = order.numpy() >= pictures
    ranks = order.numpy()[~is_sound], order.numpy()[is_sound] - pictures
    features = [
        tokens.features.numpy()[rank] if tokens else np.empty((0, 0), np.float32)
        for tokens, rank in zip((clip.picture, clip.sound), ranks, strict=True)
    ]
    return support[order], is_sound, features


def _make_media_rows(
    row: np.ndarray,
    place: np.ndarray,
    support: Support,
    is_sound: np.ndarray,
    features: Sequence[np.ndarray],
    readout: str,
) -> MediaRows:
    """Apply the readout to n tokens. `features` are those of the image tokens and of the audio tokens."""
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
