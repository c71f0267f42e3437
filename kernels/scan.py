"""The scan's one entry point. `contract.py` has the equations and shapes, and `backends.py` the backends."""

from typing import Any

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.kernels import fused
from trapezia.kernels.backends import BACKENDS, check_name, load_module, unsupported
from trapezia.kernels.contract import ScanInputs, ScanState, check_shapes, get_shape, with_uniform_dtypes

# `torch.compile` cannot trace an import, so these are done before any scan is compiled.
for _backend in BACKENDS.values():
    load_module(_backend.module)


def scan(
    inputs: ScanInputs, state: ScanState | None = None, *, backend: str, final_state: bool = True
) -> tuple[Tensor, Any]:
    """Run the recurrence from `state`, or from zero, and return y and the final `ScanState`.

    Without `final_state`, a fused backend does not make that state, and returns None for it.
    `backend` is a name in `BACKENDS`. `models.backend.choose_backend` resolves "auto" to one.
    """
    check_name(backend)
    chosen = BACKENDS[backend]
    check_shapes(inputs, state)
    inputs = with_uniform_dtypes(inputs)
    if state is not None:
        state = ScanState(*(tensor.to(inputs.dt.dtype) for tensor in state))
    if reason := unsupported(chosen, get_shape(inputs), inputs.x.dtype, inputs.x.device):
        raise UserError(f"The {backend} backend cannot run this scan: {reason}.")
    # Each backend sets its own precision, so autocast must not reach into it.
    with torch.autocast("cuda" if inputs.x.is_cuda else "cpu", enabled=False):
        if chosen.kernels:
            return fused.scan(backend, inputs, state, final_state)
        return load_module(chosen.module).scan(inputs, state)
