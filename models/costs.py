"""Parameters and arithmetic of a model, counted from its config without building it."""

from trapezia.models.config import ModelConfig

NOMINAL_CHUNK = 64  # work is counted at this chunk size, whichever a back end uses


def projection_sizes(config: ModelConfig) -> list[int]:
    """The rows of the mixer's input projection, in order."""
    inner, heads = config.d_inner, config.n_heads
    keys = config.rank * config.n_groups * config.d_state
    if config.mixer == "mamba2":
        return [inner, inner + 2 * keys, heads]  # z, xBC, dt
    return [inner, inner, keys, keys, heads, heads, heads, config.angles]  # z, x, B, C, dt, a, λ, angle


def parameter_count(config: ModelConfig) -> int:
    norms = config.d_model * (2 if config.mlp_width else 1)
    block = _block_matrix_weights(config) + _small_mixer_weights(config) + norms
    tables = config.padded_vocab_size * config.d_model * (1 if config.tie_embeddings else 2)
    return config.n_layers * block + tables + config.d_model + _media_weights(config)


def scan_flops_per_token(config: ModelConfig) -> int:
    """The forward scan of one layer."""
    N, P = config.d_state, config.head_dim
    return config.n_heads * config.rank * (2 * NOMINAL_CHUNK * (N + P) + 4 * N * P)


def training_flops_per_token(config: ModelConfig) -> int:
    """Forward and backward, as three times the forward products. Recomputation is not counted."""
    block = 2 * _block_matrix_weights(config) + scan_flops_per_token(config)
    return 3 * (config.n_layers * block + 2 * config.padded_vocab_size * config.d_model)


def _media_weights(config: ModelConfig) -> int:
    inputs = sum(features + 1 for features in (config.picture_features, config.sound_features) if features)
    return config.d_model * (inputs + (3 if inputs and config.readout == "width_feature" else 0))


def _block_matrix_weights(config: ModelConfig) -> int:
    return config.d_model * (sum(projection_sizes(config)) + config.d_inner + 3 * config.mlp_width)


def _small_mixer_weights(config: ModelConfig) -> int:
    inner, heads, rank = config.d_inner, config.n_heads, config.rank
    if config.mixer == "mamba2":
        return projection_sizes(config)[1] * (config.conv_width + 1) + 3 * heads + inner
    biases_and_norms = 2 * heads + 2 * config.d_state * (heads * rank + 1)
    return biases_and_norms + (3 * rank * inner if rank > 1 else 0) + (inner if config.out_norm else 0)
