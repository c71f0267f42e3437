"""Plain data parallelism, for ZeRO stage 0: one all-reduce of the gradients a step, and nothing else.

DeepSpeed's own stage 0 copies the gradients twice, sends them only after the backward pass, and applies a
non-finite step. torch's DDP regroups its buckets after the first step, which would change a resumed run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import deepspeed.comm
import torch
from torch import Tensor, nn

from trapezia.errors import UserError

ROW = 1024  # Each gradient begins a row of the buffer, which aligns it for every kernel.


@dataclass
class _Bucket:
    values: Tensor  # a stretch of the buffer
    weights: list[nn.Parameter]


class GradientBuffer:
    """All gradients in one tensor, summed over the ranks in buckets while the backward pass runs.

    Buckets leave in a fixed order, so ranks may use their weights in any order, or not at all.
    """

    def __init__(self, early: Sequence[nn.Parameter], late: Sequence[nn.Parameter], bucket_size: int) -> None:
        """`early` is in the order in which gradients should arrive. Those of `late` wait for the end."""
        rows = {weight: -(-weight.numel() // ROW) for weight in (*early, *late)}
        self._rows = late[0].new_zeros(sum(rows.values()), ROW)
        parts = zip(rows, self._rows.split(list(rows.values())), strict=True)
        self._grads = {weight: part.view(-1)[: weight.numel()].view_as(weight) for weight, part in parts}
        groups: list[list[nn.Parameter]] = []
        for weight in early:
            if not groups or ROW * sum(rows[each] for each in groups[-1]) >= bucket_size:
                groups.append([])
            groups[-1].append(weight)
            weight.register_post_accumulate_grad_hook(self._note_arrival)
        groups.append(list(late))
        stretches = self._rows.split([sum(rows[weight] for weight in group) for group in groups])
        self._buckets = [_Bucket(*pair) for pair in zip(stretches, groups, strict=True)]
        self._arrived: set[Tensor] | None = None  # None until the step's last micro-batch
        self._in_flight: list[Any] = []

    def zero(self) -> None:
        """Begin a step. DeepSpeed has unset each `.grad` after the last one."""
        self._rows.zero_()
        for weight, grad in self._grads.items():
            weight.grad = grad

    def reduce_during_backward(self) -> None:
        """The next backward pass is the step's last."""
        self._arrived = set()

    def finish_reduction(self) -> Tensor:
        """Send what is left, wait for the sums, and return their norm."""
        while len(self._in_flight) < len(self._buckets):
            self._send_next()
        for work in self._in_flight:
            work.wait()
        self._arrived, self._in_flight = None, []
        # By rows first: on a CPU, one fp32 sum of so many squares loses digits.
        return self._rows.norm(dim=1).double().norm().float()

    def _note_arrival(self, weight: Tensor) -> None:
        if self._arrived is None:
            return
        if weight in self._arrived:
            raise UserError(
                "A weight got two gradients in one backward pass, and the first may have been sent. In a "
                "mixer, call torch.utils.checkpoint with use_reentrant=False."
            )
        self._arrived.add(weight)
        for bucket in self._buckets[len(self._in_flight) :]:
            if not self._arrived.issuperset(bucket.weights):
                break
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._in_flight)]
        self._in_flight.append(deepspeed.comm.all_reduce(bucket.values, async_op=True))


def clip_or_skip(optimizer: Any, norm: Tensor, targets: int, clip: float) -> Tensor:
    """Set up the next step of a fused optimiser whose gradients, of this `norm`, are summed over `targets`.

    Its kernel then averages and clips them, or does nothing if they are not finite, with no pass of its own
    over them and no read from the device. Returns whether the step will be applied.
    """
    applied, scale = norm.isfinite(), torch.full_like(norm, targets)
    optimizer.grad_scale = torch.maximum(scale, norm / clip) if clip else scale
    optimizer.found_inf = (~applied).float()
    return applied
