"""Initial weights, paired across the arms of a study."""

import hashlib
import math

import torch
from torch import nn

from trapezia.models.config import ModelConfig
from trapezia.models.language_model import MIXERS, Block, LanguageModel
from trapezia.models.mamba2 import Mamba2
from trapezia.models.mamba3 import Mamba3
from trapezia.models.own_mixers import own_mixer

RESIDUAL_PROJECTIONS = ("out_proj", "fc2")
DECAYED = ("_proj.weight", "fc1.weight", "fc2.weight", "mimo_x", "mimo_z", "mimo_o")


@torch.no_grad()
def build_model(config: ModelConfig, seed: int, backend: str = "chunked") -> LanguageModel:
    """A new model on the CPU.

    Each module draws from a stream keyed by the seed and its own name. So two configs with one seed
    agree in every weight that they share, whatever else they add or leave out.
    """
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = LanguageModel(config, backend)
        own = {name: block for name, block in model.named_modules() if _has_own_mixer(block)}
        for block in own.values():
            block.mixer = nn.Identity()  # until its constructor has run on its own stream
        model.to_empty(device="cpu").tie_weights()
        for name, module in model.named_modules():
            if module is not model.lm_head or not config.tie_embeddings:
                _reset(module, config, seed, name)
        for name, block in own.items():
            block.mixer = _initial_own_mixer(config, seed, f"{name}.mixer")
    return model


def _has_own_mixer(module: nn.Module) -> bool:
    return isinstance(module, Block) and module.has_own_mixer


def _start_stream(seed: int, name: str) -> None:
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest[:4], "little"))


def _reset(module: nn.Module, config: ModelConfig, seed: int, name: str) -> None:
    if hasattr(module, "reset_parameters"):
        _start_stream(seed, name)
        reset_module(module, config, name)


@torch.no_grad()
def reset_module(module: nn.Module, config: ModelConfig, name: str) -> None:
    """Draw the initial values of a module's own weights, and not its children's, from torch's generator."""
    if (reset := getattr(module, "reset_parameters", None)) is not None:
        reset()
        if name.endswith(RESIDUAL_PROJECTIONS):
            module.get_parameter("weight").div_(math.sqrt(config.n_layers))


def _initial_own_mixer(config: ModelConfig, seed: int, name: str) -> nn.Module:
    """With the weights that its constructor gives it.

    Those that a subclass of one of ours leaves as it inherited them are paired with that mixer's.
    """
    _start_stream(seed, name)
    mixer = own_mixer(config)
    for parent in (kind for kind in MIXERS.values() if isinstance(mixer, kind)):
        _start_stream(seed, name)
        plain, weights = parent(config), dict(mixer.named_parameters())
        inherited = [
            (weights[key], weight)
            for key, weight in plain.named_parameters()
            if key in weights and torch.equal(weights[key], weight)
        ]
        for inner, module in plain.named_modules(prefix=name):
            _reset(module, config, seed, inner)
        for weight, paired in inherited:
            weight.copy_(paired)
    return mixer


@torch.no_grad()
def start_with_long_memory(model: LanguageModel, step: float | None, decay: float | None) -> None:
    """Start every head of a Mamba near this Δ and this decay rate; None leaves one as it is.

    Mamba-3's decay has no bias, so its rows are solved for. That is exact in the first layer if the
    vocabulary is no larger than the model's width.
    """
    config = model.config
    for block in model.backbone.layers:
        if not isinstance(mixer := block.mixer, Mamba3 | Mamba2):
            continue
        if step is not None:
            mixer.dt_bias.fill_(_inverse_softplus(step))
        if decay is not None and isinstance(mixer, Mamba2):
            mixer.A_log.fill_(math.log(decay))
        elif decay is not None:
            heavy_tail = decay - 1 if decay >= 1 else 1 - 1 / decay
            wanted = heavy_tail if config.decay_activation == "heavy_tail" else _inverse_softplus(decay)
            symbols = block.get_submodule("norm")(model.backbone.embedding.weight)
            decay_rows = mixer.in_proj.weight.split(mixer.sizes)[5]
            decay_rows.copy_(wanted * torch.linalg.pinv(symbols).sum(1))


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))


def is_decayed(parameter_name: str) -> bool:
    """Weight decay acts on the projections, and not on the embedding, gains or biases."""
    return parameter_name.endswith((*DECAYED, "lm_head.weight"))


def projections(model: LanguageModel) -> set[str]:
    """The names of the weights that decay: ours, and those of any linear layer in a user's mixer."""
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    return {name for name, _ in model.named_parameters() if name in linear or is_decayed(name)}
