"""Expand a study into its runs: every cell of the grid, for every arm and seed.

A tuned arm has a run for each of its candidates and seeds, of which only some will be trained. A run that
branches names its trunk.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any

from trapezia.config import flatten_config
from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.study.config import OWNED_BY_STUDY, TRUNK, Location, Overrides, Study
from trapezia.study.steps import Train
from trapezia.study.trunks import check_branch_step
from trapezia.train.branch import FIXED_KEYS, check_changes
from trapezia.train.config import OVERRULED_BY, TrainConfig, load_config, preset_names
from trapezia.train.schedule import split_batch

MOST_RUNS = 2000
MOST_CANDIDATES = 100  # of one arm. A job that follows their selection holds a command for each.
BASE_PRESET = "187m"  # A user's training file is spelled out as settings over this preset.


@dataclass(frozen=True)
class Run:
    """One seed of one arm in one cell of the grid."""

    group: str  # the grid's cell, or empty without a grid
    arm: str
    seed: int
    ranks: int
    preset: str
    settings: Mapping[str, Any]  # by dotted key, over the preset
    candidate: str = ""  # its cell of the tuned axes, or empty if the arm is not tuned
    tuned_keys: Sequence[str] = ()
    trunk: "Run | None" = None
    branch_at: int = 0  # the trunk's step at which it begins

    @property
    def relative_path(self) -> Path:
        """Its folder, within the study's folder of runs."""
        return Path(self.group, self.arm, self.candidate, f"seed-{self.seed}")

    @property
    def name(self) -> str:
        return "-".join(self.relative_path.parts)

    @property
    def arm_name(self) -> str:
        """Its arm's name among all the cells of the grid."""
        return "-".join(Path(self.group, self.arm).parts)

    @property
    def chosen_name(self) -> str:
        """Its name without the candidate, for the steps that are planned before one is chosen."""
        return f"{self.arm_name}-seed-{self.seed}"

    @property
    def digest(self) -> str:
        past = [self.trunk.digest, self.branch_at] if self.trunk else []
        return fingerprint([json.dumps([self.preset, self.ranks, self.settings, *past], sort_keys=True)])[:6]

    @property
    def samples(self) -> int:
        """The samples that it trains on, with those of its trunk."""
        shared = self.branch_at * self.trunk.config.batch.size if self.trunk else 0
        return shared + (self.config.steps - self.branch_at) * self.config.batch.size

    @cached_property
    def training(self) -> Train:
        """The action that trains it, with its labels and its seed."""
        group = {"group": self.group} if self.group else {}
        return Train(self.preset, {**self.settings, **group, "arm": self.arm, "seed": self.seed})

    @property
    def config(self) -> TrainConfig:
        return self.training.config

    @property
    def uses_study_data(self) -> bool:
        return not (self.settings.get("data.path") or self.settings.get("data.mix") or self.config.task.name)

    def with_settings(self, settings: Mapping[str, Any]) -> "Run":
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class Layers:
    """The overrides that make one recipe, in the order in which they apply, and its labels."""

    group: str
    arm: str
    overrides: Mapping[Location, Overrides]
    candidate: str = ""
    tuned_keys: Sequence[str] = ()
    trunk: "Layers | None" = None


def list_runs(study: Study) -> list[Run]:
    """List the runs of a study's arms cell by cell, and within a cell the baseline first."""
    _check_size(study)
    runs: list[Run] = []
    trunks: dict[str, list[Run]] = {}  # by group
    for layers in list_layers(study):
        if layers.trunk and layers.trunk.group not in trunks:
            with name_arm_in_errors(layers.trunk.group, TRUNK):
                trunks[layers.trunk.group] = _make_runs(layers.trunk, study.seeds)
        with name_arm_in_errors(layers.group, layers.arm):
            own, step = _make_runs(layers, study.seeds), _merge(layers).get("branch_at")
            if step and not layers.trunk:
                raise UserError("branch_at is set, and the study has no trunk.", "Add one, or leave it out.")
            if layers.trunk and step != 0:
                own = [_branch(*pair, step) for pair in zip(own, trunks[layers.trunk.group], strict=True)]
        runs += own
    if study.trunk is not None and not list_trunks(runs):
        raise UserError("trunk has no effect, because every arm has branch_at 0. Leave it out.")
    return runs


def list_trunks(runs: Sequence[Run]) -> list[Run]:
    """List each trunk that the runs branch from, once."""
    return list({run.trunk.name: run.trunk for run in runs if run.trunk}.values())


def split_by_arm(runs: Sequence[Run]) -> list[list[Run]]:
    """Gather the runs of each arm in each cell of the grid."""
    return [list(own) for _, own in groupby(runs, lambda run: (run.group, run.arm))]


@contextmanager
def name_arm_in_errors(group: str, arm: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the arm {arm}{group and ' of '}{group}: {error}") from error


def _check_size(study: Study) -> None:
    candidates = {arm: math.prod(map(len, study.tuned_axes(arm).values())) for arm in study.arms}
    for arm, count in candidates.items():
        if count > MOST_CANDIDATES:
            raise UserError(f"The arm {arm} has {count:,} candidates, and the limit is {MOST_CANDIDATES}.")
    count = math.prod(map(len, study.grid.values())) * sum(
        n * len(study.sweep_seeds) + len(study.further_seeds) for n in candidates.values()
    )
    if count > MOST_RUNS:
        raise UserError(f"The study has {count:,} runs, and the limit is {MOST_RUNS:,}. Split its grid.")


def list_layers(study: Study) -> Iterator[Layers]:
    """Yield each recipe's overrides: `train`, each axis, the arm, and each tuned axis. The last wins."""
    for cells, arm in product(product(*study.grid.values()), study.arms):
        grid: dict[Location, Overrides] = {
            ("grid", axis, cell): study.grid[axis][cell] for axis, cell in zip(study.grid, cells, strict=True)
        }
        axes, trunk = study.tuned_axes(arm), _layer_trunk(study, grid)
        keys = [*dict.fromkeys(key for axis in axes.values() for cell in axis.values() for key in cell)]
        for names in product(*axes.values()):
            tuned = {(*axis, name): axes[axis][name] for axis, name in zip(axes, names, strict=True)}
            overrides = {("train",): study.train, **grid, ("arms", arm): study.arms[arm], **tuned}
            yield Layers("-".join(cells), arm, overrides, "-".join(names), keys, trunk)


def _layer_trunk(study: Study, grid: Mapping[Location, Overrides]) -> Layers | None:
    """Cells share a trunk if they differ only in axes whose keys the trunk sets for itself."""
    if study.trunk is None:
        return None
    own = {"branch_at", *study.trunk}
    for pair in OVERRULED_BY.items():  # Either key of a pair decides for both.
        own.update(pair if own.intersection(pair) else ())
    cells = {
        location: overrides
        for location, overrides in grid.items()
        if any(settings.keys() - own for settings in study.grid[location[1]].values())
    }
    overrides = {("train",): study.train, **cells, ("trunk",): study.trunk}
    return Layers("-".join(location[-1] for location in cells), TRUNK, overrides)


def _merge(layers: Layers) -> Overrides:
    return {key: value for overrides in layers.overrides.values() for key, value in overrides.items()}


def _branch(run: Run, trunk: Run, step: int | None) -> Run:
    """Make a run continue from a step of its trunk, by default the last."""
    step = step or trunk.config.steps
    check_branch_step(trunk.config, step)
    # A branch takes from its source every key that it does not state.
    theirs, own = flatten_config(trunk.config), flatten_config(run.config)
    differing = {key: own[key] for key in own if own[key] != theirs[key] and key not in OWNED_BY_STUDY}
    if fixed := [key for key in differing if key.startswith(FIXED_KEYS)]:
        raise UserError(
            f"{fixed[0]} is {own[fixed[0]]}, and a branch must keep its trunk's {theirs[fixed[0]]}.",
            "Vary it in the grid, whose cells get their own trunks, or give the arm branch_at 0.",
        )
    if own["tokens"]:
        differing.pop("steps", None)
    branch = replace(run, settings={**run.settings, **differing}, trunk=trunk, branch_at=step)
    # Its length in steps names its evaluations' folders, and depends on the trunk's batch.
    steps = check_changes(trunk.config, branch.config, step).steps
    settings = {key: value for key, value in branch.settings.items() if key != "tokens"}
    return replace(branch, settings={**settings, "steps": steps})


def _make_runs(layers: Layers, seeds: Sequence[int]) -> list[Run]:
    settings = _merge(layers)
    settings.pop("branch_at", None)
    ranks, base = settings.pop("ranks", 1), settings.pop("extends", None)
    if base is None:
        raise UserError(f"train.extends is not set. Name a YAML file or one of: {', '.join(preset_names())}.")
    if settings.get("tokens"):
        settings.pop("steps", None)  # `check_effects` refuses it, unless it is a default.
    if base not in preset_names():
        base, settings = BASE_PRESET, _spell_out(load_config(base, settings))
    tuned = layers.candidate, layers.tuned_keys
    runs = [Run(layers.group, layers.arm, seed, ranks, base, settings, *tuned) for seed in seeds]
    split_batch(runs[0].config.batch, ranks)  # refuses ranks that cannot share the batch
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
