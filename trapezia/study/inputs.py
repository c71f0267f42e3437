"""What a study reads from the network and from the user's disk."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trapezia.data import hub, sources
from trapezia.data.media.parts import resolve_media_path
from trapezia.data.sources import list_local_files
from trapezia.data.tokenizer import is_tokenizer_staged, load_tokenizer, stage_tokenizer
from trapezia.errors import UserError
from trapezia.eval.books import book_source
from trapezia.eval.downloads import Download, source_downloads
from trapezia.eval.registry import find_evaluator
from trapezia.eval.user_code import code_file as intervention_file
from trapezia.study.config import StudyData
from trapezia.study.folder import StudyFolder
from trapezia.study.sample import is_sampled, source_of

# A step's command, such as "eval pg19", and its parsed flags.
Parsed = tuple[str, Mapping[str, Any]]

PATH_FLAGS = ("sources", "tokenizer", "data", "prompts", "lambada", "relations", "include_path")
USUAL_VALIDATION_TOKENS = 10_000_000  # the most that `prepare` takes unasked


def downloads(data: StudyData, commands: Sequence[Parsed]) -> list[Download]:
    """Each once. The corpus is last, so that a missing licence or a wrong name shows within minutes."""
    found = [download for command, flags in commands for download in _of_command(command, flags)]
    if any(command == "prepare" for command, _ in commands) and not is_sampled(data):
        found += _of_corpus(data)
    return list({download.name: download for download in found}.values())


def require_staged(needed: Sequence[Download]) -> None:
    if missing := [download.name for download in needed if not download.is_staged()]:
        raise UserError(
            f"The site is offline, and these are not staged: {'; '.join(missing)}.\n"
            "Run `trapezia fetch` with the same --config and --set on a node that has a network."
        )


def require_local_files(commands: Sequence[Parsed], folder: StudyFolder) -> None:
    """A mistyped path should not wait for the end of training to show."""
    for command, flags in commands:
        if command == "aperture streams":
            _require_clips(flags)
        _require_intervention_files(command, flags)
        for flag in ("probe.data", "init_from") if command == "train" else PATH_FLAGS:
            value = flags.get(flag) or []
            for place in [value] if isinstance(value, str) else value:
                is_made = Path(place).is_relative_to(folder.path)
                if not (is_made or on_hub(place) or Path(place).expanduser().exists()):
                    try:
                        list_local_files(place)  # It may be a glob.
                    except UserError as error:
                        raise UserError(f"`{command}` cannot read its {flag}: {error}") from error


def _require_clips(flags: Mapping[str, Any]) -> None:
    """Unlike text, a clip is never a folder, a glob or a name on the hub."""
    for flag in ("clips", "held_out_clips"):
        for clip in flags[flag]:
            if not resolve_media_path(clip).is_file():
                raise UserError(f"data.{flag} names {clip}, which is no file. List each video by its path.")


def _require_intervention_files(command: str, flags: Mapping[str, Any]) -> None:
    for text in [flags.get("intervention") or "", *(flags.get("conditions") or ())]:
        if (place := intervention_file(text)) and not Path(place).expanduser().is_file():
            raise UserError(f"`{command}` cannot use the intervention '{text}': there is no file {place}.")


def on_hub(place: str) -> bool:
    return place in sources.PRESETS or place.startswith(hub.DATASET_PREFIX) or hub.is_repository_name(place)


def _of_command(command: str, flags: Mapping[str, Any]) -> Iterator[Download]:
    if (name := flags.get("tokenizer")) and hub.is_repository_name(name):
        yield Download(
            f"the tokenizer {name}", partial(stage_tokenizer, name), partial(is_tokenizer_staged, name)
        )
    if command.startswith(("eval ", "probe ")):
        evaluator = find_evaluator(command)
        yield from evaluator.downloads(
            evaluator.parse_flags({key: flags[key] for key in evaluator.list_flags()})[0]
        )
    if books := flags.get("probe.data"):
        yield from source_downloads(book_source([books]))
    if (model := flags.get("init_from")) and hub.is_repository_name(model):
        from trapezia.models.loading import locate
        from trapezia.models.weights import PICKLED, SAFETENSORS

        cached = partial(hub.find_cached_model, model, (SAFETENSORS, PICKLED))
        yield Download(f"the model {model}", partial(locate, model), lambda: cached() is not None)


def _of_corpus(data: StudyData) -> list[Download]:
    if not any(map(on_hub, data.sources)):
        return []
    validation = USUAL_VALIDATION_TOKENS if data.validation_tokens is None else data.validation_tokens
    source, tokens = source_of(data), data.max_tokens and data.max_tokens + validation

    def stage() -> None:
        tokenizer = load_tokenizer(data.tokenizer) if data.tokenizer else None
        sources.stage(source, tokens, tokenizer)

    return [
        Download(f"the corpus {' '.join(data.sources)}", stage, partial(sources.is_staged, source, tokens))
    ]
