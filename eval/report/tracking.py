"""The state-tracking report: select on validation, test what was selected, and set it beside the paper."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import mean
from typing import Any

from trapezia import console
from trapezia.data.state_tracking import TASKS
from trapezia.errors import UserError
from trapezia.eval.options import SubjectOptions
from trapezia.eval.probes.evaluators import PAIRS
from trapezia.eval.published import read_published
from trapezia.eval.report.arms import ABSENT, defining_differences, differing_values, edited_between, recipe
from trapezia.eval.report.render import Block, Document, Fold, Gallery, Image, Report, Section
from trapezia.eval.report.runs import IMPLIED_SETTINGS, RESOURCES, Budget, RunRecord, budget_so_far, read_runs
from trapezia.eval.report.sections import budget_table, divergence_table, join_with_and
from trapezia.eval.report.tuning import (
    RunsByArm,
    list_edge_caveats,
    selections_to_json,
    sweep_blocks,
    sweep_table,
)
from trapezia.eval.results import Evaluation
from trapezia.eval.tracking import TEST_SAMPLES, TRACKING, plan_test_samples, tracking_job
from trapezia.ranks import current_ranks
from trapezia.runs import RunFolder
from trapezia.stopping import StopRequest, stop_requests
from trapezia.tables import Table

METRIC = "validation_scaled_accuracy"
RATE = "optimizer.lr"
COLUMNS = (
    *("task", "model", "seed", "lr", "step", "validation", "test", "samples", "precision", "finished", "run"),
    *("parameters", "tokens", "flops"),
)
METHOD = (
    "Validation samples at the test length choose each run's checkpoint, and then the learning rate with "
    "the best mean over seeds. Only the chosen checkpoints meet the test samples, which no training or "
    "validation shares a random stream with. Figures are means over the seeds. A rate at which any "
    "seed diverged is not chosen.",
    "Scaled accuracy is 0 at chance and 100 with no error. On n samples, a model at chance scores "
    "within 200/√n of zero at least 19 times in 20.",
)


@dataclass(frozen=True)
class BestCheckpoint:
    run: RunRecord
    step: int
    validation: float


@dataclass(frozen=True)
class Sweep:
    """One model's runs on one task, what validation chose among them, and what the test then gave."""

    task: str
    model: str
    runs: Sequence[RunRecord]  # They differ in nothing but the learning rate and the seed.
    validation_by_rate: Mapping[float, float | None]  # None where a seed diverged
    chosen: Sequence[BestCheckpoint]  # one for each seed, at one rate; none if every rate diverged
    tests: Sequence[Evaluation] = ()  # one for each chosen checkpoint
    pairs: Sequence[Evaluation] = ()  # likewise, if the model turns and the task is to count

    @property
    def name(self) -> str:
        return f"{self.model} on {self.task}"

    @property
    def config(self) -> Mapping[str, Any]:
        """The config of a chosen run, if there is one."""
        return (self.chosen[0].run if self.chosen else self.runs[0]).config

    @property
    def finished(self) -> bool:
        return all(run.finished or run.divergence for run in self.runs)

    @property
    def budget(self) -> Budget:
        """The budget of a whole run, since selection had all of its checkpoints to choose from."""
        return budget_so_far([each.run for each in self.chosen])

    @property
    def test_length(self) -> int:
        return self.config["task.test_length"]

    @property
    def by_length(self) -> dict[int, float]:
        """Scaled accuracy at each length, as the mean over the seeds."""
        seeds = [test.summary["scaled_accuracy"] for test in self.tests]
        return {int(length): mean(seed[length] for seed in seeds) for length in (seeds[0] if seeds else ())}

    @property
    def score(self) -> float | None:
        """Scaled accuracy at the test length, or None if every rate diverged."""
        return self.by_length.get(self.test_length)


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
        runs: Run folders. Those that share a task and an `arm` label are one sweep of rates and seeds.
        samples: Test samples at the test length.
        unfinished: Select and test although some runs are not finished.
        options: How to load the checkpoints. By default they run in fp32.
    """
    if samples < 1:
        raise UserError(f"--samples is {samples}, and must be at least 1.")
    options = options or SubjectOptions(precision=TRACKING.precision)
    with stop_requests() as stop:
        sweeps = select_checkpoints(read_runs(runs), unfinished=unfinished)
        sweeps = [_test_chosen(sweep, samples, options, stop) for sweep in sweeps]
    if not current_ranks().is_first:
        return None
    rows = _selected_rows(sweeps)
    return Report(
        kind="tracking",
        findings={
            **_scores_to_json(sweeps),
            "selected": rows,
            "diverged": {str(run.path): run.divergence for run in _all_runs(sweeps) if run.divergence},
            "tuning": selections_to_json(_runs_by_name(sweeps)),
        },
        columns=COLUMNS,
        rows=rows,
        screen=list(filter(None, (_summary_table(sweeps), sweep_table(_runs_by_name(sweeps))))),
        draw=partial(_draw_page, sweeps),
    )


# Selection and the test


def select_checkpoints(runs: Sequence[RunRecord], *, unfinished: bool = False) -> list[Sweep]:
    """Take each run's best checkpoint, and then each sweep's rate with the best mean over its seeds.

    A rate at which any seed diverged is not chosen, since its other seeds are the lucky ones.
    """
    sweeps: dict[tuple[str, str], list[RunRecord]] = {}
    for run in runs:
        if run.config.get("task.name") not in TASKS:
            problem = f"{run.path} is not a run of a state-tracking task."
            raise UserError(problem, "For text or MQAR, use `trapezia compare`.")
        if not (run.finished or run.divergence or unfinished):
            problem = f"{run.path} is not finished, and testing now would look at the test set twice."
            raise UserError(problem, "Finish it, or pass --unfinished.")
        key = run.config["task.name"], run.label("arm") or _published_row(run.config)
        sweeps.setdefault(key, []).append(run)
    for one, other in combinations([run for run in runs if run.mixer_codes], 2):
        if edited := edited_between(one, other):
            problem = f"The {edited} changed between {one.path} and {other.path}."
            raise UserError(problem, "Train one of them again, or report them apart.")
    return [_choose_rate(task, model, own) for (task, model), own in sweeps.items()]


def _choose_rate(task: str, model: str, runs: Sequence[RunRecord]) -> Sweep:
    rates = sorted({run.config[RATE] for run in runs})
    by_rate = {rate: [run for run in runs if run.config[RATE] == rate] for rate in rates}
    _check_sweep(f"{model} on {task}", runs, by_rate)
    best = {
        rate: list(map(_find_best_checkpoint, own))
        for rate, own in by_rate.items()
        if not any(run.divergence for run in own)
    }
    means = {rate: mean(each.validation for each in own) for rate, own in best.items()}
    chosen = best[max(means, key=means.__getitem__)] if means else []
    return Sweep(task, model, runs, {rate: means.get(rate) for rate in rates}, chosen)


def _check_sweep(name: str, runs: Sequence[RunRecord], by_rate: Mapping[float, Sequence[RunRecord]]) -> None:
    """Refuse runs that are not a full grid of rates and seeds over one recipe."""
    for other in runs[1:]:
        if keys := [key for key in defining_differences(runs[0], other) if key != RATE]:
            problem = f"{runs[0].path} and {other.path} are both {name}, and differ in {keys[0]}."
            raise UserError(problem, "Give them different `arm` labels, or report them apart.")
    for one, other in combinations(runs, 2):
        if (one.seed, one.config[RATE]) == (other.seed, other.config[RATE]):
            problem = f"{one.path} and {other.path} are both {name} with the same rate and seed"
            raise UserError(f"{problem}, and would count as two seeds.", "Leave one out.")
    seeds = {rate: sorted(run.config["seed"] for run in own) for rate, own in by_rate.items()}
    if len(set(map(tuple, seeds.values()))) > 1:
        raise UserError(f"{name} needs the same seeds at every rate, and has {seeds}.")


def _find_best_checkpoint(run: RunRecord) -> BestCheckpoint:
    validation, step = RunFolder(run.path).find_best_checkpoint(METRIC)
    return BestCheckpoint(run, step, validation)


def _test_chosen(sweep: Sweep, samples: int, options: SubjectOptions, stop: StopRequest) -> Sweep:
    # These import torch, which must not happen before a stop signal can be caught.
    from trapezia.eval.probes.pairs import pairs_job
    from trapezia.eval.runner import run_job
    from trapezia.eval.subject import open_subject

    task, tests, pairs = TASKS[sweep.task], [], []
    for chosen in sweep.chosen:
        console.log(f"{sweep.name}: {chosen.run.path}, step {chosen.step:,}")
        run = RunFolder(chosen.run.path)
        subject = open_subject(run.checkpoint(chosen.step).resolve(), options)
        folder = run.evaluation(chosen.step)
        test = tracking_job(task, "test", plan_test_samples(sweep.test_length, samples))
        tests.append(run_job(test, subject, folder / test.name, stop, claim="shared"))
        if PAIRS.suits(subject.model.config) and task.name != "arithmetic":
            probe = pairs_job(task, subject)
            pairs.append(run_job(probe, subject, folder / probe.name, stop, claim="shared"))
    return replace(sweep, tests=[*filter(None, tests)], pairs=[*filter(None, pairs)])


# The paper's table and recipe


def _published_row(config: Mapping[str, Any]) -> str:
    """Name the row of the published table that a config belongs to."""
    if config.get("model.attention_every") or config.get("model.layer_pattern"):
        return "hybrid"
    if config["model.mixer"] != read_published("tracking")["variants_of"]:
        return config["model.mixer"]
    return config["model.dynamics"] if config["model.rope_fraction"] else "no_rotation"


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


def _summary_table(sweeps: Sequence[Sweep]) -> Table:
    tasks, published = list(_split_by_task(sweeps)), read_published("tracking")["scaled_accuracy"]
    cells: dict[str, list[str]] = {}
    for sweep in sweeps:
        figure = published.get(_published_row(sweep.config), {}).get(sweep.task)
        row, place = cells.setdefault(sweep.model, [ABSENT] * 2 * len(tasks)), 2 * tasks.index(sweep.task)
        row[place : place + 2] = _format_score(sweep.score), ABSENT if figure is None else f"{figure:.2f}"
    lengths = " and ".join(map(str, sorted({sweep.test_length for sweep in sweeps})))
    columns = ["model", *(label for task in tasks for label in (task, "published"))]
    rows = [[model, *row] for model, row in cells.items()]
    return Table(f"Scaled accuracy at length {lengths}", columns, rows, "\n".join(_list_caveats(sweeps)))


def _runs_by_name(sweeps: Sequence[Sweep]) -> RunsByArm:
    return {sweep.name: sweep.runs for sweep in sweeps}


def _list_caveats(sweeps: Sequence[Sweep]) -> Iterator[str]:
    yield from list_edge_caveats(_runs_by_name(sweeps))
    if any(departures(sweep.config) for sweep in sweeps):
        yield "These runs do not follow the recipe of the published figures; the report lists how."
    if early := [sweep.name for sweep in sweeps if not sweep.finished]:
        yield f"Not trained to the end: {', '.join(early)}."
    if diverged := sum(bool(run.divergence) for run in _all_runs(sweeps)):
        yield f"{diverged:,} of the runs diverged, and their rates were not chosen."
    if any(len(sweep.tests) == 1 for sweep in sweeps):
        yield "A figure from one seed does not rank the models."
    for first, *others in _split_by_task(sweeps).values():
        for sweep in others:
            if unequal := sweep.budget.differences_from(first.budget):
                yield f"{sweep.name} had {join_with_and(unequal)} of {first.model}."


def _draw_page(sweeps: Sequence[Sweep]) -> Document:
    summary: list[Block] = [_summary_table(sweeps)]
    if tested := [sweep for sweep in sweeps if sweep.tests]:
        summary.append(_draw_by_length(tested))
    budgets = budget_table({sweep.name: sweep.budget for sweep in sweeps}, "Model")
    summary += filter(None, (budgets, divergence_table(_all_runs(sweeps))))
    summary += sweep_blocks(_runs_by_name(sweeps))
    sections = [
        Section("Selected pairs", list(_pair_folds(sweeps))),
        Section("Selection", [_chosen_table(sweeps), Fold("Every rate", [_rates_table(sweeps)])]),
        Section("Recipe", [*_settings_tables(sweeps), _departures_block(sweeps)]),
        Section("Method", METHOD),
    ]
    subtitle = "Which dynamics learn to count, and go on counting past the lengths that they were trained on"
    return Document("State tracking", subtitle, [Section("", summary)], [s for s in sections if s.blocks])


def _draw_by_length(sweeps: Sequence[Sweep]) -> Gallery:
    from trapezia.eval import plotting  # matplotlib is slow to import

    tasks = _split_by_task(sweeps)
    models = list(dict.fromkeys(sweep.model for sweep in sweeps))
    with plotting.styled_figure() as figure:
        panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
        for (task, own), axes in zip(tasks.items(), panels, strict=True):
            for sweep in own:
                style = plotting.series_style(models.index(sweep.model))
                axes.plot(list(sweep.by_length), list(sweep.by_length.values()), **style)
            trained = max(sweep.config["task.last_length"] for sweep in own)
            axes.axvspan(0, trained, color=plotting.RULE, zorder=0)
            axes.set(title=task, xlabel="Length", xlim=(0, None))
        panels[0].set_ylabel("Scaled accuracy")
        plotting.legend(figure, models)
        image = Image("Scaled accuracy against length", plotting.render(figure))
    return Gallery([image], "The shaded lengths were trained on.", wide=True)


def _pair_folds(sweeps: Sequence[Sweep]) -> Iterator[Block]:
    for sweep in sweeps:
        for chosen, probe in zip(sweep.chosen, sweep.pairs, strict=False):
            title = f"{sweep.name}, seed {chosen.run.seed}"
            images = [Image(title, (probe.folder / name).read_bytes()) for name in probe.figures]
            yield Fold(title, [*probe.tables, Gallery(images, wide=True)], open=(sweep.score or 0) > 50)


def _chosen_table(sweeps: Sequence[Sweep]) -> Table:
    styles = {"task": "", "model": "", "seed": "", "lr": "g", "step": ",", "validation": ".2f", "test": ".2f"}
    styles |= {"samples": ",", "precision": ""}
    rows = [[format(row[name], style) for name, style in styles.items()] for row in _selected_rows(sweeps)]
    return Table("Chosen checkpoints", list(styles), rows)


def _rates_table(sweeps: Sequence[Sweep]) -> Table:
    rows = [
        [sweep.task, sweep.model, f"{rate:g}", _format_score(score)]
        for sweep in sweeps
        for rate, score in sweep.validation_by_rate.items()
    ]
    title = "Best validation score, as the mean over seeds"
    return Table(title, ("task", "model", "rate", "validation"), rows)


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


def _all_runs(sweeps: Sequence[Sweep]) -> list[RunRecord]:
    return [run for sweep in sweeps for run in sweep.runs]


# JSON and CSV


def _scores_to_json(sweeps: Sequence[Sweep]) -> dict[str, Any]:
    """Give each figure by task and then by model."""
    found: dict[str, Any] = {"scaled_accuracy": {}, "by_length": {}, "degrees": {}}
    for sweep in sweeps:
        figures = sweep.score, sweep.by_length, [probe.summary["degrees"] for probe in sweep.pairs]
        for by_task, value in zip(found.values(), figures, strict=True):
            by_task.setdefault(sweep.task, {})[sweep.model] = value
    return found


def _selected_rows(sweeps: Sequence[Sweep]) -> list[dict[str, Any]]:
    return [
        {
            "task": sweep.task,
            "model": sweep.model,
            "seed": chosen.run.seed,
            "lr": chosen.run.config[RATE],
            "step": chosen.step,
            "validation": chosen.validation,
            "test": test.summary["scaled_accuracy"][str(sweep.test_length)],
            "samples": test.protocol["samples"][str(sweep.test_length)],
            "precision": test.precision,
            "finished": sweep.finished,
            "run": str(chosen.run.path),
            **{name: getattr(sweep.budget, name) for name in RESOURCES},
        }
        for sweep in sweeps
        for chosen, test in zip(sweep.chosen, sweep.tests, strict=True)
    ]
