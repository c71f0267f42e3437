"""Bytes to text. A file is UTF-8 unless its encoding is named, and nothing is guessed."""

import codecs
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trapezia.errors import UserError

BLOCK_BYTES = 1 << 18
MAX_RECORD_CHARACTERS = 64_000_000
# Stands for bytes that cannot be decoded, so that only the record that holds them is refused.
INVALID = "\udcff"
MARK_INVALID = "trapezia.mark"
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)  # as decompressors report it
CONTROL_CHARACTERS = re.compile("[\0-\7\x0e-\x19\x1c-\x1f]")

codecs.register_error(MARK_INVALID, lambda error: (INVALID, error.end))


@dataclass(frozen=True)
class BadRecord:
    """Stands in for a record that cannot be read."""

    cause: str


class UnreadableFile(Exception):
    """The rest of a file cannot be read."""


TOO_LONG = BadRecord(
    f"it is over the limit of {MAX_RECORD_CHARACTERS:,} characters a record (a .txt file has none)"
)


def check_encoding(name: str) -> None:
    try:
        b"a".decode(name, errors="ignore")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"--encoding {name} is not a text encoding. Try utf-8, cp1251 or shift_jis."
        ) from error


def decode(stream: io.BufferedIOBase, encoding: str | None) -> Iterator[str]:
    """A stream's text in blocks, with no byte-order mark and with every line end as a newline."""
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding or "utf-8")(MARK_INVALID), translate=True
    )
    is_legacy = not codecs.lookup(encoding or "utf-8").name.startswith("utf")
    try:
        for number, block in enumerate(_blocks(stream)):
            if is_legacy and not block.isascii():
                _check_not_utf8(block, encoding)
                is_legacy = False
            text = decoder.decode(block)
            yield text if number else _checked_start(text)
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:  # Plain utf-16 and utf-32 need a mark.
        raise UnreadableFile(f"{error} (name the byte order, as in --encoding {encoding}-le)") from error


def read_text(path: Path) -> str:
    """A whole UTF-8 file, such as a prompt or a configuration."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: it is not UTF-8 text. Save it as UTF-8.") from error


def split_lines(blocks: Iterable[str]) -> Iterator[str | BadRecord]:
    """Lines with their newlines. One that is over the limit is never held whole."""
    held: list[str] = []
    length = 0
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*held, end, "\n"]) if length + len(end) <= MAX_RECORD_CHARACTERS else TOO_LONG
            held, length = [], 0
        length += len(rest)
        if length <= MAX_RECORD_CHARACTERS:
            held.append(rest)
    if length:
        yield "".join(held) if length <= MAX_RECORD_CHARACTERS else TOO_LONG


def find_invalid(text: str) -> int | None:
    """Where the text holds undecodable bytes or half a surrogate pair, which no tokenizer takes."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _blocks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Full blocks, however the stream hands them over, and all that can be had of a damaged one."""
    block = b""
    try:
        while more := stream.read1(BLOCK_BYTES - len(block)):
            block += more
            if len(block) == BLOCK_BYTES:
                yield block
                block = b""
    except DAMAGE:
        if block:
            yield block
        raise
    if block:
        yield block


def _checked_start(text: str) -> str:
    """Token ids and UTF-16 can be valid UTF-8, but they are full of control characters."""
    sample = text[:4096]
    if len(CONTROL_CHARACTERS.findall(sample)) > len(sample) / 20 + 4 or sample[1:4:2] == "\0\0":
        raise UnreadableFile(
            "it is binary, or in another encoding (name that with --encoding, such as utf-16; for a file of "
            "token ids, add --adopt)"
        )
    return text.removeprefix("\ufeff")


def _check_not_utf8(block: bytes, encoding: str | None) -> None:
    """One flag serves every file, and would turn the UTF-8 files of a mixed folder into other letters."""
    text = codecs.getincrementaldecoder("utf-8")(MARK_INVALID).decode(block)
    if INVALID not in text and not text.isascii():
        raise UnreadableFile(f"it is UTF-8, and --encoding is {encoding} (convert the other files to UTF-8)")
