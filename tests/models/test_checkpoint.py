import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import trapezia
from support.tiny_checkpoints import tiny_run, write_books
from support.tiny_models import random_tokens, tiny_model
from trapezia.errors import UserError, is_transient
from trapezia.models.checkpoint import read_model, save_model
from trapezia.runs import RunFolder


def save(folder, step=None, **settings):
    model = tiny_model(**settings)
    save_model(folder, model.config, model.state_dict(), step=step)
    return model


@pytest.mark.parametrize("settings", [{}, {"mimo_rank": 1}, {"mixer": "mamba2", "tie_embeddings": False}])
def test_a_saved_model_loads_with_the_same_logits(tmp_path, settings):
    model, tokens = save(tmp_path, **settings), random_tokens(1, 20)
    loaded = trapezia.load(tmp_path, backend="chunked", device="cpu")
    assert loaded.config == model.config and not loaded.training
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert (loaded.lm_head.weight is loaded.backbone.embedding.weight) == model.config.tie_embeddings


def test_a_run_gives_its_latest_checkpoint(tmp_path):
    run = RunFolder(tmp_path)
    for step in (9, 100, 20):
        save(run.checkpoint(step), step, seed=step)
    assert read_model(run.checkpoint(100)).step == 100
    assert torch.equal(
        trapezia.load(tmp_path, device="cpu").lm_head.weight, tiny_model(seed=100).lm_head.weight
    )


def edit_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | changes))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors")


NORM = "backbone.norm_f.weight"
DAMAGE = {
    "model.safetensors is damaged": lambda folder: os.truncate(folder / "model.safetensors", 5000),
    "holds neither": lambda folder: (folder / "model.safetensors").unlink(),
    "not valid JSON": lambda folder: os.truncate(folder / "config.json", 20),
    "Upgrade trapezia": lambda folder: edit_config(folder, version=99),
    "does not describe a model": lambda folder: edit_config(folder, model={"width": 3}),
    "norm_f.weight is missing": lambda folder: edit_weights(folder, lambda weights: weights.pop(NORM)),
    "holds NaN": lambda folder: edit_weights(folder, lambda weights: weights[NORM].fill_(torch.nan)),
    r"config.json needs \(32,\)": lambda folder: edit_weights(
        folder, lambda w: w.update({NORM: torch.ones(3)})
    ),
    "extra is not a weight": lambda folder: edit_weights(folder, lambda w: w.update(extra=torch.ones(3))),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    save(tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises(UserError, match=message) as error:
        trapezia.load(tmp_path)
    assert str(tmp_path) in str(error.value)


def flip_bit(path):
    """In the middle of a file of weights lies a weight."""
    content = bytearray(path.read_bytes())
    content[len(content) // 8 * 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.model", "special_tokens.json"]
)
def test_a_flipped_bit_in_any_file_of_a_checkpoint_is_found_wherever_it_is_copied(tmp_path, name):
    checkpoint = tiny_run(tmp_path / "run", [4]).checkpoint(4)
    flip_bit(checkpoint / name)
    for source in (tmp_path / "run", shutil.copytree(checkpoint, tmp_path / "copy")):
        with pytest.raises(UserError, match=f"is damaged: {name} is not as it was written"):
            trapezia.load(source)


@pytest.mark.parametrize(
    "words",
    [
        "eval pg19 run --data=books.jsonl --lengths=128",
        "probe state run --data=books.jsonl",
        "generate run --prompt=the",
        "export run --out=exported",
    ],
)
def test_no_command_uses_a_flipped_weight(cli, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    write_books(tmp_path / "books.jsonl", 300)
    flip_bit(tiny_run(tmp_path / "run", [4]).checkpoint(4) / "model.safetensors")
    outcome = cli(*words.split())
    assert outcome.status == 2 and "model.safetensors is not as it was written" in outcome.err


def test_a_checkpoint_needs_its_manifest_only_within_its_run(tmp_path):
    checkpoint = tiny_run(tmp_path / "run", [4]).checkpoint(4)
    (checkpoint / "checkpoint.json").unlink()
    with pytest.raises(UserError, match=r"checkpoint\.json is missing"):
        read_model(checkpoint)
    assert read_model(shutil.copytree(checkpoint, tmp_path / "copy")).step == 4


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_with_no_manifest_are_held_to_their_own_checksum(tmp_path, name):
    model = tiny_model()
    save_model(tmp_path, model.config, model.state_dict(), with_checksum=True)
    if name == "pytorch_model.bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / name)
    read_model(tmp_path)
    flip_bit(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} is damaged: it fails its own checksum"):
        read_model(tmp_path)


def test_weights_that_another_tool_rewrites_lose_their_checksum(tmp_path):
    model = tiny_model()
    save_model(tmp_path, model.config, model.state_dict(), with_checksum=True)
    edit_weights(tmp_path, lambda weights: weights[NORM].fill_(2))
    assert (read_model(tmp_path).weights[NORM] == 2).all()


@pytest.mark.parametrize("reader", ["load_file", "safe_open"])
def test_weights_that_fail_to_open_once_are_not_called_damaged(tmp_path, monkeypatch, reader):
    def fail(*_):
        raise FileNotFoundError("No such file or directory")  # as safetensors says of any failure to open

    save(tmp_path)
    monkeypatch.setattr(f"trapezia.models.weights.{reader}", fail)
    with pytest.raises(UserError, match="could not be opened just now") as error:
        read_model(tmp_path)
    assert is_transient(error.value)


def test_a_pickle_with_more_than_tensors_is_not_loaded(tmp_path):
    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": json.JSONDecoder}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        trapezia.load(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "only Mamba3 and Mamba2"),
        ({"ssm_cfg": {"layer": "Mamba3"}, "attn_layer_idx": [1]}, "attention layers"),
        ({"ssm_cfg": {"layer": "Mamba2", "ngroups": 8}}, "only one group"),
    ],
)
def test_other_architectures_are_refused(tmp_path, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match=message):
        trapezia.load(tmp_path)


def test_wrong_places_and_devices_are_named(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        trapezia.load(tmp_path / "nothing")
    with pytest.raises(UserError, match="not a run or a checkpoint"):
        trapezia.load(tmp_path)
    with pytest.raises(UserError, match="'gpu' is not a device"):
        trapezia.load(tmp_path, device="gpu")
    with pytest.raises(UserError, match="cuda:99 was asked for"):
        trapezia.load(tmp_path, device="cuda:99")
