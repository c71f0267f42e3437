"""The model and its optimiser inside DeepSpeed. No other module touches DeepSpeed."""

import io
import logging
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
from torch import Tensor

from trapezia.data.batch import Batch
from trapezia.errors import UserError
from trapezia.files import sync
from trapezia.models.initialise import projections
from trapezia.models.language_model import LanguageModel
from trapezia.models.media import Media
from trapezia.models.weights import save_pickled
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import STATE, engine_settings
from trapezia.train.gradient_order import Arrivals
from trapezia.train.schedule import split_batch
from trapezia.train.sections import OptimizerConfig
from trapezia.train.team import Team

TORCH_LINEAR = torch.nn.functional.linear


@dataclass(frozen=True)
class Update:
    loss: Tensor  # this rank's share of the global batch's mean
    grad_norm: Tensor | float  # before clipping
    applied: bool
    arrivals: tuple[str, ...]  # the weights whose gradients were sent, which all ranks must agree on


class Engine:
    def __init__(self, model: LanguageModel, config: TrainConfig, team: Team, *, universal: bool) -> None:
        """`universal` says that the state to be loaded will be a converted one."""
        self.model, self.team = model, team
        self.micro, accumulation = split_batch(config.batch, team.ranks.world_size)
        settings = engine_settings(
            config.deepspeed.settings,
            zero_stage=config.deepspeed.zero_stage,
            micro=self.micro,
            accumulation=accumulation,
            clip=config.optimizer.clip,
            bf16=config.precision == "bf16",
        )
        settings["checkpoint"] = {"load_universal": universal}
        # Left to find out, DeepSpeed runs compilers to probe for every op. On a CPU it then builds this
        # one for a minute, and leaves its buffers in /dev/shm.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.logger.setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # by DeepSpeed
        model.to(team.device)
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
        # Only ZeRO 1 without overlap waits for the last gradient, and then sends them in the weights' order.
        in_order = config.deepspeed.zero_stage > 1 or self.inner.zero_overlap_comm()
        self._arrivals = Arrivals(model, in_order=in_order)

    def train_step(self, batch: Batch, targets: int, rate: float) -> Update:
        """One update from this rank's share of a global batch that has `targets` targets in all."""
        for group in self.inner.optimizer.param_groups:
            group["lr"] = rate
        shares = []
        for micro_batch in self._passes(batch):
            share = self._summed_loss(micro_batch) / max(targets, 1)
            shares.append(share.detach())
            # DeepSpeed averages over the ranks, and skips a step only for a non-finite gradient.
            # Zero times a non-finite loss makes it so.
            weight = self.team.ranks.world_size + 0 * shares[-1]
            self.inner.backward(share * weight, scale_wrt_gas=False)
            self.inner.step()
        applied = self.inner.was_step_applied()
        grad_norm = self.inner.get_global_grad_norm() if applied else 0
        return Update(torch.stack(shares).sum(), grad_norm, applied, self._arrivals.take())

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> Tensor:
        """Under ZeRO 3 all ranks must make equally many passes."""
        with self._evaluating():
            return torch.stack([self._summed_loss(part) for part in self._passes(batch)]).double().sum()

    @torch.no_grad()
    def logits(self, inputs: np.ndarray) -> Tensor:
        with self._evaluating():
            return self.inner(self._to_device(inputs)).logits

    def weights(self) -> dict[str, Tensor]:
        """The whole weights, on the first rank at least. All ranks call it."""
        stored = self.model.state_dict(keep_vars=True)  # a user's mixer may have buffers, or tied weights
        if not self.inner.zero_optimization_partition_weights():
            return {name: weight.detach() for name, weight in stored.items()}
        weights = {}
        for name, weight in stored.items():
            with deepspeed.zero.GatheredParameters(weight):
                if self.team.ranks.is_first:
                    weights[name] = weight.detach().to("cpu", copy=True)
        return weights

    def save_state(self, checkpoint: Path) -> list[Path]:
        """Write this rank's files into `checkpoint / STATE`, flush them and list them."""
        self.team.first(lambda: (checkpoint / STATE).mkdir(parents=True))
        written: list[Path] = []
        faults: list[OSError] = []

        def write(state_dict: Any, path: str) -> None:
            # Raising here would leave the other ranks at DeepSpeed's next barrier.
            try:
                save_pickled(state_dict, Path(path))
                sync(Path(path))
                written.append(Path(path))
            except OSError as error:
                faults.append(error)

        self.inner.checkpoint_engine.save = write
        self.inner._copy_recovery_script = lambda _folder: None  # model.safetensors has the weights
        self.inner.save_checkpoint(str(checkpoint), STATE, save_latest=False)
        if faults:
            raise faults[0]
        return written

    def load_state(self, checkpoint: Path) -> None:
        with _plainly_named(checkpoint) as alias:
            loaded, _ = self.inner.load_checkpoint(str(alias), STATE)
        if loaded is None:
            raise RuntimeError(f"DeepSpeed loaded nothing from {checkpoint / STATE}.")

    @staticmethod
    def convert_state(checkpoint: Path, converted: Path) -> None:
        """Rewrite a ZeRO 1 or 2 state so that any number of ranks can load it."""
        from deepspeed.checkpoint import ds_to_universal

        converted.mkdir()
        chatter = io.StringIO()
        with (
            _plainly_named(checkpoint) as source,
            _plainly_named(converted) as target,
            redirect_stdout(chatter),
            redirect_stderr(chatter),
        ):
            # More than one worker would fork a process that holds CUDA and threads.
            options = Namespace(
                input_folder=str(source / STATE),
                output_folder=str(target / STATE),
                num_extract_workers=1,
                num_merge_workers=1,
                keep_temp_folder=False,
                strict=True,
                inject_missing_state=True,
            )
            try:
                ds_to_universal.main(options)
            except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
                raise UserError(
                    f"{checkpoint} could not be converted ({str(error).splitlines()[0]}). It is intact. "
                    "Check that its disk has room for two more checkpoints."
                ) from error

    def close(self) -> None:
        self.inner.destroy()
        torch.nn.functional.linear = TORCH_LINEAR  # ZeRO 3 replaces it for the whole process

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Only a user's mixer may act otherwise in training, as dropout does."""
        self.model.train(not self.model.config.has_own_mixer)
        try:
            yield
        finally:
            self.model.train()

    def _passes(self, batch: Batch) -> Iterator[Batch]:
        return (batch[start : start + self.micro] for start in range(0, len(batch), self.micro))

    def _summed_loss(self, batch: Batch) -> Tensor:
        if batch.sizes is not None and batch.resets is None and self.team.ranks.world_size > 1:
            # Another rank's rows may need joining, and a mixer may build another graph for resets.
            batch = replace(batch, resets=np.zeros(batch.inputs.shape, bool))
        batch = batch.without_padding()
        resets = None if batch.resets is None else self._to_device(batch.resets)
        media = None if batch.media is None else Media(*map(self._to_device, batch.media))
        return self.inner(
            self._to_device(batch.inputs), resets=resets, targets=self._to_device(batch.targets), media=media
        ).loss

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.team.device.type == "cuda":
            # A copy from pageable memory would wait for the GPU's queue to drain.
            return tensor.pin_memory().to(self.team.device, non_blocking=True)
        return tensor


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
