"""What the conformance suite does not ask of the cpu backend."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch

from support.scan_cases import CASES, assert_conforms, problem
from trapezia.errors import UserError
from trapezia.kernels import linear
from trapezia.kernels.conformance import TOLERANCE, decoding_errors, random_scan, relative_error
from trapezia.kernels.contract import ScanInputs
from trapezia.kernels.cpu import library
from trapezia.kernels.scan import scan
from trapezia.train.bench.measure import saved_bytes

# Several segments, and heads that share B, C and the frequency.
SHARED = problem(600, rank=2, batch=2, heads=6, groups=2, resets=True, initial_state=True)


def results(inputs, state=None):
    inputs = ScanInputs._make(
        t if t is None else t.detach().requires_grad_(t.is_floating_point()) for t in inputs
    )
    y, final = scan(inputs, state, backend="cpu")
    leaves = {name: t for name, t in inputs._asdict().items() if t is not None and t.requires_grad}
    grads = torch.autograd.grad((y, final.ssm), list(leaves.values()), (y.detach(), final.ssm.detach()))
    return {"y": y, "ssm": final.ssm, "phase": final.phase, **dict(zip(leaves, grads, strict=True))}


def same_bits(found, expected):
    return all(
        found[name].detach().numpy().tobytes() == t.detach().numpy().tobytes() for name, t in expected.items()
    )


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("instructions", ["avx2", "portable"])
def test_the_narrower_instruction_sets(monkeypatch, skip_outside_ci, instructions):
    if instructions == "avx2" and library.instruction_set() == "portable":
        skip_outside_ci("this processor has no AVX2")
    monkeypatch.setattr(library, "instruction_set", lambda: instructions)
    for name, case in CASES.items():
        if "length" not in name or name.endswith("-17"):
            assert_conforms("cpu", case)
    assert max(decoding_errors("cpu", CASES["mimo-odd-sizes"]).values()) < 1e-4
    monkeypatch.setattr(linear, "kernel_is_faster", lambda: True)
    a, b = torch.randn(150, 141), torch.randn(203, 141)
    assert relative_error(linear.matmul(a, b.T), a.double() @ b.double().T) < 1e-5


@pytest.mark.parametrize(
    "case",
    [
        *(problem(length, heads=1, initial_state=True) for length in (255, 256, 257)),
        *(problem(21, rank, head_dim=4, d_state=2, fraction=1) for rank in (5, 8, 17, 40)),
        *(problem(35, head_dim=size, d_state=2 * size, fraction=0.7) for size in (48, 80)),
        problem(270, 3, batch=2, heads=4, groups=2, resets=True, per_head_frequency=True, gated=False),
        problem(rank=2, dtype=torch.float16, initial_state=True),
    ],
    ids=lambda case: "-".join(map(str, case.shape)),
)
def test_the_edges_of_its_own_tiles(case):
    assert_conforms("cpu", case)


@pytest.mark.parametrize("kind", ["siso", "mimo"])
@pytest.mark.parametrize("name", ["resets", "groups", "ungated", "bare", "strided", "odd-sizes", "bf16"])
def test_decoding(kind, name):
    case = CASES[f"{kind}-{name}"]
    assert max(decoding_errors("cpu", case).values()) < TOLERANCE[case.dtype]


def test_decoding_leaves_the_state_as_it_was():
    inputs, state = random_scan(problem(1, fraction=1, initial_state=True))
    before = [part.clone() for part in state]
    scan(inputs, state, backend="cpu")
    assert all(map(torch.equal, state, before))


def test_the_phase_and_a_long_memory_hold_over_64k_tokens():
    inputs, _ = random_scan(problem(65536, heads=1, decay_range=(1e-4, 1e-3)))
    y, final = scan(inputs, backend="cpu")
    exact_y, exact = scan(inputs._replace(x=inputs.x.double()), backend="chunked")
    assert relative_error(y, exact_y) < 1e-4
    assert relative_error(final.phase.sin(), exact.phase.sin()) < 1e-4


@pytest.mark.parametrize("openmp", [True, False])
def test_results_have_the_same_bits_on_any_number_of_threads(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(library, "_torch_openmp", lambda: 0)
    scan_arguments = random_scan(SHARED)
    with threads(1):
        expected = results(*scan_arguments)
    for count in (2, 5):
        with threads(count):
            assert same_bits(results(*scan_arguments), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_on_threads():
    # Small enough that torch's own operations, which would hang in the child, stay on one thread.
    inputs, _ = random_scan(problem(40, fraction=0))
    with threads(2):
        expected = scan(inputs, backend="cpu")[0].numpy()
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(int((scan(inputs, backend="cpu")[0].numpy() != expected).any()))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_nan_stays_in_its_row_of_the_batch():
    inputs, _ = random_scan(problem(45, rank=3, batch=2))
    clean = results(inputs)
    for name in ("x", "B", "C", "z", "dt", "log_decay", "frequency"):
        getattr(inputs, name)[0] = torch.nan
    found = results(inputs)
    assert found["y"][0].isnan().all()
    for name in ("y", "ssm", "x", "B", "C", "z", "dt", "log_decay", "trapezoid", "frequency"):
        assert torch.equal(found[name][1], clean[name][1]), name


def test_denormals_are_flushed_inside_and_only_there():
    inputs, _ = random_scan(problem(100, weights=False, gated=False, fraction=0))
    inputs.x[:, 1:] = 0
    y, _ = scan(inputs._replace(log_decay=torch.full_like(inputs.dt, -1.0)), backend="cpu")
    assert 1e-38 < y[y != 0].abs().min().item() < 1e-36
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


def test_offsets_beyond_32_bits(tmp_path):
    inputs, _ = random_scan(problem(3))
    stride, path = 2**30 + 64, tmp_path / "sparse"
    with path.open("wb") as file:
        file.truncate(4 * (2 * stride + 32))
    memory = torch.from_file(str(path), shared=True, size=2 * stride + 32)
    far_apart = memory.as_strided(inputs.x.shape, (0, stride, 16, 1)).copy_(inputs.x)
    assert same_bits(results(inputs._replace(x=far_apart)), results(inputs))
    path.unlink()


@pytest.mark.parametrize("rank", [1, 4])
def test_it_saves_at_most_14000_bytes_a_token_in_bf16(rank):
    case = problem(512, rank, heads=24, head_dim=64, d_state=128, dtype=torch.bfloat16)
    inputs, _ = random_scan(case)
    inputs.x.requires_grad_()
    given = sum(tensor.nbytes for tensor in inputs if tensor is not None)
    assert given < saved_bytes(lambda: scan(inputs, backend="cpu")) <= 14_000 * 512


def test_float64_is_refused_by_name():
    inputs, _ = random_scan(problem(4))
    with pytest.raises(UserError, match=r"cpu backend.*not float64"):
        scan(inputs._replace(x=inputs.x.double()), backend="cpu")
