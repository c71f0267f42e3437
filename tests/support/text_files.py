"""The same three documents in each file format, and a way to save and read them."""

import csv
import io
import json
import zipfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet

from trapezia.data.sources import (
    Source,
    read_documents,
)

TEXTS = ["Plain, first; text", 'She said “café” – "twice".\n\n  And\tleft | €5 ', "text"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def texts_of(*locations, **options):
    return [document.text for document in read_documents(Source(locations, **options))]


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(separator=",", header=("id", "text")):
    out = io.StringIO()
    rows = [(row["id"], row["text"])[-len(header) :] for row in ROWS]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def columnar(write, rows=ROWS):
    out = io.BytesIO()
    write(pyarrow.Table.from_pylist(rows), out)
    return out.getvalue()


def arrow_stream(rows, out):
    with pyarrow.ipc.new_stream(out, rows.schema) as writer:
        writer.write_table(rows)


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
