"""Faults to inject into a run. As a program, one rank that plays several runs, to start only once."""

import io
import json
import os
import signal
import sys
import time
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from trapezia.cli.main import main
from trapezia.data.batch import NO_LOSS
from trapezia.data.sampler import Sampler
from trapezia.models.trial import Verdict
from trapezia.ranks import current_ranks
from trapezia.train import backend, checkpoints, engine, launch, loop


@contextmanager
def before_steps(action):
    """Call `action(step, engine)` as each step begins."""
    train_step = loop.Loop.train_step

    def patched(self, step, *arguments):
        action(step, self.engine)
        return train_step(self, step, *arguments)

    with patch.object(loop.Loop, "train_step", patched):
        yield


def signalled(step, name):
    return before_steps(lambda now, _: now == step and os.kill(os.getpid(), signal.Signals[name]))


@contextmanager
def on_its_own_disk(folder):
    """Let a relative path lead elsewhere than for the other rank."""
    with chdir(folder), patch.object(launch, "VISIBILITY_SECONDS", 0.3):
        yield


@contextmanager
def poisoned(steps, only_the_value=False):
    """Make the loss NaN, or else infinite with a gradient that stays finite."""
    current, forward_loss = [0], engine.Engine.forward_loss

    def patched(self, batch):
        loss = forward_loss(self, batch)
        if current[0] not in steps or not torch.is_grad_enabled():
            return loss
        return loss + float("inf") if only_the_value else loss * float("nan")

    with (
        before_steps(lambda step, _: current.__setitem__(0, step)),
        patch.object(engine.Engine, "forward_loss", patched),
    ):
        yield


@contextmanager
def masked():
    """Give samples unequal numbers of targets, some none."""
    whole = Sampler.batch

    def kept(indices):
        return np.asarray(indices) ** 2 % 29

    def batch(self, indices):
        found = whole(self, indices)
        counted = np.arange(self.context) < kept(indices)[:, None]
        return replace(found, targets=np.where(counted, found.targets, NO_LOSS))

    with patch.multiple(Sampler, batch=batch, target_count=lambda _, indices: int(kept(indices).sum())):
        yield


def written_at_once():
    """Let each save be written before the next step, so that a fault which begins later spares it."""
    begin = checkpoints.Checkpoints.begin_save

    def patched(self, *arguments):
        begin(self, *arguments)
        while self.is_writing():
            time.sleep(0.01)

    return patch.object(checkpoints.Checkpoints, "begin_save", patched)


@contextmanager
def disk_full(step):
    """From `step` on, DeepSpeed's files lead to /dev/full."""
    current, save = [0], checkpoints.save_pickled

    def patched(state, path):
        if current[0] >= step:
            path.symlink_to("/dev/full")
        save(state, path)

    with (
        before_steps(lambda now, _: current.__setitem__(0, now)),
        patch.object(checkpoints, "save_pickled", patched),
        written_at_once(),
    ):
        yield


@contextmanager
def slowed(seconds):
    """Make validation and loading take long."""

    def delayed(work):
        return lambda *arguments: (time.sleep(seconds), work(*arguments))[1]

    with (
        patch.object(Sampler, "validation_batch", delayed(Sampler.validation_batch)),
        patch.object(engine.Engine, "load_state", delayed(engine.Engine.load_state)),
    ):
        yield


def overdue():
    return patch.object(checkpoints.Checkpoints, "is_overdue", lambda _: True)


def without_fused_scan():
    return patch.object(backend, "try_candidates", lambda _: {"cpu": Verdict("there is no compiler")})


def play(folder):
    """A fault is [the rank or None for all, a function above, its arguments...]."""
    rank, outcomes = current_ranks().rank, {}
    for name, (words, faults) in json.loads((folder / "script.json").read_text()).items():
        print(f"Rank {rank} plays {name}", flush=True)
        with ExitStack() as stack:
            for where, fault, *arguments in faults:
                if where in (None, rank):
                    stack.enter_context(globals()[fault](*arguments))
            messages = stack.enter_context(redirect_stderr(io.StringIO()))
            outcomes[name] = {"status": main(words), "err": messages.getvalue()}
    (folder / f"rank{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    play(Path(sys.argv[-1]))
