"""Decoded frames as small upright RGB squares, each with the time that it stands for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trapezia.data.media.demuxing import Timed
from trapezia.errors import require

BACKDROP = 128  # Black and white marks both show on grey.
CLOCK_SLACK = 1e-3  # Matroska rounds times to milliseconds.
STRIP_ROWS = 64


@dataclass(frozen=True)
class Frame:
    pixels: np.ndarray  # (size, size, 3) uint8
    start: float
    end: float


class Scaler:
    """The whole frame fills the square, so the shape of the frame and of its pixels does not matter."""

    def __init__(self, size: int) -> None:
        self._av, self._size = require("av", "media"), size
        self._reformatter = self._av.video.reformatter.VideoReformatter()

    def __call__(self, frame: Any) -> np.ndarray:
        matrix = _display_matrix(frame)
        if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
            frame = self._av.VideoFrame.from_ndarray(_flattened(self._converted(frame, "rgba")), "rgb24")
        pixels = self._converted(frame, "rgb24", self._size)
        return np.ascontiguousarray(pixels if matrix is None else _upright(pixels, matrix))

    def _converted(self, frame: Any, layout: str, size: int | None = None) -> np.ndarray:
        how = self._av.video.reformatter.Interpolation
        exact = how.AREA | how.FULL_CHR_H_INT | how.ACCURATE_RND | how.BITEXACT  # the same on every CPU
        frame = self._reformatter.reformat(frame, size, size, layout, interpolation=exact, threads=1)
        return frame.to_ndarray()


class FrameSampler:
    """Keeps the frame that is on screen at each tick, 1/fps apart. It stands until the next kept one."""

    def __init__(self, scaler: Scaler, fps: float, length: float) -> None:
        self._scaler, self._fps, self._length = scaler, fps, length
        self._shown: Timed | None = None  # how long it is shown is known only from the frame after it
        self._kept: tuple[np.ndarray, float] | None = None
        self._first = self._tick = 0.0

    def add(self, timed: Timed) -> Iterator[Frame]:
        if self._shown is None:
            self._first = self._tick = max(timed.start, 0.0)
        elif timed.start < self._shown.start:
            return
        else:
            yield from self._consider(self._shown, timed.start)
        self._shown = timed

    def finish(self) -> Iterator[Frame]:
        if self._shown is None:
            return
        yield from self._consider(self._shown, self._shown.end)
        if self._kept:
            yield Frame(*self._kept, min(self._shown.end, self._length))

    def _consider(self, shown: Timed, until: float) -> Iterator[Frame]:
        slack = CLOCK_SLACK if self._kept else 1e-9
        until = min(until, self._length) - slack
        start = max(shown.start, 0.0)
        if until <= self._tick or (self._kept and start <= self._kept[1]):
            return
        if self._kept:
            yield Frame(*self._kept, start)
        self._kept = self._scaler(shown.frame), start
        self._tick = self._first + math.ceil((until - self._first) * self._fps) / self._fps


def _flattened(rgba: np.ndarray) -> np.ndarray:
    """Done before scaling, which would mix in the colours that the alpha hides."""
    flat = np.empty((*rgba.shape[:2], 3), np.uint8)
    for top in range(0, len(rgba), STRIP_ROWS):
        strip = rgba[top : top + STRIP_ROWS].astype(np.uint16)
        colour, alpha = strip[..., :3], strip[..., 3:]
        flat[top : top + STRIP_ROWS] = (colour * alpha + BACKDROP * (255 - alpha) + 127) // 255
    return flat


def _display_matrix(frame: Any) -> list[int] | None:
    """`frame.rotation` would miss flips. FFmpeg gives a photo's EXIF orientation as such a matrix too."""
    av = require("av", "media")
    # PyAV 18 frees a colour profile's name twice, and crashes, if the side data that it reads has one.
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=1)
    graph.link_nodes(source, graph.add("sidedata", "mode=delete:type=ICC_PROFILE"), graph.add("buffersink"))
    graph.push(frame)
    # `frame.side_data` would tie the frame into a cycle, and keep it until the next collection.
    matrix = av.sidedata.sidedata.SideDataContainer(graph.pull()).get("DISPLAYMATRIX")
    return None if matrix is None else np.frombuffer(matrix, np.int32).tolist()


def _upright(pixels: np.ndarray, matrix: list[int]) -> np.ndarray:
    """The matrix shows (x, y) at (ax + cy, bx + dy). It is taken to the nearest quarter turn."""
    a, b, _, c, d = matrix[:5]
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
