"""Training batches of a state-tracking task, whose samples grow longer over the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Literal

import numpy as np

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.tasks import SHORTEST, TASKS, draw, generator
from trapezia.errors import UserError

LONGEST = 1 << 16


@dataclass(frozen=True)
class TaskConfig:
    """A state-tracking task, in place of text. Lengths count the answer.

    Args:
        name: The task; unset for text.
        first_length: The longest sample at the first step.
        last_length: The longest sample once the ramp is over.
        ramp_steps: Steps over which the longest sample grows.
        ramp: Whether it grows by a fixed amount or by a fixed factor.
        lengths: Each sample's length is uniform from 3 to the longest, or is the longest.
        supervision: The loss is on the answer, or on the answer to every prefix.
        test_length: Length of the validation and test samples.
        validation_samples: Samples in each validation.
        initial_step: Start every head with Δ near this, in place of the usual small steps.
        initial_decay: Start every head with this decay rate, in place of the usual fast decay.
    """

    name: Literal["parity", "mod3", "arithmetic"] | None = None
    first_length: int = 40
    last_length: int = 160
    ramp_steps: int = 6000
    ramp: Literal["linear", "geometric"] = "linear"
    lengths: Literal["uniform", "longest"] = "uniform"
    supervision: Literal["last", "every"] = "last"
    test_length: int = 224
    validation_samples: int = 1024
    initial_step: float | None = None
    initial_decay: float | None = None

    def __post_init__(self) -> None:
        for name in ("first_length", "last_length", "test_length"):
            if not SHORTEST <= getattr(self, name) <= LONGEST:
                raise UserError(
                    f"task.{name} is {getattr(self, name)}, and must be {SHORTEST} to {LONGEST:,}."
                )
        for name in ("ramp_steps", "validation_samples", "initial_step", "initial_decay"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise UserError(f"task.{name} is {getattr(self, name)}, and must be above 0.")

    def longest(self, step: int) -> int:
        """At a step, counted from 0."""
        first, last, share = self.first_length, self.last_length, min(step / self.ramp_steps, 1)
        return round(
            first + (last - first) * share if self.ramp == "linear" else first * (last / first) ** share
        )


@dataclass(frozen=True)
class TaskBatches:
    """A step's samples come from a stream of their own, so every rank can draw the step and take its rows."""

    config: TaskConfig
    batch_size: int
    seed: int
    shuffle: int = 0  # other symbols at the same lengths, for a run that starts from another's weights

    def batch(self, indices: Sequence[int]) -> Batch:
        parts = [
            self._step(step)[[index % self.batch_size for index in own]]
            for step, own in groupby(indices, lambda index: index // self.batch_size)
        ]
        width = max(part.inputs.shape[1] for part in parts)

        def joined(arrays: list[np.ndarray], filler: int) -> np.ndarray:
            padded = (
                np.pad(rows, [(0, 0), (0, width - rows.shape[1])], constant_values=filler) for rows in arrays
            )
            return np.concatenate(list(padded))

        inputs, targets = joined([p.inputs for p in parts], 0), joined([p.targets for p in parts], NO_LOSS)
        return Batch(inputs, targets, sizes=np.concatenate([part.sizes for part in parts]))

    def target_count(self, indices: Sequence[int]) -> int:
        if self.config.supervision == "last":
            return len(indices)
        return int((self.batch(indices).targets != NO_LOSS).sum())

    def tokens_through(self, step: int) -> int:
        """The input symbols of the first `step` steps."""
        totals = _running_totals(self)
        while len(totals) <= step:
            totals.append(totals[-1] + int(self._sizes(len(totals) - 1).sum()))
        return totals[step]

    def _sizes(self, step: int) -> np.ndarray:
        longest = self.config.longest(step)
        shortest = SHORTEST if self.config.lengths == "uniform" else longest
        lengths = generator("train", self.seed, step, 0).integers(shortest, longest + 1, self.batch_size)
        return TASKS[str(self.config.name)].input_sizes(lengths)

    def _step(self, step: int) -> Batch:
        sizes = self._sizes(step)
        inputs, targets = draw(
            TASKS[str(self.config.name)], sizes, generator("train", self.seed, step, 1 + self.shuffle)
        )
        if self.config.supervision == "last":
            targets[np.arange(targets.shape[1]) < sizes[:, None] - 1] = NO_LOSS
        return Batch(inputs, targets, sizes=sizes)


@cache
def _running_totals(_batches: TaskBatches) -> list[int]:
    return [0]
