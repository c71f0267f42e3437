"""Features from frozen encoders: DINOv2 for pictures, and Whisper's encoder for sound."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from trapezia.data.media.features import HOP, PictureFeatures, SoundFeatures
from trapezia.data.media.sound import RATE, AudioChunk
from trapezia.errors import UserError, require
from trapezia.files import read_json

WHISPER_STRIDE = 2 * HOP


def dinov2_patches(folder: Path, name: str, size: int) -> PictureFeatures:
    """The last layer's patch tokens, of a square that is rounded to the model's own patches."""
    model = _load(folder, name, "dinov2")
    patch = model.config.patch_size
    side = max(round(size / patch), 1)
    settings = read_json(folder / "preprocessor_config.json")
    mean, deviation = torch.tensor(settings["image_mean"]), torch.tensor(settings["image_std"])

    @torch.no_grad()
    def of(pixels: np.ndarray) -> Tensor:
        inputs = (torch.from_numpy(pixels) / 255 - mean) / deviation
        return model(inputs.permute(0, 3, 1, 2)).last_hidden_state[:, 1:]

    return PictureFeatures(side * patch, side, model.config.hidden_size, of)


def whisper_frames(folder: Path, name: str) -> SoundFeatures:
    """The last layer's frames of 20 ms, less those of the padding to 30 s."""
    encoder = _load(folder, name, "whisper").encoder
    extractor = require("transformers", "hf").WhisperFeatureExtractor.from_pretrained(folder)

    @torch.no_grad()
    def of(excerpt: AudioChunk) -> Tensor:
        inputs = extractor(excerpt.samples, sampling_rate=RATE, return_tensors="pt").input_features
        return encoder(inputs).last_hidden_state[0, : math.ceil(len(excerpt.samples) / WHISPER_STRIDE)]

    return SoundFeatures(WHISPER_STRIDE, encoder.config.d_model, of)


def _load(folder: Path, name: str, kind: str) -> Any:
    if (found := read_json(folder / "config.json").get("model_type")) != kind:
        raise UserError(f"The encoder {name} is a {found} model, and a {kind} model is needed here.")
    load = require("transformers", "hf").AutoModel.from_pretrained
    try:
        model, report = load(folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"The encoder {name} cannot be loaded: {str(error).splitlines()[0]}") from error
    if report["missing_keys"]:  # They would be drawn at random, and differently in each process.
        raise UserError(f"The encoder {name} lacks weights, such as {min(report['missing_keys'])}.")
    return model.eval()
