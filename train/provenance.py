"""What a run folder records about its run: config.yaml, run.json and finished.json."""

import os
import platform
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trapezia import __version__
from trapezia.errors import UserError
from trapezia.files import Format, write_text
from trapezia.models.costs import parameter_count, training_flops_per_token
from trapezia.runs import RunFolder
from trapezia.train.config import SharedPast, TrainConfig, load_config, to_yaml
from trapezia.train.deepspeed_settings import without_secrets
from trapezia.train.schedule import tokens_through

if TYPE_CHECKING:
    from trapezia.train.feed import Feed

RUN = Format("trapezia.run", 1)
FINISHED = Format("trapezia.finished", 1)
PACKAGES = ("torch", "deepspeed", "triton", "mamba-ssm", "numpy")


@dataclass(frozen=True)
class PreviousRun:
    """The run that a folder already holds."""

    config: TrainConfig  # from config.yaml
    provenance: dict[str, Any]  # from run.json


def read_previous_run(run: RunFolder) -> PreviousRun | None:
    """Read the run in a folder. Return None if no step was trained there, so that any run may use it."""
    has_trained = run.checkpoint_steps() or (run.metrics.is_file() and run.metrics.stat().st_size)
    if (has_trained or run.exists()) and not run.provenance.is_file():
        raise UserError(
            f"{run.path} holds files that training would overwrite, and no {run.provenance.name}, so it is "
            "not a run to resume.",
            "Choose another --run_dir.",
        )
    provenance = RUN.read(run.provenance) if run.provenance.is_file() else {}
    parent = provenance.get("parent")
    if parent and not (run.checkpoint_steps() or run.finished.is_file()):
        return None  # A branch saves before its first step, so these metrics are its source's.
    if has_trained and not run.exists():
        raise UserError(f"{run.config} is missing, so the run cannot be checked.", "Restore it from a copy.")
    if not has_trained:
        return None
    past = SharedPast(parent["step"], parent["tokens"]) if parent else SharedPast()
    return PreviousRun(replace(load_config(run.config), past=past), provenance)


def record_attempt(
    run: RunFolder,
    config: TrainConfig,
    feed: "Feed",
    previous: PreviousRun | None,
    facts: Mapping[str, Any],
    parent: Mapping[str, Any] | None = None,
) -> None:
    """Write config.yaml, and add this start of the run, with its `facts`, to run.json.

    A new branch gives the record of its `parent`, which later starts keep.
    """
    code: dict[str, Any] = {"versions": _read_versions(), "commit": read_commit(), "backend": config.backend}
    if config.model.has_own_mixer:
        from trapezia.models.own_mixers import mixer_code

        code["mixer_code"] = mixer_code(config.model.mixer)
    attempt = {**facts, **code, "time": time.time(), "slurm_job": os.environ.get("SLURM_JOB_ID")}
    attempts = [*(previous.provenance["attempts"] if previous else []), attempt]
    samples = config.steps * config.batch.size
    # Reports need these, and open neither the data nor a user's mixer.
    budget = {
        "parameters": parameter_count(config.model),
        "flops_per_token": training_flops_per_token(config.model, config.context),
        "tokenizer": feed.tokenizer and feed.tokenizer.fingerprint,
        "data_order": feed.order,
        "epochs": feed.batches.epochs(samples) if hasattr(feed.batches, "epochs") else None,
    }
    parent = previous.provenance.get("parent") if previous else parent
    budget |= {"parent": parent} if parent else {}
    RUN.write(run.provenance, {**code, **budget, "data_fingerprint": feed.fingerprint, "attempts": attempts})
    stored = replace(
        config,
        tokens=None,  # `steps` holds the length, whichever way it was given.
        stop_at=None,
        allow_edited_mixer=False,  # The user allowed one edit, and not every later one.
        init_from=previous.config.init_from if previous else config.init_from,
        branch_from=previous.config.branch_from if previous else config.branch_from,
        deepspeed=replace(config.deepspeed, settings=without_secrets(config.deepspeed.settings)),
    )
    write_text(run.config, to_yaml(stored))


def record_finish(run: RunFolder, config: TrainConfig, pause_seconds: Mapping[str, float]) -> None:
    """Write finished.json, which marks the run as finished and sums up its metrics."""
    records = run.read_metrics() or [{}]
    seconds = [record["seconds"] for record in records if "seconds" in record]
    summary = {
        "step": config.steps,
        "tokens": tokens_through(config, config.steps),
        "loss": records[-1].get("loss"),
        "validation_loss": records[-1].get("validation_loss"),
        "validation_perplexity": records[-1].get("validation_perplexity"),
        "skipped_steps": sum("skipped" in record for record in records),
        "tokens_per_second": tokens_through(config, len(seconds)) / sum(seconds) if seconds else None,
        "pause_seconds": pause_seconds,
        "backend": config.backend,
    }
    FINISHED.write(run.finished, summary)


def read_commit() -> str | None:
    """Return the checkout's commit, with -dirty after edits, or for a copy of the code TRAPEZIA_COMMIT."""
    checkout = Path(__file__).resolve().parent.parent
    if "TRAPEZIA_COMMIT" in os.environ or not (checkout / ".git").exists():
        return os.environ.get("TRAPEZIA_COMMIT")

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()

    with suppress(OSError, subprocess.SubprocessError):
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "-uno") else "")
    return None


def _read_versions() -> dict[str, str]:
    versions = {"trapezia": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
