"""Declare a setting, with its default, help and bounds, as a field of a frozen dataclass.

`trapezia.config` validates such dataclasses with pydantic, and the command line makes flags of them. This
module needs only the standard library, so that `models` can declare its config without either.
"""

from copy import deepcopy
from dataclasses import field
from typing import Any


def setting(default: Any, description: str, **bounds: float) -> Any:
    """A dataclass field. `bounds` are pydantic's: `ge`, `gt`, `le` and `lt`. A default of `...` is none."""
    metadata = {"description": description, **bounds}
    if default is ...:
        return field(metadata=metadata)
    if isinstance(default, dict | list):
        return field(default_factory=lambda: deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)
