"""Write files so that they appear whole or not at all, read versioned JSON, and list files reliably."""

import glob
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trapezia import console
from trapezia.errors import UserError, is_transient


def glob_paths(pattern: str, folder: Path = Path()) -> list[Path]:
    """List a recursive glob in sorted order. Unlike in `glob`, a failing disk raises and hides no file."""
    found = [folder]
    for part in Path(pattern).parts:
        found = [match for parent in found for match in _matches(parent, part)]
    if Path(pattern).name == "**":
        found += [entry for parent in found for entry in _matches(parent, "*")]
    return sorted({path for path in found if not pattern.endswith("/") or path.is_dir()} - {folder})


def _matches(folder: Path, part: str) -> list[Path]:
    """List the entries that one part of a pattern matches. `**` matches the folder and all within it."""
    try:
        if not glob.has_magic(part):
            (folder / part).lstat()
            return [folder / part]
        shown = [path for path in folder.iterdir() if part.startswith(".") or not path.name.startswith(".")]
    except OSError as error:
        if is_transient(error):
            raise
        if isinstance(error, PermissionError):
            console.warn(f"{folder} may not be read, and is left out.")
        return []
    if part == "**":
        return [folder, *(match for path in shown for match in _matches(path, part))]
    return [path for path in shown if fnmatchcase(path.name, part)]


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_path(path: Path) -> Path:
    """Make a hidden name beside the path, which no other process has."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


def publish(draft: Path, path: Path) -> None:
    """Flush a finished file or folder and rename it into place."""
    for entry in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
        sync(entry)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_path(path)
    try:
        yield draft
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    """Write a file atomically. Only its owner can read a `private` one, also while it is being written."""
    with atomic_file(path) as draft:
        if private:
            draft.touch(mode=0o600)
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in any Unicode encoding."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to read.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object, not a {type(value).__name__}.")
    return value


@dataclass(frozen=True)
class Format:
    """A kind of stored JSON file, and the newest version of it that this code writes and reads."""

    name: str
    version: int

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        write_json(path, {"format": self.name, "version": self.version, **fields})

    def read(self, path: Path) -> dict[str, Any]:
        """Check the file's format and version, and return its other fields."""
        fields = read_json(path)
        name, version = fields.pop("format", None), fields.pop("version", None)
        if name != self.name or not isinstance(version, int):
            raise UserError(f"{path} is not a {self.name} file.")
        if version > self.version:
            raise UserError(
                f"{path} has {self.name} version {version}, and this trapezia reads up to "
                f"version {self.version}. Upgrade trapezia."
            )
        return fields
