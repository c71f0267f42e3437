"""Summing gradients over the ranks.

At ZeRO stage 0, `GradientBuffer` does plain data parallelism with one all-reduce a step. DeepSpeed's own
stage 0 copies the gradients twice, sends them only after the backward pass, and applies a non-finite step.
torch's DDP regroups its buckets after the first step, which would change a resumed run.

At the other stages DeepSpeed sums the gradients, and `GradOrderTracker` checks that it may. ZeRO fills its
buckets in the order in which gradients arrive, and adds the buckets without the weights' names. So every
rank must run the same layers in the same order, or one weight's gradient is silently added to another's.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from trapezia.errors import UserError

ROW = 1024  # Each gradient begins a row of the buffer, which aligns it for every kernel.


@dataclass
class _Bucket:
    values: Tensor  # a slice of the buffer
    weights: list[nn.Parameter]


class GradientBuffer:
    """Holds all gradients in one tensor, and sums it over the ranks in buckets during the backward pass.

    The buckets are sent in a fixed order, so ranks may use their weights in any order, or not at all.

    Args:
        early: The weights whose gradients are sent as they arrive, in the expected order of arrival.
        late: The weights whose gradients are sent after the backward pass.
        bucket_size: The least number of elements in a bucket of early weights.
        all_reduce: Sums a tensor over the ranks in place, as `torch.distributed.all_reduce` does.
    """

    def __init__(
        self, early: Sequence[nn.Parameter], late: Sequence[nn.Parameter], bucket_size: int, all_reduce: Any
    ) -> None:
        rows = {weight: -(-weight.numel() // ROW) for weight in (*early, *late)}
        self._rows = late[0].new_zeros(sum(rows.values()), ROW)
        parts = zip(rows, self._rows.split(list(rows.values())), strict=True)
        self._grads = {weight: part.view(-1)[: weight.numel()].view_as(weight) for weight, part in parts}
        groups: list[list[nn.Parameter]] = []
        for weight in early:
            if not groups or ROW * sum(rows[each] for each in groups[-1]) >= bucket_size:
                groups.append([])
            groups[-1].append(weight)
            weight.register_post_accumulate_grad_hook(self._on_gradient)
        groups.append(list(late))
        slices = self._rows.split([sum(rows[weight] for weight in group) for group in groups])
        self._buckets = [_Bucket(*pair) for pair in zip(slices, groups, strict=True)]
        self._all_reduce = all_reduce
        self._arrived: set[Tensor] | None = None  # None until the step's last micro-batch
        self._in_flight: list[Any] = []

    def zero(self) -> None:
        """Clear the buffer, and point each `.grad` at it again. DeepSpeed unsets them after each step."""
        self._rows.zero_()
        for weight, grad in self._grads.items():
            weight.grad = grad

    def reduce_during_backward(self) -> None:
        """Send the buckets during the next backward pass, which must be the step's last."""
        self._arrived = set()

    def finish_reduction(self) -> Tensor:
        """Send the remaining buckets, wait for the sums, and return the norm of all gradients."""
        while len(self._in_flight) < len(self._buckets):
            self._send_next()
        for work in self._in_flight:
            work.wait()
        self._arrived, self._in_flight = None, []
        # On a CPU, one fp32 sum of so many squares would lose digits, so each row is summed first.
        return self._rows.norm(dim=1).double().norm().float()

    def clip_or_skip(self, optimizer: Any, norm: Tensor, targets: int, clip: float) -> Tensor:
        """Make the optimiser's next step average and clip the gradients, or skip non-finite ones.

        The gradients are sums over `targets` tokens, and have this `norm`. Returns whether the step applies.
        """
        is_finite, scale = norm.isfinite(), torch.full_like(norm, targets)
        if clip:
            scale = torch.maximum(scale, norm / clip)
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimiser does both in its kernel, with no further pass and no read from the device.
            optimizer.grad_scale, optimizer.found_inf = scale, (~is_finite).float()
        elif is_finite:
            self._rows.div_(scale)
        else:
            optimizer.zero_grad(set_to_none=True)  # An optimiser leaves a weight with no gradient alone.
        return is_finite

    def _on_gradient(self, weight: Tensor) -> None:
        if self._arrived is None:
            return
        if weight in self._arrived:
            raise UserError(
                "A weight got two gradients in one backward pass, and the first may have been sent.",
                "In a mixer, call torch.utils.checkpoint with use_reentrant=False.",
            )
        self._arrived.add(weight)
        for bucket in self._buckets[len(self._in_flight) :]:
            if not self._arrived.issuperset(bucket.weights):
                break
            self._send_next()

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._in_flight)]
        self._in_flight.append(self._all_reduce(bucket.values, async_op=True))


class GradOrderTracker:
    """Records which weights get a gradient on this rank, and with `in_order` also in which order."""

    def __init__(self, model: nn.Module, *, in_order: bool) -> None:
        self._names: list[str] = []
        self._in_order = in_order
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda _, name=name: self._names.append(name))

    def pop(self) -> tuple[str, ...]:
        """Return the names of the weights that got a gradient since the last call."""
        names, self._names = self._names, []
        return tuple(names if self._in_order else sorted(set(names)))


def hash_grad_order(names: Sequence[str]) -> int:
    """Hash a rank's order of gradients to a number that a float64 holds exactly."""
    return zlib.crc32(" ".join(names).encode())


class GradOrderMismatch(UserError):
    """Two ranks produced their gradients in different orders, so ZeRO has summed the wrong ones."""

    @classmethod
    def between(cls, orders: Sequence[Sequence[str]], step: int) -> "GradOrderMismatch":
        """Describe the first difference between rank 0's order and another rank's."""
        rank = next(rank for rank, order in enumerate(orders) if order != orders[0])
        pairs = zip_longest(orders[0], orders[rank], fillvalue="nothing")
        first, other = next(pair for pair in pairs if pair[0] != pair[1])
        advice = (
            "ZeRO 1 with --deepspeed.settings '{zero_optimization: {overlap_comm: false}}' takes any order"
            if sorted(orders[0]) == sorted(orders[rank])
            else "Multiply a branch that is not needed by 0, and do not skip it"
        )
        return cls(
            f"In step {step:,}, rank 0 had the gradient of {first} where rank {rank} had {other}, so ZeRO "
            "added the wrong gradients together. The step is not saved.",
            f"A mixer must use the same weights in the same order, whatever the batch holds. {advice}.",
        )
