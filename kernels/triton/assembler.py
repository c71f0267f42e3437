"""Which ptxas turns Triton's kernels into machine code, and whether it can be trusted on a GPU.

Before 13.3, ptxas can overwrite a register that one of Hopper's asynchronous products is still reading
(triton-lang/triton#9433 and #11781), and the scan's products take operands from registers.
"""

import ctypes
import os
import re
import subprocess
from importlib import metadata
from typing import NamedTuple

from triton.backends.nvidia.compiler import get_ptxas

HOPPER = 9
FIRST_FIXED = (13, 3)
PACKAGE = "nvidia-cuda-nvcc"
REQUIREMENT = f"{PACKAGE}==13.3.73"  # the one that the tests compile with
# Machine code loads on any driver of its assembler's major CUDA version, or a later one.
FIRST_DRIVER = {12: 525, 13: 580}


class Assembler(NamedTuple):
    path: str
    version: str  # such as "12.8.93"
    problem: str | None  # sentences that name the cause and the fix


def find_assembler(capability: int) -> Assembler:
    """Find the assembler that Triton uses for a GPU of this compute capability, such as 90 for an H100."""
    path = get_ptxas(capability).path
    banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stdout
    version = re.findall(r"\bV(\d+\.\d+\.\d+)", banner)[0]
    return Assembler(path, version, _problem(capability, path, version))


def driver_cuda_version() -> int | None:
    """Return the latest major version of CUDA that the driver runs, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000


def _problem(capability: int, path: str, version: str) -> str | None:
    variable = "TRITON_PTXAS_BLACKWELL_PATH" if capability >= 100 else "TRITON_PTXAS_PATH"
    release, driver = _release(version), driver_cuda_version()
    if (wanted := os.environ.get(variable)) and wanted != path:
        return f"Triton ignores {variable}, because {wanted} does not run. Set it to the path of a ptxas."
    if driver is not None and driver < release[0]:
        needed = FIRST_DRIVER.get(release[0], f"for CUDA {release[0]}")
        return (
            f"This driver cannot load what ptxas {version} makes. Install driver {needed} or later, "
            f"or set {variable} to a ptxas of CUDA {driver}."
        )
    if capability // 10 == HOPPER and release < FIRST_FIXED:
        return f"ptxas {version} has miscompiled matrix products on Hopper GPUs. {_advice(driver)}"
    return None


def _advice(driver: int | None) -> str:
    if driver is not None and driver < FIRST_FIXED[0]:
        needed = FIRST_DRIVER[FIRST_FIXED[0]]
        return f"The fixed one needs driver {needed} or later; see docs/how-to/check-a-gpu.md."
    if packaged := _packaged_ptxas():
        return f"To use a fixed one, run `export TRITON_PTXAS_PATH={packaged}`."
    return f"Run `pip install --no-deps {REQUIREMENT}`, and `trapezia doctor` then shows how to use it."


def _packaged_ptxas() -> str | None:
    """Find the ptxas of NVIDIA's package, if a fixed one is installed."""
    try:
        package = metadata.distribution(PACKAGE)
    except metadata.PackageNotFoundError:
        return None
    if _release(package.version) < FIRST_FIXED:
        return None
    return next((str(file.locate()) for file in package.files or () if file.name == "ptxas"), None)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
