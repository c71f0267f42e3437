"""How far each rotary pair turns over a book, and each layer's half-lives, periods and damping ratios.

A non-rotary model has no phase, and gets its half-lives alone.

Example:
  trapezia probe phase runs/rotary --length 16000
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, add_source_flags, books_of, evaluate
from trapezia.errors import UserError
from trapezia.eval.probes.options import PHASE_LENGTH, require_scans

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_evaluation_flags(parser, limit=None, batch_size=None, intervention=None)
    add_source_flags(parser, "the validation split of PG-19")
    add("--length", type=int, default=PHASE_LENGTH, help="Tokens read from the start of the book.")
    add("--book", type=int, help="The book's place in the data, from 0. By default the first long enough.")


def run(args: Namespace) -> Result:
    if args.length < 1:
        raise UserError(f"--length is {args.length}, and must be at least 1.")

    def plan(subject: Subject) -> Job:
        from trapezia.eval.books import read_books
        from trapezia.eval.probes.phase import phase_job

        require_scans("phase", subject.model.config)
        return phase_job(read_books(books_of(args, "validation"), subject.tokenizer), args.length, args.book)

    return evaluate(args, plan)
