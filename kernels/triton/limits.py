"""What the triton backend needs of a call and of the machine. This module imports without Triton."""

import importlib.util
import os
from typing import TYPE_CHECKING

import torch

from trapezia.kernels.contract import ScanShape
from trapezia.kernels.triton.tiling import SEGMENT, padded

if TYPE_CHECKING:
    from trapezia.kernels.triton.assembler import Assembler

LARGEST_STATE = {torch.bfloat16: 128 * 128, torch.float16: 128 * 128, torch.float32: 64 * 128}
# A head's state must fit on the chip, and a grid's second axis ends at 65,535.
LARGEST = {"head_dim": 128, "d_state": 256, "rank": 8, "length": 65_535 * SEGMENT}


def unsupported(shape: ScanShape, dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type not in ("cuda", "meta") and os.environ.get("TRITON_INTERPRET") != "1":
        return f"it needs a CUDA device, and the tensors are on {device}"
    if device.type == "cuda" and torch.version.hip:
        return "it needs an NVIDIA GPU, and this torch is built for ROCm"
    precision = str(dtype).removeprefix("torch.")
    if dtype not in LARGEST_STATE:
        return f"it takes bfloat16, float16 or float32, not {precision}"
    for name, largest in LARGEST.items():
        if getattr(shape, name) > largest:
            return f"{name} is {getattr(shape, name):,}, and it takes at most {largest:,}"
    if shape.d_state > (largest := LARGEST_STATE[dtype] // padded(shape.head_dim)):
        where = f"with head_dim {shape.head_dim} in {precision}"
        return f"d_state is {shape.d_state}, and {where} it takes at most {largest}"
    return None


def unavailable(shape: ScanShape) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it comes with torch's CUDA builds"
    return None


def find_device_assembler(device: torch.device) -> "Assembler | None":
    """Find the ptxas with which Triton compiles for this device. Return None if it does not."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        return None
    if importlib.util.find_spec("triton") is None:
        return None
    from trapezia.kernels.triton.assembler import find_assembler

    major, minor = torch.cuda.get_device_capability(device)
    return find_assembler(10 * major + minor)
