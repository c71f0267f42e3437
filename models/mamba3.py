"""The Mamba-3 mixer, SISO and MIMO. Its parameters have the names that mamba-ssm gives them."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.kernels.linear import Linear
from trapezia.kernels.pieces import gate
from trapezia.models.config import ModelConfig
from trapezia.models.layers import RMSNorm, inverse_softplus, upcast
from trapezia.models.media import Placement, placed
from trapezia.models.mixer_base import FP32_BYTES, ScanMixer, TrainingSetup

STATIC_BASE = 10_000


def heavy_tail(x: Tensor) -> Tensor:
    """Map x to a positive number: 1 + x above zero, and 1 / (1 − x) below."""
    return torch.where(x >= 0, 1 + x, 1 / (1 - x.clamp(max=0)))


def compute_decay_rate(config: ModelConfig, decay: Tensor) -> Tensor:
    """Compute each head's decay per unit of Δ from its projection."""
    activation = heavy_tail if config.decay_activation == "heavy_tail" else softplus
    return activation(decay).clamp(min=config.decay_floor)


def compute_frequency(config: ModelConfig, angle: Tensor, dt: Tensor) -> Tensor | None:
    """Compute the radians that each pair turns per unit of Δ: (b, l, 1 or H, pairs), or None."""
    pairs = config.pairs
    if config.angles:
        return math.pi * angle.tanh().unsqueeze(2)
    if config.dynamics == "static":
        # The scan multiplies by Δ, and a static pair turns alike at every token.
        steps = STATIC_BASE ** -(torch.arange(pairs, dtype=dt.dtype, device=dt.device) / pairs)
        return steps / dt.clamp(min=1e-12).unsqueeze(-1)
    return dt.new_zeros(*dt.shape[:2], 1, pairs) if pairs else None


def projection_sizes(config: ModelConfig) -> list[int]:
    """List the rows of `in_proj` that make z, x, B, C, Δ, the decay rate, λ and the angles."""
    inner, heads, keys = config.d_inner, config.n_heads, config.rank * config.n_groups * config.d_state
    # The angles come last, so the rows before them draw the same initial weights in every arm.
    return [inner, inner, keys, keys, heads, heads, heads, config.angles]


class Mamba3(ScanMixer):
    """A selective state-space layer with a trapezoidal update and a state that rotates.

    Each of H heads keeps a (P, N) state. A token decays it, rotates pairs of its coordinates, writes x along
    B and reads along C, at rank R. `kernels/contract.py` gives the recurrence and every shape.
    """

    decayed_weights = ("mimo_x", "mimo_z", "mimo_o")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.sizes = config, projection_sizes(config)
        H, R, N, P = config.n_heads, config.rank, config.d_state, config.head_dim
        self.in_proj = Linear(config.d_model, sum(self.sizes))
        self.dt_bias, self.D = (nn.Parameter(torch.empty(H)) for _ in range(2))
        self.B_bias, self.C_bias = (nn.Parameter(torch.empty(H, R, N)) for _ in range(2))
        self.B_norm, self.C_norm = RMSNorm(N), RMSNorm(N)
        self.mimo_x, self.mimo_z, self.mimo_o = (
            nn.Parameter(torch.empty(H, R, P)) if R > 1 else None for _ in range(3)
        )
        self.norm = RMSNorm(config.d_inner, group=P) if config.out_norm else None
        self.out_proj = Linear(config.d_inner, config.d_model)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.reset_dt_bias()
        for weight in (self.D, self.B_bias, self.C_bias, self.mimo_z):
            if weight is not None:
                nn.init.ones_(weight)
        for weight in (self.mimo_x, self.mimo_o):
            if weight is not None:
                nn.init.constant_(weight, 1 / self.config.rank)

    def forward(
        self,
        hidden: Tensor,
        state: ScanState | None,
        resets: Tensor | None,
        scan: Scan,
        placement: Placement | None = None,
    ) -> tuple[Tensor, ScanState]:
        """Mix (b, l, d_model) inputs, continuing from `state`. Return that shape, and the new state."""
        config = self.config
        z, x, B, C, dt, decay, trapezoid, angle = self.in_proj(hidden).split(self.sizes, dim=-1)
        heads, keys = (config.n_heads, config.head_dim), (config.rank, config.n_groups, config.d_state)
        z = z.unflatten(-1, heads)
        dt = softplus(upcast(dt) + self.dt_bias)
        inputs = ScanInputs(
            x=x.unflatten(-1, heads),
            B=self.B_norm(B.unflatten(-1, keys)),
            C=self.C_norm(C.unflatten(-1, keys)),
            dt=dt,
            log_decay=-compute_decay_rate(config, upcast(decay)) * dt,
            trapezoid=upcast(trapezoid).sigmoid(),
            frequency=compute_frequency(config, upcast(angle), dt),
            B_bias=self.B_bias,
            C_bias=self.C_bias,
            D=self.D,
            mimo_x=self.mimo_x,
            resets=resets,
        )
        inputs = placed(config, inputs, placement)
        if self.norm is None:
            y, state = scan(inputs._replace(z=z, mimo_z=self.mimo_z, mimo_o=self.mimo_o), state)
        else:
            y, state = scan(inputs, state)
            y = gate(self.norm(y.flatten(-2)).unflatten(-1, heads), z, self.mimo_z, self.mimo_o).to(y.dtype)
        return self.out_proj(y.flatten(-2)), state

    def set_decay_rate(self, rate: float, inputs: Tensor) -> None:
        # The rate has no bias, so its rows are solved for. That is exact for up to d_model inputs.
        before_heavy_tail = rate - 1 if rate >= 1 else 1 - 1 / rate
        wanted = before_heavy_tail if self.config.decay_activation == "heavy_tail" else inverse_softplus(rate)
        self.in_proj.weight.split(self.sizes)[5].copy_(wanted * torch.linalg.pinv(inputs).sum(1))

    def count_activation_bytes(self, setup: TrainingSetup) -> int:
        config = self.config
        projected = setup.width * (sum(self.sizes) + config.d_inner)
        keys = 2 * self.sizes[2] * (setup.norm_bytes - (FP32_BYTES if setup.width == FP32_BYTES else 0))
        in_fp32 = 7 * config.n_heads + 2 * config.rotary_pairs
        if config.out_norm:
            in_fp32 += 6 * config.rank * config.d_inner
        return projected + keys + FP32_BYTES * in_fp32

    def count_state(self, context: int) -> int:
        config = self.config
        N, P = config.d_state, config.head_dim
        return config.n_heads * (N * P + config.rotary_pairs + config.rank * (N + P))
