"""The settings of a training run, from presets, YAML files and overrides. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import yaml

from trapezia.config import Presets, build_config, flatten_config, name_file_in_errors, parse_settings
from trapezia.data.state_tracking import TaskConfig
from trapezia.data.tasks import open_batches
from trapezia.errors import UserError
from trapezia.kernels.backends import BACKENDS
from trapezia.models.config import ModelConfig, check_trusted
from trapezia.runs import IMPLIED_SETTINGS, RunFolder
from trapezia.settings import check_bounds, setting
from trapezia.train.deepspeed_settings import check_settings

PRESETS = Path(__file__).parent / "presets"
_PRESETS = Presets(PRESETS, "preset")
ELASTIC = frozenset({"model.d_state", "data.context"})
# config.yaml leaves these keys out at their defaults, so that it reads as it did before they existed.
OMITTED_DEFAULTS: dict[str, Any] = IMPLIED_SETTINGS | {
    "tokens": None,
    "branch_from": None,
    "loggers": ("tensorboard",),
    "diagnostics.every": 100,
    "model.window": 512,
    "model.layer_pattern": (),
    "checkpoint.keep_best": False,
    "optimizer.options": {},
    "optimizer.warmup_steps": None,
}
# Each of these keys is overruled by another. A file or flag that sets it unsets what it inherits of that one.
OVERRULED_BY = {"steps": "tokens", "optimizer.warmup_fraction": "optimizer.warmup_steps"}
PROBE_NAME = "pg19-probe"  # the folder of the probe's results, among a step's evaluations
DEFAULT_GPU, DEFAULT_MFU = "H100", 0.3  # what a plan assumes
Precision = Literal["auto", "bf16", "fp32"]
LoggerName = Annotated[str, str.lower]  # A flag's list of plain texts would not be split at spaces.
if TYPE_CHECKING:
    Backend = str  # A type checker cannot read the choices from a table.
else:
    Backend = Literal["auto", *BACKENDS]


@dataclass(frozen=True)
class DataConfig:
    """The text or media to train on."""

    path: str | None = setting(None, "The folder that `trapezia prepare` wrote.")
    mix: dict[str, float] = setting(
        {}, "Several prepared folders with their weights, in place of a path: {web: 0.9, code: 0.1}.", gt=0
    )
    context: int = setting(2048, "The number of tokens in a sample.", gt=0)
    reset_documents: bool = setting(False, "Clear the recurrent state where a document begins.")
    carry_state: bool = setting(
        False, "Let each row continue its text, and its detached recurrent state, from the step before."
    )
    carry_steps: int = setting(
        128, "With carry_state, all rows move on to new text and a zero state after this many steps.", ge=2
    )

    def __post_init__(self) -> None:
        check_bounds(self, "data.")
        if self.path and self.mix:
            raise UserError(f"data.path is {self.path}, and data.mix is set too. Keep one.")

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each prepared folder."""
        return {self.path: 1.0} if self.path else self.mix


@dataclass(frozen=True)
class BatchConfig:
    """The size of a step, and how it is split."""

    size: int = setting(256, "The number of samples in a step, over all ranks.", gt=0)
    micro: int = setting(
        8, "The most samples in one rank's micro-batch. Gradient accumulation makes up the rest.", gt=0
    )

    def __post_init__(self) -> None:
        check_bounds(self, "batch.")


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimiser and its learning rate, which has a linear warm-up and then follows a schedule."""

    name: str = setting("adamw", "The optimiser, from the table in train/optim.py.")
    options: dict[str, Any] = setting({}, "Further keyword arguments, for an optimiser that takes any.")
    lr: float = setting(3e-3, "The peak learning rate.", gt=0)
    min_lr: float = setting(1e-5, "The learning rate of the last step.", ge=0)
    schedule: Literal["cosine", "linear", "constant", "wsd"] = setting(
        "cosine",
        "How the learning rate falls to min_lr after the warm-up. wsd keeps it flat until the cool-down.",
    )
    warmup_fraction: float = setting(0.00375, "The share of the steps that the warm-up takes.", ge=0, le=1)
    warmup_steps: int | None = setting(None, "The length of the warm-up, in place of warmup_fraction.", ge=0)
    cosine_steps: int | None = setting(
        None, "The step at which the cosine decay ends. By default it ends with the run.", ge=0
    )
    cooldown_steps: int = setting(
        0,
        "Over this many final steps the learning rate falls to min_lr: in a line under wsd, and by a second "
        "cosine under cosine.",
        ge=0,
    )
    cooldown_holds: bool = setting(
        False, "Under cosine, hold the first cosine where the cool-down begins. Otherwise both fall together."
    )
    betas: tuple[float, float] = setting((0.9, 0.95), "The decay rates of Adam's two moments.", ge=0, lt=1)
    eps: float = setting(1e-8, "The constant that is added to Adam's denominator.", gt=0)
    weight_decay: float = setting(0.1, "The strength of the decoupled weight decay.", ge=0)
    decayed: Literal["projections", "matrices"] = setting(
        "projections",
        "Which weights decay: the projection, MLP and MIMO weights, or every array with two or more axes.",
    )
    clip: float = setting(1.0, "Gradients are clipped to this norm. 0 turns clipping off.", ge=0)
    max_skipped: int = setting(5, "The run stops after this many non-finite steps in a row.", gt=0)

    def __post_init__(self) -> None:
        check_bounds(self, "optimizer.")
        object.__setattr__(self, "name", self.name.lower())
        if self.min_lr > self.lr:
            raise UserError(f"optimizer.min_lr is {self.min_lr}, and must not exceed lr, {self.lr}.")
        if self.schedule == "wsd" and not self.cooldown_steps:
            raise UserError(
                "optimizer.schedule is wsd, and optimizer.cooldown_steps is 0.",
                "Set it, say to a fifth of the steps. The schedule without a cool-down is `constant`.",
            )
        if self.cooldown_steps and self.schedule not in ("cosine", "wsd"):
            raise UserError(
                f"optimizer.cooldown_steps is {self.cooldown_steps}, and the {self.schedule} schedule has no "
                "cool-down.",
                "Set it to 0, or set optimizer.schedule to wsd.",
            )
        if self.cosine_steps and self.schedule != "cosine":
            raise UserError(
                f"optimizer.cosine_steps is {self.cosine_steps}, and optimizer.schedule is {self.schedule}.",
                "Set optimizer.cosine_steps to null.",
            )

    def count_warmup_steps(self, steps: int) -> int:
        """Count the steps that the warm-up takes in a run of `steps`."""
        return round(self.warmup_fraction * steps) if self.warmup_steps is None else self.warmup_steps


@dataclass(frozen=True)
class CheckpointConfig:
    """When to save a checkpoint. A run also saves when it ends or is stopped."""

    every: int = setting(1908, "Save after every so many steps. 0 turns this off.", ge=0)
    every_minutes: float = setting(
        30.0, "Also save when the last checkpoint is this many minutes old. 0 turns this off.", ge=0
    )
    keep: int = setting(3, "How many of the latest checkpoints to keep.", gt=0)
    milestone_every: int = setting(
        19080, "Save after every so many steps, and never delete those checkpoints. 0 turns this off.", ge=0
    )
    keep_best: bool = setting(
        False, "Also save whenever validation improves, and keep the best. Of equals, that is the earliest."
    )

    def __post_init__(self) -> None:
        check_bounds(self, "checkpoint.")


@dataclass(frozen=True)
class ValidationConfig:
    """Perplexity on the validation split. In a mix, the first data set's split is used."""

    every: int = setting(
        1908, "Validate after every so many steps, and at the end. 0 validates only at the end.", ge=0
    )
    tokens: int = setting(10_000_000, "The most tokens to score. 0 turns validation off.", ge=0)

    def __post_init__(self) -> None:
        check_bounds(self, "validation.")


@dataclass(frozen=True)
class ProbeConfig:
    """The PG-19 probe, which runs on a checkpoint whenever validation is due."""

    data: str | None = setting(
        None, "Long documents, in any form that `eval pg19 --data` takes. Without them no probe runs."
    )
    lengths: tuple[int, ...] = setting(
        (2000, 8000, 16000, 32000, 64000),
        "The window lengths, in tokens. Each window is a suffix of one span of the longest length.",
        gt=0,
    )
    books: int = setting(32, "The number of books to draw. Each gives one span.", gt=0)

    def __post_init__(self) -> None:
        check_bounds(self, "probe.")
        if not self.lengths:
            raise UserError("probe.lengths is empty, and must list lengths above 0.")


@dataclass(frozen=True)
class DiagnosticsConfig:
    """Norms, activations and time scales by layer, in diagnostics.jsonl."""

    every: int = setting(100, "Measure the first step, and then every so many. 0 turns this off.", ge=0)

    def __post_init__(self) -> None:
        check_bounds(self, "diagnostics.")


def _whole_floats_to_ints(value: Any) -> Any:
    """DeepSpeed wants its sizes as integers, and people write them as 5e8."""
    if isinstance(value, dict):
        return {name: _whole_floats_to_ints(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_whole_floats_to_ints(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@dataclass(frozen=True)
class DeepSpeedConfig:
    """The DeepSpeed engine, and how long its ranks wait for each other."""

    zero_stage: Literal["auto", 0, 1, 2, 3] = setting(
        "auto",
        "Stage 1 shards the optimiser's state, 2 also the gradients, and 3 also the weights. "
        "auto chooses 0 if that fits in memory, and otherwise 1.",
    )
    settings: dict[str, Annotated[Any, _whole_floats_to_ints]] = setting(
        {}, "DeepSpeed settings that override trapezia's, as a mapping or the path of a JSON file."
    )
    timeout_minutes: float = setting(
        15.0, "A step that takes longer than this counts as hung, and ends the job.", gt=0, le=1_000_000
    )
    long_timeout_minutes: float = setting(
        60.0,
        "The time limit for start-up, the first step, validation, a save or a probe.",
        gt=0,
        le=1_000_000,
    )

    def __post_init__(self) -> None:
        check_bounds(self, "deepspeed.")
        check_settings(self.settings, self.zero_stage)

    @property
    def collective_timeout(self) -> timedelta:
        """The timeout of collectives. The watchdog, which says where the run stood, always fires first."""
        return timedelta(seconds=2 * self.longest_wait_seconds)

    @property
    def longest_wait_seconds(self) -> float:
        return 60 * max(self.timeout_minutes, self.long_timeout_minutes)


class SharedPast(NamedTuple):
    """How far a branch's source had trained where the branch begins."""

    step: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class TrainConfig:
    """A training run. The defaults are the paper's 187M recipe, less its vocabulary."""

    run_dir: str | None = setting(None, "The run's folder. If it already holds this run, the run resumes.")
    steps: int = setting(190_735, "The number of optimiser steps.", gt=0)
    tokens: int | None = setting(
        None, "The run's length in tokens, in place of steps. It is rounded up to a whole step.", gt=0
    )
    seed: int = setting(42, "The seed of the initial weights and of the order of the data.", ge=0, lt=2**63)
    arm: str | None = setting(None, "The arm of a study that this run belongs to. Reports use it as a label.")
    group: str | None = setting(
        None, "The cell of a study's grid that this run belongs to. Reports use it as a label."
    )
    device: Literal["auto", "cuda", "cpu"] = setting(
        "auto",
        "Where to train. auto uses CUDA if it is there, and fails if Slurm gave GPUs that torch cannot see.",
    )
    precision: Precision = setting(
        "auto",
        "The precision of the arithmetic. Weights and optimiser state are always fp32. auto is bf16 on CUDA.",
    )
    backend: Backend = setting(
        "auto", "The scan's backend. A resumed run keeps the one that auto first chose."
    )
    compile: Literal["auto", True, False] = setting(
        "auto", "Compile each block with torch.compile, except under ZeRO 3. auto compiles for text on CUDA."
    )
    activation_checkpointing: bool = setting(
        False, "Recompute each block in the backward pass, to save memory."
    )
    init_from: str | None = setting(
        None, "Take the model's settings and initial weights from this run, checkpoint or hub id."
    )
    init_order: Literal["continue", "reshuffle", "repeat"] = setting(
        "continue",
        "The batches to train on after init_from: those that its run would have taken next, a new order, "
        "or the same batches again.",
    )
    branch_from: str | None = setting(
        None,
        "Continue from this run or checkpoint, with its settings, weights, optimiser state, step and place "
        "in the data. steps and tokens include the shared past.",
    )
    stop_at: int | None = setting(None, "Save at this step, and exit as a stopped run does.", gt=0)
    peak_tflops: float | None = setting(
        None, "The peak TFLOP/s of one device, for MFU. By default it is looked up or measured.", gt=0
    )
    loggers: tuple[LoggerName, ...] = setting(
        ("tensorboard",), "Where to plot the run's curves: tensorboard, wandb, both, or [] for neither."
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    diagnostics: DiagnosticsConfig = field(default_factory=DiagnosticsConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    trust_code: bool = setting(
        False, "Allow importing the mixer that the model in init_from or run_dir names as module:Class."
    )
    allow_edited_mixer: bool = setting(
        False, "Continue although the code of your own mixer was edited. Use it if the result is unchanged."
    )
    # The keys that the user set, and not a preset. `init_from` may replace only the others.
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    # The keys that may grow to hold the data's media: those of ELASTIC that still have `tiny`'s value.
    elastic: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    # `resolve_config` fills this in for a branch, whose earlier steps may have had another size.
    past: SharedPast = field(default=SharedPast(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.compile is True and self.deepspeed.zero_stage == 3:
            raise UserError(
                "compile is true, and ZeRO 3's hooks would break up every block. "
                "Use deepspeed.zero_stage 0, 1 or 2."
            )
        if self.task.name and (self.data.weights or self.probe.data):
            raise UserError(
                f"task.name is {self.task.name}, and text to train on or to probe is set too. Keep one."
            )
        if self.data.carry_state:
            self._check_state_can_carry()
        if self.task.name:
            open_batches(self.task, self.batch.size, self.seed)  # refuses a shape that has no samples
        if self.tokens is not None:
            if self.task.name:
                raise UserError(
                    "tokens is set, and a task's steps vary in size.", "Give its length in steps."
                )
            remaining = max(self.tokens - self.past.tokens, 0)
            object.__setattr__(self, "steps", self.past.step - (-remaining // self.tokens_per_step))
        if not (self.tokens and self.branch_from) or self.past.step:  # Otherwise `steps` is only an estimate.
            self._check_schedule_fits()

    def _check_state_can_carry(self) -> None:
        if self.task.name:
            cause, fix = "a task's samples are complete in themselves", "Leave one of the two out."
        elif self.model.longest_cache > self.data.context:
            cause = "attention's cache would grow with every step"
            fix = "Use a longer data.context instead, or sliding attention with a window no longer than it."
        elif self.backend != "auto" and BACKENDS[self.backend].package:
            cause, fix = f"the {self.backend} backend takes no state", "Pass --backend auto."
        else:
            return
        raise UserError(f"data.carry_state is true, and {cause}.", fix)

    def _check_schedule_fits(self) -> None:
        cosine, cooldown = self.optimizer.cosine_steps, self.optimizer.cooldown_steps
        if cosine and cosine < self.steps:
            raise UserError(f"optimizer.cosine_steps is {cosine}, and is below steps, {self.steps}.")
        if cooldown > self.steps:
            raise UserError(f"optimizer.cooldown_steps is {cooldown}, and exceeds steps, {self.steps}.")
        if (warmup := self.optimizer.warmup_steps or 0) > self.steps:
            raise UserError(f"optimizer.warmup_steps is {warmup}, and exceeds steps, {self.steps}.")
        if self.optimizer.schedule == "wsd" and self.warmup_steps + cooldown > self.steps:
            raise UserError(
                f"The warm-up of {self.warmup_steps} steps and optimizer.cooldown_steps, {cooldown}, overlap "
                f"in a run of {self.steps} steps.",
                "Shorten one of them.",
            )

    @property
    def warmup_steps(self) -> int:
        return self.optimizer.count_warmup_steps(self.steps)

    @property
    def run_folder(self) -> RunFolder:
        if self.run_dir is None:
            raise UserError("run_dir is not set.", "Give --run_dir a folder for the run.")
        return RunFolder(Path(self.run_dir).expanduser())

    @property
    def context(self) -> int:
        """The number of tokens in the longest sample."""
        return self.data.context if self.task.name is None else self.task.last_length

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether all micro-batches have one shape. A task's samples grow, and media lose their padding."""
        return self.task.name is None and not self.model.takes_media

    @property
    def tokens_per_step(self) -> int:
        return self.batch.size * self.data.context


def preset_names() -> list[str]:
    return _PRESETS.names()


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """Read a preset or a YAML file, and apply overrides, whose keys may be dotted or nested."""
    values: dict[str, Any] = {}
    stated: set[str] = set()
    elastic: frozenset[str] = frozenset()
    for path, tree in _PRESETS.read_layers(source):
        with name_file_in_errors(path):
            layer = parse_settings(TrainConfig, tree)
            values = _overlay(values, layer)
        if path.parent != PRESETS:
            stated |= layer.keys()
        elastic = ELASTIC if path == PRESETS / "tiny.yaml" else elastic.difference(layer)
    given = parse_settings(TrainConfig, overrides or {})
    config = build_config(TrainConfig, _overlay(values, given))
    return replace(config, stated=frozenset(stated | given.keys()), elastic=elastic.difference(given))


def _overlay(values: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    if "steps" in layer and layer.get("tokens"):
        raise UserError(f"steps is {layer['steps']}, and tokens is set too. Keep one.")
    return values | {other: None for key, other in OVERRULED_BY.items() if key in layer} | layer


def load_run_config(run_dir: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """Read the config that a run has stored, and apply overrides. A mixer that it names must be trusted."""
    run, overrides = RunFolder(Path(run_dir).expanduser()), overrides or {}
    # A folder cannot vouch for its own code, and may have moved.
    config = load_config(run.config, {"trust_code": False, "run_dir": run_dir, **overrides})
    check_trusted(config.model, run.path, config.trust_code or "model.mixer" in overrides)
    return config


def to_yaml(config: TrainConfig) -> str:
    """Write out every setting, in a form that `load_config` reads back."""
    tree: dict[str, Any] = {}
    for key, value in flatten_config(config).items():
        if (key, value) not in OMITTED_DEFAULTS.items():
            section, _, name = key.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def resolve_precision(precision: Precision, device_type: str) -> Precision:
    if precision != "auto":
        return precision
    return "bf16" if device_type == "cuda" else "fp32"


def should_compile(config: TrainConfig, device_type: str) -> bool:
    """Resolve `compile`. `auto` compiles only where a resumed run is sure to get the same kernels."""
    if config.compile != "auto":
        return config.compile
    suits = config.has_fixed_shapes and not config.model.has_own_mixer and config.deepspeed.zero_stage != 3
    return device_type == "cuda" and suits


def absolute_path(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """Make the config's paths absolute. A name that is no file may be a hub id, and is left alone."""

    def if_local(name: str | None) -> str | None:
        return absolute_path(name) if name and Path(name).expanduser().exists() else name

    data = config.data
    mix: dict[str, float] = {}
    for path, weight in data.mix.items():
        mix[absolute_path(path)] = mix.get(absolute_path(path), 0.0) + weight
    return replace(
        config,
        run_dir=config.run_dir and absolute_path(config.run_dir),
        init_from=if_local(config.init_from),
        branch_from=config.branch_from and absolute_path(config.branch_from),
        data=replace(data, path=data.path and absolute_path(data.path), mix=mix),
        probe=replace(config.probe, data=if_local(config.probe.data)),
    )
