import errno
import glob
from pathlib import Path

import pytest

from trapezia.errors import UserError, require
from trapezia.files import Format, atomic_file, glob_paths, read_json, write_text
from trapezia.runs import RunFolder


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("a.txt", "old")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{\r\n"name": "é"}\r\n', encoding=encoding)
    assert read_json(tmp_path / "a.json") == {"name": "é"}


def test_a_format_reads_older_versions_and_refuses_newer_ones_and_other_kinds(tmp_path):
    path = tmp_path / "a.json"
    Format("thing", 2).write(path, {"size": 1})
    assert Format("thing", 3).read(path) == {"size": 1}
    with pytest.raises(UserError, match="Upgrade trapezia"):
        Format("thing", 1).read(path)
    with pytest.raises(UserError, match="is not a other file"):
        Format("other", 2).read(path)


def test_metrics_lose_a_torn_last_line_and_name_a_damaged_one(tmp_path):
    run = RunFolder(tmp_path)
    run.metrics.write_text('{"step": 1}\n{"step": 2}\n{"st')
    assert run.read_metrics() == [{"step": 1}, {"step": 2}]
    run.metrics.write_text('{"step": 1}\n{"st\n{"step": 3}\n')
    with pytest.raises(UserError, match="line 2"):
        run.read_metrics()


def test_a_missing_package_names_its_extra():
    with pytest.raises(UserError, match=r"pip install '.\[hf\]'"):
        require("a_package_that_is_not_there", "hf")


@pytest.mark.parametrize(
    "pattern",
    [
        "*",
        "*/",
        "**",
        "a/**",
        "**/*.txt",
        "*/b/*",
        "*/1.txt",
        ".*",
        "a/[12].tx?",
        "**/.h/*",
        "a/../*",
        "no/*",
        "no",
    ],
)
def test_a_glob_matches_what_python_s_does(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    for name in ("0.txt", ".hidden.txt", "a/1.txt", "a/2.csv", "a/b/3.txt", "a/.h/4.txt"):
        write_text(Path(name), "")
    Path("link").symlink_to("a")
    for whole in (pattern, f"{tmp_path}/{pattern}"):
        assert glob_paths(whole) == sorted(map(Path, glob.glob(whole, recursive=True)))  # noqa: PTH207


def test_a_glob_does_not_leave_out_a_folder_that_failed(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.ESHUTDOWN, "evicted")

    monkeypatch.setattr(Path, "iterdir", fail)
    with pytest.raises(OSError, match="evicted"):
        glob_paths("*.txt", tmp_path)
