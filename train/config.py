"""The settings of a training run, from presets, YAML files and overrides. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import yaml

from trapezia.data.curriculum import TaskConfig
from trapezia.errors import UserError
from trapezia.models.config import ModelConfig
from trapezia.train import schema
from trapezia.train.deepspeed_settings import check_settings
from trapezia.train.extending import Presets, blaming
from trapezia.train.sections import (
    BatchConfig,
    CheckpointConfig,
    DataConfig,
    DeepSpeedConfig,
    OptimizerConfig,
    ProbeConfig,
    ValidationConfig,
)

PRESETS = Path(__file__).parent / "presets"
_PRESETS = Presets(PRESETS, "preset")
ELASTIC = frozenset({"model.d_state", "data.context"})
Precision = Literal["auto", "bf16", "fp32"]
Backend = Literal["auto", "reference", "chunked", "cpu", "triton", "mamba_ssm"]


@dataclass(frozen=True)
class TrainConfig:
    """A training run. The defaults are the paper's 187M recipe, less its vocabulary.

    Args:
        run_dir: The run's folder. If it holds this run already, the run resumes.
        steps: Optimiser steps.
        seed: Seeds the initial weights and the order of the data.
        arm: A label for reports: the arm of a study.
        group: A label for reports: the cell of a study's grid.
        device: auto is CUDA if there is one, and an error if Slurm gave GPUs that torch cannot see.
        precision: Of the arithmetic; weights and optimiser are always fp32. auto is bf16 on CUDA.
        backend: The scan's back end. A resumed run keeps what auto first chose.
        compile: Compile each block with torch.compile; not under ZeRO 3. auto does for text on CUDA.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        init_from: Take the model and its initial weights from this run, checkpoint or hub id.
        init_order: The batches after init_from: those that its run would take next, a new order, or the same.
        stop_at: Save at this step and exit as stopped.
        peak_tflops: One device's peak rate, for MFU. Unset, it is looked up or measured.
        trust_code: Import the mixer that the model in init_from or run_dir names as module:Class.
        allow_edited_mixer: Go on although your own mixer's code was edited, since it computes the same.
    """

    run_dir: str | None = None
    steps: int = 190_735
    seed: int = 42
    arm: str | None = None
    group: str | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    precision: Precision = "auto"
    backend: Backend = "auto"
    compile: Literal["auto", True, False] = "auto"
    activation_checkpointing: bool = False
    init_from: str | None = None
    init_order: Literal["continue", "reshuffle", "repeat"] = "continue"
    stop_at: int | None = None
    peak_tflops: float | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    trust_code: bool = False
    allow_edited_mixer: bool = False
    # The keys that the user set, as against a preset. `init_from` may replace only the others.
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    # The keys that grow to hold the data's media: those of ELASTIC that still have `tiny`'s value.
    elastic: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        _check(self)

    @property
    def context(self) -> int:
        """Tokens in the longest sample."""
        return self.data.context if self.task.name is None else self.task.last_length

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether all micro-batches have one shape. A task's grow, and media lose their padding."""
        return self.task.name is None and not self.model.takes_media

    @property
    def tokens_per_step(self) -> int:
        return self.batch.size * self.data.context


def preset_names() -> list[str]:
    return _PRESETS.names()


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """Read a preset or a YAML file, and lay overrides over it. Their keys may be dotted or nested."""
    values: dict[str, Any] = {}
    stated: set[str] = set()
    elastic: frozenset[str] = frozenset()
    for path, tree in _PRESETS.layers(source):
        with blaming(path):
            layer = schema.flatten(TrainConfig, tree)
        values |= layer
        if path.parent != PRESETS:
            stated |= layer.keys()
        elastic = ELASTIC if path == PRESETS / "tiny.yaml" else elastic.difference(layer)
    given = schema.flatten(TrainConfig, overrides or {})
    config = schema.build(TrainConfig, values | given)
    return replace(config, stated=frozenset(stated | given.keys()), elastic=elastic.difference(given))


def to_flat(config: TrainConfig) -> dict[str, Any]:
    """Every setting by its dotted key."""
    return {key: reduce(getattr, key.split("."), config) for key in schema.keys_of(TrainConfig)}


def to_yaml(config: TrainConfig) -> str:
    """Every setting, in a form that `load_config` reads back."""
    tree: dict[str, Any] = {}
    for key, value in to_flat(config).items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def compiles(config: TrainConfig, device: str) -> bool:
    """Resolve `compile`. By default only where a resumed run is sure to get the same kernels."""
    if config.compile != "auto":
        return config.compile
    suits = config.has_fixed_shapes and not config.model.has_own_mixer and config.deepspeed.zero_stage != 3
    return device == "cuda" and suits


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """The config as it reads from any folder. What names no file may be a hub id, and is left alone."""

    def if_local(name: str | None) -> str | None:
        return absolute(name) if name and Path(name).expanduser().exists() else name

    data = config.data
    mix: dict[str, float] = {}
    for path, weight in data.mix.items():
        mix[absolute(path)] = mix.get(absolute(path), 0.0) + weight
    return replace(
        config,
        run_dir=config.run_dir and absolute(config.run_dir),
        init_from=if_local(config.init_from),
        data=replace(data, path=data.path and absolute(data.path), mix=mix),
        probe=replace(config.probe, data=if_local(config.probe.data)),
    )


POSITIVE = (
    *("steps", "stop_at", "peak_tflops", "data.context", "batch.size", "batch.micro", "optimizer.lr"),
    *("optimizer.eps", "optimizer.max_skipped", "checkpoint.keep", "probe.books"),
    *("deepspeed.timeout_minutes", "deepspeed.long_timeout_minutes"),
)


def _check(config: TrainConfig) -> None:
    values = to_flat(config)

    def require(key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{key} is {values[key]}, and {rule}.")

    for key, value in values.items():
        if isinstance(value, int | float):
            require(key, value > 0 or key not in POSITIVE, "must be above 0")
            require(key, value >= 0, "must not be negative")
    optimizer, data, lengths = config.optimizer, config.data, config.probe.lengths
    for key in ("deepspeed.timeout_minutes", "deepspeed.long_timeout_minutes"):
        require(key, values[key] <= 1e6, "must be at most 1,000,000")
    require("seed", config.seed < 2**63, "must be below 2^63")
    require("optimizer.min_lr", optimizer.min_lr <= optimizer.lr, f"must not exceed lr, {optimizer.lr}")
    require("optimizer.warmup_fraction", optimizer.warmup_fraction <= 1, "must be from 0 to 1")
    require("optimizer.betas", all(0 <= beta < 1 for beta in optimizer.betas), "each must lie in [0, 1)")
    require("data.mix", all(weight > 0 for weight in data.mix.values()), "its weights must be above 0")
    hooked = config.compile is True and config.deepspeed.zero_stage == 3
    require(
        "compile", not hooked, "ZeRO 3's hooks would break up every block. Use deepspeed.zero_stage 0, 1 or 2"
    )
    require("data.path", not (data.path and data.mix), "data.mix is set too. Keep one")
    has_text = data.path or data.mix or config.probe.data
    require(
        "task.name", not (config.task.name and has_text), "text to train on or to probe is set too. Keep one"
    )
    require(
        "optimizer.cosine_steps", (optimizer.cosine_steps or config.steps) >= config.steps, "is below steps"
    )
    require("optimizer.cooldown_steps", optimizer.cooldown_steps <= config.steps, "exceeds steps")
    require("probe.lengths", min(lengths, default=0) > 0, "must list lengths above 0")
    check_settings(config.deepspeed.settings, config.deepspeed.zero_stage)
