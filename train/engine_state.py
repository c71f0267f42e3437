"""Copy a DeepSpeed engine's state for a checkpoint, and restore it without running any code from the files.

ZeRO stages 0, 1 and 2 read each other's state, from any number of ranks. Stage 3 reads only its own.
"""

import pickle
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trapezia.errors import UserError
from trapezia.train.checkpoints import Snapshot
from trapezia.train.deepspeed_settings import MODEL_FILE, NAMES, STATE_FOLDER
from trapezia.train.distributed import DistContext

SHARD_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
# These entries of a parameter group describe the process that saved it, and are not restored.
LOCAL_GROUP_KEYS = ("params", "fused", "foreach", "capturable")
# Nor are these, which the config decides, and which a branch may change.
CONFIGURED_GROUP_KEYS = ("weight_decay", "betas", "eps")


def take_snapshot(engine: deepspeed.DeepSpeedEngine, checkpoint: Path, dist: DistContext) -> Snapshot:
    """Let DeepSpeed save a checkpoint, but keep a copy of each file's content in place of writing it."""
    dist.on_rank0(lambda: (checkpoint / STATE_FOLDER).mkdir(parents=True))
    stage = engine.zero_optimization_stage()
    files: dict[Path, Any] = {}
    # The weights appear twice, and a tied one four times, so each storage is copied once.
    copies: dict[tuple[Any, ...], Tensor] = {}
    originals: list[Tensor] = []  # kept alive, so that no address is used twice

    def copy(tensor: Tensor) -> Tensor:
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
            originals.append(tensor)
        return copies[key]

    def keep(state_dict: dict[str, Any], path: str) -> None:
        state_dict.pop("ds_config", None)  # It may hold a monitor's secret, and nothing reads it.
        files[Path(path)] = tree_map_only(Tensor, copy, state_dict)

    names = {weight: name for name, weight in engine.module.named_parameters()}
    groups = engine.optimizer.param_groups if stage == 0 else []
    client_state = {NAMES: [names[weight] for group in groups for weight in group["params"]]}
    engine.checkpoint_engine.save = keep
    engine._copy_recovery_script = lambda _folder: None  # model.safetensors already has the whole weights
    try:
        engine.save_checkpoint(str(checkpoint), STATE_FOLDER, client_state, save_latest=False)
    finally:
        del engine.checkpoint_engine.save  # It would keep the copies alive.

    weights = {}
    # A user's mixer may have buffers or tied weights, which `named_parameters` would leave out.
    for name, weight in engine.module.state_dict(keep_vars=True).items():
        with deepspeed.zero.GatheredParameters(weight, enabled=stage == 3):
            if dist.ranks.is_first:
                weights[name] = weight.detach().to("cpu", copy=True) if stage == 3 else copy(weight)
    return Snapshot(weights, files)


@dataclass(frozen=True)
class SavedState:
    """What ZeRO stage 0, 1 or 2 saved on any number of ranks. Its tensors are read as they are used."""

    weights: dict[str, Tensor]
    param_groups: list[dict[str, Any]]
    # Each weight's optimiser state: whole from stage 0, or else in flat pieces, as the ranks held it.
    pieces: dict[str, list[dict[str, Any]]]
    is_sharded: bool

    def read_optimizer_state(self, name: str) -> dict[str, Any]:
        """Return the optimiser's state for one weight, as stage 0 would hold it."""
        pieces = self.pieces[name]
        if not self.is_sharded:
            return pieces[0]
        return {
            key: torch.cat([piece[key] for piece in pieces]).view_as(self.weights[name])
            if _is_array(value)
            else value
            for key, value in pieces[0].items()
        }


def read_state(folder: Path) -> SavedState:
    """Read DeepSpeed's folder within a checkpoint of stage 0, 1 or 2."""
    model = load_file(folder / MODEL_FILE)
    optimizer = model["optimizer"] or {"state": {}, "param_groups": []}
    pieces = defaultdict(list, {model[NAMES][index]: [state] for index, state in optimizer["state"].items()})
    shards = {int(found[1]): path for path in folder.iterdir() if (found := SHARD_FILE.fullmatch(path.name))}
    for _, path in sorted(shards.items()):
        shard = load_file(path)["optimizer_state_dict"]
        optimizer = shard["base_optimizer_state"]
        for group, state in optimizer["state"].items():
            for name, address in shard["param_slice_mappings"][group].items():
                part = _to_slice(address)
                pieces[name].append({key: at[part] if _is_array(at) else at for key, at in state.items()})
    return SavedState(model["module"], optimizer["param_groups"], dict(pieces), is_sharded=bool(shards))


def load_state(engine: deepspeed.DeepSpeedEngine, checkpoint: Path) -> None:
    """Restore the engine's weights and optimiser from a checkpoint."""
    configured = [
        {key: group[key] for key in CONFIGURED_GROUP_KEYS if key in group}
        for group in engine.optimizer.param_groups
    ]
    if engine.zero_optimization_stage() < 3:
        _restore(engine, read_state(checkpoint / STATE_FOLDER))
    else:
        _load_stage_3(engine, checkpoint)
    for group, settings in zip(engine.optimizer.param_groups, configured, strict=True):
        group.update(settings)


def _load_stage_3(engine: deepspeed.DeepSpeedEngine, checkpoint: Path) -> None:
    engine.checkpoint_engine.load = load_file
    with tempfile.TemporaryDirectory() as scratch:
        # DeepSpeed finds its files by glob, which misreads a path such as runs/lr[0.1].
        alias = Path(scratch, "checkpoint")
        alias.symlink_to(checkpoint.absolute())
        loaded, _ = engine.load_checkpoint(str(alias), STATE_FOLDER)
    if loaded is None:
        raise RuntimeError(f"DeepSpeed loaded nothing from {checkpoint / STATE_FOLDER}.")


def load_file(path: str | Path, map_location: Any = "cpu") -> Any:
    """Unpickle a file that holds only tensors, plain values and three of DeepSpeed's record types."""
    allowed: list[Any] = [LossScaler, ZeroStageEnum, fragment_address, (_get_stage, "builtins.getattr")]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location, weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{Path(path).resolve()} holds more than DeepSpeed saves, and loading it could run code.",
            "Restore the run from its source, or start a new one from its weights with --init_from.",
        ) from error


def _get_stage(owner: Any, name: str) -> ZeroStageEnum:
    """Stand in for `getattr`, through which early releases of Python 3.11 pickle the member of an enum."""
    if owner is not ZeroStageEnum or name not in ZeroStageEnum.__members__:
        raise pickle.UnpicklingError("Only a ZeRO stage may be looked up by name.")
    return ZeroStageEnum[name]


@torch.no_grad()
def _restore(engine: deepspeed.DeepSpeedEngine, saved: SavedState) -> None:
    optimizer, is_sharded = engine.basic_optimizer, engine.zero_optimization_stage() > 0
    engine.module.load_state_dict(saved.weights)
    if is_sharded:
        engine.optimizer.refresh_fp32_params()
    for name, weight in engine.module.named_parameters():
        if name not in saved.pieces:
            continue
        if not is_sharded:
            for key, value in saved.read_optimizer_state(name).items():
                device = weight.device if _is_array(value) else "cpu"
                optimizer.state[weight][key] = (
                    value.to(device, copy=True) if torch.is_tensor(value) else value
                )
        elif getattr(weight, "_hp_mapping", None):  # Some of the weight lies in this rank's shard.
            _restore_fragment(optimizer, weight, saved.read_optimizer_state(name))
    for group, saved_group in zip(optimizer.param_groups, saved.param_groups, strict=False):
        group.update({key: value for key, value in saved_group.items() if key not in LOCAL_GROUP_KEYS})
    # This moves scalars, such as the count of steps, to the device on which the optimiser wants them.
    optimizer.load_state_dict(optimizer.state_dict())


def _restore_fragment(optimizer: torch.optim.Optimizer, weight: Any, saved: dict[str, Any]) -> None:
    """Copy a part of one weight's state into the state of the flat shard that ZeRO gave the optimiser."""
    mapping = weight._hp_mapping
    [shard] = optimizer.param_groups[mapping.param_group_index]["params"]
    state = optimizer.state[shard]
    in_shard, in_weight = _to_slice(mapping.hp_fragment_address), _to_slice(mapping.lp_fragment_address)
    for key, value in saved.items():
        if not torch.is_tensor(value):
            state[key] = value
        elif key == "step" or value.shape != weight.shape:
            state[key] = value.clone()
        else:
            if key not in state:
                state[key] = torch.zeros_like(shard)
            state[key][in_shard] = value.flatten()[in_weight]


def _is_array(value: Any) -> bool:
    return torch.is_tensor(value) and value.ndim > 0


def _to_slice(address: Any) -> slice:
    return slice(address.start, address.start + address.numel)
