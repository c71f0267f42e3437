"""A run's checkpoints: each is written in the background, appears whole, and is checked before it is used."""

from __future__ import annotations

import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trapezia.console import warn
from trapezia.errors import UserError
from trapezia.files import publish, read_json, sync
from trapezia.lock import Lock
from trapezia.models.checkpoint import CHECKPOINT, MANIFEST, describe_files, find_damage, save_model
from trapezia.models.weights import save_pickled
from trapezia.runs import DIVERGED, RunFolder
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import STATE, sub_group_size
from trapezia.train.schedule import is_due, tokens_through, validates_at
from trapezia.train.team import Team

if TYPE_CHECKING:
    from trapezia.data.media.recipe import MediaRecipe
    from trapezia.data.tokenizer import Tokenizer
    from trapezia.train.engine import Engine, Snapshot
    from trapezia.train.metrics import MetricsLog


@dataclass(frozen=True)
class _Save:
    """One that has begun."""

    step: int
    draft: Path
    written: Future[dict[str, Any]]  # the manifest's entries for this rank's files


@dataclass
class Checkpoints:
    """All ranks call the methods that begin, finish or find a save. The others need no other rank."""

    run: RunFolder
    config: TrainConfig
    team: Team
    lock: Lock | None  # the first rank's
    tokenizer: Tokenizer | None
    saved_at: float = field(default_factory=time.monotonic)
    prunable: bool = True
    recipe: MediaRecipe | None = None
    data_order: Mapping[str, Any] | None = None
    _writer: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _save: _Save | None = None

    @property
    def folder(self) -> Path:
        return self.run.checkpoint(0).parent

    def is_overdue(self) -> bool:
        return 0 < self.config.checkpoint.every_minutes * 60 <= time.monotonic() - self.saved_at

    def is_writing(self) -> bool:
        return self._save is not None and not self._save.written.done()

    def begin_save(self, engine: Engine, metrics: MetricsLog, step: int) -> None:
        """Copy the state to the host's memory, and leave a thread to write it. One save runs at a time."""
        assert self._save is None
        draft = self.team.first(self._scratch_name)  # a name that no earlier job's surviving rank knows
        with self._explaining_failure(step, draft):
            snapshot = engine.snapshot(draft)
        self._save = _Save(step, draft, self._writer.submit(self._write, snapshot, metrics, draft, step))
        self.saved_at = time.monotonic()

    def finish_save(self) -> int | None:
        """Wait for the save that has begun, if any, put it in place, and return its step."""
        save, self._save = self._save, None
        if save is None:
            return None
        with self._explaining_failure(save.step, save.draft):
            with self.team.together():
                own = save.written.result()
            files = {name: entry for found in self.team.gather(own) for name, entry in found.items()}
            self.team.first(lambda: self._publish(save, files))
        self.prunable = True
        return save.step

    def close(self) -> None:
        """Wait for the disk, and drop a save that an error left unfinished."""
        if self._save is not None:
            wait([self._save.written])
            self._discard(self._save.draft)
        self._writer.shutdown()

    def unprobed_steps(self) -> list[int]:
        """The checkpoints that the probe has yet to score."""
        return [
            step
            for step in (self.run.checkpoint_steps() if self.config.probe.data else [])
            if validates_at(self.config, step)
            and not (self.run.evaluation(step) / "pg19-probe" / "result.json").is_file()
        ]

    def prune(self) -> None:
        """Delete what is not to be kept. Call it once the newest checkpoint's weights have proved sound."""
        if self.prunable and self.lock is not None:
            policy, unprobed = self.config.checkpoint, self.unprobed_steps()
            for step in self.run.checkpoint_steps()[: -policy.keep]:
                if not is_due(step, policy.milestone_every) and step not in unprobed:
                    # Renamed first, so that a kill leaves nothing that looks like a checkpoint.
                    self._writer.submit(self._discard, self.run.checkpoint(step).rename(self._scratch_name()))
        self.prunable = False

    def latest_sound(self) -> int:
        """The step to resume from, or 0. Damaged checkpoints beyond it are set aside."""
        self.team.first(self._clear_scratch)
        damaged = []
        for step in reversed(self.team.first(self.run.checkpoint_steps)):
            with self.team.together():
                own = self._damage(self.run.checkpoint(step))
            if fault := next(filter(None, self.team.gather(own)), None):
                warn(f"Skipping {self.run.checkpoint(step)}, which is damaged: {fault}.")
                damaged.append(self.run.checkpoint(step))
            else:
                self.team.first(lambda: _set_aside(damaged))
                return step
        if damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or move that "
                "folder away to train from the start."
            )
        if self.team.first(self.run.finished.is_file):
            raise UserError(
                f"{self.run.path} is finished, and its checkpoints are gone. Restore them, or delete "
                f"{self.run.finished.name} to train it again."
            )
        return 0

    def check_layout(self, step: int) -> None:
        """Refuse a state that these ranks cannot take over."""
        checkpoint = self.run.checkpoint(step)
        saved = self.team.first(lambda: CHECKPOINT.read(checkpoint / MANIFEST)["layout"])
        wanted = self._layout()
        if saved != wanted and 3 in (saved["zero_stage"], wanted["zero_stage"]):
            changes = ", ".join(
                f"{key} {saved[key]}, not {wanted[key]}" for key in saved if saved[key] != wanted[key]
            )
            raise UserError(
                f"{checkpoint} was saved with {changes}, and ZeRO 3 state does not convert faithfully. "
                "Resume as it was saved, or start a new run from its weights with --init_from."
            )

    def standing(self) -> str:
        """What a run that ends here leaves behind."""
        steps = self.run.checkpoint_steps()
        return f"The checkpoint of step {steps[-1]:,} is intact." if steps else "There is no checkpoint yet."

    def give_up(self, step: int, reason: str) -> UserError:
        """Record that the run has diverged, and return the error that ends it."""
        DIVERGED.write(self.run.diverged, {"step": step, "reason": reason})
        return UserError(
            f"{reason} The run has diverged. {self.standing()} Start a new run with a lower optimizer.lr, "
            "if you like from a checkpoint with --init_from."
        )

    def _write(self, snapshot: Snapshot, metrics: MetricsLog, draft: Path, step: int) -> dict[str, Any]:
        """Write and flush this rank's files, and describe them. It runs beside training."""
        metrics.sync()
        if not all(weight.isfinite().all() for weight in snapshot.weights.values()):
            raise self.give_up(step, f"The weights of step {step:,} are not finite, so they were not saved.")
        paths = list(snapshot.files)
        for path, state in snapshot.files.items():
            save_pickled(state, path)
        if self.team.ranks.is_first:
            model, tokens = self.config.model, tokens_through(self.config, step)
            save_model(draft, model, snapshot.weights, step=step, tokens=tokens, data_order=self.data_order)
            for part in (self.tokenizer, self.recipe):
                if part is not None:
                    part.save(draft)
            paths += [path for path in draft.iterdir() if path.is_file()]
        for path in paths:
            sync(path)
        return describe_files(paths, draft)

    def _publish(self, save: _Save, files: dict[str, Any]) -> None:
        CHECKPOINT.write(save.draft / MANIFEST, {"step": save.step, "layout": self._layout(), "files": files})
        if self.lock is not None:
            self.lock.check()
        publish(save.draft, self.run.checkpoint(save.step))

    @contextmanager
    def _explaining_failure(self, step: int, draft: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, UserError) as error:
            self._discard(draft)
            if isinstance(error, UserError):
                raise
            raise UserError(
                f"Step {step:,} could not be saved in {self.folder}: {error.strerror}. {self.standing()} "
                "Make room or mend the disk, then run the same command."
            ) from error

    def _discard(self, path: Path) -> None:
        if self.team.ranks.is_first:
            shutil.rmtree(path, ignore_errors=True)

    def _layout(self) -> dict[str, Any]:
        """All that decides how DeepSpeed cuts up the optimiser's state."""
        deepspeed = self.config.deepspeed
        return {
            "ranks": self.team.ranks.world_size,
            "zero_stage": deepspeed.zero_stage,
            "sub_group_size": sub_group_size(deepspeed.settings, deepspeed.zero_stage),
        }

    def _damage(self, checkpoint: Path) -> str | None:
        """What is wrong with this rank's share of the files. An error of the disk is not damage."""
        manifest = checkpoint / MANIFEST
        try:
            is_ours = read_json(manifest).get("format") == CHECKPOINT.name
        except UserError as error:
            if isinstance(error.__cause__, OSError) and manifest.exists():
                raise
            is_ours = False
        if not is_ours:
            return f"{MANIFEST} is missing or broken"
        ranks, files = self.team.ranks, CHECKPOINT.read(manifest)["files"]
        is_final = checkpoint == self.run.checkpoint(self.config.steps) and self.run.finished.is_file()
        if is_final and not (checkpoint / STATE).exists():  # deleted for room, and never needed again
            files = {name: entry for name, entry in files.items() if not name.startswith(f"{STATE}/")}
        return find_damage(checkpoint, dict(sorted(files.items())[ranks.rank :: ranks.world_size]))

    def _scratch_name(self) -> Path:
        return self.folder / f".{secrets.token_hex(4)}.tmp"

    def _clear_scratch(self) -> None:
        for path in self.folder.glob(".*.tmp"):
            shutil.rmtree(path, ignore_errors=True)


def _set_aside(checkpoints: list[Path]) -> None:
    for path in checkpoints:
        path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(2)}"))
