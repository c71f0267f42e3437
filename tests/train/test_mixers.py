"""Attention, hybrids and users' own mixers, from the command line."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import trapezia
from support.manual import example
from support.own_mixers import forget_mixers, working_among_mixers
from support.training import column, final_weights, train_words
from trapezia.cli.main import COMMANDS, main, parse
from trapezia.models.costs import parameter_count
from trapezia.models.initialise import build_model
from trapezia.train.config import load_config, to_yaml
from trapezia.train.feed import open_sampler

# A user's mixer in one layer, and attention in the other.
HYBRID = {
    "model.mixer": "lab.awkward:Summing",
    "model.mixer_options": "{dropout: 0.2}",
    "model.attention_every": 2,
    "model.kv_heads": 1,
    "data.reset_documents": True,
    "steps": 4,
    "checkpoint.every": 2,
}


@pytest.fixture(autouse=True)
def among_mixers(tmp_path):
    with working_among_mixers(tmp_path):
        yield


@pytest.fixture(scope="module")
def trained(data, books, tmp_path_factory):
    with working_among_mixers(tmp_path_factory.mktemp("own")) as folder:
        probe = {"probe.data": books, "probe.lengths": 128, "probe.books": 1}
        assert main(train_words(data, folder / "run", HYBRID | probe)) == 0
    return folder / "run"


def test_it_trains_is_probed_and_reloads_whole(trained):
    assert column(trained, "loss")[-1] < column(trained, "loss")[0]
    assert list(trained.glob("eval/step-*/*/result.json"))
    model = trapezia.load(trained, device="cpu", trust_code=True)
    mixer, initial = (each.backbone.layers[0].mixer for each in (model, build_model(model.config, 42)))
    assert mixer.again.weight is mixer.first.weight
    assert torch.equal(mixer.shift, initial.shift)
    assert not torch.equal(mixer.gain, initial.gain)


@pytest.mark.parametrize("stage", [0, 1, pytest.param(3, marks=pytest.mark.slow)])
def test_it_resumes(cli, data, trained, stage):
    assert cli(*train_words(data, "run", HYBRID | {"stop_at": 2, "deepspeed.zero_stage": stage})).status == 75
    assert cli("train", "--run_dir", "run", "--trust_code").status == 0
    assert column(Path("run"), "loss") == pytest.approx(column(trained, "loss"), abs=1e-5)
    if stage < 3:  # Stages differ in their rounding, so each is held to a whole run of its own.
        assert cli(*train_words(data, "whole", HYBRID | {"deepspeed.zero_stage": stage})).status == 0
        assert final_weights(Path("run")) == final_weights(Path("whole"))
    trapezia.load("run", device="cpu", trust_code=True)


def test_it_is_validated_without_its_dropout(data, trained):
    sampler = open_sampler(load_config(trained / "config.yaml"))
    batch = sampler.validation_batch(range(sampler.validation_samples(300)), 300)
    inputs, resets, targets = map(torch.from_numpy, (batch.inputs, batch.resets, batch.targets))
    loss = trapezia.load(trained, device="cpu", trust_code=True)(inputs, resets=resets, targets=targets).loss
    assert column(trained, "validation_loss")[-1] == pytest.approx(
        loss.item() / (targets >= 0).sum().item(), 1e-5
    )


def test_no_command_imports_it_unasked(cli, data, trained, books):
    commands = [
        ["generate", trained, "--max_new_tokens=2"],
        ["eval", "pg19", trained, "--data", books, "--lengths=128", "--limit=1", "--out=result"],
        ["plan", "--config=tiny", "--init_from", trained],
        train_words(data, "run", {"init_from": trained, "steps": 1}),
        # The folder's own config.yaml now names the mixer, and says that it is trusted.
        train_words(data, "run", {"init_from": trained, "steps": 1}),
        ["plan", "--run_dir=run"],
        ["train", "--run_dir=run"],
    ]
    for words in commands:
        forget_mixers()
        assert "lab.awkward. If you trust that code, pass --trust_code" in cli(*words).error
        assert "lab" not in sys.modules
        assert cli(*words, "--trust_code").status == 0
    assert cli(*commands[2], "--model.mixer=lab.awkward:Summing").status == 0
    assert "no form but its checkpoint" in cli("export", trained, "--out=out", "--trust_code").error


def test_every_evaluator_and_probe_takes_the_flag():
    for command in (name.split() for name in COMMANDS if name.startswith(("eval ", "probe "))):
        required = ["--data=x"] if command[1] in ("choice", "aperture", "fidelity") else []
        assert parse([*command, "run", *required, "--trust_code"])[1].trust_code is True
    assert parse(["tracking", "run", "--trust_code"])[1].trust_code is True


def test_an_edit_to_it_is_evaluated_anew(cli, trained, books):
    def fingerprint():
        words = "eval", "pg19", trained, "--data", books, "--lengths=128", "--limit=1", "--out=result"
        assert cli(*words, "--trust_code", "--allow_edited_mixer").status == 0
        return json.loads(Path("result/result.json").read_text())["model"]["fingerprint"]

    before, file = fingerprint(), Path("lab/awkward.py")
    assert fingerprint() == before
    file.write_text(file.read_text().replace("tanh", "sin"))
    forget_mixers()
    assert fingerprint() != before


def test_options_keep_their_types_through_a_stored_config():
    options = "{scale: 1.0, taps: [2, 1e-3], gate: true, kind: silu}"
    config = load_config("tiny", {"model.mixer": "my_mixers:Gated", "model.mixer_options": options})
    Path("stored.yaml").write_text(to_yaml(config))
    expected = {"scale": 1.0, "taps": [2, 0.001], "gate": True, "kind": "silu"}
    assert repr(load_config("stored.yaml").model.mixer_options) == repr(expected)


def test_the_transformer_preset_has_the_size_of_the_187m_model(cli):
    plan = cli("plan", "--config=187m-attention", "--json").json
    assert plan["parameters"] == 186_993_408
    assert plan["parameters"] == pytest.approx(parameter_count(load_config("187m").model), rel=0.002)
    longer = cli("plan", "--config=187m-attention", "--data.context=4096", "--json").json
    assert longer["flops"] / longer["tokens"] - plan["flops"] / plan["tokens"] == pytest.approx(
        12 * 6 * 2048 * 768
    )


def test_a_study_trusts_the_mixer_that_it_names_and_leaves_out_probes_that_would_refuse(cli):
    Path("gated.yaml").write_text(example("gated.yaml"))
    more = (
        "arms.attention={model.mixer: attention}",
        "arms.hybrid={model.attention_every: 2}",
        *(f"evaluations.{name}={{command: probe {name}}}" for name in ("perplexity", "state")),
    )
    steps = cli("study", "--config=gated.yaml", "--dry_run", "--json", "--set", *more).json["steps"]
    measured = {step["name"].removesuffix("-seed-42"): step["command"] for step in steps[4:-1]}
    assert [name for name, command in measured.items() if "--trust_code" in command] == ["pg19-gated"]
    probes = {name for name, command in measured.items() if " probe " in command}
    assert probes == {"perplexity-mamba3", "state-mamba3", "perplexity-hybrid"}


@pytest.mark.parametrize(
    ("change", "message"),
    [("model.mixer=elsewhere:Gated", "no module elsewhere"), ("model.mixer_options={expnd: 3}", "'expnd'")],
)
def test_a_study_refuses_a_mixer_that_cannot_be_built_before_it_starts(cli, change, message):
    Path("gated.yaml").write_text(example("gated.yaml"))
    assert message in cli("study", "--config=gated.yaml", "--out=out", "--set", f"arms.gated.{change}").error
    assert not Path("out").exists()


def test_a_study_refuses_to_start_from_a_mixer_that_it_does_not_trust(cli, trained):
    forget_mixers()
    error = cli(
        "study", "--config=tiny", "--out=out", "--set", "arms={tuned: {}}", f"train.init_from={trained}"
    ).error
    assert "trust_code" in error and "lab" not in sys.modules and not Path("out").exists()


@pytest.mark.slow
def test_the_example_is_an_arm_of_a_study_under_the_launcher(cli, data, books):
    Path("gated.yaml").write_text(example("gated.yaml"))
    settings = "arms.mamba3=null", "train.steps=3", f"train.data.path={data}", f"data.books={books}"
    shorter = "evaluations.pg19.lengths=[128]", "evaluations.pg19.limit=1"
    done = cli("study", "--config=gated.yaml", "--out=out", "--json", "--set", *settings, *shorter).json
    assert done["ran"] == ["train-gated-seed-42", "pg19-gated-seed-42", "report"]
    run = shutil.move("out/runs/gated/seed-42", "moved")
    assert json.loads(Path(run, "run.json").read_text())["attempts"][0]["ranks"] == 2
    model = trapezia.load(run, device="cpu", trust_code=True)
    assert model.backbone.layers[0].mixer.down.in_features == 3 * 64
