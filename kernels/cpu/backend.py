"""The cpu back end, as `fused.Kernels` asks for it. All arithmetic is fp32."""

import torch
from torch import Tensor

from trapezia.kernels.contract import ScanInputs, ScanShape, ScanState, get_shape
from trapezia.kernels.cpu.library import call, unavailable
from trapezia.kernels.cpu.padding import for_kernel, padded_shape, resized
from trapezia.kernels.fused import Gradients

__all__ = ["backward", "forward", "snapshot_size", "step", "unavailable"]

SEGMENT_TOKENS = 256  # between snapshots; also in src/arguments.h
_WEIGHTS = ("B_bias", "C_bias", "D", "mimo_x", "mimo_z", "mimo_o")
_SHARED_BY_HEADS = ("B", "C", "frequency")


def snapshot_size(shape: ScanShape) -> int:
    segments, batch, heads, each = _snapshot_shape(padded_shape(shape))
    return segments * batch * heads * each


def forward(
    inputs: ScanInputs, ssm: Tensor, phase: Tensor, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape, padded, given = _prepare(inputs)
    ssm, phase = _copy("ssm", ssm, padded), _copy("phase", phase, padded)
    y = _new_output(given)
    snapshots = ssm.new_empty(_snapshot_shape(padded) if keep else 0)
    call("scan_forward", padded, (*given, ssm, phase, y, snapshots if keep else None))
    y = resized("y", y, shape).to(inputs.x.dtype)
    return y, resized("ssm", ssm, shape), resized("phase", phase, shape), snapshots.flatten()


def backward(
    inputs: ScanInputs, snapshots: Tensor, grad_y: Tensor, grad_ssm: Tensor, grad_phase: Tensor
) -> Gradients:
    shape, padded, given = _prepare(inputs)
    grad_y = for_kernel("y", grad_y, padded)
    grad_ssm, grad_phase = _copy("ssm", grad_ssm, padded), _copy("phase", grad_phase, padded)
    grads = {
        name: _new_gradient(name, tensor, shape.batch)
        for name, tensor in given._asdict().items()
        if tensor is not None and name != "resets"
    }
    snapshots = snapshots.contiguous().view(_snapshot_shape(padded))
    call("scan_backward", padded, (*given, snapshots, grad_y, grad_ssm, grad_phase, *ScanInputs(**grads)))
    # Unlike `sum`, a running sum has one order on any number of threads.
    grads |= {name: grads[name].cumsum(0)[-1].clone() for name in _WEIGHTS}
    grads = {name: resized(name, grad, shape).to(getattr(inputs, name).dtype) for name, grad in grads.items()}
    return Gradients(
        ScanInputs(**grads), resized("ssm", grad_ssm, shape), resized("phase", grad_phase, shape)
    )


def step(inputs: ScanInputs, state: ScanState) -> tuple[Tensor, ScanState]:
    shape, padded, given = _prepare(inputs)
    before = [for_kernel(name, tensor, padded).contiguous() for name, tensor in state._asdict().items()]
    after = ScanState._make(map(torch.empty_like, before))
    y = _new_output(given)
    call("scan_step", padded, (*given, *before, *after, y))
    after = ScanState._make(resized(name, tensor, shape) for name, tensor in after._asdict().items())
    return resized("y", y, shape).to(inputs.x.dtype), after


def _prepare(inputs: ScanInputs) -> tuple[ScanShape, ScanShape, ScanInputs]:
    """The shape, the padded shape, and the inputs as the kernels take them."""
    shape = get_shape(inputs)
    padded = padded_shape(shape)
    named = inputs._asdict().items()
    return shape, padded, ScanInputs._make(t if t is None else for_kernel(n, t, padded) for n, t in named)


def _snapshot_shape(padded: ScanShape) -> tuple[int, int, int, int]:
    b, length, H, P, N, _, _, M = padded
    return (length + SEGMENT_TOKENS - 1) // SEGMENT_TOKENS, b, H, N * P + M


def _copy(name: str, tensor: Tensor, padded: ScanShape) -> Tensor:
    """A part of the state, for a kernel to update in place."""
    return for_kernel(name, tensor, padded).clone(memory_format=torch.contiguous_format)


def _new_output(given: ScanInputs) -> Tensor:
    b, length, H, P, _, _, R, _ = get_shape(given)
    return given.x.new_empty((b, length, R, H, P) if given.z is None else (b, length, H, P))


def _new_gradient(name: str, tensor: Tensor, batch: int) -> Tensor:
    """Sums start at zero, and each row of the batch has its own sum for a weight."""
    if name in _WEIGHTS:
        return tensor.new_zeros(batch, *tensor.shape)
    return tensor.new_zeros(tensor.shape) if name in _SHARED_BY_HEADS else tensor.new_empty(tensor.shape)
