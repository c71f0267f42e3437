"""mamba-ssm's real Python without a GPU: `with upstream_kernels(folder): ...`.

As a program, it prints how many MIMO kernels TileLang traces in each of three training passes.
"""

import importlib
import json
import os
import sys
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode

from support.scan_cases import problem
from support.triton_interpreter import interpreted
from trapezia.kernels.conformance import random_scan
from trapezia.kernels.scan import scan


def fetched(name, skip):
    """A package that `make test-slow` keeps apart from the environment."""
    folder = os.environ.get("TRAPEZIA_TEST_UPSTREAM")
    if folder is None or not Path(folder, name).exists():
        skip(f"needs {name}, which `make test-slow` fetches")
    return Path(folder, name).resolve()


@triton.jit
def cos_approx(x):
    return tl.cos(x)


@triton.jit
def sin_approx(x):
    return tl.sin(x)


@triton.jit
def tanh_approx(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def sech2_approx(x):
    return 4 * tl.sigmoid(2 * x) * tl.sigmoid(-2 * x)


@contextmanager
def upstream_kernels(folder):
    """Import the kernels without the package's CUDA extension, its checks for CUDA or inline assembly."""
    before, get_code = set(sys.modules), SourceFileLoader.get_code

    def without_assertions(loader, name):
        if not name.startswith("mamba_ssm."):
            return get_code(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path, _optimize=1)

    package = ModuleType("mamba_ssm")
    package.__path__ = [str(folder)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(SourceFileLoader, "get_code", without_assertions)
        monkeypatch.setitem(sys.modules, "mamba_ssm", package)
        helpers = importlib.import_module("mamba_ssm.ops.triton.mamba3.utils")
        for function in (cos_approx, sin_approx, tanh_approx, sech2_approx):
            monkeypatch.setattr(helpers, function.__name__, function)
        with interpreted():
            yield
    for name in set(sys.modules) - before:
        if name.startswith("mamba_ssm."):
            del sys.modules[name]


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


def count_traces(folder):
    """TileLang's own tracing and cache run. Its compiler needs nvcc, so the kernels do nothing."""
    sys.path.append(str(folder.parent))
    jit, counts = importlib.import_module("tilelang.jit"), []

    def count(function, **options):
        counts[-1] += 1
        return lambda *tensors: None

    with upstream_kernels(folder), patch.object(jit, "compile", count), OnCpu():
        for length, gated in [(16, True), (32, True), (32, False)]:
            counts.append(0)
            case = problem(length, 4, 0, head_dim=32, dtype=torch.bfloat16, gated=gated)
            inputs, _ = random_scan(case)
            inputs.x.requires_grad_()
            scan(inputs, backend="mamba_ssm")[0].sum().backward()
    return counts


if __name__ == "__main__":
    print(json.dumps(count_traces(Path(sys.argv[1]))))
