"""The model and its optimiser inside DeepSpeed: forward and backward passes, and the update."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
from torch import Tensor

from trapezia.data.batch import Batch
from trapezia.errors import UserError
from trapezia.models.language_model import LanguageModel, Output
from trapezia.models.media import Media
from trapezia.models.state import ModelState
from trapezia.train import engine_state
from trapezia.train.carry import CarriedState
from trapezia.train.checkpoints import Snapshot
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import build_deepspeed_config
from trapezia.train.diagnostics import WATCHED_TOKENS, StepDiagnostics
from trapezia.train.distributed import DistContext
from trapezia.train.gradients import GradientBuffer, GradOrderTracker
from trapezia.train.loggers import Record
from trapezia.train.optim import build_optimizer, find_optimizer
from trapezia.train.schedule import split_batch

TORCH_LINEAR = torch.nn.functional.linear


@dataclass(frozen=True)
class Update:
    """The result of one step on one rank. Its tensors are still on the device."""

    loss: Tensor  # this rank's share of the global batch's mean loss
    grad_norm: Tensor | float  # before clipping
    applied: Tensor | bool  # false if the step was skipped as non-finite
    grad_order: tuple[str, ...] = ()  # the weights whose gradients ZeRO sent, which all ranks must agree on
    diagnostics: Record | None = None


class Engine:
    """Trains a model on one rank. It needs a config in which no setting is `auto`."""

    def __init__(self, model: LanguageModel, config: TrainConfig, dist: DistContext) -> None:
        self.model, self.dist, self.config = model, dist, config
        self.stage = int(config.deepspeed.zero_stage)
        self.micro, accumulation = split_batch(config.batch, dist.ranks.world_size)
        model.to(dist.device)
        self.carried = CarriedState(model, config, dist) if config.data.carry_state else None
        if config.compile:
            # Kernels for one shape are the fastest, and are the same ones whenever the run resumes.
            model.compile_blocks(dynamic=False if config.has_fixed_shapes else None)
        settings = build_deepspeed_config(
            config.deepspeed.settings,
            zero_stage=self.stage,
            micro=self.micro,
            accumulation=accumulation,
            clip=config.optimizer.clip,
            bf16=config.precision == "bf16",
        )
        self.inner = _init_deepspeed(model, config, settings)
        if self.stage == 0:
            self.inner.enable_backward_allreduce = False
            self._gradients = _make_gradient_buffer(model, settings["zero_optimization"])
        else:
            # Only ZeRO 1 without overlap waits for the last gradient, and sends them in the weights' order.
            in_order = self.stage > 1 or self.inner.zero_overlap_comm()
            self._grad_order = GradOrderTracker(model, in_order=in_order)

    def train_step(self, batch: Batch, targets: int, lr: float, *, diagnose: bool = False) -> Update:
        """Update the weights once, from this rank's share of a global batch that has `targets` targets."""
        for group in self.inner.optimizer.param_groups:
            group["lr"] = lr
        if self.carried is not None:
            self.carried.begin_step(batch)
        diagnostics = self._begin_diagnostics(batch) if diagnose else None
        step = self._data_parallel_step if self.stage == 0 else self._zero_step
        update = step(batch, max(targets, 1), diagnostics)
        return update if diagnostics is None else replace(update, diagnostics=diagnostics.finish())

    def _data_parallel_step(self, batch: Batch, targets: int, diagnostics: StepDiagnostics | None) -> Update:
        self._gradients.zero()
        *earlier, last = self._split(batch)
        losses = []
        for micro_batch in earlier:
            losses.append(self._backward(self.forward_loss(micro_batch)))
            self.inner.step()  # only counts the micro-batch
        self._gradients.reduce_during_backward()
        losses.append(self._backward(self.forward_loss(last)))
        norm = self._gradients.finish_reduction()
        if diagnostics is not None:
            diagnostics.before_update(targets)
        clip = self.config.optimizer.clip
        applied = self._gradients.clip_or_skip(self.inner.optimizer, norm, targets, clip)
        self.inner.step()
        return Update(torch.stack(losses).double().sum() / targets, norm / targets, applied)

    def _zero_step(self, batch: Batch, targets: int, diagnostics: StepDiagnostics | None) -> Update:
        losses = []
        for micro_batch in self._split(batch):
            loss = self.forward_loss(micro_batch) / targets
            losses.append(self._backward(loss, self.dist.ranks.world_size))  # ZeRO averages over the ranks
            if diagnostics is not None and len(losses) * self.micro >= len(batch):
                diagnostics.before_update()
            self.inner.step()  # updates the weights after the last micro-batch
        applied = self.inner.was_step_applied()
        grad_norm = self.inner.get_global_grad_norm() if applied else 0
        return Update(torch.stack(losses).sum(), grad_norm, applied, self._grad_order.pop())

    def forward_loss(self, micro_batch: Batch) -> Tensor:
        """Run the model on one micro-batch, and return the sum of the loss over its targets.

        In training, a carried state passes through it. Validation begins every row from a zero state.
        """
        carried = self.carried if torch.is_grad_enabled() else None
        output = self._forward(micro_batch, carried.take() if carried else None, final_state=bool(carried))
        if carried:
            carried.keep(output.state)
        assert output.loss is not None
        return output.loss

    def _forward(self, micro_batch: Batch, state: ModelState | None, *, final_state: bool) -> Output:
        batch, is_sharded = micro_batch, self.stage > 0 and self.dist.ranks.world_size > 1
        if is_sharded and batch.sizes is not None and batch.resets is None:
            # Another rank's rows may be packed with resets, for which a mixer may build another graph.
            batch = replace(batch, resets=np.zeros(batch.inputs.shape, bool))
        batch = batch.without_padding()
        return self.inner(
            self._to_device(batch.inputs),
            state,
            resets=None if batch.resets is None else self._to_device(batch.resets),
            targets=self._to_device(batch.targets),
            media=None if batch.media is None else Media(*map(self._to_device, batch.media)),
            final_state=final_state,
            grads_in_place=self.stage == 0 and torch.is_grad_enabled(),
        )

    @torch.no_grad()
    def _begin_diagnostics(self, batch: Batch) -> StepDiagnostics:
        """Watch the layers on the batch's first rows. All ranks do so, as ZeRO 3 needs."""
        diagnostics = StepDiagnostics(self.model, self.stage, self.dist.ranks)
        rows = min(math.ceil(WATCHED_TOKENS / batch.inputs.shape[1]), self.micro)
        with self._eval_mode(), diagnostics.watch_layers():
            self._forward(batch[:rows], self.carried.peek(rows) if self.carried else None, final_state=False)
        return diagnostics

    def _backward(self, loss: Tensor, scale: int = 1) -> Tensor:
        # A step is skipped only for a non-finite gradient. Zero times a non-finite loss makes it one.
        self.inner.backward(loss * (scale + 0 * loss.detach()), scale_wrt_gas=False)
        return loss.detach()

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> Tensor:
        """Return the loss summed over a batch's targets, for validation.

        Under ZeRO 3 every rank must run the same number of micro-batches.
        """
        with self._eval_mode():
            return torch.stack([self.forward_loss(part) for part in self._split(batch)]).double().sum()

    @torch.no_grad()
    def logits(self, inputs: np.ndarray) -> Tensor:
        """Return the logits, (batch, length, vocabulary), of token ids, (batch, length), for validation."""
        with self._eval_mode():
            return self.inner(self._to_device(inputs)).logits

    def snapshot(self, checkpoint: Path) -> Snapshot:
        """Copy all that belongs in a checkpoint, so that training can go on while it is written."""
        snapshot = engine_state.take_snapshot(self.inner, checkpoint, self.dist)
        if self.carried is not None:
            snapshot.files.update(self.carried.snapshot(checkpoint))
        return snapshot

    def load_state(self, checkpoint: Path) -> None:
        """Restore the weights, the optimiser and any carried state from a checkpoint."""
        if self.carried is not None:
            self.carried.load(checkpoint)
        engine_state.load_state(self.inner, checkpoint)

    def close(self) -> None:
        self.inner.destroy()
        torch.nn.functional.linear = TORCH_LINEAR  # ZeRO 3 replaces it for the whole process.

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        # Only a mixer that draws random numbers, as dropout does, acts differently in eval mode.
        self.model.train(self.config.model.mixer_spec.deterministic)
        try:
            # Validation's shapes vary, and compiling for each would take longer than validating.
            with torch.compiler.set_stance("force_eager") if self.config.compile else nullcontext():
                yield
        finally:
            self.model.train()

    def _split(self, batch: Batch) -> Iterator[Batch]:
        return (batch[start : start + self.micro] for start in range(0, len(batch), self.micro))

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.dist.device.type == "cuda":
            # A copy from pageable memory would wait for the GPU's queue to drain.
            return tensor.pin_memory().to(self.dist.device, non_blocking=True)
        return tensor


def _init_deepspeed(model: LanguageModel, config: TrainConfig, settings: dict[str, Any]) -> Any:
    # Without this list, DeepSpeed runs compilers to probe for every op. On a CPU it then builds this one
    # for a minute, and leaves its buffers in /dev/shm.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    deepspeed.logger.setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # by DeepSpeed
    optimizer = build_optimizer(model, config.optimizer)
    try:
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    except (ValueError, AssertionError, ImportError) as error:
        if not config.deepspeed.settings:
            raise
        cause = " ".join(str(error).split("[type=")[0].split())
        raise UserError(f"DeepSpeed refuses deepspeed.settings: {cause}") from error
    # DeepSpeed's own group would give up after 10 minutes, whatever the run's timeout.
    engine.data_parallel_group.set_timeout(config.deepspeed.collective_timeout)
    init_state = find_optimizer(config.optimizer).init_state
    if init_state is not None and config.deepspeed.zero_stage != 3:
        # Only now, since ZeRO has replaced the optimiser's weights with this rank's shards.
        for group in optimizer.param_groups:
            optimizer.state.update({held: init_state(held) for held in group["params"] if held.requires_grad})
    return engine


def _make_gradient_buffer(model: LanguageModel, settings: dict[str, Any]) -> GradientBuffer:
    """Send the blocks' gradients during the backward pass, and the embedding's and the head's after it."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    in_blocks = set(model.backbone.layers.parameters()) if settings["overlap_comm"] else set()
    early = [weight for weight in reversed(trained) if weight in in_blocks]
    late = [weight for weight in trained if weight not in in_blocks]
    return GradientBuffer(early, late, settings["reduce_bucket_size"], deepspeed.comm.all_reduce)
