"""`eval choice` on a pretrained video model, and the report on its readouts."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from support.media_files import noise, write_video
from support.tiny_checkpoints import write_rows
from support.video_benchmarks import COLOURS, mvbench_files, video_mme_files, write_download
from support.video_models import tiny_video_model
from trapezia.eval.choice.letters import write_prompt
from trapezia.eval.choice.questions import read_questions
from trapezia.eval.evaluate import evaluate
from trapezia.eval.results import read_result, write_result
from trapezia.eval.video.processors import QwenProcessor
from trapezia.eval.video.subject import VideoSubject

FLAGS = {"frames": 4, "cache_gb": 0, "keep": ["1", "1/4"], "readouts": ["exact", "index"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_video_model(tmp_path_factory.mktemp("omni"), "qwen2_5_omni")


@pytest.fixture(scope="module")
def mirrored(model, tmp_path_factory):
    """The result, by likelihood and with both controls, of a question on a clip and on its reverse."""
    folder, frames = tmp_path_factory.mktemp("mirrored"), [noise(seed, 56, 56) for seed in range(4)]
    asked = {"question": "Which colour?", "candidates": COLOURS, "answer": "Red."}
    for name, own in (("forth.mkv", frames), ("back.mkv", frames[::-1])):
        write_video(folder / name, own, fps=2)
    data = write_rows(folder / "own.jsonl", [asked | {"video": name} for name in ("forth.mkv", "back.mkv")])
    controls = {"reverse": True, "shuffle_media": True, "protocol": "likelihood"}
    return evaluate("choice", model, data=str(data), out=folder / "result", **controls, **FLAGS)


def test_the_reversed_clip_is_answered_as_a_file_of_the_reversed_frames(mirrored):
    forth, back = (record["answers"] for record in mirrored.records)
    assert [(each["readout"], each["keep"]) for each in forth] == [
        (None, "1"),
        ("exact", "1/4"),
        ("index", "1/4"),
    ]
    assert len({tuple(each["nll"]) for each in [*forth, *back]}) == 6
    for first, second in zip(forth, back, strict=True):
        assert first["reversed_nll"] == first["shuffled_nll"] == second["nll"]
        is_same = np.argmin(first["nll"]) == np.argmin(second["nll"])
        assert mirrored.summary["same_answer"][first["readout"] or "index"][first["keep"]] == is_same


def test_letters_are_scored_under_each_condition_from_one_reading_of_each_clip(
    cli, model, tmp_path, monkeypatch
):
    prompts, read = set(), []

    def reply(subject, prompt, compression, max_new_tokens, until):
        """A random model names no letter."""
        prompts.add(prompt.text.rpartition("Grey.")[2])
        if prompt.video.reverse:
            return "C) Blue."
        return (
            {"exact": "The best answer is B.", "index": "Nothing."}[compression.readout]
            if compression
            else "C"
        )

    prepare = QwenProcessor.prepare_video
    monkeypatch.setattr(
        QwenProcessor, "prepare_video", lambda *given: read.append(given[1]) or prepare(*given)
    )
    monkeypatch.setattr(VideoSubject, "generate_answer", reply)
    data = write_download(tmp_path / "Video-MME", video_mme_files())
    flags = "--frames=2", "--cache_gb=0", "--keep", 1, 0.25, "--readouts", "exact", "index", "--reverse"
    found = cli("eval", "choice", model, "--data", data, *flags, "--json").json

    assert prompts == {"\nThe best answer is:<|im_end|>\n<|im_start|>assistant\n"}
    assert len(read) == len(set(read)) == 6
    # The answers are A and B for the short video, B and C for the medium one, and C and D for the long one.
    assert found["acc"] == {"exact": {"1": 2 / 6, "0.25": 2 / 6}, "index": {"1": 2 / 6, "0.25": 0}}
    by_duration = {task: own["acc"] for task, own in found["details"]["exact"]["0.25"]["tasks"].items()}
    assert by_duration == {"short": 0.5, "medium": 0.5, "long": 0}
    assert found["unanswered"]["index"] == {"1": 0, "0.25": 1}
    assert found["same_answer"]["exact"] == {"1": 1, "0.25": 0}
    # Six equal answers about three clips are three units.
    bounds = found["details"]["exact"]["1"]["overall"]["intervals"]["same_answer"]
    assert bounds == pytest.approx([0.025 ** (1 / 3), 1], rel=1e-12)
    assert found["scope"] == "Video-MME"


def test_a_checkpoint_replies_to_lettered_options_when_asked(cli, checkpoint, tmp_path):
    data = write_download(tmp_path / "MVBench", mvbench_files())
    outcome = cli(
        "eval", "choice", checkpoint.folder, "--data", data, "--protocol=letters", "--limit=1", "--json"
    )
    records = read_result(Path(outcome.json["folder"])).records
    [question] = (each for each in read_questions([str(data)], limit=1) if each.task == "episodic_reasoning")
    prompt = "\n".join(write_prompt(question))
    logits, _ = checkpoint.logits(checkpoint.encoded([question.clips[0], prompt]))
    first = checkpoint.tokenizer.decode([int(logits[-1, : checkpoint.tokenizer.vocab_size].argmax())])
    assert first and records[1]["reply"].startswith(first)
    assert outcome.json["overall"]["chance"] == 0.25


def test_flags_and_questions_that_a_model_cannot_take_are_refused(cli, model, checkpoint, clips, tmp_path):
    row = {"audio": str(clips / "tone.wav"), "question": "?", "candidates": COLOURS, "answer": "Red."}
    data = "--data", write_rows(tmp_path / "own.jsonl", [row])
    assert (
        "--keep is for a pretrained video"
        in cli("eval", "choice", checkpoint.folder, *data, "--keep=0.5").error
    )
    assert "--template has no effect" in cli("eval", "choice", model, *data, "--template={question}").error
    assert "line 1: a pretrained model takes one video" in cli("eval", "choice", model, *data).error


def test_a_bad_clip_is_refused_before_any_question_is_asked(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(VideoSubject, "make_prompt", lambda *_: pytest.fail("A question was asked."))
    whole = write_video(tmp_path / "whole.mkv", [noise(seed) for seed in range(4)], fps=2).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    first = {"video": "whole.mkv", "question": "?", "candidates": COLOURS, "answer": "Red."}
    for last, message in ({"video": "cut.mkv"}, "cut.mkv is truncated"), ({"start": 3}, "none in the span"):
        data = write_rows(tmp_path / "own.jsonl", [first, first | last, first | {"start": 1}])
        assert message in cli("eval", "choice", model, "--data", data).error


def test_the_report_pairs_readouts_over_clips_and_corrects_across_models(cli, mirrored, tmp_path):
    random, readouts, right = np.random.default_rng(0), [None, "exact", "ppe", "index"], {}
    for model in ("small", "large"):
        right[model] = (random.random((4, 40, 3)) < np.array([0.8, 0.7, 0.7, 0.3])[:, None, None]).astype(
            float
        )
        records = [
            {
                **{"item": f"{clip}/{number}", "task": "moving_count", "clip": str(clip), "answer": 0},
                "answers": [
                    {
                        "readout": name,
                        "keep": "0.25" if name else "1",
                        "acc": own[clip, number],
                        "same_answer": 1,
                    }
                    for name, own in zip(readouts, right[model], strict=True)
                ],
            }
            for clip in range(40)
            for number in range(3)
        ]
        write_result(replace(mirrored, records=records, folder=tmp_path / model / "mvbench"))
    found = cli("aperture", "compare", "small", "large", "--out=report.html", "--json").json

    rows = [row for row in found["contrasts"] if row["family"] == "readouts"]
    tests = [ttest_rel(own[1].mean(1), own[other].mean(1)) for own in right.values() for other in (2, 3)]
    assert [(row["model"], row["against"], row["units"], row["verdict"]) for row in rows] == [
        (model, other, 40, verdict)
        for model in right
        for other, verdict in (("ppe", "unclear"), ("index", "better"))
    ]
    bounds = 100 * np.array([test.confidence_interval() for test in tests])
    assert np.allclose([(row["low"], row["high"]) for row in rows], bounds)
    holm = np.maximum.accumulate(np.sort([test.pvalue for test in tests]) * [4, 3, 2, 1]).clip(max=1)
    assert sorted(row["p_holm"] for row in rows) == pytest.approx(holm)
    [cost] = (row for row in found["contrasts"] if row["model"] == "small" and row["readout"] == "index")
    assert cost["against"] == "uncompressed"
    assert cost["change"] == pytest.approx(100 * (right["small"][3] - right["small"][0]).mean())
    page = Path("report.html").read_text()
    assert all(
        text in page for text in ("Published figures", "65.63", "67.12", "inferred", "compression costs")
    )
    assert "Accuracy, ppe at 0.25" in cli("compare", "small", "large").out
