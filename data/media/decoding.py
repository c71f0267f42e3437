"""Decode a media part into small upright RGB frames and chunks of 16 kHz mono audio, each with its time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trapezia.data.media.demuxing import RawFrame, open_recording
from trapezia.data.media.parts import MediaPart
from trapezia.errors import require

BACKDROP = 128  # Transparent pixels become grey, on which black and white marks both show.
CLOCK_SLACK = 1e-3  # Matroska rounds times to milliseconds.
STRIP_ROWS = 64

RATE = 16_000
MARGIN = 120  # samples: half of what a log-mel frame's window has beyond its hop
# Containers time audio coarsely, so its samples are counted instead, until the two differ by this much.
GAP_SECONDS = 0.05


@dataclass(frozen=True)
class Frame:
    """An image, or a video frame with the seconds for which it stands."""

    pixels: np.ndarray  # (size, size, 3) uint8
    start: float
    end: float


@dataclass(frozen=True)
class AudioChunk:
    """A stretch of audio with no gap in it."""

    padded: np.ndarray  # (MARGIN + samples + MARGIN,) float32; the margins are its neighbours, or silence
    start: float

    @property
    def samples(self) -> np.ndarray:
        return self.padded[MARGIN:-MARGIN]

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / RATE


def decode_part(
    part: MediaPart, size: int, fps: float, chunk_samples: int, with_audio: bool
) -> Iterator[Frame | AudioChunk]:
    """Yield a part's frames, `size` pixels square, and its audio in chunks of up to `chunk_samples`.

    Each kind comes in time order, and times count from the part's start.
    """
    length = part.span[1] - part.span[0]
    scaler = _Scaler(size)
    video, audio = _FrameSampler(scaler, fps, length), _AudioChunker(length, chunk_samples)
    with open_recording(part, with_audio) as recording:
        for raw in recording.frames():
            if part.type == "image":
                yield Frame(scaler(raw.frame), 0.0, 0.0)
                return
            yield from (audio if raw.is_audio else video).add(raw)
        yield from video.finish()
        yield from audio.finish()


def read_pixels(frame: Any) -> np.ndarray:
    """Return a PyAV frame upright and at its own size, as (height, width, 3) uint8 RGB.

    Colours are converted with FFmpeg's defaults, as by the decoders that pretrained models were trained with.
    """
    matrix = _read_display_matrix(frame)
    if _has_alpha(frame):
        pixels = _flatten_alpha(frame.to_ndarray(format="rgba"))
    else:
        pixels = frame.to_ndarray(format="rgb24")
    return np.ascontiguousarray(pixels if matrix is None else _turn_upright(pixels, matrix))


class _Scaler:
    """Stretches a whole PyAV frame to an upright square, whatever the shape of the frame or of its pixels."""

    def __init__(self, size: int) -> None:
        self._av, self._size = require("av", "media"), size
        self._reformatter = self._av.video.reformatter.VideoReformatter()

    def __call__(self, frame: Any) -> np.ndarray:
        """Return (size, size, 3) uint8 RGB."""
        matrix = _read_display_matrix(frame)
        if _has_alpha(frame):
            # This comes before scaling, which would mix in the colours that the alpha hides.
            frame = self._av.VideoFrame.from_ndarray(_flatten_alpha(self._convert(frame, "rgba")), "rgb24")
        pixels = self._convert(frame, "rgb24", self._size)
        return np.ascontiguousarray(pixels if matrix is None else _turn_upright(pixels, matrix))

    def _convert(self, frame: Any, layout: str, size: int | None = None) -> np.ndarray:
        how = self._av.video.reformatter.Interpolation
        exact = how.AREA | how.FULL_CHR_H_INT | how.ACCURATE_RND | how.BITEXACT  # the same on every CPU
        frame = self._reformatter.reformat(frame, size, size, layout, interpolation=exact, threads=1)
        return frame.to_ndarray()


def _has_alpha(frame: Any) -> bool:
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


def _flatten_alpha(rgba: np.ndarray) -> np.ndarray:
    """Lay (height, width, 4) over the backdrop, giving (height, width, 3). Strips keep the memory small."""
    flat = np.empty((*rgba.shape[:2], 3), np.uint8)
    for top in range(0, len(rgba), STRIP_ROWS):
        strip = rgba[top : top + STRIP_ROWS].astype(np.uint16)
        colour, alpha = strip[..., :3], strip[..., 3:]
        flat[top : top + STRIP_ROWS] = (colour * alpha + BACKDROP * (255 - alpha) + 127) // 255
    return flat


def _read_display_matrix(frame: Any) -> list[int] | None:
    """Return the matrix of a video's rotation or a photo's EXIF orientation. `frame.rotation` omits flips."""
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


def _turn_upright(pixels: np.ndarray, matrix: list[int]) -> np.ndarray:
    """Apply a display matrix, which shows (x, y) at (ax + cy, bx + dy), to the nearest quarter turn."""
    a, b, _, c, d = matrix[:5]
    if abs(b) + abs(c) > abs(a) + abs(d):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


class _FrameSampler:
    """Keeps the frame that is on screen at each tick, 1/fps apart. It stands until the next kept one."""

    def __init__(self, scaler: _Scaler, fps: float, length: float) -> None:
        self._scaler, self._fps, self._length = scaler, fps, length
        self._on_screen: RawFrame | None = None  # Only the frame after it tells how long it is shown.
        self._kept: tuple[np.ndarray, float] | None = None  # the pixels and start of the last kept frame
        self._first_tick = self._next_tick = 0.0

    def add(self, raw: RawFrame) -> Iterator[Frame]:
        """Take the next frame, and yield a kept one whose end is now known."""
        if self._on_screen is None:
            self._first_tick = self._next_tick = max(raw.start, 0.0)
        elif raw.start < self._on_screen.start:
            return
        else:
            yield from self._sample(self._on_screen, raw.start)
        self._on_screen = raw

    def finish(self) -> Iterator[Frame]:
        if self._on_screen is None:
            return
        yield from self._sample(self._on_screen, self._on_screen.end)
        if self._kept:
            yield Frame(*self._kept, min(self._on_screen.end, self._length))

    def _sample(self, raw: RawFrame, shown_until: float) -> Iterator[Frame]:
        """Keep a frame if a tick falls while it is shown. That ends the one kept before it."""
        until = min(shown_until, self._length) - (CLOCK_SLACK if self._kept else 1e-9)
        start = max(raw.start, 0.0)
        if until <= self._next_tick or (self._kept and start <= self._kept[1]):
            return
        if self._kept:
            yield Frame(*self._kept, start)
        self._kept = self._scaler(raw.frame), start
        self._next_tick = self._first_tick + math.ceil((until - self._first_tick) * self._fps) / self._fps


class _AudioChunker:
    """Resamples each unbroken run of audio to mono, and cuts it into chunks. A gap gives no chunk."""

    def __init__(self, length: float, size: int) -> None:
        self._length, self._size = length, size
        self._resampler: Any = None
        self._format: tuple[Any, ...] = ()  # of the resampler's input, which may change within a file
        self._next_start: float | None = None  # of the next frame, if the run goes on
        self._begin_run(0.0)

    def add(self, raw: RawFrame) -> Iterator[AudioChunk]:
        """Take the next frame, and yield the chunks that it completes."""
        if self._next_start is not None and raw.start < self._next_start - GAP_SECONDS:
            return  # Earlier frames have covered that time.
        if self._next_start is None or raw.start > self._next_start + GAP_SECONDS:
            yield from self.finish()
            self._begin_run(raw.start)
            self._next_start = raw.start
        self._next_start += raw.end - raw.start
        frame = raw.frame
        if (frame_format := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._format:
            self._flush_resampler()
            self._resampler = require("av", "media").AudioResampler("flt", None, RATE, threads=1)
            self._format = frame_format
        self._resample(frame)
        while self._count >= self._size + MARGIN:
            yield self._cut_chunk(self._size)

    def finish(self) -> Iterator[AudioChunk]:
        """End the current run, and yield what is left of it."""
        self._flush_resampler()
        self._buffer.append(np.zeros(MARGIN, np.float32))
        while self._count > 0:
            yield self._cut_chunk(min(self._count, self._size))

    def _begin_run(self, start: float) -> None:
        self._start = max(start, 0.0)
        # These count the samples that lie before the part's start, and those that fit before its end.
        self._to_skip = round(max(-start, 0) * RATE)
        self._room = round(min(max(self._length - self._start, 0), 1e9) * RATE)
        self._buffer: list[np.ndarray] = [np.zeros(MARGIN, np.float32)]
        self._count = 0  # of the buffer's samples after the margin

    def _flush_resampler(self) -> None:
        if self._format:
            self._resample(None)
        self._format = ()

    def _resample(self, frame: Any) -> None:
        for resampled in self._resampler.resample(frame):
            channels = resampled.layout.nb_channels
            samples = np.frombuffer(resampled.planes[0], np.float32, resampled.samples * channels)
            kept = samples.reshape(-1, channels)[self._to_skip : self._to_skip + self._room]
            self._to_skip = max(self._to_skip - resampled.samples, 0)
            if len(kept):
                self._buffer.append(np.dot(kept, np.full(channels, 1 / channels, np.float32)))
                self._room -= len(kept)
                self._count += len(kept)

    def _cut_chunk(self, count: int) -> AudioChunk:
        samples = np.concatenate(self._buffer)
        chunk = AudioChunk(samples[: count + 2 * MARGIN], self._start)
        self._buffer, self._count, self._start = [samples[count:]], self._count - count, chunk.end
        return chunk
