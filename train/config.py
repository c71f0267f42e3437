"""The settings of a training run, from presets, YAML files and overrides. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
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

PRESETS = Path(__file__).parent / "presets"
_PRESETS = Presets(PRESETS, "preset")
ELASTIC = frozenset({"model.d_state", "data.context"})
Precision = Literal["auto", "bf16", "fp32"]
Backend = Literal["auto", "reference", "chunked", "cpu", "triton", "mamba_ssm"]


@dataclass(frozen=True)
class DataConfig:
    """What to train on.

    Args:
        path: A folder that `trapezia prepare` wrote.
        mix: Instead of a path, prepared folders with their weights: {web: 0.9, code: 0.1}.
        context: Tokens in a sample.
        reset_documents: Clear the recurrent state where a document begins.
    """

    path: str | None = None
    mix: dict[str, float] = field(default_factory=dict)
    context: int = 2048
    reset_documents: bool = False

    @property
    def weights(self) -> dict[str, float]:
        """Of each prepared folder."""
        return {self.path: 1.0} if self.path else self.mix


@dataclass(frozen=True)
class BatchConfig:
    """The batch.

    Args:
        size: Samples in a step, over all ranks.
        micro: Most samples that a rank takes in one pass. Accumulation makes up the rest.
    """

    size: int = 256
    micro: int = 8


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, with a linear warm-up and a cosine decay.

    Args:
        lr: Peak learning rate.
        min_lr: Learning rate of the last step.
        warmup_fraction: Share of the steps that warm up.
        cosine_steps: The step at which the cosine would reach min_lr. Unset, the last one.
        cooldown_steps: Over so many last steps, a second cosine takes the rate down to min_lr.
        betas: Decay rates of Adam's two moments.
        eps: Added to Adam's denominator.
        weight_decay: AdamW's decoupled decay.
        decayed: What decays: the projections, MLP and MIMO weights, or every array with two or more axes.
        clip: Largest gradient norm; 0 for no clipping.
        max_skipped: The run stops after this many non-finite steps in a row.
    """

    lr: float = 3e-3
    min_lr: float = 1e-5
    warmup_fraction: float = 0.00375
    cosine_steps: int | None = None
    cooldown_steps: int = 0
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    decayed: Literal["projections", "matrices"] = "projections"
    clip: float = 1.0
    max_skipped: int = 5


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save, besides at the end and on a stop.

    Args:
        every: Save every so many steps; 0 for never.
        every_minutes: Also save when the last save is this old; 0 for never.
        keep: How many of the latest checkpoints to keep.
        milestone_every: Save every so many steps, and keep those for good; 0 for never.
    """

    every: int = 1908
    every_minutes: float = 30.0
    keep: int = 3
    milestone_every: int = 19080


@dataclass(frozen=True)
class ValidationConfig:
    """Perplexity of the validation split; in a mix, of the first set's.

    Args:
        every: Validate every so many steps, and at the end; 0 for the end only.
        tokens: Most tokens to score; 0 for no validation.
    """

    every: int = 1908
    tokens: int = 10_000_000


@dataclass(frozen=True)
class ProbeConfig:
    """The PG-19 probe, which runs on a checkpoint whenever validation is due.

    Args:
        data: Long documents, as `eval pg19 --data` takes them. Unset for no probe.
        lengths: Window lengths. Each is a suffix of one span of the longest.
        books: Books to draw, one span each.
    """

    data: str | None = None
    lengths: tuple[int, ...] = (2000, 8000, 16000, 32000, 64000)
    books: int = 32


@dataclass(frozen=True)
class DeepSpeedConfig:
    """The engine.

    Args:
        zero_stage: 1 shards the optimiser's state, 2 also the gradients, 3 also the weights.
        settings: DeepSpeed settings to lay over ours: a mapping, or the path of a JSON file.
        timeout_minutes: A step that takes longer counts as hung, and ends the job.
        long_timeout_minutes: The same for start-up, the first step, validation, a save or a conversion.
    """

    zero_stage: Literal[1, 2, 3] = 1
    settings: dict[str, Any] = field(default_factory=dict)
    timeout_minutes: float = 15.0
    long_timeout_minutes: float = 60.0

    @property
    def collective_timeout(self) -> timedelta:
        """Long enough that the watchdog, which says where the run stood, always comes first."""
        return timedelta(seconds=2 * self.longest_wait_seconds)

    @property
    def longest_wait_seconds(self) -> float:
        return 60 * max(self.timeout_minutes, self.long_timeout_minutes)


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
        compile: Compile each block with torch.compile. Not under ZeRO 3.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        init_from: Take the model and its initial weights from this run, checkpoint or hub id.
        stop_at: Save at this step and exit as stopped.
        peak_tflops: One device's peak rate, for MFU. Unset, it is looked up or measured.
        trust_code: Import the mixer that the model in init_from or run_dir names as module:Class.
    """

    run_dir: str | None = None
    steps: int = 190_735
    seed: int = 42
    arm: str | None = None
    group: str | None = None
    device: Literal["auto", "cuda", "cpu"] = "auto"
    precision: Precision = "auto"
    backend: Backend = "auto"
    compile: bool = False
    activation_checkpointing: bool = False
    init_from: str | None = None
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
    hooked = config.compile and config.deepspeed.zero_stage == 3
    require(
        "compile", not hooked, "ZeRO 3's hooks would break up every block. Use deepspeed.zero_stage 1 or 2"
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
