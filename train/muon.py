"""Muon for the matrices of the blocks, and AdamW for all other weights.

Muon orthogonalises a matrix's momentum, so every row's update depends on every other row. A fused projection
is therefore split into the projections that it stacks, and each is updated as a matrix of its own. The
angles are one such part of Mamba-3's `in_proj`, so an arm without them treats all that it shares alike.
"""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from trapezia.config import build_config, parse_settings
from trapezia.settings import setting
from trapezia.train.config import OptimizerConfig


@dataclass(frozen=True)
class MuonOptions:
    """What `optimizer.options` may hold, under the names that `torch.optim.Muon` uses."""

    momentum: float = setting(0.95, "The decay rate of the momentum.", ge=0, lt=1)
    nesterov: bool = setting(True, "Use Nesterov's momentum.")
    ns_steps: int = setting(5, "The number of Newton-Schulz iterations.", gt=0, lt=100)


def parse_muon_options(options: dict[str, Any]) -> MuonOptions:
    return build_config(MuonOptions, parse_settings(MuonOptions, options, "optimizer.options."))


def init_adamw_state(weight: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), device=weight.device)
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}


class Muon(torch.optim.Optimizer):
    """Holds the state by whole weight, and leaves each update to torch's Muon and AdamW.

    The last of the `groups` holds the matrices, and under `rows` the sizes of each one's parts. The update of
    each part is scaled to an RMS of about 0.2, as AdamW's typically has, so that one learning rate and one
    weight decay serve both.
    """

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig, **options: Any) -> None:
        super().__init__(groups, {"lr": config.lr, "betas": config.betas, "eps": config.eps, "fused": True})
        self._options = asdict(parse_muon_options(options))
        # The state is made now, so that no later step needs more memory than the first.
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.requires_grad):
                self.state[weight] = (
                    {"momentum_buffer": torch.zeros_like(weight)}
                    if "rows" in group
                    else init_adamw_state(weight)
                )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # torch's optimisers are made anew, because loading a checkpoint replaces the groups and the state.
        *others, matrices = self.param_groups
        adamw = torch.optim.AdamW([dict(group) for group in others], fused=True)
        adamw.state = self.state
        adamw.step()
        if parts := self._split(matrices):
            muon = torch.optim.Muon(
                list(parts),
                lr=matrices["lr"],
                weight_decay=matrices["weight_decay"],
                adjust_lr_fn="match_rms_adamw",
                **self._options,
            )
            muon.state.update(parts)
            muon.step()

    def _split(self, group: dict[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
        """Return views of the parts of each matrix that has a gradient, each with its part of the state."""
        parts = {}
        for weight, rows in zip(group["params"], group["rows"], strict=True):
            if weight.grad is not None:
                whole = weight.detach(), weight.grad, self.state[weight]["momentum_buffer"]
                for part, grad, momentum in zip(*(each.split(rows) for each in whole), strict=True):
                    part.grad = grad
                    parts[part] = {"momentum_buffer": momentum}
        return parts
