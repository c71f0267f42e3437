"""Decode text, and parse JSON, CSV, parquet and Arrow into numbered rows, in bounded memory.

Each `read_*_rows` yields (line or row number, row). A row that cannot be read is a `BadRecord`, and the rows
after it still follow. `UnreadableFile` is raised where nothing more can be read. An unfinished shard resumes
by counting records, so what counts as a row here is part of the stored format.
"""

import codecs
import csv
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from trapezia.data.archives import DAMAGE_ERRORS, ExpansionLimit, UnreadableFile
from trapezia.errors import UserError

MAX_RECORD_CHARACTERS = 64_000_000
MAX_JSON_DEPTH = 100

NumberedRows = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class BadRecord:
    """Stands in for a record that cannot be read. `cause` is a message without its last full stop."""

    cause: str


TOO_LONG = BadRecord(
    f"it is over the limit of {MAX_RECORD_CHARACTERS:,} characters a record. A .txt file has no such limit"
)
TOO_DEEP = BadRecord(f"it is nested beyond the limit of {MAX_JSON_DEPTH} levels")
NOT_UNICODE = BadRecord(
    "it is not valid Unicode. Save the file as UTF-8, or name its encoding with --encoding"
)


def match_columns(columns: Iterable[str], wanted: str) -> list[str]:
    """Return the columns named exactly `wanted`, or else those that differ only in case and outer space."""
    columns = list(columns)
    exact = [column for column in columns if column == wanted]
    return exact or [column for column in columns if column.strip().casefold() == wanted.strip().casefold()]


def find_column(columns: Iterable[str], wanted: str) -> str | BadRecord:
    """Return the one column that matches `wanted`, or a `BadRecord` that lists the columns."""
    columns = list(columns)
    matches = match_columns(columns, wanted)
    if len(matches) == 1:
        return matches[0]
    found = ", ".join(repr(column[:40]) for column in columns[:20]) or "none"
    count = "more than one" if matches else "no"
    return BadRecord(
        f"it has {count} column {wanted!r} (columns found: {found}). Choose one with --text_field"
    )


# Text. A file is UTF-8 unless its encoding is named, and nothing is guessed.

BLOCK_BYTES = 1 << 18
CONTROL_CHARACTERS = re.compile("[\0-\7\x0e-\x19\x1c-\x1f]")
# Bytes that cannot be decoded become this lone surrogate, so that only the record that holds them is refused.
INVALID = "\udcff"
MARK_INVALID = "trapezia.mark"
codecs.register_error(MARK_INVALID, lambda error: (INVALID, error.end))


def check_encoding(name: str) -> None:
    """Refuse an --encoding that Python does not know as a text encoding."""
    try:
        b"a".decode(name, errors="ignore")
    except (LookupError, UnicodeError) as error:
        raise UserError(
            f"--encoding {name} is not a text encoding.", "Try utf-8, cp1251 or shift_jis."
        ) from error


def read_text(path: Path) -> str:
    """Read a whole UTF-8 file, such as a prompt."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: it is not UTF-8 text.", "Save it as UTF-8.") from error


def find_invalid(text: str) -> int | None:
    """Return the index of the first undecodable byte or lone surrogate, which no tokenizer takes."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def decode_blocks(stream: io.BufferedIOBase, encoding: str | None) -> Iterator[str]:
    """Yield a stream's text in blocks, with no byte-order mark and with every line end as a newline."""
    encoding = encoding or "utf-8"
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(encoding)(MARK_INVALID), translate=True
    )
    is_unconfirmed = not codecs.lookup(encoding).name.startswith("utf")
    try:
        for number, block in enumerate(_read_blocks(stream)):
            if is_unconfirmed and not block.isascii():
                _check_not_utf8(block, encoding)
                is_unconfirmed = False
            text = decoder.decode(block)
            if number == 0:
                _check_not_binary(text)
                text = text.removeprefix("\ufeff")
            yield text
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:  # Plain utf-16 and utf-32 need a byte-order mark.
        raise UnreadableFile(f"{error}, so name the byte order, as in --encoding {encoding}-le") from error


def _read_blocks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield full blocks. Unlike `read`, this also gives the bytes that came just before any damage."""
    block = b""
    try:
        while more := stream.read1(BLOCK_BYTES - len(block)):
            block += more
            if len(block) == BLOCK_BYTES:
                yield block
                block = b""
    except DAMAGE_ERRORS:
        if block:
            yield block
        raise
    if block:
        yield block


def _check_not_binary(text: str) -> None:
    """Refuse token ids and UTF-16, which can be valid UTF-8 but are full of control characters."""
    sample = text[:4096]
    if len(CONTROL_CHARACTERS.findall(sample)) > len(sample) / 20 + 4 or sample[1:4:2] == "\0\0":
        raise UnreadableFile(
            "it is binary, or in another encoding. Name that with --encoding, such as utf-16. For a file of "
            "token ids, add --adopt"
        )


def _check_not_utf8(block: bytes, encoding: str) -> None:
    """Refuse a UTF-8 file of a mixed folder, which the one --encoding would turn into other letters."""
    text = codecs.getincrementaldecoder("utf-8")(MARK_INVALID).decode(block)
    if INVALID not in text and not text.isascii():
        raise UnreadableFile(f"it is UTF-8, and --encoding is {encoding}. Convert the other files to UTF-8")


def _split_lines(blocks: Iterable[str]) -> Iterator[str | BadRecord]:
    """Yield lines with their newlines. A line that is over the limit is never held whole."""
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


# JSON. Arrays are streamed through `json` itself, since ijson refuses NaN and raw tabs, and gives no lines.

JSON_DECODER = json.JSONDecoder(strict=False)  # This allows a raw tab in a string.
PADDING = " \t\n\ufeff\x1a"  # Joined files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
BETWEEN_VALUES = re.compile(f"[{PADDING},]*")


def read_json_rows(blocks: Iterator[str], named_as_lines: bool, wanted: str | None) -> NumberedRows:
    """Yield the lines of JSONL, the elements of an array or, given `wanted`, the rows of {"data": [rows]}.

    Each layout is often saved under the other's extension, so the first line can overrule the name.
    """
    start = next(blocks, "")
    first, _, rest = start.strip(PADDING).partition("\n")
    if named_as_lines:
        is_lines = not first.startswith("[") and first.strip() != "{"
    else:
        is_lines = bool(rest) and isinstance(_parse_json_line(first), dict)
    blocks = chain([start], blocks)
    return _read_json_lines(blocks) if is_lines else _read_json_values(blocks, wanted)


def _read_json_lines(blocks: Iterator[str]) -> NumberedRows:
    for number, line in enumerate(_split_lines(blocks), 1):
        if isinstance(line, BadRecord):
            yield number, line
        elif line := line.strip(PADDING):
            yield number, _parse_json_line(line)


def _parse_json_line(line: str) -> Any:
    try:
        return _limit_depth(JSON_DECODER.decode(line.removesuffix(",")))
    except (ValueError, RecursionError) as error:
        return _explain_json_error(error)


def _read_json_values(blocks: Iterator[str], wanted: str | None) -> NumberedRows:
    """Yield the elements of top-level arrays, and any other top-level values. Nothing follows a bad one."""
    scanner, in_array = _JsonScanner(blocks), False
    while character := scanner.peek():
        if character == ("]" if in_array else "["):
            scanner.advance(scanner.position + 1)
            in_array = not in_array
            continue
        line, value = scanner.read_value()
        for row in [value] if in_array else _unwrap_rows(value, wanted):
            yield line, row
        if isinstance(value, BadRecord):
            return
    if in_array:
        yield scanner.line, BadRecord("the file ends before its array does")


def _unwrap_rows(value: Any, wanted: str | None) -> list[Any]:
    """Return the rows of an object that lacks the `wanted` key and holds one list of objects."""
    if wanted is None or not isinstance(value, dict) or match_columns(value, wanted):
        return [value]
    tables = [
        rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    ]
    return tables[0] if len(tables) == 1 else [value]


def _limit_depth(value: Any) -> Any:
    """Return the value, or `TOO_DEEP`. Python's own limit depends on its version and its stack."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return value
    return TOO_DEEP


def _explain_json_error(error: Exception) -> BadRecord:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    cause = error.msg if isinstance(error, json.JSONDecodeError) else "a number is too long"
    return BadRecord(f"it is not valid JSON ({cause.removesuffix(' at').removesuffix(' starting')})")


class _JsonScanner:
    """Parses one value after another from blocks of JSON text, and counts the lines."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.blocks, self.text, self.position, self.line = blocks, "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip to the next value or bracket, and return its first character, or "" at the end."""
        while True:
            gap = BETWEEN_VALUES.match(self.text, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def read_value(self) -> tuple[int, Any]:
        """Return the next value and its line, or a `BadRecord` and the line of the error."""
        line = self.line
        while True:
            try:
                value, end = JSON_DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_continue = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_continue and len(self.text) - self.position > MAX_RECORD_CHARACTERS:
                    return line, TOO_LONG
                if not (may_continue and self._read_more()):
                    return line + self.text.count("\n", self.position, error.pos), _explain_json_error(error)
            except (ValueError, RecursionError) as error:
                return line, _explain_json_error(error)
            else:
                self.advance(end)
                return line, _limit_depth(value)

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long value is parsed only a few times. False at the end."""
        parts, added = [self.text[self.position :]], 0
        for block in self.blocks:
            parts.append(block)
            added += len(block)
            if added and added > min(len(parts[0]), MAX_RECORD_CHARACTERS - len(parts[0])):
                break
        if added:
            self.text, self.position = "".join(parts), 0
        return added > 0


# CSV. The header gives the separator, since `csv.Sniffer` is misled by the punctuation of prose.

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # In a file of one column, a comma is text.
HEADER_WITHIN_LINES = 30


def read_csv_rows(blocks: Iterator[str], wanted: str | None) -> NumberedRows:
    """Yield each row as a dict. Given the `wanted` column, the header is also found below titles."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = map(_require_line, _split_lines(blocks))
    top = list(islice(lines, HEADER_WITHIN_LINES))
    if (found := _find_header(top, wanted)) is None:
        return
    header_index, separator = found
    header = _split_cells(top[header_index], separator)
    column = header[0] if wanted is None else find_column(header, wanted)
    if isinstance(column, BadRecord):
        yield header_index + 1, column
        return
    min_cells = header.index(column) + 1  # Spreadsheets drop empty cells from the end of a row.
    # With "id, text" for a header, the space after each separator is layout.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    body = chain(top[header_index + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=is_spaced)
    while True:
        number = header_index + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, BadRecord(f"it is not valid CSV ({error})")
            continue
        if not "".join(cells).strip("\x1a \t"):
            if len(cells) > 1 or cells == [""]:  # An empty row is a blank record, and an empty line is none.
                yield number, dict.fromkeys(header, "")
        elif len(cells) < min_cells or "".join(cells[len(header) :]).strip():
            names = ", ".join(header[:20])
            yield number, BadRecord(f"it has {len(cells)} cells, and the header has {len(header)} ({names})")
        elif not _repeats_header(cells, header):
            yield number, dict(zip(header, cells, strict=False))


def _require_line(line: str | BadRecord) -> str:
    """Stop at a line that is too long. It may open a quoted cell, so no later row can be trusted."""
    if isinstance(line, BadRecord):
        raise UnreadableFile(line.cause)
    return line


def _find_header(top: list[str], wanted: str | None) -> tuple[int, str] | None:
    """Return the header's index and the separator. Titles, comments and Excel's `sep=` may come first."""
    filled = [index for index, line in enumerate(top) if line.strip(SEPARATORS + ' "\n')]
    if not filled:
        return None
    is_comment = [line.lower().startswith(("sep=", '"sep=', "# ")) for line in top]
    candidates = [index for index in filled if not is_comment[index]] or filled
    if wanted:
        for index in candidates:
            titles = [top[above] for above in candidates if above < index]
            for separator in _rank_separators(top[index]):
                has_column = match_columns(_split_cells(top[index], separator), wanted)
                if has_column and all(_may_be_title(title, top[index], separator) for title in titles):
                    return index, separator
    return candidates[0], _rank_separators(top[candidates[0]])[0]


def _may_be_title(line: str, header: str, separator: str) -> bool:
    """Whether `line` is narrower than `header`. If not, `header` is just a line of some document."""
    if (width := _count_cells(header, separator)) > 1:
        return _count_cells(line, separator) < width
    return _count_cells(line, _rank_separators(line)[0]) < 2


def _repeats_header(cells: list[str], header: list[str]) -> bool:
    """Whether a row is the header again, as in files that were joined."""
    return len(header) > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]


def _rank_separators(line: str) -> list[str]:
    """Sort the separators by how many cells they give, most first."""
    return sorted(NO_SEPARATOR + SEPARATORS, key=lambda separator: -len(_split_cells(line, separator)))


def _split_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator), [])
    return [cell.replace('"', "") if cell.startswith(' "') else cell for cell in cells]


def _count_cells(line: str, separator: str) -> int:
    return sum(bool(cell.strip()) for cell in _split_cells(line, separator))


# Parquet and Arrow. pyarrow is imported on use, since it is slow to load.

BATCH_BYTES = 1 << 21
MAX_BATCH_ROWS = 256


def read_arrow_rows(
    stream: io.BufferedReader, kind: str, wanted: str | None, limit: ExpansionLimit
) -> NumberedRows:
    """Yield each row of a "parquet" or "arrow" file as a dict. Given `wanted`, only that column is read."""
    import pyarrow

    with ExitStack() as stack:
        file: Any = stream
        if not stream.seekable():  # It was compressed, and both formats keep their index at the end.
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            file.seek(0)
        batches = _read_parquet(file, wanted, limit) if kind == "parquet" else _read_arrow(file, wanted)
        rows_before = 0
        try:
            for batch in batches:
                limit.add(batch.nbytes)
                yield from enumerate(batch.to_pylist(), rows_before + 1)
                rows_before += len(batch)
        except MemoryError:  # pyarrow's is also an ArrowException, and says nothing about the file.
            raise
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UnreadableFile(f"it is truncated, damaged or not {kind} ({error})") from error


def _read_parquet(file: Any, wanted: str | None, limit: ExpansionLimit) -> Iterator[Any]:
    """Yield record batches of a few megabytes. The buffer keeps a large row group from being read whole."""
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    columns = _select_columns(parquet.schema_arrow.names, wanted)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        limit.check(group.total_byte_size)
        rows = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        yield from parquet.iter_batches(rows, [index], columns, use_threads=False)


def _read_arrow(file: Any, wanted: str | None) -> Iterator[Any]:
    """Yield record batches of Arrow's file layout, or of the stream layout that `datasets` saves."""
    from pyarrow import ipc

    if file.peek(6).startswith(b"ARROW1"):
        reader = ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = ipc.open_stream(file)
    columns = _select_columns(reader.schema.names, wanted)
    for batch in batches:
        for start in range(0, len(batch), MAX_BATCH_ROWS):
            yield (batch.select(columns) if columns else batch).slice(start, MAX_BATCH_ROWS)


def _select_columns(names: list[str], wanted: str | None) -> list[str] | None:
    if wanted is None:
        return None
    if isinstance(column := find_column(names, wanted), BadRecord):
        raise UnreadableFile(column.cause)
    return [column]
