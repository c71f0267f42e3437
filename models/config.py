"""The model's settings. Imports no torch, so the command line can list them quickly."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from trapezia.errors import UserError
from trapezia.readouts import READOUTS, Readout

MLP_MULTIPLE = 128
BUILT_IN = ("mamba3", "mamba2", "attention")
Dynamics = Literal["rotary", "static", "overdamped", "critical", "underdamped"]
_OF_MAMBA3 = ("mimo_rank", "out_norm", "decay_activation", "decay_floor", "overdamping", "media_bias")
_OF_ATTENTION = ("kv_heads", "attention_rope_fraction", "rope_base")
_UNREAD = {
    "mamba3": ("conv_width",),
    "mamba2": _OF_MAMBA3,
    "attention": (*_OF_MAMBA3, "conv_width", "d_state", "expand", "n_groups", "attention_every"),
}
# The settings of the first release. Its stored models lack every other.
_FIRST_SETTINGS = (
    *("mixer", "vocab_size", "vocab_multiple", "d_model", "n_layers", "d_mlp", "d_state", "head_dim"),
    *("expand", "n_groups", "mimo_rank", "rope_fraction", "dynamics", "overdamping", "out_norm"),
    *("decay_activation", "decay_floor", "conv_width", "tie_embeddings"),
)
_TYPES: dict[Any, tuple[type, ...]] = {
    int: (int,),
    float: (int, float),
    float | None: (type(None), int, float),
    bool: (bool,),
    dict[str, Any]: (dict,),
}


@dataclass(frozen=True)
class ModelConfig:
    """The model. The defaults are the paper's 187M rotary model, less its vocabulary.

    Args:
        mixer: The blocks' sequence mixer: mamba3, mamba2, attention, or your own as module:Class.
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
        rope_fraction: Share of Mamba-3's state, or of an attention head, that rotates; 0 is non-rotary.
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
        attention_every: For a hybrid: every so many blocks, the last has attention instead. 0 for none.
        kv_heads: Attention's heads of keys and values, of its d_model / head_dim. 0 for one each.
        attention_rope_fraction: Takes the place of `rope_fraction` in attention.
        rope_base: Attention's frequencies fall from 1 radian a token towards 1 / this.
        mixer_options: Keyword arguments for a mixer of your own.
    """

    mixer: str = "mamba3"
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
    attention_every: int = 0
    kv_heads: int = 0
    attention_rope_fraction: float | None = None
    rope_base: float = 10_000.0
    mixer_options: dict[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        self._check_values()
        self._check_mixer()
        if self.mixer != "attention":
            self._check_scan()
        if self.attention_layers:
            self._check_attention()

    def _check_values(self) -> None:
        for name, kind in ((each.name, each.type) for each in fields(self)):
            allowed = _TYPES.get(kind, (str,))
            self._require(
                type(getattr(self, name)) in allowed, name, f"must be of type {allowed[-1].__name__}"
            )
        sizes = ("d_model", "n_layers", "d_state", "head_dim", "expand", "n_groups", "mimo_rank")
        for name in (*sizes, "vocab_multiple", "conv_width", "rope_base"):
            self._require(getattr(self, name) >= 1, name, "must be at least 1")
        media = ("media_pairs", "picture_features", "sound_features")
        for name in ("vocab_size", "d_mlp", "decay_floor", "attention_every", "kv_heads", *media):
            self._require(getattr(self, name) >= 0, name, "must not be negative")
        for name in ("rope_fraction", "attention_rope_fraction", "overdamping"):
            self._require(0 <= (getattr(self, name) or 0) <= 1, name, "must be from 0 to 1")
        known = self.decay_activation in ("heavy_tail", "softplus")
        self._require(known, "decay_activation", "must be heavy_tail or softplus")
        self._require(self.dynamics in get_args(Dynamics), "dynamics", f"must be one of {get_args(Dynamics)}")
        self._require(self.readout in READOUTS, "readout", f"must be one of {', '.join(READOUTS)}")

    def _check_mixer(self) -> None:
        if self.mixer.lower() in BUILT_IN:
            object.__setattr__(self, "mixer", self.mixer.lower())
        module, _, name = self.mixer.partition(":")
        importable = all(map(str.isidentifier, [*module.split("."), name])) and not module.endswith(".py")
        self._require(
            importable or not self.has_own_mixer,
            "mixer",
            f"must be one of: {', '.join(BUILT_IN)}; or module:Class, as in my_mixers:Gated for my_mixers.py",
        )
        self._require(
            self.has_own_mixer or not self.mixer_options,
            "mixer_options",
            "only a mixer of your own takes any",
        )
        self._require(_is_json(self.mixer_options), "mixer_options", "must hold only what JSON can")
        self._require(
            self.attention_every == 0 or 2 <= self.attention_every <= self.n_layers,
            "attention_every",
            f"must be 0, or from 2 to the {self.n_layers} layers. For attention alone, set model.mixer",
        )
        has_pairs = self.dynamics == "rotary" or self.pairs > 0
        self._require(has_pairs, "dynamics", "needs the mamba3 mixer and a rope_fraction above 0")
        has_step = self.mixer != "attention" or not self.mass_scales_step
        self._require(has_step, "mass_scales_step", "attention has no Δ to scale")

    def _check_scan(self) -> None:
        too_few = self._has_mamba3_shapes and self.rope_fraction > 0 and self.pairs == 0
        self._require(
            not too_few, "rope_fraction", f"must be 0 or cover a pair of the {self.d_state} coordinates"
        )
        self._require(self.d_state % 2 == 0, "d_state", "must be even")
        self._require(
            self.d_inner % self.head_dim == 0, "head_dim", f"must divide expand × d_model, {self.d_inner}"
        )
        self._require(self.n_heads % self.n_groups == 0, "n_groups", f"must divide the {self.n_heads} heads")
        free = self.d_state // 2 - self.pairs
        self._require(
            self.media_pairs <= free,
            "media_pairs",
            f"only {free} pairs are non-rotary. Raise model.d_state or lower model.rope_fraction",
        )

    def _check_attention(self) -> None:
        fits = self.head_dim % 2 == 0 and self.d_model % self.head_dim == 0
        self._require(fits, "head_dim", f"for attention must be even and divide d_model, {self.d_model}")
        heads, fraction = self.d_model // self.head_dim, self._attention_fraction_key
        self._require(heads % (self.kv_heads or heads) == 0, "kv_heads", f"must divide the {heads} heads")
        too_few = getattr(self, fraction) > 0 and self.attention_pairs == 0
        self._require(
            not too_few, fraction, f"must be 0 or cover a pair of a head's {self.head_dim} channels"
        )
        free = self.head_dim // 2 - self.attention_pairs
        self._require(
            self.media_pairs <= free,
            "media_pairs",
            f"only {free} pairs of an attention head are non-rotary. Raise model.head_dim or lower "
            f"model.{fraction}",
        )

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise UserError(f"model.{name} is {getattr(self, name)}, and {rule}.")

    def ignored(self, *, media: bool) -> dict[str, str]:
        """The settings that cannot change this model, each with the reason. `media` is whether it gets any.

        A mixer of the user's own is given the whole config, and may read any of it.
        """
        if self.has_own_mixer:
            return {}
        found = dict.fromkeys(_UNREAD[self.mixer], f"the {self.mixer} mixer ignores it")
        if self.dynamics != "overdamped":
            found.setdefault("overdamping", "only overdamped dynamics read it")
        if not self.attention_layers:
            found |= dict.fromkeys(_OF_ATTENTION, "the model has no attention")
        elif not self.attention_pairs:
            found["rope_base"] = "the model's attention does not rotate"
        if self.mixer != "mamba3" and not self.attention_layers:
            found["rope_fraction"] = f"the {self.mixer} mixer ignores it"
        elif self.mixer != "mamba3" and self.attention_rope_fraction is not None:
            found["rope_fraction"] = "model.attention_rope_fraction takes its place"
        if not media:
            found |= dict.fromkeys(("readout", "mass_scales_step"), "the data holds no media")
            if not self.media_pairs:
                found["media_bias"] = "the data holds no media"
        return found

    def mixer_of(self, layer: int) -> str:
        return "attention" if self.attention_every and (layer + 1) % self.attention_every == 0 else self.mixer

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.n_layers) if self.mixer_of(layer) == "attention")

    @property
    def attention_pairs(self) -> int:
        """The pairs of an attention head that turn with the token's place."""
        return int(self.head_dim * getattr(self, self._attention_fraction_key)) // 2

    @property
    def _attention_fraction_key(self) -> str:
        return "rope_fraction" if self.attention_rope_fraction is None else "attention_rope_fraction"

    @property
    def has_own_mixer(self) -> bool:
        return self.mixer not in BUILT_IN

    @property
    def _has_mamba3_shapes(self) -> bool:
        """A mixer of the user's own may be a variant of Mamba-3."""
        return self.mixer == "mamba3" or self.has_own_mixer

    @property
    def d_inner(self) -> int:
        return self.expand * self.d_model

    @property
    def n_heads(self) -> int:
        return self.d_inner // self.head_dim

    @property
    def rank(self) -> int:
        return self.mimo_rank if self._has_mamba3_shapes else 1

    @property
    def pairs(self) -> int:
        return int(self.d_state * self.rope_fraction) // 2 if self._has_mamba3_shapes else 0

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


def check_trusted(config: ModelConfig, source: Path | str, trust_code: bool) -> None:
    """Refuse a user's mixer that stored settings name: building the model would import it."""
    if config.has_own_mixer and not trust_code:
        raise UserError(
            f"The model in {source} has the mixer {config.mixer}, so loading it runs the Python module "
            f"{config.mixer.partition(':')[0]}. If you trust that code, pass --trust_code; in a study, "
            "set train.trust_code, and give trapezia.load trust_code=True."
        )


def added_defaults() -> dict[str, object]:
    """The settings that the first release lacked, with the values that describe its models."""
    return {name: value for name, value in asdict(ModelConfig()).items() if name not in _FIRST_SETTINGS}


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
