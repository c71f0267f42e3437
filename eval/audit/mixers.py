"""The real mixers on merged tokens, against their mean over draws from the supports; and the cost."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from trapezia.data.aperture.readouts import read
from trapezia.data.aperture.support import Support, points, total, translate
from trapezia.eval.audit.checks import EXACT, Check
from trapezia.eval.audit.merging import largest_gap
from trapezia.kernels.contract import ScanInputs, ScanState
from trapezia.kernels.cpu.allocator import keep_freed_memory
from trapezia.kernels.scan import scan
from trapezia.models.attention import Attention
from trapezia.models.config import ModelConfig
from trapezia.models.mamba3 import Mamba3
from trapezia.models.media import Placement, multiplied

TOKENS, DRAWS, PAIRS = 16, 5, 4  # each token's support is so many weighted points
TIMINGS = 51

_scan = partial(scan, backend="reference")


def mixer_checks(random: np.random.Generator) -> Iterator[Check]:
    weights = torch.from_numpy(random.dirichlet(np.ones(DRAWS)))
    draws = points(random.uniform(-2, 2, (PAIRS, 3)), random.uniform(0, 2, (TOKENS, DRAWS, 3)), weights)
    merged = total(draws)[None]
    # Row (a, b) of the batch has every token at its point a. Queries are then taken from the points b.
    first, second = torch.cartesian_prod(torch.arange(DRAWS), torch.arange(DRAWS)).T
    drawn, chances = draws.z.transpose(0, 1), weights[first] * weights[second]

    last_apart = torch.cat([drawn[first, :-1], drawn[second, -1:]], 1)
    attention = _revealing_attention(random)
    error = largest_gap(
        _logits(attention, read(merged, "exact"))[0], chances @ _logits(attention, last_apart)
    )
    yield Check("attention", "Attention's logits against their mean over the supports", error, most=EXACT)

    def scan_apart(inputs: ScanInputs, state: ScanState | None) -> tuple[Tensor, ScanState]:
        return _scan(inputs._replace(C=inputs.C[second * DRAWS + first]), state)

    hidden = torch.from_numpy(random.standard_normal((1, TOKENS, 16)))

    def output(mixer: Mamba3, support: Support) -> Tensor:
        return mixer(hidden, None, None, _scan, _placement(read(support, "exact")))[0][0]

    mamba = _mamba3(random, media_bias=True)
    outputs = mamba(hidden.expand(DRAWS**2, -1, -1), None, None, scan_apart, _placement(drawn[first]))[0]
    error = largest_gap(output(mamba, merged), torch.tensordot(chances, outputs, 1))
    yield Check("mamba3", "Mamba-3's output against its mean over the supports", error, most=EXACT)

    mamba = _mamba3(random, media_bias=False)
    error = largest_gap(output(mamba, merged), output(mamba, translate(merged, random.uniform(-5, 5, 3))))
    yield Check("translation", "Mamba-3 without media_bias, when all tokens move alike", error, most=EXACT)


def cost_checks() -> Iterator[Check]:
    """Queries and keys of 1,024 tokens and 12 heads of 64, in fp32. Each way makes its own tables."""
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

    for way, title, published in (("folded", "folded into", "+2.8%"), ("unfolded", "applied after", "+25%")):
        title = f"CPU time over plain RoPE, the gain {title} the rotation"
        # Timed in pairs, so that whatever else the machine is doing slows both alike.
        ratio = statistics.median(seconds(way) / seconds("plain") for _ in range(TIMINGS))
        yield Check(f"cost_{way}", title, ratio - 1, published=published, form="+.1%")


def _placement(multipliers: Tensor) -> Placement:
    return Placement(multipliers.real, multipliers.imag, torch.ones_like(multipliers.real[..., 0]))


def _randomise(mixer: nn.Module, random: np.random.Generator) -> None:
    for weight in mixer.double().requires_grad_(False).parameters():
        weight.copy_(torch.from_numpy(random.normal(0, 0.3, weight.shape)))


def _mamba3(random: np.random.Generator, media_bias: bool) -> Mamba3:
    """With rank 2, and half of the state rotary. Its output is linear in the scan's."""
    config = ModelConfig(
        d_model=16,
        d_state=4 * PAIRS,
        head_dim=8,
        mimo_rank=2,
        rope_fraction=0.5,
        out_norm=False,
        media_pairs=PAIRS,
        media_bias=media_bias,
    )
    _randomise(mixer := Mamba3(config), random)
    return mixer


def _revealing_attention(random: np.random.Generator) -> Attention:
    """One head that passes on its values unchanged. On one-hot inputs, it gives its attention weights."""
    config = ModelConfig(
        mixer="attention", d_model=TOKENS, head_dim=TOKENS, rope_fraction=0.5, media_pairs=PAIRS
    )
    _randomise(mixer := Attention(config), random)
    mixer.in_proj.weight[:-TOKENS] *= 4
    mixer.in_proj.weight[-TOKENS:] = mixer.out_proj.weight[:] = torch.eye(TOKENS)
    return mixer


def _logits(attention: Attention, multipliers: Tensor) -> Tensor:
    """The last token's logits on the others, less their mean, which softmax does not show."""
    hidden = torch.eye(TOKENS, dtype=torch.float64).expand(len(multipliers), -1, -1)
    logits = attention(hidden, None, None, _scan, _placement(multipliers))[0][:, -1, :-1].log()
    return logits - logits.mean(-1, keepdim=True)
