"""`probe perplexity`: perplexity under interventions, as ratios to the native model on the same windows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trapezia import console
from trapezia.errors import UserError
from trapezia.eval import plotting
from trapezia.eval.books import Window, WindowProtocol, read_books, select_windows
from trapezia.eval.intervention_limits import Limited, bind_lengths
from trapezia.eval.interventions import NAMES, TAIL_TOKENS, explain_inapplicable, parse_intervention
from trapezia.eval.job import Job, Summary, perplexity
from trapezia.eval.measures import length_label
from trapezia.eval.pg19 import describe_protocol, window_record
from trapezia.eval.probes.options import NATIVE, NO_PHASE, PerplexityOptions, require_scans
from trapezia.eval.published import read_published
from trapezia.eval.results import Record
from trapezia.eval.statistics import Interval, ratio_interval
from trapezia.eval.subject import Subject
from trapezia.eval.user_code import code_fingerprint
from trapezia.models.config import ModelConfig
from trapezia.models.language_model import LanguageModel
from trapezia.models.streaming import prefill, score, stream
from trapezia.tables import Table

FIGURE = "ratios.svg"

Conditions = Mapping[str, Limited | None]  # by name, with None for the native model


@dataclass(frozen=True)
class Trial:
    window: Window
    condition: str


def make_job(options: PerplexityOptions, subject: Subject) -> Job[Trial]:
    config, protocol = subject.model.config, options.make_protocol()
    seed, batch_size, limit = options.seed, options.batch_size, options.limit
    conditions = choose_conditions(options.conditions or None, config, seed)
    books = read_books(options.source, subject.tokenizer)
    batches = [
        {
            f"{name}/{window.name}": Trial(window, name)
            for name in names
            for window in windows[start : start + batch_size]
        }
        for length, windows in select_windows(books, protocol, limit).items()
        for names in _group_conditions(conditions, length - 1, protocol.scored)
        for start in range(0, len(windows), batch_size)
    ]
    code = {name: digest for name in conditions if (digest := code_fingerprint(name))}
    return Job(
        evaluator="probe perplexity",
        name="probe-perplexity",
        protocol={**describe_protocol(protocol), "conditions": list(conditions), "seed": seed, "code": code},
        data=books.data,
        batches=batches,
        measure=partial(_measure, conditions, protocol.scored),
        summarise=partial(_summarise, protocol, config, list(conditions)),
        limit=limit,
    )


def choose_conditions(texts: Sequence[str] | None, config: ModelConfig, seed: int = 0) -> Conditions:
    """Parse the named conditions, or else take all of the paper's that apply. Native comes first."""
    require_scans("perplexity", config)
    if texts is None:
        if not config.rotary_pairs:
            raise UserError(f"{NO_PHASE} to change. `trapezia eval pg19` gives its perplexity.")
        reasons = {name: explain_inapplicable(name, config) for name in NAMES}
        texts = [name for name, reason in reasons.items() if reason is None]
        for name in reasons.keys() - texts:
            console.warn(f"The condition {name} is left out: {reasons[name]}.")
    return {NATIVE: None} | {text: parse_intervention(text, config, seed) for text in texts if text != NATIVE}


def window_losses(
    model: LanguageModel, tokens: Tensor, conditions: Conditions, scored: int
) -> dict[str, list[float]]:
    """Sum each row's loss on its last `scored` tokens, by condition. `tokens` is (b, l).

    The start of the rows, which no condition changes, is run once for all of them.
    """
    inputs, length = tokens[:, :-1], tokens.shape[1] - 1
    shared = min(length - scored, *(_first_change(condition, length) for condition in conditions.values()))
    state = prefill(model, inputs[:, :shared])[1] if shared else None
    unscored = length - scored - shared
    losses = {}
    for name, condition in conditions.items():
        pieces = stream(model, inputs[:, shared:], state, intervention=bind_lengths(condition, length))
        tail = [
            hidden[:, max(0, unscored - start) :].clone()
            for start, hidden, _ in pieces
            if start + hidden.shape[1] > unscored
        ]
        nll, _ = score(model, torch.cat(tail, dim=1), tokens[:, -scored:])
        losses[name] = nll.double().sum(dim=1).tolist()
    return losses


def _first_change(condition: Limited | None, length: int) -> int:
    return length if condition is None else condition.span(length).start


def _group_conditions(conditions: Conditions, length: int, scored: int) -> list[list[str]]:
    """Group the conditions that change only a window's end with native. Every other runs alone."""
    end = length - max(scored, TAIL_TOKENS)
    late = [name for name, condition in conditions.items() if _first_change(condition, length) >= end]
    return [late, *([name] for name in conditions if name not in late)]


def _measure(conditions: Conditions, scored: int, subject: Subject, trials: list[Trial]) -> list[Record]:
    windows = {trial.window.name: trial.window.tokens for trial in trials}
    tokens = torch.from_numpy(np.stack(list(windows.values()))).long()
    wanted = {trial.condition: conditions[trial.condition] for trial in trials}
    losses = window_losses(subject.model, tokens, wanted, scored)
    rows = {name: row for row, name in enumerate(windows)}
    return [
        {"condition": trial.condition}
        | window_record(trial.window, losses[trial.condition][rows[trial.window.name]], scored)
        for trial in trials
    ]


def _summarise(
    protocol: WindowProtocol, config: ModelConfig, names: Sequence[str], records: list[Record], folder: Path
) -> Summary:
    lengths = protocol.lengths
    groups: dict[tuple[str, int], list[Record]] = {}
    for record in records:
        groups.setdefault((record["condition"], record["length"]), []).append(record)
    pooled = {name: [_pool_perplexity(groups[name, length]) for length in lengths] for name in names}
    ratios = {
        name: [_ratio_to_native(groups[name, length], groups[NATIVE, length]) for length in lengths]
        for name in names[1:]
    }
    windows = [len(groups[NATIVE, length]) for length in lengths]
    books = [len({record["book"] for record in groups[NATIVE, length]}) for length in lengths]

    def by_length(values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(map(str, lengths), values, strict=True))

    data = {
        "perplexity": {name: by_length(values) for name, values in pooled.items()},
        "ratio": {name: by_length([asdict(ratio) for ratio in found]) for name, found in ratios.items()},
        "windows": by_length(windows),
        "books": by_length(books),
    }
    rows = [
        [NATIVE, *(f"{value:,.2f}" for value in pooled[NATIVE])],
        *([name, *(ratio.text() for ratio in found)] for name, found in ratios.items()),
        [
            "windows / books",
            *(f"{count:,} / {sources:,}" for count, sources in zip(windows, books, strict=True)),
        ],
    ]
    note = (
        f"Every condition scores the last {protocol.scored} tokens of the same windows. "
        "Intervals are 95%, paired, over books."
    )
    columns = ["condition", *map(length_label, lengths)]
    tables = [Table("Native perplexity and ratios to it, by length", columns, rows, note)]
    if not ratios:
        return Summary(data, tables)
    _draw(ratios, lengths, folder / FIGURE)
    return Summary(data, tables + published_perplexity(config, names, lengths), [FIGURE])


def _pool_perplexity(windows: Sequence[Record]) -> float:
    return perplexity(sum(window["nll"] for window in windows), sum(window["tokens"] for window in windows))


def _ratio_to_native(changed: Sequence[Record], native: Sequence[Record]) -> Interval:
    differences = [window["nll"] - plain["nll"] for window, plain in zip(changed, native, strict=True)]
    tokens, books = ([window[key] for window in native] for key in ("tokens", "book"))
    return ratio_interval(differences, tokens, books).exp()


def published_perplexity(
    config: ModelConfig, conditions: Collection[str], lengths: Collection[int]
) -> list[Table]:
    """Tabulate what was published at these lengths. The list holds one table, or none."""
    paper, variant = read_published("probes"), "MIMO" if config.rank > 1 else "SISO"
    figures = paper["perplexity"][variant]
    shown = [length for length in figures[NATIVE] if length in lengths]
    rows = [
        [condition, *(f"{own[length]:.2f}" if length in own else "-" for length in shown)]
        for condition, own in figures.items()
        if condition in conditions and own.keys() & shown
    ]
    title = f"Published, official 1.5B {variant}: native perplexity and ratios to it"
    note = f"Published in {paper['source']} for PG-19, and not measured here."
    return [Table(title, ["condition", *map(length_label, shown)], rows, note)] if shown else []


def _draw(ratios: Mapping[str, Sequence[Interval]], lengths: Sequence[int], path: Path) -> None:
    with plotting.figure_file(path, height=3.8) as figure:
        axes = figure.subplots()
        axes.axhline(1, color=plotting.MUTED, linewidth=0.8)
        for index, found in enumerate(ratios.values()):
            # Side by side, so that one condition's interval does not hide another's.
            places = np.array(lengths) * 1.02 ** (index - (len(ratios) - 1) / 2)
            style = plotting.series_style(index)
            axes.plot(places, [ratio.estimate for ratio in found], **style)
            for place, ratio in zip(places, found, strict=True):
                if ratio.low is not None and ratio.high is not None:
                    axes.vlines(place, ratio.low, ratio.high, color=style["color"], linewidth=1)
        plotting.length_axis(axes, lengths)
        axes.set_xlim(lengths[0] / 1.3, lengths[-1] * 1.3)
        estimates = [1, *(ratio.estimate for found in ratios.values() for ratio in found)]
        # Two books can give an interval of many decades, which would flatten every curve.
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, min(estimates) / 1.5), min(high, max(estimates) * 1.5))
        if max(estimates) > 2:
            plotting.log_scale(axes)
        axes.set(title="Perplexity under each intervention", ylabel="Ratio to native")
        plotting.legend(figure, list(ratios))
