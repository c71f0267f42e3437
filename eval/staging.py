"""What an evaluator would download, so that `fetch` can stage it for nodes with no network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.data import hub, sources
from trapezia.data.sources import Source
from trapezia.eval.corpora import VALIDATION_CORPUS, VALIDATION_TOKENS, corpus_of
from trapezia.eval.harness.staging import stage_task, task_is_staged
from trapezia.eval.longbench import examples, prompts
from trapezia.eval.options import books_of, given_path, task_names
from trapezia.eval.probes.options import lambada_source, layer_tasks
from trapezia.eval.probes.relations import relations_staged, stage_relations


@dataclass(frozen=True)
class Download:
    name: str  # equal for downloads of the same thing
    stage: Callable[[], object]
    is_staged: Callable[[], bool]  # needs no network


def downloads(command: str, flags: Mapping[str, Any]) -> list[Download]:
    """For a command such as "eval pg19", with its parsed flags. Local files need nothing."""
    match command:
        case "eval pg19" | "probe perplexity":
            return _of_source(books_of(flags))
        case "probe state" | "probe phase":
            return _of_source(books_of(flags, "validation"))
        case "probe layers":
            return _of_layers(flags)
        case "eval corpus":
            corpus = corpus_of(flags)
            return _of_source(corpus.source, VALIDATION_TOKENS if corpus.name == VALIDATION_CORPUS else None)
        case "eval longbench":
            return _of_longbench(given_path(flags.get("data")), given_path(flags.get("prompts")))
        case "eval tasks":
            stage = partial(stage_task, include_path=given_path(flags.get("include_path")))
            return [
                Download(f"lm-eval's {name}", partial(stage, name), partial(task_is_staged, name))
                for name in ([] if flags.get("data") else task_names(flags.get("tasks")))
            ]
        case "eval tracking" | "eval choice" | "eval aperture" | "probe pairs":
            return []
    raise ValueError(f"{command} is not an evaluator.")


def _of_source(source: Source, max_tokens: int | None = None) -> list[Download]:
    def on_hub(place: str) -> bool:
        return (
            place in sources.PRESETS or place.startswith(hub.DATASET_PREFIX) or hub.is_repository_name(place)
        )

    if not any(map(on_hub, source.locations)):
        return []
    parts = (
        *source.locations,
        source.subset,
        source.split,
        source.revision,
        max_tokens and "(its first tokens)",
    )
    name = " ".join(str(part) for part in parts if part)
    return [
        Download(
            name, partial(sources.stage, source, max_tokens), partial(sources.is_staged, source, max_tokens)
        )
    ]


def _of_longbench(data: Path | None, folder: Path | None) -> list[Download]:
    needed = []
    if data is None:
        needed.append(Download(examples.REPOSITORY, examples.stage_archive, examples.archive_is_staged))
    if folder is None and prompts.beside(data) is None:
        needed.append(Download("LongBench's prompts", prompts.stage_prompts, prompts.prompts_are_staged))
    return needed


def _of_layers(flags: Mapping[str, Any]) -> list[Download]:
    tasks = layer_tasks(flags)
    needed = _of_source(lambada_source(flags.get("lambada"))) if "lambada" in tasks else []
    if "relations" in tasks and not flags.get("relations"):
        needed.append(Download("Relations", stage_relations, relations_staged))
    return needed
