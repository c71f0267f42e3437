"""Tiny made-up benchmarks, in the layouts in which the hub holds MVBench and Video-MME."""

import io
import json
import zipfile

import av
import pyarrow as pa
import pyarrow.parquet as pq

from support.media_files import Writer, noise

COLOURS = ["Red.", "Green.", "Blue.", "Grey."]
VIDEO_IDS = {"short": "-fJv93_CGo8", "medium": "N1cdUjctpG8", "long": "HIjX8OPuf-w"}


def video(seed, container="mp4"):
    """Four frames of noise, at 2 fps."""
    file = io.BytesIO()
    frames = [noise(10 * seed + number, 16, 16) for number in range(4)]
    with av.open(file, "w", container) as opened:
        writer = Writer(opened)
        writer.video(frames, fps=2, codec="mpeg4", layout="yuv420p")
        opened.mux(writer.packets)
    return file.getvalue()


def image(pixels):
    encoder = av.CodecContext.create("png", "w")
    (encoder.height, encoder.width), encoder.pix_fmt = pixels.shape[:2], "rgb24"
    return b"".join(
        map(bytes, encoder.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")) + encoder.encode())
    )


def archive(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as opened:
        for name, content in files.items():
            opened.writestr(name, content)
    return packed.getvalue()


def mvbench_files():
    """Five questions of three tasks, and one of the task whose videos are not distributed."""

    def question(clip, answer, **more):
        asked = {"question": "Which colour?", "candidates": COLOURS, "answer": COLOURS[answer]}
        return {"video": clip, **asked, **more}

    bounds = {"start": 0.5, "end": 9.0, "accurate_start": 1, "accurate_end": 1.5}
    tasks = {
        "action_sequence": [question("5W1Z7.mp4", 0, **bounds), question("K9UXS.mp4", 1, **bounds)],
        "episodic_reasoning": [question("castle_s07e04_seg02_clip_14", 2, start=0.4, end=1.5, fps=3)],
        "fine_grained_pose": [question("S001C001P001R001A001_rgb.avi", 0)],
        "object_existence": [
            question("video_10009.mp4", 3),
            question("video_10009.mp4", 0, question="Next?"),
        ],
    }
    frames = "tvqa/frames_fps3_hq/castle_s07e04_seg02_clip_14"
    return {
        "README.md": b"",
        **{f"json/{task}.json": json.dumps(rows, indent=4).encode() for task, rows in tasks.items()},
        "video/MVBench_videos_ntu.txt": b"S001C001P001R001A001_rgb.avi\n",
        "video/star.zip": archive({"star/Charades_v1_480/5W1Z7.mp4": video(0)}),
        "video/data0613.zip": archive({"data0613/star/Charades_v1_480/K9UXS.mp4": video(1)}),
        "video/clevrer.zip": archive({"clevrer/video_validation/video_10009.mp4": video(2)}),
        "video/tvqa.zip": archive({f"{frames}/{n:05d}.jpg": image(noise(n, 16, 16)) for n in range(1, 7)}),
    }


def video_mme_rows():
    """Two questions about each of three videos."""
    return [
        {
            "video_id": f"00{number + 1}",
            "duration": duration,
            "domain": "Knowledge",
            "sub_category": "Geography",
            "url": f"https://www.youtube.com/watch?v={name}",
            "videoID": name,
            "question_id": f"00{number + 1}-{place + 1}",
            "task_type": "Attribute Perception",
            "question": f"Which colour comes {word}?",
            "options": [f"{letter}. {colour}" for letter, colour in zip("ABCD", COLOURS, strict=True)],
            "answer": "ABCD"[number + place],
        }
        for number, (duration, name) in enumerate(VIDEO_IDS.items())
        for place, word in enumerate(("first", "last"))
    ]


def video_mme_files():
    table = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(video_mme_rows()), table)
    short, medium, long = VIDEO_IDS.values()
    return {
        "videomme/test-00000-of-00001.parquet": table.getvalue(),
        "subtitle.zip": archive({f"subtitle/{short}.srt": b""}),
        "videos_chunked_01.zip": archive({f"data/{short}.mp4": video(3), f"data/{long}.mp4": video(4)}),
        "videos_chunked_02.zip": archive({f"data/{medium}.mkv": video(5, "matroska")}),
    }


def write_download(folder, files, unzip=True):
    """Write what `hf download --local-dir` would, and unzip each archive where it lies."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if unzip and path.suffix == ".zip":
            with zipfile.ZipFile(path) as opened:
                opened.extractall(path.parent)
    return folder
