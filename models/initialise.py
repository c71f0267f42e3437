"""Initial weights, paired across the arms of a study."""

import hashlib
import math
from typing import Any

import torch

from trapezia.models.config import ModelConfig
from trapezia.models.costs import projection_sizes
from trapezia.models.language_model import LanguageModel

RESIDUAL_PROJECTIONS = ("out_proj", "fc2")
DECAYED = ("_proj.weight", "fc1.weight", "fc2.weight", "mimo_x", "mimo_z", "mimo_o")


@torch.no_grad()
def build_model(config: ModelConfig, seed: int, backend: str = "chunked") -> LanguageModel:
    """A new model on the CPU.

    Each module draws from a stream keyed by the seed and its own name. So two configs with one seed
    agree in every weight that they share, whatever else they add or leave out.
    """
    with torch.device("meta"):
        model = LanguageModel(config, backend)
    model.to_empty(device="cpu").tie_weights()
    with torch.random.fork_rng(devices=[]):
        for name, module in model.named_modules():
            reset = getattr(module, "reset_parameters", None)
            if reset is None or (module is model.lm_head and config.tie_embeddings):
                continue
            digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
            torch.default_generator.manual_seed(int.from_bytes(digest[:4], "little"))
            reset()
            if name.endswith(RESIDUAL_PROJECTIONS):
                module.get_parameter("weight").div_(math.sqrt(config.n_layers))
    return model


@torch.no_grad()
def start_with_long_memory(model: LanguageModel, step: float | None, decay: float | None) -> None:
    """Start every head near this Δ and this decay rate; None leaves one as it is.

    Mamba-3's decay has no bias, so its rows are solved for. That is exact in the first layer if the
    vocabulary is no larger than the model's width.
    """
    config = model.config
    for block in model.backbone.layers:
        mixer: Any = block.mixer
        if step is not None:
            mixer.dt_bias.fill_(_inverse_softplus(step))
        if decay is not None and config.mixer == "mamba2":
            mixer.A_log.fill_(math.log(decay))
        elif decay is not None:
            heavy_tail = decay - 1 if decay >= 1 else 1 - 1 / decay
            wanted = heavy_tail if config.decay_activation == "heavy_tail" else _inverse_softplus(decay)
            symbols = block.get_submodule("norm")(model.backbone.embedding.weight)
            decay_rows = mixer.in_proj.weight.split(projection_sizes(config))[5]
            decay_rows.copy_(wanted * torch.linalg.pinv(symbols).sum(1))


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))


def is_decayed(parameter_name: str) -> bool:
    """Weight decay acts on the projections, and not on the embedding, gains or biases."""
    return parameter_name.endswith((*DECAYED, "lm_head.weight"))
