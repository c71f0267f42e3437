"""Download what a study needs from the network, for compute nodes that have none."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from trapezia.console import log
from trapezia.data import hub, sources
from trapezia.data.tokenizer import is_tokenizer_staged, load_tokenizer, stage_tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import book_source
from trapezia.eval.downloads import Download, is_on_hub, source_downloads
from trapezia.eval.pretrained import model_downloads
from trapezia.models.loading import locate
from trapezia.models.weights import PICKLED, SAFETENSORS
from trapezia.study.config import Study, StudyData
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.steps import Action, Evaluate, ReadText, Step, Train, expand_steps

USUAL_VALIDATION_TOKENS = 10_000_000  # the most that `prepare` sets aside by default

DownloadState = Literal["staged", "fetched", "missing"]


def fetch(study: Study, *, check_only: bool = False) -> dict[str, DownloadState]:
    """Stage a study's tokenizer, models and data under HF_HOME, and give the state of each.

    It continues where it stopped. With `check_only` it downloads nothing, and only lists what is missing.
    """
    needed = list_downloads(study.data, plan_steps(study, StudyFolder.at("study")))
    states: dict[str, DownloadState] = {}
    failures: dict[str, UserError] = {}
    for number, download in enumerate(needed, start=1):
        states[download.name] = "staged" if download.is_staged() else "missing"
        if states[download.name] == "staged" or check_only:
            continue
        log(f"[{number}/{len(needed)}] {download.name}")
        try:
            download.stage()
            states[download.name] = "fetched"
        except UserError as error:
            if hub.is_offline():
                problem = f"HF_HUB_OFFLINE is set, so {download.name} cannot be fetched."
                raise UserError(problem, "Unset it.") from error
            log(f"    {error}")  # One gated data set should not hold up the rest.
            failures[download.name] = error
    if failures:
        name, cause = next(iter(failures.items()))
        raise UserError(f"{len(failures)} of {len(needed)} could not be staged. {name}: {cause}") from cause
    return states


def require_staged(data: StudyData, steps: Sequence[Step]) -> None:
    """Refuse steps that would need the network."""
    if missing := [download.name for download in list_downloads(data, steps) if not download.is_staged()]:
        raise UserError(
            f"The site is offline, and these are not staged: {'; '.join(missing)}.",
            "Run `trapezia fetch` with the same --config and --set on a node that has a network.",
        )


def list_downloads(data: StudyData, steps: Sequence[Step]) -> list[Download]:
    """List each download once. The corpus is last, so that a missing licence or a typo shows in minutes."""
    found = [download for step in expand_steps(steps) for download in _list_action_downloads(step.action)]
    prepares = any(isinstance(step.action, ReadText) and step.action.tokenizer for step in steps)
    if prepares and not data.is_sampled and any(map(is_on_hub, data.sources)):
        found.append(_make_corpus_download(data))
    return list({download.name: download for download in found}.values())


def _list_action_downloads(action: Action | None) -> Iterator[Download]:
    match action:
        case ReadText(tokenizer=tokenizer):
            yield from _list_tokenizer_downloads(tokenizer)
        case Evaluate():
            yield from _list_tokenizer_downloads(action.flags.get("tokenizer"))
            yield from model_downloads(action.baseline) if action.baseline else ()
            yield from action.evaluator.downloads(action.options)
        case Train(config=config):
            if config.probe.data:
                yield from source_downloads(book_source([config.probe.data]))
            if (model := config.init_from) and hub.is_repository_name(model):
                find_cached = partial(hub.find_cached_model, model, (SAFETENSORS, PICKLED))
                yield Download(f"the model {model}", partial(locate, model), lambda: bool(find_cached()))


def _list_tokenizer_downloads(name: str | None) -> Iterator[Download]:
    if name and hub.is_repository_name(name):
        yield Download(
            f"the tokenizer {name}", partial(stage_tokenizer, name), partial(is_tokenizer_staged, name)
        )


def _make_corpus_download(data: StudyData) -> Download:
    """Only as much of the corpus is staged as `max_tokens` and the validation split need."""
    validation = USUAL_VALIDATION_TOKENS if data.validation_tokens is None else data.validation_tokens
    tokens = data.max_tokens and data.max_tokens + validation

    def stage() -> None:
        sources.stage(data.source, tokens, load_tokenizer(data.tokenizer) if data.tokenizer else None)

    return Download(
        f"the corpus {' '.join(data.sources)}", stage, partial(sources.is_staged, data.source, tokens)
    )
