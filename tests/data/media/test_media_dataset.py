import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.tiny_data import tiny_dataset, tiny_tokenizer
from support.tiny_media import RECIPE, tiny_clip, tiny_media_dataset, tiny_media_documents
from trapezia.data import dataset as text_sets
from trapezia.data.aperture.support import FIELDS
from trapezia.data.aperture.tokens import Tokens
from trapezia.data.manifest import is_media_dataset
from trapezia.data.media import records, writing
from trapezia.data.media.clips import Clip
from trapezia.data.media.dataset import open_media_dataset
from trapezia.data.tokenizer import load_tokenizer
from trapezia.errors import UserError


@pytest.fixture
def write(tmp_path):
    def written(documents, **changes):
        tokenizer = load_tokenizer(tiny_tokenizer(tmp_path))
        settings = {"recipe": RECIPE, "picture_features": 12, "sound_features": 5} | changes
        writing.write_media_dataset(tmp_path / "set", documents, tokenizer=tokenizer, **settings)
        return open_media_dataset(tmp_path / "set")

    return written


def test_documents_come_back_bit_for_bit_from_many_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 5000)
    dataset = open_media_dataset(tiny_media_dataset(tmp_path, documents=20))
    assert len(dataset.manifest.shards) > 3
    assert (dataset.documents("validation"), dataset.documents("train"), dataset.recipe) == (5, 15, RECIPE)
    for number, (document, fields) in enumerate(tiny_media_documents(dataset.tokenizer(), 20)):
        place = ("validation", number) if number < 5 else ("train", number - 5)
        assert dataset.fields(*place) == fields
        for found, given in zip(dataset.read(*place), document, strict=True):
            if not isinstance(given, Clip):
                assert found.tolist() == given.tolist()
                continue
            for ours, theirs in ((found.picture, given.picture), (found.sound, given.sound)):
                assert (ours is None) == (theirs is None)
                if ours:
                    assert torch.equal(ours.features, theirs.features)
                    assert all(
                        torch.equal(getattr(ours.support, f), getattr(theirs.support, f)) for f in FIELDS
                    )


def test_a_shard_is_laid_out_as_documented(write):
    clip = tiny_clip(pictures=2, sounds=0)
    dataset = write([(np.array([7]), clip, np.array([8, 2]))])
    content = (dataset.path / "documents-00000.bin").read_bytes()
    numbers = 1 + 2 * RECIPE.pairs + 3 * 3 + 4 * 3 + 4
    states = np.frombuffer(content, "<f8", 2 * numbers).reshape(2, numbers)
    assert states[:, 0].tolist() == clip.picture.support.mass.tolist()
    assert (
        states[:, 1 : 1 + 2 * RECIPE.pairs].copy().view("<c16").tolist()
        == clip.picture.support.moments.tolist()
    )
    rest = content[states.nbytes :]
    assert rest[:96] == clip.picture.features.numpy().tobytes()
    assert np.frombuffer(rest[96:116], "<i4").tolist() == [7, -3, -1, 8, 2]
    assert json.loads(rest[116:]) == {"where": "document 1", "fields": {}}
    assert np.fromfile(dataset.path / "index.bin", "<u4").tolist() == [5, 2, 0, 2, len(rest) - 116]
    assert dataset.layout.state.names == FIELDS
    assert clip.picture.support.keys.shape[1] == records.MEMBERS


def _with_mass(mass):
    picture = tiny_clip().picture
    return Clip(Tokens(picture.features, replace(picture.support, mass=picture.support.mass * mass)))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (lambda: (_with_mass(0), np.array([2])), "mass is 0.0"),
        (lambda: (_with_mass(-1), np.array([2])), "mass is -"),
        (lambda: (tiny_clip(level=np.nan), np.array([2])), "not finite"),
        (lambda: (tiny_clip(recipe=replace(RECIPE, time_periods=(1, 9))), np.array([2])), "frequency bank"),
        (lambda: (Clip(tiny_clip().sound), np.array([2])), "image has 5 features"),
        (lambda: (np.array([2]), tiny_clip()), "must end with text"),
        (lambda: (np.array([5, 9999]),), "id 9,999"),
        (lambda: (np.array([-1, 2]),), "id -1"),
    ],
)
def test_what_cannot_be_trained_on_is_not_written(write, tmp_path, parts, cause):
    with pytest.raises(UserError, match=f"document 2: .*{cause}"):
        write([(np.array([5, 2]),), parts()])
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.model"]


@pytest.mark.parametrize("mass", [0.0, -2.0, np.nan])
def test_stored_mass_that_is_not_positive_is_refused_whatever_the_checksum(write, monkeypatch, mass):
    folder = write([(tiny_clip(), np.array([2]))]).path
    shard, manifest = folder / "documents-00000.bin", json.loads((folder / "manifest.json").read_text())
    shard.write_bytes(np.float64(mass).tobytes() + shard.read_bytes()[8:])
    manifest["shards"][0]["sha256"] = hashlib.sha256(shard.read_bytes()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"documents-00000.bin has been altered: a token's mass is {mass}"):
        open_media_dataset(folder)
    monkeypatch.setattr(text_sets, "CHECKED_ON_OPENING_BYTES", 0)
    large = open_media_dataset(folder)
    with pytest.raises(UserError, match="mass is"):
        large.read("train", 0)


@pytest.mark.parametrize("name", ["documents-00000.bin", "index.bin", "media.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped"])
def test_verify_names_a_damaged_file(tmp_path, cli, name, damage):
    folder = tiny_media_dataset(tmp_path, documents=6)
    assert cli("verify", folder).status == 0
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[:-1] + (b"" if damage == "truncated" else bytes([content[-1] ^ 1])))
    if damage == "missing":
        (folder / name).unlink()
    result = cli("verify", folder)
    assert result.status == 2
    assert name in result.err


def test_a_changed_feature_of_a_large_set_is_refused_when_it_is_read(write, monkeypatch):
    monkeypatch.setattr(text_sets, "CHECKED_ON_OPENING_BYTES", 0)
    clip = tiny_clip()
    shard = write([(clip, np.array([2]))]).path / "documents-00000.bin"
    shard.write_bytes(shard.read_bytes().replace(clip.picture.features.numpy().tobytes()[:8], bytes(8), 1))
    large = open_media_dataset(shard.parent)
    with pytest.raises(UserError, match=r"documents-00000\.bin has been altered"):
        large.read("train", 0)


def test_each_kind_of_set_is_refused_where_the_other_is_needed(tmp_path):
    media, text = tiny_media_dataset(tmp_path, documents=6), tiny_dataset(tmp_path)
    assert (is_media_dataset(media), is_media_dataset(text), is_media_dataset(tmp_path)) == (
        True,
        False,
        False,
    )
    with pytest.raises(UserError, match="is a set of media documents"):
        text_sets.open_dataset(media)
    with pytest.raises(UserError, match="is a set of text alone"):
        open_media_dataset(text)
