"""Which runs the shortcut is exact for, and which may share a stack. This module imports no torch."""

from collections.abc import Sequence
from typing import Any

from trapezia.config import flatten_config
from trapezia.errors import UserError
from trapezia.train.config import TrainConfig

VARYING_KEYS = ("run_dir", "seed", "arm", "group", "optimizer.lr")
WIDEST_CONVOLUTION = 6
# The values that a stack takes, where it does not take all.
ALLOWED: dict[str, tuple[Any, ...]] = {
    "task.name": ("parity", "mod3"),
    "model.mixer": ("mamba3", "mamba2"),
    "model.n_layers": (1,),
    "model.layer_pattern": ((),),
    "model.attention_every": (0,),
    "model.d_mlp": (0,),
    "model.n_groups": (1,),
    "model.media_pairs": (0,),
    "optimizer.name": ("adamw",),
    "precision": ("auto", "fp32"),
    "device": ("auto", "cpu"),
    "backend": ("auto", "cpu"),
    "init_from": (None,),
    "branch_from": (None,),
    "deepspeed.zero_stage": ("auto", 0),
    "deepspeed.settings": ({},),
}
ALLOWED_BY_MIXER: dict[str, dict[str, tuple[Any, ...]]] = {
    "mamba3": {"model.mimo_rank": (1,), "model.out_norm": (False,)},
    "mamba2": {"model.conv_width": tuple(range(1, WIDEST_CONVOLUTION + 1))},
}


def explain_unstackable(config: TrainConfig) -> str | None:
    """Say why a stack cannot train this run exactly as `trapezia train` would, if it cannot."""
    values = flatten_config(config)
    for key, allowed in (ALLOWED | ALLOWED_BY_MIXER.get(config.model.mixer, {})).items():
        if values[key] not in allowed:
            wanted = " or ".join("unset" if each in (None, (), {}) else str(each) for each in allowed)
            return f"{key} must be {wanted}"
    # These two are on by default, and a stack leaves them out unless the user has asked for them.
    for key in ("loggers", "diagnostics.every"):
        if key in config.stated and values[key]:
            return f"{key} is set, and a stack records only metrics.jsonl"
    return None


def check_stack(configs: Sequence[TrainConfig]) -> None:
    """Refuse runs that cannot be trained as one stack."""
    shared = flatten_config(configs[0])
    for config in configs:
        if reason := explain_unstackable(config):
            raise UserError(f"The shortcut does not cover this run: {reason}.", "Use `trapezia train`.")
        own = flatten_config(config)
        if differing := [key for key in own if key not in VARYING_KEYS and own[key] != shared[key]]:
            raise UserError(
                f"{config.run_dir} and {configs[0].run_dir} differ in {differing[0]}.",
                "The runs of a stack may differ only in their seed and learning rate.",
            )
    if len({config.run_folder.path.resolve() for config in configs}) < len(configs):
        raise UserError("Two runs of the stack have the same run_dir.", "Give each its own.")
