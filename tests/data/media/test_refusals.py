"""Files that are missing, cut, damaged, too large, or that point somewhere else."""

import errno
import os
import select
import socket
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.media_files import grey, noise, tone, write_sound, write_video, writing
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MAX_BYTES, MediaPart, guess_media_type, resolve_media_path
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import MachineFault, UserError

ENCODER = Encoder(MediaRecipe(picture_size=16, patch=8))
HISS = np.random.default_rng(0).uniform(-0.5, 0.5, 48_000).astype(np.float32)
FILES = {  # the picture's codec, the sound's, and the muxer's options
    "a.mp4": ("libx264", "aac", {}),
    "front.mp4": ("libx264", "aac", {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
    "a.mkv": ("libx264", "flac", {}),
    "live.webm": ("libvpx", "libopus", {"live": "1"}),
    "a.avi": ("mpeg4", "pcm_s16le", {}),
    "a.ts": ("libx264", "aac", {}),
    "a.flv": ("libx264", "aac", {}),
    "a.wmv": ("wmv2", None, {}),
    "a.wav": (None, "pcm_s16le", {}),
    "long.wav": (None, "pcm_s16le", {"rf64": "always"}),
    "a.aiff": (None, "pcm_s16be", {}),
    "a.au": (None, "pcm_s16be", {}),
    "a.flac": (None, "flac", {}),
    "a.mp3": (None, "libmp3lame", {}),
    "a.opus": (None, "libopus", {}),
    "a.m4a": (None, "aac", {}),
    "a.aac": (None, "aac", {}),
}
IMAGES = ["a.jpg", "a.png", "a.gif", "a.webp", "a.bmp", "a.tiff", "a.avif", "a.ppm", "a.jp2"]


def read(path, **span):
    return list(ENCODER.blocks(MediaPart(guess_media_type(path), path, **span)))


def refusal(path):
    with pytest.raises(UserError) as caught:
        read(path)
    assert str(caught.value).startswith(str(path))
    return str(caught.value)


def make(path):
    if path.name in IMAGES:
        Image.fromarray(noise()).save(path)
        return path
    picture, sound, options = FILES[path.name]
    with writing(path, **options) as writer:
        if picture:
            writer.video([noise(seed) for seed in range(30)], codec=picture, layout="yuv420p")
        if sound:
            writer.sound((0, HISS), codec=sound)
    return path


@pytest.mark.parametrize("name", [*FILES, *IMAGES])
def test_a_cut_file_is_named(tmp_path, name):
    path = make(tmp_path / name)
    assert read(path)
    whole = path.read_bytes()
    for share in (0.003, 0.11, 0.37, 0.62, 0.88):
        path.write_bytes(whole[: int(len(whole) * share) | 1])
        refusal(path)


@pytest.mark.parametrize(("channels", "count"), [(1, 16_000), (2, 16_000), (2, 32_000)])
def test_a_cut_sphere_file(tmp_path, channels, count):
    header = (
        f"NIST_1A\n   1024\nsample_count -i {count}\nchannel_count -i {channels}\nsample_rate -i 16000\n"
        "sample_n_bytes -i 2\nsample_byte_format -s2 01\nend_head\n"
    )
    whole = header.encode().ljust(1024) + (HISS[: 16_000 * channels] * 2**15).astype("<i2").tobytes()
    (path := tmp_path / "a.sph").write_bytes(whole)
    assert sum(len(tokens) for _, tokens in read(path)) == 25
    path.write_bytes(whole[:-4000])
    assert "truncated" in refusal(path)


def test_a_flac_file_cut_between_frames(tmp_path):
    path = make(tmp_path / "a.flac")
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.index(whole[whole.index(b"\xff\xf8") :][:4], len(whole) // 2)])
    assert "of 3.0 s" in refusal(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flac", "a.mp3", "a.png"])
def test_damage_in_the_middle(tmp_path, name):
    path = make(tmp_path / name)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 1500] = bytes(1500)
    path.write_bytes(data)
    assert "damaged" in refusal(path)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("a.mp3", b"TAG" + bytes(125)),
        ("a.mp3", b"LYRICSBEGININD0000210000021LYRICS200TAG" + bytes(125)),
        ("a.flac", b"TAG" + bytes(125)),
        ("a.mp4", b"\xff\xff\xff\xffSEFH maker's trailer"),
        ("a.jpg", b"\0\0\0\x18ftypmp42 a motion photo's video \xff\xe1\xff\xff"),
        *((name, bytes(512)) for name in ("a.mkv", "a.wav", "a.png", "a.gif", "a.ts", "a.opus", "a.mp3")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_after_the_end_are_no_fault(tmp_path, name, extra):
    path = make(tmp_path / name)
    expected = [len(tokens) for _, tokens in read(path)]
    path.write_bytes(path.read_bytes() + extra)
    assert [len(tokens) for _, tokens in read(path)] == expected


@pytest.mark.parametrize("name", ["a.mp3", "a.opus"])
def test_sound_files_joined_end_to_end(tmp_path, name):
    path = make(tmp_path / name)
    path.write_bytes(path.read_bytes() + make(path).read_bytes())
    assert read(path)[-1][1].support.upper.max() == pytest.approx(6, abs=0.15)


def test_a_wav_file_written_to_a_pipe(tmp_path):
    data = bytearray(make(path := tmp_path / "a.wav").read_bytes())
    for place in (4, data.index(b"data") + 4):
        data[place : place + 4] = b"\xff" * 4
    path.write_bytes(data)
    assert sum(len(tokens) for _, tokens in read(path)) == 75


def test_what_is_not_a_media_file(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.mp4")
    assert "does not exist" in refusal(tmp_path / "nul\0.mp4")
    assert "not a regular file" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe.mp4")  # Opening it would wait for ever.
    assert "not a regular file" in refusal(tmp_path / "pipe.mp4")
    for content, cause in ((b"", "is empty"), (b"<html>404</html>\n" * 50, "cannot be decoded")):
        for name in ("a.mp4", "a.jpg", "a.mp3"):
            (tmp_path / name).write_bytes(content)
            assert cause in refusal(tmp_path / name)
    assert "has no audio" in refusal(write_video(tmp_path / "a.mkv", [grey(0)]).rename(tmp_path / "a.mka"))
    assert "has no image" in refusal(make(tmp_path / "a.wav").rename(tmp_path / "a.png"))


def test_samples_that_are_not_numbers(tmp_path):
    assert "not finite" in refusal(write_sound(tmp_path / "a.wav", tone(0.1) * np.nan, codec="pcm_f32le"))


def test_a_failing_disk_is_not_the_files_fault(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    path = make(tmp_path / "a.wav")
    monkeypatch.setattr(Path, "open", fail)
    with pytest.raises(MachineFault, match=r"a\.wav cannot be read"):
        read(path)


@pytest.mark.parametrize(
    "name", ["concat:a.png|b.png", "frame%03d.png", "-", "é 猫.PNG", "~draft.png", "x.txt"]
)
def test_a_name_means_nothing_to_ffmpeg(tmp_path, name):
    make(tmp_path / "a.png").rename(tmp_path / name)
    assert len(ENCODER.encode(MediaPart("image", resolve_media_path(name, tmp_path)))) == 4


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        assert not select.select([listener], [], [], 0)[0], "something connected"


@pytest.mark.timeout(30)
@pytest.mark.parametrize("target", ["a.ts", "{folder}/a.ts", "http://{server}/a.ts"])
@pytest.mark.parametrize("name", ["list.m3u8", "list.ffconcat", "list.mp4"])
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, server, target, name):
    monkeypatch.chdir(write_video(tmp_path / "a.ts", [grey(0)] * 3, codec="libx264", layout="yuv420p").parent)
    target = target.format(folder=tmp_path, server=server)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
    (tmp_path / name).write_text(playlist if "m3u8" in name else f"ffconcat version 1.0\nfile {target}\n")
    assert "playlists are not" in refusal(tmp_path / name)


def test_urls_are_refused(tmp_path, server):
    for url in (
        f"http://{server}/a.mp4",
        f" TCP://{server}",
        f"file://{tmp_path}",
        "data:image/png;base64,AA",
    ):
        with pytest.raises(UserError, match="is a URL"):
            resolve_media_path(url, tmp_path)
    assert "does not exist" in refusal(Path(f"tcp:{server}"))


def test_limits(tmp_path):
    with (tmp_path / "huge.mp4").open("wb") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    assert "limit of 64 GiB" in refusal(tmp_path / "huge.mp4")
    (tmp_path / "huge.mp4").unlink()

    data = bytearray(make(path := tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 12_000, 12_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    assert "limit of 134,217,728 pixels" in refusal(path)

    for options in ({}, {"live": "1"}):  # The second does not state its length.
        with writing(path := tmp_path / "long.mkv", **options) as writer:
            writer.video([grey(0)] * 2, times=[0, 13 * 3600])
        assert "limit of 12 hours" in refusal(path)
        assert read(path, start=3600, end=3601)[0][1].support.mass.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("kind", "start", "end", "message"),
    [
        ("film", None, None, "must be image, audio or video"),
        ("image", 0, None, "has no start"),
        ("video", -1, None, "from 0 up"),
        ("video", "1:30", None, "from 0 up"),
        ("audio", None, float("nan"), "from 0 up"),
        ("audio", True, None, "from 0 up"),
        ("video", 2, 2, "after its start"),
        ("video", None, 0, "after its start"),
    ],
)
def test_bad_parts(kind, start, end, message):
    with pytest.raises(UserError, match=message):
        MediaPart(kind, Path("a"), start, end)


def test_without_pyav_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match=r"\[media\]"):
        Encoder(MediaRecipe())
