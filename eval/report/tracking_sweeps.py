"""Sort state-tracking runs into sweeps, select among them on validation, and test what was selected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import mean, median
from typing import Any

from trapezia import console
from trapezia.data.state_tracking import SHORTEST, TASKS
from trapezia.errors import UserError
from trapezia.eval.options import SubjectOptions
from trapezia.eval.probes.evaluators import PAIRS
from trapezia.eval.published import read_published
from trapezia.eval.report.arms import defining_differences, edited_between
from trapezia.eval.report.runs import Budget, RunRecord, budget_so_far, read_runs
from trapezia.eval.report.verdicts import list_tuning_seeds
from trapezia.eval.results import Evaluation
from trapezia.eval.statistics import Interval, share_interval
from trapezia.eval.tracking import METRIC, tracking_job
from trapezia.files import glob_paths
from trapezia.runs import RunFolder
from trapezia.selection import Selection
from trapezia.stopping import StopRequest

RATE = "optimizer.lr"
SUCCESS = 90  # A seed succeeds if its scaled accuracy at the test length is at least this.
SEED_SHARE = 4  # With more than two seeds, all but the best run get the test's samples divided by this.
CURVE_SEVENTHS = (1, 2, 3, 4, 5, 6, 10, 14)  # the curve's other lengths, in sevenths of the test length
CURVE_SHARE = 16  # At each of them all seeds together get the test's samples divided by this.


@dataclass(frozen=True)
class Trial:
    """One run, its best checkpoint on validation, and its test. A run that diverged has neither."""

    run: RunRecord
    is_tuning: bool  # Its validation took part in choosing the rate.
    validation: float | None = None
    step: int | None = None
    test: Evaluation | None = None
    curve: Evaluation | None = None

    @property
    def by_length(self) -> dict[int, float]:
        results = filter(None, (self.test, self.curve))
        return {int(key): value for each in results for key, value in each.summary["scaled_accuracy"].items()}

    @property
    def score(self) -> float | None:
        """Scaled accuracy at the test length."""
        return self.by_length.get(self.run.config["task.test_length"])


@dataclass(frozen=True)
class Sweep:
    """One model's runs on one task, what validation chose among them, and what the test then gave."""

    task: str
    model: str
    runs: Sequence[RunRecord]  # those that the report was given
    validation_by_cell: Mapping[str, float | None]  # the mean over the tuning seeds; None if one diverged
    seeds: Sequence[Trial]  # every seed at the chosen rate; none if no rate could be chosen
    best: Trial | None  # the single run of the sweep with the best validation
    diverged: Mapping[Path, str | None] = field(default_factory=dict)  # the reason for each such run
    pairs: Evaluation | None = None  # of the best run, if the model turns and the task is to count

    @property
    def name(self) -> str:
        return f"{self.model} on {self.task}"

    @property
    def config(self) -> Mapping[str, Any]:
        """The config of a chosen run, if there is one."""
        return (self.seeds[0].run if self.seeds else self.runs[0]).config

    @property
    def selection(self) -> Selection | None:
        return next(filter(None, (run.selection for run in self.runs)), None)

    @property
    def finished(self) -> bool:
        return all(run.finished or run.divergence for run in self.runs)

    @cached_property
    def budget(self) -> Budget:
        """The budget of a whole run, since selection had all of its checkpoints to choose from."""
        return budget_so_far([each.run for each in self.seeds])

    @property
    def test_length(self) -> int:
        return self.config["task.test_length"]

    @property
    def further(self) -> list[Trial]:
        """The seeds that had no part in choosing the rate, and so are a fair sample at it."""
        return [each for each in self.seeds if not each.is_tuning]

    @property
    def counted(self) -> Sequence[Trial]:
        """The seeds behind the mean, the median and the curve. One that diverged counts as chance."""
        trials = self.further or self.seeds
        return trials if any(each.step is not None for each in trials) else []

    @property
    def by_length(self) -> dict[int, float]:
        """Scaled accuracy at each length, as the mean over the seeds."""
        curves = [each.by_length for each in self.counted]
        lengths = sorted({length for curve in curves for length in curve})
        return {length: mean(curve.get(length, 0.0) for curve in curves) for length in lengths}

    @property
    def score(self) -> float | None:
        """The mean scaled accuracy at the test length, or None if nothing could be tested."""
        return self.by_length.get(self.test_length)

    @property
    def median(self) -> float | None:
        return median(each.score or 0.0 for each in self.counted) if self.counted else None

    @property
    def successes(self) -> int:
        return sum((each.score or 0.0) >= SUCCESS for each in self.further)

    @property
    def share(self) -> Interval | None:
        """The share of the further seeds that succeed."""
        return share_interval(self.successes, len(self.further)) if self.further else None


def name_published_row(config: Mapping[str, Any]) -> str:
    """Name the row of the published table that a config belongs to."""
    if config.get("model.attention_every") or config.get("model.layer_pattern"):
        return "hybrid"
    if config["model.mixer"] != read_published("tracking")["variants_of"]:
        return config["model.mixer"]
    return config["model.dynamics"] if config["model.rope_fraction"] else "no_rotation"


# Selection


def read_sweeps(paths: Sequence[str | Path], *, unfinished: bool = False) -> list[Sweep]:
    """Read runs, selections or the folders of stacks, and choose each sweep's rate and checkpoints."""
    runs = read_runs([each for path in paths for each in _list_stacked_runs(Path(path).expanduser())])
    sweeps: dict[tuple[str, str], list[RunRecord]] = {}
    for run in runs:
        if run.config.get("task.name") not in TASKS:
            problem = f"{run.path} is not a run of a state-tracking task."
            raise UserError(problem, "For text or MQAR, use `trapezia compare`.")
        if not (run.finished or run.divergence or unfinished):
            problem = f"{run.path} is not finished, and testing now would look at the test set twice."
            raise UserError(problem, "Finish it, or pass --unfinished.")
        key = run.config["task.name"], run.label("arm") or name_published_row(run.config)
        sweeps.setdefault(key, []).append(run)
    for one, other in combinations([run for run in runs if run.mixer_codes], 2):
        if edited := edited_between(one, other):
            problem = f"The {edited} changed between {one.path} and {other.path}."
            raise UserError(problem, "Train one of them again, or report them apart.")
    return [_select(task, model, own) for (task, model), own in sweeps.items()]


def _list_stacked_runs(path: Path) -> list[Path]:
    """Give the runs in a folder that `trapezia stack` wrote, or else the path itself."""
    if not path.is_dir() or RunFolder(path).exists():
        return [path]
    inside = (each for pattern in ("*", "*/*") for each in glob_paths(pattern, path))
    found = [each for each in inside if RunFolder(each).exists()]
    # The length puts seed-9 before seed-10.
    return sorted(found, key=lambda each: (each.parent, len(each.name), each.name)) or [path]


def _select(task: str, model: str, runs: Sequence[RunRecord]) -> Sweep:
    name = f"{model} on {task}"
    _check_one_recipe(name, runs)
    selection = runs[0].selection
    if selection and all(run.selection for run in runs):
        return _follow_selection(task, model, runs, selection)

    rates = sorted({run.config[RATE] for run in runs})
    by_rate = {rate: [run for run in runs if run.config[RATE] == rate] for rate in rates}
    tuning = set.intersection(*({run.seed for run in own} for own in by_rate.values()))
    trials = {rate: [_make_trial(run, run.seed in tuning) for run in own] for rate, own in by_rate.items()}
    means = {rate: _average([each for each in own if each.is_tuning]) for rate, own in trials.items()}
    healthy = {rate: value for rate, value in means.items() if value is not None}
    extended = [rate for rate in rates if len(by_rate[rate]) > len(tuning)]
    chosen = max(healthy, key=lambda rate: (healthy[rate], rate in extended), default=None)
    if not tuning or set(extended) - {chosen}:
        listed = {rate: sorted(run.config["seed"] for run in own) for rate, own in by_rate.items()}
        choice = f", and that is {chosen:g}" if chosen else ""
        raise UserError(
            f"{name} needs the same seeds at every rate, and has {listed}.",
            f"Only the rate that validation chooses may have more{choice}.",
        )
    if len(rates) == 1:  # Nothing was chosen, so no seed is favoured, and one that diverged is a failure.
        seeds = sweep = [replace(each, is_tuning=False) for each in trials[rates[0]]]
    else:
        seeds = trials[chosen] if chosen else []
        sweep = [each for own in (seeds, *trials.values()) for each in own if each.is_tuning]
    tested = [each for each in sweep if each.step is not None]
    best = max(tested, key=lambda each: each.validation or 0.0, default=None)
    cells = {f"lr={rate}": value for rate, value in means.items()}
    return Sweep(task, model, runs, cells, seeds, best, _find_divergences(runs))


def _follow_selection(task: str, model: str, runs: Sequence[RunRecord], selection: Selection) -> Sweep:
    """Take a study's choice. It has the figure of every run of the sweep, so only the best one is read."""
    tuning = list_tuning_seeds(runs)
    seeds = [_make_trial(run, run.seed in tuning) for run in runs if selection.chosen]
    candidates = sorted(selection.candidates, key=lambda each: each.name != selection.chosen)
    figures = {path: figure for each in candidates for path, figure in each.figures.items()}
    healthy = {path: figure for path, figure in figures.items() if figure is not None}
    best = None
    if path := max(healthy, key=healthy.__getitem__, default=None):
        given = [each for each in seeds if each.run.path.resolve() == path.resolve()]
        best = given[0] if given else _make_trial(read_runs([path])[0], True)
    cells = {each.name: each.validation for each in selection.candidates}
    diverged = {
        path: each.diverged for each in candidates for path, figure in each.figures.items() if figure is None
    }
    return Sweep(task, model, runs, cells, seeds, best, diverged | _find_divergences(runs))


def _check_one_recipe(name: str, runs: Sequence[RunRecord]) -> None:
    for other in runs[1:]:
        if keys := [key for key in defining_differences(runs[0], other) if key != RATE]:
            problem = f"{runs[0].path} and {other.path} are both {name}, and differ in {keys[0]}."
            raise UserError(problem, "Give them different `arm` labels, or report them apart.")
    for one, other in combinations(runs, 2):
        if (one.seed, one.config[RATE]) == (other.seed, other.config[RATE]):
            problem = f"{one.path} and {other.path} are both {name} with the same rate and seed"
            raise UserError(f"{problem}, and would count as two seeds.", "Leave one out.")


def _make_trial(run: RunRecord, is_tuning: bool) -> Trial:
    if run.divergence:
        return Trial(run, is_tuning)
    return Trial(run, is_tuning, *RunFolder(run.path).find_best_checkpoint(METRIC, run.history.tracking))


def _average(trials: Sequence[Trial]) -> float | None:
    """Give the mean validation, or None if a seed diverged, since the others are then the lucky ones."""
    figures = [each.validation for each in trials if each.validation is not None]
    return mean(figures) if trials and len(figures) == len(trials) else None


def _find_divergences(runs: Sequence[RunRecord]) -> dict[Path, str | None]:
    return {run.path: run.divergence for run in runs if run.divergence}


# The test


def score_sweep(sweep: Sweep, samples: int, options: SubjectOptions, stop: StopRequest) -> Sweep:
    """Test every seed at the chosen rate and the best run, and probe the pairs of that one.

    Testing costs as much as stacked training, so among many seeds only the best run gets all the samples.
    The curve is a mean over seeds, so they share out its samples. It is a result of its own, so that adding
    a seed does not repeat the others' tests.
    """
    # These import torch, which must not happen before a stop signal can be caught.
    from trapezia.eval.probes.pairs import pairs_job
    from trapezia.eval.runner import run_job
    from trapezia.eval.subject import open_subject

    task, length = TASKS[sweep.task], sweep.test_length
    lengths = {max(SHORTEST, length * sevenths // 7) for sevenths in CURVE_SEVENTHS} - {length}
    parts = {each.run: part for part, each in enumerate(sorted(sweep.counted, key=lambda t: t.run.seed or 0))}
    curve_samples = dict.fromkeys(lengths, -(-samples // (CURVE_SHARE * max(len(parts), 1))))
    seed_samples = -(-samples // SEED_SHARE) if len(sweep.seeds) > 2 else samples
    trials, pairs = {each.run: each for each in filter(None, (*sweep.seeds, sweep.best))}, None
    for trial in list(trials.values()):
        if trial.step is None:
            continue
        console.log(f"{sweep.name}: {trial.run.path}, step {trial.step:,}")
        run = RunFolder(trial.run.path)
        subject = open_subject(run.checkpoint(trial.step).resolve(), options)
        folder = run.evaluation(trial.step)
        job = tracking_job(task, "test", {length: samples if trial is sweep.best else seed_samples})
        test, curve = run_job(job, subject, folder / job.name, stop, claim="shared"), None
        if trial.run in parts:
            job = tracking_job(task, "test", curve_samples, parts[trial.run])
            curve = run_job(job, subject, folder / "tracking-curve", stop, claim="shared")
        trials[trial.run] = replace(trial, test=test, curve=curve)
        if trial is sweep.best and PAIRS.suits(subject.model.config) and task.name != "arithmetic":
            probe = pairs_job(task, subject)
            pairs = run_job(probe, subject, folder / probe.name, stop, claim="shared")
    seeds = [trials[each.run] for each in sweep.seeds]
    return replace(sweep, seeds=seeds, best=sweep.best and trials[sweep.best.run], pairs=pairs)
