"""Perplexity of long books by context length, streamed through the recurrent state.

Each window runs from a zero state, and only its last tokens are scored.

Example:
  trapezia eval pg19 runs/rotary --lengths 2000 16000 64000
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.evaluation import add_evaluation_flags, add_source_flags, books_of, evaluate
from trapezia.eval.options import WindowProtocol

if TYPE_CHECKING:
    from trapezia.eval.job import Job
    from trapezia.eval.subject import Subject


def configure(parser: ArgumentParser) -> None:
    paper = WindowProtocol()
    add = parser.add_argument
    add_evaluation_flags(parser, limit="windows of each length")
    add_source_flags(parser, "the test split of PG-19")
    add("--lengths", type=int, nargs="+", default=list(paper.lengths), help="Tokens in a window.")
    add(
        "--protocol",
        choices=("strided", "probe"),
        default=paper.name,
        help="strided: about ten windows a book. probe: one span a book, the same targets at every length.",
    )
    add("--scored", type=int, default=paper.scored, help="Tokens scored at the end of each window.")
    add("--books", type=int, default=paper.books, help="Books that the probe draws.")
    add("--seed", type=int, default=paper.seed, help="Seed of the probe's draw.")


def run(args: Namespace) -> Result:
    protocol = WindowProtocol(args.protocol, tuple(args.lengths), args.scored, args.books, args.seed)

    def plan(subject: Subject) -> Job:
        from trapezia.eval.books import read_books
        from trapezia.eval.pg19 import pg19_job

        return pg19_job(read_books(books_of(args), subject.tokenizer), protocol, args.batch_size, args.limit)

    return evaluate(args, plan)
