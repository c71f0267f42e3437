import shutil

import numpy as np
import pytest

from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe
from trapezia.eval.aperture.footprints import presence

SMALL = (
    "--media.picture_size",
    32,
    "--media.patch",
    8,
    "--media.picture_tokens",
    6,
    "--media.sound_tokens",
    5,
)


@pytest.fixture
def media(shared):
    return shared / "data" / "media"


def test_it_shows_the_tokens_that_prepare_would_store(cli, media, tmp_path):
    clip, out = media / "nasa_13013.mp4", tmp_path / "new" / "figure.PNG"
    shown = cli("aperture", "show", clip, "--start", 4, "--end", 7, "--out", out, *SMALL, "--json").json
    recipe = MediaRecipe(picture_size=32, patch=8, picture_tokens=6, sound_tokens=5)
    stored = Encoder(recipe).encode(MediaPart("video", clip, 4, 7))
    for kind, tokens in (("picture", stored.picture), ("sound", stored.sound)):
        assert [token["centre"] for token in shown[kind]["supports"]] == tokens.support.centre.tolist()
    assert out.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "policy", "kind"), [("chelsea.png", "eviction", "picture"), ("jfk.flac", "grid", "sound")]
)
def test_images_and_sound_alone(cli, media, tmp_path, name, policy, kind):
    out = tmp_path / "figure.svg"
    shown = cli(
        "aperture", "show", media / name, "--media.policy", policy, "--out", out, *SMALL, "--json"
    ).json
    assert shown.keys() == {"figure", "policy", kind}
    assert name in out.read_text()


def test_a_gap_in_a_support_stays_a_gap():
    owners = np.array([0, 1, -1, 0, 0]).reshape(-1, 1, 1)
    found = presence(owners, 2, np.array([0, 1, 2, 3, 3]).reshape(-1, 1, 1), np.array(0.5))
    assert found.tolist() == [[0.5, 0, 0, 1], [0, 0.5, 0, 0]]


def test_refusals(cli, media, tmp_path):
    image = shutil.copy(media / "chelsea.png", tmp_path)
    assert "the clip itself" in cli("aperture", "show", image, "--out", image).error
    assert ".png, .svg, .pdf" in cli("aperture", "show", image, "--out", tmp_path / "figure.txt").error
    assert "gone.mp4 does not exist" in cli("aperture", "show", tmp_path / "gone.mp4").error
