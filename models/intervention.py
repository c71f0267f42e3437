"""The hook through which a caller changes or watches what each layer's scan does.

An intervention stands in for the scan call. It may edit the inputs, run `scan` any number of
times, and edit the results:

    def halve_phase(scan, inputs, state, site):
        return scan(inputs._replace(frequency=inputs.frequency / 2), state)

    model(input_ids, intervention=halve_phase)
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from trapezia.kernels.contract import Scan, ScanInputs, ScanState


class Site(NamedTuple):
    """Where in the model and in the text a scan is called."""

    layer: int
    positions: tuple[int, ...]  # for each row, the tokens consumed before this call


Intervention = Callable[[Scan, ScanInputs, ScanState | None, Site], tuple[Tensor, ScanState]]
