"""The optimisers that `optimizer.name` chooses among, and which weights decay.

To add one, write a function such as `build_adamw` in a file of its own, and give it a line in `OPTIMIZERS`.
The engine does the rest for any `torch.optim.Optimizer`: it sets the learning rate of `schedule.py`, clips
the gradients, skips non-finite steps, and saves and restores the state.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trapezia.errors import UserError
from trapezia.models.config import ModelConfig
from trapezia.models.costs import matrix_parameter_count, parameter_count
from trapezia.models.initialise import list_decayed_weights
from trapezia.models.language_model import LanguageModel
from trapezia.models.mixer_base import Mixer
from trapezia.train.config import OptimizerConfig
from trapezia.train.muon import Muon, init_adamw_state, parse_muon_options

ParamGroups = list[dict[str, Any]]


@dataclass(frozen=True)
class OptimizerSpec:
    """How to build an optimiser, and what the engine and `trapezia plan` need to know about it.

    Attributes:
        build: Is called as `build(groups, config, **config.options)`. The first parameter group holds the
            weights that decay, and the second the rest.
        state_size: Floats of state for each float of the weights, for estimates of memory and disk.
        elementwise: Whether each element of a weight is updated on its own, as in Adam. ZeRO flattens and
            shards the weights, so any other optimiser, such as Muon, runs only at ZeRO stage 0.
        init_state: Makes one weight's state before the first step, so that no later step needs more memory
            than the first. Without it, the optimiser makes its state during its first update.
        matrix_state_size: If set, the blocks' matrices have this much state, and come in a third group. Its
            `rows` lists for each matrix the sizes of the projections that it stacks.
        check_options: Refuses bad `optimizer.options`, before a run is queued.
    """

    build: Callable[..., torch.optim.Optimizer]
    state_size: float = 2
    elementwise: bool = False
    init_state: Callable[[Tensor], dict[str, Any]] | None = None
    matrix_state_size: float | None = None
    check_options: Callable[[dict[str, Any]], Any] | None = None

    def count_state(self, model: ModelConfig) -> float:
        """Count the floats of state for a whole model."""
        floats = self.state_size * parameter_count(model)
        if self.matrix_state_size is None:
            return floats
        return floats + (self.matrix_state_size - self.state_size) * matrix_parameter_count(model)


def build_adamw(groups: ParamGroups, config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


OPTIMIZERS = {
    "adamw": OptimizerSpec(build_adamw, state_size=2, elementwise=True, init_state=init_adamw_state),
    "muon": OptimizerSpec(Muon, state_size=2, matrix_state_size=1, check_options=parse_muon_options),
}


def find_optimizer(config: OptimizerConfig) -> OptimizerSpec:
    """Look up the optimiser that the config names, and check that it takes the config's options."""
    if config.name not in OPTIMIZERS:
        raise UserError(f"optimizer.name is {config.name}, and must be one of: {', '.join(OPTIMIZERS)}.")
    spec = OPTIMIZERS[config.name]
    try:
        inspect.signature(spec.build).bind([], config, **config.options)
    except TypeError as error:
        raise UserError(f"optimizer.options does not suit {config.name}: {error}.") from error
    if spec.check_options is not None:
        spec.check_options(config.options)
    return spec


def build_optimizer(model: LanguageModel, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Build the configured optimiser over the weights that decay, the rest, and perhaps the matrices."""
    spec = find_optimizer(config)
    matrices = {} if spec.matrix_state_size is None else list_block_matrices(model)
    decayed, others = (
        [weight for weight in group.values() if weight not in matrices]
        for group in split_by_decay(model, config)
    )
    groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    if spec.matrix_state_size is not None:
        groups.append({**groups[0], "params": list(matrices), "rows": list(matrices.values())})
    return spec.build(groups, config, **config.options)


def split_by_decay(
    model: LanguageModel, config: OptimizerConfig
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Give the weights that decay and those that do not, each by name."""
    projection_names = list_decayed_weights(model)
    decayed: dict[str, Tensor] = {}
    others: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        decays = name in projection_names if config.decayed == "projections" else weight.ndim >= 2
        (decayed if decays else others)[name] = weight
    return decayed, others


def list_block_matrices(model: LanguageModel) -> dict[Tensor, list[int]]:
    """Find the weight of each linear layer in the blocks, with the rows of each projection that it stacks."""
    modules = list(model.backbone.layers.modules())
    matrices: dict[Tensor, list[int]] = {
        each.weight: [each.out_features] for each in modules if isinstance(each, nn.Linear)
    }
    for module in modules:
        # A plain nn.Module states nothing, and may be a copy of a built-in mixer.
        list_fused = getattr(type(module), "list_fused_projections", Mixer.list_fused_projections)
        for linear, rows in list_fused(module).items():
            matrices[linear.weight] = [count for count in rows if count]
    return matrices
