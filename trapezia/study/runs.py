"""Expand a study into its runs: every cell of the grid, for every arm and seed.

A setting, an arm or a cell that would have no effect is refused, since its runs would bear a false label.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from pathlib import Path
from typing import Any

from trapezia.config import flatten_config
from trapezia.data.manifest import is_media_dataset, is_prepared
from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.study.config import COMMAND_LINE, OWNED_BY_STUDY, Location, Overrides, Study
from trapezia.study.steps import Train
from trapezia.train.config import OVERRULED_BY, TrainConfig, load_config, preset_names
from trapezia.train.schedule import split_batch

MOST_RUNS = 2000
BASE_PRESET = "187m"  # A user's training file is spelled out as settings over this preset.
# A model that ignores these keys is as these values describe it, so they mislead nobody.
TRUE_ANYWAY = {"model.rope_fraction": 0, "model.mimo_rank": 1}
MEDIA_KEYS = ("model.media_pairs", "model.readout", "model.media_bias", "model.mass_scales_step")


@dataclass(frozen=True)
class Run:
    """One seed of one arm in one cell of the grid."""

    group: str  # the grid's cell, or empty without a grid
    arm: str
    seed: int
    ranks: int
    preset: str
    settings: Mapping[str, Any]  # by dotted key, over the preset

    @property
    def relative_path(self) -> Path:
        """Its folder, within the study's folder of runs."""
        return Path(self.group, self.arm, f"seed-{self.seed}")

    @property
    def name(self) -> str:
        return "-".join(self.relative_path.parts)

    @property
    def digest(self) -> str:
        return fingerprint([json.dumps([self.preset, self.ranks, self.settings], sort_keys=True)])[:6]

    @cached_property
    def training(self) -> Train:
        """The action that trains it, with its labels and its seed."""
        group = {"group": self.group} if self.group else {}
        return Train(self.preset, {**self.settings, **group, "arm": self.arm, "seed": self.seed})

    @property
    def config(self) -> TrainConfig:
        return self.training.config

    def with_settings(self, settings: Mapping[str, Any]) -> "Run":
        return replace(self, settings={**self.settings, **settings})


def list_runs(study: Study) -> list[Run]:
    """List a study's runs cell by cell, and within a cell the baseline first."""
    count = math.prod(map(len, [*study.grid.values(), study.arms, study.seeds]))
    if count > MOST_RUNS:
        raise UserError(f"The study has {count:,} runs, and the limit is {MOST_RUNS:,}. Split its grid.")
    runs = []
    for group, arm, layers in _list_layers(study):
        settings = {key: value for overrides in layers.values() for key, value in overrides.items()}
        try:
            runs += _make_runs(group, arm, settings, study.seeds)
        except UserError as error:
            raise UserError(f"In the arm {arm}{group and ' of '}{group}: {error}") from error
    return runs


def _list_layers(study: Study) -> Iterator[tuple[str, str, dict[Location, Overrides]]]:
    """Yield each cell and arm with its overrides: `train`, then each axis, then the arm. The last wins."""
    for cells, arm in product(product(*study.grid.values()), study.arms):
        layers: dict[Location, Overrides] = {("train",): study.train}
        for axis, cell in zip(study.grid, cells, strict=True):
            layers["grid", axis, cell] = study.grid[axis][cell]
        layers["arms", arm] = study.arms[arm]
        yield "-".join(cells), arm, layers


def _make_runs(group: str, arm: str, settings: Overrides, seeds: Sequence[int]) -> list[Run]:
    ranks, base = settings.pop("ranks", 1), settings.pop("extends", None)
    if base is None:
        raise UserError(f"train.extends is not set. Name a YAML file or one of: {', '.join(preset_names())}.")
    if settings.get("tokens"):
        settings.pop("steps", None)  # `check_effects` refuses it, unless it is a default.
    if base not in preset_names():
        base, settings = BASE_PRESET, _spell_out(load_config(base, settings))
    runs = [Run(group, arm, seed, ranks, base, settings) for seed in seeds]
    for run in runs:
        split_batch(run.config.batch, ranks)  # refuses ranks that cannot share the batch
    return runs


def _spell_out(config: TrainConfig) -> Overrides:
    """Turn a user's file into settings over a preset, so that editing it does not change a queued job."""
    preset = flatten_config(load_config(BASE_PRESET))
    left_out = {*OWNED_BY_STUDY, *(["steps"] if config.tokens else [])}
    return {
        key: value
        for key, value in flatten_config(config).items()
        if key not in left_out and (key in config.stated or value != preset[key])
    }


# Refusing what has no effect


@dataclass(frozen=True)
class Recipe:
    """One arm in one cell of the grid, with where each of its settings comes from."""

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
        _check_distinct(recipes)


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
    if not config.optimizer.weight_decay:
        ignore(["optimizer.decayed"], "optimizer.weight_decay is 0")
    if task.first_length == task.last_length:
        ignore(["task.ramp"], "task.first_length equals task.last_length")
    if config.init_from or not config.model.mixer_spec.scans:
        ignore(["task.initial_"], "only a new Mamba starts from it")
    if task.name:
        ignore(["data.context", "data.reset_documents", "validation.tokens"], "a task makes its own samples")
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
    by_label = {(run.group, run.arm): run for run in runs}
    for group, arm, layers in _list_layers(study):
        run = by_label[group, arm]
        yield Recipe(run, layers, _has_media(study, run.config))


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
    if names[0].startswith("grid"):
        fix = f"Set it in that axis, or remove the axis with --set {names[0]}=null"
    raise UserError(
        f"{_describe_key(location, key)} has no effect, because in every run it is overridden by "
        f"{' or '.join(names)}. A run's settings are `train`, then each axis, then its arm. {fix}."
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
            if one.effective == other.effective:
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
    return f"train.{key}" if location == ("train",) else f"{key} in {_describe_location(location)}"


def _describe_location(location: Location) -> str:
    return ".".join(location[:2])
