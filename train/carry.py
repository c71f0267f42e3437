"""The recurrent state that `data.carry_state` takes from one step to the next.

This is truncated backpropagation through time. A row begins from the state in which the same row ended the
step before, and no gradient flows back through it. The sampler decides which text a row reads, and says in
`Batch.continues` whether it runs on. All rows begin afresh together, so all ranks run the same graph.
"""

import re
from collections import deque
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trapezia.data.batch import Batch, rank_indices
from trapezia.errors import UserError
from trapezia.models.language_model import LanguageModel
from trapezia.models.state import ModelState, map_leaves
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import STATE_FOLDER
from trapezia.train.distributed import DistContext
from trapezia.train.engine_state import load_file
from trapezia.train.schedule import split_batch

STATE_FILE = re.compile(r"carried_rows_(\d+)_(\d+)\.pt")  # the first row of the global batch, and the end


class CarriedState:
    """Holds the state of this rank's rows on its device, as one `ModelState` for each micro-batch."""

    def __init__(self, model: LanguageModel, config: TrainConfig, dist: DistContext) -> None:
        self._batch_size, self._device = config.batch.size, dist.device
        self._rows = rank_indices(0, config.batch.size, dist.ranks.rank, dist.ranks.world_size)
        self._micro, _ = split_batch(config.batch, dist.ranks.world_size)
        # A file may hold only tensors and plain values, so the state's classes come from this example.
        self._example = _make_example_state(model, config, rows=min(self._micro, 2))
        self._entering: deque[ModelState] = deque()
        self._leaving: list[ModelState] = []

    def begin_step(self, batch: Batch) -> None:
        if batch.continues is None:
            raise UserError(
                "data.carry_state is set, and the feed's batches do not say whether their rows continue.",
                "Set `continues` in each Batch.",
            )
        self._entering, self._leaving = deque(self._leaving if batch.continues else ()), []

    def take(self) -> ModelState | None:
        """Return the state from which the next micro-batch begins, or None if it begins afresh."""
        return self._entering.popleft() if self._entering else None

    def peek(self, rows: int) -> ModelState | None:
        """Return the state from which the first rows of the next micro-batch begin."""
        if not self._entering:
            return None
        layers = map_leaves(lambda leaf: _slice(leaf, 0, rows), self._entering[0].layers)
        return ModelState(layers, (0,) * rows)

    def keep(self, state: ModelState) -> None:
        """Keep the state in which a micro-batch ended, for the next step."""
        self._leaving.append(state._replace(layers=map_leaves(self._copy, state.layers)))

    def clear(self) -> None:
        """Let the next step begin afresh."""
        self._leaving = []

    def snapshot(self, checkpoint: Path) -> dict[Path, Any]:
        """Copy any state to the host's memory, and return it under the path of this rank's file."""
        if not self._leaving:
            return {}
        by_leaf = zip(*(_list_leaves(state.layers) for state in self._leaving), strict=True)
        path = checkpoint / STATE_FOLDER / f"carried_rows_{self._rows.start}_{self._rows.stop}.pt"
        return {path: [_join(list(parts)) for parts in by_leaf]}

    def load(self, checkpoint: Path) -> None:
        """Restore this rank's rows, however the ranks that saved them shared the batch."""
        matches = (STATE_FILE.fullmatch(path.name) for path in (checkpoint / STATE_FOLDER).iterdir())
        files = sorted((int(match[1]), int(match[2]), match[0]) for match in matches if match)
        self.clear()
        if not files or files[-1][1] != self._batch_size:  # A branch may have other rows than its source.
            return
        saved = [(first, end, load_file(checkpoint / STATE_FOLDER / name)) for first, end, name in files]
        for start in self._rows[:: self._micro]:
            stop = start + self._micro
            parts = [
                [_slice(leaf, max(start - first, 0), stop - first) for leaf in leaves]
                for first, end, leaves in saved
                if first < stop and start < end
            ]
            layers = _fill(self._example.layers, [_join(list(each)) for each in zip(*parts, strict=True)])
            self.keep(ModelState(layers, (0,) * self._micro))

    def _copy(self, leaf: Any) -> Any:
        # A loaded state gets the layout of one that a step left, so a resumed run launches the same kernels.
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.detach().to(self._device, memory_format=torch.contiguous_format, copy=True)


@torch.no_grad()
def _make_example_state(model: LanguageModel, config: TrainConfig, rows: int) -> ModelState:
    """Run the model over two steps of tokens, and refuse a state that cannot be carried."""
    tokens = torch.zeros(rows, config.context, dtype=torch.int64, device=model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=config.precision == "bf16"):
        _, first = model.eval().features(tokens)
        _, second = model.features(tokens, first)
    model.train()
    before, after = (
        [tuple(leaf.shape) if isinstance(leaf, Tensor) else None for leaf in _list_leaves(state.layers)]
        for state in (first, second)
    )
    problem = None
    if before != after:
        problem = "grows from step to step"
    elif all(shape is None for shape in after):
        problem = "holds no tensor"
    elif any(shape is not None and shape[:1] != (rows,) for shape in after):
        problem = "holds a tensor whose first axis is not the batch"
    if problem:
        raise UserError(
            f"data.carry_state needs a state of one size for each row, and that of {config.model.mixer} "
            f"{problem}.",
            "Change the mixer's state, or leave data.carry_state out.",
        )
    return second


def _list_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, tree)
    return leaves


def _fill(tree: Any, leaves: list[Any]) -> Any:
    """Put the leaves, in the order of `_list_leaves`, into a tree of the same structure."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), tree)


def _slice(leaf: Any, start: int, stop: int) -> Any:
    return leaf[start:stop] if isinstance(leaf, Tensor) else leaf


def _join(parts: list[Any]) -> Any:
    """Join one leaf's rows on the host. A plain value is the same for all rows."""
    return torch.cat([part.cpu() for part in parts]) if isinstance(parts[0], Tensor) else parts[0]
