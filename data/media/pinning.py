"""Where a frozen encoder's files are, and which version of them a recipe means.

An encoder is written SOURCE or SOURCE@VERSION. The version of a hub model is a revision, and that of a
folder is a digest of its files. Features from another version would be wrong without any sign of it.
"""

import hashlib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from trapezia.data import hub
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError

FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


def pin_encoders(recipe: MediaRecipe) -> MediaRecipe:
    """The recipe to store: its encoders are downloaded, and carry their exact versions."""
    picture, sound = (
        name and locate_encoder(name)[1] for name in (recipe.picture_encoder, recipe.sound_encoder)
    )
    return replace(recipe, picture_encoder=picture, sound_encoder=sound)


def locate_encoder(encoder: str) -> tuple[Path, str]:
    """The folder that holds `FILES`, and the encoder's name with its exact version."""
    source, version = encoder, None
    if "@" in encoder and not Path(encoder).is_dir():
        source, version = encoder.rsplit("@", 1)
    if source.startswith("~/"):
        source = str(Path(source).expanduser())
    if Path(source).is_dir():
        folder = Path(source).absolute()
        digest = _digest(folder)
        if version not in (None, digest):
            raise UserError(
                f"The encoder in {folder} is no longer the one that made the features. Restore it."
            )
        return folder, f"{folder}@{digest}"
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        raise UserError(f"The encoder {source} is neither a folder nor a hub model's OWNER/NAME.")
    folder = _download(source, version)
    return folder, f"{source}@{folder.name}"


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in (folder / name for name in FILES):
        if not path.is_file():
            raise UserError(f"The encoder {folder} has no {path.name}. It needs {', '.join(FILES)}.")
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _download(repository: str, revision: str | None) -> Path:
    """The cache names each folder after its commit. What it holds is used without asking the hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in FILES:
        path = try_to_load_from_cache(repository, name, revision=revision)
        if not isinstance(path, str):
            if hub.is_offline():
                raise UserError(
                    f"The encoder {repository} is not in the cache, and HF_HUB_OFFLINE is set. "
                    f"Run `hf download {repository} {' '.join(FILES)}` on a machine with a network."
                )
            try:
                download = partial(hf_hub_download, repository, name, revision=revision)
                path = hub.with_retries(download, repository, first_contact=True)
            except UserError:
                raise
            except Exception as error:
                if "Revision" in type(error).__name__:
                    raise UserError(f"The encoder {repository} has no revision {revision}.") from error
                raise hub.explain_error(error, f"{name} of the encoder {repository}", repository) from error
        folder = Path(path).parent
        revision = folder.name
    return folder
