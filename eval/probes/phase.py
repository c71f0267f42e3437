"""`probe phase`: how far each rotary pair turns over a book, and the oscillator that it amounts to."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.eval import plotting
from trapezia.eval.books import Window
from trapezia.eval.closed_forms import Oscillator
from trapezia.eval.job import Job, Summary
from trapezia.eval.probes.options import NO_PHASE, PhaseOptions, require_scans
from trapezia.eval.results import Record
from trapezia.eval.subject import Subject
from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.models.intervention import Site
from trapezia.models.language_model import LanguageModel
from trapezia.models.streaming import prefill, stream
from trapezia.tables import Table

CYCLE = 2 * math.pi
TRAVEL_PERCENTILES = (10, 50, 99)
TRACED_CYCLES = 3
TRACES_FIGURE, DISTRIBUTIONS_FIGURE = "travel.svg", "oscillators.svg"
MAX_DOTS = 200  # in a layer; more would hide the box and swell the file
QUANTITIES = {
    "half_life": "Half-life (tokens)",
    "period": "Period (tokens)",
    "damping_ratio": "Damping ratio",
}
QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}


class Channel(NamedTuple):
    layer: int
    head: int
    pair: int


class Totals(NamedTuple):
    decay: np.ndarray  # (layers, H), Σ aΔ
    travel: np.ndarray  # (layers, H, M), Σ|θ|
    span: np.ndarray  # (layers, H, M), the range of the unwrapped phase, which starts from 0


def make_job(options: PhaseOptions, subject: Subject) -> Job[Window]:
    """Make the job, over the opening of one book: by default the first that is long enough."""
    require_scans("phase", subject.model.config)
    length = options.length
    books, openings = options.read_openings(subject.tokenizer, length)
    eligible = {opening.book: opening for opening in openings}
    book = min(eligible) if options.book is None else options.book
    if book not in eligible:
        raise UserError(
            f"{books.name} has no book {book} of {length:,} tokens. Counting from 0, those that are long "
            f"enough begin with {', '.join(map(str, list(eligible)[:8]))}."
        )
    return Job(
        evaluator="probe phase",
        name="probe-phase",
        protocol={"length": length, "book": book},
        data=books.data,
        batches=[{str(book): eligible[book]}],
        measure=lambda subject, windows: [_measure(subject, window) for window in windows],
        summarise=_summarise,
    )


def phase_totals(model: LanguageModel, tokens: Tensor) -> Totals:
    """Sum each channel's decay and travel over one row of tokens, (1, l)."""
    config = model.config
    zeros = partial(torch.zeros, config.n_layers, config.n_heads, dtype=torch.float64, device=model.device)
    decay = zeros()
    travel, phase, lowest, highest = (zeros(config.rotary_pairs) for _ in range(4))

    def watch(
        scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        layer = site.layer
        decay[layer] -= inputs.log_decay[0].double().sum(0)
        if inputs.frequency is not None:
            steps = _angles(inputs)
            travel[layer] += steps.abs().sum(0)
            path = phase[layer] + steps.cumsum(0)
            lowest[layer] = lowest[layer].minimum(path.amin(0))
            highest[layer] = highest[layer].maximum(path.amax(0))
            phase[layer] = path[-1]
        return scan(inputs, state)

    prefill(model, tokens, intervention=watch)
    return Totals(*(total.cpu().numpy() for total in (decay, travel, highest - lowest)))


def select_channels(totals: Totals) -> dict[int, Channel]:
    """Among the channels that complete a cycle, pick the one nearest to each percentile of travel."""
    cycling = totals.span >= CYCLE
    by_travel = np.argwhere(cycling)[totals.travel[cycling].argsort(kind="stable")].tolist()
    percentiles = TRAVEL_PERCENTILES if by_travel else ()
    return {share: Channel(*by_travel[round(share / 100 * (len(by_travel) - 1))]) for share in percentiles}


def trace_channels(model: LanguageModel, tokens: Tensor, channels: Sequence[Channel]) -> list[np.ndarray]:
    """Follow each channel's unwrapped phase until it has spanned `TRACED_CYCLES` cycles."""
    steps: list[list[Tensor]] = [[] for _ in channels]

    def watch(
        scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        for (layer, head, pair), found in zip(channels, steps, strict=True):
            if layer == site.layer:
                found.append(_angles(inputs)[:, head, pair].to("cpu", copy=True))
        return scan(inputs, state)

    for _ in stream(model, tokens, intervention=watch):
        paths = [torch.cat(found).cumsum(0).numpy() for found in steps]
        spans = [
            np.maximum.accumulate(path.clip(min=0)) - np.minimum.accumulate(path.clip(max=0))
            for path in paths
        ]
        if all(span[-1] >= TRACED_CYCLES * CYCLE for span in spans):
            break
    return [
        path[: span.searchsorted(TRACED_CYCLES * CYCLE) + 1] for path, span in zip(paths, spans, strict=True)
    ]


def _angles(inputs: ScanInputs) -> Tensor:
    """Return the angle θ that each token of the first row turns by, (l, H, M)."""
    assert inputs.frequency is not None
    return inputs.frequency[0].double() * inputs.dt[0].double().unsqueeze(-1)


def _measure(subject: Subject, window: Window) -> Record:
    tokens = torch.from_numpy(window.tokens).long().unsqueeze(0)
    totals = phase_totals(subject.model, tokens)
    chosen = select_channels(totals)
    paths = trace_channels(subject.model, tokens, list(chosen.values())) if chosen else []
    traces = [
        {
            "percentile": share,
            **channel._asdict(),
            "travel": totals.travel[channel],
            "phase": path.round(5).tolist(),
        }
        for (share, channel), path in zip(chosen.items(), paths, strict=True)
    ]
    listed = {name: total.tolist() for name, total in totals._asdict().items()}
    return {"book": window.book, "tokens": window.length, **listed, "traces": traces}


def _summarise(records: list[Record], folder: Path) -> Summary:
    [record] = records
    decay, travel, span = (np.array(record[name]) for name in Totals._fields)
    pairs = Oscillator(decay[..., None] / record["tokens"], travel / record["tokens"])
    names = QUANTITIES if span.size else ["half_life"]
    values = {name: getattr(pairs, name).reshape(len(decay), -1) for name in names}
    quantiles = {name: [_quantiles(layer) for layer in layers] for name, layers in values.items()}
    data: dict[str, Any] = {
        "book": record["book"],
        "tokens": record["tokens"],
        "channels": span.size,
        "cycling_channels": int((span >= CYCLE).sum()),
        **quantiles,
        "traces": [
            {key: value for key, value in trace.items() if key != "phase"} for trace in record["traces"]
        ],
    }

    columns = ["layer", *(QUANTITIES[name].lower() for name in values)]
    rows = [
        [str(layer), *map(_format_quantiles, found)]
        for layer, found in enumerate(zip(*quantiles.values(), strict=True))
    ]
    note = "Median [10th, 90th percentile], from each channel's mean decay and mean |θ| a token. "
    if span.size:
        columns.append("complete a cycle")
        rows = [[*row, f"{(layer >= CYCLE).mean():.0%}"] for row, layer in zip(rows, span, strict=True)]
        note += f"{data['cycling_channels']:,} of {span.size:,} channels complete a cycle."
    else:
        note += f"{NO_PHASE}: no travel, period or damping ratio."
    title = f"Oscillators by layer, over the first {record['tokens']:,} tokens of book {record['book']}"

    _draw_distributions(
        {QUANTITIES[name]: layers for name, layers in values.items()}, folder / DISTRIBUTIONS_FIGURE
    )
    figures = [DISTRIBUTIONS_FIGURE]
    if record["traces"]:
        _draw_traces(record["traces"], folder / TRACES_FIGURE)
        figures.insert(0, TRACES_FIGURE)
    return Summary(data, [Table(title, columns, rows, note)], figures)


def _quantiles(values: np.ndarray) -> dict[str, float | None]:
    """Take the quantiles. None stands for infinity, which is the period of a pair that never turns."""
    with np.errstate(invalid="ignore"):
        found = np.quantile(values, list(QUANTILES.values())).tolist()
    return {
        name: value if math.isfinite(value) else None for name, value in zip(QUANTILES, found, strict=True)
    }


def _format_quantiles(quantiles: dict[str, float | None]) -> str:
    low, median, high = (
        "∞" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
        for value in quantiles.values()
    )
    return f"{median} [{low}, {high}]"


def _draw_traces(traces: Sequence[Mapping[str, Any]], path: Path) -> None:
    with plotting.figure_file(path, height=0.5 + 1.5 * len(traces)) as figure:
        panels = figure.subplots(len(traces), squeeze=False)[:, 0]
        for axes, trace in zip(panels, traces, strict=True):
            lines = axes.plot(np.stack([np.cos(trace["phase"]), np.sin(trace["phase"])], 1), linewidth=1)
            axes.set(ylim=(-1.1, 1.1), yticks=(-1, 0, 1), xmargin=0)
            axes.locator_params("x", integer=True, min_n_ticks=1)
            axes.set_title(
                f"{trace['percentile']}th percentile of travel, {trace['travel']:,.0f} rad: "
                f"layer {trace['layer']}, head {trace['head']}, pair {trace['pair']}"
            )
        panels[-1].set_xlabel("Token")
        plotting.legend(figure, ["cos φ", "sin φ"], lines)


def _draw_distributions(quantities: Mapping[str, np.ndarray], path: Path) -> None:
    """Draw a panel for each (layers, channels) array. Boxes span 25% to 75%, and whiskers 10% to 90%."""
    with plotting.figure_file(path, height=0.5 + 1.6 * len(quantities)) as figure:
        panels = figure.subplots(len(quantities), sharex=True, squeeze=False)[:, 0]
        for axes, (label, values) in zip(panels, quantities.items(), strict=True):
            layers = [layer[np.isfinite(layer) & (layer > 0)] for layer in values]
            for place, layer in enumerate(layers if values.shape[1] <= MAX_DOTS else ()):
                spread = place + np.linspace(-0.2, 0.2, len(layer) + 2)[1:-1]
                axes.plot(spread, layer, ".", color=plotting.COLOURS[0], alpha=0.6, markersize=6, mew=0)
            axes.boxplot(
                layers,
                positions=range(len(layers)),
                widths=0.5,
                whis=(10, 90),
                showfliers=False,
                manage_ticks=False,
                medianprops={"color": plotting.COLOURS[1], "linewidth": 1.5},
            )
            axes.set_title(label)
            if any(len(layer) for layer in layers):
                plotting.log_scale(axes)
        panels[-1].set(xlabel="Layer", xlim=(-0.5, len(layers) - 0.5))
        panels[-1].locator_params("x", integer=True, min_n_ticks=1)
