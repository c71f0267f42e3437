"""Compress a prepared media set to a smaller budget, without the media. The same command continues it.

Example:
  trapezia aperture compress sets/clips --out sets/clips-32 --media.picture_tokens 32
"""

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.media_flags import BUDGET_FIELDS, add_recipe_arguments, recipe_changes
from trapezia.cli.prepare import add_workers_argument, summary, workers_of
from trapezia.data.local_files import make_absolute


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", help="A media set. What is not given below stays as it is there.")
    parser.add_argument("--out", required=True, help="The folder to write.")
    add_recipe_arguments(parser, BUDGET_FIELDS, show_defaults=False)
    add_workers_argument(parser)


def run(args: Namespace) -> Result:
    from trapezia.data.preparation.compression import compress_dataset

    out = make_absolute(args.out)
    return summary(
        out, compress_dataset(make_absolute(args.folder), out, recipe_changes(args), workers_of(args))
    )
