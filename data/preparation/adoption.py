"""Describing flat token files where they lie. Each is read once, for its checksum and its ids."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.containers import COMPRESSED_SUFFIXES, FORMATS
from trapezia.data.dataset import file_blocks
from trapezia.data.manifest import TOKEN_TYPES, WORK, Shard
from trapezia.data.preparation.request import Contents, Request
from trapezia.data.preparation.splits import split_sizes
from trapezia.data.reading import SourceFile
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import Format
from trapezia.stopping import StopRequest

SCAN_FORMAT = Format("trapezia.adopted-file", 1)


@dataclass(frozen=True)
class Scan:
    sha256: str
    documents: int


def adopt(
    request: Request, tokenizer: Tokenizer, files: Sequence[SourceFile], out: Path, stop: StopRequest
) -> Contents:
    assert request.adopt is not None
    dtype = TOKEN_TYPES[request.adopt]
    for file in files:
        _check_flat(file, dtype)
    sizes = [file.size // dtype.itemsize for file in files]
    ends = _document_ends(files, dtype, tokenizer.eos_id)
    validation, tokens = split_sizes(request, ends, sum(sizes))
    shards, documents, left = [], 0, tokens
    with console.progress("bytes checked", tokens * dtype.itemsize) as progress:

        def on_read(size: int) -> None:
            stop.check()
            progress.advance(size)

        for file, size in zip(files, sizes, strict=True):
            if used := min(size, left):
                key = ascii((file, used, request.token_settings(tokenizer)))
                record = out / WORK / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
                if record.is_file():
                    progress.advance(file.size)
                else:
                    SCAN_FORMAT.write(record, asdict(_scan(file, dtype, used, tokenizer, on_read)))
                scan = Scan(**SCAN_FORMAT.read(record))
                shards.append(Shard(file.name, size, scan.sha256))
                documents, left = documents + scan.documents, left - used
    if documents == len(shards) and tokens > 1_000_000:
        console.warn(f"EOS ({tokenizer.eos_id}) separates no documents. Check --tokenizer and --eos_token.")
    return Contents(
        dtype=request.adopt,
        shards=tuple(shards),
        documents=documents,
        tokens=tokens,
        validation_tokens=validation,
        skipped_blank=0,
        skipped_bad=0,
        guessed_encodings={},
    )


def _check_flat(file: SourceFile, dtype: np.dtype) -> None:
    if file.is_remote or Path(file.name).suffix.lower() in (*FORMATS, *COMPRESSED_SUFFIXES):
        raise UserError(
            f"{file.name} is not a local file of raw ids, so it cannot be adopted. Leave --adopt out."
        )
    with file.open() as stream:
        start = stream.read(1 << 16)
    if start.startswith(b"\x93NUMPY"):
        raise UserError(f"{file.name} has a .npy header. Write it flat: numpy.load(FILE).tofile(NEW_FILE).")
    if not file.size or file.size % dtype.itemsize:
        raise UserError(
            f"{file.name} has {file.size:,} bytes, so it is truncated or does not hold {dtype.name} ids."
        )
    if dtype.itemsize == 2 and len(start) >= 64 and np.frombuffer(start, dtype)[1::2].max() < 8:
        raise UserError(
            f"Every other id in {file.name} is near zero, so it holds uint32. Use --adopt uint32."
        )


def _document_ends(files: Sequence[SourceFile], dtype: np.dtype, eos_id: int | None) -> Iterator[int]:
    """The end of a file counts as one, so that a validation file can be named first."""
    position = 0
    for file in files:
        for block in file_blocks(Path(file.name)):
            ids = np.frombuffer(block, dtype)
            yield from (position + 1 + np.flatnonzero(ids == eos_id)).tolist()
            position += len(ids)
        yield position


def _scan(
    file: SourceFile, dtype: np.dtype, used: int, tokenizer: Tokenizer, on_read: Callable[[int], None]
) -> Scan:
    digest, documents, position = hashlib.sha256(), 1, 0
    for block in file_blocks(Path(file.name)):
        digest.update(block)
        ids = np.frombuffer(block, dtype)
        if ids.max() >= tokenizer.vocab_size:
            raise UserError(
                f"{file.name} holds the id {ids.max():,}, and {tokenizer.name} has only "
                f"{tokenizer.vocab_size:,}. Check --tokenizer and --adopt."
            )
        # Each EOS but the very last token is followed by another document.
        documents += int(np.count_nonzero(ids[: max(0, used - 1 - position)] == tokenizer.eos_id))
        position += len(ids)
        on_read(len(block))
    return Scan(digest.hexdigest(), documents)
