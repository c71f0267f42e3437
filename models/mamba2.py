"""The Mamba-2 mixer: the same scan with λ = 1, no bias and no rotation, after a convolution."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from trapezia.kernels.contract import ScanInputs, ScanState
from trapezia.kernels.linear import Linear
from trapezia.models.config import ModelConfig
from trapezia.models.convolution import CausalConvolution
from trapezia.models.costs import projection_sizes
from trapezia.models.intervention import Scan
from trapezia.models.layers import RMSNorm, reset_dt_bias, widened
from trapezia.models.media import Placement, placed

INITIAL_DECAY_RATES = (1.0, 16.0)


class Mamba2State(NamedTuple):
    history: Tensor  # (b, conv_width − 1, channels), the convolution's last inputs
    scan: ScanState


class Mamba2(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        config = replace(config, mixer="mamba2", mixer_options={})  # a subclass has another name
        self.config, self.sizes = config, projection_sizes(config)
        self.in_proj = Linear(config.d_model, sum(self.sizes))
        self.conv1d = CausalConvolution(self.sizes[1], config.conv_width)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(config.n_heads)) for _ in range(3))
        self.norm = RMSNorm(config.d_inner)
        self.out_proj = Linear(config.d_inner, config.d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        reset_dt_bias(self.dt_bias)
        self.A_log.uniform_(*INITIAL_DECAY_RATES).log_()
        self.D.fill_(1)

    def forward(
        self,
        hidden: Tensor,
        state: Mamba2State | None,
        resets: Tensor | None,
        scan: Scan,
        placement: Placement | None = None,
    ) -> tuple[Tensor, Mamba2State]:
        """(b, l, d_model) in and out."""
        config = self.config
        history, scan_state = state or (None, None)
        z, mixed, dt = self.in_proj(hidden).split(self.sizes, dim=-1)
        mixed, history = self.conv1d(mixed, history, resets)
        x, B, C = mixed.split([config.d_inner, *[config.n_groups * config.d_state] * 2], dim=-1)
        heads, keys = (config.n_heads, config.head_dim), (1, config.n_groups, config.d_state)
        dt = softplus(widened(dt) + self.dt_bias)
        inputs = ScanInputs(
            x=x.unflatten(-1, heads),
            B=B.unflatten(-1, keys),
            C=C.unflatten(-1, keys),
            dt=dt,
            log_decay=-widened(self.A_log).exp() * dt,
            trapezoid=torch.ones_like(dt),
            D=self.D,
            z=z.unflatten(-1, heads),
            resets=resets,
        )
        y, scan_state = scan(placed(config, inputs, placement), scan_state)
        return self.out_proj(self.norm(y.flatten(-2))), Mamba2State(history, scan_state)
