"""Small media files whose content and times are known."""

from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)


def grey(level, height=32, width=48):
    return np.full((height, width, 3), level, np.uint8)


def noise(seed=0, height=32, width=48):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def tone(seconds, pitch=440, rate=16_000, begins=0.0):
    """Silent until `begins`."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * pitch * times) * (times >= begins)).astype(np.float32)


class Writer:
    """Add every stream, then leave the block: the packets are written in time order."""

    def __init__(self, container):
        self.container, self.packets = container, []

    def video(self, frames, fps=10, times=None, codec="ffv1", layout="bgr0", options=None, **settings):
        """`frames` are RGB or RGBA arrays, each lasting 1/fps. `settings` are attributes of the stream."""
        stream = self.container.add_stream(codec, rate=fps, options=options or {})
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], layout
        unit = stream.codec_context.time_base = 1 / Fraction(fps) if times is None else MILLISECOND
        stream.codec_context.thread_count = 1
        if matrix := settings.pop("matrix", None):
            stream.set_display_matrix(matrix)
        for name, value in settings.items():
            setattr(stream, name, value)
        packets = []
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = index if times is None else round(times[index] / unit), unit
            packets += stream.encode(frame)
        for packet in (packets := packets + stream.encode()):
            packet.duration = round(1 / Fraction(fps) / packet.time_base)
        self.packets += packets
        return stream

    def sound(self, *runs, rate=16_000, codec="pcm_s16le", layout="mono", **settings):
        """A run is (start in seconds, samples). Every channel has the same samples."""
        stream = self.container.add_stream(codec, rate=rate, layout=layout)
        for name, value in settings.items():
            setattr(stream, name, value)
        for start, samples in runs:
            for first in range(0, len(samples), rate // 10):
                packed = samples[first : first + rate // 10].repeat(stream.layout.nb_channels)
                frame = av.AudioFrame.from_ndarray(packed[None], "flt", layout)
                frame.sample_rate, frame.time_base = rate, Fraction(1, rate)
                frame.pts = round(start * rate) + first
                self.packets += stream.encode(frame)
        self.packets += stream.encode()
        return stream


@contextmanager
def writing(path, container=None, **options):
    with av.open(str(path), "w", container, container_options=options) as opened:
        writer = Writer(opened)
        yield writer
        opened.mux(sorted(writer.packets, key=lambda packet: (packet.dts or 0) * packet.time_base))


def write_video(path, frames, sound=None, **settings):
    """Lossless by default, which needs a name that ends in .mkv."""
    with writing(path) as writer:
        writer.video(frames, **settings)
        if sound is not None:
            writer.sound((0, sound))
    return path


def write_sound(path, samples, **settings):
    with writing(path) as writer:
        writer.sound((0, samples), **settings)
    return path
