"""A run's checkpoints: each appears whole, and is checked before it is trusted."""

from __future__ import annotations

import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trapezia.console import log, warn
from trapezia.errors import MachineFault, UserError, is_transient
from trapezia.files import Format, publish, read_json
from trapezia.lock import Lock
from trapezia.models.checkpoint import save_model
from trapezia.runs import DIVERGED, RunFolder
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import STATE, sub_group_size
from trapezia.train.schedule import is_due, tokens_through
from trapezia.train.team import Team

if TYPE_CHECKING:
    from trapezia.data.media.recipe import MediaRecipe
    from trapezia.data.tokenizer import Tokenizer
    from trapezia.train.engine import Engine
    from trapezia.train.metrics import MetricsLog

CHECKPOINT = Format("trapezia.checkpoint", 1)
MANIFEST = "checkpoint.json"


@dataclass
class Checkpoints:
    """All ranks call every method but `is_overdue`, `prune` and `standing`."""

    run: RunFolder
    config: TrainConfig
    team: Team
    lock: Lock | None  # the first rank's
    tokenizer: Tokenizer | None
    saved_at: float = field(default_factory=time.monotonic)
    prunable: bool = True
    recipe: MediaRecipe | None = None

    @property
    def folder(self) -> Path:
        return self.run.checkpoint(0).parent

    def is_overdue(self) -> bool:
        return 0 < self.config.checkpoint.every_minutes * 60 <= time.monotonic() - self.saved_at

    def save(self, engine: Engine, metrics: MetricsLog, step: int) -> None:
        try:
            self.team.first(metrics.sync)
            with self._scratch() as draft:
                weights = engine.weights()
                with self.team.together():
                    own = _describe(engine.save_state(draft), draft)
                files = {name: entry for found in self.team.gather(own) for name, entry in found.items()}
                self.team.first(lambda: self._complete(draft, step, weights, files))
        except OSError as error:
            raise (MachineFault if is_transient(error) else UserError)(
                f"Step {step:,} could not be saved in {self.folder}: {error.strerror}. {self.standing()} "
                "Make room or mend the disk, then run the same command."
            ) from error
        self.saved_at, self.prunable = time.monotonic(), True

    def prune(self) -> None:
        """Delete what is not to be kept. Call it once the newest checkpoint's weights have proved sound."""
        if self.prunable and self.lock is not None:
            policy = self.config.checkpoint
            for step in self.run.checkpoint_steps()[: -policy.keep]:
                if not is_due(step, policy.milestone_every):
                    # Renamed first, so that a kill leaves nothing that looks like a checkpoint.
                    shutil.rmtree(self.run.checkpoint(step).rename(self._scratch_name()), ignore_errors=True)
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

    def needs_conversion(self, step: int) -> bool:
        """Whether another number of ranks wrote the state. Refuses what cannot be converted."""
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
        return saved["ranks"] != wanted["ranks"]

    def load(self, engine: Engine, step: int, *, convert: bool) -> None:
        checkpoint = self.run.checkpoint(step)
        if not convert:
            engine.load_state(checkpoint)
            return
        log(f"Converting {checkpoint} for {self.team.ranks.world_size} rank(s).")
        with self._scratch() as converted:
            self.team.first(lambda: engine.convert_state(checkpoint, converted))
            with self.team.together():
                engine.load_state(converted)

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

    def _complete(self, draft: Path, step: int, weights: dict[str, Any], files: dict[str, Any]) -> None:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise self.give_up(step, f"The weights of step {step:,} are not finite, so they were not saved.")
        save_model(draft, self.config.model, weights, step=step, tokens=tokens_through(self.config, step))
        if self.tokenizer is not None:
            self.tokenizer.save(draft)
        if self.recipe is not None:
            self.recipe.save(draft)
        files = files | _describe((path for path in draft.iterdir() if path.is_file()), draft)
        CHECKPOINT.write(draft / MANIFEST, {"step": step, "layout": self._layout(), "files": files})
        if self.lock is not None:
            self.lock.check()
        publish(draft, self.run.checkpoint(step))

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
        for name, entry in sorted(files.items())[ranks.rank :: ranks.world_size]:
            if not (checkpoint / name).is_file():
                return f"{name} is missing"
            if _describe([checkpoint / name], checkpoint) != {name: entry}:
                return f"{name} is not as it was written"
        return None

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A name that all ranks share, and that no earlier job's surviving rank knows."""
        path = self.team.first(self._scratch_name)
        try:
            yield path
        finally:
            if self.team.ranks.is_first:
                shutil.rmtree(path, ignore_errors=True)

    def _scratch_name(self) -> Path:
        return self.folder / f".{secrets.token_hex(4)}.tmp"

    def _clear_scratch(self) -> None:
        for path in self.folder.glob(".*.tmp"):
            shutil.rmtree(path, ignore_errors=True)


def _describe(paths: Iterable[Path], checkpoint: Path) -> dict[str, dict[str, int]]:
    described = {}
    for path in paths:
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
            described[path.relative_to(checkpoint).as_posix()] = {"bytes": file.tell(), "crc32": checksum}
    return described


def _set_aside(checkpoints: list[Path]) -> None:
    for path in checkpoints:
        path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(2)}"))
