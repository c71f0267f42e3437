"""Media tokens in the model. Expectations are sums over point supports, each of which is plain RoPE."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from support.tiny_models import random_tokens, tiny_config, tiny_model
from trapezia.data.aperture.readouts import read
from trapezia.data.aperture.support import intervals, points, total, translate
from trapezia.errors import UserError
from trapezia.kernels.conformance import relative_error
from trapezia.models import attention, streaming
from trapezia.models.backend import make_scan
from trapezia.models.generation import generate
from trapezia.models.initialise import build_model
from trapezia.models.language_model import LanguageModel
from trapezia.models.media import Media, Placement

BANK = torch.tensor([[0.3], [1.1], [2.9]], dtype=torch.float64)
MEDIA = {"media_pairs": 3, "picture_features": 6, "sound_features": 4}
MODELS = {
    "mimo": {"mass_scales_step": True, "media_bias": False, "readout": "width_feature"},
    "siso": {"mimo_rank": 1, "out_norm": True},
    "underdamped": {"dynamics": "underdamped", "mass_scales_step": True},
    "mamba2": {"mixer": "mamba2"},
    "attention": {"mixer": "attention", "kv_heads": 1},
    "hybrid": {"attention_every": 2},
}
every_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
# Token 0 is an interval wide enough for a negative sinc. Token 1 is disconnected, with unequal masses.
START, END, SPOTS, MASSES = 1.0, 4.0, [0.5, 6.0, 6.5], [1.0, 3.0, 2.0]


def random_media(rows=2, places=(0, 3, 4, 5, 9, 16, 17)):
    draw = torch.Generator().manual_seed(0)
    row, place = torch.tensor([(row, place + row) for row in range(rows) for place in places]).T
    is_sound, features = place % 3 == 0, torch.randn(len(row), 6, generator=draw)
    features[is_sound, 4:] = 0
    multipliers, log_width = (torch.randn(len(row), *size, generator=draw) for size in ((3, 2), (3,)))
    return Media(row, place, is_sound, features, multipliers / 2, 1 + place % 4, log_width)


def placement(multipliers, mass=None):
    """Of one row, from (l, M) complex numbers."""
    mass = torch.ones(len(multipliers)) if mass is None else mass
    return Placement(multipliers.real[None], multipliers.imag[None], mass.double()[None])


def two_supports(shift=0.0):
    supports = intervals(BANK, START, END), total(points(BANK, [[spot] for spot in SPOTS], MASSES))
    return placement(torch.stack([read(translate(each, [shift]), "exact") for each in supports]))


def draws():
    """Every pair of points with its chance: Gauss-Legendre nodes of the interval, and the spots."""
    nodes, weights = np.polynomial.legendre.leggauss(16)
    first = zip(START + (nodes + 1) / 2 * (END - START), weights / 2, strict=True)
    for (a, chance), (b, mass) in product(first, zip(SPOTS, MASSES, strict=True)):
        yield torch.tensor([[a], [b]], dtype=torch.float64) * BANK.T, float(chance) * mass / sum(MASSES)


def turned(vectors, angles):
    """RoPE on the last three pairs of (1, 2, ..., N), a token and a pair at a time."""
    result, half = vectors.clone(), vectors.shape[-1] // 2
    for token, pair in product(range(2), range(3)):
        i, j, angle = half - 3 + pair, 2 * half - 3 + pair, angles[token, pair].item()
        x, y = vectors[0, token, ..., i], vectors[0, token, ..., j]
        result[0, token, ..., i] = x * math.cos(angle) - y * math.sin(angle)
        result[0, token, ..., j] = x * math.sin(angle) + y * math.cos(angle)
    return result


def first_mixer(**settings):
    mixer = tiny_model(**{**MEDIA, **settings}).backbone.layers[0].mixer.double().requires_grad_(False)
    return mixer, torch.randn(1, 2, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def scan_inputs(mixer, hidden, placed):
    seen, scan = [], make_scan(mixer.config, "reference")
    mixer(hidden, None, None, lambda inputs, state: seen.append(inputs) or scan(inputs, state), placed)
    return seen[0]


def interaction(config, inputs):
    """What the second token reads of the first. With no x of its own, it reads nothing of itself."""
    x = torch.cat([inputs.x[:, :1], 0 * inputs.x[:, 1:]], 1)
    return make_scan(config, "reference")(inputs._replace(x=x), None)[0][0, 1]


@pytest.fixture
def queries_and_keys(monkeypatch):
    def of(mixer, hidden, placed):
        seen = []
        monkeypatch.setattr(attention, "attend", lambda q, k, *_: seen.append((q, k)) or q)
        mixer(hidden, None, None, None, placed)
        return seen[0]

    return of


def logits(q, k):
    return (q[0, 1] * k[0, 0]).sum(-1)


def test_an_attention_logit_is_its_expectation_over_the_supports(queries_and_keys):
    mixer, hidden = first_mixer(mixer="attention")
    q, k = queries_and_keys(mixer, hidden, None)
    expected = sum(chance * logits(turned(q, angles), turned(k, angles)) for angles, chance in draws())
    assert relative_error(logits(*queries_and_keys(mixer, hidden, two_supports())), expected) < 1e-12
    assert relative_error(logits(*queries_and_keys(mixer, hidden, two_supports(10_800.0))), expected) < 1e-9
    assert relative_error(logits(q, k), expected) > 1e-2


@pytest.mark.parametrize(
    "settings", [{}, *(MODELS[name] for name in ("mimo", "siso", "underdamped", "mamba2"))]
)
def test_a_mambas_interaction_is_its_expectation_over_the_supports(settings):
    mixer, hidden = first_mixer(**settings)
    config, plain = mixer.config, scan_inputs(mixer, hidden, None)
    expected = sum(
        chance * interaction(config, plain._replace(B=turned(plain.B, angles), C=turned(plain.C, angles)))
        for angles, chance in draws()
    )
    assert relative_error(interaction(config, scan_inputs(mixer, hidden, two_supports())), expected) < 1e-12
    assert relative_error(interaction(config, plain), expected) > 1e-2


@pytest.mark.parametrize("media_bias", [False, True])
def test_only_the_biases_tell_absolute_position(media_bias):
    mixer, hidden = first_mixer(media_bias=media_bias)
    scan = make_scan(mixer.config, "reference")
    here, there = (mixer(hidden, None, None, scan, two_supports(shift))[0] for shift in (0.0, 7.3))
    assert relative_error(there, here) > 1e-2 if media_bias else relative_error(there, here) < 1e-12


@pytest.mark.parametrize("dynamics", ["rotary", "static"])
def test_a_token_of_mass_three_ages_the_state_as_its_three_members_would(dynamics):
    mixer, hidden = first_mixer(mass_scales_step=True, dynamics=dynamics)
    scan, ones = make_scan(mixer.config, "reference"), torch.ones(3, 3, dtype=torch.complex128)
    _, state = mixer(hidden[:, :1], None, None, scan)
    state = state._replace(value=0 * state.value)

    def after(count, mass):
        inputs = scan_inputs(mixer, hidden[:, 1:].expand(-1, count, -1), placement(ones[:count], mass))
        return scan(inputs._replace(x=0 * inputs.x), state)[1][:2]

    torch.testing.assert_close(after(1, torch.tensor([3])), after(3, None), rtol=1e-12, atol=1e-12)
    assert relative_error(after(1, None)[0], after(3, None)[0]) > 1e-2


@every_model
def test_on_text_alone_a_media_model_is_the_text_model_bit_for_bit(settings):
    settings, tokens = {**settings, "media_bias": True}, random_tokens(2, 20)
    text, media = (build_model(tiny_config(**settings, **more), 0, "cpu") for more in ({}, MEDIA))
    losses = [model(tokens, targets=tokens).loss for model in (text, media)]
    sum(losses).backward()
    assert torch.equal(*losses)
    for name, weight in media.named_parameters():
        # ZeRO needs a gradient for every weight on every rank.
        expected = torch.zeros_like(weight) if ".media." in name else text.get_parameter(name).grad
        assert torch.equal(weight.grad, expected), name
    beside_media = media(tokens, media=random_media(rows=1)).logits[1]
    assert torch.equal(beside_media, text(tokens).logits[1])


@every_model
def test_backends_and_pieces_agree_with_one_pass_of_the_reference(settings, monkeypatch):
    tokens, media, results = random_tokens(2, 20), random_media(), {}
    monkeypatch.setattr(streaming, "PIECE_TOKENS", 5)
    for backend in ("reference", "chunked", "cpu"):
        model = tiny_model(backend, **MEDIA, **settings)
        model.activation_checkpointing = backend == "cpu"
        hidden, _ = model.features(tokens, resets=tokens < 9, media=media)
        hidden.square().sum().backward()
        pieces = [piece for _, piece, _ in streaming.stream(model, tokens, resets=tokens < 9, media=media)]
        results[backend] = [hidden, model.backbone.media.sound_proj.weight.grad]
        assert relative_error(torch.cat(pieces, 1), results["reference"][0]) < 1e-4
        assert max(map(relative_error, results[backend], results["reference"])) < 1e-4
    moved = media._replace(multipliers=media.multipliers.flip(0))
    assert relative_error(model.features(tokens, resets=tokens < 9, media=moved)[0], hidden) > 1e-2


@torch.no_grad()
def test_a_token_is_the_projection_of_its_own_kind_whatever_id_lies_there():
    model, media = tiny_model(**MEDIA), random_media(rows=1, places=(3, 4))
    hidden, own = model.embed(random_tokens(1, 6), media), model.backbone.media
    torch.testing.assert_close(hidden[0, 3], own.sound_proj(media.features[0, :4]))
    torch.testing.assert_close(hidden[0, 4], own.picture_proj(media.features[1]))


@torch.no_grad()
def test_each_prompt_of_a_batch_is_read_with_its_own_media():
    model, media = tiny_model(**MEDIA, **MODELS["hybrid"]), [random_media(1), None, random_media(1, (1, 2))]
    prompts = [random_tokens(1, length)[0].tolist() for length in (18, 5, 3)]
    found = generate(model, prompts, max_new_tokens=4, media=media)
    for prompt, own, new in zip(prompts, media, found, strict=True):
        reread = model(torch.tensor([prompt + new[:-1]]), media=own).logits[0, -4:]
        assert reread.argmax(-1).tolist() == new


def fake_step(settings, backend):
    """Fake tensors refuse both a CPU tensor beside a device's and a read of any value."""
    real = random_media()
    with FakeTensorMode(), torch.device("meta"):
        model = LanguageModel(tiny_config(**MEDIA, **settings), backend)
        tokens = torch.zeros(2, 20, dtype=torch.long)
        media = Media(*(torch.zeros(part.shape, dtype=part.dtype) for part in real))
    with tokens.fake_mode:
        for given in (media, None):
            model(tokens, resets=tokens == 0, targets=tokens, media=given).loss.backward()
    return model


@pytest.mark.parametrize("name", ["mimo", "hybrid"])
def test_a_step_with_media_needs_no_host_tensor_and_no_sync(name):
    assert all(weight.grad.is_meta for weight in fake_step(MODELS[name], "triton").parameters())


@pytest.mark.slow
def test_blocks_compile_once_however_many_media_tokens_there_are():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    settings, tokens = {**MEDIA, **MODELS["mimo"], **MODELS["hybrid"], "n_layers": 4}, random_tokens(2, 20)
    eager, compiled = tiny_model("cpu", **settings), tiny_model("cpu", **settings)
    compiled.compile_blocks(fullgraph=True, backend=(counter := CompileCounterWithBackend("aot_eager")))
    for model, media in product((eager, compiled), (random_media(), random_media(1, (2,)))):
        model(tokens, resets=tokens < 9, targets=tokens, media=media).loss.backward()
    assert counter.frame_count == 2  # one for each kind of block
    for (name, weight), twin in zip(eager.named_parameters(), compiled.parameters(), strict=True):
        assert relative_error(twin.grad, weight.grad) < 1e-4, name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_fraction": 0.9}, "only 2 pairs are non-rotary"),
        ({"mixer": "attention", "rope_fraction": 1}, "only 0 pairs of an attention head"),
        ({"attention_every": 2, "attention_rope_fraction": 0.75}, "lower model.attention_rope_fraction"),
    ],
)
def test_too_few_non_rotary_pairs_are_a_mistake_of_the_config(settings, message):
    with pytest.raises(UserError, match=message):
        tiny_config(**MEDIA, **settings)


@pytest.mark.parametrize(
    ("settings", "length", "message"),
    [
        ({}, 20, "trained on text alone"),
        ({**MEDIA, "media_pairs": 2}, 20, "have 3 frequencies"),
        ({**MEDIA, "picture_features": 5}, 20, "have 6 features"),
        ({**MEDIA, "sound_features": 0}, 20, "have audio tokens"),
        (MEDIA, 18, "lies outside input_ids"),
    ],
)
def test_media_that_do_not_fit_are_refused(settings, length, message):
    model, tokens = tiny_model(**settings), random_tokens(2, length)
    for call in (model, lambda *ids, media: streaming.prefill(model, *ids, media=media)):
        with pytest.raises(UserError, match=message):
            call(tokens, media=random_media())


@every_model
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_autocast_half_precision_features_give_the_fp32_gradients(settings, device):
    def gradients(media, *, bf16):
        model, tokens = tiny_model(**MEDIA, **settings).float().to(device), random_tokens(2, 21).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            loss = model(tokens, resets=tokens < 5, targets=tokens, media=Media.from_rows(media, device)).loss
        loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()

    media = random_media()
    for exact, halved in ((media, media._replace(features=media.features.half())), (None, None)):
        found, expected = gradients(halved, bf16=True), gradients(exact, bf16=False)
        assert 0 < (found - expected).norm() / expected.norm() < 0.05
