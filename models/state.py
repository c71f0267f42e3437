"""What a model carries from one call to the next."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trapezia.errors import UserError


class ModelState(NamedTuple):
    """A call never changes the state that it is given, so one state can be continued many ways."""

    # Each mixer's own: tensors, batch first, in any nest of tuples, lists, dicts and dataclasses.
    layers: tuple[Any, ...]
    positions: tuple[int, ...]  # for each row, the tokens consumed


def stack_states(states: Sequence[ModelState]) -> ModelState:
    """Join states into one batch. A mixer's state that grows joins itself, by a static method `stack`."""
    positions = tuple(position for state in states for position in state.positions)
    return ModelState(_stacked([state.layers for state in states]), positions)


def select_rows(state: ModelState, rows: Sequence[int]) -> ModelState:
    """The state of some rows, in the order given. A row may repeat."""

    def selected(trees: list[Any]) -> Any:
        return trees[0][list(rows)] if isinstance(trees[0], Tensor) else _by_branch(selected, trees)

    return ModelState(selected([state.layers]), tuple(state.positions[row] for row in rows))


def _stacked(trees: list[Any]) -> Any:
    if callable(stack := getattr(type(trees[0]), "stack", None)):
        return stack(trees)
    if not isinstance(trees[0], Tensor):
        return _by_branch(_stacked, trees)
    _require_alike([tuple(tensor.shape[1:]) for tensor in trees])
    return torch.cat(trees)


def _by_branch(join: Callable[[list[Any]], Any], trees: list[Any]) -> Any:
    """One tree of the form that all have, with `join` of their branches."""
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
