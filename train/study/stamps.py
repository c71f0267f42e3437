"""Noticing that a file which an evaluation reads was edited under the same name."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from trapezia.eval.options import intervention_file
from trapezia.eval.results import fingerprint
from trapezia.train.study.folder import StudyFolder

PATH_FLAGS = ("tokenizer", "data", "clips", "prompts", "lambada", "relations", "include_path")
INTERVENTION_FLAGS = ("intervention", "conditions")


@dataclass
class Stamps:
    """Sizes and times only. The evaluator goes by content, so a false alarm measures nothing again."""

    folder: StudyFolder
    _known: dict[str, str] = field(default_factory=dict)  # Every run reads the same places.

    def of(self, command: Sequence[str]) -> Mapping[str, str]:
        """A digest for each place that the command names and that is on this disk, outside the study."""
        places = list(_places(command))
        for place in set(places) - self._known.keys():
            self._known[place] = self._stamp(place)
        return {place: self._known[place] for place in places if self._known[place]}

    def _stamp(self, place: str) -> str:
        place = os.path.expanduser(place)  # noqa: PTH111
        matches = [place] if os.path.lexists(place) else glob.glob(place, recursive=True)  # noqa: PTH207
        seen: set[Path] = set()
        files = [line for match in sorted(matches) for line in self._files(Path(match), seen)]
        return fingerprint(files) if files else ""

    def _files(self, path: Path, seen: set[Path]) -> Iterator[str]:
        with suppress(OSError, RuntimeError):  # the second for a loop of links
            real = path.resolve()
            if real in seen or real.is_relative_to(self.folder.path.resolve()):
                return
            seen.add(real)
            if not path.is_dir():
                status = path.stat()
                yield f"{path} {status.st_size} {status.st_mtime_ns}"
                return
            for entry in sorted(path.iterdir()):
                if not entry.name.startswith(".") and entry.name != "__pycache__":
                    yield from self._files(entry, seen)


def _places(command: Sequence[str]) -> Iterator[str]:
    for index, word in enumerate(command):
        values = takewhile(lambda word: not word.startswith("--"), command[index + 1 :])
        if word in (f"--{flag}" for flag in PATH_FLAGS):
            yield from values
        elif word in (f"--{flag}" for flag in INTERVENTION_FLAGS):
            yield from filter(None, map(intervention_file, values))
