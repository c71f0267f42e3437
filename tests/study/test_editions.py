import pytest

from trapezia.study.commands import steps_of
from trapezia.study.config import load_study
from trapezia.study.editions import study_as_begun
from trapezia.study.folder import StudyFolder
from trapezia.study.opening import open_study
from trapezia.study.runs import runs_of

ONE_ARM = {"arms": {"rotary": {}}}
FIRST_RECIPE = {
    "train.optimizer.lr": 2e-3,
    "train.optimizer.betas": [0.9, 0.99],
    "train.task.initial_decay": 0.01,
}


def begin(folder, overrides):
    study = load_study("tracking-quick", ONE_ARM | overrides)
    open_study(study, steps_of(study, folder), folder)


def rates(folder, overrides, source="tracking-quick"):
    study = study_as_begun(source, ONE_ARM | overrides, folder)
    return {run.config().optimizer.lr for run in runs_of(study)}


@pytest.mark.parametrize(("begun_with", "rate"), [(None, 7e-4), ({}, 7e-4), (FIRST_RECIPE, 2e-3)])
@pytest.mark.parametrize("change", [{"seeds": [42, 43]}, {"seeds": [43]}, {"train.batch.micro": 4}], ids=str)
def test_a_folder_keeps_the_recipe_that_it_was_begun_with(tmp_path, begun_with, rate, change):
    folder = StudyFolder(tmp_path)
    if begun_with is not None:
        begin(folder, begun_with)
    assert rates(folder, change) == {rate}


def test_one_setting_in_common_with_an_earlier_recipe_does_not_bring_it_back(tmp_path):
    begin(StudyFolder(tmp_path), {"train.optimizer.lr": 2e-3})
    assert rates(StudyFolder(tmp_path), {}) == {7e-4}


def test_a_file_that_extends_the_preset_keeps_the_recipe_under_its_own_settings(tmp_path):
    folder, file = StudyFolder(tmp_path / "out"), tmp_path / "mine.yaml"
    file.write_text("extends: tracking-quick\ntrain.optimizer.lr: 0.001\n")
    begin(folder, FIRST_RECIPE | {"train.optimizer.lr": 1e-3})
    config = runs_of(study_as_begun(str(file), ONE_ARM, folder))[0].config()
    assert (config.optimizer.lr, config.task.initial_decay) == (1e-3, 0.01)
