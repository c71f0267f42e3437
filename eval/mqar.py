"""`eval mqar`: the accuracy of a model that was trained on MQAR, with the size of the state that it needs."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from trapezia.config import read_yaml
from trapezia.data.mqar import BLOCK_SAMPLES, Mqar, number_tokenizer
from trapezia.data.state_tracking import LONGEST, TaskConfig
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary
from trapezia.eval.measures import Measure, Measured, Sample, hash_items
from trapezia.eval.options import INTERVENTION_HELP
from trapezia.eval.results import Evaluation, Record
from trapezia.models.costs import state_size
from trapezia.runs import RunFolder, find_run
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from trapezia.eval.subject import Subject


@dataclass(frozen=True, kw_only=True)
class MqarOptions:
    split: Literal["validation", "test"] = setting("test", "The stream of samples.")
    samples: int = setting(3000, "Number of samples.", ge=1)
    length: int | None = setting(None, "Tokens in a sample. By default, as in training.", ge=4, le=LONGEST)
    pairs: int | None = setting(None, "Pairs in a sample. By default, as in training.", ge=1)


class Block(NamedTuple):
    number: int
    samples: int


def _make_job(options: MqarOptions, subject: Subject) -> Job[Block]:
    task, split = _find_task(options, subject), options.split
    blocks = [
        Block(start // BLOCK_SAMPLES, min(BLOCK_SAMPLES, options.samples - start))
        for start in range(0, options.samples, BLOCK_SAMPLES)
    ]
    return Job(
        evaluator="mqar",
        name=f"mqar-{split}",
        protocol={**asdict(task), "split": split, "samples": options.samples},
        data={"source": f"MQAR {split}", "fingerprint": f"mqar/{split}"},
        batches=[{str(block.number): block} for block in blocks],
        measure=partial(_measure, task, split),
        summarise=partial(_summarise, task, state_size(subject.model.config, task.length)),
    )


def _find_task(options: MqarOptions, subject: Subject) -> Mqar:
    """Take the vocabulary from the tokenizer, and the rest from the options or else the checkpoint's run."""
    source, vocab_size = subject.provenance["source"], subject.tokenizer.vocab_size
    if subject.tokenizer.fingerprint != number_tokenizer(vocab_size).fingerprint:
        raise UserError(f"{source} was not trained on MQAR.", "Train with --config mqar.")
    length, pairs = options.length, options.pairs
    if length is None or pairs is None:
        folder = Path(source).expanduser()
        if not (run := find_run(folder) or RunFolder(folder)).exists():
            raise UserError(f"{source} lies in no run that tells its samples.", "Give --length and --pairs.")
        trained = read_yaml(run.config, typed=True)["task"]
        length, pairs = length or trained["last_length"], pairs or trained.get("pairs", TaskConfig.pairs)
    task = Mqar(vocab_size, length, pairs)
    task.check("--length", "--pairs")
    return task


def _measure(task: Mqar, split: str, subject: Subject, blocks: list[Block]) -> list[Record]:
    records = []
    for number, samples in blocks:
        batch = task.draw_block(split, number)
        rows = subject.score_documents([batch[[row]] for row in range(samples)])
        if not all(np.isfinite(row.nll).all() for row in rows):
            raise subject.not_finite(f"block {number} of MQAR")
        records.append({"correct": [int(row.likeliest.sum()) for row in rows]})
    return records


def _list_accuracies(records: list[Record], pairs: int) -> np.ndarray:
    return np.concatenate([record["correct"] for record in records]) / pairs


def _summarise(task: Mqar, size: int | None, records: list[Record], _folder: Path) -> Summary:
    accuracies = _list_accuracies(records, task.pairs)
    row = [f"{100 * accuracies.mean():.2f}", f"{len(accuracies):,}", "-" if size is None else f"{size:,}"]
    note = f"A guess among the sample's own values gets {100 / task.pairs:.3g}%."
    title = f"MQAR with {task.pairs} pairs in {task.length} tokens"
    table = Table(title, ("accuracy (%)", "samples", "state size"), [row], note)
    return Summary({"accuracy": float(accuracies.mean()), "state_size": size}, [table])


def _list_measures(evaluation: Evaluation) -> Measured:
    records, protocol = sorted(evaluation.records, key=lambda each: int(each["item"])), evaluation.protocol
    measure = Measure("accuracy", "Accuracy", "score", "headline", "samples", length=protocol["length"])
    yield measure, Sample(hash_items(records), [_list_accuracies(records, protocol["pairs"])])


MQAR = Evaluator(
    name="mqar",
    description="""Accuracy on fresh samples of multi-query associative recall, after training on that task.

A query counts if its value is the likeliest token. The result also gives the size of the model's state.

Example:
  trapezia eval mqar runs/mqar --length 512 --pairs 64""",
    options=MqarOptions,
    job=_make_job,
    intervention=INTERVENTION_HELP,
    title="MQAR",
    measures=_list_measures,
    measure_keys=lambda _options: ["accuracy"],
)
