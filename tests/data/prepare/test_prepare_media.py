"""`prepare` and `aperture compress`, with the work done in this process."""

import errno
import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch

from support.media_lists import FLAGS, media_list
from support.prepared import plain_ids, snapshot
from support.tiny_media import tiny_media_dataset
from trapezia.data.aperture.support import total
from trapezia.data.media import writing
from trapezia.data.media.clips import Clip
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.prepare import media, shards
from trapezia.data.prepare.compression import compress_dataset
from trapezia.data.sampler import Sampler
from trapezia.errors import MachineFault, UserError
from trapezia.lock import lock_folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return media_list(tmp_path_factory.mktemp("originals")).parent


@pytest.fixture
def source(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "source")


@pytest.fixture
def prepare(source, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(media.MediaEncoder, "needs_processes", lambda *_: False)
    monkeypatch.setattr(media, "MIN_SHARD_COST", 512)  # two clips

    def run(out, *flags, listing="list.jsonl"):
        words = "--tokenizer", source / "tiny.model", "--out", tmp_path / out, "--json"
        return cli("prepare", source / listing, *words, *FLAGS, *flags)

    return run


@pytest.fixture
def decoded(monkeypatch):
    names, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *given: names.append(given[1].path.name) or encode(*given))
    return names


def before_write(patch, number, event):
    """A document takes two writes: its record, and its row of the ledger."""
    append, writes = shards._append, []

    def counted(*given):
        writes.append(None)
        if len(writes) == number:
            event()
        append(*given)

    patch.setattr(shards, "_append", counted)


def stop():
    os.kill(os.getpid(), signal.SIGUSR1)


def test_documents_hold_the_encoder_s_clips_and_the_tokenizer_s_ids(prepare, source, tmp_path, cli):
    result = prepare("out", "--validation_tokens", 30, "--bos").json
    dataset, model = open_media_dataset(tmp_path / "out"), source / "tiny.model"
    texts = [*(f"seven apples {number}" for number in range(6)), "A heron", "The miller mends"]
    assert (result["documents"], result["skipped_blank"], result["media_tokens"]) == (8, 1, 6 * 16 + 4)
    assert result["tokens"] == len(plain_ids(model, texts, bos=True)) + result["media_tokens"]
    places = [
        (split, index) for split in ("validation", "train") for index in range(dataset.documents(split))
    ]
    ids = [dataset.fields(*place).get("id") for place in places]
    assert 30 <= result["validation_tokens"] < 60 and sorted(ids, key=str) == [*range(6), None, None]
    start, clip, text = dataset.read(*places[ids.index(3)])
    assert [*start, *text] == plain_ids(model, texts[3:4], bos=True)
    direct = Encoder(dataset.recipe).encode(MediaPart("video", source / "3.mkv"))
    for found, expected in ((clip.picture, direct.picture), (clip.sound, direct.sound)):
        assert torch.equal(found.features, expected.features)
        assert torch.equal(found.support.moments, expected.support.moments)
    assert cli("verify", tmp_path / "out", "--json").json["fingerprint"] == result["fingerprint"]


def test_a_folder_with_a_table_of_labels_needs_no_flag(prepare, source, tmp_path, cli, decoded):
    (source / "list.jsonl").unlink()
    (source / "metadata.csv").write_text("file_name;label\n0.mkv;a boat\n0.mkv;a letter\ntone.wav;a heron\n")
    result = cli("prepare", source, "--tokenizer", source / "tiny.model", "--out", tmp_path / "out", "--json")
    assert result.json["documents"] == 3 and result.json["media_tokens"] > 0
    assert "left out" not in result.err and decoded == ["0.mkv", "tone.wav"]


@pytest.mark.parametrize(
    ("file", "flags", "widths"),
    [("0.mkv", (), (192, 320)), ("0.mkv", ("--media.sound_tokens", 0), (192, 0)), ("tone.wav", (), (0, 320))],
)
def test_a_set_has_no_features_of_a_kind_that_it_lacks(prepare, source, tmp_path, file, flags, widths):
    """A model would get a projection that is never trained, and send its prompts through it."""
    (source / "a.csv").write_text(f"path,label\n{file},a boat\n")
    prepare("out", *flags, listing="a.csv")
    dataset = open_media_dataset(tmp_path / "out")
    assert (dataset.picture_features, dataset.sound_features) == widths
    assert Sampler([dataset], context=32, seed=0).batch([0]).media.features.shape[1] == max(widths)


def listed(folder, split):
    dataset = open_media_dataset(folder)
    return [dataset.fields(split, index)["row"] for index in range(dataset.documents(split))]


def write_rows(path, rows):
    records = ({"path": f"{row[0]}.mkv", "label": row[1:], "row": row} for row in rows)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_a_held_out_clip_is_in_no_training_document_under_any_name(prepare, source, tmp_path):
    for name, copy in zip("012", "xyz", strict=True):
        shutil.copy(source / f"{name}.mkv", source / f"{copy}.mkv")
    write_rows(source / "a.jsonl", ["0a", "1a", "2a", "0b", "1b", "2b", "xa", "ya", "za"])
    result = prepare("out", "--validation_tokens", 1, listing="a.jsonl").json
    validation, train = (listed(tmp_path / "out", split) for split in ("validation", "train"))
    held = validation[0][0]
    assert validation == [f"{held}a", f"{held}b"] and result["validation_duplicates"] == 1
    assert len(train) == 6 and not {held, "xyz"[int(held)]} & {row[0] for row in train}


def hold_out(prepare, source, documents):
    """Prepare documents of (file, start) clips. Return the files in each split, and the messages."""
    with (source / "a.jsonl").open("w") as file:
        for row, clips in enumerate(documents):
            parts = [{"type": "video", "path": f"{name}.mkv", "start": start} for name, start in clips]
            print(
                json.dumps({"content": [*parts, {"type": "text", "text": f"{row}"}], "row": row}), file=file
            )
    said = prepare("out", "--validation_tokens", 1, listing="a.jsonl").err
    rows = (listed(source.parent / "out", split) for split in ("validation", "train"))
    return *({name for row in own for name, _ in documents[row]} for own in rows), said


@pytest.mark.parametrize(
    ("documents", "choices"),
    [
        ([[(name, start)] for name in "012" for start in (0, 0.1)], ["0", "1", "2"]),
        ([*([("0", start)] for start in (0, 0.1, 0.2)), [("1", 0)], [("1", 0.1)]], ["1"]),
        ([[("0", 0)], [("1", 0)], [("0", 0.1), ("1", 0.1)], [("2", 0)], [("2", 0.1), ("3", 0)]], ["23"]),
        ([[("0", 0)], [("0", 0.1)], [("0", 0.2)]], [""]),
    ],
    ids=["equal videos", "a long video", "linked videos", "one video"],
)
def test_no_span_of_a_held_out_file_is_in_training(prepare, source, documents, choices):
    validation, train, said = hold_out(prepare, source, documents)
    assert validation in map(set, choices) and not validation & train
    assert ("There is no validation" in said) == (not validation)


def test_a_clip_in_every_document_binds_none_of_them(prepare, source):
    documents = [[("0", 0), (name, start)] for name in "12" for start in (0, 0.1)]
    validation, train, said = hold_out(prepare, source, documents)
    assert validation & train == {"0"} and len(validation) == 2 and "2 in validation share it" in said


def test_validation_has_each_list_of_documents(prepare, source, tmp_path, cli):
    write_rows(source / "a.jsonl", ["0a", "1a", "2b", "3b"])
    write_rows(source / "b.jsonl", ["4c", "5c"])
    words = "--tokenizer", source / "tiny.model", "--out", tmp_path / "out", "--validation_tokens", 1
    assert cli("prepare", source / "a.jsonl", source / "b.jsonl", *words, *FLAGS).status == 0
    assert sorted(row[1] == "c" for row in listed(tmp_path / "out", "validation")) == [False, True]


def test_documents_that_all_share_one_clip_are_split_with_a_warning(prepare, source, tmp_path):
    write_rows(source / "a.jsonl", ["0a", "0b", "0c"])
    assert "1 in validation share it" in prepare("out", "--validation_tokens", 1, listing="a.jsonl").err
    assert len(listed(tmp_path / "out", "train")) == 2


def test_media_files_are_not_taken_for_their_list(prepare, source, tmp_path, cli):
    words = "--tokenizer", source / "tiny.model", "--out", tmp_path / "out"
    assert "List the files" in cli("prepare", source / "*.mkv", *words).error
    assert "List the files" in prepare("out", listing="tone.wav").error


def test_parts_and_stops_change_no_byte_and_repeat_no_work(prepare, tmp_path, monkeypatch, decoded):
    prepare("whole")
    once = sorted(decoded)
    decoded.clear()
    with monkeypatch.context() as patch:
        before_write(patch, 2, stop)
        assert prepare("pieces", "--part", "1/2").status == 75
    assert decoded == ["2.mkv"]
    assert (
        prepare("pieces", "--part", "1/2").status == prepare("pieces").status == prepare("pieces").status == 0
    )
    assert snapshot(tmp_path / "pieces") == snapshot(tmp_path / "whole") and sorted(decoded) == once


@pytest.mark.parametrize("write", [3, 6])
def test_a_full_disk_between_two_writes_changes_no_byte(prepare, tmp_path, monkeypatch, write):
    def fill_disk():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        before_write(patch, write, fill_disk)
        assert "No space left" in prepare("out", "--skip_bad").error
    assert prepare("out").status == prepare("whole").status == 0
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_missing_files_and_urls_are_named_before_anything_is_decoded(prepare, source, decoded):
    (source / "4.mkv").unlink()
    with (source / "list.jsonl").open("a") as listing:
        listing.write('{"content": [{"type": "video", "url": "https://example.com/a.mp4"}]}\n')
    error = prepare("out").error
    assert f"list.jsonl, line 5: {source / '4.mkv'} does not exist" in error
    assert "list.jsonl, line 10: https://example.com/a.mp4 is a URL" in error and not decoded
    result = prepare("out", "--skip_bad").json
    assert (result["documents"], result["skipped_bad"]) == (7, 2)


@pytest.mark.parametrize(
    "damage", [lambda content: content[: len(content) // 2], lambda content: b"junk" * 99]
)
def test_a_damaged_file_is_named_with_its_line_and_can_be_mended(prepare, source, tmp_path, decoded, damage):
    whole = (source / "3.mkv").read_bytes()
    (source / "3.mkv").write_bytes(damage(whole))
    assert f"list.jsonl, line 4: {source / '3.mkv'}" in prepare("out").error
    assert prepare("skipped", "--skip_bad").json["skipped_bad"] == 1
    (source / "3.mkv").write_bytes(whole)
    decoded.clear()
    assert prepare("out").status == 0 and "0.mkv" not in decoded
    prepare("whole")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_a_failing_disk_is_never_skipped(prepare, monkeypatch):
    def fail(*_):
        raise MachineFault("Input/output error.")

    monkeypatch.setattr(Encoder, "encode", fail)
    assert "line 1: Input/output error" in prepare("out", "--skip_bad").error


@pytest.mark.parametrize("finished", [False, True])
def test_other_settings_lists_or_media_are_refused(prepare, source, tmp_path, finished):
    prepare("out", *([] if finished else ["--part", "0/2"]))
    before = snapshot(tmp_path / "out")
    assert "--media.fps was 2.0, and is now 1.0" in prepare("out", "--media.fps", 1).error
    clip = source / "1.mkv"
    content, status = clip.read_bytes(), clip.stat()
    clip.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(clip, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "1.mkv has changed" in prepare("out").error
    clip.write_bytes(content)
    assert prepare("out", "--part", "0/2").status == 0
    with (source / "list.jsonl").open("a") as listing:
        listing.write('"More."\n')
    assert "list.jsonl has changed" in prepare("out").error
    assert snapshot(tmp_path / "out") == before


def test_a_finished_set_outlives_its_media(prepare, source):
    first = prepare("out").json
    (source / "1.mkv").unlink()
    assert prepare("out").json == first


def test_a_shard_has_one_writer(prepare, tmp_path):
    prepare("out", "--part", "0/1")
    with lock_folder(tmp_path / "out/unfinished/00001"):
        assert "is in use by" in prepare("out").error


def test_what_is_for_text_alone_is_refused(prepare):
    assert "--max_tokens is for text" in prepare("out", "--max_tokens", 100).error


@pytest.fixture
def compress(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 5000)
    folder = tiny_media_dataset(tmp_path, documents=10)

    def run(out, *flags):
        return cli("aperture", "compress", folder, "--out", tmp_path / out, "--json", *flags)

    return run


def test_compression_keeps_the_text_the_split_and_all_of_the_support(compress, tmp_path):
    result = compress("small", "--media.picture_tokens", 2, "--media.sound_tokens", 1).json
    large, small = (open_media_dataset(tmp_path / name) for name in ("media", "small"))
    assert (small.recipe.picture_tokens, small.documents("validation")) == (2, 5)
    assert result["media_tokens"] == 2 * (3 + 2 + 1 + 5)
    for place in [(split, index) for split in ("validation", "train") for index in range(5)]:
        assert small.fields(*place) == large.fields(*place)
        for after, before in zip(small.read(*place), large.read(*place), strict=True):
            if not isinstance(before, Clip):
                assert np.array_equal(after, before)
                continue
            for ours, theirs in ((after.picture, before.picture), (after.sound, before.sound)):
                if theirs:
                    assert (total(ours.support).moments - total(theirs.support).moments).abs().max() < 1e-13
                    content = [each.support.mass.float() @ each.features for each in (ours, theirs)]
                    torch.testing.assert_close(*content)


def test_the_library_compresses_only_budgets_and_gives_torch_its_threads_back(tmp_path):
    folder, threads = tiny_media_dataset(tmp_path, documents=10), torch.get_num_threads()
    with pytest.raises(UserError, match=r"cannot change media\.time_periods"):
        compress_dataset(folder, tmp_path / "small", {"picture_tokens": 2, "time_periods": (1.0, 9.0)})
    torch.set_num_threads(2)
    try:
        compress_dataset(folder, tmp_path / "small", {"picture_tokens": 2})
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_compression_continues_after_a_stop(compress, tmp_path, monkeypatch, cli):
    flags = "--media.picture_tokens", 2
    with monkeypatch.context() as patch:
        before_write(patch, 7, stop)
        assert compress("stopped", *flags).status == 75
    assert "`trapezia aperture compress` again" in cli("verify", tmp_path / "stopped").error
    assert "picture_tokens was 2, and is now 3" in compress("stopped", "--media.picture_tokens", 3).error
    assert compress("stopped", *flags).json == compress("stopped", *flags).json
    compress("whole", *flags)
    assert snapshot(tmp_path / "stopped") == snapshot(tmp_path / "whole")
    assert "already compressed" in compress("whole", "--media.picture_tokens", 3).error


@pytest.mark.parametrize(
    ("out", "flags", "cause"),
    [
        ("small", (), "Give --media.picture_tokens below 6"),
        ("small", ("--media.picture_tokens", 7), "cannot be split"),
        ("small", ("--media.sound_tokens", 0), "document 3 has a part of audio alone"),
        ("media", ("--media.picture_tokens", 2), "holds another data set"),
        (".", ("--media.picture_tokens", 2), "holds other files"),
    ],
)
def test_compression_refuses(compress, tmp_path, out, flags, cause):
    before = snapshot(tmp_path / "media")
    assert cause in compress(out, *flags).error
    assert snapshot(tmp_path / "media") == before
