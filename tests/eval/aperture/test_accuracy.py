"""`eval aperture`, against the model run on one stream at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.media_files import noise, write_video
from support.tiny_checkpoints import tiny_checkpoint
from support.tiny_models import tiny_model
from trapezia.data.aperture.support import intervals
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.clips import lay_out
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.media.stream_tasks import ONSET, StreamFolder, StreamRequest
from trapezia.data.media.streams import make_streams
from trapezia.eval.aperture import accuracy
from trapezia.eval.results import read_result
from trapezia.models.checkpoint import save_model
from trapezia.models.media import Media
from trapezia.stopping import StopRequest

STREAMS = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("onset")
    clips = [
        [str(write_video(path / f"{seed}.mkv", [noise(seed + i // 3, 4, 4) for i in range(110)], fps=30))]
        for seed in (0, 100)
    ]
    folder = StreamFolder(path / "streams")
    make_streams(StreamRequest(ONSET, *clips, 2, STREAMS), folder, StopRequest())
    return folder


def checkpoint(path, readout="exact", recipe=ONSET.recipe):
    model = tiny_model(vocab_size=14, media_pairs=8, picture_features=48, readout=readout)
    path.mkdir()
    save_model(path, model.config, model.state_dict())
    ONSET.tokenizer().save(path)
    recipe.save(path)
    return model


def scored(cli, path, folder, *flags):
    """The printed accuracy, and each condition's answers and predictions."""
    out = path.with_name(f"{path.name}-result")
    words = "--data", folder.path, "--out", out, "--backend", "chunked", "--json"
    printed, found = cli("eval", "aperture", path, *words, *flags).json["accuracy"], {}
    for record in read_result(out).records:
        for key in ("answers", "predictions"):
            found.setdefault(record["condition"], {}).setdefault(key, []).extend(record[key])
    return printed, found


@torch.no_grad()
def test_every_condition_agrees_with_one_stream_at_a_time(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(accuracy, "BLOCK_STREAMS", 5)
    model = checkpoint(tmp_path / "model")
    printed, found = scored(cli, tmp_path / "model", folder, "--split", "test")

    def prediction(clip):
        row = lay_out([clip, np.array(ONSET.tokenizer().encode("?"))], "exact")
        return (
            model(torch.from_numpy(row.inputs), media=Media.from_rows(row.media)).logits[0, -1, :12].argmax()
        )

    for name in ONSET.tests:
        dataset = open_media_dataset(folder.test(name))
        clips, texts = zip(*(dataset.read("train", index) for index in range(STREAMS)), strict=True)
        assert found[name] == {"answers": [t[1] for t in texts], "predictions": [*map(prediction, clips)]}
    intact, shuffled = found["similarity"], found["shuffled"]
    assert len(set(intact["predictions"])) > 2
    assert shuffled == {**intact, "predictions": np.roll(intact["predictions"], -1).tolist()}
    assert found["permuted-widths"]["predictions"] != intact["predictions"]
    assert printed == pytest.approx(
        {name: 100 * np.equal(*own.values()).mean() for name, own in found.items()}
    )


def test_validation_reads_no_test_and_a_centre_readout_does_not_feel_the_widths(cli, folder, tmp_path):
    checkpoint(tmp_path / "model", "centre")
    _, found = scored(cli, tmp_path / "model", folder, "--limit", 10)
    own = open_media_dataset(folder.train)
    assert list(found) == ["similarity", "shuffled", "permuted-widths"]
    assert found["similarity"]["answers"] == [own.read("validation", i)[1][1] for i in range(10)]
    assert found["permuted-widths"] == found["similarity"]


def test_permuted_widths_are_the_same_widths_around_the_same_centres():
    edges, bank = torch.tensor([0, 1, 3, 6, 10, 15.0]).double(), ONSET.recipe.bank()
    tokens = Tokens(torch.eye(5), intervals(bank, edges[:-1] / 7, edges[1:] / 7))
    permuted = accuracy.with_permuted_widths(tokens, np.random.default_rng(0))
    centres, widths = tokens.support.centre[:, 0], permuted.support.width[:, 0]
    numbers = (7 * widths).round().tolist()
    assert sorted(numbers) == [1, 2, 3, 4, 5] != numbers and permuted.features is tokens.features
    expected = intervals(bank, centres - widths / 2, centres + widths / 2)
    torch.testing.assert_close(permuted.support.z, expected.z, rtol=0, atol=1e-12)


def test_another_model_or_folder_is_refused(cli, folder, tmp_path):
    text = tiny_checkpoint(tmp_path / "text").folder
    checkpoint(tmp_path / "other", recipe=replace(ONSET.recipe, time_periods=(1.0, 2.0)))
    assert "not trained on onset" in cli("eval", "aperture", text, "--data", folder.path).error
    assert "time_periods" in cli("eval", "aperture", tmp_path / "other", "--data", folder.path).error
    assert "aperture streams" in cli("eval", "aperture", tmp_path / "other", "--data", folder.train).error
