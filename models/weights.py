"""Read and write files of weights safely, and check them against the config."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from trapezia.errors import MachineFault, UserError, is_transient
from trapezia.files import atomic_file
from trapezia.models.config import ModelConfig
from trapezia.models.language_model import LanguageModel

SAFETENSORS, PICKLED = "model.safetensors", "pytorch_model.bin"
EMBEDDING, HEAD = "backbone.embedding.weight", "lm_head.weight"
CHECKSUM = "trapezia_crc32"  # a key of a safetensors header


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in (SAFETENSORS, PICKLED) if (folder / name).is_file()), None)


def read_weights(folder: Path) -> dict[str, Tensor]:
    if (path := weights_file(folder)) is None:
        sharded = (folder / f"{SAFETENSORS}.index.json").is_file()
        hint = "Its weights are in shards. Save it again with a larger max_shard_size." if sharded else ""
        raise UserError(f"{folder} holds neither {SAFETENSORS} nor {PICKLED}.", hint)
    try:
        with _reveal_open_errors(path):
            weights = (
                load_file(path) if path.name == SAFETENSORS else torch.load(path, "cpu", weights_only=True)
            )
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} is damaged, or holds more than tensors, which is not loaded.") from error
    except Exception as error:  # each reader has its own errors for a cut or altered file
        if is_transient(error) or isinstance(error, PermissionError):
            raise
        cause = str(error).split(". ")[0] or type(error).__name__
        raise UserError(f"{path} is damaged ({cause}). Copy or download it again.") from error
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise UserError(f"{path} is not a state dict of tensors.")
    return weights


def fails_own_checksum(path: Path) -> bool:
    """Whether a file of weights holds a checksum of itself, which its contents no longer match."""
    try:
        if path.name == PICKLED:  # a zip archive, whose checksums torch writes and never reads
            with zipfile.ZipFile(path) as archive:
                return any(member.CRC for member in archive.infolist()) and archive.testzip() is not None
        with _reveal_open_errors(path), safe_open(path, "pt") as file:
            stored = (file.metadata() or {}).get(CHECKSUM)
            return stored is not None and stored != _checksum(map(file.get_tensor, sorted(file.keys())))
    except (SafetensorError, zipfile.BadZipFile) as error:
        if is_transient(error):
            raise
        return False  # `read_weights` reads torch's older format, and says what is wrong with the rest


@contextmanager
def _reveal_open_errors(path: Path) -> Iterator[None]:
    """Raise the real error where safetensors reports a file that it cannot open as missing."""
    try:
        yield
    except FileNotFoundError as error:
        path.open("rb").close()  # raises the real cause, if it lasts
        raise MachineFault(f"{path} could not be opened just now. Run the same command again.") from error


def _checksum(tensors: Iterable[Tensor]) -> str:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def save_tensors(tensors: Mapping[str, Tensor], path: Path, *, with_checksum: bool) -> None:
    """Write contiguous CPU tensors. The checksum lies in the header, so whatever rewrites them drops it."""
    metadata = {"format": "pt"}
    if with_checksum:
        metadata[CHECKSUM] = _checksum(tensors[name] for name in sorted(tensors))
    with atomic_file(path) as draft:
        try:
            save_file(dict(tensors), draft, metadata=metadata)
        except SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))  # all that safetensors keeps of the cause
            raise OSError(code and int(code[1]), str(error), str(path)) from error
        draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner


def save_pickled(value: Any, path: Path) -> None:
    """Call `torch.save`, and raise a failed write as an OSError that names the file."""
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except (RuntimeError, OSError) as error:
        # torch trips over closing its archive after a failed write, which hides the cause.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from error


def check_weights(config: ModelConfig, weights: dict[str, Tensor], source: Path) -> dict[str, Tensor]:
    """Return the full state dict for `config`, or raise an error that names the first tensor at fault."""
    if config.tie_embeddings and EMBEDDING in weights:
        weights = {HEAD: weights[EMBEDDING], **weights}
    with torch.device("meta"):
        expected = LanguageModel(config).state_dict()
    for name in sorted(expected.keys() | weights.keys()):
        if fault := _find_fault(expected.get(name), weights.get(name)):
            raise UserError(f"{source} cannot be loaded: {name} {fault}.")
    if config.tie_embeddings and not torch.equal(weights[HEAD], weights[EMBEDDING]):
        raise UserError(
            f"{source} cannot be loaded: its config ties {HEAD} to the embedding, but they differ."
        )
    return weights


def _find_fault(expected: Tensor | None, found: Tensor | None) -> str | None:
    if found is None:
        return "is missing"
    if expected is None:
        return "is not a weight of the model that config.json describes"
    if found.shape != expected.shape:
        return f"is {tuple(found.shape)}, where config.json needs {tuple(expected.shape)}"
    return None if found.isfinite().all() else "holds NaN or infinite values"
