import pytest

from trapezia.train.study.commands import steps_of
from trapezia.train.study.config import load_study
from trapezia.train.study.editions import study_as_begun
from trapezia.train.study.folder import StudyFolder
from trapezia.train.study.opening import open_study
from trapezia.train.study.runs import runs_of

FIRST_RECIPE = {
    "train.optimizer.lr": 2e-3,
    "train.optimizer.betas": [0.9, 0.99],
    "train.task.initial_decay": 0.01,
}


@pytest.mark.parametrize(("begun_with", "rate"), [(None, 7e-4), ({}, 7e-4), (FIRST_RECIPE, 2e-3)])
def test_a_folder_keeps_the_recipe_that_it_was_begun_with_also_for_new_seeds(tmp_path, begun_with, rate):
    folder = StudyFolder(tmp_path)
    if begun_with is not None:
        begun = load_study("tracking-quick", begun_with)
        open_study(begun, steps_of(begun, folder), folder)
    study = study_as_begun("tracking-quick", {"seeds": [42, 43]}, folder)
    assert {run.config().optimizer.lr for run in runs_of(study)} == {rate}
