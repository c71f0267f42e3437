"""Draw true membership: a merged token may lie in several places, and a box would hide that."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from trapezia.data.aperture.similarity import GOLDEN
from trapezia.eval.footprints.tracing import Backdrop, Trace
from trapezia.eval.plotting import INK, WIDTH, figure_file

COLUMNS = 1200  # most steps along a time axis
FAINTEST = 0.25  # the opacity of the least share that is not nothing
SMALLEST_TEXT = 3.5  # points
MOST_LABELS = 256


def draw(path: Path, title: str, traces: dict[str, Trace], backdrop: Backdrop) -> None:
    panels: list[tuple[str, float, Callable[[SubFigure], None]]] = []  # heading, inches, and how to draw
    span = min(t.times[0, 0] for t in traces.values()), max(t.times[-1, 1] for t in traces.values())
    if picture := traces.get("picture"):
        count, size = len(picture.support), WIDTH / max(len(backdrop.frames), 2)
        panels.append(("Which token holds each patch", size + 0.3, partial(_frames, picture, backdrop, size)))
        if len(picture.times) > 1:
            across = max(12, math.ceil(2 * math.sqrt(count)))
            height = WIDTH * math.ceil(count / across) / across
            panels.append(("Where each picture token lies", height, partial(_places, picture, across)))
            panels.append(("When each picture token lies", 2.2, partial(_timeline, picture, span, None)))
    if sound := traces.get("sound"):
        panels.append(("When each sound token lies", 2.4, partial(_timeline, sound, span, backdrop.peaks)))
    heights = [height + 0.3 for _, height, _ in panels]
    with figure_file(path, height=sum(heights) + 0.3) as figure:
        figure.suptitle(title, x=0.01, ha="left", weight="bold")
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for part, (heading, _, panel) in zip(parts, panels, strict=True):
            part.suptitle(heading, x=0.01, ha="left", size="medium")
            panel(part)


def presence(owners: np.ndarray, count: int, bins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(count, bins) weight that each token has in each bin. The last two broadcast to `owners`."""
    held, width = owners >= 0, int(bins.max()) + 1
    weights = np.broadcast_to(weights, owners.shape)[held]
    return np.bincount((owners * width + bins)[held], weights, count * width).reshape(count, width)


def _colours(numbers: np.ndarray) -> np.ndarray:
    """Neighbouring numbers get hues that are far apart."""
    return hsv_to_rgb(np.stack([numbers * GOLDEN % 1, 0.9 - numbers % 2 * 0.2, 0.9 - numbers % 3 * 0.15], -1))


def _shaded(shares: np.ndarray) -> np.ndarray:
    """(tokens, bins, RGBA): each token in its colour, strongest where it has most."""
    opacity = np.where(shares > 0, FAINTEST + (1 - FAINTEST) * shares / shares.max(1, keepdims=True), 0)
    colours = np.broadcast_to(_colours(np.arange(len(shares)))[:, None], (*shares.shape, 3))
    return np.dstack([colours, opacity.clip(0, 1)])


def _frames(picture: Trace, backdrop: Backdrop, inches: float, part: SubFigure) -> None:
    side = picture.owners.shape[1]
    extent, text = (0, side, side, 0), min(8, 22 * inches / side)
    row = part.subplots(1, len(backdrop.frames), squeeze=False)[0]
    for axes, (moment, frame) in zip(row, backdrop.frames.items(), strict=True):
        owners = picture.owners[moment]
        tint = np.dstack([_colours(owners), np.full(owners.shape, 0.3)])
        tint[owners < 0] = (1, 1, 1, 0.8)
        axes.imshow(frame.pixels, extent=extent)
        axes.imshow(tint, extent=extent, interpolation="nearest")
        borders = [[(x + 1, y), (x + 1, y + 1)] for y, x in np.argwhere(np.diff(owners, axis=1))]
        borders += [[(x, y + 1), (x + 1, y + 1)] for y, x in np.argwhere(np.diff(owners, axis=0))]
        axes.add_collection(LineCollection(borders, colors="white", linewidths=0.6), autolim=False)
        if text >= SMALLEST_TEXT:
            label = {"facecolor": "black", "alpha": 0.45, "linewidth": 0, "pad": 0.5}
            for y, x in np.argwhere(owners >= 0):
                axes.text(x + 0.1, y + 0.1, str(owners[y, x]), size=text, color="white", va="top", bbox=label)
        if frame.end > frame.start:
            axes.set_title(f"{frame.start:,.2f} s", weight="normal", size="small")
        axes.set_axis_off()


def _places(picture: Trace, across: int, part: SubFigure) -> None:
    """A small copy of the frame for each token."""
    count, side = len(picture.support), picture.owners.shape[1]
    patches, seconds = np.arange(side**2).reshape(side, side), np.diff(picture.times)[..., None]
    tiles = _shaded(presence(picture.owners, count, patches, seconds + 1e-12)).reshape(count, side, side, 4)
    tiles[tiles[..., 3] == 0] = (0, 0, 0, 0.06)
    pitch = side + max(1, round(side / 3))
    sheet, axes = np.zeros((math.ceil(count / across) * pitch, across * pitch, 4)), part.subplots()
    for token, tile in enumerate(tiles):
        top, left = token // across * pitch + pitch - side, token % across * pitch
        sheet[top : top + side, left : left + side] = tile
        if count <= MOST_LABELS:
            axes.text(left - 0.5, top - 0.5, str(token), size=min(7, 110 / across), va="bottom")
    axes.imshow(sheet, interpolation="nearest")
    axes.set_axis_off()


def _timeline(trace: Trace, span: tuple[float, float], peaks: np.ndarray | None, part: SubFigure) -> None:
    if peaks is None:
        axes = part.subplots()
    else:
        above, axes = part.subplots(2, sharex=True, height_ratios=(1, 4))
        _waveform(above, peaks)
    moments, count = len(trace.times), len(trace.support)
    columns = np.arange(moments) * min(moments, COLUMNS) // moments
    sizes = np.bincount(columns)
    edges = np.append(trace.times[sizes.cumsum() - sizes, 0], trace.times[-1, 1])
    shares = presence(trace.owners, count, columns[:, None, None], 1 / sizes[columns, None, None])
    axes.pcolormesh(edges, np.arange(count + 1) - 0.5, _shaded(shares), rasterized=True)
    axes.set(xlim=span, ylim=(count - 0.5, -0.5), xlabel="Time (s)", ylabel="Token")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _waveform(axes: Axes, peaks: np.ndarray) -> None:
    starts = np.arange(0, len(peaks), math.ceil(len(peaks) / COLUMNS))
    loudest = np.maximum.reduceat(peaks[:, 1], starts)
    axes.fill_between(peaks[starts, 0], -loudest, loudest, color=INK, linewidth=0.3, step="post")
    axes.set_axis_off()
