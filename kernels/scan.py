"""The scan's one entry point. `contract` has the equations and shapes."""

from typing import Any

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.kernels import chunked, fused, reference, upstream
from trapezia.kernels.backends import check_name, unsupported
from trapezia.kernels.contract import ScanInputs, ScanState, check_shapes, get_shape, with_uniform_dtypes


def scan(
    inputs: ScanInputs, state: ScanState | None = None, *, backend: str, final_state: bool = True
) -> tuple[Tensor, Any]:
    """Run the recurrence from `state`, or from zero, and return y and the final `ScanState`.

    Without `final_state`, a fused back end does not make that state, and returns None for it.
    `selection.choose_backend` resolves "auto".
    """
    check_name(backend)
    check_shapes(inputs, state)
    inputs = with_uniform_dtypes(inputs)
    if state is not None:
        state = ScanState(*(tensor.to(inputs.dt.dtype) for tensor in state))
    if reason := unsupported(backend, get_shape(inputs), inputs.x.dtype, inputs.x.device):
        raise UserError(f"The {backend} back end cannot run this scan: {reason}.")
    # Each back end sets its own precision, so autocast must not reach into it.
    with torch.autocast("cuda" if inputs.x.is_cuda else "cpu", enabled=False):
        if backend == "reference":
            return reference.scan(inputs, state)
        if backend == "chunked":
            return chunked.scan(inputs, state)
        if backend == "mamba_ssm":
            return upstream.scan(inputs, state)
        return fused.scan(backend, inputs, state, final_state)
