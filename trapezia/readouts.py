"""The names of Aperture's readouts. A model's config chooses one, and its batches arrive read that way."""

from typing import Literal, get_args

Readout = Literal["exact", "rms", "centre", "width_feature", "mn_sinc", "cutoff", "ppe", "index"]
READOUTS: tuple[Readout, ...] = get_args(Readout)
