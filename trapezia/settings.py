"""Declare a setting, with its default, help and bounds, as a field of a frozen dataclass.

`trapezia.config` validates such dataclasses with pydantic, and the command line makes flags of them. This
module needs only the standard library, so that `models` can declare its config without either.
"""

import operator
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import Field, field, fields
from typing import Any

from trapezia.errors import UserError

BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}


def setting(default: Any, description: str, **bounds: float) -> Any:
    """Declare a dataclass field. A default of `...` makes it required.

    `bounds` are `ge`, `gt`, `le` and `lt`. On a tuple or a dict they apply to each value in it.
    """
    metadata = {"description": description, **bounds}
    if default is ...:
        return field(metadata=metadata)
    if isinstance(default, dict | list):
        return field(default_factory=lambda: deepcopy(default), metadata=metadata, hash=False)
    return field(default=default, metadata=metadata)


def get_bounds(declared: Field) -> dict[str, float]:
    return {name: declared.metadata[name] for name in BOUNDS if name in declared.metadata}


def describe_bounds(bounds: Mapping[str, float]) -> str:
    """Put bounds into words, such as "above 0" or "from 0 to 1"."""
    if bounds.keys() == {"ge", "le"}:
        return f"from {bounds['ge']:,} to {bounds['le']:,}"
    return " and ".join(f"{words} {bounds[name]:,}" for name, (_, words) in BOUNDS.items() if name in bounds)


def check_bounds(config: Any, prefix: str = "") -> None:
    """Check the bounds of a dataclass that Python code may build without the loader, in `__post_init__`."""
    for declared in fields(config):
        value, bounds = getattr(config, declared.name), get_bounds(declared)
        items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
        for name, limit in bounds.items():
            if not all(item is None or BOUNDS[name][0](item, limit) for item in items):
                subject = "each value in it " if isinstance(value, dict | tuple) else ""
                raise UserError(
                    f"{prefix}{declared.name} is {value}, and {subject}must be {describe_bounds(bounds)}."
                )
