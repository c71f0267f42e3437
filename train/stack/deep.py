"""The logits of one Mamba-3 model of any depth at the ends of short rows, with only the work that they need.

The rows are not padded. The first layer's projections are computed once for each symbol, and the last layer
reads only where there is an answer. This is `LanguageModel.forward` in another order, and a test holds
the two to the same loss and gradients.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, silu, softplus

from trapezia.data.batch import Batch
from trapezia.kernels.rows import RowInputs, Rows, mix_rows, normalise
from trapezia.models.config import ModelConfig
from trapezia.models.layers import NORM_EPSILON
from trapezia.models.mamba3 import compute_decay_rate, projection_sizes
from trapezia.train.stack.shortcut import EMBEDDING, Part, Weights, compute_pair_transitions

BLOCK_TOKENS = 6000  # at once, which bounds the memory


def split_deep(config: ModelConfig, batches: Sequence[Batch]) -> Iterator[Part]:
    """Split each run's batch into blocks of about `BLOCK_TOKENS`."""
    for run, batch in enumerate(batches):
        for rows, answers in pack_rows(batch):
            yield Part(slice(run, run + 1), answers[None], partial(compute_deep_logits, config, rows=rows))


def pack_rows(batch: Batch) -> Iterator[tuple[Rows, Tensor]]:
    assert batch.sizes is not None
    blocks = min(len(batch), max(round(batch.sizes.sum() / BLOCK_TOKENS), 1))
    for rows in np.array_split(np.arange(len(batch)), blocks):
        sizes = batch.sizes[rows]
        symbols = batch.inputs[rows][np.arange(batch.inputs.shape[1]) < sizes[:, None]]
        starts, answers = np.append(0, sizes.cumsum()), batch.targets[rows, sizes - 1]
        yield Rows(torch.from_numpy(starts), torch.from_numpy(symbols)), torch.from_numpy(answers)


def compute_deep_logits(config: ModelConfig, weights: Weights, rows: Rows) -> Tensor:
    """Compute the logits at the rows' ends, (1, padded vocabulary, rows), from a stack of one run."""
    own = {name: weight.squeeze(0) for name, weight in weights.items()}
    hidden = own[EMBEDDING]  # It has an entry for each symbol now, and after the first layer for each token.
    for layer in range(config.n_layers):
        prefix = f"backbone.layers.{layer}."
        block = {
            name.removeprefix(prefix).removeprefix("mixer."): weight
            for name, weight in own.items()
            if name.startswith(prefix)
        }
        if layer == config.n_layers - 1:
            ends = rows.entries[rows.starts[1:] - 1]
            mixed = _mix(config, block, _norm(hidden), rows, ends)
            hidden = embedding(ends, hidden)
        else:
            mixed = _mix(config, block, _norm(hidden), rows)
            hidden = hidden if layer else embedding(rows.entries, hidden)
            rows = rows._replace(entries=torch.arange(len(hidden)))
        hidden = torch.addmm(hidden, mixed.flatten(1), block["out_proj.weight"].T)
    head = own[EMBEDDING if config.tie_embeddings else "lm_head.weight"] * own["backbone.norm_f.weight"]
    return (head @ _norm(hidden).T).unsqueeze(0)


def _mix(
    config: ModelConfig, weights: Weights, normed: Tensor, rows: Rows, ends: Tensor | None = None
) -> Tensor:
    """Give the gated output of every token, or only of the entries `ends`, from (entries, d_model)."""
    heads, order = (config.n_heads, config.head_dim), _put_pairs_first(config)
    sizes = projection_sizes(config)
    to_z, to_x, to_B, to_C, to_rest = (weights["in_proj.weight"] * weights["norm.weight"]).split(
        [*sizes[:4], sum(sizes[4:])]
    )
    asking = normed if ends is None else embedding(ends, normed)
    gate = silu(linear(asking, to_z)).unflatten(1, heads)
    dt, decay, trapezoid, angle = linear(normed, to_rest).split(sizes[4:], 1)
    dt, rate = softplus(dt + weights["dt_bias"]), compute_decay_rate(config, decay.contiguous())
    own = trapezoid.contiguous().sigmoid() * dt
    _, transition = compute_pair_transitions(config, rate[None], dt[None], angle[None].contiguous())
    inputs = RowInputs(
        # For a few reads it is cheaper to project the sum of the inputs than each of them.
        x=linear(normed, to_x).unflatten(1, heads) if ends is None else normed.unsqueeze(1),
        gate=gate if ends is None else None,
        B=_norm(linear(normed, to_B[order])),
        C=_norm(linear(asking, to_C[order])),
        own=own,
        rest=dt - own,
        log_decay=-rate * dt,
        transition=None if transition is None else transition.squeeze(0),
        gains=torch.stack([weights["B_norm.weight"], weights["C_norm.weight"]])[:, order],
        biases=torch.stack([weights["B_bias"], weights["C_bias"]]).squeeze(2)[..., order],
        D=weights["D"],
    )
    if ends is None:
        return mix_rows(inputs, rows)
    sums = mix_rows(inputs, rows, last_only=True)
    return torch.einsum("rhd,hpd->rhp", sums, to_x.unflatten(0, heads)) * gate


def _put_pairs_first(config: ModelConfig) -> Tensor:
    halves = torch.arange(config.d_state).view(2, -1)
    return torch.cat([halves[:, : config.pairs].flatten(), halves[:, config.pairs :].flatten()])


def _norm(x: Tensor) -> Tensor:
    return normalise(x, NORM_EPSILON)
