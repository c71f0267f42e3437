"""Looking at prepared data sets without the code under test, and making them by hand."""

import hashlib
import json
from pathlib import Path

import numpy as np
import sentencepiece

from trapezia.data.manifest import Manifest, Shard, write_manifest


def plain_ids(model, texts, bos=False):
    """What `prepare` should write, by SentencePiece alone."""
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    return [token for ids in processor.encode(texts, add_bos=bos, add_eos=True) for token in ids]


def stored_ids(folder):
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    shards = [
        np.delete(
            np.fromfile(Path(folder, shard["path"]), manifest["dtype"]),
            [place for span in shard.get("omitted", ()) for place in range(*span)],
        )
        for shard in manifest["shards"]
    ]
    return np.concatenate(shards).tolist()


def stored_documents(folder, split, eos_id=2):
    """A split's ids as the manifest lays them out, cut after each EOS."""
    manifest, ids = json.loads(Path(folder, "manifest.json").read_text()), np.array(stored_ids(folder))
    own = np.split(ids, [manifest["validation_tokens"]])[split == "train"]
    return [tuple(part.tolist()) for part in np.split(own, np.flatnonzero(own == eos_id) + 1) if len(part)]


def snapshot(folder):
    """Every entry's name and checksum, hidden ones included."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(folder).rglob("*")
    }


def dataset_of(folder, ids, shard_tokens, validation_tokens=0, eos_id=0, vocab_size=1 << 20, tokenizer="a"):
    """A data set of the given ids, with no tokenizer file."""
    folder.mkdir(parents=True)
    shards = []
    for start in range(0, len(ids), shard_tokens):
        content = np.asarray(ids[start : start + shard_tokens], "<u4").tobytes()
        (folder / f"{start}.bin").write_bytes(content)
        shards.append(Shard(f"{start}.bin", len(content) // 4, hashlib.sha256(content).hexdigest()))
    manifest = Manifest(
        settings={},
        revisions={},
        files_fingerprint="",
        tokenizer=tokenizer,
        tokenizer_fingerprint=tokenizer,
        vocab_size=vocab_size,
        bos_id=None,
        eos_id=eos_id,
        dtype="uint32",
        documents=1,
        tokens=len(ids),
        validation_tokens=validation_tokens,
        skipped_blank=0,
        skipped_bad=0,
        shards=tuple(shards),
    )
    write_manifest(folder, manifest)
    return folder
