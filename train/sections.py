"""The sections of a run's settings, but for the model's and the task's. Imports no torch."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal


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
        zero_stage: 1 shards the optimiser, 2 also gradients, 3 also weights. auto is 0 if that fits, or 1.
        settings: DeepSpeed settings to lay over ours: a mapping, or the path of a JSON file.
        timeout_minutes: A step that takes longer counts as hung, and ends the job.
        long_timeout_minutes: The same for start-up, the first step, validation, a save or a probe.
    """

    zero_stage: Literal["auto", 0, 1, 2, 3] = "auto"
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
