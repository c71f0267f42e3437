"""Compute what a media token holds: a pixel patch, log-mel frames, or the output of a frozen encoder."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from trapezia.data.media.decoding import MARGIN, RATE, AudioChunk
from trapezia.errors import UserError, require
from trapezia.files import read_json

HOP = RATE // 100  # A log-mel frame is taken every 10 ms,
WINDOW = HOP + 2 * MARGIN  # over 25 ms.
MIN_POWER = 1e-8
WHISPER_STRIDE = 2 * HOP
MAX_CHUNK_SAMPLES = 30 * RATE  # Whisper takes 30 s at a time.


@dataclass(frozen=True)
class ImageFeatures:
    """Turns square frames into a grid of tokens, row by row."""

    size: int  # pixels along the square's side
    side: int  # tokens along it
    width: int  # features in a token
    compute: Callable[[np.ndarray], Tensor]  # (frames, size, size, 3) uint8 -> (frames, side², width)


@dataclass(frozen=True)
class AudioFeatures:
    """Turns a chunk of audio into tokens of equal length, of which the last may be short."""

    stride: int  # samples in a token
    width: int  # features in a token
    compute: Callable[[AudioChunk], Tensor]  # -> (tokens, width)

    @property
    def chunk_samples(self) -> int:
        """The length of the chunks to ask for, which is a whole number of tokens."""
        return MAX_CHUNK_SAMPLES - MAX_CHUNK_SAMPLES % self.stride


def build_pixel_patches(size: int, patch: int) -> ImageFeatures:
    """Make each token a patch's RGB values from −1 to 1, in the order (y, x, colour)."""
    side = size // patch

    def compute(pixels: np.ndarray) -> Tensor:
        patches = pixels.reshape(-1, side, patch, side, patch * 3).swapaxes(2, 3)
        return torch.from_numpy(patches.reshape(len(pixels), side * side, -1)).float().div_(127.5).sub_(1)

    return ImageFeatures(size, side, 3 * patch * patch, compute)


def build_log_mels(mels: int, frames: int) -> AudioFeatures:
    """Make each token a few log-mel frames, in Whisper's bands and scale but with a fixed floor.

    Silence is −1, and loud audio is a little over 1.
    """
    filters, window = _make_mel_filters(mels), torch.hann_window(WINDOW)

    def compute(chunk: AudioChunk) -> Tensor:
        padded = torch.from_numpy(np.pad(chunk.padded, (0, -len(chunk.samples) % HOP)))
        spectrum = torch.fft.rfft(padded.unfold(0, WINDOW, HOP) * window)
        power = (spectrum.real.square() + spectrum.imag.square()) @ filters
        levels = power.clamp_(min=MIN_POWER).log10_().add_(4).div_(4)
        # A short last token repeats its last frame: padding with silence would make it look like an event.
        return torch.cat([levels, levels[-1].expand(-len(levels) % frames, -1)]).reshape(-1, frames * mels)

    return AudioFeatures(frames * HOP, frames * mels, compute)


def _make_mel_filters(mels: int) -> Tensor:
    """Return (bins, mels) triangles of equal area on Slaney's scale, which is linear up to 1 kHz (mel 15)."""
    step = math.log(6.4) / 27
    scale = np.linspace(0, 15 + math.log(RATE / 2 / 1000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp(step * (scale - 15)))
    bins = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    triangles = [np.interp(bins, three, (0, 2 / (three[2] - three[0]), 0)) for three in corners]
    return torch.from_numpy(np.stack(triangles, 1)).float()


def load_dinov2(folder: Path, name: str, size: int) -> ImageFeatures:
    """Make each token a patch of DINOv2's last layer. `size` is rounded to the model's own patches."""
    model = _load_model(folder, name, "dinov2")
    patch = model.config.patch_size
    side = max(round(size / patch), 1)
    settings = read_json(folder / "preprocessor_config.json")
    mean, deviation = torch.tensor(settings["image_mean"]), torch.tensor(settings["image_std"])

    @torch.no_grad()
    def compute(pixels: np.ndarray) -> Tensor:
        inputs = (torch.from_numpy(pixels) / 255 - mean) / deviation
        return model(inputs.permute(0, 3, 1, 2)).last_hidden_state[:, 1:]

    return ImageFeatures(side * patch, side, model.config.hidden_size, compute)


def load_whisper(folder: Path, name: str) -> AudioFeatures:
    """Make each token 20 ms of the last layer of Whisper's encoder, without its padding to 30 s."""
    encoder = _load_model(folder, name, "whisper").encoder
    extractor = require("transformers", "hf").WhisperFeatureExtractor.from_pretrained(folder)

    @torch.no_grad()
    def compute(chunk: AudioChunk) -> Tensor:
        inputs = extractor(chunk.samples, sampling_rate=RATE, return_tensors="pt").input_features
        return encoder(inputs).last_hidden_state[0, : math.ceil(len(chunk.samples) / WHISPER_STRIDE)]

    return AudioFeatures(WHISPER_STRIDE, encoder.config.d_model, compute)


def _load_model(folder: Path, name: str, model_type: str) -> Any:
    if (found := read_json(folder / "config.json").get("model_type")) != model_type:
        raise UserError(f"The encoder {name} is a {found} model, and a {model_type} model is needed here.")
    load = require("transformers", "hf").AutoModel.from_pretrained
    try:
        model, report = load(folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"The encoder {name} cannot be loaded: {str(error).splitlines()[0]}") from error
    if report["missing_keys"]:  # They would be drawn at random, and differently in each process.
        raise UserError(f"The encoder {name} lacks weights, such as {min(report['missing_keys'])}.")
    return model.eval()
