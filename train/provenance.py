"""What a run folder says about its run, and whether a command continues that run or means another."""

import os
import platform
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from trapezia import __version__
from trapezia.console import warn
from trapezia.errors import UserError
from trapezia.files import Format, write_text
from trapezia.models.config import ModelConfig
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.runs import RunFolder
from trapezia.train.config import TrainConfig, absolute, load_config, to_flat, to_yaml
from trapezia.train.deepspeed_settings import tunes_sharding, without_secrets
from trapezia.train.feed import Feed

RUN = Format("trapezia.run", 1)
FINISHED = Format("trapezia.finished", 1)
PACKAGES = ("torch", "deepspeed", "triton", "mamba-ssm", "numpy")

# These decide what a run learns. The data is held to its fingerprint instead, so its folders may move.
DEFINING = (
    *("steps", "seed", "precision", "init_order", "model.", "batch.size"),
    *("data.context", "data.reset_documents", "optimizer.", "task."),
)
NOT_DEFINING = ("optimizer.max_skipped",)
FROM_DATA = ("vocab_size", "media_pairs", "picture_features", "sound_features")  # where the config has 0


@dataclass(frozen=True)
class Earlier:
    """The run that a folder holds."""

    config: TrainConfig
    provenance: dict[str, Any]


def read_earlier(run: RunFolder) -> Earlier | None:
    """None if nothing was trained in the folder, so that any run may have it."""
    trained = run.checkpoint_steps() or (run.metrics.is_file() and run.metrics.stat().st_size)
    if (trained or run.exists()) and not run.provenance.is_file():
        raise UserError(
            f"{run.path} holds files that training would overwrite, and no {run.provenance.name}, so it is "
            "not a run to resume. Choose another --run_dir."
        )
    provenance = RUN.read(run.provenance) if run.provenance.is_file() else {}
    if trained and not run.exists():
        raise UserError(f"{run.config} is missing, so the run cannot be checked. Restore it from a copy.")
    return Earlier(load_config(run.config), provenance) if trained else None


def inherit(config: TrainConfig, earlier: Earlier) -> TrainConfig:
    """Fill in what the command leaves open as the run first settled it."""
    before, engine = earlier.config, config.deepspeed
    if engine.zero_stage == "auto" and (before.deepspeed.zero_stage or not tunes_sharding(engine.settings)):
        engine = replace(engine, zero_stage=before.deepspeed.zero_stage)
    return replace(
        config,
        deepspeed=engine,
        compile=before.compile if config.compile == "auto" else config.compile,
        precision=before.precision if config.precision == "auto" else config.precision,
        backend=before.backend if config.backend == "auto" else config.backend,
        arm=config.arm or before.arm,
        group=config.group or before.group,
    )


def with_sizes_of(model: ModelConfig, settled: ModelConfig) -> ModelConfig:
    """Fill in what `model` leaves to the data, as an earlier start of its run did."""
    return replace(model, **{name: getattr(model, name) or getattr(settled, name) for name in FROM_DATA})


def check_same_run(run: RunFolder, config: TrainConfig, fingerprint: str, earlier: Earlier) -> None:
    before, now = to_flat(earlier.config), to_flat(config)
    if earlier.provenance["data_fingerprint"] != fingerprint:
        raise UserError(
            f"{run.path} was trained on other data: {_data_name(config)} differs from what "
            f"{_data_name(earlier.config)} held then. Restore that data, or choose another --run_dir."
        )
    changes = [
        f"{key} is {before[key]} there and {now[key]} here"
        for key in now
        if key.startswith(DEFINING) and key not in NOT_DEFINING and before[key] != now[key]
    ]
    if not _same_source(earlier.config.init_from, config.init_from):
        changes.append(f"init_from is {before['init_from']} there and {now['init_from']} here")
    if changes:
        raise UserError(
            f"{run.path} holds a different run: {'; '.join(changes)}. Give only --run_dir to resume that "
            "one, or choose another --run_dir (--init_from starts a new run from its weights)."
        )
    if config.backend != earlier.config.backend:
        warn(f"The back end changes from {earlier.config.backend} to {config.backend}, so rounding differs.")


def record_attempt(
    run: RunFolder, config: TrainConfig, feed: Feed, earlier: Earlier | None, facts: Mapping[str, Any]
) -> None:
    """Write config.yaml, and add this start of the run to run.json."""
    code: dict[str, Any] = {"versions": _versions(), "commit": commit(), "backend": config.backend}
    if config.model.has_own_mixer:
        from trapezia.models.own_mixers import mixer_code

        code["mixer_code"] = mixer_code(config.model.mixer)
    attempt = {**facts, **code, "time": time.time(), "slurm_job": os.environ.get("SLURM_JOB_ID")}
    attempts = [*(earlier.provenance["attempts"] if earlier else []), attempt]
    # For reports, which open neither the data nor a user's mixer.
    samples = config.steps * config.batch.size
    budget = {
        "parameters": parameter_count(config.model),
        "flops_per_token": training_flops_per_token(config.model, config.context),
        "tokenizer": feed.tokenizer and feed.tokenizer.fingerprint,
        "data_order": feed.order,
        "epochs": feed.batches.epochs(samples) if hasattr(feed.batches, "epochs") else None,
    }
    RUN.write(run.provenance, {**code, **budget, "data_fingerprint": feed.fingerprint, "attempts": attempts})
    stored = replace(
        config,
        stop_at=None,
        allow_edited_mixer=False,  # which was said of one edit
        init_from=earlier.config.init_from if earlier else config.init_from,
        deepspeed=replace(config.deepspeed, settings=without_secrets(config.deepspeed.settings)),
    )
    write_text(run.config, to_yaml(stored))


def _same_source(before: str | None, now: str | None) -> bool:
    """A relative path is stored as an absolute one, and stays relative once its folder is deleted."""
    return before == now or (now is not None and before == absolute(now))


def _data_name(config: TrainConfig) -> str:
    return config.task.name or config.data.path or f"the mix {config.data.mix}"


def _versions() -> dict[str, str]:
    versions = {"trapezia": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def commit() -> str | None:
    """The checkout's commit, with -dirty after edits. A copy of the code may state it in TRAPEZIA_COMMIT."""
    checkout = Path(__file__).resolve().parent.parent
    if "TRAPEZIA_COMMIT" in os.environ or not (checkout / ".git").exists():
        return os.environ.get("TRAPEZIA_COMMIT")

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()

    with suppress(OSError, subprocess.SubprocessError):
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "-uno") else "")
    return None
