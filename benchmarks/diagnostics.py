"""Measure what the diagnostics cost, as a share of the CPU time of the steps, within one run.

    python benchmarks/diagnostics.py --config tiny --data.path sets/web --steps 200

It takes the flags of `trapezia train`, and diagnoses every fourth step. That step and the next, during which
the loggers may still be plotting, are compared with the two plain steps after them.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

from trapezia.cli.main import main
from trapezia.train.config import DiagnosticsConfig
from trapezia.train.loop import Loop

PERIOD = 4
QUIET = ("--validation.tokens=0", "--checkpoint.every=0", f"--diagnostics.every={PERIOD}")


def measure(flags: list[str], run_dir: str) -> dict[str, float]:
    began, train_step = {}, Loop.train_step

    def timed(loop: Loop, step: int, *arguments: Any) -> Any:
        began[step] = time.process_time()
        return train_step(loop, step, *arguments)

    with patch.object(Loop, "train_step", timed), redirect_stdout(sys.stderr):
        if status := main(["train", *flags, f"--run_dir={run_dir}", *QUIET]):
            raise SystemExit(status)
    starts = range(PERIOD, len(began) - PERIOD + 1, PERIOD)
    if not starts:
        raise SystemExit(f"Give --steps {2 * PERIOD} or more.")
    plain = [(began[step + 4] - began[step + 2]) / 2 for step in starts]
    pairs = zip(starts, plain, strict=True)
    extra = statistics.median((began[step + 2] - began[step]) / seconds - 2 for step, seconds in pairs)
    return {
        "diagnosed_steps": len(starts),
        "step_seconds": statistics.median(plain),
        "cost_in_steps": extra,
        "percent_at_default": 100 * extra / DiagnosticsConfig().every,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(sys.argv[1:], folder)))
