"""`eval fidelity`, against transformers' own `generate` and `forward` under the wrapper."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy import stats

from support.media_files import noise, tone, write_sound, write_video, writing
from support.pretrained import tiny_pretrained
from support.tiny_checkpoints import tiny_checkpoint
from support.video_models import FAMILIES, SMOLVLM2
from trapezia.data.media.sampling import Video
from trapezia.eval.evaluate import evaluate
from trapezia.eval.options import SubjectOptions
from trapezia.eval.pretrained import locate_checkpoint
from trapezia.eval.results import read_result
from trapezia.eval.video import apply_aperture
from trapezia.eval.video.fidelity import FIDELITY
from trapezia.eval.video.options import Compression, VideoOptions
from trapezia.eval.video.processors import SmolVLMProcessor
from trapezia.eval.video.subject import open_video_subject


@pytest.fixture
def clips(tmp_path):
    """Three videos, a copy of one, audio, an image and a note."""
    (folder := tmp_path / "clips").mkdir()
    for clip in range(3):
        write_video(folder / f"{clip}.mkv", [noise(9 * clip + frame, 56, 84) for frame in range(4)], fps=1)
    shutil.copy(folder / "0.mkv", folder / "copy.MKV")
    write_sound(folder / "speech.wav", tone(0.1))
    with writing(folder / "photo.png", "image2") as writer:
        writer.video([noise()], codec="png", layout="rgb24")
    (folder / "notes.txt").write_text("filmed on a Tuesday")
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_the_figures(cli, tiny_folder, clips, tmp_path, family):
    size = {} if family == "smolvlm" else {"max_pixels": 56 * 84}
    words = "--data", clips, "--frames", 4, "--caption_tokens", 3, *(f"--{k}={v}" for k, v in size.items())
    words += "--keep", "1", "0.250", "--readouts", "exact", "centre", "--out", "out", "--json"
    found = cli("eval", "fidelity", tiny_folder(family), *words).json
    assert found["clips"] == 3
    assert [*found["kl"]] == ["exact", "centre"] and [*found["kl"]["centre"]] == ["1", "0.250"]
    assert all(
        found["kl"][readout]["1"] < 1e-5 and found["agreement"][readout]["1"] == 1 for readout in found["kl"]
    )
    costs = found["costs"]
    assert costs["0.250"]["visual_tokens"] == costs["uncompressed"]["visual_tokens"] / 4
    assert all(each["peak_bytes"] > 0 and each["decoder_seconds"] > 0 for each in costs.values())
    assert family != "smolvlm" or costs["0.250"]["peak_bytes"] < costs["1"]["peak_bytes"]

    subject, kl, same = open_video_subject(tiny_folder(family), SubjectOptions(), family), [], []
    model, processor = subject.model, subject.processor
    for clip in range(3):
        pixels, layout = processor.prepare_video(Video(clips / f"{clip}.mkv"), VideoOptions(frames=4, **size))

        def make_inputs(ids, pixels=pixels, layout=layout):
            return {
                "input_ids": ids,
                "attention_mask": ids * 0 + 1,
                **pixels,
                **processor.describe_inputs(ids, layout),
            }

        prompt = torch.tensor(
            [processor.tokenizer.encode(processor.write_prompt(layout, "Describe this video."))]
        )
        whole = model.generate(**make_inputs(prompt), max_new_tokens=3, eos_token_id=1)
        predicted = []
        for keep, readout in (1, "exact"), (0.25, "exact"), (0.25, "centre"):
            with torch.no_grad(), apply_aperture(model, keep, readout=readout):
                predicted.append(model(**make_inputs(whole)).logits[0, prompt.shape[1] - 1 : -1].softmax(-1))
        kl.append([stats.entropy(predicted[0], each, axis=1).mean() for each in predicted[1:]])
        same.append((predicted[0].argmax(1) == predicted[1].argmax(1)).float().mean())
    exact, centre = np.array(kl).T
    assert found["kl"]["exact"]["0.250"] == pytest.approx(exact.mean(), rel=1e-3)
    assert found["agreement"]["exact"]["0.250"] == pytest.approx(np.mean(same))
    high = stats.ttest_1samp(exact, 0).confidence_interval().high
    assert found["intervals"]["kl"]["exact"]["0.250"][1] == pytest.approx(high, rel=1e-3)
    [difference], paired = found["differences"], stats.ttest_rel(centre, exact)
    assert [difference["low"], difference["high"]] == pytest.approx(paired.confidence_interval(), abs=1e-4)
    assert [record["clip"] for record in read_result(tmp_path / "out").records] == [
        str(clips / f"{clip}.mkv") for clip in range(3)
    ]


def test_a_file_a_glob_and_the_shells_expansion_of_it(cli, tiny_folder, clips):
    (clips / "notes.txt").unlink()
    words = "eval", "fidelity", tiny_folder("smolvlm"), "--frames=1", "--caption_tokens=1", "--json"
    one, quoted, expanded = (
        cli(*words, "--keep", "1.0", ".5", "--data", *data).json
        for data in ([clips / "1.mkv"], [clips / "*"], clips.iterdir())
    )
    assert (one["clips"], quoted["clips"]) == (1, 3) and quoted == expanded
    assert [*one["kl"]["exact"]] == ["1.0", ".5"] and one["intervals"]["kl"]["exact"][".5"] is None


def test_the_times_of_one_device_do_not_pass_for_anothers(tiny_folder, clips, monkeypatch):
    subject = open_video_subject(tiny_folder("smolvlm"), SubjectOptions(), "tiny")
    options = FIDELITY.options(data=(str(clips),))
    protocols = [FIDELITY.job(options, subject).protocol]
    monkeypatch.setattr(type(subject.model), "device", torch.device("cuda"))
    for name in "A100", "H100":
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _device, name=name: name)
        protocols.append(FIDELITY.job(options, subject).protocol)
    assert [each["device"] for each in protocols] == ["cpu", "A100", "H100"]


def test_it_continues_where_it_stopped(tiny_folder, clips, monkeypatch):
    prepare, read = SmolVLMProcessor.prepare_video, []

    def stop_at_the_third(processor, video, options):
        read.append(video.path.name)
        if len(read) == 3:
            raise KeyboardInterrupt
        return prepare(processor, video, options)

    monkeypatch.setattr(SmolVLMProcessor, "prepare_video", stop_at_the_third)
    flags = {"data": clips, "keep": [0.5], "readouts": "exact", "caption_tokens": 1, "cache_gb": 0}
    with pytest.raises(KeyboardInterrupt):
        evaluate("fidelity", tiny_folder("smolvlm"), **flags)
    assert evaluate("fidelity", tiny_folder("smolvlm"), **flags).summary["kl"]["exact"]["0.5"] > 0
    assert read == ["0.mkv", "1.mkv", "2.mkv", "2.mkv"]


def test_a_folder_of_frames_is_a_clip_once_it_has_a_rate(cli, tiny_folder, clips, tmp_path):
    (frames := tmp_path / "frames").mkdir()
    for number in range(4):
        shutil.copy(clips / "photo.png", frames / f"{number}.png")
    words = "eval", "fidelity", tiny_folder("smolvlm"), "--data", frames, "--keep=1", "--caption_tokens=1"
    assert "--frame_rate" in cli(*words).error
    found = cli(*words, "--frame_rate", 2, "--json").json
    assert (found["clips"], found["costs"]["1"]["visual_tokens"]) == (1, 2 * 16)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--data clips --keep 25", "--keep has 25"),
        ("--data clips --keep 0.5 1/2", "each only once"),
        ("--data clips --readouts width_feature", "needs trained weights"),
        ("--data clips --max_pixels 1000", "Leave --max_pixels out"),
        ("--data clips/speech.wav", "is audio, and not a video"),
        ("--data clips/notes.txt", "cannot be decoded"),
        ("--data nowhere", "holds no file"),
    ],
)
def test_mistakes(cli, tiny_folder, clips, words, message):
    assert message in cli("eval", "fidelity", tiny_folder("smolvlm"), *words.split()).error


def test_other_models_are_refused(cli, clips, tmp_path):
    (images := tmp_path / "idefics").mkdir()
    (images / "config.json").write_text(json.dumps({"model_type": "idefics3"}))
    tiny_checkpoint(tmp_path / "own")
    tiny_pretrained(tmp_path / "text")
    for name, message in (
        ("own", "trapezia's own"),
        ("text", "is a gpt2 model"),
        ("idefics", "no video processor"),
    ):
        assert message in cli("eval", "fidelity", name, "--data", clips).error


@pytest.mark.slow
@torch.no_grad()
def test_the_real_smolvlm2(shared):
    """One frame, since the vision tower takes seconds for each."""
    subject = open_video_subject(locate_checkpoint(SMOLVLM2), SubjectOptions(), SMOLVLM2)
    video = Video(shared / "data/media/frog.mp4", start=3, end=4)
    prompt = subject.make_prompt(video, "What animal is this?", VideoOptions(frames=1), "It is a")
    caption = subject.generate_tokens(prompt, None, 3)
    assert "frog" in subject.detokenise(caption)
    expected = subject.predict_tokens(prompt, caption)
    for readout in "exact", "centre":
        with apply_aperture(subject.model, 1, readout=readout):
            found = subject.predict_tokens(prompt, caption)
        assert (found - expected).abs().max() < 1e-4
        assert (expected.exp() * (expected - found)).sum(1).max() < 1e-5

    cached = subject.generate_tokens(prompt, Compression(0.25), 3)
    with apply_aperture(subject.model, 0.25):
        assert subject.predict_tokens(prompt, cached).argmax(1).tolist() == cached
