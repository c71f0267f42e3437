"""`apply_aperture` on small random models of transformers' real classes, against their plain forward pass."""

import copy
from functools import cache

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from support.video_models import END, FAMILIES, IMAGE, VIDEO, VISION_END, VISION_START, build_video_model
from trapezia.errors import UserError
from trapezia.eval.video import apply_aperture, count_aliased_pairs
from trapezia.eval.video.options import VIDEO_READOUTS

each_family = pytest.mark.parametrize("family", FAMILIES)
get_model = cache(build_video_model)
GREEDY = {"max_new_tokens": 4, "do_sample": False, "suppress_tokens": list(range(13)), "eos_token_id": None}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def make_inputs(family, steps=4, seed=0):
    """A prompt with `steps` frames of 4 × 4 tokens. For Qwen each of them is a pair of frames."""
    random = torch.Generator().manual_seed(seed)
    if family in ("smolvlm", "idefics3"):
        clip = [token for step in range(steps) for token in (40 + step, 9, 10, *[IMAGE] * 16, 9)]
        inputs = {"pixel_values": torch.randn(1, steps, 3, 32, 32, generator=random)}
    else:
        clip = [VISION_START, *[VIDEO] * (16 * steps), VISION_END]
        inputs = {"pixel_values_videos": torch.randn(64 * steps, 1176, generator=random)}
        inputs["video_grid_thw"] = torch.tensor([[steps, 8, 8]])
        inputs["second_per_grid_ts" if family == "qwen2_5_vl" else "video_second_per_grid"] = torch.ones(1)
    ids = torch.tensor([[20, 21, *clip, 30, 31, 32 + seed]])
    types = {"mm_token_type_ids": 2 * (ids == VIDEO)} if family == "qwen2_5_vl" else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **types, **inputs}


def extend(inputs, tokens):
    added = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "mm_token_type_ids": tokens * 0}
    return {name: torch.cat([old, added[name]], 1) if name in added else old for name, old in inputs.items()}


def get_decoder(model):
    return getattr(model.model, "text_model", None) or model.model.language_model


def pool_by_hand(model, inputs):
    """Merge 2 × 2 × 2 cells. Return the embeddings and each token's members' positions, in their order."""
    seen = {}
    with get_decoder(model).register_forward_pre_hook(
        lambda _, __, given: seen.update(given), with_kwargs=True
    ):
        model(**inputs)
    ids, positions = inputs["input_ids"][0], seen["position_ids"]
    positions = torch.arange(len(ids))[None] if positions is None else positions
    is_visual = (ids == IMAGE) | (ids == VIDEO)
    cells = is_visual.nonzero().view(2, 2, 2, 2, 2, 2).permute(0, 2, 4, 1, 3, 5).reshape(8, 8)
    groups = sorted([*(~is_visual).nonzero(), *cells], key=max)
    embeddings = torch.stack([seen["inputs_embeds"][0, group].mean(0) for group in groups])
    return embeddings[None], [positions[..., group] for group in groups]


@pytest.mark.parametrize("family", [*FAMILIES, "idefics3"])
@pytest.mark.parametrize("readout", ["exact", "centre", "index"])
def test_keeping_every_token_changes_nothing(family, readout):
    model, inputs = get_model(family), make_inputs(family)
    expected = model(**inputs).logits.double().log_softmax(-1)
    with apply_aperture(model, 1, readout=readout):
        found = model(**inputs).logits.double().log_softmax(-1)
    assert (found - expected).abs().max() < 1e-4
    assert (expected.exp() * (expected - found)).sum(-1).max() < 1e-5


@each_family
@pytest.mark.parametrize("rope", [{}, {"rope_type": "yarn", "factor": 4.0}], ids=["plain", "scaled"])
def test_an_exact_logit_is_the_mean_over_the_members_positions(family, rope):
    model, inputs = build_video_model(family, **rope), make_inputs(family)
    model.set_attn_implementation("eager")
    embeddings, members = pool_by_hand(model, inputs)
    decoder, layer = get_decoder(model), get_decoder(model).layers[0]
    assert (decoder.rotary_emb.attention_scaling > 1) == bool(rope)

    # Plain RoPE's logits between copies of each token, one at each of its members' positions.
    owners = torch.cat([torch.full(own.shape[-1:], token) for token, own in enumerate(members)])
    copies = layer.input_layernorm(embeddings)[:, owners]
    queries, keys = (
        project(copies).unflatten(-1, (-1, 16)).transpose(1, 2)
        for project in (layer.self_attn.q_proj, layer.self_attn.k_proj)
    )
    queries, keys = apply_rotary_pos_emb(queries, keys, *decoder.rotary_emb(copies, torch.cat(members, -1)))
    shares = torch.nn.functional.one_hot(owners) / owners.bincount()
    mean_logits = shares.T @ (queries @ keys.mT / 4) @ shares
    is_seen = torch.ones(len(members), len(members)).tril().bool()
    expected = mean_logits.masked_fill(~is_seen, -torch.inf).log_softmax(-1)[..., is_seen]

    def measure_error(readout):
        with apply_aperture(model, 1 / 8, policy="grid", readout=readout):
            weights = model(**inputs, output_attentions=True).attentions[0]
        return (weights.log()[..., is_seen] - expected).abs().max()

    assert measure_error("exact") < 5e-5
    assert measure_error("centre") > 0.1


@each_family
@pytest.mark.parametrize("readout", ["centre", "index"])
def test_a_control_is_the_plain_decoder_at_other_positions(family, readout):
    model, inputs = get_model(family), make_inputs(family)
    embeddings, members = pool_by_hand(model, inputs)
    centres = torch.stack([own.float().mean(-1) for own in members], -1)
    hidden = get_decoder(model)(
        inputs_embeds=embeddings,
        position_ids=centres if readout == "centre" else None,
        attention_mask=torch.ones(embeddings.shape[:2]),
    ).last_hidden_state
    if family == "smolvlm":  # With no mask or cache, gaps in the position ids would mean packed sequences.
        del inputs["attention_mask"]
    with apply_aperture(model, 1 / 8, policy="grid", readout=readout) as aperture:
        logits = model(**inputs, use_cache=False).logits
    assert (aperture.visual_tokens, aperture.kept_tokens) == ([64], [8])
    assert logits.shape[1] == inputs["input_ids"].shape[1]
    for text in slice(2), slice(-4, None):
        torch.testing.assert_close(logits[:, text], model.lm_head(hidden)[:, text], atol=1e-4, rtol=0)


@each_family
def test_eviction_is_masking_the_tokens_that_go(family):
    model, inputs, seen = get_model(family), make_inputs(family), []
    decoder = get_decoder(model)
    with decoder.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        model(**inputs)
        with apply_aperture(model, 0.25, policy="eviction"):
            found = model(**inputs).logits[0, -1]
    stays = (seen[0][:, None] == seen[1]).all(-1).any(-1)[None]
    assert (~stays).sum() == 48

    def hide(_decoder, args, given):
        return args, given | {"attention_mask": stays}

    with decoder.register_forward_pre_hook(hide, with_kwargs=True):
        torch.testing.assert_close(found, model(**inputs).logits[0, -1], atol=1e-4, rtol=0)


@each_family
@pytest.mark.parametrize(("keep", "readout"), [(1, "exact"), (0.25, "exact"), (0.25, "index")])
def test_cached_generation_equals_uncached(family, keep, readout):
    model, inputs = get_model(family), make_inputs(family)
    with apply_aperture(model, keep, readout=readout):
        cached = model.generate(**inputs, **GREEDY, use_cache=True)
        assert torch.equal(model.generate(**inputs, **GREEDY, use_cache=False).sequences, cached.sequences)
        tokens = cached.sequences[:, -4:-1]
        expected = model(**extend(inputs, tokens), use_cache=False).logits[0, -4:]
        torch.testing.assert_close(torch.cat(cached.logits), expected, atol=1e-4, rtol=0)

        # By hand, from a copy of the cache, after another prompt has changed Qwen's `rope_deltas`.
        cache = model(**inputs, use_cache=True).cache
        model(**make_inputs(family, steps=2))
        found = model(input_ids=tokens, cache=copy.deepcopy(cache)).logits[0]
        torch.testing.assert_close(found, expected[1:], atol=1e-4, rtol=0)
    assert cache.get_seq_length() == inputs["input_ids"].shape[1] - (1 - keep) * 64


@each_family
@pytest.mark.parametrize("readout", ["exact", "index"])
def test_a_padded_batch_gives_what_its_rows_give_alone(family, readout):
    model, rows = get_model(family), [make_inputs(family, 2, seed=1), make_inputs(family, 4)]
    batch = {}
    for name, longer in rows[1].items():
        shorter = rows[0][name]
        if name in ("input_ids", "attention_mask", "mm_token_type_ids"):
            gap = longer.shape[1] - shorter.shape[1]
            shorter = torch.nn.functional.pad(shorter, (gap, 0), value=END * (name == "input_ids"))
        elif name == "pixel_values":
            shorter = torch.cat([shorter, 0 * shorter], 1)
        batch[name] = torch.cat([shorter, longer])
    with apply_aperture(model, 0.25, readout=readout) as aperture:
        together = torch.stack(model.generate(**batch, **GREEDY).logits, 1)
        assert aperture.kept_tokens == [8, 16]
        for found, row in zip(together, rows, strict=True):
            expected = torch.cat(model.generate(**row, **GREEDY).logits)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        beams = [model.generate(**batch, **GREEDY, num_beams=2, use_cache=use) for use in (True, False)]
    assert torch.equal(beams[0].sequences, beams[1].sequences)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_row_of_text_may_share_a_batch_with_a_clip(family):
    model, inputs = get_model(family), make_inputs(family)
    text = torch.arange(inputs["input_ids"].shape[1])[None] + 20
    rows = {"input_ids": text, "attention_mask": text * 0 + 1, "mm_token_type_ids": text * 0}
    batch = {name: torch.cat([old, rows[name]]) if name in rows else old for name, old in inputs.items()}
    with apply_aperture(model, 0.25, readout="index"):
        found, alone = model(**batch).logits, model(**inputs).logits
    torch.testing.assert_close(found, torch.cat([alone, model(input_ids=text).logits]), atol=1e-4, rtol=0)


def test_separate_images_are_not_merged_with_each_other():
    """At least one token is left of each tile or Qwen image, and of a video as a whole."""
    tiles = make_inputs("idefics3", 2)
    tiles["input_ids"][0, 4] = 50  # The first tile has a marker of its own.
    ids = torch.tensor([[20, *[VISION_START, *[IMAGE] * 16, VISION_END] * 2, 30]])
    images = {
        "input_ids": ids,
        "mm_token_type_ids": 1 * (ids == IMAGE),
        "pixel_values": torch.ones(128, 1176),
    }
    images["image_grid_thw"] = torch.tensor([[1, 8, 8]] * 2)
    for family, inputs, kept in ("idefics3", tiles, 2), ("qwen2_5_vl", images, 2), ("smolvlm", None, 1):
        with apply_aperture(get_model(family), 0.001) as aperture:
            get_model(family)(**(inputs or make_inputs(family, 2)))
        assert aperture.kept_tokens == [kept]


@pytest.mark.parametrize("readout", VIDEO_READOUTS)
def test_bf16_stays_near_fp32(readout):
    model, inputs = get_model("qwen2_5_vl"), make_inputs("qwen2_5_vl")
    narrow, found = copy.deepcopy(model), []
    for parameter in narrow.parameters():  # as `from_pretrained` does, which leaves the frequencies in fp32
        parameter.data = parameter.data.bfloat16()
    for each in model, narrow:
        with apply_aperture(each, 1 / 8, policy="grid", readout=readout):
            found.append(each(**inputs).logits[0, -1])
    assert found[1].dtype == torch.bfloat16
    assert (found[0] - found[1]).abs().max() < 0.05 * found[0].abs().max()


@each_family
def test_text_is_untouched_and_so_is_the_model_afterwards(family):
    model, inputs, text = get_model(family), make_inputs(family), torch.tensor([[20, 21, 22]])
    before, plain = model(**inputs).logits, model(input_ids=text).logits
    with pytest.raises(UserError, match="already applied"), apply_aperture(model, 0.25):
        assert not torch.allclose(model(**inputs).logits[0, -1], before[0, -1], atol=1e-2)
        assert torch.equal(model(input_ids=text).logits, plain)
        with apply_aperture(model, 0.5):
            pass
    assert torch.equal(model(**inputs).logits, before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": 0}, "above 0 and at most 1"),
        ({"keep": 25}, "above 0 and at most 1"),
        ({"keep": 1, "readout": "width_feature"}, "width_feature needs trained weights"),
        ({"keep": 1, "readout": "center"}, "not a readout"),
        ({"keep": 1, "policy": "random"}, "not a policy"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message), apply_aperture(get_model("smolvlm"), **settings):
        pass


def test_another_family_is_refused_by_name():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=0, n_embd=4, n_head=1, vocab_size=4))
    with pytest.raises(UserError, match=r"GPT2Model is a gpt2 model.*smolvlm"), apply_aperture(model, 0.5):
        pass


def test_calls_that_would_go_wrong_in_silence_are_refused():
    model, inputs = get_model("smolvlm"), make_inputs("smolvlm")
    ids, qwen = inputs["input_ids"], get_model("qwen2_5_vl")
    with apply_aperture(model, 0.25), apply_aperture(qwen, 0.25):
        cache = model(**inputs, use_cache=True).cache
        whole = extend(inputs, ids[:, :1])["input_ids"]
        calls = {
            "Give only the new tokens": lambda: model.generate(whole, cache=cache, **GREEDY),
            "this cache is not empty": lambda: model(**inputs, cache=cache),
            "static cache": lambda: model.generate(**inputs, **GREEDY, cache_implementation="static"),
            "not inputs_embeds": lambda: model(inputs_embeds=model.get_input_embeddings()(ids)),
            "packed": lambda: model(**inputs, position_ids=torch.arange(ids.shape[1])[None] % 50),
            "do not form a grid": lambda: qwen(**make_inputs("qwen2_5_vl") | {"mm_token_type_ids": None}),
        }
        for message, call in calls.items():
            with pytest.raises(UserError, match=message):
                call()


def test_the_nyquist_count_is_the_papers(cli, tmp_path):
    config = transformers.Qwen2_5OmniThinkerConfig()  # 64 pairs at base 1e6, and 25 ids a second
    config.save_pretrained(tmp_path)
    assert cli("aperture", "nyquist", tmp_path, "--json").json["rates"] == [
        {"fps": 2, "ids_per_step": 25, "aliased": 10, "pairs": 16},
        {"fps": 1, "ids_per_step": 50, "aliased": 13, "pairs": 16},
    ]
    assert "must be above 0" in cli("aperture", "nyquist", tmp_path / "config.json", "--fps", 0).error
    with pytest.raises(UserError, match="count tokens and not seconds"):
        count_aliased_pairs(get_model("smolvlm").config, 2)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_5_omni"])
def test_the_nyquist_clock_is_the_models_own(family):
    model = get_model(family)
    _, members = pool_by_hand(model, make_inputs(family))  # a second for each pair of frames
    times = members[3][0].unique()
    assert count_aliased_pairs(model.config, fps=2).ids_per_step == times[1] - times[0]
