"""The Triton kernels on a real GPU. scripts/gpu_check.sh runs this with no pytest plugins.

Its rehearsal runs the tests of the real model tiny, on the cpu backend, and skips those marked `gpu`.
"""

import os
from dataclasses import replace

import pytest
import torch

from support.scan_cases import CASES, assert_conforms
from support.triton_cases import DECODING, assert_decodes
from trapezia.kernels.conformance import (
    TOLERANCE,
    Problem,
    errors_by_head,
    head_error,
    random_scan,
    relative_error,
)
from trapezia.kernels.contract import ScanShape
from trapezia.kernels.scan import scan
from trapezia.models.backend import make_scan
from trapezia.models.diagnosis import PAPER_MODELS
from trapezia.models.initialise import build_model
from trapezia.models.trial import Workload, judge, mixer_inputs, scan_errors, training_pass, with_few_heads

REHEARSAL = os.environ.get("TRAPEZIA_REHEARSAL") == "1"
DEVICE, BACKEND, REPEATS = ("cpu", "cpu", 2) if REHEARSAL else ("cuda", "triton", 200)
rehearsed = (lambda test: test) if REHEARSAL else pytest.mark.gpu


def micro_batch(model, resets=False):
    workload = Workload(PAPER_MODELS[model], torch.device(DEVICE), torch.bfloat16, 8, 2048, resets)
    return replace(with_few_heads(workload, 2), length=20, checked_length=20) if REHEARSAL else workload


def paper_layer(batch, length, rank, pairs=32, heads=24, **options):
    return Problem(ScanShape(batch, length, heads, 64, 128, 1, rank, pairs), torch.bfloat16, **options)


@rehearsed
@pytest.mark.parametrize("resets", [False, True], ids=["whole", "resets"])
@pytest.mark.parametrize("model", PAPER_MODELS)
def test_the_real_layer_matches_chunked_by_head_and_gives_the_same_bits(model, resets):
    work = micro_batch(model, resets)
    tried, exact = (make_scan(work.config, backend) for backend in (BACKEND, "chunked"))
    for rows in {work.batch, 1}:  # a single row is cut into spans
        inputs = mixer_inputs(work, rows, work.length, resets=resets)
        verdict = judge(errors_by_head(tried, exact, inputs, None, apart=rows == 1), work.dtype)
        print(f"{model}, {rows} × {work.length}, resets {resets}: largest error", *verdict.worst)
        assert verdict.fault is None
        again = training_pass(tried, replace(work, batch=rows))
        first = again()
        assert all(all(map(torch.equal, first, again())) for _ in range(REPEATS))


@rehearsed
@pytest.mark.parametrize("model", PAPER_MODELS)
def test_the_mixer_matches_the_reference_from_a_state(model):
    work = replace(micro_batch(model), batch=2, carried_state=True, decoding=True)
    scans = (make_scan(work.config, backend) for backend in (BACKEND, "reference"))
    assert judge(scan_errors(*scans, work), work.dtype).fault is None


@rehearsed
def test_a_training_pass_gives_the_gradients_of_plain_autograd():
    """With the head's and the embedding's gradients added in place, against `chunked`, both in bf16."""
    work = micro_batch("MIMO rotary")
    config = replace(work.config, n_layers=2, vocab_size=work.config.vocab_size or 64)
    ids = torch.randint(64, (2, work.length + 1), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    fused, plain = (build_model(config, 0, backend).to(DEVICE) for backend in (BACKEND, "chunked"))
    for weight in fused.parameters():
        weight.grad = torch.zeros_like(weight)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = fused(ids[:, :-1], targets=ids[:, 1:], final_state=False, grads_in_place=True).loss
        wanted = plain(ids[:, :-1], targets=ids[:, 1:]).loss
    (loss + wanted).backward()
    assert loss.item() == pytest.approx(wanted.item(), rel=2e-3)
    for (name, found), exact in zip(fused.named_parameters(), plain.parameters(), strict=True):
        # Here every product of two layers is rounded, and not only the scan's.
        assert head_error(found.grad, exact.grad, None) <= 3 * TOLERANCE[torch.bfloat16], name


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "d_state", "rank"), [(128, 128, 1), (64, 256, 4), (64, 128, 8)])
def test_the_largest_shapes_match_the_reference(head_dim, d_state, rank):
    shape = ScanShape(1, 275, 2, head_dim, d_state, 1, rank, d_state // 4)
    assert_conforms("triton", Problem(shape, torch.bfloat16, initial_state=True), DEVICE)


@pytest.mark.gpu
def test_the_phase_does_not_drift_over_64k_tokens():
    inputs, _ = random_scan(paper_layer(1, 65536, 1, heads=2), DEVICE)
    (y, final), (wanted_y, wanted) = (scan(inputs, backend=backend) for backend in ("triton", "chunked"))
    assert relative_error(y, wanted_y.double()) <= TOLERANCE[torch.bfloat16]
    assert ((final.phase - wanted.phase) / 2).sin().abs().max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("columns", [128256, 7])
def test_the_loss_kernel(columns, dtype):
    from trapezia.kernels.triton.cross_entropy import replace_by_gradient

    torch.manual_seed(0)
    logits = (4 * torch.randn(64, columns, device=DEVICE)).to(dtype)
    targets = torch.randint(columns, (64,), device=DEVICE)
    exact = logits.double().requires_grad_()
    losses = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    (gradient,) = torch.autograd.grad(losses.sum(), exact)
    assert relative_error(replace_by_gradient(logits, targets), losses.detach()) <= TOLERANCE[torch.float32]
    assert relative_error(logits, gradient) <= TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("name", DECODING)
def test_decodes_a_token(name):
    assert_decodes(DECODING[name], DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_the_float64_reference(name):
    assert_conforms("triton", CASES[name], DEVICE)
