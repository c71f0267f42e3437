"""How the state lines up with its updates, and how large it grows, with and without the phase."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.eval import plotting
from trapezia.eval.books import Books, Window
from trapezia.eval.intervention_limits import ending_at
from trapezia.eval.interventions import removal
from trapezia.eval.job import Job, Summary, in_batches, spread
from trapezia.eval.probes.openings import openings
from trapezia.eval.probes.options import NATIVE, NO_PHASE, require_scans
from trapezia.eval.probes.published import published_state
from trapezia.eval.probes.state_statistics import state_statistics
from trapezia.eval.results import Record
from trapezia.eval.statistics import mean_interval
from trapezia.eval.subject import Subject
from trapezia.kernels.contract import ScanInputs, ScanState
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Intervention, Scan, Site
from trapezia.models.language_model import LanguageModel
from trapezia.models.streaming import prefill
from trapezia.tables import Table

FIGURE = "state.svg"
STATISTICS = {"cosine": "Cosine of past and update", "rms": "RMS of the state"}


@dataclass(frozen=True)
class Trajectory:
    opening: Window
    condition: str


def state_job(
    books: Books,
    subject: Subject,
    lengths: Sequence[int],
    skip: int,
    batch_size: int = 1,
    limit: int | None = None,
) -> Job[Trajectory]:
    """Native, and under the subject's intervention or else removal. `lengths` ascend, from above `skip`."""
    config = subject.model.config
    require_scans("state", config)
    conditions: dict[str, Intervention | None] = {NATIVE: None}
    if subject.intervention_text:
        conditions[subject.intervention_text] = subject.intervention
    elif config.rotary_pairs:
        conditions["removal"] = removal
    chosen = spread(openings(books, lengths[-1]), limit)
    trajectories = [[(f"{name}/{one.book}", Trajectory(one, name)) for one in chosen] for name in conditions]
    return Job(
        evaluator="probe state",
        name="probe-state",
        protocol={"lengths": list(lengths), "skip": skip, "conditions": list(conditions)},
        data=books.data,
        batches=[batch for of_condition in trajectories for batch in in_batches(of_condition, batch_size)],
        measure=partial(_measure, conditions, lengths, skip),
        summarise=partial(_summarise, config, lengths, skip),
        limit=limit,
    )


def time_means(
    model: LanguageModel,
    tokens: Tensor,
    lengths: Sequence[int],
    skip: int,
    intervention: Intervention | None = None,
) -> Tensor:
    """The cosine and ‖S‖² averaged over [skip, L) for each L: (b, 2, lengths, layers, H)."""
    config, ends = model.config, torch.tensor(lengths, device=model.device)
    totals = ends.new_zeros(
        len(tokens), 2, len(lengths), config.n_layers, config.n_heads, dtype=torch.float64
    )
    intervention = ending_at(intervention, tokens.shape[1])

    def watch(
        scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        position = site.positions[0]

        # The intervention is handed this scan, so the statistics are those of what it really runs.
        def watched(part: ScanInputs, before: ScanState | None) -> tuple[Tensor, ScanState]:
            nonlocal position
            start, position = position, position + part.x.shape[1]
            if position > skip:
                found = state_statistics(scan, part, before)
                places = torch.arange(start, position, device=ends.device)
                counted = (places >= skip) & (places < ends.unsqueeze(-1))
                totals[..., site.layer, :] += counted.double() @ torch.stack(
                    [found.cosine, found.square_norm], 1
                )
            return scan(part, before)

        result = (
            watched(inputs, state) if intervention is None else intervention(watched, inputs, state, site)
        )
        if position != site.positions[0] + inputs.x.shape[1]:
            raise UserError(
                "State statistics need an intervention that scans each token once, and this one does not. "
                "Try removal, reversal or shuffle."
            )
        return result

    prefill(model, tokens, intervention=watch)
    return totals / (ends - skip)[:, None, None]


def _measure(
    conditions: Mapping[str, Intervention | None],
    lengths: Sequence[int],
    skip: int,
    subject: Subject,
    trajectories: list[Trajectory],
) -> list[Record]:
    tokens = torch.from_numpy(np.stack([one.opening.tokens for one in trajectories])).long()
    means = time_means(subject.model, tokens, lengths, skip, conditions[trajectories[0].condition])
    return [
        {
            "condition": one.condition,
            "book": one.opening.book,
            "cosine": _by_length(lengths, cosine),
            "square_norm": _by_length(lengths, square_norm),
        }
        for one, (cosine, square_norm) in zip(trajectories, means.tolist(), strict=True)
    ]


def _by_length(lengths: Sequence[int], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(map(str, lengths), values, strict=True))


def _summarise(
    config: ModelConfig, lengths: Sequence[int], skip: int, records: list[Record], folder: Path
) -> Summary:
    names = list(dict.fromkeys(record["condition"] for record in records))

    def gathered(name: str, field: str) -> np.ndarray:
        """(lengths, books, layers, H)."""
        books = [record[field] for record in records if record["condition"] == name]
        return np.array([[book[str(length)] for book in books] for length in lengths])

    def medians(axes: tuple[int, ...]) -> dict[str, dict[str, np.ndarray]]:
        return {
            "cosine": {name: np.median(gathered(name, "cosine"), axes) for name in names},
            "rms": {name: np.median(gathered(name, "square_norm"), axes) ** 0.5 for name in names},
        }

    by_book, books = medians((2, 3)), len(records) // len(names)
    data: dict[str, Any] = {"books": books, "skip": skip, "change": {}}
    rows = []
    for statistic, label in zip(STATISTICS, ("cosine", "RMS"), strict=True):
        found = by_book[statistic]
        data[statistic] = {name: _by_length(lengths, found[name].mean(1).tolist()) for name in names}
        rows += [[label, name, *(f"{mean:.4f}" for mean in found[name].mean(1))] for name in names]
        for name in names[1:]:
            changes = [mean_interval(paired) for paired in found[name] - found[NATIVE]]
            data["change"][statistic] = _by_length(lengths, [asdict(change) for change in changes])
            rows.append([label, "change", *(change.text("+.4f") for change in changes)])
    note = f"Means from position {skip:,}, the median over all heads, then the mean over books ({books})."
    note += " Intervals are 95%, paired, over books." if names[1:] else f" {NO_PHASE} to remove."
    columns = ["statistic", "condition", *map(plotting.length_label, lengths)]
    _draw(by_book, medians((3,)), lengths, folder / FIGURE)
    table = Table("State statistics by length", columns, rows, note)
    return Summary(data, [table, *(published_state(config, lengths) if "removal" in names else ())], [FIGURE])


def _draw(
    by_book: Mapping[str, Mapping[str, np.ndarray]],
    by_layer: Mapping[str, Mapping[str, np.ndarray]],
    lengths: Sequence[int],
    path: Path,
) -> None:
    """Each statistic by length, from (lengths, books), and by layer, from (lengths, books, layers)."""
    with plotting.figure_file(path, height=5) as figure:
        for (over_length, over_layers), statistic in zip(figure.subplots(2, 2).T, STATISTICS, strict=True):
            for index, (name, values) in enumerate(by_book[statistic].items()):
                style = plotting.series_style(index)
                over_length.plot(lengths, values.mean(1), **style)
                over_length.plot(lengths, values, "_", color=style["color"], alpha=0.4, markersize=7)
                over_layers.plot(by_layer[statistic][name][-1].mean(0), **style)
            plotting.length_axis(over_length, lengths)
            over_length.set_title(f"{STATISTICS[statistic]}; a dash is a book")
            over_layers.set(title=f"By layer, at {plotting.length_label(lengths[-1])}", xlabel="Layer")
            over_layers.locator_params("x", integer=True, min_n_ticks=1)
        plotting.legend(figure, list(by_book["cosine"]))
