"""`eval tracking`: scaled accuracy on fresh samples of a state-tracking task, by length."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from trapezia.data.state_tracking import (
    LONGEST,
    SHORTEST,
    TEST_DRAW,
    Task,
    TaskConfig,
    draw_held_out,
    find_task,
)
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary
from trapezia.eval.options import INTERVENTION_HELP
from trapezia.eval.results import Record
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from torch import Tensor

    from trapezia.eval.subject import Subject

BLOCK_SAMPLES = 32  # drawn and scored together
TEST_SAMPLES = 8192
METRIC = "validation_scaled_accuracy"  # in metrics.jsonl


@dataclass(frozen=True, kw_only=True)
class TrackingOptions:
    split: Literal["validation", "test"] = setting("validation", "The stream of samples.")
    lengths: tuple[int, ...] = setting(
        (TaskConfig.test_length,), "Lengths, with the answer.", ge=SHORTEST, le=LONGEST
    )
    samples: int = setting(TaskConfig.validation_samples, "Samples of each length.", ge=1)


class Block(NamedTuple):
    length: int
    number: int
    samples: int


def tracking_job(task: Task, split: str, samples: Mapping[int, int], part: int = 0) -> Job[Block]:
    """Make the job that scores `samples[length]` samples at each length. No two parts share a sample."""
    blocks = []
    for length, count in sorted(samples.items()):
        starts = range(0, count, BLOCK_SAMPLES)
        for number, start in enumerate(starts, part * len(starts)):
            blocks.append(Block(length, number, min(BLOCK_SAMPLES, count - start)))
    protocol = {"task": task.name, "split": split, "samples": dict(sorted(samples.items()))}
    stream = f"test-{TEST_DRAW}" if split == "test" else split
    return Job(
        evaluator="tracking",
        name=f"tracking-{split}",
        protocol=protocol | ({"part": part} if part else {}),
        data={"source": f"{task.name} {split}", "fingerprint": f"{task.name}/{stream}"},
        batches=[{f"{block.length}/{block.number}": block} for block in blocks],
        measure=partial(_measure, task, split),
        summarise=partial(_summarise, task),
    )


def list_validations(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Pick from a run's metrics the records that have a validation's scaled accuracy."""
    return [record for record in records if record.get(METRIC) is not None]


def are_correct(task: Task, logits: Tensor, answers: np.ndarray) -> list[bool]:
    """Mark the rows of (b, vocabulary) logits whose likeliest possible answer is right, and finite."""
    scores = logits[:, : task.modulus].detach().float().cpu().numpy()
    return ((scores.argmax(-1) == answers) & np.isfinite(scores).all(-1)).tolist()


def _make_job(options: TrackingOptions, subject: Subject) -> Job[Block]:
    task = find_task(subject.tokenizer, subject.provenance["source"])
    return tracking_job(task, options.split, dict.fromkeys(options.lengths, options.samples))


def _measure(task: Task, split: str, subject: Subject, blocks: list[Block]) -> list[Record]:
    import torch

    from trapezia.models.streaming import prefill

    records = []
    for length, number, samples in blocks:
        inputs, answers = (
            part[:samples] for part in draw_held_out(task, split, length, number, BLOCK_SAMPLES)
        )
        intervention = subject.intervention_over(inputs.shape[1])
        hidden, _ = prefill(subject.model, torch.from_numpy(inputs), intervention=intervention)
        correct = are_correct(task, subject.model.logits(hidden), answers)
        records.append({"length": length, "correct": list(map(int, correct))})
    return records


def _summarise(task: Task, records: list[Record], _folder: Path) -> Summary:
    correct: dict[int, list[int]] = {}
    for record in records:
        correct.setdefault(record["length"], []).extend(record["correct"])
    scaled = {length: task.scaled_accuracy(float(np.mean(found))) for length, found in correct.items()}
    rows = [[str(length), f"{scaled[length]:.2f}", f"{len(found):,}"] for length, found in correct.items()]
    note = "0 is chance, and 100 is no error."
    table = Table(task.name, ("length", "scaled accuracy", "samples"), rows, note)
    by_length = {str(length): value for length, value in scaled.items()}
    return Summary({"task": task.name, "scaled_accuracy": by_length}, [table])


TRACKING = Evaluator(
    name="tracking",
    description="""Scaled accuracy of a state-tracking model on fresh samples, by length.

The split is validation unless you ask for the test set, which `trapezia tracking` is meant to look at once.

Example:
  trapezia eval tracking runs/mod3 --lengths 160 224 1000""",
    options=TrackingOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    precision="fp32",  # A symbol's angle is rounded alike every time, so in bf16 the errors add up.
)
