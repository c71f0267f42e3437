"""The table of synthetic tasks that a run can train on in place of text."""

from collections.abc import Callable
from dataclasses import dataclass

from trapezia.data.mqar import Mqar, MqarBatches
from trapezia.data.state_tracking import TASKS, TaskBatches, TaskConfig


@dataclass(frozen=True)
class TaskKind:
    """What training and studies need to know of a task."""

    open_batches: Callable[[TaskConfig, int, int], TaskBatches | MqarBatches]  # given a batch size and a seed
    unread_keys: tuple[str, ...]  # of `TaskConfig`
    validation_keys: tuple[str, ...]  # of `TaskConfig`: those that decide its validation samples
    tested_by_report: bool  # `trapezia tracking` tests its runs. Otherwise a study's evaluations do.


def _open_mqar(config: TaskConfig, batch_size: int, seed: int) -> MqarBatches:
    task = Mqar(config.vocab_size, config.last_length, config.pairs)
    task.check("task.last_length", "task.pairs")
    return MqarBatches(task, batch_size, seed)


_CURRICULUM_KEYS = ("first_length", "ramp_steps", "ramp", "lengths", "supervision", "test_length")
TASK_KINDS = {
    **dict.fromkeys(
        TASKS, TaskKind(TaskBatches, ("pairs", "vocab_size"), ("test_length",), tested_by_report=True)
    ),
    "mqar": TaskKind(
        _open_mqar, _CURRICULUM_KEYS, ("pairs", "vocab_size", "last_length"), tested_by_report=False
    ),
}


def open_batches(config: TaskConfig, batch_size: int, seed: int) -> TaskBatches | MqarBatches:
    """Make the batches of the task that the config names, or refuse settings that give no samples."""
    return TASK_KINDS[str(config.name)].open_batches(config, batch_size, seed)


def is_tested_by_report(name: str | None) -> bool:
    return name in TASK_KINDS and TASK_KINDS[name].tested_by_report
