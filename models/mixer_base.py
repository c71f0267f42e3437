"""The base classes of mixers, through which each states its own costs, and the building of one."""

import inspect
import math
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from trapezia.errors import UserError
from trapezia.models.config import ModelConfig
from trapezia.models.mixer import MixerSpec
from trapezia.models.own_mixers import mixer_class

FP32_BYTES = 4
NOMINAL_CHUNK = 64  # A scan's FLOPs are counted at this chunk size, whichever a backend uses.
INITIAL_STEPS = (1e-3, 1e-1)


class TrainingSetup(NamedTuple):
    """What decides the memory that a layer keeps for its backward pass."""

    context: int  # tokens in a row
    width: int  # bytes of one activation: 2 under bf16, 4 under fp32
    device: str  # "cpu" or "cuda"
    resets: bool  # whether a row may hold several documents

    @property
    def norm_bytes(self) -> int:
        """Bytes a channel that a norm keeps: its fp32 input, its output and, unless fused, a temporary."""
        return FP32_BYTES + self.width + (FP32_BYTES if self.device == "cpu" else 0)


class Mixer(nn.Module):
    """The part of a block that mixes information between tokens.

    The constructor takes the `ModelConfig`. A subclass defines

        def forward(self, hidden, state, resets, scan, placement=None):
            return output, state

    hidden, output: (b, l, d_model).
    state: None at the start of a sequence, and then what the last call returned: tensors, batch first, in
        any nest of tuples, lists, dicts and dataclasses. The one that is given must not be changed.
    resets: None, or (b, l) bool, true at the tokens that must see nothing before them.
    scan: The scan of `kernels/contract.py` on the run's backend, behind any intervention.
    placement: Where the media tokens lie, or None. A mixer for text alone may leave this argument out.

    The costs below are estimated from the weights. A subclass overrides those that it knows better.
    """

    # The weights that decay besides those of linear layers, by the ends of their names.
    decayed_weights: ClassVar[tuple[str, ...]] = ()

    def count_parameters(self: nn.Module) -> int:
        return sum(weight.numel() for weight in self.parameters())

    def count_matrix_parameters(self: nn.Module) -> int:
        """Count the weights of the linear layers, without their biases."""
        weights = {each.weight for each in self.modules() if isinstance(each, nn.Linear)}
        return sum(weight.numel() for weight in weights)

    def list_fused_projections(self: nn.Module) -> dict[nn.Linear, list[int]]:
        """Give the rows of each projection in a linear layer that stacks several. Muon treats them apart.

        By default that is `in_proj`, if the mixer has `sizes` that add up to its rows.
        """
        fused, sizes = getattr(self, "in_proj", None), getattr(self, "sizes", None)
        if (
            isinstance(fused, nn.Linear)
            and isinstance(sizes, list | tuple)
            and sum(sizes) == len(fused.weight)
        ):
            return {fused: list(sizes)}
        return {}

    def count_flops(self: nn.Module, context: int) -> int:
        """Count the forward FLOPs of the mean token in a row of `context` tokens."""
        return 2 * sum(weight.numel() for weight in self.parameters() if weight.ndim == 2)

    def count_activation_bytes(self: nn.Module, setup: TrainingSetup) -> int:
        """Count the bytes that one token keeps for the backward pass, apart from a scan's snapshots."""
        # Each matrix has an input and an output, and as much again is allowed for what lies between them.
        return 2 * setup.width * sum(sum(weight.shape) for weight in self.parameters() if weight.ndim == 2)

    def count_state(self: nn.Module, context: int) -> int | None:
        """Count the numbers that a row must carry after `context` tokens. None means unknown."""
        return None


class ScanMixer(Mixer):
    """A mixer that calls the scan once, at the config's shapes, with Δ = softplus(input + `dt_bias`)."""

    config: ModelConfig
    dt_bias: Tensor  # (H,)

    def count_flops(self, context: int) -> int:
        return super().count_flops(context) + scan_flops_per_token(self.config)

    def reset_dt_bias(self) -> None:
        draw_dt_bias(self.dt_bias)

    def set_decay_rate(self, rate: float, inputs: Tensor) -> None:
        """Make every head decay at about `rate` on these (n, d_model) inputs, for `task.initial_decay`."""
        raise UserError(f"{type(self).__name__} cannot set its decay rate. Set task.initial_decay to null.")

    @torch.no_grad()
    def vary_heads(self, steps: Tensor) -> None:
        """Give the heads different weights, and the (H,) `steps` as their Δ, for the trial of a backend."""
        # Most weights start at a constant, which would hide a kernel that confuses heads or ranks.
        for weight in self.parameters(recurse=False):
            weight.mul_(1 + torch.randn_like(weight) / 2)
        self.dt_bias.copy_(steps.expm1().log())


@torch.no_grad()
def draw_dt_bias(dt_bias: Tensor) -> None:
    """Set the bias so that each head's Δ is log-uniform in `INITIAL_STEPS`."""
    dt_bias.uniform_(*map(math.log, INITIAL_STEPS)).exp_().expm1_().log_()


def scan_flops_per_token(config: ModelConfig) -> int:
    """Count the forward FLOPs of one layer's scan."""
    N, P = config.d_state, config.head_dim
    return config.n_heads * config.rank * (2 * NOMINAL_CHUNK * (N + P) + 4 * N * P)


def import_mixer(spec: MixerSpec) -> type[nn.Module]:
    """Import a mixer's class. A user's may be any `nn.Module` with the `forward` of a `Mixer`."""
    if spec.is_own:
        return mixer_class(spec.path)
    module, _, name = spec.path.partition(":")
    return getattr(import_module(module), name)


def build_mixer(config: ModelConfig, layer: int = 0) -> nn.Module:
    """Build a layer's mixer. Unless it has `meta_init`, it gets real tensors even on the meta device."""
    name, spec = config.layer_mixer(layer), config.layer_spec(layer)
    if config.layer_pattern:  # The sizes that follow from a config are then this mixer's own.
        config = config.with_one_mixer(name)
    kind, options = import_mixer(spec), config.mixer_options if "mixer_options" in spec.keys else {}
    _check_signatures(kind, config, name, options)
    if spec.meta_init:
        return kind(config, **options)
    with torch.device("cpu"):
        return kind(config, **options)


def takes_placement(kind: type[nn.Module]) -> bool:
    """Whether a mixer's `forward` has the fifth argument, which says where media tokens lie."""
    try:
        inspect.signature(kind.forward).bind("self", "hidden", "state", "resets", "scan", "placement")
    except TypeError:
        return False
    return True


def _check_signatures(kind: type[nn.Module], config: ModelConfig, name: str, options: dict[str, Any]) -> None:
    try:
        inspect.signature(kind).bind(config, **options)
    except TypeError as error:
        raise UserError(
            f"{name} cannot be made from the config and model.mixer_options, {options}: {error}."
        ) from error
    if config.takes_media and config.readout != "index" and not takes_placement(kind):
        raise UserError(
            f"{name} would not know where a media token lies. Give its forward a fifth argument, "
            "placement=None, or set model.readout to index."
        )
