"""Write a set of media documents. `prepare` writes its own shards, and shares `finish_dataset`."""

import hashlib
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trapezia.data.checksums import Checksums
from trapezia.data.manifest import MediaManifest, MediaShard, write_manifest
from trapezia.data.media.clips import Codec, Document
from trapezia.data.media.recipe import RECIPE, MediaRecipe
from trapezia.data.media.records import INDEX, INDEX_ROW, Layout, Records, shard_name
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import atomic_file, draft_path, publish

SHARD_BYTES = 1 << 30
# The fields of the manifest that describe the source, with their values for a set that has none.
ORIGIN: dict[str, Any] = {
    "revisions": {},
    "files_fingerprint": "",
    "bos_id": None,
    "skipped_blank": 0,
    "skipped_bad": 0,
    "guessed_encodings": {},
    "validation_duplicates": None,
}


class Annotated(NamedTuple):
    """A document, and a small JSON object to store with it."""

    document: Document
    fields: Mapping[str, Any]


def write_media_dataset(
    out: Path,
    documents: Iterable[Document | Annotated],
    *,
    tokenizer: Tokenizer,
    recipe: MediaRecipe,
    picture_features: int,
    sound_features: int = 0,
    validation_documents: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> MediaManifest:
    """Write documents that were made in Python as a new set, whose folder appears whole or not at all.

    Documents are stored as they are, so each should end with EOS. The first `validation_documents` are the
    validation split. `settings` are stored in the manifest, to say how the documents were made.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Delete it, or name another folder.")
    codec = Codec(recipe, Layout(recipe.pairs, picture_features, sound_features), tokenizer.vocab_size)
    annotated = (each if isinstance(each, Annotated) else Annotated(each, {}) for each in documents)
    records = (
        codec.encode(document, f"document {number}", fields)
        for number, (document, fields) in enumerate(annotated, 1)
    )
    draft = draft_path(out)
    draft.mkdir(parents=True)
    try:
        shards, index = _write_shards(draft, records)
        manifest = finish_dataset(
            draft, shards, index, codec, tokenizer, validation_documents, {"settings": dict(settings or {})}
        )
        publish(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest


def finish_dataset(
    out: Path,
    shards: Sequence[MediaShard],
    index: np.ndarray,
    codec: Codec,
    tokenizer: Tokenizer,
    validation_documents: int,
    origin: Mapping[str, Any],
) -> MediaManifest:
    """Write the index, the tokenizer and the recipe beside finished shards, and then the manifest.

    `origin` holds the manifest's `settings`, and any of its fields that differ from `ORIGIN`.
    """
    if not 0 <= validation_documents < len(index):
        raise UserError(
            f"Of {len(index):,} documents, {validation_documents:,} for validation leave none for training."
        )
    if tokenizer.eos_id is None:
        raise UserError(f"{tokenizer.name} has no EOS token.")
    # A model gets a projection for each kind with features, and one that no token trains would stay random.
    has_pictures, has_sounds = index["pictures"].any(), index["sounds"].any()
    with atomic_file(out / INDEX) as draft:
        draft.write_bytes(index.tobytes())
    tokenizer.save(out)
    codec.recipe.save(out)
    manifest = MediaManifest(
        tokenizer_fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        eos_id=tokenizer.eos_id,
        dtype="uint32",
        documents=len(index),
        tokens=int(index["tokens"].sum()),
        media_tokens=int(index["pictures"].sum() + index["sounds"].sum()),
        validation_documents=validation_documents,
        validation_tokens=int(index["tokens"][:validation_documents].sum()),
        shards=tuple(shards),
        picture_features=codec.layout.picture_features if has_pictures or not has_sounds else 0,
        sound_features=codec.layout.sound_features if has_sounds or not has_pictures else 0,
        recipe_sha256=hashlib.sha256((out / RECIPE).read_bytes()).hexdigest(),
        index_sha256=hashlib.sha256(index.tobytes()).hexdigest(),
        **{**ORIGIN, "tokenizer": tokenizer.name, **origin},
    )
    write_manifest(out, manifest)
    return manifest


def _write_shards(folder: Path, records: Iterable[Records]) -> tuple[list[MediaShard], np.ndarray]:
    shards: list[MediaShard] = []
    index: list[tuple[int, ...]] = []
    records = iter(records)
    record = next(records, None)
    while record is not None:
        name, checksums, first = shard_name(len(shards)), Checksums(), len(index)
        with (folder / name).open("wb") as file:
            while record is not None and file.tell() < SHARD_BYTES:
                content = record.to_bytes()
                file.write(content)
                checksums.update(content)
                index.append(record.index_row())
                record = next(records, None)
            tokens = sum(row[0] for row in index[first:])
            shards.append(MediaShard(name, tokens, checksums.sha256, len(index) - first, file.tell()))
        checksums.save(folder)
    return shards, np.array(index, INDEX_ROW)
