"""The bf16 gradient of the rotary frequencies, head by head, against float64.

It is what remains of terms that nearly cancel, and a head with a large Δ leaves the least of them.
"""

from functools import partial

import pytest
import torch

from support.frequency_gradient import BOUND, errors_by_head, mixer_inputs
from support.triton_interpreter import interpreted
from trapezia.kernels.damped import scan as damped
from trapezia.kernels.scan import scan
from trapezia.kernels.triton import tiling

slow = pytest.mark.slow
H100, A100 = tiling.Device(132, 227 * 1024), tiling.Device(108, 163 * 1024)
# Two spans, which the last document crosses, between a state that enters and one that leaves.
CARRIED = {"length": 400, "resets": (37, 41, 192), "carried": True}


def assert_accurate(found):
    assert found["frequency"].max() < BOUND, found["frequency"]
    assert found["dt"].max() < 0.005, found["dt"]  # the phase's gradient reaches it too


@pytest.mark.parametrize(
    ("rank", "device", "options"),
    [
        pytest.param(1, H100, {}, id="siso"),
        pytest.param(4, H100, {"length": 64}, id="mimo"),
        pytest.param(1, H100, CARRIED, id="siso-carried", marks=slow),
        pytest.param(4, H100, CARRIED, id="mimo-carried", marks=slow),
        pytest.param(4, A100, {"steps": (0.1, 2.0)}, id="mimo-short-chunks", marks=slow),
    ],
)
def test_triton(monkeypatch, rank, device, options):
    monkeypatch.setattr(tiling, "describe", lambda _: device)
    inputs, state = mixer_inputs(rank, **options)
    with interpreted():
        assert_accurate(errors_by_head(scan, "triton", inputs, state))


@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("backend", ["cpu", "chunked"])
def test_the_backends_that_compute_in_fp32(backend, rank):
    assert_accurate(errors_by_head(scan, backend, *mixer_inputs(rank, **CARRIED)))


@pytest.mark.parametrize("regime", ["underdamped", "overdamped"])
def test_the_damped_scan(regime):
    inputs, state = mixer_inputs(4, length=64, resets=(37,), carried=True)
    assert_accurate(errors_by_head(partial(damped.scan, regime=regime), "cpu", inputs, state))


def triton_gradients(grad_y):
    inputs, _ = mixer_inputs(1, length=20, steps=(1.0,))
    leaves = [tensor.requires_grad_() for tensor in (inputs.B, inputs.C, inputs.frequency)]
    with interpreted():
        y, _ = scan(inputs, backend="triton")
        return torch.autograd.grad(y, leaves, grad_y.to(y.dtype).expand_as(y))


@pytest.mark.parametrize("scale", [0, 2.0**-70, 2.0**70])
def test_tritons_precision_does_not_depend_on_the_scale_of_the_loss(scale):
    grad_y = torch.randn(1, 20, 1, 64, generator=torch.Generator().manual_seed(0))
    for scaled, plain in zip(triton_gradients(scale * grad_y), triton_gradients(grad_y), strict=True):
        assert torch.equal(scaled, scale * plain)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_triton_does_not_hide_a_gradient_that_is_not_finite(value):
    grad_y = torch.ones(1, 20, 1, 64)
    grad_y[0, 9, 0, 3] = value
    assert not any(gradient.isfinite().all() for gradient in triton_gradients(grad_y))
