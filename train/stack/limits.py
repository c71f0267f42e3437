"""Which runs the shortcut is exact for, and which may share a stack. This module imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from trapezia.config import flatten_config
from trapezia.errors import UserError
from trapezia.train.config import TrainConfig

VARYING_KEYS = ("run_dir", "seed", "arm", "group", "optimizer.lr")
WIDEST_CONVOLUTION = 6
# The values that a stack takes, where it does not take all.
ALLOWED: dict[str, tuple[Any, ...]] = {
    "task.name": ("parity", "mod3", "arithmetic"),
    "model.mixer": ("mamba3", "mamba2"),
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
ALLOWED_IF_DEEP: dict[str, tuple[Any, ...]] = {"model.mixer": ("mamba3",), "task.supervision": ("last",)}
DEEP_SIZE_MULTIPLE = 16
LONGEST_DEEP_SAMPLE = 512  # The time grows with its square.


def is_deep(config: TrainConfig) -> bool:
    """Whether a run needs `deep.py`, as it has several layers or more than two symbols."""
    return config.model.n_layers > 1 or config.task.name == "arithmetic"


def explain_unstackable(config: TrainConfig) -> str | None:
    """Say why a stack cannot train this run exactly as `trapezia train` would, if it cannot."""
    values = flatten_config(config)
    if reason := _explain_values(values, ALLOWED | ALLOWED_BY_MIXER.get(config.model.mixer, {})):
        return reason
    if is_deep(config) and (reason := _explain_deep(config, values)):
        return f"for arithmetic or several layers, {reason}"
    # These two are on by default, and a stack leaves them out unless the user has asked for them.
    for key in ("loggers", "diagnostics.every"):
        if key in config.stated and values[key]:
            return f"{key} is set, and a stack records only metrics.jsonl"
    return None


def _explain_values(values: Mapping[str, Any], table: Mapping[str, tuple[Any, ...]]) -> str | None:
    for key, allowed in table.items():
        if values[key] not in allowed:
            wanted = " or ".join("unset" if each in (None, (), {}) else str(each) for each in allowed)
            return f"{key} must be {wanted}"
    return None


def _explain_deep(config: TrainConfig, values: Mapping[str, Any]) -> str | None:
    sizes = {key: values[key] for key in ("model.d_model", "model.d_state", "model.head_dim")}
    for name, size in (sizes | {"the pairs that model.rope_fraction gives": config.model.pairs}).items():
        if size % DEEP_SIZE_MULTIPLE:
            return f"{name} must be a multiple of {DEEP_SIZE_MULTIPLE}"
    for key in ("task.first_length", "task.last_length", "task.test_length"):
        if values[key] > LONGEST_DEEP_SAMPLE:
            return f"{key} must be at most {LONGEST_DEEP_SAMPLE}"
    return _explain_values(values, ALLOWED_IF_DEEP)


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
