"""The adapter, with upstream's real Python, and its SISO kernels in Triton's interpreter."""

import ast
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.frequency_gradient import BOUND, errors_by_head, mixer_inputs
from support.scan_cases import assert_conforms, problem
from support.upstream import fetched, upstream_kernels
from trapezia.errors import UserError
from trapezia.kernels import reference, upstream
from trapezia.kernels.conformance import random_scan
from trapezia.kernels.contract import ScanInputs, get_shape
from trapezia.kernels.scan import scan

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed(skip_outside_ci):
    return fetched("mamba_ssm", skip_outside_ci)


@pytest.fixture
def siso_kernels(installed):
    with upstream_kernels(installed):
        yield


def bf16_problem(**options):
    return problem(head_dim=32, dtype=torch.bfloat16, final_state=False, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"fraction": 0}, {"fraction": 1}, {"fraction": 0.2, "gated": False, "groups": 2, "heads": 4}],
    ids=["rotary", "non-rotary", "all-rotary", "odd-pairs-ungated-groups"],
)
def test_siso_matches_the_reference(siso_kernels, options):
    assert_conforms("mamba_ssm", bf16_problem(**options))


def test_a_state_and_resets_are_refused_by_name(siso_kernels):
    for options in ({"initial_state": True}, {"resets": True}):
        with pytest.raises(UserError, match=r"mamba_ssm backend does not work with .*Use triton"):
            scan(*random_scan(bf16_problem(**options)), backend="mamba_ssm")


def test_groups_that_mimos_backward_pass_lacks_are_refused(siso_kernels):
    with pytest.raises(UserError, match="one group of B and C, or one for each head"):
        scan(*random_scan(bf16_problem(rank=4, heads=4, groups=2)), backend="mamba_ssm")


def test_the_noisy_frequency_gradient_rules_out_only_rotary_models(siso_kernels):
    inputs, _ = mixer_inputs(1)
    assert errors_by_head(scan, "mamba_ssm", inputs, None)["frequency"].max() > 2 * BOUND
    assert "frequencies" in upstream.inaccuracy(get_shape(inputs))
    assert upstream.inaccuracy(get_shape(inputs._replace(frequency=None))) is None


@pytest.mark.parametrize(("major", "stages"), [(9, {1, 2, 3}), (10, {1}), (12, {1})])
def test_siso_is_not_pipelined_on_blackwell(siso_kernels, monkeypatch, major, stages):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    assert upstream.unavailable(bf16_problem().shape) is None
    tuner = sys.modules[upstream.SISO_FORWARD].mamba3_siso_fwd_kernel
    assert {config.num_stages for config in tuner.configs} == stages


def test_mimo_kernels_are_traced_once_for_each_variant(installed, skip_outside_ci, tmp_path):
    """In a process of its own, as TileLang changes the path and the environment."""
    fetched("tilelang", skip_outside_ci)
    done = subprocess.run(
        [sys.executable, "-m", "support.upstream", installed],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TILELANG_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    first, another_length, ungated = json.loads(done.stdout.splitlines()[-1])
    assert (first, another_length, ungated) == (3, 0, 3)


@pytest.mark.parametrize("options", [{}, {"fraction": 0}, {"fraction": 0.7, "gated": False}])
def test_mimo_arguments_follow_upstreams_signature_and_conventions(installed, monkeypatch, options):
    """TileLang needs a GPU, so this checks the adapter alone: the recurrence reads what it passes."""
    source = ast.parse((installed / "ops/tilelang/mamba3/mamba3_mimo.py").read_text())
    [signature] = [node.args for node in source.body if getattr(node, "name", "") == "mamba3_mimo"]
    names = [argument.arg for argument in signature.args]

    def read_as_upstream_does(**given):
        assert set(names[: -len(signature.defaults)]) <= given.keys() <= set(names)
        assert given["Angles"].shape[2:] == (2, 32 // given["rotary_dim_divisor"])
        assert given["chunk_size"] == 16
        renamed = {"x": "V", "B": "K", "C": "Q", "B_bias": "K_bias", "C_bias": "Q_bias", "D": "D", "z": "Z"}
        renamed |= {"mimo_x": "MIMO_V", "mimo_z": "MIMO_Z", "mimo_o": "MIMO_Out"}
        inputs = ScanInputs(
            dt=given["DT"].mT,
            log_decay=given["ADT"].mT,
            trapezoid=given["Trap"].mT.float().sigmoid(),
            frequency=math.pi * given["Angles"].tanh(),
            **{ours: given[theirs] for ours, theirs in renamed.items()},
        )
        return reference.scan(inputs, None)[0]

    monkeypatch.setattr(upstream, "_kernel", lambda rank: read_as_upstream_does)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert_conforms("mamba_ssm", bf16_problem(rank=4, **options))
