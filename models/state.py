"""What a model carries from one call to the next."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trapezia.errors import UserError


class ModelState(NamedTuple):
    """The state of every layer. No call changes it, so one state can be continued in many ways."""

    # Each mixer's own: tensors, batch first, in any nest of tuples, lists, dicts and dataclasses.
    layers: tuple[Any, ...]
    positions: tuple[int, ...]  # for each row, the tokens consumed


def stack_states(states: Sequence[ModelState]) -> ModelState:
    """Join states into one batch. A mixer's state that grows joins itself, by a static method `stack`."""
    positions = tuple(position for state in states for position in state.positions)
    return ModelState(_stack([state.layers for state in states]), positions)


def select_rows(state: ModelState, rows: Sequence[int]) -> ModelState:
    """Select the state of some rows, in the order given. A row may repeat."""

    def select(trees: list[Any]) -> Any:
        return trees[0][list(rows)] if isinstance(trees[0], Tensor) else _map_branches(select, trees)

    return ModelState(select([state.layers]), tuple(state.positions[row] for row in rows))


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild a mixer's state, or a tuple of them, with `change` applied to each tensor and plain value."""

    def visit(trees: list[Any]) -> Any:
        is_leaf = isinstance(trees[0], Tensor | int | float | str | None)
        return change(trees[0]) if is_leaf else _map_branches(visit, trees)

    return visit([tree])


def _stack(trees: list[Any]) -> Any:
    if callable(stack := getattr(type(trees[0]), "stack", None)):
        return stack(trees)
    if not isinstance(trees[0], Tensor):
        return _map_branches(_stack, trees)
    _require_alike([tuple(tensor.shape[1:]) for tensor in trees])
    return torch.cat(trees)


def _map_branches(join: Callable[[list[Any]], Any], trees: list[Any]) -> Any:
    """Merge trees of one structure into one tree, by calling `join` on each set of matching branches."""
    first = trees[0]
    if isinstance(first, tuple | list):
        _require_alike([len(tree) for tree in trees])
        branches = [join(list(alike)) for alike in zip(*trees, strict=True)]
        return getattr(first, "_make", type(first))(branches)
    if isinstance(first, dict):
        return {key: join([tree[key] for tree in trees]) for key in first}
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        return replace(first, **{name: join([getattr(tree, name) for tree in trees]) for name in names})
    if not isinstance(first, int | float | str | None):
        raise UserError(
            f"A mixer's state holds a {type(first).__name__}, whose rows cannot be told apart. Keep its "
            "tensors, batch first, in tuples, lists, dicts or dataclasses."
        )
    _require_alike(trees)
    return first


def _require_alike(found: list[Any]) -> None:
    for other in found[1:]:
        if other != found[0]:
            raise UserError(
                f"A mixer's states cannot be joined into a batch: one has {found[0]} where another has "
                f"{other}. Give their class a static method stack(states), or use a batch size of 1."
            )
