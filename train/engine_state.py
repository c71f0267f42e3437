"""Read the files in which DeepSpeed saved a run's state, without running any code that they hold."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor

from trapezia.errors import UserError

MODEL_FILE = "mp_rank_00_model_states.pt"
SHARD_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
NAMES = "optimizer_names"  # our entry in MODEL_FILE: the weight that each of the optimiser's indices means
MOMENTS = ("exp_avg", "exp_avg_sq")


def load_file(path: str | Path, map_location: Any = "cpu") -> Any:
    """Only tensors, plain values and three of DeepSpeed's records are unpickled."""
    try:
        with torch.serialization.safe_globals([LossScaler, ZeroStageEnum, fragment_address]):
            return torch.load(path, map_location, weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{Path(path).resolve()} holds more than DeepSpeed saves, and loading it could run code. "
            "Restore the run from its source, or start a new one from its weights with --init_from."
        ) from error


@dataclass(frozen=True)
class SavedState:
    """What ZeRO stage 0, 1 or 2 saved on any number of ranks, by weight. It is read as it is used."""

    weights: dict[str, Tensor]
    updates: float  # the steps that were applied
    pieces: dict[str, list[dict[str, Tensor]]]  # a weight's flattened moments, as the ranks held them

    def moment(self, name: str, kind: str) -> Tensor:
        """One of a weight's `MOMENTS`, whole and flattened."""
        return torch.cat([piece[kind] for piece in self.pieces[name]])


def read_state(folder: Path) -> SavedState:
    model = load_file(folder / MODEL_FILE)
    updates, pieces = 0.0, dict[str, list[dict[str, Tensor]]]()

    def add(name: str, state: dict[str, Tensor], stretch: slice) -> None:
        nonlocal updates
        updates = float(state["step"])
        pieces.setdefault(name, []).append({kind: state[kind].flatten()[stretch] for kind in MOMENTS})

    for index, state in (model["optimizer"] or {"state": {}})["state"].items():
        add(model[NAMES][index], state, slice(None))
    shards = {int(found[1]): path for path in folder.iterdir() if (found := SHARD_FILE.fullmatch(path.name))}
    for _, path in sorted(shards.items()):
        shard = load_file(path)["optimizer_state_dict"]
        for group, state in shard["base_optimizer_state"]["state"].items():
            for name, place in shard["param_slice_mappings"][group].items():
                add(name, state, slice(place.start, place.start + place.numel))
    return SavedState(model["module"], updates, pieces)
