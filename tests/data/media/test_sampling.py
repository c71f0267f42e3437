"""Chosen frames of a video. Each frame's grey level is its number."""

import numpy as np
import pytest

from support.media_files import grey, noise, write_video, writing
from trapezia.data.media.demuxing import Recording
from trapezia.data.media.sampling import Video, read_frames, read_timeline
from trapezia.errors import UserError

H264 = {"codec": "libx264rgb", "layout": "rgb24", "options": {"crf": "1", "g": "12", "bf": "2"}}


def read_levels(video, numbers=None):
    timeline = read_timeline(video)
    frames = read_frames(video, timeline, range(timeline.count) if numbers is None else numbers)
    return [round(frame.mean()) for frame in frames]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_frames_by_number_within_a_span(tmp_path, suffix):
    path = write_video(tmp_path / f"clip.{suffix}", [grey(level) for level in range(120)], fps=6, **H264)
    whole, span = Video(path), Video(path, start=2.1, end=14)
    assert [(each.count, each.rate) for each in map(read_timeline, (whole, span))] == [(120, 6), (72, 6)]
    assert read_levels(whole, [0, 1, 59, 119]) == [0, 1, 59, 119]
    assert read_levels(span, [0, 50, 71]) == [12, 62, 83]
    assert read_levels(Video(path, start=19.7, end=99)) == [118, 119]
    with pytest.raises(UserError, match="none in the span"):
        read_timeline(Video(path, start=21))


def test_a_long_file_is_not_decoded_whole(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", [grey(level // 4) for level in range(1000)], fps=5, **H264)
    decode, packets = Recording._decode, []
    monkeypatch.setattr(Recording, "_decode", lambda *args: packets.append(1) or decode(*args))
    assert read_levels(Video(path), [0, 500, 999]) == [0, 125, 249]
    assert len(packets) < 100


def test_a_varying_rate_is_read_in_equal_steps_of_time(tmp_path):
    times = [0, 0.1, 0.2, 0.3, 2.0, 2.9]
    path = write_video(tmp_path / "clip.mkv", [grey(level) for level in range(6)], times=times)
    assert read_timeline(Video(path)).duration == pytest.approx(3)
    assert read_levels(Video(path)) == [2, 3, 3, 3, 4, 4]


def test_frames_are_upright_at_their_own_size(tmp_path):
    one = 1 << 16
    matrix = [0, -one, 0, one, 0, 0, 0, 0, 1 << 30]  # a quarter turn against the clock
    video = Video(write_video(tmp_path / "clip.mov", [noise()], codec="png", layout="rgb24", matrix=matrix))
    [frame] = read_frames(video, read_timeline(video), [0])
    assert np.array_equal(frame, np.rot90(noise()))


def test_a_folder_of_frames(tmp_path):
    for number in range(1, 13):
        with writing(tmp_path / f"{number}.png", "image2") as writer:
            writer.video([grey(number)], codec="png", layout="rgb24")
    assert read_levels(Video(tmp_path, start=2, end=3.5, frame_rate=3)) == [7, 8, 9, 10, 11]
