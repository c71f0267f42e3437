"""What a preparation was asked for: its settings, and the list of source files that it began with.

Both are stored in the unfinished folder at the first start. Every part and every restart follows that one
plan, and refuses to go on from work that was done with other settings or files.
"""

import errno
import hashlib
import io
import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from trapezia.data.identity import SOURCES
from trapezia.data.manifest import COMPRESSION_PLAN, TOKEN_TYPES, WORK, is_media_dataset
from trapezia.data.media.parts import SUFFIXES
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.sources import (
    FileGroup,
    Source,
    SourceFile,
    describe_source,
    flatten_groups,
    is_local,
    list_groups,
)
from trapezia.data.tokenizer import Tokenizer, load_tokenizer
from trapezia.errors import UserError
from trapezia.files import Format, draft_path, glob_paths, publish

MAX_DEFAULT_VALIDATION_TOKENS = 10_000_000
PLAN = "plan.json"  # in WORK
PLAN_FORMAT = Format("trapezia.preparation", 1)
REJECTION_MARK = "rejected-input"  # in WORK
ADOPTED_VALIDATION = "validation-tokens.bin"
BUDGET_FIELDS = ("policy", "picture_tokens", "sound_tokens")  # what `compress_dataset` can change in a recipe


@dataclass(frozen=True)
class Request:
    """What to prepare. The fields are the flags of `trapezia prepare`."""

    source: Source
    tokenizer: str  # a file, a folder or a hub model
    validation_tokens: int | None = None  # if unset, 1% of the tokens and at most 10M
    max_tokens: int | None = None  # of training tokens
    bos: bool = False  # whether BOS goes before each document
    eos_token: str | None = None  # the token that ends a document, if not the tokenizer's EOS
    skip_bad: bool = False  # whether a broken record is counted, and not an error
    adopt: str | None = None  # uint16 or uint32, if the source is files of such token ids
    media: MediaRecipe | None = None  # if unset, the default recipe for a source that lists media

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise UserError(f"--max_tokens is {self.max_tokens}, and must be at least 1.")
        if self.validation_tokens is not None and self.validation_tokens < 0:
            raise UserError(f"--validation_tokens is {self.validation_tokens}, and must not be negative.")
        if self.adopt not in (None, *TOKEN_TYPES):
            raise UserError(f"--adopt is {self.adopt}, and must be {' or '.join(TOKEN_TYPES)}.")
        if self.media and (self.adopt or self.max_tokens is not None):
            flag = "--adopt" if self.adopt else "--max_tokens"
            raise UserError(f"{flag} is for text, and a set of media takes all that is listed. Leave it out.")
        if self.media and not is_local(self.source):
            raise UserError(
                "Media are read from local files only. Download the data set, and name its folder."
            )

    @property
    def source_name(self) -> str:
        return " ".join(self.source.locations)

    @property
    def budget(self) -> int | None:
        """The number of tokens that the two splits need together, or None if all the text is taken."""
        return None if self.max_tokens is None else self.validation_goal(self.max_tokens) + self.max_tokens

    def validation_goal(self, tokens: int) -> int:
        """Return the size to aim at for validation, given the size of the source or `max_tokens`."""
        if self.validation_tokens is not None:
            return self.validation_tokens
        return min(MAX_DEFAULT_VALIDATION_TOKENS, tokens // 100)

    def load_tokenizer(self) -> Tokenizer:
        """Load the tokenizer with the EOS that was asked for, and check that it has the tokens needed."""
        tokenizer = load_tokenizer(self.tokenizer)
        if self.eos_token is not None:
            tokenizer = replace(tokenizer, eos_id=tokenizer.vocabulary.id_of(self.eos_token))
        if tokenizer.eos_id is None:
            lacks = "EOS token" if self.eos_token is None else f"token {self.eos_token!r}"
            raise UserError(
                f"{self.tokenizer} has no {lacks}.", "Name the one that ends a document: --eos_token."
            )
        if self.bos and tokenizer.bos_id is None:
            raise UserError(f"{self.tokenizer} has no BOS token.", "Leave --bos out.")
        return tokenizer

    def token_settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the settings that decide the tokens of a file. Stored shard keys hash them in this order."""
        return {
            **describe_source(self.source),
            "tokenizer": tokenizer.fingerprint,
            "bos": self.bos,
            "eos_token": tokenizer.eos_id,
            "adopt": self.adopt,
            **(describe_recipe(self.media) if self.media else {}),
        }

    def settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return all the settings that decide the finished set, as its manifest stores them."""
        sizes = {"validation_tokens": self.validation_tokens, "max_tokens": self.max_tokens}
        return self.token_settings(tokenizer) | sizes


def describe_recipe(recipe: MediaRecipe) -> dict[str, Any]:
    """Return a recipe's settings under the names of their flags, and as JSON would give them back."""
    values = asdict(recipe).items()
    return {f"media.{name}": list(value) if isinstance(value, tuple) else value for name, value in values}


def describe_difference(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> str | None:
    """Name the first setting that differs, as a clause for a message. Returns None if none does."""
    labels = {"locations": "source", "compressed_from": "the source's fingerprint"}
    for key, value in asked.items():
        if stored.get(key) != value:
            return f"{labels.get(key, '--' + key)} was {stored.get(key)}, and is now {value}"
    return None


def fingerprint_files(files: Sequence[SourceFile]) -> str:
    """Digest the names and sizes of the source files, for the manifest."""
    return hashlib.sha256(ascii([(file.name, file.size) for file in files]).encode()).hexdigest()[:16]


# The stored plan


def plan_sources(request: Request, tokenizer: Tokenizer, out: Path) -> list[FileGroup]:
    """Return the files to read, one group for each of the source's locations.

    The first start stores them, and so claims the folder. A later one must find the same settings and the
    same names and sizes, unless no work is saved yet or the input was rejected.
    """
    settings, path = request.token_settings(tokenizer), out / WORK / PLAN
    if not path.is_file():
        groups = _list_groups(request)
        _check_not_bare_media(flatten_groups(groups), request)
        _check_folder_is_free(out, flatten_groups(groups), request)
        if _create_plan(path, settings, groups):
            return groups

    stored = PLAN_FORMAT.read(path)
    files = (SourceFile(**file) for file in stored["files"])
    sizes = stored.get("groups") or [(request.source_name, len(stored["files"]))]  # 0.2 stored no groups.
    planned = [FileGroup(name, tuple(islice(files, size))) for name, size in sizes]
    change = describe_difference(stored["settings"], settings)
    if change is None and all(file.is_remote for file in flatten_groups(planned)):
        return planned  # They are pinned to a commit.
    groups = _list_groups(request)
    change = change or _find_changed_file(flatten_groups(planned), flatten_groups(groups))
    if change is None:
        return planned

    if has_saved_work(out) and not are_changes_allowed(out):
        raise explain_change(out, change)
    _check_folder_is_free(out, flatten_groups(groups), request)
    _write_plan(path, settings, groups)
    (out / WORK / REJECTION_MARK).unlink(missing_ok=True)
    return groups


def has_saved_work(out: Path) -> bool:
    return bool(glob_paths("*/progress.json", out / WORK))


def was_begun_with_media(out: Path) -> bool:
    """Say whether the folder holds a set of media, finished or not."""
    path = out / WORK / PLAN
    return is_media_dataset(out) or (path.is_file() and "media.policy" in PLAN_FORMAT.read(path)["settings"])


def allow_changes(out: Path) -> None:
    """Note that the input was rejected, so that the user may come back with other files or flags."""
    (out / WORK / REJECTION_MARK).touch()


def are_changes_allowed(out: Path) -> bool:
    return (out / WORK / REJECTION_MARK).exists()


def explain_change(out: Path, change: str) -> UserError:
    """Make the error for settings or sources that changed under an unfinished preparation."""
    return UserError(
        f"{out} holds an unfinished preparation, and {change}.", "Undo that, or use another --out."
    )


def _list_groups(request: Request) -> list[FileGroup]:
    # The other files in a folder of media lists are its clips, so the warning about them is silenced.
    with redirect_stderr(io.StringIO()) if request.media else nullcontext():
        return list_groups(request.source)


def _write_plan(path: Path, settings: dict[str, Any], groups: Sequence[FileGroup]) -> None:
    files = [asdict(file) for file in flatten_groups(groups)]
    sizes = [(group.name, len(group.files)) for group in groups]
    PLAN_FORMAT.write(path, {"settings": settings, "files": files, "groups": sizes})


def _create_plan(path: Path, settings: dict[str, Any], groups: Sequence[FileGroup]) -> bool:
    """Store the first plan, or return False if another part has just done so."""
    work = path.parent
    draft = draft_path(work)
    try:
        _write_plan(draft / path.name, settings, groups)
        publish(draft, work)  # A folder cannot be renamed onto one that holds a file.
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return True


def _check_not_bare_media(files: Sequence[SourceFile], request: Request) -> None:
    if files and not request.adopt and all(file.name.lower().endswith(SUFFIXES) for file in files):
        raise UserError(
            f"{files[0].name} is media, which needs text to go with it.",
            "List the files in a JSONL, or in a CSV with the header path,label, and prepare that.",
        )


def _check_folder_is_free(out: Path, files: Sequence[SourceFile], request: Request) -> None:
    """Refuse a folder in which the preparation would overwrite the user's files, or read back its own."""
    inside = next((file for file in files if Path(file.name).is_relative_to(out)), None)
    if inside and not request.adopt:
        raise UserError(f"{inside.name} lies inside --out.", "Give the prepared data a folder of its own.")
    if (out / WORK / COMPRESSION_PLAN).exists():
        raise UserError(f"{out} holds an unfinished compression.", "Use another --out.")
    shards = [ADOPTED_VALIDATION] if request.adopt else ["tokens-*.bin", "documents-*.bin"]
    taken = next((path for name in (*shards, SOURCES) for path in out.glob(name)), None)
    if taken and not (out / WORK).is_dir():
        raise UserError(f"{taken} would be overwritten.", "Use another --out.")


def _find_changed_file(planned: Sequence[SourceFile], files: Sequence[SourceFile]) -> str | None:
    before = {file.name: file.size for file in planned}
    for file in files:
        if before.pop(file.name, None) != file.size:
            return f"{file.name} has changed or appeared since it began"
    return next((f"{name} has gone since it began" for name in before), None)
