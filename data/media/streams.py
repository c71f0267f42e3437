"""Make the streams of the synthetic tasks, and write them as prepared media sets.

An onset stream is a window of a real video, in which a magenta square appears and stays. A rate stream is a
pulse in a noisy signal of three channels, which can be sampled at any rate.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trapezia import console
from trapezia.data.aperture.policies import compress
from trapezia.data.aperture.support import Support, boxes
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.manifest import is_prepared, read_manifest
from trapezia.data.media.clips import Clip, Document
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart, resolve_media_path
from trapezia.data.media.stream_tasks import (
    END,
    INDEX,
    ONSET,
    QUESTION,
    RATE,
    StreamFolder,
    StreamRequest,
    StreamTask,
)
from trapezia.data.media.writing import write_media_dataset
from trapezia.data.order import make_generator
from trapezia.errors import UserError
from trapezia.lock import lock_folder
from trapezia.stopping import StopRequest

# The onset task
SIDE = ONSET.recipe.picture_size
SQUARE = SIDE // 2
MAGENTA = np.array([1, -1, 1], np.float32)
FAINTEST = 0.5  # the square's least opacity
# The rate task
PULSE_SECONDS = 0.1  # its standard deviation
SWELL, FASTEST_SWELL_HERTZ = 0.2, 1.0  # of the slow wave under it
NOISE = 0.05

Draw = Callable[[np.random.Generator], tuple[Tokens, int]]  # gives a stream and the bin of its event


def make_streams(request: StreamRequest, folder: StreamFolder, stop: StopRequest) -> None:
    """Write the set to train on, and a set for each test. Those that are already finished are kept.

    A stream depends only on its split, its number and the videos.
    """
    task, count = request.task, request.test_streams
    clips, held_out = (
        tuple(map(resolve_media_path, names)) for names in (request.clips, request.held_out_clips)
    )
    settings: dict[str, Any] = {
        "task": task.name,
        "train_streams": request.train_streams,
        "test_streams": count,
    }
    settings |= _identify_videos(clips, held_out)
    sets = {folder.train: (task.tests[0], clips, {"validation": count, "train": request.train_streams})}
    sets |= {folder.test(name): (name, held_out, {"test": count}) for name in task.tests}
    if folder.index.exists():
        INDEX.read(folder.index)  # It may be a file of the user's.
    with lock_folder(folder.path):
        due = [path for path in sets if not _is_made(path, settings)]
        # Every video is decoded first, so that a damaged one shows at once.
        needed = dict.fromkeys(video for path in due for video in sets[path][1])
        frames = {video: read_frames(video, stop.check) for video in needed}
        for path in due:
            test, videos, counts = sets[path]
            draw: Draw = partial(draw_pulse, test)
            if task is ONSET:
                draw = partial(draw_onset, [frames[video] for video in videos], test)
            with console.progress(path.name, sum(counts.values())) as progress:
                write_media_dataset(
                    path,
                    _draw_documents(task, draw, counts, progress, stop),
                    tokenizer=task.tokenizer(),
                    recipe=task.recipe,
                    picture_features=3 * task.recipe.patch**2,
                    validation_documents=counts.get("validation", 0),
                    settings=settings,
                )
        INDEX.write(folder.index, settings)


def _draw_documents(
    task: StreamTask, draw: Draw, counts: Mapping[str, int], progress: console.Progress, stop: StopRequest
) -> Iterator[Document]:
    question, end = task.tokenizer().encode(QUESTION + END)
    for split, count in counts.items():
        for number in range(count):
            stop.check()
            tokens, answer = draw(make_generator(split, number))
            yield Clip(tokens), np.array([question, answer, end])
            progress.advance()


def _identify_videos(clips: Sequence[Path], held_out: Sequence[Path]) -> dict[str, Any]:
    """Return the videos' checksums, and refuse a held-out video that is also trained on under any name."""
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
    """Say whether a set is finished, and refuse one that was made with other settings."""
    if not is_prepared(path):
        return False
    stored = read_manifest(path).settings
    if changed := [key for key, value in settings.items() if stored.get(key) != value]:
        raise UserError(f"{path} holds streams that differ in {changed[0]}. Choose another --out.")
    return True


# Drawing one stream


def read_frames(path: Path, check: Callable[[], None]) -> np.ndarray:
    """Read a video's (frames, y, x, colour) features. Streams replay them at the task's own rate."""
    blocks = []
    for _, tokens in Encoder(ONSET.recipe).blocks(MediaPart("video", path)):
        check()
        blocks.append(tokens.features.numpy())
    frames = np.concatenate(blocks).reshape(-1, SIDE, SIDE, 3)
    if len(frames) < ONSET.frames:
        raise UserError(
            f"{path} gives {len(frames)} frames at up to {ONSET.recipe.fps:g} a second, and a stream takes "
            f"{ONSET.frames}. Name a longer video."
        )
    return frames


def draw_onset(videos: Sequence[np.ndarray], policy: str, random: np.random.Generator) -> tuple[Tokens, int]:
    """Draw a stream and the bin of its onset. Equal generators give the same frames to every policy."""
    video = videos[int(random.integers(len(videos)))]
    start, onset = random.integers(len(video) - ONSET.frames + 1), int(random.integers(ONSET.frames))
    frames = video[start : start + ONSET.frames].copy()
    y, x = random.integers(SIDE - SQUARE + 1, size=2)
    covered = frames[onset:, y : y + SQUARE, x : x + SQUARE]
    covered += random.uniform(FAINTEST, 1) * (MAGENTA - covered)
    tokens = Tokens(torch.from_numpy(frames).flatten(1), _make_frame_support(ONSET, ONSET.recipe.fps))
    return compress(tokens, policy, ONSET.recipe.picture_tokens), onset * ONSET.bins // ONSET.frames


def draw_pulse(test: str, random: np.random.Generator) -> tuple[Tokens, int]:
    """Draw a stream and the bin of its peak. Equal generators give the same signal for every test."""
    peak, height = random.uniform(0, RATE.seconds), random.uniform(0.5, 1.0)
    hertz, phase = random.uniform(0, FASTEST_SWELL_HERTZ, 3), random.uniform(0, 2 * np.pi, 3)
    # A frame has mass 1, unless the test weights it by how long it lasts against a training frame.
    fps, _, weighted = test.partition("fps")
    support = _make_frame_support(RATE, int(fps), RATE.recipe.fps / int(fps) if weighted else 1.0)
    times = support.centre[:, :1].numpy()
    signal = height * np.exp(-0.5 * ((times - peak) / PULSE_SECONDS) ** 2)
    signal = signal + SWELL * np.sin(2 * np.pi * hertz * times + phase)
    signal += random.normal(0, NOISE, signal.shape)
    return Tokens(torch.from_numpy(signal).float(), support), int(peak / RATE.seconds * RATE.bins)


@cache
def _make_frame_support(task: StreamTask, fps: float, mass: float = 1.0) -> Support:
    """Make the (frames,) supports of a stream's whole frames."""
    frames = range(round(task.seconds * fps))
    lower, upper = [(i / fps, 0, 0) for i in frames], [((i + 1) / fps, 1, 1) for i in frames]
    return boxes(task.recipe.bank(), lower, upper, mass)
