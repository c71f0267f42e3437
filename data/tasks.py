"""The state-tracking tasks: parity, counting modulo 3, and arithmetic modulo 3.

A sample's length counts its answer, so a sample of length n has n − 1 input symbols. An expression
and its `=` are an even number of symbols, so arithmetic rounds an even length down.
"""

from dataclasses import dataclass

import numpy as np

from trapezia.data.batch import NO_LOSS
from trapezia.data.tokenizer import Tokenizer, symbol_tokenizer
from trapezia.errors import UserError

SPLITS = ("train", "validation", "test")
SHORTEST = 3
PLUS, MINUS, TIMES, EQUALS = range(3, 7)


@dataclass(frozen=True)
class Task:
    name: str
    symbols: str  # by id; the answers are the first `modulus` of them
    modulus: int

    def input_sizes(self, lengths: np.ndarray) -> np.ndarray:
        return lengths - 1 - (lengths - 1) % 2 if self.name == "arithmetic" else lengths - 1

    def scaled_accuracy(self, accuracy: float) -> float:
        """0 at chance, and 100 when every answer is right."""
        return 100 * (accuracy * self.modulus - 1) / (self.modulus - 1)

    def tokenizer(self) -> Tokenizer:
        """A token a symbol, so that checkpoints say what they were trained on and take prompts."""
        return symbol_tokenizer(self.name, self.symbols)


TASKS = {
    task.name: task
    for task in (Task("parity", "01", 2), Task("mod3", "012", 3), Task("arithmetic", "012+-*=", 3))
}


def find_task(tokenizer: Tokenizer, source: str) -> Task:
    for task in TASKS.values():
        if task.tokenizer().fingerprint == tokenizer.fingerprint:
            return task
    raise UserError(f"{source} was not trained on a state-tracking task ({', '.join(TASKS)}).")


def generator(split: str, *key: int) -> np.random.Generator:
    """Splits never share a stream, whatever their keys."""
    return np.random.default_rng(np.random.SeedSequence(list(key), spawn_key=(SPLITS.index(split),)))


def draw(task: Task, sizes: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of so many input symbols, padded on the right, and the answer to every prefix that has one."""
    shape = len(sizes), int(sizes.max())
    if task.name == "arithmetic":
        inputs = random.integers(task.modulus, size=shape)
        inputs[:, 1::2] = random.integers(PLUS, TIMES + 1, size=inputs[:, 1::2].shape)
        answers = _running_values(inputs, task.modulus)
        rows, last = np.arange(len(sizes)), sizes - 1
        inputs[rows, last], answers[rows, last] = EQUALS, answers[rows, last - 1]
    else:
        inputs = random.integers(2, size=shape)
        answers = inputs.cumsum(1) % task.modulus
    answers[np.arange(shape[1]) >= sizes[:, None]] = NO_LOSS
    return inputs, answers


def draw_held_out(
    task: Task, split: str, length: int, block: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """A block of validation or test samples, the same for every run, and their answers."""
    sizes = task.input_sizes(np.full(count, length))
    inputs, answers = draw(task, sizes, generator(split, length, block))
    return inputs, answers[:, -1]


def _running_values(inputs: np.ndarray, modulus: int) -> np.ndarray:
    """The value of the expression up to each digit: the finished terms, plus the open product."""
    values = np.full_like(inputs, NO_LOSS)
    finished, product = np.zeros_like(inputs[:, 0]), inputs[:, 0]
    values[:, 0] = product
    for place in range(2, inputs.shape[1], 2):
        operator, digit = inputs[:, place - 1], inputs[:, place]
        finished = np.where(operator == TIMES, finished, finished + product) % modulus
        product = np.where(operator == TIMES, product, np.where(operator == PLUS, 1, -1)) * digit % modulus
        values[:, place] = (finished + product) % modulus
    return values
