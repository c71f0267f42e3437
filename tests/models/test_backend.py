"""How `auto` and `doctor` choose and judge the scan's backends."""

import math
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from support import stand_in_scans
from support.processes import is_gone
from support.scan_cases import problem
from support.stand_in import wait_for
from trapezia.errors import MachineFault, UserError
from trapezia.kernels import fused, upstream
from trapezia.kernels.backends import BACKENDS, Backend
from trapezia.kernels.conformance import random_scan
from trapezia.kernels.isolation import run_isolated
from trapezia.kernels.scan import scan
from trapezia.models import backend, diagnosis
from trapezia.models.backend import choose_backend, explain_unusable, make_scan, pick_fastest, try_backend
from trapezia.models.config import ModelConfig
from trapezia.models.trial import SHORT, Verdict, Workload, try_scan
from trapezia.ranks import Ranks
from trapezia.train.backend import agree_on_backend
from trapezia.train.config import load_config
from trapezia.train.distributed import DistContext as Team

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
TINY = load_config("tiny", {"precision": "fp32", "batch.micro": 2})
WORKLOAD = Workload(TINY.model, CPU, torch.float32, batch=2, checked_length=SHORT)


@pytest.fixture(autouse=True)
def nothing_remembered():
    try_backend.cache_clear(), choose_backend.cache_clear()
    yield
    try_backend.cache_clear(), choose_backend.cache_clear()


@pytest.fixture
def faulty_cpu_kernels(monkeypatch):
    sound = fused.scan
    monkeypatch.setattr(
        fused, "scan", lambda name, inputs, *rest: sound(name, inputs._replace(D=inputs.D * 2), *rest)
    )


@pytest.fixture
def among(monkeypatch):
    """What a run's `auto` takes among stand-ins."""

    def choose(*names):
        def stand_in(config, name):
            return getattr(stand_in_scans, name) if name in names else make_scan(config, name)

        for name in names:
            monkeypatch.setitem(BACKENDS, name, Backend("trapezia.kernels.chunked"))
        monkeypatch.setitem(backend.CANDIDATES, "cpu", names)
        monkeypatch.setattr(backend, "make_scan", stand_in)
        return agree_on_backend(TINY, Team(Ranks(), CPU))

    return choose


def fault_of(tried, workload=WORKLOAD):
    return try_scan(tried, make_scan(workload.config, "reference"), workload, loss=False, timed=False).fault


@pytest.mark.parametrize("training", [True, False])
def test_a_cpu_takes_the_fused_backend_without_a_child_process(capsys, monkeypatch, training):
    monkeypatch.setattr(backend, "run_isolated", None)
    assert choose_backend(TINY.model, "auto", CPU, torch.float32, training=training) == "cpu"
    assert capsys.readouterr().err.endswith(": cpu\n")


def test_a_trial_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    with torch.inference_mode():
        assert choose_backend(TINY.model, "auto", CPU, torch.float32, training=False) == "cpu"
    assert torch.equal(torch.get_rng_state(), before)


def test_auto_passes_over_a_backend_that_disagrees(capsys, faulty_cpu_kernels):
    assert choose_backend(TINY.model, "auto", CPU, torch.float32, training=True) == "chunked"
    assert "differs from the reference" in capsys.readouterr().err
    with pytest.raises(MachineFault, match="The cpu backend failed its trial"):
        agree_on_backend(replace(TINY, backend="cpu"), Team(Ranks(), CPU))


@pytest.mark.slow
def test_auto_ends_on_the_fastest_sound_candidate_and_says_why(among, capsys):
    assert among("crashing", "wrong_gradient", "slow", "slow_to_start") == "slow_to_start"
    said = capsys.readouterr().err
    assert "Not using the crashing backend: its trial crashed (Segmentation fault)" in said
    assert "Not using the wrong_gradient backend: its grad log_decay differs from the reference" in said
    assert "Not using the slow backend: a layer's scan takes" in said
    assert "Scan backend for training: slow_to_start (a layer's scan takes" in said


def test_auto_outlives_candidates_that_hang(among, capsys, monkeypatch):
    monkeypatch.setattr(backend, "TRIAL_SECONDS", 1)
    assert among("hanging", "slow") == "chunked"
    assert "Not using the hanging backend: its trial did not finish in 1 s" in capsys.readouterr().err


def test_a_request_to_stop_is_not_taken_for_a_crash():
    assert run_isolated(stand_in_scans.signalled, CPU, 300) == "finished"


@pytest.mark.slow
def test_a_trial_ends_with_the_process_that_started_it(tmp_path):
    work = partial(stand_in_scans.outlive_parent, tmp_path / "pid")
    program = "import pickle, sys; run, *arguments = pickle.load(sys.stdin.buffer); run(*arguments)"
    call, tests = pickle.dumps((run_isolated, work, CPU, 3600)), Path(__file__).parents[1]
    assert (
        subprocess.run([sys.executable, "-c", program], input=call, cwd=tests, check=False).returncode == -9
    )
    wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())), 60, lambda: "the trial runs on")


def test_all_ranks_take_what_is_sound_on_each_and_quickest_on_the_slowest(capsys):
    def rank(triton, mamba_ssm):
        return {"triton": Verdict(seconds=triton), "mamba_ssm": Verdict(seconds=mamba_ssm)}

    assert pick_fastest([rank(3, 1), rank(3, 2)], "training") == "mamba_ssm"
    assert pick_fastest([rank(3, 1), rank(3, 4)], "training") == "triton"
    assert pick_fastest([rank(math.inf, math.inf)], "training") == "triton"
    assert (
        pick_fastest([rank(3, 1), rank(3, 1) | {"mamba_ssm": Verdict("it crashed")}], "training") == "triton"
    )
    assert "Not using the mamba_ssm backend: on rank 1, it crashed." in capsys.readouterr().err


def test_a_small_heads_error_is_not_hidden_by_a_large_head():
    """The first head's Δ is 0.01, so its share of the frequencies' gradient is slight."""

    def tried(inputs, state):
        by_head = inputs._replace(frequency=inputs.frequency.expand(-1, -1, 4, -1))
        factors = torch.tensor([[1.1], [1], [1], [1]])
        return stand_in_scans.with_gradient_scaled("frequency", factors)(by_head, state)

    in_bf16 = replace(WORKLOAD, dtype=torch.bfloat16)
    assert fault_of(stand_in_scans.sound, in_bf16) is None
    assert "grad frequency differs from the reference by 1.0e-01" in fault_of(tried, in_bf16)


@pytest.mark.parametrize(
    "misread",
    [
        lambda inputs: inputs._replace(resets=None),
        lambda inputs: inputs._replace(B_bias=inputs.B_bias.flip(0)),
        lambda inputs: inputs._replace(mimo_o=inputs.mimo_o.flip(1)),
        lambda inputs: inputs._replace(z=inputs.z.flip(0)),
        lambda inputs: inputs if inputs.x.is_contiguous() else inputs._replace(x=inputs.z),
        lambda inputs: inputs if torch.is_grad_enabled() else inputs._replace(D=None),
    ],
    ids=["resets", "heads", "ranks", "rows", "strides", "validation"],
)
def test_the_trial_finds_a_scan_that_misreads_its_inputs(misread):
    def tried(inputs, state):
        return stand_in_scans.sound(misread(inputs), state)

    assert "differs from the reference" in fault_of(tried, replace(WORKLOAD, resets=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"mixer": "mamba2"},
        {"mixer": "attention"},
        {"dynamics": "critical"},
        {"out_norm": True, "n_groups": 2},
    ],
)
def test_other_mixers_pass_their_trial(settings):
    assert (
        choose_backend(replace(TINY.model, **settings), "auto", CPU, torch.float32, training=False) == "cpu"
    )


@pytest.mark.parametrize("name", ["triton", "mamba_ssm"])
def test_a_named_backend_never_falls_back(name):
    with pytest.raises(UserError, match=f"The {name} backend cannot run: .*CUDA"):
        choose_backend(TINY.model, name, CPU, torch.float32, training=True)
    with pytest.raises(UserError, match=f"The {name} backend cannot run"):
        scan(*random_scan(problem()), backend=name)


def test_upstreams_limits_are_known_before_training():
    for need, settings, uses in [
        ("resets", {}, {"training": True, "resets": True}),
        ("activation checkpointing", {}, {"training": True, "checkpointing": True}),
        ("static dynamics", {"dynamics": "static"}, {"training": True}),
        ("a carried state", {}, {"training": False}),
    ]:
        with pytest.raises(UserError, match=f"does not work with .*{need}"):
            choose_backend(ModelConfig(**settings), "mamba_ssm", CUDA, torch.bfloat16, **uses)
    assert "bf16" in explain_unusable("mamba_ssm", Workload(ModelConfig(), CUDA, torch.float32))
    assert "head_dim" in explain_unusable(
        "mamba_ssm", Workload(ModelConfig(head_dim=16), CUDA, torch.bfloat16)
    )


def test_upstream_trains_a_rotary_model_only_by_name(capsys, monkeypatch):
    noisy = Verdict("its grad frequency differs", {"y": 0.01, "grad frequency": 0.05})
    monkeypatch.setattr(
        backend, "run_isolated", lambda work, *_: Verdict() if BACKENDS["triton"] in work.args else noisy
    )
    monkeypatch.setattr(upstream, "unavailable", lambda shape: None)
    config, team = load_config("187m-siso", {"precision": "bf16"}), Team(Ranks(), CUDA)
    assert agree_on_backend(config, team) == "triton"
    assert "Not using the mamba_ssm backend: its gradient of the rotary" in capsys.readouterr().err
    assert agree_on_backend(replace(config, backend="mamba_ssm"), team) == "mamba_ssm"
    assert "warning: The mamba_ssm backend is a poor choice" in capsys.readouterr().err
    noisy.errors["y"] = 0.5
    with pytest.raises(MachineFault, match="its y differs"):
        agree_on_backend(replace(config, backend="mamba_ssm"), team)


def test_an_unknown_name_lists_the_backends():
    with pytest.raises(UserError, match="Choose from: reference, chunked, cpu, triton, mamba_ssm"):
        choose_backend(TINY.model, "cuda", CPU, torch.float32, training=True)


@pytest.mark.parametrize("name", ["dt", "C", "D", "mimo_o", "frequency", "resets"])
def test_a_tensor_of_the_wrong_shape_never_reaches_a_kernel(name):
    inputs, state = random_scan(problem(rank=2, batch=2, resets=True))
    with pytest.raises(UserError, match=f"The scan's {name} is"):
        scan(inputs._replace(**{name: getattr(inputs, name)[:1]}), state, backend="cpu")


def test_doctor_passes_here_and_says_what_is_missing(cli):
    report = cli("doctor", "--device", "cpu", "--length", "1", "--json").json
    verdicts = {(found["kernel"], found["verdict"]) for found in report["kernels"]}
    missing = {("triton", "unavailable"), ("mamba_ssm", "unavailable")}
    assert verdicts == {("chunked", "ok"), ("cpu", "ok"), ("loss", "ok"), *missing}
    assert report["packages"]["torch"].startswith("2.")


def test_doctor_fails_on_a_wrong_kernel(cli, faulty_cpu_kernels):
    outcome = cli("doctor", "--device", "cpu", "--length", "2")
    assert outcome.status == 1
    assert "wrong" in outcome.out and "Do not train with it" in outcome.out


def test_doctor_and_a_run_report_the_assembler_of_a_hopper_gpu(cli, capfd, monkeypatch):
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    monkeypatch.setattr(diagnosis, "resolve_device", lambda _: CUDA)
    for module in (backend, diagnosis):
        monkeypatch.setattr(module, "try_backend", lambda *_, **__: Verdict(errors={"y": 0.0}))
    report = cli("doctor", "--json").json
    assert report["assembler"]["version"].startswith("12.8")
    assert "has miscompiled" in report["assembler"]["problem"]
    assert ("triton", "ok") in {(found["kernel"], found["verdict"]) for found in report["kernels"]}
    assert agree_on_backend(load_config("187m", {"precision": "bf16"}), Team(Ranks(), CUDA)) == "triton"
    assert "warning: ptxas 12.8" in capfd.readouterr().err
