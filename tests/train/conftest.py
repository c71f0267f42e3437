import pytest

from support.tiny_data import tiny_dataset
from support.tiny_media import tiny_media_dataset
from support.training import train_words
from trapezia.cli.main import main


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    return tiny_media_dataset(tmp_path_factory.mktemp("media"))


@pytest.fixture(scope="session")
def finished(data, tmp_path_factory):
    """An uninterrupted run on one rank. Tests that change it work on a copy."""
    run = tmp_path_factory.mktemp("finished") / "run"
    assert main(train_words(data, run)) == 0
    return run


@pytest.fixture(scope="session")
def books(tmp_path_factory):
    folder = tmp_path_factory.mktemp("books")
    for number in range(3):
        (folder / f"{number}.txt").write_text(
            " ".join(f"line {n * (number + 2)} of the book" for n in range(150))
        )
    return folder
