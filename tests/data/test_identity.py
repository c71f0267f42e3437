import hashlib
import json
import os
from pathlib import Path

import pytest

from trapezia.data import digests
from trapezia.data.digests import compute_digests, describe_change
from trapezia.data.identity import identify_source
from trapezia.data.sources import Source


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """The .txt files that get opened, with even small and fresh ones cached."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(digests, "BYTES_WORTH_CACHING", 0)
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    names, real_open = [], Path.open

    def recording_open(path, mode="r", *args, **options):
        if path.suffix == ".txt" and mode == "rb":
            names.append(path.name)
        return real_open(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", recording_open)
    return names


def test_a_file_is_read_once_and_again_after_an_edit_that_keeps_its_size_and_date(tmp_path, opened):
    (path := tmp_path / "a.txt").write_text("one")
    for _ in range(2):
        assert compute_digests([path]) == {str(path): hashlib.sha256(b"one").hexdigest()}
    assert opened == ["a.txt"]
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compute_digests([path]) == {str(path): hashlib.sha256(b"two").hexdigest()}


def test_a_fresh_file_and_a_damaged_or_unwritable_cache_are_not_trusted(tmp_path, opened, monkeypatch):
    (path := tmp_path / "a.txt").write_text("one")
    expected = compute_digests([path])
    (cache,) = (tmp_path / "assets").rglob("*.jsonl")
    cache.write_text("[1")
    monkeypatch.setattr(digests, "SETTLING_SECONDS", 3600)
    assert compute_digests([path]) == compute_digests([path]) == expected and len(opened) == 3
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", path)
    assert compute_digests([path]) == expected


@pytest.mark.parametrize(
    ("after", "change"),
    [
        ({"c": "1", "d": "2"}, None),
        ({"a": "1", "b": "3"}, "b has changed"),
        ({"a": "1", "b": "2", "copy": "2"}, "copy is new"),
        ({"renamed": "1", "c": "3"}, "c is new, b has gone"),
        ({"b": "2", "a": "1"}, "the files differ in their order or number"),
    ],
)
def test_a_change_is_named_and_a_new_name_is_none(after, change):
    assert describe_change({"a": "1", "b": "2"}, after) == change


def test_a_list_of_media_includes_its_clips_and_a_pinned_hub_set_needs_no_network(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (clip := tmp_path / "a.png").write_bytes(b"one")
    (listed := tmp_path / "clips.jsonl").write_text(json.dumps({"path": "a.png", "label": "cat"}))
    before = identify_source(Source((listed,)))
    clip.write_bytes(b"two")
    assert describe_change(before, identify_source(Source((listed,)))) == f"{clip} has changed"
    assert identify_source(Source(("fineweb-edu",))) == {
        "hf://datasets/HuggingFaceFW/fineweb-edu": "87f09149ef4734204d70ed1d046ddc9ca3f2b8f9"
    }
