"""The state-tracking tasks, and training batches whose samples grow longer over a run.

The tasks are parity, counting modulo 3, and arithmetic modulo 3. A sample's length counts its answer, so a
sample of length n has n − 1 input symbols. An expression and its `=` are an even number of symbols, so
arithmetic rounds an even length down.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Literal

import numpy as np

from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.order import make_generator
from trapezia.data.tokenizer import Tokenizer, symbol_tokenizer
from trapezia.errors import UserError
from trapezia.settings import check_bounds, setting

SHORTEST, LONGEST = 3, 1 << 16  # of a sample
PLUS, MINUS, TIMES, EQUALS = range(3, 7)
# The test samples of versions before 0.3.0 were scored in trials of recipes, so these are a second draw.
TEST_DRAW = 2


@dataclass(frozen=True)
class Task:
    name: str
    symbols: str  # by id; the answers are the first `modulus` of them
    modulus: int

    def input_sizes(self, lengths: np.ndarray) -> np.ndarray:
        """Count the input symbols in samples of the given lengths."""
        return lengths - 1 - (lengths - 1) % 2 if self.name == "arithmetic" else lengths - 1

    def scaled_accuracy(self, accuracy: float) -> float:
        """Scale an accuracy so that chance is 0 and every answer right is 100."""
        return 100 * (accuracy * self.modulus - 1) / (self.modulus - 1)

    def tokenizer(self) -> Tokenizer:
        """Make a tokenizer with one token a symbol, so that a checkpoint names its task and takes prompts."""
        return symbol_tokenizer(self.name, self.symbols)


TASKS = {
    task.name: task
    for task in (Task("parity", "01", 2), Task("mod3", "012", 3), Task("arithmetic", "012+-*=", 3))
}


def find_task(tokenizer: Tokenizer, source: str) -> Task:
    """Return the task that a checkpoint's tokenizer belongs to. `source` names the checkpoint in an error."""
    for task in TASKS.values():
        if task.tokenizer().fingerprint == tokenizer.fingerprint:
            return task
    raise UserError(f"{source} was not trained on a state-tracking task ({', '.join(TASKS)}).")


def draw_samples(
    task: Task, sizes: np.ndarray, random: np.random.Generator, *, every_prefix: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Draw one row of input symbols for each of the (rows,) sizes.

    Returns the inputs and the answer to every prefix, both (rows, largest size). The answer is NO_LOSS in the
    padding on the right, where a prefix has none, and without `every_prefix` everywhere but at a row's end.
    """
    shape, rows, last = (len(sizes), int(sizes.max())), np.arange(len(sizes)), sizes - 1
    if task.name == "arithmetic":
        inputs = random.integers(task.modulus, size=shape)
        inputs[:, 1::2] = random.integers(PLUS, TIMES + 1, size=inputs[:, 1::2].shape)
        answers = _evaluate_prefixes(inputs, task.modulus)
        inputs[rows, last], answers[rows, last] = EQUALS, answers[rows, last - 1]
    else:
        inputs = random.integers(2, size=shape)
        if every_prefix:
            answers = inputs.cumsum(1) % task.modulus
        else:  # Counting every prefix would take a stack longer than drawing the bits does.
            ones = inputs.sum(1, keepdims=True, where=np.arange(shape[1]) < sizes[:, None])
            answers = np.broadcast_to(ones % task.modulus, shape)
    scored = np.arange(shape[1]) < sizes[:, None] if every_prefix else (rows, last)
    targets = np.full(shape, NO_LOSS)
    targets[scored] = answers[scored]
    return inputs, targets


def draw_held_out(
    task: Task, split: str, length: int, block: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a block of validation or test samples, the same for every run.

    Returns (count, size) inputs and their (count,) answers.
    """
    sizes = task.input_sizes(np.full(count, length))
    key = (length, block, TEST_DRAW) if split == "test" else (length, block)
    inputs, answers = draw_samples(task, sizes, make_generator(split, *key), every_prefix=False)
    return inputs, answers[:, -1]


def _evaluate_prefixes(inputs: np.ndarray, modulus: int) -> np.ndarray:
    """Compute each expression's value up to each digit: the finished terms, plus the open product."""
    values = np.full_like(inputs, NO_LOSS)
    finished, product = np.zeros_like(inputs[:, 0]), inputs[:, 0]
    values[:, 0] = product
    for place in range(2, inputs.shape[1], 2):
        operator, digit = inputs[:, place - 1], inputs[:, place]
        finished = np.where(operator == TIMES, finished, finished + product) % modulus
        product = np.where(operator == TIMES, product, np.where(operator == PLUS, 1, -1)) * digit % modulus
        values[:, place] = (finished + product) % modulus
    return values


# The curriculum


@dataclass(frozen=True)
class TaskConfig:
    """A synthetic task to train on, in place of text. A state-tracking sample's length counts its answer."""

    name: Literal["parity", "mod3", "arithmetic", "mqar"] | None = setting(
        None,
        "The synthetic task to train on. Leave it unset to train on text.",
    )
    first_length: int = setting(
        40, "Length of the longest sample at the first step, with its answer.", ge=SHORTEST, le=LONGEST
    )
    last_length: int = setting(
        160,
        "Length of the longest sample once the ramp is over, and of every MQAR sample.",
        ge=SHORTEST,
        le=LONGEST,
    )
    ramp_steps: int = setting(6000, "Number of steps over which the longest sample grows.", gt=0)
    ramp: Literal["linear", "geometric"] = setting(
        "linear", "Whether the longest sample grows by a fixed amount or by a fixed factor each step."
    )
    lengths: Literal["uniform", "longest"] = setting(
        "uniform", "Whether a sample's length is uniform from 3 to the longest, or is always the longest."
    )
    supervision: Literal["last", "every"] = setting(
        "last", "Whether the loss is on the final answer alone, or on the answer to every prefix."
    )
    test_length: int = setting(224, "Length of the validation and test samples.", ge=SHORTEST, le=LONGEST)
    validation_samples: int = setting(1024, "Number of samples in each validation.", gt=0)
    initial_step: float | None = setting(
        None, "Start every head with Δ near this value, in place of the usual small steps.", gt=0
    )
    initial_decay: float | None = setting(
        None, "Start every head with this decay rate, in place of the usual fast decay.", gt=0
    )
    pairs: int = setting(16, "Pairs of a key and a value in an MQAR sample.", gt=0)
    vocab_size: int = setting(8192, "Token ids of MQAR. Half are keys and half values.", ge=4, le=1 << 20)

    def __post_init__(self) -> None:
        check_bounds(self, "task.")

    def longest(self, step: int) -> int:
        """Return the length of the longest sample at a step, counting steps from 0."""
        first, last, share = self.first_length, self.last_length, min(step / self.ramp_steps, 1)
        return round(
            first + (last - first) * share if self.ramp == "linear" else first * (last / first) ** share
        )


@dataclass(frozen=True)
class TaskBatches:
    """The `BatchSource` of a task.

    Each step has a random stream of its own, so every rank can draw the whole step and take its own rows.
    """

    config: TaskConfig
    batch_size: int
    seed: int
    shuffle: int = 0  # gives other symbols at the same lengths, for a run that starts from another's weights

    @cached_property
    def task(self) -> Task:
        return TASKS[str(self.config.name)]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.task.name.encode()).hexdigest()[:16]

    def tokenizer(self) -> Tokenizer:
        return self.task.tokenizer()

    def batch(self, indices: Sequence[int]) -> Batch:
        parts = [
            self.draw_step(step)[[index % self.batch_size for index in own]]
            for step, own in groupby(indices, lambda index: index // self.batch_size)
        ]
        return Batch(
            _stack_rows([part.inputs for part in parts], 0),
            _stack_rows([part.targets for part in parts], NO_LOSS),
            sizes=np.concatenate([part.sizes for part in parts]),
        )

    def target_count(self, indices: Sequence[int]) -> int:
        if self.config.supervision == "last":
            return len(indices)
        return int((self.batch(indices).targets != NO_LOSS).sum())

    def tokens_through(self, step: int) -> int:
        """Count the input symbols of the first `step` steps."""
        totals = _TOKEN_TOTALS.setdefault(self, [0])
        while len(totals) <= step:
            totals.append(totals[-1] + int(self._draw_sizes(len(totals) - 1).sum()))
        return totals[step]

    @lru_cache(maxsize=64)  # noqa: B019 (for its batch, and again for its count of tokens)
    def _draw_sizes(self, step: int) -> np.ndarray:
        longest = self.config.longest(step)
        shortest = SHORTEST if self.config.lengths == "uniform" else longest
        random = make_generator("train", self.seed, step, 0)
        return self.task.input_sizes(random.integers(shortest, longest + 1, self.batch_size))

    def draw_step(self, step: int) -> Batch:
        """Draw the whole batch of a step, counting steps from 0."""
        sizes, random = self._draw_sizes(step), make_generator("train", self.seed, step, 1 + self.shuffle)
        inputs, targets = draw_samples(
            self.task, sizes, random, every_prefix=self.config.supervision == "every"
        )
        return Batch(inputs, targets, sizes=sizes)


# The running totals of `tokens_through`, shared by equal sources, so that a run counts each step only once.
_TOKEN_TOTALS: dict[TaskBatches, list[int]] = {}


def _stack_rows(arrays: Sequence[np.ndarray], padding: int) -> np.ndarray:
    """Stack (rows, width) arrays, padding the narrower ones on the right."""
    width = max(rows.shape[1] for rows in arrays)
    padded = [np.pad(rows, [(0, 0), (0, width - rows.shape[1])], constant_values=padding) for rows in arrays]
    return np.concatenate(padded)
