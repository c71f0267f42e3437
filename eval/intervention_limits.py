"""Limit any intervention to some layers and a range of tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from trapezia.errors import UserError
from trapezia.kernels.contract import Scan, ScanInputs, ScanState
from trapezia.kernels.pieces import slice_tokens
from trapezia.models.intervention import Intervention, Site

_NEVER = 2**62


@dataclass(frozen=True)
class Limited:
    """Apply `intervention` in `layers` (None for all) at positions [start, stop), and nowhere else.

    Positions count the tokens that a row has read, from 0. Negative ones count back from the row's
    end, which no single call can know: `bind_lengths` supplies it.
    """

    intervention: Intervention
    layers: Collection[int] | None = None
    start: int = 0
    stop: int | None = None
    lengths: tuple[int, ...] | None = None  # one for all rows, or one a row

    @property
    def counts_from_end(self) -> bool:
        return self.start < 0 or (self.stop is not None and self.stop < 0)

    def span(self, length: int) -> range:
        """Return the affected positions in a row of `length` tokens."""
        return range(length)[self.start : self.stop]

    def __call__(
        self, scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        if self.layers is not None and site.layer not in self.layers:
            return scan(inputs, state)
        if self.start == 0 and self.stop is None:
            return self.intervention(scan, inputs, state, site)

        # Cut the call wherever a row enters or leaves its range, so that each part is all in or all out.
        length = inputs.x.shape[1]
        rows = zip(self._spans(len(site.positions)), site.positions, strict=True)
        spans = [range(span.start - position, span.stop - position) for span, position in rows]
        cuts = {edge for span in spans if span for edge in (span.start, span.stop) if 0 < edge < length}
        outputs = []
        for begin, end in pairwise([0, *sorted(cuts), length]):
            part = slice_tokens(inputs, slice(begin, end))
            part_site = site._replace(positions=tuple(position + begin for position in site.positions))
            y, state = self._on_rows([begin in span for span in spans], scan, part, state, part_site)
            outputs.append(y)
        assert state is not None
        return torch.cat(outputs, 1) if cuts else outputs[0], state

    def _spans(self, rows: int) -> list[range]:
        if not self.counts_from_end:
            return [self.span(_NEVER)] * rows
        if self.lengths is None:
            raise UserError(
                "This intervention counts tokens from the end of the text, which is not known here. "
                "Give positions from the start, as in tail_b,tokens=2000:"
            )
        return [self.span(length) for length in self.lengths] * (rows if len(self.lengths) == 1 else 1)

    def _on_rows(
        self, affected: list[bool], scan: Scan, inputs: ScanInputs, state: ScanState | None, site: Site
    ) -> tuple[Tensor, ScanState]:
        """Run the intervention on the affected rows, and the native scan on the others."""
        if not any(affected):
            return scan(inputs, state)
        y, after = self.intervention(scan, inputs, state, site)
        if all(affected):
            return y, after
        native_y, native_after = scan(inputs, state)
        chosen = torch.tensor(affected, device=y.device)

        def choose(edited: Tensor, native: Tensor) -> Tensor:
            return torch.where(chosen.view(-1, *[1] * (edited.ndim - 1)), edited, native)

        return choose(y, native_y), ScanState(*map(choose, after, native_after))


def bind_lengths(intervention: Intervention | None, lengths: int | Sequence[int]) -> Intervention | None:
    """Tell an intervention how many tokens the model will read in all: one count, or one for each row."""
    if not isinstance(intervention, Limited):
        return intervention
    return replace(intervention, lengths=(lengths,) if isinstance(lengths, int) else tuple(lengths))
