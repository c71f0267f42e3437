"""The model's settings. Imports no torch, so the command line can list them quickly."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from trapezia.errors import UserError
from trapezia.readouts import READOUTS, Readout

MLP_MULTIPLE = 128
Dynamics = Literal["rotary", "static", "overdamped", "critical", "underdamped"]


@dataclass(frozen=True)
class ModelConfig:
    """The model. The defaults are the paper's 187M rotary model, less its vocabulary.

    Args:
        mixer: The sequence mixer of every block.
        vocab_size: Token ids. For training, 0 takes the number from the data.
        vocab_multiple: The embedding has `vocab_size` rows, rounded up to a multiple of this.
        d_model: Width of the residual stream.
        n_layers: Blocks.
        d_mlp: Hidden width of the gated MLP, rounded up to a multiple of 128; 0 for no MLP.
        d_state: State size N of each head.
        head_dim: Channels P of each head.
        expand: The mixer's inner width, as a multiple of `d_model`.
        n_groups: Groups of heads that share B and C.
        mimo_rank: Rank R of Mamba-3's writes and reads; 1 is SISO.
        rope_fraction: Share of Mamba-3's state that rotates; 0 is the non-rotary model.
        dynamics: What Mamba-3's pairs do. They turn by the input's angles or by fixed ones, or are damped.
        overdamping: The most that an overdamped pair's two rates part, as a share of its decay rate.
        out_norm: Normalise each of Mamba-3's heads before the gate.
        decay_activation: Makes Mamba-3's decay rate positive. The paper uses heavy_tail.
        decay_floor: Smallest decay rate of Mamba-3.
        conv_width: Width of Mamba-2's causal convolution.
        tie_embeddings: Share the embedding with the output head.
        media_pairs: Non-rotary pairs that carry where a media token lies. For training, 0 follows the data.
        picture_features: Features of a picture token. For training, 0 follows the data.
        sound_features: Features of a sound token. For training, 0 follows the data.
        readout: Turns a media token's support into the multipliers of those pairs.
        media_bias: Keep the biases of B and C on those pairs. Without, only relative position counts.
        mass_scales_step: Multiply a media token's Δ by its mass.
    """

    mixer: Literal["mamba3", "mamba2"] = "mamba3"
    vocab_size: int = 0
    vocab_multiple: int = 16
    d_model: int = 768
    n_layers: int = 12
    d_mlp: int = 1280
    d_state: int = 128
    head_dim: int = 64
    expand: int = 2
    n_groups: int = 1
    mimo_rank: int = 4
    rope_fraction: float = 0.5
    dynamics: Dynamics = "rotary"
    overdamping: float = 1.0
    out_norm: bool = False
    decay_activation: Literal["heavy_tail", "softplus"] = "heavy_tail"
    decay_floor: float = 1e-4
    conv_width: int = 4
    tie_embeddings: bool = True
    media_pairs: int = 0
    picture_features: int = 0
    sound_features: int = 0
    readout: Readout = "exact"
    media_bias: bool = True
    mass_scales_step: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            allowed = {int: (int,), float: (int, float), bool: (bool,)}.get(field.type, (str,))  # type: ignore[arg-type]
            self._require(
                type(getattr(self, field.name)) in allowed,
                field.name,
                f"must be of type {allowed[-1].__name__}",
            )
        sizes = ("d_model", "n_layers", "d_state", "head_dim", "expand", "n_groups", "mimo_rank")
        for name in (*sizes, "vocab_multiple", "conv_width"):
            self._require(getattr(self, name) >= 1, name, "must be at least 1")
        for name in (
            "vocab_size",
            "d_mlp",
            "decay_floor",
            "media_pairs",
            "picture_features",
            "sound_features",
        ):
            self._require(getattr(self, name) >= 0, name, "must not be negative")
        self._require(self.mixer in ("mamba3", "mamba2"), "mixer", "must be mamba3 or mamba2")
        known = self.decay_activation in ("heavy_tail", "softplus")
        self._require(known, "decay_activation", "must be heavy_tail or softplus")
        self._require(0 <= self.rope_fraction <= 1, "rope_fraction", "must be from 0 to 1")
        self._require(0 <= self.overdamping <= 1, "overdamping", "must be from 0 to 1")
        self._require(self.dynamics in get_args(Dynamics), "dynamics", f"must be one of {get_args(Dynamics)}")
        too_few = self.mixer == "mamba3" and self.rope_fraction > 0 and self.pairs == 0
        self._require(
            not too_few, "rope_fraction", f"must be 0 or cover a pair of the {self.d_state} coordinates"
        )
        has_pairs = self.dynamics == "rotary" or self.pairs > 0
        self._require(has_pairs, "dynamics", "needs the mamba3 mixer and a rope_fraction above 0")
        self._require(self.d_state % 2 == 0, "d_state", "must be even")
        self._require(
            self.d_inner % self.head_dim == 0, "head_dim", f"must divide expand × d_model, {self.d_inner}"
        )
        self._require(self.n_heads % self.n_groups == 0, "n_groups", f"must divide the {self.n_heads} heads")
        self._require(self.readout in READOUTS, "readout", f"must be one of {', '.join(READOUTS)}")
        free = self.d_state // 2 - self.pairs
        self._require(
            self.media_pairs <= free,
            "media_pairs",
            f"only {free} pairs are non-rotary. Raise model.d_state or lower model.rope_fraction",
        )

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise UserError(f"model.{name} is {getattr(self, name)}, and {rule}.")

    @property
    def d_inner(self) -> int:
        return self.expand * self.d_model

    @property
    def n_heads(self) -> int:
        return self.d_inner // self.head_dim

    @property
    def rank(self) -> int:
        return self.mimo_rank if self.mixer == "mamba3" else 1

    @property
    def pairs(self) -> int:
        return int(self.d_state * self.rope_fraction) // 2 if self.mixer == "mamba3" else 0

    @property
    def is_damped(self) -> bool:
        return self.dynamics not in ("rotary", "static")

    @property
    def rotary_pairs(self) -> int:
        """The pairs that have a phase."""
        return 0 if self.is_damped else self.pairs

    @property
    def angles(self) -> int:
        """The pairs whose angle depends on the input."""
        return 0 if self.dynamics in ("static", "critical") else self.pairs

    @property
    def takes_media(self) -> bool:
        return self.picture_features > 0 or self.sound_features > 0

    @property
    def padded_vocab_size(self) -> int:
        return _round_up(self.vocab_size, self.vocab_multiple)

    @property
    def mlp_width(self) -> int:
        return _round_up(self.d_mlp, MLP_MULTIPLE)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
