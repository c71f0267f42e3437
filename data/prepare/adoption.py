"""Adopt flat files of token ids as a data set, where they lie.

Each file is read once, for its checksums and its documents, and is never rewritten. Validation is copied into
the set's folder, and the manifest says which spans of the files training omits.
"""

import struct
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.archives import COMPRESSED_SUFFIXES, FORMATS
from trapezia.data.checksums import Checksums
from trapezia.data.digests import make_stamp
from trapezia.data.identity import identify_files, write_identity
from trapezia.data.manifest import TOKEN_TYPES, Shard
from trapezia.data.prepare.pipeline import SourceEncoder, Task, Worker
from trapezia.data.prepare.request import ADOPTED_VALIDATION
from trapezia.data.prepare.shards import Chunk, ShardPlan, remove_other_tables
from trapezia.data.prepare.splits import Splits, TokenFile, choose_splits, warn_of_unread
from trapezia.data.sources import SourceFile, flatten_groups
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import atomic_file

SAMPLE_BYTES = 1 << 16
MIN_IDS_JUDGED = 16
HEADER_IDS = 16  # where a header of an unknown kind shows
# How files with a header begin, and how to read their ids.
HEADERS = {
    b"\x93NUMPY": ("a .npy header", "numpy.load(FILE)"),
    b"LITPKDS": ("a LitGPT header", "numpy.fromfile(FILE, '{}', offset=24)"),
    struct.pack("<i", 20240520): ("an llm.c header", "numpy.fromfile(FILE, 'uint16', offset=1024)"),
    struct.pack("<i", 20240801): ("an llm.c header", "numpy.fromfile(FILE, 'uint32', offset=1024)"),
    b"PK\3\4": ("a zip header, as torch.save writes", "torch.load(FILE).numpy()"),
}


class AdoptionEncoder(SourceEncoder):
    """The files are already encoded, so there are no shards to make, and all the work is in `finish`."""

    def plan(self) -> list[ShardPlan]:
        return []

    def encode(self, task: Task, start: int, worker: Worker) -> Generator[Chunk, None, None]:
        yield from ()

    def finish(self) -> None:
        request, tokenizer, groups, out = self.request, self.tokenizer, self._groups, self.out
        assert request.adopt is not None
        dtype = TOKEN_TYPES[request.adopt]
        if tokenizer.vocab_size > np.iinfo(dtype).max + 1:
            raise UserError(
                f"{tokenizer.name} has {tokenizer.vocab_size:,} ids, and {request.adopt} cannot hold those "
                f"above {np.iinfo(dtype).max:,}.",
                "Check --tokenizer, or tokenise again and write uint32.",
            )
        files = [[AdoptedFile(file, dtype, tokenizer, out) for file in group.files] for group in groups]
        # A first file of exactly --validation_tokens is a validation split that the user already made.
        is_split = len(flatten_groups(groups)) > 1 and files[0][0].tokens == request.validation_tokens
        validation_file = files[0].pop(0) if is_split else None
        sources = [AdoptedSource(group.name, own) for group, own in zip(groups, files, strict=True) if own]
        splits = choose_splits(request, sources, out, dtype, self.stop, validation_file=validation_file)

        used = [pick.file for pick in splits.validation]
        for source, training in zip(sources, splits.training, strict=True):
            used += (own := source.obtain(training.cut))
            warn_of_unread(source.name, len(own), len(source.files))
        digests = {str(file.path): str(splits.scanner.read(file).sha256) for file in dict.fromkeys(used)}

        shards = [self._write_validation(splits)] if splits.validation else []
        for file, spans in splits.list_training_spans():
            edges = [0, *(edge for span in spans for edge in span), file.tokens]
            gaps = zip(edges[::2], edges[1::2], strict=True)
            omitted = tuple((start, end) for start, end in gaps if start < end)
            shards.append(Shard(str(file.path), file.tokens, digests[str(file.path)], omitted=omitted))
        remove_other_tables(out, (shard.sha256 for shard in shards))
        write_identity(out, identify_files(flatten_groups(groups), digests))
        counts = splits.counts()
        if counts["documents"] <= len(digests) and counts["tokens"] > 1_000_000:
            console.warn(
                f"EOS ({tokenizer.eos_id}) separates no documents. Check --tokenizer and --eos_token."
            )
        self.write_text_manifest(
            dtype=request.adopt, shards=tuple(shards), skipped_blank=0, skipped_bad=0, **counts
        )

    def _write_validation(self, splits: Splits) -> Shard:
        assert self.tokenizer.eos_id is not None
        checksums = Checksums()
        with atomic_file(self.out / ADOPTED_VALIDATION) as draft, draft.open("wb") as file:
            for block in splits.read_validation(self.tokenizer.eos_id):
                checksums.update(block)
                file.write(block)
        checksums.save(self.out)
        return Shard(ADOPTED_VALIDATION, splits.validation_tokens, checksums.sha256)


class AdoptedFile(TokenFile):
    """One of the user's files. Its documents end at each EOS."""

    def __init__(self, file: SourceFile, dtype: np.dtype, tokenizer: Tokenizer, out: Path) -> None:
        _check_raw_ids(file, dtype, tokenizer)
        self.path, self.tokens = Path(file.name), file.size // dtype.itemsize
        self.version = f"{make_stamp(self.path, self.path.stat())} {tokenizer.fingerprint} {tokenizer.eos_id}"
        self._tokenizer, self._out = tokenizer, out

    def make_end_finder(self) -> Callable[[int, np.ndarray], np.ndarray]:
        def find_ends(position: int, ids: np.ndarray) -> np.ndarray:
            if ids.max() >= self._tokenizer.vocab_size:
                raise UserError(
                    f"{self.path} holds the id {ids.max():,}, and {self._tokenizer.name} has only "
                    f"{self._tokenizer.vocab_size:,}. Check --tokenizer and --adopt, and for a header."
                )
            return position + 1 + np.flatnonzero(ids == self._tokenizer.eos_id)

        return find_ends

    def accept(self, checksums: Checksums) -> None:
        checksums.save(self._out)


@dataclass(frozen=True, eq=False)
class AdoptedSource:
    """The `TokenSource` for one of the source's locations."""

    name: str
    files: Sequence[AdoptedFile]

    @property
    def estimated_tokens(self) -> float:
        return sum(file.tokens for file in self.files)

    def obtain(self, tokens: float) -> list[AdoptedFile]:
        offsets = accumulate((file.tokens for file in self.files), initial=0)
        return [file for file, offset in zip(self.files, offsets, strict=False) if offset < tokens]


# Telling raw ids of the stated type from anything else


def _check_raw_ids(file: SourceFile, dtype: np.dtype, tokenizer: Tokenizer) -> None:
    """Refuse a file that has a header or ids of another width, judging by its first bytes."""
    if file.is_remote or Path(file.name).suffix.lower() in (*FORMATS, *COMPRESSED_SUFFIXES):
        raise UserError(
            f"{file.name} is not a local file of raw ids, so it cannot be adopted. Leave --adopt out."
        )
    with file.open() as stream:
        start = stream.read(SAMPLE_BYTES)
    for signature, (header, reading) in HEADERS.items():
        if start.startswith(signature):
            raise _explain_format(file, f"has {header}", reading.format(dtype.name), dtype)
    if not file.size or file.size % dtype.itemsize:
        raise UserError(
            f"{file.name} has {file.size:,} bytes, so it is truncated, has a header or does not hold "
            f"{dtype.name} ids."
        )
    ids = np.frombuffer(start, dtype)
    if len(ids) < MIN_IDS_JUDGED:
        return
    # Judged past any header. The upper halves of wider ids are zero, or nearly so for a large vocabulary.
    body = start[len(start) // 16 * 8 : len(start) // 8 * 8]
    if not np.frombuffer(body, "<u4")[1::2].any() and any(body):
        raise _explain_format(file, "holds 64-bit ids", "numpy.fromfile(FILE, 'int64')", dtype)
    if dtype.itemsize == 2 and np.frombuffer(body, dtype)[1::2].max() < 8 <= np.frombuffer(body, dtype).max():
        raise UserError(
            f"Every other id in {file.name} is near zero, so it holds uint32. Use --adopt uint32."
        )
    if _begins_with_header(ids, file.size, tokenizer):
        raise _explain_format(
            file, "seems to have a header", f"numpy.fromfile(FILE, '{dtype.name}', offset=BYTES)", dtype
        )


def _begins_with_header(ids: np.ndarray, size: int, tokenizer: Tokenizer) -> bool:
    """Look for an unknown header: the file's own length, or the zeros of small numbers in wide fields."""
    lengths = {(size - header) // unit for header in (4, 8) for unit in (1, ids.itemsize)}
    if int.from_bytes(ids.tobytes()[:4], "little") in lengths:
        return True
    is_pair = (ids[1:] == 0) & (ids[:-1] == 0)
    is_usual = 0 in (tokenizer.eos_id, tokenizer.bos_id) or is_pair[len(ids) // 2 :].any()
    return bool(is_pair[:HEADER_IDS].any()) and not is_usual


def _explain_format(file: SourceFile, cause: str, reading: str, dtype: np.dtype) -> UserError:
    return UserError(
        f"{file.name} {cause}. Write it flat: {reading}.astype('{dtype.name}').tofile(NEW_FILE)."
    )
