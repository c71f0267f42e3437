"""Make one file operation under a folder fail, chosen by its kind and by the line of trapezia that asks."""

import builtins
import io
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import trapezia.files

BY_PATH = "open stat lstat scandir listdir mkdir rename replace unlink rmdir chmod truncate link utime"
BY_DESCRIPTOR = "fsync fstat pread preadv ftruncate"


@dataclass
class FailingFiles:
    """Notes each kind of operation in `seen`. The first of the kind `failing` raises `errno`."""

    folder: Path
    errno: int
    failing: tuple | None = None
    seen: dict = field(default_factory=dict)

    def meet(self, operation, target):
        path = _path_of(target)
        if not path.startswith(str(self.folder)) or (caller := _caller(operation)) is None:
            return
        kind = operation, caller
        is_first = kind not in self.seen
        self.seen[kind] = path
        if is_first and kind == self.failing:
            named = [] if isinstance(target, int) else [path]
            raise OSError(self.errno, os.strerror(self.errno), *named)

    @contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in f"{BY_PATH} {BY_DESCRIPTOR}".split():
                patch.setattr(os, name, self._before(name, getattr(os, name)))
            opener = self._opener(io.open)
            for module in (builtins, io):
                patch.setattr(module, "open", opener)
            yield self

    def _before(self, name, function):
        def call(target=".", *arguments, **options):
            self.meet(name, target)
            return function(target, *arguments, **options)

        return call

    def _opener(self, real):
        class Raw(io.FileIO):
            pass

        def checked(name, operation):
            def method(file, *arguments):
                self.meet(operation, file.fileno())
                return getattr(io.FileIO, name)(file, *arguments)

            setattr(Raw, name, method)

        for name in ("read", "readall", "readinto"):
            checked(name, "read")
        checked("write", "write")

        def open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
            if not _path_of(file).startswith(str(self.folder)):
                return real(file, mode, buffering, encoding, errors, newline, **options)
            self.meet("open", file)
            raw = Raw(file, mode.replace("b", "").replace("t", ""), **options)
            if buffering == 0:
                return raw
            buffered = (
                io.BufferedRandom if "+" in mode else io.BufferedReader if "r" in mode else io.BufferedWriter
            )
            if "b" in mode:
                return buffered(raw)
            return io.TextIOWrapper(buffered(raw), encoding, errors, newline, line_buffering=buffering == 1)

        return open_file


def _path_of(target):
    try:
        return os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fsdecode(target)  # noqa: PTH115
    except (OSError, TypeError):
        return ""


def _caller(operation):
    """The innermost line of trapezia on the stack. A shared helper's reads and writes go by its caller."""
    shared = trapezia.files.__name__ if operation in ("read", "write", "listdir") else None
    frame = sys._getframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("trapezia.") and module != shared:
            return f"{module}:{frame.f_lineno}"
    return None
