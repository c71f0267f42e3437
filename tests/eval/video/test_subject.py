"""A video model as a subject: its inputs against the real processors', its scores, and its cache."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.manual import example
from support.media_files import write_video
from support.video_models import FAMILIES, SMOLVLM2, build_video_model, tiny_video_model
from trapezia.data.media.sampling import Video
from trapezia.errors import UserError
from trapezia.eval.options import SubjectOptions
from trapezia.eval.video import apply_aperture, count_aliased_pairs
from trapezia.eval.video.options import Compression, VideoOptions
from trapezia.eval.video.subject import open_video_subject

RECORDER = runpy.run_path(str(Path(__file__).with_name("record_processors.py")))
RECORDED = json.loads(RECORDER["RECORD"].read_text())["cases"]
SMALL = VideoOptions(frames=4)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def open_tiny(tiny_folder):
    return lambda family, **options: open_video_subject(
        tiny_folder(family), SubjectOptions(**options), family
    )


@pytest.fixture
def video(tmp_path):
    return Video(write_video(tmp_path / "clip.mkv", RECORDER["make_frames"](4, 56, 84), fps=1))


def make_inputs(subject, video, options, question, answer=""):
    """Gather what a real processor would return."""
    processor = subject.processor
    pixels, layout = processor.prepare_video(video, options)
    text = processor.write_prompt(layout, question) + answer
    ids = torch.tensor([processor.tokenizer.encode(text)])
    return {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        **pixels,
        **processor.describe_inputs(ids, layout),
    }


@pytest.mark.parametrize(("case", "recorded"), [*zip(RECORDER["CASES"], RECORDED, strict=True)])
def test_inputs_are_the_real_processors_bit_for_bit(open_tiny, tmp_path, case, recorded):
    family, (count, rate, height, width), options = case
    path = write_video(tmp_path / "clip.mkv", RECORDER["make_frames"](count, height, width), fps=rate)
    inputs = make_inputs(open_tiny(family), Video(path), VideoOptions(**options), RECORDER["QUESTION"])
    assert {name: RECORDER["digest"](value) for name, value in inputs.items()} == recorded


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_answers_are_those_of_the_whole_model(open_tiny, video, family):
    subject, options = open_tiny(family), replace(SMALL, max_pixels=None if family == "smolvlm" else 56 * 84)
    model = build_video_model(family)  # with the weights that the folder was given
    prompt, answers = subject.make_prompt(video, "Which?", options), ["A", "the river turns", "the stone"]
    inputs, expected = make_inputs(subject, video, options, "Which?"), []
    with apply_aperture(model, 0.25):
        for answer in answers:
            whole = make_inputs(subject, video, options, "Which?", " " * (family == "smolvlm") + answer)
            labels = whole["input_ids"].clone()
            labels[:, : inputs["input_ids"].shape[1]] = -100
            expected.append((model(**whole, labels=labels).loss * (labels != -100).sum()).item())
        generated = model.generate(**inputs, max_new_tokens=4, do_sample=False, eos_token_id=None)
    assert subject.score_answers(prompt, answers, Compression(0.25)) == pytest.approx(expected, abs=1e-3)
    tokens = generated[0, -4:].tolist()
    assert subject.generate_tokens(prompt, Compression(0.25), 4) == tokens
    assert (
        replace(subject, stop_tokens=frozenset(tokens[:1])).generate_tokens(prompt, Compression(0.25), 4)
        == tokens[:1]
    )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_5_omni"])
def test_a_folder_in_the_older_form_in_which_qwen_is_released(
    open_tiny, tiny_folder, tmp_path, video, family
):
    """Qwen2.5-VL has a flat config and, at 3B, a tied head. Qwen2.5-Omni has a talker, which is not read."""
    expected, folder = open_tiny(family), shutil.copytree(tiny_folder(family), tmp_path / "released")
    weights = {
        name.removeprefix("model.").replace("language_model.", "model."): tensor.clone()
        for name, tensor in expected.model.state_dict().items()
    }
    config = json.loads((folder / "config.json").read_text())
    own = config.get("thinker_config", config)
    rope = (text := own["text_config"]).pop("rope_parameters")
    text |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"mrope_section": rope["mrope_section"]}}
    del text["layer_types"]
    if family == "qwen2_5_vl":
        text["rope_scaling"]["type"] = "mrope"
        config = config.pop("text_config") | config | {"tie_word_embeddings": True}
        expected.model.lm_head.weight = expected.model.get_input_embeddings().weight
        del weights["lm_head.weight"]
    else:
        text["rope_scaling"] |= {"rope_type": "default", "type": "default"}
        config["enable_audio_output"] = own["_attn_implementation_autoset"] = True
        weights = {f"thinker.{name}": tensor for name, tensor in weights.items()}
        weights["talker.model.norm.weight"] = torch.zeros(32)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")

    options = replace(SMALL, max_pixels=56 * 84)
    scores = [
        each.score_answers(each.make_prompt(video, "Which?", options), ["the river"], Compression(0.25))
        for each in (expected, open_video_subject(folder, SubjectOptions(), family))
    ]
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)
    assert count_aliased_pairs(folder, 2) == count_aliased_pairs(expected.model.config, 2)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_a_reversed_clip_is_the_clip_written_backwards(open_tiny, tmp_path, video, family):
    subject = open_tiny(family)
    backwards = write_video(tmp_path / "backwards.mkv", RECORDER["make_frames"](4, 56, 84)[::-1], fps=1)
    plain, flipped, written = (
        subject.make_prompt(each, "Which?", SMALL)
        for each in (video, replace(video, reverse=True), Video(backwards))
    )
    assert plain.text == flipped.text == written.text
    assert torch.equal(flipped.clip.features, written.clip.features)
    assert not torch.equal(flipped.clip.features, plain.clip.features)


def test_features_are_cached_by_all_that_they_depend_on(
    open_tiny, tiny_folder, tmp_path, video, feature_cache
):
    def is_cached(video=video, options=SMALL, folder=tiny_folder("smolvlm"), **loading):  # noqa: B008
        subject, calls = open_video_subject(folder, SubjectOptions(**loading), "tiny"), []
        subject.model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
        prompts.append(subject.make_prompt(video, "Which?", options))
        return not calls

    prompts = []
    assert not is_cached()
    assert is_cached(Video(shutil.copy(video.path, tmp_path / "copy.mkv")), replace(SMALL, keep=("0.5",)))
    assert torch.equal(prompts[0].clip.features, prompts[1].clip.features)
    assert prompts[0].text == prompts[1].text
    [stored] = feature_cache.iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert not is_cached()

    assert not is_cached(replace(video, start=1))
    assert not is_cached(options=VideoOptions(frames=2))
    assert not is_cached(precision="bf16")
    assert not is_cached(folder=tiny_video_model(tmp_path / "retrained", seed=1))
    settings = shutil.copytree(tiny_folder("smolvlm"), tmp_path / "edited") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.4] * 3}))
    assert not is_cached(folder=settings.parent)
    write_video(video.path, RECORDER["make_frames"](4, 56, 84) // 2, fps=1)
    assert not is_cached()


def test_the_cache_keeps_to_its_size_and_is_not_needed(open_tiny, video, feature_cache, capfd):
    subject, clips = open_tiny("smolvlm"), [replace(video, start=start, end=start + 1) for start in range(4)]
    subject.make_prompt(video, "", replace(SMALL, cache_gb=0))
    assert not feature_cache.exists()
    options, names = replace(SMALL, cache_gb=7e-6), []  # room for three clips of 2 KB
    for clip in clips[:3]:
        subject.make_prompt(clip, "", options)
        names += {path.name for path in feature_cache.iterdir()} - set(names)
    open_tiny("smolvlm").make_prompt(clips[0], "", options)
    subject.make_prompt(clips[3], "", options)
    assert [(feature_cache / name).exists() for name in names] == [True, False, True]

    shutil.rmtree(feature_cache)
    feature_cache.touch()
    assert subject.make_prompt(video, "", SMALL).visual_tokens == 64
    assert "cannot be written" in capfd.readouterr().err


def test_prompts_that_cannot_be_read_are_refused(open_tiny, video):
    subject = open_tiny("smolvlm")
    for text, message in ("What is <image>?", "holds <image> as text"), ("xq" * 2000, "fewer --frames"):
        with pytest.raises(UserError, match=message):
            subject.score_answers(subject.make_prompt(video, text, SMALL), ["A"], None)
    assert np.isfinite(subject.score_answers(subject.make_prompt(video, "<video>", SMALL), ["A"], None)).all()

    subject.model.model.vision_model.register_forward_pre_hook(lambda *_: pytest.fail("The tower ran."))
    with pytest.raises(UserError, match="fewer --frames"):
        replace(subject, max_length=40).make_prompt(video, "", VideoOptions(frames=3))


def test_the_manuals_example(tiny_folder):
    write_video(Path("frog.mkv"), RECORDER["make_frames"](4, 56, 84), fps=1)
    names = {}
    code = example("ask_about_a_clip.py").replace(SMOLVLM2, str(tiny_folder("smolvlm")))
    exec(code.replace(".mp4", ".mkv"), names)
    assert names["prompt"].visual_tokens == 2 * 16 and names["losses"].shape == (2,)
