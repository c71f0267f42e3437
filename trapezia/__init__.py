"""Pretrain and evaluate rotary against non-rotary Mamba-3."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from trapezia.models.language_model import LanguageModel

__version__ = "0.2.0"


def load(
    source: str | Path,
    backend: str = "auto",
    device: str | torch.device | None = None,
    *,
    trust_code: bool = False,
) -> LanguageModel:
    """Load a run's latest checkpoint, a checkpoint, an official-format folder or a hub id.

    The model is in evaluation mode, with fp32 weights, on the GPU if there is one. One whose mixer is
    named as `module:Class` is loaded, and that module imported, only with `trust_code`.
    """
    from trapezia.models.loading import load_model

    return load_model(source, backend, device, trust_code)
