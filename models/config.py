"""The model's settings. This module imports no torch, so the command line can list them quickly."""

import json
import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from trapezia.errors import UserError
from trapezia.models.mixer import HYBRID_MIXER, MIXER_KEYS, MIXERS, MixerSpec, find_main_mixer, find_mixer
from trapezia.readouts import Readout
from trapezia.settings import check_bounds, setting

MLP_MULTIPLE = 128
# A run takes these sizes from its data where its config has 0.
SIZES_FROM_DATA = ("vocab_size", "media_pairs", "picture_features", "sound_features")
Dynamics = Literal["rotary", "static", "overdamped", "critical", "underdamped"]
MixerName = Annotated[str, str.strip]  # Unlike a list of plain texts, a list of these may be one text.
# A checkpoint's config.json is read without the config loader, so the types are checked here too.
_TYPES: dict[Any, tuple[type, ...]] = {
    int: (int,),
    float: (int, float),
    float | None: (type(None), int, float),
    bool: (bool,),
    dict[str, Any]: (dict,),
    tuple[MixerName, ...]: (tuple, list),
}


@dataclass(frozen=True)
class ModelConfig:
    """The model. The defaults are the paper's 187M rotary model, less its vocabulary."""

    mixer: str = setting(
        "mamba3", f"The sequence mixer of each block: {', '.join(MIXERS)}, or your own as module:Class."
    )
    vocab_size: int = setting(0, "Number of token ids. For training, 0 takes it from the data.", ge=0)
    vocab_multiple: int = setting(16, "The embedding's rows are rounded up to a multiple of this.", ge=1)
    d_model: int = setting(768, "Width of the residual stream.", ge=1)
    n_layers: int = setting(12, "Number of blocks.", ge=1)
    d_mlp: int = setting(
        1280, "Hidden width of the gated MLP, rounded up to a multiple of 128. 0 leaves the MLP out.", ge=0
    )
    d_state: int = setting(128, "State size N of each head.", ge=1)
    head_dim: int = setting(64, "Channels P of each head.", ge=1)
    expand: int = setting(2, "The mixer's inner width, as a multiple of `d_model`.", ge=1)
    n_groups: int = setting(1, "Number of groups of heads. The heads of a group share B and C.", ge=1)
    mimo_rank: int = setting(4, "Rank R of Mamba-3's writes and reads. 1 is SISO.", ge=1)
    rope_fraction: float = setting(
        0.5, "Share of Mamba-3's state, or of an attention head, that rotates. 0 is non-rotary.", ge=0, le=1
    )
    dynamics: Dynamics = setting(
        "rotary",
        "How Mamba-3's pairs of coordinates move: by angles from the input (rotary), by fixed angles "
        "(static), or as damped oscillators.",
    )
    overdamping: float = setting(
        1.0, "The most that an overdamped pair's two rates part, as a share of its decay rate.", ge=0, le=1
    )
    out_norm: bool = setting(False, "Normalise each of Mamba-3's heads before the gate.")
    decay_activation: Literal["heavy_tail", "softplus"] = setting(
        "heavy_tail", "The function that makes Mamba-3's decay rate positive. The paper uses heavy_tail."
    )
    decay_floor: float = setting(1e-4, "Smallest decay rate of Mamba-3.", ge=0)
    conv_width: int = setting(4, "Width of the causal convolution of Mamba-2 and Gated DeltaNet.", ge=1)
    tie_embeddings: bool = setting(True, "Share the embedding's weights with the output head.")
    media_pairs: int = setting(
        0, "Non-rotary pairs that carry a media token's position. For training, 0 follows the data.", ge=0
    )
    picture_features: int = setting(0, "Features of an image token. For training, 0 follows the data.", ge=0)
    sound_features: int = setting(0, "Features of an audio token. For training, 0 follows the data.", ge=0)
    readout: Readout = setting("exact", "How a media token's support becomes the media pairs' multipliers.")
    media_bias: bool = setting(
        True, "Keep the biases of B and C on the media pairs. Without them, only relative position counts."
    )
    mass_scales_step: bool = setting(False, "Multiply a media token's Δ by its mass.")
    attention_every: int = setting(
        0, "Make a hybrid, in which the last of every so many blocks has attention. 0 for none.", ge=0
    )
    kv_heads: int = setting(0, "Attention's key and value heads. 0 gives one to each query head.", ge=0)
    attention_rope_fraction: float | None = setting(
        None, "Share of an attention head that rotates. By default it is `rope_fraction`.", ge=0, le=1
    )
    rope_base: float = setting(
        10_000.0, "Attention's frequencies fall from 1 radian a token towards 1 / `rope_base`.", ge=1
    )
    mixer_options: dict[str, Any] = setting({}, "Keyword arguments for the constructor of your own mixer.")
    window: int = setting(512, "Tokens that sliding attention sees, counting the query's own.", ge=2)
    layer_pattern: tuple[MixerName, ...] = setting(
        (), "The mixers of the first blocks, repeated over the others, in place of `mixer`."
    )

    # The mixers

    @property
    def mixer_spec(self) -> MixerSpec:
        """What the main mixer reads and can do. A hybrid has others too, which `layer_spec` tells of."""
        return find_main_mixer(self.layer_pattern) if self.layer_pattern else find_mixer(self.mixer)

    def layer_mixer(self, layer: int) -> str:
        if self.layer_pattern:
            return self.layer_pattern[layer % len(self.layer_pattern)]
        has_attention = self.attention_every and (layer + 1) % self.attention_every == 0
        return HYBRID_MIXER if has_attention else self.mixer

    def layer_spec(self, layer: int) -> MixerSpec:
        return find_mixer(self.layer_mixer(layer))

    @property
    def mixers(self) -> tuple[str, ...]:
        """The mixers that the layers have, each once."""
        return tuple(dict.fromkeys(map(self.layer_mixer, range(self.n_layers))))

    @property
    def scan_mixers(self) -> tuple[str, ...]:
        return tuple(name for name in self.mixers if find_mixer(name).scans)

    def with_one_mixer(self, name: str) -> "ModelConfig":
        """Make the config of a model that has this mixer in every layer, at the same sizes."""
        keys, defaults = find_mixer(name).keys, ModelConfig()
        refused: Any = {"mixer_options", "dynamics", "mass_scales_step"}.difference(keys)
        unset = {key: getattr(defaults, key) for key in (*refused, "layer_pattern", "attention_every")}
        return replace(self, mixer=name, **unset)

    @property
    def has_own_mixer(self) -> bool:
        return self.mixer_spec.is_own

    @property
    def scan_layers(self) -> tuple[int, ...]:
        """The layers that call the scan. Those with a user's mixer are counted, since they may."""
        return tuple(layer for layer in range(self.n_layers) if self.layer_spec(layer).scans)

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.n_layers) if self.layer_spec(layer).attends)

    @property
    def longest_cache(self) -> float:
        """The most tokens that any layer's attention sees: 0 without attention, and infinite if all."""
        keys = (self.layer_spec(layer).keys for layer in self.attention_layers)
        return max((self.window if "window" in each else math.inf for each in keys), default=0)

    @property
    def is_hybrid(self) -> bool:
        return len(self.mixers) > 1

    # Sizes that follow from the settings

    @property
    def d_inner(self) -> int:
        return self.expand * self.d_model

    @property
    def n_heads(self) -> int:
        return self.d_inner // self.head_dim

    @property
    def rank(self) -> int:
        """The rank R of the scan: `mimo_rank`, or 1 for a mixer that does not read it."""
        return self.mimo_rank if "mimo_rank" in self.mixer_spec.keys else 1

    @property
    def pairs(self) -> int:
        """The pairs of state coordinates that follow `dynamics`. The other coordinates only decay."""
        return int(self.d_state * self.rope_fraction) // 2 if "dynamics" in self.mixer_spec.keys else 0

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
    def attention_pairs(self) -> int:
        """The pairs of an attention head that rotate with the token's position."""
        return int(self.head_dim * getattr(self, self._attention_fraction_key)) // 2

    @property
    def _attention_fraction_key(self) -> str:
        return "rope_fraction" if self.attention_rope_fraction is None else "attention_rope_fraction"

    @property
    def takes_media(self) -> bool:
        return self.picture_features > 0 or self.sound_features > 0

    @property
    def padded_vocab_size(self) -> int:
        return _round_up(self.vocab_size, self.vocab_multiple)

    @property
    def mlp_width(self) -> int:
        return _round_up(self.d_mlp, MLP_MULTIPLE)

    def ignored(self, *, media: bool) -> dict[str, str]:
        """List the settings that cannot change this model, each with the reason.

        `media` is whether the model is given any. A user's mixer may read any setting.
        """
        spec = self.mixer_spec
        if spec.is_own:
            return {}
        read = {key for name in self.mixers for key in find_mixer(name).keys}
        read |= {"dynamics", "mass_scales_step"}  # These are refused where they would have no effect.
        reason = f"the {self.mixer} mixer ignores it"
        if self.layer_pattern:
            reason = "no mixer of model.layer_pattern reads it"
        found = {key: reason for key in MIXER_KEYS if key not in read}
        if self.layer_pattern:
            found["mixer"] = "model.layer_pattern takes its place"
        elif self.mixer == HYBRID_MIXER:
            found["attention_every"] = reason
        if self.dynamics != "overdamped":
            found.setdefault("overdamping", "only overdamped dynamics read it")
        if not self.attention_layers:
            only_attention = ("kv_heads", "attention_rope_fraction", "rope_base")
            found |= {key: "the model has no attention" for key in only_attention if key in found}
        else:
            if not self.attention_pairs:
                found["rope_base"] = "the model's attention does not rotate"
            if self.attention_rope_fraction is not None and (
                spec.attends or "rope_fraction" not in spec.keys
            ):
                found["rope_fraction"] = "model.attention_rope_fraction takes its place"
        if not media:
            found |= dict.fromkeys(("readout", "mass_scales_step"), "the data holds no media")
            if not self.media_pairs:
                found["media_bias"] = "the data holds no media"
        return found

    # Checks

    def __post_init__(self) -> None:
        self._check_types()
        check_bounds(self, "model.")
        if self.mixer.lower() in MIXERS:
            object.__setattr__(self, "mixer", self.mixer.lower())
        pattern = (name.lower() if name.lower() in MIXERS else name for name in self.layer_pattern)
        object.__setattr__(self, "layer_pattern", tuple(pattern))
        if self.layer_pattern:
            self._check_pattern()
        self._check_mixer()
        if any("expand" in spec.keys and "head_dim" in spec.keys for spec in map(find_mixer, self.mixers)):
            fits = self.d_inner % self.head_dim == 0
            self._require(fits, "head_dim", f"must divide expand × d_model, {self.d_inner}")
        if self.mixer_spec.scans:
            self._check_scan()
        if self.attention_layers:
            self._check_attention()

    def _check_types(self) -> None:
        for field in fields(self):
            value, types = getattr(self, field.name), _TYPES.get(field.type, (str,))
            self._require(type(value) in types, field.name, f"must be of type {types[-1].__name__}")
            if get_origin(field.type) is Literal:
                choices = get_args(field.type)
                self._require(value in choices, field.name, f"must be one of {', '.join(choices)}")
        are_names = all(isinstance(name, str) for name in self.layer_pattern)
        self._require(are_names, "layer_pattern", "must list the names of mixers")

    def _check_pattern(self) -> None:
        pattern, key = self.layer_pattern, "layer_pattern"
        # Trust and the digests of code go by `mixer`, so a user's class must be named there.
        own = {name for name in (*pattern, self.mixer) if name not in MIXERS}
        self._require(
            own <= {self.mixer},
            key,
            f"may name only {', '.join(MIXERS)}, and a mixer of your own that model.mixer names too",
        )
        self._require(
            own <= set(pattern), key, f"leaves out model.mixer, {self.mixer}", "Add it, or unset that."
        )
        self._require(
            self.n_layers % len(pattern) == 0,
            key,
            f"its length must divide the {self.n_layers} layers",
            "For an irregular model, name every layer's mixer.",
        )
        self._require(not self.attention_every, key, "model.attention_every is set too", "Keep one.")
        self._require(
            not (self.is_damped and len(self.scan_mixers) > 1),
            key,
            f"{self.dynamics} dynamics would change the scans of {' and '.join(self.scan_mixers)} alike",
            "Keep one of those mixers.",
        )

    def _check_mixer(self) -> None:
        keys = self.mixer_spec.keys
        module, _, name = self.mixer.partition(":")
        importable = all(map(str.isidentifier, [*module.split("."), name])) and not module.endswith(".py")
        self._require(
            importable or not self.has_own_mixer,
            "mixer",
            f"must be one of: {', '.join(MIXERS)}; or module:Class, as in my_mixers:Gated for my_mixers.py",
        )
        takes_options = "mixer_options" in keys or not self.mixer_options
        self._require(takes_options, "mixer_options", "only a mixer of your own takes any")
        self._require(_is_json(self.mixer_options), "mixer_options", "must hold only what JSON can")
        self._require(
            self.attention_every == 0 or 2 <= self.attention_every <= self.n_layers,
            "attention_every",
            f"must be 0, or from 2 to the {self.n_layers} layers",
            "For attention alone, set model.mixer.",
        )
        has_pairs = self.dynamics == "rotary" or self.pairs > 0
        self._require(has_pairs, "dynamics", "needs the mamba3 mixer and a rope_fraction above 0")
        has_step = "mass_scales_step" in keys or not self.mass_scales_step
        self._require(
            has_step, "mass_scales_step", f"{' or '.join(self.layer_pattern) or self.mixer} has no Δ to scale"
        )

    def _check_scan(self) -> None:
        too_few = "dynamics" in self.mixer_spec.keys and self.rope_fraction > 0 and self.pairs == 0
        self._require(
            not too_few, "rope_fraction", f"must be 0 or cover a pair of the {self.d_state} coordinates"
        )
        self._require(self.d_state % 2 == 0, "d_state", "must be even")
        self._require(self.n_heads % self.n_groups == 0, "n_groups", f"must divide the {self.n_heads} heads")
        free = self.d_state // 2 - self.pairs
        self._require(
            self.media_pairs <= free,
            "media_pairs",
            f"only {free} pairs are non-rotary",
            "Raise model.d_state or lower model.rope_fraction.",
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
            f"only {free} pairs of an attention head are non-rotary",
            f"Raise model.head_dim or lower model.{fraction}.",
        )

    def _require(self, holds: bool, name: str, rule: str, hint: str = "") -> None:
        if not holds:
            value = getattr(self, name)
            shown = list(value) if isinstance(value, tuple) else value
            raise UserError(f"model.{name} is {shown}, and {rule}.", hint)


def check_trusted(config: ModelConfig, source: Path | str, trust_code: bool) -> None:
    """Refuse stored settings that name a user's mixer, unless its code is trusted: building imports it."""
    if config.has_own_mixer and not trust_code:
        raise UserError(
            f"The model in {source} has the mixer {config.mixer}, so loading it runs the Python module "
            f"{config.mixer.partition(':')[0]}. If you trust that code, pass --trust_code; in a study, "
            "set train.trust_code, and give trapezia.load trust_code=True."
        )


def added_defaults() -> dict[str, object]:
    """List the settings that the first release lacked, with the values that describe its models.

    The keys of stored results leave these values out. Add every new setting here, or they would all change.
    """
    return {
        "media_pairs": 0,
        "picture_features": 0,
        "sound_features": 0,
        "readout": "exact",
        "media_bias": True,
        "mass_scales_step": False,
        "attention_every": 0,
        "kv_heads": 0,
        "attention_rope_fraction": None,
        "rope_base": 10_000.0,
        "mixer_options": {},
        "window": 512,
        "layer_pattern": (),
    }


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
