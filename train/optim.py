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
from torch import Tensor

from trapezia.errors import UserError
from trapezia.models.initialise import list_decayed_weights
from trapezia.models.language_model import LanguageModel
from trapezia.train.config import OptimizerConfig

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
    """

    build: Callable[..., torch.optim.Optimizer]
    state_size: float = 2
    elementwise: bool = False
    init_state: Callable[[Tensor], dict[str, Any]] | None = None


def build_adamw(groups: ParamGroups, config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


def init_adamw_state(weight: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), device=weight.device)
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


OPTIMIZERS = {
    "adamw": OptimizerSpec(build_adamw, state_size=2, elementwise=True, init_state=init_adamw_state),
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
    return spec


def build_optimizer(model: LanguageModel, config: OptimizerConfig) -> torch.optim.Optimizer:
    """Build the configured optimiser over two groups of weights: those that decay, and the rest."""
    projection_names = list_decayed_weights(model)
    decayed: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in model.named_parameters():
        decays = name in projection_names if config.decayed == "projections" else weight.ndim >= 2
        (decayed if decays else others).append(weight)
    groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": others, "weight_decay": 0.0},
    ]
    return find_optimizer(config).build(groups, config, **config.options)
