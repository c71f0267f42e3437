"""A branch: a new run that continues from another's checkpoint, with some settings changed.

It loads the source's checkpoint as a resumed run would, copies its metrics, and saves a checkpoint of its own
before its first step. From then on it is an ordinary run. This module imports no torch.
"""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trapezia.config import flatten_config
from trapezia.console import log, warn
from trapezia.errors import UserError
from trapezia.models.config import SIZES_FROM_DATA
from trapezia.models.costs import training_flops_per_token
from trapezia.runs import RunFolder, find_run, parse_step
from trapezia.train.config import SharedPast, TrainConfig, absolute_path, load_run_config
from trapezia.train.provenance import PreviousRun, read_previous_run
from trapezia.train.schedule import learning_rate, tokens_through

# The weights, the optimiser's state or the place in the data would not fit other values of these keys.
FIXED_KEYS = (
    *("seed", "init_from", "init_order", "model.", "task."),
    *("optimizer.name", "optimizer.options", "optimizer.decayed"),
)
RECIPE_KEYS = (*FIXED_KEYS, "steps", "precision", "batch.size", "data.", "optimizer.")
DATA_KEYS = ("data.path", "data.mix")  # The data is compared by its fingerprint.
SCHEDULE_KEYS = (
    *("steps", "optimizer.schedule", "optimizer.lr", "optimizer.min_lr"),
    *("optimizer.warmup_steps", "optimizer.cosine_steps", "optimizer.cooldown_steps"),
    "optimizer.cooldown_holds",
)


@dataclass(frozen=True)
class Source(PreviousRun):
    """The run that a branch begins from, and the step at which it does."""

    run: RunFolder
    step: int

    @property
    def checkpoint(self) -> Path:
        return self.run.checkpoint(self.step)


def find_source(path: str | Path) -> tuple[RunFolder, int]:
    """Find the run and the step that `branch_from` names. A run stands for its latest checkpoint."""
    folder = Path(path).expanduser().resolve()
    run = RunFolder(folder) if RunFolder(folder).exists() else find_run(folder)
    if run is None:
        if not folder.exists():
            raise UserError(f"{path} does not exist.", "Give --branch_from a run or one of its checkpoints.")
        raise UserError(
            f"{path} is neither a run nor a checkpoint inside one, and a branch needs the run's settings.",
            "--init_from starts a new run from weights alone.",
        )
    steps = run.checkpoint_steps()
    if not steps:
        raise UserError(f"The run {run.path} has no checkpoint to branch from.")
    step = steps[-1] if run.path == folder else parse_step(folder)
    if step not in steps:
        raise UserError(f"{path} does not exist.", f"The run has the steps {', '.join(map(str, steps))}.")
    return run, step


def read_source(path: str | Path) -> Source:
    run, step = find_source(path)
    stored = read_previous_run(run)
    assert stored is not None  # It has a checkpoint.
    return Source(stored.config, stored.provenance, run, step)


def load_branch_config(source: str | Path, overrides: Mapping[str, Any]) -> TrainConfig:
    """Read the config of a run or a checkpoint's run, for a branch with these overrides, by dotted key."""
    own: dict[str, Any] = dict.fromkeys(("run_dir", "arm", "group"))
    if any(key in overrides for key in DATA_KEYS):
        own |= dict.fromkeys(DATA_KEYS)
    return load_run_config(find_source(source)[0].path, {**own, **overrides, "branch_from": source})


def check_apart(config: TrainConfig) -> None:
    """Refuse a folder for the branch that is its source's or lies in it, before anything is written there."""
    if config.branch_from is not None:
        source, folder = Path(config.branch_from).resolve(), config.run_folder.path.resolve()
        run = find_run(source)
        if RunFolder(root := run.path if run else source).exists() and folder.is_relative_to(root):
            raise UserError(
                f"run_dir is {folder}, and a branch writes nothing into its source, {root}.",
                "Give --run_dir a new folder beside it.",
            )


def pin_source(config: TrainConfig, previous: PreviousRun | None) -> str | None:
    """Return `branch_from` as one checkpoint: that of the branch in the folder, or else the latest.

    A source that is still training gains checkpoints, and one that was moved is known by its content.
    """
    if config.branch_from is None:
        return None
    parent = previous and previous.provenance.get("parent")
    if parent and str(Path(config.branch_from).expanduser().resolve()) in (
        parent["run"],
        parent["checkpoint"],
    ):
        return parent["checkpoint"]
    run, step = find_source(config.branch_from)
    return str(run.checkpoint(step))


def digest_checkpoint(checkpoint: Path) -> str:
    """Identify a checkpoint by the checksums of its model's files."""
    from trapezia.models.checkpoint import CHECKPOINT, MANIFEST

    files = CHECKPOINT.read(checkpoint / MANIFEST).get("files", {})
    entries = {name: entry for name, entry in files.items() if "/" not in name}
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()[:16]


def has_same_parent(config: TrainConfig, previous: PreviousRun) -> bool:
    """Whether the config branches from the checkpoint that the previous run did, or like it from none."""
    parent, checkpoint = previous.provenance.get("parent"), pin_source(config, previous)
    if parent is None or checkpoint is None:
        return parent is None and checkpoint is None
    return checkpoint == parent["checkpoint"] or digest_checkpoint(Path(checkpoint)) == parent["digest"]


# What may change


def inherit_settings(before: TrainConfig, config: TrainConfig) -> TrainConfig:
    """Fill in what a branch's config leaves open, from its source's or from its own stored config."""
    optimizer = config.optimizer
    if optimizer.warmup_steps is None and optimizer.warmup_fraction == before.optimizer.warmup_fraction:
        optimizer = replace(optimizer, warmup_steps=before.warmup_steps)  # A new length must not move it.
    sizes = {name: getattr(config.model, name) or getattr(before.model, name) for name in SIZES_FROM_DATA}
    keeps_origin = config.init_from is None or absolute_path(config.init_from) == before.init_from
    return replace(
        config,
        optimizer=optimizer,
        model=replace(config.model, **sizes),
        precision=before.precision if config.precision == "auto" else config.precision,
        init_from=before.init_from if keeps_origin else config.init_from,
    )


def list_changes(source: TrainConfig, config: TrainConfig) -> dict[str, tuple[Any, Any]]:
    """List the keys of the recipe that differ, each with both values. The warm-up is compared in steps."""
    before, now = (
        flatten_config(each)
        | {"optimizer.warmup_fraction": None, "optimizer.warmup_steps": each.warmup_steps}
        for each in (source, config)
    )
    keys = (key for key in now if key.startswith(RECIPE_KEYS) and key not in DATA_KEYS)
    return {key: (before[key], now[key]) for key in keys if before[key] != now[key]}


def check_changes(source: TrainConfig, config: TrainConfig, step: int) -> TrainConfig:
    """Refuse what a branch from this step of the source may not change, and return its config as it will run.

    It reads no file, so a study can check its branches before their trunk is trained.
    """
    past = SharedPast(step, tokens_through(source, step))
    if (config.tokens <= past.tokens) if config.tokens else (config.steps <= step):
        raise UserError(
            f"The branch begins at step {step:,}, after {past.tokens:,} tokens, and would not go on.",
            "Raise --steps or --tokens, which include the shared past.",
        )
    config = replace(inherit_settings(source, config), past=past)
    config = replace(config, optimizer=replace(config.optimizer, warmup_steps=config.warmup_steps))
    changes = list_changes(source, config)
    fixed = (*FIXED_KEYS, "batch.size") if source.task.name else FIXED_KEYS  # It decides a task's samples.
    for key, (before, now) in changes.items():
        difference = f"{key} is {before} in the source and {now} in the branch"
        if key.startswith(fixed):
            raise UserError(
                f"{difference}, which cannot change it.",
                "Keep the source's value, or start a new run from its weights with --init_from.",
            )
        if key not in (*config.stated, "steps", "optimizer.warmup_steps"):
            raise UserError(
                f"{difference}, which takes it from a preset or a default.",
                "Set it to the value that you mean, or leave out --config to keep the source's settings.",
            )
    _check_schedule(source, config, changes)
    return config


def _check_schedule(source: TrainConfig, config: TrainConfig, changes: Mapping[str, Any]) -> None:
    """Refuse a warm-up or a cool-down that would have to be applied to steps that are already trained."""
    step, cooldown = config.past.step, config.optimizer.cooldown_steps
    if "optimizer.warmup_steps" in changes and max(source.warmup_steps, config.warmup_steps) <= step:
        raise UserError(
            f"The warm-up took {source.warmup_steps:,} steps and is over by step {step:,}, where the branch "
            f"begins, so it cannot take {config.warmup_steps:,}.",
            f"Leave the warm-up out, or set optimizer.warmup_steps to {source.warmup_steps}.",
        )
    is_moved = changes.keys() & {"steps", "optimizer.schedule", "optimizer.cooldown_steps"}
    if is_moved and config.steps - cooldown < step:
        raise UserError(
            f"A cool-down of {cooldown:,} steps that ends at step {config.steps:,} would begin before the "
            f"branch does, at step {step:,}.",
            f"Set optimizer.cooldown_steps to at most {config.steps - step}, raise --steps, or branch from "
            "an earlier checkpoint.",
        )


# The start of a branch


def describe_parent(source: Source, config: TrainConfig, data_fingerprint: str) -> dict[str, Any]:
    """Make run.json's record of the source. Say what changes, and whether the schedule's past does."""
    before, changes = source.config, list_changes(source.config, config)
    if data_fingerprint != source.provenance["data_fingerprint"]:
        changes["data"] = before.data.weights, config.data.weights
    shown = "; ".join(f"{key} from {old} to {new}" for key, (old, new) in changes.items())
    log(f"Branching from {source.checkpoint}, and changing {shown or 'nothing'}.")
    has_same_rates = _compare_rates(before, config, source.step)
    earlier = source.provenance.get("parent")
    own_flops = (config.past.tokens - before.past.tokens) * training_flops_per_token(
        before.model, before.context
    )
    return {
        "run": str(source.run.path),
        "checkpoint": str(source.checkpoint),
        "digest": digest_checkpoint(source.checkpoint),
        "step": source.step,
        "tokens": config.past.tokens,
        "flops": own_flops + (earlier["flops"] if earlier else 0),
        "seed": before.seed,
        "changes": changes,
        "same_past": has_same_rates
        and changes.keys() <= {*SCHEDULE_KEYS, "optimizer.max_skipped"}
        and (earlier is None or earlier["same_past"]),
        "parent": earlier,
    }


def _compare_rates(source: TrainConfig, config: TrainConfig, step: int) -> bool:
    """Whether both schedules give the same rates up to the step. If not, say so."""

    def rate(run: TrainConfig, at: int) -> float:
        return learning_rate(run.optimizer, at, run.steps)

    first = next((at for at in range(1, step + 1) if rate(source, at) != rate(config, at)), None)
    if first is not None:
        warn(
            f"The branch is not the run that its settings would train from scratch: their schedule differs "
            f"from the source's from step {first:,} on. The learning rate goes from {rate(source, step):.3g} "
            f"at step {step:,} to {rate(config, step + 1):.3g} at the next."
        )
    return first is None


def copy_history(source: RunFolder, run: RunFolder) -> None:
    """Copy the source's records. The branch then drops those after its first step, as a resumed run does."""
    for theirs, ours in ((source.metrics, run.metrics), (source.diagnostics, run.diagnostics)):
        if theirs.is_file():
            shutil.copyfile(theirs, ours)
        else:
            ours.unlink(missing_ok=True)
