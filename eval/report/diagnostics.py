"""What training measured layer by layer: gradient and update norms, activations, and Mamba's time scales."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trapezia.errors import UserError
from trapezia.eval.report.arms import ABSENT, Group
from trapezia.eval.report.render import Block, Fold, Gallery
from trapezia.eval.report.runs import RunRecord
from trapezia.runs import QUANTILES, RunFolder
from trapezia.tables import Table

TITLES = {
    "grad_norm": "Gradient norm",
    "update_norm": "Update norm",
    "activation_rms": "Activation RMS",
    "dt": "Δ",
    "half_life": "Half-life (tokens)",
    "phase_step": "Phase step (radians)",
}
SHOWN_QUANTILES = (0.5, 0.05, 0.95)  # as a point's value, low and high
FIELDS = ("value", "low", "high")


@dataclass(frozen=True)
class LayerHistory:
    """The diagnostics of one arm, as means over its seeds, or those of one run that diverged.

    Args:
        values: For each quantity, (steps, layers, 3): a figure or a median, and the 5% and 95% quantiles.
            NaN stands for what was not measured or not finite.
    """

    name: str
    style: int
    steps: Sequence[int]
    tokens: Sequence[int]
    values: Mapping[str, np.ndarray]

    @property
    def last(self) -> dict[str, np.ndarray]:
        """Each quantity at the last step, as (layers, 3)."""
        return {name: each[-1] for name, each in self.values.items()}


def read_layer_histories(group: Group) -> list[LayerHistory]:
    """Read the diagnostics of each arm that has any. A diverged run stands alone, to show what went wrong."""
    pools = [(arm.name, [run for run in arm.runs if not run.divergence]) for arm in group.arms]
    pools += [(f"{run.name} (diverged)", [run]) for run in group.runs if run.divergence]
    found = (_average_runs(name, style, runs) for style, (name, runs) in enumerate(pools))
    return [history for history in found if history]


def _average_runs(name: str, style: int, runs: Sequence[RunRecord]) -> LayerHistory | None:
    measured = {run: by_step for run in runs if run.config and (by_step := _read_layers(run))}
    if not measured:
        return None
    # Seeds that lag behind are left out, since the mean is of one step of training.
    first = max(measured, key=lambda run: max(measured[run]))
    steps, shape = sorted(measured[first]), measured[first][max(measured[first])].shape
    alike = [
        own for own in measured.values() if all(step in own and own[step].shape == shape for step in steps)
    ]
    if not alike:
        return None
    mean = np.mean([[own[step] for step in steps] for own in alike], axis=0)
    values = {
        key: mean[:, :, index] for index, key in enumerate(TITLES) if np.isfinite(mean[:, :, index]).any()
    }
    return (
        LayerHistory(name, style, steps, list(map(first.history.tokens_at, steps)), values)
        if values
        else None
    )


def _read_layers(run: RunRecord) -> dict[int, np.ndarray]:
    """Read (layers, quantities, 3) for each step."""
    places = [QUANTILES.index(each) for each in SHOWN_QUANTILES]

    def pick(value: Any) -> list[Any]:
        return [value[place] for place in places] if isinstance(value, list) else [value, None, None]

    try:
        return {
            int(record["step"]): np.array(
                [[pick(layer.get(key)) for key in TITLES] for layer in record["layers"]], dtype=np.float64
            )
            for record in RunFolder(run.path).read_diagnostics()
            if record.get("layers")
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"The diagnostics in {run.path} do not hold numbers for each layer: {error}."
        raise UserError(problem, "Delete diagnostics.jsonl to report without them.") from error


def diagnostics_blocks(histories: Sequence[LayerHistory]) -> Iterator[Block]:
    # A run too short to be measured twice shows only its initialisation, for which the tables are enough.
    if drawn := [history for history in histories if history.steps[-1] > 1]:
        yield _draw_histories(drawn)
    for history in histories:
        last = history.last
        rows = [
            [str(layer), *map(_format_point, points)]
            for layer, points in enumerate(zip(*last.values(), strict=True))
        ]
        note = "Figures are means over seeds. Distributions are given as median [5%, 95%]."
        table = Table("", ("Layer", *map(TITLES.__getitem__, last)), rows, note)
        yield Fold(f"{history.name} by layer, at step {history.steps[-1]:,}", [table])


def _draw_histories(histories: Sequence[LayerHistory]) -> Gallery:
    from trapezia.eval.report import figures  # matplotlib is slow to import

    images = []
    for key, title in TITLES.items():
        by_layer, over_training = [], []
        for each in (history for history in histories if key in history.values):
            points = [[layer, *point] for layer, point in enumerate(each.last[key]) if np.isfinite(point[0])]
            by_layer.append(figures.Series(each.name, each.style, points))
            layers = (row[np.isfinite(row)] for row in each.values[key][:, :, 0])
            points = [
                [tokens, np.median(row), row.min(), row.max()]
                for tokens, row in zip(each.tokens, layers, strict=True)
                if row.size
            ]
            over_training.append(figures.Series(each.name, each.style, points))
        images += figures.line_panel(f"{title} by layer", by_layer, figures.Axis("Layer"))
        images += figures.line_panel(f"{title} over training", over_training, "tokens")
    caption = (
        "By layer, figures are of the last step measured, and a distribution is its median with the range "
        "from 5% to 95%. Over training, a line is the median layer and its band spans all the layers."
    )
    return Gallery(images, caption)


def _format_point(point: np.ndarray) -> str:
    value, low, high = (f"{each:.3g}" if math.isfinite(each) else ABSENT for each in point)
    return value if low == high == ABSENT else f"{value} [{low}, {high}]"


def history_to_json(history: LayerHistory) -> dict[str, Any]:
    """Give the figures of the last step. The runs' own files hold the rest."""
    return {
        "name": history.name,
        "step": history.steps[-1],
        **{
            key: [
                {
                    name: each if math.isfinite(each) else None
                    for name, each in zip(FIELDS, point, strict=True)
                }
                for point in points.tolist()
            ]
            for key, points in history.last.items()
        },
    }
