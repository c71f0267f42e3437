"""The streams that `aperture streams` writes, read back as any prepared set."""

import shutil

import numpy as np
import pytest
import torch

from support.media_files import grey, write_video
from trapezia.cli.main import main
from trapezia.data.media.dataset import open_media_dataset

COUNTS = "--train_streams", "24", "--test_streams", "16"
DARK, LIGHT = 51, 204  # −0.6 and 0.6 as features


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    shapes = {"dark": (DARK, 100), "light": (LIGHT, 100), "short": (0, 95)}
    for name, (level, frames) in shapes.items():
        write_video(folder / f"{name}.mkv", [grey(level, 8, 8)] * frames, fps=30)
    return folder


def onset_words(videos, out, clip="dark.mkv", held_out="light.mkv"):
    clips = "--clips", videos / clip, "--held_out_clips", videos / held_out
    return [*map(str, ("aperture", "streams", "onset", *clips, "--out", out, *COUNTS))]


@pytest.fixture(scope="module")
def onset(videos, tmp_path_factory):
    out = tmp_path_factory.mktemp("onset")
    assert main(onset_words(videos, out)) == 0
    return out


def streams(path, split="train"):
    """Each stream's tokens, and the bin that its text names."""
    dataset = open_media_dataset(path)
    documents = [dataset.read(split, index) for index in range(dataset.documents(split))]
    texts = [dataset.tokenizer().decode(ids) for _, ids in documents]
    assert {text[::2] for text in texts} == {"?."}
    return [(clip.picture, ord(text[1]) - ord("a")) for (clip, _), text in zip(documents, texts, strict=True)]


@pytest.mark.parametrize("name", ["train", "test/similarity", "test/grid"])
def test_the_text_names_the_bin_in_which_the_picture_first_has_colour(onset, name):
    for tokens, answer in streams(onset / name):
        red, green, _ = tokens.features.view(12, 16, 3).unbind(-1)
        begins = tokens.support.lower[(red - green).amax(1) > 0.05, 0].min().item()
        assert int(begins / 3.2 * 12 + 1e-6) == answer
        assert tokens.support.mass.sum() == 96


def test_the_tests_show_the_same_events_in_held_out_footage_alone(onset):
    def levels(found):
        return {round(tokens.features[0].median().item(), 1) for tokens, _ in found}

    def answers(found):
        return [answer for _, answer in found]

    train, validation = streams(onset / "train"), streams(onset / "train", "validation")
    tests = [streams(onset / "test" / name) for name in ("similarity", "grid", "eviction")]
    assert levels(train + validation) == {-0.6} and all(levels(test) == {0.6} for test in tests)
    assert answers(tests[0]) == answers(tests[1]) == answers(tests[2])
    assert len({tuple(answers(found)[:16]) for found in (train, validation, tests[0])}) == 3
    assert all(tokens.support.mass.tolist() == [1] * 12 for tokens, _ in tests[2])


def test_every_rate_samples_the_same_pulses_and_weighted_frames_keep_the_mass(cli, tmp_path):
    tests = cli("aperture", "streams", "rate", "--out", tmp_path, *COUNTS, "--json").json["tests"]
    shapes = {"8fps": (16, 16), "16fps": (32, 32), "32fps": (64, 64)}
    shapes |= {"16fps-weighted": (32, 16), "32fps-weighted": (64, 16)}
    found = {name: streams(path) for name, path in tests.items()}
    for name, (frames, mass) in shapes.items():
        assert [answer for _, answer in found[name]] == [answer for _, answer in found["8fps"]]
        for tokens, answer in found[name]:
            assert (len(tokens), tokens.support.mass.sum()) == (frames, mass)
            assert torch.allclose(tokens.support.width[:, 0], torch.tensor(2 / frames).double())
            peak = tokens.support.centre[tokens.features.mean(1).argmax(), 0].item()
            assert np.abs(peak - (answer + 0.5) / 4) < 0.25


def test_a_missing_set_is_made_again_alike_and_other_settings_are_refused(cli, videos, onset, tmp_path):
    out = shutil.copytree(onset, tmp_path / "copy")
    shutil.rmtree(out / "test/grid")
    kept = (out / "train/manifest.json").stat().st_mtime_ns
    assert cli(*onset_words(videos, out)).status == 0
    assert len({open_media_dataset(each / "test/grid").fingerprint for each in (out, onset)}) == 1
    assert (out / "train/manifest.json").stat().st_mtime_ns == kept
    assert "differ in train_streams" in cli(*onset_words(videos, out), "--train_streams", 25).error
    assert "differ in clips" in cli(*onset_words(videos, out, "light.mkv", "dark.mkv")).error


def test_a_deadline_stops_the_work_and_leaves_nothing_half_written(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAPEZIA_DEADLINE", "1")
    assert cli("aperture", "streams", "rate", "--out", tmp_path).status == 75
    assert not list(tmp_path.iterdir())


def test_unfit_videos_and_flags_are_refused_before_any_stream_is_made(cli, videos, tmp_path):
    out = tmp_path / "out"
    copy = shutil.copy(videos / "dark.mkv", tmp_path / "copy.mkv")
    (tmp_path / "note.mp4").write_text("No video.")
    faults = {copy: "same video as", "short.mkv": "gives 95 frames", "absent.mkv": "does not exist"}
    for held_out, message in (faults | {tmp_path / "note.mp4": "note.mp4"}).items():
        assert message in cli(*onset_words(videos, out, held_out=held_out)).error
    assert "local files" in cli(*onset_words(videos, out), "--clips", copy.as_uri()).error
    assert "--test_streams is 1," in cli(*onset_words(videos, out), "--test_streams", 1).error
    assert "--held_out_clips" in cli("aperture", "streams", "onset", "--out", out, "--clips", copy).error
    assert "reads no video" in cli("aperture", "streams", "rate", "--out", out, "--clips", copy).error
    assert not list(out.iterdir())

    (out / "streams.json").write_text("{}")
    assert "not a trapezia.streams file" in cli(*onset_words(videos, out)).error
