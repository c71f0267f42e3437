"""What evaluators download, so that `fetch` can stage it for nodes with no network, and where it is kept."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trapezia.data import hub, sources
from trapezia.data.sources import Source
from trapezia.errors import UserError
from trapezia.files import write_json

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Download:
    """Something that a job needs from the network."""

    name: str  # equal for downloads of the same thing
    stage: Callable[[], object]
    is_staged: Callable[[], bool]  # needs no network


def is_on_hub(place: str) -> bool:
    return place in sources.PRESETS or place.startswith(hub.DATASET_PREFIX) or hub.is_repository_name(place)


def source_downloads(source: Source, max_tokens: int | None = None) -> list[Download]:
    """List the download of a source of text, or of its first `max_tokens`. Local files need none."""
    if not any(map(is_on_hub, source.locations)):
        return []
    words = *source.locations, source.subset, source.split, source.revision
    name = " ".join(filter(None, words)) + (" (its first tokens)" if max_tokens else "")
    stage = partial(sources.stage, source, max_tokens)
    return [Download(name, stage, partial(sources.is_staged, source, max_tokens))]


def cache_folder(name: str) -> Path:
    """Return a folder beside the hub's cache, so that one HF_HOME on shared storage serves every node."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "trapezia", name)


def download_json(url: str, path: Path, alternative: str) -> None:
    """Download a JSON file unless `path` exists. `alternative` says how to do without: "give --prompts"."""
    import urllib.request
    from http.client import HTTPException

    from huggingface_hub import constants

    if path.is_file():
        return
    advice = f"Run trapezia fetch where there is a network, or {alternative}."
    if constants.HF_HUB_OFFLINE:
        raise UserError(f"{path.name} is not staged, and HF_HUB_OFFLINE is set. {advice}")

    def fetch() -> object:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    try:
        value = hub.with_retries(fetch, url, first_contact=True)
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"{url} could not be downloaded ({error}). {advice}") from error
    write_json(path, value)
