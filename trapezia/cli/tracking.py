"""Select among state-tracking runs on validation, test the selected checkpoints, and write the report.

Runs that share a task and an `arm` label are one model's sweep of learning rates and seeds.

Example:
  trapezia tracking runs/sweep/* --out report.html
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.flags import add_compute_flags, add_trust_flag, subject_options
from trapezia.errors import UserError
from trapezia.eval.options import TRACKING_PRECISION, TRACKING_TEST_SAMPLES
from trapezia.ranks import current_ranks
from trapezia.stopping import stop_requests


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", help="Run folders.")
    add("--out", action="append", help="Write the report to this .html, .md, .csv or .json file. Repeatable.")
    add("--samples", type=int, default=TRACKING_TEST_SAMPLES, help="Test samples at the test length.")
    add("--unfinished", action="store_true", help="Select and test although some runs are not finished.")
    add_trust_flag(parser)
    add_compute_flags(parser)
    parser.set_defaults(precision=TRACKING_PRECISION)


def run(args: Namespace) -> Result:
    if args.samples < 1:
        raise UserError(f"--samples is {args.samples}, and must be at least 1.")
    paths = [Path(path).expanduser() for path in args.out or ()]
    with stop_requests() as stop:
        from trapezia.eval.report.members import read_members
        from trapezia.eval.report.output import check_destination
        from trapezia.eval.tracking import report
        from trapezia.eval.tracking.selection import select
        from trapezia.eval.tracking.testing import put_to_test

        for path in paths:
            check_destination(path)
        members = read_members([Path(run).expanduser() for run in args.runs])
        choices = select(members, unfinished=args.unfinished)
        options = subject_options(args)
        results = [put_to_test(choice, args.samples, options, stop) for choice in choices]
    if not current_ranks().is_first:  # The others measure their shares, and hold no results.
        return Result({}, [])
    report.write(results, paths)
    written = [f"Report: {', '.join(map(str, paths))}"] if paths else []
    return Result(report.as_data(results), [report.summary_table(results), *written])
