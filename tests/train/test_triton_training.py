"""Training on the Triton kernels without a GPU: which binaries it would launch, and its losses."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trapezia.kernels.triton.backend  # noqa: F401  (to be compiled, before the interpreter is switched on)
from support.tiny_data import write_jsonl
from support.training import column, train_words
from support.triton_compiler import MULTIPLYING, keys_for
from trapezia.cli.main import main
from trapezia.errors import MachineFault
from trapezia.kernels import reference
from trapezia.models.backend import try_backend
from trapezia.models.language_model import LanguageModel
from trapezia.ranks import Ranks
from trapezia.train.backend import agree_on_backend
from trapezia.train.config import load_config
from trapezia.train.distributed import DistContext

pytestmark = pytest.mark.slow

aten = torch.ops.aten
ARMS = {"rotary": 0.5, "non-rotary": 0}


class WithoutProducts(TorchDispatchMode):
    """A launch depends on dtypes, strides and addresses, and never on values."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.mm.default:
            return args[0].new_empty(len(args[0]), args[1].shape[1])
        if func is aten.mm.out:
            return kwargs["out"]
        return args[0] if func is aten.add_.Tensor else func(*args, **(kwargs or {}))


@pytest.fixture
def h100(monkeypatch):
    """Record what CPU tensors would launch on an H100."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # which lets them through
    monkeypatch.setattr(reference, "scan", lambda inputs, state: (inputs.x.clone(), None))
    monkeypatch.setattr("trapezia.models.trial.MOST_ROWS", 1)  # a part of the trial, to save time

    @contextmanager
    def recording():
        with keys_for(90) as keys, WithoutProducts():
            yield keys

    yield recording
    try_backend.cache_clear()


def take_step(config, rows):
    """A pass of training and one of validation, as the engine makes them. All layers launch alike."""
    with torch.device("meta"):
        model = LanguageModel(replace(config.model, n_layers=1), "triton")
    model.to_empty(device="cpu").tie_weights()
    model.lm_head.weight.grad = torch.empty_like(model.lm_head.weight)
    ids = torch.zeros(rows, config.context, dtype=torch.long)
    resets = ids > 0 if config.data.reset_documents else None
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, targets=ids, resets=resets, final_state=False, grads_in_place=True).loss
    loss.backward()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        model(ids[:1], targets=ids[:1], final_state=False)  # a last pass of few rows is cut into spans


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        *((preset, {"model.rope_fraction": ARMS[arm]}) for preset in ("187m", "187m-siso") for arm in ARMS),
        ("187m", {"data.reset_documents": True, "batch.micro": 1}),
    ],
    ids=str,
)
def test_the_start_up_trial_launches_every_binary_that_a_step_does(h100, preset, settings):
    config = load_config(preset, {"backend": "triton", "precision": "bf16", **settings})
    with h100() as tried, pytest.raises(MachineFault, match="differs from the reference"):  # as nothing ran
        agree_on_backend(config, DistContext(Ranks(), torch.device("cpu")))
    with h100() as trained:
        take_step(config, config.batch.micro)
    assert {name for name, _ in trained} > MULTIPLYING | {"_replace_by_gradient"}
    assert not [name for name, _ in trained - tried]


@pytest.fixture(scope="module")
def novel(shared, tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("novel"), (shared / "data/books/test/174.txt").read_text()
    pages = [text[start : start + 2000] for start in range(0, 80_000, 2000)]
    source, tokenizer = str(write_jsonl(folder / "pages.jsonl", pages)), str(folder / "tokenizer.model")
    assert main(["tokenizer", source, "--vocab_size=512", "--out", tokenizer]) == 0
    assert (
        main(["prepare", source, "--tokenizer", tokenizer, "--validation_tokens=500", f"--out={folder}/set"])
        == 0
    )
    return folder / "set"


@pytest.mark.parametrize("arm", ARMS)
def test_training_in_the_interpreter_follows_the_cpu_back_end(novel, tmp_path, arm):
    settings = {"steps": 3, "batch.size": 1, "validation.tokens": 32, "model.expand": 1}
    words = train_words(novel, None, settings | {"model.rope_fraction": ARMS[arm]})
    assert main([*words, "--backend=cpu", f"--run_dir={tmp_path}/cpu"]) == 0
    command = [sys.executable, "-m", "trapezia", *words, "--backend=triton", f"--run_dir={tmp_path}/triton"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    for name in ("loss", "grad_norm", "validation_loss"):
        wanted = column(tmp_path / "cpu", name)
        assert wanted[-1] > 0
        assert column(tmp_path / "triton", name) == pytest.approx(wanted, abs=1e-4)
