"""The model and its optimiser inside DeepSpeed."""

import logging
import tempfile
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
from torch.utils._pytree import tree_map_only

from trapezia.data.batch import Batch
from trapezia.errors import UserError
from trapezia.models.initialise import list_decayed_weights as projections
from trapezia.models.language_model import LanguageModel
from trapezia.models.media import Media
from trapezia.train.config import OptimizerConfig, TrainConfig
from trapezia.train.data_parallel import GradientBuffer, clip_or_skip
from trapezia.train.deepspeed_settings import STATE, engine_settings
from trapezia.train.engine_state import MOMENTS, NAMES, SavedState, load_file, read_state
from trapezia.train.gradient_order import Arrivals
from trapezia.train.schedule import split_batch
from trapezia.train.team import Team

TORCH_LINEAR = torch.nn.functional.linear


@dataclass(frozen=True)
class Update:
    loss: Tensor  # this rank's share of the global batch's mean
    grad_norm: Tensor | float  # before clipping
    applied: Tensor | bool
    arrivals: tuple[str, ...]  # the weights whose gradients ZeRO sent, which all ranks must agree on


@dataclass(frozen=True)
class Snapshot:
    """A copy in the host's memory of what one rank has to save."""

    weights: dict[str, Tensor]  # on the first rank only
    files: dict[Path, Any]  # what DeepSpeed would write there


class Engine:
    def __init__(self, model: LanguageModel, config: TrainConfig, team: Team) -> None:
        """The config's `auto` settings have been resolved."""
        self.model, self.team, self.clip = model, team, config.optimizer.clip
        self.stage = int(config.deepspeed.zero_stage)
        self.micro, accumulation = split_batch(config.batch, team.ranks.world_size)
        settings = engine_settings(
            config.deepspeed.settings,
            zero_stage=self.stage,
            micro=self.micro,
            accumulation=accumulation,
            clip=config.optimizer.clip,
            bf16=config.precision == "bf16",
        )
        # Left to find out, DeepSpeed runs compilers to probe for every op. On a CPU it then builds this
        # one for a minute, and leaves its buffers in /dev/shm.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.logger.setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # by DeepSpeed
        model.to(team.device)
        if config.compile:
            # Kernels for one shape are the fastest, and are the same ones whenever the run resumes.
            model.compile_blocks(dynamic=False if config.has_fixed_shapes else None)
        self._compiled = bool(config.compile)
        try:
            optimizer = _adamw(model, config.optimizer)
            self.inner, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        except (ValueError, AssertionError, ImportError) as error:
            if not config.deepspeed.settings:
                raise
            cause = " ".join(str(error).split("[type=")[0].split())
            raise UserError(f"DeepSpeed refuses deepspeed.settings: {cause}") from error
        # DeepSpeed's own group would give up after 10 minutes, whatever the run's time-out.
        self.inner.data_parallel_group.set_timeout(config.deepspeed.collective_timeout)
        if self.stage < 3:
            self._create_moments()
        self._gradients: GradientBuffer | None = None
        if self.stage == 0:
            self.inner.enable_backward_allreduce = False
            self._gradients = _gradient_buffer(model, settings["zero_optimization"])
        else:
            # Only ZeRO 1 without overlap waits for the last gradient, and sends them in the weights' order.
            self._arrivals = Arrivals(model, in_order=self.stage > 1 or self.inner.zero_overlap_comm())

    def train_step(self, batch: Batch, targets: int, rate: float) -> Update:
        """One update from this rank's share of a global batch that has `targets` targets in all."""
        for group in self.inner.optimizer.param_groups:
            group["lr"] = rate
        if self._gradients is None:
            return self._sharded_step(batch, max(targets, 1))
        return self._replicated_step(batch, max(targets, 1), self._gradients)

    def _replicated_step(self, batch: Batch, targets: int, gradients: GradientBuffer) -> Update:
        gradients.zero()
        *earlier, last = self._passes(batch)
        losses = []
        for micro_batch in earlier:
            losses.append(self._backward(self._summed_loss(micro_batch), 1))
            self.inner.step()  # only counts the micro-batch
        gradients.reduce_during_backward()
        losses.append(self._backward(self._summed_loss(last), 1))
        norm = gradients.finish_reduction()
        applied = clip_or_skip(self.inner.optimizer, norm, targets, self.clip)
        self.inner.step()
        return Update(torch.stack(losses).double().sum() / targets, norm / targets, applied, ())

    def _sharded_step(self, batch: Batch, targets: int) -> Update:
        shares = []
        for micro_batch in self._passes(batch):
            # ZeRO averages over the ranks.
            shares.append(
                self._backward(self._summed_loss(micro_batch) / targets, self.team.ranks.world_size)
            )
            self.inner.step()
        applied = self.inner.was_step_applied()
        grad_norm = self.inner.get_global_grad_norm() if applied else 0
        return Update(torch.stack(shares).sum(), grad_norm, applied, self._arrivals.take())

    def _backward(self, loss: Tensor, scale: int) -> Tensor:
        # A step is skipped only for a non-finite gradient. Zero times a non-finite loss makes it so.
        self.inner.backward(loss * (scale + 0 * loss.detach()), scale_wrt_gas=False)
        return loss.detach()

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> Tensor:
        """Under ZeRO 3 all ranks must make equally many passes."""
        with self._evaluating():
            return torch.stack([self._summed_loss(part) for part in self._passes(batch)]).double().sum()

    @torch.no_grad()
    def logits(self, inputs: np.ndarray) -> Tensor:
        with self._evaluating():
            return self.inner(self._to_device(inputs)).logits

    def snapshot(self, checkpoint: Path) -> Snapshot:
        """Copy all that belongs in a checkpoint, so that training can go on while it is written."""
        self.team.first(lambda: (checkpoint / STATE).mkdir(parents=True))
        copies: dict[tuple[Any, ...], Tensor] = {}  # The weights appear twice, and a tied one four times.
        files: dict[Path, Any] = {}

        def copy(tensor: Tensor) -> Tensor:
            key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if key not in copies:
                copies[key] = tensor.detach().to("cpu", copy=True)
                originals.append(tensor)  # so that its address is not used again
            return copies[key]

        def keep(state_dict: dict[str, Any], path: str) -> None:
            state_dict.pop("ds_config", None)  # It may hold a monitor's secret, and nothing reads it.
            files[Path(path)] = tree_map_only(Tensor, copy, state_dict)

        originals: list[Tensor] = []
        names = {weight: name for name, weight in self.model.named_parameters()}
        groups = self.inner.optimizer.param_groups if self.stage == 0 else []
        listed = {NAMES: [names[weight] for group in groups for weight in group["params"]]}
        self.inner.checkpoint_engine.save = keep
        self.inner._copy_recovery_script = lambda _folder: None  # model.safetensors has the weights
        try:
            self.inner.save_checkpoint(str(checkpoint), STATE, listed, save_latest=False)
        finally:
            del self.inner.checkpoint_engine.save  # which would keep the copies alive
        weights = {}
        # A user's mixer may have buffers, or tied weights.
        for name, weight in self.model.state_dict(keep_vars=True).items():
            with deepspeed.zero.GatheredParameters(weight, enabled=self.stage == 3):
                if self.team.ranks.is_first:
                    weights[name] = weight.detach().to("cpu", copy=True) if self.stage == 3 else copy(weight)
        return Snapshot(weights, files)

    def load_state(self, checkpoint: Path) -> None:
        """Stages 0, 1 and 2 read each other's state, from any number of ranks. Stage 3 reads only its own."""
        if self.stage < 3:
            self._restore(read_state(checkpoint / STATE))
            return
        self.inner.checkpoint_engine.load = load_file
        with _plainly_named(checkpoint) as alias:
            loaded, _ = self.inner.load_checkpoint(str(alias), STATE)
        if loaded is None:
            raise RuntimeError(f"DeepSpeed loaded nothing from {checkpoint / STATE}.")

    def _create_moments(self) -> None:
        """AdamW would wait for its first update, and the second step would then need more memory."""
        adamw = self.inner.basic_optimizer
        for group in adamw.param_groups:
            for held in filter(lambda weight: weight.requires_grad, group["params"]):
                moments = {kind: torch.zeros_like(held) for kind in MOMENTS}
                adamw.state[held] = {"step": torch.zeros((), device=held.device), **moments}

    @torch.no_grad()
    def _restore(self, saved: SavedState) -> None:
        self.model.load_state_dict(saved.weights)
        if self.stage > 0:
            self.inner.optimizer.refresh_fp32_params()
        adamw = self.inner.basic_optimizer
        for state in adamw.state.values():
            state["step"].fill_(saved.updates)
        for name, weight in self.model.named_parameters():
            # The optimiser holds each weight whole, or under ZeRO one stretch of a group's weights.
            held, here, there = weight, slice(None), slice(None)
            mapping = getattr(weight, "_hp_mapping", None)
            if name not in saved.pieces or (self.stage > 0 and mapping is None):
                continue
            if mapping is not None:
                [held] = adamw.param_groups[mapping.param_group_index]["params"]
                places = mapping.hp_fragment_address, mapping.lp_fragment_address
                here, there = (slice(place.start, place.start + place.numel) for place in places)
            for kind in MOMENTS:
                adamw.state[held][kind].view(-1)[here] = saved.moment(name, kind)[there]

    def close(self) -> None:
        self.inner.destroy()
        torch.nn.functional.linear = TORCH_LINEAR  # ZeRO 3 replaces it for the whole process

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Only a user's mixer may act otherwise in training, as dropout does.
        self.model.train(not self.model.config.has_own_mixer)
        try:
            # Validation's shapes vary, and compiling for each would take longer than it does.
            with torch.compiler.set_stance("force_eager") if self._compiled else nullcontext():
                yield
        finally:
            self.model.train()

    def _passes(self, batch: Batch) -> Iterator[Batch]:
        return (batch[start : start + self.micro] for start in range(0, len(batch), self.micro))

    def _summed_loss(self, batch: Batch) -> Tensor:
        if batch.sizes is not None and batch.resets is None and self.team.ranks.world_size > 1 and self.stage:
            # Another rank's rows may need joining, and a mixer may build another graph for resets.
            batch = replace(batch, resets=np.zeros(batch.inputs.shape, bool))
        batch = batch.without_padding()
        resets = None if batch.resets is None else self._to_device(batch.resets)
        media = None if batch.media is None else Media(*map(self._to_device, batch.media))
        return self.inner(
            self._to_device(batch.inputs),
            resets=resets,
            targets=self._to_device(batch.targets),
            media=media,
            final_state=False,
            grads_in_place=self.stage == 0 and torch.is_grad_enabled(),
        ).loss

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.team.device.type == "cuda":
            # A copy from pageable memory would wait for the GPU's queue to drain.
            return tensor.pin_memory().to(self.team.device, non_blocking=True)
        return tensor


def _gradient_buffer(model: LanguageModel, settings: dict[str, Any]) -> GradientBuffer:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    in_blocks = set(model.backbone.layers.parameters()) if settings["overlap_comm"] else set()
    early = [weight for weight in reversed(trained) if weight in in_blocks]
    late = [weight for weight in trained if weight not in in_blocks]
    return GradientBuffer(early, late, settings["reduce_bucket_size"])


def _adamw(model: LanguageModel, config: OptimizerConfig) -> torch.optim.AdamW:
    named = projections(model)
    decays = {
        weight: name in named if config.decayed == "projections" else weight.ndim >= 2
        for name, weight in model.named_parameters()
    }
    groups = [
        {
            "params": [weight for weight in decays if decays[weight] == decayed],
            "weight_decay": config.weight_decay if decayed else 0.0,
        }
        for decayed in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """DeepSpeed finds its files by glob, which misreads a path such as runs/lr[0.1]."""
    with tempfile.TemporaryDirectory() as scratch:
        alias = Path(scratch, "checkpoint")
        alias.symlink_to(folder.absolute())
        yield alias
