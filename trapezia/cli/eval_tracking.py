"""Scaled accuracy of a state-tracking model on fresh samples, by length.

The split is validation unless you ask for the test set, which `trapezia tracking` is meant to look at once.

Example:
  trapezia eval tracking runs/mod3 --lengths 160 224 1000
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, evaluate
from trapezia.data.curriculum import LONGEST, TaskConfig
from trapezia.data.tasks import SHORTEST, find_task
from trapezia.errors import UserError
from trapezia.eval.options import TRACKING_PRECISION

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add, paper = parser.add_argument, TaskConfig()
    add_evaluation_flags(parser, limit=None, batch_size=None)
    add("--split", choices=("validation", "test"), default="validation", help="The stream of samples.")
    add("--lengths", type=int, nargs="+", default=[paper.test_length], help="Lengths, with the answer.")
    add("--samples", type=int, default=paper.validation_samples, help="Samples of each length.")
    parser.set_defaults(precision=TRACKING_PRECISION)


def run(args: Namespace) -> Result:
    if args.samples < 1 or not all(SHORTEST <= length <= LONGEST for length in args.lengths):
        raise UserError(f"--samples must be at least 1, and --lengths from {SHORTEST} to {LONGEST:,}.")

    def plan(subject: Subject) -> Job:
        from trapezia.eval.tracking.accuracy import tracking_job

        task = find_task(subject.tokenizer, args.checkpoint)
        return tracking_job(task, args.split, dict.fromkeys(args.lengths, args.samples))

    return evaluate(args, plan)
