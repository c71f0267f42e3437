"""Writing a task's streams as prepared sets: one to train and validate on, and one for each test."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trapezia import console
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.dataset import is_prepared
from trapezia.data.manifest import read_manifest
from trapezia.data.media.clips import Clip, Document
from trapezia.data.media.parts import MediaPart, resolve_media_path
from trapezia.data.media.synthetic import onsets, pulses
from trapezia.data.media.synthetic.tasks import (
    END,
    INDEX,
    ONSET,
    QUESTION,
    StreamFolder,
    StreamRequest,
    StreamTask,
)
from trapezia.data.media.writing import write_media_dataset
from trapezia.data.tasks import generator
from trapezia.errors import UserError
from trapezia.lock import lock_folder
from trapezia.stopping import StopRequest

Draw = Callable[[np.random.Generator], tuple[Tokens, int]]


def make_streams(request: StreamRequest, folder: StreamFolder, stop: StopRequest) -> None:
    """A stream depends only on its split, its number and the videos. Finished sets are kept."""
    task, count = request.task, request.test_streams
    clips, held_out = (
        tuple(map(resolve_media_path, names)) for names in (request.clips, request.held_out_clips)
    )
    settings: dict[str, Any] = {
        "task": task.name,
        "train_streams": request.train_streams,
        "test_streams": count,
    }
    settings |= _identified(clips, held_out)
    sets = {folder.train: (task.tests[0], clips, {"validation": count, "train": request.train_streams})}
    sets |= {folder.test(name): (name, held_out, {"test": count}) for name in task.tests}
    if folder.index.exists():
        INDEX.read(folder.index)  # It may be a file of the user's.
    with lock_folder(folder.path):
        due = [path for path in sets if not _is_made(path, settings)]
        # Every video is decoded first, so that a faulty one shows at once.
        needed = dict.fromkeys(video for path in due for video in sets[path][1])
        frames = {video: onsets.read_frames(video, stop.check) for video in needed}
        for path in due:
            test, videos, counts = sets[path]
            draw: Draw = partial(pulses.draw, test)
            if task is ONSET:
                draw = partial(onsets.draw, [frames[video] for video in videos], test)
            with console.progress(path.name, sum(counts.values())) as progress:
                write_media_dataset(
                    path,
                    _documents(task, draw, counts, progress, stop),
                    tokenizer=task.tokenizer(),
                    recipe=task.recipe,
                    picture_features=3 * task.recipe.patch**2,
                    validation_documents=counts.get("validation", 0),
                    settings=settings,
                )
        INDEX.write(folder.index, settings)


def _documents(
    task: StreamTask, draw: Draw, counts: Mapping[str, int], progress: console.Progress, stop: StopRequest
) -> Iterator[Document]:
    question, end = task.tokenizer().encode(QUESTION + END)
    for split, count in counts.items():
        for number in range(count):
            stop.check()
            tokens, answer = draw(generator(split, number))
            yield Clip(tokens), np.array([question, answer, end])
            progress.advance()


def _identified(clips: Sequence[Path], held_out: Sequence[Path]) -> dict[str, Any]:
    """Each video's checksum, which a copy under another name shares."""
    digests = {}
    for path in (*clips, *held_out):
        MediaPart("video", path).check_file()
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    trained_on = {digests[path]: path for path in clips}
    for path in held_out:
        if digests[path] in trained_on:
            raise UserError(
                f"{path} is held out, and is the same video as {trained_on[digests[path]]}, which is trained "
                "on. Hold out other footage."
            )
    return {
        "clips": [digests[path] for path in clips],
        "held_out_clips": [digests[path] for path in held_out],
    }


def _is_made(path: Path, settings: Mapping[str, Any]) -> bool:
    if not is_prepared(str(path)):
        return False
    stored = read_manifest(path).settings
    if changed := [key for key, value in settings.items() if stored.get(key) != value]:
        raise UserError(f"{path} holds streams that differ in {changed[0]}. Choose another --out.")
    return True
