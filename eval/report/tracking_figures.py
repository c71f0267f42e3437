"""The figures of the state-tracking report, each with a panel for every task."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.lines import Line2D

from trapezia.eval import plotting
from trapezia.eval.report.render import Gallery, Image
from trapezia.eval.report.tracking_sweeps import SUCCESS, Sweep

SweepsByTask = Mapping[str, Sequence[Sweep]]
SPREAD = 0.3  # A model's seeds lie within this share of a row from its middle, so that equal scores all show.


def draw_seeds(tasks: SweepsByTask) -> Gallery:
    """Draw a strip of every seed's test score for each model."""
    models = _list_models(tasks)
    with plotting.styled_figure(height=1.3 + 0.36 * len(models)) as figure:
        panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
        for (task, own), axes in zip(tasks.items(), panels, strict=True):
            axes.axvspan(SUCCESS, 105, color=plotting.RULE, zorder=0)
            for sweep in own:
                row = models.index(sweep.model)
                colour = plotting.series_style(row)["color"]
                places = row + np.linspace(-SPREAD, SPREAD, len(sweep.seeds) + 2)[1:-1]
                for trial, place in zip(sweep.seeds, places, strict=True):
                    marker = "x" if trial.score is None else "o"
                    fill = "none" if trial.is_tuning else colour
                    axes.plot(trial.score or 0, place, marker, color=colour, markerfacecolor=fill)
                axes.plot([sweep.median] * 2, [row - 0.4, row + 0.4], color=plotting.INK, linewidth=1)
            axes.set(title=task, xlabel="Scaled accuracy", xlim=(min(-8, axes.get_xlim()[0]), 105))
            axes.grid(visible=False, axis="y")
        panels[0].set(yticks=range(len(models)), yticklabels=models, ylim=(len(models) - 0.5, -0.5))
        trials = [trial for own in tasks.values() for sweep in own for trial in sweep.seeds]
        keys = {"a seed": _make_key("o"), "median": _make_key("|", markersize=10)}
        if any(trial.is_tuning for trial in trials):
            keys["a seed that chose the rate"] = _make_key("o", markerfacecolor="none")
        if any(trial.score is None for trial in trials):
            keys["diverged"] = _make_key("x")
        plotting.legend(figure, list(keys), list(keys.values()))
        image = Image("Every seed's scaled accuracy", plotting.render(figure))
    return Gallery([image], "Every seed at each model's rate. Those in the shade succeed.", wide=True)


def draw_by_length(tasks: SweepsByTask) -> Gallery:
    """Draw each model's mean scaled accuracy against the length of the samples."""
    models = _list_models(tasks)
    with plotting.styled_figure() as figure:
        panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
        for (task, own), axes in zip(tasks.items(), panels, strict=True):
            for sweep in own:
                style = plotting.series_style(models.index(sweep.model))
                axes.plot(list(sweep.by_length), list(sweep.by_length.values()), **style)
            trained = max(sweep.config["task.last_length"] for sweep in own)
            axes.axvspan(0, trained, color=plotting.RULE, zorder=0)
            axes.set(title=task, xlabel="Length", xlim=(0, None))
        panels[0].set_ylabel("Scaled accuracy")
        plotting.legend(figure, models)
        image = Image("Scaled accuracy against length", plotting.render(figure))
    return Gallery([image], "The mean over the seeds. The shaded lengths were trained on.", wide=True)


def _list_models(tasks: SweepsByTask) -> list[str]:
    return list(dict.fromkeys(sweep.model for own in tasks.values() for sweep in own))


def _make_key(marker: str, markersize: float = 4, markerfacecolor: str = plotting.INK) -> Line2D:
    return Line2D([], [], linestyle="", marker=marker, color=plotting.INK, ms=markersize, mfc=markerfacecolor)
