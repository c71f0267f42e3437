"""Show each step of a study: its state, progress, loss, time left and log.

Example:
  trapezia status runs/paper
"""

from dataclasses import asdict

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.studies import folder_of, smoke_result
from trapezia.console import warn
from trapezia.study.status import ENDED, standings, status_table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("study", help="The folder that `trapezia study --out` named.")


def run(args: Namespace) -> Result:
    from trapezia.slurm.client import SlurmError
    from trapezia.slurm.submission import job_states
    from trapezia.study.opening import read_steps

    folder = folder_of(args.study)
    steps = read_steps(folder)
    if not steps:
        return Result({"finished": False, "steps": [], "smoke": []}, ["Nothing has been submitted or run."])
    try:
        jobs = job_states(steps, folder)
    except SlurmError as error:
        warn(f"Slurm cannot be asked, so these are the states that the jobs last wrote. {error}")
        jobs = None
    found, smoke = standings(steps, folder, jobs), smoke_result(steps)
    finished = all(each.state in ENDED for each in found)
    data = {"finished": finished, "steps": [asdict(each) for each in found], **smoke.data}
    report = [f"Report: {steps[-1].output}"] if finished else []
    return Result(data, [status_table(found, folder), *smoke.shown, *report])
