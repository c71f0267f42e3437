"""Formats, encodings and archives: what each gives, and how each is refused."""

import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from support.prepared import plain_ids, stored_ids
from support.text_files import ROWS, TEXTS, arrow_stream, columnar, lines, saved, table, texts_of, zipped
from support.tiny_data import tiny_documents, tiny_tokenizer
from trapezia.data import archives, formats
from trapezia.data.archives import zstd
from trapezia.data.formats import BadRecord
from trapezia.data.readers import Reader
from trapezia.data.sources import (
    Source,
    read_pieces,
    read_records,
)
from trapezia.errors import UserError, is_transient

PARQUET = columnar(pyarrow.parquet.write_table)
LAYOUTS = {
    "lines.jsonl": lines(),
    "blank lines.JSONL": "\n \n" + lines().replace("}\n", "}\n\n").strip(),
    "upper.jsonl": lines().replace('"text":', '"TEXT ":'),
    "joined.jsonl": lines(ROWS[:1]) + "\ufeff" + lines(ROWS[1:]),
    "really lines.json": lines(),
    "really an array.jsonl": json.dumps(ROWS, indent=1),
    "array.json": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "objects.json": "".join(json.dumps(row, indent=1) for row in ROWS),
    "comma.csv": table(),
    "semicolon.CSV": table(";", ("ID", " Text")).replace("; Text", ";Text "),
    "tab.tsv": table("\t"),
    "bar.csv": table("|"),
    "excel.csv": "sep=;\n" + table(";") + ";\n\n",
    "title.csv": "Some documents,\nexported today\n\n" + table(),
    "one column.csv": table(";", ("text",)),
    "file.parquet": PARQUET,
    "upper.PARQUET": columnar(pyarrow.parquet.write_table, [{"Text": text.encode()} for text in TEXTS]),
    "no extension": PARQUET,
    "file.arrow": columnar(pyarrow.feather.write_feather),
    "stream.arrow": columnar(arrow_stream),
    "a.jsonl.gz": gzip.compress(lines(ROWS[:1]).encode()) + gzip.compress(lines(ROWS[1:]).encode()),
    "a.json.ZST": zstd.compress(lines(ROWS[:1]).encode()) + zstd.compress(lines(ROWS[1:]).encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "padded.jsonl.xz": b"".join(lzma.compress(lines([row]).encode()) + bytes(8) for row in ROWS),
    "parallel.jsonl.bz2": b"".join(bz2.compress(lines([row]).encode()) for row in ROWS),
    "a.parquet.gz": gzip.compress(PARQUET),
    "unpacked.jsonl.gz": lines(),
    "mixed.zip": zipped(
        {
            "x/2.parquet": columnar(pyarrow.parquet.write_table, ROWS[1:]),
            "x/1.txt.gz": gzip.compress(TEXTS[0].encode()),
            "x/README.md": "not data",
            "__MACOSX/x/._1.txt": b"\0\5\26\7",
        }
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_documents(tmp_path, name):
    assert texts_of(saved(tmp_path, f"my files [1]/{name}", LAYOUTS[name])) == TEXTS


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be", "cp1252"])
def test_every_encoding_and_line_end_gives_the_same_text_and_only_utf8_needs_no_name(
    tmp_path, encoding, line_end
):
    contents = {
        "a.txt": TEXTS[1],
        "b.jsonl": lines(),
        "c.csv": table(),
        "d.json": json.dumps(ROWS, ensure_ascii=False),
    }
    for name, content in contents.items():
        saved(tmp_path, name, content.replace("\n", line_end).encode(encoding))
        if not encoding.startswith("utf-8"):
            with pytest.raises(UserError, match=f"{name}.*--encoding"):
                texts_of(tmp_path / name)
    named = None if encoding.startswith("utf-8") else encoding
    assert texts_of(tmp_path, encoding=named) == [TEXTS[1], *TEXTS * 3]


@pytest.mark.parametrize("block", [53, 64, 101])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_where_blocks_end_does_not_matter(tmp_path, monkeypatch, block, encoding):
    monkeypatch.setattr(formats, "BLOCK_BYTES", block)
    contents = {"a.jsonl": lines(ROWS * 20), "b.json": json.dumps(ROWS * 20, indent=1), "c.csv": table()}
    for name, content in contents.items():
        saved(tmp_path, name, content.replace("\n", "\r\n").encode(encoding))
    assert texts_of(tmp_path, encoding=encoding) == TEXTS * 41


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("iso-8859-2", "Wczoraj w Łodzi padał śnieg"),
        ("cp1250", "Příliš mnoho lidí"),
        ("cp1254", "İstanbul'da yağmur yağdı"),
        ("mac_roman", "Le garçon a préféré"),
        ("cp1251", "def total(rows):\n    return sum(rows)\n" * 9 + "# Сумма заказа"),
        ("shift_jis", "昨日の夜"),
        ("utf-16-le", "Hi"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, text):
    path = saved(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(UserError, match=f"^{path}.*--encoding"):
        texts_of(path)
    assert texts_of(path, encoding=encoding) == [text]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("café".encode(), "cp1252", "it is UTF-8, and --encoding is cp1252"),
        ("café".encode("utf-16-be"), "utf-16", "name the byte order"),
        (b"a", "base64", "not a text encoding"),
    ],
)
def test_a_named_encoding_that_cannot_be_the_files_is_refused(tmp_path, content, encoding, message):
    with pytest.raises(UserError, match=message):
        texts_of(saved(tmp_path, "a.txt", content), encoding=encoding)


def test_a_line_of_a_document_is_not_taken_for_the_header(tmp_path):
    path = saved(tmp_path, "a.csv", 'id,body\n1,"A form\nText\nand more"\n')
    with pytest.raises(UserError, match=r"line 1: .*columns found: 'id', 'body'"):
        texts_of(path)


def test_a_whole_file_is_utf8(tmp_path):
    for encoding in "utf-8", "utf-8-sig":
        assert formats.read_text(saved(tmp_path, "prompt", "café\r\n".encode(encoding))) == "café\n"
    with pytest.raises(UserError, match="prompt, line 2: it is not UTF-8"):
        formats.read_text(saved(tmp_path, "prompt", "a\ncafé".encode("cp1252")))


def test_real_books_give_the_same_tokens_when_named_or_converted(tmp_path, cli, shared, utf8_books):
    model, original = tiny_tokenizer(tmp_path), shared / "data/books/train/9198-8.txt"
    flags = "--tokenizer", model, "--workers", 1, "--validation_tokens", 0, "--out"
    assert "9198-8.txt, line " in cli("prepare", original, *flags, tmp_path / "named").error
    assert cli("prepare", original, "--encoding", "cp1252", *flags, tmp_path / "named").status == 0
    assert cli("prepare", utf8_books / "train" / original.name, *flags, tmp_path / "converted").status == 0
    expected = plain_ids(model, [original.read_text("cp1252")])
    assert stored_ids(tmp_path / "named") == stored_ids(tmp_path / "converted") == expected


def test_real_web_files_read_as_their_own_libraries_read_them(shared):
    web = shared / "data/web"
    assert (
        list(read_records(Source((web / "fineweb_10.parquet",))))
        == pyarrow.parquet.read_table(web / "fineweb_10.parquet").to_pylist()
    )
    found = texts_of(web / "fineweb_edu_text_150.csv")
    with (web / "fineweb_edu_text_150.csv").open(encoding="utf-8") as file:
        assert found == [row["text"] for row in csv.DictReader(file)] and len(found) == 150
    with (web / "c4_redpajama_1.jsonl").open(encoding="utf-8") as file:
        assert texts_of(web / "c4_*_1.jsonl") == [json.loads(line)["text"] for line in file]


MANY = lines([{"text": text} for text in tiny_documents(300)]).encode()
WITH_CHECKSUM = {zstd.CompressionParameter.checksum_flag: 1}
FAULTS = {
    "line.jsonl": (
        lines(ROWS[:1]) + '\n{"text": "cut\n' + lines(ROWS[1:]),
        "line 3: it is not valid JSON",
        3,
    ),
    "column.jsonl": (lines() + '{"body": "b", "id": 4}', "line 4: .*columns found: 'body', 'id'", 3),
    "type.jsonl": ('{"text": ["a"]}\n' + lines(), "line 1: its 'text' is of type list", 3),
    "half.jsonl": (lines() + '{"text": "\\ud83d"}', "line 4: it is not valid Unicode", 3),
    "deep.jsonl": (lines() + "[" * 100_000, "line 4: .*limit of 100 levels", 3),
    "deep.json": ('["a", {"text": "b", "x": ' + "[" * 100 + "]" * 100 + "}]", "limit of 100 levels", 1),
    "nested.zip": (zipped({"a.txt": "a", "b.zip": zipped({"b.txt": "b"})}), "b.zip: .*inside an archive", 1),
    "twice.txt.gz.gz": (gzip.compress(gzip.compress(b"a")), "inside an archive", 0),
    "a.zip.gz": (gzip.compress(zipped({"a.txt": "a"})), "inside an archive", 0),
    "bytes.jsonl": (lines().encode() + b'{"text": "\xff"}', "line 4: it is not valid Unicode", 3),
    "bytes.txt": ("é\né\n".encode() + b"\xff", "line 3: it is not valid Unicode", 0),
    "binary.txt": (bytes(range(256)) * 4, "it is binary", 0),
    "cut.json": (json.dumps(ROWS, indent=0)[:-1], "line 14: the file ends before its array", 3),
    "broken.json": ('[\n{"text": "a"},\n{"text":\n b}]', "line 4: it is not valid JSON", 1),
    "column.csv": (table(";", ("id", "body")), "line 1: .*columns found: 'id', 'body'", 0),
    "twice.csv": (table(",", ("text", "text")), "line 1: it has more than one column 'text'", 0),
    "cells.csv": (table() + "4,a,b\n5,c\n", "line 7: it has 3 cells, and the header has 2", 4),
    "short.csv": (table() + "4\n", "line 7: it has 1 cells", 3),
    "quote.csv": (table() + '4,"never closed\n', "line 7: it is not valid CSV", 3),
    "column.parquet": (columnar(pyarrow.parquet.write_table, [{"a": "b"}]), "columns found: 'a'", 0),
    "cut.parquet": (PARQUET[:-20], "truncated", 0),
    "cut.arrow": (columnar(arrow_stream)[:-40], "truncated", 0),
    "cut.jsonl.gz": (gzip.compress(MANY)[:-4], "after line 300: it is truncated", 300),
    "cut.jsonl.zst": (zstd.compress(MANY, options=WITH_CHECKSUM)[:-2], "truncated", 300),
    "cut.zip": (LAYOUTS["mixed.zip"][:-30], "truncated", 0),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull", 0),
    "books.tar.gz": (gzip.compress(b"x"), ".tar files are not read", 0),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place_and_costs_only_what_it_broke(tmp_path, name):
    content, message, intact = FAULTS[name]
    path = saved(tmp_path, name, content)
    with pytest.raises(UserError, match=f"^{path}.*{message}"):
        texts_of(path)
    is_bad = [isinstance(piece, BadRecord) for piece in read_pieces(Source((path,)))]
    assert (is_bad.count(True), is_bad.count(False)) == (1, intact)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("zst", zstd), ("bz2", bz2), ("xz", lzma)])
def test_damage_in_a_later_compressed_frame_does_not_end_the_file_in_silence(tmp_path, suffix, module):
    frame = module.compress(lines().encode())
    for broken in frame[:3] + bytes(12) + frame[15:] + frame, frame[:3]:
        with pytest.raises(UserError, match="after line 3: it is truncated or damaged"):
            texts_of(saved(tmp_path, f"a.jsonl.{suffix}", frame + broken))


def test_a_failing_disk_under_a_zip_is_no_bad_record():
    class Failing(io.BytesIO):
        def readinto(self, buffer):
            if self.tell():
                raise OSError(errno.EIO, "Input/output error")
            return super().readinto(buffer)

    stream = io.BufferedReader(Failing(LAYOUTS["mixed.zip"]), 64)
    with pytest.raises(UserError, match=r"a\.zip cannot be read") as caught:
        list(Reader().pieces("a.zip", stream, None))
    assert is_transient(caught.value)


@pytest.mark.parametrize(
    ("name", "layout"), [("a.jsonl", '{"text": "%s"}\n"b"'), ("a.json", '["%s"]'), ("a.csv", "text\n%s")]
)
def test_a_record_over_the_limit_is_refused_without_being_held(tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(formats, "MAX_RECORD_CHARACTERS", 500_000)
    path = saved(tmp_path, name, layout % ("a" * 20_000_000))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="over the limit of 64,000,000 characters"):
            texts_of(path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


EXPLODING = {
    "a.txt.gz": gzip.compress,
    "a.jsonl.zst": zstd.compress,
    "a.csv.bz2": bz2.compress,
    "a.zip": lambda content: zipped({"a.txt": content}),
    "small parts.zip": lambda content: zipped(
        {f"{n}.txt.gz": gzip.compress(content[:99_000]) * 4 for n in range(9)}
    ),
    "a.parquet": lambda content: columnar(pyarrow.parquet.write_table, [{"text": content[:4000]}] * 2000),
}


@pytest.mark.parametrize("name", EXPLODING)
def test_an_archive_that_explodes_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 400_000)
    with pytest.raises(UserError, match=f"{name}.*limit of 250 times its size"):
        texts_of(saved(tmp_path, name, EXPLODING[name](b"a " * 2_000_000)))


def test_real_text_is_within_the_limit_from_its_first_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 0)
    path = saved(tmp_path, "a.zip", zipped({"b.jsonl.xz": lzma.compress(MANY), "a.jsonl": MANY}))
    assert texts_of(path) == tiny_documents(300) * 2


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_gives_each_file_once_and_reports_other_kinds(tmp_path, capsys):
    path = saved(tmp_path, "a.zip", zipped({"x/": "", "x/a.txt": "old", "x/b.html": "b", "x/.DS_Store": ""}))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x/a.txt", "new")
    assert texts_of(path) == ["new"] and "a.zip are left out (1 .html)" in capsys.readouterr().err
