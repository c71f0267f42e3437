"""The commands that run and follow a study: `demo`, `study`, `select`, `fetch` and `status`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result, command
from trapezia.console import warn
from trapezia.errors import UserError
from trapezia.eval.results import slug
from trapezia.selection import write_selection
from trapezia.slurm.site import load_site
from trapezia.study.config import PRESETS, Study, load_study, parse_assignments
from trapezia.study.folder import StudyFolder
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.study.local import StudyResult
    from trapezia.study.status import Projection
    from trapezia.study.steps import Step


def add_set_flag(parser: ArgumentParser) -> None:
    text = "Change the study, as in train.steps=100."
    parser.add_argument("--set", nargs="+", action="extend", metavar="KEY=VALUE", help=text)


def _add_config_flags(parser: ArgumentParser) -> None:
    presets = ", ".join(PRESETS.names())
    parser.add_argument("--config", required=True, help=f"A study's YAML file, or a preset: {presets}.")
    add_set_flag(parser)


def _load_study(args: Namespace) -> Study:
    seeds = {"seeds": args.seeds} if args.get("seeds") else {}
    return load_study(args.config, parse_assignments(args.set or []) | seeds)


def name_default_folder(config: str) -> str:
    return f"runs/{Path(config).stem}"


def _add_demo_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", help="The study's folder. By default runs/demo, or runs/demo-NAME for your own text.")
    add("--text", nargs="+", help="Your own files or folders, in place of Python's standard library.")
    add_set_flag(parser)


@command(_add_demo_flags)
def demo(args: Namespace) -> Result:
    """Run a tiny rotary against non-rotary study, from text to report, with no download.

    It trains a tokenizer, pretrains both arms through the `deepspeed` launcher on two CPU ranks or the
    GPUs present, and scores long documents that it held out. The same command continues it.

    Example:
      trapezia demo --text my-books/ --out runs/books
    """
    from trapezia.slurm.submit import require_no_jobs
    from trapezia.study.demo import load_demo, score_demo
    from trapezia.study.local import run_study

    chosen = load_demo(args.text or (), parse_assignments(args.set or []))
    suffix = f"-{slug(Path(args.text[0]).absolute().name)}" if args.text else ""
    result = run_study(chosen, args.out or f"runs/demo{suffix}", check_jobs=require_no_jobs)
    scores, shown = score_demo(chosen, result.folder), _show_result(result)
    figures = {name: getattr(scores, name) for name in ("unigram_perplexity", "validation_perplexity")}
    return Result({**shown.data, **figures}, [scores.table, *shown.shown])


def _add_study_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    _add_config_flags(parser)
    add("--out", help="The study's folder. By default runs/NAME, after the preset or the file.")
    add("--seeds", type=int, nargs="+", help="Train every arm with each of these, in place of the study's.")
    add("--slurm", action="store_true", help="Submit the steps to Slurm, and return.")
    add("--site", help="A YAML file that describes the cluster: partition, account, GPUs, set-up lines.")
    add("--smoke", action="store_true", help="Only the smoke test: 50 steps of each arm in its real shape.")
    add("--dry_run", action="store_true", help="List the steps and write the job scripts. Run nothing.")


@command(_add_study_flags)
def study(args: Namespace) -> Result:
    """Run every step of a study, from text to report: here, or as Slurm jobs.

    Finished steps are skipped, so the same command continues a study that stopped or that has grown.

    Example:
      trapezia study --config tiny --out runs/tiny --seeds 1 2 3
      trapezia study --config paper --out runs/paper --slurm --site site.yaml
    """
    from trapezia.slurm.submit import require_no_jobs, submit_study, write_dry_run
    from trapezia.study.costs import check_data_size
    from trapezia.study.local import run_study
    from trapezia.study.planning import plan_steps

    if args.site and not (args.slurm or args.dry_run):
        raise UserError("--site describes a cluster.", "Add --slurm to submit to it, or leave --site out.")
    chosen, site = _load_study(args), load_site(args.site)
    folder = StudyFolder.at(args.out or name_default_folder(args.config))
    if not (args.slurm or args.dry_run):
        return _show_result(run_study(chosen, folder.path, smoke_only=args.smoke, check_jobs=require_no_jobs))
    steps = plan_steps(chosen, folder, smoke_only=args.smoke)
    if args.dry_run:
        scripts = write_dry_run(steps, site, folder)
        return _show_dry_run(steps, scripts, check_data_size(chosen, folder), folder)
    jobs = submit_study(chosen, steps, folder, site)
    table = Table("Submitted", ("step", "job"), list(jobs.items()))
    follow = f"Follow it with: trapezia status {shlex.quote(str(folder.path))}"
    data = {"out": str(folder.path), "submitted": jobs, "report": steps[-1].output}
    return Result(data, [table if jobs else "Every step is finished or queued.", follow])


def _show_result(result: StudyResult) -> Result:
    smoke = _show_projections(result.projections)
    data = {"out": str(result.folder.path), "ran": result.ran, "report": str(result.report), **smoke.data}
    if "scaled_accuracy" in result.report_data:
        data["scaled_accuracy"] = result.report_data["scaled_accuracy"]
    summary = [text] if (text := result.report_data.get("summary")) else []  # An old report has none.
    return Result(data, [*smoke.shown, *summary, f"Report: {result.report}"])


def _show_projections(projections: Sequence[Projection]) -> Result:
    from trapezia.study.status import make_projection_table

    tables = [make_projection_table(projections)] if projections else []
    return Result({"smoke": [asdict(each) for each in projections]}, tables)


def _show_dry_run(
    steps: Sequence[Step], scripts: Sequence[Path], warnings: Sequence[str], folder: StudyFolder
) -> Result:
    listed = [
        {"name": step.name, "ranks": step.ranks, "needs": step.needs, "command": step.command_line}
        for step in steps
    ]
    rows = [[step.name, str(step.ranks or ""), step.command_line] for step in steps]
    note = f"Nothing was run. The {len(scripts)} job scripts are in {folder.dry_run}."
    data = {
        "out": str(folder.path),
        "steps": listed,
        "scripts": list(map(str, scripts)),
        "warnings": warnings,
    }
    notes = [*(f"warning: {warning}" for warning in warnings), note]
    return Result(data, [Table("", ("step", "ranks", "command"), rows), "\n".join(notes)])


def _add_select_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", help="Finished runs, as CANDIDATE/seed-N. The mean over the seeds decides.")
    add("--tuned", nargs="+", default=[], help="The tuned keys, whose values are recorded.")
    add("--other_seeds", type=int, nargs="+", default=[], help="The seeds that the chosen one gets next.")
    add("--out", help="Write the selection to this file, which a report takes in place of the runs.")


@command(_add_select_flags)
def select(args: Namespace) -> Result:
    """Choose the best of a tuned arm's runs by validation. A study with `tune` does this for each arm.

    Example:
      trapezia select runs/sweep/*/seed-1 --tuned optimizer.lr --out runs/sweep/selection.json
    """
    from trapezia.study.tuning import select_best

    found = select_best(args.runs, args.tuned, args.other_seeds)
    if args.out:
        write_selection(Path(args.out).expanduser().absolute(), found)
    for key, edge in found.edges.items():
        warn(f"{found.chosen} has the {edge} {key} that was tried. A better one may lie beyond it.")
    rows = [
        [each.name, "diverged" if each.validation is None else f"{each.validation:.4f}"]
        for each in found.candidates
    ]
    return Result(asdict(found), [Table("", ("candidate", found.metric), rows), f"Chosen: {found.outcome}"])


def _add_fetch_flags(parser: ArgumentParser) -> None:
    _add_config_flags(parser)
    parser.add_argument(
        "--check", action="store_true", help="Download nothing; exit with 1 if any is missing."
    )


@command(_add_fetch_flags)
def fetch(args: Namespace) -> Result:
    """Stage a study's corpus, tokenizer and evaluation data, for compute nodes that have no network.

    Run it on a login node, with the HF_HOME that the jobs will see. It continues where it stopped.

    Example:
      trapezia fetch --config paper
    """
    from trapezia.study.fetch import fetch

    states = fetch(_load_study(args), check_only=args.check)
    shown = Table("", ("what", "state"), list(states.items())) if states else "The study downloads nothing."
    return Result({"downloads": states}, [shown], status=int("missing" in states.values()))


def _add_status_flags(parser: ArgumentParser) -> None:
    parser.add_argument("study", help="The folder that `trapezia study --out` named.")


@command(_add_status_flags)
def status(args: Namespace) -> Result:
    """Show each step of a study: its state, progress, loss, time left and log.

    Example:
      trapezia status runs/paper
    """
    from trapezia.slurm.submit import query_job_states
    from trapezia.study.status import ENDED, make_status_table, project_smoke_runs, read_statuses
    from trapezia.study.steps import read_steps

    folder = StudyFolder.at(args.study)
    if not (steps := read_steps(folder)):
        return Result({"finished": False, "steps": [], "smoke": []}, ["Nothing has been submitted or run."])
    statuses = read_statuses(steps, folder, query_job_states(steps, folder))
    smoke = _show_projections(project_smoke_runs(steps))
    finished = all(each.state in ENDED for each in statuses)
    data = {"finished": finished, "steps": [asdict(each) for each in statuses], **smoke.data}
    report = [f"Report: {steps[-1].output}"] if finished else []
    return Result(data, [make_status_table(statuses, folder), *smoke.shown, *report])
