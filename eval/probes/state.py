"""`probe state`: how the state aligns with its updates and how large it grows, with and without phase."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.errors import UserError
from trapezia.eval import plotting
from trapezia.eval.books import Window
from trapezia.eval.intervention_limits import bind_lengths
from trapezia.eval.interventions import removal
from trapezia.eval.job import Job, Summary, in_batches, spread
from trapezia.eval.measures import length_label
from trapezia.eval.probes.options import NATIVE, NO_PHASE, StateOptions, require_scans
from trapezia.eval.published import read_published
from trapezia.eval.results import Record
from trapezia.eval.statistics import mean_interval
from trapezia.eval.subject import Subject
from trapezia.kernels import pieces
from trapezia.kernels.contract import Scan, ScanInputs, ScanState, get_shape, zero_state
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Intervention, Site
from trapezia.models.language_model import LanguageModel
from trapezia.models.streaming import prefill
from trapezia.tables import Table

FIGURE = "state.svg"
STATISTICS = {"cosine": "Cosine of past and update", "rms": "RMS of the state"}
COSINE_EPSILON = 1e-12
MIN_STEP = 1e-20
KEY_VALUES_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  # on a CPU, what stays in the cache


@dataclass(frozen=True)
class Trajectory:
    opening: Window
    condition: str


def make_job(options: StateOptions, subject: Subject) -> Job[Trajectory]:
    """Make the job, which follows each book natively and under the subject's intervention or else removal."""
    config, lengths, skip = subject.model.config, sorted(set(options.lengths)), options.skip
    require_scans("state", config)
    conditions: dict[str, Intervention | None] = {NATIVE: None}
    if subject.intervention_text:
        conditions[subject.intervention_text] = subject.intervention
    elif config.rotary_pairs:
        conditions["removal"] = removal
    books, openings = options.read_openings(subject.tokenizer, lengths[-1])
    chosen = spread(openings, options.limit)
    trajectories = [[(f"{name}/{one.book}", Trajectory(one, name)) for one in chosen] for name in conditions]
    return Job(
        evaluator="probe state",
        name="probe-state",
        protocol={"lengths": list(lengths), "skip": skip, "conditions": list(conditions)},
        data=books.data,
        batches=[batch for own in trajectories for batch in in_batches(own, options.batch_size)],
        measure=partial(_measure, conditions, lengths, skip),
        summarise=partial(_summarise, config, lengths, skip),
        limit=options.limit,
    )


def time_means(
    model: LanguageModel,
    tokens: Tensor,
    lengths: Sequence[int],
    skip: int,
    intervention: Intervention | None = None,
) -> Tensor:
    """Average the cosine and ‖S‖² over positions [skip, L) for each L, as (b, 2, lengths, layers, H)."""
    config, ends = model.config, torch.tensor(lengths, device=model.device)
    totals = ends.new_zeros(
        len(tokens), 2, len(lengths), config.n_layers, config.n_heads, dtype=torch.float64
    )
    intervention = bind_lengths(intervention, tokens.shape[1])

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

    def gather(name: str, field: str) -> np.ndarray:
        """Stack one condition's values of a field, (lengths, books, layers, H)."""
        books = [record[field] for record in records if record["condition"] == name]
        return np.array([[book[str(length)] for book in books] for length in lengths])

    def medians(axes: tuple[int, ...]) -> dict[str, dict[str, np.ndarray]]:
        return {
            "cosine": {name: np.median(gather(name, "cosine"), axes) for name in names},
            "rms": {name: np.median(gather(name, "square_norm"), axes) ** 0.5 for name in names},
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
    columns = ["statistic", "condition", *map(length_label, lengths)]
    _draw(by_book, medians((3,)), lengths, folder / FIGURE)
    table = Table("State statistics by length", columns, rows, note)
    return Summary(
        data, [table, *(_published_table(config, lengths) if "removal" in names else ())], [FIGURE]
    )


def _published_table(config: ModelConfig, lengths: Sequence[int]) -> list[Table]:
    """Tabulate the published figures, if their length was measured here too."""
    paper, variant = read_published("probes"), "MIMO" if config.rank > 1 else "SISO"
    rows = [
        [name, f"{own['cosine']:.3f}", f"{own['rms']:.3f}"] for name, own in paper["state"][variant].items()
    ]
    title = f"Published, official 1.5B {variant} at {length_label(paper['state_length'])}"
    note = f"Published in {paper['source']} for PG-19, and not measured here."
    return (
        [Table(title, ["condition", "cosine", "RMS"], rows, note)] if paper["state_length"] in lengths else []
    )


def _draw(
    by_book: Mapping[str, Mapping[str, np.ndarray]],
    by_layer: Mapping[str, Mapping[str, np.ndarray]],
    lengths: Sequence[int],
    path: Path,
) -> None:
    """Draw each statistic by length, from (lengths, books), and by layer, from (lengths, books, layers)."""
    with plotting.figure_file(path, height=5) as figure:
        for (over_length, over_layers), statistic in zip(figure.subplots(2, 2).T, STATISTICS, strict=True):
            for index, (name, values) in enumerate(by_book[statistic].items()):
                style = plotting.series_style(index)
                over_length.plot(lengths, values.mean(1), **style)
                over_length.plot(lengths, values, "_", color=style["color"], alpha=0.4, markersize=7)
                over_layers.plot(by_layer[statistic][name][-1].mean(0), **style)
            plotting.length_axis(over_length, lengths)
            over_length.set_title(f"{STATISTICS[statistic]}; a dash is a book")
            over_layers.set(title=f"By layer, at {length_label(lengths[-1])}", xlabel="Layer")
            over_layers.locator_params("x", integer=True, min_n_ticks=1)
        plotting.legend(figure, list(by_book["cosine"]))


# The statistics at every token, without forming the states


@dataclass(frozen=True)
class StateStatistics:
    cosine: Tensor  # (b, l, H), between P_t and U_t
    square_norm: Tensor  # (b, l, H), ‖S_t‖²


def state_statistics(scan: Scan, inputs: ScanInputs, state: ScanState | None) -> StateStatistics:
    """Compute the statistics, in float64, of the states that `scan(inputs, state)` passes through.

    With β = α(1 − λ)Δ and γ = λΔ, the state is S_t = P_t + U_t: the past P_t = αS_{t−1} and the update
    U_t = βW_{t−1} + γW_t. Every Frobenius product follows from three scalars a token:

        ‖W_t‖²    ⟨W_{t−1}, W_t⟩    ⟨P_t + βW_{t−1}, W_t⟩

    The first two come from R × R Gram matrices of keys and values. The third is one more scan on the
    model's backend, with the keys as queries and without each token's own term. That term is left
    out, and never subtracted, so strong decay costs no accuracy.
    """
    state = state or zero_state(inputs)
    with torch.autocast(inputs.x.device.type, enabled=False):
        write_square, write_overlap = _write_products(inputs, state)
        earlier_overlap = _earlier_overlap(scan, inputs, state)
    dt, trapezoid, alpha = inputs.dt.double(), inputs.trapezoid.double(), inputs.log_decay.double().exp()
    if inputs.resets is not None:
        alpha = alpha * ~inputs.resets.unsqueeze(-1)
    beta, gamma = alpha * (1 - trapezoid) * dt, trapezoid * dt

    ssm, last_write = state.ssm.double(), state.value.double().mT @ state.key.double()
    last_square = _delay(write_square, _inner(last_write, last_write))
    last_overlap = _delay(earlier_overlap + gamma * write_square, _inner(ssm, last_write))  # of S and W
    alignment = alpha * beta * last_overlap + gamma * (earlier_overlap - beta * write_overlap)  # ⟨P_t, U_t⟩
    update_square = beta**2 * last_square + 2 * beta * gamma * write_overlap + gamma**2 * write_square

    square_norm = _solve_recurrence(alpha**2, 2 * alignment + update_square, _inner(ssm, ssm)).clamp(min=0)
    past_square = alpha**2 * _delay(square_norm, _inner(ssm, ssm))
    cosine = alignment / ((past_square * update_square.clamp(min=0)).sqrt() + COSINE_EPSILON)
    return StateStatistics(cosine.clamp(-1, 1), square_norm)


def _write_products(inputs: ScanInputs, state: ScanState) -> tuple[Tensor, Tensor]:
    """Compute ‖W_t‖² and ⟨W_{t−1}, W_t⟩, each (b, l, H). Only the turn between two tokens matters."""
    batch, length, heads, _, size, _, rank, _ = get_shape(inputs)
    budget = KEY_VALUES_AT_ONCE.get(inputs.x.device.type, KEY_VALUES_AT_ONCE["cuda"])
    block = max(budget // (batch * heads * rank * size), 1)
    last_k, last_v = pieces.rotate(state.key, -state.phase), state.value
    squares, overlaps = [], []
    for start in range(0, length, block):
        part = pieces.slice_tokens(inputs, slice(start, start + block))
        k, v = pieces.per_head(part.B, part.B_bias, heads), pieces.values(part)
        turned = k if part.frequency is None else pieces.rotate(k, part.frequency * part.dt.unsqueeze(-1))
        squares.append(_inner(k @ k.mT, v @ v.mT))
        overlaps.append(_inner(_delay(k, last_k) @ turned.mT, _delay(v, last_v) @ v.mT))
        last_k, last_v = k[:, -1], v[:, -1]
    return torch.cat(squares, 1).double(), torch.cat(overlaps, 1).double()


def _earlier_overlap(scan: Scan, inputs: ScanInputs, state: ScanState) -> Tensor:
    """Compute ⟨S_t − γ_t·W_t, W_t⟩, (b, l, H).

    With λ = 0 a token is absent from its own state, and reaches later ones with the weight Δ_{t+1}.
    Scaling x restores its true weight, γ_t + (1 − λ_{t+1})·Δ_{t+1}.
    """
    x, dt = inputs.x.to(inputs.dt.dtype), inputs.dt.clamp(min=MIN_STEP)
    weight = pad((inputs.trapezoid * dt)[:, :-1] / dt[:, 1:] + (1 - inputs.trapezoid[:, 1:]), (0, 0, 0, 1))
    bare = inputs._replace(D=None, z=None, mimo_z=None, mimo_o=None, C=inputs.B, C_bias=inputs.B_bias)
    bare = bare._replace(x=x * weight.unsqueeze(-1), dt=dt, trapezoid=torch.zeros_like(dt))
    entering = state._replace(ssm=pieces.entering_state(inputs, state), value=torch.zeros_like(state.value))
    reads, _ = scan(bare, entering)
    if inputs.mimo_x is not None:
        reads = reads * inputs.mimo_x.transpose(0, 1)
    return (reads.sum(2) * x).sum(-1).double()


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-2, -1))


def _delay(series: Tensor, carried: Tensor) -> Tensor:
    """Shift a series by one token, and put `carried` first."""
    return torch.cat([carried[:, None], series[:, :-1]], 1)


def _solve_recurrence(retained: Tensor, added: Tensor, carried: Tensor) -> Tensor:
    """Solve n_t = retained_t·n_{t−1} + added_t along the tokens, by doubling the span of each entry."""
    span = 1
    while span < added.shape[1]:
        added = added + retained * pad(added[:, :-span], (0, 0, span, 0))
        retained = retained * pad(retained[:, :-span], (0, 0, span, 0), value=1.0)
        span *= 2
    return added + retained * carried[:, None]
