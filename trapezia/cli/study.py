"""Run every step of a study, from text to report: here, or as Slurm jobs.

Finished steps are skipped, so the same command continues a study that stopped or that has grown.

Example:
  trapezia study --config tiny --out runs/tiny --seeds 1 2 3
  trapezia study --config paper --out runs/paper --slurm --site site.yaml
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.cli.studies import add_study_flags, folder_of, opened, overrides_of, parsed, run_locally
from trapezia.errors import UserError
from trapezia.slurm.site import Site, load_site
from trapezia.study.config import Study
from trapezia.study.folder import StudyFolder
from trapezia.study.steps import Step
from trapezia.tables import Table


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_study_flags(parser)
    add("--out", help="The study's folder. By default runs/NAME, after the preset or the file.")
    add("--seeds", type=int, nargs="+", help="Train every arm with each of these, in place of the study's.")
    add("--slurm", action="store_true", help="Submit the steps to Slurm, and return.")
    add("--site", help="A YAML file that describes the cluster: partition, account, GPUs, set-up lines.")
    add("--smoke", action="store_true", help="Only the smoke test: 50 steps of each arm in its real shape.")
    add("--dry_run", action="store_true", help="List the steps and write the job scripts. Run nothing.")


def run(args: Namespace) -> Result:
    from trapezia.study.commands import steps_of
    from trapezia.study.editions import study_as_begun

    if args.site and not (args.slurm or args.dry_run):
        raise UserError("--site describes a cluster. Add --slurm to submit to it, or leave --site out.")
    folder = folder_of(args.out or f"runs/{Path(args.config).stem}")
    study, site = study_as_begun(args.config, overrides_of(args), folder), load_site(args.site)
    steps = steps_of(study, folder, smoke_only=args.smoke)
    if args.dry_run:
        return _dry_run(steps, site, folder)
    return _submit(study, steps, site, folder) if args.slurm else run_locally(study, steps, folder)


def _dry_run(steps: Sequence[Step], site: Site, folder: StudyFolder) -> Result:
    from trapezia.slurm.submission import write_dry_run

    parsed(steps)
    scripts = write_dry_run(steps, site, folder)
    listed = [
        {"name": step.name, "ranks": step.ranks, "needs": step.needs, "command": step.command_line}
        for step in steps
    ]
    rows = [[step.name, str(step.ranks or ""), step.command_line] for step in steps]
    note = f"Nothing was run. The {len(scripts)} job scripts are in {folder.dry_run}."
    data = {"out": str(folder.path), "steps": listed, "scripts": list(map(str, scripts))}
    return Result(data, [Table("", ("step", "ranks", "command"), rows), note])


def _submit(study: Study, steps: Sequence[Step], site: Site, folder: StudyFolder) -> Result:
    from trapezia.slurm import client
    from trapezia.slurm.submission import submit
    from trapezia.study.opening import read_steps, relist_steps

    client.require("sbatch")
    earlier = read_steps(folder) if folder.description.is_file() else []
    with opened(study, steps, folder, offline=site.offline):
        try:
            jobs = submit(steps, site, folder)
        except BaseException:
            relist_steps(earlier, folder)
            raise
    shown: list[Table | str] = [Table("Submitted", ("step", "job"), list(jobs.items()))]
    follow = f"Follow it with: trapezia status {shlex.quote(str(folder.path))}"
    data = {"out": str(folder.path), "submitted": jobs, "report": steps[-1].output}
    return Result(data, [*(shown if jobs else ["Every step is finished or queued."]), follow])
