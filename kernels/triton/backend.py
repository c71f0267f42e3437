"""The triton backend: the functions of `fused.Kernels`, which allocate buffers and launch the kernels.

docs/reference/kernels.md has the design. At rank 1 the mimo weights may be None, and then cost nothing.
"""

import torch
from torch import Tensor

from trapezia.kernels.contract import Gradients, ScanInputs, ScanShape, ScanState
from trapezia.kernels.triton.backward_heads import Route, sum_heads
from trapezia.kernels.triton.backward_keys import KeyGradients, key_gradients
from trapezia.kernels.triton.backward_queries import QueryGradients, query_gradients
from trapezia.kernels.triton.backward_tokens import TokenGradients, WeightGradients, token_gradients
from trapezia.kernels.triton.call import Call
from trapezia.kernels.triton.decode import decode_token
from trapezia.kernels.triton.forward import scan_forward
from trapezia.kernels.triton.spans import Summaries, summarise_spans
from trapezia.kernels.triton.tables import FIELDS, Tables, fill_tables, sum_phases
from trapezia.kernels.triton.tiling import segment_count
from trapezia.kernels.triton.views import view

DECODED_CHANNELS = 16  # for each program
SUMMED_PAIRS = 32


def snapshot_size(shape: ScanShape) -> int:
    """Count the values of S and of an advance of the phase, at both ends of every segment."""
    boundaries = shape.batch * shape.heads * (segment_count(shape.length) + 1)
    return boundaries * (shape.head_dim * shape.d_state + shape.pairs)


def forward(
    inputs: ScanInputs, ssm: Tensor, phase: Tensor, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call, last_resets = Call(_with_rounded_weights(inputs)), _last_resets(inputs)
    y, final_ssm, final_phase = call.output(), _like(ssm), _like(phase)
    snapshots = call.floats(snapshot_size(call.shape) if keep else 0)
    states, advances = _split(call, snapshots) if keep else (None, call.per_head(call.segments + 1, call.T.M))
    if call.T.M:
        call.launch(sum_phases, call.each_segment, last_resets, phase.contiguous(), advances, call.length)
    tables = _tables(call, last_resets, advances, final_phase)
    start = ssm.contiguous(), _summaries(call, tables, None)
    call.walk(
        scan_forward, call.each_span, tables, *start, y, final_ssm, states, call.length, call.span_tokens
    )
    return y, final_ssm, final_phase, snapshots


def backward(
    inputs: ScanInputs, snapshots: Tensor, grad_y: Tensor, grad_ssm: Tensor, grad_phase: Tensor
) -> Gradients:
    call, last_resets = Call(_with_rounded_weights(inputs)), _last_resets(inputs)
    grad_final = grad_ssm.contiguous(), grad_phase.contiguous()
    states, advances = _split(call, snapshots)
    tables = _tables(call, last_resets, advances, _like(grad_phase))
    queries = _queries(call, tables, states, grad_y)
    keys = _keys(call, tables, queries.read, grad_final[0])
    to_B, to_C, grad_phases = _heads(call, tables, keys, queries)

    dt, frequency = inputs.dt, inputs.frequency
    tokens = TokenGradients(
        _like(dt), _like(dt), _like(dt), call.floats(*dt.shape, call.T.M), _like(grad_phase)
    )
    shares = WeightGradients(queries.D, keys.mimo_x, queries.mimo_z, queries.mimo_o)
    weights = (getattr(inputs, name) for name in WeightGradients._fields)
    totals = WeightGradients._make(None if weight is None else _like(weight) for weight in weights)
    found = last_resets, states, queries.gain, keys, grad_phases, grad_final, shares
    call.launch(token_gradients, call.each_segment, *found, tokens, totals, call.length, call.spans)

    gradients = ScanInputs(
        x=keys.x,
        B=to_B.shared,
        C=to_C.shared,
        dt=tokens.dt,
        log_decay=tokens.log_decay,
        trapezoid=tokens.trapezoid,
        frequency=None if frequency is None else tokens.frequency.sum_to_size(frequency.shape),
        B_bias=to_B.bias.sum(0),
        C_bias=to_C.bias.sum(0),
        z=queries.z,
        **totals._asdict(),
    )
    return Gradients(gradients, keys.snapshots[0], tokens.phase)


def step(inputs: ScanInputs, state: ScanState) -> tuple[Tensor, ScanState]:
    call = Call(inputs)
    y, new_state = call.output(), ScanState._make(map(_like, state))
    state = ScanState._make(tensor.contiguous() for tensor in state)
    grid = call.all_heads, -(-call.T.P // DECODED_CHANNELS)
    call.launch(decode_token, grid, state, y, new_state, DECODED_CHANNELS)
    return y, new_state


def _like(tensor: Tensor) -> Tensor:
    """Allocate a tensor like this one. Unlike that of `empty_like`, it is always contiguous."""
    return tensor.new_empty(tensor.shape)


def _with_rounded_weights(inputs: ScanInputs) -> ScanInputs:
    """Round the biases and mimo weights to x's dtype, as autocast would, so that two share a register."""
    named = ((name, getattr(inputs, name)) for name in ("B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o"))
    wide = {name: weight for name, weight in named if weight is not None and weight.dtype != inputs.x.dtype}
    rounded = {name: inputs.x.new_empty(weight.shape) for name, weight in wide.items()}
    if wide:
        torch._foreach_copy_(list(rounded.values()), list(wide.values()))  # one launch for all
    return inputs._replace(**rounded)


def _last_resets(inputs: ScanInputs) -> Tensor | None:
    if inputs.resets is None or inputs.frequency is None:
        return None
    position = torch.arange(inputs.x.shape[1], dtype=torch.int32, device=inputs.x.device)
    return torch.where(inputs.resets, position, -1).amax(1)


def _split(call: Call, snapshots: Tensor) -> tuple[Tensor, Tensor]:
    """Split the snapshots into the states and the advances of the phase."""
    size = call.all_heads * (call.segments + 1) * call.T.P * call.T.N
    return snapshots[:size], snapshots[size:]


def _tables(call: Call, last_resets: Tensor | None, advances: Tensor, final_phase: Tensor) -> Tables:
    # On [−1, 1], fp16 is eight times as precise as bf16.
    turns = call.scratch(2 * call.T.PAIRS, torch.float32 if call.T.EXACT else torch.float16)
    tables = Tables(call.scratch(FIELDS.value), turns)
    call.launch(fill_tables, call.each_segment, last_resets, advances, tables, final_phase, call.length)
    return tables


def _summaries(call: Call, tables: Tables, grad_reads: Tensor | None) -> Summaries:
    count = call.spans - 1
    summaries = Summaries(call.per_head(count, call.T.P, call.T.N), call.per_head(count))
    if count:
        grid = call.all_heads, count
        call.walk(summarise_spans, grid, tables, grad_reads, summaries, call.length, call.span_tokens)
    return summaries


def _rotated_gradient(call: Call) -> tuple[Tensor, Tensor | None]:
    """Allocate room for the tiles and units of `store_rotated_gradient`."""
    T = call.T
    if T.EXACT or not T.M:
        return call.tiles(2 * T.HALF), None
    return call.scratch(T.RANKS * 2 * T.HALF, torch.int16), call.scratch(T.RANKS)


def _queries(call: Call, tables: Tables, states: Tensor, grad_y: Tensor) -> QueryGradients:
    T, z = call.T, call.inputs.z
    out = QueryGradients(
        *_rotated_gradient(call),
        read=call.tiles(T.CHANNELS),
        gain=call.scratch(T.RANKS),
        z=None if z is None else _like(z),
        D=call.per_head(call.segments),
        mimo_z=None if z is None else _parts(call, call.inputs.mimo_z, call.segments),
        mimo_o=None if z is None else _parts(call, call.inputs.mimo_o, call.segments),
    )
    call.walk(query_gradients, call.each_segment, tables, states, view(grad_y), out, call.length)
    return out


def _keys(call: Call, tables: Tables, grad_reads: Tensor, grad_ssm: Tensor) -> KeyGradients:
    T = call.T
    out = KeyGradients(
        *_rotated_gradient(call),
        gain=call.scratch(T.RANKS),
        own=call.scratch(T.RANKS),
        later=call.scratch(T.RANKS),
        x=_like(call.inputs.x),
        mimo_x=_parts(call, call.inputs.mimo_x, call.spans),
        snapshots=call.floats(call.segments, *grad_ssm.shape),
    )
    start = grad_ssm, _summaries(call, tables, grad_reads)
    call.walk(key_gradients, call.each_span, tables, grad_reads, *start, out, call.length, call.span_tokens)
    return out


def _heads(
    call: Call, tables: Tables, keys: KeyGradients, queries: QueryGradients
) -> tuple[Route, Route, Tensor]:
    T = call.T
    chunks, width = call.shape.batch * -(-call.length // T.TOKENS), min(T.PAIRS or T.HALF, SUMMED_PAIRS)
    to_B = Route(keys.k, keys.k_units, _like(call.inputs.B), call.floats(chunks, T.H, T.R, T.N))
    to_C = Route(queries.q, queries.q_units, _like(call.inputs.C), call.floats(chunks, T.H, T.R, T.N))
    grad_phases = call.scratch(T.PAIRS)
    call.launch(
        sum_heads, (chunks, T.G, T.HALF // width), tables, to_B, to_C, grad_phases, call.length, width
    )
    return to_B, to_C, grad_phases


def _parts(call: Call, weight: Tensor | None, count: int) -> Tensor | None:
    """Allocate room for each program's share of a mimo weight's gradient."""
    return None if weight is None else call.per_head(count, call.T.R, call.T.P)
