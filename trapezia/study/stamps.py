"""The content of what a step reads from the user's disk, so that an edit under the same name shows."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trapezia.data.digests import compute_digests
from trapezia.data.manifest import MANIFEST
from trapezia.data.tokenizer import SPECIAL_TOKENS
from trapezia.errors import UserError, is_transient
from trapezia.eval.evaluator import flags_from_argv
from trapezia.eval.registry import find_evaluator
from trapezia.eval.results import fingerprint
from trapezia.files import glob_paths
from trapezia.study.folder import StudyFolder
from trapezia.study.steps import CONTENT, flag_values

PATH_FLAGS = ("tokenizer", "data", "prompts", "lambada", "relations", "include_path")
INTERVENTION_FLAGS = ("intervention", "conditions")
DATA_FILES = re.compile(r"^( *)data_files:(.*(?:\n\1[ -].*)*)", re.MULTILINE)  # in a task of lm-eval

Digests = Mapping[str, str]  # of files, by path


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """An input may be deleted once it has served. If a step still needs it, that step says what is wrong."""
    try:
        yield
    except (UserError, OSError) as error:
        if is_transient(error):
            raise


@dataclass
class Stamps:
    """Every run reads the same places, so each is read once."""

    folder: StudyFolder
    _known: dict[Any, Digests] = field(default_factory=dict)

    def of(self, command: Sequence[str]) -> dict[str, str]:
        """A digest for each input of an evaluation that is on this disk, outside the study."""
        inputs = {place: self.files(place) for place in values_of(command, PATH_FLAGS)}
        inputs["files that it names"] = self.named_files(command)
        stamps = {
            place: CONTENT + fingerprint(f"{Path(path).name} {digest}" for path, digest in files.items())
            for place, files in inputs.items()
            if files
        }
        for text in values_of(command, INTERVENTION_FLAGS):
            if ":" in (name := text.split(",")[0].strip()):
                from trapezia.eval.user_code import code_fingerprint

                with unless_unreadable():
                    stamps[name.rpartition(":")[0]] = f"{CONTENT}{code_fingerprint(name)}"
        return stamps

    def files(self, place: str) -> Digests:
        """Of a file, a folder or a glob."""
        if place not in self._known:
            self._known[place] = compute_digests(self._listed(place, whole_sets=False))
        return self._known[place]

    def named_files(self, command: Sequence[str]) -> Digests:
        """What an evaluation reaches only through another file: clips, prompts, or a task's data."""
        key = (*command[:2], *command[3:])  # less the run
        if key not in self._known:
            self._known[key] = {}
            with unless_unreadable():
                self._known[key] = self._named_files(command)
        return self._known[key]

    def sizes_and_times(self, place: str) -> str:
        """The stamp that version 0.2.0 gave a place."""
        statuses = ((path, path.stat()) for path in self._listed(place, whole_sets=True))
        lines = [f"{path} {status.st_size} {status.st_mtime_ns}" for path, status in statuses]
        return fingerprint(lines) if lines else ""

    def _named_files(self, command: Sequence[str]) -> Digests:
        evaluator = find_evaluator(" ".join(command[:2]))
        places = evaluator.linked_files(evaluator.parse_flags(flags_from_argv(command[3:]))[0])
        return compute_digests(
            path for place in places for path in self._listed(str(place), whole_sets=False)
        )

    def outside(self, digests: Digests) -> Digests:
        """What the study itself writes is no edit."""
        own = self.folder.path.resolve()
        return {
            path: digest for path, digest in digests.items() if not Path(path).resolve().is_relative_to(own)
        }

    def _listed(self, place: str, *, whole_sets: bool) -> list[Path]:
        """A prepared set's manifest holds its checksums, and stands for it unless `whole_sets`."""
        own, seen = self.folder.path.resolve(), set()

        def walk(path: Path) -> Iterator[Path]:
            if not path.exists() or (real := path.resolve()) in seen or real.is_relative_to(own):
                return
            seen.add(real)
            if path.is_file():
                yield path
            elif not whole_sets and all((path / name).is_file() for name in (MANIFEST, SPECIAL_TOKENS)):
                yield path / MANIFEST
            elif path.is_dir():
                for entry in sorted(path.iterdir()):
                    if not entry.name.startswith(".") and entry.name != "__pycache__":
                        with unless_unreadable():
                            yield from walk(entry)

        place = os.path.expanduser(place)  # noqa: PTH111
        matches = [Path(place)] if Path(place).exists() else glob_paths(place)
        return [path for match in sorted(matches, key=str) for path in walk(match)]


def values_of(command: Sequence[str], flags: Sequence[str]) -> list[str]:
    return [value for flag in flags for value in flag_values(command, f"--{flag}")]
