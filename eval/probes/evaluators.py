"""The options and the `Evaluator` of each probe, of `eval tracking` and of `eval aperture`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from trapezia.data.curriculum import LONGEST, TaskConfig
from trapezia.data.media.synthetic.tasks import StreamFolder
from trapezia.data.tasks import SHORTEST, find_task
from trapezia.errors import UserError
from trapezia.eval.books import PG19_LENGTHS, SCORED_TOKENS, BookOptions, WindowProtocol, read_books
from trapezia.eval.corpora import Corpus
from trapezia.eval.downloads import Download, source_downloads
from trapezia.eval.evaluator import Evaluator, NoOptions
from trapezia.eval.job import Job
from trapezia.eval.options import TRACKING_PRECISION, batch_size_setting, data_setting, limit_setting
from trapezia.eval.probes.options import (
    LAMBADA,
    LAYER_TASKS,
    NO_PHASE,
    PHASE_LENGTH,
    STATE_LENGTHS,
    STATE_SKIP,
    lambada_source,
    require_scans,
    suits,
)
from trapezia.eval.probes.relations import relations_staged, stage_relations
from trapezia.settings import setting

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject


@dataclass(frozen=True, kw_only=True)
class PerplexityOptions(BookOptions):
    lengths: tuple[int, ...] = setting(PG19_LENGTHS, "Tokens in a window.")
    conditions: tuple[str, ...] = setting((), "By default all eight. native is always measured.")
    scored: int = setting(SCORED_TOKENS, "Tokens scored at the end of each window.", ge=1)
    seed: int = setting(0, "Seed of shuffle and decay.")
    limit: int | None = limit_setting("windows of each length")
    batch_size: int = batch_size_setting()

    def __post_init__(self) -> None:
        self.make_protocol()  # which checks the lengths

    def make_protocol(self) -> WindowProtocol:
        return WindowProtocol("strided", self.lengths, self.scored)


def _make_perplexity_job(options: PerplexityOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.probes.perplexity import choose_conditions, perplexity_job

    config, protocol = subject.model.config, options.make_protocol()
    conditions = choose_conditions(options.conditions or None, config, options.seed)
    books = read_books(options.source, subject.tokenizer)
    return perplexity_job(
        books, protocol, config, conditions, options.seed, options.batch_size, options.limit
    )


PERPLEXITY = Evaluator(
    name="probe perplexity",
    description="""Perplexity under phase interventions, as ratios to the native model on the same windows.

The conditions are native, removal, reversal, shuffle, decay, tail_b, tail_c and tail_both. Each can
be limited, as in removal,layers=0:4,tokens=1000:2000, and FILE.py:function names one of your own.

Example:
  trapezia probe perplexity runs/rotary --lengths 2000 16000 --conditions removal reversal""",
    options=PerplexityOptions,
    job=_make_perplexity_job,
    intervention=None,
    downloads=BookOptions.list_downloads,
    documents=BookOptions.get_corpus,
    suits=partial(suits, "perplexity"),
    study_data="books",
)


@dataclass(frozen=True, kw_only=True)
class LayersOptions:
    lambada: tuple[str, ...] = setting((), f"Passages, in files or on the hub. By default {LAMBADA}.")
    encoding: str | None = setting(None, "The encoding of those files, if not UTF-8.")
    relations: tuple[str, ...] = setting((), "Relations files, or their folder. By default the paper's five.")
    tasks: tuple[Literal["lambada", "relations"], ...] = setting(
        (), "By default those whose data is given, or both."
    )
    limit: int | None = limit_setting("questions of each task")
    batch_size: int = batch_size_setting(32)

    @property
    def chosen_tasks(self) -> list[str]:
        return list(self.tasks or [task for task in LAYER_TASKS if getattr(self, task)] or LAYER_TASKS)


def _make_layers_job(options: LayersOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.probes.layers import layers_job
    from trapezia.eval.probes.questions import lambada_questions, relation_questions

    require_scans("layers", subject.model.config)
    if not subject.model.config.rotary_pairs and subject.intervention is None:
        raise UserError(f"{NO_PHASE} to remove. Give a rotary checkpoint.")
    questions = {}
    if "lambada" in options.chosen_tasks:
        source = lambada_source(options.lambada, options.encoding)
        questions["lambada"] = lambada_questions(source, subject.tokenizer, options.limit)
    if "relations" in options.chosen_tasks:
        questions["relations"] = relation_questions(
            options.relations or None, subject.tokenizer, options.limit
        )
    return layers_job(questions, options.batch_size, options.limit)


def _list_layers_downloads(options: LayersOptions) -> list[Download]:
    needed = source_downloads(lambada_source(options.lambada)) if "lambada" in options.chosen_tasks else []
    if "relations" in options.chosen_tasks and not options.relations:
        needed.append(Download("Relations", stage_relations, relations_staged))
    return needed


def _get_passages(options: LayersOptions) -> Corpus | None:
    return Corpus(None, lambada_source(options.lambada, options.encoding)) if options.lambada else None


LAYERS = Evaluator(
    name="probe layers",
    description="""The change in accuracy on LAMBADA and Relations when each window of layers loses its phase.

Example:
  trapezia probe layers runs/rotary --tasks lambada --limit 500""",
    options=LayersOptions,
    job=_make_layers_job,
    intervention="What to apply in each window, in place of removal.",
    downloads=_list_layers_downloads,
    data_options=("lambada", "relations"),
    documents=_get_passages,
    suits=partial(suits, "layers"),
)


@dataclass(frozen=True, kw_only=True)
class ValidationBookOptions(BookOptions):
    pg19_split: ClassVar[str] = "validation"

    data: tuple[str, ...] = data_setting("the validation split of PG-19")


@dataclass(frozen=True, kw_only=True)
class StateOptions(ValidationBookOptions):
    lengths: tuple[int, ...] = setting(STATE_LENGTHS, "Where each time mean ends.")
    skip: int = setting(STATE_SKIP, "The position at which the time means start.")
    limit: int | None = limit_setting("books")
    batch_size: int = batch_size_setting(1)

    def __post_init__(self) -> None:
        if not 0 <= self.skip < (shortest := min(self.lengths, default=0)):
            raise UserError(
                f"--skip is {self.skip}, and must be from 0 to below the shortest of --lengths, {shortest}."
            )


def _make_state_job(options: StateOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.probes.state import state_job

    books, lengths = read_books(options.source, subject.tokenizer), sorted(set(options.lengths))
    return state_job(books, subject, lengths, options.skip, options.batch_size, options.limit)


STATE = Evaluator(
    name="probe state",
    description="""The cosine between the decayed state and each update, and the state's RMS.

Both are measured natively and with removal. Each book that reaches the longest length is followed once from
its start. Memory does not grow with the length.

Example:
  trapezia probe state runs/rotary --lengths 8000 16000 64000 --skip 2000""",
    options=StateOptions,
    job=_make_state_job,
    intervention="What to compare with native, in place of removal.",
    downloads=BookOptions.list_downloads,
    documents=BookOptions.get_corpus,
    suits=partial(suits, "state"),
    study_data="books",
)


@dataclass(frozen=True, kw_only=True)
class PhaseOptions(ValidationBookOptions):
    length: int = setting(PHASE_LENGTH, "Tokens read from the start of the book.", ge=1)
    book: int | None = setting(
        None, "The book's place in the data, from 0. By default the first long enough."
    )


def _make_phase_job(options: PhaseOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.probes.phase import phase_job

    require_scans("phase", subject.model.config)
    return phase_job(read_books(options.source, subject.tokenizer), options.length, options.book)


PHASE = Evaluator(
    name="probe phase",
    description="""How far each rotary pair turns over a book, and each layer's time scales.

A non-rotary model has no phase, and gets its half-lives alone.

Example:
  trapezia probe phase runs/rotary --length 16000""",
    options=PhaseOptions,
    job=_make_phase_job,
    intervention=None,
    downloads=BookOptions.list_downloads,
    documents=BookOptions.get_corpus,
    suits=partial(suits, "phase"),
    study_data="books",
)


def _make_pairs_job(_options: NoOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.tracking.pairs import pairs_job

    return pairs_job(find_task(subject.tokenizer, subject.provenance["source"]), subject)


PAIRS = Evaluator(
    name="probe pairs",
    description="""How far a state-tracking model's pairs turn on each symbol, and which is most like a counter.

Example:
  trapezia probe pairs runs/mod3""",
    job=_make_pairs_job,
    intervention=None,
    precision=TRACKING_PRECISION,
    suits=partial(suits, "pairs"),
)


@dataclass(frozen=True, kw_only=True)
class TrackingOptions:
    split: Literal["validation", "test"] = setting("validation", "The stream of samples.")
    lengths: tuple[int, ...] = setting(
        (TaskConfig.test_length,), "Lengths, with the answer.", ge=SHORTEST, le=LONGEST
    )
    samples: int = setting(TaskConfig.validation_samples, "Samples of each length.", ge=1)


def _make_tracking_job(options: TrackingOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.tracking.accuracy import tracking_job

    task = find_task(subject.tokenizer, subject.provenance["source"])
    return tracking_job(task, options.split, dict.fromkeys(options.lengths, options.samples))


TRACKING = Evaluator(
    name="tracking",
    description="""Scaled accuracy of a state-tracking model on fresh samples, by length.

The split is validation unless you ask for the test set, which `trapezia tracking` is meant to look at once.

Example:
  trapezia eval tracking runs/mod3 --lengths 160 224 1000""",
    options=TrackingOptions,
    job=_make_tracking_job,
    precision=TRACKING_PRECISION,
)


@dataclass(frozen=True, kw_only=True)
class ApertureOptions:
    data: str = setting(..., "The folder of streams.")
    split: Literal["validation", "test"] = setting("validation", "Which streams to score.")
    limit: int | None = limit_setting("streams of each condition")


def _make_aperture_job(options: ApertureOptions, subject: Subject) -> Job[Any]:
    from trapezia.eval.aperture.accuracy import aperture_job

    folder = StreamFolder(Path(options.data).expanduser().absolute())
    return aperture_job(subject, folder, options.split, options.limit)


APERTURE = Evaluator(
    name="aperture",
    description="""Accuracy on the streams of `trapezia aperture streams`, also with shuffled media or widths.

The split is validation unless you ask for the tests, which are meant to be looked at once.

Example:
  trapezia eval aperture runs/exact --data sets/onset --split test""",
    options=ApertureOptions,
    job=_make_aperture_job,
    intervention=None,
    report=("aperture", "report"),
    study_data="streams",
)
