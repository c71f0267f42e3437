"""Find a checkpoint that may be a transformers model: recognise its folder, download it and stage it.

A downloaded model stays at its commit, so that every node and every step of a study reads the same weights.
"""

from functools import partial
from pathlib import Path

from trapezia.data import hub
from trapezia.errors import UserError
from trapezia.eval.downloads import Download, cache_folder
from trapezia.files import Format, read_json
from trapezia.models.checkpoint import CONFIG, is_transformers_config
from trapezia.models.loading import is_hub_id, locate
from trapezia.models.weights import PICKLED, SAFETENSORS

STAGED = Format("trapezia.staged-model", 1)
# In order of preference. A repository often has both, and copies for other frameworks.
WEIGHT_FILES = (SAFETENSORS, PICKLED)
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")


def is_transformers_model(folder: Path) -> bool:
    """Whether a checkpoint's folder is for transformers to load. Our own exports are not."""
    return (folder / CONFIG).is_file() and is_transformers_config(read_json(folder / CONFIG))


def locate_checkpoint(source: str | Path) -> Path:
    """Find a folder as `locate` does, and download a transformers model with all that it needs."""
    name = str(source)
    if not is_hub_id(name):
        return locate(source)
    if folder := _find_staged(name):
        return folder
    config = download_config(name)
    with hub.explain_errors(f"The model {name}", name):
        if not is_transformers_model(config.parent):
            return locate(name)
        return config.parent if hub.is_offline() else _download(name, commit=config.parent.name)


def download_config(name: str) -> Path:
    """Download only the config.json of a model on the hub."""
    from huggingface_hub import hf_hub_download

    if folder := _find_staged(name):
        return folder / CONFIG
    if hub.is_offline() and not hub.find_cached_model(name, [CONFIG]):
        raise UserError(
            f"{name} is not a folder or in the cache, and HF_HUB_OFFLINE is set.", hub.FETCH_FIRST
        )
    with hub.explain_errors(f"The model {name}", name):
        return Path(hub.with_retries(partial(hf_hub_download, name, CONFIG), name, first_contact=True))


def list_weight_files(folder: Path) -> list[Path]:
    """List the files that transformers reads weights from, whether or not every shard is present."""
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in sorted(set(read_json(index).get("weight_map", {}).values()))]
    return []


def model_downloads(source: str) -> list[Download]:
    """List the download of a checkpoint. A folder needs none."""

    def is_staged() -> bool:
        if (cached := hub.find_cached_model(source, WEIGHT_FILES)) and not is_transformers_model(cached):
            return True
        return _find_staged(source) is not None

    download = Download(f"the model {source}", partial(locate_checkpoint, source), is_staged)
    return [download] if is_hub_id(source) else []


def _download(name: str, commit: str) -> Path:
    """Download the settings, tokenizer and code at the top of a repository, and one copy of its weights."""
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        action = partial(
            snapshot_download, name, revision=commit, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
        return Path(hub.with_retries(action, name))

    folder = fetch(*SMALL_FILES, SAFETENSORS)
    if not list_weight_files(folder):
        fetch(PICKLED)
    if shards := [path.name for path in list_weight_files(folder) if not path.is_file()]:
        fetch(*shards)
    if (weights := list_weight_files(folder)) and all(path.is_file() for path in weights):
        files = sorted(path.name for path in folder.iterdir() if path.is_file())
        STAGED.write(_staging_record(name), {"commit": commit, "files": files})
    return folder


def _find_staged(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not _staging_record(name).is_file():
        return None
    stored = STAGED.read(_staging_record(name))
    config = try_to_load_from_cache(name, CONFIG, revision=stored["commit"])
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and all((folder / file).is_file() for file in stored["files"]) else None


def _staging_record(name: str) -> Path:
    return cache_folder("models") / f"{name.replace('/', '--')}.json"
