"""Parameters and arithmetic of a model, counted from its config."""

from functools import cache
from typing import NamedTuple

from trapezia.models.config import ModelConfig

NOMINAL_CHUNK = 64  # work is counted at this chunk size, whichever a back end uses


class _Costs(NamedTuple):
    """Of one mixer."""

    parameters: int
    flops: int  # forward, for one token


def attention_sizes(config: ModelConfig) -> list[int]:
    """The rows of attention's input projection: q, k and v."""
    keys = config.kv_heads * config.head_dim or config.d_model
    return [config.d_model, keys, keys]


def projection_sizes(config: ModelConfig) -> list[int]:
    """The rows of a Mamba mixer's input projection, in order."""
    inner, heads = config.d_inner, config.n_heads
    keys = config.rank * config.n_groups * config.d_state
    if config.mixer == "mamba2":
        return [inner, inner + 2 * keys, heads]  # z, xBC, dt
    return [inner, inner, keys, keys, heads, heads, heads, config.angles]  # z, x, B, C, dt, a, λ, angle


def parameter_count(config: ModelConfig) -> int:
    norms = config.d_model * (2 if config.mlp_width else 1)
    blocks = sum(mixer.parameters + _mlp_weights(config) + norms for mixer in _mixers(config))
    tables = config.padded_vocab_size * config.d_model * (1 if config.tie_embeddings else 2)
    return blocks + tables + config.d_model + _media_weights(config)


def scan_flops_per_token(config: ModelConfig) -> int:
    """The forward scan of one layer."""
    N, P = config.d_state, config.head_dim
    return config.n_heads * config.rank * (2 * NOMINAL_CHUNK * (N + P) + 4 * N * P)


def training_flops_per_token(config: ModelConfig, context: int = 0, *, recomputed: bool = False) -> int:
    """Forward and backward, as three times the forward products; four for blocks that are `recomputed`.

    Only attention's work depends on the `context`, of which the mean token sees half.
    """
    blocks = sum(mixer.flops + 2 * _mlp_weights(config) for mixer in _mixers(config))
    attention = len(config.attention_layers) * 2 * context * config.d_model
    return (3 + recomputed) * (blocks + attention) + 6 * config.padded_vocab_size * config.d_model


def _media_weights(config: ModelConfig) -> int:
    inputs = sum(features + 1 for features in (config.picture_features, config.sound_features) if features)
    return config.d_model * (inputs + (3 if inputs and config.readout == "width_feature" else 0))


def _mlp_weights(config: ModelConfig) -> int:
    return 3 * config.d_model * config.mlp_width


def _mixers(config: ModelConfig) -> list[_Costs]:
    return [_mixer(config, config.mixer_of(layer)) for layer in range(config.n_layers)]


@cache
def _mixer(config: ModelConfig, name: str) -> _Costs:
    if name == "attention":
        matrices = config.d_model * (sum(attention_sizes(config)) + config.d_model)
        return _Costs(matrices, 2 * matrices)
    if config.has_own_mixer:
        return _own_mixer(config)
    matrices = config.d_model * (sum(projection_sizes(config)) + config.d_inner)
    return _Costs(matrices + _small_mixer_weights(config), 2 * matrices + scan_flops_per_token(config))


def _own_mixer(config: ModelConfig) -> _Costs:
    """One is built. Of its arithmetic, only its matrices are known, and the scan of a Mamba's subclass."""
    from trapezia.models.language_model import SCANNING
    from trapezia.models.own_mixers import own_mixer

    mixer = own_mixer(config)
    matrices = sum(weight.numel() for weight in mixer.parameters() if weight.ndim == 2)
    scan = scan_flops_per_token(mixer.config) if isinstance(mixer, SCANNING) else 0
    return _Costs(sum(weight.numel() for weight in mixer.parameters()), 2 * matrices + scan)


def _small_mixer_weights(config: ModelConfig) -> int:
    inner, heads, rank = config.d_inner, config.n_heads, config.rank
    if config.mixer == "mamba2":
        return projection_sizes(config)[1] * (config.conv_width + 1) + 3 * heads + inner
    biases_and_norms = 2 * heads + 2 * config.d_state * (heads * rank + 1)
    return biases_and_norms + (3 * rank * inner if rank > 1 else 0) + (inner if config.out_norm else 0)
