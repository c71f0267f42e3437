import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.tiny_models import tiny_config
from trapezia.models import backend as selection
from trapezia.models.config import ModelConfig
from trapezia.peak_memory import peak_bytes
from trapezia.train.bench import measure, scan, suite
from trapezia.train.bench.measure import saved_bytes
from trapezia.train.bench.options import Options
from trapezia.train.bench.trials import FORMAT, Case, Measurement, Report, Trial, relative_times, run_trials

CPU = torch.device("cpu")
QUICK = ("bench", "--config", "tiny", "--lengths", 32, 128, "--rounds", 1, "--seconds", 0)
BRIEF = Options(lengths=(32,), backends=("cpu",), rounds=1, seconds=0)
MACHINE = measure.Machine("any", CPU, 1, "fp32", "2", 10**9, {"torch": 1e9}, 1e9)


@pytest.fixture(autouse=True)
def small_yardsticks(monkeypatch):
    monkeypatch.setitem(measure.MATRIX_SIZE, "cpu", 64)
    monkeypatch.setattr(measure, "COPIED_BYTES", 4096)
    monkeypatch.setattr(measure, "RATE_SECONDS", 0)
    monkeypatch.setattr(measure, "SHORTEST_TIMING_SECONDS", 0)


def find(records, **fields):
    (record,) = (each for each in records if fields.items() <= each.items())
    return record


def test_attention_is_timed_without_a_scan(cli, tmp_path):
    (tmp_path / "attention.yaml").write_text("extends: tiny\nmodel.mixer: attention")
    words = *QUICK, "--config", tmp_path / "attention.yaml", "--parts", "scan"
    data = cli(*words, "step", "inference", "--json").json
    assert {record["model"] for record in data["step"] + data["inference"]} == {"attention"}
    assert not data.get("scan")
    assert "has no scan to time" in cli(*words).error


def test_static_rotation_is_timed_beside_its_non_rotary_arm(cli, tmp_path):
    (tmp_path / "own.yaml").write_text("extends: tiny\nmodel.dynamics: static")
    found = cli(*QUICK, "--config", tmp_path / "own.yaml", "--parts", "scan", "--json").json["scan"]
    assert (
        "non_rotary"
        in find(found, task="forward", model="MIMO", rotary=True, backend="cpu", length=32)["relative_time"]
    )


def test_a_damped_model_is_timed_on_its_own_scan():
    def saved(**settings):
        found = scan.measure_scan(tiny_config(mimo_rank=1, **settings), 32, MACHINE, BRIEF)
        assert all(each.seconds for each in found)
        return found[-1].case.model, found[-1].saved_bytes_per_token

    (_, plain), (name, damped) = saved(rope_fraction=0), saved(dynamics="critical")
    assert name == "SISO critical"
    assert damped > plain


def test_a_mixer_of_ones_own_is_not_credited_with_our_scan(cli, tmp_path):
    (tmp_path / "own.yaml").write_text("extends: tiny\nmodel.mixer: trapezia.models.mamba2:Mamba2")
    assert "no scan to time" in cli(*QUICK, "--config", tmp_path / "own.yaml", "--parts", "scan").error


def test_a_backend_that_training_would_refuse_is_left_out_of_the_step(cli, tmp_path, monkeypatch):
    for lack in ("unsupported", "unavailable"):  # as on a GPU that has mamba-ssm
        monkeypatch.setattr(selection, lack, lambda *_: None)
    (tmp_path / "own.yaml").write_text("extends: tiny\nactivation_checkpointing: true")
    outcome = cli(*QUICK, "--config", tmp_path / "own.yaml", "--parts", "step", "--backends", "mamba_ssm")
    assert "does not work with activation checkpointing" in outcome.err


def test_decoding_casts_the_weights_once_as_generation_does():
    config, casts = tiny_config(n_layers=1), []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                casts.append(args[0].shape)
            return func(*args, **(kwargs or {}))

    with Casts():
        found = suite.measure_inference(config, replace(MACHINE, precision="bf16"), BRIEF)
    assert all(each.seconds for each in found)
    assert casts.count((config.padded_vocab_size, config.d_model)) == 1


def test_every_part_is_measured_and_stored(cli, tmp_path):
    data = cli(*QUICK, "--json", "--out", tmp_path / "bench.json").json
    assert FORMAT.read(tmp_path / "bench.json") == data

    main = find(data["scan"], task="forward+backward", model="MIMO", rotary=True, backend="cpu", length=32)
    # 2 rows of 32 tokens, 4 heads, rank 2, N = P = 32.
    flops = 3 * 64 * 4 * 2 * (2 * 64 * (32 + 32) + 4 * 32 * 32)
    assert main["share_of_matmul"] == pytest.approx(flops / main["seconds"] / data["machine"]["matmul_flops"])
    assert main["relative_time"].keys() == {"chunked", "non_rotary"}
    assert main["peak_bytes"] > 3 * 64 * 128 * 4  # y and the gradients of x and z
    assert "shortest" in find(data["scan"], task="forward", model="SISO", length=128)["relative_time"]
    assert "non_rotary" in find(data["step"], rotary=True)["relative_time"]
    assert "earliest" in find(data["inference"], task="decode", after=128)["relative_time"]
    assert "plain" in find(data["loss"], backend="trapezia", batch=1)["relative_time"]
    assert find(data["loss"], backend="plain", batch=8)["peak_bytes"] > 2 * 8 * 64 * 4096 * 4


def test_the_table_of_a_mamba_2_in_bf16(cli, tmp_path):
    (tmp_path / "own.yaml").write_text("extends: tiny\nmodel: {mixer: mamba2}\n")
    outcome = cli(
        *QUICK, "--config", tmp_path / "own.yaml", "--precision", "bf16", "--backends", "chunked", "cpu"
    )
    assert outcome.status == 0, outcome.err
    for text in ("bf16", "GFLOP/s", "GB/s", "Mamba-2", "of chunked", "saved B/token", "decode"):
        assert text in outcome.out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--lengths", 0), "--lengths"),
        (("--batch", 0), "--batch"),
        (("--seconds", -1), "--seconds"),
        (("--backends", "fast"), "'fast'"),
        (("--device", "meta"), "meta"),
        (("--out", "."), "--out"),
    ],
)
def test_bad_flags_are_refused(cli, flags, named):
    assert named in cli(*QUICK, *flags).error


def test_a_backend_that_cannot_run_is_named(cli):
    outcome = cli(*QUICK, "--backends", "mamba_ssm", "--parts", "scan", "inference")
    assert outcome.status == 1
    assert "The mamba_ssm backend cannot run" in outcome.err


def test_what_would_not_fit_is_not_tried():
    options = Options(lengths=(2**24,), backends=("cpu",))
    found = scan.measure_scan(ModelConfig(), 1, MACHINE, options)
    assert found
    assert all(each.seconds is None and "GB" in each.note for each in found)


def test_a_crash_is_reported_and_spares_the_other_trials():
    trials = [Trial(Case("t", "broken", 1, 1), lambda: 1 / 0, 1), Trial(Case("t", "sound", 1, 1), dict, 1)]
    broken, sound = found = run_trials("t", trials, MACHINE, Options(seconds=0))
    assert "ZeroDivisionError" in broken.note
    assert sound.seconds > 0
    assert Report(MACHINE, {"t": found}).failed


def test_work_is_timed_in_turn_by_its_best_round():
    order, costs = [], {"a": iter([3, 1, 2]), "b": iter([10, 10, 10])}
    works = [lambda name=name: order.append((name, next(costs[name]))) for name in costs]
    a, b = measure.time_in_turn(works, CPU, 2, 30, clock=lambda: sum(cost for _, cost in order))
    assert [name for name, _ in order] == list("ababab")
    assert (a, b) == (measure.Timing(1, 1), measure.Timing(10, 0))


def test_ratios_are_of_time_per_token():
    short = Case("forward", "cpu", batch=4, length=10, rotary=True)
    cases = {short: 1, replace(short, batch=1, length=80): 3, replace(short, backend="chunked"): 5}
    found = [Measurement(case, seconds) for case, seconds in cases.items()]
    ratios = [relative_times(each, found) for each in found]
    assert ratios == [pytest.approx({"chunked": 0.2}), pytest.approx({"shortest": 1.5}), {}]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_peak_memory_counts_what_is_alive_at_once(device):
    held = torch.ones(2**18, device=device)

    def work():
        for _ in range(3):
            (held.view(2, -1).neg().neg_() * 2).sum()

    assert peak_bytes(work, torch.device(device)) == pytest.approx(2 * held.nbytes, rel=0.01)


def test_saved_bytes_count_a_storage_once_and_whole():
    x = torch.ones(100, requires_grad=True)
    assert saved_bytes(lambda: (x[:10] * x[10:20]).exp()) == 400 + 40


def test_the_scan_part_runs_as_a_program_with_only_torch_and_numpy(tmp_path):
    program = """
import sys
BLOCKED = "deepspeed jsonargparse psutil pydantic rich safetensors scipy yaml".split()
sys.modules.update(dict.fromkeys(BLOCKED))
from trapezia.train.bench import measure, scan
measure.MATRIX_SIZE["cpu"], measure.COPIED_BYTES, measure.RATE_SECONDS = 64, 4096, 0
scan.PAPER_CONTEXT = 8
sys.exit(scan.main())
"""
    flags = ["--lengths", "8", "--seconds", "0", "--out", tmp_path / "scan.json"]
    subprocess.run([sys.executable, "-c", program, *flags], check=True)
    assert {record["model"] for record in FORMAT.read(tmp_path / "scan.json")["scan"]} == {"MIMO", "SISO"}
