"""A state-tracking task as what a run trains on."""

import hashlib
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from trapezia.data.curriculum import TaskBatches, TaskConfig
from trapezia.data.tasks import TASKS, draw_held_out
from trapezia.eval.tracking import BLOCK_SAMPLES, are_correct
from trapezia.train.config import TrainConfig
from trapezia.train.feed import Feed

if TYPE_CHECKING:
    from trapezia.train.engine import Engine


def open_task(config: TrainConfig) -> Feed:
    task = TASKS[str(config.task.name)]
    batches = TaskBatches(config.task, config.batch.size, config.seed)
    return Feed(
        batches=batches,
        fingerprint=hashlib.sha256(task.name.encode()).hexdigest()[:16],
        vocab_size=len(task.symbols),
        tokenizer=task.tokenizer(),
        validate=partial(_validate, config.task),
        reshuffle=lambda shuffle, _start: replace(batches, shuffle=shuffle),
    )


def _validate(config: TaskConfig, engine: "Engine") -> dict[str, float]:
    task, ranks, correct = TASKS[str(config.name)], engine.team.ranks, 0
    blocks = -(-config.validation_samples // BLOCK_SAMPLES)
    # Every rank makes equally many passes, and those past the end do not count.
    for block in range(ranks.rank, blocks + -blocks % ranks.world_size, ranks.world_size):
        inputs, answers = draw_held_out(task, "validation", config.test_length, block, BLOCK_SAMPLES)
        wanted = max(config.validation_samples - block * BLOCK_SAMPLES, 0)
        correct += sum(are_correct(task, engine.logits(inputs)[:, -1], answers)[:wanted])
    accuracy = sum(engine.team.pool(correct=correct)["correct"]) / config.validation_samples
    return {"validation_scaled_accuracy": task.scaled_accuracy(accuracy)}
