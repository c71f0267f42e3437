"""The parameters, FLOPs, state and activation memory of a model. Each mixer states its own share.

Importing this module loads no torch, but counting does, because it builds one mixer of each kind.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

from trapezia.models.config import ModelConfig


def parameter_count(config: ModelConfig) -> int:
    """Count a model's parameters. A tied embedding counts once."""
    norms = config.d_model * (2 if config.mlp_width else 1)
    mixers = sum(_ask_mixer(config, layer, "count_parameters") for layer in range(config.n_layers))
    tables = config.padded_vocab_size * config.d_model * (1 if config.tie_embeddings else 2)
    blocks = mixers + config.n_layers * (_mlp_weights(config) + norms)
    return blocks + tables + config.d_model + _media_weights(config)


def matrix_parameter_count(config: ModelConfig) -> int:
    """Count the weights of the blocks' linear layers."""
    mixers = sum(_ask_mixer(config, layer, "count_matrix_parameters") for layer in range(config.n_layers))
    return mixers + config.n_layers * _mlp_weights(config)


def training_flops_per_token(config: ModelConfig, context: int = 0, *, recomputed: bool = False) -> int:
    """Count the forward and backward FLOPs of the mean token in a row of `context` tokens.

    That is three times the forward products, or four times in blocks that are `recomputed`.
    """
    mixers = sum(_ask_mixer(config, layer, "count_flops", context) for layer in range(config.n_layers))
    blocks = mixers + 2 * config.n_layers * _mlp_weights(config)
    return (3 + recomputed) * blocks + 6 * config.padded_vocab_size * config.d_model


def state_size(config: ModelConfig, context: int, layers: Iterable[int] | None = None) -> int | None:
    """Count the numbers that a row carries after `context` tokens. None if a mixer does not state its own."""
    layers = range(config.n_layers) if layers is None else layers
    sizes = [_ask_mixer(config, layer, "count_state", context) for layer in layers]
    return None if None in sizes else sum(sizes)


def block_bytes_per_token(
    config: ModelConfig, layer: int, *, context: int, width: int, device: str, resets: bool
) -> int:
    """Count the bytes that one token keeps in a block for the backward pass, less a scan's snapshots.

    The keyword arguments are the fields of `TrainingSetup`.
    """
    from trapezia.models.mixer_base import TrainingSetup

    setup = TrainingSetup(context, width, device, resets)
    norm = setup.norm_bytes * config.d_model
    mlp = norm + 4 * width * config.mlp_width if config.mlp_width else 0
    return norm + _ask_mixer(config, layer, "count_activation_bytes", setup) + mlp


def _mlp_weights(config: ModelConfig) -> int:
    return 3 * config.d_model * config.mlp_width


def _media_weights(config: ModelConfig) -> int:
    inputs = sum(features + 1 for features in (config.picture_features, config.sound_features) if features)
    return config.d_model * (inputs + (3 if inputs and config.readout == "width_feature" else 0))


def _ask_mixer(config: ModelConfig, layer: int, method: str, *arguments: Any) -> int:
    """Call one of `Mixer`'s counting methods on a layer's mixer. Layers of one kind share the answer."""
    first = next(n for n in range(config.n_layers) if config.layer_spec(n) == config.layer_spec(layer))
    return _count(config, first, method, *arguments)


@cache
def _count(config: ModelConfig, layer: int, method: str, *arguments: Any) -> int:
    import torch

    from trapezia.models.mixer_base import Mixer, build_mixer

    with torch.device("meta"):
        mixer = build_mixer(config, layer)
    # A plain nn.Module states nothing, and gets the base class's estimates.
    return getattr(type(mixer) if isinstance(mixer, Mixer) else Mixer, method)(mixer, *arguments)
