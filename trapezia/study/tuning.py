"""Choose the best of a tuned arm's candidates, on validation data alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from trapezia.config import check_known, flatten_config, list_settings
from trapezia.data.tasks import TASK_KINDS
from trapezia.errors import UserError
from trapezia.eval.report.arms import DEFINING_KEYS, NOT_DEFINING_KEYS
from trapezia.eval.tracking import METRIC
from trapezia.runs import RunFolder
from trapezia.selection import Candidate, Edge, Selection
from trapezia.study.runs import Run
from trapezia.study.steps import SECRET_KEY
from trapezia.train.config import TrainConfig, load_config

# Candidates that differ in these would be validated on different things.
VALIDATION_KEYS = (
    *("data.context", "data.reset_documents", "validation.tokens", "seed"),
    *("task.name", "task.validation_samples"),
)


@dataclass(frozen=True)
class Trial:
    """One finished run of a candidate, with what its metrics say of validation."""

    run: RunFolder
    config: TrainConfig
    divergence: str | None
    validations: list[dict[str, Any]]  # the records of the steps that validated, and of the last


@dataclass(frozen=True)
class Metric:
    """A field of metrics.jsonl that candidates can be ranked by."""

    name: str
    higher_is_better: bool
    read: Callable[[Trial], float]  # at the checkpoint that the run's report tests


# The first of them that the runs have recorded decides.
METRICS = (
    Metric("validation_loss", False, lambda trial: trial.validations[-1]["validation_loss"]),
    Metric(METRIC, True, lambda trial: trial.run.find_best_checkpoint(METRIC, trial.validations)[0]),
)


def select_best(
    folders: Sequence[str | Path], keys: Sequence[str] = (), other_seeds: Sequence[int] = ()
) -> Selection:
    """Choose the candidate with the best validation figure, as the mean over its seeds.

    One at which any seed diverged is never chosen, since its other seeds are the lucky ones. A tie goes to
    the better mean over all validations, and then to the first name in sorted order. So the choice between
    two candidates depends neither on their order nor on the others.

    Args:
        folders: The finished runs of each candidate, as CANDIDATE/seed-N. All have the same seeds.
        keys: The tuned keys, whose values are recorded and checked for edges.
        other_seeds: The seeds that the chosen candidate is to be trained with next.
    """
    for key in keys:
        check_known(key, list_settings(TrainConfig).keys() - {SECRET_KEY})
    trials = _read_candidates([Path(folder).expanduser().absolute() for folder in folders])
    configs = {name: own[0].config for name, own in trials.items()}
    # The study has compared their data sets, whose stored paths differ if its folder has moved.
    _check_comparable(
        configs, {name: Path(_name_validation_set(each)).name for name, each in configs.items()}
    )
    metric = _find_metric([trial for own in trials.values() for trial in own if not trial.divergence])
    candidates = [_describe_candidate(name, own, keys, metric) for name, own in trials.items()]
    figures = {each.name: each.validation for each in candidates if each.validation is not None}

    def rank(name: str) -> tuple[float, float, str]:
        curve = [each.get(metric.name) for trial in trials[name] for each in trial.validations]
        sign = -1 if metric.higher_is_better else 1
        return sign * figures[name], sign * fmean(each for each in curve if each is not None), name

    chosen, first = min(figures, key=rank, default=None), next(iter(trials.values()))
    if chosen:
        runs = [trial.run.path for trial in trials[chosen]]
        runs += [runs[0].with_name(f"seed-{seed}") for seed in other_seeds]
    else:
        runs = [next(trial.run.path for trial in first if trial.divergence)]
    return Selection(
        group=first[0].config.group or "",
        arm=first[0].config.arm or "",
        seed=first[0].config.seed,
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        candidates=candidates,
        chosen=chosen,
        edges=_find_edges(candidates, figures[chosen]) if chosen else {},
        runs=list(dict.fromkeys(runs)),
        more_seeds=[trial.config.seed for trial in first[1:]],
    )


def _read_candidates(paths: Sequence[Path]) -> dict[str, list[Trial]]:
    """Read the runs of each candidate, and put their seeds in the order that the first one has."""
    trials: dict[str, list[Trial]] = {}
    for path in paths:
        trials.setdefault(path.parent.name, []).append(_read_trial(RunFolder(path)))
    if not trials or not all(map(_are_seeds_of_one_recipe, trials.values())):
        raise UserError(
            "Each candidate needs a folder of its own.", "Give the runs of each as CANDIDATE/seed-N."
        )
    (first, seeds), *others = ((name, [each.config.seed for each in own]) for name, own in trials.items())
    for name, theirs in others:
        if set(theirs) != set(seeds):
            raise UserError(
                f"The candidates {first} and {name} differ in seed, so they cannot be ranked: one has "
                f"{seeds}, and the other {theirs}.",
                "Give only the seeds that every candidate was trained with.",
            )
    return {name: sorted(own, key=lambda each: seeds.index(each.config.seed)) for name, own in trials.items()}


def _read_trial(run: RunFolder) -> Trial:
    records = run.read_metrics()
    divergence = run.divergence(records)
    if not (run.exists() and (divergence or run.finished.is_file())):
        raise UserError(f"{run.path} is not a finished run.", "Train it first.")
    validated = [each for each in records[:-1] if any(metric.name in each for metric in METRICS)]
    return Trial(run, load_config(run.config), divergence, [*validated, *(records[-1:] or [{}])])


def _are_seeds_of_one_recipe(trials: Sequence[Trial]) -> bool:
    recipes = [
        {
            key: value
            for key, value in flatten_config(each.config).items()
            if key.startswith(DEFINING_KEYS) and key not in NOT_DEFINING_KEYS
        }
        for each in trials
    ]
    seeds, places = {each.config.seed for each in trials}, {each.run.path.parent for each in trials}
    return len(seeds) == len(trials) and len(places) == 1 and all(each == recipes[0] for each in recipes)


def _describe_candidate(name: str, trials: Sequence[Trial], keys: Sequence[str], metric: Metric) -> Candidate:
    figures = {trial.run.path.name: metric.read(trial) for trial in trials if not trial.divergence}
    reason = next(filter(None, (trial.divergence for trial in trials)), None)
    values = flatten_config(trials[0].config)
    return Candidate(
        name=name,
        settings={key: values[key] for key in keys},
        run=trials[0].run.path,
        validation=None if reason else fmean(figures.values()),
        diverged=reason,
        by_run={each.run.path.name: figures.get(each.run.path.name) for each in trials if len(trials) > 1},
    )


def check_candidates(runs: Sequence[Run]) -> None:
    """Refuse to tune an arm, given one run of each candidate, if the choice would be unfair or impossible."""
    configs = {run.candidate: run.config for run in runs}
    _check_comparable(configs, {name: _name_validation_set(each) for name, each in configs.items()})
    if len({run.ranks for run in runs}) > 1 or {"extends", SECRET_KEY} & set(runs[0].tuned_keys):
        raise UserError(
            f"ranks, extends and {SECRET_KEY} cannot be tuned.", "Vary them in the grid or the arms."
        )
    if any(config.probe.data for config in configs.values()):
        raise UserError(
            "probe.data would score test books in every candidate's run, and tuning tests only the best.",
            "Set train.probe.data to null, and score the books with an `eval pg19` evaluation.",
        )
    if not all(config.task.name or config.validation.tokens for config in configs.values()):
        raise UserError("validation.tokens is 0, and tuning chooses on validation.", "Raise it.")
    samples = [run.samples for run in runs]
    if max(samples) - min(samples) >= max(run.config.batch.size for run in runs):
        raise UserError(
            f"Its candidates would train on {min(samples):,} to {max(samples):,} samples, which favours the "
            "longest.",
            "Give the length as `tokens`, or vary it in the grid.",
        )


def _check_comparable(configs: Mapping[str, TrainConfig], validated: Mapping[str, object]) -> None:
    """Refuse candidates whose validation figures would not show which is the better.

    Both mappings are by the candidate's name. `validated` identifies the data that it is validated on.
    """

    def describe(name: str) -> dict[str, Any]:
        values, kind = flatten_config(configs[name]), TASK_KINDS.get(str(configs[name].task.name))
        keys = [*VALIDATION_KEYS, *(f"task.{key}" for key in (kind.validation_keys if kind else ()))]
        return {key: values[key] for key in keys} | {"their validation set": validated[name]}

    first, *others = configs
    for name in others:
        ours, theirs = describe(first), describe(name)
        if differing := [key for key in ours if ours[key] != theirs.get(key)]:
            raise UserError(
                f"The candidates {first} and {name} differ in {differing[0]}, so they cannot be ranked.",
                "Vary that in the grid or the arms.",
            )


def _name_validation_set(config: TrainConfig) -> str:
    return next(iter(config.data.weights), "")


def _find_metric(trials: Sequence[Trial]) -> Metric:
    for metric in METRICS:
        if all(trial.validations[-1].get(metric.name) is not None for trial in trials):
            return metric
    raise UserError(
        f"{trials[0].run.path} or another candidate was not validated, so none can be chosen.",
        "Tuning needs validation.tokens above 0, and data with a validation split.",
    )


def _find_edges(candidates: Sequence[Candidate], best_figure: float) -> dict[str, Edge]:
    """Find the numeric keys beyond whose tried values a better one may lie."""
    edges: dict[str, Edge] = {}
    for key in candidates[0].settings:
        tried = [each.settings[key] for each in candidates]
        if any(isinstance(value, bool) or not isinstance(value, int | float) for value in tried):
            continue
        best = {each.settings[key] for each in candidates if each.validation == best_figure}
        bounds = list_settings(TrainConfig)[key].bounds
        # Nothing lies beyond a key's own bound, such as a weight decay of 0.
        if best == {min(tried)} and min(tried) not in (max(tried), bounds.get("ge")):
            edges[key] = "lowest"
        elif best == {max(tried)} and max(tried) not in (min(tried), bounds.get("le")):
            edges[key] = "highest"
    return edges
