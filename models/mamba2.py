"""The Mamba-2 mixer: the same scan with λ = 1, no bias and no rotation, after a convolution."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, silu, softplus

from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.kernels.linear import Linear
from trapezia.models.config import ModelConfig
from trapezia.models.layers import RMSNorm, upcast
from trapezia.models.media import Placement, placed
from trapezia.models.mixer_base import FP32_BYTES, ScanMixer, TrainingSetup

try:
    from causal_conv1d import causal_conv1d_fn
except ImportError:
    causal_conv1d_fn = None

INITIAL_DECAY_RATES = (1.0, 16.0)


class Mamba2State(NamedTuple):
    history: Tensor  # (b, conv_width − 1, channels), the convolution's last inputs
    scan: ScanState


class Mamba2(ScanMixer):
    """A selective state-space layer whose heads each have one learned decay rate.

    x, B and C pass through a short causal convolution. Each of H heads keeps a (P, N) state.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # A user's subclass has another name, under which the config would have Mamba-3's rank and pairs.
        self.config = config = config.with_one_mixer("mamba2")
        inner, keys = config.d_inner, config.n_groups * config.d_state
        self.sizes = [inner, inner + 2 * keys, config.n_heads]  # z; x, B and C; Δ
        self.in_proj = Linear(config.d_model, sum(self.sizes))
        self.conv1d = CausalConvolution(self.sizes[1], config.conv_width)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(config.n_heads)) for _ in range(3))
        self.norm = RMSNorm(config.d_inner)
        self.out_proj = Linear(config.d_inner, config.d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.reset_dt_bias()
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
        """Mix (b, l, d_model) inputs, continuing from `state`. Return that shape, and the new state."""
        config = self.config
        history, scan_state = state or (None, None)
        z, mixed, dt = self.in_proj(hidden).split(self.sizes, dim=-1)
        mixed, history = self.conv1d(mixed, history, resets)
        x, B, C = mixed.split([config.d_inner, *[config.n_groups * config.d_state] * 2], dim=-1)
        heads, keys = (config.n_heads, config.head_dim), (1, config.n_groups, config.d_state)
        dt = softplus(upcast(dt) + self.dt_bias)
        inputs = ScanInputs(
            x=x.unflatten(-1, heads),
            B=B.unflatten(-1, keys),
            C=C.unflatten(-1, keys),
            dt=dt,
            log_decay=-upcast(self.A_log).exp() * dt,
            trapezoid=torch.ones_like(dt),
            D=self.D,
            z=z.unflatten(-1, heads),
            resets=resets,
        )
        y, scan_state = scan(placed(config, inputs, placement), scan_state)
        return self.out_proj(self.norm(y.flatten(-2))), Mamba2State(history, scan_state)

    def list_fused_projections(self) -> dict[nn.Linear, list[int]]:
        inner, keys = self.config.d_inner, self.config.n_groups * self.config.d_state
        return {self.in_proj: [inner, inner, keys, keys, *self.sizes[2:]]}  # z, x, B, C and Δ

    def set_decay_rate(self, rate: float, inputs: Tensor) -> None:
        self.A_log.fill_(math.log(rate))

    @torch.no_grad()
    def vary_heads(self, steps: Tensor) -> None:
        super().vary_heads(steps)
        self.A_log.zero_()  # At a rate of 16 the heads with a large Δ would keep nothing to check.

    def count_activation_bytes(self, setup: TrainingSetup) -> int:
        inner, width = self.config.d_inner, setup.width
        convolved = (FP32_BYTES + width) * self.sizes[1]
        return width * (sum(self.sizes) + inner) + convolved + (setup.norm_bytes + width) * inner

    def count_state(self, context: int) -> int:
        # With λ = 1 nothing reads the last key and value that the scan returns.
        return self.config.d_inner * self.config.d_state + (self.config.conv_width - 1) * self.sizes[1]


class CausalConvolution(nn.Module):
    """A depthwise causal convolution, with a carried history and document resets."""

    def __init__(self, channels: int, width: int, *, bias: bool = True) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.empty(channels, 1, width))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.weight, self.bias):
            if weight is not None:
                nn.init.uniform_(weight, -(self.width**-0.5), self.width**-0.5)

    def forward(self, x: Tensor, history: Tensor | None, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return SiLU of the convolution of (b, l, channels), and the last width − 1 inputs."""
        length, channels, past = x.shape[1], x.shape[2], self.width - 1
        padded = pad(x, (0, 0, past, 0)) if history is None else torch.cat([history.to(x.dtype), x], dim=1)
        leaving = padded[:, length:].clone()
        if resets is not None:
            document = pad(resets.cumsum(1), (past, 0)).unsqueeze(-1)
            leaving = leaving * (document[:, length:] == document[:, -1:])

        fused = causal_conv1d_fn is not None and x.is_cuda and 2 <= self.width <= 4 and channels % 8 == 0
        if fused and history is None:
            documents = None if resets is None else resets.cumsum(1, dtype=torch.int32)
            taps = self.weight.squeeze(1)
            y = causal_conv1d_fn(x.contiguous().mT, taps, self.bias, seq_idx=documents, activation="silu")
            return y.mT, leaving
        if resets is None:
            return silu(conv1d(padded.mT, self.weight, self.bias, groups=channels).mT.contiguous()), leaving
        y = self.weight.new_zeros(()) if self.bias is None else self.bias
        for tap in range(self.width):
            same_document = document[:, tap : tap + length] == document[:, past:]
            y = y + self.weight[:, 0, tap] * padded[:, tap : tap + length] * same_document
        return silu(y).to(x.dtype), leaving
