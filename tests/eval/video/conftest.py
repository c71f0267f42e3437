from functools import cache

import pytest
from huggingface_hub import constants

from support.video_models import tiny_video_model


@pytest.fixture(autouse=True)
def feature_cache(tmp_path, monkeypatch):
    """An empty cache of features, and a current folder for results."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "assets" / "trapezia" / "video-features"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Give the folder of a family's tiny model, which no test may change."""
    return cache(lambda family: tiny_video_model(tmp_path_factory.mktemp(family), family))
