"""Report each readout's accuracy on onset or sampling-rate streams, with paired intervals over seeds.

The first run's arm is set against every other, and each arm against itself under the controls. Only the
stored results of `trapezia eval aperture` are read.

Example:
  trapezia aperture report runs/exact/* runs/index/* --out report.html
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", help="Run folders.")
    add("--out", action="append", help="Write the report to this .html, .md, .csv or .json file. Repeatable.")
    add("--evaluations", nargs="*", help="Read only the results with these names. By default, all.")


def run(args: Namespace) -> Result:
    from trapezia.eval.aperture import report
    from trapezia.eval.aperture.contrasts import findings_of
    from trapezia.eval.report.members import read_members
    from trapezia.eval.report.output import check_destination

    paths = [Path(path).expanduser() for path in args.out or ()]
    for path in paths:
        check_destination(path)
    members = read_members([Path(run).expanduser() for run in args.runs], args.evaluations)
    findings = findings_of(members)
    report.write(findings, members, paths)
    written = [f"Report: {', '.join(map(str, paths))}"] if paths else []
    return Result(report.as_data(findings, members), [*report.screen(findings, members), *written])
