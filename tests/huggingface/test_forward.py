"""An export's `forward` and `generate`, against the checkpoint's own model on each document alone."""

import inspect
from functools import partial

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import DataCollatorWithFlattening, DynamicCache
from transformers.utils import TransformersKwargs

from support.tiny_models import random_tokens
from trapezia.errors import UserError
from trapezia.models.generation import generate

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
IDS = random_tokens(2, 12, 384)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def alone(export, ids):
    return export.checkpoint.model(torch.as_tensor(ids).view(1, -1)).logits[0]


def mean_loss(export, documents):
    losses = torch.cat([export.checkpoint.nll(ids) for ids in documents])
    return losses.mean().float()


@pytest.mark.parametrize("marks", ["position_ids", "seq_idx", "flash_attn_kwargs"])
def test_packed_documents_are_read_as_if_alone(export, marks):
    documents = [ids.tolist() for ids in IDS.flatten().split([9, 1, 14])]
    options = {"return_position_ids": False, f"return_{marks}": True, "position_ids_start": 2}
    output = export.model()(**DataCollatorWithFlattening(**options)([{"input_ids": d} for d in documents]))
    close(output.logits[0], torch.cat([alone(export, ids) for ids in documents]))
    close(output.loss, mean_loss(export, documents[::2]))


def test_padding_anywhere_changes_no_logit_loss_or_state(export, monkeypatch):
    monkeypatch.setattr("trapezia.models.huggingface.PIECE_TOKENS", 5)
    rows = ["000111111111", "111111100000", "110011100011", "000000000110", "111100000000"]
    mask, ids = torch.tensor([list(map(int, row)) for row in rows]), random_tokens(5, 12, 384)
    model, real, cache, pieces = export.model(), mask.bool(), None, []
    whole = model(ids, attention_mask=mask, labels=ids.masked_fill(~real, -100))
    for end in 4, 8, 12:
        output = model(ids[:, end - 4 : end], attention_mask=mask[:, :end], cache=cache)
        cache, pieces = output.cache, [*pieces, output.logits]
    close(whole.loss, mean_loss(export, [row[kept] for row, kept in zip(ids, real, strict=True)]))
    for logits, state in (whole.logits, whole.cache), (torch.cat(pieces, 1), cache):
        following = model(ids[:, :1], cache=state).logits
        for row, kept in enumerate(real):
            expected = alone(export, torch.cat([ids[row, kept], ids[row, :1]]))
            close(torch.cat([logits[row, kept], following[row]]), expected)


@pytest.mark.parametrize("name", ["cache", "past_key_values", "cache_params"])
def test_a_cache_is_used_under_each_name(export, name):
    model, tokenizer = export.model(), export.checkpoint.tokenizer
    cache = model(IDS[:, :8]).cache
    close(model(IDS[:, 8:], **{name: cache}).logits, export.checkpoint.model(IDS).logits[:, 8:])
    # Only the cache knows the start, so a dropped cache gives other tokens.
    hidden = torch.cat([torch.full((2, 8), 5), IDS[:, 8:]], dim=1)
    limits = {"max_new_tokens": 6, "min_new_tokens": 6}
    expected = generate(export.checkpoint.model, IDS.tolist(), stop_tokens=[tokenizer.eos_id], **limits)
    assert model.generate(hidden, **{name: cache}, **limits)[:, 12:].tolist() == expected
    beams = model.generate(hidden, **{name: cache}, num_beams=3, **limits)
    assert torch.equal(beams[:, 12:], model.generate(IDS, num_beams=3, use_cache=False, **limits)[:, 12:])


def test_a_cache_that_the_caller_made_is_filled_in_place(export):
    model = export.model()
    for cache in DynamicCache(), DynamicCache(config=model.config):
        logits = [model(piece, past_key_values=cache).logits for piece in IDS.split(5, dim=1)]
        close(torch.cat(logits, 1), export.checkpoint.model(IDS).logits)
        assert cache.get_seq_length() == 12


def test_every_route_through_generate_gives_the_same_tokens(export):
    model, limits = export.model(), {"max_new_tokens": 5, "min_new_tokens": 5}
    mask = torch.ones_like(IDS)
    mask[0, :5] = 0
    prompts = [IDS[0, 5:].tolist(), IDS[1].tolist()]
    expected = generate(export.checkpoint.model, prompts, stop_tokens=[2], **limits)
    right = {"input_ids": IDS.clone(), "attention_mask": mask.flip(1)}
    right["input_ids"][0] = IDS[0].roll(-5)
    for options in (
        {"input_ids": IDS, "prefill_chunk_size": 4},
        {"inputs_embeds": model.get_input_embeddings()(IDS)},
        {"input_ids": IDS, "cache": DynamicCache()},
        {"input_ids": IDS, "stop_strings": "never", "tokenizer": export.tokenizer()},
        right,
        {**right, "use_cache": False},
    ):
        assert model.generate(**{"attention_mask": mask, **options}, **limits)[:, -5:].tolist() == expected


def test_hidden_states_are_the_embeddings_and_each_blocks(export):
    own, model = export.checkpoint.model, export.model()
    embedded = own.embed(IDS)
    last = own.backbone.norm_f(own.run_layers(embedded, range(2)))
    expected = embedded, own.run_layers(embedded, range(1)), last
    close(model(IDS, output_hidden_states=True).hidden_states, expected)
    close(model.base_model(IDS).last_hidden_state, last)
    options = {"max_new_tokens": 1, "output_hidden_states": True, "return_dict_in_generate": True}
    close(model.generate(IDS, **options).hidden_states[0], expected)


def test_every_argument_of_llama_and_mamba2_is_honoured_or_refused(exports):
    export = exports["hybrid"]
    model, ids = export.model(), IDS[:1]
    whole, packed = alone(export, ids), torch.cat([alone(export, part) for part in ids.split([5, 7], 1)])
    bounds, total = torch.tensor([0, 5, 12]), export.checkpoint.nll(ids[0]).sum().float()

    def logits(**options):
        return model(**{"input_ids": ids, **options}).logits[0]

    def continued(name):
        return logits(input_ids=ids[:, 5:], **{name: model(ids[:, :5]).cache}), whole[5:]

    honoured = {
        "input_ids": (logits(), whole),
        "inputs_embeds": (logits(input_ids=None, inputs_embeds=export.checkpoint.model.embed(ids)), whole),
        "attention_mask": (logits(attention_mask=torch.arange(12)[None] >= 5)[5:], packed[5:]),
        "position_ids": (logits(position_ids=torch.tensor([[*range(5), *range(7)]])), packed),
        "seq_idx": (logits(seq_idx=torch.tensor([[0] * 5 + [1] * 7])), packed),
        "cu_seq_lens_q": (logits(cu_seq_lens_q=bounds), packed),
        "cu_seq_lens_k": (logits(cu_seq_lens_q=bounds, cu_seq_lens_k=bounds), packed),
        "max_length_q": (logits(cu_seq_lens_q=bounds, max_length_q=7), packed),
        "max_length_k": (logits(cu_seq_lens_q=bounds, max_length_k=7), packed),
        **{name: continued(name) for name in ("cache", "past_key_values", "cache_params")},
        "use_cache": (model(ids, use_cache=False).cache, None),
        "logits_to_keep": (
            [logits(logits_to_keep=keep) for keep in (2, bounds[:2])],
            [whole[-2:], whole[[0, 5]]],
        ),
        "labels": (model(ids, labels=ids).loss, total / 11),
        "shift_labels": (model(ids, shift_labels=ids).loss, cross_entropy(whole, ids[0])),
        "num_items_in_batch": (model(ids, labels=ids, num_items_in_batch=50).loss, total / 50),
        "output_hidden_states": (len(model(ids, output_hidden_states=True).hidden_states), 3),
        "return_dict": (model(ids, return_dict=False, use_cache=False), (whole[None],)),
    }
    refused = {"output_attentions": True, "output_router_logits": True, "is_causal": False, "misspelt": 1}
    offered = set(TransformersKwargs.__annotations__)
    for theirs in transformers.LlamaForCausalLM, transformers.Mamba2ForCausalLM:
        offered |= set(inspect.signature(theirs.forward).parameters) - {"self", "kwargs"}
    assert offered <= honoured.keys() | refused.keys()
    for name, (found, expected) in honoured.items():
        close(found, expected, msg=name)
    for name, value in refused.items():
        with pytest.raises(UserError, match=name):
            logits(**{name: value})


def test_what_a_recurrent_model_cannot_do_is_refused_by_name(mamba3):
    model, ids, foreign = mamba3.model(), IDS[:1], DynamicCache()
    cache = model(ids).cache
    foreign.update(torch.ones(1, 1, 3, 4), torch.ones(1, 1, 3, 4), 0)
    forward, more = partial(model, ids), partial(model.generate, ids, max_new_tokens=2)
    for message, call in [
        ("attention_mask", partial(forward, attention_mask=torch.ones(1, 1, 12, 12))),
        ("attention_mask", partial(forward, attention_mask=torch.full((1, 12), 2))),
        ("attention_mask", partial(forward, attention_mask=torch.arange(24)[None] > 2, cache=cache)),
        ("position_ids", partial(forward, position_ids=2 * torch.arange(12)[None])),
        ("cu_seq_lens_k", partial(forward, cu_seq_lens_k=torch.tensor([0, 12]))),
        ("past_key_values", partial(forward, past_key_values=foreign)),
        ("only one of cache", partial(forward, past_key_values=cache, cache=cache)),
        ("crop", partial(cache.crop, -1)),
        ("as many tokens", partial(more, cache=cache)),
        ("use_cache", partial(more, cache=cache, use_cache=False)),
        ("cache_implementation", partial(more, cache_implementation="static")),
        ("paged", partial(model.generate_batch, ids.tolist())),
        ("(?i)assisted", partial(more, prompt_lookup_num_tokens=2)),
        ("output_attentions", partial(more, output_attentions=True)),
        ("misspelt", partial(more, misspelt=1)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_guidance_carries_the_state_of_its_negative_prompt(export):
    model, ids, negative = export.model(), IDS[:1], IDS[1:, :4]
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    output = model.generate(ids, guidance_scale=3.0, negative_prompt_ids=negative, **options)
    new = output.sequences[0, 12:-1]
    wanted, unwanted = (
        alone(export, torch.cat([row[0], new]))[-1].log_softmax(-1) for row in (ids, negative)
    )
    close(output.scores[-1][0, 3:384], (3 * (wanted - unwanted) + unwanted)[3:384])
