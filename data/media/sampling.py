"""Read chosen frames of a video file or of a folder of frames, whole and upright, for a pretrained model.

    timeline = read_timeline(video)  # how many frames there are, and at what rate
    frames = read_frames(video, timeline, [0, 40, 80])

A processor chooses frames by their numbers, and takes them to be evenly spaced. Where a file's rate varies,
frame i is therefore the one on screen in the middle of the i-th of as many equal steps as there are frames.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from trapezia.data.digests import compute_digests
from trapezia.data.media.decoding import CLOCK_SLACK, read_pixels
from trapezia.data.media.demuxing import open_recording
from trapezia.data.media.parts import MediaPart, explain_read_error
from trapezia.errors import UserError

SEEK_SECONDS = 5.0  # A longer gap between chosen frames is skipped by a seek, and a shorter one is decoded.


@dataclass(frozen=True)
class Video:
    """A video file, or a folder of images if it has a `frame_rate`. `start` and `end` are in seconds.

    With `reverse`, a model is shown the same frames in the opposite order, at unchanged times.
    """

    path: Path
    start: float | None = None
    end: float | None = None
    frame_rate: float | None = None
    reverse: bool = False

    def __post_init__(self) -> None:
        self.part  # noqa: B018 - It checks the span and the rate.

    @property
    def part(self) -> MediaPart:
        return MediaPart("video", self.path, self.start, self.end, self.frame_rate)

    def list_files(self) -> list[Path]:
        """List the file, or the folder's frames in order."""
        return [each.path for each in self.part.list_files()]

    def fingerprint(self) -> str:
        """Check the files, and digest their contents. The span and the direction do not count."""
        return fingerprint_media(self.part)


def fingerprint_media(part: MediaPart) -> str:
    """Check and fingerprint a file or a folder of frames, by cached digests: a benchmark is many GB."""
    files = part.list_files()
    for file in files:
        file.check_file()
    try:
        digests = compute_digests(file.path for file in files).values()
    except OSError as error:
        raise explain_read_error(part.path, error) from error
    rate = b"" if part.fps is None else f"{part.fps:g}".encode()
    return hashlib.sha256(bytes.fromhex("".join(digests)) + rate).hexdigest()[:16]


@dataclass(frozen=True)
class Timeline:
    """The frames of a video's span, as `count` equal steps."""

    count: int
    rate: float  # frames a second
    start: float  # of the first step, on the file's clock
    can_seek: bool = False

    @property
    def duration(self) -> float:
        return self.count / self.rate


def read_timeline(video: Video) -> Timeline:
    """Count the frames that are on screen during a video's span."""
    start, end = video.part.span
    with open_recording(video.part, with_audio=False) as recording:
        (edges, rate), can_seek = recording.list_frame_times(), recording.can_seek
    slack = min(CLOCK_SLACK, (end - start) / 4)
    shown = [span for span in pairwise(edges) if span[1] > start + slack and span[0] < end - slack]
    if not shown:
        raise UserError(
            f"{video.path} has frames from {edges[0]:.1f} to {edges[-1]:.1f} s, and none in the span that "
            f"starts at {start:g} s. Check the start and the end."
        )
    first, last = shown[0][0], shown[-1][1]
    if abs((last - first) * rate - len(shown)) > 0.5:  # The stated rate does not hold here.
        first, last = max(first, start), min(last, end)
        rate = len(shown) / (last - first)
    return Timeline(len(shown), rate, first, can_seek)


def read_frames(video: Video, timeline: Timeline, numbers: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the frames with these rising numbers, each (height, width, 3) uint8. This does not reverse."""
    times = [timeline.start + (number + 0.5) / timeline.rate for number in numbers]
    longest_gap = 0 if video.frame_rate else SEEK_SECONDS if timeline.can_seek else math.inf
    for stretch in np.split(np.maximum(times, 0), np.flatnonzero(np.diff(times) > longest_gap) + 1):
        yield from _read_stretch(video.part, stretch.tolist())


def _read_stretch(part: MediaPart, times: list[float]) -> Iterator[np.ndarray]:
    """Yield the frame that is on screen at each time, in one pass."""
    waiting, on_screen = [time - times[0] for time in reversed(times)], None
    with open_recording(replace(part, start=times[0], end=times[-1] + 1e-6), with_audio=False) as recording:
        for raw in recording.frames():
            while waiting and on_screen and raw.start > waiting[-1]:
                waiting.pop()
                yield read_pixels(on_screen.frame)
            on_screen = raw
        if on_screen is None:
            raise UserError(f"{part.path} cannot be decoded at {times[0]:.1f} s. Re-encode it.")
        for _ in waiting:
            yield read_pixels(on_screen.frame)
