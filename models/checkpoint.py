"""A model on disk: `config.json` and `model.safetensors`, or the official mamba-ssm layout.

A run's checkpoint also has a manifest of its files' checksums, against which every reader checks it.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from trapezia.errors import UserError
from trapezia.files import Format, read_json
from trapezia.models import official
from trapezia.models.config import ModelConfig, check_trusted
from trapezia.models.own_mixers import edited_modules, mixer_code
from trapezia.models.weights import (
    HEAD,
    SAFETENSORS,
    check_weights,
    fails_own_checksum,
    read_weights,
    save_tensors,
    weights_file,
)
from trapezia.runs import find_run

MODEL = Format("trapezia.model", 1)
CONFIG = "config.json"
CHECKPOINT = Format("trapezia.checkpoint", 1)
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class StoredModel:
    """What a model's folder holds."""

    config: ModelConfig
    weights: dict[str, Tensor]  # a full state dict
    step: int | None = None
    tokens: int | None = None  # trained on
    data_order: Mapping[str, Any] | None = None  # lets a run that starts from it take other batches


def save_model(
    folder: Path,
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    *,
    step: int | None = None,
    tokens: int | None = None,
    data_order: Mapping[str, Any] | None = None,
    with_checksum: bool = False,
) -> None:
    """Write a model's two files. A folder that gets no manifest needs `with_checksum` in its weights."""
    # Copies, because under ZeRO the weights are views of one flat buffer. A tied head is stored once.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in weights.items()
        if name != HEAD or not config.tie_embeddings
    }
    save_tensors(tensors, folder / SAFETENSORS, with_checksum=with_checksum)
    fields: dict[str, Any] = {"model": asdict(config), "step": step, "tokens": tokens}
    if config.has_own_mixer:
        fields["mixer_code"] = mixer_code(config.mixer)
    if data_order is not None:
        fields["data_order"] = data_order
    MODEL.write(folder / CONFIG, fields)


def read_config(folder: Path, trust_code: bool = False) -> ModelConfig:
    """Read a model's settings, in either format, without reading its weights.

    Building a model imports the mixer that they name, so a user's is refused without `trust_code`.
    """
    _refuse(folder, find_damage(folder, _listed_files(folder, only=CONFIG)))
    config = _read_config(folder)
    check_trusted(config, folder, trust_code)
    return config


def is_transformers_config(fields: Mapping[str, Any]) -> bool:
    """Whether a config.json describes one of transformers' architectures, and not ours or mamba-ssm's."""
    ssm = fields.get("ssm_cfg")
    is_official = isinstance(ssm, dict) and "layer" in ssm and "architectures" not in fields
    return isinstance(fields.get("model_type"), str) and "format" not in fields and not is_official


def _read_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG
    fields = read_json(path)
    if is_transformers_config(fields):
        raise UserError(
            f"{path} describes a transformers model ({fields['model_type']}), which only `trapezia eval` "
            "and `trapezia generate` take. Here, only Mamba3 and Mamba2 models and trapezia's own work."
        )
    try:
        if "format" in fields:
            return ModelConfig(**MODEL.read(path)["model"])
        return official.import_config(fields)
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not describe a model that trapezia knows: {error}.") from error


def read_model(folder: Path, trust_code: bool = False, allow_edited_mixer: bool = False) -> StoredModel:
    """Read the model in a folder, after checking that its files and a user's mixer code are unchanged."""
    config, fields = read_config(folder, trust_code), read_json(folder / CONFIG)
    check_checkpoint(folder)
    if not allow_edited_mixer:
        check_mixer_code(folder, config)
    weights = check_weights(config, read_weights(folder), folder)
    if "format" not in fields:
        official.warn_of_assumed_activation(config, fields, folder / CONFIG)
        return StoredModel(config, official.import_weights(config, weights))
    return StoredModel(config, weights, fields.get("step"), fields.get("tokens"), fields.get("data_order"))


def check_mixer_code(folder: Path, config: ModelConfig) -> None:
    """Refuse other code for a user's mixer than the checkpoint was trained with, if it recorded that."""
    trained_with = read_json(folder / CONFIG).get("mixer_code") if config.has_own_mixer else None
    if trained_with is not None and (edited := edited_modules(config.mixer, trained_with)):
        raise UserError(
            f"{folder} was trained with other code for the mixer {config.mixer}: {', '.join(edited)} "
            "changed since. Restore that code, or train a new run. If the edit changes nothing that the "
            "mixer computes, pass --allow_edited_mixer; in a study, set train.allow_edited_mixer, and "
            "give trapezia.load allow_edited_mixer=True."
        )


def check_checkpoint(folder: Path) -> None:
    """Refuse a folder whose weights, config, tokenizer or media recipe are not as they were written."""
    listed = _listed_files(folder)
    _refuse(folder, find_damage(folder, listed))
    if (weights := weights_file(folder)) and weights.name not in listed and fails_own_checksum(weights):
        raise UserError(f"{weights} is damaged: it fails its own checksum. Copy or download it again.")


def write_manifest(folder: Path, state: Mapping[str, Any] | None = None, **fields: Any) -> None:
    """List every file at the top of a finished checkpoint, and the `state` entries of its subfolder."""
    paths = sorted(path for path in folder.iterdir() if path.is_file() and path.name != MANIFEST)
    CHECKPOINT.write(
        folder / MANIFEST, {**fields, "files": {**(state or {}), **describe_files(paths, folder)}}
    )


def describe_files(paths: Iterable[Path], folder: Path) -> dict[str, dict[str, int]]:
    """Compute the manifest's entries, a size and a checksum, for some files of a checkpoint."""
    described = {}
    for path in paths:
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
            described[path.relative_to(folder).as_posix()] = {"bytes": file.tell(), "crc32": checksum}
    return described


def find_damage(folder: Path, entries: Mapping[str, Any]) -> str | None:
    """Say what is wrong with the first file that differs from its entry. An error of the disk is raised."""
    for name, entry in sorted(entries.items()):
        if not (folder / name).is_file():
            return f"{name} is missing"
        if describe_files([folder / name], folder) != {name: entry}:
            return f"{name} is not as it was written"
    return None


def _listed_files(folder: Path, only: str | None = None) -> dict[str, Any]:
    """Read the manifest's entries, less the optimiser's state, which has a subfolder and may be deleted."""
    if not (folder / MANIFEST).exists():  # exports and official folders have none
        _refuse(folder, f"{MANIFEST} is missing" if find_run(folder) else None)
        return {}
    files = CHECKPOINT.read(folder / MANIFEST).get("files")
    if not isinstance(files, dict) or not {CONFIG, SAFETENSORS} <= files.keys():
        raise UserError(
            f"{folder / MANIFEST} is damaged: it does not list the model. Restore it from a copy."
        )
    return {name: entry for name, entry in files.items() if "/" not in name and only in (None, name)}


def _refuse(folder: Path, damage: str | None) -> None:
    if damage:
        raise UserError(
            f"{folder} is damaged: {damage}. Restore it from a copy, or name another checkpoint. To change "
            f"a checkpoint on purpose, copy it out of its run without {MANIFEST}."
        )
