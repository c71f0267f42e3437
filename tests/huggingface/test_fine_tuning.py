"""Trainer and peft on an export."""

import runpy
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import trapezia
from support.manual import example
from support.tiny_checkpoints import Checkpoint, prose, write_books, write_rows
from support.tiny_models import random_tokens
from trapezia.data.tokenizer import load_tokenizer
from trapezia.errors import UserError

IDS = random_tokens(8, 16, 384)
LABELS = IDS.masked_fill(torch.arange(16) < torch.arange(8)[:, None], -100)  # rows of unequal weight
LAYERS = ["in_proj", "out_proj", "fc1", "fc2", "lm_head"]


def train(model, folder, passes=1, rows=None, **settings):
    """One step of plain descent over all of `IDS`, so the weights change by their gradient."""
    settings = {"learning_rate": 0.1, "max_steps": 1, "optim": "sgd", "max_grad_norm": 0, **settings}
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8 // passes,
        gradient_accumulation_steps=passes,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **settings,
    )
    rows = rows or [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    return trainer.train().training_loss, trainer


def own_loss(model, **options):
    return cross_entropy(model(IDS).logits[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten(), **options)


def assert_loads_everywhere(model, tokenizer, folder, cli):
    model.eval().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    expected, own = model(IDS).logits, trapezia.load(folder, device="cpu")
    for loaded in own, AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True):
        torch.testing.assert_close(loaded(IDS).logits, expected, rtol=1e-5, atol=1e-5)
    books = write_books(folder.parent / "books.jsonl", 150)
    scored = cli("eval", "pg19", folder, "--data", books, "--lengths=128", "--limit=1", "--json").json
    assert 1 < scored["perplexity"]["128"] < 1e5


@pytest.mark.parametrize(
    ("passes", "checkpointing"),
    [(1, None), (4, None), (2, {"use_reentrant": False}), (2, {"use_reentrant": True})],
)
def test_trainer_takes_the_step_of_one_pass(export, tmp_path, passes, checkpointing):
    own, model, calls = trapezia.load(export.folder, "chunked", "cpu"), export.model(), []
    (expected := own_loss(own)).backward()
    model.backbone.layers[0].norm.register_forward_hook(lambda *_: calls.append(1))
    settings = {"gradient_checkpointing": bool(checkpointing), "gradient_checkpointing_kwargs": checkpointing}
    loss, _ = train(model, tmp_path, passes, **settings)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert len(calls) == passes * (2 if checkpointing else 1)
    for name, weight in own.named_parameters():
        torch.testing.assert_close(model.get_parameter(name), weight - 0.1 * weight.grad, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("passes", "padding"), [(1, range(8)), (4, [5] * 8)])
def test_left_padding_changes_neither_trainers_loss_nor_its_step(mamba3, tmp_path, passes, padding):
    own, model = trapezia.load(mamba3.folder, "chunked", "cpu"), mamba3.model()
    documents = [ids[start:] for ids, start in zip(IDS, padding, strict=True)]
    logits = torch.cat([own(ids[None]).logits[0, :-1] for ids in documents])
    (expected := cross_entropy(logits, torch.cat([ids[1:] for ids in documents]))).backward()
    masks = torch.arange(16) >= torch.tensor(padding)[:, None]
    rows = [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        for ids, mask in zip(IDS, masks, strict=True)
    ]
    assert train(model, tmp_path, passes, rows)[0] == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in own.named_parameters():
        torch.testing.assert_close(model.get_parameter(name), weight - 0.1 * weight.grad, rtol=0, atol=1e-5)


def test_trainer_smooths_shifted_labels_and_evaluates(mamba3, tmp_path):
    model = mamba3.model()
    expected = own_loss(model, label_smoothing=0.2).item()
    loss, trainer = train(model, tmp_path, label_smoothing_factor=0.2, learning_rate=0)
    assert [loss, trainer.evaluate()["eval_loss"]] == pytest.approx([expected] * 2, rel=1e-5)


def test_a_fully_tuned_model_loads_everywhere(export, tmp_path, cli):
    model = export.model()
    loss, _ = train(model, tmp_path)
    assert own_loss(model) < loss
    assert_loads_everywhere(model, export.tokenizer(), tmp_path / "tuned", cli)


@pytest.mark.parametrize("layers", [LAYERS, ["embedding"]], ids=["projections and head", "embedding"])
def test_lora_trains_and_merges_to_the_same_logits(export, tmp_path, cli, layers):
    torch.manual_seed(0)
    model = peft.get_peft_model(export.model(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=layers))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    loss, _ = train(model, tmp_path, 2, max_steps=2, gradient_checkpointing=True)
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora_" in name} and own_loss(model) < loss
    assert all(any(layer in name for name in changed) for layer in layers)

    expected = model.eval()(IDS).logits
    model.save_pretrained(tmp_path / "adapter")
    for adapted in model, peft.PeftModel.from_pretrained(export.model(), tmp_path / "adapter"):
        merged = adapted.merge_and_unload()
        assert (merged(IDS).logits - expected).abs().max() < 1e-5 * expected.abs().max()
    assert_loads_everywhere(merged, export.tokenizer(), tmp_path / "tuned", cli)


def test_prompt_tuning_generates_in_a_padded_batch_and_prefix_tuning_is_refused(exports):
    export, options = exports["hybrid"], {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    model = peft.get_peft_model(export.model(), peft.PromptTuningConfig(**options))
    more, mask = partial(model.generate, max_new_tokens=4, min_new_tokens=4), torch.ones(2, 16)
    mask[0, :6] = 0
    ids = IDS[:1, 6:]
    for _ in range(4):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)
    assert torch.equal(more(input_ids=IDS[:2], attention_mask=mask)[0, 6:], ids[0])
    with pytest.raises(UserError, match="Prefix tuning"):
        peft.get_peft_model(export.model(), peft.PrefixTuningConfig(**options))(IDS)


def test_the_example_of_the_manual(mamba3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fine_tune.py").write_text(example("fine_tune.py"))
    shutil.copytree(mamba3.folder, "exported/hf")
    write_rows(Path("examples.jsonl"), ({"text": prose(6, seed)} for seed in range(16)))
    rows = runpy.run_path("fine_tune.py")["rows"]
    tuned = Checkpoint(Path("tuned"), trapezia.load("tuned", device="cpu"), load_tokenizer("tuned"))
    after, before = (
        sum(each.nll(row["input_ids"]).sum() for row in rows) for each in (tuned, mamba3.checkpoint)
    )
    assert after < before and rows[0]["input_ids"][-1] == tuned.tokenizer.eos_id
    assert AutoTokenizer.from_pretrained("tuned", trust_remote_code=True).encode(
        "A"
    ) == tuned.tokenizer.encode("A")
