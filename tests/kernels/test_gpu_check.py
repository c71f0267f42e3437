"""scripts/gpu_check.sh, as far as a machine without a GPU can take it."""

import os
import runpy
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def gpu_check(*words, **variables):
    environment = {**os.environ, "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", **variables}
    command = [CHECKOUT / "scripts" / "gpu_check.sh", *words]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.fixture
def bare_path(tmp_path):
    """A PYTHONPATH that hides what the GPU machine lacks and scripts/gpu_wheels.py does not bring."""
    wheels = runpy.run_path(str(CHECKOUT / "scripts" / "gpu_wheels.py"))
    wanted = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = wheels["needed"]([*wanted, "pytest", "transformers", "triton", *metadata.requires("torch")])
    pins |= wheels["needed"](metadata.requires("huggingface-hub"))
    there = {pin.partition("==")[0] for pin in pins} | wheels["PRESENT"] | {"trapezia"}
    by_module = metadata.packages_distributions()
    hidden = [name for name, owners in by_module.items() if there.isdisjoint(map(canonicalize_name, owners))]
    assert {"pyarrow", "scipy", "datasets"} <= set(hidden)
    hide = f"import sys\nsys.modules.update(dict.fromkeys({hidden}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    return str(tmp_path)


def test_stops_without_a_gpu(tmp_path):
    result = gpu_check(tmp_path)
    assert result.returncode == 2
    assert "torch sees no CUDA device" in result.stdout


def test_a_rehearsal_goes_through_every_part_with_only_the_packages_brought(tmp_path, bare_path):
    out = tmp_path / "my results"
    result = gpu_check("--rehearse", out, PYTHONPATH=bare_path, TORCHDYNAMO_DISABLE="1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (out / "summary.txt").read_text().count(": passed") == 13
    for figure in ("8 passed", "compiled: ", "% MFU", "have the same bits", "on chunked", "decode"):
        assert figure in result.stdout
