"""The triton backend's results, in Triton's interpreter."""

import subprocess
import sys

import pytest
import torch

from support.scan_cases import CASES, assert_conforms, problem
from support.triton_cases import DECODING, assert_decodes
from support.triton_interpreter import interpreted
from trapezia.errors import UserError
from trapezia.kernels.conformance import Problem, random_scan, relative_error
from trapezia.kernels.contract import ScanShape
from trapezia.kernels.scan import scan
from trapezia.kernels.triton.views import view


@pytest.fixture(autouse=True)
def interpreter():
    with interpreted():
        yield


@pytest.mark.parametrize(
    "name", ["siso-length-33", "siso-bare", "mimo-length-17", "mimo-reset-on-one-token", "mimo-bf16"]
)
def test_matches_the_float64_reference(name):
    assert_conforms("triton", CASES[name])


@pytest.mark.parametrize("name", DECODING)
def test_decodes_a_token_and_leaves_the_old_state(name):
    assert_decodes(DECODING[name])


def test_a_reset_lets_nothing_through():
    inputs, state = random_scan(problem(20, heads=1, initial_state=True, dt_range=(1e-3, 1e-2)))
    inputs = inputs._replace(resets=(torch.arange(20) == 9)[None])
    other_x = torch.cat([1e20 * inputs.x[:, :9], inputs.x[:, 9:]], 1)
    y, final = scan(inputs, state, backend="triton")
    other_y, other_final = scan(
        inputs._replace(x=other_x), state._replace(ssm=1e20 * state.ssm), backend="triton"
    )
    assert torch.equal(y[:, 9:], other_y[:, 9:])
    assert torch.equal(final.ssm, other_final.ssm)


def test_a_nan_decay_is_not_hidden():
    inputs, _ = random_scan(problem(5, heads=1))
    inputs.log_decay[0, 2] = float("nan")
    assert scan(inputs, backend="triton")[0][0, 2:].isnan().all()


def test_takes_an_expanded_gradient_and_a_channel_major_input():
    inputs, _ = random_scan(problem(9, rank=2, batch=2, heads=1, gated=False))
    x = inputs.x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).requires_grad_()
    found, exact = (
        torch.autograd.grad(scan(inputs._replace(x=x), backend=backend)[0].sum(), x)[0]
        for backend in ("triton", "reference")
    )
    assert relative_error(found, exact) < 1e-5


def test_reads_slices_of_the_projection_in_place():
    x = torch.empty(2, 50, 4200)[:, 10:30, 1536:3072].unflatten(-1, (24, 64))
    assert view(x).data is x


def test_offsets_beyond_32_bits(tmp_path):
    inputs, _ = random_scan(problem(3, batch=2, heads=1, dtype=torch.float16))
    # A sparse file gives the address space without the memory.
    size = 2**31 + 4096
    memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=size, dtype=torch.float16)
    far = memory.as_strided(inputs.x.shape, (2**31, 1024, 16, 1)).copy_(inputs.x)
    assert view(far).data is far
    assert torch.equal(scan(inputs._replace(x=far), backend="triton")[0], scan(inputs, backend="triton")[0])


@pytest.mark.parametrize("rank", [1, 4])
def test_saves_at_most_14000_bytes_a_token_for_backward(rank):
    shape = ScanShape(1, 2048, heads=24, head_dim=64, d_state=128, rank=rank, pairs=32)
    inputs, _ = random_scan(Problem(shape, torch.bfloat16), "meta")
    inputs.x.requires_grad_()
    y, _ = scan(inputs, backend="triton")
    saved = sum(tensor.nbytes for tensor in y.grad_fn.saved_tensors if tensor is not None)
    assert inputs.x.nbytes + inputs.z.nbytes < saved <= 14_000 * shape.length


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head_dim": 129}, "head_dim is 129"),
        ({"d_state": 258}, "d_state is 258"),
        ({"head_dim": 128, "d_state": 256, "dtype": torch.bfloat16}, "d_state is 256.* at most 128"),
        ({"head_dim": 65, "d_state": 128}, "d_state is 128.* in float32 .* at most 64"),
        ({"rank": 9}, "rank is 9"),
        ({"dtype": torch.float64}, "not float64"),
    ],
)
def test_refuses_by_name(options, reason):
    with pytest.raises(UserError, match=reason):
        scan(*random_scan(problem(2, **options)), backend="triton")


def test_refuses_cpu_tensors_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UserError, match="needs a CUDA device"):
        scan(*random_scan(problem(2)), backend="triton")


@pytest.mark.slow
def test_limits_import_no_triton():
    code = "import sys, trapezia.kernels.triton.limits; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
