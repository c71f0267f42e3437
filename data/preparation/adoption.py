"""Describing flat token files where they lie. Each is read once, for its checksums and its documents."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from trapezia import console
from trapezia.data.checksums import Checksums
from trapezia.data.containers import COMPRESSED_SUFFIXES, FORMATS
from trapezia.data.digests import make_stamp
from trapezia.data.identity import identify_files, write_identity
from trapezia.data.manifest import TOKEN_TYPES, Shard
from trapezia.data.preparation.joining import remove_other_tables
from trapezia.data.preparation.passages import TokenFile
from trapezia.data.preparation.plan import ADOPTED_VALIDATION
from trapezia.data.preparation.request import Contents, Request
from trapezia.data.preparation.splits import Splits, choose_splits, warn_of_unread
from trapezia.data.reading import SourceFile
from trapezia.data.sources import FileGroup, flatten_groups
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import atomic_file
from trapezia.stopping import StopRequest

SAMPLE_BYTES = 1 << 16
FEWEST_IDS_JUDGED = 16
HEADER_IDS = 16  # where a header of an unknown kind shows
# How files with a header begin, and how to read their ids.
HEADERS = {
    b"\x93NUMPY": ("a .npy header", "numpy.load(FILE)"),
    b"LITPKDS": ("a LitGPT header", "numpy.fromfile(FILE, '{}', offset=24)"),
    struct.pack("<i", 20240520): ("an llm.c header", "numpy.fromfile(FILE, 'uint16', offset=1024)"),
    struct.pack("<i", 20240801): ("an llm.c header", "numpy.fromfile(FILE, 'uint32', offset=1024)"),
    b"PK\3\4": ("a zip header, as torch.save writes", "torch.load(FILE).numpy()"),
}


class AdoptedFile(TokenFile):
    def __init__(self, file: SourceFile, dtype: np.dtype, tokenizer: Tokenizer, out: Path) -> None:
        _check_flat(file, dtype, tokenizer)
        self.path, self.tokens = Path(file.name), file.size // dtype.itemsize
        self.version = f"{make_stamp(self.path, self.path.stat())} {tokenizer.fingerprint} {tokenizer.eos_id}"
        self._tokenizer, self._out = tokenizer, out

    def document_ends(self) -> Callable[[int, np.ndarray], np.ndarray]:
        def ends_in(position: int, ids: np.ndarray) -> np.ndarray:
            if ids.max() >= self._tokenizer.vocab_size:
                raise UserError(
                    f"{self.path} holds the id {ids.max():,}, and {self._tokenizer.name} has only "
                    f"{self._tokenizer.vocab_size:,}. Check --tokenizer and --adopt, and for a header."
                )
            return position + 1 + np.flatnonzero(ids == self._tokenizer.eos_id)

        return ends_in

    def accept(self, checksums: Checksums) -> None:
        checksums.save(self._out)


@dataclass(frozen=True, eq=False)
class AdoptedSupply:
    name: str
    files: Sequence[AdoptedFile]

    @property
    def weight(self) -> float:
        return sum(file.tokens for file in self.files)

    def obtain(self, tokens: float) -> list[AdoptedFile]:
        offsets = accumulate((file.tokens for file in self.files), initial=0)
        return [file for file, offset in zip(self.files, offsets, strict=False) if offset < tokens]


def adopt(
    request: Request, tokenizer: Tokenizer, groups: Sequence[FileGroup], out: Path, stop: StopRequest
) -> Contents:
    """Validation is copied into `out`. The manifest says where training leaves it, and its copies, out."""
    assert request.adopt is not None and tokenizer.eos_id is not None
    dtype = TOKEN_TYPES[request.adopt]
    if tokenizer.vocab_size > np.iinfo(dtype).max + 1:
        raise UserError(
            f"{tokenizer.name} has {tokenizer.vocab_size:,} ids, and {request.adopt} cannot hold those above "
            f"{np.iinfo(dtype).max:,}. Check --tokenizer, or tokenise again and write uint32."
        )
    files = [[AdoptedFile(file, dtype, tokenizer, out) for file in group.files] for group in groups]
    is_split = len(flatten_groups(groups)) > 1 and files[0][0].tokens == request.validation_tokens
    validation_file = files[0].pop(0) if is_split else None
    sources = [AdoptedSupply(group.name, own) for group, own in zip(groups, files, strict=True) if own]
    splits = choose_splits(request, sources, out, dtype, stop, validation_file=validation_file)
    read = [validation_file] if validation_file else []
    for source, training in zip(sources, splits.training, strict=True):
        read += (own := source.obtain(training.cut))
        warn_of_unread(source.name, len(own), len(source.files))
    read_files = {file.path: file for file in (*read, *(pick.file for pick in splits.validation))}
    digests = {str(path): str(splits.scanner.passages(file).sha256) for path, file in read_files.items()}
    shards = [_write_validation(splits, tokenizer.eos_id, out)] if splits.validation else []
    for file, spans in (kept for training in splits.training for kept in training.kept if kept[1]):
        edges = [0, *(edge for span in spans for edge in span), file.tokens]
        omitted = tuple(
            (start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end
        )
        shards.append(Shard(str(file.path), file.tokens, digests[str(file.path)], omitted=omitted))
    remove_other_tables(out, (shard.sha256 for shard in shards))
    write_identity(out, identify_files(flatten_groups(groups), digests))
    counts = splits.counts()
    if counts["documents"] <= len(digests) and counts["tokens"] > 1_000_000:
        console.warn(f"EOS ({tokenizer.eos_id}) separates no documents. Check --tokenizer and --eos_token.")
    return Contents(counts, dtype=request.adopt, shards=tuple(shards), skipped_blank=0, skipped_bad=0)


def _write_validation(splits: Splits, eos_id: int, out: Path) -> Shard:
    checksums = Checksums()
    with atomic_file(out / ADOPTED_VALIDATION) as draft, draft.open("wb") as file:
        for block in splits.validation_blocks(eos_id):
            checksums.update(block)
            file.write(block)
    checksums.save(out)
    return Shard(ADOPTED_VALIDATION, splits.validation_tokens, checksums.sha256)


def _check_flat(file: SourceFile, dtype: np.dtype, tokenizer: Tokenizer) -> None:
    if file.is_remote or Path(file.name).suffix.lower() in (*FORMATS, *COMPRESSED_SUFFIXES):
        raise UserError(
            f"{file.name} is not a local file of raw ids, so it cannot be adopted. Leave --adopt out."
        )
    with file.open() as stream:
        start = stream.read(SAMPLE_BYTES)
    for signature, (header, reading) in HEADERS.items():
        if start.startswith(signature):
            raise _not_flat(file, f"has {header}", reading.format(dtype.name), dtype)
    if not file.size or file.size % dtype.itemsize:
        raise UserError(
            f"{file.name} has {file.size:,} bytes, so it is truncated, has a header or does not hold "
            f"{dtype.name} ids."
        )
    ids = np.frombuffer(start, dtype)
    if len(ids) < FEWEST_IDS_JUDGED:
        return
    # Judged past any header. The upper halves of wider ids are zero, or nearly so for a large vocabulary.
    body = start[len(start) // 16 * 8 : len(start) // 8 * 8]
    if not np.frombuffer(body, "<u4")[1::2].any() and any(body):
        raise _not_flat(file, "holds 64-bit ids", "numpy.fromfile(FILE, 'int64')", dtype)
    if dtype.itemsize == 2 and np.frombuffer(body, dtype)[1::2].max() < 8 <= np.frombuffer(body, dtype).max():
        raise UserError(
            f"Every other id in {file.name} is near zero, so it holds uint32. Use --adopt uint32."
        )
    if _begins_with_header(ids, file.size, tokenizer):
        raise _not_flat(
            file, "seems to have a header", f"numpy.fromfile(FILE, '{dtype.name}', offset=BYTES)", dtype
        )


def _begins_with_header(ids: np.ndarray, size: int, tokenizer: Tokenizer) -> bool:
    """A header shows as the file's own length, or as the runs of zeros of small numbers in wide fields."""
    lengths = {(size - header) // unit for header in (4, 8) for unit in (1, ids.itemsize)}
    if int.from_bytes(ids.tobytes()[:4], "little") in lengths:
        return True
    is_pair = (ids[1:] == 0) & (ids[:-1] == 0)
    is_usual = 0 in (tokenizer.eos_id, tokenizer.bos_id) or is_pair[len(ids) // 2 :].any()
    return bool(is_pair[:HEADER_IDS].any()) and not is_usual


def _not_flat(file: SourceFile, cause: str, reading: str, dtype: np.dtype) -> UserError:
    return UserError(
        f"{file.name} {cause}. Write it flat: {reading}.astype('{dtype.name}').tofile(NEW_FILE)."
    )
