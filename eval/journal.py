"""The records of an unfinished evaluation, through which ranks and attempts meet.

Each process appends to a file that is its alone, so nothing is locked, and a line that a kill cut
short is never continued. A line that does not parse is passed over: its item is measured again.
"""

import json
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trapezia.eval.results import Record
from trapezia.files import glob_paths

JOURNALS_FOLDER = "unfinished"


class Journal:
    def __init__(self, folder: Path, key: str, rank: int) -> None:
        self.records: dict[str, Record] = {}
        self._folder = folder / JOURNALS_FOLDER / key
        self._own = self._folder / f"rank-{rank}-{secrets.token_hex(4)}.jsonl"
        self._bytes_read: dict[Path, int] = {}

    def refresh(self) -> None:
        """Take in what the other processes have written since the last call."""
        with suppress(OSError):  # The first rank removes the files once the result is written.
            for path in glob_paths("*.jsonl", self._folder):
                if path != self._own:
                    self._read_on(path)

    def append(self, records: Iterable[Record]) -> None:
        lines = [json.dumps(record) + "\n" for record in records]
        self._folder.mkdir(parents=True, exist_ok=True)
        # Network file systems promise to show other nodes a file's contents only once it is closed.
        with self._own.open("a", encoding="ascii") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        self._take(lines)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):  # Other settings have unfinished work here.
            self._folder.parent.rmdir()

    def _read_on(self, path: Path) -> None:
        offset = self._bytes_read.get(path, 0)
        with path.open("rb") as file:
            file.seek(offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read[path] = offset + len(whole_lines) + len(newline)
        self._take(whole_lines.splitlines())

    def _take(self, lines: Iterable[str | bytes]) -> None:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                self.records.setdefault(record["item"], record)
