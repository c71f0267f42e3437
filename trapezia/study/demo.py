"""The demo: a study that needs no download, and a check that its models beat counting tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trapezia.console import warn
from trapezia.data.dataset import Dataset, open_dataset
from trapezia.runs import RunFolder
from trapezia.study.config import Study, load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.local import list_visible_gpus
from trapezia.study.runs import list_runs
from trapezia.tables import Table
from trapezia.train.provenance import FINISHED

MOST_GPUS = 8  # the demo's batch size


@dataclass(frozen=True)
class DemoScores:
    """The validation perplexity of each run, beside that of a model that only counts tokens."""

    unigram_perplexity: float
    validation_perplexity: dict[str, float | None]  # by run, without those that diverged
    table: Table


def load_demo(text: Sequence[str] = (), overrides: Mapping[str, Any] | None = None) -> Study:
    """Load the demo for this machine's GPUs, and for the user's own text if there is any."""
    ranks = {"train.ranks": MOST_GPUS} if list_visible_gpus() else {}
    sources = {"data.sources": list(text)} if text else {}
    return load_study("demo", {**ranks, **sources, **(overrides or {})})


def score_demo(study: Study, folder: StudyFolder) -> DemoScores:
    """Compare the runs of a finished demo with the unigram model, and warn if one is no better."""
    runs = list_runs(study)
    unigram = compute_unigram_perplexity(open_dataset(folder.data), runs[0].config.validation.tokens)
    perplexities, rows = {}, [["token counts alone (unigram)", f"{unigram:,.2f}", "", ""]]
    for run in runs:
        run_folder = RunFolder(folder.runs / run.relative_path)
        if not run_folder.exists():  # It is a further seed of a candidate that was not chosen.
            continue
        if run_folder.divergence():
            rows.append([run.name, "diverged", "", ""])
            continue
        summary = FINISHED.read(run_folder.finished)
        perplexity = perplexities[run.name] = summary["validation_perplexity"]
        rows.append([run.name, f"{perplexity or np.nan:,.2f}", f"{summary['tokens']:,}", summary["backend"]])
    if not all(perplexity and perplexity < unigram for perplexity in perplexities.values()):
        warn("A model did no better than counting tokens. Give it more text or more steps.")
    columns = "model", "perplexity", "tokens trained on", "scan backend"
    return DemoScores(unigram, perplexities, Table("Validation", columns, rows))


def compute_unigram_perplexity(dataset: Dataset, tokens: int) -> float:
    """Score the first validation targets by the training split's token counts, plus one. Reads both whole."""
    train, validation = (dataset.read(split, 0, dataset.tokens(split)) for split in ("train", "validation"))
    counts = np.bincount(train, minlength=dataset.vocab_size) + 1
    return float(np.exp(-np.log(counts[validation[1 : tokens + 1]] / counts.sum()).mean()))
