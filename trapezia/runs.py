"""The layout of a run folder."""

import json
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trapezia.errors import UserError
from trapezia.files import Format, glob_paths, read_json

DIVERGED = Format("trapezia.diverged", 1)
# A run blew up if its loss ends this many nats above its first, or above the lowest that it held.
RISE_FROM_FIRST, RISE_FROM_LOWEST = 1.0, 2.0
STRETCHES = 20  # Losses are judged by their median over each twentieth of a run, so a spike does not count.
# A loss is a spike if it exceeds the median of the steps just before it by this many nats, and by this many
# of their median deviations, which for normal noise is about 7 standard deviations.
SPIKE_NATS, SPIKE_DEVIATIONS = 0.5, 10
SPIKE_WINDOW, LEAST_SPIKE_WINDOW = 50, 20  # steps
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # of each distribution in diagnostics.jsonl
# config.yaml leaves these keys out at their defaults, and a report counts them when another run sets them.
IMPLIED_SETTINGS: dict[str, Any] = {
    "optimizer.name": "adamw",
    "optimizer.schedule": "cosine",
    "optimizer.cooldown_holds": False,
    "data.carry_state": False,
    "data.carry_steps": 128,
    "task.pairs": 16,
    "task.vocab_size": 8192,
}


class Spike(NamedTuple):
    """A sudden rise of the training loss."""

    step: int  # of its peak
    loss: float
    usual: float  # the median loss before it


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def parse_step(folder: Path) -> int | None:
    """Return the step in the name of a folder such as `step-00000040`."""
    match = re.fullmatch(r"step-(\d{8,})", folder.name)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class RunFolder:
    """The paths of one run's files, and readers of those that need no torch."""

    path: Path

    @property
    def config(self) -> Path:
        """The resolved training configuration."""
        return self.path / "config.yaml"

    @property
    def provenance(self) -> Path:
        """The run's versions, commit, backend and data fingerprint."""
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def diagnostics(self) -> Path:
        """Figures by layer, every so many steps."""
        return self.path / "diagnostics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def wandb(self) -> Path:
        return self.path / "wandb"

    @property
    def finished(self) -> Path:
        """A marker that exists once the last step's checkpoint is on disk."""
        return self.path / "finished.json"

    @property
    def diverged(self) -> Path:
        """A marker that exists if the latest start of the run gave up on non-finite numbers."""
        return self.path / "diverged.json"

    def exists(self) -> bool:
        return self.config.is_file()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / step_name(step)

    def checkpoint_steps(self) -> list[int]:
        return _list_steps(self.path / "checkpoints")

    def evaluation(self, step: int) -> Path:
        """Return the folder that holds one folder of results for each evaluation of that step."""
        return self.path / "eval" / step_name(step)

    def evaluated_steps(self) -> list[int]:
        return _list_steps(self.path / "eval")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Read one record for each step. A last line that a kill cut short is left out."""
        return _read_records(self.metrics)

    def read_diagnostics(self) -> list[dict[str, Any]]:
        """Read one record for each step that was diagnosed. Runs of earlier releases have none."""
        return _read_records(self.diagnostics)

    def loss_spikes(self) -> list[Spike]:
        return find_spikes(self.read_metrics())

    def find_best_checkpoint(
        self, metric: str, records: list[dict[str, Any]] | None = None
    ) -> tuple[float, int]:
        """Give the highest `metric` among the kept checkpoints, and its step.

        A tie goes to the one that checkpoint.keep_best marked, which is the earliest, or else to the latest.
        A caller that has read the validations passes them as `records`.
        """
        kept = set(self.checkpoint_steps())
        scored = [
            (record[metric], record.get("best", False), record["step"])
            for record in (self.read_metrics() if records is None else records)
            if record["step"] in kept and record.get(metric) is not None
        ]
        if not scored:
            raise UserError(f"{self.path} has no validated checkpoint yet.", "Train it further.")
        score, _, step = max(scored)
        return score, step

    def divergence(self, records: list[dict[str, Any]] | None = None) -> str | None:
        """Say why the run counts as diverged, if it does. A run that is still under way may yet recover.

        A caller that has read the metrics passes them as `records`.
        """
        if self.diverged.is_file():
            return DIVERGED.read(self.diverged)["reason"]
        if not self.finished.is_file():
            return None
        records = self.read_metrics() if records is None else records
        parent = read_json(self.provenance).get("parent") if self.provenance.is_file() else None
        while parent and not any(key.partition(".")[0] == "data" for key in parent["changes"]):
            parent = parent.get("parent")
        # Losses from before a branch changed the data are no measure for those after it.
        return _explain_blow_up(records[parent["step"] :] if parent else records)


def find_spikes(records: list[dict[str, Any]]) -> list[Spike]:
    """Find the spikes in a run's metrics. High losses that follow each other closely count as one."""
    records = [record for record in records if record.get("loss") is not None]
    losses = [record["loss"] for record in records]
    spikes: list[Spike] = []
    last_high = 0
    for index in range(LEAST_SPIKE_WINDOW, len(losses)):
        loss, before = losses[index], losses[max(index - SPIKE_WINDOW, 0) : index]
        if loss <= min(before) + SPIKE_NATS:  # which spares the medians at almost every step
            continue
        usual = statistics.median(before)
        deviation = statistics.median(abs(each - usual) for each in before)
        if loss <= usual + max(SPIKE_NATS, SPIKE_DEVIATIONS * deviation):
            continue
        if not spikes or index - last_high > LEAST_SPIKE_WINDOW:
            spikes.append(Spike(records[index]["step"], loss, usual))
        elif loss > spikes[-1].loss:
            spikes[-1] = spikes[-1]._replace(step=records[index]["step"], loss=loss)
        last_high = index
    return spikes


def _read_records(path: Path) -> list[dict[str, Any]]:
    if not path.is_file():
        return []
    records = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        try:
            records.append(json.loads(line))
        except ValueError as error:
            raise UserError(f"{path}, line {number}, is damaged: {error}.") from error
    return records


def _explain_blow_up(records: list[dict[str, Any]]) -> str | None:
    if records and records[-1].get("validation_loss", 0) is None:
        return "Its last validation loss is not finite."
    losses = [record["loss"] for record in records if record.get("loss") is not None]
    if not losses:
        return None
    span = max(len(losses) // STRETCHES, 1)
    last, *earlier = (
        statistics.median(losses[end - span : end]) for end in range(len(losses), span - 1, -span)
    )
    if last > losses[0] + RISE_FROM_FIRST:
        return f"Its loss began at {losses[0]:.3g} and ended at {last:.3g}."
    if earlier and last > min(earlier) + RISE_FROM_LOWEST:
        return f"Its loss fell to {min(earlier):.3g} and ended at {last:.3g}."
    return None


def find_run(checkpoint: Path) -> RunFolder | None:
    """Return the run that a checkpoint lies in, if any."""
    checkpoint = checkpoint.resolve()
    run = RunFolder(checkpoint.parent.parent)
    step = parse_step(checkpoint)
    return run if step is not None and run.checkpoint(step) == checkpoint and run.exists() else None


def _list_steps(folder: Path) -> list[int]:
    steps = (parse_step(entry) for entry in glob_paths("step-*", folder))
    return sorted(step for step in steps if step is not None)
