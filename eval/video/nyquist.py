"""Count the temporal rotary pairs that turn too fast for a frame rate.

A pair that turns by more than π from one token to the next in time is above the Nyquist rate: on the sampled
frames it cannot be told from a slower pair, which may turn the other way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trapezia.errors import UserError, require
from trapezia.eval.pretrained import download_config
from trapezia.eval.transformers_loading import explain_loading
from trapezia.eval.video.families import find_family
from trapezia.files import read_json
from trapezia.models.checkpoint import CONFIG
from trapezia.models.loading import is_hub_id
from trapezia.tables import Table


@dataclass(frozen=True)
class Aliasing:
    """The temporal pairs of a model at one frame rate."""

    fps: float
    ids_per_step: float  # position ids between successive tokens in time
    aliased: int  # pairs above the Nyquist rate
    pairs: int


def count_aliased_pairs(model: Any, fps: float) -> Aliasing:
    """Count them from a config alone. `model` is a config, its file, or a model's folder or hub id."""
    if not 0 < fps < math.inf:
        raise UserError(f"The frame rate is {fps}, and must be above 0.")
    config = read_config(model) if isinstance(model, str | Path) else model
    family = find_family(getattr(config, "model_type", None), type(config).__name__)(config)
    step = family.count_ids_per_step(fps)
    speeds = family.make_bank(family.make_rotary())[:, 0]
    return Aliasing(fps, step, int((speeds * step > math.pi).sum()), int(speeds.count_nonzero()))


def read_config(source: str | Path) -> Any:
    """Read a video model's config, and download nothing else."""
    path = download_config(str(source)) if is_hub_id(str(source)) else Path(source).expanduser()
    fields = read_json(path / CONFIG if path.is_dir() else path)
    find_family(fields.get("model_type"), str(source))
    transformers = require("transformers", "hf")
    with explain_loading(transformers, str(source)):
        return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def aliasing_table(counts: Sequence[Aliasing]) -> Table:
    rows = [[f"{each.fps:g}", f"{each.ids_per_step:g}", f"{each.aliased} of {each.pairs}"] for each in counts]
    note = "Such a pair turns by more than half a circle from one token to the next in time."
    return Table("Temporal pairs above the Nyquist rate", ("fps", "ids a step", "pairs"), rows, note)
