"""Mamba-3 against mamba-ssm's own outputs for small checkpoints, and Mamba-2 against transformers."""

import pytest
import torch
from safetensors.torch import load_file

import trapezia
from support.tiny_models import random_tokens, tiny_model
from trapezia.kernels.conformance import relative_error
from trapezia.models import official


@pytest.mark.parametrize("backend", ["reference", "chunked", "cpu"])
@pytest.mark.parametrize("name", ["siso", "mimo", "mimo_full_rotary_out_norm"])
def test_logits_loss_and_gradients_match_upstream(shared, name, backend):
    expected = load_file(shared / "golden" / name / "expected.safetensors")
    model = trapezia.load(shared / "golden" / name, backend=backend, device="cpu")
    tokens = expected["input_ids"]
    with torch.no_grad():
        assert relative_error(model(tokens).logits, expected["logits"]) < 1e-4

    loss = model(tokens[:, :-1], targets=tokens[:, 1:]).loss / tokens[:, 1:].numel()
    assert loss.item() == pytest.approx(expected["loss"].item(), rel=1e-5)
    loss.backward()
    gradients = official.export_weights(model.config, {key: p.grad for key, p in model.named_parameters()})
    assert {f"grad.{key}" for key in gradients} == {key for key in expected if key.startswith("grad.")}
    for key, gradient in gradients.items():
        assert relative_error(gradient, expected[f"grad.{key}"]) < 1e-4, key


def test_mamba2_logits_and_gradients_match_transformers():
    from transformers import Mamba2Config, Mamba2ForCausalLM

    shape = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 32, "head_dim": 16, "num_heads": 4}
    oracle = Mamba2ForCausalLM(
        Mamba2Config(vocab_size=96, n_groups=1, chunk_size=32, tie_word_embeddings=False, **shape)
    )
    tokens = random_tokens(2, 75)
    for backend in ("chunked", "cpu"):
        model = tiny_model(backend, mixer="mamba2", d_mlp=0, tie_embeddings=False)
        ours = {
            name.replace("embedding.", "embeddings."): weight for name, weight in model.named_parameters()
        }
        oracle.load_state_dict(ours)
        oracle.zero_grad()
        expected = oracle(tokens, labels=tokens, use_cache=False)
        expected.loss.backward()

        assert relative_error(model(tokens).logits, expected.logits) < 1e-4
        (model(tokens[:, :-1], targets=tokens[:, 1:]).loss / tokens[:, 1:].numel()).backward()
        for name, weight in oracle.named_parameters():
            assert relative_error(ours[name].grad, weight.grad) < 1e-4, (backend, name)
