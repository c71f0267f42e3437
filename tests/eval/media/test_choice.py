"""`eval choice`, against plain forward passes over each whole candidate."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from support.tiny_checkpoints import tiny_checkpoint, write_rows
from trapezia.cli.main import parse
from trapezia.data.media.encoding import Encoder
from trapezia.data.media.parts import MediaPart
from trapezia.eval import media as lazy_clips
from trapezia.eval.choice.evaluator import CHOICE, ChoiceOptions
from trapezia.eval.choice.questions import read_questions
from trapezia.eval.results import read_result
from trapezia.models.language_model import LanguageModel

CANDIDATES = ["the", "a wooden boat", "seven apples by the river.", "a wooden gate"]


def question(video="0.mkv", answer=1, **more):
    return {
        "video": video,
        "question": "What is it?",
        "candidates": CANDIDATES,
        "answer": CANDIDATES[answer],
        **more,
    }


def records(outcome):
    return read_result(Path(outcome.json["folder"])).records


def assert_differ_alike(found, expected):
    """The tokens that all candidates share add the same to each."""
    assert np.array(found) - found[0] == pytest.approx(np.array(expected) - expected[0], abs=2e-4)


@pytest.fixture
def benchmark(clips, tmp_path):
    """As MVBench lays itself out."""
    shutil.copytree(clips, tmp_path / "video/star/Charades_v1_480")
    shutil.copytree(clips, tmp_path / "video/vlnqa/left")
    (tmp_path / "json").mkdir()
    tasks = {
        "action_sequence": [question(f"{n % 3}.mkv", n, start=0.5, end=1.5) for n in range(4)],
        "egocentric_navigation": [question(f"left/{n}.mkv", n) for n in range(3)],
    }
    for task, rows in tasks.items():
        (tmp_path / "json" / f"{task}.json").write_text(json.dumps(rows, indent=1))
    return "--data", tmp_path / "json", "--clips", tmp_path / "video"


def test_mvbench_is_scored_by_the_likelihood_of_each_whole_candidate(
    cli, checkpoint, clips, benchmark, monkeypatch
):
    monkeypatch.setattr("trapezia.eval.subject.ENDINGS_AT_ONCE", 2)
    outcome = cli("eval", "choice", checkpoint.folder, *benchmark, "--json")
    parts = [MediaPart("video", clips / f"{n % 3}.mkv", 0.5, 1.5) for n in range(4)]
    parts += [MediaPart("video", clips / f"{n}.mkv") for n in range(3)]
    right = []
    for record, part, answer in zip(records(outcome), parts, (0, 1, 2, 3, 0, 1, 2), strict=True):
        texts = [f"Question: What is it?\nAnswer: {candidate}" for candidate in CANDIDATES]
        expected = [checkpoint.text_nll(checkpoint.encoded([part, text])) for text in texts]
        assert_differ_alike(record["nll"], expected)
        right.append(np.argmin(expected) == answer)
    assert outcome.json["overall"]["acc"] == pytest.approx(np.mean(right))
    assert {task: found["acc"] for task, found in outcome.json["tasks"].items()} == pytest.approx(
        {"action_sequence": np.mean(right[:4]), "egocentric_navigation": np.mean(right[4:])}
    )


def test_a_content_list_may_end_in_a_clip_or_in_text(cli, checkpoint, clips, tmp_path):
    video, audio = MediaPart("video", clips / "1.mkv"), MediaPart("audio", clips / "tone.wav")
    listed = [
        {"type": "text", "text": "The miller"},
        {"type": "video", "path": "1.mkv"},
        {"audio": "tone.wav"},
    ]
    rows = [
        {"content": each, "candidates": CANDIDATES, "answer": "the"} for each in (listed, [*listed, "finds"])
    ]
    file = write_rows(tmp_path / "own.jsonl", rows)
    bare, worded = records(
        cli("eval", "choice", checkpoint.folder, "--data", file, "--clips", clips, "--json")
    )
    for record, before in ((bare, ""), (worded, "finds ")):
        documents = [checkpoint.encoded(["The miller", video, audio, before + each]) for each in CANDIDATES]
        assert_differ_alike(record["nll"], list(map(checkpoint.text_nll, documents)))


def test_a_clip_is_decoded_and_read_once_for_all_candidates(cli, checkpoint, clips, tmp_path, monkeypatch):
    decoded, read, encode, embed = [], [], Encoder.encode, LanguageModel.embed
    lazy_clips._encode.cache_clear()
    monkeypatch.setattr(Encoder, "encode", lambda *given: decoded.append(1) or encode(*given))
    monkeypatch.setattr(LanguageModel, "embed", lambda *given: read.append(given[2]) or embed(*given))
    file = write_rows(tmp_path / "task.jsonl", [question(str(clips / "0.mkv"), answer) for answer in (0, 1)])
    assert cli("eval", "choice", checkpoint.folder, "--data", file).status == 0
    assert (len(decoded), sum(media is not None for media in read)) == (1, 2)


def test_the_control_gives_each_question_another_clip(cli, checkpoint, clips, tmp_path):
    file = write_rows(tmp_path / "task.jsonl", [question(str(clips / f"{n}.mkv")) for n in range(2)])
    outcome = cli("eval", "choice", checkpoint.folder, "--data", file, "--shuffle_media", "--json")
    first, second = records(outcome)
    assert first["nll"] != second["nll"]
    assert (first["shuffled_nll"], second["shuffled_nll"]) == (second["nll"], first["nll"])
    assert outcome.json["overall"]["gain"] == 0


def test_answers_that_are_all_right_still_have_an_interval(cli, checkpoint, clips, tmp_path):
    rows = [question(str(clips / f"{n}.mkv"), 0, candidates=["the", "Q" * 30, "the"]) for n in range(3)]
    file = write_rows(tmp_path / "task.jsonl", rows)
    overall = cli("eval", "choice", checkpoint.folder, "--data", file, "--json").json["overall"]
    assert (overall["acc"], overall["chance"]) == (1, 0.5)
    assert overall["intervals"]["acc"] == pytest.approx(list(binomtest(3, 3).proportion_ci()))


def test_ranks_share_the_work_and_a_finished_result_is_kept(cli, checkpoint, benchmark, monkeypatch):
    words = "eval", "choice", checkpoint.folder, *benchmark, "--batch_size=2", "--json"
    alone = records(cli(*words, "--out=alone"))
    with monkeypatch.context() as second_rank:
        for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
            second_rank.setenv(name, value)
        second_rank.setattr("trapezia.eval.evaluate._share_node", lambda: None)
        assert cli(*words).status == 0
    rest = cli(*words)
    assert "Continuing from 3 of 7" in rest.err
    assert records(rest) == alone
    assert "already finished" in cli(*words).err


def test_models_with_different_budgets_are_paired_in_a_comparison(
    cli, checkpoint, media_checkpoint, benchmark, tmp_path
):
    other = media_checkpoint(tmp_path / "other", 1, replace(checkpoint.encoder.recipe, picture_tokens=2))
    for name, model in (("a", checkpoint), ("b", other)):
        assert cli("eval", "choice", model.folder, *benchmark, "--out", f"{name}/choice").status == 0
    shown = cli("compare", "a", "b").out
    assert "Multiple choice" in shown and "clips" in shown and "not paired" not in shown
    assert CHOICE.downloads(ChoiceOptions(data=("json",))) == []


def test_it_is_a_step_of_a_study_with_its_template_as_typed(cli, benchmark, tmp_path):
    flags = {"data": str(benchmark[1]), "clips": [str(benchmark[3])], "template": "{question}"}
    evaluations = {"mvbench": {"command": "eval choice", "shuffle_media": True, **flags}}
    (tmp_path / "study.yaml").write_text(json.dumps({"extends": "tiny", "evaluations": evaluations}))
    outcome = cli("study", "--config=study.yaml", "--out=study", "--dry_run", "--json")
    [command, *_] = (step["command"] for step in outcome.json["steps"] if step["name"].startswith("mvbench"))
    _, parsed = parse(shlex.split(command)[1:])
    assert (parsed.template, parsed.clips, parsed.shuffle_media) == ("{question}", flags["clips"], True)


def test_a_text_model_answers_questions_without_media_only(cli, clips, tmp_path):
    text = tiny_checkpoint(tmp_path / "text")
    plain = write_rows(tmp_path / "plain.jsonl", [{**question(None), "content": "The captain"}])
    assert cli("eval", "choice", text.folder, "--data", plain).status == 0
    file = write_rows(tmp_path / "task.jsonl", [question(str(clips / "0.mkv"))])
    assert "trained on text alone" in cli("eval", "choice", text.folder, "--data", file).error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"video": "9.mkv"}, "9.mkv is not in"),
        ({"video": "https://example.org/0.mkv"}, "is a URL"),
        ({"video": "frames"}, "give their rate as `fps`"),
        ({"video": "cut.mkv"}, "cut.mkv"),
        ({"video": None}, "no video, image, audio or content"),
        ({"question": " "}, "it has no question"),
        ({"answer": "B"}, "not a letter or an index"),
        ({"candidates": "the"}, "needs a list of candidates"),
        ({"candidates": ["the", "the"]}, "1 different candidates"),
        ({"candidates": ["the", None]}, "candidate is None"),
        ({"start": 2, "end": 1}, "must be after its start"),
    ],
)
def test_a_bad_question_is_named_with_its_line(cli, checkpoint, clips, tmp_path, change, message):
    (tmp_path / "frames").mkdir()
    (tmp_path / "cut.mkv").write_bytes((clips / "0.mkv").read_bytes()[:200])
    file = write_rows(tmp_path / "task.jsonl", [question(), question() | change])
    error = cli("eval", "choice", checkpoint.folder, "--data", file, "--clips", clips, tmp_path).error
    assert "task.jsonl, line 2: " in error and message in error


def test_questions_are_read_as_people_save_them(clips, tmp_path):
    row = {
        "Video": "0.mkv",
        "Question ": " How many?",
        "candidates": [2, 3, "Four"],
        "ANSWER": "four",
        "end": "0:01",
    }
    path = tmp_path / "Count.JSON"
    path.write_text(
        json.dumps([row, row | {"ANSWER": 3, "task": "other"}], indent=2), "utf-8-sig", newline="\r\n"
    )
    first, second = read_questions([str(path)], [clips], "{question}")
    assert (first.name, first.text, first.candidates, first.answer) == (
        "Count/0",
        "How many?",
        ["2", "3", "Four"],
        2,
    )
    assert first.opening == [MediaPart("video", clips / "0.mkv", None, 1.0)]
    assert (second.name, second.answer) == ("other/0", 1)
