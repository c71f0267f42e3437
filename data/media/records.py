"""The stored form of a media document, called a record. Needs no torch.

A record is the five sections of `Records`, end to end. It has no header: its row of the index gives the size
of each section. So the records of a whole batch become arrays by joining their sections, with no work for
each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

INDEX = "index.bin"
INDEX_ROW = np.dtype([(name, "<u4") for name in ("tokens", "pictures", "sounds", "targets", "note_bytes")])
AXES, MEMBERS = 3, 4
# Negative ids stand for media tokens. The first token of each clip has CLIP_START added.
IMAGE_ID, AUDIO_ID, CLIP_START = -1, -2, -2


def shard_name(number: int) -> str:
    return f"documents-{number:05d}.bin"


class Records(NamedTuple):
    """The sections of any number of documents, each section with the documents end to end."""

    states: np.ndarray  # (media tokens,) of `Layout.state`, in the order of the ids
    pictures: np.ndarray  # (image tokens, F) float32
    sounds: np.ndarray  # (audio tokens, F) float32
    ids: np.ndarray  # (tokens,) int32
    notes: bytes  # one JSON object for each document

    @property
    def is_sound(self) -> np.ndarray:
        """A (media tokens,) mask of the audio tokens."""
        return self.ids[self.ids < 0] % 2 == AUDIO_ID % 2

    def to_bytes(self) -> bytes:
        return b"".join([*(section.tobytes() for section in self[:4]), self.notes])

    def index_row(self) -> tuple[int, ...]:
        """Return the `INDEX_ROW` of a single document."""
        targets = np.count_nonzero(self.ids[1:] >= 0)
        return len(self.ids), len(self.pictures), len(self.sounds), int(targets), len(self.notes)

    def find_problem(self, vocab_size: int) -> str | None:
        """Return the reason, if there is one, why a model must not be given these documents."""
        mass = self.states["mass"]
        if (invalid := ~((mass > 0) & np.isfinite(mass))).any():
            return f"a token's mass is {mass[invalid][0]}, and must be finite and above 0"
        if (invalid := (self.ids >= vocab_size) | (self.ids < AUDIO_ID + CLIP_START)).any():
            return f"it holds the id {self.ids[invalid][0]:,}, which the tokenizer lacks"
        if (len(self.is_sound), self.is_sound.sum()) != (len(self.states), len(self.sounds)):
            return "its ids and its media tokens do not match"
        if not all(np.isfinite(part).all() for part in (self.pictures, self.sounds, self.states["moments"])):
            return "a token's features or moments are not finite"
        return None


@dataclass(frozen=True)
class Layout:
    """The widths that all the records of a data set share."""

    pairs: int
    picture_features: int
    sound_features: int

    @property
    def state(self) -> np.dtype:
        """The type of a media token's position, which has the fields of `aperture.support.Support`."""
        position = [(name, "<f8", (AXES,)) for name in ("first", "lower", "upper")]
        retained = [("members", "<f8", (MEMBERS, AXES)), ("keys", "<f8", (MEMBERS,))]
        return np.dtype([("mass", "<f8"), ("moments", "<c16", (self.pairs,)), *position, *retained])

    def section_sizes(self, index: np.ndarray) -> list[np.ndarray]:
        """Return the (n,) bytes of each of the five sections, for n rows of the index."""
        pictures, sounds, tokens, notes = (
            index[name].astype(np.int64) for name in ("pictures", "sounds", "tokens", "note_bytes")
        )
        features = [4 * self.picture_features * pictures, 4 * self.sound_features * sounds]
        return [self.state.itemsize * (pictures + sounds), *features, 4 * tokens, notes]

    def record_sizes(self, index: np.ndarray) -> np.ndarray:
        """Return the (n,) bytes of whole records, for n rows of the index."""
        return reduce(np.add, self.section_sizes(index))

    def parse(self, records: Sequence[bytes], index: np.ndarray) -> Records:
        """Turn the bytes of n records into arrays, given their n rows of the index."""
        views, ends = [memoryview(record) for record in records], np.zeros(len(index), np.int64)
        sections = []
        for sizes in self.section_sizes(index):
            starts, ends = ends, ends + sizes
            spans = zip(views, starts.tolist(), ends.tolist(), strict=True)
            sections.append(bytearray().join([view[start:end] for view, start, end in spans]))
        states, pictures, sounds, ids, notes = sections
        return Records(
            np.frombuffer(states, self.state),
            np.frombuffer(pictures, "<f4").reshape(int(index["pictures"].sum()), self.picture_features),
            np.frombuffer(sounds, "<f4").reshape(int(index["sounds"].sum()), self.sound_features),
            np.frombuffer(ids, "<i4"),
            bytes(notes),
        )
