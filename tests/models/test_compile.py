import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

from support.scan_cases import problem
from support.tiny_models import random_tokens, tiny_model
from trapezia.kernels.conformance import random_scan, relative_error
from trapezia.kernels.contract import zero_state
from trapezia.kernels.cpu import backend as cpu
from trapezia.kernels.fused import with_defaults


def assert_compiles_to_the_same_gradients(compiler, **settings):
    torch._dynamo.reset()
    eager, compiled = tiny_model("cpu", **settings), tiny_model("cpu", **settings)
    counter = CompileCounterWithBackend(compiler)
    compiled.compile_blocks(fullgraph=True, backend=counter)  # a graph break raises
    tokens = random_tokens(2, 41)
    for model in (eager, compiled):
        model(tokens[:, :-1], resets=tokens[:, :-1] < 5, targets=tokens[:, 1:]).loss.backward()
    assert counter.frame_count == 1
    for (name, weight), twin in zip(eager.named_parameters(), compiled.parameters(), strict=True):
        assert relative_error(twin.grad, weight.grad) < 1e-4, name


def test_the_blocks_share_one_graph_with_no_break():
    assert_compiles_to_the_same_gradients("aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mimo_rank": 1, "rope_fraction": 0},
        {"mixer": "mamba2"},
        {"out_norm": True},
        {"mixer": "attention", "kv_heads": 1},
    ],
)
def test_other_mixers_compile_with_no_break(settings):
    assert_compiles_to_the_same_gradients("aot_eager", **settings)


@pytest.mark.slow
def test_inductor_gives_the_same_gradients():
    assert_compiles_to_the_same_gradients("inductor")


@pytest.mark.slow
def test_inductor_hands_the_scan_the_layouts_that_eager_does(monkeypatch):
    """Triton compiles strides and alignment into its kernels, and the start-up trial runs eagerly."""
    seen = []

    def noting(kernel):
        def call(*arguments):
            tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
            seen[-1].append([(t.dtype, t.shape, t.stride(), t.data_ptr() % 16) for t in tensors])
            return kernel(*arguments)

        return call

    for name in ("forward", "backward"):
        monkeypatch.setattr(cpu, name, noting(getattr(cpu, name)))
    torch._dynamo.reset()
    model, tokens = tiny_model("cpu", n_layers=1), random_tokens(2, 41)
    for compiled in (False, True):
        if compiled:
            model.compile_blocks(fullgraph=True, dynamic=False)
        seen.append([])
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens[:, :-1], targets=tokens[:, 1:], final_state=False).loss
        loss.backward()
    assert len(seen[0]) == 2
    assert seen[0] == seen[1]


@pytest.mark.slow
def test_the_default_pass_on_cuda_stays_within_its_launches_and_bytes():
    script = Path(__file__).parents[2] / "benchmarks" / "launches.py"
    done = subprocess.run([sys.executable, script, "--config=187m"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counted = json.loads(done.stdout)
    assert counted["graphs"] == 2  # one forward and one backward, for all the blocks
    assert counted["parts"]["products"]["launches"] == 12 * 4 * 3 + 4 * 3
    assert counted["launches"] <= 1100
    assert counted["gigabytes_outside_products"] <= 90


@pytest.mark.slow
def test_the_operator_passes_torchs_own_checks():
    inputs, _ = random_scan(problem(20, rank=2, resets=True))
    tensors = [*with_defaults(inputs), *zero_state(inputs)[:2]]
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    outcome = torch.library.opcheck(
        torch.ops.trapezia.scan.default, (*leaves, "cpu", True), test_utils=checks
    )
    assert set(outcome.values()) == {"SUCCESS"}
