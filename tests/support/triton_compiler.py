"""Compile real Triton launches for a GPU that is not there: `with compiled_for(90) as launches: ...`.

Use meta tensors. Each launch is specialised and compiled just as on the GPU, and then not run.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from trapezia.kernels.contract import with_uniform_dtypes, zero_state
from trapezia.kernels.triton import backend, tiling
from trapezia.kernels.triton.cross_entropy import replace_by_gradient
from trapezia.models.mamba3 import Mamba3

KB = 1024
TENSOR_MEMORY_COLUMNS = 512  # sm_100
MULTIPLYING = {"scan_forward", "summarise_spans", "query_gradients", "key_gradients", "sum_heads"}
DEVICES = {
    80: tiling.Device(108, 163 * KB),  # A100
    89: tiling.Device(142, 99 * KB),  # L40S
    90: tiling.Device(132, 227 * KB),  # H100
    100: tiling.Device(148, 227 * KB),  # B200
}


@dataclass(frozen=True)
class Resources:
    shared_memory: int
    registers: int
    stack: int
    tensor_cores: bool


@contextmanager
def compiled_for(capability):
    """Yield a list that receives the compiled kernel of every launch."""
    launches, run = [], JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        launches.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    with _pretending(capability), patch.object(JITFunction, "run", compile_only):
        yield launches


@contextmanager
def keys_for(capability):
    """Yield a set that receives the name and Triton's cache key of every launch. Nothing is compiled."""
    keys = set()

    def record(kernel, key, *_):
        keys.add((kernel.__name__, key))

    with _pretending(capability, "keys"), patch.object(JITFunction, "_do_compile", record):
        yield keys


@contextmanager
def _pretending(capability, name="sm"):
    driver = SimpleNamespace(
        get_current_device=lambda: f"{name}_{capability}",  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(tiling, "describe", lambda device: DEVICES[capability]),
    ):
        yield


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    tensor_cores = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", kernel.asm["ptx"]) is not None
    return Resources(kernel.metadata.shared, registers, stack, tensor_cores)


def layer_inputs(config, batch, length, dtype=torch.bfloat16):
    """What a real mixer hands the scan, strides and all, on the meta device."""
    seen = []

    def record(inputs, state):
        seen.append(with_uniform_dtypes(inputs))
        return inputs.x.contiguous(), state

    with torch.device("meta"), torch.no_grad():
        Mamba3(config).to(dtype)(torch.empty(batch, length, config.d_model, dtype=dtype), None, None, record)
    return seen[0]


def launch_training(inputs):
    state = zero_state(inputs)
    y, ssm, phase, snapshots = backend.forward(inputs, state.ssm, state.phase, True)
    backend.backward(inputs, snapshots, y, ssm, phase)


def launch_everything(config):
    """A training step, one long sequence, a decoded token and the loss."""
    launch_training(layer_inputs(config, 8, 2048))
    launch_training(layer_inputs(config, 1, 65536))
    token = layer_inputs(config, 8, 1)
    backend.step(token, zero_state(token))
    logits = torch.empty(4096, 128256, dtype=torch.bfloat16, device="meta")
    replace_by_gradient(logits, torch.empty(4096, dtype=torch.int64, device="meta"))


def assert_fit(launches, capability):
    """Check and print what each distinct kernel needs, and return it as (name, resources) pairs."""
    measured = []
    for kernel in {kernel.hash: kernel for kernel in launches}.values():
        needs = resources(kernel)
        print(f"sm_{capability} {kernel.name}: {needs}")
        assert needs.shared_memory <= DEVICES[capability].shared_memory, kernel.name
        assert (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS, kernel.name
        assert needs.tensor_cores == (kernel.name in MULTIPLYING), kernel.name
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"]), kernel.name
        measured.append((kernel.name, needs))
    return measured
