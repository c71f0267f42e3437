"""The `mamba_ssm` backend: an adapter to upstream's fused kernels, for training.

They take λ before its sigmoid and the frequency before its π·tanh, so both are undone here. They
have no non-rotary mode and only some numbers of pairs, so the angles are padded with zeros.

Two faults of mamba-ssm 2.3.2.post1 are worked around as it is imported. Its repository has fixed both
under the same version number, and there the workarounds change nothing.
"""

import importlib
import math
import os
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.errors import UserError
from trapezia.kernels.contract import ScanInputs, ScanShape, ScanState, get_shape, state_shapes, with_defaults

SISO_KERNEL = "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined"
MIMO_KERNEL = "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo"
SISO_FORWARD = "mamba_ssm.ops.triton.mamba3.mamba3_siso_fwd"
MIMO_BUILDERS = {
    f"{MIMO_KERNEL}_fwd": ("mamba_mimo_fwd",),
    f"{MIMO_KERNEL}_bwd": ("mamba_mimo_bwd_fwd", "mamba_mimo_bwd_bwd"),
}
CHUNK_ROWS = 64
RESETS, CARRIED_STATE = "state resets", "a carried state, which inference needs"
# Keeps the inverse of a saturated activation finite.
_MARGIN = 1e-6


def unavailable(shape: ScanShape) -> str | None:
    try:
        _kernel(shape.rank)
    except Exception as error:  # a mismatched CUDA extension fails in more ways than ImportError
        return f"mamba-ssm cannot be imported ({error}); it comes with trapezia's `cuda` extra"
    return None


def unsupported(shape: ScanShape, dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a CUDA device"
    if dtype != torch.bfloat16:
        return "it computes in bf16 only"
    sizes = {"d_state": (16, 32, 64, 128, 256), "head_dim": (32, 64, 128), "rank": (1, 2, 4, 8)}
    for name, allowed in sizes.items():
        if getattr(shape, name) not in allowed:
            return f"its {name} must be one of {', '.join(map(str, allowed))}"
    if shape.rank > 1 and shape.groups not in (1, shape.heads):
        return "its MIMO backward pass takes one group of B and C, or one for each head"
    return None


def inaccuracy(shape: ScanShape) -> str | None:
    """Say why `auto` must not train this shape on these kernels, although they can run it.

    They sum rounded terms that should cancel over the whole sequence, so the error grows with the length,
    and a short trial understates it. Only the sum comes back, so the adapter cannot correct it.
    """
    if shape.pairs:
        return "its gradient of the rotary frequencies is noisy (3 to 14% off at 2,048 tokens, for SISO)"
    return None


def scan(inputs: ScanInputs, state: ScanState | None) -> tuple[Tensor, ScanState]:
    """Run the scan from a zero state.

    The state that comes back is NaN, because asking upstream for it adds work to every backward pass.
    A frequency beyond ±π has no inverse, and gives NaN too.
    """
    if state is not None or inputs.resets is not None:
        need = RESETS if state is None else CARRIED_STATE
        raise UserError(f"The mamba_ssm backend does not work with {need}. Use triton.")
    run = _siso if inputs.B.shape[2] == 1 else _mimo
    if torch.compiler.is_compiling():
        run = torch.compiler.disable(run)
    unknown = inputs.dt.new_full((), math.nan)
    return run(inputs), ScanState(*map(unknown.expand, state_shapes(get_shape(inputs))))


def _siso(inputs: ScanInputs) -> Tensor:
    pairs = get_shape(inputs).pairs
    x, z = _scale(inputs.x, inputs.mimo_x), None if inputs.z is None else _scale(inputs.z, inputs.mimo_z)
    full: Any = with_defaults(inputs)
    y = _kernel(1)(
        **_shared_arguments(full, angles=max(pairs + pairs % 2, 2)),
        Q=_interleave(full.C[:, :, 0]),
        K=_interleave(full.B[:, :, 0]),
        Q_bias=_interleave(full.C_bias[:, 0]),
        K_bias=_interleave(full.B_bias[:, 0]),
        V=x,
        Z=z,
        chunk_size=CHUNK_ROWS,
    )
    return y.unsqueeze(2) if z is None else _scale(y, inputs.mimo_o)


def _mimo(inputs: ScanInputs) -> Tensor:
    shape, full, gated = get_shape(inputs), with_defaults(inputs), inputs.z is not None
    divisor = 4 if shape.pairs <= shape.d_state // 4 else 2
    return _kernel(shape.rank)(
        **_shared_arguments(full, angles=shape.d_state // divisor),
        Q=full.C,
        K=full.B,
        Q_bias=full.C_bias,
        K_bias=full.B_bias,
        V=full.x,
        Z=full.z,
        MIMO_V=full.mimo_x,
        MIMO_Z=full.mimo_z if gated else None,
        MIMO_Out=full.mimo_o if gated else None,
        chunk_size=CHUNK_ROWS // shape.rank,
        rotary_dim_divisor=divisor,
        dtype=full.x.dtype,
    )


def _shared_arguments(inputs: ScanInputs, angles: int) -> dict[str, Tensor | None]:
    batch, length, heads = inputs.dt.shape
    frequency = inputs.dt.new_zeros(batch, length, 1, 0) if inputs.frequency is None else inputs.frequency
    angle = (frequency * ((1 - _MARGIN) / math.pi)).atanh()
    return {
        "ADT": inputs.log_decay.mT,
        "DT": inputs.dt.mT,
        "Trap": inputs.trapezoid.logit(_MARGIN).to(inputs.x.dtype).mT,
        "Angles": pad(angle, (0, angles - angle.shape[-1])).expand(-1, -1, heads, -1),
        "D": inputs.D,
    }


def _kernel(rank: int) -> Callable[..., Any]:
    name = SISO_KERNEL if rank == 1 else MIMO_KERNEL
    module = importlib.import_module(name)
    if rank == 1:
        _avoid_pipelining_on_blackwell(importlib.import_module(SISO_FORWARD))
    else:
        for builders in MIMO_BUILDERS:
            _avoid_retracing(importlib.import_module(builders))
    return getattr(module, name.rpartition(".")[2])


@cache
def _avoid_pipelining_on_blackwell(module: ModuleType) -> None:
    """Keep the SISO forward kernel to one stage on Blackwell, where more are wrong (mamba PR 997)."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 10:
        tuner = module.mamba3_siso_fwd_kernel
        tuner.configs = [config for config in tuner.configs if config.num_stages == 1]


@cache
def _avoid_retracing(module: ModuleType) -> None:
    """Cache the MIMO kernels. TileLang would trace for seconds at each call, whose size symbols are new."""
    for name in MIMO_BUILDERS[module.__name__]:
        setattr(module, name, _cache_by_text(getattr(module, name)))


def _cache_by_text(build: Callable[..., Any]) -> Callable[..., Any]:
    """Cache a builder by the text of its arguments, in which a symbol prints as its name."""
    kernels: dict[str, Any] = {}

    def cached(*args: Any, **options: Any) -> Any:
        key = repr((args, options))
        if key not in kernels:
            kernels[key] = build(*args, **options)
        return kernels[key]

    return cached


def _interleave(vectors: Tensor) -> Tensor:
    """Reorder our pairs (i, i + N/2) into the SISO kernel's (2i, 2i + 1)."""
    return vectors.unflatten(-1, (2, -1)).mT.flatten(-2)


def _scale(tensor: Tensor, weight: Tensor | None) -> Tensor:
    """Apply a mimo weight, which the SISO kernel lacks, and which at rank 1 is a plain scale."""
    return tensor if weight is None else (tensor * weight[:, 0]).to(tensor.dtype)
