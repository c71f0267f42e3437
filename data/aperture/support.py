"""Where and when a token came from, as a state that merges by addition.

A token stands for a measure μ over A axes. For a bank of M frequency vectors θ, its state is the
mass ∫dμ and the raw moments ∫exp(iθ·p)dμ. Everything is float64, so that a phase is still exact
hours into a recording.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trapezia.errors import UserError

MEMBERS = 4  # positions that a token retains, for the `ppe` readout
FIELDS = ("mass", "moments", "first", "lower", "upper", "members", "keys")  # all but the bank


@dataclass(frozen=True, eq=False)
class Support:
    """The states of any array (...) of tokens. The fields after `moments` serve the control readouts."""

    bank: Tensor  # (M, A), radians per unit of each axis
    mass: Tensor  # (...)
    moments: Tensor  # (..., M) complex, ∫exp(iθ·p)dμ
    first: Tensor  # (..., A), ∫p dμ
    lower: Tensor  # (..., A)
    upper: Tensor  # (..., A)
    members: Tensor  # (..., MEMBERS, A), the centres of some of the pieces that were merged
    keys: Tensor  # (..., MEMBERS), falling; merging keeps the members with the highest. −inf for none

    @property
    def z(self) -> Tensor:
        """The mean of exp(iθ·p) over the support."""
        return self.moments / self.mass.unsqueeze(-1)

    @property
    def centre(self) -> Tensor:
        return self.first / self.mass.unsqueeze(-1)

    @property
    def width(self) -> Tensor:
        return self.upper - self.lower

    def __len__(self) -> int:
        return len(self.mass)

    def __getitem__(self, index: Any) -> "Support":
        """Index the tokens' axes, as one would index `mass`."""
        index, axes = index if isinstance(index, tuple) else (index,), self.mass.ndim
        return _combine([self], lambda found: found[0][(*index, *[slice(None)] * (found[0].ndim - axes))])

    def __add__(self, other: "Support") -> "Support":
        """Merge token by token."""
        if self.mass.shape != other.mass.shape:
            raise UserError(
                f"{tuple(self.mass.shape)} supports cannot be added to {tuple(other.mass.shape)}."
            )
        return total(_combine([self, other], lambda found: torch.stack(found, self.mass.ndim)))


def points(bank: Any, centres: Any, mass: Any = 1.0) -> Support:
    """Make supports that are single points, at (..., A) centres."""
    return boxes(bank, centres, centres, mass)


def intervals(bank: Any, start: Any, end: Any, mass: Any = 1.0) -> Support:
    """Make supports that are uniform over (...) spans of the first axis, and at 0 on any other."""
    bank = _as_bank(bank)
    lower, upper = (
        torch.nn.functional.pad(_as_float64(edge).unsqueeze(-1), (0, bank.shape[1] - 1))
        for edge in (start, end)
    )
    return boxes(bank, lower, upper, mass)


def boxes(bank: Any, lower: Any, upper: Any, mass: Any = 1.0) -> Support:
    """Make supports that are uniform over boxes, between (..., A) lower and upper corners."""
    # Copied, so that a caller may fill the same arrays again.
    lower, upper = (
        corner.clone() for corner in torch.broadcast_tensors(_as_float64(lower), _as_float64(upper))
    )
    bank, mass = _as_bank(bank).to(lower.device), _broadcast(mass, lower.shape[:-1], lower, "masses").clone()
    if lower.shape[-1:] != bank.shape[1:]:
        raise UserError(f"The bank has {bank.shape[1]} axes, and the coordinates are {tuple(lower.shape)}.")
    if not ((upper - lower).isfinite() & (lower <= upper)).all():
        raise UserError("A support's coordinates must be finite, and it must not end before it starts.")
    check_mass(mass)
    centre = (lower + upper) / 2
    keys = lower.new_full((*mass.shape, MEMBERS), -math.inf)
    # Weighted reservoir sampling by Gumbel's keys, with a hash in place of the random numbers.
    keys[..., 0] = mass.log() - (-_hash_to_unit(centre).log()).log()
    return Support(
        bank,
        mass,
        rotation(bank, centre) * (mass.unsqueeze(-1) * box_gain(bank, upper - lower)),
        mass.unsqueeze(-1) * centre,
        lower,
        upper,
        centre.unsqueeze(-2).expand(*keys.shape, -1),
        keys,
    )


def check_mass(mass: Tensor) -> None:
    if (invalid := ~((mass > 0) & mass.isfinite())).any():
        raise UserError(
            f"A token's mass is {mass[invalid].flatten()[0].item()}, and must be finite and above 0."
        )


def rotation(bank: Tensor, positions: Tensor) -> Tensor:
    """Return the (..., M) values of exp(iθ·p) at (..., A) positions, as RoPE does."""
    phase = positions @ bank.T
    return torch.complex(phase.cos(), phase.sin())


def box_gain(bank: Tensor, widths: Tensor) -> Tensor:
    """Return the (..., M) product over the axes of the signed sinc(θw/2), for (..., A) widths."""
    return torch.sinc(bank * widths.unsqueeze(-2) / math.tau).prod(-1)


def total(support: Support) -> Support:
    """Merge (..., n) supports along their last axis, into (...)."""
    check_mass(mass := support.mass.sum(-1))  # an axis of no tokens
    keys, kept = support.keys.flatten(-2).topk(MEMBERS)
    return Support(
        support.bank,
        mass,
        support.moments.sum(-2),
        support.first.sum(-2),
        support.lower.amin(-2),
        support.upper.amax(-2),
        support.members.flatten(-3, -2).take_along_dim(kept.unsqueeze(-1), -2),
        keys,
    )


def merge(support: Support, groups: Tensor, count: int) -> Support:
    """Merge (n,) supports into `count`. The (n,) `groups` say which one each joins."""
    groups = torch.as_tensor(groups, device=support.mass.device).long()
    if groups.shape != (len(support),) or support.mass.ndim != 1 or ((groups < 0) | (groups >= count)).any():
        raise UserError(f"Merging takes a row of tokens, and for each a group from 0 to {count - 1}.")

    def reduce(values: Tensor, how: str) -> Tensor:
        result = values.new_zeros(count, *values.shape[1:])
        if how == "sum":
            return result.index_add_(0, groups, values)
        return result.scatter_reduce_(0, groups[:, None].expand_as(values), values, how, include_self=False)

    mass = reduce(support.mass, "sum")
    check_mass(mass)  # a group that nothing joined
    # Sort the members by group, and by falling key within it. Each group has at least MEMBERS of them.
    keys, owners = support.keys.flatten(), groups.repeat_interleave(MEMBERS)
    order = keys.argsort(descending=True, stable=True)
    order = order[owners[order].argsort(stable=True)]
    sizes = owners.bincount(minlength=count)
    kept = order[(sizes.cumsum(0) - sizes)[:, None] + torch.arange(MEMBERS, device=order.device)]
    return Support(
        support.bank,
        mass,
        reduce(support.moments, "sum"),
        reduce(support.first, "sum"),
        reduce(support.lower, "amin"),
        reduce(support.upper, "amax"),
        support.members.flatten(0, 1)[kept],
        keys[kept],
    )


def concatenate(supports: Sequence[Support]) -> Support:
    """Lay the tokens end to end, without merging them."""
    return _combine(supports, torch.cat)


def translate(support: Support, shift: Any) -> Support:
    """Move supports by a shift of shape (A,) or (..., A)."""
    shift = _broadcast(shift, support.first.shape, support.first, "shifts")
    if not shift.isfinite().all():
        raise UserError("A support can be moved only by a finite shift.")
    return Support(
        support.bank,
        support.mass,
        support.moments * rotation(support.bank, shift),
        support.first + support.mass.unsqueeze(-1) * shift,
        support.lower + shift,
        support.upper + shift,
        support.members + shift.unsqueeze(-2),
        support.keys,
    )


def dilate(support: Support, widths: Any) -> Support:
    """Spread every point over a box of (A,) or (..., A) widths around it."""
    widths = _broadcast(widths, support.first.shape, support.first, "widths")
    if not ((widths >= 0) & widths.isfinite()).all():
        raise UserError("A support can be dilated only by widths that are finite and not negative.")
    return Support(
        support.bank,
        support.mass,
        support.moments * box_gain(support.bank, widths),
        support.first,
        support.lower - widths / 2,
        support.upper + widths / 2,
        support.members,
        support.keys,
    )


def _combine(supports: Sequence[Support], join: Callable[[list[Tensor]], Tensor]) -> Support:
    bank = supports[0].bank
    if not all(other.bank is bank or torch.equal(other.bank, bank) for other in supports):
        raise UserError("These supports have different frequency banks, so their moments cannot be combined.")
    return Support(bank, *(join([getattr(support, name) for support in supports]) for name in FIELDS))


def _as_float64(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def _broadcast(values: Any, shape: torch.Size, beside: Tensor, name: str) -> Tensor:
    values = _as_float64(values).to(beside.device)
    try:
        return values.expand(shape)
    except RuntimeError as error:
        raise UserError(f"The {name} are {tuple(values.shape)}, and must fit {tuple(shape)}.") from error


def _as_bank(frequencies: Any) -> Tensor:
    """Return an (M, A) bank. A list of plain frequencies is a bank of one axis."""
    bank = _as_float64(frequencies)
    bank = bank.unsqueeze(-1) if bank.ndim == 1 else bank
    if bank.ndim != 2 or bank.numel() == 0 or not bank.isfinite().all():
        raise UserError(f"A bank is (pairs, axes) finite frequencies, and this one is {tuple(bank.shape)}.")
    return bank


def _hash_to_unit(positions: Tensor) -> Tensor:
    """Hash the bits of (..., A) positions to (...) numbers between 0 and 1."""
    mixed = torch.zeros_like(positions[..., 0], dtype=torch.int64)
    for bits in positions.detach().contiguous().view(torch.int64).unbind(-1):
        mixed = mixed + bits + 1
        for multiplier in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
            mixed = (mixed ^ (mixed >> 32)) * multiplier
    return (((mixed >> 12) & (2**52 - 1)).double() + 0.5) / 2**52
