"""Make streams with a planted event and the text that dates it, as prepared sets to train and test on.

`onset` cuts windows from your videos and compresses them eightfold; `rate` samples synthetic signals.

Example:
  trapezia aperture streams onset --clips a.mp4 b.mp4 --held_out_clips c.mp4 --out sets/onset
"""

from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from trapezia.cli.command import Result
from trapezia.data.media.synthetic.tasks import (
    TASKS,
    TEST_STREAMS,
    TRAIN_STREAMS,
    StreamFolder,
    StreamRequest,
)
from trapezia.stopping import stop_requests


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("task", choices=tuple(TASKS), help="The task.")
    add("--out", required=True, help="The folder to write. Train on its `train`.")
    add("--clips", nargs="+", default=[], help="Videos for the training and validation streams.")
    add("--held_out_clips", nargs="+", default=[], help="Videos of other footage, for the test streams.")
    add("--train_streams", type=int, default=TRAIN_STREAMS, help="Streams to train on.")
    add("--test_streams", type=int, default=TEST_STREAMS, help="Streams of each test, and for validation.")


def run(args: Namespace) -> Result:
    task, folder = TASKS[args.task], StreamFolder(Path(args.out).expanduser())
    request = StreamRequest(task, args.clips, args.held_out_clips, args.train_streams, args.test_streams)
    request.check("--")
    with stop_requests() as stop:
        from trapezia.data.media.synthetic.making import make_streams

        make_streams(request, folder, stop)
    tests = {name: str(folder.test(name)) for name in task.tests}
    shown = f"{folder.train} has {request.train_streams:,} streams to train on. Tests: {', '.join(tests)}."
    return Result({"task": task.name, "train": str(folder.train), "tests": tests}, [shown])
