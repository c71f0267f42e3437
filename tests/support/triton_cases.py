"""What the triton backend is checked on beside `scan_cases`, in the interpreter and on a GPU alike."""

import torch

from support.scan_cases import problem
from trapezia.kernels.conformance import TOLERANCE, random_scan, relative_error
from trapezia.kernels.scan import scan

DECODING = {
    "siso": problem(1, batch=2, initial_state=True, resets=True),
    "mimo-groups": problem(1, 4, heads=4, groups=2, initial_state=True, per_head_frequency=True),
    "bare": problem(1, 2, 0, gated=False, weights=False, initial_state=True),
    "odd-strided": problem(1, 3, 0.3, head_dim=20, d_state=22, strided=True, initial_state=True),
    "paper-bf16": problem(1, 4, heads=1, head_dim=64, d_state=128, dtype=torch.bfloat16, initial_state=True),
}


def assert_decodes(case, device="cpu"):
    inputs, state = random_scan(case, device)
    before = [tensor.clone() for tensor in state]
    y, final = scan(inputs, state, backend="triton")
    exact_y, exact = scan(inputs._replace(x=inputs.x.double()), state, backend="reference")
    assert all(map(torch.equal, state, before))
    assert y.dtype == case.dtype
    assert relative_error(y, exact_y) <= TOLERANCE[case.dtype]
    for found, wanted in zip(final, exact, strict=True):
        assert found.shape == wanted.shape
        assert not wanted.numel() or relative_error(found, wanted) <= TOLERANCE[torch.float32]
