"""The `Evaluator` of each probe. Their jobs need torch, and are in the modules beside this one."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from trapezia.eval.books import BookOptions
from trapezia.eval.corpora import Corpus
from trapezia.eval.downloads import Download, source_downloads
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job
from trapezia.eval.probes.options import (
    LayersOptions,
    PerplexityOptions,
    PhaseOptions,
    StateOptions,
    lambada_source,
    suits,
)
from trapezia.eval.probes.questions import relations_staged, stage_relations

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject


def _job_in(module: str) -> Callable[[Any, Subject], Job[Any]]:
    """Stand for the `make_job` of a probe's module, which is imported only when the probe runs."""

    def make_job(options: Any, subject: Subject) -> Job[Any]:
        return importlib.import_module(f"{__package__}.{module}").make_job(options, subject)

    return make_job


def _list_layers_downloads(options: LayersOptions) -> list[Download]:
    needed = source_downloads(lambada_source(options.lambada)) if "lambada" in options.chosen_tasks else []
    if "relations" in options.chosen_tasks and not options.relations:
        needed.append(Download("Relations", stage_relations, relations_staged))
    return needed


def _get_passages(options: LayersOptions) -> Corpus | None:
    return Corpus(None, lambada_source(options.lambada, options.encoding)) if options.lambada else None


PERPLEXITY = Evaluator(
    name="probe perplexity",
    description="""Perplexity under phase interventions, as ratios to the native model on the same windows.

The conditions are native, removal, reversal, shuffle, decay, tail_b, tail_c and tail_both. Each can
be limited, as in removal,layers=0:4,tokens=1000:2000, and FILE.py:function names one of your own.

Example:
  trapezia probe perplexity runs/rotary --lengths 2000 16000 --conditions removal reversal""",
    options=PerplexityOptions,
    job=_job_in("perplexity"),
    downloads=BookOptions.list_downloads,
    documents=BookOptions.get_corpus,
    suits=partial(suits, "perplexity"),
    study_data="books",
)

LAYERS = Evaluator(
    name="probe layers",
    description="""The change in accuracy on LAMBADA and Relations when each window of layers loses its phase.

Example:
  trapezia probe layers runs/rotary --tasks lambada --limit 500""",
    options=LayersOptions,
    job=_job_in("layers"),
    intervention="What to apply in each window, in place of removal.",
    downloads=_list_layers_downloads,
    data_options=("lambada", "relations"),
    documents=_get_passages,
    suits=partial(suits, "layers"),
)

STATE = Evaluator(
    name="probe state",
    description="""The cosine between the decayed state and each update, and the state's RMS.

Both are measured natively and with removal. Each book that reaches the longest length is followed once from
its start. Memory does not grow with the length.

Example:
  trapezia probe state runs/rotary --lengths 8000 16000 64000 --skip 2000""",
    options=StateOptions,
    job=_job_in("state"),
    intervention="What to compare with native, in place of removal.",
    downloads=BookOptions.list_downloads,
    documents=BookOptions.get_corpus,
    suits=partial(suits, "state"),
    study_data="books",
)

PHASE = Evaluator(
    name="probe phase",
    description="""How far each rotary pair turns over a book, and each layer's time scales.

A non-rotary model has no phase, and gets its half-lives alone.

Example:
  trapezia probe phase runs/rotary --length 16000""",
    options=PhaseOptions,
    job=_job_in("phase"),
    downloads=BookOptions.list_downloads,
    documents=BookOptions.get_corpus,
    suits=partial(suits, "phase"),
    study_data="books",
)

PAIRS: Evaluator[Any] = Evaluator(
    name="probe pairs",
    description="""How far a state-tracking model's pairs turn on each symbol, and the best counter.

Example:
  trapezia probe pairs runs/mod3""",
    job=_job_in("pairs"),
    precision="fp32",  # as for `eval tracking`
    suits=partial(suits, "pairs"),
)
