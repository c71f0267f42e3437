"""How often a model names the right bin: on each test of a task, and under the controls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from trapezia.data.aperture.support import translate
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.media.clips import Clip, Document, lay_out
from trapezia.data.media.dataset import MediaDataset, open_media_dataset
from trapezia.data.media.synthetic.tasks import ONSET, StreamFolder, StreamTask
from trapezia.errors import UserError
from trapezia.eval.aperture.controls import PERMUTED_WIDTHS, SHUFFLED
from trapezia.eval.job import Job, Summary
from trapezia.eval.results import Record, fingerprint
from trapezia.eval.subject import Subject, check_same_media
from trapezia.models.media import Media
from trapezia.models.streaming import stream
from trapezia.tables import Table

BLOCK_STREAMS = 128


class Block(NamedTuple):
    condition: str
    streams: range


def aperture_job(subject: Subject, folder: StreamFolder, split: str, limit: int | None = None) -> Job[Block]:
    """Validation streams are cut from the training clips, and exist for the first test alone."""
    task = folder.task()
    paths = {name: folder.test(name) for name in task.tests}
    paths = paths if split == "test" else {task.tests[0]: folder.train}
    sets = {name: open_media_dataset(path) for name, path in paths.items()}
    first = sets[task.tests[0]]
    source = subject.provenance["source"]
    if subject.recipe is None or subject.tokenizer.fingerprint != task.tokenizer().fingerprint:
        raise UserError(f"{source} was not trained on {task.name} streams. Train it on {folder.train}.")
    check_same_media(source, subject.recipe, folder.path, first.recipe)
    # The frames of a rate stream are all equally wide.
    sets |= dict.fromkeys((SHUFFLED, PERMUTED_WIDTHS) if task is ONSET else (SHUFFLED,), first)
    stored_as = "train" if split == "test" else split  # A test's set is not divided.
    streams = range(first.documents(stored_as))[:limit]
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
        limit=limit,
    )


def with_permuted_widths(tokens: Tokens, random: np.random.Generator) -> Tokens:
    """Each token keeps its content and its centre, and takes the shape and the mass of a random one."""
    others = tokens.support[torch.from_numpy(random.permutation(len(tokens)))]
    return replace(tokens, support=translate(others, tokens.support.centre - others.centre))


def _read(dataset: MediaDataset, split: str, condition: str, index: int) -> tuple[Clip, np.ndarray]:
    """A stream, and the ids of its question, answer and end."""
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
        documents = [_read(sets[condition], split, condition, index) for index in streams]
        logits = _next_logits(subject, [(clip, text[:1]) for clip, text in documents])[:, : task.bins]
        if not logits.isfinite().all():
            raise subject.not_finite(f"the {condition} streams")
        answers = [int(text[1]) for _, text in documents]
        records.append(
            {"condition": condition, "answers": answers, "predictions": logits.argmax(-1).tolist()}
        )
    return records


def _next_logits(subject: Subject, prompts: Sequence[Document]) -> torch.Tensor:
    """The prompts lie end to end in one row, with a reset between them."""
    model = subject.model
    row = lay_out([part for prompt in prompts for part in prompt], model.config.readout)
    ends = torch.tensor([sum(map(len, prompt)) for prompt in prompts]).cumsum(0)
    resets = torch.isin(torch.arange(int(ends[-1])), ends)[None]
    pieces = stream(model, torch.from_numpy(row.inputs), resets=resets, media=Media.of(row.media))
    return model.logits(torch.cat([hidden[0] for _, hidden, _ in pieces])[ends - 1])


def _summarise(task: StreamTask, records: list[Record], _folder: Path) -> Summary:
    outcomes: dict[str, list[bool]] = {}
    for record in records:
        outcomes.setdefault(record["condition"], []).extend(
            np.equal(record["answers"], record["predictions"])
        )
    accuracy = {name: 100 * float(np.mean(found)) for name, found in outcomes.items()}
    rows = [[name, f"{accuracy[name]:.2f}", f"{len(found):,}"] for name, found in outcomes.items()]
    table = Table(task.title, ("condition", "accuracy", "streams"), rows, f"Chance is {100 / task.bins:.2f}.")
    return Summary({"task": task.name, "accuracy": accuracy}, [table])
