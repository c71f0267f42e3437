"""The source's files, grouped into shards. Every part and every restart follows one stored plan."""

import errno
import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trapezia.data.manifest import COMPRESSION_PLAN, WORK, is_media_dataset
from trapezia.data.media.documents import list_quietly
from trapezia.data.media.parts import SUFFIXES
from trapezia.data.preparation.request import Request, difference
from trapezia.data.reading import SourceFile
from trapezia.data.sources import list_files
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import Format, draft_of, publish

PLAN_FORMAT = Format("trapezia.preparation", 1)
# Small files share a shard, so that there are enough shards to spread and never millions.
SMALLEST_GROUP_BYTES = 1 << 20
LARGEST_GROUP_BYTES = 1 << 26
GROUPS_WANTED = 256
LEDGER_ROW = np.dtype([("tokens", "<u4"), ("kind", "u1")])


@dataclass(frozen=True)
class ShardPlan:
    out: Path
    index: int
    files: tuple[SourceFile, ...]
    key: str  # of all that decides its tokens; progress under another key counts for nothing

    ledger_row: ClassVar[np.dtype] = LEDGER_ROW

    @property
    def path(self) -> Path:
        return self.out / f"tokens-{self.index:05d}.bin"

    @property
    def work(self) -> Path:
        return self.out / WORK / f"{self.index:05d}"


def plan_files(request: Request, tokenizer: Tokenizer, out: Path) -> list[SourceFile]:
    """The files to read, which on a restart must be those of the first start."""
    settings, path = request.token_settings(tokenizer), out / WORK / "plan.json"
    list_source = list_quietly if request.media else list_files
    if not path.is_file():
        files = list_source(request.source)
        _check_not_media(files, request)
        _check_folder(out, files, request)
        if _create(path, settings, files):
            return files
    stored = PLAN_FORMAT.read(path)
    planned = [SourceFile(**file) for file in stored["files"]]
    change = difference(stored["settings"], settings)
    if change is None and all(file.is_remote for file in planned):
        return planned  # They are pinned to a commit.
    files = list_source(request.source)
    if change := change or _changed_file(planned, files):
        if any(path.parent.glob("*/progress.json")) and not changes_are_allowed(out):
            raise UserError(
                f"{out} holds an unfinished preparation, and {change}. Undo that, or use another --out."
            )
        _check_folder(out, files, request)
        _write(path, settings, files)
        _rejection_mark(out).unlink(missing_ok=True)
    return files


def allow_changes(out: Path) -> None:
    """After bad input, the user is expected to come back with other files or flags."""
    _rejection_mark(out).touch()


def changes_are_allowed(out: Path) -> bool:
    return _rejection_mark(out).exists()


def was_begun_with_media(out: Path) -> bool:
    path = out / WORK / "plan.json"
    return is_media_dataset(out) or (path.is_file() and "media.policy" in PLAN_FORMAT.read(path)["settings"])


def remove_leftovers(out: Path) -> None:
    """From a finished folder. Drafts are left by kills."""
    for leftover in (out / WORK, *out.glob(".*.????????.tmp")):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


def plan_shards(files: Sequence[SourceFile], settings: dict[str, Any], out: Path) -> list[ShardPlan]:
    # A power of two, so that mending one file leaves the other groups as they were.
    share = 1 << (sum(file.size for file in files) // GROUPS_WANTED).bit_length()
    limit = min(max(share, SMALLEST_GROUP_BYTES), LARGEST_GROUP_BYTES)
    groups: list[list[SourceFile]] = []
    size = 0
    for file in files:
        if not groups or size + file.size > limit:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.size
    shared = {name: value for name, value in settings.items() if name != "locations"}
    return [
        ShardPlan(out, index, tuple(group), hashlib.sha256(ascii((shared, group)).encode()).hexdigest()[:16])
        for index, group in enumerate(groups)
    ]


def _rejection_mark(out: Path) -> Path:
    return out / WORK / "rejected-input"


def _write(path: Path, settings: dict[str, Any], files: Sequence[SourceFile]) -> None:
    PLAN_FORMAT.write(path, {"settings": settings, "files": [asdict(file) for file in files]})


def _create(path: Path, settings: dict[str, Any], files: Sequence[SourceFile]) -> bool:
    """False if another part came first: a folder cannot be renamed onto one that holds a file."""
    work = path.parent
    draft = draft_of(work)
    try:
        _write(draft / path.name, settings, files)
        publish(draft, work)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return True


def _check_not_media(files: Sequence[SourceFile], request: Request) -> None:
    if files and not request.adopt and all(file.name.lower().endswith(SUFFIXES) for file in files):
        raise UserError(
            f"{files[0].name} is media, which needs text to go with it. List the files in a JSONL, or in a "
            "CSV with the header path,label, and prepare that."
        )


def _check_folder(out: Path, files: Sequence[SourceFile], request: Request) -> None:
    if request.adopt:
        return
    if inside := next((file for file in files if Path(file.name).is_relative_to(out)), None):
        raise UserError(f"{inside.name} lies inside --out. Give the prepared data a folder of its own.")
    if (out / WORK / COMPRESSION_PLAN).exists():
        raise UserError(f"{out} holds an unfinished compression. Use another --out.")
    shards = [*out.glob("tokens-*.bin"), *out.glob("documents-*.bin")]
    if shards and not (out / WORK).is_dir():
        raise UserError(f"{out} holds token files that would be overwritten. Use another --out.")


def _changed_file(planned: Sequence[SourceFile], files: Sequence[SourceFile]) -> str | None:
    before = {file.name: file for file in planned}
    for file in files:
        if before.pop(file.name, None) != file:
            return f"{file.name} has changed or appeared since it began"
    return next((f"{name} has gone since it began" for name in before), None)
