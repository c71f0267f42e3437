"""Draw which parts of a clip each of its tokens covers.

The figure shows true membership: a merged token may lie in several places, and a box would hide that.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from trapezia.console import duration, progress
from trapezia.data.aperture.similarity import GOLDEN
from trapezia.data.aperture.streaming import Compressor
from trapezia.data.aperture.support import Support
from trapezia.data.media.decoding import RATE, Frame
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart, guess_media_type, resolve_media_path
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError
from trapezia.eval.plotting import INK, WIDTH, figure_file
from trapezia.tables import Table

SUFFIXES = (".png", ".svg", ".pdf")
FRAMES_DRAWN = 4
PEAKS_PER_SECOND = 50
MAX_COLUMNS = 1200  # steps along a time axis
MAX_LABELS = 256
MIN_OPACITY = 0.25  # of the least share that is not zero
MIN_TEXT_SIZE = 3.5  # points


@dataclass(frozen=True)
class Trace:
    """The tokens of a clip's images or audio. A moment is a frame, or one audio token with a side of 1."""

    support: Support  # of the compressed tokens
    owners: np.ndarray  # (moments, side, side), the token that holds each source token; −1 if evicted
    times: np.ndarray  # (moments, 2), start and end

    def to_json(self) -> dict[str, Any]:
        names = ("mass", "centre", "lower", "upper")
        values = zip(*(getattr(self.support, name).tolist() for name in names), strict=True)
        return {
            "source_tokens": self.owners.size,
            "tokens": len(self.support),
            "supports": [dict(zip(names, each, strict=True)) for each in values],
        }


@dataclass(frozen=True)
class Backdrop:
    """What the tokens are drawn over."""

    frames: dict[int, Frame]  # by moment
    peaks: np.ndarray  # (n, 2), a time and the audio's greatest amplitude near it


@dataclass(frozen=True)
class Footprints:
    """A figure that was drawn, and the tokens in it."""

    figure: Path
    title: str
    traces: dict[str, Trace]  # under "picture" and "sound", whichever the clip has

    def table(self) -> Table:
        counts = {kind: (trace.owners.size, len(trace.support)) for kind, trace in self.traces.items()}
        rows = [
            (kind, f"{before:,}", f"{after:,}", f"{before / after:,.1f}x")
            for kind, (before, after) in counts.items()
        ]
        return Table(
            self.title, ("Stream", "Source tokens", "Tokens", "Compression"), rows, f"Drawn in {self.figure}"
        )


def draw_footprints(
    clip: str | Path,
    recipe: MediaRecipe,
    out: str | Path | None = None,
    start: float | None = None,
    end: float | None = None,
) -> Footprints:
    """Compress a video, an audio file or an image as `prepare` would, and draw what each token covers.

    Args:
        clip: A local file.
        recipe: How to encode and compress it.
        out: The figure, as .png, .svg or .pdf. By default NAME-tokens.png in the working folder.
        start: Seconds into the file at which the clip starts.
        end: Seconds into the file at which it ends.
    """
    path = resolve_media_path(str(clip))
    part = MediaPart(guess_media_type(path), path, start, end)
    part.check_file()
    figure = Path(out or f"{path.stem}-tokens.png").expanduser()
    if figure.suffix.lower() not in SUFFIXES or figure.is_dir():
        raise UserError(f"--out is {figure}, and must name a file that ends in one of {', '.join(SUFFIXES)}.")
    if figure.exists() and figure.samefile(path):
        raise UserError(f"--out is the clip itself, {figure}.", "Name another file.")
    encoder = Encoder(recipe)
    footprints = Footprints(figure, f"{path.name}, by {recipe.policy}", trace_tokens(encoder, part))
    _draw_figure(
        figure, footprints.title, footprints.traces, _read_backdrop(encoder, part, footprints.traces)
    )
    return footprints


def trace_tokens(encoder: Encoder, part: MediaPart) -> dict[str, Trace]:
    """Compress a clip, and remember which token each source token went to."""
    recipe = encoder.recipe
    budgets = {"picture": recipe.picture_tokens, "sound": recipe.sound_tokens}
    compressors: dict[str, Compressor] = {}
    times: dict[str, list[np.ndarray]] = {"picture": [], "sound": []}
    sides = {}
    with progress("Source tokens", None) as bar:
        for is_audio, tokens in encoder.blocks(part):
            kind, support = "sound" if is_audio else "picture", tokens.support
            if kind not in compressors:
                compressors[kind] = Compressor(recipe.policy, budgets[kind], trace=True)
                sides[kind] = 1 if is_audio else round(1 / float(support.width[0, 1]))
            compressors[kind].add(tokens)
            moments = support[:: sides[kind] ** 2]
            times[kind].append(np.stack([moments.lower[:, 0].numpy(), moments.upper[:, 0].numpy()], 1))
            bar.advance(len(tokens), f"at {duration(times[kind][-1][-1, 1])}")
    return {
        kind: Trace(
            compressors[kind].finish().support,
            compressors[kind].membership().view(-1, sides[kind], sides[kind]).numpy(),
            np.concatenate(times[kind]),
        )
        for kind in budgets
        if kind in compressors
    }


def _read_backdrop(encoder: Encoder, part: MediaPart, traces: dict[str, Trace]) -> Backdrop:
    """Decode the clip again, since which frames are evenly spread is known only at its end."""
    count = len(traces["picture"].times) if "picture" in traces else 0
    wanted = {int((i + 0.5) * count / FRAMES_DRAWN) for i in range(FRAMES_DRAWN)}
    frames, peaks, moment = {}, [np.zeros((0, 2))], 0
    with progress("Frames decoded again", count or None) as bar:
        for piece in encoder.pieces(part):
            if isinstance(piece, Frame):
                if moment in wanted:
                    frames[moment] = piece
                moment += 1
                bar.advance()
            else:
                starts = np.arange(0, len(piece.samples), RATE // PEAKS_PER_SECOND)
                loudest = np.maximum.reduceat(np.abs(piece.samples), starts)
                peaks.append(np.stack([piece.start + starts / RATE, loudest], 1))
    return Backdrop(frames, np.concatenate(peaks))


# The figure


def _draw_figure(path: Path, title: str, traces: dict[str, Trace], backdrop: Backdrop) -> None:
    panels: list[tuple[str, float, Callable[[SubFigure], None]]] = []  # heading, inches, and how to draw
    span = min(t.times[0, 0] for t in traces.values()), max(t.times[-1, 1] for t in traces.values())
    if images := traces.get("picture"):
        count, size = len(images.support), WIDTH / max(len(backdrop.frames), 2)
        panels.append(
            ("Which token holds each patch", size + 0.3, partial(_draw_frames, images, backdrop, size))
        )
        if len(images.times) > 1:
            across = max(12, math.ceil(2 * math.sqrt(count)))
            height = WIDTH * math.ceil(count / across) / across
            panels.append(("Where each image token lies", height, partial(_draw_places, images, across)))
            panels.append(("When each image token lies", 2.2, partial(_draw_timeline, images, span, None)))
    if audio := traces.get("sound"):
        panels.append(
            ("When each audio token lies", 2.4, partial(_draw_timeline, audio, span, backdrop.peaks))
        )
    heights = [height + 0.3 for _, height, _ in panels]
    with figure_file(path, height=sum(heights) + 0.3) as figure:
        figure.suptitle(title, x=0.01, ha="left", weight="bold")
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for part, (heading, _, panel) in zip(parts, panels, strict=True):
            part.suptitle(heading, x=0.01, ha="left", size="medium")
            panel(part)


def presence(owners: np.ndarray, count: int, bins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum each token's weight in each bin, (count, bins). `bins` and `weights` broadcast to `owners`."""
    held, width = owners >= 0, int(bins.max()) + 1
    weights = np.broadcast_to(weights, owners.shape)[held]
    return np.bincount((owners * width + bins)[held], weights, count * width).reshape(count, width)


def _pick_colours(numbers: np.ndarray) -> np.ndarray:
    """Give each token number an RGB colour, with hues far apart for neighbouring numbers."""
    return hsv_to_rgb(np.stack([numbers * GOLDEN % 1, 0.9 - numbers % 2 * 0.2, 0.9 - numbers % 3 * 0.15], -1))


def _shade(shares: np.ndarray) -> np.ndarray:
    """Paint shares, (tokens, bins), as RGBA: each token in its colour, strongest where it has most."""
    opacity = np.where(shares > 0, MIN_OPACITY + (1 - MIN_OPACITY) * shares / shares.max(1, keepdims=True), 0)
    colours = np.broadcast_to(_pick_colours(np.arange(len(shares)))[:, None], (*shares.shape, 3))
    return np.dstack([colours, opacity.clip(0, 1)])


def _draw_frames(images: Trace, backdrop: Backdrop, inches: float, part: SubFigure) -> None:
    side = images.owners.shape[1]
    extent, text = (0, side, side, 0), min(8, 22 * inches / side)
    row = part.subplots(1, len(backdrop.frames), squeeze=False)[0]
    for axes, (moment, frame) in zip(row, backdrop.frames.items(), strict=True):
        owners = images.owners[moment]
        tint = np.dstack([_pick_colours(owners), np.full(owners.shape, 0.3)])
        tint[owners < 0] = (1, 1, 1, 0.8)
        axes.imshow(frame.pixels, extent=extent)
        axes.imshow(tint, extent=extent, interpolation="nearest")
        borders = [[(x + 1, y), (x + 1, y + 1)] for y, x in np.argwhere(np.diff(owners, axis=1))]
        borders += [[(x, y + 1), (x + 1, y + 1)] for y, x in np.argwhere(np.diff(owners, axis=0))]
        axes.add_collection(LineCollection(borders, colors="white", linewidths=0.6), autolim=False)
        if text >= MIN_TEXT_SIZE:
            label = {"facecolor": "black", "alpha": 0.45, "linewidth": 0, "pad": 0.5}
            for y, x in np.argwhere(owners >= 0):
                axes.text(x + 0.1, y + 0.1, str(owners[y, x]), size=text, color="white", va="top", bbox=label)
        if frame.end > frame.start:
            axes.set_title(f"{frame.start:,.2f} s", weight="normal", size="small")
        axes.set_axis_off()


def _draw_places(images: Trace, across: int, part: SubFigure) -> None:
    """Draw a small copy of the frame for each token, shaded where the token lies."""
    count, side = len(images.support), images.owners.shape[1]
    patches, seconds = np.arange(side**2).reshape(side, side), np.diff(images.times)[..., None]
    tiles = _shade(presence(images.owners, count, patches, seconds + 1e-12)).reshape(count, side, side, 4)
    tiles[tiles[..., 3] == 0] = (0, 0, 0, 0.06)
    pitch = side + max(1, round(side / 3))
    sheet, axes = np.zeros((math.ceil(count / across) * pitch, across * pitch, 4)), part.subplots()
    for token, tile in enumerate(tiles):
        top, left = token // across * pitch + pitch - side, token % across * pitch
        sheet[top : top + side, left : left + side] = tile
        if count <= MAX_LABELS:
            axes.text(left - 0.5, top - 0.5, str(token), size=min(7, 110 / across), va="bottom")
    axes.imshow(sheet, interpolation="nearest")
    axes.set_axis_off()


def _draw_timeline(
    trace: Trace, span: tuple[float, float], peaks: np.ndarray | None, part: SubFigure
) -> None:
    if peaks is None:
        axes = part.subplots()
    else:
        above, axes = part.subplots(2, sharex=True, height_ratios=(1, 4))
        _draw_waveform(above, peaks)
    moments, count = len(trace.times), len(trace.support)
    columns = np.arange(moments) * min(moments, MAX_COLUMNS) // moments
    sizes = np.bincount(columns)
    edges = np.append(trace.times[sizes.cumsum() - sizes, 0], trace.times[-1, 1])
    shares = presence(trace.owners, count, columns[:, None, None], 1 / sizes[columns, None, None])
    axes.pcolormesh(edges, np.arange(count + 1) - 0.5, _shade(shares), rasterized=True)
    axes.set(xlim=span, ylim=(count - 0.5, -0.5), xlabel="Time (s)", ylabel="Token")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_waveform(axes: Axes, peaks: np.ndarray) -> None:
    starts = np.arange(0, len(peaks), math.ceil(len(peaks) / MAX_COLUMNS))
    loudest = np.maximum.reduceat(peaks[:, 1], starts)
    axes.fill_between(peaks[starts, 0], -loudest, loudest, color=INK, linewidth=0.3, step="post")
    axes.set_axis_off()
