"""The runs of a study: every cell of the grid, for every arm and seed."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from trapezia.config import flatten_config as to_flat
from trapezia.errors import UserError
from trapezia.eval.results import fingerprint
from trapezia.study.config import OWNED_BY_STUDY, Overrides, Study
from trapezia.train.config import TrainConfig, load_config, preset_names
from trapezia.train.schedule import split_batch

MOST_RUNS = 2000
FALLBACK_PRESET = "187m"


@dataclass(frozen=True)
class Run:
    group: str  # the grid's cell; empty without a grid
    arm: str
    seed: int
    ranks: int
    preset: str
    settings: Mapping[str, Any]  # by dotted key, over the preset

    @property
    def place(self) -> Path:
        """Within the folder of runs."""
        return Path(self.group, self.arm, f"seed-{self.seed}")

    @property
    def name(self) -> str:
        return "-".join(self.place.parts)

    @property
    def labelled_settings(self) -> dict[str, Any]:
        group = {"group": self.group} if self.group else {}
        return {**self.settings, **group, "arm": self.arm, "seed": self.seed}

    @property
    def digest(self) -> str:
        return fingerprint([json.dumps([self.preset, self.ranks, self.settings], sort_keys=True)])[:6]

    def config(self) -> TrainConfig:
        return self._config

    @cached_property
    def _config(self) -> TrainConfig:
        return load_config(self.preset, self.labelled_settings)

    def changed(self, settings: Mapping[str, Any]) -> "Run":
        return replace(self, settings={**self.settings, **settings})


def runs_of(study: Study) -> list[Run]:
    """Cell by cell, and within a cell the baseline first."""
    count = math.prod(map(len, [*study.grid.values(), study.arms, study.seeds]))
    if count > MOST_RUNS:
        raise UserError(f"The study has {count:,} runs, and the limit is {MOST_RUNS:,}. Split its grid.")
    runs = []
    for (group, cell), (arm, overrides) in product(_cells(study), study.arms.items()):
        try:
            runs += _seeds(group, arm, study.train | cell | overrides, study.seeds)
        except UserError as error:
            raise UserError(f"In the arm {arm}{group and ' of '}{group}: {error}") from error
    return runs


def _cells(study: Study) -> Iterator[tuple[str, Overrides]]:
    for values in product(*(axis.items() for axis in study.grid.values())):
        settings = {key: value for _, overrides in values for key, value in overrides.items()}
        yield "-".join(name for name, _ in values), settings


def _seeds(group: str, arm: str, settings: Overrides, seeds: tuple[int, ...]) -> list[Run]:
    ranks, base = settings.pop("ranks", 1), settings.pop("extends", None)
    if base is None:
        raise UserError(f"train.extends is not set. Name a YAML file or one of: {', '.join(preset_names())}.")
    if ranks < 1:
        raise UserError(f"ranks is {ranks}, and must be at least 1.")
    if base not in preset_names():
        base, settings = FALLBACK_PRESET, _spelled_out(load_config(base, settings))
    runs = [Run(group, arm, seed, ranks, base, settings) for seed in seeds]
    for run in runs:
        split_batch(run.config().batch, ranks)
    return runs


def _spelled_out(config: TrainConfig) -> Overrides:
    """A user's file as settings over a preset, so that editing the file does not change a queued job."""
    preset = to_flat(load_config(FALLBACK_PRESET))
    return {
        key: value
        for key, value in to_flat(config).items()
        if key not in OWNED_BY_STUDY and (key in config.stated or value != preset[key])
    }
