"""Other projects' GPU kernels for documents that are laid end to end: their bounds, and the trial of one.

Such a kernel has a form in plain torch beside it, and is used only after it has agreed with that form, in its
results and its gradients, on the device and at the sizes in question.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trapezia.console import log, warn
from trapezia.kernels.conformance import TOLERANCE
from trapezia.kernels.isolation import ChildFailure, run_isolated

HALF_DTYPES = (torch.bfloat16, torch.float16)
TRIAL_SECONDS = 900.0  # compiling and tuning included
TRIAL_LENGTH = 275  # no multiple of a chunk

Function = Callable[..., Any]
Cases = Callable[[], Sequence[tuple[Any, ...]]]  # draws the arguments of each call of a trial


def document_bounds(resets: Tensor) -> Tensor:
    """Find where the documents of (b, l) rows begin once the rows are joined, and then their end: (n + 1,).

    A row's first token begins a document, with or without a reset.
    """
    starts = resets.bool().clone()
    starts[:, 0] = True
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten()


def trial_resets(device: torch.device) -> Tensor:
    """Make resets at a row's ends, at a chunk's edge and side by side, and a row that has none."""
    resets = torch.zeros(3, TRIAL_LENGTH, dtype=torch.bool, device=device)
    resets[0, [37, 38, 200]] = True
    resets[2, [0, 64, TRIAL_LENGTH - 1]] = True
    return resets


def passes_trial(
    name: str, kernel: Function, exact: Function, cases: Cases, dtype: torch.dtype, device: torch.device
) -> bool:
    """Try a kernel against its form in torch, and report the outcome. The three functions must pickle."""
    log(f"Trying {name}. The first time, its kernels may have to be compiled.")
    try:
        fault = run_isolated(partial(find_fault, kernel, exact, cases, dtype), device, TRIAL_SECONDS)
    except ChildFailure as failure:
        fault = f"its trial {failure}"
    if fault:
        warn(f"Not using {name}: {fault}. The slower form in plain torch takes its place.")
    return fault is None


def find_fault(kernel: Function, exact: Function, cases: Cases, dtype: torch.dtype) -> str | None:
    """Say how a kernel's results or gradients depart from those of `exact` in fp32, if they do."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for arguments in cases():
                widened = tree_map_only(Tensor, _widen, arguments)
                found, wanted = _differentiate(kernel, arguments), _differentiate(exact, widened)
                for one, other in zip(found, wanted, strict=True):
                    error = float((one.float() - other).norm() / other.norm())
                    if not error <= TOLERANCE[dtype]:
                        return f"it differs from the form in torch by {error:.1e} of a result's size"
    except Exception as error:  # compilers and drivers fail in many ways, and all mean the same here
        return f"it failed a trial run ({type(error).__name__}: {' '.join(str(error).split())})"
    return None


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _differentiate(function: Function, arguments: tuple[Any, ...]) -> list[Tensor]:
    """Return a function's results, and then the gradients of a fixed random sum of them."""
    arguments = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)
    leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.requires_grad]
    results, generator = tree_leaves(function(*arguments)), torch.Generator().manual_seed(0)
    weights = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, weights)]
