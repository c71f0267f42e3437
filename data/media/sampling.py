"""Read chosen frames of a video file or of a folder of frames, whole and upright, for a pretrained model.

    timeline = read_timeline(video)  # how many frames there are, and at what rate
    frames = read_frames(video, timeline, [0, 40, 80])

A processor chooses frames by their numbers, and takes them to be evenly spaced. Where a file's rate varies,
frame i is therefore the one on screen in the middle of the i-th of as many equal steps as there are frames.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.digests import compute_digests
from trapezia.data.media.decoding import CLOCK_SLACK, read_pixels
from trapezia.data.media.demuxing import open_recording
from trapezia.data.media.parts import MediaPart, explain_read_error
from trapezia.errors import UserError
from trapezia.stopping import stop_requests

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

    def fingerprint(self) -> str:
        """Check the files, and digest their contents. The span and the direction do not count."""
        return fingerprint_media([self.part])[0]


def fingerprint_media(parts: Sequence[MediaPart], check: Callable[[], None] = lambda: None) -> list[str]:
    """Check and fingerprint files or folders of frames, by cached digests: a benchmark is many GB."""
    listed = [part.list_files() for part in parts]
    files = [file for own in listed for file in own]
    for file in files:
        file.check_file()
    try:
        digests = compute_digests((file.path for file in files), check)
    except OSError as error:
        raise explain_read_error(Path(error.filename or parts[0].path), error) from error

    def combine(part: MediaPart, own: list[MediaPart]) -> str:
        contents = bytes.fromhex("".join(digests[str(file.path.absolute())] for file in own))
        rate = b"" if part.fps is None else f"{part.fps:g}".encode()
        return hashlib.sha256(contents + rate).hexdigest()[:16]

    return list(map(combine, parts, listed))


def check_videos(videos: Sequence[Video]) -> list[str]:
    """Refuse a file that is cut or has no frames, or a span beyond its end. Return each one's fingerprint.

    An evaluation calls this first, since a file that is replaced halfway through makes it start again.
    """
    # Of a file's spans, the one that starts last is the first to lie beyond its end.
    by_start = sorted(videos, key=lambda video: video.start or 0)
    latest = {(video.path, video.frame_rate): video for video in by_start}
    with stop_requests() as stop:
        with console.progress("checking clips", len(latest)) as progress:
            for video in latest.values():
                stop.check()
                if video.start:
                    read_timeline(video)
                else:
                    with open_recording(video.part, with_audio=False):
                        pass
                progress.advance()
        found = fingerprint_media([video.part for video in latest.values()], stop.check)
        stop.check()
    by_file = dict(zip(latest, found, strict=True))
    return [by_file[video.path, video.frame_rate] for video in videos]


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
