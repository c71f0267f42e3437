"""What one step does in each layer: the sizes of its gradients, update and activations, and its time scales.

The training pass itself is not watched, so its graph, its kernels and its bits stay as they are. Activations
come from a further pass over a few rows, without gradients. For the norms, each rank sums the squares of its
own share of every weight, and one all-reduce adds the shares.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_grad
from torch import Tensor, nn

from trapezia.kernels.contract import ScanInputs, ScanState
from trapezia.models.language_model import LanguageModel
from trapezia.ranks import Ranks
from trapezia.runs import QUANTILES
from trapezia.train.loggers import Record, finite_or_none

WATCHED_TOKENS = 256  # The further pass takes the fewest rows that hold this many, and quantiles no more.
NORMS = ("grad_norm", "update_norm", "weight_norm")


class StepDiagnostics:
    """Measures one step. Every rank calls `watch_layers`, `before_update` and `finish`, in that order."""

    def __init__(self, model: LanguageModel, zero_stage: int, ranks: Ranks) -> None:
        self._model, self._stage, self._ranks = model, zero_stage, ranks
        blocks = model.backbone.layers
        layer_of = {weight: layer for layer, block in enumerate(blocks) for weight in block.parameters()}
        # The weights outside the blocks count as one more layer.
        self._weights = [(layer_of.get(weight, len(blocks)), weight) for weight in model.parameters()]
        self._squares = torch.zeros(len(NORMS), len(blocks) + 1, dtype=torch.float64, device=model.device)
        self._watched: list[dict[str, Tensor]] = [{} for _ in blocks]
        self._before: list[Tensor] = []

    @contextmanager
    def watch_layers(self) -> Iterator[None]:
        """Measure each layer's output and scan during an eager forward pass. Its random draws are undone."""
        device = self._model.device
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
            for block, found in zip(self._model.backbone.layers, self._watched, strict=True):
                stack.enter_context(block.register_forward_pre_hook(partial(self._watch_scan, found)))
                stack.enter_context(block.register_forward_hook(partial(_measure_output, found)))
            yield

    @torch.no_grad()
    def before_update(self, divisor: int = 1) -> None:
        """Measure the gradients, which are `divisor` times those of the mean loss, and copy the weights."""
        for layer, weight in self._weights:
            if weight.requires_grad and (grad := self._grad_share(weight)) is not None:
                self._squares[0, layer] += _sum_squares(grad) / divisor**2
        # The activations are freed by now, and the copy takes their place.
        self._before = [self._weight_share(weight).clone() for _, weight in self._weights]

    @torch.no_grad()
    def finish(self) -> Record:
        """Measure the update, and return the `layers` and `other` of the step's line in diagnostics.jsonl."""
        for (layer, weight), before in zip(self._weights, self._before, strict=True):
            after = self._weight_share(weight)
            self._squares[1, layer] += _sum_squares(before.sub_(after))
            self._squares[2, layer] += _sum_squares(after)
        self._before = []
        torch.distributed.all_reduce(self._squares)
        *layers, other = (
            {name: _to_json(norm) for name, norm in zip(NORMS, norms, strict=True)}
            for norms in self._squares.sqrt().T.cpu()
        )
        for figures, watched in zip(layers, self._watched, strict=True):
            figures |= {name: _to_json(value) for name, value in watched.items()}
        return {"layers": layers, "other": other}

    def _watch_scan(self, found: dict[str, Tensor], _: nn.Module, arguments: tuple[Any, ...]) -> Any:
        hidden, state, resets, scan, *rest = arguments

        def watched(inputs: ScanInputs, carried: ScanState | None = None, **options: Any) -> Any:
            result = scan(inputs, carried, **options)  # first, since it checks the shapes
            found.update(_measure_scan(inputs, rotates=not self._model.config.is_damped))
            return result

        return hidden, state, resets, watched, *rest

    def _weight_share(self, weight: Any) -> Tensor:
        """Return this rank's part of a weight, flat. The ranks' parts make up the whole, once."""
        if self._stage < 3:
            return self._share(weight)
        return self._unpad(weight, safe_get_local_fp32_param(weight) if weight.requires_grad else None)

    def _grad_share(self, weight: Any) -> Tensor | None:
        if self._stage == 0:
            return self._share(weight.grad)
        if self._stage == 3:
            return self._unpad(weight, safe_get_local_grad(weight))
        mapping = weight._hp_mapping  # None if none of the weight lies in this rank's shard
        return None if mapping is None else mapping.get_lp_grad_fragment(weight._index_in_param_group)

    def _share(self, tensor: Tensor) -> Tensor:
        return tensor.flatten().tensor_split(self._ranks.world_size)[self._ranks.rank]

    def _unpad(self, weight: Any, shard: Tensor | None) -> Tensor:
        """Cut off what ZeRO 3 added to make the ranks' shards equally long."""
        shard = weight.ds_tensor if shard is None else shard
        return shard[: max(weight.ds_numel - self._ranks.rank * len(shard), 0)]


def _measure_output(found: dict[str, Tensor], _: nn.Module, __: Any, output: tuple[Tensor, Any]) -> None:
    found["activation_rms"] = output[0].float().square().mean().sqrt()


def _measure_scan(inputs: ScanInputs, *, rotates: bool) -> dict[str, Tensor]:
    """Find the quantiles of Δ, of the heads' half-lives, and of the angle by which a token turns a pair."""
    stride = math.ceil(inputs.dt.shape[:2].numel() / WATCHED_TOKENS)
    dt = inputs.dt[:, ::stride].float()
    # As in `probe phase`, a head's half-life follows from its mean decay.
    found = {"dt": dt, "half_life": math.log(2) / inputs.log_decay.float().mean((0, 1)).abs()}
    if rotates and inputs.frequency is not None:
        found["phase_step"] = (inputs.frequency[:, ::stride].float() * dt.unsqueeze(-1)).abs()
    return {name: _find_quantiles(values) for name, values in found.items() if values.numel()}


def _find_quantiles(values: Tensor) -> Tensor:
    """Take the nearest values, because interpolating next to an infinite half-life would give NaN."""
    ordered = values.flatten().sort().values
    return ordered[[round(share * (len(ordered) - 1)) for share in QUANTILES]]


def _sum_squares(values: Tensor) -> Tensor:
    return values.float().square().sum().double()  # On a CPU, `norm` loses digits over so many values.


def _to_json(value: Tensor) -> Any:
    """Keep six digits, which halves the file."""
    if value.ndim:
        return [_to_json(each) for each in value.cpu()]
    return finite_or_none(float(f"{value.item():.6g}"))
