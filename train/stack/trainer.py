"""Train a stack: runs that differ only in seed and learning rate, in one process and in step with each other.

Each run gets the batches, the updates and the folder that `trapezia train` would give it, up to rounding, and
either command continues what the other began.
"""

import math
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trapezia.console import log, progress, warn
from trapezia.data.batch import NO_LOSS, Batch
from trapezia.data.state_tracking import TaskBatches, draw_held_out
from trapezia.errors import UserError
from trapezia.eval.tracking import BLOCK_SAMPLES, METRIC, are_correct
from trapezia.kernels.cpu.library import find_build_error
from trapezia.lock import lock_folder
from trapezia.ranks import current_ranks
from trapezia.stopping import Stopped, StopRequest, save_on_ctrl_c, stop_with_launcher
from trapezia.train.checkpoints import Checkpoints, Snapshot
from trapezia.train.config import DiagnosticsConfig, TrainConfig, with_absolute_paths
from trapezia.train.deepspeed_settings import MODEL_FILE, NAMES, STATE_FOLDER
from trapezia.train.distributed import DistContext
from trapezia.train.feed import apply_data_order, open_task
from trapezia.train.hardware import choose_device
from trapezia.train.launch import build_initial_model, explain_shortages
from trapezia.train.loggers import MetricsLog, Record, finite_or_none, truncate_metrics
from trapezia.train.optim import split_by_decay
from trapezia.train.provenance import read_previous_run, record_attempt, record_finish
from trapezia.train.resolve import Hardware, check_run, resolve_config
from trapezia.train.schedule import learning_rate, saves_at, validates_at
from trapezia.train.stack.deep import split_deep
from trapezia.train.stack.limits import check_stack, is_deep
from trapezia.train.stack.shortcut import Part, split_shallow

STACK_RUNS = 32  # More are trained as several stacks in turn, since they would gain no speed.


def train_stack(configs: Sequence[TrainConfig], stop: StopRequest | None = None) -> None:
    """Train the runs to their last step, and resume those that their folders already hold.

    A run that diverges is recorded as such, and the others go on.

    Args:
        configs: The runs, which may differ only in `limits.VARYING_KEYS`.
        stop: Is polled after each step. When it asks for a stop, all runs save and `Stopped` is raised.
    """
    configs, stop = list(map(with_absolute_paths, configs)), stop or StopRequest()
    check_stack(configs)
    if current_ranks().world_size > 1:
        raise UserError("A stack trains in one process.", "Start it without a launcher.")
    if problem := find_build_error():
        hint = "`trapezia train` needs no compiler, nor does a study under --set stack=false."
        raise UserError(f"A stack needs the cpu backend: {problem}.", hint)
    for config in configs:  # A folder that holds another run is refused before any other is written.
        check_run(replace(config, loggers=()))
    dist = DistContext(current_ranks(), choose_device("cpu"))
    for start in range(0, len(configs), STACK_RUNS):
        with ExitStack() as stack, explain_shortages(configs[start]), stop_with_launcher(stop):
            opened = [_open_run(config, dist, stack) for config in configs[start : start + STACK_RUNS]]
            if runs := list(filter(None, opened)):
                with save_on_ctrl_c(stop):
                    _Stack(runs).train(stop)


def split_batches(config: TrainConfig, batches: Sequence[Batch], *, every_prefix: bool) -> Iterator[Part]:
    """Split one batch for each run into parts, by the shortcut that covers the config."""
    if is_deep(config):
        return split_deep(config.model, batches)
    return split_shallow(config.model, batches, every_prefix=every_prefix)


@dataclass(eq=False)
class _Run:
    """One run of a stack: its files, and its weights and Adam's moments."""

    config: TrainConfig
    batches: TaskBatches
    checkpoints: Checkpoints
    metrics: MetricsLog
    step: int  # the last that it has taken
    skipped: int  # the non-finite steps in a row up to that one
    shapes: dict[str, torch.Size]  # of its weights, in their order in `state`
    decayed: int  # So many of its first numbers have weight decay.
    state: Tensor  # (3, parameters): the weights, and the two moments
    updates: Tensor  # how many Adam has made
    has_diverged: bool = False

    def name_parts(self, flat: Tensor) -> dict[str, Tensor]:
        """Split (..., parameters) into the model's weights."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()], -1)
        named = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(*flat.shape[:-1], *shape) for (name, shape), part in named}

    def take_step(self, loss: float, grad: Tensor, norm: float) -> Record:
        """Apply the next step's gradient if it is finite, and begin that step's record."""
        self.step += 1
        lr = learning_rate(self.config.optimizer, self.step, self.config.steps)
        tokens = self.batches.tokens_through(self.step)
        record: Record = {"step": self.step, "tokens": tokens, "loss": finite_or_none(loss), "lr": lr}
        if not math.isfinite(loss + norm):
            self.skipped += 1
            return record | {"grad_norm": None, "skipped": True}
        self.skipped = 0
        self._update(grad, norm, lr)
        return record | {"grad_norm": norm}

    def _update(self, grad: Tensor, norm: float, lr: float) -> None:
        """Clip the gradient, and take a step with the kernel that torch's fused AdamW calls."""
        optimizer = self.config.optimizer
        if 0 < optimizer.clip < norm:
            grad *= optimizer.clip / norm
        self.updates += 1
        groups = (slice(self.decayed), optimizer.weight_decay), (slice(self.decayed, None), 0.0)
        for group, weight_decay in groups:
            weights, first, second = self.state[:, group].unbind()
            torch._fused_adamw_(
                *([weights], [grad[group]], [first], [second], [], [self.updates]),
                lr=lr,
                beta1=optimizer.betas[0],
                beta2=optimizer.betas[1],
                weight_decay=weight_decay,
                eps=optimizer.eps,
                amsgrad=False,
                maximize=False,
            )

    def snapshot(self, checkpoint: Path) -> Snapshot:
        """Copy the state in the layout of ZeRO stage 0, from which `trapezia train` resumes."""
        (checkpoint / STATE_FOLDER).mkdir(parents=True)
        weights, first, second = (
            {name: part.clone() for name, part in self.name_parts(flat).items()} for flat in self.state
        )
        state = {
            index: {"step": self.updates.clone(), "exp_avg": first[name], "exp_avg_sq": second[name]}
            for index, name in enumerate(self.shapes)
        }
        if self.config.model.tie_embeddings:
            weights["lm_head.weight"] = weights["backbone.embedding.weight"]
        saved = {"module": weights, "optimizer": {"state": state, "param_groups": []}, NAMES: [*self.shapes]}
        return Snapshot(weights, {checkpoint / STATE_FOLDER / MODEL_FILE: saved})

    def load_state(self, checkpoint: Path) -> None:
        from trapezia.train.engine_state import read_state  # It imports DeepSpeed, which is slow.

        saved = read_state(checkpoint / STATE_FOLDER)
        for name, (weight, first, second) in self.name_parts(self.state).items():
            weight.copy_(saved.weights[name])
            if name not in saved.pieces:  # The ordinary loop has skipped every step so far.
                continue
            moments = saved.read_optimizer_state(name)
            first.copy_(moments["exp_avg"])
            second.copy_(moments["exp_avg_sq"])
            self.updates.fill_(moments["step"])


def _open_run(config: TrainConfig, dist: DistContext, stack: ExitStack) -> _Run | None:
    """Lock a run's folder and load its latest state. Returns None if it has finished or diverged."""
    folder, feed = config.run_folder, open_task(config)
    lock = stack.enter_context(lock_folder(folder.path))
    previous = read_previous_run(folder)
    config = replace(config, backend="cpu", compile=False, loggers=(), diagnostics=DiagnosticsConfig(every=0))
    config = replace(config, deepspeed=replace(config.deepspeed, zero_stage=0))
    config = resolve_config(config, feed, previous, Hardware("cpu", 1, math.inf))
    check_stack([config])  # It may have inherited bf16.
    if previous and folder.diverged.is_file():
        return None
    checkpoints = stack.enter_context(closing(Checkpoints(folder, config, dist, lock, feed.tokenizer)))
    start = checkpoints.latest_valid_step()
    if start == config.steps and folder.finished.is_file():
        log(f"{folder.path} is already finished.")
        return None
    if start:
        checkpoints.check_layout(folder.checkpoint(start))
    for marker in (folder.finished, folder.diverged):
        marker.unlink(missing_ok=True)
    feed = apply_data_order(feed, config, None)
    checkpoints.data_order = feed.order
    facts = {
        "from_step": start,
        "ranks": 1,
        "hosts": [socket.gethostname()],
        "device": "cpu",
        "stacked": True,
    }
    record_attempt(folder, config, feed, previous, facts)
    skipped = truncate_metrics(folder, start)
    metrics = stack.enter_context(MetricsLog(folder, start + 1, (), writes=True))

    model = build_initial_model(config, feed.tokenizer, is_resumed=start > 0)
    decayed, others = split_by_decay(model, config.optimizer)
    shapes = {name: weight.shape for name, weight in (decayed | others).items()}
    flat = torch.cat([weight.detach().flatten() for weight in (decayed | others).values()])
    state = torch.stack([flat, *torch.zeros(2, len(flat))])
    count = sum(weight.numel() for weight in decayed.values())
    assert isinstance(feed.batches, TaskBatches)
    run = _Run(
        config, feed.batches, checkpoints, metrics, start, skipped, shapes, count, state, torch.zeros(())
    )
    if start:
        run.load_state(folder.checkpoint(start))
    return run


class _Stack:
    """Runs whose states are rows of one tensor. One that is ahead of the others waits for them."""

    def __init__(self, runs: Sequence[_Run]) -> None:
        self.runs, self.config = runs, runs[0].config
        states = torch.stack([run.state for run in runs], 1)
        for run, state in zip(runs, states.unbind(1), strict=True):
            run.state = state
        self.weights = states[0]  # (runs, parameters)
        self.validation = self._draw_validation()

    def train(self, stop: StopRequest) -> None:
        config, start = self.config, min(run.step for run in self.runs)
        log(f"Training a stack of {len(self.runs)} from step {start:,} of {config.steps:,}.")
        with progress("train", config.steps, start) as bar:
            for step in range(start + 1, config.steps + 1):
                if all(run.has_diverged for run in self.runs):
                    break
                records = self._train_step(step)
                reason = stop.reason() or ("stop_at" if step == config.stop_at else None)
                should_stop = bool(reason) and step < config.steps
                for run, record in records.items():
                    self._record(run, record, should_stop=should_stop)
                bar.advance()
                if should_stop:
                    raise Stopped(
                        f"Stopped by {reason} at step {step:,} of {config.steps:,}, which is saved."
                    )
        for run in self.runs:
            if not run.has_diverged:
                record_finish(run.config.run_folder, run.config, {})
            if reason := run.config.run_folder.divergence():
                warn(f"{run.config.run_dir} has diverged. {reason}")

    def _train_step(self, step: int) -> dict[_Run, Record]:
        """Update the runs that are due this step, validate them if it is time, and give their records."""
        config, started = self.config, time.perf_counter()
        sources = {run.config.seed: run.batches for run in self.runs}
        drawn = {seed: source.draw_step(step - 1) for seed, source in sources.items()}
        batches = [drawn[run.config.seed] for run in self.runs]
        parts = list(split_batches(config, batches, every_prefix=config.task.supervision == "every"))
        losses, grads = self._differentiate(parts)

        # In pieces, because torch's norm of one long fp32 vector drifts.
        norms = torch.stack([piece.norm(dim=1) for piece in grads.split(2**16, 1)]).norm(dim=0)
        figures = zip(self.runs, losses.tolist(), grads, norms.tolist(), strict=True)
        records = {
            run: run.take_step(loss, grad, norm)
            for run, loss, grad, norm in figures
            if run.step < step and not run.has_diverged
        }
        seconds = time.perf_counter() - started
        for run, record in records.items():
            speed = (record["tokens"] - run.batches.tokens_through(step - 1)) / seconds
            record |= {"tokens_per_second": speed, "seconds": seconds, "time": time.time()}
        if validates_at(config, step):
            for run, score in zip(self.runs, self._validate(), strict=True):
                if run in records:
                    records[run][METRIC] = score
        return records

    def _record(self, run: _Run, record: Record, *, should_stop: bool) -> None:
        """Write a step's record, and then the run's checkpoint if one is due."""
        checkpoints, step = run.checkpoints, record["step"]
        is_best = checkpoints.mark_best(record)
        run.metrics.append(record)
        is_due = saves_at(run.config, step) or checkpoints.is_overdue() or run.metrics.error is not None
        if run.skipped >= run.config.optimizer.max_skipped:
            reason = f"The {run.skipped} steps up to {step:,} were all non-finite."
        elif not (is_best or is_due or should_stop):
            return
        elif not run.state[0].isfinite().all():
            reason = f"The weights of step {step:,} are not finite, so they were not saved."
        else:
            checkpoints.begin_save(run, run.metrics, step)
            checkpoints.finish_save()
            if not run.skipped:
                checkpoints.prune()
            return
        checkpoints.record_divergence(step, reason)
        run.has_diverged = True

    def _differentiate(self, parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
        """Give each run's mean loss and its gradient."""
        targets, losses = torch.zeros(2, len(self.runs))
        for part in parts:
            targets[part.runs] += (part.answers != NO_LOSS).sum(1)
        grads = torch.zeros_like(self.weights)
        for part in parts:
            weights = self.weights[part.runs].requires_grad_()
            logits = part.compute_logits(self.runs[0].name_parts(weights))
            shares = cross_entropy(logits, part.answers, reduction="none").sum(1) / targets[part.runs]
            grads[part.runs] += torch.autograd.grad(shares.sum(), weights)[0]
            losses[part.runs] += shares.detach()
        return losses, grads

    def _draw_validation(self) -> list[Part]:
        settings, task = self.config.task, self.runs[0].batches.task
        blocks = range(math.ceil(settings.validation_samples / BLOCK_SAMPLES))
        drawn = [draw_held_out(task, "validation", settings.test_length, n, BLOCK_SAMPLES) for n in blocks]
        inputs, answers = (
            np.concatenate(part)[: settings.validation_samples] for part in zip(*drawn, strict=True)
        )
        targets = np.broadcast_to(answers[:, None], inputs.shape)
        whole = Batch(inputs, targets, sizes=np.full(len(inputs), inputs.shape[1]))
        return list(split_batches(self.config, [whole] * len(self.runs), every_prefix=False))

    def _validate(self) -> list[float]:
        task, correct = self.runs[0].batches.task, np.zeros(len(self.runs), int)
        for part in self.validation:
            logits = part.compute_logits(self.runs[0].name_parts(self.weights[part.runs]))
            correct[part.runs] += [sum(are_correct(task, own.T, part.answers[0].numpy())) for own in logits]
        return [task.scaled_accuracy(n / self.config.task.validation_samples) for n in correct.tolist()]
