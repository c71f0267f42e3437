"""What is settled before the first step: the data, the model, the device and the backend."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import trapezia
from support.scripted_ranks import signalled
from support.training import column, final_weights, train_words
from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.dataset import open_dataset
from trapezia.data.sampler import Sampler
from trapezia.errors import UserError
from trapezia.eval.results import read_result
from trapezia.models.trial import Verdict
from trapezia.ranks import Ranks, local_caches
from trapezia.runs import RunFolder
from trapezia.stopping import StopRequest
from trapezia.train import backend
from trapezia.train.config import load_config
from trapezia.train.distributed import DistContext
from trapezia.train.feed import Feed
from trapezia.train.hardware import find_gpu
from trapezia.train.launch import train


@pytest.fixture
def prepare(cli, books, tmp_path):
    def prepared(name, tokenizer, *flags):
        outcome = cli(
            "prepare", books, "--tokenizer", tokenizer, "--out", tmp_path / name, "--workers=1", *flags
        )
        assert outcome.status == 0, outcome.err
        return tmp_path / name

    return prepared


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.path": None}, "data.path is not set"),
        ({"data.path": "nowhere"}, "nowhere is not a folder"),
        ({"data.path": "."}, "holds no manifest.json"),
        ({"data.context": 10**8}, "one sample needs 100,000,001"),
        ({"run_dir": None}, "run_dir is not set"),
        ({"config": None}, "--config is missing"),
        ({"config": "178m"}, "neither a YAML file nor a preset"),
        ({"model.rope_fractoin": 0}, "model.rope_fractoin"),
        ({"model.vocab_size": 100}, "model.vocab_size is 100, and the data's tokenizer has"),
        ({"backend": "triton"}, "The triton backend cannot run"),
        ({"deepspeed.settings": "{zero_optimization: {reduce_bucket_size: big}}"}, "reduce_bucket_size"),
        ({"init_from": "./nowhere"}, "nowhere does not exist"),
        ({"probe.data": "./nowhere"}, "probe: "),
    ],
    ids=str,
)
def test_a_mistake_stops_before_training(cli, data, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    error = cli(*train_words(data, tmp_path / "run", settings)).error
    assert message in error
    assert len(error.splitlines()) == 1
    assert not list(tmp_path.glob("run/*"))


def test_data_that_changed_under_a_run_is_named_and_refused(cli, data, prepare, tmp_path):
    own = shutil.copytree(data, tmp_path / "web")
    words = train_words(own, tmp_path / "run", {"stop_at": 1})
    assert cli(*words).status == 75
    shutil.rmtree(own)
    prepare("web", data)
    assert f"was trained on other data: {own} differs" in cli(*words).error


def test_a_mix_draws_by_weight_warns_of_repeats_and_is_part_of_the_run(
    cli, data, prepare, tmp_path, monkeypatch
):
    small, drawn, batch = (
        prepare("small", data, "--max_tokens=500", "--validation_tokens=0"),
        [],
        Sampler.batch,
    )
    monkeypatch.setattr(Sampler, "batch", lambda *given: drawn.append(found := batch(*given)) or found)

    def mixed(weight):
        mix = json.dumps({str(data): 1, str(small): weight})
        return cli(*train_words(None, tmp_path / "run", {"data.mix": mix}))

    assert f"will repeat data: it draws 48 samples from {small}" in mixed(3).err
    samples = open_dataset(small).read("train", 0, 15 * 32).reshape(15, 32).tolist()
    assert sum(row in samples for found in drawn for row in found.inputs.tolist()) == 48
    assert "was trained on other data: the mix" in mixed(2).error


def test_init_from_starts_a_new_run_that_outlives_its_source(cli, data, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RunFolder(finished).checkpoint(8), "source")
    words = train_words(data, tmp_path / "run", {"init_from": "source", "seed": 1, "steps": 2, "stop_at": 1})
    words.append("--init_order=repeat")
    assert "model.n_layers is 3, and the model in" in cli(*words, "--model.n_layers=3").error
    assert cli(*words).status == 75
    shutil.rmtree("source")
    assert cli(*words).status == 0
    batch = Sampler([open_dataset(data)], context=32, seed=1).batch(range(8))
    loss = trapezia.load(finished)(
        torch.from_numpy(batch.inputs), targets=torch.from_numpy(batch.targets)
    ).loss
    assert column(tmp_path / "run", "loss")[0] == pytest.approx(loss.item() / 256, abs=1e-5)


def test_init_from_takes_an_official_checkpoint_with_its_shape(cli, prepare, shared, tmp_path):
    source = shared / "golden" / "protocol"
    words = train_words(prepare("books", source), tmp_path / "run", {"init_from": source, "steps": 1})
    assert cli(*words).status == 0
    assert trapezia.load(tmp_path / "run").config == trapezia.load(source).config != load_config("tiny").model


def test_init_from_refuses_another_tokenizer(cli, books, finished, prepare, tmp_path):
    assert cli("tokenizer", books, "--vocab_size=280", "--out", tmp_path / "other.model").status == 0
    words = train_words(prepare("other", tmp_path / "other.model"), tmp_path / "run", {"init_from": finished})
    assert "trained with another tokenizer" in cli(*words).error


def test_the_probe_survives_a_stop_and_equals_the_command(cli, data, books, finished, tmp_path):
    run, settings = (
        RunFolder(tmp_path / "run"),
        {"probe.data": books, "probe.lengths": "120,200", "probe.books": 2},
    )
    words = train_words(data, run.path, {**settings, "checkpoint.every": 0})
    with signalled(4, "SIGUSR1"):
        assert cli(*words).status == 75
    with signalled(8, "SIGUSR1"):
        assert cli(*words).status == 75
    assert not run.finished.exists()
    assert cli(*words).status == 0
    assert final_weights(run.path) == final_weights(finished)
    flags = [
        "--data",
        books,
        "--protocol=probe",
        "--lengths",
        120,
        200,
        "--books=2",
        "--name=again",
        "--json",
    ]
    for step in (4, 8):
        expected = cli("eval", "pg19", run.checkpoint(step), *flags).json["perplexity"]
        assert read_result(run.evaluation(step) / "pg19-probe").summary["perplexity"] == pytest.approx(
            expected
        )


def test_the_loop_takes_another_source_of_batches(tmp_path):
    class Echo:
        """The answer, at the last position only, is the last token."""

        def batch(self, indices):
            inputs = np.stack([np.random.default_rng(index).integers(4, size=6) for index in indices])
            return Batch(inputs, np.where(np.arange(6) == 5, inputs, NO_LOSS))

        def target_count(self, indices):
            return len(indices)

    feed = Feed(Echo(), "echo", vocab_size=4, validate=lambda engine: {"passes": engine.micro})
    config = load_config("tiny", {"run_dir": tmp_path, "steps": 20, "data.context": 6, "peak_tflops": 1})
    assert train(config, StopRequest(), lambda _: feed)["loss"] < 0.3
    assert column(tmp_path, "passes")[-1] == 8


@pytest.mark.parametrize(("device", "variable"), [("cuda", "OTHER"), ("auto", "SLURM_JOB_GPUS")])
def test_a_job_on_gpus_stops_without_cuda(cli, data, tmp_path, monkeypatch, device, variable):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv(variable, "0")
    assert "finds no CUDA" in cli(*train_words(data, tmp_path, {"device": device})).error


def test_a_job_on_gpus_stops_without_a_fused_scan_unless_told(monkeypatch):
    monkeypatch.setattr(backend, "try_candidates", lambda _: {"triton": Verdict("its trial crashed")})
    config, dist = load_config("187m", {"precision": "bf16"}), DistContext(Ranks(), torch.device("cuda", 0))
    with pytest.raises(UserError, match="No fused scan works"):
        backend.agree_on_backend(config, dist)
    assert backend.agree_on_backend(replace(config, backend="chunked"), dist) == "chunked"


def test_compile_caches_are_local_to_the_node_and_the_rank(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TILELANG_CACHE_DIR", "/chosen")
    first = local_caches()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    assert first["TRITON_CACHE_DIR"].startswith(str(tmp_path))
    assert first["TRITON_CACHE_DIR"] != local_caches()["TRITON_CACHE_DIR"]
    assert first["TILELANG_CACHE_DIR"] == "/chosen"


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_gpus_are_known_by_the_names_that_they_report(reported, name):
    assert getattr(find_gpu(reported), "name", None) == name
    assert name != "A100" or find_gpu(reported).gibibytes == 40


def test_in_a_slurm_job_a_node_without_cuda_is_worth_another_attempt(cli, data, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert cli(*train_words(data, tmp_path, {"device": "cuda"})).status == 69
    assert cli(*train_words(tmp_path / "nothing", tmp_path)).status == 2


def test_neither_a_crashing_probe_nor_its_lost_books_stop_a_run(cli, data, books, tmp_path, monkeypatch):
    own = shutil.copytree(books, tmp_path / "books")
    settings = {"probe.data": own, "probe.lengths": 128, "checkpoint.every": 2, "stop_at": 7}
    words = train_words(data, tmp_path / "run", settings)
    monkeypatch.setattr("trapezia.train.probe.run_job", lambda *_: 1 / 0)
    outcome = cli(*words)
    assert outcome.status == 75 and "kept for another try: ZeroDivisionError" in outcome.err
    shutil.move(own, tmp_path / "gone")
    outcome = cli(*words)
    assert outcome.status == 0 and "Resuming without the probe" in outcome.err
