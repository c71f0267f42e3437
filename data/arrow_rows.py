"""Rows of parquet and Arrow files, with their numbers, a few megabytes at a time."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from trapezia.data.columns import find_column
from trapezia.data.containers import ExpansionLimit
from trapezia.data.decoding import BadRecord, UnreadableFile

BATCH_BYTES = 1 << 21
MAX_BATCH_ROWS = 256


def arrow_rows(
    stream: io.BufferedReader, kind: str, wanted: str | None, limit: ExpansionLimit
) -> Iterator[tuple[int, Any]]:
    with ExitStack() as stack:
        file: Any = stream
        if not stream.seekable():
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, file)
            file.seek(0)
        try:
            if kind == "parquet":
                batches = _parquet_batches(file, wanted, limit)
            else:
                batches = _arrow_batches(file, wanted)
            number = 0
            for batch in batches:
                limit.add(batch.nbytes)
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)
        except MemoryError:
            raise
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UnreadableFile(f"it is truncated, damaged or not {kind} ({error})") from error


def _parquet_batches(file: Any, wanted: str | None, limit: ExpansionLimit) -> Iterator[pyarrow.RecordBatch]:
    # A buffer keeps a large row group from being read whole.
    parquet = pyarrow.parquet.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    columns = _columns(parquet.schema_arrow, wanted)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        limit.check(group.total_byte_size)
        rows = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        yield from parquet.iter_batches(rows, [index], columns, use_threads=False)


def _arrow_batches(file: Any, wanted: str | None) -> Iterator[pyarrow.RecordBatch]:
    """Arrow has a file layout, and the stream layout that `datasets` saves."""
    if file.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = pyarrow.ipc.open_stream(file)
    columns = _columns(reader.schema, wanted)
    for batch in batches:
        for start in range(0, len(batch), MAX_BATCH_ROWS):
            yield (batch.select(columns) if columns else batch).slice(start, MAX_BATCH_ROWS)


def _columns(schema: pyarrow.Schema, wanted: str | None) -> list[str] | None:
    if wanted is None:
        return None
    if isinstance(column := find_column(schema.names, wanted), BadRecord):
        raise UnreadableFile(column.cause)
    return [column]
