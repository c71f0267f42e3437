"""Pretrain and evaluate rotary against non-rotary Mamba-3."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from trapezia.models.language_model import LanguageModel

__version__ = "0.3.0"


def load(
    source: str | Path,
    backend: str = "auto",
    device: str | torch.device | None = None,
    *,
    trust_code: bool = False,
    allow_edited_mixer: bool = False,
) -> LanguageModel:
    """Load a run's latest checkpoint, a checkpoint, an official-format folder or a hub id.

    The model is in evaluation mode, with fp32 weights, on the GPU if there is one. One whose mixer is
    named as `module:Class` is loaded, and that module imported, only with `trust_code`. Its code must be
    what it was trained with, unless `allow_edited_mixer` says that the edit changes nothing that it computes.
    """
    from trapezia.models.loading import load_model

    return load_model(source, backend, device, trust_code, allow_edited_mixer)
