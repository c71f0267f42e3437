"""Report the differences between runs, with paired intervals.

Runs that share an `arm` label, or else all their settings but the seed, are the seeds of one arm.
The first run's arm is the baseline. Only stored results are read: no model is run.

Example:
  trapezia compare runs/non-rotary runs/rotary --out report.html
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.errors import UserError


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", help="Run folders, or folders of evaluation results. The baseline comes first.")
    add(
        "--out",
        action="append",
        help="Write the whole report to this .html, .md, .csv or .json file. Repeatable.",
    )
    add("--evaluations", nargs="*", help="Read only the results with these names. By default, all.")
    add("--title", help="The report's title. By default it names the arms.")


def run(args: Namespace) -> Result:
    from trapezia.eval.report.comparison import compare
    from trapezia.eval.report.data import as_json
    from trapezia.eval.report.members import read_members
    from trapezia.eval.report.output import check_destination, write_reports
    from trapezia.eval.report.terminal import screen

    paths = [Path(path).expanduser() for path in args.out or ()]
    for path in paths:
        check_destination(path)
    comparisons = compare(read_members([Path(run).expanduser() for run in args.runs], args.evaluations))
    if not any(comparison.benchmarks for comparison in comparisons):
        raise UserError(f"{args.runs[0]} has no metrics or results yet, nor has any other run. Train first.")
    write_reports(comparisons, paths, args.title)
    written = [f"Report: {', '.join(map(str, paths))}"] if paths else []
    return Result({**as_json(comparisons), "files": list(map(str, paths))}, [*screen(comparisons), *written])
