"""Accuracy on the streams of `trapezia aperture streams`, and with their media shuffled or widths permuted.

The split is validation unless you ask for the tests, which are meant to be looked at once.

Example:
  trapezia eval aperture runs/exact --data sets/onset --split test
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, evaluate
from trapezia.data.media.synthetic.tasks import StreamFolder

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_evaluation_flags(parser, limit="streams of each condition", batch_size=None, intervention=None)
    add("--data", required=True, help="The folder of streams.")
    add("--split", choices=("validation", "test"), default="validation", help="Which streams to score.")


def run(args: Namespace) -> Result:
    def plan(subject: Subject) -> Job:
        from trapezia.eval.aperture.accuracy import aperture_job

        folder = StreamFolder(Path(args.data).expanduser().absolute())
        return aperture_job(subject, folder, args.split, args.limit)

    return evaluate(args, plan)
