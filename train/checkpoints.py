"""Saving, finding and pruning a run's checkpoints.

A save copies the state to the host's memory, and a thread writes it to a hidden folder while training goes
on. Once every rank has written its files, rank 0 adds their checksums and renames the folder. So a checkpoint
appears whole or not at all, and it is checked against the checksums before a run resumes from it.
"""

from __future__ import annotations

import math
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trapezia.console import warn
from trapezia.errors import UserError
from trapezia.files import publish, read_json, sync
from trapezia.lock import Lock
from trapezia.models.checkpoint import CHECKPOINT, MANIFEST, describe_files, find_damage, save_model
from trapezia.models.weights import save_pickled
from trapezia.runs import DIVERGED, RunFolder
from trapezia.train.config import PROBE_NAME, TrainConfig
from trapezia.train.deepspeed_settings import STATE_FOLDER, find_sub_group_size
from trapezia.train.distributed import DistContext
from trapezia.train.loggers import MetricsLog, Record, read_intact_records
from trapezia.train.schedule import is_due, tokens_through, validates_at

if TYPE_CHECKING:
    from torch import Tensor

    from trapezia.data.media.recipe import MediaRecipe
    from trapezia.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Snapshot:
    """A copy in the host's memory of what one rank has to save."""

    weights: dict[str, Tensor]  # on rank 0 only
    files: dict[Path, Any]  # what DeepSpeed would write to each path


class Trainer(Protocol):
    """What holds a run's state: the engine, or a run of a stack."""

    def snapshot(self, checkpoint: Path) -> Snapshot: ...


@dataclass(frozen=True)
class _PendingSave:
    """A save that has begun, and is not yet in place."""

    step: int
    draft: Path
    written: Future[dict[str, Any]]  # the manifest's entries for this rank's files


@dataclass
class Checkpoints:
    """The checkpoints of one run.

    `begin_save`, `finish_save`, `latest_valid_step` and the two checks are collectives, which all ranks call.
    """

    run: RunFolder
    config: TrainConfig
    dist: DistContext
    lock: Lock | None  # held by rank 0 only
    tokenizer: Tokenizer | None
    saved_at: float = field(default_factory=time.monotonic)
    recipe: MediaRecipe | None = None
    data_order: Mapping[str, Any] | None = None
    _should_prune: bool = True
    _writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _pending: _PendingSave | None = None
    _best_scores: dict[int, float] = field(default_factory=dict)  # by step, of each validation that improved

    @property
    def folder(self) -> Path:
        return self.run.checkpoint(0).parent

    def is_overdue(self) -> bool:
        """Whether the last save is older than checkpoint.every_minutes."""
        return 0 < self.config.checkpoint.every_minutes * 60 <= time.monotonic() - self.saved_at

    def mark_best(self, record: Record) -> bool:
        """Under checkpoint.keep_best, mark a record whose validation is the best yet, and say so."""
        score = _read_score(record) if self.config.checkpoint.keep_best else None
        if score is None or score <= max(self._best_scores.values(), default=-math.inf):
            return False
        self._best_scores[record["step"]], record["best"] = score, True
        return True

    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.written.done()

    def begin_save(self, trainer: Trainer, metrics: MetricsLog, step: int) -> None:
        """Copy the state to the host's memory, and leave a thread to write it. One save runs at a time."""
        assert self._pending is None
        # The name is new, so a surviving rank of an earlier job cannot write into it.
        draft = self.dist.on_rank0(self._new_scratch_path)
        with self._explain_failure(step, draft):
            snapshot = trainer.snapshot(draft)
        self._pending = _PendingSave(
            step, draft, self._writer.submit(self._write, snapshot, metrics, draft, step)
        )
        self.saved_at = time.monotonic()

    def finish_save(self) -> int | None:
        """Wait for the save that has begun, if any, put it in place, and return its step."""
        save, self._pending = self._pending, None
        if save is None:
            return None
        with self._explain_failure(save.step, save.draft):
            with self.dist.sync_errors():
                own = save.written.result()
            files = {name: entry for found in self.dist.all_gather(own) for name, entry in found.items()}
            self.dist.on_rank0(lambda: self._publish(save, files))
        self._should_prune = True
        return save.step

    def close(self) -> None:
        """Wait for the disk, and drop a save that an error left unfinished."""
        if self._pending is not None:
            wait([self._pending.written])
            self._discard(self._pending.draft)
        self._writer.shutdown()

    def unprobed_steps(self) -> list[int]:
        """Return the steps of the checkpoints that the probe has yet to score."""
        return [
            step
            for step in (self.run.checkpoint_steps() if self.config.probe.data else [])
            if validates_at(self.config, step)
            and not (self.run.evaluation(step) / PROBE_NAME / "result.json").is_file()
        ]

    def prune(self, *, force: bool = False) -> None:
        """Delete all but the latest checkpoints, the milestones, the best, and those that the probe needs.

        Call it once the newest checkpoint's weights have given a finite step. Unless forced, it looks at the
        disk only once after each save.
        """
        if (force or self._should_prune) and self.lock is not None:
            policy, steps = self.config.checkpoint, self.run.checkpoint_steps()
            # An earlier best stays until the new one is on disk.
            needed = [*self.unprobed_steps(), max(self._best_scores.keys() & steps, default=None)]
            for step in steps[: -policy.keep]:
                if not is_due(step, policy.milestone_every) and step not in needed:
                    # It is renamed first, so that a kill leaves nothing that looks like a checkpoint.
                    self._writer.submit(
                        self._discard, self.run.checkpoint(step).rename(self._new_scratch_path())
                    )
        self._should_prune = False

    def latest_valid_step(self) -> int:
        """Return the step to resume from, or 0. Damaged checkpoints after that step are renamed."""
        self.dist.on_rank0(self._clear_scratch)
        damaged = []
        for step in reversed(self.dist.on_rank0(self.run.checkpoint_steps)):
            if fault := self._find_damage(self.run.checkpoint(step)):
                warn(f"Skipping {self.run.checkpoint(step)}, which is damaged: {fault}.")
                damaged.append(self.run.checkpoint(step))
            else:
                self.dist.on_rank0(lambda: _set_aside(damaged))
                if self.config.checkpoint.keep_best:
                    self._recall_best(step)
                return step
        if damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged.",
                "Restore one from a copy, or move that folder away to train from the start.",
            )
        if self.dist.on_rank0(self.run.finished.is_file):
            raise UserError(
                f"{self.run.path} is finished, and its checkpoints are gone.",
                f"Restore them, or delete {self.run.finished.name} to train it again.",
            )
        return 0

    def check_source(self, checkpoint: Path) -> None:
        """Refuse another run's checkpoint that a branch could not continue from, and leave it as it is."""
        if not self.dist.on_rank0((checkpoint / STATE_FOLDER).is_dir):
            raise UserError(
                f"{checkpoint} has no {STATE_FOLDER} folder, which held the optimiser's state.",
                "Restore it, or start a new run from the weights with --init_from.",
            )
        if fault := self._find_damage(checkpoint):
            raise UserError(
                f"{checkpoint} is damaged: {fault}.", "Restore it from a copy, or branch from another."
            )

    def check_layout(self, checkpoint: Path) -> None:
        """Refuse a checkpoint whose ZeRO 3 state was cut up for other ranks or settings."""
        saved = self.dist.on_rank0(lambda: CHECKPOINT.read(checkpoint / MANIFEST)["layout"])
        wanted = self._layout()
        if saved != wanted and 3 in (saved["zero_stage"], wanted["zero_stage"]):
            changes = ", ".join(
                f"{key} {saved[key]}, not {wanted[key]}" for key in saved if saved[key] != wanted[key]
            )
            raise UserError(
                f"{checkpoint} was saved with {changes}, and ZeRO 3 state does not convert faithfully. "
                "Resume as it was saved, or start a new run from its weights with --init_from."
            )

    def record_divergence(self, step: int, reason: str) -> UserError:
        """Record that the run has diverged, and return the error that ends it."""
        DIVERGED.write(self.run.diverged, {"step": step, "reason": reason})
        return UserError(
            f"{reason} The run has diverged. {self._describe_latest()}",
            "Start a new run with a lower optimizer.lr, if you like from a checkpoint with --init_from.",
        )

    def _recall_best(self, latest: int) -> None:
        """Find the best checkpoint that an earlier start has left. A damaged one would bar its successors."""
        for step, score in self.dist.on_rank0(self._rank_checkpoints):
            checkpoint = self.run.checkpoint(step)
            fault = step < latest < self.config.steps and self._find_damage(checkpoint, weights_only=True)
            if not fault:
                self._best_scores = {step: score}
                return
            warn(f"Setting aside {checkpoint}, which was the best and is damaged: {fault}.")
            self.dist.on_rank0(partial(_set_aside, [checkpoint]))

    def _rank_checkpoints(self) -> list[tuple[int, float]]:
        """List the steps and scores of the validated checkpoints, from the best down."""
        # A branch's first checkpoint has its source's score, which may be on other data.
        kept, scores = set(self.run.checkpoint_steps()) - {self.config.past.step}, {}
        for record in read_intact_records(self.run.metrics):
            if record["step"] in kept and (score := _read_score(record)) is not None:
                scores[record["step"]] = score
        return sorted(scores.items(), key=lambda item: -item[1])

    def _describe_latest(self) -> str:
        """Say what a run that fails now leaves behind."""
        steps = self.run.checkpoint_steps()
        return f"The checkpoint of step {steps[-1]:,} is intact." if steps else "There is no checkpoint yet."

    def _write(self, snapshot: Snapshot, metrics: MetricsLog, draft: Path, step: int) -> dict[str, Any]:
        """Write and flush this rank's files in the background, and return their sizes and checksums."""
        metrics.sync()
        if not all(weight.isfinite().all() for weight in snapshot.weights.values()):
            raise self.record_divergence(
                step, f"The weights of step {step:,} are not finite, so they were not saved."
            )
        paths = list(snapshot.files)
        for path, state in snapshot.files.items():
            save_pickled(state, path)
        if self.dist.ranks.is_first:
            model, tokens = self.config.model, tokens_through(self.config, step)
            save_model(draft, model, snapshot.weights, step=step, tokens=tokens, data_order=self.data_order)
            for part in (self.tokenizer, self.recipe):
                if part is not None:
                    part.save(draft)
            paths += [path for path in draft.iterdir() if path.is_file()]
        for path in paths:
            sync(path)
        return describe_files(paths, draft)

    def _publish(self, save: _PendingSave, files: dict[str, Any]) -> None:
        CHECKPOINT.write(save.draft / MANIFEST, {"step": save.step, "layout": self._layout(), "files": files})
        if self.lock is not None:
            self.lock.check()
        publish(save.draft, self.run.checkpoint(save.step))

    @contextmanager
    def _explain_failure(self, step: int, draft: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, UserError) as error:
            self._discard(draft)
            if isinstance(error, UserError):
                raise
            raise UserError(
                f"Step {step:,} could not be saved in {self.folder}: {error.strerror}. "
                f"{self._describe_latest()}",
                "Make room or fix the disk, then run the same command.",
            ) from error

    def _discard(self, path: Path) -> None:
        if self.dist.ranks.is_first:
            shutil.rmtree(path, ignore_errors=True)

    def _layout(self) -> dict[str, Any]:
        """Return the settings that decide how DeepSpeed cuts up the optimiser's state."""
        deepspeed = self.config.deepspeed
        return {
            "ranks": self.dist.ranks.world_size,
            "zero_stage": deepspeed.zero_stage,
            "sub_group_size": find_sub_group_size(deepspeed.settings, deepspeed.zero_stage),
        }

    def _find_damage(self, checkpoint: Path, *, weights_only: bool = False) -> str | None:
        """Share the checking of a checkpoint's files among the ranks, and tell them all what is wrong."""
        with self.dist.sync_errors():
            own = self._find_own_damage(checkpoint, weights_only)
        return next(filter(None, self.dist.all_gather(own)), None)

    def _find_own_damage(self, checkpoint: Path, weights_only: bool) -> str | None:
        """Check this rank's share of the files, and say what is wrong. An I/O error is raised instead."""
        manifest = checkpoint / MANIFEST
        try:
            is_ours = read_json(manifest).get("format") == CHECKPOINT.name
        except UserError as error:
            if isinstance(error.__cause__, OSError) and manifest.exists():
                raise
            is_ours = False
        if not is_ours:
            return f"{MANIFEST} is missing or broken"
        ranks, files = self.dist.ranks, CHECKPOINT.read(manifest)["files"]
        is_final = checkpoint == self.run.checkpoint(self.config.steps) and self.run.finished.is_file()
        # A finished run never needs DeepSpeed's files again, so the user may have deleted them for room.
        if weights_only or (is_final and not (checkpoint / STATE_FOLDER).exists()):
            files = {name: entry for name, entry in files.items() if not name.startswith(f"{STATE_FOLDER}/")}
        return find_damage(checkpoint, dict(sorted(files.items())[ranks.rank :: ranks.world_size]))

    def _new_scratch_path(self) -> Path:
        return self.folder / f".{secrets.token_hex(4)}.tmp"

    def _clear_scratch(self) -> None:
        for path in self.folder.glob(".*.tmp"):
            shutil.rmtree(path, ignore_errors=True)


def _read_score(record: Record) -> float | None:
    """Give a record's validation figure, if it has one, with higher as better."""
    loss = record.get("validation_loss")
    return record.get("validation_scaled_accuracy") if loss is None else -loss


def _set_aside(checkpoints: list[Path]) -> None:
    for path in checkpoints:
        path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(2)}"))
