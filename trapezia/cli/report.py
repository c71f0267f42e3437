"""The commands that write reports and figures."""

from collections.abc import Callable

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result, command
from trapezia.cli.data import add_recipe_flags, parse_recipe
from trapezia.cli.flags import add_compute_flags, add_trust_flags, read_flags
from trapezia.errors import UserError
from trapezia.eval.measures import Primary
from trapezia.eval.options import SubjectOptions
from trapezia.eval.report.render import Report, check_destination
from trapezia.eval.tracking import TEST_SAMPLES, TRACKING


def add_report_flags(parser: ArgumentParser, runs_help: str = "Run folders.") -> None:
    add = parser.add_argument
    add("runs", nargs="+", help=runs_help)
    add("--out", action="append", help="Write the report to this .html, .md, .csv or .json file. Repeatable.")


def add_evaluations_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--evaluations", nargs="*", help="Read only the results with these names. By default, all."
    )


def write_report(args: Namespace, make_report: Callable[[], Report | None]) -> Result:
    """Make a report and write it to each --out. A bad destination is refused before any work is done."""
    paths = [check_destination(path) for path in args.out or ()]
    if (report := make_report()) is None:  # Only the first rank reports.
        return Result({}, [])
    for path in paths:
        report.write(path)
    files = list(map(str, paths))
    written = [f"Report: {', '.join(files)}"] if files else []
    return Result({**report.to_json(), "files": files}, [*report.screen, *written])


def add_compare_flags(parser: ArgumentParser) -> None:
    add_report_flags(
        parser, "Run folders with the baseline first, folders of evaluation results, or a study's folder."
    )
    add_evaluations_flag(parser)
    parser.add_argument("--title", help="The report's title. By default it names the arms.")
    parser.add_argument(
        "--baselines", nargs="+", help="Folders of pretrained models' results, to set every arm beside."
    )
    parser.add_argument(
        "--primary",
        nargs="+",
        help="The measure that you named beforehand, as EVALUATION MEASURE [ARM], such as pg19 "
        "perplexity/2000 rotary. The report leads with it, and judges it by its own 95% interval.",
    )
    parser.add_argument(
        "--dropped_primary",
        nargs="+",
        help="A primary measure that was given up once there were results. The report says so.",
    )


@command(add_compare_flags)
def compare(args: Namespace) -> Result:
    """Report the differences between runs, with paired intervals.

    Runs that share an `arm` label, or else all their settings but the seed, are the seeds of one arm.
    The first run's arm is the baseline. Only stored results are read: no model is run.
    A study's folder stands for the runs that it has begun, with each tuned arm at its best cell.

    Example:
      trapezia compare runs/non-rotary runs/rotary --out report.html
    """
    from trapezia.eval.report.compare import compare_runs
    from trapezia.study.folder import StudyFolder, expand_studies, list_study_baselines, read_report_flag

    baselines = args.baselines or list_study_baselines(args.runs)
    studies = [path for path in args.runs if StudyFolder.at(path).description.is_file()]
    if args.primary and studies:
        problem = f"{studies[0]} is a study, and only its own file can name its primary measure."
        raise UserError(problem, "Leave out --primary.")

    def read_measure(flag: str) -> Primary | None:
        # With further runs beside it, a study is no longer the comparison that it planned.
        words = read_report_flag(studies[0], f"--{flag}") if args.runs == studies[:1] else args[flag]
        if words and len(words) not in (2, 3):
            raise UserError(f"--{flag} takes EVALUATION MEASURE [ARM], such as pg19 perplexity/2000 rotary.")
        return Primary(*words) if words else None

    primary, dropped = read_measure("primary"), read_measure("dropped_primary")

    def make_report() -> Report:
        found = expand_studies(args.runs, args.evaluations)
        return compare_runs(
            *found, args.title, baselines, primary, is_under_way=bool(studies), dropped_primary=dropped
        )

    return write_report(args, make_report)


def add_tracking_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_report_flags(parser, "Run folders, folders that `trapezia stack` wrote, or a study's folder.")
    add(
        "--samples",
        type=int,
        default=TEST_SAMPLES,
        help="Test samples. Among many seeds, all but the best run get a quarter.",
    )
    add("--unfinished", action="store_true", help="Select and test although some runs are not finished.")
    add_trust_flags(parser)
    add_compute_flags(parser)
    parser.set_defaults(precision=TRACKING.precision)


@command(add_tracking_flags)
def tracking(args: Namespace) -> Result:
    """Select among state-tracking runs on validation, test the selected checkpoints, and write the report.

    Runs that share a task and an `arm` label are one model's sweep: the same seeds at every learning rate,
    and any further seeds at the best one. The report shows every seed, and the share that succeed.

    Example:
      trapezia tracking runs/sweep/* --out report.html
    """
    from trapezia.eval.report.tracking import report_tracking
    from trapezia.study.folder import expand_studies

    options = read_flags(SubjectOptions, args)
    runs, _ = expand_studies(args.runs, needs_every_run=not args.unfinished)
    return write_report(args, lambda: report_tracking(runs, args.samples, args.unfinished, options))


def add_aperture_report_flags(parser: ArgumentParser) -> None:
    add_report_flags(parser)
    add_evaluations_flag(parser)


@command(add_aperture_report_flags)
def aperture_report(args: Namespace) -> Result:
    """Report each readout's accuracy on onset or sampling-rate streams, with paired intervals over seeds.

    The first run's arm is set against every other, and each arm against itself under the controls. Only the
    stored results of `trapezia eval aperture` are read.

    Example:
      trapezia aperture report runs/exact/* runs/index/* --out report.html
    """
    from trapezia.eval.report.aperture import report_aperture

    return write_report(args, lambda: report_aperture(args.runs, args.evaluations))


def add_aperture_compare_flags(parser: ArgumentParser) -> None:
    add_report_flags(parser, "Results, folders of one model's results, or a study's folder.")
    add_evaluations_flag(parser)


@command(add_aperture_compare_flags)
def aperture_compare(args: Namespace) -> Result:
    """Compare the readouts of pretrained video models on questions, with paired intervals over clips.

    At each share of the tokens, the first readout is set against every other, and each against the
    uncompressed model. Only the stored results of `trapezia eval choice` are read.

    Example:
      trapezia aperture compare evaluations/Qwen-Qwen2.5-Omni-3B --out report.html
    """
    from trapezia.eval.report.readouts import report_readouts
    from trapezia.study.folder import expand_studies

    return write_report(args, lambda: report_readouts(*expand_studies(args.runs, args.evaluations)))


def add_audit_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="Draws the supports and the mixers' weights.")


@command(add_audit_flags)
def aperture_audit(args: Namespace) -> Result:
    """Measure Aperture's algebraic claims, beside the published figures. Exits with 1 if one does not hold.

    Example:
      trapezia aperture audit
    """
    from trapezia.eval.aperture.audit import audit_table, run_audit

    checks = run_audit(args.seed)
    holds = all(check.holds for check in checks)
    data = {"seed": args.seed, "holds": holds, "checks": {check.key: check.to_json() for check in checks}}
    return Result(data, [audit_table(checks)], status=0 if holds else 1)


def add_nyquist_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="A video model's folder, hub id or config.json. No weights are read.")
    parser.add_argument(
        "--fps", type=float, nargs="+", default=[2.0, 1.0], help="The rates of sampled frames."
    )


@command(add_nyquist_flags)
def aperture_nyquist(args: Namespace) -> Result:
    """Count the temporal rotary pairs of a video model that turn too fast for each frame rate.

    Example:
      trapezia aperture nyquist Qwen/Qwen2.5-Omni-7B --fps 2 1
    """
    from trapezia.eval.video.nyquist import aliasing_table, count_aliased_pairs, read_config

    config = read_config(args.model)
    counts = [count_aliased_pairs(config, fps) for fps in args.fps]
    return Result({"rates": [vars(each) for each in counts]}, [aliasing_table(counts)])


def add_show_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("clip", help="A local video, audio or image file.")
    add("--out", help="The figure: .png, .svg or .pdf. By default NAME-tokens.png, here.")
    add("--start", type=float, help="Seconds into the file at which the clip starts.")
    add("--end", type=float, help="Seconds into the file at which it ends.")
    add_recipe_flags(parser)


@command(add_show_flags)
def aperture_show(args: Namespace) -> Result:
    """Compress one video, audio file or image as `prepare` would, and draw which parts each token covers.

    Example:
      trapezia aperture show kitchen.mp4 --media.picture_tokens 24 --out kitchen.png
    """
    from trapezia.eval.aperture.footprints import draw_footprints

    recipe = parse_recipe(args)
    drawn = draw_footprints(args.clip, recipe, args.out, args.start, args.end)
    streams = {kind: trace.to_json() for kind, trace in drawn.traces.items()}
    return Result({"figure": str(drawn.figure), "policy": recipe.policy, **streams}, [drawn.table()])
