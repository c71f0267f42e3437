"""The default features, and the frozen encoders, against transformers' own processors and models."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from support.media_files import tone, write_sound
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import ENCODER_FILES, MediaRecipe, locate_encoder, pin_encoders
from trapezia.errors import UserError

DINO, WHISPER = "facebook/dinov2-small", "openai/whisper-tiny"


def features(encoder, kind, path):
    return torch.cat([tokens.features for _, tokens in encoder.blocks(MediaPart(kind, path))])


@pytest.mark.parametrize(("mels", "frames"), [(80, 4), (128, 7)])
def test_log_mels_are_whispers_across_excerpts(tmp_path, mels, frames):
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    samples = tone(30.8, begins=2) + np.random.default_rng(0).normal(0, 0.01, 492_800).astype(np.float32)
    samples[:8000] = 0
    path = write_sound(tmp_path / "a.wav", samples, codec="pcm_f32le")
    found = features(Encoder(MediaRecipe(mels=mels, sound_frames=frames)), "audio", path)
    filters = mel_filter_bank(201, mels, 0, 8000, 16_000, norm="slaney", mel_scale="slaney")
    settings = {"power": 2, "center": False, "mel_filters": filters, "mel_floor": 1e-8, "log_mel": "log10"}
    expected = spectrogram(np.pad(samples, 120), window_function(400), 400, 160, **settings).T
    np.testing.assert_allclose(found.reshape(-1, mels), (expected + 4) / 4, atol=1e-3)
    assert (found[0] == -1).all()


def test_one_sample_is_a_token(tmp_path):
    clip = Encoder(MediaRecipe()).encode(MediaPart("audio", write_sound(tmp_path / "a.wav", tone(1)[:1])))
    assert (clip.sound.features.shape, clip.sound.support.mass.tolist()) == ((1, 320), [1 / 640])


def test_a_folder_is_pinned_by_its_content(tmp_path):
    (folder := tmp_path / "model@2").mkdir()
    for name in ENCODER_FILES:
        (folder / name).write_text('{"model_type": "bert"}')
    recipe = pin_encoders(MediaRecipe(picture_encoder=str(folder)))
    assert recipe.picture_encoder.startswith(f"{folder}@")
    assert pin_encoders(recipe) == recipe
    with pytest.raises(UserError, match="is a bert model, and a dinov2 model is needed"):
        Encoder(recipe)
    (folder / "model.safetensors").write_text("other weights")
    with pytest.raises(UserError, match="no longer the one that made the features"):
        Encoder(recipe)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        pin_encoders(recipe)
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="neither a folder nor a hub model"):
        pin_encoders(recipe)


def test_offline_an_uncached_encoder_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="hf download nobody/nothing"):
        pin_encoders(MediaRecipe(sound_encoder="nobody/nothing"))


@pytest.fixture(scope="module")
def frozen():
    return Encoder(MediaRecipe(picture_encoder=DINO, sound_encoder=WHISPER, picture_size=220))


@pytest.mark.slow
def test_hub_encoders_are_pinned_to_commits(frozen, monkeypatch):
    assert pin_encoders(replace(frozen.recipe, picture_encoder=DINO, sound_encoder=WHISPER)) == frozen.recipe
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert pin_encoders(frozen.recipe) == frozen.recipe
    name, commit = frozen.recipe.picture_encoder.split("@")
    assert (name, len(bytes.fromhex(commit))) == (DINO, 20)


@pytest.mark.slow
def test_dinov2(shared, tmp_path, frozen):
    from transformers import BitImageProcessorPil, Dinov2Model

    image = Image.open(shared / "data" / "media" / "chelsea.png").resize((224, 224))
    image.save(tmp_path / "cat.png")
    processor = BitImageProcessorPil.from_pretrained(DINO, do_resize=False, do_center_crop=False)
    with torch.no_grad():
        states = Dinov2Model.from_pretrained(DINO)(**processor(image, return_tensors="pt")).last_hidden_state
    found = features(frozen, "image", tmp_path / "cat.png")
    assert found.shape == (16 * 16, frozen.picture_features)
    torch.testing.assert_close(found, states[0, 1:], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_whisper(shared, frozen):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor
    from transformers.modeling_outputs import BaseModelOutput

    part = MediaPart("audio", shared / "data" / "media" / "jfk.flac")
    [excerpt], [(_, tokens)] = frozen.pieces(part), frozen.blocks(part)
    processor = WhisperProcessor.from_pretrained(WHISPER)
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    with torch.no_grad():
        inputs = processor(excerpt.samples, sampling_rate=16_000, return_tensors="pt").input_features
        states = model.model.encoder(inputs).last_hidden_state
    assert tokens.features.shape == (550, frozen.sound_features)
    assert tokens.support.upper[[0, -1], 0].tolist() == [0.02, 11]
    torch.testing.assert_close(tokens.features, states[0, :550], atol=1e-3, rtol=0)
    # The words show that the sound was resampled and mixed as Whisper expects.
    ids = model.generate(encoder_outputs=BaseModelOutput(states), language="en", max_new_tokens=20)
    assert "ask not what your country can do" in processor.decode(ids[0]).lower()


@pytest.mark.slow
def test_a_real_video_through_both_encoders(shared, frozen):
    clip = frozen.encode(MediaPart("video", shared / "data" / "media" / "frog.mp4", 1, 2.5))
    assert (clip.picture.features.shape, clip.sound.features.shape) == ((128, 384), (64, 384))
    assert (clip.picture.support.mass.sum(), clip.sound.support.mass.sum()) == pytest.approx((3 * 256, 75))


@pytest.mark.slow
def test_damaged_weights_are_named(tmp_path):
    from safetensors.torch import save_file

    for name in ENCODER_FILES[:2]:
        shutil.copy(locate_encoder(DINO)[0] / name, tmp_path)
    save_file({"layernorm.bias": torch.zeros(384)}, weights := tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="lacks weights"):
        Encoder(MediaRecipe(picture_encoder=str(tmp_path)))
    weights.write_bytes(weights.read_bytes()[:200])
    with pytest.raises(UserError, match="cannot be loaded"):
        Encoder(MediaRecipe(picture_encoder=str(tmp_path)))
