import math
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.tiny_models import random_tokens, tiny_config, tiny_model
from trapezia.errors import UserError
from trapezia.kernels.conformance import relative_error
from trapezia.kernels.packed import document_bounds
from trapezia.models import attention
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.models.generation import generate
from trapezia.models.initialise import build_model
from trapezia.models.state import select_rows, stack_states

GROUPED = {"mixer": "attention", "head_dim": 8, "kv_heads": 2}
HYBRID = {"attention_every": 2, "attention_rope_fraction": 0}


@pytest.fixture(autouse=True)
def short_masks(monkeypatch):
    monkeypatch.setattr(attention, "MASKED_QUERIES", 7)


def mixer_and_input(length=20, **settings):
    mixer = tiny_model(**{**GROUPED, **settings}).backbone.layers[0].mixer.double()
    return mixer, torch.randn(2, length, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def plain_loop(mixer, hidden, resets, pairs, window=math.inf):
    """Four heads of eight channels, on two of keys and values. Pairs are complex numbers."""
    q, k, v = (part.unflatten(-1, (-1, 8)) for part in mixer.in_proj(hidden).split([32, 16, 16], -1))
    q, k = (torch.complex(part[..., :4], part[..., 4:]) for part in (q, k))
    speeds = torch.tensor([10_000 ** (-i / pairs) if i < pairs else 0 for i in range(4)], dtype=torch.float64)
    rows = []
    for row in range(len(hidden)):
        first = 0
        for t in range(hidden.shape[1]):
            first = t if resets[row, t] else max(first, t + 1 - window)
            turns = torch.exp(1j * (t - torch.arange(first, t + 1))[:, None].double() * speeds)
            for head in range(4):
                logits = (q[row, t, head] * turns * k[row, first : t + 1, head // 2].conj()).real.sum(-1)
                rows.append((logits / math.sqrt(8)).softmax(0) @ v[row, first : t + 1, head // 2])
    return mixer.out_proj(torch.cat(rows).view_as(hidden))


@pytest.mark.parametrize("pairs", [0, 2])
@pytest.mark.parametrize("with_resets", [False, True])
@pytest.mark.parametrize("pieces", [[20], [3, 1, 15, 1]], ids=["whole", "pieces"])
@pytest.mark.parametrize("window", [math.inf, 2, 4, 19])
def test_output_and_gradients_are_those_of_a_plain_loop(pairs, with_resets, pieces, window):
    sliding = {} if window == math.inf else {"mixer": "sliding_attention", "window": window}
    mixer, hidden = mixer_and_input(rope_fraction=pairs / 4, **sliding)
    resets = torch.zeros(2, 20, dtype=torch.bool)
    resets[0, [3, 9, 10]] = resets[1, 2] = with_resets
    state, parts = None, []
    for piece, cleared in zip(hidden.split(pieces, 1), resets.split(pieces, 1), strict=True):
        part, state = mixer(piece, state, cleared if cleared.any() else None, None)
        parts.append(part)
    found, expected = torch.cat(parts, 1), plain_loop(mixer, hidden, resets, pairs, window)
    assert relative_error(found, expected) < 1e-12
    gradients = (torch.autograd.grad(y.square().sum(), [*mixer.parameters()]) for y in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-10)


@pytest.mark.slow
@torch.no_grad()
def test_it_is_llamas_attention():
    from transformers.models.llama.modeling_llama import LlamaAttention, LlamaConfig, LlamaRotaryEmbedding

    mixer, hidden = mixer_and_input(rope_fraction=1.0)
    config = LlamaConfig(
        hidden_size=32, num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager"
    )
    llama = LlamaAttention(config, 0).double()
    weights = *mixer.in_proj.weight.split([32, 16, 16]), mixer.out_proj.weight
    llama.load_state_dict({f"{name}_proj.weight": each for name, each in zip("qkvo", weights, strict=True)})
    angles = LlamaRotaryEmbedding(config)(hidden, torch.arange(20)[None])
    expected, _ = llama(hidden, angles, torch.full((1, 1, 20, 20), -math.inf).triu(1))
    assert relative_error(mixer(hidden, None, None, None)[0], expected) < 1e-5


def test_angles_stay_accurate_far_into_a_text():
    exact = [math.fmod(10_000_019 * 10_000 ** (-pair / 32), math.tau) for pair in range(32)]
    assert attention.rope_angles(torch.tensor(10_000_019), 32, 10_000).tolist() == pytest.approx(
        exact, abs=1e-7
    )


def test_training_without_resets_passes_no_mask(monkeypatch):
    calls, original = [], attention.scaled_dot_product_attention

    def watched(q, k, v, *mask, **options):
        calls.append((mask, options))
        return original(q, k, v, *mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    tiny_model(**GROUPED)(random_tokens(2, 20))
    assert calls == [((), {"is_causal": True})] * 2


@pytest.mark.parametrize("settings", [GROUPED, HYBRID], ids=["attention", "hybrid"])
@torch.no_grad()
def test_rows_of_different_lengths_continue_as_they_would_alone(settings):
    model, texts = tiny_model(**settings), [random_tokens(1, length, seed=length) for length in (10, 30, 19)]
    state = select_rows(stack_states([model(text[:, :-9]).state for text in texts]), [2, 0, 1, 0])
    texts = [texts[row] for row in (2, 0, 1, 0)]
    expected = torch.cat([model(text).logits[:, -9:] for text in texts])
    ends = torch.cat([text[:, -9:] for text in texts])
    for cut in (1, 8):
        first = model(ends[:, :cut], state)
        found = torch.cat([first.logits, model(ends[:, cut:], first.state).logits], 1)
        assert relative_error(found, expected) < 1e-4

    prompts = [text[0].tolist() for text in texts]
    alone = [generate(model, [prompt], max_new_tokens=6)[0] for prompt in prompts]
    stop = alone[0][2]
    until_stop = [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in alone]
    assert generate(model, prompts, max_new_tokens=6, stop_tokens=[stop]) == until_stop


def test_a_hybrid_is_paired_with_both_of_its_parents():
    hybrid, mamba, transformer = (
        build_model(tiny_config(n_layers=5, **settings), 1).state_dict()
        for settings in ({"attention_every": 2}, {}, {"mixer": "attention"})
    )
    for name, weight in hybrid.items():
        parent = transformer if name.startswith(("backbone.layers.1.", "backbone.layers.3.")) else mamba
        assert torch.equal(weight, parent[name]), name


@pytest.mark.parametrize("settings", [GROUPED, HYBRID, {**HYBRID, "mixer": "mamba2", "picture_features": 5}])
def test_parameters_are_counted(settings):
    model = tiny_model(**settings)
    assert parameter_count(model.config) == sum(weight.numel() for weight in model.parameters())


def test_flops_are_torchs_count_with_half_of_the_logits():
    model, tokens = tiny_model(**GROUPED), random_tokens(1, 20)
    math_kernel = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_kernel, FlopCounterMode(display=False) as counter:
        model(tokens)
    # That kernel multiplies the masked half too, which is the work of twice the context.
    assert 3 * counter.get_total_flops() == 20 * training_flops_per_token(model.config, 40)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixer": "attention", "head_dim": 64}, "model.head_dim is 64, and for attention must"),
        ({**GROUPED, "kv_heads": 3}, "must divide the 4 heads"),
        ({**GROUPED, "rope_fraction": 0.1}, "model.rope_fraction is 0.1, and must be 0 or cover a pair"),
        ({**GROUPED, "dynamics": "static"}, "needs the mamba3 mixer"),
        ({**GROUPED, "mass_scales_step": True}, "attention has no Δ"),
        ({**HYBRID, "attention_rope_fraction": 1.5}, "must be from 0 to 1"),
        ({"attention_every": 3}, "from 2 to the 2 layers"),
        ({"mixer": "atention"}, "must be one of: mamba3, mamba2, attention"),
    ],
)
def test_impossible_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        tiny_config(**settings)


@torch.no_grad()
def test_a_window_decodes_in_flat_memory():
    mixer, hidden = mixer_and_input(200, mixer="sliding_attention", window=8)
    _, state = mixer(hidden[:, :50], None, None, None)
    sizes = {sum(part.untyped_storage().nbytes() for part in state[:2])}
    for token in hidden[:, 50:].split(1, 1):
        last, state = mixer(token, state, None, None)
        sizes.add(sum(part.untyped_storage().nbytes() for part in state[:2]))
    assert sizes == {2 * 2 * 7 * 16 * 8}  # keys and values, rows, tokens, channels, bytes
    assert relative_error(last, mixer(hidden[:, -8:], None, None, None)[0][:, -1:]) < 1e-12


def test_documents_laid_end_to_end_give_what_the_masks_do():
    for q, k, v, reach, window in attention.draw_trial_cases(4, 2, 8, torch.float64, torch.device("cpu")):
        joined, parts = [each.flatten(0, 1).transpose(0, 1) for each in (q, k, v)], []
        for start, end in pairwise(document_bounds(reach == 0).tolist()):
            mask = torch.ones(end - start, end - start, dtype=torch.bool).tril().triu(1 - (window or end))
            own = (each[:, start:end] for each in joined)
            parts.append(torch.nn.functional.scaled_dot_product_attention(*own, mask, enable_gqa=True))
        expected = torch.cat(parts, 1).transpose(0, 1).reshape(q.shape)
        assert relative_error(attention.attend(q, k, v, reach, window), expected) < 1e-12


def test_torch_accepts_the_variable_length_call():
    q, k = (torch.empty(2, 20, heads, 8, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    y = attention.attend_documents(q, k, k, torch.empty(4, dtype=torch.long, device="meta"), 5)
    assert y.shape == q.shape


@pytest.mark.gpu
def test_the_variable_length_kernel_passes_its_trial():
    assert attention.trusts_packed(12, 4, 64, torch.bfloat16, torch.device("cuda"))
