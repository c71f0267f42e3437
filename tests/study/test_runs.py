"""An axis, an arm or a `--set` that would change nothing is refused, with what overrides or ignores it."""

import shlex
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch

from trapezia.errors import UserError
from trapezia.models.config import ModelConfig
from trapezia.models.initialise import build_model
from trapezia.study.config import load_study, parse_assignments
from trapezia.study.folder import DESCRIPTION, StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.steps import describe_steps

MAMBA2 = "train.model.mixer=mamba2"
ONE_ARM = "arms={a:}"


def planned(words, source="tiny", out="/out"):
    """`words` are those of --set. YAML needs a space after each colon, which is put in here."""
    assignments = [word.replace(":", ": ") for word in shlex.split(words)]
    return plan_steps(load_study(source, parse_assignments(assignments)), StudyFolder(Path(out)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("grid.model.rope_fraction=[0.25,1.0]", "overridden by arms.non-rotary or arms.rotary"),
        ("grid.model.rope_fraction=[0.25]", "model.rope_fraction in grid.model.rope_fraction has no effect"),
        ("train.model.rope_fraction=1", "train.model.rope_fraction has no effect.*arms.non-rotary"),
        ("grid={steps:[2,3],length:{long:{steps:9}}}", "steps in grid.steps .* overridden by grid.length"),
        (MAMBA2, "model.rope_fraction in arms.rotary has no effect, because the mamba2 mixer ignores it"),
        (f"{MAMBA2} arms={{a:{{model.mimo_rank:1}},b:}}", "differ in model.mimo_rank, but the mamba2 mixer"),
        ("grid.model.mixer=[mamba3,mamba2]", "non-rotary and rotary of mixer=mamba2 would be the same run"),
        ("arms.copy={}", "rotary and copy would be the same run: no setting differs"),
        ("arms={a:,b:{model.d_mlp:100}}", "differ in model.d_mlp, but 128 and 100 come to the same"),
        ("arms.near={model.rope_fraction:0.51}", "0.5 and 0.51 come to the same"),
        ("grid.model.overdamping=[0.5,1]", "only overdamped dynamics read it"),
        ("grid.model.readout=[exact,rms]", "the data holds no media"),
        ("grid.batch.micro=[4,8]", "cells micro=4 and micro=8 would hold the same runs"),
        ("train.model.kv_heads=1", "the model has no attention"),
        ("train.task.last_length=9", "task.name is not set"),
        ("train.optimizer.cooldown_holds=true", "not a cosine with a cool-down"),
        ("train.probe.books=2", "probe.data is not set"),
        (f"{ONE_ARM} train.extends=mod3 train.data.context=9", "a task makes its own samples"),
        ("train.init_from=/run arms={a:{extends:187m},b:{extends:187m-siso}}", "init_from brings the model"),
        ("data.tokenizer=mine.model data.vocab_size=99", "data.vocab_size .* data.tokenizer is set"),
        ("train.data.path=/set data.max_tokens=99", "data.max_tokens has no effect"),
        ("evaluations.pg19=null data.books=mine", "data.books has no effect"),
    ],
)
def test_what_has_no_effect_is_refused_with_the_cause(words, message):
    with pytest.raises(UserError, match=message):
        planned(words)


@pytest.mark.parametrize("words", ["train.extends=187m-siso", "train.ranks=8"])
def test_the_papers_sizes_do_not_silently_override_the_command_line(words):
    with pytest.raises(UserError, match=r"overridden by grid\.size.*--set grid\.size=null"):
        planned(words, "paper")


def test_a_file_may_replace_its_own_default_and_may_not_lose_to_the_file_that_it_extends(tmp_path):
    file = tmp_path / "study.yaml"
    file.write_text("extends: tiny\ntrain.steps: 9\narms: {a: {steps: 2}, b: {steps: 3}}\n")
    assert [step.steps for step in planned("", file) if step.trains] == [2, 3]
    file.write_text("extends: paper\ntrain.ranks: 8\n")
    with pytest.raises(UserError, match=r"train\.ranks has no effect"):
        planned("", file)


@pytest.mark.parametrize(
    ("words", "runs"),
    [
        ("arms.rotary={} grid.model.rope_fraction=[0.25,1.0]", 4),  # one baseline for both
        ("arms={a:{model.mixer:mamba2},b:} grid.model.mimo_rank=[2,4]", 4),
        ("arms.old={model.mixer:mamba2,model.rope_fraction:0}", 3),
        (f"{MAMBA2} train.model.attention_every=2", 2),  # the attention rotates
        ("arms={a:,b:{backend:chunked},c:{ranks:1}}", 3),
        ("train.steps=40 train.data.path=/set", 2),
    ],
)
def test_what_has_some_effect_is_planned(words, runs):
    assert sum(step.trains for step in planned(words)) == runs


def test_a_folder_that_began_with_such_runs_may_finish_them(tmp_path):
    begun = {"folder": str(tmp_path), "steps": describe_steps(planned("", out=tmp_path))}
    DESCRIPTION.write(StudyFolder(tmp_path).description, begun)
    assert sum(step.trains for step in planned(MAMBA2, out=tmp_path)) == 2
    for words in (f"{MAMBA2} seeds=[42,43]", "train.model.rope_fraction=1"):
        with pytest.raises(UserError, match="has no effect"):
            planned(words, out=tmp_path)


OTHER_VALUES = {
    **{"d_model": 16, "n_layers": 4, "d_mlp": 1, "d_state": 16, "head_dim": 4, "expand": 1, "n_groups": 2},
    **{"mimo_rank": 1, "rope_fraction": 1.0, "overdamping": 0.1, "out_norm": True, "conv_width": 2},
    **{"decay_activation": "softplus", "decay_floor": 5.0, "tie_embeddings": False, "readout": "rms"},
    **{"media_bias": False, "mass_scales_step": True, "kv_heads": 1, "attention_rope_fraction": 0.0},
    **{"rope_base": 2.0, "attention_every": 3, "window": 2},
}


@pytest.mark.parametrize(
    "kind",
    [
        *({"mixer": mixer} for mixer in ("mamba3", "mamba2", "attention", "gated_deltanet")),
        {"mixer": "sliding_attention", "window": 3},
        {"dynamics": "overdamped"},
        {"mixer": "mamba2", "attention_every": 2},
        {"mixer": "attention", "attention_rope_fraction": 1.0},
    ],
    ids=str,
)
def test_a_model_ignores_exactly_the_settings_that_leave_its_logits_alone(kind):
    shape = {"vocab_size": 16, "d_model": 32, "n_layers": 3, "d_mlp": 0, "d_state": 8, "head_dim": 8}
    config = ModelConfig(**shape, mimo_rank=2, **kind)

    @torch.no_grad()
    def logits(config):
        model = build_model(config, 0)
        model.backend = "reference"
        return model(torch.arange(6)[None])[0]

    changes = OTHER_VALUES.copy()
    if not config.mixer_spec.scans:
        del changes["mass_scales_step"]  # which it refuses
    plain = logits(config)
    idle = {
        name
        for name, value in changes.items()
        if torch.equal(logits(replace(config, **{name: value})), plain)
    }
    assert idle == config.ignored(media=False).keys() & changes.keys()
    untried = {each.name for each in fields(config)} - OTHER_VALUES.keys()
    assert not untried & config.ignored(media=False).keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("steps=7", r"Did you mean train\.steps\?"),
        ("data.context=7", r"Did you mean train\.data\.context\?"),
        ("max_tokens=7", r"Did you mean data\.max_tokens\?"),
        ("arms.rotery.model.d_state=16", r"would add the arm rotery\. Did you mean rotary\?"),
    ],
)
def test_a_slip_in_an_override_gets_its_likely_meaning(words, message):
    with pytest.raises(UserError, match=message):
        planned(words)


def test_an_override_that_adds_an_arm_says_so(capfd):
    planned("arms.full.model.rope_fraction=1")
    assert "Adding the arm full to non-rotary, rotary." in capfd.readouterr().err
