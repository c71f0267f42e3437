"""The table of scan backends. This module imports no torch, so the command line can list them quickly.

A backend is a module with a function `scan(inputs, state)` that follows `contract.py`, as `chunked.py` has.
Hand-written forward and backward kernels follow `fused.Kernels` instead. The module may also define these,
each of which returns a reason or None:

    unsupported(shape, dtype, device)   why it refuses a call. This runs before every call.
    unavailable(shape)                  what this machine lacks to run it. This may compile it.
    inaccuracy(shape)                   why `auto` must not train a shape on it, although it runs.

To add a backend, write that module and add a line to `BACKENDS`. The conformance tests, `trapezia doctor`
and `--backend` all read the table.
"""

from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from trapezia.errors import UserError


class Backend(NamedTuple):
    module: str  # It must import on any machine.
    kernels: str | None = None  # the module that follows `fused.Kernels`, which is imported on first use
    auto_on: str | None = None  # the type of device on which `auto` tries it
    fused: bool = False  # It stores no tensor for each head and token, and may use the loss's own kernel.
    runtime_sizes: bool = False  # It is not compiled for its sizes, so a small trial runs the same code.
    skips_rank_1_weights: bool = False  # At rank 1 its kernels take None for the mimo weights.
    # An optional package whose kernels it wraps. Those only train a plain Mamba from a zero state.
    package: str | None = None


_CPU, _TRITON = "trapezia.kernels.cpu.backend", "trapezia.kernels.triton"

BACKENDS = {
    "reference": Backend("trapezia.kernels.reference"),
    "chunked": Backend("trapezia.kernels.chunked"),
    "cpu": Backend(_CPU, _CPU, auto_on="cpu", fused=True, runtime_sizes=True),
    "triton": Backend(
        f"{_TRITON}.limits", f"{_TRITON}.backend", "cuda", fused=True, skips_rank_1_weights=True
    ),
    "mamba_ssm": Backend("trapezia.kernels.upstream", auto_on="cuda", fused=True, package="mamba_ssm"),
}
FUSED = tuple(name for name, backend in BACKENDS.items() if backend.fused)

_modules: dict[str, ModuleType] = {}


def check_name(name: str) -> None:
    if name not in BACKENDS:
        raise UserError(f"'{name}' is not a scan backend.", f"Choose from: {', '.join(BACKENDS)}.")


def load_module(path: str) -> Any:
    """Import a backend's module. After the first call, `torch.compile` can trace through this."""
    if path not in _modules:
        _modules[path] = import_module(path)
    return _modules[path]


def unsupported(backend: Backend, shape: Any, dtype: Any, device: Any) -> str | None:
    """Say why a backend refuses a `ScanShape`, a dtype or a device, if it does."""
    return _ask(backend, "unsupported", shape, dtype, device)


def unavailable(backend: Backend, shape: Any) -> str | None:
    """Say what this machine lacks to run a backend, and how to get it. This may compile the backend."""
    return _ask(backend, "unavailable", shape)


def inaccuracy(backend: Backend, shape: Any) -> str | None:
    """Say why `auto` must not train this shape on a backend, although it runs."""
    return _ask(backend, "inaccuracy", shape)


def _ask(backend: Backend, question: str, *arguments: Any) -> str | None:
    answer = getattr(load_module(backend.module), question, None)
    return None if answer is None else answer(*arguments)
