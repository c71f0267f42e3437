"""The paths of the triton backend that depend on the device or on length, in Triton's interpreter."""

import pytest
import torch

from support.scan_cases import assert_conforms, problem
from support.triton_interpreter import interpreted
from trapezia.kernels import conformance
from trapezia.kernels.contract import ScanShape
from trapezia.kernels.triton import tiling

H100 = tiling.Device(132, 227 * 1024)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setattr(tiling, "describe", lambda device: H100)
    with interpreted():
        yield


@pytest.mark.parametrize(
    ("batch", "length", "spans"), [(8, 2048, 1), (4, 2048, 2), (1, 2048, 8), (1, 65536, 11), (1, 100, 1)]
)
def test_spans_fill_the_gpu_and_cover_the_sequence(batch, length, spans):
    count, tokens = tiling.cut_into_spans(ScanShape(batch, length, 24, 64, 128), H100)
    assert count == spans
    assert (count - 1) * tokens < length <= count * tokens


@pytest.mark.parametrize(
    ("case", "processors"),
    [
        (problem(530, heads=1, initial_state=True, dt_range=(1e-3, 1e-2)), 132),
        pytest.param(problem(800, 2, heads=1, initial_state=True, dt_range=(1e-3, 1e-2)), 1, marks=slow),
        pytest.param(problem(257, batch=2, initial_state=True, resets=True), 132, marks=slow),
        pytest.param(problem(512, fraction=0, heads=1, gated=False, dt_range=(1e-3, 1e-2)), 132, marks=slow),
    ],
    ids=["three-spans", "two-segments-each", "resets", "non-rotary"],
)
def test_spans_in_parallel(monkeypatch, case, processors):
    device = H100._replace(processors=processors)
    monkeypatch.setattr(tiling, "describe", lambda _: device)
    assert tiling.cut_into_spans(case.shape, device)[0] > 1
    assert_conforms("triton", case)


@slow
@pytest.mark.parametrize("position", [255, 256])
def test_a_long_last_document(monkeypatch, position):
    """Random resets are too frequent for the last one to fall a segment or more before the end."""
    random_scan = conformance.random_scan

    def with_one_reset(case, device):
        inputs, state = random_scan(case, device)
        return inputs._replace(resets=(torch.arange(case.shape.length) == position)[None]), state

    monkeypatch.setattr(conformance, "random_scan", with_one_reset)
    assert_conforms("triton", problem(520, heads=1, initial_state=True, dt_range=(1e-3, 1e-2)))


@slow
@pytest.mark.parametrize("rank", [1, 4, 8])
@pytest.mark.parametrize("rows", tiling.CHUNK_ROWS)
def test_every_chunk_height_in_fp32(monkeypatch, rows, rank):
    monkeypatch.setattr(tiling, "CHUNK_ROWS", (rows, rows))
    assert_conforms("triton", problem(2 * rows // rank + 1, rank, heads=1, initial_state=True))


@slow
@pytest.mark.parametrize(
    "case",
    [
        problem(20, 2, 1, heads=1, head_dim=64, d_state=256, dtype=torch.float16),
        problem(20, 2, 0.1, heads=1, head_dim=128, d_state=128, dtype=torch.float16),
        problem(20, 3, heads=1, head_dim=1, d_state=2, fraction=1),
        problem(20, 3, gated=False),
        problem(rank=4, dtype=torch.float16, initial_state=True),
    ],
    ids=["widest-state", "widest-head", "smallest", "padded-rank-ungated", "fp16"],
)
def test_the_limits_of_shape_and_dtype(case):
    assert_conforms("triton", case)


@slow
def test_bf16_errors_do_not_pile_up_along_the_sequence():
    case = problem(1024, 4, heads=1, head_dim=64, d_state=128, dtype=torch.bfloat16, final_state=False)
    assert_conforms("triton", case)
