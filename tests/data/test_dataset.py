import json
import os
import resource
import shutil
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest

from support.prepared import dataset_of, snapshot, stored_ids
from support.tiny_data import tiny_dataset
from trapezia.data import checksums
from trapezia.data import dataset as dataset_module
from trapezia.data.batch import step_indices
from trapezia.data.dataset import open_dataset
from trapezia.data.manifest import Shard, read_manifest, write_manifest
from trapezia.data.sampler import Sampler
from trapezia.errors import UserError


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def test_reads_cross_shards_and_stay_within_their_split(tmp_path):
    dataset = open_dataset(dataset_of(tmp_path / "set", range(100), 7, validation_tokens=10))
    assert dataset.read("validation", 0, 10).tolist() == list(range(10))
    assert dataset.read("train", 3, 87).tolist() == list(range(13, 100))
    with pytest.raises(IndexError):
        dataset.read("validation", 5, 6)


def test_100b_tokens_in_more_shards_than_files_may_be_open(tmp_path):
    folder = dataset_of(tmp_path / "set", [0], 1)
    shards = tuple(
        Shard(f"sparse-{index}.bin", 50_003_968, "last" if index == 1999 else "zeros")
        for index in range(2000)
    )
    for shard in shards:
        (folder / shard.path).touch()
        os.truncate(folder / shard.path, 4 * shard.tokens)
    block, blocks = bytes(checksums.BLOCK_BYTES), 4 * shards[0].tokens // checksums.BLOCK_BYTES
    last, tokens = block[4:] + (70_000).to_bytes(4, "little"), 2000 * shards[0].tokens
    overwrite(folder / shards[-1].path, (blocks - 1) * len(block), last)
    (folder / "checksums").mkdir()
    for name, end in ("zeros", block), ("last", last):
        crcs = [zlib.crc32(block)] * (blocks - 1) + [zlib.crc32(end)]
        np.array(crcs, "<u4").tofile(folder / f"checksums/{name}.crc32")
    write_manifest(folder, replace(read_manifest(folder), shards=shards, tokens=tokens))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limits[0], 1024), limits[1]))
    tracemalloc.start()
    try:
        dataset = open_dataset(folder)
        sampler = Sampler([dataset], context=2048, seed=42)
        batch = sampler.batch(step_indices(190_000, 256))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert batch.inputs.shape == (256, 2048) and peak < 30e6
    assert dataset.read("train", tokens - 2, 2).tolist() == [0, 70_000]
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 1000), "truncated"),
        (lambda path: overwrite(path, 1000, b"\7\0\7\0"), "altered"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0\0"), "altered"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_a_damaged_shard_is_named_and_refused(tmp_path, cli, damage, cause):
    folder = tiny_dataset(tmp_path)
    assert cli("verify", folder, "--json").json["tokens"] == read_manifest(folder).tokens
    shard = folder / "tokens-00000.bin"
    damage(shard)
    assert str(shard) in (error := cli("verify", folder).error) and cause in error
    with pytest.raises(UserError, match=f"tokens-00000.bin .*{cause}"):
        open_dataset(folder)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Every set counts as too large to check on opening. Lists the shards that are then read whole."""
    monkeypatch.setattr(dataset_module, "CHECKED_ON_OPENING_BYTES", 0)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "assets")
    names, compute_checksums = [], checksums.compute_checksums
    monkeypatch.setattr(
        checksums,
        "compute_checksums",
        lambda path, *rest: names.append(path.name) or compute_checksums(path, *rest),
    )
    return names


def test_a_large_set_is_checked_as_it_is_read_and_never_whole(tmp_path, large):
    folder = tiny_dataset(tmp_path)
    ids = stored_ids(folder)[read_manifest(folder).validation_tokens :]
    overwrite(folder / "tokens-00000.bin", 2 * checksums.BLOCK_BYTES + 10, b"\7\0\7\0")
    dataset = open_dataset(folder)
    assert dataset.read("train", 5, 20_000).tolist() == ids[5:20_005] and not large
    with pytest.raises(UserError, match=r"tokens-00000\.bin has been altered"):
        dataset.read("train", 20_000, 15_000)


@pytest.mark.parametrize("table", [None, b"", "flipped"])
def test_a_set_without_valid_tables_is_read_whole_once_and_left_as_it_is(tmp_path, large, table):
    folder = tiny_dataset(tmp_path)
    (path,) = folder.glob("checksums/*")
    if table is None:
        shutil.rmtree(path.parent)
    else:
        path.write_bytes(table and bytes(byte ^ 1 for byte in path.read_bytes()))
    before = snapshot(folder)
    for _ in range(2):
        assert open_dataset(folder).read("validation", 0, 9).tolist() == stored_ids(folder)[:9]
    assert large == ["tokens-00000.bin"] and snapshot(folder) == before
    overwrite(folder / "tokens-00000.bin", 0, b"\7\0\7\0")
    with pytest.raises(UserError, match="has been altered"):
        open_dataset(folder).read("validation", 0, 9)


def test_verify_makes_the_tables_that_a_set_lacks(tmp_path, cli, large):
    shutil.rmtree((folder := tiny_dataset(tmp_path)) / "checksums")
    assert cli("verify", folder).status == 0
    large.clear()
    assert open_dataset(folder).read("validation", 0, 9).tolist() == stored_ids(folder)[:9] and not large


def test_verify_names_every_altered_shard_of_a_set_too_large_to_check_on_opening(tmp_path, cli, large):
    folder = dataset_of(tmp_path / "set", range(40), 10)
    for name in "10.bin", "30.bin":
        overwrite(folder / name, 0, b"\1")
    with pytest.raises(UserError, match=r"10\.bin has been altered"):
        open_dataset(folder).read("train", 15, 1)
    error = cli("verify", folder).error
    assert "/10.bin" in error and "/30.bin" in error and "/20.bin" not in error


def test_damage_after_opening_is_named_when_it_is_read(tmp_path):
    dataset = open_dataset(dataset_of(tmp_path / "set", range(40), 10, vocab_size=39))
    os.truncate(dataset.path / "10.bin", 8)
    overwrite(dataset.path / "20.bin", 0, np.uint32(4).tobytes())
    with pytest.raises(UserError, match=r"10\.bin has been truncated"):
        dataset.read("train", 10, 5)
    with pytest.raises(UserError, match=r"20\.bin has been altered"):
        dataset.read("train", 20, 5)
    with pytest.raises(UserError, match=r"30\.bin has been altered: it holds the id 39"):
        dataset.read("train", 35, 5)


def test_a_swapped_tokenizer_is_refused(tmp_path, cli, shared):
    folder = tiny_dataset(tmp_path)
    (folder / "tokenizer.model").write_bytes((shared / "golden/protocol/tokenizer.model").read_bytes())
    assert "not the one that made its tokens" in cli("verify", folder).error


def test_the_fingerprint_follows_the_tokens_and_the_split_but_not_the_place(tmp_path):
    first, moved = (open_dataset(tiny_dataset(tmp_path / name)).fingerprint for name in "ab")
    other_text = open_dataset(tiny_dataset(tmp_path / "c", seed=1)).fingerprint
    other_split = open_dataset(tiny_dataset(tmp_path / "d", validation_tokens=5000)).fingerprint
    assert first == moved and len({first, other_text, other_split}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"tokens": 41}, "damaged"),
        ({"shards": [{}]}, "damaged"),
        ({"shards": [{"path": "0.bin", "tokens": 50, "sha256": "", "omitted": [[5, 2]]}]}, "damaged"),
        ({"format": 1}, "not a"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(tmp_path, cli, change, message):
    path = dataset_of(tmp_path / "set", range(40), 10) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in cli("verify", path.parent).error


def test_a_folder_that_is_no_data_set_is_refused(tmp_path, cli):
    assert "holds no manifest.json" in cli("verify", tmp_path).error
    assert "is not a folder" in cli("verify", tmp_path / "absent").error
