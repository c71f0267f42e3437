"""`eval corpus`, `generate` and `export` with media, and what identifies a model."""

import json
import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from support import tiny_media
from support.media_files import tone, write_sound
from support.tiny_checkpoints import tiny_checkpoint, write_rows
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.media.parts import MediaPart
from trapezia.eval import media as lazy_clips
from trapezia.eval.options import SubjectOptions
from trapezia.eval.results import fingerprint, read_result
from trapezia.eval.subject import open_subject
from trapezia.models import streaming

CAPTIONS = ("the lantern by the river.", "a wooden boat")
RELEASED_KEYS = (
    "mixer vocab_size vocab_multiple d_model n_layers d_mlp d_state head_dim expand n_groups mimo_rank "
    "rope_fraction dynamics overdamping out_norm decay_activation decay_floor conv_width tie_embeddings"
)


@pytest.fixture
def captions(clips, tmp_path):
    rows = [
        {
            "content": [
                "A heron",
                {"type": "video", "path": str(clips / f"{n}.mkv")},
                {"type": "text", "text": text},
            ]
        }
        for n, text in enumerate(CAPTIONS)
    ]
    return write_rows(tmp_path / "captions.jsonl", rows)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return tiny_media.tiny_media_dataset(
        tmp_path_factory.mktemp("set"), documents=12, validation_documents=10
    )


@pytest.fixture(scope="module")
def fitting(media_checkpoint, tmp_path_factory):
    """A model of the prepared set's features."""
    sizes = {"picture_features": tiny_media.PICTURE_FEATURES, "sound_features": tiny_media.SOUND_FEATURES}
    return media_checkpoint(tmp_path_factory.mktemp("fitting"), recipe=tiny_media.RECIPE, **sizes)


def scored(cli, *words):
    found = cli("eval", "corpus", *words, "--json").json
    return found, read_result(Path(found["folder"])).records


def greedy(checkpoint, document, count):
    tokens = []
    for _ in range(count):
        logits, _ = checkpoint.logits([*document, np.array(tokens, np.int64)])
        tokens.append(logits[-1, : checkpoint.tokenizer.vocab_size].argmax().item())
    return tokens


def test_only_text_is_scored_with_its_own_media_and_with_anothers(
    cli, checkpoint, clips, captions, monkeypatch
):
    monkeypatch.setattr(streaming, "PIECE_TOKENS", 7)  # so that a clip is cut between two calls
    found, records = scored(cli, checkpoint.folder, "--data", captions, "--shuffle_media")
    end = np.array([checkpoint.tokenizer.eos_id])
    for number, (record, text) in enumerate(zip(records, CAPTIONS, strict=True)):
        for key, clip in (("nll", number), ("shuffled_nll", 1 - number)):
            document = [
                *checkpoint.encoded(["A heron", MediaPart("video", clips / f"{clip}.mkv"), text]),
                end,
            ]
            assert record[key] == pytest.approx([checkpoint.text_nll(document)], rel=1e-5)
        assert record["tokens"] == [len(document[0]) + len(document[2])]
    nll, other, tokens = (sum(each[key][0] for each in records) for key in ("nll", "shuffled_nll", "tokens"))
    assert found["perplexity"]["all"] == pytest.approx(math.exp(nll / tokens))
    assert found["gain"]["nats"] == pytest.approx((other - nll) / tokens)


def test_a_prepared_sets_validation_split_is_scored_and_compared(cli, fitting, prepared):
    _, records = scored(cli, fitting.folder, "--data", prepared, "--shuffle_media", "--out=a/media")
    dataset = open_media_dataset(prepared)
    expected = [fitting.text_nll(dataset.read("validation", index)) for index in range(10)]
    assert [record["nll"][0] for record in records] == pytest.approx(expected, rel=1e-5)
    is_unchanged = [record["nll"] == pytest.approx(record["shuffled_nll"], rel=1e-6) for record in records]
    assert is_unchanged == [not record["clip"] for record in records]
    shutil.copytree("a", "b")
    assert "Text with media" in cli("compare", "a", "b").out


def test_a_prompt_is_continued_after_files_or_after_a_documents_clips(cli, checkpoint, clips, captions):
    video, audio = MediaPart("video", clips / "1.mkv"), MediaPart("audio", clips / "tone.wav")
    words = "generate", checkpoint.folder, "--max_new_tokens=4", "--json"
    found = cli(*words, "--media", video.path, audio.path, "--prompt", "The captain").json
    assert found["tokens"] == greedy(checkpoint, checkpoint.encoded([video, audio, "The captain"]), 4)
    found = cli(*words, "--data", captions, "--document=1").json
    assert found["tokens"] == greedy(checkpoint, checkpoint.encoded(["A heron", video]), 4)
    assert "has only 2" in cli(*words, "--data", captions, "--document=2").error
    assert "is a URL" in cli(*words, "--media", "https://example.org/a.mp4").error
    assert "does not exist" in cli(*words, "--media", "absent.mp4").error


def test_or_after_a_prepared_documents(cli, fitting, prepared):
    found = cli(
        "generate", fitting.folder, "--data", prepared, "--document=3", "--max_new_tokens=4", "--json"
    )
    assert found.json["tokens"] == greedy(fitting, open_media_dataset(prepared).read("validation", 3)[:-1], 4)


def test_features_do_not_follow_the_models_precision(checkpoint, clips):
    subject, part = open_subject(checkpoint.folder, SubjectOptions(precision="bf16")), clips / "2.mkv"
    lazy_clips._encode.cache_clear()
    with subject.computing():
        clip = lazy_clips.defer_clip(MediaPart("video", part), "here").read(subject)
    assert torch.equal(
        clip.sound.features, checkpoint.encoder.encode(MediaPart("video", part)).sound.features
    )


def test_recordings_that_differ_only_in_a_short_event_are_different_clips(cli, checkpoint, tmp_path):
    rows = []
    for second in (3, 4):
        samples = np.zeros(12 * 16_000, np.float32)
        samples[second * 16_000 :][:8_000] = tone(0.5)
        path = write_sound(tmp_path / f"{second}.wav", samples)
        rows.append({"content": [{"type": "audio", "path": str(path)}, "a bell"]})
    data = write_rows(tmp_path / "bells.jsonl", rows)
    _, (first, second) = scored(cli, checkpoint.folder, "--data", data, "--shuffle_media")
    assert first["clip"] != second["clip"]
    assert first["shuffled_nll"] == pytest.approx(second["nll"])


def test_a_model_without_sound_takes_a_videos_picture_and_no_audio(cli, media_checkpoint, clips, tmp_path):
    deaf = media_checkpoint(tmp_path / "deaf", sound_features=0)
    assert cli("generate", deaf.folder, "--media", clips / "0.mkv", "--max_new_tokens=1").status == 0
    assert "has only audio" in cli("generate", deaf.folder, "--media", clips / "tone.wav").error


def test_media_that_the_model_cannot_read_are_refused(cli, checkpoint, clips, captions, prepared, tmp_path):
    text = tiny_checkpoint(tmp_path / "text").folder
    for data in (captions, prepared):
        assert "trained on text alone" in cli("eval", "corpus", text, "--data", data).error
    assert "trained on text alone" in cli("generate", text, "--media", clips / "0.mkv").error
    assert "different frequency banks" in cli("eval", "corpus", checkpoint.folder, "--data", prepared).error
    words = "eval", "corpus", checkpoint.folder, "--data", captions
    assert "scored whole" in cli(*words, "--length=64").error
    assert "two different clips" in cli(*words, "--limit=1", "--shuffle_media").error
    stripped = shutil.copytree(checkpoint.folder, tmp_path / "stripped", ignore=lambda *_: ["media.json"])
    assert "media.json is missing" in cli("generate", stripped).error


def test_an_export_keeps_the_recipe_or_is_refused(cli, checkpoint, clips, tmp_path):
    assert "takes media" in cli("export", checkpoint.folder, "--out=official").error
    assert not Path("official").exists()
    assert "text alone" in cli("export", checkpoint.folder, "--format=transformers", "--out=exported").err
    words = "--media", clips / "0.mkv", "--max_new_tokens=3", "--json"
    assert cli("generate", "exported", *words).json == cli("generate", checkpoint.folder, *words).json


def test_a_text_model_keeps_its_released_fingerprint_and_a_recipe_enters_a_media_models(checkpoint, tmp_path):
    def identity(folder):
        return open_subject(folder, SubjectOptions()).provenance["fingerprint"]

    text = tiny_checkpoint(tmp_path / "text")
    config = {key: asdict(text.model.config)[key] for key in RELEASED_KEYS.split()}
    weights = [weight.detach().numpy().tobytes() for weight in text.model.parameters()]
    assert identity(text.folder) == fingerprint([json.dumps(config, sort_keys=True), *weights])
    copy = shutil.copytree(checkpoint.folder, tmp_path / "copy")
    assert identity(copy) == identity(checkpoint.folder)
    replace(checkpoint.encoder.recipe, fps=1.0).save(copy)
    assert identity(copy) != identity(checkpoint.folder)


def test_a_limit_samples_across_a_prepared_sets_documents(cli, fitting, prepared):
    whole = {record["item"]: record for record in scored(cli, fitting.folder, "--data", prepared)[1]}
    few = scored(cli, fitting.folder, "--data", prepared, "--limit=2")[1]
    assert [int(record["item"]) // 5 for record in few] == [0, 1]
    assert all(record["nll"] == pytest.approx(whole[record["item"]]["nll"], rel=1e-4) for record in few)


def test_the_bytes_are_those_of_the_captions_less_the_token_that_nothing_predicts(cli, checkpoint, captions):
    first = checkpoint.tokenizer.decode(checkpoint.tokenizer.encode("A heron")[:1])
    expected = [[len("A heron" + caption) - len(first)] for caption in CAPTIONS]
    assert [record["bytes"] for record in scored(cli, checkpoint.folder, "--data", captions)[1]] == expected


def test_a_large_clip_is_identified_by_all_of_its_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    part, content = MediaPart("audio", tmp_path / "long.wav"), bytearray(20 << 20)
    part.path.write_bytes(content)
    before = lazy_clips.defer_clip(part, "list")
    content[5 << 20] = 1
    part.path.write_bytes(content)
    assert before.origin != lazy_clips.defer_clip(part, "list").origin == fingerprint([bytes(content)])
