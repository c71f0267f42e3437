import sys
from pathlib import Path

import pytest
import torch

import trapezia
from support.own_mixers import forget_mixers, working_among_mixers
from support.tiny_models import random_tokens, tiny_config, tiny_model
from trapezia.errors import UserError
from trapezia.kernels.conformance import relative_error
from trapezia.models.checkpoint import save_model
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.models.generation import generate
from trapezia.models.initialise import build_model, list_decayed_weights
from trapezia.models.state import select_rows, stack_states

GATED = {"mixer": "my_mixers:Gated", "mixer_options": {"expand": 3}}
SUMMING = {"mixer": "lab.awkward:Summing"}
both = pytest.mark.parametrize(
    "settings", [GATED, {**SUMMING, "attention_every": 2}], ids=["gated", "summing"]
)


@pytest.fixture(autouse=True)
def among_mixers(tmp_path):
    with working_among_mixers(tmp_path):
        yield


@both
@torch.no_grad()
def test_its_state_is_joined_regrouped_and_continued(settings):
    model, texts = tiny_model(**settings), [random_tokens(1, length, seed=length) for length in (5, 12)]
    state = select_rows(stack_states([model(text[:, :-2]).state for text in texts]), [1, 0, 1])
    found = model(torch.cat([texts[row][:, -2:] for row in (1, 0, 1)]), state).logits
    assert relative_error(found, torch.cat([model(texts[row]).logits[:, -2:] for row in (1, 0, 1)])) < 1e-4


def test_the_example_forgets_at_a_reset():
    model, tokens = tiny_model(**GATED), random_tokens(1, 9)
    after_reset = model(tokens, resets=torch.arange(9)[None] == 4).logits[:, 4:]
    assert relative_error(after_reset, model(tokens[:, 4:]).logits) < 1e-5


@both
def test_it_is_imported_from_a_checkpoint_only_on_request(settings, tmp_path):
    model, tokens, module = tiny_model(**settings), random_tokens(1, 9), settings["mixer"].split(":")[0]
    save_model(tmp_path / "saved", model.config, model.state_dict())
    forget_mixers()
    with pytest.raises(UserError, match=f"runs the Python module {module}.*--trust_code.*trust_code=True"):
        trapezia.load(tmp_path / "saved")
    assert module.split(".")[0] not in sys.modules

    loaded = trapezia.load(tmp_path / "saved", "chunked", "cpu", trust_code=True)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert parameter_count(loaded.config) == sum(weight.numel() for weight in loaded.parameters())


def test_its_constructor_sets_its_weights_from_the_seed_and_the_layer():
    before = torch.get_rng_state()
    one, same, other = (build_model(tiny_config(**SUMMING), seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    torch.testing.assert_close(one.state_dict(), same.state_dict(), rtol=0, atol=0)
    mixers = [block.mixer for model in (one, other) for block in model.backbone.layers]
    assert len({mixer.gain.sum().item() for mixer in mixers}) == 4
    assert all(torch.equal(mixer.last.weight, torch.eye(32)) for mixer in mixers)
    for name, weight in build_model(tiny_config(), 1).state_dict().items():
        assert ".mixer." in name or torch.equal(one.state_dict()[name], weight), name


@pytest.mark.parametrize(("name", "parent"), [("Skipless", "mamba3"), ("Second", "mamba2")])
def test_a_subclass_is_paired_with_its_parent_in_what_it_leaves_alone(name, parent):
    own, ours = (build_model(tiny_config(mixer=mixer), 1) for mixer in (f"lab.awkward:{name}", parent))
    for key, weight in ours.state_dict().items():
        zeroed = name == "Skipless" and key.endswith(".D")
        assert torch.equal(own.state_dict()[key], 0 * weight if zeroed else weight), key
    assert training_flops_per_token(own.config) == training_flops_per_token(ours.config)


def test_weight_decay_acts_on_its_linear_layers():
    names = {
        name.partition(".mixer.")[2]
        for name in list_decayed_weights(tiny_model(**SUMMING))
        if ".mixer." in name
    }
    assert names == {"first.weight", "last.weight"}


def test_recomputation_repeats_its_dropout():
    model, tokens = tiny_model(**SUMMING, mixer_options={"dropout": 0.5}).train(), random_tokens(2, 9)
    found = []
    for model.activation_checkpointing in (False, True):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(model(tokens, targets=tokens).loss, [*model.parameters()]))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_an_intervention_that_would_do_nothing_is_refused():
    def forget(scan, inputs, state, _site):
        return scan(inputs._replace(log_decay=9 * inputs.log_decay), state)

    scanning, tokens = tiny_model(mixer="lab.awkward:Skipless"), random_tokens(1, 9)
    assert relative_error(scanning(tokens, intervention=forget).logits, scanning(tokens).logits) > 1e-2
    for settings in (GATED, {"mixer": "attention"}):
        with pytest.raises(UserError, match="runs no scan"):
            tiny_model(**settings)(tokens, intervention=forget)


def test_a_growing_state_must_say_how_it_is_joined():
    with pytest.raises(UserError, match=r"static method stack\(states\)"):
        generate(tiny_model(mixer="lab.awkward:Growing"), [[1], [2, 3]], max_new_tokens=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixer": "absent.mixers:Gated"}, "there is no module absent.mixers in"),
        ({"mixer": "faulty:Gated"}, "importing faulty raises ModuleNotFoundError: No module named 'absent'"),
        ({"mixer": "my_mixers:Gate"}, "has no torch.nn.Module called Gate"),
        ({"mixer": "pathlib:Path"}, "has no torch.nn.Module called Path"),
        ({"mixer": "my_mixers.py:Gated"}, "my_mixers:Gated for my_mixers.py"),
        ({**GATED, "mixer_options": {"expnd": 3}}, "unexpected keyword argument 'expnd'"),
        ({**GATED, "mixer_options": {"expand": {3}}}, "only what JSON can"),
        ({**GATED, "picture_features": 4}, "a fifth argument"),
        ({"mixer_options": {"expand": 3}}, "only a mixer of your own"),
    ],
)
def test_mistakes_are_named(settings, message):
    Path("faulty.py").write_text("import absent")
    with pytest.raises(UserError, match=message):
        tiny_model(**settings)
