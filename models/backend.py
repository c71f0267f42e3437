"""The scan back end for a model."""

from functools import partial

import torch

from trapezia.kernels import upstream
from trapezia.kernels.contract import ScanShape
from trapezia.kernels.damped import scan as damped
from trapezia.kernels.scan import scan
from trapezia.kernels.selection import choose_backend
from trapezia.models.config import ModelConfig
from trapezia.models.intervention import Scan

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}  # by the name of a precision


def scan_for(config: ModelConfig, backend: str, *, final_state: bool = True) -> Scan:
    if config.is_damped:
        return partial(damped.scan, backend=backend, regime=config.dynamics, overdamping=config.overdamping)
    return partial(scan, backend=backend, final_state=final_state)


def scan_shape(config: ModelConfig, batch: int = 1, length: int = 1) -> ScanShape:
    if config.mixer == "attention":
        # It has no scan. The back end still picks the loss's kernel, and a trial shows that Triton works.
        return ScanShape(batch, length, heads=2, head_dim=64, d_state=64)
    return ScanShape(
        batch,
        length,
        config.n_heads,
        config.head_dim,
        config.d_state,
        config.n_groups,
        config.rank,
        config.rotary_pairs,
    )


def backend_for(
    config: ModelConfig,
    requested: str,
    device: torch.device | str,
    dtype: torch.dtype,
    *,
    training: bool,
    resets: bool = False,
    checkpointing: bool = False,
) -> str:
    """Resolve "auto" for scans of `dtype`, or check a back end that was asked for by name."""
    shape = scan_shape(config)
    if config.is_damped:  # the back end's own scan takes the coordinates outside the pairs
        shape = shape._replace(d_state=config.d_state - 2 * config.pairs or config.d_state)
    used = {
        upstream.RESETS: resets,
        # Upstream's backward unpacks its saved tensors twice, which checkpointing forbids.
        "activation checkpointing": checkpointing,
        f"{config.dynamics} dynamics": config.dynamics != "rotary",
        f"the {config.mixer} mixer": config.mixer not in ("mamba3", "mamba2"),
    }
    needs = tuple(need for need in used if used[need])
    return choose_backend(requested, shape, dtype, torch.device(device), training=training, needs=needs)
