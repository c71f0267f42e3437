"""Scans over two symbols, for a stack of one-layer models on the CPU. `train/stack/shortcut.py` uses them.

In one layer, all that a token gives the scan follows from its symbol. A read is then a weighted sum of very
few distinct values, and these kernels find the weights without ever forming a state.

Shapes use S runs, H heads, M pairs, and Q = rows · reads for the reads of a run.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.kernels.cpu.backend import VECTOR
from trapezia.kernels.cpu.library import call

WORD_SYMBOLS = 6  # that `carry_queries` passes at once; also in words.h


class Reads(NamedTuple):
    """Where each run reads its own rows."""

    words: Tensor  # (S, rows, length) uint8, from `encode_words`
    ends: Tensor  # (S, rows, reads) int64, positions in the row


def encode_words(symbols: np.ndarray, size: int) -> np.ndarray:
    """Number the word of up to `size` symbols that ends at each position of (rows, length) bits.

    In binary, its number is a 1 and then its symbols from the latest back. It is shorter at a row's start.
    """
    flat = symbols.astype(np.uint8).ravel()
    words = flat + np.uint8(2)
    for age in range(1, size):
        words += words
        words[age:] += flat[:-age]
    words = words.reshape(symbols.shape)
    for place in range(min(size - 1, symbols.shape[1])):
        words[:, place] >>= size - 1 - place  # drops the end of the row before
    return words


def carry_queries(transitions: Tensor, keys: Tensor, queries: Tensor, reads: Reads) -> Tensor:
    """Carry each read's query back through its row, and sum what it reads of each earlier token's key.

    Args:
        transitions: (S, symbol, H, 2, 2, M), the matrix F that a token applies to each pair of the state.
        keys: (S, next symbol, symbol, H, 2, M), a token's key with its weight, which the next token affects.
        queries: (S, symbol, H, 2, M).
        reads: With words of `WORD_SYMBOLS`.

    Returns:
        (S, symbol at the end T, H, symbol s, Q): the sum of queryᵀ·F_T…F_{t+1}·key_t over the t < T that
        hold s. It is zero under the symbol that the read does not end in.
    """
    # An edge takes a query from a token to the one before: 2 coordinates in, and those and 2 sums out.
    turns = transitions.unsqueeze(2).expand(-1, -1, 2, -1, -1, -1, -1)
    sums = (turns * keys.unsqueeze(-3)).sum(-2, keepdim=True) * torch.eye(2).view(2, 1, 1, 2, 1)
    edges = torch.cat([turns, sums], -2).view(len(keys), 4, keys.shape[3], 8, -1)
    return _CarryQueries.apply(edges, queries, reads)


def sum_decays(log_decay: Tensor, reads: Reads, size: int) -> Tensor:
    """Sum α_{t+1}…α_T over the t ≤ T at which each word of up to `size` symbols ends.

    `log_decay` is (S, H, symbol), and the result is (S, H, Q, the word's number).
    """
    return _SumDecays.apply(log_decay, reads, 2 << size)


class _CarryQueries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Tensor, queries: Tensor, reads: Reads) -> Tensor:
        runs, _, heads, _, pairs = queries.shape
        edges, queries = (pad(tensor, (0, -pairs % VECTOR)).contiguous() for tensor in (edges, queries))
        out = queries.new_zeros(runs, 2, heads, 2, reads.ends[0].numel())
        ctx.sizes, ctx.reads = _list_sizes(reads, heads, pairs), reads
        call("queries_forward", ctx.sizes, (*reads, edges, queries, out, None, None))
        ctx.save_for_backward(edges, queries)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grads = list(map(torch.zeros_like, inputs := ctx.saved_tensors))
        call("queries_backward", ctx.sizes, (*ctx.reads, *inputs, grad_out.contiguous(), *grads))
        return *(grad[..., : ctx.sizes[-1]] for grad in grads), None


class _SumDecays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_decay: Tensor, reads: Reads, words: int) -> Tensor:
        (runs, heads, _), alpha = log_decay.shape, log_decay.exp().contiguous()
        out = alpha.new_zeros(runs, heads, reads.ends[0].numel(), words)
        ctx.sizes, ctx.reads, ctx.alpha = _list_sizes(reads, heads, 0), reads, alpha
        call("decays_forward", ctx.sizes, (*reads, alpha, None, out, None, None))
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad = torch.zeros_like(ctx.alpha)
        call("decays_backward", ctx.sizes, (*ctx.reads, ctx.alpha, None, grad_out.contiguous(), grad, None))
        return grad, None, None


def _list_sizes(reads: Reads, heads: int, pairs: int) -> tuple[int, ...]:
    runs, rows, length = reads.words.shape
    return runs, heads, rows, length, reads.ends.shape[-1], pairs
