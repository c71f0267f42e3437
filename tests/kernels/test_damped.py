from functools import partial

import pytest
import torch

from support.scan_cases import problem
from trapezia.kernels import pieces
from trapezia.kernels.conformance import random_scan, relative_error
from trapezia.kernels.contract import ScanInputs, ScanState, zero_state
from trapezia.kernels.damped import pairs
from trapezia.kernels.damped.scan import critical, overdamped, scan, underdamped

REGIMES = ["underdamped", "critical", "overdamped"]


def exponential(decay, dt, kappa):
    """exp(Δ·A) by torch's own routine, (..., 2, 2)."""
    decay, dt, kappa = torch.broadcast_tensors(decay, dt, kappa)
    entries = torch.stack([0 * decay, 0 * decay + 1, kappa - decay.square(), -2 * decay], -1)
    return torch.linalg.matrix_exp(dt[..., None, None] * entries.unflatten(-1, (2, 2)))


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_closed_forms_equal_the_matrix_exponential_in_value_and_gradient(regime, dtype, tolerance):
    shares = [0, 1e-9, -1e-5, 1e-3, 0.05, 0.0999, 0.1001, -0.4, 0.999, 1]
    points = torch.cartesian_prod(*map(torch.tensor, ([1e-4, 0.3, 1, 8], [1e-4, 0.1, 1, 7, 60], shares)))
    points[:, 2] *= points[:, 0] if regime == "overdamped" else 3
    ours, theirs = points.to(dtype).requires_grad_(), points.to(dtype).detach().double().requires_grad_()

    decay, dt, rate = ours.T
    closed_form = {"underdamped": underdamped, "critical": critical, "overdamped": overdamped}[regime]
    closed = closed_form(*((decay, dt) if regime == "critical" else (decay, dt, rate)))
    decay, dt, rate = theirs.T
    exact = exponential(
        decay, dt, {"underdamped": -1, "critical": 0, "overdamped": 1}[regime] * rate.square()
    )

    weights = torch.randn(exact.shape, generator=torch.Generator().manual_seed(0))
    results = []
    for matrices, leaf in ((closed.movedim(-1, 0), ours), (exact, theirs)):
        results.append([matrices.flatten(1), *torch.autograd.grad((matrices * weights).sum(), leaf)])
    for found, wanted in zip(*results, strict=True):
        scale = wanted.abs().amax(1, keepdim=True).clamp(min=1)  # each point by its own
        assert ((found - wanted).abs() / scale).max() < tolerance


def by_the_equations(inputs, state, regime):
    """The recurrence on whole N × N transitions, with the trapezoid as it is defined."""
    heads, size, count = inputs.x.shape[2], inputs.B.shape[-1], inputs.frequency.shape[-1]
    keys, queries = (
        pieces.per_head(*pair, heads) for pair in [(inputs.B, inputs.B_bias), (inputs.C, inputs.C_bias)]
    )
    values, dt = pieces.values(inputs), inputs.dt.unsqueeze(-1)
    decay, nu = -inputs.log_decay.unsqueeze(-1) / dt, inputs.frequency
    kappa = {
        "underdamped": -nu.square(),
        "critical": 0 * nu,
        "overdamped": (0.95 * decay * nu.tanh()).square(),
    }
    matrices = inputs.log_decay.exp()[..., None, None] * torch.eye(size)
    index = torch.stack([torch.arange(count), torch.arange(count) + size // 2], -1)
    matrices[..., index[:, :, None], index[:, None, :]] = exponential(decay, dt, kappa[regime])
    if inputs.resets is not None:
        matrices = matrices * ~inputs.resets[..., None, None, None]
    ssm, _, key, value = state or zero_state(inputs)
    reads = []
    for t in range(inputs.x.shape[1]):
        step, share = dt[:, t, :, None], inputs.trapezoid[:, t, :, None, None]
        ssm = (ssm + (1 - share) * step * value.mT @ key) @ matrices[:, t].mT
        key, value = keys[:, t], values[:, t]
        ssm = ssm + share * step * value.mT @ key
        reads.append(queries[:, t] @ ssm.mT)
    return pieces.finish(inputs, torch.stack(reads, 1), values), ScanState(ssm, None, key, value)


def results(run, case, dtype):
    inputs, state = random_scan(case)
    named = {**inputs._asdict(), **(state._asdict() if state else {})}
    leaves = {
        name: tensor.to(dtype).requires_grad_()
        for name, tensor in named.items()
        if tensor is not None and name not in ("resets", "phase")
    }
    inputs = inputs._replace(**{name: leaves[name] for name in leaves.keys() & ScanInputs._fields})
    y, final = run(
        inputs, state and state._replace(**{name: leaves[name] for name in ("ssm", "key", "value")})
    )
    outputs = {"y": y, "ssm": final.ssm, "key": final.key, "value": final.value}
    generator = torch.Generator().manual_seed(1)
    loss = sum((tensor * torch.randn(tensor.shape, generator=generator)).sum() for tensor in outputs.values())
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return outputs | {f"grad {name}": grad for name, grad in zip(leaves, grads, strict=True)}


CASES = {
    **{f"length-{length}": problem(length, initial_state=True) for length in (1, 2, 15, 16, 17)},
    "mimo-resets": problem(70, rank=3, batch=2, initial_state=True, resets=True, strided=True),
    "all-pairs-ungated": problem(35, fraction=1, gated=False, weights=False, head_dim=20, d_state=6),
    "groups": problem(20, rank=2, heads=4, groups=2, fraction=0.25, per_head_frequency=True),
    "paper-head": problem(20, heads=1, head_dim=64, d_state=64),
    "wide-mimo": problem(20, rank=2, heads=1, head_dim=80, d_state=8),
    "extremes": problem(40, dt_range=(1e-5, 20.0), decay_range=(1e-3, 10.0)),
}


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("name", CASES)
def test_every_path_follows_the_equations(regime, name):
    exact = results(lambda *call: by_the_equations(*call, regime), CASES[name], torch.float64)
    for backend in ("reference", "chunked", "cpu"):

        def run(*call, backend=backend):
            return scan(*call, backend=backend, regime=regime, overdamping=0.95)

        found = results(run, CASES[name], torch.float32)
        errors = {key: relative_error(found[key], exact[key]) for key in exact}
        assert not {key: error for key, error in errors.items() if not error < 1e-4}, backend


def test_a_scan_in_spans_gives_the_same_results(monkeypatch):
    run, case = partial(scan, backend="chunked", regime="underdamped"), CASES["mimo-resets"]
    whole = results(run, case, torch.float64)
    monkeypatch.setattr(pairs, "SPAN_ELEMENTS", 1)
    torch.testing.assert_close(results(run, case, torch.float64), whole)
