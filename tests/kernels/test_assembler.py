"""Reporting Triton's assembler, and compiling for an H100 with a newer one."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.upstream import fetched
from trapezia.kernels.triton import assembler
from trapezia.kernels.triton.assembler import find_assembler

# Triton reads its assembler's version once, so each assembler needs a process.
COMPILE = """
import json
from support.triton_compiler import compiled_for, launch_training, layer_inputs, resources
from trapezia.models.config import ModelConfig

with compiled_for(90) as launches:
    launch_training(layer_inputs(ModelConfig(), 8, 2048))
found = [(k.name, b"release 13.3," in k.asm["cubin"], vars(resources(k))) for k in launches]
print(json.dumps([{"name": name, "by_13.3": signed, **needs} for name, signed, needs in found]))
"""


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    monkeypatch.setattr(assembler, "driver_cuda_version", lambda: 13)


@pytest.fixture
def use_ptxas(tmp_path, monkeypatch):
    def use(version):
        release, path = version.rpartition(".")[0], tmp_path / "ptxas"
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{version}'\n")
        path.chmod(0o755)
        monkeypatch.setenv("TRITON_PTXAS_PATH", str(path))
        return str(path)

    return use


@pytest.mark.parametrize(
    ("version", "capability", "driver", "problem"),
    [
        ("12.8.93", 90, 13, "miscompiled .* Hopper.*(pip install|export)"),
        ("13.2.86", 90, None, "miscompiled"),
        ("12.8.93", 90, 12, "miscompiled .* needs driver 580"),
        ("13.3.73", 90, 12, "cannot load .* driver 580"),
        ("13.3.73", 80, 12, "cannot load"),
        ("13.3.73", 90, 13, None),
        ("13.10.1", 90, 13, None),
        ("12.8.93", 89, 12, None),
    ],
)
def test_says_what_is_wrong_and_what_to_do(use_ptxas, monkeypatch, version, capability, driver, problem):
    path = use_ptxas(version)
    monkeypatch.setattr(assembler, "driver_cuda_version", lambda: driver)
    found = find_assembler(capability)
    assert (found.path, found.version) == (path, version)
    assert re.search(problem, found.problem) if problem else found.problem is None


def test_a_path_that_triton_silently_ignores_is_reported(monkeypatch, tmp_path):
    bundled = find_assembler(80).path
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "absent"))
    found = find_assembler(80)
    assert found.path == bundled
    assert "ignores TRITON_PTXAS_PATH" in found.problem


def compiled():
    command = [sys.executable, "-c", COMPILE]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


@pytest.mark.slow
def test_following_the_advice_compiles_training_with_the_newer_assembler(monkeypatch, skip_outside_ci):
    monkeypatch.syspath_prepend(fetched("nvidia", skip_outside_ci).parent)
    old, before = find_assembler(90), compiled()
    monkeypatch.setenv(*re.search(r"`export (\w+)=(.*)`", old.problem).groups())
    new, after = find_assembler(90), compiled()

    assert new.problem is None
    assert assembler.REQUIREMENT.endswith(f"=={new.version}")
    assert [kernel["name"] for kernel in after] == [kernel["name"] for kernel in before]
    # Both used one cache, and neither was handed the other's machine code.
    assert {kernel["by_13.3"] for kernel in before} == {False}
    assert {kernel["by_13.3"] for kernel in after} == {True}
    for was, now in zip(before, after, strict=True):
        assert now["shared_memory"] == was["shared_memory"], now
        assert now["stack"] <= was["stack"] + 64, now
