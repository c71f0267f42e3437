"""The manifest, which describes a prepared data set. It is written last, so it also marks one as finished."""

import hashlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from trapezia.errors import UserError
from trapezia.files import Format, read_json

MANIFEST = "manifest.json"
MANIFEST_FORMAT = Format("trapezia.dataset", 1)
MEDIA_MANIFEST_FORMAT = Format("trapezia.media-dataset", 1)
WORK = "unfinished"  # the folder that holds `prepare`'s progress
COMPRESSION_PLAN = "compression.json"  # in WORK, if the progress is that of `aperture compress`
TOKEN_TYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}


def token_type(vocab_size: int) -> str:
    """Name the narrowest of `TOKEN_TYPES` that holds every id of a vocabulary."""
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


@dataclass(frozen=True)
class Shard:
    """One file of tokens."""

    path: str  # relative to the data set's folder; absolute if adopted
    tokens: int
    sha256: str
    # The (start, end) of tokens that training leaves out. An adopted file is never rewritten without them.
    omitted: tuple[tuple[int, int], ...] = field(default=(), kw_only=True)

    def runs(self) -> list[range]:
        """Return the ranges of tokens that are not omitted."""
        edges = [0, *(edge for span in self.omitted for edge in span), self.tokens]
        if edges != sorted(edges):
            raise ValueError("its omitted spans are impossible")
        return list(filter(None, map(range, edges[::2], edges[1::2])))


@dataclass(frozen=True)
class MediaShard(Shard):
    """One file of whole media documents."""

    documents: int
    size: int  # in bytes


@dataclass(frozen=True)
class Manifest:
    """Describes a set of text. Its shards, end to end, are one stream: first validation, then training."""

    settings: dict[str, Any]  # the source, and every flag that affects the tokens
    revisions: dict[str, str]  # the commit of each hub data set
    files_fingerprint: str  # of the source files' names and sizes
    tokenizer: str
    tokenizer_fingerprint: str
    vocab_size: int
    bos_id: int | None  # put before each document
    eos_id: int  # put after each document
    dtype: str
    documents: int
    tokens: int
    validation_tokens: int
    skipped_blank: int
    skipped_bad: int
    shards: tuple[Shard, ...]
    # Copies of validation documents that were left out of training. None if they were not looked for.
    validation_duplicates: int | None = field(default=None, kw_only=True)
    # Only trapezia 0.2 and earlier guessed a file's encoding.
    guessed_encodings: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens and their split. It does not depend on their source or their folder."""
        parts = [self.tokenizer_fingerprint, self.dtype, self.eos_id, self.tokens, self.validation_tokens]
        parts += [shard.sha256 for shard in self.shards]
        parts += [edge for shard in self.shards for span in shard.omitted for edge in span]
        return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class MediaManifest(Manifest):
    """Describes a set of media documents. Every count of tokens includes the media tokens."""

    shards: tuple[MediaShard, ...]
    media_tokens: int
    validation_documents: int
    picture_features: int
    sound_features: int
    recipe_sha256: str  # of media.json
    index_sha256: str


def write_manifest(folder: Path, manifest: Manifest) -> None:
    stored_as = MEDIA_MANIFEST_FORMAT if isinstance(manifest, MediaManifest) else MANIFEST_FORMAT
    stored = asdict(manifest)
    for shard in stored["shards"]:
        if not shard["omitted"]:
            del shard["omitted"]
    stored_as.write(folder / MANIFEST, stored)


def is_prepared(path: str | Path) -> bool:
    """Say whether a folder holds a finished data set."""
    return (Path(path).expanduser() / MANIFEST).is_file()


def is_media_dataset(path: str | Path) -> bool:
    """Say whether a folder holds a finished set of media documents."""
    manifest = Path(path).expanduser() / MANIFEST
    return manifest.is_file() and read_json(manifest).get("format") == MEDIA_MANIFEST_FORMAT.name


def read_manifest(folder: Path) -> Manifest:
    """Read and check the manifest of a set of text or media, or say why the folder has none."""
    path = folder / MANIFEST
    if not path.is_file():
        if (folder / WORK / COMPRESSION_PLAN).is_file():
            raise UserError(f"{folder} is not finished. Run its `trapezia aperture compress` again.")
        if (folder / WORK).is_dir():
            raise UserError(f"{folder} is not finished. Run its `trapezia prepare` again, without --part.")
        cause = f"holds no {MANIFEST}" if folder.is_dir() else "is not a folder"
        raise UserError(f"{folder} {cause}. Name a folder that `trapezia prepare --out` wrote.")
    stored_as, kind, shard_kind = (
        (MEDIA_MANIFEST_FORMAT, MediaManifest, MediaShard)
        if is_media_dataset(folder)
        else (MANIFEST_FORMAT, Manifest, Shard)
    )
    stored = stored_as.read(path)
    try:
        values = {
            each.name: stored[each.name] for each in fields(kind) if each.name in stored or not each.kw_only
        }
        values["shards"] = tuple(shard_kind(**shard) for shard in values["shards"])
        manifest = kind(**values)
        held = sum(len(run) for shard in manifest.shards for run in shard.runs())
        if (
            manifest.dtype not in TOKEN_TYPES
            or not 0 <= manifest.validation_tokens <= manifest.tokens <= held
        ):
            raise ValueError("its type or counts are impossible")
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path} is damaged: {cause}. Restore it, or prepare the data again.") from error
    return manifest
