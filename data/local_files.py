"""The files that a path, a folder or a glob names."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from trapezia import console
from trapezia.data.containers import data_files, is_hidden, other_kinds
from trapezia.data.manifest import MANIFEST, WORK
from trapezia.data.reading import SourceFile
from trapezia.data.tokenizer import SPECIAL_TOKENS
from trapezia.errors import UserError
from trapezia.files import glob_paths


def make_absolute(location: str) -> Path:
    """Links are kept, since a link's name often has the extension that its target lacks."""
    return Path(os.path.normpath(Path(location).expanduser().absolute()))


def list_local_files(location: str) -> list[SourceFile]:
    path = make_absolute(location)
    if path.exists():
        matches = [path]
    else:
        matches = sorted({make_absolute(str(match)) for match in glob_paths(os.path.expanduser(location))})  # noqa: PTH111
        if "**" in location:  # It has already gone through the folders.
            matches = [match for match in matches if not match.is_dir()]
    if not matches:
        cause = "matches no file" if glob.has_magic(location) else "does not exist"
        raise UserError(
            f"{location} {cause}. Name a file, a folder, a glob, or a hub data set as OWNER/NAME."
        )
    return [
        _described(file) for match in matches for file in (_in_folder(match) if match.is_dir() else [match])
    ]


def _described(path: Path) -> SourceFile:
    status = path.stat()
    if not path.is_file():
        raise UserError(f"{path} is not a regular file, so it cannot be read twice. Save it to a file first.")
    return SourceFile(str(path), status.st_size, status.st_mtime_ns)


def _in_folder(folder: Path) -> list[Path]:
    names = [path.relative_to(folder).as_posix() for path in _walk(folder, set())]
    kept = data_files(names)
    others, commonest = other_kinds(names)
    advice = f"To take them, name them with a glob: '{folder}/**/*{commonest}'."
    if not kept:
        detail = f", only {others}. {advice}" if others else "."
        raise UserError(f"{folder} holds no text, JSON, CSV, parquet or Arrow file{detail}")
    if others:
        console.warn(f"Files of other kinds in {folder} are left out ({others}). {advice}")
    return [folder / name for name in kept]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but not round a loop, and leaves out what `prepare` wrote."""
    is_ours = (folder / WORK / "plan.json").is_file() or all(
        (folder / name).is_file() for name in (MANIFEST, SPECIAL_TOKENS)
    )
    if is_ours or folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if not is_hidden(path.name):
            yield from _walk(path, seen) if path.is_dir() else [path]
