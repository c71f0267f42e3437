"""The one conformance suite that every backend passes."""

import torch

from trapezia.kernels.conformance import TOLERANCE, Problem, errors
from trapezia.kernels.contract import ScanShape


def problem(length=70, rank=1, fraction=0.5, batch=1, heads=2, head_dim=16, d_state=32, groups=1, **options):
    pairs = int(d_state * fraction) // 2
    return Problem(ScanShape(batch, length, heads, head_dim, d_state, groups, rank, pairs), **options)


def _cases(kind, rank):
    # Chunks are 16, 32 or 64 tokens, and snapshots are taken at multiples of those.
    for length in (1, 2, 15, 16, 17, 31, 33, 63, 64, 65):
        yield f"length-{length}", problem(length, rank, initial_state=True)
    yield "ragged", problem(277, rank, heads=1, initial_state=True, resets=True)
    yield "long-memory", problem(530, rank, heads=1, initial_state=True, dt_range=(1e-3, 1e-2))
    for fraction in (0, 0.25, 0.5, 1):
        yield f"fraction-{fraction}", problem(rank=rank, fraction=fraction, final_state=False)
    yield "resets", problem(rank=rank, batch=2, initial_state=True, resets=True)
    yield "reset-on-one-token", problem(1, rank, batch=2, initial_state=True, resets=True)
    yield "groups", problem(40, rank, heads=4, groups=2)
    yield "per-head-frequency", problem(rank=rank, per_head_frequency=True)
    yield "ungated", problem(rank=rank, gated=False)
    yield "bare", problem(rank=rank, fraction=0, gated=False, weights=False)
    yield "strided", problem(rank=rank, strided=True, initial_state=True, resets=True)
    yield "odd-sizes", problem(37, rank + 2 * (kind == "siso"), 0.3, heads=3, head_dim=20, d_state=22)
    yield "strong-decay", problem(rank=rank, decay_range=(1e-4, 1e4), initial_state=True)
    yield "no-decay", problem(rank=rank, decay_range=(1e-4, 1e-4))
    yield "large-steps", problem(rank=rank, dt_range=(1e-2, 50.0), decay_range=(1e-4, 1.0))
    yield "tiny-steps", problem(rank=rank, dt_range=(1e-7, 1e-5))
    yield "paper-head", problem(rank=rank, heads=1, head_dim=64, d_state=128)
    yield "bf16", problem(rank=rank, dtype=torch.bfloat16, initial_state=True, resets=True)


CASES = {
    f"{kind}-{name}": case for kind, rank in (("siso", 1), ("mimo", 4)) for name, case in _cases(kind, rank)
}


def assert_conforms(backend, case, device="cpu"):
    lowered = case.dtype != torch.float32
    with torch.autocast(torch.device(device).type, case.dtype if lowered else None, enabled=lowered):
        found = errors(backend, case, device)
    wrong = {name: error for name, error in found.items() if not error <= TOLERANCE[case.dtype]}
    assert not wrong, f"{backend}: {wrong}"
