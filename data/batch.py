"""The batch that a training step consumes, which samples each step and rank takes, and reading ahead."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from trapezia.errors import UserError

NO_LOSS = -100  # the target of a position that is not scored


class MediaRows(NamedTuple):
    """The n media tokens of a batch, in any order. The fields are those of the model's `Media`."""

    row: np.ndarray  # (n,) int64, the token's row in the batch
    place: np.ndarray  # (n,) int64, its position in that row
    is_sound: np.ndarray  # (n,) bool, true for audio and false for an image or video
    features: np.ndarray  # (n, F), padded with zeros where image and audio features differ in width
    multipliers: np.ndarray  # (n, M, 2) float32, real and imaginary parts
    mass: np.ndarray  # (n,) float32
    log_width: np.ndarray  # (n, 3) float32

    @classmethod
    def concatenate(cls, parts: Sequence["MediaRows"]) -> "MediaRows":
        """Put several lists of tokens end to end, padding their features to the widest."""
        if len(parts) == 1:
            return parts[0]
        width = max(part.features.shape[1] for part in parts)
        padded = (
            part._replace(features=np.pad(part.features, [(0, 0), (0, width - part.features.shape[1])]))
            for part in parts
        )
        return cls(*map(np.concatenate, zip(*padded, strict=True)))

    def select_rows(self, rows: np.ndarray) -> "MediaRows | None":
        """Keep the tokens in `rows`, and renumber those rows from 0. Returns None if they hold no media."""
        row, kept = np.nonzero(rows[:, None] == self.row)
        return MediaRows(row, *(part[kept] for part in self[1:])) if len(kept) else None


@dataclass(frozen=True)
class Batch:
    """Rows of token ids with their next-token targets. Indexing it selects rows."""

    inputs: np.ndarray  # (rows, context) int64
    targets: np.ndarray  # (rows, context) int64, NO_LOSS where nothing is scored
    resets: np.ndarray | None = None  # (rows, context) bool, true at a document's first token
    sizes: np.ndarray | None = None  # (rows,), each row's tokens before its padding, where rows differ
    media: MediaRows | None = None
    # Under a carried state, whether every row continues the text of the same row in the step before.
    continues: bool | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | list[int]) -> "Batch":
        resets, sizes = (None if part is None else part[rows] for part in (self.resets, self.sizes))
        media = self.media and self.media.select_rows(np.arange(len(self))[rows])
        return Batch(self.inputs[rows], self.targets[rows], resets, sizes, media, self.continues)

    def without_padding(self) -> "Batch":
        """Lay rows of different sizes end to end in one row, with a state reset where each begins."""
        if self.sizes is None or (self.sizes == self.inputs.shape[1]).all():
            return self
        places = np.broadcast_to(np.arange(self.inputs.shape[1]), self.inputs.shape)
        resets = places == 0 if self.resets is None else self.resets | (places == 0)
        real = places < self.sizes[:, None]
        starts, media = self.sizes.cumsum() - self.sizes, self.media
        media = media and media._replace(row=0 * media.row, place=starts[media.row] + media.place)
        return Batch(self.inputs[real][None], self.targets[real][None], resets[real][None], media=media)


class BatchSource(Protocol):
    """What a run trains on. A batch is a pure function of its global sample indices.

    So a run resumes from its step number alone, and gives the same result on any number of ranks.
    """

    def batch(self, indices: Sequence[int]) -> Batch:
        """Return one row for each index."""

    def target_count(self, indices: Sequence[int]) -> int:
        """Count the targets that `batch(indices)` scores, so that ranks need not communicate to learn it."""


def step_indices(step: int, batch_size: int) -> range:
    """Return the global sample indices of a step, counting steps from 0."""
    return range(step * batch_size, (step + 1) * batch_size)


def rank_indices(step: int, batch_size: int, rank: int, world_size: int) -> range:
    """Return one rank's share of the sample indices of a step."""
    share, left_over = divmod(batch_size, world_size)
    if left_over:
        raise UserError(f"{world_size} ranks cannot share a batch of {batch_size}. Change one of the two.")
    return step_indices(step, batch_size)[rank * share : (rank + 1) * share]


@contextmanager
def read_ahead(
    fetch: Callable[[Sequence[int]], Batch], schedule: Iterable[Sequence[int]], depth: int = 4
) -> Iterator[Iterator[tuple[Batch, float]]]:
    """Fetch the next `depth` batches in threads while the device works on this one.

    The iterator gives the schedule's batches in order, each with the seconds spent waiting for it. An error
    in `fetch` is raised when its batch is due.
    """
    reader = ThreadPoolExecutor(depth, thread_name_prefix="read-ahead")
    requests = (reader.submit(fetch, indices) for indices in schedule)
    pending = deque(islice(requests, depth))

    def batches() -> Iterator[tuple[Batch, float]]:
        while pending:
            asked = time.perf_counter()
            batch = pending.popleft().result()
            pending.extend(islice(requests, 1))
            yield batch, time.perf_counter() - asked

    try:
        yield batches()
    finally:
        reader.shutdown(cancel_futures=True)
