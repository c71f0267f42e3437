"""Which files a source names, and in what order."""

import errno
import glob
import json
from pathlib import Path

import pytest

from support.text_files import ROWS, TEXTS, arrow_stream, columnar, saved, table, texts_of
from trapezia.data.sources import (
    Source,
    describe_source,
    list_files,
    read_records,
)
from trapezia.errors import UserError


def test_a_folder_is_read_in_order_without_what_is_not_data(tmp_path, capsys):
    for name in "b/2.txt", "b/1.TXT", "a.md", "b.txt", ".git/x.txt", "._a.txt", "README.md", "code.py":
        saved(tmp_path, name, name)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert texts_of(tmp_path) == ["a.md", "b/1.TXT", "b/2.txt", "b.txt"]
    assert "left out (1 .py)" in capsys.readouterr().err
    assert texts_of(tmp_path / "*.py") == ["code.py"]


@pytest.mark.parametrize(
    "pattern", ["**", "**/*.txt", "*/*", "b/**/?.txt", "[ab]*.txt", ".*/x*", "b/../*.txt", "l*/**"]
)
def test_a_pattern_names_the_files_that_pythons_glob_does(tmp_path, monkeypatch, pattern):
    for name in "a.txt", "b/1.txt", "b/c/2.txt", "b/c/.3.txt", "b/c/4.md", ".git/x.txt", "../far/5.txt":
        saved(tmp_path / "[1]", name, name)
    monkeypatch.chdir(tmp_path / "[1]")
    Path("link").symlink_to("../far")
    found = [Path(name) for name in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    if pattern == "*/*":
        found += Path("b/c").glob("[!.]*")
    assert sorted(texts_of(pattern)) == sorted(path.read_text() for path in found if path.is_file())


def test_a_pattern_loses_no_file_to_a_failing_disk(tmp_path, monkeypatch):
    for name in "a/1.txt", "b/2.txt":
        saved(tmp_path, name, name)
    iterdir = Path.iterdir

    def failing(folder):
        if folder.name == "b":
            raise OSError(errno.EIO, "Input/output error")
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", failing)
    with pytest.raises(OSError, match="Input/output"):
        texts_of(tmp_path / "*/*.txt")


def test_rows_that_datasets_has_cached_are_not_read_again(tmp_path):
    names = "data-00000-of-00001", "cache-0123456789abcdef", "cache-0123456789abcdef_00001_of_00002"
    for name in names:
        saved(tmp_path, f"{name}.arrow", columnar(arrow_stream))
    assert texts_of(tmp_path) == TEXTS


def test_a_file_named_twice_is_read_once(tmp_path):
    path = saved(tmp_path, "a.txt", "once")
    (tmp_path / "link.txt").symlink_to(path)
    assert [file.name for file in list_files(Source((path, tmp_path, tmp_path / "*")))] == [str(path)]


def test_a_source_that_names_nothing_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no text, JSON"):
        texts_of(tmp_path)
    with pytest.raises(UserError, match="matches no file"):
        texts_of(tmp_path / "*.txt")
    with pytest.raises(UserError, match="does not exist"):
        texts_of("absent/books.jsonl")
    with pytest.raises(UserError, match="choose from a hub data set"):
        texts_of(saved(tmp_path, "a.txt", "a"), split="test")


def test_records_are_whole_rows(tmp_path):
    paths = saved(tmp_path, "a.json", json.dumps({"rows": ROWS})), saved(tmp_path, "b.txt", "b")
    assert list(read_records(Source(paths))) == [{"rows": ROWS}, {"text": "b"}]
    rows = list(read_records(Source((saved(tmp_path, "c.csv", table(";")),))))
    assert rows == [row | {"id": str(row["id"])} for row in ROWS]


def test_the_preset_is_the_papers_subset_and_revision():
    described = describe_source(Source(("fineweb-edu",)))
    assert described["locations"] == ["HuggingFaceFW/fineweb-edu"] and described["subset"] == "sample-350BT"
    assert described["revision"] == "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9"
