"""`probe layers`: accuracy with the phase removed in each window of consecutive layers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trapezia.errors import UserError
from trapezia.eval import plotting
from trapezia.eval.intervention_limits import bind_lengths
from trapezia.eval.interventions import removal
from trapezia.eval.job import Job, Summary, in_batches
from trapezia.eval.probes.options import LAYER_TASKS, NO_PHASE, LayersOptions, lambada_source, require_scans
from trapezia.eval.probes.questions import Question, lambada_questions, relation_questions
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.statistics import Interval, mean_interval
from trapezia.eval.subject import Subject
from trapezia.models.intervention import Intervention
from trapezia.models.language_model import LanguageModel
from trapezia.models.layers import upcast
from trapezia.tables import Table

FIGURE = "windows.svg"
MAX_LABELLED_LAYERS = 8


@dataclass(frozen=True)
class Metric:
    field: str  # of a record
    scale: float
    unit: str
    spec: str
    colours: str  # red is worse


METRICS = {
    "accuracy": Metric("correct", 100, "points", "+.2f", plotting.DIVERGING),
    "loss": Metric("nll", 1, "nats", "+.3f", f"{plotting.DIVERGING}_r"),
}

Changes = list[list[Interval]]  # by first layer, then by width − 1


def make_job(options: LayersOptions, subject: Subject) -> Job[Question]:
    """Make the job. The windows get the subject's intervention, or else removal."""
    require_scans("layers", subject.model.config)
    if not subject.model.config.rotary_pairs and subject.intervention is None:
        raise UserError(f"{NO_PHASE} to remove.", "Give a rotary checkpoint.")
    tasks, limit, batch_size = {}, options.limit, options.batch_size
    if "lambada" in options.chosen_tasks:
        source = lambada_source(options.lambada, options.encoding)
        tasks["lambada"] = lambada_questions(source, subject.tokenizer, limit)
    if "relations" in options.chosen_tasks:
        tasks["relations"] = relation_questions(options.relations or None, subject.tokenizer, limit)
    # Questions of like length share a batch, which then holds little padding.
    by_length = [sorted(task.items, key=lambda question: len(question.inputs)) for task in tasks.values()]
    return Job(
        evaluator="probe layers",
        name="probe-layers",
        protocol={"tasks": list(tasks)},
        data={
            "source": {name: task.data["source"] for name, task in tasks.items()},
            "fingerprint": fingerprint(task.data["fingerprint"] for task in tasks.values()),
        },
        batches=[
            batch
            for questions in by_length
            for batch in in_batches(((question.name, question) for question in questions), batch_size)
        ],
        measure=_measure,
        summarise=_summarise,
        limit=limit,
    )


def window_outputs(
    model: LanguageModel, tokens: Tensor, intervention: Intervention | None
) -> Iterator[tuple[range, Tensor]]:
    """Yield each window of layers with the final residual stream, (b, l, d_model), under the intervention.

    The windows come by first layer and then by width, and the last one is empty. They share the native layers
    below them, and a wider one continues from the narrower.
    """
    layers = model.config.n_layers
    below = model.embed(tokens)
    for start in range(layers):
        inside = below
        for stop in range(start + 1, layers + 1):
            inside = model.run_layers(inside, range(stop - 1, stop), intervention=intervention)
            yield range(start, stop), model.run_layers(inside, range(stop, layers))
        below = model.run_layers(below, range(start, start + 1))
    yield range(0), below


def _measure(subject: Subject, questions: list[Question]) -> list[Record]:
    model, inputs = subject.model, [question.inputs for question in questions]
    # Padding on the right reaches no earlier position.
    tokens = pad_sequence([torch.tensor(row) for row in inputs], batch_first=True).to(model.device)
    sizes = [len(question.answer) for question in questions]
    places = [
        (row, len(question.prompt) - 1 + offset, token)
        for row, question in enumerate(questions)
        for offset, token in enumerate(question.answer)
    ]
    rows, positions, targets = torch.tensor(places, device=model.device).T
    intervention = bind_lengths(subject.intervention or removal, [len(row) for row in inputs])

    records: list[Record] = [{"task": q.task, "window_correct": [], "window_nll": []} for q in questions]
    for window, hidden in window_outputs(model, tokens, intervention):
        logits = upcast(model.logits(hidden[rows, positions]))
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none").cpu().split(sizes)
        guesses = logits.argmax(-1).cpu().split(sizes)
        for record, question, loss, guess in zip(records, questions, losses, guesses, strict=True):
            correct = int(question.is_answered_by(guess.tolist(), subject.tokenizer))
            for field, value in (("correct", correct), ("nll", round(loss.sum().item(), 5))):
                if not window:
                    record[field] = value
                elif len(window) == 1:
                    record[f"window_{field}"].append([value])
                else:
                    record[f"window_{field}"][-1].append(value)
    return records


def _summarise(records: list[Record], folder: Path) -> Summary:
    data: dict[str, Any] = {
        key: {} for key in ("questions", *METRICS, *(f"{name}_change" for name in METRICS))
    }
    changes: dict[str, dict[str, Changes]] = {}
    tables = []
    for task in dict.fromkeys(record["task"] for record in records):
        questions = [record for record in records if record["task"] == task]
        data["questions"][task], changes[task] = len(questions), {}
        for name, metric in METRICS.items():
            data[name][task] = metric.scale * float(
                np.mean([question[metric.field] for question in questions])
            )
            found = changes[task][name] = _paired_changes(questions, metric)
            data[f"{name}_change"][task] = [[asdict(change) for change in widths] for widths in found]
        title = (
            f"{LAYER_TASKS[task]}, {len(questions):,} questions: native accuracy "
            f"{data['accuracy'][task]:.2f}%, loss of the answer {data['loss'][task]:.3f} nats"
        )
        tables.append(_table(title, changes[task]))
    _draw(changes, folder / FIGURE)
    return Summary(data, tables, [FIGURE])


def _paired_changes(questions: Sequence[Record], metric: Metric) -> Changes:
    native = np.array([question[metric.field] for question in questions])
    by_start = zip(*(question[f"window_{metric.field}"] for question in questions), strict=True)
    return [
        [mean_interval(paired).scaled(metric.scale) for paired in np.transpose(widths) - native]
        for widths in by_start
    ]


def _table(title: str, changes: Mapping[str, Changes]) -> Table:
    windows = {str(start): (start, 0) for start in range(len(changes["accuracy"]))} | {"all": (0, -1)}
    rows = [
        [label, *(changes[name][start][width].text(metric.spec) for name, metric in METRICS.items())]
        for label, (start, width) in windows.items()
    ]
    columns = ["layer", *(f"{name} change ({metric.unit})" for name, metric in METRICS.items())]
    return Table(
        title, columns, rows, "Intervals are 95%, paired, over questions. The figure has every window."
    )


def _draw(changes: Mapping[str, Mapping[str, Changes]], path: Path) -> None:
    with plotting.figure_file(path, height=2.9 * len(changes)) as figure:
        for panels, task in zip(
            figure.subplots(len(changes), len(METRICS), squeeze=False), changes, strict=True
        ):
            for axes, (name, metric) in zip(panels, METRICS.items(), strict=True):
                layers = len(changes[task][name])
                grid = np.full((layers, layers), np.nan)  # by width − 1, then by first layer
                for start, widths in enumerate(changes[task][name]):
                    grid[: len(widths), start] = [change.estimate for change in widths]
                largest = np.nanmax(np.abs(grid)) or 1.0
                places = np.arange(layers)
                mesh = axes.pcolormesh(
                    places, places + 1, grid, cmap=metric.colours, vmin=-largest, vmax=largest
                )
                for width, start in np.argwhere(~np.isnan(grid)) if layers <= MAX_LABELLED_LAYERS else ():
                    value = grid[width, start]
                    colour = "white" if abs(value) > 0.6 * largest else plotting.INK
                    axes.text(
                        start, width + 1, f"{value:+.2f}", ha="center", va="center", color=colour, size=7
                    )
                figure.colorbar(mesh, ax=axes, label=metric.unit)
                axes.set(
                    title=f"{LAYER_TASKS[task]}: change in {name}",
                    xlabel="First layer",
                    ylabel="Window width",
                )
                axes.locator_params(integer=True, min_n_ticks=1)
                axes.grid(False)
