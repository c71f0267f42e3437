"""What a training step consumes, and which samples a step and a rank take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from trapezia.errors import UserError

NO_LOSS = -100


class MediaRows(NamedTuple):
    """A batch's n media tokens, in any order. The fields are those of `models.media.Media`."""

    row: np.ndarray  # (n,) int64
    place: np.ndarray  # (n,) int64
    is_sound: np.ndarray  # (n,) bool
    features: np.ndarray  # (n, F), padded with zeros where picture and sound differ in width
    multipliers: np.ndarray  # (n, M, 2) float32, real and imaginary parts
    mass: np.ndarray  # (n,) float32
    log_width: np.ndarray  # (n, 3) float32

    @classmethod
    def concatenate(cls, parts: Sequence["MediaRows"]) -> "MediaRows":
        if len(parts) == 1:
            return parts[0]
        width = max(part.features.shape[1] for part in parts)
        padded = (
            part._replace(features=np.pad(part.features, [(0, 0), (0, width - part.features.shape[1])]))
            for part in parts
        )
        return cls(*map(np.concatenate, zip(*padded, strict=True)))

    def in_rows(self, rows: np.ndarray) -> "MediaRows | None":
        """Those of some rows, which are then numbered in the order given."""
        row, kept = np.nonzero(rows[:, None] == self.row)
        return MediaRows(row, *(part[kept] for part in self[1:])) if len(kept) else None


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # (rows, context) int64
    targets: np.ndarray  # (rows, context) int64, NO_LOSS where nothing is scored
    resets: np.ndarray | None = None  # (rows, context) bool, true at a document's first token
    sizes: np.ndarray | None = None  # (rows,), each row's tokens before its padding, where rows differ
    media: MediaRows | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        resets, sizes = (None if part is None else part[rows] for part in (self.resets, self.sizes))
        media = self.media and self.media.in_rows(np.arange(len(self))[rows])
        return Batch(self.inputs[rows], self.targets[rows], resets, sizes, media)

    def without_padding(self) -> "Batch":
        """Rows of different sizes, laid end to end in one row with a reset where each begins."""
        if self.sizes is None or (self.sizes == self.inputs.shape[1]).all():
            return self
        places = np.broadcast_to(np.arange(self.inputs.shape[1]), self.inputs.shape)
        resets = places == 0 if self.resets is None else self.resets | (places == 0)
        real = places < self.sizes[:, None]
        starts, media = self.sizes.cumsum() - self.sizes, self.media
        media = media and media._replace(row=0 * media.row, place=starts[media.row] + media.place)
        return Batch(self.inputs[real][None], self.targets[real][None], resets[real][None], media=media)


class BatchSource(Protocol):
    """Gives the same rows for the same global sample indices, whoever asks and in whatever order."""

    def batch(self, indices: Sequence[int]) -> Batch: ...

    def target_count(self, indices: Sequence[int]) -> int:
        """How many targets `batch(indices)` scores, so that ranks need not communicate to learn it."""


def step_indices(step: int, batch_size: int) -> range:
    """The samples of a step, counting steps from 0."""
    return range(step * batch_size, (step + 1) * batch_size)


def rank_indices(step: int, batch_size: int, rank: int, world_size: int) -> range:
    """One rank's share of a step."""
    share, left_over = divmod(batch_size, world_size)
    if left_over:
        raise UserError(f"{world_size} ranks cannot share a batch of {batch_size}. Change one of the two.")
    return step_indices(step, batch_size)[rank * share : (rank + 1) * share]
