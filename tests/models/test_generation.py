from collections import Counter

import pytest
import torch

from support.tiny_models import random_tokens, tiny_model
from trapezia.errors import UserError
from trapezia.models import streaming
from trapezia.models.generation import Sampling, draw_tokens, generate

PROMPTS = [random_tokens(1, length, seed=length)[0].tolist() for length in (1, 7, 70)]


@torch.no_grad()
def rereading_greedily(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize("mixer", ["mamba3", "mamba2"])
def test_a_ragged_batch_decodes_what_rereading_each_prompt_gives(mixer):
    expected = [rereading_greedily(tiny_model("chunked", mixer=mixer), prompt, 10) for prompt in PROMPTS]
    model = tiny_model("cpu", mixer=mixer)
    assert generate(model, PROMPTS, max_new_tokens=10) == expected

    stop = expected[1][4]
    until_stop = [tokens[: tokens.index(stop)] if stop in tokens else tokens for tokens in expected]
    assert len({len(tokens) for tokens in until_stop}) > 1
    assert generate(model, PROMPTS, max_new_tokens=10, stop_tokens=[stop]) == until_stop


def test_stops_can_be_put_off():
    model = tiny_model()
    [[first]] = generate(model, PROMPTS[1:2], max_new_tokens=1)
    assert generate(model, PROMPTS[1:2], max_new_tokens=1, stop_tokens=[first]) == [[]]
    [[other]] = generate(model, PROMPTS[1:2], max_new_tokens=1, stop_tokens=[first], min_new_tokens=1)
    assert other != first


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model, settings = tiny_model(vocab_size=90, vocab_multiple=128), {"max_new_tokens": 12}
    prompts = [[token % 90 for token in prompt] for prompt in PROMPTS]
    together = generate(model, prompts, sampling=Sampling(3.0, seed=1), **settings)
    assert together == [
        generate(model, [one], sampling=Sampling(3.0, seed=1), **settings)[0] for one in prompts
    ]
    assert together != generate(model, prompts, sampling=Sampling(3.0, seed=2), **settings)
    assert max(map(max, together)) < 90


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(top_k=2), [0, 0.625, 0, 0.375]),
        (Sampling(top_p=0.81), [0.15 / 0.95, 0.5 / 0.95, 0, 0.3 / 0.95]),
        (Sampling(temperature=0.5), [share**2 / 0.365 for share in (0.15, 0.5, 0.05, 0.3)]),
    ],
)
def test_draws_follow_the_stated_distribution(sampling, shares):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(4000, -1)
    counts = Counter(draw_tokens(logits, sampling, [torch.Generator().manual_seed(0)] * 4000).tolist())
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(shares, abs=0.025)
    assert set(counts) == {token for token, share in enumerate(shares) if share}


def test_an_empty_prompt_is_refused():
    with pytest.raises(UserError, match="no tokens"):
        generate(tiny_model(), [[1], []], max_new_tokens=1)


@pytest.mark.slow
@torch.no_grad()
def test_streamed_logits_at_64k_match_the_float64_reference():
    # Short steps give a memory of hundreds of tokens, over which a drifting phase would show.
    settings = {"n_layers": 2, "d_model": 16}
    exact, tokens = tiny_model("reference", **settings).double(), random_tokens(1, 65_536)
    exact.backbone.layers[0].mixer.dt_bias.data.copy_(torch.tensor([-6.0, 0.0]))
    wanted = torch.cat([exact.logits(hidden) for _, hidden, _ in streaming.stream(exact, tokens)], 1)
    for backend in ("chunked", "cpu"):
        model = tiny_model(backend, **settings)
        model.load_state_dict(exact.state_dict())
        found = torch.cat([model.logits(hidden) for _, hidden, _ in streaming.stream(model, tokens)], 1)
        assert (found - wanted).abs().max() < 1e-3, backend
