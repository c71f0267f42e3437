"""lm-eval's own Hugging Face model on an export, against our adapter on the checkpoint."""

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from support.tiny_checkpoints import prose, write_rows
from trapezia.errors import UserError
from trapezia.eval.harness.model import TrapeziaLM

PROMPTS = [f"A {prose(words, words)} stone" for words in (2, 5, 30)]  # the last is cut to max_length
SETTINGS = [
    {},
    {"until": ["e", "an"]},
    {"repetition_penalty": 5.0},
    {"no_repeat_ngram_size": 1, "min_new_tokens": 3},
    {"num_beams": 3, "length_penalty": 0.5, "until": ["e"]},
    {"sequence_bias": [[[300], 50.0]]},
    {"do_sample": True, "temperature": 3.0, "min_p": 1.0},
    {"do_sample": True, "temperature": 3.0, "top_k": 1},
]


def generated(model, settings, prompts=PROMPTS):
    settings = {"max_gen_toks": 8, "until": [], **settings}
    return model.generate_until([Instance("generate_until", {}, (text, settings), 0) for text in prompts])


def theirs(export, **options):
    return HFLM(str(export.folder), trust_remote_code=True, device="cpu", max_length=48, **options)


def test_generation_agrees_under_every_setting(export):
    ours, reference = TrapeziaLM(export.checkpoint.folder, max_length=48), theirs(export)
    found = [generated(ours, settings) for settings in SETTINGS]
    assert found == [generated(reference, settings) for settings in SETTINGS]
    assert all(texts != found[0] for texts in found[4:6]) and found[0] == found[-1] == found[-2]
    repeating = {"sequence_bias": [[[300], 9.0]]}
    assert generated(ours, repeating) != generated(ours, {**repeating, "repetition_penalty": 5.0})


def test_sampling_draws_from_the_same_fifty_tokens(mamba3):
    settings = {"do_sample": True, "temperature": 100.0, "max_gen_toks": 1}
    checkpoint, prompts = mamba3.checkpoint, ["the river"] * 40
    likeliest = checkpoint.next_logits(checkpoint.tokenizer.encode(prompts[0])).topk(50).indices
    allowed = {checkpoint.tokenizer.decode([token]) for token in likeliest}
    ours = TrapeziaLM(checkpoint.folder)
    torch.manual_seed(0)
    for model, more in (theirs(mamba3, batch_size=40), {}), (ours, {}), (ours, {"typical_p": 0.99}):
        texts = set(generated(model, settings | more, prompts))
        assert len(texts) > 3 and texts <= allowed
    assert not set(generated(ours, {**settings, "top_k": 0}, prompts)) <= allowed


def test_an_intervention_acts_under_any_setting_and_an_unknown_one_is_refused(mamba3, tmp_path):
    (tmp_path / "forget.py").write_text(
        "def all(scan, inputs, state, site):\n    return scan(inputs._replace(x=-inputs.x), state)\n"
    )
    plain = TrapeziaLM(mamba3.checkpoint.folder)
    changed = TrapeziaLM(mamba3.checkpoint.folder, intervention=f"{tmp_path}/forget.py:all")
    assert generated(changed, {"renormalize_logits": True}) == generated(changed, {}) != generated(plain, {})
    for name, value in ("presence_penalty", 1.0), ("num_return_sequences", 2), ("repetition_penalty", -1.0):
        with pytest.raises(UserError, match=name):
            generated(plain, {name: value})


def test_tasks_of_every_kind_agree(export, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = write_rows(tmp_path / "rows.jsonl", ({"text": text} for text in PROMPTS))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows)}},
        "test_split": "test",
    }
    kinds = {
        "multiple_choice": {"doc_to_choice": ["river", "an old stone"], "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "repetition_penalty": 3.0},
        },
    }

    def responses(model, arguments):
        tasks = [
            {**common, "task": kind, "output_type": kind, "doc_to_text": "text", **kinds[kind]}
            for kind in kinds
        ]
        manager = TaskManager(include_defaults=False)
        options = {"batch_size": 3, "device": "cpu", "bootstrap_iters": 0, "task_manager": manager}
        samples = lm_eval.simple_evaluate(model, f"{arguments},max_length=48", tasks, **options)["samples"]
        return [[each["filtered_resps"] for each in samples[kind]] for kind in kinds]

    *likelihoods, texts = responses("hf", f"pretrained={export.folder},trust_remote_code=True")
    *own_likelihoods, own_texts = responses("trapezia", f"pretrained={export.checkpoint.folder}")
    torch.testing.assert_close(own_likelihoods, likelihoods, rtol=1e-4, atol=1e-4)
    assert own_texts == texts
