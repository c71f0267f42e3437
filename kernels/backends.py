"""The back ends' names, and why one cannot run."""

import importlib.util
from typing import TYPE_CHECKING

import torch

from trapezia.errors import UserError
from trapezia.kernels import upstream
from trapezia.kernels.contract import ScanShape
from trapezia.kernels.cpu import limits as cpu_limits
from trapezia.kernels.triton import limits as triton_limits

if TYPE_CHECKING:
    from trapezia.kernels.triton.assembler import Assembler

BACKENDS = ("reference", "chunked", "cpu", "triton", "mamba_ssm")
FUSED = ("cpu", "triton", "mamba_ssm")


def check_name(backend: str) -> None:
    if backend not in BACKENDS:
        raise UserError(f"'{backend}' is not a scan back end. Choose from: {', '.join(BACKENDS)}.")


def unavailable(backend: str, shape: ScanShape) -> str | None:
    """What this machine lacks to run a back end, and how to get it. May compile the back end."""
    if backend == "cpu":
        from trapezia.kernels.cpu import backend as cpu

        return cpu.unavailable()
    if backend == "triton" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it comes with torch's CUDA builds"
    return upstream.unavailable(shape) if backend == "mamba_ssm" else None


def unsupported(backend: str, shape: ScanShape, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why a back end refuses a shape, dtype or device. Cheap enough for every call."""
    if backend == "cpu":
        return cpu_limits.unsupported(shape, dtype, device)
    if backend == "triton":
        return triton_limits.unsupported(shape, dtype, device)
    return upstream.unsupported(shape, dtype, device) if backend == "mamba_ssm" else None


def find_device_assembler(device: torch.device) -> "Assembler | None":
    """The ptxas with which Triton compiles for this device, if it does."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        return None
    if importlib.util.find_spec("triton") is None:
        return None
    from trapezia.kernels.triton.assembler import find_assembler

    major, minor = torch.cuda.get_device_capability(device)
    return find_assembler(10 * major + minor)
