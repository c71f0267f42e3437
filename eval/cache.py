"""Where evaluators keep what can be downloaded or computed again."""

import json
import urllib.request
from http.client import HTTPException
from pathlib import Path

from trapezia.data import hub
from trapezia.errors import UserError
from trapezia.files import write_json

TIMEOUT_SECONDS = 30


def cache_folder(name: str) -> Path:
    """Beside the hub's cache, so that one HF_HOME on shared storage serves every node."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "trapezia", name)


def download_json(url: str, path: Path, alternative: str) -> None:
    """Fetch a JSON file unless `path` has it. `alternative` is the way to do without: "give --prompts"."""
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
