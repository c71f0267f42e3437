import gzip
import json

import pytest

from trapezia.data.formats import BadRecord
from trapezia.data.media.documents import lists_media, parse_content, read_media_documents
from trapezia.data.media.parts import MediaPart
from trapezia.data.sources import Source, list_files
from trapezia.errors import UserError

RECORD = {"content": [{"type": "video", "path": "é/a.mp4"}, {"type": "text", "text": "A cat."}], "id": 7}
LINE = json.dumps(RECORD, ensure_ascii=False)


@pytest.fixture
def listing(tmp_path):
    def saved(name, content, text_field=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Source((str(tmp_path / name),), text_field)

    return saved


def entries(source):
    return list(read_media_documents(list_files(source), source.text_field))


@pytest.mark.parametrize(
    ("part", "kind", "span"),
    [
        ({"type": "image", "path": "a"}, "image", ()),
        ({"type": "image", "image": "a"}, "image", ()),
        ({"Type": "Image", "URL": "a", "text": None}, "image", ()),
        ({"type": "image_url", "image_url": {"url": "a"}}, "image", ()),
        ({"image": "a"}, "image", ()),
        ({"type": "audio", "audio": {"path": "a", "bytes": None}}, "audio", ()),
        ({"type": "video", "video": "a", "video_start": 1, "video_end": 2.5}, "video", (1, 2.5)),
        ({"type": "video", "path": "a", "start": "1:02:03.5"}, "video", (3723.5, None)),
    ],
)
def test_the_usual_spellings_of_a_part(tmp_path, part, kind, span):
    content = ["One ", {"type": "text", "text": "two"}, part, {"text": ""}]
    assert parse_content(content, tmp_path) == ("One two", MediaPart(kind, tmp_path / "a", *span))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "video", "path": "https://example.com/a.mp4"}, "is a URL"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "is a URL"),
        ({"type": "video", "video": ["1.png", "2.png"]}, "name of one file"),
        ({"type": "pdf", "path": "a.pdf"}, "type is 'pdf'"),
        ({"type": "image"}, "names no file"),
        ({"type": "text"}, "has no `text`"),
        ({"type": "text", "text": "\ud800"}, "not valid Unicode"),
        ({"type": "video", "path": "a", "start": "soon"}, "must be seconds"),
        (7, "should be text or like"),
        ({"video": "a", "start_frame": 30, "End Frame": 90}, "frame numbers"),
    ],
)
def test_a_malformed_part_is_refused(tmp_path, part, cause):
    with pytest.raises(UserError, match=cause):
        parse_content([part], tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", f"\ufeff\r\n{LINE}\r\n", 2),
        ("a.jsonl.gz", gzip.compress(LINE.encode(), mtime=0), 1),
        ("a.json", json.dumps([RECORD], indent=2), 2),
        ("a.json", json.dumps(RECORD, indent=2), 1),
        ("a.json", json.dumps({"data": [RECORD]}), 1),
        ("a.jsonl", json.dumps({"messages": [{"role": "user", "content": RECORD["content"]}]}), 1),
        ("a.jsonl", '{"video": "é/a.mp4", "caption": "A cat."}', 1),
        ("a.jsonl", '{"messages": [{"content": "A cat."}], "videos": ["é/a.mp4"]}', 1),
        ("a.csv", "filename,path,label\na.mp4,é/a.mp4,A cat.\n", 2),
        ("a.csv", "path,label\né/a.mp4,A cat.\n", 2),
        ("a.csv", "Clips\n\nLabel;File Name;split\r\nA cat.;é\\a.mp4;train\r\n".encode("utf-8-sig"), 4),
        ("a.TSV", "where\twhat\né/a.mp4\tA cat.\n", 2),
        ("a.csv", "video,url,video_path,label\nx17,https://example.com/a.mp4,é/a.mp4,A cat.\n", 2),
    ],
    ids=lambda value: value if str(value).startswith("a.") else "",
)
def test_lists_as_people_save_them(listing, tmp_path, name, content, line):
    source = listing(name, content)
    assert lists_media(source)
    (entry,) = entries(source)
    assert entry.parts == (MediaPart("video", tmp_path / "é/a.mp4"), "A cat.")
    assert entry.where == f"{tmp_path / name}, line {line}"


def test_text_lines_blank_lines_and_bad_lines_stand_among_media(listing):
    lines = [
        '{"text": "One"}',
        '{"content": "Two"}',
        '"Three"',
        '{"content": []}',
        "{",
        '{"label": "x"}',
        LINE,
    ]
    source = listing("a.jsonl", "\n".join(lines))
    assert lists_media(source)
    *texts, broken, fileless, last = entries(source)
    assert [entry.parts for entry in texts] == [("One",), ("Two",), ("Three",), ()]
    assert isinstance(broken, BadRecord) and "a.jsonl, line 5: it is not valid JSON" in broken.cause
    assert "line 6: it has a label and names no media file" in fileless.cause
    assert last.fields == {"id": 7}


def test_a_table_gives_spans_several_files_and_a_chosen_column(listing, tmp_path):
    source = listing("a.csv", "video;audio;start;end;label;answer\na.mp4;b.wav;1,5;;x;y\n", "answer")
    parts = [MediaPart(kind, tmp_path / name, 1.5) for kind, name in (("video", "a.mp4"), ("audio", "b.wav"))]
    assert entries(source)[0].parts == (*parts, "y")


@pytest.mark.parametrize(
    ("columns", "cells", "span"),
    [
        ("start,stop", "1,3", (1, 3)),
        ("start_timestamp,stop_timestamp", "00:00:01.50,00:01:03.00", (1.5, 63)),
        ("start,duration", "1,2", (1, 3)),
        ("offset,duration", "1,2", (1, 3)),
        ("start,end,duration", "1,3,60", (1, 3)),
        ("start,duration", "1,", (1, None)),
        ("duration", "2", (None, None)),  # the file's own, and often rounded
        ("offset", "2", (None, None)),  # After an onset, it would be the end.
    ],
)
def test_the_usual_spellings_of_a_span(listing, tmp_path, columns, cells, span):
    (entry,) = entries(listing("a.csv", f"path,{columns},what\na.wav,{cells},x\n"))
    assert entry.parts == (MediaPart("audio", tmp_path / "a.wav", *span), "x")


def test_a_blank_caption_is_not_replaced_by_another_column(listing):
    blank, filled = entries(listing("a.csv", "video,caption,label\na.mp4,,3\nb.mp4,A cat.,4\n"))
    assert (blank.parts, filled.parts[1]) == ((), "A cat.")


@pytest.mark.parametrize(
    "record",
    [
        {"content": RECORD["content"][:1], "label": "A cat."},
        RECORD | {"label": "3"},
        RECORD | {"text": None},  # as `datasets` writes the columns that only other records have
        {"video": "é/a.mp4", "content": None, "text": None, "caption": "A cat."},
    ],
)
def test_the_text_is_found_beside_other_columns(listing, tmp_path, record):
    source = listing("a.jsonl", json.dumps(record))
    assert entries(source)[0].parts == (MediaPart("video", tmp_path / "é/a.mp4"), "A cat.")
    assert lists_media(source) or "caption" in record


@pytest.mark.parametrize(("listed", "stored"), [("\u00e9.png", "e\u0301.png"), ("e\u0301.png", "\u00e9.png")])
def test_accents_are_found_however_they_are_composed(listing, tmp_path, listed, stored):
    listing(stored, "picture")
    assert parse_content({"image": listed}, tmp_path)[0].path.read_text() == "picture"


def test_a_table_must_say_what_its_columns_are(listing):
    assert "--with_media --text_field" in entries(listing("a.csv", "path,one,two\na.mp4,x,y\n"))[0].cause
    with pytest.raises(UserError, match="file names for its keys"):
        entries(listing("a.json", '{"a.mp4": "cat", "b.mp4": "dog"}'))
    source = listing("b.csv", "a.mp4,cat\nb.mp4,dog\n")
    assert lists_media(source)
    with pytest.raises(UserError, match="has no header"):
        entries(source)


@pytest.mark.parametrize(
    ("name", "content", "text_field", "warns"),
    [
        ("a.csv", "path,text\na.png,A cat.\n", None, True),
        ("a.csv", "path,label\na.png,A cat.\n", "label", True),
        ("a.jsonl", '{"text": "A cat.", "url": "https://example.com/a.png"}\n{"url": "b.png"}', None, False),
        ("a.jsonl", json.dumps(RECORD | {"text": "A cat."}), None, False),
        ("a.jsonl", '{"content": "A cat."}', "content", False),
        ("a.txt", LINE, None, False),
    ],
)
def test_a_source_with_a_text_column_stays_text(listing, capsys, name, content, text_field, warns):
    listing("a.png", "picture")
    assert not lists_media(listing(name, content, text_field))
    assert ("--with_media" in capsys.readouterr().err) == warns
