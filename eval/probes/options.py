"""The probes' options, and which models each probe suits. This module imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from trapezia.data.sources import Source
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import (
    PG19_LENGTHS,
    SCORED_TOKENS,
    BookOptions,
    Books,
    Window,
    WindowProtocol,
    read_books,
)
from trapezia.eval.options import batch_size_setting, data_setting, default_to_held_out, limit_setting
from trapezia.models.config import ModelConfig
from trapezia.settings import setting

NATIVE = "native"  # the condition without an intervention
NO_PHASE = "The model is not rotary, so it has no phase"
LAYER_TASKS = {"lambada": "LAMBADA", "relations": "Relations"}
LAMBADA = "EleutherAI/lambada_openai"

NEED_PHASE = ("perplexity", "layers")  # On a non-rotary model these have nothing to measure.
NEED_ROTARY_SCANS = (
    "state",
    "phase",
)  # These need a scan in every layer, with pairs that only decay and turn.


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


def lambada_source(data: Sequence[str] | None, encoding: str | None = None) -> Source:
    """Return the source of the user's passages, or else the test set that lm-eval's lambada_openai reads."""
    if not data or list(data) == [LAMBADA]:
        return Source((LAMBADA,), "text", "default", "test")
    return default_to_held_out(Source(tuple(data), encoding=encoding))


@dataclass(frozen=True, kw_only=True)
class ValidationBookOptions(BookOptions):
    """The base of the options of the probes that follow books from their first token."""

    pg19_split: ClassVar[str] = "validation"

    data: tuple[str, ...] = data_setting("the validation split of PG-19")

    def read_openings(self, tokenizer: Tokenizer, length: int) -> tuple[Books, list[Window]]:
        """Read the books, and cut the first `length` tokens of each one that is long enough."""
        books = read_books(self.source, tokenizer)
        if books.longest() < length:
            problem = f"No book in {books.name} has {length:,} tokens: the longest has {books.longest():,}."
            raise UserError(problem, "Ask for a shorter length, or give longer books.")
        eligible = [book for book, tokens in enumerate(books.tokens) if len(tokens) >= length]
        return books, [books.window(book, 0, length) for book in eligible]


@dataclass(frozen=True, kw_only=True)
class StateOptions(ValidationBookOptions):
    lengths: tuple[int, ...] = setting((8_000, 16_000, 32_000, 64_000), "Where each time mean ends.")
    skip: int = setting(2_000, "The position at which the time means start.")
    limit: int | None = limit_setting("books")
    batch_size: int = batch_size_setting(1)

    def __post_init__(self) -> None:
        shortest = min(self.lengths, default=0)
        if not 0 <= self.skip < shortest:
            raise UserError(
                f"--skip is {self.skip}, and must be from 0 to below the shortest of --lengths, {shortest}."
            )


@dataclass(frozen=True, kw_only=True)
class PhaseOptions(ValidationBookOptions):
    length: int = setting(16_000, "Tokens read from the start of the book.", ge=1)
    book: int | None = setting(
        None, "The book's place in the data, from 0. By default the first long enough."
    )


def require_scans(probe: str, config: ModelConfig) -> None:
    """Refuse a model that lacks the scans which a probe, such as "state", studies."""
    if problem := _explain_missing_scans(probe, config):
        raise UserError(problem)


def suits(probe: str, config: ModelConfig) -> bool:
    """Whether a probe is sure to find something to measure. A user's mixer may have no scan."""
    if config.has_own_mixer or _explain_missing_scans(probe, config):
        return False
    if probe == "pairs":
        return has_turning_pairs(config)
    return config.rotary_pairs > 0 or probe not in NEED_PHASE


def has_turning_pairs(config: ModelConfig) -> bool:
    return config.rotary_pairs > 0 or config.dynamics == "underdamped"


def _explain_missing_scans(probe: str, config: ModelConfig) -> str | None:
    if not config.mixer_spec.scans:
        return f"probe {probe} studies the scan, and this model has {config.mixer_spec.title} instead."
    if len(config.scan_mixers) > 1:
        return (
            f"probe {probe} studies one kind of scan, and this model has {' and '.join(config.scan_mixers)}."
        )
    if probe in NEED_ROTARY_SCANS and len(config.scan_layers) < config.n_layers:
        return (
            f"probe {probe} needs a scan in every layer, and this model is a hybrid. "
            "`probe perplexity` and `probe layers` work on its Mamba layers."
        )
    if probe in NEED_ROTARY_SCANS and config.is_damped:
        return (
            f"probe {probe} needs pairs that only decay and turn, and this model's pairs are "
            f"{config.dynamics}. Give a rotary or a non-rotary checkpoint."
        )
    return None
