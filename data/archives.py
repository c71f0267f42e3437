"""Tell a file's format, choose the data files of a folder or a zip, and unpack compressed files.

Compression is recognised by content, because a browser may unpack a download and keep its name. All that is
unpacked counts against an `ExpansionLimit`, so an archive that was made to explode is refused early.
"""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from trapezia import console

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    ".json": "json",
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".zip": "zip",
}
SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"PK\3\4": "zip"}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
UNSUPPORTED_SUFFIXES = (".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".epub")

# These files lie beside the data in a data set's folder, and are not read.
NOTICES = ("readme.md", "readme.txt", "license.txt", "license.md")
TABLE_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")  # written by `datasets.Dataset.map`

# Text packs to about a third, and logs to a fiftieth. An archive made to explode reaches a thousandth.
MAX_EXPANSION = 250
FREE_EXPANSION_BYTES = 1 << 23
CHUNK_BYTES = 1 << 16
# The Pile and Pushshift are packed with `zstd --long=31`, which the default window refuses.
ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
DAMAGE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
NESTED = (
    "it is an archive inside an archive, and only a zip of compressed files may be nested. Unpack it first"
)


class UnreadableFile(Exception):
    """The rest of a file cannot be read. The reader puts the file's name and line before the message."""


class ExpansionLimit:
    """Compares all that is unpacked from one source file with how much of that file has been read."""

    def __init__(self, stored: io.BufferedReader) -> None:
        self._stored, self._read, self._unpacked = stored, 0, 0

    def add(self, size: int) -> None:
        """Count `size` more unpacked bytes, and check the total."""
        self._unpacked += size
        self.check(self._unpacked)

    def check(self, size: int) -> None:
        """Refuse the file if `size` bytes are more than it may unpack to."""
        self._read = max(self._read, self._stored.tell())
        if size > FREE_EXPANSION_BYTES + MAX_EXPANSION * self._read:
            raise UnreadableFile(
                f"it unpacks to over the limit of {MAX_EXPANSION} times its size. "
                "If it is real text, unpack it first"
            )


def get_suffix(name: str) -> str:
    """Return the extension under any compression, in lower case: ".csv" for "a.CSV.gz"."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def detect_format(name: str, stream: io.BufferedReader) -> str:
    """Name a stream's format by its signature, or else by its extension. Anything unknown is "text"."""
    start, suffix = stream.peek(8), get_suffix(name)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise UnreadableFile(f"{suffix} files are not read. Unpack it, or save it as text, JSONL or CSV")
    if start.startswith(b"version https://git-lfs"):
        raise UnreadableFile("it is a Git LFS pointer, not the data. Run `git lfs pull`")
    by_content = (kind for signature, kind in SIGNATURES.items() if start.startswith(signature))
    return next(by_content, FORMATS.get(suffix, "text"))


def select_data_files(names: Iterable[str]) -> list[str]:
    """Return those of a folder's or a zip's files that hold data, in reading order."""
    known = [name for name in names if get_suffix(name) in FORMATS and not is_hidden(name)]
    has_tables = any(FORMATS[get_suffix(name)] != "text" for name in known)
    left_out = NOTICES + TABLE_METADATA if has_tables else NOTICES
    base_names = ((name, PurePosixPath(name).name.lower()) for name in known)
    kept = [name for name, base in base_names if base not in left_out and not MAP_CACHE.fullmatch(base)]
    return sorted(kept or known, key=lambda name: name.split("/"))


def describe_other_files(names: Iterable[str]) -> tuple[str, str]:
    """Count the files of unknown formats, as in "3 .py, 1 .html", and give their commonest extension."""
    unknown = (name for name in names if get_suffix(name) not in FORMATS and not is_hidden(name))
    counts = Counter(PurePosixPath(name).suffix for name in unknown).most_common(5)
    description = ", ".join(f"{count} {suffix or 'with no extension'}" for suffix, count in counts)
    return description, counts[0][0] if counts else ""


def is_hidden(name: str) -> bool:
    """Whether a path is hidden, or is one that Office or macOS made for itself."""
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in PurePosixPath(name).parts)


def decompress(stream: io.BufferedReader, limit: ExpansionLimit) -> io.BufferedReader:
    """Return a stream of the unpacked bytes, or the same stream if it is not compressed."""
    if (chunks := _unpack(stream)) is None:
        return stream
    unpacked: io.BufferedReader = io.BufferedReader(_ChunkStream(chunks, limit))
    if _unpack(unpacked) is not None:
        raise UnreadableFile(NESTED)
    return unpacked


def open_zip_members(
    archive_name: str, stream: io.BufferedReader, limit: ExpansionLimit
) -> Iterator[tuple[str, io.BufferedReader]]:
    """Yield the name and the stream of each data file in a zip, in the order in which a folder is read."""
    if not stream.seekable():
        raise UnreadableFile(NESTED)
    with zipfile.ZipFile(stream) as archive:
        # A file that was added again replaces the earlier one of its name.
        files = dict.fromkeys(name for name in archive.namelist() if not name.endswith("/"))
        if not (names := select_data_files(files)):
            raise UnreadableFile("it holds no text, JSON, CSV, parquet or Arrow file")
        if others := describe_other_files(files)[0]:
            console.warn(f"Files of other kinds in {archive_name} are left out ({others}).")
        limit.check(sum(archive.getinfo(name).file_size for name in names))
        for name in names:
            try:
                member = archive.open(name)
            except RuntimeError as error:  # It has a password, or a method that zipfile lacks.
                raise UnreadableFile(f"{name} cannot be unpacked ({error})") from error
            with member:
                yield name, io.BufferedReader(_ChunkStream(_read_chunks(member), limit))


def _unpack(stream: io.BufferedReader) -> Iterator[bytes] | None:
    """Return an iterator of unpacked chunks, or None if the stream is not compressed."""
    start = stream.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return _read_chunks(gzip.GzipFile(fileobj=stream))
    if start.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        return _unpack_frames(stream, partial(zstd.ZstdDecompressor, options=ZSTD_OPTIONS))
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return _unpack_frames(stream, bz2.BZ2Decompressor)
    if start.startswith(b"\xfd7zXZ"):
        return _unpack_frames(stream, lzma.LZMADecompressor)
    return None


def _read_chunks(file: Any) -> Iterator[bytes]:
    return iter(partial(file.read1, CHUNK_BYTES), b"")


def _unpack_frames(stream: io.BufferedReader, make_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Unpack compressed frames that lie end to end, as `pbzip2` and `cat` write them.

    `bz2.open` and `lzma.open` take a damaged frame after the first for the end of the file, with no error.
    """
    packed = b""
    while packed := packed or stream.read(io.DEFAULT_BUFFER_SIZE):
        if not (packed := packed.lstrip(b"\0")):  # xz allows padding between frames.
            continue
        decompressor = make_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (packed := packed or stream.read(io.DEFAULT_BUFFER_SIZE)):
                raise EOFError("it ends inside a compressed frame")
            yield decompressor.decompress(packed, CHUNK_BYTES)
            packed = b""
        packed = decompressor.unused_data


class _ChunkStream(io.RawIOBase):
    """A stream over unpacked chunks, which counts them against the limit and cannot seek."""

    def __init__(self, chunks: Iterator[bytes], limit: ExpansionLimit) -> None:
        self._chunks, self._limit, self._rest = filter(None, chunks), limit, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            chunk = next(self._chunks, b"")
            self._limit.add(len(chunk))
            self._rest = memoryview(chunk)
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
