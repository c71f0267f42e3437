import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from support.scan_cases import problem
from support.tiny_models import random_tokens, tiny_model
from trapezia.kernels.conformance import random_scan, relative_error
from trapezia.kernels.contract import zero_state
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
def test_the_operator_passes_torchs_own_checks():
    inputs, _ = random_scan(problem(20, rank=2, resets=True))
    tensors = [*with_defaults(inputs), *zero_state(inputs)[:2]]
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    outcome = torch.library.opcheck(
        torch.ops.trapezia.scan.default, (*leaves, "cpu", True), test_utils=checks
    )
    assert set(outcome.values()) == {"SUCCESS"}
