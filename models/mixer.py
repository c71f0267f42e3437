"""The table of sequence mixers.

A mixer is described in two places. Its line in `MIXERS` holds what is needed before a model exists, such as
the config keys that it reads. Its class holds its arithmetic, and states its costs if it subclasses
`mixer_base.Mixer`. Other code asks those two, and never tests a mixer's name.

To add a mixer, write its class in a new file and add a line to `MIXERS`. This module imports no torch, so
that configs can be checked, and `--help` printed, quickly.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class MixerSpec:
    """What a mixer reads and what it can do. The defaults are safe for any mixer that calls no scan."""

    path: str  # its class, as module:Class
    title: str  # its name in tables
    # The keys of `ModelConfig` that it reads, beyond those that every model does. A study refuses arms that
    # differ only in a key that no layer reads. With "mixer_options", its constructor is given those.
    keys: tuple[str, ...] = ()
    scans: bool = False  # It calls `scan` once, at the config's shapes, so probes and interventions apply.
    attends: bool = False  # It has attention's heads, and a cache of keys and values.
    deterministic: bool = False  # Its forward pass draws no random numbers: it has no dropout.
    meta_init: bool = False  # `reset_parameters` sets every weight. Otherwise its constructor does.
    in_mamba_ssm: bool = False  # The mamba-ssm package has this mixer, so its kernels may run it.
    is_own: bool = False  # It is a user's class, which must be trusted before it is imported.


SCAN_KEYS = ("d_state", "head_dim", "expand", "n_groups", "mass_scales_step")
MAMBA2_KEYS = (*SCAN_KEYS, "conv_width")
MAMBA3_KEYS = (
    *SCAN_KEYS,
    *("mimo_rank", "rope_fraction", "dynamics", "overdamping"),
    *("out_norm", "decay_activation", "decay_floor", "media_bias"),
)
ATTENTION_KEYS = ("head_dim", "kv_heads", "rope_fraction", "attention_rope_fraction", "rope_base")
SLIDING_KEYS = (*ATTENTION_KEYS, "window")
DELTANET_KEYS = ("d_state", "head_dim", "expand", "conv_width")
MIXER_KEYS = tuple(dict.fromkeys([*MAMBA3_KEYS, *MAMBA2_KEYS, *SLIDING_KEYS, *DELTANET_KEYS]))

_BUILT_IN = {"deterministic": True, "meta_init": True}
_MAMBA = {"scans": True, "in_mamba_ssm": True, **_BUILT_IN}
_ATTENTION = {"attends": True, **_BUILT_IN}

MIXERS = {
    "mamba3": MixerSpec("trapezia.models.mamba3:Mamba3", "Mamba-3", MAMBA3_KEYS, **_MAMBA),
    "mamba2": MixerSpec("trapezia.models.mamba2:Mamba2", "Mamba-2", MAMBA2_KEYS, **_MAMBA),
    "attention": MixerSpec("trapezia.models.attention:Attention", "attention", ATTENTION_KEYS, **_ATTENTION),
    "sliding_attention": MixerSpec(
        "trapezia.models.sliding_attention:SlidingAttention", "sliding attention", SLIDING_KEYS, **_ATTENTION
    ),
    "gated_deltanet": MixerSpec(
        "trapezia.models.gated_deltanet:GatedDeltaNet", "Gated DeltaNet", DELTANET_KEYS, **_BUILT_IN
    ),
}
HYBRID_MIXER = "attention"  # the mixer of the layers that `model.attention_every` picks


def find_mixer(name: str) -> MixerSpec:
    """Look up a built-in mixer, or describe a user's `module:Class` without importing it.

    Nothing is known of a user's class, so it may read any key and may call the scan.
    """
    if name in MIXERS:
        return MIXERS[name]
    return MixerSpec(name, name, (*MIXER_KEYS, "mixer_options"), scans=True, is_own=True)


def find_main_mixer(names: tuple[str, ...]) -> MixerSpec:
    """Describe a model with these mixers by the one that decides its scans, or else by the first.

    Of several that scan, that is the one which reads the most keys. It has a guarantee only if all have it.
    """
    specs = list(map(find_mixer, names))
    scanning = [spec for spec in specs if spec.scans]
    return replace(
        max(scanning, key=lambda spec: len(spec.keys), default=specs[0]),
        deterministic=all(spec.deterministic for spec in specs),
        meta_init=all(spec.meta_init for spec in specs),
    )
