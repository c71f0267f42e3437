"""Measure Aperture's algebraic claims through this project's own code, beside the published figures."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from trapezia.data.aperture.readouts import read
from trapezia.data.aperture.support import Support, boxes, intervals, points, total, translate
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.aperture.widths import widths_from_centres
from trapezia.data.media.clips import Clip, lay_out
from trapezia.errors import UserError
from trapezia.eval.published import read_published
from trapezia.kernels.contract import ScanInputs, ScanState
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.kernels.scan import scan
from trapezia.models.attention import Attention
from trapezia.models.config import ModelConfig
from trapezia.models.mamba3 import Mamba3
from trapezia.models.media import Placement, multiplied
from trapezia.tables import Table

EXACT = 1e-13  # float64's rounding, with room for sums of a few hundred terms
MIXTURES, PIECES, BANK_PAIRS = 64, 32, 16  # of the merged supports
CHAIN_BANK = (0.1, 0.3, 0.9)
CHAIN_SIZES = range(2, 18)  # intervals in a chain
TOKENS, DRAWS, MIXER_PAIRS = 16, 5, 4  # For the mixers, each token's support is `DRAWS` weighted points.
TIMINGS = 51

State = TypeVar("State")
Split = Callable[[int], int]  # how many of so many pieces go to the left branch

_scan = partial(scan, backend="reference")


@dataclass(frozen=True)
class Check:
    """One measured claim, which holds if the measurement lies between `least` and `most`."""

    key: str
    title: str
    measured: float
    least: float = -math.inf
    most: float = math.inf
    number_format: str = ".3g"

    @property
    def holds(self) -> bool:
        return self.least <= self.measured <= self.most

    @property
    def expected(self) -> str | None:
        if self.least == self.most:
            return f"{self.least:g}"
        if math.isfinite(self.least):
            return f">= {self.least:g}"
        return f"<= {self.most:g}" if math.isfinite(self.most) else None

    @property
    def published(self) -> str | None:
        return read_published("aperture")["audit"].get(self.key)

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("title", "measured", "expected", "holds", "published")}


def run_audit(seed: int = 0) -> list[Check]:
    """Measure every claim. The seed draws the supports and the mixers' weights."""
    if seed < 0:
        raise UserError(f"--seed is {seed}, and must not be negative.")
    random = np.random.default_rng(seed)
    return [*_check_merging(random), *_check_centres(random), *_check_mixers(random), *_time_gains()]


def audit_table(checks: Sequence[Check]) -> Table:
    rows = [
        (
            check.title,
            format(check.measured, check.number_format),
            check.expected or "",
            "" if check.expected is None else "yes" if check.holds else "NO",
            check.published or "",
        )
        for check in checks
    ]
    paper = read_published("aperture")["source"]
    note = (
        f'Errors are the largest absolute ones, in float64. Published: "{paper}".\n'
        "The failures of other summaries depend on the mixtures drawn, and the costs on the machine."
    )
    return Table("Aperture audit", ("Check", "Measured", "Expected", "Holds", "Published"), rows, note)


def _largest_gap(found: Tensor, wanted: Tensor | np.ndarray) -> float:
    return float((found - torch.as_tensor(wanted)).abs().nan_to_num(math.inf).max())


# What merging keeps, and what simpler summaries lose


def _check_merging(random: np.random.Generator) -> Iterator[Check]:
    splits: list[Split] = [lambda n: n // 2, lambda n: n - 1, lambda n: int(random.integers(1, n))]
    trees, normalised, quadrature = [], [], []
    for axes in (1, 2, 3):
        bank, lower = (
            random.uniform(-2, 2, (BANK_PAIRS, axes)),
            random.uniform(0, 8, (MIXTURES, PIECES, axes)),
        )
        upper, mass = lower + random.uniform(0, 4, lower.shape), random.uniform(0.1, 3, (MIXTURES, PIECES))
        pieces = boxes(bank, lower, upper, mass)
        leaves = [pieces[:, i] for i in range(PIECES)]
        direct = (pieces.z * pieces.mass.unsqueeze(-1)).sum(1) / pieces.mass.sum(1, keepdim=True)
        trees += [_largest_gap(_merge_as_tree(leaves, split, Support.__add__).z, direct) for split in splits]
        units = [(leaf.mass.unsqueeze(-1), _normalise(leaf.z)) for leaf in leaves]
        balanced, chain = (_merge_as_tree(units, split, _normalised_sum)[1] for split in splits[:2])
        normalised.append(_largest_gap(balanced, chain))
        quadrature.append(_largest_gap(leaves[0].z, _integrate_boxes(bank, lower[:, 0], upper[:, 0])))
    title = "Balanced, chained and random trees against the direct sum"
    yield Check("trees", title, max(trees), most=EXACT)
    yield Check("quadrature", "Sinc forms against quadrature", max(quadrature), most=EXACT)
    title = "Two trees that normalise at every merge, against each other"
    yield Check("normalised", title, max(normalised), least=0.01)
    title = "One (centre, width) for two intervals of {} widths"
    unequal, equal = (_summary_error(random, ratio) for ratio in (3, 1))
    yield Check("summary_unequal", title.format("unequal"), unequal, least=0.01)
    yield Check("summary_equal", title.format("equal"), equal, most=EXACT)
    yield Check("three_hours", "A batch's fp32 phase three hours in, in radians", _late_error(), most=1e-4)


def _merge_as_tree(leaves: list[State], split: Split, add: Callable[[State, State], State]) -> State:
    if len(leaves) == 1:
        return leaves[0]
    cut = split(len(leaves))
    return add(_merge_as_tree(leaves[:cut], split, add), _merge_as_tree(leaves[cut:], split, add))


def _normalise(z: Tensor) -> Tensor:
    return z / torch.linalg.vector_norm(z, dim=-1, keepdim=True)


def _normalised_sum(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Merge two (mass, direction) states in a way that forgets the norm."""
    return a[0] + b[0], _normalise(a[0] * a[1] + b[0] * b[1])


def _integrate_boxes(bank: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    nodes, weights = np.polynomial.legendre.leggauss(24)
    places = lower[..., None] + (upper - lower)[..., None] * (nodes + 1) / 2  # (n, A, nodes)
    return (np.exp(1j * bank[..., None] * places[:, None]) @ (weights / 2)).prod(-1)


def _summary_error(random: np.random.Generator, ratio: float) -> float:
    """Compare two adjacent intervals of equal mass with the one that has their centre and extent."""
    width, fastest = random.uniform(0.5, 2, 2)
    bank = torch.linspace(0, fastest, BANK_PAIRS + 1)[1:]
    mixture = total(intervals(bank, [0, width], [width, width + ratio * width]))
    summary = boxes(bank, mixture.centre - mixture.width / 2, mixture.centre + mixture.width / 2)
    return _largest_gap(read(summary, "exact"), mixture.z)


def _late_error() -> float:
    """Merge three frames late in a clip, and compare the token's phase with one reduced exactly."""
    periods, start, frame = 2.0 ** np.arange(-2, 11), 3 * 3600 + 0.123, 1 / 30
    edges = start + frame * np.arange(4)
    bank = np.pad(math.tau / periods[:, None], [(0, 0), (0, 2)])
    token = Tokens(torch.zeros(1, 1), total(intervals(bank, edges[None, :-1], edges[None, 1:])))
    media = lay_out([Clip(sound=token)], "exact").media
    assert media is not None
    wanted = math.tau * ((start + 1.5 * frame) % periods) / periods
    return float(np.abs(np.angle(media.multipliers[0] @ np.array([1, 1j]) / np.exp(1j * wanted))).max())


# What the centres of adjacent intervals cannot tell


def _check_centres(random: np.random.Generator) -> Iterator[Check]:
    widths, start = random.uniform(0.1, 1, (MIXTURES, 16)), random.uniform(-1, 1, MIXTURES)
    recovered = widths_from_centres(_make_chain(start, widths).centre[..., 0], start=start)
    title = "Widths from the centres and the left boundary"
    yield Check("width_recovery", title, _largest_gap(recovered, widths), most=EXACT)

    odd, even = CHAIN_SIZES[1::2], CHAIN_SIZES[::2]
    for key, title, known, sizes, missing in (
        ("rank_centres", "centres", None, CHAIN_SIZES, 1),
        ("rank_boundary", "centres and the left boundary", "start", CHAIN_SIZES, 0),
        ("rank_span_odd", "centres and the span, N odd", "span", odd, 0),
        ("rank_span_even", "centres and the span, N even", "span", even, 1),
    ):
        worst = max(
            (size - _observed_rank(size, known) for size in sizes), key=lambda found: abs(found - missing)
        )
        yield Check(key, f"N less the rank of {title}", worst, missing, missing)

    # The two chains have the same centres. The question is the first token's width.
    twins, answers = (
        _make_chain(np.array([0.0, -2.0]), np.array([[1.0, 5, 1, 5], [5, 1, 5, 1]])),
        np.array([1, 5]),
    )
    bound = float(np.diff(answers)[0] ** 2 / 4)
    title = "Least squared error on widths (1,5,1,5) and (5,1,5,1), reading {}"
    centre, exact = (_least_error(read(twins, readout), answers) for readout in ("centre", "exact"))
    yield Check("centre_bound", title.format("centre"), centre, least=bound - EXACT)
    yield Check("exact_reader", title.format("exact"), exact, most=EXACT)


def _make_chain(start: np.ndarray, widths: np.ndarray) -> Support:
    ends = start[:, None] + widths.cumsum(-1)
    return intervals(CHAIN_BANK, ends - widths, ends)


def _observed_rank(size: int, known: str | None) -> int:
    """Find the rank of the map from widths to the gaps between centres, plus a known "start" or "span"."""
    chains = _make_chain(
        np.zeros(size + 1), 1 + np.eye(size + 1, size)
    )  # each width raised by 1, and then none
    centres = chains.centre[..., 0]
    observed = [centres.diff()]
    if known:
        observed.append((centres[:, :1] if known == "start" else chains.upper[:, -1]) - chains.lower[:, 0])
    values = torch.cat(observed, 1)
    return int(torch.linalg.matrix_rank(values[:-1] - values[-1]))


def _least_error(multipliers: Tensor, answers: np.ndarray) -> float:
    """Find the mean squared error of the best linear reader of all the tokens' multipliers."""
    inputs = torch.view_as_real(multipliers).flatten(1).numpy()
    return float(np.mean((inputs @ np.linalg.lstsq(inputs, answers)[0] - answers) ** 2))


# The real mixers on merged tokens, against their mean over draws from the supports


def _check_mixers(random: np.random.Generator) -> Iterator[Check]:
    weights = torch.from_numpy(random.dirichlet(np.ones(DRAWS)))
    draws = points(random.uniform(-2, 2, (MIXER_PAIRS, 3)), random.uniform(0, 2, (TOKENS, DRAWS, 3)), weights)
    merged = total(draws)[None]
    # Row (a, b) of the batch has every token at its point a. Queries are then taken from the points b.
    first, second = torch.cartesian_prod(torch.arange(DRAWS), torch.arange(DRAWS)).T
    drawn, chances = draws.z.transpose(0, 1), weights[first] * weights[second]

    last_apart = torch.cat([drawn[first, :-1], drawn[second, -1:]], 1)
    attention = _make_attention(random)
    error = _largest_gap(
        _attention_logits(attention, read(merged, "exact"))[0],
        chances @ _attention_logits(attention, last_apart),
    )
    yield Check("attention", "Attention's logits against their mean over the supports", error, most=EXACT)

    def scan_apart(inputs: ScanInputs, state: ScanState | None) -> tuple[Tensor, ScanState]:
        return _scan(inputs._replace(C=inputs.C[second * DRAWS + first]), state)

    hidden = torch.from_numpy(random.standard_normal((1, TOKENS, 16)))

    def output(mixer: Mamba3, support: Support) -> Tensor:
        return mixer(hidden, None, None, _scan, _make_placement(read(support, "exact")))[0][0]

    mamba = _make_mamba3(random, media_bias=True)
    outputs = mamba(hidden.expand(DRAWS**2, -1, -1), None, None, scan_apart, _make_placement(drawn[first]))[0]
    error = _largest_gap(output(mamba, merged), torch.tensordot(chances, outputs, 1))
    yield Check("mamba3", "Mamba-3's output against its mean over the supports", error, most=EXACT)

    mamba = _make_mamba3(random, media_bias=False)
    error = _largest_gap(output(mamba, merged), output(mamba, translate(merged, random.uniform(-5, 5, 3))))
    yield Check("translation", "Mamba-3 without media_bias, when all tokens move alike", error, most=EXACT)


def _time_gains() -> Iterator[Check]:
    """Time the gain on queries and keys of 1,024 tokens and 12 heads of 64, with its tables, in fp32."""
    keep_freed_memory()  # or page faults would take most of the time
    frequencies, centres = 1e4 ** -torch.linspace(0, 1, 32), torch.arange(1024.0).view(1, -1, 1)
    widths, vectors = 1 + centres % 7, torch.ones(2, 1, 1024, 12, 64)

    def apply(way: str) -> list[Tensor]:
        angles = centres * frequencies
        plain = Placement(angles.cos(), angles.sin(), centres[..., 0])
        if way == "plain":
            return [multiplied(each, plain) for each in vectors]
        half = widths * frequencies / 2
        gain = half.sin() / half
        if way == "unfolded":
            return [multiplied(each, plain).mul(gain.repeat(1, 1, 2).unsqueeze(2)) for each in vectors]
        folded = plain._replace(real=plain.real * gain, imaginary=plain.imaginary * gain)
        return [multiplied(each, folded) for each in vectors]

    def seconds(way: str) -> float:
        started = time.process_time()
        apply(way)
        return time.process_time() - started

    for way, title in (("folded", "folded into"), ("unfolded", "applied after")):
        title = f"CPU time over plain RoPE, the gain {title} the rotation"
        # Timed in pairs, so that whatever else the machine is doing slows both alike.
        ratio = statistics.median(seconds(way) / seconds("plain") for _ in range(TIMINGS))
        yield Check(f"cost_{way}", title, ratio - 1, number_format="+.1%")


def _make_placement(multipliers: Tensor) -> Placement:
    return Placement(multipliers.real, multipliers.imag, torch.ones_like(multipliers.real[..., 0]))


def _randomise(mixer: nn.Module, random: np.random.Generator) -> None:
    for weight in mixer.double().requires_grad_(False).parameters():
        weight.copy_(torch.from_numpy(random.normal(0, 0.3, weight.shape)))


def _make_mamba3(random: np.random.Generator, media_bias: bool) -> Mamba3:
    """Make a random mixer of rank 2 with half its state rotary, whose output is linear in the scan's."""
    config = ModelConfig(
        d_model=16,
        d_state=4 * MIXER_PAIRS,
        head_dim=8,
        mimo_rank=2,
        rope_fraction=0.5,
        out_norm=False,
        media_pairs=MIXER_PAIRS,
        media_bias=media_bias,
    )
    _randomise(mixer := Mamba3(config), random)
    return mixer


def _make_attention(random: np.random.Generator) -> Attention:
    """Make one head that passes its values on unchanged, so that one-hot inputs reveal its weights."""
    config = ModelConfig(
        mixer="attention", d_model=TOKENS, head_dim=TOKENS, rope_fraction=0.5, media_pairs=MIXER_PAIRS
    )
    _randomise(mixer := Attention(config), random)
    mixer.in_proj.weight[:-TOKENS] *= 4
    mixer.in_proj.weight[-TOKENS:] = mixer.out_proj.weight[:] = torch.eye(TOKENS)
    return mixer


def _attention_logits(attention: Attention, multipliers: Tensor) -> Tensor:
    """Recover the last token's logits on the others, (b, TOKENS − 1), up to the mean that softmax hides."""
    hidden = torch.eye(TOKENS, dtype=torch.float64).expand(len(multipliers), -1, -1)
    logits = attention(hidden, None, None, _scan, _make_placement(multipliers))[0][:, -1, :-1].log()
    return logits - logits.mean(-1, keepdim=True)
