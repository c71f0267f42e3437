"""The studies of the readouts: their steps, and a short one from real clips to its report."""

import json
from pathlib import Path

import pytest

from support.studies import parse_flags, parse_training
from trapezia.config import flatten_config
from trapezia.files import write_text
from trapezia.readouts import READOUTS
from trapezia.study.config import load_study
from trapezia.study.folder import StudyFolder
from trapezia.study.planning import plan_steps
from trapezia.study.steps import find_due_steps

CLIPS = {"data.clips": ["a b.mp4", "c.mp4"], "data.held_out_clips": "d.mp4"}


@pytest.mark.parametrize(("preset", "clips"), [("aperture-onset", CLIPS), ("aperture-rate", {})])
def test_the_arms_are_the_readouts_and_differ_in_nothing_else(preset, clips):
    study = load_study(preset, {**clips, "seeds": [1]})
    steps = plan_steps(study, StudyFolder(Path("/out")))
    streams, configs = parse_flags(steps[0]), [flatten_config(parse_training(step)) for step in steps[1:9]]
    assert [config["model.readout"] for config in configs] == list(READOUTS)
    varied = {key for config in configs for key in config if config[key] != configs[0][key]}
    assert varied == {"model.readout", "arm", "run_dir"} and configs[0]["data.path"] == "/out/data/train"
    assert [(flags.data, flags.split) for flags in map(parse_flags, steps[9:-1])] == [
        ("/out/data", "test")
    ] * 8
    assert (streams.out, list(streams.clips or [])) == ("/out/data", clips.get("data.clips", []))
    assert steps[-1].command[:2] == ["aperture", "report"]


def test_a_dry_run_writes_job_scripts_and_the_smoke_test_has_its_own_streams(cli, tmp_path):
    words = "study", "--config", "aperture-rate", "--out", tmp_path, "--dry_run", "--json"
    planned = cli(*words, "--set", "arms={exact: {}}", "smoke=true", "--seeds", 1, 2).json
    steps = {step["name"]: step for step in planned["steps"]}
    assert steps["train-exact-seed-2"]["needs"] == ["streams", "smoke-report"]
    assert f"--data {tmp_path}/smoke/data" in steps["smoke-aperture-exact-seed-1"]["command"]
    assert any("aperture streams rate" in Path(script).read_text() for script in planned["scripts"])


@pytest.mark.parametrize(
    "settings", [{}, {"train.data.path": "sets/rate/train"}], ids=["deleted", "never made"]
)
def test_missing_streams_are_made_for_an_evaluation_that_reads_them(tmp_path, settings):
    folder = StudyFolder(tmp_path)
    steps = plan_steps(load_study("aperture-rate", {"arms": {"exact": {}}, "seeds": [1], **settings}), folder)
    write_text(Path(next(step.output for step in steps if step.trains)), "")
    assert [step.name for step in find_due_steps(steps, folder)] == [
        "streams",
        "aperture-exact-seed-1",
        "report",
    ]


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("aperture-onset", [], "in data.clips"),
        ("aperture-onset", ["data.clips=/absent.mp4", "data.held_out_clips=/absent.mp4"], "absent.mp4"),
        ("aperture-onset", ["data.clips=absent/a.mp4", "data.held_out_clips=absent/b.mp4"], "absent/a.mp4"),
        ("aperture-onset", ["data.clips=.", "data.held_out_clips=."], "no file"),
        ("aperture-rate", ["evaluations.aperture.data=validation"], "split: validation"),
        ("aperture-rate", ["data.test_streams=0"], "data.test_streams is 0"),
        ("aperture-rate", ["data.streams=pitch"], "onset, rate"),
        ("tiny", ["data.streams=rate"], "both set"),
        ("tiny", ["data.train_streams=10"], "data.train_streams is for a study with data.streams"),
        ("aperture-rate", ["data.max_tokens=1000"], "data.max_tokens is for text"),
        ("tiny", ["data.clips=a.mp4"], "only data.streams"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cli, tmp_path, preset, settings, message):
    words = "--out", tmp_path / "out", "--set", "arms={exact: {}}", "seeds=1", *settings
    assert message in cli("study", "--config", preset, *words).error
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_exact_beats_index_on_a_held_out_clip_and_both_beat_shuffled_media(cli, shared, tmp_path):
    media = shared / "data/media"
    clips = [str(media / name) for name in ("bottle-detection.mp4", "car-detection.mp4")]
    study = {
        "extends": "aperture-onset",
        "data": {"clips": clips, "held_out_clips": str(media / "frog.mp4")},
        "data.train_streams": 768,
        "data.test_streams": 256,
        "train.steps": 150,
        "arms": {name: {"model.readout": name} for name in ("exact", "index")},
        "seeds": [1],
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    words = "study", "--config", tmp_path / "study.yaml", "--out", tmp_path / "out", "--json"
    assert len(cli(*words).json["ran"]) == 6
    contrasts = json.loads((tmp_path / "out/report.json").read_text())["contrasts"]
    headline = [row for row in contrasts if row["family"] == "headline"]
    assert [row["verdict"] for row in headline] == ["one seed", "better", "better"]
    assert all(row["low"] > 0 for row in headline)
    assert cli(*words).json["ran"] == []
    assert "other data" in cli(*words, "--set", f"data.clips={clips[0]}").error
