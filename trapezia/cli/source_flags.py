"""The arguments that `tokenizer` and `prepare` share."""

import re
from decimal import Decimal

from jsonargparse import ArgumentParser, Namespace

from trapezia.data.sources import Source
from trapezia.errors import UserError

MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def add_source_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", help="Files, folders, globs, hub data sets (OWNER/NAME), or fineweb-edu.")
    add("--text_field", help="The column that holds a record's text, if it is not `text`.")
    add("--subset", help="The subset of a hub data set.")
    add("--split", help="The split of a hub data set, if it is not `train`.")
    add("--revision", help="The branch, tag or commit of a hub data set.")
    add("--encoding", help="The encoding of the files, if not UTF-8.")
    add("--skip_bad", action="store_true", help="Count broken records and files instead of stopping.")


def source_of(args: Namespace) -> Source:
    return Source(tuple(args.sources), args.text_field, args.subset, args.split, args.revision, args.encoding)


def count_of(args: Namespace, flag: str) -> int:
    """A whole number as people write it: 10000000, 10_000_000, 10,000,000, 1e7 or 10M."""
    plain = re.sub(r"[_,](?=\d{3}(?!\d))", "", str(args[flag]).strip().lower())
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?(?:e\+?\d{1,2})?)([kmbt]?)", plain):
        value = Decimal(match[1]) * MULTIPLES[match[2]]
        if value == int(value) and value < 2**62:
            return int(value)
    raise UserError(f"--{flag} is {args[flag]}, and should be a count such as 5000, 10M or 1e9.")
