"""Perplexity under phase interventions, as ratios to the native model on the same strided windows.

The conditions are native, removal, reversal, shuffle, decay, tail_b, tail_c and tail_both. Each can
be limited, as in removal,layers=0:4,tokens=1000:2000, and FILE.py:function names one of your own.

Example:
  trapezia probe perplexity runs/rotary --lengths 2000 16000 --conditions removal reversal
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
    add_evaluation_flags(parser, limit="windows of each length", intervention=None)
    add_source_flags(parser, "the test split of PG-19")
    add("--lengths", type=int, nargs="+", default=list(paper.lengths), help="Tokens in a window.")
    add("--conditions", nargs="+", help="By default all eight. native is always measured.")
    add("--scored", type=int, default=paper.scored, help="Tokens scored at the end of each window.")
    add("--seed", type=int, default=0, help="Seed of shuffle and decay.")


def run(args: Namespace) -> Result:
    protocol = WindowProtocol("strided", tuple(args.lengths), args.scored)

    def plan(subject: Subject) -> Job:
        from trapezia.eval.books import read_books
        from trapezia.eval.probes.perplexity import choose_conditions, perplexity_job

        config = subject.model.config
        conditions = choose_conditions(args.conditions, config, args.seed)
        books = read_books(books_of(args), subject.tokenizer)
        return perplexity_job(books, protocol, config, conditions, args.seed, args.batch_size, args.limit)

    return evaluate(args, plan)
