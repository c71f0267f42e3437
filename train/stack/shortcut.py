"""The logits of a stack of one-layer models on rows of two symbols, without running them token by token.

All that comes before the scan depends on the symbol alone, or in Mamba-2 on the last few symbols, so it is
computed once for each. The scan's output is a weighted sum of those few values, and `kernels/words.py` finds
the weights. All that comes after the scan runs only where there is an answer to give.

This is `LanguageModel.forward` in another order, and a test holds the two to the same loss and gradients.
Shapes use S runs, Q answers in a run's batch, H heads, P head size and N state size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad, rms_norm, silu, softplus

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.kernels.damped.scan import compute_transitions
from trapezia.kernels.words import WORD_SYMBOLS, Reads, carry_queries, encode_words, sum_decays
from trapezia.models.config import ModelConfig
from trapezia.models.layers import NORM_EPSILON
from trapezia.models.mamba3 import compute_decay_rate, compute_frequency, projection_sizes

Weights = Mapping[str, Tensor]  # by the model's own names, each with the runs along a new first axis
BLOCK, MIXER = "backbone.layers.0.", "backbone.layers.0.mixer."
EMBEDDING = "backbone.embedding.weight"
BLOCK_ROWS = 512  # of each run at once, which bounds the memory


class Part(NamedTuple):
    """Some rows of some runs' batches, which are computed together."""

    runs: slice
    answers: Tensor  # (S, Q), or NO_LOSS
    compute_logits: Callable[[Weights], Tensor]  # (S, padded vocabulary, Q), from those runs' weights


class Questions(NamedTuple):
    """Each run's batch, as the shortcut takes it."""

    reads: Reads
    last: Tensor  # (S, Q), the symbol at each read
    answers: Tensor  # (S, Q), or NO_LOSS


class Common(NamedTuple):
    """What lies around the mixer, and is the same for every kind."""

    embedded: Tensor  # (S, symbol, d_model)
    projected: Tensor  # (S, symbol, the rows of in_proj)
    head: Tensor  # (S, padded vocabulary, d_model), with the final norm's gain
    last: Tensor  # (S, symbol, Q), one-hot


class Shortcut(NamedTuple):
    """One mixer's way from its projections to the logits."""

    word_size: Callable[[ModelConfig], int]  # of the words in its `Reads`
    finish: Callable[[ModelConfig, Weights, Common, Reads], Tensor]


def split_shallow(config: ModelConfig, batches: Sequence[Batch], *, every_prefix: bool) -> Iterator[Part]:
    """Split the runs' batches into blocks of `BLOCK_ROWS` rows of every run."""
    for start in range(0, len(batches[0]), BLOCK_ROWS):
        blocks = {id(batch): batch[start : start + BLOCK_ROWS] for batch in batches}
        questions = _stack_batches(
            config, [blocks[id(batch)] for batch in batches], every_prefix=every_prefix
        )
        yield Part(slice(None), questions.answers, partial(_compute_logits, config, questions=questions))


def _stack_batches(config: ModelConfig, batches: Sequence[Batch], *, every_prefix: bool) -> Questions:
    """Stack one batch for each run. They have equally many rows, and several runs may share one."""
    size = SHORTCUTS[config.mixer].word_size(config)
    distinct = {id(batch): batch for batch in batches}
    rows, length = len(batches[0]), max(batch.inputs.shape[1] for batch in batches)
    words = np.full((len(distinct), rows, length), 2, np.uint8)  # padded with a word of one symbol
    ends, last, answers = np.zeros((3, len(distinct), rows, length if every_prefix else 1), np.int64)
    answers[:] = NO_LOSS
    for number, batch in enumerate(distinct.values()):
        assert batch.sizes is not None
        width = batch.inputs.shape[1]
        words[number, :, :width] = encode_words(batch.inputs, size)
        places = np.arange(width)[None] if every_prefix else batch.sizes[:, None] - 1
        at, own = (np.arange(rows)[:, None], places), (number, slice(None), slice(places.shape[1]))
        ends[own], last[own], answers[own] = places, batch.inputs[at], batch.targets[at]
    order = [list(distinct).index(id(batch)) for batch in batches]
    tensors = [torch.from_numpy(array[order]) for array in (words, ends, last, answers)]
    return Questions(Reads(*tensors[:2]), tensors[2].flatten(1), tensors[3].flatten(1))


def _compute_logits(config: ModelConfig, weights: Weights, questions: Questions) -> Tensor:
    """Compute each run's logits at its reads, (S, padded vocabulary, Q)."""
    embedded = weights[EMBEDDING][:, :2]
    projected = weights[MIXER + "in_proj.weight"].bmm(_norm(embedded, weights[BLOCK + "norm.weight"]).mT).mT
    head = weights[EMBEDDING if config.tie_embeddings else "lm_head.weight"]
    head = head * weights["backbone.norm_f.weight"].unsqueeze(1)
    last = torch.stack([1 - questions.last, questions.last], 1).float()
    return SHORTCUTS[config.mixer].finish(
        config, weights, Common(embedded, projected, head, last), questions.reads
    )


def _finish_mamba3(config: ModelConfig, weights: Weights, common: Common, reads: Reads) -> Tensor:
    """Mamba-3 is linear after its scan, so the residual stream stays a mix of a few vectors."""
    outputs, sums = _run_mamba3(config, weights, common.projected, reads)
    vectors = weights[MIXER + "out_proj.weight"].bmm(outputs.mT) + pad(common.embedded.mT, (0, sums.shape[1]))
    vectors, mix = vectors.double(), torch.cat([common.last, sums], 1).double()  # The products may cancel.
    mean_square = (vectors.mT.bmm(vectors).bmm(mix) * mix).sum(1, keepdim=True) / config.d_model
    return (common.head.double().bmm(vectors).bmm(mix) * (mean_square + NORM_EPSILON).rsqrt()).float()


def _run_mamba3(config: ModelConfig, weights: Weights, projected: Tensor, reads: Reads) -> tuple[Tensor, ...]:
    """Give the (S, 2 + 4·H, H·P) vectors that the gated output is made of, and the (S, 4·H, Q) mix of them.

    The first two vectors are what each symbol reads of itself. They are not in the mix, being always whole.
    """
    H, P = config.n_heads, config.head_dim
    z, x, B, C, dt, decay, trapezoid, angle = projected.split(projection_sizes(config), -1)
    keys, queries = (
        _norm(vectors, weights[f"{MIXER}{name}_norm.weight"]).unsqueeze(2)
        + weights[f"{MIXER}{name}_bias"].transpose(1, 2)
        for name, vectors in (("B", B), ("C", C))
    )  # (S, symbol, H, N)
    dt = softplus(dt + weights[MIXER + "dt_bias"].unsqueeze(1))
    own = trapezoid.sigmoid() * dt
    later = own.unsqueeze(1) + (dt - own).unsqueeze(2)  # (S, next symbol, symbol, H)
    same_token = (queries * keys).sum(-1) * own + weights[MIXER + "D"].unsqueeze(1)
    keys, queries = _merge_plain_coordinates(keys, queries, config.pairs)
    transitions = _compute_transitions(config, compute_decay_rate(config, decay), dt, angle)
    sums = carry_queries(transitions, later[..., None, None] * keys.unsqueeze(1), queries, reads)
    gate, x = silu(z).unflatten(-1, (H, P)), x.unflatten(-1, (H, P))
    earlier = gate[:, :, None, None] * (x[:, None, None] * torch.eye(H).view(H, 1, H, 1))
    outputs = torch.cat([same_token.unsqueeze(-1) * x * gate, earlier.flatten(1, 3)], 1)
    return outputs.flatten(2), sums.flatten(1, 3)


def _merge_plain_coordinates(keys: Tensor, queries: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
    """Turn (S, symbol, H, N) into (S, symbol, H, 2, pairs + 1), with the same products of queries and keys.

    The coordinates that only decay become one last pair. Its key holds the products with both symbols'
    queries, and its query picks one.
    """
    sizes = [pairs, keys.shape[-1] // 2 - pairs]
    (keys, plain_keys), (queries, plain) = (
        each.unflatten(-1, (2, -1)).split(sizes, -1) for each in (keys, queries)
    )
    products = (plain_keys.unsqueeze(3) * plain.transpose(1, 2).unsqueeze(1)).sum((-2, -1)).unsqueeze(-1)
    picks = torch.eye(2).view(2, 1, 2, 1).expand_as(products)
    return torch.cat([keys, products], -1), torch.cat([queries, picks], -1)


def _compute_transitions(config: ModelConfig, rate: Tensor, dt: Tensor, angle: Tensor) -> Tensor:
    """Give each symbol's 2×2 transition for each pair, (S, symbol, H, 2, 2, pairs + 1)."""
    alpha, moving = compute_pair_transitions(config, rate, dt, angle)
    plain = alpha * torch.eye(2).unsqueeze(-1)
    return plain if moving is None else torch.cat([moving, plain], -1)


def compute_pair_transitions(
    config: ModelConfig, rate: Tensor, dt: Tensor, angle: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Give α, (b, l, H, 1, 1, 1), and each pair's matrix, (b, l, H, 2, 2, pairs), if there are pairs."""
    frequency = compute_frequency(config, angle, dt)
    rate, dt = rate.unsqueeze(-1), dt.unsqueeze(-1)
    alpha = (-rate * dt).exp()[..., None, None]
    if frequency is None:
        return alpha, None
    if config.is_damped:
        return alpha, compute_transitions(rate, dt, frequency, config.dynamics, config.overdamping)
    # The scan turns keys and queries forwards, which is to turn the state backwards.
    cos, sin = (turn := frequency * dt).cos(), turn.sin()
    return alpha, alpha * torch.stack([cos, sin, -sin, cos], -2).unflatten(-2, (2, 2))


def _finish_mamba2(config: ModelConfig, weights: Weights, common: Common, reads: Reads) -> Tensor:
    """Mamba-2 normalises its scan's output, so that is formed. W counts the convolution's words."""
    inner, H, N, last = config.d_inner, config.n_heads, config.d_state, common.last
    z, mixed, dt = common.projected.split([inner, inner + 2 * N, H], -1)
    spelling = _spell_words(config.conv_width)
    taps = weights[MIXER + "conv1d.weight"].permute(0, 3, 2, 1) * mixed.unsqueeze(1)
    convolved = silu(spelling.flatten(1) @ taps.flatten(1, 2) + weights[MIXER + "conv1d.bias"].unsqueeze(1))
    x, B, C = convolved.split([inner, N, N], -1)  # (S, W, ...)
    dt = softplus(dt + weights[MIXER + "dt_bias"].unsqueeze(1)).mT  # (S, H, symbol)
    decays = sum_decays(-weights[MIXER + "A_log"].exp().unsqueeze(-1) * dt, reads, config.conv_width)

    word = one_hot(reads.words.gather(-1, reads.ends).flatten(1).long(), len(spelling)).float()  # (S, Q, W)
    scores = (word @ (C @ B.mT)).unsqueeze(1) * (dt @ spelling[:, -1].T).unsqueeze(2)
    mix = torch.addcmul(weights[MIXER + "D"][..., None, None] * word.unsqueeze(1), decays, scores)
    y = (x.mT.unflatten(1, (H, -1)) @ mix.mT).flatten(1, 2) * (silu(z).mT @ last)  # (S, H·P, Q)
    out_proj = weights[MIXER + "out_proj.weight"] * weights[MIXER + "norm.weight"].unsqueeze(1)
    hidden = torch.baddbmm(out_proj @ y * _inverse_rms(y), common.embedded.mT, last)
    return common.head @ hidden * _inverse_rms(hidden)


SHORTCUTS = {
    "mamba3": Shortcut(lambda _config: WORD_SYMBOLS, _finish_mamba3),
    "mamba2": Shortcut(lambda config: config.conv_width, _finish_mamba2),
}


@cache
def _spell_words(size: int) -> Tensor:
    """Give the one-hot symbols of each numbered word, (words, size, 2), with the latest last."""
    spelling = torch.zeros(2 << size, size, 2)
    for number in range(2, 2 << size):
        for age, symbol in enumerate(f"{number:b}"[1:]):
            spelling[number, -1 - age, int(symbol)] = 1
    return spelling


def _inverse_rms(x: Tensor) -> Tensor:
    """Give the scale by which a norm multiplies each column of (S, width, Q)."""
    return ((x * x).sum(1, keepdim=True) / x.shape[1] + NORM_EPSILON).rsqrt()


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=NORM_EPSILON) * gain.unsqueeze(1)
