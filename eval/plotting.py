"""The style that all figures share. Nothing here touches pyplot or leaves matplotlib changed.

with figure_file(folder / "ratios.svg") as figure:
    axes = figure.subplots()
    axes.plot(lengths, ratios, **series_style(0))
    length_axis(axes, lengths)
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from trapezia.eval.measures import length_label
from trapezia.files import atomic_file

# Okabe and Ito's colours, less the yellow that is lost on white. Markers tell series apart in grey.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
INK, MUTED, RULE = "#1f2933", "#616e7c", "#e4e7eb"
SEQUENTIAL, DIVERGING = "cividis", "RdBu"  # colour maps
WIDTH = 7.2  # inches
CHARACTERS_PER_INCH = 13

STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa5b1",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "image.cmap": SEQUENTIAL,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4,
    "savefig.dpi": 200,
    "svg.hashsalt": "trapezia",  # the same data gives the same file
    "text.color": INK,
    "text.parse_math": False,  # a run may be called "$5 or $10"
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}


@contextmanager
def styled_figure(width: float = WIDTH, height: float = 3.2) -> Iterator[Figure]:
    """A figure in the shared style. Draw it and save it inside the block."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # a user's matplotlibrc may ask for LaTeX
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from")
        yield Figure(figsize=(width, height))


@contextmanager
def figure_file(path: Path, width: float = WIDTH, height: float = 3.2) -> Iterator[Figure]:
    """A styled figure that is saved when the block ends, as the path's .svg, .png or .pdf."""
    with styled_figure(width, height) as figure:
        yield figure
        content = render(figure, path.suffix.removeprefix("."))
    with atomic_file(path) as draft:
        draft.write_bytes(content)


def render(figure: Figure, kind: str = "svg") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def series_style(index: int) -> dict[str, Any]:
    """Keyword arguments of `plot` for a series; 56 series pass before one repeats."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def legend(figure: Figure, labels: Sequence[str], handles: Sequence[Artist] | None = None) -> None:
    """One legend under the figure. Without handles, label i stands for `series_style(i)`."""
    if handles is None:
        handles = [Line2D([], [], **series_style(index)) for index in range(len(labels))]
    # Matplotlib hides labels that begin with an underscore, so they are set afterwards.
    room = int(CHARACTERS_PER_INCH * figure.get_figwidth())
    columns = max(1, min(len(labels), room // (max(map(len, labels)) + 8)))
    box = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(label)


def length_axis(axes: Axes, lengths: Sequence[int], unit: str = "tokens") -> None:
    """A logarithmic x axis with a tick at each context length."""
    axes.set_xscale("log")
    axes.set_xticks(lengths, [length_label(length) for length in lengths])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(f"Context length ({unit})")


def log_scale(axes: Axes, which: str = "y") -> None:
    """Use this for `set_yscale("log")`, whose own labels are mathtext and would show as source.

    Call it after plotting: the ticks depend on the range of the data.
    """
    axes.set(**{f"{which}scale": "log"})
    axis = axes.yaxis if which == "y" else axes.xaxis
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(
        LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 8 * low else "all")
    )
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axis.set_minor_formatter(NullFormatter())
