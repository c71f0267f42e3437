"""A model on disk: `config.json` and `model.safetensors`, or the official mamba-ssm layout."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trapezia.errors import UserError
from trapezia.files import Format, atomic_file, read_json
from trapezia.models import official
from trapezia.models.config import ModelConfig, check_trusted
from trapezia.models.weights import HEAD, SAFETENSORS, checked_weights, read_weights

MODEL = Format("trapezia.model", 1)
CONFIG = "config.json"


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    weights: dict[str, Tensor]  # a full state dict
    step: int | None = None
    tokens: int | None = None  # trained on


def save_model(
    folder: Path,
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    *,
    step: int | None = None,
    tokens: int | None = None,
) -> None:
    # Copies, because under ZeRO the weights are views of one flat buffer. A tied head is stored once.
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous()
        for name, tensor in weights.items()
        if name != HEAD or not config.tie_embeddings
    }
    with atomic_file(folder / SAFETENSORS) as draft:
        try:
            save_file(tensors, draft, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(None, str(error), str(folder / SAFETENSORS)) from error
        draft.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner
    MODEL.write(folder / CONFIG, {"model": asdict(config), "step": step, "tokens": tokens})


def read_config(folder: Path, trust_code: bool = False) -> ModelConfig:
    """The model's settings, in either format, without reading its weights.

    Building a model imports the mixer that they name, so any but ours is refused without `trust_code`.
    """
    config = _read_config(folder)
    check_trusted(config, folder, trust_code)
    return config


def _read_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG
    fields = read_json(path)
    try:
        if "format" in fields:
            return ModelConfig(**MODEL.read(path)["model"])
        return official.import_config(fields)
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not describe a model that trapezia knows: {error}.") from error


def read_model(folder: Path, trust_code: bool = False) -> StoredModel:
    config, fields = read_config(folder, trust_code), read_json(folder / CONFIG)
    weights = checked_weights(config, read_weights(folder), folder)
    if "format" not in fields:
        return StoredModel(config, official.import_weights(config, weights))
    return StoredModel(config, weights, fields.get("step"), fields.get("tokens"))
