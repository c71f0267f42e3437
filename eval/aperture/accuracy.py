"""`eval aperture`: how often a model names the right bin, on each test of a task and under the controls.

torch is imported inside the functions that need it, so that `--help` and the report can load this module.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from trapezia.data.media.stream_tasks import ONSET, StreamFolder, StreamTask
from trapezia.errors import UserError
from trapezia.eval.evaluator import Evaluator
from trapezia.eval.job import Job, Summary
from trapezia.eval.measures import Measure, Measured, Role, Sample, group_records
from trapezia.eval.results import Evaluation, Record, fingerprint
from trapezia.settings import setting
from trapezia.tables import Table

if TYPE_CHECKING:
    from torch import Tensor

    from trapezia.data.aperture.tokens import Tokens
    from trapezia.data.media.clips import Clip, Document
    from trapezia.data.media.dataset import MediaDataset
    from trapezia.eval.subject import Subject

BLOCK_STREAMS = 128  # scored together
SHUFFLED, PERMUTED_WIDTHS = CONTROLS = "shuffled", "permuted-widths"  # They alter the first test's streams.


@dataclass(frozen=True, kw_only=True)
class ApertureOptions:
    data: str = setting(..., "The folder of streams.")
    split: Literal["validation", "test"] = setting("validation", "Which streams to score.")
    limit: int | None = setting(
        None, "At most this many streams of each condition. The result is marked as cut short.", ge=1
    )


class Block(NamedTuple):
    condition: str
    streams: range


def _make_job(options: ApertureOptions, subject: Subject) -> Job[Block]:
    from trapezia.data.media.dataset import open_media_dataset
    from trapezia.eval.subject import check_same_media

    folder, split = StreamFolder(Path(options.data).expanduser().absolute()), options.split
    task = folder.task()
    # Validation streams are cut from the training clips, and exist for the first test alone.
    paths = {name: folder.test(name) for name in task.tests}
    paths = paths if split == "test" else {task.tests[0]: folder.train}
    sets = {name: open_media_dataset(path) for name, path in paths.items()}
    first = sets[task.tests[0]]
    source = subject.provenance["source"]
    if subject.recipe is None or subject.tokenizer.fingerprint != task.tokenizer().fingerprint:
        raise UserError(f"{source} was not trained on {task.name} streams.", f"Train it on {folder.train}.")
    check_same_media(source, subject.recipe, folder.path, first.recipe)
    # The frames of a rate stream are all equally wide.
    sets |= dict.fromkeys((SHUFFLED, PERMUTED_WIDTHS) if task is ONSET else (SHUFFLED,), first)
    stored_as = "train" if split == "test" else split  # A test's set is not divided.
    streams = range(first.documents(stored_as))[: options.limit]
    return Job(
        evaluator="aperture",
        name=f"aperture-{split}",
        protocol={"task": task.name, "split": split, "conditions": list(sets), "streams": len(streams)},
        data={"source": str(folder.path), "fingerprint": fingerprint(s.fingerprint for s in sets.values())},
        batches=[
            {f"{name}/{start}": Block(name, streams[start : start + BLOCK_STREAMS])}
            for name in sets
            for start in streams[::BLOCK_STREAMS]
        ],
        measure=partial(_measure, task, sets, stored_as),
        summarise=partial(_summarise, task),
        limit=options.limit,
    )


def with_permuted_widths(tokens: Tokens, random: np.random.Generator) -> Tokens:
    """Give each token the shape and the mass of a random one, around its own content and centre."""
    import torch

    from trapezia.data.aperture.support import translate

    others = tokens.support[torch.from_numpy(random.permutation(len(tokens)))]
    return replace(tokens, support=translate(others, tokens.support.centre - others.centre))


def _read_stream(dataset: MediaDataset, split: str, condition: str, index: int) -> tuple[Clip, np.ndarray]:
    """Read a stream under a condition, with the ids of its question, answer and end."""
    from trapezia.data.media.clips import Clip

    clip, text = dataset.read(split, index)
    if condition == SHUFFLED:  # Streams are drawn independently, so the next is as good as a random one.
        clip, _ = dataset.read(split, (index + 1) % dataset.documents(split))
    assert isinstance(clip, Clip) and clip.picture and isinstance(text, np.ndarray)
    if condition == PERMUTED_WIDTHS:
        clip = Clip(with_permuted_widths(clip.picture, np.random.default_rng(index)))
    return clip, text


def _measure(
    task: StreamTask, sets: Mapping[str, MediaDataset], split: str, subject: Subject, blocks: list[Block]
) -> list[Record]:
    records = []
    for condition, streams in blocks:
        documents = [_read_stream(sets[condition], split, condition, index) for index in streams]
        logits = _next_logits(subject, [(clip, text[:1]) for clip, text in documents])[:, : task.bins]
        if not logits.isfinite().all():
            raise subject.not_finite(f"the {condition} streams")
        answers = [int(text[1]) for _, text in documents]
        records.append(
            {"condition": condition, "answers": answers, "predictions": logits.argmax(-1).tolist()}
        )
    return records


def _next_logits(subject: Subject, prompts: Sequence[Document]) -> Tensor:
    """Return the logits after each prompt, (prompts, vocabulary), from one row with resets between them."""
    import torch

    from trapezia.data.media.clips import lay_out
    from trapezia.models.media import Media
    from trapezia.models.streaming import stream

    model = subject.model
    row = lay_out([part for prompt in prompts for part in prompt], model.config.readout)
    ends = torch.tensor([sum(map(len, prompt)) for prompt in prompts]).cumsum(0)
    resets = torch.isin(torch.arange(int(ends[-1])), ends)[None]
    pieces = stream(model, torch.from_numpy(row.inputs), resets=resets, media=Media.from_rows(row.media))
    return model.logits(torch.cat([hidden[0] for _, hidden, _ in pieces])[ends - 1])


def _summarise(task: StreamTask, records: list[Record], _folder: Path) -> Summary:
    correct: dict[str, list[bool]] = {}
    for record in records:
        correct.setdefault(record["condition"], []).extend(np.equal(record["answers"], record["predictions"]))
    accuracy = {name: 100 * float(np.mean(found)) for name, found in correct.items()}
    rows = [[name, f"{accuracy[name]:.2f}", f"{len(found):,}"] for name, found in correct.items()]
    table = Table(task.title, ("condition", "accuracy", "streams"), rows, f"Chance is {100 / task.bins:.2f}.")
    return Summary({"task": task.name, "accuracy": accuracy}, [table])


def _measures(evaluation: Evaluation) -> Measured:
    conditions = group_records(evaluation.records, "condition")
    for index, name in enumerate(evaluation.protocol["conditions"]):
        answers, predictions = (
            np.concatenate([block[key] for block in conditions[name]]) for key in ("answers", "predictions")
        )
        role: Role = "detail" if index else "headline"
        measure = Measure(f"accuracy/{name}", f"Accuracy, {name}", "score", role, "streams")
        yield measure, Sample(fingerprint([answers.tobytes()]), [(answers == predictions).astype(np.float64)])


APERTURE = Evaluator(
    name="aperture",
    description="""Accuracy on the streams of `trapezia aperture streams`, also with shuffled media or widths.

The split is validation unless you ask for the tests, which are meant to be looked at once.

Example:
  trapezia eval aperture runs/exact --data sets/onset --split test""",
    options=ApertureOptions,
    job=_make_job,
    measures=_measures,
    report=("aperture", "report"),
    study_data="streams",
)
