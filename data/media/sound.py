"""Decoded sound as excerpts of 16 kHz mono, each with its true time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trapezia.data.media.demuxing import Timed
from trapezia.errors import require

RATE = 16_000
EXCERPT = 30 * RATE  # samples, as Whisper takes them
MARGIN = 120  # half of what a log-mel frame's window has beyond its hop
# Containers time sound coarsely, so its samples are counted instead, until the two differ by this much.
GAP_SECONDS = 0.05


@dataclass(frozen=True)
class AudioChunk:
    padded: np.ndarray  # float32, with MARGIN samples of its neighbours, or of silence, at each end
    start: float

    @property
    def samples(self) -> np.ndarray:
        return self.padded[MARGIN:-MARGIN]

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / RATE


class Excerpter:
    """Cuts each unbroken run of sound into excerpts. A gap gives none."""

    def __init__(self, length: float, size: int = EXCERPT) -> None:
        self._length, self._size = length, size
        self._resampler: Any = None
        self._form: tuple[Any, ...] = ()
        self._due: float | None = None  # when the next frame starts if the run goes on
        self._begin(0.0)

    def add(self, timed: Timed) -> Iterator[AudioChunk]:
        if self._due is not None and timed.start < self._due - GAP_SECONDS:
            return  # That time has been heard already.
        if self._due is None or timed.start > self._due + GAP_SECONDS:
            yield from self.finish()
            self._begin(timed.start)
            self._due = timed.start
        self._due += timed.end - timed.start
        frame = timed.frame
        if (form := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._form:
            self._flush()
            self._resampler, self._form = (
                require("av", "media").AudioResampler("flt", None, RATE, threads=1),
                form,
            )
        self._take(frame)
        while self._count >= self._size + MARGIN:
            yield self._cut(self._size)

    def finish(self) -> Iterator[AudioChunk]:
        self._flush()
        self._pieces.append(_silence())
        while self._count > 0:
            yield self._cut(min(self._count, self._size))

    def _begin(self, start: float) -> None:
        self._early = round(max(-start, 0) * RATE)  # samples still to drop, from before the part's start
        self._start = max(start, 0.0)
        self._room = round(min(max(self._length - self._start, 0), 1e9) * RATE)
        self._pieces, self._count = [_silence()], 0

    def _flush(self) -> None:
        if self._form:
            self._take(None)
        self._form = ()

    def _take(self, frame: Any) -> None:
        for resampled in self._resampler.resample(frame):
            channels = resampled.layout.nb_channels
            samples = np.frombuffer(resampled.planes[0], np.float32, resampled.samples * channels)
            kept = samples.reshape(-1, channels)[self._early : self._early + self._room]
            self._early = max(self._early - resampled.samples, 0)
            if len(kept):
                self._pieces.append(np.dot(kept, np.full(channels, 1 / channels, np.float32)))
                self._room -= len(kept)
                self._count += len(kept)

    def _cut(self, count: int) -> AudioChunk:
        joined = np.concatenate(self._pieces)
        excerpt = AudioChunk(joined[: count + 2 * MARGIN], self._start)
        self._pieces, self._count, self._start = [joined[count:]], self._count - count, excerpt.end
        return excerpt


def _silence() -> np.ndarray:
    return np.zeros(MARGIN, np.float32)
