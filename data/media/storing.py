"""Between documents, which hold tensors, and their records."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trapezia.data.aperture.support import FIELDS, Support
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.batch import MediaRows
from trapezia.data.media.clips import Clip, Document, interleaved, media_rows
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.media.records import CLIP_START, PICTURE, SOUND, Layout, Records
from trapezia.errors import UserError


@dataclass(frozen=True)
class Codec:
    recipe: MediaRecipe
    layout: Layout
    vocab_size: int

    @cached_property
    def bank(self) -> torch.Tensor:
        return torch.tensor(self.recipe.bank(), dtype=torch.float64)

    def record(self, document: Document, where: str, fields: Mapping[str, Any]) -> Records:
        """Refuses what could not be trained on."""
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
            self._check(part, where)
            support, is_sound, features = interleaved(part)
            ids.append(np.where(is_sound, SOUND, PICTURE))
            ids[-1][0] += CLIP_START
            states.append(np.empty(len(part), layout.state))
            for name in FIELDS:
                states[-1][name] = getattr(support, name).numpy()
            for stream, added in zip(streams, features, strict=True):
                stream += [added] if len(added) else []
        pictures, sounds = (np.concatenate(stream, dtype="<f4") for stream in streams)
        note = json.dumps({"where": where, "fields": fields}, separators=(",", ":"), default=str).encode()
        record = Records(_joined(states), pictures, sounds, np.concatenate(ids, dtype="<i4"), note)
        if len(record.ids) < 2 or record.ids[-1] < 0:
            raise UserError(f"{where}: a document needs two tokens or more, and must end with text or EOS.")
        if fault := record.fault(self.vocab_size):
            raise UserError(f"{where}: {fault}.")
        return record

    def document(self, record: Records) -> Document:
        """Neighbouring parts of text come back as one."""
        ids, is_sound = record.ids, record.is_sound
        support, is_media = self._support(record), ids < 0
        begins = (ids[1:] < SOUND) | (is_media[1:] != is_media[:-1])
        parts: list[np.ndarray | Clip] = []
        start = 0
        for run in np.split(ids, np.flatnonzero(begins) + 1):
            if run[0] >= 0:
                parts.append(run.astype(np.int64))
                continue
            streams = []
            for of_stream, features in ((~is_sound, record.pictures), (is_sound, record.sounds)):
                own, first = (
                    start + np.flatnonzero(of_stream[start : start + len(run)]),
                    of_stream[:start].sum(),
                )
                tokens = Tokens(
                    torch.from_numpy(features[first : first + len(own)]), support[torch.tensor(own)]
                )
                streams.append(tokens or None)
            parts.append(Clip(*streams))
            start += len(run)
        return tuple(parts)

    def rows(self, records: Records, row: np.ndarray, place: np.ndarray, readout: str) -> MediaRows:
        """Every media token of the records, with one call of the readout."""
        features = records.pictures, records.sounds
        return media_rows(row, place, self._support(records), records.is_sound, features, readout)

    def _support(self, records: Records) -> Support:
        return Support(self.bank, *(torch.from_numpy(records.states[name].copy()) for name in FIELDS))

    def _check(self, clip: Clip, where: str) -> None:
        widths = self.layout.picture_features, self.layout.sound_features
        for name, tokens, width in zip(("picture", "sound"), (clip.picture, clip.sound), widths, strict=True):
            if tokens and not torch.equal(tokens.support.bank, self.bank):
                raise UserError(f"{where}: its {name} has another frequency bank than the set's recipe.")
            if tokens and tokens.features.shape[1] != width:
                raise UserError(
                    f"{where}: its {name} has {tokens.features.shape[1]} features, and the set has {width}."
                )


def _joined(states: list[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, which is slow to compare structured types."""
    return np.frombuffer(b"".join(part.tobytes() for part in states), states[0].dtype)
