"""How far a state-tracking model's pairs turn on each input symbol, and the pair nearest to a counter.

Example:
  trapezia probe pairs runs/mod3
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, evaluate
from trapezia.eval.options import TRACKING_PRECISION

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add_evaluation_flags(parser, limit=None, batch_size=None, intervention=None)
    parser.set_defaults(precision=TRACKING_PRECISION)


def run(args: Namespace) -> Result:
    def plan(subject: Subject) -> Job:
        from trapezia.data.tasks import find_task
        from trapezia.eval.tracking.pairs import pairs_job

        return pairs_job(find_task(subject.tokenizer, args.checkpoint), subject)

    return evaluate(args, plan)
