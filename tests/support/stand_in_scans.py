"""Backends with one fault each, for `auto` to choose among. Trials import this in their child processes."""

import ctypes
import os
import signal
import time
from functools import cache

import psutil

from trapezia.kernels.scan import scan


def sound(inputs, state):
    return scan(inputs, state, backend="chunked")


def crashing(inputs, state):
    ctypes.string_at(0)


def hanging(inputs, state):
    time.sleep(3600)


def slow(inputs, state):
    time.sleep(0.25)
    return sound(inputs, state)


def slow_to_start(inputs, state):
    """Like a kernel that is compiled for each shape."""
    _compile(inputs.x.shape)
    return sound(inputs, state)


@cache
def _compile(shape):
    time.sleep(1)


def with_gradient_scaled(name, factor):
    """A scan whose output is right."""

    def faulty(inputs, state):
        tensor = getattr(inputs, name).view_as(getattr(inputs, name))
        if tensor.requires_grad:
            tensor.register_hook(lambda grad: grad * factor)
        return sound(inputs._replace(**{name: tensor}), state)

    return faulty


def wrong_gradient(inputs, state):
    return with_gradient_scaled("log_decay", 1.01)(inputs, state)


def signalled():
    """As when a scheduler signals every process of a job."""
    for number in (signal.SIGUSR1, signal.SIGTERM):
        os.kill(os.getpid(), number)
    return "finished"


def outlive_parent(record):
    record.write_text(str(os.getpid()))
    psutil.Process().parent().kill()
    time.sleep(3600)
