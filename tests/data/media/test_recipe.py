import math
from dataclasses import replace

import numpy as np
import pytest
from jsonargparse import ArgumentParser

from trapezia.cli.data import add_recipe_flags, parse_recipe, parse_recipe_changes
from trapezia.data.media.recipe import RECIPE, RECIPE_FORMAT, MediaRecipe, read_recipe
from trapezia.data.prepare.request import BUDGET_FIELDS
from trapezia.errors import UserError


def test_the_bank_spans_the_periods():
    recipe = MediaRecipe(time_pairs=3, time_periods=(1, 16), space_pairs=1, space_periods=(0.5, 2))
    turns = [(1 / 16, 0, 0), (1 / 4, 0, 0), (1, 0, 0), (0, 1 / 2, 0), (0, 0, 1 / 2)]
    np.testing.assert_allclose(recipe.bank(), np.multiply(turns, math.tau))
    assert recipe.pairs == 5


def test_it_is_stored_and_read_back(tmp_path):
    assert read_recipe(tmp_path) is None
    recipe = MediaRecipe(time_periods=(0.5, 8.0), sound_encoder="a/b@c")
    recipe.save(tmp_path)
    assert read_recipe(tmp_path) == recipe
    for fields in ({"fps": "2"}, {"patch": 0}, {"colour": True}, {"time_periods": 4}):
        RECIPE_FORMAT.write(tmp_path / RECIPE, fields)
        with pytest.raises(UserError, match=r"media\.json is damaged"):
            read_recipe(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fps", 0),
        ("fps", math.nan),
        ("picture_size", 100),
        ("picture_tokens", 0),
        ("sound_tokens", -1),
        ("mels", 80.0),
        ("time_periods", (8, 1)),
        ("space_periods", (0, 1)),
        ("policy", "best"),
        ("sound_encoder", ""),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(UserError, match=rf"media\.{name} is"):
        MediaRecipe(**{name: value})


def test_only_the_bank_and_the_features_can_conflict():
    recipe = MediaRecipe()
    assert recipe.find_conflict(MediaRecipe(fps=8, picture_size=64, policy="grid", sound_tokens=1)) is None
    for name, value in {
        "space_periods": (1, 2),
        "patch": 8,
        "sound_frames": 2,
        "sound_encoder": "a/b",
    }.items():
        other = replace(recipe, **{name: value})
        assert recipe.find_conflict(other).startswith(f"media.{name} is")
        assert other.find_conflict(recipe).startswith(f"media.{name} is")


def test_flags_change_only_what_they_name():
    add_recipe_flags(parser := ArgumentParser())
    args = parser.parse_args(["--media.time_periods", "2", "64", "--media.sound_tokens", "0"])
    assert parse_recipe(args) == MediaRecipe(time_periods=(2, 64), sound_tokens=0)
    add_recipe_flags(parser := ArgumentParser(), BUDGET_FIELDS)
    args = parser.parse_args(["--media.policy", "grid"])
    assert parse_recipe_changes(args) == {"policy": "grid"}
