import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from support.tiny_models import random_tokens, tiny_config, tiny_model
from trapezia.errors import UserError
from trapezia.kernels.conformance import relative_error
from trapezia.models.language_model import LanguageModel
from trapezia.models.state import select_rows, stack_states

MODELS = {
    "mimo": {},
    "siso": {"mimo_rank": 1, "rope_fraction": 1.0},
    "non-rotary": {"rope_fraction": 0.0, "out_norm": True, "n_groups": 2, "d_mlp": 0},
    "static": {"dynamics": "static", "mimo_rank": 1},
    "underdamped": {"dynamics": "underdamped"},
    "overdamped": {"dynamics": "overdamped", "mimo_rank": 1, "rope_fraction": 1.0, "out_norm": True},
    "critical": {"dynamics": "critical", "mimo_rank": 1, "n_layers": 1},
    "mamba2": {"mixer": "mamba2", "tie_embeddings": False},
    "hybrid": {"attention_every": 2, "kv_heads": 1},
}
every_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)


@every_model
@pytest.mark.parametrize("backend", ["reference", "chunked", "cpu"])
@pytest.mark.parametrize("pieces", [[1] * 70, [33, 1, 2, 34]], ids=["tokens", "ragged"])
@torch.no_grad()
def test_pieces_give_the_one_pass_logits(settings, backend, pieces):
    model, tokens = tiny_model(backend, **settings), random_tokens(2, 70)
    state, logits = None, []
    for piece in tokens.split(pieces, dim=1):
        out = model(piece, state)
        state = out.state
        logits.append(out.logits)
    assert relative_error(torch.cat(logits, 1), model(tokens).logits) < 1e-4
    assert state.positions == (70, 70)


@every_model
@pytest.mark.parametrize("backend", ["chunked", "cpu"])
@torch.no_grad()
def test_a_document_after_a_reset_reads_as_if_alone(settings, backend):
    model, tokens = tiny_model(backend, **settings), random_tokens(1, 90)
    resets = torch.zeros_like(tokens, dtype=torch.bool)
    resets[0, [30, 32, 64]] = True
    alone = torch.cat([model(document).logits for document in tokens.tensor_split([30, 32, 64], dim=1)], 1)
    first = model(tokens[:, :33], resets=resets[:, :33])
    second = model(tokens[:, 33:], first.state, resets=resets[:, 33:])
    assert relative_error(torch.cat([first.logits, second.logits], 1), alone) < 1e-4
    assert relative_error(model(tokens).logits, alone) > 1e-2


@every_model
@torch.no_grad()
def test_a_state_can_be_regrouped_and_continued_twice(settings):
    model, tokens = tiny_model("cpu", **settings), random_tokens(2, 12)
    state = stack_states([model(tokens[:1, :-1]).state, model(tokens[1:, :-1]).state])
    state = select_rows(state, [1, 0, 1])
    expected = model(tokens).logits[[1, 0, 1], -1:]
    for _ in range(2):
        assert relative_error(model(tokens[[1, 0, 1], -1:], state).logits, expected) < 1e-4


def gradients(model, tokens):
    model.zero_grad()
    model(tokens[:, :-1], targets=tokens[:, 1:]).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def saved_bytes(model, tokens):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        model.features(tokens)
    return sum(sizes)


@every_model
def test_activation_checkpointing_saves_less_and_changes_no_gradient(settings):
    model, tokens = tiny_model("cpu", **settings), random_tokens(2, 40)
    plain, plain_bytes = gradients(model, tokens), saved_bytes(model, tokens)
    model.activation_checkpointing = True
    torch.testing.assert_close(gradients(model, tokens), plain, rtol=0, atol=0)
    assert saved_bytes(model, tokens) < plain_bytes / 5


@every_model
@pytest.mark.parametrize("backend", ["chunked", "cpu"])
def test_bf16_autocast_follows_fp32_with_fp32_gradients_and_state(settings, backend):
    model, tokens = tiny_model(backend, **settings), random_tokens(2, 40)
    exact = model(tokens[:, :-1], targets=tokens[:, 1:]).loss
    with torch.autocast("cpu", torch.bfloat16):
        out = model(tokens[:, :-1], targets=tokens[:, 1:])
    out.loss.backward()
    assert out.loss.item() == pytest.approx(exact.item(), rel=1e-2)
    scan_state = getattr(out.state.layers[0], "scan", out.state.layers[0])
    tensors = [out.loss, *scan_state, *(weight.grad for weight in model.parameters())]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@every_model
@pytest.mark.parametrize("backend", ["chunked", "triton"])
def test_a_step_needs_no_host_tensor_and_no_sync(settings, backend):
    """Fake tensors refuse both a CPU tensor beside a device's and a read of any value."""
    with FakeTensorMode(), torch.device("meta"):
        model = LanguageModel(tiny_config(**settings), backend)
        tokens = torch.zeros(2, 70, dtype=torch.long)
    with tokens.fake_mode:
        state = model(tokens, resets=tokens == 0).state
        loss = model(tokens, state, resets=tokens == 0, targets=tokens).loss
        loss.backward()
    assert all(weight.grad.shape == weight.shape and weight.grad.is_meta for weight in model.parameters())


def test_wrong_inputs_are_named():
    model = tiny_model()
    with pytest.raises(UserError, match=r"input_ids is \(5,\)"):
        model(torch.zeros(5, dtype=torch.long))
    with pytest.raises(UserError, match=r"input_ids is \(1, 0\)"):
        model(torch.zeros(1, 0, dtype=torch.long))
    with pytest.raises(UserError, match="The state has 2 rows, and input_ids has 1"):
        model(random_tokens(1, 3), model(random_tokens(2, 3)).state)


@pytest.mark.parametrize("settings", [{}, {"tie_embeddings": False}, {"mixer": "mamba2"}], ids=str)
def test_the_training_options_give_autograds_gradients(settings):
    plain, lean = tiny_model("cpu", **settings), tiny_model("cpu", **settings)
    for weight in lean.parameters():
        weight.grad = torch.zeros_like(weight)
    for tokens in random_tokens(4, 30).split(2):  # two micro-batches, with repeated and ignored tokens
        inputs, targets = tokens[:, :-1], tokens[:, 1:].masked_fill(tokens[:, 1:] % 7 == 0, -100)
        logits = plain(inputs).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").backward()
        lean(inputs, targets=targets, final_state=False, grads_in_place=True).loss.backward()
    for (name, weight), twin in zip(plain.named_parameters(), lean.parameters(), strict=True):
        assert (twin.grad - weight.grad).abs().max() < 1e-5 * weight.grad.abs().max(), name
