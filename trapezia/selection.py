"""The record of a tuned arm: its candidates, their validation figures, and the one that was chosen.

`trapezia select` writes it. A study's later steps read it when they start, and so does the report.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trapezia.errors import UserError
from trapezia.files import Format

SELECTION = Format("trapezia.selection", 1)
SELECTION_FILE = "selection.json"

Edge = Literal["lowest", "highest"]


@dataclass(frozen=True)
class Candidate:
    """One cell of the tuned axes, trained with each tuning seed."""

    name: str  # such as lr=0.003
    settings: Mapping[str, Any]  # the value of each tuned key
    run: Path  # of the first seed
    validation: float | None  # the mean over its seeds, or None if any diverged
    diverged: str | None = None  # the reason
    by_run: Mapping[str, float | None] = field(default_factory=dict)  # with several seeds, by folder name

    @property
    def figures(self) -> dict[Path, float | None]:
        """The validation figure of each of its runs, which is None for one that diverged."""
        found = {self.run.with_name(name): figure for name, figure in self.by_run.items()}
        return found or {self.run: self.validation}


@dataclass(frozen=True)
class Selection:
    """What validation chose for one arm, in one cell of the grid.

    Attributes:
        group: The grid's cell, or empty without a grid.
        arm: The arm's name.
        seed: The first seed that every candidate was trained with.
        metric: The field of metrics.jsonl that decided.
        higher_is_better: The direction of that metric.
        candidates: In the order of the study's file.
        chosen: The best candidate's name, or None if all diverged.
        edges: The tuned keys whose chosen value is the lowest or the highest that was tried.
        runs: The runs that stand for the arm in a report, which are all the seeds of the chosen candidate.
            If none was chosen, it is a run of the first candidate that diverged, so that the arm shows so.
        more_seeds: The other seeds that every candidate was trained with.
    """

    group: str
    arm: str
    seed: int
    metric: str
    higher_is_better: bool
    candidates: Sequence[Candidate]
    chosen: str | None
    edges: Mapping[str, Edge]
    runs: Sequence[Path]
    more_seeds: Sequence[int] = field(default_factory=list)

    @property
    def tuning_seeds(self) -> list[int]:
        return [self.seed, *self.more_seeds]

    @property
    def best(self) -> Candidate | None:
        return next((each for each in self.candidates if each.name == self.chosen), None)

    @property
    def outcome(self) -> str:
        """The choice in a few words, with any edge that it lies at."""
        edges = [f"the {edge} {key} tried" for key, edge in self.edges.items()]
        return ", ".join([self.chosen, *edges]) if self.chosen else "every candidate diverged"


def write_selection(path: Path, selection: Selection) -> None:
    """Store a selection. Its paths are relative to the file, so that the study's folder may move."""
    stored = asdict(selection)
    stored["runs"] = [os.path.relpath(run, path.parent) for run in selection.runs]
    for candidate in stored["candidates"]:
        candidate["run"] = os.path.relpath(candidate["run"], path.parent)
    SELECTION.write(path, stored)


def read_selection(path: Path) -> Selection:
    stored = SELECTION.read(path)
    try:
        stored["runs"] = [path.parent / run for run in stored["runs"]]
        stored["candidates"] = [
            Candidate(**each | {"run": path.parent / each["run"]}) for each in stored["candidates"]
        ]
        return Selection(**stored)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged.", "Delete it, and run the study again.") from error
