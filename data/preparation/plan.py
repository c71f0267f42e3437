"""The source's files, grouped into shards. Every part and every restart follows one stored plan."""

import errno
import hashlib
import io
import shutil
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from trapezia.data.identity import SOURCES
from trapezia.data.manifest import COMPRESSION_PLAN, WORK, is_media_dataset
from trapezia.data.media.parts import SUFFIXES
from trapezia.data.preparation.request import Request, difference
from trapezia.data.reading import SourceFile
from trapezia.data.sources import FileGroup, flatten_groups, list_groups
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import Format, draft_path, glob_paths, publish

PLAN_FORMAT = Format("trapezia.preparation", 1)
# Small files share a shard, so that there are enough shards to spread and never millions.
SMALLEST_GROUP_BYTES = 1 << 20
LARGEST_GROUP_BYTES = 1 << 26
GROUPS_WANTED = 256
ADOPTED_VALIDATION = "validation-tokens.bin"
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


def plan_groups(request: Request, tokenizer: Tokenizer, out: Path) -> list[FileGroup]:
    """The files to read. On a restart they must have the names and sizes that they had at the first start."""
    settings, path = request.token_settings(tokenizer), out / WORK / "plan.json"
    if not path.is_file():
        groups = _list_groups(request)
        _check_not_media(flatten_groups(groups), request)
        _check_folder(out, flatten_groups(groups), request)
        if _create(path, settings, groups):
            return groups
    stored = PLAN_FORMAT.read(path)
    files = (SourceFile(**file) for file in stored["files"])
    counts = stored.get("groups") or [(" ".join(request.source.locations), len(stored["files"]))]
    planned = [FileGroup(name, tuple(islice(files, size))) for name, size in counts]
    change = difference(stored["settings"], settings)
    if change is None and all(file.is_remote for file in flatten_groups(planned)):
        return planned  # They are pinned to a commit.
    groups = _list_groups(request)
    if not (change := change or _changed_file(flatten_groups(planned), flatten_groups(groups))):
        return planned
    if glob_paths("*/progress.json", path.parent) and not changes_are_allowed(out):
        raise refusal_of_change(out, change)
    _check_folder(out, flatten_groups(groups), request)
    _write(path, settings, groups)
    _rejection_mark(out).unlink(missing_ok=True)
    return groups


def refusal_of_change(out: Path, change: str) -> UserError:
    return UserError(f"{out} holds an unfinished preparation, and {change}. Undo that, or use another --out.")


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


def plan_shards(groups: Sequence[FileGroup], settings: dict[str, Any], out: Path) -> list[list[ShardPlan]]:
    """The shards of each group, numbered through all of them."""
    # A power of two, so that mending one file leaves the other shards as they were.
    share = 1 << (sum(file.size for file in flatten_groups(groups)) // GROUPS_WANTED).bit_length()
    limit = min(max(share, SMALLEST_GROUP_BYTES), LARGEST_GROUP_BYTES)
    shared = {name: value for name, value in settings.items() if name != "locations"}
    numbers = count()

    def shard_of(files: list[SourceFile]) -> ShardPlan:
        key = hashlib.sha256(ascii((shared, files)).encode()).hexdigest()[:16]
        return ShardPlan(out, next(numbers), tuple(files), key)

    return [list(map(shard_of, _batches(group.files, limit))) for group in groups]


def _batches(files: Sequence[SourceFile], most_bytes: int) -> list[list[SourceFile]]:
    batches: list[list[SourceFile]] = []
    size = 0
    for file in files:
        if not batches or size + file.size > most_bytes:
            batches.append([])
            size = 0
        batches[-1].append(file)
        size += file.size
    return batches


def _list_groups(request: Request) -> list[FileGroup]:
    """A folder's other files are its media, and need no warning."""
    with redirect_stderr(io.StringIO()) if request.media else nullcontext():
        return list_groups(request.source)


def _rejection_mark(out: Path) -> Path:
    return out / WORK / "rejected-input"


def _write(path: Path, settings: dict[str, Any], groups: Sequence[FileGroup]) -> None:
    files = [asdict(file) for file in flatten_groups(groups)]
    counts = [(group.name, len(group.files)) for group in groups]
    PLAN_FORMAT.write(path, {"settings": settings, "files": files, "groups": counts})


def _create(path: Path, settings: dict[str, Any], groups: Sequence[FileGroup]) -> bool:
    """False if another part came first: a folder cannot be renamed onto one that holds a file."""
    work = path.parent
    draft = draft_path(work)
    try:
        _write(draft / path.name, settings, groups)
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
    inside = next((file for file in files if Path(file.name).is_relative_to(out)), None)
    if inside and not request.adopt:
        raise UserError(f"{inside.name} lies inside --out. Give the prepared data a folder of its own.")
    if (out / WORK / COMPRESSION_PLAN).exists():
        raise UserError(f"{out} holds an unfinished compression. Use another --out.")
    shards = [ADOPTED_VALIDATION] if request.adopt else ["tokens-*.bin", "documents-*.bin"]
    taken = next((path for name in (*shards, SOURCES) for path in out.glob(name)), None)
    if taken and not (out / WORK).is_dir():
        raise UserError(f"{taken} would be overwritten. Use another --out.")


def _changed_file(planned: Sequence[SourceFile], files: Sequence[SourceFile]) -> str | None:
    before = {file.name: file.size for file in planned}
    for file in files:
        if before.pop(file.name, None) != file.size:
            return f"{file.name} has changed or appeared since it began"
    return next((f"{name} has gone since it began" for name in before), None)
