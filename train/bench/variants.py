"""The variants of a model that are timed side by side, and roughly the memory that they need."""

from dataclasses import replace

from trapezia.kernels.backends import FUSED
from trapezia.models.config import ModelConfig


def arms(config: ModelConfig) -> list[ModelConfig]:
    """The model, then its non-rotary arm if it rotates."""
    return [config, replace(config, rope_fraction=0, dynamics="rotary")] if config.rotary_pairs else [config]


def model_name(config: ModelConfig) -> str:
    names = {"mamba2": "Mamba-2", "mamba3": "MIMO" if config.rank > 1 else "SISO"}
    is_hybrid = config.attention_layers and config.mixer != "attention"
    name = names.get(config.mixer, config.mixer) + (f" {config.dynamics}" if config.is_damped else "")
    return name + (" hybrid" if is_hybrid else "")


def scan_bytes_per_token(config: ModelConfig, backend: str) -> int:
    """An estimate of one scan's inputs, outputs, gradients and temporaries in fp32."""
    N, P, R = config.d_state, config.head_dim, config.rank
    ends = 6 * config.d_inner + 4 * R * config.n_groups * N
    inside = {"chunked": 8 * R * (N + P), "reference": 4 * N * P}
    if config.is_damped and backend in FUSED:  # whose pairs' keys and values are formed in torch
        backend = "chunked"
    return 4 * (ends + (0 if backend in FUSED else config.n_heads * inside[backend]))
