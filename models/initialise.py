"""Initial weights, paired across the arms of a study."""

import hashlib
import math

import torch
from torch import nn

from trapezia.models.config import ModelConfig
from trapezia.models.language_model import LanguageModel
from trapezia.models.layers import inverse_softplus
from trapezia.models.mixer import MIXERS
from trapezia.models.mixer_base import Mixer, ScanMixer, build_mixer, import_mixer

RESIDUAL_PROJECTIONS = ("out_proj", "fc2")
# A plain nn.Module states no decayed weights. These are the names that they have in a copy of a built-in one.
USUAL_DECAYED_WEIGHTS = ("_proj.weight", "fc1.weight", "fc2.weight", "mimo_x", "mimo_z", "mimo_o")


@torch.no_grad()
def build_model(config: ModelConfig, seed: int, backend: str = "chunked") -> LanguageModel:
    """Build a new model on the CPU.

    Each module draws from a stream keyed by the seed and its own name. So two configs with one seed
    agree in every weight that they share, whatever else they add or leave out.
    """
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = LanguageModel(config, backend)
        blocks = model.backbone.layers
        constructed = [layer for layer in range(config.n_layers) if not config.layer_spec(layer).meta_init]
        for layer in constructed:
            blocks[layer].mixer = nn.Identity()  # until its constructor has run on its own stream
        model.to_empty(device="cpu").tie_weights()
        for name, module in model.named_modules():
            if module is not model.lm_head or not config.tie_embeddings:
                _reset(module, config, seed, name)
        for layer in constructed:
            blocks[layer].mixer = _construct_mixer(config, seed, layer)
    return model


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


def _construct_mixer(config: ModelConfig, seed: int, layer: int) -> nn.Module:
    """Build a mixer whose constructor sets its weights.

    If it subclasses a built-in mixer, the weights that it leaves as inherited start equal to that mixer's.
    """
    name = f"backbone.layers.{layer}.mixer"
    _start_stream(seed, name)
    mixer = build_mixer(config, layer)
    parents = (import_mixer(spec) for spec in MIXERS.values() if spec.meta_init)
    for parent in (kind for kind in parents if isinstance(mixer, kind)):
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
    """Start every head of a scan near this Δ and this decay rate. None leaves that one as it is."""
    for block in model.backbone.layers:
        if not isinstance(mixer := block.mixer, ScanMixer):
            continue
        if step is not None:
            mixer.dt_bias.fill_(inverse_softplus(step))
        if decay is not None:
            mixer.set_decay_rate(decay, block.get_submodule("norm")(model.backbone.embedding.weight))


def list_decayed_weights(model: LanguageModel) -> set[str]:
    """Name the weights that weight decay acts on: those of linear layers, and those that the mixers state.

    That leaves out the embedding, with a head that is tied to it, and all gains and biases.
    """
    names = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    for layer in range(model.config.n_layers):
        mixer = model.get_submodule(prefix := f"backbone.layers.{layer}.mixer")
        stated = mixer.decayed_weights if isinstance(mixer, Mixer) else USUAL_DECAYED_WEIGHTS
        names |= {name for name, _ in mixer.named_parameters(prefix) if name.endswith(stated)}
    return names & dict(model.named_parameters()).keys()
