"""MVBench and Video-MME as they are distributed: reading them, staging them, and their lettered protocol."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest

from support.media_files import noise, write_video
from support.mock_hub import connected, running_hub
from support.video_benchmarks import (
    COLOURS,
    VIDEO_IDS,
    archive,
    image,
    mvbench_files,
    video,
    video_mme_files,
    video_mme_rows,
    write_download,
)
from trapezia.data.media.decoding import decode_part
from trapezia.data.media.parts import MediaPart
from trapezia.errors import UserError
from trapezia.eval.choice.letters import extract_choice, is_decided, write_prompt
from trapezia.eval.choice.questions import read_questions
from trapezia.eval.choice.staging import benchmark_downloads
from trapezia.eval.downloads import cache_folder
from trapezia.lock import lock_folder


def describe(questions):
    return [(each.name, each.clips[0].path.name, each.stem, each.options, each.option) for each in questions]


@pytest.fixture(scope="module")
def mvbench(tmp_path_factory):
    return write_download(tmp_path_factory.mktemp("MVBench"), mvbench_files())


@pytest.fixture(scope="module")
def video_mme(tmp_path_factory):
    return write_download(tmp_path_factory.mktemp("Video-MME"), video_mme_files())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as server, connected(server, tmp_path / "home", monkeypatch):
        server.publish("OpenGVLab/MVBench", mvbench_files())
        server.publish("lmms-lab/Video-MME", video_mme_files())
        yield server


@pytest.mark.parametrize("named", [".", "json"])
def test_mvbench_is_read_with_its_folders_bounds_and_frames(mvbench, named, capfd):
    videos = mvbench / "video"
    assert [each.clips for each in read_questions([str(mvbench / named)])] == [
        [MediaPart("video", videos / "star/Charades_v1_480/5W1Z7.mp4", 0.5, 9)],
        [MediaPart("video", videos / "data0613/star/Charades_v1_480/K9UXS.mp4", 0.5, 9)],
        [MediaPart("video", videos / "tvqa/frames_fps3_hq/castle_s07e04_seg02_clip_14", 0.4, 1.5, 3)],
        *[[MediaPart("video", videos / "clevrer/video_validation/video_10009.mp4")]] * 2,
    ]
    assert "fine_grained_pose is left out" in capfd.readouterr().err


def test_the_ntu_videos_are_taken_from_a_folder_of_their_own_and_no_other_clip_may_be_missing(
    mvbench, tmp_path
):
    ntu = write_download(tmp_path / "ntu", {"S001C001P001R001A001_rgb.avi": video(6, "avi")})
    assert "fine_grained_pose" in {each.task for each in read_questions([str(mvbench)], [ntu])}
    zipped = write_download(tmp_path / "zipped", mvbench_files(), unzip=False)
    with pytest.raises(UserError, match=r"action_sequence.json, line 2: 5W1Z7.mp4 is not in .* Unzip each"):
        read_questions([str(zipped)])


def test_a_folder_of_frames_decodes_as_the_video_of_those_frames(tmp_path):
    frames = [noise(number, 8, 8) for number in range(12)]
    files = {f"frame{number + 1}.png": image(each) for number, each in enumerate(frames)}
    folder = write_download(tmp_path / "frames", files | {"._frame1.png": b"x", "Thumbs.db": b"x"})
    joined = MediaPart("video", write_video(tmp_path / "joined.mkv", frames, fps=4), 0.6, 2.8)
    expected, found = (
        list(decode_part(part, 8, 2, 1, False)) for part in (joined, replace(joined, path=folder, fps=4))
    )
    assert len(found) == 5
    assert np.array_equal([each.pixels for each in found], [each.pixels for each in expected])
    assert np.allclose(
        [(each.start, each.end) for each in found], [(each.start, each.end) for each in expected]
    )


def test_video_mme_is_read_by_duration_from_its_table_or_its_nested_json(video_mme, tmp_path):
    suffixes = {"short": "mp4", "medium": "mkv", "long": "mp4"}
    expected = [
        (
            f"{duration}/{n}",
            f"{name}.{suffixes[duration]}",
            f"Which colour comes {word}?",
            COLOURS,
            number + n,
        )
        for number, (duration, name) in enumerate(VIDEO_IDS.items())
        for n, word in enumerate(("first", "last"))
    ]
    assert describe(read_questions([str(video_mme)])) == expected
    assert describe(read_questions([str(video_mme / "videomme/*.parquet")])) == expected

    rows = video_mme_rows()
    for duration, options in (("duration", "options"), ("duration_category", "choices")):  # later, and first
        nested = [
            {
                **{"video_id": first["video_id"], duration: first["duration"], "url": first["url"]},
                "questions": [
                    {"question": each["question"], options: each["options"], "answer": each["answer"]}
                    for each in (first, second)
                ],
            }
            for first, second in zip(rows[::2], rows[1::2], strict=True)
        ]
        (tmp_path / "nested.json").write_text(json.dumps(nested, indent=4))
        assert describe(read_questions([str(tmp_path / "nested.json")], [video_mme])) == expected


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        (["B. A", "A. B"], "A", (["B", "A"], 0)),
        (["(A) Yes", "(B) No"], "(b)", (["Yes", "No"], 1)),
        (["A.1", "B. 1", "C. 2"], "A", (["1", "1", "2"], 0)),
        (["A. Yes", "B. No"], "B. No", (["Yes", "No"], 1)),
        (["J. Austen", "Homer"], "J. Austen", (["J. Austen", "Homer"], 0)),
        (["A. Yes", "B. No"], "C", "not one of its letters, A to B"),
        (["A. Yes", "B. No"], 1, "not one of its letters"),
    ],
)
def test_lettered_options_as_people_write_them(tmp_path, options, answer, expected):
    (path := tmp_path / "own.json").write_text(
        json.dumps({"content": "?", "options": options, "answer": answer})
    )
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read_questions([str(path)])
    else:
        [question] = read_questions([str(path)])
        assert (question.options, question.option) == expected


def test_each_benchmark_is_asked_in_its_own_words(mvbench, video_mme):
    asked, reply = write_prompt(read_questions([str(mvbench)])[0])
    assert asked.startswith("Carefully watch the video and pay attention") and reply == "Best option:("
    assert asked.endswith(
        "addresses the question.\nQuestion: Which colour?\nOptions:\n"
        "(A) Red.\n(B) Green.\n(C) Blue.\n(D) Grey.\n"
        "Only give the best option."
    )
    assert write_prompt(read_questions([str(video_mme)])[0]) == (
        "Select the best answer to the following multiple-choice question based on the video. Respond with "
        "only the letter (A, B, C, or D) of the correct option.\nWhich colour comes first?\n"
        "A. Red.\nB. Green.\n"
        "C. Blue.\nD. Grey.\nThe best answer is:",
        "",
    )


def test_the_letter_of_a_reply():
    replies = {
        **{"C": 2, " B.": 1, "A) Ate the medicine.": 0, "d) grey": 3, "b": 1, "(D)": 3, "**B**": 1},
        **{"The best answer is C. A cat.": 2, "Answer: C": 2, "I think D": 3},
        **dict.fromkeys(("", "E", "a cat", "Blue.", "Cannot tell")),
    }
    assert {reply: extract_choice(reply, 4) for reply in replies} == replies
    for reply, choice in replies.items():  # Generation may stop early only where that changes nothing.
        beginnings = [reply[:end] for end in range(len(reply) + 1) if is_decided(reply[:end], 4)]
        assert all(extract_choice(each, 4) == choice for each in beginnings)
    assert is_decided("A)", 4) and not is_decided("(", 26)


def test_a_benchmark_is_staged_archive_by_archive_and_then_read_offline(hub, mvbench, video_mme, monkeypatch):
    files = hub.commits["lmms-lab/Video-MME"]["main"][1]
    whole, files["videos_chunked_02.zip"] = files["videos_chunked_02.zip"], b"PK damaged"
    [download] = benchmark_downloads("lmms-lab/Video-MME")
    with pytest.raises(UserError, match=r"videos_chunked_02\.zip is damaged"):
        download.stage()
    assert not download.is_staged()
    files["videos_chunked_02.zip"] = whole
    hub.publish("lmms-lab/Video-MME", {})  # A later commit changes nothing.
    hub.log.clear()
    download.stage()
    assert hub.downloaded() == {"videos_chunked_02.zip"}
    read_questions(["opengvlab/mvbench"])
    assert not list(cache_folder("benchmarks").rglob("*.zip"))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name, copy in (("OpenGVLab/MVBench", mvbench), ("lmms-lab/Video-MME", video_mme)):
        assert describe(read_questions([name])) == describe(read_questions([str(copy)]))


def test_staging_waits_for_another_job_and_writes_nothing_outside_its_folder(hub, tmp_path, monkeypatch):
    files = video_mme_files() | {
        "videos_chunked_03.zip": archive({f"{tmp_path}/out.mp4": b"x", "../out.mp4": b"x"})
    }
    hub.publish("lmms-lab/Video-MME", files)
    [download] = benchmark_downloads("lmms-lab/Video-MME")
    folder, is_held, is_waiting = (
        cache_folder("benchmarks") / "Video-MME",
        threading.Event(),
        threading.Event(),
    )

    def hold():
        with lock_folder(folder):
            is_held.set()
            is_waiting.wait(30)

    monkeypatch.setattr(
        "trapezia.eval.choice.staging.time", type("Clock", (), {"sleep": lambda _: is_waiting.set()})
    )
    threading.Thread(target=hold).start()
    is_held.wait()
    download.stage()
    assert is_waiting.is_set() and download.is_staged()
    assert all(path.is_relative_to(folder) for path in tmp_path.rglob("out.mp4"))
