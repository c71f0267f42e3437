"""When things happen: frames, sound, the streams chosen and the spans asked for."""

import json
import subprocess
import sys

import av
import numpy as np
import pytest
import torch

from support.media_files import grey, noise, tone, write_sound, write_video, writing
from trapezia.data.media.decoding import AudioChunk, Frame
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError

REORDERED = {"g": "10", "bf": "3", "b_strategy": "0", "sc_threshold": "0"}
H264 = {"codec": "libx264", "layout": "yuv420p", "options": REORDERED}
DEFAULT, COVER = av.stream.Disposition.default, av.stream.Disposition.attached_pic


def encoder(**changes):
    return Encoder(MediaRecipe(**{"picture_size": 16, "patch": 8} | changes))


def pieces(path, kind, start=None, end=None, **changes):
    part = MediaPart("audio" if kind is AudioChunk else "video", path, start, end)
    return [piece for piece in encoder(**changes).pieces(part) if isinstance(piece, kind)]


def shown(path, start=None, end=None, **changes):
    """The level in tens, the start and the end of each frame that is kept."""
    return [
        (round(picture.pixels.mean() / 10), round(picture.start, 3), round(picture.end, 3))
        for picture in pieces(path, Frame, start, end, **changes)
    ]


def heard(path, start=None, end=None):
    return [(round(one.start, 3), round(one.end, 3)) for one in pieces(path, AudioChunk, start, end)]


def onset(excerpts):
    return next(
        one.start + (one.samples > 0.2).argmax() / 16_000 for one in excerpts if one.samples.max() > 0.2
    )


def counting(count):
    return [grey(10 * index) for index in range(count)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv", "avi", "nut", "h264"])
def test_reordered_frames_keep_their_times(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", counting(18), **H264)
    assert shown(path) == [(0, 0, 0.5), (5, 0.5, 1), (10, 1, 1.5), (15, 1.5, 1.8)]
    assert shown(path, fps=10) == [(index, index / 10, (index + 1) / 10) for index in range(18)]


def test_variable_frame_rate(tmp_path):
    path = write_video(tmp_path / "a.mkv", counting(6), times=[0, 0.03, 0.11, 4.2, 4.25, 4.7])
    assert shown(path) == [(0, 0, 0.11), (2, 0.11, 4.25), (4, 4.25, 4.8)]
    [(_, tokens)] = encoder(patch=16).blocks(MediaPart("video", path))
    assert tokens.support.mass.tolist() == pytest.approx([0.22, 8.28, 1.1])


def test_every_frame_is_kept_at_its_own_rate(tmp_path):
    path = write_video(tmp_path / "a.mkv", counting(24), fps=30)  # times rounded to milliseconds
    assert [level for level, _, _ in shown(path, fps=30)] == list(range(24))
    assert [level for level, _, _ in shown(path, fps=120)] == list(range(24))


def test_one_frame_and_no_sound(tmp_path):
    path = write_video(tmp_path / "a.mkv", [grey(70)])
    assert shown(path) == [(7, 0, 0.1)]
    clip = encoder().encode(MediaPart("video", path))
    assert (len(clip.picture), clip.sound) == (4, None)


@pytest.mark.parametrize(("picture_at", "sound_at"), [(100, 100.75), (100.75, 100)])
def test_the_clock_starts_with_the_earlier_stream(tmp_path, picture_at, sound_at):
    with writing(path := tmp_path / "a.mkv") as writer:
        writer.video(counting(5), times=picture_at + np.arange(5) / 10)
        writer.sound((sound_at, tone(1)))
    assert shown(path) == [(0, picture_at - 100, picture_at - 99.5)]
    assert heard(path) == [(sound_at - 100, sound_at - 99)]


@pytest.mark.parametrize(
    ("suffix", "codec"), [("mp4", "aac"), ("mkv", "aac"), ("mkv", "libopus"), ("ts", "mp2"), ("mov", "alac")]
)
@pytest.mark.parametrize("start", [None, 2.25])
def test_a_flash_and_a_beep_coincide(tmp_path, suffix, codec, start):
    with writing(path := tmp_path / f"a.{suffix}") as writer:
        writer.video([grey(0)] * 30 + [grey(200)] * 10, **H264)
        writer.sound((0, tone(4, 2000, 48_000, begins=3)), rate=48_000, codec=codec)
    flash = next(begins for level, begins, _ in shown(path, start, fps=20) if level)
    assert onset(pieces(path, AudioChunk, start)) == pytest.approx(flash, abs=0.002)
    # MPEG-TS cannot mark an encoder's lead-in, so there it is the beginning of the recording.
    assert flash == pytest.approx(3 - (start or 0), abs=0.011 if suffix == "ts" else 0.002)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [
        ("wav", "pcm_u8", 8000),
        ("wav", "pcm_f32le", 16_000),
        ("aiff", "pcm_s24be", 96_000),
        ("flac", "flac", 44_100),
        ("mp3", "libmp3lame", 44_100),
        ("opus", "libopus", 48_000),
        ("m4a", "aac", 22_050),
    ],
)
def test_sound_keeps_its_time_and_level(tmp_path, suffix, codec, rate):
    samples = tone(4, 1500, rate, begins=3)
    path = write_sound(tmp_path / f"a.{suffix}", samples, rate=rate, codec=codec, layout="stereo")
    assert onset(pieces(path, AudioChunk)) == pytest.approx(3, abs=0.001)
    [excerpt] = pieces(path, AudioChunk, 2.5, 3.5)
    assert (excerpt.start, excerpt.end, onset([excerpt])) == pytest.approx((0, 1, 0.5), abs=0.001)
    gain = 0.95 if codec == "libmp3lame" else 1  # That encoder turns its input down.
    assert excerpt.samples[-4000:].std() == pytest.approx(gain * 0.5 / 2**0.5, rel=0.025)


@pytest.mark.parametrize("layout", ["5.1", "7.1", "hexadecagonal"])
def test_many_channels(tmp_path, layout):
    [excerpt] = pieces(write_sound(tmp_path / "a.wav", tone(0.2), layout=layout), AudioChunk)
    np.testing.assert_allclose(excerpt.samples, tone(0.2), atol=1e-4)


def test_a_gap_in_the_sound_has_no_tokens(tmp_path):
    with writing(path := tmp_path / "a.mkv") as writer:
        writer.sound((0, tone(1)), (10_800, tone(0.5)))
    assert heard(path) == [(0, 1), (10_800, 10_800.5)]
    clip = encoder(sound_tokens=100).encode(MediaPart("video", path))
    assert clip.picture is None
    assert clip.sound.support.mass.tolist() == [1] * 37 + [0.5]
    assert clip.sound.support.centre[25].tolist() == pytest.approx([10_800.02, 0, 0], abs=1e-9)


def test_joined_files_that_change_size_and_sample_rate(tmp_path):
    for name, level, side, rate, layout in (("a", 50, 32, 48_000, "stereo"), ("b", 150, 64, 16_000, "mono")):
        with writing(tmp_path / f"{name}.ts") as writer:
            writer.video([grey(level, side, side)] * 20, **H264)
            writer.sound((0, tone(2, rate=rate)), rate=rate, codec="mp2", layout=layout)
    (path := tmp_path / "both.ts").write_bytes(b"".join((tmp_path / f"{n}.ts").read_bytes() for n in "ab"))
    frames, excerpts = shown(path), pieces(path, AudioChunk)
    assert [frames[0][0], frames[-1][0]] == [5, 15]
    assert (frames[-1][2], excerpts[-1].end) == pytest.approx((4, 4), abs=0.1)
    for samples in (excerpts[0].samples[4000:20_000], excerpts[-1].samples[-20_000:-4000]):
        assert np.abs(np.fft.rfft(samples)).argmax() == 440


def test_a_capture_that_begins_between_key_frames(tmp_path):
    whole = write_video(tmp_path / "a.ts", [noise(seed) for seed in range(30)], **H264)
    (path := tmp_path / "b.ts").write_bytes(whole.read_bytes()[188 * 30 :])
    expected, found = pieces(whole, Frame, fps=10), pieces(path, Frame, fps=10)
    assert 10 <= len(found) < 30
    assert all(
        np.array_equal(a.pixels, b.pixels) for a, b in zip(expected[-len(found) :], found, strict=True)
    )


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_span_has_its_own_clock(tmp_path, suffix):
    path = write_video(tmp_path / f"a.{suffix}", counting(25), fps=2, **H264)
    assert shown(path, 8.25, 9.4) == [(16, 0, 0.25), (17, 0.25, 0.75), (18, 0.75, 1.15)]
    assert shown(path, 12, 99) == [(24, 0, 0.5)]
    with pytest.raises(UserError, match=r"a\.\w+ has nothing from 13 s to 14 s"):
        shown(path, 13, 14)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", REORDERED | {"x264-params": "open-gop=1"}),
        ("libx265", {"x265-params": "keyint=10:b-adapt=0:scenecut=0:log-level=none:pools=none"}),
    ],
    ids=["h264", "hevc"],
)
def test_seeking_among_frames_that_lean_on_the_last_group(tmp_path, suffix, codec, options):
    frames = [grey(10 * index, 128, 192) for index in range(25)]  # x265 crashes on much smaller ones
    path = write_video(
        tmp_path / f"a.{suffix}", frames, fps=1, codec=codec, layout="yuv420p", options=options
    )
    for start in (9, 10, 11, 18, 19, 20, 21):
        assert shown(path, start, start + 2) == [(start, 0, 1), (start + 1, 1, 2)]


def test_a_span_that_begins_before_the_picture(tmp_path):
    with writing(path := tmp_path / "a.mkv") as writer:
        writer.video(counting(2), times=[4, 4.5])
        writer.sound((0, tone(5)))
    clip = encoder().encode(MediaPart("video", path, start=2))
    assert (clip.sound.support.lower[0, 0], clip.picture.support.lower[0, 0]) == (0, 2)


@pytest.mark.parametrize(("marked", "level", "seconds"), [(True, 1, 0.2), (False, 2, 0.4)])
def test_the_default_stream_or_else_the_largest(tmp_path, marked, level, seconds):
    flags = {"disposition": DEFAULT} if marked else {}
    with writing(path := tmp_path / "a.mkv", default_mode="passthrough") as writer:
        writer.video([grey(0, 16, 16)])
        writer.video([grey(10, 16, 16)], **flags)
        writer.video([grey(20, 64, 64)])
        writer.sound((0, tone(0.4)), layout="stereo")
        writer.sound((0, tone(0.2)), **flags)
    assert (shown(path), heard(path)) == ([(level, 0, 0.1)], [(0, seconds)])


def test_cover_art_is_not_video(tmp_path):
    with writing(path := tmp_path / "a.mp3") as writer:
        writer.sound((0, tone(1)), codec="libmp3lame")
        writer.video([noise()], codec="png", layout="rgb24", disposition=COVER)
    with av.open(str(path)) as container:
        assert len(container.streams.video) == 1
    clip = encoder().encode(MediaPart("video", path))
    assert (clip.picture, clip.sound.support.mass.sum()) == (None, 25)


def test_sound_can_be_left_out(tmp_path):
    path = write_video(tmp_path / "a.mkv", counting(3), tone(0.3))
    assert encoder(sound_tokens=0).encode(MediaPart("video", path)).sound is None
    with pytest.raises(UserError, match=r"a\.mkv is audio, and media\.sound_tokens is 0"):
        encoder(sound_tokens=0).encode(MediaPart("audio", path))


@pytest.mark.parametrize(
    ("name", "picture", "sound"),
    [
        ("asl_book.mkv", 3.633, 0),
        ("nasa_13013.mp4", 13.013, 13.056),  # two of each stream, and subtitles
        ("nasa_13013_audio.mp3", 0, 13.056),
        ("jfk.flac", 0, 11),
        ("librispeech_198-209-0000.ogg", 0, 13.91),
    ],
)
def test_compression_keeps_all_of_a_real_clip(shared, name, picture, sound):
    part, coder = (
        MediaPart("video", shared / "data" / "media" / name),
        encoder(picture_tokens=8, sound_tokens=8),
    )
    clip, blocks = coder.encode(part), list(coder.blocks(part))
    for is_sound, tokens, mass in ((False, clip.picture, picture * 2 * 4), (True, clip.sound, sound * 25)):
        if not mass:
            assert tokens is None
            continue
        moments = sum(block.support.moments.sum(0) for kind, block in blocks if kind == is_sound)
        assert (len(tokens), tokens.support.mass.sum()) == (8, pytest.approx(mass, abs=0.01))
        torch.testing.assert_close(tokens.support.moments.sum(0), moments, atol=1e-10, rtol=0)


def test_a_check_can_stop_the_work(tmp_path):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encoder().encode(MediaPart("audio", write_sound(tmp_path / "a.wav", tone(1))), stop)


# Run apart, since a process's peak never falls. Ten minutes are 92,000 tokens, or 300 MB uncompressed.
SCRIPT = """
import json, re, sys
from pathlib import Path
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.data.media.recipe import MediaRecipe

for seconds in (60, 600):
    clip = Encoder(MediaRecipe()).encode(MediaPart("video", Path(sys.argv[1]), end=seconds))
    peak = int(re.findall(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    masses = [tokens.support.mass.sum().item() for tokens in (clip.picture, clip.sound)]
    print(json.dumps([peak, len(clip), *masses]))
"""


@pytest.mark.slow
def test_memory_is_flat_from_one_minute_to_ten(tmp_path):
    with writing(path := tmp_path / "a.mkv") as writer:
        writer.video([noise(seed) for seed in range(1200)], fps=2)
        writer.sound((0, np.random.default_rng(0).uniform(-0.5, 0.5, 600 * 16_000).astype(np.float32)))
    output = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True, check=True)
    (short_peak, *short), (long_peak, *long) = map(json.loads, output.stdout.splitlines())
    assert short == pytest.approx([192, 60 * 2 * 64, 60 * 25])
    assert long == pytest.approx([192, 600 * 2 * 64, 600 * 25])
    assert long_peak - short_peak < 30e6
