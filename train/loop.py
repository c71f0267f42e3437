"""The training loop, for text, media and synthetic tasks alike.

Every rank runs it. The ranks exchange their figures once a step, and each decides from those shared figures
alone whether to save or stop, so they always take the same branch.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from trapezia.console import log, progress, warn
from trapezia.data.batch import Batch, rank_indices, read_ahead, step_indices
from trapezia.models.costs import training_flops_per_token
from trapezia.stopping import Stopped, StopRequest
from trapezia.train.gradients import GradOrderMismatch, hash_grad_order
from trapezia.train.hardware import read_peak_memory
from trapezia.train.loggers import Record, finite_or_none, probe_curves
from trapezia.train.schedule import diagnoses_at, learning_rate, saves_at, tokens_through, validates_at

if TYPE_CHECKING:
    from trapezia.train.checkpoints import Checkpoints
    from trapezia.train.config import TrainConfig
    from trapezia.train.distributed import DistContext, Watchdog
    from trapezia.train.engine import Engine
    from trapezia.train.feed import Feed
    from trapezia.train.loggers import MetricsLog
    from trapezia.train.probe import Probe


class Flags(NamedTuple):
    """Conditions that are true for all ranks if they hold on any one."""

    stop: bool  # A signal has arrived, or the time limit is near.
    save: bool  # The last checkpoint is too old, this step is the best, or the metrics could not be written.
    busy: bool  # A background thread is still writing a checkpoint, or reading one for the probe.


@dataclass
class Loop:
    config: TrainConfig
    dist: DistContext
    feed: Feed
    engine: Engine
    checkpoints: Checkpoints
    metrics: MetricsLog
    probe: Probe | None
    watchdog: Watchdog
    stop: StopRequest
    peak_flops: float  # of all ranks together
    # How long the latest validation, save and probe each held up training.
    pause_seconds: dict[str, float] = field(default_factory=dict)
    _last_record_time: float = 0.0
    _step_to_probe: int | None = None

    def __post_init__(self) -> None:
        self._flops_per_token = training_flops_per_token(self.config.model, self.config.context)

    def run(self, start: int, skipped: int) -> None:
        """Train from step `start` to the end, or raise `Stopped` after a save.

        `skipped` counts the non-finite steps in a row that led up to `start`.
        """
        config, ranks = self.config, self.dist.ranks
        samples = (
            rank_indices(index, config.batch.size, ranks.rank, ranks.world_size)
            for index in range(start, config.steps)
        )
        compiling_steps = 2 if config.data.carry_state else 1  # one from a zero state, and one from another
        self._probe_remaining()
        self._last_record_time = time.perf_counter()
        with (
            read_ahead(self.feed.batches.batch, samples) as batches,
            progress("train", config.steps, start) as bar,
        ):
            for step in range(start + 1, config.steps + 1):
                self.watchdog.expect(f"step {step:,}", slow=step <= start + compiling_steps)
                record, flags = self.train_step(step, *next(batches))
                skipped = skipped + 1 if record.get("skipped") else 0

                self.watchdog.expect(f"validating and saving step {step:,}", slow=True)
                if validates_at(config, step):
                    record |= self.validate(step)
                    flags = flags._replace(save=self.checkpoints.mark_best(record) or flags.save)
                self.metrics.append(record)
                bar.advance(note=_format_progress(record))
                self.save_or_stop(step, flags, skipped)
        self._finish(skipped)

    def train_step(self, step: int, batch: Batch, data_wait: float) -> tuple[Record, Flags]:
        """Update the weights from this rank's share of the batch, and exchange the step's figures."""
        config = self.config
        lr = learning_rate(config.optimizer, step, config.steps)
        # The loss is a mean over the targets of all ranks. Each rank counts them without a collective.
        targets = self.feed.batches.target_count(step_indices(step - 1, config.batch.size))
        if not config.model.mixer_spec.deterministic:  # A resumed run must draw the same random numbers.
            torch.manual_seed(zlib.crc32(f"{config.seed}/{step}/{self.dist.ranks.rank}".encode()))

        update = self.engine.train_step(batch, targets, lr, diagnose=diagnoses_at(config, step))

        # This is the step's only read from the device.
        by_rank = self.dist.all_gather_scalars(
            loss=update.loss,
            grad_norm=update.grad_norm,
            applied=update.applied,
            data_wait=data_wait,
            memory=read_peak_memory(self.dist.device),
            stop=self.stop.reason() is not None,
            save=self.checkpoints.is_overdue() or self.metrics.error is not None,
            busy=self.checkpoints.is_writing() or (self.probe is not None and self.probe.is_reading()),
            grad_order=hash_grad_order(update.grad_order),
        )
        if len(set(by_rank["grad_order"])) > 1:
            raise GradOrderMismatch.between(self.dist.all_gather(update.grad_order), step)
        if self.engine.carried is not None and not all(by_rank["applied"]):
            self.engine.carried.clear()  # A state that is not finite would spoil every later step.
        if update.diagnostics is not None:
            self.metrics.append_diagnostics({"step": step, **update.diagnostics})
        return self._make_record(step, lr, by_rank), Flags(*(any(by_rank[name]) for name in Flags._fields))

    def validate(self, step: int) -> Record:
        """Run the feed's validation, and return its figures for the step's record."""
        if self.feed.validate is None:
            return {}
        with self._time_pause("validation"):
            figures = self.feed.validate(self.engine)
        shown = (f"{name.replace('_', ' ')} {value:,.3f}" for name, value in figures.items())
        log(f"Step {step:,}: {', '.join(shown)}")
        return {name: finite_or_none(value) for name, value in figures.items()}

    def save_or_stop(self, step: int, flags: Flags, skipped: int) -> None:
        """Finish the last save, begin another if one is due, and end the run if it must stop."""
        config = self.config
        should_stop = step < config.steps and (flags.stop or step == config.stop_at)
        should_save = should_stop or flags.save or saves_at(config, step)

        if should_save or skipped or not flags.busy:
            saved_step = self.checkpoints.finish_save()
            if not should_stop:
                self._advance_probe(saved_step, at_once=should_save)
        if skipped:
            self._check_divergence(step, skipped)
        else:
            self.checkpoints.prune()  # A finite step proves that the newest checkpoint is good.
        if should_save:
            with self._time_pause("save"):
                self.checkpoints.begin_save(self.engine, self.metrics, step)
        if should_stop:
            self.checkpoints.finish_save()
            reason = next(filter(None, self.dist.all_gather(self.stop.reason())), "stop_at")
            raise Stopped(f"Stopped by {reason} at step {step:,} of {config.steps:,}, which is saved.")

    def _make_record(self, step: int, lr: float, by_rank: dict[str, list[float]]) -> Record:
        """Make the step's line of metrics.jsonl. Its speed counts all the time since the last record."""
        config, now = self.config, time.perf_counter()
        seconds, self._last_record_time = now - self._last_record_time, now
        tokens, applied = tokens_through(config, step), all(by_rank["applied"])
        speed = (tokens - tokens_through(config, step - 1)) / seconds
        return {
            "step": step,
            "tokens": tokens,
            "loss": finite_or_none(sum(by_rank["loss"])),
            "lr": lr,
            "grad_norm": by_rank["grad_norm"][0] if applied else None,
            "tokens_per_second": speed,
            "mfu": speed * self._flops_per_token / self.peak_flops,
            "memory_bytes": int(max(by_rank["memory"])),
            "data_wait_seconds": max(by_rank["data_wait"]),
            "seconds": seconds,
            "time": time.time(),
            **({} if applied else {"skipped": True}),
        }

    def _check_divergence(self, step: int, skipped: int) -> None:
        warn(f"Step {step:,} has a non-finite loss or gradient, and was not applied.")
        if skipped >= self.config.optimizer.max_skipped:
            # The record is on disk before any rank exits, which makes the launcher end the others.
            reason = f"The {skipped} steps up to {step:,} were all non-finite."
            raise self.dist.on_rank0(lambda: self.checkpoints.record_divergence(step, reason))

    def _finish(self, skipped: int) -> None:
        """Wait for the last checkpoint, probe it, and delete those that are not to be kept."""
        if self.checkpoints.finish_save() and self.probe is not None:
            self.probe.read_ahead(self.config.steps)
            self.probe.wait_for_reading()  # A longer run would train meanwhile, so this is no pause.
        self._probe_remaining()
        if not skipped:
            self.checkpoints.prune(force=True)

    def _advance_probe(self, saved_step: int | None, *, at_once: bool) -> None:
        """Start reading a checkpoint that was just saved, and probe it at a later step or `at_once`."""
        if self.probe is None:
            return
        if saved_step and validates_at(self.config, saved_step):
            self.probe.read_ahead(saved_step)
            self._step_to_probe = saved_step
        if self._step_to_probe and (at_once or not saved_step):
            with suppress(Stopped):  # The latest steps are not saved yet. The next step will stop the run.
                self._run_probe(self.probe, self._step_to_probe)
            self._step_to_probe = None

    def _probe_remaining(self) -> None:
        """Probe every checkpoint that still lacks its result, as after a stop or a failure."""
        if self.probe is not None:
            for step in self.dist.on_rank0(self.checkpoints.unprobed_steps):
                self._run_probe(self.probe, step)

    def _run_probe(self, probe: Probe, step: int) -> None:
        self.watchdog.expect(f"the probe of step {step:,}", slow=True)
        with self._time_pause("probe"):
            found = probe.measure(step, self.stop)
        self.metrics.plot(step, probe_curves(found))

    @contextmanager
    def _time_pause(self, cause: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.pause_seconds[cause] = time.perf_counter() - started


def _format_progress(record: Record) -> str:
    loss = "not finite" if record["loss"] is None else f"{record['loss']:.3f}"
    return f"loss {loss}  {record['tokens_per_second']:,.0f} tokens/s  MFU {record['mfu']:.0%}"
