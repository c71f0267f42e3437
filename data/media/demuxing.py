"""Open one local file with FFmpeg, and yield its decoded video and audio frames on one clock.

A file that is truncated, damaged or over a limit is refused, and is never read as a shorter one.
"""

import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.data.media.parts import MAX_PIXELS, MAX_SECONDS, MediaPart, explain_read_error
from trapezia.data.media.truncation import is_truncated
from trapezia.errors import UserError, is_transient, require

# FFmpeg's names. None of these opens another file, as its playlist and concat demuxers do.
DEMUXERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,nut,h264,hevc,mjpeg,gif,apng,"
    "wav,aiff,au,flac,mp3,aac,ac3,eac3,amr,wv,nistsphere,"
    "jpeg_pipe,png_pipe,webp_pipe,bmp_pipe,tiff_pipe,j2k_pipe,pbm_pipe,pgm_pipe,ppm_pipe,pam_pipe"
)
INDEXED = ("mov", "matroska", "wav", "flac")  # A seek in these keeps exact times.
BROADCAST = ("mpegts", "mpeg", "mp3", "aac", "ac3", "eac3", "h264", "hevc")  # These may begin anywhere.
MP3_FILLER = re.compile(rb"ID3|TAG|LYRICS|APETAGEX|\0*\Z")  # tags and padding, which the demuxer lets through
# FFmpeg's probe wants a line break after the magic number, where the format allows any space.
ONE_LINE_NETPBM = re.compile(rb"P[1-6][ \t]+\d+\s+\d+\s")
PIXEL_LIMIT = {"max_pixels": str(MAX_PIXELS)}
RUN_UP_SECONDS = 1.0  # decoded around a part, so that the decoders and the resampler have settled
RESTART_SECONDS = 0.5  # A longer step back in time begins a new recording.


@dataclass(frozen=True)
class RawFrame:
    """A PyAV frame, with its start and end in seconds from the part's start."""

    frame: Any
    start: float
    end: float
    is_audio: bool


class _Track:
    """One stream's decoder, and where it has got to on the file's clock."""

    def __init__(self, stream: Any, path: Path) -> None:
        self.stream, self.is_audio = stream, stream.type == "audio"
        self.decoder = _open_decoder(stream, path)
        self.first_start: float | None = None
        self.last_start = self.last_end = self.seconds = 0.0
        self.restarts = 0
        self._is_avi_video = stream.container.format.name == "avi" and not self.is_audio
        self._delay: int | None = None

    def get_times(self, frame: Any) -> tuple[float, float]:
        """Return the start and end that the file gives a frame. A frame with no time follows the last."""
        unit, stamp = self.stream.time_base, self._get_timestamp(frame)
        start = self.last_end if stamp is None else float(stamp * unit)
        if self.is_audio:
            return start, start + frame.samples / frame.sample_rate
        if frame.duration:
            return start, start + float(frame.duration * unit)
        return start, start + float(1 / (self.stream.guessed_rate or 25))

    def _get_timestamp(self, frame: Any) -> int | None:
        """Return when a frame is shown. AVI stores only decoding times, and FFmpeg misorders its B-frames."""
        if not self._is_avi_video:
            return frame.pts
        if frame.dts is None:
            return None
        if self._delay is None:
            self._delay = frame.dts - (self.stream.start_time or 0)
        return frame.dts - self._delay


class Recording:
    """The streams of an open file that a part uses."""

    def __init__(self, part: MediaPart, container: Any, with_audio: bool) -> None:
        self._part, self._container = part, container
        self.demuxer = container.format.name.split(",")[0]
        self.can_seek = self.demuxer in INDEXED
        video, audio = _choose_stream(container.streams.video), _choose_stream(container.streams.audio)
        # Both count, whichever is used, so that a time means the same in an audio and a video part.
        starts = [float(s.start_time * s.time_base) for s in (video, audio) if s and s.start_time is not None]
        self._origin = min(starts, default=0.0)
        audio = audio if with_audio else None
        wanted = {"image": [video], "audio": [audio], "video": [video, audio]}[part.type]
        self._tracks = {stream.index: _Track(stream, part.path) for stream in wanted if stream}
        if not self._tracks:
            lacking = {"image": "image", "audio": "audio", "video": "video or audio"}[part.type]
            raise UserError(
                f"{part.path} has no {lacking if with_audio else 'image or video'}.",
                f"Check the part's type, which is {part.type}.",
            )
        self._shifts = [-self._origin]  # from the file's times to the clock, after each restart
        self._reached = 0.0

    def frames(self) -> Iterator[RawFrame]:
        """Yield the frames, in time order within each stream. Some may lie just outside the part's span."""
        start, end = self._part.span
        self._check_length(min(end, (self._container.duration or 0) / 1e6) - start)
        self._discard_other_streams()
        if start > RUN_UP_SECONDS and self.can_seek:
            self._seek(start - RUN_UP_SECONDS)
        unfinished = dict(self._tracks)
        for packet in self._container.demux([track.stream for track in self._tracks.values()]):
            if (track := unfinished.get(packet.stream.index)) is None:
                continue
            for frame in self._decode(track, packet):
                begins, ends = self._place(track, frame)
                self._check_length(min(ends, end) - start)
                yield RawFrame(frame, begins - start, ends - start, track.is_audio)
                if begins >= end + (RUN_UP_SECONDS if track.is_audio else 0):
                    unfinished.pop(packet.stream.index, None)
            if not unfinished:
                return
        self._check_ending()

    def list_frame_times(self) -> tuple[list[float], float]:
        """List when each frame of the only stream starts, and last when the final one ends.

        The times are on the file's clock, whatever the part's start. The second result is the frame rate that
        the file states, or 0. An indexed file is read without being decoded.
        """
        [stream] = (track.stream for track in self._tracks.values())
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        if self.can_seek:
            self._discard_other_streams()
            spans = [
                (
                    float(each.pts * stream.time_base) - self._origin,
                    float((each.duration or 0) * stream.time_base),
                )
                for each in self._container.demux(stream)
                if each.size and each.pts is not None and not each.is_discard
            ]
        else:
            spans = [(raw.start + self._part.span[0], raw.end - raw.start) for raw in self.frames()]
        if not spans:
            raise UserError(f"{self._part.path} has no frame that can be decoded. Re-encode it.")
        last, shown_for = max(spans)
        return [*sorted(start for start, _ in spans), last + (shown_for or 1 / (rate or 25))], rate

    def _discard_other_streams(self) -> None:
        for stream in self._container.streams:
            if stream.index not in self._tracks:
                stream.discard = type(stream.discard).all

    def _seek(self, seconds: float) -> None:
        """Go to the last key frame that is shown at or before a time."""
        stream = next(iter(self._tracks.values())).stream
        first, target = stream.start_time or 0, math.floor((self._origin + seconds) / stream.time_base)
        # A seek to before the first frame would land on it, and skip the audio until then.
        if target < first or seconds >= (self._container.duration or 0) / 1e6:
            return
        self._container.seek(target, stream=stream)
        # MP4 is searched by decoding time, so the key frame found may be shown only after the target.
        found = next(self._container.demux(stream))
        if found.pts is not None and found.pts > target:
            target = max(min(target, found.dts or 0) - 1, first)
        self._container.seek(target, stream=stream)

    def _decode(self, track: _Track, packet: Any) -> list[Any]:
        """Return a packet's frames. Only a capture's first packets and an MP3's tags may fail to decode."""
        av = require("av", "media")
        try:
            frames = track.decoder.decode(packet)
            if not any(frame.is_corrupt for frame in frames):
                return frames
            cause = "part of a frame is missing"
        except av.FFmpegError as error:
            cause = error.strerror
        if track.first_start is None and self.demuxer in BROADCAST:
            return []
        if self.demuxer == "mp3" and MP3_FILLER.match(bytes(packet)):
            return []
        raise UserError(
            f"{self._part.path} is truncated or damaged: its {'audio' if track.is_audio else 'video'} "
            f"cannot be decoded at {self._reached:.1f} s ({cause}). Copy it again, or re-encode it."
        )

    def _place(self, track: _Track, frame: Any) -> tuple[float, float]:
        """Return a frame's start and end on the clock. Where joined files restart their times, it goes on."""
        start, end = track.get_times(frame)
        if track.first_start is None:
            track.first_start = start
        elif start < track.last_start - RESTART_SECONDS:
            track.restarts += 1
            if track.restarts == len(self._shifts):
                self._shifts.append(self._reached - start)
        track.last_start, track.last_end, track.seconds = start, end, track.seconds + end - start
        shift = self._shifts[track.restarts]
        self._reached = max(self._reached, end + shift)
        return start + shift, end + shift

    def _check_length(self, seconds: float) -> None:
        if seconds > MAX_SECONDS:
            raise UserError(
                f"{self._part.path} lasts longer than the limit of {MAX_SECONDS // 3600} hours. "
                "Give the part a start and an end."
            )

    def _check_ending(self) -> None:
        """Refuse a file that ended without an error, but gave less than it states."""
        path = self._part.path
        for track in self._tracks.values():
            if track.first_start is None and not track.is_audio and not self._part.start:
                raise UserError(f"{path} has no frame that can be decoded. Re-encode it.")
        # FLAC counts its samples, and its demuxer passes in silence over frames that are damaged or absent.
        if self.demuxer == "flac" and (stated := (self._container.duration or 0) / 1e6):
            [track] = self._tracks.values()
            if (missing := stated - (track.first_start or 0) - track.seconds) > 1e-3:
                raise UserError(
                    f"{path} is truncated or damaged: {missing:.2f} s of {stated:.1f} s are missing. "
                    "Copy it again."
                )


class FrameFolder:
    """A folder of images as a video without audio. The first is shown from 0 s, and each for 1/fps."""

    can_seek = True

    def __init__(self, part: MediaPart, fps: float) -> None:
        self._span, self._fps, self._images = part.span, fps, part.list_files()
        self.duration = len(self._images) / fps

    def frames(self) -> Iterator[RawFrame]:
        """Yield the frames that are shown within the part's span. No other is opened."""
        start, end = self._span
        for number in range(math.floor(start * self._fps), len(self._images)):
            if number / self._fps >= end:
                return
            with _open_file(self._images[number], with_audio=False) as image:
                frame = next(image.frames()).frame
            yield RawFrame(frame, number / self._fps - start, (number + 1) / self._fps - start, False)

    def list_frame_times(self) -> tuple[list[float], float]:
        """As that of `Recording`."""
        return [number / self._fps for number in range(len(self._images) + 1)], self._fps


def open_recording(
    part: MediaPart, with_audio: bool = True
) -> AbstractContextManager[Recording | FrameFolder]:
    """Open a part's file, or its folder of frames."""
    return _open_file(part, with_audio) if part.fps is None else nullcontext(FrameFolder(part, part.fps))


@contextmanager
def _open_file(part: MediaPart, with_audio: bool) -> Iterator[Recording]:
    """Open a part's file. FFmpeg gets it with no name and may use no protocol, so it reaches nothing else."""
    av = require("av", "media")
    part.check_file()
    try:
        with ExitStack() as stack:
            named = stack.enter_context(part.path.open("rb"))
            file = stack.enter_context(open(named.fileno(), "rb", buffering=0, closefd=False))
            allowed = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none"}
            demuxer = "ppm_pipe" if ONE_LINE_NETPBM.match(os.pread(file.fileno(), 64, 0)) else None
            container = av.open(
                file, "r", demuxer, options=PIXEL_LIMIT, container_options=allowed, metadata_errors="ignore"
            )
            recording = Recording(part, stack.enter_context(container), with_audio)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if is_truncated(data, recording.demuxer):
                    raise UserError(f"{part.path} is truncated: its last part is missing. Copy it again.")
            yield recording
    except (av.FFmpegError, OSError) as error:
        if not isinstance(error, av.FFmpegError) and (error.filename or is_transient(error)):
            raise explain_read_error(part.path, error) from error
        raise UserError(
            f"{part.path} cannot be decoded ({error.strerror}). It is truncated, damaged, or not in a "
            "media format that is read; playlists are not. Copy it again, or re-encode it."
        ) from error


def _choose_stream(streams: tuple[Any, ...]) -> Any:
    """Choose as players do: a stream marked as the default, then the largest frame or the most channels."""

    def rank(stream: Any) -> tuple[bool, int]:
        decoder = stream.codec_context
        size = decoder and (decoder.channels if stream.type == "audio" else decoder.width * decoder.height)
        return _has_disposition(stream, "default"), size or 0

    return max((s for s in streams if not _has_disposition(s, "attached_pic")), key=rank, default=None)


def _has_disposition(stream: Any, disposition: str) -> bool:
    return bool(stream.disposition & type(stream.disposition)[disposition])


def _open_decoder(stream: Any, path: Path) -> Any:
    """Return a stream's decoder, set to stop at damage and at frames over the pixel limit."""
    decoder = stream.codec_context
    if decoder is None:
        raise UserError(f"{path} has {stream.type} in a codec that FFmpeg cannot decode. Re-encode it.")
    if stream.type == "video":
        if any(_has_disposition(other, "dependent") for other in stream.container.streams.video):
            raise UserError(f"{path} is stored as tiles, which are not read. Convert it to JPEG or PNG.")
        # Past the limit, FFmpeg's probe may report no size at all.
        if not 0 < decoder.width * decoder.height <= MAX_PIXELS:
            raise UserError(
                f"{path} has an image that is damaged, of a kind that FFmpeg does not read, or larger than "
                f"the limit of {MAX_PIXELS:,} pixels. Re-encode it, smaller if need be."
            )
        if {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1":
            # FFmpeg's own decoders drop WebM's alpha.
            name = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(decoder.name)
            decoder = require("av", "media").CodecContext.create(name, "r") if name else decoder
    decoder.thread_count = 1  # Files are decoded side by side, one to a core.
    # These two would also stop at harmless notes that they do not know. H.264 marks a damaged frame instead.
    strictness = {} if decoder.name in ("h264", "tiff") else {"err_detect": "crccheck+explode"}
    decoder.options = PIXEL_LIMIT | strictness
    return decoder
