"""Read published.yaml: figures that were copied from papers, and the recipes that they hold for."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml


@cache
def read_published(
    section: Literal["language_models", "probes", "tracking", "aperture"],
) -> Mapping[str, Any]:
    """Read one section. Whatever shows its figures must label them as published."""
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))[section]
