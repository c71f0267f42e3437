"""What to benchmark. This module imports no torch."""

import math
from dataclasses import dataclass

from trapezia.errors import UserError

PARTS = ("scan", "step", "inference", "loss")
MOST_TOKENS = 2**24


@dataclass(frozen=True)
class Options:
    lengths: tuple[int, ...] = (2048, 16384, 65536)
    backends: tuple[str, ...] = ()  # If none is named, those that run here are timed.
    batch: int | None = None  # Rows in a step. By default 1 on a CPU, and the micro-batch on a GPU.
    rounds: int = 2  # Each case is timed at least this often,
    seconds: float = 10.0  # and then again until its part has taken this long.

    def __post_init__(self) -> None:
        if not self.lengths or not all(1 <= length <= MOST_TOKENS for length in self.lengths):
            raise UserError(f"--lengths is {list(self.lengths)}, and each must be from 1 to {MOST_TOKENS:,}.")
        for name, count in (("batch", self.batch), ("rounds", self.rounds)):
            if count is not None and count < 1:
                raise UserError(f"--{name} is {count}, and must be at least 1.")
        if not 0 <= self.seconds < math.inf:
            raise UserError(f"--seconds is {self.seconds}, and must be a finite number from 0 up.")
