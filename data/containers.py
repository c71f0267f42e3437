"""Opening compressed files and zip archives, and telling what format a file has."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from trapezia import console
from trapezia.data.decoding import UnreadableFile

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".zip": "zip",
}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
UNSUPPORTED_SUFFIXES = (".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".epub")
# What lies beside the data in a data set's folder.
COMPANIONS = ("readme.md", "readme.txt", "license.txt", "license.md")
COMPANIONS_OF_TABLES = (
    *COMPANIONS,
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
)
# `datasets` leaves the result of each `map` beside the rows that it came from.
MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
# Text packs to a third or so, and logs to a fiftieth. An archive made to explode reaches a thousandth.
MOST_EXPANSION = 250
FREE_EXPANSION_BYTES = 1 << 23
NESTED = (
    "it is an archive inside an archive, and the limit is one zip and one compression within it (unpack it)"
)


class ExpansionLimit:
    """Counts all that is unpacked from one source file, against how much of the file has been read."""

    def __init__(self, stored: io.BufferedReader) -> None:
        self._stored, self._read, self._unpacked = stored, 0, 0

    def add(self, size: int) -> None:
        self._unpacked += size
        self.check(self._unpacked)

    def check(self, size: int) -> None:
        self._read = max(self._read, self._stored.tell())
        if size > FREE_EXPANSION_BYTES + MOST_EXPANSION * self._read:
            raise UnreadableFile(
                f"it unpacks to over the limit of {MOST_EXPANSION} times its size (if it is real text, "
                "unpack it first)"
            )


def get_suffix(name: str) -> str:
    """The extension under any compression, in lower case."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def data_files(names: Iterable[str]) -> list[str]:
    """Those of a folder's or an archive's files that hold data, in reading order."""
    known = [name for name in names if get_suffix(name) in FORMATS and not is_hidden(name)]
    has_tables = any(FORMATS[get_suffix(name)] != "text" for name in known)
    companions = COMPANIONS_OF_TABLES if has_tables else COMPANIONS
    last_parts = ((name, PurePosixPath(name).name.lower()) for name in known)
    kept = [name for name, last in last_parts if last not in companions and not MAP_CACHE.fullmatch(last)]
    return sorted(kept or known, key=lambda name: name.split("/"))


def other_kinds(names: Iterable[str]) -> tuple[str, str]:
    """The files that `data_files` does not know, counted for a message, and their commonest extension."""
    unknown = (name for name in names if get_suffix(name) not in FORMATS and not is_hidden(name))
    kinds = Counter(PurePosixPath(name).suffix for name in unknown).most_common(5)
    listed = ", ".join(f"{count} {suffix or 'with no extension'}" for suffix, count in kinds)
    return listed, kinds[0][0] if kinds else ""


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in PurePosixPath(name).parts)


def format_of(name: str, stream: io.BufferedReader) -> str:
    """By content where the format has a signature, or else by extension. Anything unknown is text."""
    start = stream.peek(8)
    if get_suffix(name) in UNSUPPORTED_SUFFIXES:
        raise UnreadableFile(
            f"{get_suffix(name)} files are not read (unpack it, or save it as text, JSONL or CSV)"
        )
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableFile("it is a Git LFS pointer, not the data (run `git lfs pull`)")
    signatures = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"PK\3\4": "zip"}
    by_content = (kind for signature, kind in signatures.items() if start.startswith(signature))
    return next(by_content, FORMATS.get(get_suffix(name), "text"))


def decompressed(stream: io.BufferedReader, limit: ExpansionLimit) -> io.BufferedReader:
    """By content alone, since browsers unpack a download and keep its name."""
    if (chunks := _unpacked_chunks(stream)) is None:
        return stream
    unpacked = _forward_only(chunks, limit)
    if _unpacked_chunks(unpacked) is not None:
        raise UnreadableFile(NESTED)
    return unpacked


def zip_members(
    archive_name: str, stream: io.BufferedReader, limit: ExpansionLimit
) -> Iterator[tuple[str, io.BufferedReader]]:
    with zipfile.ZipFile(stream) as archive:
        # A file that was added again replaces the earlier one of its name.
        files = dict.fromkeys(name for name in archive.namelist() if not name.endswith("/"))
        if not (names := data_files(files)):
            raise UnreadableFile("it holds no text, JSON, CSV, parquet or Arrow file")
        if others := other_kinds(files)[0]:
            console.warn(f"Files of other kinds in {archive_name} are left out ({others}).")
        limit.check(sum(archive.getinfo(name).file_size for name in names))
        for name in names:
            try:
                member = archive.open(name)
            except RuntimeError as error:  # a password, or a method that zipfile lacks
                raise UnreadableFile(f"{name} cannot be unpacked ({error})") from error
            with member:
                yield name, _forward_only(_chunks_of(member), limit)


def _unpacked_chunks(stream: io.BufferedReader) -> Iterator[bytes] | None:
    """None if the stream is not compressed. Closing it is enough to close what reads it."""
    start = stream.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return _chunks_of(gzip.GzipFile(fileobj=stream))
    if start.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return _zstandard_chunks(stream)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return _chunks_of(bz2.BZ2File(stream))
    return _chunks_of(lzma.LZMAFile(stream)) if start.startswith(b"\xfd7zXZ") else None


def _chunks_of(unpacked: Any) -> Iterator[bytes]:
    return iter(lambda: unpacked.read1(1 << 16), b"")


def _forward_only(chunks: Iterator[bytes], limit: ExpansionLimit) -> io.BufferedReader:
    """Seeking in compressed data is slow, so readers are not offered it."""

    def counted() -> Iterator[bytes]:
        for chunk in chunks:
            limit.add(len(chunk))
            yield chunk

    return io.BufferedReader(_Chunks(counted()))


def _zstandard_chunks(stream: io.BufferedReader) -> Iterator[bytes]:
    """The library's own reader takes a truncated file for a whole one."""
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame, packed = decompressor.decompressobj(), b""
    try:
        while packed := packed or stream.read(1 << 12):
            frame = decompressor.decompressobj() if frame.eof else frame
            yield frame.decompress(packed)
            packed = frame.unused_data
    except zstandard.ZstdError as error:
        raise EOFError(str(error)) from error
    if not frame.eof:
        raise EOFError("it ends inside a frame")


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
