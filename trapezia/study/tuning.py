"""Choose the best of a tuned arm's candidates, on validation data alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from trapezia.config import check_known, flatten_config, list_settings
from trapezia.data.tasks import TASK_KINDS
from trapezia.errors import UserError
from trapezia.eval.report.tracking import METRIC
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
class Metric:
    """A field of metrics.jsonl that candidates can be ranked by."""

    name: str
    higher_is_better: bool
    read: Callable[[RunFolder], float]  # at the checkpoint that the run's report tests


# The first of them that the runs have recorded decides.
METRICS = (
    Metric("validation_loss", False, lambda run: run.read_metrics()[-1]["validation_loss"]),
    Metric(METRIC, True, lambda run: run.find_best_checkpoint(METRIC)[0]),
)


def select_best(
    folders: Sequence[str | Path], keys: Sequence[str] = (), other_seeds: Sequence[int] = ()
) -> Selection:
    """Choose the candidate with the best validation figure. One that diverged is never chosen.

    A tie goes to the better mean over all of a run's validations, and then to the first name in sorted order.
    So the choice between two candidates depends neither on their order nor on the others.

    Args:
        folders: One finished run of each candidate, as CANDIDATE/seed-N.
        keys: The tuned keys, whose values are recorded and checked for edges.
        other_seeds: The seeds that the chosen candidate is to be trained with next.
    """
    paths = [Path(folder).expanduser().absolute() for folder in folders]
    runs = {path.parent.name: RunFolder(path) for path in paths}
    if not runs or len(runs) < len(paths):
        raise UserError(
            "Each candidate needs a folder of its own.", "Give one run of each, as CANDIDATE/seed-N."
        )
    reasons = {name: run.divergence() for name, run in runs.items()}
    for name, run in runs.items():
        if not (run.exists() and (reasons[name] or run.finished.is_file())):
            raise UserError(f"{run.path} is not a finished run.", "Train it first.")
    for key in keys:
        check_known(key, list_settings(TrainConfig).keys() - {SECRET_KEY})
    configs = {name: load_config(run.config) for name, run in runs.items()}
    # The study has compared their data sets, whose stored paths differ if its folder has moved.
    _check_comparable(
        configs, {name: Path(_name_validation_set(each)).name for name, each in configs.items()}
    )

    healthy = {name: run for name, run in runs.items() if not reasons[name]}
    metric = _find_metric(list(healthy.values()))
    figures = {name: metric.read(run) for name, run in healthy.items()}
    candidates = []
    for name, run in runs.items():
        values = flatten_config(configs[name])
        settings = {key: values[key] for key in keys}
        candidates.append(Candidate(name, settings, run.path, figures.get(name), reasons[name]))

    def rank(name: str) -> tuple[float, float, str]:
        curve = [each[metric.name] for each in runs[name].read_metrics() if each.get(metric.name) is not None]
        sign = -1 if metric.higher_is_better else 1
        return sign * figures[name], sign * fmean(curve), name

    chosen, first = min(healthy, key=rank, default=None), next(iter(configs.values()))
    best = runs[chosen].path if chosen else paths[0]
    return Selection(
        group=first.group or "",
        arm=first.arm or "",
        seed=first.seed,
        metric=metric.name,
        higher_is_better=metric.higher_is_better,
        candidates=candidates,
        chosen=chosen,
        edges=_find_edges(candidates, figures[chosen]) if chosen else {},
        runs=[best, *(best.with_name(f"seed-{seed}") for seed in other_seeds if chosen)],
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


def _find_metric(runs: Sequence[RunFolder]) -> Metric:
    last_records = [(run.read_metrics() or [{}])[-1] for run in runs]
    for metric in METRICS:
        if all(record.get(metric.name) is not None for record in last_records):
            return metric
    raise UserError(
        f"{runs[0].path} or another candidate was not validated, so none can be chosen.",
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
