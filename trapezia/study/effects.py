"""Refuse a setting, an arm or a cell that would have no effect, since its runs would bear a false label."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

from trapezia.config import flatten_config
from trapezia.data.manifest import is_media_dataset, is_prepared
from trapezia.data.tasks import TASK_KINDS
from trapezia.errors import UserError
from trapezia.study.config import AXES, COMMAND_LINE, OWNED_BY_STUDY, Location, Overrides, Study
from trapezia.study.runs import Run, list_layers, list_trunks
from trapezia.train.config import OVERRULED_BY, TrainConfig
from trapezia.train.schedule import split_batch

# A model that ignores these keys is as these values describe it, so they mislead nobody.
TRUE_ANYWAY = {"model.rope_fraction": 0, "model.mimo_rank": 1}
MEDIA_KEYS = ("model.media_pairs", "model.readout", "model.media_bias", "model.mass_scales_step")


@dataclass(frozen=True)
class Recipe:
    """One arm, candidate or trunk in one cell of the grid, with where each of its settings comes from."""

    run: Run  # of any seed
    layers: Mapping[Location, Overrides]
    has_media: bool

    def find_source(self, key: str) -> Location | None:
        """Find the layer that has the last word on a key."""
        return next((each for each in reversed(list(self.layers)) if key in self.layers[each]), None)

    @cached_property
    def ignored(self) -> dict[str, str]:
        return find_ignored_keys(self.run.config, media=self.has_media)

    @cached_property
    def effective(self) -> dict[str, Any]:
        """The settings that matter, which are equal for two recipes that train alike."""
        config = self.run.config
        values = flatten_config(config) | _round_settings(config, self.run.ranks)
        values["branch_at"] = self.run.branch_at
        unread = {*OWNED_BY_STUDY, *self.ignored} - OVERRULED_BY.keys()  # Those hold the values in effect.
        if config.init_from:
            unread |= {key for key in values if key.startswith("model.") and key not in MEDIA_KEYS}
        return {key: value for key, value in values.items() if key not in unread}


def check_effects(study: Study, runs: Sequence[Run], *, is_begun: bool) -> None:
    """Refuse the first setting, arm or cell that changes nothing.

    A folder that `is_begun` with these runs may finish them, and its report says that they are alike. Even
    there, a key of `train` that every run overrides is refused, since leaving it out changes no run.
    """
    recipes = list(_list_recipes(study, runs))
    settings = {
        (location, key): value
        for recipe in recipes
        for location, overrides in recipe.layers.items()
        for key, value in overrides.items()
    }
    for (location, key), value in settings.items():
        reached = [recipe for recipe in recipes if location in recipe.layers]
        is_default = location == ("train",)
        if is_default or not is_begun:
            _check_not_overridden(study, location, key, value, reached)
        if not is_begun and (not is_default or study.origins.get((*location, key)) == COMMAND_LINE):
            _check_not_ignored(location, key, value, reached)
    if not is_begun:
        _check_distinct([each for each in recipes if ("trunk",) not in each.layers])


def find_ignored_keys(config: TrainConfig, *, media: bool) -> dict[str, str]:
    """Find the keys that cannot change a run, each with the reason."""
    found: dict[str, str] = {}

    def ignore(keys: Sequence[str], reason: str) -> None:
        found.update({key: reason for key in flatten_config(config) if key.startswith(tuple(keys))})

    task = config.task
    if not config.init_from:  # which brings a model that is not known yet
        found |= {f"model.{name}": reason for name, reason in config.model.ignored(media=media).items()}
    if not config.data.carry_state:
        ignore(["data.carry_steps"], "data.carry_state is false")
    if not config.probe.data:
        ignore(["probe.lengths", "probe.books"], "probe.data is not set")
    if config.tokens:
        ignore(["steps"], "tokens is set")
    if config.optimizer.warmup_steps is not None:
        ignore(["optimizer.warmup_fraction"], "optimizer.warmup_steps is set")
    if config.optimizer.schedule == "constant":
        ignore(["optimizer.min_lr"], "optimizer.schedule is constant")
    if config.optimizer.schedule != "cosine" or not config.optimizer.cooldown_steps:
        ignore(["optimizer.cooldown_holds"], "the schedule is not a cosine with a cool-down")
    if not config.optimizer.weight_decay:
        ignore(["optimizer.decayed"], "optimizer.weight_decay is 0")
    if task.first_length == task.last_length:
        ignore(["task.ramp"], "task.first_length equals task.last_length")
    if config.init_from or not config.model.mixer_spec.scans:
        ignore(["task.initial_"], "only a new Mamba starts from it")
    if task.name:
        ignore(["data.context", "data.reset_documents", "validation.tokens"], "a task makes its own samples")
        found |= {f"task.{key}": f"{task.name} ignores it" for key in TASK_KINDS[task.name].unread_keys}
    else:
        ignore(["task."], "task.name is not set")
        del found["task.name"]
    return found


def _round_settings(config: TrainConfig, ranks: int) -> dict[str, Any]:
    """Give the settings that are rounded or filled in before use, as training will use them."""
    model, optimizer, mix = config.model, config.optimizer, config.data.mix
    applied = {
        "ranks": ranks,
        "batch.micro": split_batch(config.batch, ranks)[0],
        "data.mix": [(path, weight / sum(mix.values())) for path, weight in mix.items()],
        "tokens": config.steps,
        "optimizer.warmup_fraction": config.warmup_steps,
        "optimizer.warmup_steps": config.warmup_steps,
        "optimizer.cosine_steps": optimizer.cosine_steps or config.steps,
        "model.d_mlp": model.mlp_width,
    }
    if not model.has_own_mixer:
        applied |= {
            "model.rope_fraction": model.pairs,
            "model.attention_rope_fraction": model.attention_pairs,
            "model.kv_heads": model.kv_heads or model.d_model // model.head_dim,
        }
    return applied


def _list_recipes(study: Study, runs: Sequence[Run]) -> Iterator[Recipe]:
    by_label = {(run.group, run.arm, run.candidate): run for run in [*runs, *list_trunks(runs)]}
    arms = list(list_layers(study))
    trunks = {each.trunk.group: each.trunk for each in arms if each.trunk}
    for layers in [*arms, *trunks.values()]:
        if run := by_label.get((layers.group, layers.arm, layers.candidate)):
            yield Recipe(run, layers.overrides, _has_media(study, run.config))


def _has_media(study: Study, config: TrainConfig) -> bool:
    """Whether a run may meet media. A set that is yet to be prepared may hold some."""
    if config.task.name or not config.data.weights:
        return bool(study.data.streams)
    return any(is_media_dataset(path) or not is_prepared(path) for path in config.data.weights)


def _check_not_overridden(
    study: Study, location: Location, key: str, value: Any, reached: Sequence[Recipe]
) -> None:
    winners = {source: each.layers[source][key] for each in reached if (source := each.find_source(key))}
    if location in winners or all(other == value for other in winners.values()):
        return
    origin, *theirs = (study.origins.get((*each, key), 0) for each in (location, *winners))
    if location == ("train",) and origin != COMMAND_LINE and origin <= max(theirs):
        return  # It is a default, and whoever wrote the arms or the grid meant to replace it.
    names = list(dict.fromkeys(map(_describe_location, winners)))
    fix = "Take it out of the arms that are to follow it"
    if names[0].startswith(AXES):
        fix = f"Set it in that axis, or remove the axis with --set {names[0]}=null"
    raise UserError(
        f"{_describe_key(location, key)} has no effect, because in every run it is overridden by "
        f"{' or '.join(names)}. A run's settings are `train`, then each axis, then its arm, then "
        f"what is tuned. {fix}."
    )


def _check_not_ignored(location: Location, key: str, value: Any, reached: Sequence[Recipe]) -> None:
    reasons = [each.ignored.get(key) for each in reached if each.find_source(key) == location]
    if reasons and all(reasons) and (key, value) not in TRUE_ANYWAY.items():
        raise UserError(f"{_describe_key(location, key)} has no effect, because {reasons[0]}. Leave it out.")


def _check_distinct(recipes: Sequence[Recipe]) -> None:
    """One arm may be the same in two cells, as a baseline often is. A whole cell may not."""
    cells: dict[str, list[Recipe]] = {}
    for each in recipes:
        cells.setdefault(each.run.group, []).append(each)
    for group, arms in cells.items():
        for one, other in combinations(arms, 2):
            if one.effective == other.effective and one.run.arm == other.run.arm:
                raise UserError(
                    f"The candidates {one.run.candidate} and {other.run.candidate} of {one.run.arm_name} "
                    f"would be the same run{_explain_likeness(one, other)}.",
                    f"Remove one, or leave the axis untuned with arms.{one.run.arm}.tune.AXIS: null.",
                )
            # A tuned arm may try the very values that another is fixed at.
            if one.effective == other.effective and bool(one.run.candidate) == bool(other.run.candidate):
                raise UserError(
                    f"The arms {one.run.arm} and {other.run.arm}{group and ' of '}{group} would be the same "
                    f"run{_explain_likeness(one, other)}.",
                    "Change or remove one. To repeat a run, add seeds.",
                )
    seen: dict[str, str] = {}
    for group, arms in cells.items():
        if (twin := seen.setdefault(repr([each.effective for each in arms]), group)) != group:
            raise UserError(
                f"The grid's cells {twin} and {group} would hold the same runs"
                f"{_explain_likeness(cells[twin][0], arms[0])}. Change or remove one."
            )


def _explain_likeness(one: Recipe, other: Recipe) -> str:
    """Say why two recipes give the same run, as the end of a sentence."""
    first, second = (flatten_config(each.run.config) for each in (one, other))
    for key in first:
        if key in OWNED_BY_STUDY or first[key] == second[key]:
            continue
        reason = one.ignored.get(key) or other.ignored.get(key)
        if not reason and key not in one.effective:
            reason = "init_from brings the model's settings"
        return f": they differ in {key}, but {reason or f'{first[key]} and {second[key]} come to the same'}"
    layers = {**one.layers, **other.layers}
    unshared = one.layers.keys() ^ other.layers.keys()
    for key in sorted(key for location in unshared for key in layers[location]):
        if (source := one.find_source(key)) and source == other.find_source(key):
            return f": {_describe_location(source)} sets {key} in both"
    return ": no setting differs"


def _describe_key(location: Location, key: str) -> str:
    return f"{location[0]}.{key}" if len(location) == 1 else f"{key} in {_describe_location(location)}"


def _describe_location(location: Location) -> str:
    return ".".join(location[:4] if location[0] == "arms" else location[:2])
