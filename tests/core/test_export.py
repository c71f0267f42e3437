import json

import pytest
import torch

import trapezia
from support.tiny_data import tiny_tokenizer
from support.tiny_models import random_tokens, tiny_model
from trapezia.data.tokenizer import load_tokenizer
from trapezia.kernels.conformance import relative_error
from trapezia.models.checkpoint import save_model
from trapezia.models.generation import generate

TEXTS = ["A", "The tide  came in,\n\tand </s> went out: ☃.", " 1 + 1 = 2"]


def save(folder, tokenizer=None, **settings):
    model = tiny_model(**({"vocab_size": tokenizer.vocab_size} if tokenizer else {}), **settings)
    save_model(folder, model.config, model.state_dict())
    if tokenizer:
        tokenizer.save(folder)
    return model


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(tiny_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.mark.parametrize("name", ["siso", "mimo", "mimo_full_rotary_out_norm"])
def test_an_official_checkpoint_survives_import_and_export(shared, tmp_path, cli, name):
    golden, ours, back = shared / "golden" / name, tmp_path / "ours", tmp_path / "back"
    model = trapezia.load(golden, backend="chunked", device="cpu")
    save_model(ours, model.config, model.state_dict())
    assert cli("export", ours, "--out", back, "--json").json["format"] == "official"
    found, original = (
        torch.load(folder / "pytorch_model.bin", weights_only=True) for folder in (back, golden)
    )
    torch.testing.assert_close(found, dict(original), rtol=0, atol=0)
    assert trapezia.load(back, backend="chunked", device="cpu").config == model.config


@pytest.mark.parametrize("fraction", [0, 0.25, 0.75])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_fraction_that_upstream_lacks_exports_with_the_same_logits(tmp_path, cli, rank, fraction):
    model, tokens = save(tmp_path / "ours", mimo_rank=rank, rope_fraction=fraction), random_tokens(1, 40)
    assert cli("export", tmp_path / "ours", "--out", tmp_path / "out").status == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["ssm_cfg"]["rope_fraction"] in (0.5, 1.0)
    exported = trapezia.load(tmp_path / "out", backend="chunked", device="cpu")
    assert relative_error(exported(tokens).logits, model(tokens).logits) < 1e-5


def test_a_decay_that_upstream_would_misread_is_exported_only_on_request(tmp_path, cli):
    model, tokens = save(tmp_path / "ours", decay_activation="softplus"), random_tokens(1, 40)
    words = "export", tmp_path / "ours", "--out"
    assert "--allow_softplus" in cli(*words, tmp_path / "out").error and not (tmp_path / "out").exists()
    assert cli(*words, tmp_path / "hf", "--format", "transformers").status == 0
    assert cli(*words, tmp_path / "out", "--allow_softplus").status == 0
    exported = trapezia.load(tmp_path / "out", backend="chunked", device="cpu")
    assert relative_error(exported(tokens).logits, model(tokens).logits) < 1e-5


@pytest.mark.parametrize("mixer", ["mamba3", "mamba2"])
def test_an_assumed_decay_activation_is_announced(tmp_path, cli, capfd, mixer):
    def is_announced():
        trapezia.load(tmp_path / "out", backend="chunked", device="cpu")
        return "Assuming heavy_tail" in capfd.readouterr().err

    save(tmp_path / "ours", mixer=mixer)
    assert cli("export", tmp_path / "ours", "--out", tmp_path / "out").status == 0
    assert not is_announced()
    fields = json.loads((tmp_path / "out/config.json").read_text())
    fields["ssm_cfg"].pop("decay_activation", None)
    (tmp_path / "out/config.json").write_text(json.dumps(fields))
    assert is_announced() == (mixer == "mamba3")


def test_nothing_is_overwritten_or_left_half_written(tmp_path, cli):
    save(tmp_path / "ours", mixer="mamba2", n_groups=2)
    assert "exists already" in cli("export", tmp_path / "ours", "--out", tmp_path / "ours").error
    assert "only one group" in cli("export", tmp_path / "ours", "--out", tmp_path / "out").error
    assert [entry.name for entry in tmp_path.iterdir()] == ["ours"]


@pytest.fixture
def through_transformers(tmp_path, cli, monkeypatch):
    import transformers

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))

    def load(tokenizer, **settings):
        model, out = save(tmp_path / "ours", tokenizer, **settings), tmp_path / "out"
        assert cli("export", tmp_path / "ours", "--format", "transformers", "--out", out).status == 0
        autos = (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
        return model, *(auto.from_pretrained(out, trust_remote_code=True) for auto in autos)

    return load


@pytest.mark.parametrize(
    "settings",
    [{}, {"mixer": "mamba2", "tie_embeddings": False}, {"attention_every": 2}],
    ids=["mamba3", "mamba2", "hybrid"],
)
def test_transformers_scores_and_generates_alike_in_a_padded_batch(through_transformers, tokenizer, settings):
    model, theirs, their_tokenizer = through_transformers(tokenizer, **settings)
    prompts = tokenizer.encode_batch(TEXTS)
    tokens = torch.tensor(prompts[1:2])
    out = theirs(tokens, labels=tokens)
    assert relative_error(out.logits, model(tokens).logits) < 1e-4
    loss = model(tokens[:, :-1], targets=tokens[:, 1:]).loss / (tokens.shape[1] - 1)
    assert out.loss.item() == pytest.approx(loss.item(), rel=1e-4)

    batch = their_tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = generate(model, prompts, max_new_tokens=8, min_new_tokens=8, stop_tokens=[tokenizer.eos_id])
    for use_cache in (True, False):
        found = theirs.generate(**batch, max_new_tokens=8, min_new_tokens=8, use_cache=use_cache)
        assert found[:, -8:].tolist() == expected
    beams = [
        theirs.generate(**batch, max_new_tokens=5, num_beams=3, use_cache=cached) for cached in (True, False)
    ]
    assert torch.equal(*beams)


def test_transformers_cuts_text_as_training_did_and_saves_what_trapezia_loads(
    through_transformers, tokenizer, tmp_path
):
    model, theirs, their_tokenizer = through_transformers(tokenizer)
    ids = their_tokenizer(TEXTS).input_ids
    assert ids == tokenizer.encode_batch(TEXTS)
    assert their_tokenizer.batch_decode(ids) == TEXTS
    assert their_tokenizer.eos_token_id == tokenizer.eos_id

    theirs.save_pretrained(tmp_path / "again")
    their_tokenizer.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(
        trapezia.load(tmp_path / "again", device="cpu").state_dict(), model.state_dict()
    )
    assert load_tokenizer(tmp_path / "again").fingerprint == tokenizer.fingerprint


@pytest.mark.slow
def test_a_hub_tokenizer_exports_too(through_transformers, skip_outside_ci):
    try:
        tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    except trapezia.errors.UserError as error:
        skip_outside_ci(f"the hub is out of reach: {error}")
    _, _, their_tokenizer = through_transformers(tokenizer)
    texts = [*TEXTS, "<|im_end|>"]
    assert their_tokenizer(texts).input_ids == tokenizer.encode_batch(texts)


def test_the_generate_command_continues_a_prompt(tmp_path, cli, tokenizer):
    model, prompt = save(tmp_path, tokenizer), "null: [1, 2]"
    words = ["generate", tmp_path, "--max_new_tokens", 6, "--json"]
    [expected] = generate(model, [tokenizer.encode(prompt)], max_new_tokens=6, stop_tokens=[tokenizer.eos_id])
    greedy = cli(*words, "--prompt", prompt).json
    assert greedy["tokens"] == expected
    assert prompt + greedy["text"] == tokenizer.decode(tokenizer.encode(prompt) + expected)

    (tmp_path / "prompt.txt").write_text(prompt, encoding="utf-8-sig")
    assert cli(*words, "--prompt_file", tmp_path / "prompt.txt").json == greedy
    samples = [cli(*words, "--temperature", 5, "--seed", seed).json["tokens"] for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
    assert "temperature" in cli(*words, "--temperature", -1).error
