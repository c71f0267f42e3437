"""The training loop. Every rank runs it, and takes each decision from figures that all of them share."""

from __future__ import annotations

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

from trapezia.console import log, progress, warn
from trapezia.data.batch import Batch, rank_indices, step_indices
from trapezia.data.read_ahead import read_ahead
from trapezia.models.costs import training_flops_per_token
from trapezia.stopping import Stopped, StopRequest
from trapezia.train.gradient_order import digest, mixed_up
from trapezia.train.hardware import peak_memory
from trapezia.train.metrics import Record, finite
from trapezia.train.schedule import learning_rate, saves_at, tokens_through, validates_at

if TYPE_CHECKING:
    from trapezia.train.checkpoints import Checkpoints
    from trapezia.train.config import TrainConfig
    from trapezia.train.engine import Engine
    from trapezia.train.feed import Feed
    from trapezia.train.metrics import MetricsLog
    from trapezia.train.probe import Probe
    from trapezia.train.team import Team
    from trapezia.train.watchdog import Watchdog


class Requests(NamedTuple):
    """What any rank has said along with a step's figures."""

    stop: bool
    save: bool
    wait: bool  # It is still writing a checkpoint, or reading one for the probe.


@dataclass
class Loop:
    config: TrainConfig
    team: Team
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
    _clock: float = 0.0  # when the last step was logged
    _to_probe: int | None = None

    def run(self, done: int, skipped: int) -> None:
        """Go on from step `done`, the last `skipped` of which were not applied. May raise `Stopped`."""
        config, ranks = self.config, self.team.ranks
        shares = (
            rank_indices(i, config.batch.size, ranks.rank, ranks.world_size)
            for i in range(done, config.steps)
        )
        self._probe_the_rest()  # those that a stop or a fault cut short
        self._clock = time.perf_counter()
        with (
            read_ahead(self.feed.batches.batch, shares) as batches,
            progress("train", config.steps, done) as bar,
        ):
            for step in range(done + 1, config.steps + 1):
                # The first step compiles kernels.
                self.watchdog.expect(f"step {step:,}", slow=step == done + 1)
                record, requests = self._take_step(step, batches)
                skipped = skipped + 1 if "skipped" in record else 0
                stopping = step < config.steps and (requests.stop or step == config.stop_at)
                saving = stopping or requests.save or saves_at(config, step)

                self.watchdog.expect(f"validating and saving step {step:,}", slow=True)
                if validates_at(config, step):
                    record |= self._validate(step)
                self.metrics.append(record)
                bar.advance(note=_note(record))
                if saving or skipped or not requests.wait:
                    self._tend_background(hurry=saving, probe=not stopping)
                if skipped:
                    self._check_divergence(step, skipped)
                else:
                    self.checkpoints.prune()
                if saving:
                    with self._pausing("save"):
                        self.checkpoints.begin_save(self.engine, self.metrics, step)
                if stopping:
                    self.checkpoints.finish_save()
                    reason = next(filter(None, self.team.gather(self.stop.reason())), "stop_at")
                    raise Stopped(
                        f"Stopped by {reason} at step {step:,} of {config.steps:,}, which is saved."
                    )
        if self.checkpoints.finish_save() and self.probe is not None:
            self.probe.read_ahead(config.steps)
            self.probe.wait_for_reading()  # which a longer run would have spent training
        self._probe_the_rest()
        if not skipped:
            self.checkpoints.prunable = True
            self.checkpoints.prune()

    def _take_step(self, step: int, batches: Iterator[tuple[Batch, float]]) -> tuple[Record, Requests]:
        config = self.config
        batch, waited = next(batches)
        targets = self.feed.batches.target_count(step_indices(step - 1, config.batch.size))
        rate = learning_rate(config.optimizer, step, config.steps)
        if config.model.has_own_mixer:  # It may draw random numbers, which a resumed run must draw alike.
            torch.manual_seed(zlib.crc32(f"{config.seed}/{step}/{self.team.ranks.rank}".encode()))
        update = self.engine.train_step(batch, targets, rate)
        # The step's one read from the device.
        pooled = self.team.pool(
            loss=update.loss,
            grad_norm=update.grad_norm,
            applied=update.applied,
            waited=waited,
            memory=peak_memory(self.team.device),
            stop=self.stop.reason() is not None,
            save=self.checkpoints.is_overdue() or self.metrics.fault is not None,
            wait=self.checkpoints.is_writing() or (self.probe is not None and self.probe.is_reading()),
            arrivals=digest(update.arrivals),
        )
        if len(set(pooled["arrivals"])) > 1:
            raise mixed_up(step, self.team.gather(update.arrivals))
        # All the time since the last record counts, whatever it was spent on.
        started, self._clock = self._clock, time.perf_counter()
        seconds, applied = self._clock - started, all(pooled["applied"])
        tokens = tokens_through(config, step)
        speed = (tokens - tokens_through(config, step - 1)) / seconds
        record = {
            "step": step,
            "tokens": tokens,
            "loss": finite(sum(pooled["loss"])),
            "lr": rate,
            "grad_norm": pooled["grad_norm"][0] if applied else None,
            "tokens_per_second": speed,
            "mfu": speed * training_flops_per_token(config.model, config.context) / self.peak_flops,
            "memory_bytes": int(max(pooled["memory"])),
            "data_wait_seconds": max(pooled["waited"]),
            "seconds": seconds,
            "time": time.time(),
            **({} if applied else {"skipped": True}),
        }
        return record, Requests._make(any(pooled[name]) for name in Requests._fields)

    def _validate(self, step: int) -> Record:
        if self.feed.validate is None:
            return {}
        with self._pausing("validation"):
            figures = self.feed.validate(self.engine)
        log(
            f"Step {step:,}: "
            + ", ".join(f"{name.replace('_', ' ')} {value:,.3f}" for name, value in figures.items())
        )
        return {name: finite(value) for name, value in figures.items()}

    def _tend_background(self, *, hurry: bool, probe: bool) -> None:
        """Put a written checkpoint in place, and probe one that has been read. `hurry` waits for both."""
        saved = self.checkpoints.finish_save()
        if self.probe is None or not probe:
            return
        if saved and validates_at(self.config, saved):
            self.probe.read_ahead(saved)
            self._to_probe = saved
        if self._to_probe and (hurry or not saved):
            with suppress(Stopped):  # The steps since are not saved yet. The next one will stop the run.
                self._run_probe(self._to_probe)
            self._to_probe = None

    def _probe_the_rest(self) -> None:
        for step in self.team.first(self.checkpoints.unprobed_steps) if self.probe is not None else []:
            self._run_probe(step)

    def _run_probe(self, step: int) -> None:
        assert self.probe is not None
        self.watchdog.expect(f"the probe of step {step:,}", slow=True)
        with self._pausing("probe"):
            found = self.probe.measure(step, self.stop)
        self.metrics.plot(step, {f"probe/perplexity_{length}": value for length, value in found.items()})

    @contextmanager
    def _pausing(self, cause: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.pause_seconds[cause] = time.perf_counter() - started

    def _check_divergence(self, step: int, skipped: int) -> None:
        warn(f"Step {step:,} has a non-finite loss or gradient, and was not applied.")
        if skipped >= self.config.optimizer.max_skipped:
            # The record is on disk before any rank exits, which makes the launcher end the others.
            reason = f"The {skipped} steps up to {step:,} were all non-finite."
            raise self.team.first(lambda: self.checkpoints.give_up(step, reason))


def _note(record: Record) -> str:
    loss = "not finite" if record["loss"] is None else f"{record['loss']:.3f}"
    return f"loss {loss}  {record['tokens_per_second']:,.0f} tokens/s  MFU {record['mfu']:.0%}"
