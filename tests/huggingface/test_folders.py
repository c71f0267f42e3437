"""Loading, saving and resizing an export, and its tokenizer."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import trapezia
from support.tiny_models import random_tokens
from trapezia.data.tokenizer import load_tokenizer
from trapezia.errors import UserError
from trapezia.models.initialise import build_model

IDS = random_tokens(1, 12, 384)


def test_a_missing_weight_gets_our_initial_value_and_its_neighbours_stay(export, tmp_path):
    folder = shutil.copytree(export.folder, tmp_path / "hf")
    weights, initial = load_file(folder / "model.safetensors"), build_model(export.checkpoint.model.config, 0)
    for missing in sorted(weights)[::2], sorted(weights)[1::2]:
        save_file({name: weights[name] for name in weights.keys() - missing}, folder / "model.safetensors")
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(folder)
        for name, stored in weights.items():
            found, expected = model.get_parameter(name), initial.get_parameter(name)
            if name not in missing:
                assert torch.equal(found, stored)
            elif name.endswith("dt_bias"):
                assert (torch.nn.functional.softplus(found) - 0.0505).abs().max() <= 0.0496
            elif name.endswith("A_log"):
                assert (found.exp() - 8.5).abs().max() <= 7.5
            else:
                assert found.square().mean().item() == pytest.approx(expected.square().mean().item(), rel=0.3)


def test_settings_under_transformers_names_reach_the_saved_checkpoint(mamba3, tmp_path):
    model = mamba3.model(tie_word_embeddings=False, num_hidden_layers=1, use_cache=False)
    assert model.lm_head.weight.std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.05)
    assert len(model.backbone.layers) == 1 and model(IDS).cache is None
    for index, each in enumerate([model, AutoModelForCausalLM.from_config(model.config)]):
        each.save_pretrained(tmp_path / str(index))
        loaded = trapezia.load(tmp_path / str(index), device="cpu")
        torch.testing.assert_close(loaded(IDS).logits, each(IDS).logits)


def test_a_sharded_folder_is_refused_with_the_fix(mamba3, tmp_path):
    mamba3.model().save_pretrained(tmp_path, max_shard_size="20KB")
    with pytest.raises(UserError, match="larger max_shard_size"):
        trapezia.load(tmp_path)


def test_damaged_weights_are_refused(mamba3, tmp_path):
    file = shutil.copytree(mamba3.folder, tmp_path / "hf") / "model.safetensors"
    content = bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        AutoModelForCausalLM.from_pretrained(file.parent)


def test_added_tokens_have_their_own_ids_here_and_in_trapezia(mamba3, tmp_path):
    tokenizer, plain = mamba3.tokenizer(), mamba3.checkpoint.tokenizer
    tokenizer.add_special_tokens({"pad_token": "[FILL]"})
    tokenizer.add_tokens(["<call>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(tmp_path)
    text, own = "A <call> </s>[FILL]<end>", load_tokenizer(tmp_path)
    ids = [*plain.encode("A "), 385, *plain.encode(" </s>"), 384, 386]
    for each in tokenizer, AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True):
        assert len(each) == 387 and each.encode(text) == ids and each.decode(ids) == text
        assert each.decode(ids, skip_special_tokens=True) == own.decode(ids) == "A <call> </s>"
        assert each.encode("<call><end>", split_special_tokens=True) == [385, *plain.encode("<end>")]
        assert each.add_tokens(["<more>"]) == 1 and each.encode("<more>") == [387]
    assert (own.encode(text), own.eos_id, own.vocab_size) == (ids, 386, 387)
    assert own.fingerprint != plain.fingerprint


@pytest.mark.parametrize(
    ("tokens", "options", "rows"),
    [
        (386, {}, 386),
        (386, {"pad_to_multiple_of": 100}, 400),
        (410, {"mean_resizing": False, "pad_to_multiple_of": 64}, 448),
    ],
)
def test_a_resized_model_can_generate_its_new_tokens_and_no_others(export, tmp_path, tokens, options, rows):
    model = export.model()
    model.resize_token_embeddings(tokens, **options)
    assert model.get_input_embeddings().weight[400:].abs().sum() < 0.05 * 32 * 48
    model.save_pretrained(tmp_path)
    own, model = trapezia.load(tmp_path, device="cpu"), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (own.config.vocab_size, own.config.padded_vocab_size) == (tokens, rows)
    for each in own, model:
        expected = export.checkpoint.model(IDS).logits[..., :384]
        torch.testing.assert_close(each(IDS).logits[..., :384], expected, rtol=1e-4, atol=1e-4)
    [scores] = model.generate(IDS, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
    assert scores[0].isfinite().tolist() == [token < tokens for token in range(rows)]


def test_a_token_that_is_trained_in_a_spare_row_can_be_generated(mamba3):
    model, ids = mamba3.model().train(), torch.tensor([[5, 385]])
    model(ids, labels=ids)
    assert model.generation_config.suppress_tokens == list(range(386, 400))


def test_the_tokenizers_options_are_honoured_or_refused(mamba3, tmp_path):
    tokenizer, ids = mamba3.tokenizer(), mamba3.checkpoint.tokenizer.encode("A .")
    assert tokenizer("A .</s>", split_special_tokens=False).input_ids == [*ids, 2]
    assert mamba3.tokenizer(split_special_tokens=False).encode("<s>A .") == [1, *ids]
    assert tokenizer.decode(ids, clean_up_tokenization_spaces=True) == "A."
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    assert tokenizer.apply_chat_template([{"role": "user", "content": "A ."}])["input_ids"] == [1, *ids, 2]
    mamba3.tokenizer(add_bos_token=True).save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True).encode("A .") == [1, *ids]
    with pytest.raises(UserError, match="return_offsets_mapping"):
        tokenizer("A", return_offsets_mapping=True)


def write_released_export(checkpoint, folder):
    """The files of `trapezia export --format transformers` in release 0.2.0."""
    special, loader = {"eos_token_id": 2, "pad_token_id": 2}, "modeling_trapezia"
    files = {
        "config": {
            **{"format": "trapezia.model", "version": 1, "model": asdict(checkpoint.model.config)},
            **{"step": 4, "tokens": 64, "model_type": "trapezia", "architectures": ["TrapeziaForCausalLM"]},
            "auto_map": {
                "AutoConfig": f"{loader}.TrapeziaConfig",
                "AutoModelForCausalLM": f"{loader}.TrapeziaForCausalLM",
            },
            **special,
        },
        "generation_config": {**special, "suppress_tokens": list(range(384, 400))},
        "tokenizer_config": {
            "tokenizer_class": "TrapeziaTokenizer",
            "auto_map": {"AutoTokenizer": [f"{loader}.TrapeziaTokenizer", None]},
        },
        "special_tokens": {
            **{"format": "trapezia.special-tokens", "version": 1},
            **{"file": "tokenizer.model", "bos_id": 1, "eos_id": 2},
        },
    }
    folder.mkdir()
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    (folder / f"{loader}.py").write_text(
        "from trapezia.data.huggingface import TrapeziaTokenizer\n"
        "from trapezia.models.huggingface import TrapeziaConfig, TrapeziaForCausalLM\n"
    )
    (folder / "tokenizer.model").write_bytes(checkpoint.tokenizer.content)
    weights = {name: weight.detach() for name, weight in checkpoint.model.named_parameters()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


LOAD_AND_SAVE = """
import json, sys
from pathlib import Path
from transformers import AutoModelForCausalLM, AutoTokenizer

autos = AutoModelForCausalLM, AutoTokenizer
model, tokenizer = (auto.from_pretrained(sys.argv[1], trust_remote_code=True) for auto in autos)
logits = model(**tokenizer("A heron", return_tensors="pt")).logits[0, -1, :384]
Path("logits.json").write_text(json.dumps(logits.tolist()))
model.save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
"""


@pytest.mark.slow
def test_a_released_export_and_its_saved_copy_load_in_new_processes(mamba3, tmp_path):
    checkpoint = mamba3.checkpoint
    write_released_export(checkpoint, tmp_path / "released")
    expected = checkpoint.next_logits(checkpoint.tokenizer.encode("A heron")).tolist()
    for folders in ("released", "saved"), ("saved", "again"):
        command = [sys.executable, "-c", LOAD_AND_SAVE, *folders]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads((tmp_path / "logits.json").read_text()) == pytest.approx(expected, abs=1e-4)
    assert [file.name for file in (tmp_path / "again").glob("*.py")] == ["modeling_trapezia.py"]
    assert load_tokenizer(tmp_path / "again").fingerprint == checkpoint.tokenizer.fingerprint
