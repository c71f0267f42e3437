"""Find a model wherever a user points, and make it ready to run."""

import re
from pathlib import Path

import torch

from trapezia.errors import UserError
from trapezia.models.backend import choose_backend
from trapezia.models.checkpoint import CONFIG, MANIFEST, StoredModel, read_model
from trapezia.models.language_model import LanguageModel
from trapezia.models.weights import PICKLED, SAFETENSORS
from trapezia.ranks import current_ranks
from trapezia.runs import RunFolder

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
MEDIA_RECIPE = "media.json"
HUB_FILES = (CONFIG, MANIFEST, SAFETENSORS, PICKLED, "tokenizer*", "*_tokens*.json", MEDIA_RECIPE)


def load_model(
    source: str | Path,
    backend: str,
    device: str | torch.device | None,
    trust_code: bool = False,
    allow_edited_mixer: bool = False,
) -> LanguageModel:
    """Read a model and choose its backend. `trapezia.load` describes the arguments."""
    target = resolve_device(device)
    model = assemble(read_model(locate(source), trust_code, allow_edited_mixer)).to(target)
    model.backend = choose_backend(model.config, backend, target, torch.float32, training=False)
    return model.eval()


def assemble(stored: StoredModel) -> LanguageModel:
    """Build the model with the stored weights, in fp32 on the CPU."""
    # Assigning would untie the weights that a mixer's constructor shares, and leave out its buffers.
    copied = not stored.config.mixer_spec.meta_init
    with torch.device("cpu" if copied else "meta"):
        model = LanguageModel(stored.config)
    model.load_state_dict(stored.weights, assign=not copied)
    model.tie_weights()
    return model.float()


def default_device() -> torch.device:
    """Return this rank's GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", current_ranks().local_rank % torch.cuda.device_count())


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Parse and check the device that a user named. A bare "cuda" is this rank's GPU."""
    if name is None:
        return default_device()
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"'{name}' is not a device. Use cpu, cuda or cuda:N.") from error
    if device.type in ("cpu", "meta"):
        return device
    if device.type != "cuda":
        raise UserError(f"trapezia does not run on {device.type}. Use cpu, cuda or cuda:N.")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"The device {device} was asked for, and torch finds {count} CUDA devices here.")
    return default_device() if device.index is None else device


def locate(source: str | Path) -> Path:
    """Find the folder of a checkpoint, of a run's latest checkpoint, or of a hub model, once downloaded."""
    path = Path(source).expanduser()
    run = RunFolder(path)
    if path.is_file() and path.name in (CONFIG, SAFETENSORS, PICKLED):
        return path.parent
    if (path / CONFIG).is_file():
        return path
    if steps := run.checkpoint_steps():
        return run.checkpoint(steps[-1])
    if run.exists():
        raise UserError(f"The run {path} has no checkpoint yet.")
    if path.exists():
        raise UserError(f"{path} is not a run or a checkpoint: it has no {CONFIG} and no checkpoints folder.")
    if is_hub_id(str(source)):
        return _download(str(source))
    raise UserError(f"{path} does not exist. Give a run, a checkpoint folder or a hub id.")


def is_hub_id(source: str) -> bool:
    """Whether a name is OWNER/NAME, where OWNER is no folder here."""
    return bool(HUB_ID.fullmatch(source)) and not Path(source).parent.is_dir()


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=list(HUB_FILES))
    except Exception as error:  # the hub client's errors share no base class with its transport's
        cause = str(error).strip().split("\n")[0]
        raise UserError(
            f"{name} is not a folder, and the hub did not give a model of that name: {cause}"
        ) from error
    return Path(folder)
