"""The registered operator that joins the hand-written kernels to autograd and `torch.compile`.

A fused backend is a module that satisfies `Kernels`. The two ends of a call, where the last
token's k and v enter and leave the state, are a few small torch operations here.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from trapezia.kernels.backends import BACKENDS, load_module
from trapezia.kernels.contract import (
    Gradients,
    ScanInputs,
    ScanShape,
    ScanState,
    get_shape,
    state_shapes,
    with_defaults,
)
from trapezia.kernels.pieces import entering_state, leaving_state


class Kernels(Protocol):
    """The functions of a module of hand-written kernels. Their results are new, contiguous tensors.

    The biases, D and the mimo weights are never None here, unless the backend `skips_rank_1_weights`.
    """

    def forward(
        self, inputs: ScanInputs, ssm: Tensor, phase: Tensor, keep: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return y, the final S, the final φ and the snapshots.

        `ssm` already holds the pending trapezoid term. The snapshots are all that `backward` gets
        beside the inputs: `snapshot_size` fp32 values if `keep`, and none otherwise.
        """

    def backward(
        self, inputs: ScanInputs, snapshots: Tensor, grad_y: Tensor, grad_ssm: Tensor, grad_phase: Tensor
    ) -> Gradients:
        """Return the gradients of the inputs, and of the S and φ that `forward` was given."""

    def snapshot_size(self, shape: ScanShape) -> int:
        """Count the snapshots' values, in plain integer arithmetic, since sizes may be symbolic."""

    def step(self, inputs: ScanInputs, state: ScanState) -> tuple[Tensor, ScanState]:
        """Decode one token, with no gradient, leaving `state` as it was."""


def scan(
    backend: str, inputs: ScanInputs, state: ScanState | None, final_state: bool = True
) -> tuple[Tensor, ScanState | None]:
    """Run a backend's kernels through the operator, or its decoding kernel on one token without gradients."""
    shape = get_shape(inputs)
    skipped = shape.rank == 1 and BACKENDS[backend].skips_rank_1_weights
    as_given = ("mimo_x", "mimo_z", "mimo_o") if skipped else ()
    inputs = with_defaults(inputs)._replace(**{name: getattr(inputs, name) for name in as_given})
    tensors = (*inputs, *(state or ()))
    keep = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if state is None:
        ssm, phase = (inputs.dt.new_zeros(size) for size in state_shapes(shape)[:2])
    elif shape.length == 1 and not keep and not torch.compiler.is_compiling() and not inputs.x.is_meta:
        return load_kernels(backend).step(inputs, state)
    else:
        ssm, phase = entering_state(inputs, state), state.phase
    y, ssm, phase, _ = torch.ops.trapezia.scan(*inputs, ssm, phase, backend, keep)
    return y, leaving_state(inputs, ssm, phase) if final_state else None


def load_kernels(backend: str) -> Kernels:
    """Import the kernels of a backend that has its own forward and backward passes."""
    path = BACKENDS[backend].kernels
    assert path is not None, f"the {backend} backend has no kernels of its own"
    return load_module(path)


# Both operators take the fields of ScanInputs first, in order.
_COUNT = len(ScanInputs._fields)
_INPUTS = ", ".join(
    f"Tensor{'?' if name in ScanInputs._field_defaults else ''} {name}" for name in ScanInputs._fields
)


def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ssm, phase, backend, keep = args[_COUNT:]
    return load_kernels(backend).forward(ScanInputs(*args[:_COUNT]), ssm, phase, keep)


def _forward_shapes(*args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs, (ssm, phase, backend, keep) = ScanInputs(*args[:_COUNT]), args[_COUNT:]
    b, length, H, P, _, _, R, _ = shape = get_shape(inputs)
    y = inputs.x.new_empty((b, length, R, H, P) if inputs.z is None else (b, length, H, P))
    snapshots = ssm.new_empty(load_kernels(backend).snapshot_size(shape) if keep else 0)
    return y, ssm.new_empty(ssm.shape), phase.new_empty(phase.shape), snapshots


def _backward(*args: Any) -> list[Tensor]:
    """Return the gradients of the inputs that are present, then of S and φ."""
    *tensors, backend = args[_COUNT:]
    gradients = load_kernels(backend).backward(ScanInputs(*args[:_COUNT]), *tensors)
    return [*(grad for grad in gradients.inputs if grad is not None), gradients.ssm, gradients.phase]


def _backward_shapes(*args: Any) -> list[Tensor]:
    _, _, grad_ssm, grad_phase, _ = args[_COUNT:]
    return [t.new_empty(t.shape) for t in (*args[:_COUNT], grad_ssm, grad_phase) if _has_gradient(t)]


def _has_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend = inputs[-2]
    ctx.state_shapes = output[1].shape, output[2].shape
    ctx.y_shape = output[0].shape
    ctx.set_materialize_grads(False)  # or autograd would fill a zero gradient for the snapshots
    ctx.save_for_backward(*inputs[:_COUNT], output[3])


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, snapshots = ctx.saved_tensors
    blanks = zip((inputs[0], snapshots, snapshots), (ctx.y_shape, *ctx.state_shapes), strict=True)
    given = [like.new_zeros(size) if g is None else g for g, (like, size) in zip(grads, blanks, strict=False)]
    found = iter(torch.ops.trapezia.scan_backward(*inputs, snapshots, *given, ctx.backend))
    return *(next(found) if _has_gradient(tensor) else None for tensor in inputs), *found, None, None


# `torch.library.custom_op` would import the whole compiler on the first call, which takes seconds.
_LIBRARY = torch.library.Library("trapezia", "DEF")
# Triton compiles strides into its kernels, so a compiled step must hand over those that the trial checked.
_TAGS = (torch.Tag.needs_exact_strides,)
_LIBRARY.define(
    f"scan({_INPUTS}, Tensor ssm, Tensor phase, str backend, bool keep) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_LIBRARY.define(
    f"scan_backward({_INPUTS}, Tensor snapshots, Tensor grad_y, Tensor grad_ssm, Tensor grad_phase, "
    "str backend) -> Tensor[]",
    tags=_TAGS,
)
_LIBRARY.impl("scan", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("scan_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("trapezia::scan", _forward_shapes, lib=_LIBRARY)
torch.library.register_fake("trapezia::scan_backward", _backward_shapes, lib=_LIBRARY)
torch.library.register_autograd("trapezia::scan", _differentiate, setup_context=_save, lib=_LIBRARY)
