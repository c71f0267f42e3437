"""A step's log holds every attempt, each under a heading."""

import os
import re
from datetime import datetime
from pathlib import Path

HEADING = "=== "
TAIL_BYTES = 1 << 16
# As `console.progress` writes it: done, total and the time left.
PROGRESS_LINE = re.compile(r": ([\d,]+)/([\d,]+)\b.*?(?:  (?:(\d+) days?, )?(\d+):(\d\d):(\d\d) left)?$")


def heading(title: str) -> str:
    return f"{HEADING}{datetime.now():%Y-%m-%d %H:%M:%S} {title}"


def begin_attempt(log: Path, title: str, *, private: bool = False) -> None:
    """Only its owner can read a `private` log: a library may print the secrets that it is given."""
    if private:
        log.touch()
        log.chmod(0o600)
    with log.open("a", encoding="utf-8") as file:
        print(heading(title), file=file)


def last_lines(path: Path) -> list[str]:
    """The end of a text file, less a last line that is still being written."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        lines = file.read().decode(errors="replace").split("\n")[:-1]
    return lines[1:] if start else lines


def last_attempt(log: Path) -> list[str]:
    lines = last_lines(log)
    starts = [index for index, line in enumerate(lines) if line.startswith(HEADING)]
    return lines[starts[-1] + 1 :] if starts else lines


def complaint(log: Path) -> str:
    """The line that best says why the last attempt failed."""
    lines = [line.strip() for line in last_attempt(log) if line.strip()]
    refusals = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    exceptions = [line for line in lines if "Error: " in line]
    return (refusals or exceptions or lines[-1:] or ["It wrote nothing."])[0]
