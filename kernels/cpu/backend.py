"""The cpu backend: the functions of `fused.Kernels`, over the C++ in src/. All arithmetic is fp32.

The C++ takes tensors that are fp32, contiguous in the last dimension, and whole vectors wide. So zeros pad P,
M and each half of N. They change no result, and a usual shape needs none.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.kernels.contract import Gradients, ScanInputs, ScanShape, ScanState, get_shape
from trapezia.kernels.cpu.library import call, find_build_error

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
VECTOR = 16  # floats in the widest register
SEGMENT_TOKENS = 256  # between snapshots; also in src/arguments.h
_WEIGHTS = ("B_bias", "C_bias", "D", "mimo_x", "mimo_z", "mimo_o")
_SHARED_BY_HEADS = ("B", "C", "frequency")
# The size that ends each tensor's shape.
_LAST_SIZE = {
    **dict.fromkeys(("x", "y", "z", "mimo_x", "mimo_z", "mimo_o", "value"), "head_dim"),
    **dict.fromkeys(("B", "C", "B_bias", "C_bias", "ssm", "key"), "d_state"),
    **dict.fromkeys(("frequency", "phase"), "pairs"),
}


def unsupported(shape: ScanShape, dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type not in ("cpu", "meta"):
        return f"it runs on the CPU, and the tensors are on {device.type}"
    if dtype not in DTYPES:
        return f"it takes float32, bfloat16 and float16, not {str(dtype).removeprefix('torch.')}"
    return None


def unavailable(shape: ScanShape) -> str | None:
    return find_build_error()


def snapshot_size(shape: ScanShape) -> int:
    segments, batch, heads, each = _snapshot_shape(_pad_shape(shape))
    return segments * batch * heads * each


def forward(
    inputs: ScanInputs, ssm: Tensor, phase: Tensor, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape, padded, given = _prepare(inputs)
    ssm, phase = _copy("ssm", ssm, padded), _copy("phase", phase, padded)
    y = _new_output(given)
    snapshots = ssm.new_empty(_snapshot_shape(padded) if keep else 0)
    call("scan_forward", padded, (*given, ssm, phase, y, snapshots if keep else None))
    y = _resize("y", y, shape).to(inputs.x.dtype)
    return y, _resize("ssm", ssm, shape), _resize("phase", phase, shape), snapshots.flatten()


def backward(
    inputs: ScanInputs, snapshots: Tensor, grad_y: Tensor, grad_ssm: Tensor, grad_phase: Tensor
) -> Gradients:
    shape, padded, given = _prepare(inputs)
    grad_y = _to_kernel_layout("y", grad_y, padded)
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
    grads = {name: _resize(name, grad, shape).to(getattr(inputs, name).dtype) for name, grad in grads.items()}
    return Gradients(
        ScanInputs(**grads), _resize("ssm", grad_ssm, shape), _resize("phase", grad_phase, shape)
    )


def step(inputs: ScanInputs, state: ScanState) -> tuple[Tensor, ScanState]:
    shape, padded, given = _prepare(inputs)
    before = [
        _to_kernel_layout(name, tensor, padded).contiguous() for name, tensor in state._asdict().items()
    ]
    after = ScanState._make(map(torch.empty_like, before))
    y = _new_output(given)
    call("scan_step", padded, (*given, *before, *after, y))
    after = ScanState._make(_resize(name, tensor, shape) for name, tensor in after._asdict().items())
    return _resize("y", y, shape).to(inputs.x.dtype), after


def _prepare(inputs: ScanInputs) -> tuple[ScanShape, ScanShape, ScanInputs]:
    """Return the shape, the padded shape, and the inputs as the kernels take them."""
    shape = get_shape(inputs)
    padded = _pad_shape(shape)
    named = inputs._asdict().items()
    return (
        shape,
        padded,
        ScanInputs._make(t if t is None else _to_kernel_layout(n, t, padded) for n, t in named),
    )


def _snapshot_shape(padded: ScanShape) -> tuple[int, int, int, int]:
    b, length, H, P, N, _, _, M = padded
    return (length + SEGMENT_TOKENS - 1) // SEGMENT_TOKENS, b, H, N * P + M


def _copy(name: str, tensor: Tensor, padded: ScanShape) -> Tensor:
    """Copy a part of the state, for a kernel to update in place."""
    return _to_kernel_layout(name, tensor, padded).clone(memory_format=torch.contiguous_format)


def _new_output(given: ScanInputs) -> Tensor:
    b, length, H, P, _, _, R, _ = get_shape(given)
    return given.x.new_empty((b, length, R, H, P) if given.z is None else (b, length, H, P))


def _new_gradient(name: str, tensor: Tensor, batch: int) -> Tensor:
    """Allocate a gradient. Sums start at zero, and each row of the batch has its own sum for a weight."""
    if name in _WEIGHTS:
        return tensor.new_zeros(batch, *tensor.shape)
    return tensor.new_zeros(tensor.shape) if name in _SHARED_BY_HEADS else tensor.new_empty(tensor.shape)


def _pad_shape(shape: ScanShape) -> ScanShape:
    def whole(size: int, unit: int) -> int:
        return (size + unit - 1) // unit * unit

    return shape._replace(
        head_dim=whole(shape.head_dim, VECTOR),
        d_state=whole(shape.d_state, 2 * VECTOR),
        pairs=whole(shape.pairs, VECTOR),
    )


def _resize(name: str, tensor: Tensor, shape: ScanShape) -> Tensor:
    """Pad or crop a tensor, named as in the contract, to the sizes of `shape`."""
    if name == "ssm" and tensor.shape[-2] != shape.head_dim:
        tensor = pad(tensor, (0, 0, 0, shape.head_dim - tensor.shape[-2]))
    size = _LAST_SIZE.get(name)
    if size is None or not (extra := getattr(shape, size) - tensor.shape[-1]):
        return tensor
    if size == "d_state":
        return pad(tensor.unflatten(-1, (2, -1)), (0, extra // 2)).flatten(-2)
    return pad(tensor, (0, extra))


def _to_kernel_layout(name: str, tensor: Tensor, padded: ScanShape) -> Tensor:
    tensor = _resize(name, tensor if tensor.dtype == torch.bool else tensor.float(), padded)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
