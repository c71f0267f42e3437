"""The state-tracking report: how often each model learns its task, beside the paper's figures."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.options import SubjectOptions
from trapezia.eval.published import read_published
from trapezia.eval.report.arms import ABSENT, differing_values, recipe
from trapezia.eval.report.render import Block, Caveats, Document, Fold, Gallery, Image, Report, Section
from trapezia.eval.report.runs import RESOURCES, printable
from trapezia.eval.report.sections import budget_table, join_with_and
from trapezia.eval.report.tracking_sweeps import (
    RATE,
    SUCCESS,
    Sweep,
    Trial,
    name_published_row,
    read_sweeps,
    score_sweep,
)
from trapezia.eval.report.tuning import CHOSEN, selections_to_json
from trapezia.eval.tracking import TEST_SAMPLES, TRACKING
from trapezia.ranks import current_ranks
from trapezia.runs import IMPLIED_SETTINGS
from trapezia.stopping import stop_requests
from trapezia.tables import Table

COLUMNS = (
    *("task", "model", "seed", "lr", "step", "validation", "test", "samples", "precision", "finished", "run"),
    *("parameters", "tokens", "flops", "tuning", "diverged"),
)
LEGEND = (
    f"A seed succeeds with a scaled accuracy of at least {SUCCESS}. Those that chose the rate do not count.",
    "The best of the sweep is its one run with the best validation, and stands beside the published figure.",
)
METHOD = (
    "Validation samples at the test length choose each run's checkpoint. They "
    "then choose the learning rate with the best mean over the tuning seeds, which are those trained at "
    "every rate. A rate at which any of them diverged is not chosen. Only chosen checkpoints meet the test "
    "samples, which share no random stream with training or validation. Where a model has more than two "
    "seeds, its best run is scored on all of them, and every other seed on the first quarter.",
    "The tuning seeds were selected for doing well, so the median, the share that succeed and the curve are "
    "of the further seeds alone. With one rate nothing is selected, and every seed counts. A seed that "
    "diverged counts as a failure, at chance. The share's interval is the exact one of Clopper and Pearson.",
    "The paper gives one figure for a sweep of rates and seeds, chosen on validation. It is read here as the "
    "test score of the single run with the best validation, among all rates and tuning seeds. That is what "
    "a model can reach with so many tries, and not what a run usually gives.",
    "Scaled accuracy is 0 at chance and 100 with no error. On n samples, a model at chance scores "
    "within 200/√n of zero at least 19 times in 20.",
)


def report_tracking(
    runs: Sequence[str | Path],
    samples: int = TEST_SAMPLES,
    unfinished: bool = False,
    options: SubjectOptions | None = None,
) -> Report | None:
    """Select among state-tracking runs on validation, test the selected checkpoints, and report.

    Test results are stored with their checkpoints, so a second call looks at nothing new. Under several
    ranks all of them help to test, and only the first returns the report.

    Args:
        runs: Run folders, selections, or folders that `trapezia stack` wrote. Runs that share a task and an
            `arm` label are one sweep: the same seeds at every rate, and any further ones at the best rate.
        samples: Test samples at the test length. Among more than two seeds, all but the best get a quarter.
        unfinished: Select and test although some runs are not finished.
        options: How to load the checkpoints. By default they run in fp32.
    """
    if samples < 1:
        raise UserError(f"--samples is {samples}, and must be at least 1.")
    options = options or SubjectOptions(precision=TRACKING.precision)
    with stop_requests() as stop:
        sweeps = [
            score_sweep(each, samples, options, stop) for each in read_sweeps(runs, unfinished=unfinished)
        ]
    if not current_ranks().is_first:
        return None
    rows = [_describe_trial(sweep, trial) for sweep in sweeps for trial in sweep.seeds]
    return Report(
        kind="tracking",
        findings={
            **_scores_to_json(sweeps),
            "selected": rows,
            "diverged": {str(path): reason for sweep in sweeps for path, reason in sweep.diverged.items()},
            "tuning": selections_to_json({sweep.name: sweep.runs for sweep in sweeps}),
        },
        columns=COLUMNS,
        rows=rows,
        screen=[*_summary_tables(sweeps), "\n".join([*LEGEND, *_list_caveats(sweeps)])],
        draw=partial(_draw_page, sweeps),
    )


# The paper's recipe


def departures(config: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Find the settings in which a run leaves the paper's recipe, each with its value and the paper's."""
    paper = read_published("tracking")
    wanted = paper["recipe"] | paper["changes_by_task"].get(config["task.name"], {})
    if not config["model.rope_fraction"]:  # the row with no rotation
        wanted["model.rope_fraction"] = 0
    own = {key: list(value) if isinstance(value, tuple) else value for key, value in config.items()}
    own = IMPLIED_SETTINGS | own
    return {key: (own.get(key), value) for key, value in wanted.items() if own.get(key) != value}


# The terminal and the page


def _summary_tables(sweeps: Sequence[Sweep]) -> Iterator[Table]:
    published = read_published("tracking")["scaled_accuracy"]
    columns = "model", "rate", "median", "succeed", "95% interval", "best of sweep", "published"
    for task, own in _split_by_task(sweeps).items():
        rows = []
        for sweep in own:
            figure, share = published.get(name_published_row(sweep.config), {}).get(task), sweep.share
            rows.append(
                [
                    sweep.model,
                    f"{sweep.config[RATE]:g}" if sweep.seeds else ABSENT,
                    _format_score(sweep.median),
                    f"{sweep.successes} of {share.units}" if share else ABSENT,
                    share.bounds(".0%") if share else ABSENT,
                    _format_score(sweep.best.score if sweep.best else None),
                    ABSENT if figure is None else f"{figure:.2f}",
                ]
            )
        lengths = " and ".join(map(str, sorted({sweep.test_length for sweep in own})))
        yield Table(f"Scaled accuracy on {task} at length {lengths}", columns, rows)


def _list_caveats(sweeps: Sequence[Sweep]) -> Iterator[str]:
    if any(departures(sweep.config) for sweep in sweeps):
        yield "These runs do not follow the recipe of the published figures; the report lists how."
    if early := [sweep.name for sweep in sweeps if not sweep.finished]:
        yield f"Not trained to the end: {', '.join(early)}."
    for sweep in sweeps:
        if sweep.selection and len(sweep.runs) < (planned := len(sweep.selection.runs)):
            yield f"Only {len(sweep.runs)} of the {planned} planned seeds of {sweep.name} are reported."
    if diverged := sum(len(sweep.diverged) for sweep in sweeps):
        yield f"{diverged:,} of the runs diverged."
    if selected := [sweep.name for sweep in sweeps if sweep.seeds and not sweep.further]:
        yield f"With no further seeds, the median is of the seeds that chose the rate: {', '.join(selected)}."
    if any(len(sweep.counted) == 1 for sweep in sweeps):
        yield "A figure from one seed does not rank the models."
    if edges := [sweep.name for sweep in sweeps if sweep.selection and sweep.selection.edges]:
        yield f"The choice is at the edge of the grid, and a better one may lie beyond: {', '.join(edges)}."
    for task, own in _split_by_task(sweeps).items():
        if len({len(sweep.validation_by_cell) for sweep in own}) > 1:
            listed = ", ".join(f"{sweep.model} {len(sweep.validation_by_cell)}" for sweep in own)
            yield f"The models were not tuned equally on {task}. Cells tried: {listed}."
        unequal: dict[str, list[str]] = {}
        for sweep in own[1:]:
            if found := sweep.budget.differences_from(own[0].budget):
                unequal.setdefault(join_with_and(found), []).append(sweep.model)
        if unequal:
            listed = "; ".join(f"{join_with_and(models)} had {text}" for text, models in unequal.items())
            yield f"On {task}, against {own[0].model}: {listed}."


def _draw_page(sweeps: Sequence[Sweep]) -> Document:
    from trapezia.eval.report import tracking_figures  # matplotlib is slow to import

    summary: list[Block] = [*_summary_tables(sweeps), " ".join(LEGEND)]
    if caveats := list(_list_caveats(sweeps)):
        summary.append(Caveats(caveats))
    if tested := _split_by_task([sweep for sweep in sweeps if sweep.counted]):
        summary += [tracking_figures.draw_seeds(tested), tracking_figures.draw_by_length(tested)]
    tasks = _split_by_task(sweeps)
    selection: list[Block] = [_cells_table(task, own) for task, own in tasks.items()]
    selection += [_best_table(sweeps), Fold("Every chosen checkpoint", [_chosen_table(sweeps)])]
    if diverged := [
        [printable(str(path)), str(why)] for each in sweeps for path, why in each.diverged.items()
    ]:
        selection.append(Fold("Runs that diverged", [Table("", ("run", "reason"), diverged)]))
    budgets = budget_table({sweep.name: sweep.budget for sweep in sweeps}, "Model")
    sections = [
        Section("Every seed", [_seeds_table(task, own) for task, own in tasks.items()]),
        Section("Selected pairs", list(_pair_folds(sweeps))),
        Section("Selection", selection),
        Section("Recipe", [*filter(None, [budgets]), *_settings_tables(sweeps), _departures_block(sweeps)]),
        Section("Method", METHOD),
    ]
    subtitle = "Which dynamics learn to count, and go on counting past the lengths that they were trained on"
    return Document("State tracking", subtitle, [Section("", summary)], [s for s in sections if s.blocks])


def _seeds_table(task: str, sweeps: Sequence[Sweep]) -> Table:
    rows: dict[int, list[str]] = {}
    for column, sweep in enumerate(sweeps):
        for trial in sweep.seeds:
            row = rows.setdefault(trial.run.config["seed"], [ABSENT] * len(sweeps))
            row[column] = _format_score(trial.score) + (f" {CHOSEN}" if trial.is_tuning else "")
    trials = [_describe_trial(sweep, trial) for sweep in sweeps for trial in sweep.seeds]
    notes = []
    if counts := sorted({each["samples"] for each in trials} - {None}):
        more = f", or {counts[-1]:,} for the best run of a sweep" if len(counts) > 1 else ""
        notes.append(f"Each score is on {counts[0]:,} samples{more}.")
    if any(each["tuning"] for each in trials):
        notes.append(f"{CHOSEN} This seed took part in choosing the rate.")
    return Table(
        f"Test scores on {task}, at each model's rate",
        ("seed", *(sweep.model for sweep in sweeps)),
        [[str(seed), *rows[seed]] for seed in sorted(rows)],
        " ".join(notes),
    )


def _pair_folds(sweeps: Sequence[Sweep]) -> Iterator[Block]:
    for sweep in sweeps:
        if (probe := sweep.pairs) and (best := sweep.best):
            title = f"{sweep.name}: the best run, with seed {best.run.seed} at rate {best.run.config[RATE]:g}"
            images = [Image(title, (probe.folder / name).read_bytes()) for name in probe.figures]
            yield Fold(title, [*probe.tables, Gallery(images, wide=True)], open=(best.score or 0) > 50)


def _cells_table(task: str, sweeps: Sequence[Sweep]) -> Table:
    rows: dict[str, list[str]] = {}
    for column, sweep in enumerate(sweeps):
        for cell, score in sweep.validation_by_cell.items():
            rows.setdefault(printable(cell), [ABSENT] * len(sweeps))[column] = _format_score(score)
    title = f"Best validation on {task}, as the mean over the tuning seeds"
    columns = "cell", *(sweep.model for sweep in sweeps)
    return Table(title, columns, [[cell, *row] for cell, row in rows.items()])


def _best_table(sweeps: Sequence[Sweep]) -> Table:
    return _trials_table("The best run of each sweep", [(each, each.best) for each in sweeps if each.best])


def _chosen_table(sweeps: Sequence[Sweep]) -> Table:
    return _trials_table("", [(sweep, trial) for sweep in sweeps for trial in sweep.seeds if trial.test])


def _trials_table(title: str, trials: Sequence[tuple[Sweep, Trial]]) -> Table:
    styles = {"task": "", "model": "", "seed": "", "lr": "g", "step": ",", "validation": ".2f", "test": ".2f"}
    styles |= {"samples": ",", "precision": ""}
    described = [_describe_trial(*each) for each in trials]
    rows = [[format(row[name], style) for name, style in styles.items()] for row in described]
    return Table(title, list(styles), rows)


def _settings_tables(sweeps: Sequence[Sweep]) -> Iterator[Table]:
    for task, own in _split_by_task(sweeps).items():
        if found := differing_values([list(map(recipe, sweep.runs)) for sweep in own]):
            rows = [[key, *map(" / ".join, values)] for key, values in found.items()]
            columns = "setting", *(sweep.model for sweep in own)
            yield Table(f"Every setting in which the runs on {task} differ", columns, rows)


def _departures_block(sweeps: Sequence[Sweep]) -> Block:
    users: dict[tuple[str, ...], list[str]] = {}
    for sweep in sweeps:
        for key, values in departures(sweep.config).items():
            setting = key, *("unset" if value is None else str(value) for value in values)
            users.setdefault(setting, []).append(sweep.name)
    if not users:
        return "Every run follows the paper's recipe. The rates and seeds tried are under Selection."
    rows = [[*key, "all" if len(names) == len(sweeps) else ", ".join(names)] for key, names in users.items()]
    return Table("How the runs differ from the paper's", ("setting", "here", "paper", "runs"), rows)


def _format_score(score: float | None) -> str:
    return "diverged" if score is None else f"{score:.2f}"


def _split_by_task(sweeps: Sequence[Sweep]) -> dict[str, list[Sweep]]:
    tasks = dict.fromkeys(sweep.task for sweep in sweeps)
    return {task: [sweep for sweep in sweeps if sweep.task == task] for task in tasks}


# JSON and CSV


def _scores_to_json(sweeps: Sequence[Sweep]) -> dict[str, Any]:
    """Give each figure by task and then by model."""
    found: dict[str, Any] = {}
    for sweep in sweeps:
        share = sweep.share
        figures = {
            "scaled_accuracy": sweep.score,
            "median": sweep.median,
            "successes": share
            and {"count": sweep.successes, "seeds": share.units, "low": share.low, "high": share.high},
            "best_of_sweep": sweep.best and _describe_trial(sweep, sweep.best),
            "by_length": sweep.by_length,
            "degrees": [sweep.pairs.summary["degrees"]] if sweep.pairs else [],
        }
        for name, value in figures.items():
            found.setdefault(name, {}).setdefault(sweep.task, {})[sweep.model] = value
    return found


def _describe_trial(sweep: Sweep, trial: Trial) -> dict[str, Any]:
    run, test = trial.run, trial.test
    return {
        "task": sweep.task,
        "model": sweep.model,
        "seed": run.seed,
        "lr": run.config[RATE],
        "step": trial.step,
        "validation": trial.validation,
        "test": trial.score,
        "samples": test and test.protocol["samples"][str(run.config["task.test_length"])],
        "precision": test and test.precision,
        "finished": sweep.finished,
        "run": str(run.path),
        **{name: getattr(sweep.budget, name) for name in RESOURCES},
        "tuning": trial.is_tuning,
        "diverged": run.divergence,
    }
