"""The gated delta rule of Gated DeltaNet (Yang, Kautz and Hatamizadeh, arXiv 2412.06464).

Each head keeps an (N, P) state S. A token decays it, corrects what it holds under the key k towards the value
v, and reads along q:

    u_t = β_t (v_t − α_t S_{t−1}ᵀ k_t)      S_t = α_t S_{t−1} + k_t u_tᵀ      y_t = S_tᵀ q_t / √N

`chunked_delta_rule` computes this in torch on any device. On CUDA, `delta_rule` uses the kernels of
flash-linear-attention (fla) once they have agreed with it.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from trapezia.console import warn
from trapezia.kernels.packed import HALF_DTYPES, document_bounds, passes_trial, trial_resets

CHUNK = 64
FLA_LARGEST_KEY = 256


class DeltaInputs(NamedTuple):
    """The inputs of l tokens, for H heads."""

    q: Tensor  # (b, l, H, N), of unit length
    k: Tensor  # (b, l, H, N), of unit length
    v: Tensor  # (b, l, H, P)
    log_decay: Tensor  # (b, l, H), log α, in fp32 or better
    beta: Tensor  # (b, l, H), from 0 to 1
    resets: Tensor | None = None  # (b, l), true where S is cleared before the token


def delta_rule(inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Continue from a (b, H, N, P) state. Return y, like v, and the new state in fp32 or better."""
    if inputs.v.is_cuda and inputs.v.dtype in HALF_DTYPES and inputs.v.shape[1] > 1:
        return torch.compiler.disable(_delta_rule_on_cuda)(inputs, state)
    return chunked_delta_rule(inputs, state)


# In torch


def chunked_delta_rule(inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` a chunk at a time, in fp32 or better."""
    wide = torch.promote_types(inputs.v.dtype, torch.float32)
    q, k, v, log_decay, beta = (tensor.to(wide) for tensor in inputs[:5])
    rows, length, heads, keys = k.shape
    state = v.new_zeros(rows, heads, keys, v.shape[-1]) if state is None else state.to(wide)
    widened = DeltaInputs(q / math.sqrt(keys), k, v, log_decay, beta, inputs.resets)
    with torch.autocast(v.device.type, enabled=False):
        y, state = (_run_token if length == 1 else _run_chunks)(widened, state)
    return y.to(inputs.v.dtype), state


def _run_token(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, beta = (tensor[:, 0] for tensor in inputs[:5])
    decay = log_decay.exp() if inputs.resets is None else log_decay.exp().masked_fill(inputs.resets.bool(), 0)
    state = decay[..., None, None] * state
    update = beta[..., None, None] * (v.unsqueeze(-2) - k.unsqueeze(-2) @ state)
    state = state + k.unsqueeze(-1) * update
    return (q.unsqueeze(-2) @ state).transpose(1, 2), state


def _run_chunks(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    length = inputs.v.shape[1]
    size = min(CHUNK, length)

    def split(tensor: Tensor) -> Tensor:
        """Turn (b, l, H, D) into (chunks, b, H, size, D). The padding neither decays nor writes."""
        padded = pad(tensor, (0, 0, 0, 0, 0, -length % size))
        return padded.unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v = map(split, inputs[:3])
    log_decay, beta = (split(tensor.unsqueeze(-1)) for tensor in (inputs.log_decay, inputs.beta))
    causal = torch.ones(size, size, dtype=torch.bool, device=v.device).tril()
    # Each span is summed by itself: a difference of running sums would lose a slow decay after a fast one.
    spans = (log_decay * causal.tril(-1)).cumsum(-2)
    entering = log_decay.cumsum(-2).exp()  # what each token keeps of the state that enters its chunk
    if inputs.resets is not None:
        document = split(inputs.resets[..., None, None].long()).cumsum(-2)
        causal, entering = causal & (document == document.mT), entering * (document == 0)
    decay = spans.exp() * causal  # from token j, a column, to token i, a row

    # A token's u depends on the earlier ones of its chunk through a triangular system, which is solved here
    # for all chunks at once: u = written − erased · S, where S enters the chunk.
    system, sides = beta * decay * (k @ k.mT), beta * torch.cat([v, entering * k], -1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    written, erased = solved.split([v.shape[-1], k.shape[-1]], -1)
    reads, leaving = decay * (q @ k.mT), decay[..., -1:, :] * k.mT

    outputs = []
    for parts in zip(written, erased, entering * q, reads, leaving, entering[..., -1:, :], strict=True):
        own_written, own_erased, own_queries, own_reads, own_leaving, kept = parts
        updates = own_written - own_erased @ state
        outputs.append(own_queries @ state + own_reads @ updates)
        state = kept * state + own_leaving @ updates
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2), state


# On fla's kernels


def run_packed(
    kernel: Callable[..., tuple[Tensor, Tensor]], inputs: DeltaInputs, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute `delta_rule` with a kernel that has the arguments of fla's `chunk_gated_delta_rule`.

    It knows no resets. So the rows are laid end to end, and each document is a sequence with its own state.
    """
    tensors = dict(zip(("q", "k", "v", "g", "beta"), inputs[:5], strict=True))
    if inputs.resets is None:
        return kernel(**tensors, initial_state=state, output_final_state=True)
    rows, length = inputs.resets.shape
    bounds = document_bounds(inputs.resets)
    firsts = torch.searchsorted(bounds, length * torch.arange(rows + 1, device=bounds.device))
    if state is not None:
        continued = state.masked_fill(inputs.resets[:, 0, None, None, None].bool(), 0)
        state = state.new_zeros(len(bounds) - 1, *state.shape[1:]).index_copy(0, firsts[:-1], continued)
    packed = {name: tensor.flatten(0, 1).unsqueeze(0) for name, tensor in tensors.items()}
    y, states = kernel(**packed, initial_state=state, output_final_state=True, cu_seqlens=bounds)
    return y.reshape(inputs.v.shape), states[firsts[1:] - 1]


def fla_delta_rule(inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return run_packed(chunk_gated_delta_rule, inputs, state)


def _delta_rule_on_cuda(inputs: DeltaInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    v = inputs.v
    trusted = trusts_fla(v.shape[2], inputs.k.shape[3], v.shape[3], v.dtype, v.device)
    return (fla_delta_rule if trusted else chunked_delta_rule)(inputs, state)


@cache
def trusts_fla(heads: int, keys: int, values: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether fla is installed, and agrees with the torch form at these sizes. If not, say so once."""
    if find_spec("fla") is None:
        warn("Gated DeltaNet runs in plain torch, which is slower. For its kernels, install trapezia[fla].")
        return False
    if keys > FLA_LARGEST_KEY:
        warn(f"Gated DeltaNet runs in plain torch, since fla takes no d_state above {FLA_LARGEST_KEY}.")
        return False
    cases = partial(draw_trial_cases, heads, keys, values, dtype, device)
    return passes_trial("flash-linear-attention", fla_delta_rule, chunked_delta_rule, cases, dtype, device)


def draw_trial_cases(
    heads: int, keys: int, values: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[DeltaInputs, Tensor | None]]:
    """Draw arguments with and without resets and a state, since a kernel is compiled for each case."""
    resets = trial_resets(device)
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    q, k = (normalize(normal(*resets.shape, heads, keys), dim=-1).to(device, dtype) for _ in range(2))
    v = normal(*resets.shape, heads, values).to(device, dtype)
    log_decay = -(normal(*resets.shape, heads) - 4).exp().to(device)
    beta = normal(*resets.shape, heads).sigmoid().to(device)
    state = normal(len(resets), heads, keys, values).to(device)
    inputs = [DeltaInputs(q, k, v, log_decay, beta, each) for each in (None, resets)]
    return [(each, carried) for each in inputs for carried in (None, state)]
