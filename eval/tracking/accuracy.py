"""Scaled accuracy on fresh samples of a state-tracking task, by length."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trapezia.data.tasks import Task, draw_held_out
from trapezia.eval.job import Job, Summary
from trapezia.eval.results import Record
from trapezia.eval.subject import Subject
from trapezia.models.streaming import prefill
from trapezia.tables import Table

BLOCK_SAMPLES = 32


class Block(NamedTuple):
    length: int
    number: int
    samples: int


def tracking_job(task: Task, split: str, samples: Mapping[int, int]) -> Job[Block]:
    """`samples` gives their number for each length."""
    blocks = [
        Block(length, start // BLOCK_SAMPLES, min(BLOCK_SAMPLES, count - start))
        for length, count in sorted(samples.items())
        for start in range(0, count, BLOCK_SAMPLES)
    ]
    return Job(
        evaluator="tracking",
        name=f"tracking-{split}",
        protocol={"task": task.name, "split": split, "samples": dict(sorted(samples.items()))},
        data={"source": f"{task.name} {split}", "fingerprint": f"{task.name}/{split}"},
        batches=[{f"{block.length}/{block.number}": block} for block in blocks],
        measure=partial(_measure, task, split),
        summarise=partial(_summarise, task),
    )


def are_correct(task: Task, logits: Tensor, answers: np.ndarray) -> list[bool]:
    """The likeliest of the possible answers is the model's. A non-finite one is wrong."""
    logits = logits[:, : task.modulus].float().cpu()
    return ((logits.argmax(-1) == torch.from_numpy(answers)) & logits.isfinite().all(-1)).tolist()


def _measure(task: Task, split: str, subject: Subject, blocks: list[Block]) -> list[Record]:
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
    outcomes: dict[int, list[int]] = {}
    for record in records:
        outcomes.setdefault(record["length"], []).extend(record["correct"])
    scaled = {length: task.scaled_accuracy(float(np.mean(found))) for length, found in outcomes.items()}
    rows = [[str(length), f"{scaled[length]:.2f}", f"{len(found):,}"] for length, found in outcomes.items()]
    table = Table(
        task.name, ("length", "scaled accuracy", "samples"), rows, "0 is chance, and 100 is no error."
    )
    by_length = {str(length): value for length, value in scaled.items()}
    return Summary({"task": task.name, "scaled_accuracy": by_length}, [table])
