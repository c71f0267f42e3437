"""Choose each model's learning rate and checkpoints from the validation figures of its runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import mean
from typing import Any

from trapezia.errors import UserError
from trapezia.eval.report.arms import defining_differences, edited_between
from trapezia.eval.report.members import Member
from trapezia.runs import RunFolder

METRIC = "validation_scaled_accuracy"
RATE = "optimizer.lr"


@dataclass(frozen=True)
class Candidate:
    """A run at its best checkpoint."""

    member: Member
    step: int
    validation: float

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.member.path)

    @property
    def config(self) -> Mapping[str, Any]:
        return self.member.config


@dataclass(frozen=True)
class Choice:
    task: str
    model: str
    sweep: Sequence[Member]  # runs that differ in nothing but the rate and the seed
    chosen: Sequence[Candidate]  # a seed each, at one rate; none if every rate diverged
    validation_by_rate: Mapping[float, float | None]  # None where a seed diverged

    @property
    def config(self) -> Mapping[str, Any]:
        """Of a chosen run, if there is one."""
        return (self.chosen or self.sweep)[0].config

    @property
    def finished(self) -> bool:
        return all(each.finished or each.divergence for each in self.sweep)


def select(members: Sequence[Member], *, unfinished: bool = False) -> list[Choice]:
    """Each run's best checkpoint, the later of equals; then the rate with the best mean over its seeds.

    A rate at which any seed diverged is not chosen: its other seeds are the lucky ones.
    """
    sweeps: dict[tuple[str, str], list[Member]] = {}
    for member in members:
        if not member.config.get("task.name"):
            raise UserError(
                f"{member.path} is not a run of a state-tracking task. For text, use `trapezia compare`."
            )
        if not (member.finished or member.divergence or unfinished):
            raise UserError(
                f"{member.path} is not finished, and testing now would look at the test set twice. "
                "Finish it, or pass --unfinished."
            )
        key = member.config["task.name"], member.label("arm") or model_name(member.config)
        sweeps.setdefault(key, []).append(member)
    for one, other in combinations([each for each in members if each.mixer_codes], 2):
        if edited := edited_between(one, other):
            raise UserError(
                f"The {edited} changed between {one.path} and {other.path}. Train one of them again, or "
                "report them apart."
            )
    return [_choose(task, model, sweep) for (task, model), sweep in sweeps.items()]


def model_name(config: Mapping[str, Any]) -> str:
    """The row of the published table that a config belongs to."""
    if config.get("model.attention_every"):
        return "hybrid"
    if config["model.mixer"] != "mamba3":
        return config["model.mixer"]
    return config["model.dynamics"] if config["model.rope_fraction"] else "no_rotation"


def _choose(task: str, model: str, sweep: Sequence[Member]) -> Choice:
    _check_sweep(sweep, f"{model} on {task}")
    rates = sorted({each.config[RATE] for each in sweep})
    by_rate = {rate: [each for each in sweep if each.config[RATE] == rate] for rate in rates}
    seeds = {rate: sorted(each.config["seed"] for each in found) for rate, found in by_rate.items()}
    if len(set(map(tuple, seeds.values()))) > 1:
        raise UserError(f"{model} on {task} needs the same seeds at every rate, and has {seeds}.")
    candidates = {
        rate: list(map(_best_checkpoint, found))
        for rate, found in by_rate.items()
        if not any(each.divergence for each in found)
    }
    means = {rate: mean(each.validation for each in found) for rate, found in candidates.items()}
    chosen = candidates[max(means, key=means.__getitem__)] if means else []
    return Choice(task, model, sweep, chosen, {rate: means.get(rate) for rate in rates})


def _best_checkpoint(member: Member) -> Candidate:
    run = RunFolder(member.path)
    kept = set(run.checkpoint_steps())
    scored = [
        (record[METRIC], record["step"])
        for record in run.read_metrics()
        if record["step"] in kept and record.get(METRIC) is not None
    ]
    if not scored:
        raise UserError(f"{run.path} has no validated checkpoint yet. Train it further.")
    validation, step = max(scored)
    return Candidate(member, step, validation)


def _check_sweep(sweep: Sequence[Member], name: str) -> None:
    first = sweep[0]
    for other in sweep[1:]:
        if keys := [key for key in defining_differences(first, other) if key != RATE]:
            raise UserError(
                f"{first.path} and {other.path} are both {name}, and differ in {keys[0]}. "
                "Give them different `arm` labels, or report them apart."
            )
    for one, other in combinations(sweep, 2):
        if (one.seed, one.config[RATE]) == (other.seed, other.config[RATE]):
            raise UserError(
                f"{one.path} and {other.path} are both {name} with the same rate and seed, and would "
                "count as two seeds. Leave one out."
            )
