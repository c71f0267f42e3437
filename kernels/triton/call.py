"""What all the launches of one call share: the tiling, the inputs' views and the buffers' sizes."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from trapezia.kernels.contract import ScanInputs, get_shape
from trapezia.kernels.triton import tiling
from trapezia.kernels.triton.views import viewed


class Call:
    def __init__(self, inputs: ScanInputs) -> None:
        self.inputs, self.views, self.shape = inputs, viewed(inputs), get_shape(inputs)
        device = tiling.describe(inputs.x.device)
        self.T = tiling.choose_tiling(self.shape, inputs.x.dtype, device)
        self.length, self.all_heads = self.shape.length, self.shape.batch * self.shape.heads
        self.segments = tiling.segment_count(self.length)
        self.spans, self.span_tokens = tiling.cut_into_spans(self.shape, device)
        self.each_segment, self.each_span = (self.all_heads, self.segments), (self.all_heads, self.spans)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4) -> None:
        """Launch a kernel. Each takes the inputs first and the tiling last."""
        x = self.inputs.x
        with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
            kernel[grid](self.views, *args, self.T, num_warps=warps, num_stages=1)

    def walk(self, kernel: Any, grid: tuple[int, ...], *args: Any) -> None:
        """Launch a kernel that holds a state."""
        self.launch(kernel, grid, *args, warps=self.T.WARPS)

    def floats(self, *size: int) -> Tensor:
        return self.inputs.dt.new_empty(size)

    def per_head(self, *size: int) -> Tensor:
        return self.floats(self.shape.batch, self.shape.heads, *size)

    def scratch(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate `size` values for each head and token, with the tokens padded to whole segments."""
        return self.inputs.x.new_empty((self.all_heads, self.segments * tiling.SEGMENT, size), dtype=dtype)

    def tiles(self, width: int) -> Tensor:
        """Allocate a (ROWS, width) tile for each head and chunk, in the inputs' dtype."""
        return self.scratch(self.T.RANKS * width, self.inputs.x.dtype)

    def output(self) -> Tensor:
        b, length, H, P, _, _, R, _ = self.shape
        return self.inputs.x.new_empty((b, length, R, H, P) if self.inputs.z is None else (b, length, H, P))
