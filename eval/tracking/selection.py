"""Choose each model's learning rate and checkpoints from the validation figures of its runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from statistics import mean
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.report.members import Member
from trapezia.runs import RunFolder

METRIC = "validation_scaled_accuracy"
# Runs that differ in nothing else are one model's sweep.
SWEPT = ("optimizer.lr", "seed")
RECIPE = ("task.", "optimizer.", "model.", "batch.size", "steps")


@dataclass(frozen=True)
class Candidate:
    """A run at its best checkpoint."""

    run: RunFolder
    config: Mapping[str, Any]  # by dotted key
    step: int
    validation: float

    @property
    def rate(self) -> float:
        return self.config["optimizer.lr"]


@dataclass(frozen=True)
class Choice:
    task: str
    model: str
    chosen: Sequence[Candidate]  # a seed each, at one rate
    validation_by_rate: Mapping[float, float]
    finished: bool  # every run of the sweep


def select(members: Sequence[Member], *, unfinished: bool = False) -> list[Choice]:
    """Each run's best checkpoint, the later of equals; then the rate with the best mean over its seeds."""
    sweeps: dict[tuple[str, str], dict[float, list[Candidate]]] = {}
    for member in members:
        candidate = _best_checkpoint(member)
        if not (member.finished or unfinished):
            raise UserError(
                f"{member.path} is not finished, and testing now would look at the test set twice. "
                "Finish it, or pass --unfinished."
            )
        key = member.config["task.name"], member.label("arm") or model_name(member.config)
        sweeps.setdefault(key, {}).setdefault(candidate.rate, []).append(candidate)
    choices = []
    for (task, model), by_rate in sweeps.items():
        _check_sweep(list(chain(*by_rate.values())), f"{model} on {task}")
        seeds = {rate: sorted(each.config["seed"] for each in found) for rate, found in by_rate.items()}
        if len(set(map(tuple, seeds.values()))) > 1:
            raise UserError(f"{model} on {task} needs the same seeds at every rate, and has {seeds}.")
        means = {rate: mean(each.validation for each in found) for rate, found in sorted(by_rate.items())}
        finished = all(each.run.finished.is_file() for each in chain(*by_rate.values()))
        choices.append(Choice(task, model, by_rate[max(means, key=means.__getitem__)], means, finished))
    return choices


def model_name(config: Mapping[str, Any]) -> str:
    """The row of the published table that a config belongs to."""
    if config.get("model.attention_every"):
        return "hybrid"
    if config["model.mixer"] != "mamba3":
        return config["model.mixer"]
    return config["model.dynamics"] if config["model.rope_fraction"] else "no_rotation"


def _best_checkpoint(member: Member) -> Candidate:
    run = RunFolder(member.path)
    if not member.config.get("task.name"):
        raise UserError(
            f"{run.path} is not a run of a state-tracking task. For text, use `trapezia compare`."
        )
    kept = set(run.checkpoint_steps())
    scored = [
        (record[METRIC], record["step"])
        for record in run.read_metrics()
        if record["step"] in kept and record.get(METRIC) is not None
    ]
    if not scored:
        raise UserError(f"{run.path} has no validated checkpoint yet. Train it further.")
    validation, step = max(scored)
    return Candidate(run, member.config, step, validation)


def _check_sweep(candidates: Sequence[Candidate], name: str) -> None:
    first = candidates[0]
    for other in candidates[1:]:
        for key, value in first.config.items():
            if key.startswith(RECIPE) and key not in SWEPT and other.config.get(key) != value:
                raise UserError(
                    f"{first.run.path} and {other.run.path} are both {name}, and differ in {key}. "
                    "Give them different `arm` labels, or report them apart."
                )
    for one, other in combinations(candidates, 2):
        if all(one.config[key] == other.config[key] for key in SWEPT):
            raise UserError(
                f"{one.run.path} and {other.run.path} are both {name} with the same rate and seed, and would "
                "count as two seeds. Leave one out."
            )
