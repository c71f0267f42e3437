"""Compile the C++ on first use, keep the library for the next process, and call into it.

src/arguments.h declares what the calls pass.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from trapezia.console import log, warn
from trapezia.errors import UserError
from trapezia.files import atomic_file
from trapezia.kernels.cpu import IMPORTING_PROCESS

SOURCES = Path(__file__).with_name("src")
COMPILERS = ("g++", "clang++", "c++")
# Never -ffast-math: rounding by addition and the order of sums must stay as written.
FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-exceptions", "-fvisibility=hidden"),
    *("-shared", "-fPIC", "-pthread"),
)
INSTRUCTION_SETS = {
    "avx512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"),
    "avx2": ("-mavx2", "-mfma"),
    "portable": (),
}
ADVICE = "install GCC 9 or later, or Clang, or name one in CXX"
_STRIDES = 4
_FUNCTIONS = (
    *("scan_forward", "scan_backward", "scan_step", "pairs_forward", "pairs_backward", "product"),
    *("queries_forward", "queries_backward", "decays_forward", "decays_backward"),
    *("rows_forward", "rows_backward", "norm_forward", "norm_backward"),
)


class BuildError(RuntimeError):
    """The library cannot be built. The message says why, and how to fix that."""


def instruction_set() -> str:
    """Name the widest instruction set that torch uses here, so that ATEN_CPU_CAPABILITY narrows both."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in INSTRUCTION_SETS else "portable"


def load_library(instructions: str) -> ctypes.CDLL:
    """Load the library from the cache, or compile it.

    Racing processes each compile and rename a whole file into place, so they need no lock.
    """
    compiler = _find_compiler()
    flags = [*FLAGS, *INSTRUCTION_SETS[instructions]]
    stem = f"scan-{instructions}-{_build_key(compiler, flags)}"
    with suppress(OSError):
        for path in _cache_folder().glob(f"{stem}-*.so"):
            # Loading a truncated library would end the process, so its name holds its checksum.
            with suppress(OSError):
                if path.name == _file_name(stem, path.read_bytes()):
                    return ctypes.CDLL(str(path))
    log("Compiling the cpu backend, which takes a few seconds.")
    try:
        with tempfile.TemporaryDirectory(prefix="trapezia-", ignore_cleanup_errors=True) as folder:
            built = Path(folder, f"{stem}.so")
            _run([*compiler, *flags, str(SOURCES / "scan.cpp"), "-o", str(built)])
            return _keep_and_load(built, stem)
    except OSError as error:
        raise BuildError(f"its library cannot be built and loaded ({error}); check TMPDIR") from error


def _keep_and_load(built: Path, stem: str) -> ctypes.CDLL:
    content = built.read_bytes()
    try:
        path = _cache_folder() / _file_name(stem, content)
        with atomic_file(path) as draft:
            draft.write_bytes(content)
        return ctypes.CDLL(str(path))
    except OSError as error:
        warn(f"The compiled cpu backend cannot be kept ({error}). Set TRAPEZIA_CACHE to a writable folder.")
        return ctypes.CDLL(str(built))


def _cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("TRAPEZIA_CACHE") or f"{shared}/trapezia"
    try:
        return Path(folder).expanduser().absolute()
    except RuntimeError as error:
        raise OSError("there is no home folder") from error


def _find_compiler() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        candidates = [shlex.split(chosen)] if chosen else [[name] for name in COMPILERS]
    except ValueError as error:
        raise BuildError(f"CXX is not a command ({error})") from error
    for command in candidates:
        if shutil.which(command[0]):
            return command
    problem = f"CXX names '{chosen}', which was not found" if chosen else "no C++ compiler was found"
    raise BuildError(f"{problem}; {ADVICE}")


def _build_key(compiler: list[str], flags: list[str]) -> str:
    """Hash everything that the library depends on, since unlike nodes may share a home folder."""
    system = [platform.system(), platform.machine(), *platform.libc_ver()]
    sources = [path.read_text("utf-8") for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cpp")]
    return _digest("\0".join([*compiler, _run([*compiler, "--version"]), *flags, *system, *sources]).encode())


def _file_name(stem: str, content: bytes) -> str:
    return f"{stem}-{_digest(content)}.so"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be started ({error.strerror}); {ADVICE}") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed ({cause.strip()}); {ADVICE}")
    return done.stdout


@cache
def _load(instructions: str) -> ctypes.CDLL | str:
    """Return the library, or the reason why there is none. A failed build is not tried again."""
    try:
        library = load_library(instructions)
    except BuildError as error:
        return str(error)
    for function in (getattr(library, name) for name in _FUNCTIONS):
        function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_bool
    return library


def find_build_error() -> str | None:
    """Build the library if need be. Say why that fails, if it does."""
    library = _load(instruction_set())
    return library if isinstance(library, str) else None


def call(function: str, sizes: Sequence[int], tensors: Iterable[Tensor | None]) -> None:
    """Call a function of the library with one struct: the threads to use, the sizes and the tensors."""
    library = _load(instruction_set())
    if isinstance(library, str):
        raise UserError(f"The cpu backend cannot run: {library}.")
    # OpenMP's threads do not survive a fork, and its runtime would wait for them for ever.
    openmp = _torch_openmp() if os.getpid() == IMPORTING_PROCESS else 0
    words = [torch.get_num_threads(), openmp, *sizes]
    tensors = list(tensors)  # alive until the call returns
    for tensor in tensors:
        words += _view(tensor)
    struct = array("Q", words)
    if not getattr(library, function)(struct.buffer_info()[0]):
        raise MemoryError(f"The cpu backend has no memory left for {function} at {sizes}.")


def _view(tensor: Tensor | None) -> list[int]:
    if tensor is None:
        return [0] * (1 + _STRIDES)
    # With stride 0, every head finds a frequency that they share.
    strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [tensor.data_ptr(), *(strides + [0] * _STRIDES)[:_STRIDES]]


@cache
def _torch_openmp() -> int:
    """Find the address of the function that runs work on torch's threads, or 0 if they are not OpenMP's."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0
