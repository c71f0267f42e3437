"""The cost of compressing media against that of decoding it, and memory as a clip grows.

    python benchmarks/media.py CLIP... [--minutes 1 10] [--policy similarity]

Each clip is repeated to each length by copying its packets, and encoded with the default recipe in a new
process. Costs are CPU seconds on one core, all from that one pass. "FFmpeg" is the time inside the
demuxer and the decoders, "features" the rest of the way to uncompressed tokens, and "ratio" is
compression over the two together.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import av

from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe, Policy
from trapezia.tables import Table

COLUMNS = ("clip", "minutes", "tokens", "kept", "FFmpeg", "features", "compression", "ratio", "peak MB")


def repeat(clip: Path, seconds: float, out: Path) -> Path:
    with av.open(str(clip)) as source, av.open(str(out), "w") as target:
        streams = [stream for kind in ("video", "audio") if (stream := source.streams.best(kind))]
        copies = {stream.index: target.add_stream_from_template(stream) for stream in streams}
        packets = [packet for packet in source.demux(streams) if packet.size]
        period = max((packet.pts + packet.duration) * packet.time_base for packet in packets)
        period -= min(packet.pts * packet.time_base for packet in packets)
        for turn in count():
            for packet in packets:
                shift = round(turn * period / packet.time_base)
                if (packet.pts + shift) * packet.time_base >= seconds:
                    return out
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base = copies[packet.stream.index], packet.time_base
                copy.pts, copy.dts = packet.pts + shift, None if packet.dts is None else packet.dts + shift
                copy.duration, copy.is_keyframe = packet.duration, packet.is_keyframe
                target.mux(copy)
    return out


def measure(path: Path, policy: Policy) -> tuple[str, ...]:
    import torch

    from trapezia.data.media.demuxing import Recording
    from trapezia.data.media.encoding import Encoder

    torch.set_num_threads(1)
    seconds, sources = {"frames": 0.0, "blocks": 0.0}, 0

    def timed(owner: type, name: str) -> Any:
        """Count the time that a generator spends making its items."""
        original = getattr(owner, name)

        def generate(*arguments: Any) -> Iterator[Any]:
            nonlocal sources
            started = time.process_time()
            for item in original(*arguments):
                seconds[name] += time.process_time() - started
                sources += len(item[1]) if name == "blocks" else 0
                yield item
                started = time.process_time()
            seconds[name] += time.process_time() - started

        return patch.object(owner, name, generate)

    encoder = Encoder(MediaRecipe(policy=policy))
    with timed(Recording, "frames"), timed(Encoder, "blocks"):
        started = time.process_time()
        clip = encoder.encode(MediaPart("video", path))
        compression = time.process_time() - started - seconds["blocks"]
    costs = (seconds["frames"], seconds["blocks"] - seconds["frames"], compression)
    # `getrusage` would count the peak of the parent too.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    figures = (f"{figure:.2f}" for figure in (*costs, compression / seconds["blocks"]))
    return f"{sources:,}", str(len(clip)), *figures, f"{peak / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", nargs="+", type=Path)
    parser.add_argument("--minutes", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--policy", choices=get_args(Policy), default=MediaRecipe.policy)
    args = parser.parse_args()
    rows, spawn = [], multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for clip in args.clips:
            for minutes in args.minutes:
                path = repeat(clip, minutes * 60, Path(folder, "repeated.mkv"))
                rows.append((clip.name, f"{minutes:g}", *pool.submit(measure, path, args.policy).result()))
    print(Table(f"CPU seconds, with the {args.policy} policy", COLUMNS, rows))


if __name__ == "__main__":
    main()
