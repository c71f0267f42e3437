"""The cosine between the decayed state and each update, and the state's RMS, native and with removal.

Each book that reaches the longest length is followed once from its start. Memory does not grow
with the length.

Example:
  trapezia probe state runs/rotary --lengths 8000 16000 64000 --skip 2000
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, add_source_flags, books_of, evaluate
from trapezia.errors import UserError
from trapezia.eval.probes.options import STATE_LENGTHS, STATE_SKIP

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    intervention = "What to compare with native, in place of removal."
    add_evaluation_flags(parser, limit="books", batch_size=1, intervention=intervention)
    add_source_flags(parser, "the validation split of PG-19")
    add("--lengths", type=int, nargs="+", default=list(STATE_LENGTHS), help="Where each time mean ends.")
    add("--skip", type=int, default=STATE_SKIP, help="The position at which the time means start.")


def run(args: Namespace) -> Result:
    lengths = sorted(set(args.lengths))
    if not 0 <= args.skip < lengths[0]:
        raise UserError(
            f"--skip is {args.skip}, and must be from 0 to below the shortest of --lengths, {lengths[0]}."
        )

    def plan(subject: Subject) -> Job:
        from trapezia.eval.books import read_books
        from trapezia.eval.probes.state import state_job

        books = read_books(books_of(args, "validation"), subject.tokenizer)
        return state_job(books, subject, lengths, args.skip, args.batch_size, args.limit)

    return evaluate(args, plan)
