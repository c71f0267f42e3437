"""Training on media sets and on mixes, on one rank."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

from support.tiny_media import PICTURE_FEATURES, RECIPE, SOUND_FEATURES, tiny_media_dataset
from support.training import column, final_weights, media_words, train_words
from trapezia import load as load_model
from trapezia.cli.main import main
from trapezia.data.batch import NO_LOSS
from trapezia.data.media.clips import lay_out
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.media.recipe import read_recipe
from trapezia.models.loading import locate
from trapezia.models.media import Media
from trapezia.runs import RunFolder
from trapezia.train import backend

FROZEN = {"steps": 1, "optimizer.lr": 1e-30, "optimizer.min_lr": 0}


@pytest.fixture(scope="module")
def mixed(data, media, tmp_path_factory):
    run = tmp_path_factory.mktemp("mixed") / "run"
    assert main(media_words({data: 1, media: 1}, run, {"model.readout": "rms"})) == 0
    return run


@torch.no_grad()
def plain_validation_loss(run, media):
    """Each document alone, from a zero state."""
    model, dataset, losses = load_model(run), open_media_dataset(media), []
    for index in range(dataset.documents("validation")):
        row = lay_out(dataset.read("validation", index), model.config.readout)
        logits = model(torch.from_numpy(row.inputs), media=Media.from_rows(row.media)).logits[0]
        targets = torch.from_numpy(row.targets[0])
        losses.append(
            torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != NO_LOSS]
        )
    return torch.cat(losses).mean().item()


def test_the_model_takes_its_sizes_and_its_recipe_from_the_data(mixed):
    config = load_model(mixed).config
    assert (config.media_pairs, config.picture_features, config.sound_features) == (
        RECIPE.pairs,
        PICTURE_FEATURES,
        SOUND_FEATURES,
    )
    run = RunFolder(mixed)
    assert [read_recipe(run.checkpoint(step)) for step in (4, 8)] == [RECIPE, RECIPE]
    assert "media.json" in json.loads((run.checkpoint(8) / "checkpoint.json").read_text())["files"]


def test_a_mix_is_validated_on_its_media_as_well(mixed, media):
    assert column(mixed, "validation_media_loss")[-1] == pytest.approx(
        plain_validation_loss(mixed, media), 1e-5
    )
    assert column(mixed, "validation_loss")[-1] != column(mixed, "validation_media_loss")[-1]


def test_a_stopped_run_resumes_bit_for_bit(cli, data, media, mixed, tmp_path):
    assert (
        cli(*media_words({data: 1, media: 1}, tmp_path, {"model.readout": "rms", "stop_at": 3})).status == 75
    )
    assert "Resuming from step 3" in cli("train", "--run_dir", tmp_path).err
    assert column(tmp_path, "loss") == column(mixed, "loss")
    assert final_weights(tmp_path) == final_weights(mixed)
    changed = cli(*media_words({data: 1, media: 1}, tmp_path))
    assert "model.readout is rms there and exact here" in changed.error


def test_on_text_the_media_settings_change_no_bit(cli, data, finished, tmp_path):
    settings = {"model.media_pairs": 8, "model.readout": "width_feature", "model.mass_scales_step": True}
    assert cli(*train_words(data, tmp_path, settings)).status == 0
    assert final_weights(tmp_path) == final_weights(finished)
    assert not [name for name in load(final_weights(finished)) if "media" in name]
    assert read_recipe(locate(finished)) is None


def test_a_text_checkpoint_gains_only_the_new_weights(cli, finished, media, tmp_path):
    words = media_words(
        {media: 1}, tmp_path, {"init_from": finished, "model.readout": "width_feature", **FROZEN}
    )
    assert cli(*words).status == 0
    before, after = load(final_weights(finished)), load(final_weights(tmp_path))
    assert all(torch.equal(after[name], weight) for name, weight in before.items())
    assert {name.split(".")[2] for name in after.keys() - before.keys()} == {
        *("picture_proj", "sound_proj", "width_proj")
    }
    assert "already finished" in cli(*words).err


def test_init_from_brings_the_readout_to_the_batches(cli, mixed, media, tmp_path):
    assert cli(*media_words({media: 1}, tmp_path, {"init_from": mixed, **FROZEN})).status == 0
    assert column(tmp_path, "validation_loss") == pytest.approx([plain_validation_loss(mixed, media)], 1e-6)


def test_a_media_checkpoint_goes_on_with_text_alone(cli, data, mixed, tmp_path):
    source, run = shutil.copytree(locate(mixed), tmp_path / "source"), tmp_path / "run"
    assert cli(*train_words(data, run, {"init_from": source, "steps": 2, "stop_at": 1})).status == 75
    shutil.rmtree(source)
    assert cli("train", "--run_dir", run).status == 0
    assert read_recipe(locate(run)) == RECIPE
    assert load_model(run).config == load_model(mixed).config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time_periods": (2.0, 32.0)}, "time_periods is (2.0, 16.0) in one and (2.0, 32.0) in the other"),
        ({"time_pairs": 3}, "model.media_pairs is 4, and the data has 5"),
        ({"mels": 40}, "mels is 80 in one and 40 in the other"),
    ],
)
def test_another_bank_or_other_features_are_refused(cli, data, mixed, tmp_path, change, message):
    other = tiny_media_dataset(tmp_path, documents=10, recipe=replace(RECIPE, **change))
    assert message in cli(*media_words({other: 1}, tmp_path / "run", {"init_from": mixed})).error
    resumed = cli(*media_words({data: 1, other: 1}, mixed, {"model.readout": "rms"}))
    assert "was trained on other data" in resumed.error


def test_sizes_that_the_data_cannot_meet_are_refused(cli, data, media, tmp_path):
    assert "holds no media" in cli(*train_words(data, tmp_path, {"model.sound_features": 5})).error
    assert "Set it to 0" in cli(*media_words({media: 1}, tmp_path, {"model.sound_features": 6})).error
    assert "are non-rotary" in cli(*media_words({media: 1}, tmp_path, {"model.rope_fraction": 1})).error


def test_the_back_end_is_chosen_for_resets(cli, media, tmp_path, monkeypatch):
    asked, choose = [], backend.try_candidates
    monkeypatch.setattr(backend, "try_candidates", lambda work: asked.append(work) or choose(work))
    assert cli(*media_words({media: 1}, tmp_path, {"steps": 1})).status == 0
    assert asked and all(work.resets for work in asked)


def test_tiny_grows_to_hold_any_media_set_and_plan_agrees(cli, tmp_path):
    wide = tiny_media_dataset(tmp_path, documents=10, recipe=replace(RECIPE, time_pairs=14))
    words = media_words({wide: 1}, tmp_path / "run", {"steps": 1, "data.context": None})
    assert cli(*words).status == 0
    model = load_model(tmp_path / "run")
    assert (model.config.d_state, model.config.media_pairs) == (64, 16)
    assert cli("plan", *words[1:], "--json").json["parameters"] == sum(map(torch.numel, model.parameters()))
    assert "only 8 pairs are non-rotary" in cli("plan", *words[1:], "--model.d_state=32").error


def test_a_study_refuses_another_bank_before_it_starts(cli, mixed, tmp_path):
    other = tiny_media_dataset(tmp_path, documents=10, recipe=replace(RECIPE, time_periods=(2.0, 32.0)))
    study = {
        "train": {"extends": "tiny", "data.path": str(other), "init_from": str(mixed)},
        "arms": {"a": {}},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    error = cli("study", "--config", tmp_path / "study.yaml", "--out", tmp_path / "out").error
    assert "different frequency banks" in error and not (tmp_path / "out").exists()
