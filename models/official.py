"""The checkpoint layout of mamba-ssm, to and from ours.

The names are the same. Official SISO models pair coordinates (2i, 2i + 1) where the kernels pair
(i, i + N/2), which is only a reordering of the rows that make B and C.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from trapezia.console import log, warn
from trapezia.errors import UserError
from trapezia.models.config import ModelConfig
from trapezia.models.mamba3 import projection_sizes

# Official key: our field, and the official default.
MODEL_KEYS: dict[str, tuple[str, Any]] = {
    "d_model": ("d_model", 2560),
    "d_intermediate": ("d_mlp", 0),
    "n_layer": ("n_layers", 64),
    "vocab_size": ("vocab_size", 50277),
    "pad_vocab_size_multiple": ("vocab_multiple", 8),
    "tie_embeddings": ("tie_embeddings", True),
}
_SHAPE_KEYS: dict[str, tuple[str, Any]] = {
    "d_state": ("d_state", 128),
    "expand": ("expand", 2),
    "headdim": ("head_dim", 64),
    "ngroups": ("n_groups", 1),
}
MIXER_KEYS: dict[str, dict[str, tuple[str, Any]]] = {
    "mamba2": {**_SHAPE_KEYS, "d_conv": ("conv_width", 4)},
    "mamba3": {
        **_SHAPE_KEYS,
        "rope_fraction": ("rope_fraction", 0.5),
        "A_floor": ("decay_floor", 1e-4),
        "is_outproj_norm": ("out_norm", False),
        # Our own key, which upstream ignores: its checkpoints do not record their activation.
        "decay_activation": ("decay_activation", "heavy_tail"),
    },
}
# Settings that change the function without changing any tensor's shape.
FIXED_MIXER_KEYS = {"norm_before_gate": False, "dt_limit": [0.0, float("inf")]}


def import_config(fields: dict[str, Any]) -> ModelConfig:
    """Convert the fields of an official config.json."""
    ssm = fields.get("ssm_cfg", {})
    mixer = str(ssm.get("layer")).lower()
    if mixer not in MIXER_KEYS:
        raise UserError(f"ssm_cfg.layer is {ssm.get('layer')}; only Mamba3 and Mamba2 models are supported.")
    if fields.get("attn_layer_idx") or not fields.get("rms_norm", True):
        raise UserError("Official models with attention layers or LayerNorm are not supported.")
    for key, value in FIXED_MIXER_KEYS.items():
        if ssm.get(key, value) != value:
            raise UserError(f"ssm_cfg.{key} is {ssm[key]}; only {value} is supported.")
    settings = {field: fields.get(key, default) for key, (field, default) in MODEL_KEYS.items()}
    settings |= {field: ssm.get(key, default) for key, (field, default) in MIXER_KEYS[mixer].items()}
    settings |= {"mixer": mixer, "mimo_rank": ssm.get("mimo_rank", 4) if ssm.get("is_mimo") else 1}
    return _check_expressible(ModelConfig(**settings))


def export_config(config: ModelConfig) -> dict[str, Any]:
    """Make the fields of an official config.json."""
    config = _with_official_fraction(_check_expressible(config))
    ssm = {key: getattr(config, field) for key, (field, _) in MIXER_KEYS[config.mixer].items()}
    if config.mixer == "mamba3":
        ssm |= {"is_mimo": config.rank > 1, "mimo_rank": config.rank, "chunk_size": max(64 // config.rank, 1)}
    return {
        **{key: getattr(config, field) for key, (field, _) in MODEL_KEYS.items()},
        "ssm_cfg": {"layer": config.mixer.capitalize(), **ssm},
        "attn_layer_idx": [],
        "attn_cfg": {},
        "rms_norm": True,
        "residual_in_fp32": True,
        "fused_add_norm": True,
    }


def import_weights(config: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return _reorder_pairs(config, weights, _evens_then_odds(config.d_state))


def export_weights(config: ModelConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert weights for mamba-ssm. Pairs that must rotate there, and do not here, get zero angles."""
    weights = _reorder_pairs(config, weights, _evens_then_odds(config.d_state).argsort())
    extra = _with_official_fraction(config).rotary_pairs - config.rotary_pairs
    return {
        name: pad(tensor, (0, 0, 0, extra)) if name.endswith("in_proj.weight") else tensor
        for name, tensor in weights.items()
    }


def check_decay_activation(config: ModelConfig) -> None:
    """Refuse a model that mamba-ssm would load without an error, and then run as another function."""
    if config.mixer == "mamba3" and config.decay_activation != "heavy_tail":
        raise UserError(
            f"model.decay_activation is {config.decay_activation}, and mamba-ssm would run the model with "
            "heavy_tail, which gives other logits.",
            "Export with --format transformers. If your mamba-ssm uses softplus, pass --allow_softplus.",
        )


def explain_loading(config: ModelConfig) -> None:
    """Tell the user which mamba-ssm loads an exported model."""
    if config.mixer == "mamba3" and config.decay_activation == "heavy_tail":
        log("To load this, install mamba-ssm from its repository: its 2.3.2.post1 builds no Mamba-3 model.")


def warn_of_assumed_activation(config: ModelConfig, fields: dict[str, Any], path: Path) -> None:
    """Say that the decay activation is assumed, unless the `fields` of the config at `path` state it."""
    if config.mixer == "mamba3" and "decay_activation" not in fields["ssm_cfg"]:
        warn(
            f"{path} does not record the decay activation. Assuming heavy_tail, as in mamba-ssm's repository "
            "since June 2026; earlier code and its release 2.3.2.post1 use softplus. To state it, add "
            '"decay_activation": "heavy_tail" or "softplus" to ssm_cfg.'
        )


def _check_expressible(config: ModelConfig) -> ModelConfig:
    if config.layer_pattern:
        raise UserError("The official format has no model.layer_pattern. Export with --format transformers.")
    if config.attention_layers or config.mixer not in MIXER_KEYS:
        raise UserError("The official format holds only Mamba layers. Export with --format transformers.")
    if config.takes_media or (config.media_pairs and not config.media_bias):
        raise UserError("mamba-ssm has no form for a model that takes media.")
    if config.dynamics != "rotary":
        raise UserError(f"mamba-ssm has no {config.dynamics} mixer. Export with --format transformers.")
    if config.mixer == "mamba2" and config.n_groups > 1:
        raise UserError("mamba-ssm normalises each group of a Mamba-2 apart; only one group is supported.")
    return config


def _with_official_fraction(config: ModelConfig) -> ModelConfig:
    return replace(config, rope_fraction=0.5 if config.rope_fraction <= 0.5 else 1.0)


def _evens_then_odds(size: int) -> Tensor:
    return torch.arange(size).view(-1, 2).T.flatten()


def _reorder_pairs(config: ModelConfig, weights: dict[str, Tensor], order: Tensor) -> dict[str, Tensor]:
    if config.mixer != "mamba3" or config.rank > 1:
        return weights

    def reorder(name: str, tensor: Tensor) -> Tensor:
        if name.endswith(("B_bias", "C_bias", "B_norm.weight", "C_norm.weight")):
            return tensor[..., order]
        if not name.endswith("in_proj.weight"):
            return tensor
        z, x, *keys = tensor.split(projection_sizes(config))
        B, C = (rows.unflatten(0, (-1, config.d_state))[:, order].flatten(0, 1) for rows in keys[:2])
        return torch.cat([z, x, B, C, *keys[2:]])

    return {name: reorder(name, tensor) for name, tensor in weights.items()}
