"""The config that DeepSpeed gets, and which of its keys a user may override. This module imports no torch."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trapezia.errors import UserError

BUCKET_ELEMENTS = 25_000_000
STATE_FOLDER = "deepspeed"  # the folder of DeepSpeed's files inside a checkpoint
MODEL_FILE = "mp_rank_00_model_states.pt"  # in that folder
NAMES = "optimizer_names"  # our entry in MODEL_FILE: the weight that each of the optimiser's indices means
SECRET = re.compile(r"key$|token$|secret|password|credential", re.IGNORECASE)

# These change speed, memory or logging only. DeepSpeed ignores a key that it does not know.
FREE_ZERO_KEYS = (
    *("overlap_comm", "contiguous_gradients", "reduce_scatter", "reduce_bucket_size"),
    *("use_multi_rank_bucket_allreduce", "allgather_partitions", "allgather_bucket_size"),
    *("sub_group_size", "stage3_prefetch_bucket_size"),
    *("stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_module_granularity_threshold"),
    "stage3_gather_16bit_weights_on_model_save",
)
FREE = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level", "timers"),
    *("comms_logger", "flops_profiler", "tensorboard", "wandb", "comet", "csv_monitor"),
    *("zero_allow_untested_optimizer", "disable_python_gc"),
    *(f"zero_optimization.{key}" for key in FREE_ZERO_KEYS),
)
# What to do instead of the settings that people most often bring.
OURS = {
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"): (
        "The batch follows from batch.size and batch.micro"
    ),
    ("bf16", "bfloat16", "fp16", "amp", "torch_autocast", "data_types", "communication_data_type"): (
        "Weights, gradients and their reduction stay fp32; `precision` sets the arithmetic"
    ),
    ("optimizer", "scheduler", "gradient_clipping"): "The optimizer.* keys set the update",
    ("checkpoint",): "Resuming relies on checkpoints as trapezia writes them",
    ("zero_optimization.stage",): "Use deepspeed.zero_stage",
    ("activation_checkpointing", "compile"): "Use trapezia's key of the same name",
}


def check_settings(settings: Mapping[str, Any], zero_stage: int | str) -> None:
    """Refuse every setting that is not known to leave the batch, the precision and resuming alone."""
    if zero_stage == 0 and tunes_sharding(settings):
        raise UserError(
            "deepspeed.settings tunes ZeRO's sharding, and deepspeed.zero_stage 0 shards nothing. Keep only "
            "overlap_comm and reduce_bucket_size under zero_optimization, or choose another stage."
        )
    for key, _ in _list_effective(settings, 1 if zero_stage == "auto" else zero_stage):
        if not _is_under(key, FREE):
            advice = next(
                (advice for keys, advice in OURS.items() if _is_under(key, keys)),
                "docs/reference/configuration.md lists the keys that are known to keep a run exact",
            )
            raise UserError(f"deepspeed.settings may not set {key}. {advice}.")


def build_deepspeed_config(
    user: Mapping[str, Any], *, zero_stage: int, micro: int, accumulation: int, clip: float, bf16: bool
) -> dict[str, Any]:
    """Build the config for `deepspeed.initialize`, with the `user`'s settings over trapezia's."""
    settings: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip if zero_stage else 0.0,  # At stage 0, `GradientBuffer` clips.
        # DeepSpeed switches off any autocast but its own on CUDA, and without the empty list it
        # reduces the gradients of linear layers in bf16.
        "torch_autocast": {"enabled": bf16, "dtype": "bfloat16", "lower_precision_safe_modules": []},
        "zero_optimization": {
            "stage": zero_stage,
            "overlap_comm": True,
            "reduce_bucket_size": BUCKET_ELEMENTS,
        },
        # `OptimizerSpec.elementwise` decides which optimisers may be sharded, in place of DeepSpeed's list.
        "zero_allow_untested_optimizer": True,
        # This timer waits for the device twice in every micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }
    for key, value in _list_effective(user, zero_stage):
        *sections, name = key.split(".")
        section = settings
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return settings


def tunes_sharding(settings: Mapping[str, Any]) -> bool:
    """Whether the settings hold any that stage 0 would ignore."""
    keys = (key for key, _ in _list_effective(settings, 0) if _is_under(key, ("zero_optimization",)))
    return any(key.split(".")[-1] not in ("overlap_comm", "reduce_bucket_size") for key in keys)


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Drop API keys and the like, for a file that others may read. Monitors also take them from variables."""
    return {
        name: without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if not SECRET.search(str(name))
    }


def find_sub_group_size(settings: Mapping[str, Any], zero_stage: int | str) -> Any:
    """Return the one free setting that a saved ZeRO 3 state depends on, or None if it is not set."""
    found = dict(_list_effective(settings, zero_stage)).get("zero_optimization.sub_group_size")
    return found if zero_stage == 3 else None


def _list_effective(
    settings: Mapping[str, Any], zero_stage: int | str, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key and value, except those that are "auto", switched off, or equal to our stage."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if not isinstance(value, Mapping):
            if value != "auto" and (key, value) != ("zero_optimization.stage", zero_stage):
                yield key, value
        elif value.get("enabled") not in (False, "auto") and value.get("device") != "none":
            yield from _list_effective(value, zero_stage, f"{key}.")


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
