"""The Gated DeltaNet mixer, as in flash-linear-attention and Qwen3-Next. Its recurrence is in `kernels/`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from trapezia.kernels.contract import Scan
from trapezia.kernels.delta_rule import CHUNK, DeltaInputs, delta_rule
from trapezia.kernels.linear import Linear
from trapezia.models.config import ModelConfig
from trapezia.models.layers import RMSNorm, upcast
from trapezia.models.mamba2 import CausalConvolution
from trapezia.models.mixer_base import FP32_BYTES, Mixer, TrainingSetup, draw_dt_bias

INITIAL_DECAY_RATES = (0.01, 16.0)
UNIT_EPSILON = 1e-6


class GatedDeltaNetState(NamedTuple):
    history: Tensor  # (b, conv_width − 1, channels), the convolution's last inputs
    memory: Tensor  # (b, H, N, P), in fp32 or better


class GatedDeltaNet(Mixer):
    """Linear attention whose H heads each keep an (N, P) memory, which decays and is overwritten by key.

    q, k and v pass through a short causal convolution, and each head has its own. The decay is Mamba-2's.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        heads, inner, keys = config.n_heads, config.d_inner, config.n_heads * config.d_state
        self.config, self.sizes = config, [keys, keys, inner, inner, heads, heads]  # q, k, v, z, β and Δ
        self.channels = sum(self.sizes[:3])  # that are convolved
        self.in_proj = Linear(config.d_model, sum(self.sizes))
        self.conv1d = CausalConvolution(self.channels, config.conv_width, bias=False)
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(heads)) for _ in range(2))
        self.norm = RMSNorm(config.head_dim)
        self.out_proj = Linear(inner, config.d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        draw_dt_bias(self.dt_bias)
        self.A_log.uniform_(*INITIAL_DECAY_RATES).log_()

    def forward(
        self, hidden: Tensor, state: GatedDeltaNetState | None, resets: Tensor | None, scan: Scan
    ) -> tuple[Tensor, GatedDeltaNetState]:
        """Mix (b, l, d_model) inputs, continuing from `state`. Return that shape, and the new state."""
        history, memory = state or (None, None)
        mixed, z, beta, dt = self.in_proj(hidden).split([self.channels, *self.sizes[3:]], -1)
        mixed, history = self.conv1d(mixed, history, resets)
        q, k, v = (part.unflatten(-1, (self.config.n_heads, -1)) for part in mixed.split(self.sizes[:3], -1))
        log_decay = -upcast(self.A_log).exp() * softplus(upcast(dt) + self.dt_bias)
        inputs = DeltaInputs(_to_unit(q), _to_unit(k), v, log_decay, upcast(beta).sigmoid(), resets)
        y, memory = delta_rule(inputs, memory)
        return self.out_proj(self.norm(y).flatten(-2) * silu(z)), GatedDeltaNetState(history, memory)

    def count_flops(self, context: int) -> int:
        N, P = self.config.d_state, self.config.head_dim
        # In a chunk: k·k, q·k, the triangular solve and the reads. With the state: erasing, reading, writing.
        head = CHUNK * (4 * N + (N + P) + 2 * P) + 6 * N * P
        return super().count_flops(context) + self.config.n_heads * head

    def count_activation_bytes(self, setup: TrainingSetup) -> int:
        config, width = self.config, setup.width
        N, P, inner = config.d_state, config.head_dim, config.d_inner
        convolved = (FP32_BYTES + 2 * width) * self.channels
        around = width * sum(self.sizes) + convolved + (setup.norm_bytes + 3 * width) * inner
        # This is the form in torch. fla keeps less, and is not counted on, since it may fail its trial.
        head = 7 * N + 4 * P + 7 * min(CHUNK, setup.context) + N * P // CHUNK
        return around + FP32_BYTES * config.n_heads * head

    def count_state(self, context: int) -> int:
        config = self.config
        return config.d_inner * config.d_state + (config.conv_width - 1) * self.channels


def _to_unit(x: Tensor) -> Tensor:
    wide = upcast(x)
    return (wide * (wide.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()).to(x.dtype)
