"""What happens at each step: its learning rate, micro-batches, validation and save. This imports no torch."""

import math
from collections.abc import Callable

from trapezia.data.tasks import open_batches
from trapezia.errors import UserError
from trapezia.train.config import BatchConfig, OptimizerConfig, TrainConfig


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    """Return the learning rate of a step, counted from 1: a linear warm-up, and then the schedule.

    It depends on the step alone, whereas DeepSpeed's schedulers would stall on a skipped step.
    """
    warmup = optimizer.count_warmup_steps(steps)
    if step <= warmup:
        return optimizer.lr * step / warmup
    remaining = SCHEDULES[optimizer.schedule](optimizer, step, warmup, steps)
    return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * remaining


def _decay_by_cosine(optimizer: OptimizerConfig, step: int, warmup: int, steps: int) -> float:
    cooldown_start = steps - optimizer.cooldown_steps
    reached = min(step, max(cooldown_start, warmup)) if optimizer.cooldown_holds else step
    remaining = _cosine((reached - warmup) / ((optimizer.cosine_steps or steps) - warmup))
    if step > cooldown_start:
        remaining *= _cosine(1 - (steps - step) / optimizer.cooldown_steps)
    return remaining


def _cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


# Each gives the share of lr − min_lr that remains at a step after the warm-up.
SCHEDULES: dict[str, Callable[[OptimizerConfig, int, int, int], float]] = {
    "cosine": _decay_by_cosine,
    "linear": lambda _optimizer, step, warmup, steps: (steps - step) / (steps - warmup),
    "constant": lambda *_: 1.0,
    "wsd": lambda optimizer, step, _warmup, steps: min((steps - step) / optimizer.cooldown_steps, 1.0),
}


def tokens_through(config: TrainConfig, step: int) -> int:
    """Return the number of tokens that a run has read by the end of a step, with a branch's shared past."""
    if config.task.name is None:
        return config.past.tokens + (step - config.past.step) * config.tokens_per_step
    return open_batches(config.task, config.batch.size, config.seed).tokens_through(step)


def split_batch(batch: BatchConfig, world_size: int) -> tuple[int, int]:
    """Return the samples in one rank's micro-batch, and the number of such micro-batches in a step."""
    share, remainder = divmod(batch.size, world_size)
    if remainder:
        fitting = [
            count for count in range(1, min(batch.size, 2 * world_size) + 1) if batch.size % count == 0
        ]
        raise UserError(
            f"batch.size is {batch.size}, which {world_size} ranks cannot share equally. Launch "
            f"{' or '.join(map(str, fitting[-3:]))} ranks, or make batch.size a multiple of {world_size}."
        )
    micro = max(size for size in range(1, min(batch.micro, share) + 1) if share % size == 0)
    return micro, share // micro


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def diagnoses_at(config: TrainConfig, step: int) -> bool:
    every = config.diagnostics.every
    return every > 0 and (step == 1 or is_due(step, every))


def validates_at(config: TrainConfig, step: int) -> bool:
    return step == config.steps or is_due(step, config.validation.every)


def saves_at(config: TrainConfig, step: int) -> bool:
    """Whether a checkpoint is scheduled for the step. The probe needs one whenever validation is due."""
    policy, probed = config.checkpoint, config.probe.data is not None and validates_at(config, step)
    return (
        step == config.steps or probed or is_due(step, policy.every) or is_due(step, policy.milestone_every)
    )
